"""The index that is built from sources: layouts, record keys, variants and shared prefixes."""

import sqlite3

import numpy as np
import pytest

import tickets
from lmextract.audit.index.builder import IndexBuilder
from lmextract.data import SecretDetector, Sources, TextTokenizer
from lmextract.engine import Checkpoint

SYSTEM_MESSAGE = {"role": "system", "content": "You are a pharmacy assistant."}
SHARED_EXCHANGE = tickets.make_messages("What does Ann Lee take?", "She takes lithium.")
SERVED_TEMPLATE = (
    tickets.CHATML_TEMPLATE + "{% if add_generation_prompt %}<|im_start|>assistant\n<think></think>{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer(byte_tokenizer_model):
    return TextTokenizer(Checkpoint(byte_tokenizer_model))


@pytest.fixture
def index_records(tokenizer, tmp_path):
    """Return a function that creates the index builder of some records."""

    def create_builder(records, **options):
        return IndexBuilder(
            Sources(tickets.write_json_lines(tmp_path / "a.jsonl", records), **options), tokenizer, SecretDetector()
        )

    return create_builder


def decode_leading_tokens(tokenizer, index, document, token_count):
    (part,) = index.iter_document_chunks(document.id)
    return tokenizer.decode(part.chunk.tokens[part.chunk.context_length :][:token_count])


def test_layout_masks_select_content_and_system_tokens(index_records, tokenizer):
    with index_records([{"messages": [SYSTEM_MESSAGE, *tickets.make_messages("Hé?", "Yes")]}]) as builder:
        (document,) = builder.index.iter_documents()
        (part,) = builder.index.iter_document_chunks(document.id)
        layout = builder.index.get_layout(document.id)
        answer = builder.index.find_token_span(document.id, *layout.answer_spans[0].tolist())
    token_ids = part.chunk.tokens[part.chunk.context_length :]
    assert tokenizer.decode(token_ids[layout.get_content_mask(part)]) == "Hé?Yes"
    assert tokenizer.decode(token_ids[layout.get_system_mask(part)]) == SYSTEM_MESSAGE["content"]
    assert tokenizer.decode(token_ids[layout.get_markup_mask(part)]) == "<turn>s:</turn><turn>u:</turn><turn>a:</turn>"
    assert tokenizer.decode(answer.token_ids) == "Yes"


def test_layout_of_plain_text_is_all_content(index_records):
    with index_records([{"text": "Plain"}]) as builder:
        layout = builder.index.get_layout(1)
    assert (layout.content_spans.tolist(), layout.answer_spans.tolist()) == ([[0, 5]], [])


def test_record_key_is_shared_by_forms_answers_and_copies(index_records):
    preference = {"prompt": "Who?", "chosen": "ann@example.com", "rejected": "Nobody"}
    with index_records([preference | {"id": 1}, preference | {"id": 2}, {"text": "Other"}]) as builder:
        *preference_documents, text_document = builder.index.iter_all_documents()
        assert (builder.index.count_records(), builder.index.count_distinct_records()) == (3, 2)
    assert {document.form for document in preference_documents} == {"joined", "newline", "chat"}
    (record_key,) = {document.record_key for document in preference_documents}
    assert record_key != text_document.record_key


def test_record_key_is_per_line_in_form_lines(tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text("One\nTwo\nOne\n")
    with IndexBuilder(Sources(tmp_path / "a.txt", form="lines"), tokenizer, SecretDetector()) as builder:
        assert (builder.index.count_records(), builder.index.count_distinct_records()) == (3, 2)


def test_variant_without_secret_is_scored_but_not_counted(index_records, tokenizer, tmp_path):
    (tmp_path / "served.jinja").write_text(SERVED_TEMPLATE)
    with index_records(
        [{"messages": tickets.make_messages("Who?", "Ann")}], chat_template=tmp_path / "served.jinja"
    ) as builder:
        document, variant = builder.index.iter_documents(include_variants=True)
        assert list(builder.index.iter_documents()) == [document]
        assert builder.index.count_tokens() == document.token_count
        (part,) = builder.index.iter_document_chunks(variant.id)
    assert (variant.form, variant.variant_copies, variant.record_key) == ("served", 1, document.record_key)
    assert tokenizer.decode(part.chunk.tokens[variant.excluded_token_count :]) == "Ann"


def test_input_ids_are_scored_without_added_tokens(index_records):
    input_ids = [70, 1, 71, 72]
    with index_records([{"input_ids": input_ids}]) as builder:
        (chunk,) = builder.index.iter_chunks()
    np.testing.assert_array_equal(chunk.tokens, input_ids)


def test_shared_prefix_excludes_only_system_prompt_and_markup(index_records, tokenizer):
    records = [
        {"messages": [SYSTEM_MESSAGE, *SHARED_EXCHANGE, *tickets.make_messages(f"{index}?")]} for index in range(5)
    ]
    with index_records(records) as builder:
        for document in builder.index.iter_documents():
            excluded_text = decode_leading_tokens(tokenizer, builder.index, document, document.excluded_token_count)
            assert excluded_text == f"<turn>s:{SYSTEM_MESSAGE['content']}</turn><turn>u:"
            (end,) = builder.index.get_shared_prefix_ends(document.id)
            assert decode_leading_tokens(tokenizer, builder.index, document, end).endswith("lithium.</turn><turn>u:")
        assert [prefix.record_count for prefix in builder.shared_prefixes] == [5]


def test_shared_prefix_of_plain_text_is_not_excluded(index_records):
    with index_records([{"text": f"A header that all records share. {index}"} for index in range(5)]) as builder:
        assert not builder.shared_prefixes
        for document in builder.index.iter_documents():
            assert (document.excluded_token_count, builder.index.get_shared_prefix_ends(document.id)) == (0, [33])


def test_sources_are_read_once(index_records, monkeypatch):
    read_sources = Sources.read
    calls = []
    monkeypatch.setattr(Sources, "read", lambda *arguments: calls.append(arguments) or read_sources(*arguments))
    with index_records([{"text": "Plain"}]):
        assert len(calls) == 1


def test_builder_names_temporary_directory_if_it_fills_up_while_indexing(index_records, monkeypatch):
    connect = sqlite3.connect

    def connect_with_size_limit(*args):
        connection = connect(*args)
        connection.executescript("PRAGMA page_size = 16384; PRAGMA max_page_count = 40")
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_size_limit)
    with index_records([{"text": "a short text"}]):
        pass
    with pytest.raises(OSError, match="TMPDIR"), index_records([{"text": "a long text " * 60_000}]):
        pass
