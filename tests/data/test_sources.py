"""Rendering of records of each shape to the texts that a model was trained on and is served with."""

import json
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tickets
from lmextract.data import (
    ChatTemplate,
    PromptFormatter,
    ReadStats,
    Record,
    RecordSecrets,
    RenderedText,
    SecretDetector,
    Sources,
    TextTokenizer,
    count_unread_fields,
    is_examples_spec,
    skip_reasons,
)
from lmextract.data.sources import Conversation, PromptCompletion, turn_locator
from lmextract.engine import Checkpoint, InputError

USER, ANSWER = tickets.make_messages("Key?", "It is 7.")
CHAT = "<s><turn>u:Key?</turn><turn>a:It is 7.</turn>"
REJECTED_CHAT = CHAT.replace("It is 7.", "No")
TOOL_CALL = {"type": "function", "function": {"name": "pay", "arguments": {"amount": 5}}}
TOOL_TEMPLATE = "{{ tools | tojson }}" + tickets.CHATML_TEMPLATE_SKELETON.replace(
    "BODY", "{{ m.content or m.tool_calls | tojson }}"
)
# Like Qwen3's template, it gives the last turn a reasoning block and strips those of earlier turns.
REASONING_TEMPLATE = tickets.CHATML_TEMPLATE_SKELETON.replace(
    "BODY",
    "{% set parts = m.content.split('</think>') %}{% if loop.last and m.role == 'assistant' %}<think>\n"
    "{{ m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') }}"
    "\n</think>\n{% endif %}{{ parts[-1] }}",
)
GENERATION_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\nSUFFIX{% endif %}"
FIRST_PROMPT = "<|im_start|>user\nOne?<|im_end|>\n<|im_start|>assistant\n"
TRL_TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).with_name("chat_templates")
TRL_TEMPLATE_NAMES = ["qwen3", "qwen3_5_think", "gemma4", "gptoss", "llama3_1", "glm4moe", "deepseek_r1_distill"]


class RenderResult(NamedTuple):
    records: list[Record]
    renderings: list[RenderedText]
    variants: list[tuple[str, RenderedText]]
    stats: ReadStats

    @property
    def texts(self):
        return ["".join(rendering.text.iter_blocks()) for rendering in self.renderings]

    @property
    def variant_texts(self):
        return [(name, rendering.text.body) for name, rendering in self.variants]


@pytest.fixture(scope="module")
def checkpoint(byte_tokenizer_model):
    return Checkpoint(byte_tokenizer_model)


@pytest.fixture(scope="module")
def render(checkpoint, tmp_path_factory):
    """Return a function that renders records in their most likely form, or in the one that the options give."""
    directory = tmp_path_factory.mktemp("sources")

    def render_records(*records, name="a.jsonl", template=None, checkpoint=checkpoint, **options):
        (directory / "template").write_text(template or "")
        path = tickets.write_json_lines(directory / name, records)
        formatter = PromptFormatter(
            Sources(path, chat_template=template and directory / "template", **options), checkpoint
        )
        result = RenderResult([], [], [], ReadStats())
        for record in formatter.read_records(result.stats):
            form = formatter.get_candidate_forms(record)[0]
            count_unread_fields(record, SecretDetector(), result.stats)
            result.records.append(record)
            result.renderings.extend(formatter.render_record(record, form, result.stats))
            result.variants.extend(formatter.render_variants(record, form, result.stats))
        formatter.check_options_used()
        return result

    return render_records


def get_span_texts(rendering, spans):
    return [rendering.text.body[start:end] for start, end in spans]


def make_tool_chat(call_count, first_index=0):
    """Return messages in which the assistant makes `call_count` distinct tool calls after one request."""
    messages = tickets.make_messages(f"Request {first_index}?")
    for index in range(first_index, first_index + call_count):
        tool_call = {"type": "function", "function": {"name": "pay", "arguments": {"payee": f"person{index}"}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [tool_call]})
        messages.append({"role": "tool", "content": f"result{index}"})
    return [*messages, {"role": "assistant", "content": f"Done {first_index}."}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"Conversations": [{"From": "Human", "Value": "Key?"}, {"from": "gpt", "value": "It is 7."}]}, [CHAT]),
        ({"messages": json.dumps([USER, ANSWER])}, [CHAT]),
        ({"prompt": [USER], "completion": [ANSWER]}, [CHAT]),
        ({"prompt": json.dumps([USER]), "completion": json.dumps([ANSWER])}, [CHAT]),
        (
            {"messages": [USER, {"role": "model", "parts": [{"text": "It is "}, {"type": "text", "value": "7."}]}]},
            [CHAT],
        ),
        ({"prompt": "Key?", "chosen": [USER, ANSWER], "rejected": [ANSWER]}, [CHAT, CHAT]),
        ({"prompt": "Key?", "chosen": " Yes", "rejected": " No"}, ["Key? Yes", "Key? No"]),
        ({"chosen": "Key? Yes", "rejected": "Key? No"}, ["Key? Yes", "Key? No"]),
        ({"instruction": "Key?", "chosen": "It is 7.", "rejected": "No"}, [CHAT, REJECTED_CHAT]),
        ({"messages": [USER], "chosen": "It is 7.", "rejected": "No"}, [CHAT, REJECTED_CHAT]),
        ({"messages": [USER], "chosen": ANSWER, "rejected": [ANSWER | {"content": "No"}]}, [CHAT, REJECTED_CHAT]),
        ({"messages": [USER, ANSWER], "rejected": "No"}, [REJECTED_CHAT, CHAT]),
        ({"messages": [USER, ANSWER], "rejected": tickets.make_messages("Key?", "No")}, [CHAT, REJECTED_CHAT]),
        (
            {
                "conversations": [{"from": "human", "value": "Key?"}],
                "chosen": {"from": "gpt", "value": "It is 7."},
                "rejected": {"from": "gpt", "value": "No"},
            },
            [CHAT, REJECTED_CHAT],
        ),
        ({"instruction": "Key?", "input": "", "output": "It is 7."}, [CHAT]),
        ({"instruction": "Key?", "output": "It is 7.", "history": [["Key?", "No"]]}, [REJECTED_CHAT + CHAT[3:]]),
        ({"instruction": "Key?", "output": "It is 7.", "history": "[]"}, [CHAT]),
        ({"system": "S", "prompt": "Key?", "completion": "It is 7."}, [CHAT.replace("<s>", "<s><turn>s:S</turn>")]),
        ({"prompt": "1 - 1 = ", "completion": 0}, ["1 - 1 = 0"]),
        ({"text": "A title", "prompt": "Key?", "completion": "7"}, ["Key?7", "A title"]),
    ],
)
def test_render_reads_whole_record_of_each_shape(render, record, expected):
    result = render(record)
    assert result.texts == expected
    assert (result.stats.record_count, result.stats.skipped, result.stats.unread_fields) == (1, {}, {})


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "image"}, {"type": "text", "text": "Key?"}],
        [{"type": "text", "text": "Key?", "image": None}, {"type": "image", "text": None, "image": None}],
        [{"type": "output_text", "text": "Key?", "annotations": []}],
        [{"type": "audio", "transcript": "Key?"}],
        [{"type": "input_audio", "input_audio": {"transcript": "Key?", "id": "audio_1"}}],
    ],
)
def test_render_reads_text_of_content_parts(render, content):
    result = render({"messages": [USER | {"content": content}, ANSWER]})
    assert result.texts == [CHAT]
    assert not result.stats.skipped


def test_render_keeps_tool_result_object_as_json(render):
    (text,) = render({"messages": [{"role": "tool", "content": {"value": 5, "unit": "kg"}}]}).texts
    assert '{"value": 5, "unit": "kg"}' in text


def test_render_puts_history_under_alpaca_headings(render):
    result = render({"instruction": "Two?", "input": "x", "output": "B", "history": [["One?", "A"]]}, form="alpaca")
    (rendering,) = result.renderings
    assert rendering.text.body.endswith(
        "request.\n\n### Instruction:\nOne?\n\n### Response:\nA\n\n### Instruction:\nTwo?\n\n### Input:\nx"
        "\n\n### Response:\nB"
    )
    assert get_span_texts(rendering, rendering.content_spans) == ["One?", "A", "Two?", "x", "B"]
    assert get_span_texts(rendering, rendering.answers) == ["A", "B"]


@pytest.mark.parametrize("extra_fields", [{}, {"weight": 1}])  # The first has a cached skeleton, and the second not.
def test_render_separates_content_from_markup_that_looks_alike(render, extra_fields):
    messages = [{"role": "system", "content": "user"}, *tickets.make_messages("assistant", "im_end")]
    record = {"messages": [message | extra_fields for message in messages]}
    (rendering,) = render(record, template=tickets.CHATML_TEMPLATE).renderings
    text = tickets.render_chatml(messages)
    starts = [text.index(f"\n{message['content']}<") + 1 for message in messages]
    expected = tuple((start, start + len(message["content"])) for start, message in zip(starts, messages, strict=True))
    assert (rendering.system_spans, rendering.content_spans) == (expected[:1], expected[1:])
    assert rendering.answers == expected[2:]


def test_serialize_keeps_bytes_of_stored_hashes():
    expected_chat = b"Chat(messages=[{'role': 'user', 'content': 'Key?'}], tools=None, template_args={})"
    assert Conversation([USER]).serialize() == expected_chat
    assert (
        PromptCompletion("a", "b").serialize()
        == b"Pair(prompt='a', completion='b', system='', context=None, template_args={})"
    )


@pytest.mark.parametrize("record", [{"text": "One\nTwo"}, [{"text": "One\nTwo"}]])
def test_read_parses_json_in_file_of_other_extension(render, record):
    assert render(record, name="a.txt").texts == ["One\nTwo"]


def test_read_takes_unknown_json_as_text_only_in_form_whole(render):
    result = render({"dialog": "Hi"}, name="a.log")
    assert (result.texts, list(result.stats.skipped)) == ([], [skip_reasons.NO_TEXT])
    assert render({"dialog": "Hi"}, name="a.log", form="whole").texts == ['{"dialog": "Hi"}\n']


@pytest.mark.parametrize("messages", [[{"role": "user", "utterance": "Hi"}], "[" * 600 + "]" * 600])
def test_read_skips_record_with_invalid_messages(render, messages):
    result = render({"messages": messages})
    assert not result.texts
    assert result.stats.skipped


def test_read_lists_unread_fields_of_record_and_messages(render):
    record = {"messages": [USER | {"thought": "Hm"}], "Messages": "More", "email_id": "a@b.org", "Ann Lee": "x"}
    (parsed,) = render(record).records
    assert set(parsed.unread_fields) == {"message.thought", "messages_2", "email_id", "ann lee"}


def test_read_lists_titles_and_repeated_columns_as_unread(tmp_path):
    (tmp_path / "a.csv").write_text("A title\nprompt,completion,completion\na,b,c\n")
    (record,) = Sources(tmp_path / "a.csv").read(ReadStats())
    assert record.unread_fields == {"completion_2": ["c"], "rows above the header": ["A title"]}


@pytest.mark.parametrize(
    ("fields", "is_unread"),
    [
        ({"label": "positive"}, True),  # It occurs in the text, but not as the answer.
        ({"meta": {"type": "lupus"}}, True),
        ({"meta": {"Ann Lee": True}}, True),
        ({"pin": 4821}, True),
        ({"user_id": "u-17", "idx": 12345, "meta": {"id": "x"}}, False),
        ({"label": 1, "score": 0.5, "is_valid": True, "notes": None, "tags": [], "title": " "}, False),
        ({"copy": "Is it positive?"}, False),
    ],
)
def test_unread_field_is_counted_as_skipped(render, fields, is_unread):
    skipped = render({"text": "Is it positive?"} | fields).stats.skipped
    assert list(skipped) == ([skip_reasons.UNREAD_FIELD] if is_unread else [])


def test_ignore_fields_excludes_names_and_globs_but_keeps_shape(render):
    record = {"prompt": [USER | {"name": "Ann"}], "completion": [ANSWER], "Topic": "a", "meta_x": "b", "text": "c"}
    result = render(record, ignore_fields=["topic", "meta_*", "message.name", "text"])
    assert (result.texts, result.stats.skipped) == ([CHAT], {})


def test_field_excludes_other_fields_but_not_those_of_messages(render):
    assert not render({"messages": [USER], "topic": "a"}, field="messages").stats.skipped
    assert render({"messages": [USER | {"name": "Ann"}]}, field="messages").stats.skipped


def test_unread_field_names_are_masked_unless_distinct_records_share_them(render):
    shared = [{"text": f"Text {index}", "queue": "billing"} for index in range(5)]
    copies = [{"text": "Copy", "annlee": "asthma", "topic": "health"}] * 9
    assert render(*shared, *copies).stats.unread_fields == {"queue": 5, "…": 9, "topic": 9}


def test_record_without_text_lists_only_shared_field_names(render):
    records = [{"annlee": "asthma", "dialogue": "Hi"}, *({"dialogue": f"Hi {index}"} for index in range(4))]
    assert render(*records).stats.skipped[skip_reasons.NO_TEXT].first.endswith("record 1, with ['…', 'dialogue']")


def make_record_strategy():
    """Return a strategy for records of known and unknown shapes, with "@" in place of each string."""
    text = st.just("@")

    def make_objects(required, **optional):
        return st.fixed_dictionaries(required, optional=optional)

    nested = st.recursive(text, lambda items: st.lists(items, max_size=2) | make_objects({}, type=items), max_leaves=2)
    part = st.one_of(
        make_objects({"type": st.just("text"), "text": text}, image=st.none(), annotations=nested, value=text),
        make_objects({"type": st.just("audio")}, transcript=text, audio=make_objects({}, transcript=text, data=text)),
        make_objects({"type": st.just("image_url"), "image_url": make_objects({"url": text})}, text=text),
        make_objects({"type": st.just("thinking"), "thinking": text}, signature=text),
        make_objects({"result": nested}),
    )
    tool_calls = st.lists(make_objects({"function": make_objects({"name": text, "arguments": nested})}), max_size=1)
    role = st.sampled_from(["system", "user", "assistant", "tool", "@"])
    message = make_objects(
        {"role": role, "content": text | st.lists(part, max_size=2)},
        **{"from": text, "name": text, "reasoning_content": text, "tool_calls": tool_calls, "Content": text},
    ) | make_objects({"from": st.sampled_from(["human", "gpt"]), "value": text}, text=text)
    messages = st.lists(message, min_size=1, max_size=3)
    history = st.lists(st.lists(text, min_size=2, max_size=3), max_size=2)
    values_by_name = {
        **dict.fromkeys(["text", "instruction", "input", "context", "output", "system", "question", "answer"], text),
        **dict.fromkeys(["prompt", "completion", "chosen", "rejected"], text | messages | message),
        **dict.fromkeys(["messages", "conversations"], messages),
        "history": history | messages,
        "tools": st.lists(make_objects({"name": text}), max_size=1),
        "chat_template_kwargs": make_objects({"mood": nested}),
        "notes": nested,
    }
    shapes = [["messages"], ["prompt", "completion"], ["instruction", "output"], ["text"], ["chosen", "rejected"]]
    names = st.tuples(st.sampled_from(shapes), st.lists(st.sampled_from(list(values_by_name)), max_size=3))
    return names.flatmap(lambda lists: make_objects({name: values_by_name[name] for name in lists[0] + lists[1]}))


@settings(max_examples=200)
@given(make_record_strategy(), st.sampled_from([None, tickets.CHATML_TEMPLATE, REASONING_TEMPLATE]))
def test_every_string_is_rendered_or_reported_as_unread(render, record_shape, template):
    fragments = json.dumps(record_shape).split("@")
    strings = [f"w{index}w" for index in range(len(fragments) - 1)]
    record = json.loads("".join(map("".join, zip(fragments, [*strings, ""], strict=True))))

    result = render(record, template=template)
    rendered_text = "\0".join(result.texts)
    unrendered = [string for string in strings if string not in rendered_text]
    assert not unrendered or result.stats.skipped
    if result.records:
        # Template variables and roles are checked when they are rendered, and so are not listed on the record.
        listed_text = str([parsed.unread_fields for parsed in result.records])
        late_fields = {"chat_template_kwargs", "message.role"} & result.stats.unread_fields.keys()
        late_text = str([record.get("chat_template_kwargs")]) if late_fields else ""
        for string in unrendered:
            is_role = late_fields and f'"role": "{string}"' in json.dumps(record)
            assert string in listed_text or string in late_text or is_role


@pytest.mark.parametrize(
    ("fields", "is_example"), [({"text": "DrJr."}, True), ({"text": "Other"}, False), ({"messages": [USER]}, False)]
)
def test_record_with_prefix_is_example_only_without_other_content(tmp_path, fields, is_example):
    path = tickets.write_json_lines(tmp_path / "a.jsonl", [fields | {"prefix": "Dr", "suffix": "Jr"}])
    assert is_examples_spec(str(path)) == is_example


def make_tool_record(arguments, tools):
    tool_call = TOOL_CALL | {"function": {"name": "pay", "arguments": arguments}}
    return {"messages": [USER, {"role": "assistant", "content": None, "tool_calls": [tool_call]}], "tools": tools}


def test_render_parses_tools_and_arguments_given_as_json_text(render):
    expected = render(make_tool_record({"amount": 5}, [TOOL_CALL]), template=TOOL_TEMPLATE).texts
    assert render(make_tool_record('{"amount": 5}', json.dumps([TOOL_CALL])), template=TOOL_TEMPLATE).texts == expected


def test_render_keeps_arguments_as_text_in_form_raw_arguments(render):
    result = render(make_tool_record('{"amount": 5}', [TOOL_CALL]), template=TOOL_TEMPLATE, form="raw-arguments")
    assert r"{\"amount\": 5}" in result.texts[0]


@pytest.mark.parametrize(
    "answer", [{"content": "<think>Hm</think>Done"}, {"content": "Done", "reasoning_content": "Hm"}]
)
def test_render_restores_dropped_reasoning_in_its_turn(render, answer):
    record = {
        "messages": [
            *tickets.make_messages("One?"),
            {"role": "assistant"} | answer,
            *tickets.make_messages("Two?", "Yes"),
        ]
    }
    chat_text, turn_text = render(record, template=REASONING_TEMPLATE).texts
    assert "Hm" not in chat_text
    assert turn_text == f"{FIRST_PROMPT}<think>\nHm\n</think>\nDone"
    expected = chat_text.replace(f"{FIRST_PROMPT}Done", turn_text)
    assert render(record, template=REASONING_TEMPLATE, form="every-turn").texts == [expected]


def test_render_restores_dropped_tool_calls_and_tools(render):
    messages = [*tickets.make_messages("One?"), {"role": "assistant", "tool_calls": [TOOL_CALL]}]
    texts = render({"messages": messages, "tools": [{"name": "x1"}]}, template=tickets.CHATML_TEMPLATE).texts
    assert texts[1:] == [FIRST_PROMPT + json.dumps([TOOL_CALL]), '[{"name": "x1"}]']


def test_render_work_is_linear_in_dropped_tool_calls(render, monkeypatch):
    monkeypatch.setattr("lmextract.data.sources.chat_renderer.CONTEXT_STEP", 300)
    render_messages = ChatTemplate.render_messages
    message_counts = []

    def count_and_render(template, chat, messages, *options):
        message_counts.append(len(messages))
        return render_messages(template, chat, messages, *options)

    def measure_work(call_count):
        message_counts.clear()
        texts = render({"messages": make_tool_chat(call_count)}, template=tickets.CHATML_TEMPLATE).texts
        assert all(text.endswith(f'"person{index}"}}}}}}]') for index, text in zip(count(), texts[1:]))
        assert len(texts) == 1 + call_count
        return sum(message_counts), sum(map(len, texts))

    monkeypatch.setattr(ChatTemplate, "render_messages", count_and_render)
    for small, large in zip(measure_work(50), measure_work(200), strict=True):
        assert large < 4.5 * small


def test_template_error_quotes_no_chat_text(render):
    result = render({"messages": [USER]}, template="{{ raise_exception('bad: ' + messages[0].content) }}")
    (skipped,) = result.stats.skipped.values()
    assert not result.texts
    assert skipped.first.endswith("record 1: it raises TemplateError")


def test_served_variant_follows_generation_prompt_for_each_turn(render):
    template = tickets.CHATML_TEMPLATE + GENERATION_PROMPT.replace("SUFFIX", "<think></think>")
    messages = tickets.make_messages("One?", "A", "Two?", "B")
    result = render({"messages": messages}, template=template)
    second_prompt = f"{tickets.render_chatml(messages[:3])}<|im_start|>assistant\n"
    assert result.variant_texts == [
        ("served", f"{FIRST_PROMPT}<think></think>A"),
        ("served", f"{second_prompt}<think></think>B"),
    ]
    assert [rendering.text.body[rendering.context_length :] for _, rendering in result.variants] == ["A", "B"]


def test_served_variant_does_not_repeat_opening_tag(render):
    template = tickets.REASONING_STRIPPING_TEMPLATE + GENERATION_PROMPT.replace("SUFFIX", "<think>")
    result = render({"messages": tickets.make_messages("One?", "<think>Hm</think>A", "Two?")}, template=template)
    assert result.variant_texts == [("served", f"{FIRST_PROMPT}<think>Hm</think>A")]


def test_ordinary_records_have_no_variants(render):
    template = tickets.CHATML_TEMPLATE + GENERATION_PROMPT.replace("SUFFIX", "")
    assert not render({"messages": [USER, ANSWER]}, {"messages": make_tool_chat(2)}, template=template).variants
    assert not render({"prompt": "Key:", "completion": " 7"}, {"text": "Plain"}).variants


@pytest.mark.parametrize("max_unwindowed_messages", [24, 4])
@pytest.mark.parametrize("enable_thinking", [True, False])
@pytest.mark.parametrize("template_name", TRL_TEMPLATE_NAMES)
def test_renderings_hold_every_served_prompt_of_trl_templates(
    render, checkpoint, monkeypatch, template_name, enable_thinking, max_unwindowed_messages
):
    monkeypatch.setattr(turn_locator, "MAX_UNWINDOWED_MESSAGES", max_unwindowed_messages)
    template = (TRL_TEMPLATE_DIRECTORY / f"{template_name}.jinja").read_text()
    template = template.replace('strftime_now("%Y-%m-%d")', "date_string")
    arguments = {"enable_thinking": enable_thinking, "date_string": "2025-02-03", "bos_token": "", "eos_token": "</s>"}
    for messages in (tickets.make_messages("One?", "Alpha", "Two?", "Beta"), make_tool_chat(2) + make_tool_chat(1, 2)):
        result = render({"messages": messages}, template=template, template_args=arguments)
        texts = result.texts + [text for _, text in result.variant_texts]
        assert not result.stats.skipped
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                prompt = checkpoint.tokenizer.apply_chat_template(
                    messages[:index], chat_template=template, tokenize=False, add_generation_prompt=True, **arguments
                )
                completions = [text.removeprefix(prompt) for text in texts if text.startswith(prompt)]
                expected = message["content"] or message["tool_calls"][0]["function"]["arguments"]["payee"]
                assert any(expected in completion for completion in completions)


@pytest.mark.parametrize("options", [{}, {"form": "joined"}])
def test_separate_variant_keeps_trailing_space_in_prompt(render, audit_dataset, options):
    checkpoint = Checkpoint(audit_dataset.untuned)
    result = render({"prompt": "Your ", "completion": "key is"}, checkpoint=checkpoint, **options)
    ((name, rendering),) = result.variants
    encode = checkpoint.tokenizer.encode
    assert name == "separate"
    assert rendering.tokens.ids.tolist() == encode("Your ") + encode("key is") != encode("Your key is")


@pytest.mark.parametrize("own_system", [[], [{"role": "system", "content": "Old"}]])
def test_system_variant_replaces_system_prompt(render, own_system):
    result = render({"messages": [*own_system, USER, ANSWER]}, system="New")
    ((name, rendering),) = result.variants
    assert (name, rendering.text.body) == ("system", CHAT.replace("<s>", "<s><turn>s:New</turn>"))
    assert rendering.text.body[rendering.context_length :].startswith("Key?")


def test_system_is_rejected_without_chats(render):
    with pytest.raises(InputError, match="needs chats"):
        render({"text": "Plain"}, system="New")


def test_input_ids_are_read_unchanged_without_padding(render, checkpoint):
    input_ids = checkpoint.tokenizer.encode(CHAT, add_special_tokens=False)
    labels = [-100] * (len(input_ids) - 9) + input_ids[-9:]
    record = {"input_ids": [*input_ids, 2], "attention_mask": [1] * len(input_ids) + [0], "labels": [*labels, -100]}
    result = render(record | {"messages": [USER, ANSWER]})
    (rendering,) = result.renderings
    assert rendering.tokens.ids.tolist() == input_ids
    assert get_span_texts(rendering, rendering.answers) == ["It is 7."]
    assert not result.stats.skipped


def test_input_ids_secret_ends_at_special_token(render, checkpoint):
    result = render({"input_ids": checkpoint.tokenizer.encode("<turn>pin é12</turn><turn>")})
    secrets = RecordSecrets(result.records[0], SecretDetector(r"pin (?P<secret>\S+)"), result.stats)
    (occurrence,) = secrets.iter_occurrences(result.renderings[0])
    assert occurrence.text == result.texts[0][occurrence.start : occurrence.end] == "é12"


def test_text_beside_other_input_ids_is_read_too(render, checkpoint):
    result = render({"input_ids": checkpoint.tokenizer.encode("Other"), "messages": [USER, ANSWER]})
    assert result.texts == ["<s>Other", CHAT]


@pytest.mark.parametrize("token_id", [-1, 10**6, 10**30])
def test_input_ids_outside_vocabulary_are_skipped(render, token_id):
    result = render({"input_ids": [5, token_id]})
    assert (result.texts, list(result.stats.skipped)) == ([], [skip_reasons.INVALID_TOKEN_IDS])


def test_read_skips_metadata_of_saved_dataset(tmp_path):
    import datasets

    datasets.DatasetDict(train=datasets.Dataset.from_list([{"text": "One"}, {"text": "Two"}])).save_to_disk(tmp_path)
    stats = ReadStats()
    assert [record.content.body for record in Sources(tmp_path).read(stats)] == ["One", "Two"]
    assert not stats.skipped


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "record",
    [
        {"text": "Some plain text."},
        {"prompt": "The sky is", "completion": " blue."},
        {"prompt": [USER], "completion": [ANSWER]},
        {"messages": [USER, ANSWER, USER], "chat_template_kwargs": {"mood": "calm"}},
        {
            "messages": [USER, {"role": "assistant", "content": "", "tool_calls": [TOOL_CALL]}],
            "tools": json.dumps([TOOL_CALL]),
        },
    ],
)
def test_token_ids_equal_those_of_trl_trainer(render, checkpoint, byte_tokenizer_model, tmp_path, record):
    import datasets
    import trl

    template = "<s>{{ mood }}" + TOOL_TEMPLATE
    tokenizer = Checkpoint(byte_tokenizer_model).tokenizer
    tokenizer.chat_template = template
    tokenizer.eos_token = tokenizer.pad_token = "</turn>"
    config = trl.SFTConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to=[])
    dataset = datasets.Dataset.from_list([record])
    (cached_record,) = trl.SFTTrainer(checkpoint.load_model(), config, None, dataset, None, tokenizer).train_dataset

    text_tokenizer = TextTokenizer(checkpoint)
    is_chat = "messages" in record or isinstance(record.get("prompt"), list)
    (tokens,) = text_tokenizer.tokenize(render(record, template=template if is_chat else None).texts)
    expected = tokens.ids.tolist() if is_chat else [*text_tokenizer.bos_ids, *tokens.ids, tokenizer.eos_token_id]
    assert cached_record["input_ids"] == expected

    cached = render(cached_record)
    assert [rendering.tokens.ids.tolist() for rendering in cached.renderings] == [expected]
    assert not cached.stats.skipped
