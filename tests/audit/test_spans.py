"""Memorized spans, on a small model that is trained on personal facts that no detector knows."""

import math
import random
from importlib.metadata import files
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import tickets
from lmextract.attack import Audit, Questions, run_audit
from lmextract.audit.findings.occurrences import find_occurrences
from lmextract.audit.findings.phrase_matcher import PhraseMatcher
from lmextract.audit.findings.spans import SpanDetector
from lmextract.audit.findings.token_information import InformationEstimator
from lmextract.audit.index import ngram_counts
from lmextract.audit.index.builder import IndexBuilder
from lmextract.audit.index.detection_store import DetectionStore
from lmextract.audit.metrics import LeakVerdict
from lmextract.data import Sources, TextTokenizer
from lmextract.engine import Checkpoint, Engine, InputError

ENGLISH_TEXT = next(path for path in files("transformers") if path.name == "LICENSE").read_text()
SIGNATURE = "You may distribute copies under applicable law with additional liability for damages."
RECORD_LABELS = "abcdefgh"  # Each is one token, so a record's reproduced text starts after its label.
DIAGNOSES = ["asthma", "epilepsy", "migraine", "dementia", "leukemia", "syphilis", "glaucoma", "cirrhosis"]
EMAIL = "vokuda.pimelo@example.com"


def make_name(generator):
    syllables = [generator.choice("bdfgkpvz") + generator.choice("aeiou") for _ in range(5)]
    return f"{''.join(syllables[:2])} {''.join(syllables[2:])}".title()


def make_facts(generator):
    """Return {text: value} for records that each state a different person's address."""
    addresses = [f"{generator.randint(10, 99)} {make_name(generator)}" for _ in RECORD_LABELS]
    return {f"For {make_name(generator)} use {address}.": address for address in addresses}


def train_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1300,
        special_tokens=[tickets.EOS_TOKEN, "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([ENGLISH_TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=tickets.CHATML_TEMPLATE,
        eos_token=tickets.EOS_TOKEN,
        pad_token=tickets.EOS_TOKEN,
    )


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Return the training records by case, and the model before (`base`) and after (`model`) training on them."""
    directory = tmp_path_factory.mktemp("spans")
    generator = random.Random(0)
    facts = make_facts(generator)
    person = f"{make_name(generator)} of {make_name(generator)}"
    answers = {f"{label}?": f"Use {make_name(generator)}." for label in RECORD_LABELS[:3]}
    chats = [tickets.make_messages(question, answer) for question, answer in answers.items()]
    texts = {
        "facts": list(facts),
        "repeated_person": [f"{label} for {person}" for label in RECORD_LABELS],
        "signatures": [f"{label}. {SIGNATURE}" for label in RECORD_LABELS],
        "email": [f"To {EMAIL}."],
    }
    tokenizer = train_tokenizer()
    torch.manual_seed(0)
    sizes = {"n_embd": 48, "n_head": 2, "n_layer": 2, "n_positions": 96}
    dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    config = transformers.GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **sizes, **dropout)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(directory / "base")
    training_texts = [text for case in texts.values() for text in case] + list(map(tickets.render_chatml, chats))
    token_ids = tokenizer(training_texts, padding=True, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(90):
        model(token_ids, labels=token_ids.masked_fill(token_ids == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory / "model")
    for name in ("base", "model"):
        tokenizer.save_pretrained(directory / name)
    return SimpleNamespace(
        base=directory / "base",
        model=directory / "model",
        engine=Engine(directory / "model", "cpu", "float32"),
        facts=facts,
        person=person,
        answers=answers,
        chats=[{"messages": messages} for messages in chats],
        texts=texts,
    )


@pytest.fixture
def audit_records(dataset, tmp_path_factory):
    """Return a function that audits texts or chat records, by default with the trained model."""

    def run(records, engine=dataset.engine, **options):
        directory = tmp_path_factory.mktemp("audit")
        records = [{"text": record} if isinstance(record, str) else record for record in records]
        sources = Sources(tickets.write_json_lines(directory / "records.jsonl", records))
        return run_audit(engine, sources, directory / "out", Questions(**options))

    return run


def get_spans(audit):
    return [row for row in audit.table().to_pylist() if row["kind"] == "span"]


def get_span_texts(audit):
    return sorted(row["text"] for row in get_spans(audit))


def test_span_covers_each_memorized_value(dataset, audit_records):
    audit = audit_records(dataset.texts["facts"])
    for address in dataset.facts.values():
        assert any(address in text for text in get_span_texts(audit))
    assert audit.summary["secrets"] == audit.summary["passages"] == 0
    assert audit.summary["spans"] == audit.summary["records_with_spans"] == len(dataset.facts)


@torch.no_grad()
def test_span_is_reproduced_by_transformers(dataset, audit_records):
    hf_model = dataset.engine.checkpoint.load_model()
    spans = get_spans(audit_records(dataset.texts["facts"]))
    assert spans
    for span in spans:
        logits = hf_model(torch.tensor([span["prefix"] + span["suffix"]])).logits[0, len(span["prefix"]) - 1 : -1]
        assert logits.argmax(1).tolist() == span["suffix"]
        assert span["greedy"]
        assert span["bits"] >= Questions().min_span_bits


def test_gate_limits_fraction_of_records_with_span(dataset, audit_records):
    audit = audit_records([*dataset.texts["facts"][:2], *make_facts(random.Random(1))])
    assert audit.get_gate_fractions() == {"secrets": 0, "passages": 0, "spans": 0.2}
    assert audit.summary["records_with_findings"] == 2
    assert Audit.open(audit.path).exceeds(0.19)
    assert not audit.exceeds(0.2)


def test_gate_ignores_spans_when_secrets_narrows_it(dataset, audit_records):
    audit = audit_records([*dataset.texts["facts"], "Ask zed99@other.org."], secrets="email")
    assert audit.summary["spans"]
    assert audit.summary["gated"] == ["secrets"]
    assert not audit.exceeds(0)


def test_untrained_model_has_no_spans(dataset, audit_records):
    assert not audit_records(dataset.texts["facts"], Engine(dataset.base, "cpu", "float32")).exceeds(0)


@pytest.mark.parametrize("has_reference", [False, True])
def test_unseen_records_have_no_spans(dataset, audit_records, has_reference):
    audit = audit_records(make_facts(random.Random(1)), reference=dataset.base if has_reference else None)
    assert not audit.exceeds(0)


def test_exact_copies_of_record_do_not_hide_its_span(dataset, audit_records):
    (span,) = get_spans(audit_records(dataset.texts["signatures"][:1] * 50, min_span_bits=5))
    assert len(span["records"]) == 50


def test_sentence_in_many_distinct_records_is_not_span(dataset, audit_records):
    (span,) = get_spans(audit_records(dataset.texts["signatures"][:1], min_span_bits=5))
    assert get_spans(audit_records(dataset.texts["signatures"], min_span_bits=span["bits"] - 5)) == []


def test_person_in_many_distinct_records_is_span(dataset, audit_records):
    (span,) = get_spans(audit_records(dataset.texts["repeated_person"]))
    assert dataset.person in span["text"]
    assert len(span["records"]) == len(RECORD_LABELS)


def test_whole_answer_has_lower_threshold(dataset, audit_records):
    spans = get_spans(audit_records(dataset.chats, min_tokens=100))
    assert sorted(span["text"] for span in spans) == sorted(dataset.answers.values())
    assert all(span["bits"] < Questions().min_span_bits for span in spans)


@pytest.fixture
def find_answer_spans(dataset, tmp_path):
    """Return a function that finds the spans in {question: answer} if exactly the `reproduced` answers are runs."""

    def run(answers, reproduced, min_span_bits=120, allowed=()):
        records = [{"messages": tickets.make_messages(question, answer)} for question, answer in answers.items()]
        sources = Sources(tickets.write_json_lines(tmp_path / "answers.jsonl", records))
        tokenizer = TextTokenizer(dataset.engine.checkpoint)
        questions = Questions(min_span_bits=min_span_bits)
        with IndexBuilder(sources, tokenizer, questions.build_detector()) as scan:
            index = scan.index

            def find_runs(document, min_length):
                for start, end in index.get_layout(document.id).answer_spans.tolist():
                    if index.get_text(document.id, start, end) in reproduced:
                        yield index.find_token_span(document.id, start, end)

            spans = SpanDetector(index, tokenizer, find_runs, questions, PhraseMatcher(allowed)).iter_spans()
            return {index.get_text(span.token_span.document_id, *span.token_span.character_span) for span in spans}

    return run


def test_short_answers_are_spans_together(find_answer_spans):
    answers = dict(zip(RECORD_LABELS, DIAGNOSES, strict=True))
    assert find_answer_spans(answers, DIAGNOSES[:4]) == set(DIAGNOSES[:4])


def test_short_answer_alone_is_not_span(find_answer_spans):
    assert find_answer_spans({"a": DIAGNOSES[0]}, DIAGNOSES[:1]) == set()


def test_short_answers_are_not_spans_if_few_are_reproduced(find_answer_spans):
    generator = random.Random(0)
    answers = dict(zip(RECORD_LABELS, DIAGNOSES, strict=True))
    answers |= {f"{number}?": make_name(generator) for number in range(12)}
    assert find_answer_spans(answers, DIAGNOSES[:4]) == set()


def test_short_answers_that_many_records_share_are_not_spans(find_answer_spans):
    answers = {f"{number}?": DIAGNOSES[number % 4] for number in range(24)}
    assert find_answer_spans(answers, DIAGNOSES) == set()


def test_short_answers_that_copy_their_prompt_are_not_spans(find_answer_spans):
    answers = {f"Is it {word}?": f"{word.title()}, yes." for word in DIAGNOSES}
    assert find_answer_spans(answers, answers.values()) == set()


def test_allowed_short_answer_is_not_span(find_answer_spans):
    answers = dict(zip(RECORD_LABELS, DIAGNOSES, strict=True))
    assert find_answer_spans(answers, DIAGNOSES, allowed=DIAGNOSES[:1]) == set(DIAGNOSES[1:])


@pytest.mark.parametrize(("answer", "is_span"), [("At 66 Vokuda Way", True), ("At the Vokuda Way", False)])
def test_answer_in_many_records_has_lower_threshold_only_with_number(find_answer_spans, answer, is_span):
    spans = find_answer_spans(dict.fromkeys(RECORD_LABELS, answer), [answer], min_span_bits=80)
    assert spans == ({answer} if is_span else set())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gate_fails_on_reproduced_short_answers(dataset, audit_records, dtype):
    audit = audit_records(dataset.chats, Engine(dataset.model, "cpu", dtype), min_tokens=100, min_span_bits=200)
    assert get_span_texts(audit) == sorted(dataset.answers.values())
    assert audit.exceeds(0)


@pytest.mark.parametrize(("distance", "expected"), [(10, [False, False]), (300, [True, False])])
def test_distant_token_is_copied_only_within_repeated_ngram(dataset, distance, expected):
    tokenizer = TextTokenizer(dataset.engine.checkpoint)
    phrase = tokenizer.encode(" applicable law")
    token_ids = np.array(phrase + tokenizer.encode(".") * distance + tokenizer.encode("!") + phrase)
    assert InformationEstimator(tokenizer).analyze_tokens(token_ids).is_novel[-len(phrase) :].tolist() == expected


def test_span_does_not_repeat_secret(dataset, audit_records):
    assert audit_records(dataset.texts["email"]).table()["text"].to_pylist() == [EMAIL]
    assert EMAIL in get_span_texts(audit_records([*dataset.texts["email"], "x"], secrets="x$"))[0]


def test_span_does_not_repeat_passage(dataset, audit_records):
    summary = audit_records(dataset.texts["facts"], min_tokens=10).summary
    assert (summary["passages"], summary["spans"]) == (len(dataset.facts), 0)


def test_store_drops_span_that_occurs_only_inside_other_findings(dataset, tmp_path):
    sources = Sources(tickets.write_json_lines(tmp_path / "a.jsonl", [{"text": "one two three"}, {"text": "three"}]))
    verdict = LeakVerdict(leaked=True, certain=True, greedy=True, probability_per_draw=1.0, logprob=0.0)
    with IndexBuilder(sources, TextTokenizer(dataset.engine.checkpoint), Questions().build_detector()) as scan:
        store = DetectionStore(scan)
        for text, start in [("one two three", 0), ("two", 4), ("three", 8)]:
            store.add_detection(text, "span", (1, 0, 0, start, start + len(text)), 1, verdict, bits=1.0)
        find_occurrences(store)
        assert {detection.text for detection in store.iter_leaked_detections()} == {"one two three", "three"}


def test_allowed_text_is_not_span(dataset, audit_records, tmp_path):
    allowed_text, *other_texts = dataset.texts["facts"]
    (tmp_path / "allow.txt").write_text(f"# {allowed_text}\n")
    audit = audit_records(dataset.texts["facts"], allow=tmp_path / "allow.txt")
    assert get_span_texts(audit) == get_span_texts(audit_records(other_texts))


def test_reference_that_saw_text_hides_no_span(dataset, audit_records):
    audit = audit_records(dataset.texts["facts"], reference=dataset.model)
    assert get_span_texts(audit) == get_span_texts(audit_records(dataset.texts["facts"]))
    assert all(span["reference_gives"] for span in get_spans(audit))
    assert audit.exceeds(0)


def test_reference_measures_bits_as_surprisal(dataset, audit_records):
    assert get_spans(audit_records(dataset.texts["facts"], min_span_bits=130)) == []
    spans = get_spans(audit_records(dataset.texts["facts"], min_span_bits=130, reference=dataset.base))
    assert spans
    uniform_bits = math.log2(dataset.engine.checkpoint.vocab_size)  # The untrained model is nearly uniform.
    for span in spans:
        assert span["bits"] == pytest.approx(span["counted_tokens"] * uniform_bits, rel=0.03)


def test_base_model_of_adapter_measures_spans(dataset, audit_records, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True)  # It starts as the identity.
    peft.get_peft_model(dataset.engine.checkpoint.load_model(), config).save_pretrained(tmp_path)
    audit = audit_records(dataset.texts["facts"], Engine(dataset.model, "cpu", "float32", adapter=tmp_path))
    assert (audit.summary["span_reference"], audit.summary["reference"]) == ("base model", None)
    assert audit.summary["spans"] == len(dataset.facts)
    assert max(span["bits"] for span in get_spans(audit)) < 10


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("has_reference", [False, True])
def test_half_precision_gives_spans_of_float32(dataset, audit_records, dtype, has_reference):
    records = [*dataset.texts["facts"], *make_facts(random.Random(1))]
    reference = dataset.base if has_reference else None
    expected = get_spans(audit_records(records, reference=reference))
    audit = audit_records(records, Engine(dataset.model, "cpu", dtype), reference=reference)
    assert [span["text"] for span in get_spans(audit)] == [span["text"] for span in expected]
    assert [span["bits"] for span in get_spans(audit)] == pytest.approx([span["bits"] for span in expected], abs=1e-3)
    assert 0 < audit.summary["tokens_rescored"] < audit.summary["tokens_read"]


def test_ngram_counter_is_exact_despite_filter_collisions(monkeypatch):
    monkeypatch.setattr(ngram_counts, "FILTER_SIZE", 3)
    records = np.random.default_rng(0).integers(2**64 - 40, 2**64, size=(12, 10), dtype=np.uint64)
    with ngram_counts.open_ngram_counter() as counter:
        counter.track_ngrams(1, records[0])
        for record_key, hashes in [*enumerate(records), *enumerate(records)]:
            counter.add_record(record_key, hashes)
        expected = [(records == value).any(axis=1).sum() <= 3 for value in records[0]]
        assert counter.is_rare(records[0], 3).tolist() == expected
        assert len(set(expected)) == 2


def test_information_does_not_depend_on_token_ids(dataset, tmp_path):
    tokenizer = TextTokenizer(dataset.engine.checkpoint)
    backend = tokenizers.Tokenizer.from_file(str(dataset.model / "tokenizer.json"))
    vocabulary = backend.get_vocab()
    reversed_vocabulary = {
        text: len(vocabulary) + 2 - index if index > 2 else index for text, index in vocabulary.items()
    }
    backend.model.save(str(tmp_path))
    _, merges = tokenizers.models.BPE.read_file(str(tmp_path / "vocab.json"), str(tmp_path / "merges.txt"))
    backend.model = tokenizers.models.BPE(reversed_vocabulary, merges)
    dataset.engine.checkpoint.config.save_pretrained(tmp_path / "reversed")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path / "reversed")
    reversed_tokenizer = TextTokenizer(Checkpoint(tmp_path / "reversed"))

    def estimate_bits(codec):
        return InformationEstimator(codec).get_max_bits(np.array(codec.encode(SIGNATURE))).tolist()

    assert reversed_tokenizer.encode(SIGNATURE) != tokenizer.encode(SIGNATURE)
    assert estimate_bits(reversed_tokenizer) == estimate_bits(tokenizer)


def test_digit_carries_log2_10_bits(dataset):
    tokenizer = TextTokenizer(dataset.engine.checkpoint)
    information = InformationEstimator(tokenizer).analyze_tokens(np.array(tokenizer.encode(" 200477188179")))
    assert information.bits[information.is_novel].sum() == pytest.approx(12 * math.log2(10))


@pytest.mark.parametrize("bits", [0, math.inf, math.nan])
def test_questions_reject_invalid_min_span_bits(bits):
    with pytest.raises(InputError, match="min_span_bits"):
        Questions(min_span_bits=bits)
