"""The audited text in a temporary database: each distinct document once, with its locations, secrets and chunks."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from lmextract.data import Occurrence, RenderedText, Tokens
from lmextract.storage import open_temporary_database

from .chunking import Chunk, DocumentChunk, TokenSpan
from .layout import DocumentLayout, serialize_spans

SECTION_CHARACTERS = 2**15  # Characters per row of stored text.
END_OF_DOCUMENT = 2**62  # A character offset beyond any text.

# The chunks of document -n are the first tokens of document n after an end-of-text token. They exist only where a
# secret starts the document, which nothing else would prompt.
SCHEMA = """
CREATE TABLE documents (
    id INTEGER PRIMARY KEY, digest BLOB UNIQUE, record_key, form, is_templated, has_token_ids, context_length,
    copies DEFAULT 0, variant_copies DEFAULT 0, token_count DEFAULT 0, context_token_count DEFAULT 0,
    excluded_token_count DEFAULT 0, preamble_token_count DEFAULT 0
);
CREATE TABLE layouts (document_id INTEGER PRIMARY KEY, content_spans, system_spans, answer_spans);
CREATE TABLE token_ids (document_id INTEGER PRIMARY KEY, tokens);
CREATE TABLE sections (document_id, start, text, PRIMARY KEY (document_id, start));
CREATE TABLE locations (document_id, is_chosen, entry_index, source, record_number, record_id, offset);
CREATE INDEX locations_by_document ON locations (document_id);
CREATE TABLE secret_matches (text, document_id, start, end, kind, PRIMARY KEY (text, document_id, start));
CREATE INDEX secret_matches_by_document ON secret_matches (document_id, start);
CREATE TABLE chunks (key BLOB PRIMARY KEY, context_length, tokens);
CREATE TABLE document_chunks (
    document_id, end, first_token, context_start, key, offsets, PRIMARY KEY (document_id, end, first_token)
);
CREATE TABLE shared_prefix_ends (document_id, end_token, PRIMARY KEY (document_id, end_token));
"""
SELECT_DOCUMENTS = """SELECT id, record_key, form, is_templated, has_token_ids, context_length, copies, variant_copies,
    token_count, context_token_count, excluded_token_count FROM documents"""
LOCATION_COLUMNS = "entry_index, source, record_number, record_id, offset"


class DocumentLocation(NamedTuple):
    """The location of a document in the sources."""

    entry_index: int  # Index of the record in reading order, which all its renderings share.
    source: str
    record_number: int  # Record or line number in the file, from 1.
    record_id: str | None
    offset: int  # Character offset of the document in its file.


class Document(NamedTuple):
    """One distinct rendering of a record. With neither kind of copies, only its secrets are scored."""

    id: int
    record_key: int  # Equal for all renderings of one record, and for exact copies.
    form: str
    is_templated: bool  # The text contains its own BOS token, if the model needs one.
    has_token_ids: bool  # The token ids were given, so the text is not tokenized.
    context_length: int  # Leading characters that are only context, because another document contains them.
    copies: int  # Locations at which it is the rendering in the chosen form.
    variant_copies: int  # Locations at which it is a variant of that rendering.
    token_count: int
    context_token_count: int  # Leading tokens that are only context.
    excluded_token_count: int  # Leading tokens that count in no passage: the context, or a shared system prompt.


class SecretMatch(NamedTuple):
    """One occurrence of a secret, with its character range in a document."""

    text: str
    kind: str
    document_id: int
    start: int
    end: int


class LeadingChunk(NamedTuple):
    """The start of a document, which is compared with that of other documents."""

    document_id: int
    record_key: int
    token_ids: np.ndarray  # Without the BOS tokens.
    preamble_token_count: int  # Leading tokens that hold only template text and system prompts.


class DocumentIndex:
    """Stores documents and their chunks on disk, so that memory does not grow with the audited text."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        """Use `connection`, whose database must have the tables of `SCHEMA`."""
        self.connection = connection

    def query_value(self, query: str, *parameters: Any) -> Any:
        """Run the SQL `query` and return the first column of its first row, or None if there is no row."""
        row = self.connection.execute(query, parameters).fetchone()
        return row[0] if row else None

    def add_rendering(
        self,
        rendering: RenderedText,
        form: str,
        is_chosen: bool,
        location: DocumentLocation,
        secrets: Iterable[Occurrence],
        record_key: int | None = None,
        is_variant: bool = False,
    ) -> int:
        """Record `rendering` and its `secrets` at `location`, and return the id of its document.

        Equal renderings share one document. `is_chosen` says that `form` is the chosen form of the source.
        `record_key` defaults to the entry index of `location`.
        """
        digest = compute_digest(rendering)
        document_id = self._find_document_id(digest)
        if document_id is None:
            key = location.entry_index if record_key is None else record_key
            document_id = self._insert_document(rendering, digest, key, form)
        self.connection.execute(
            "UPDATE documents SET copies = copies + ?, variant_copies = variant_copies + ? WHERE id = ?",
            (is_chosen, is_variant, document_id),
        )
        self.connection.execute(
            "INSERT INTO locations VALUES (?, ?, ?, ?, ?, ?, ?)", (document_id, is_chosen, *location)
        )
        rows = ((secret.text, document_id, secret.start, secret.end, secret.kind) for secret in secrets)
        self.connection.executemany("INSERT OR IGNORE INTO secret_matches VALUES (?, ?, ?, ?, ?)", rows)
        return document_id

    @contextmanager
    def drop_new_tables(self) -> Iterator[None]:
        """Drop the tables that the block creates if it succeeds, so that the index can hold other detections."""
        query = "SELECT name FROM sqlite_master WHERE type = 'table'"
        existing_tables = set(self.connection.execute(query))
        yield
        for (name,) in set(self.connection.execute(query)) - existing_tables:
            self.connection.execute(f"DROP TABLE {name}")

    def add_document_chunk(self, document_id: int, document_chunk: DocumentChunk) -> None:
        """Store a chunk, unless another document has added it, and its position in the document `document_id`."""
        chunk = document_chunk.chunk
        self.connection.execute(
            "INSERT OR IGNORE INTO chunks VALUES (?, ?, ?)", (chunk.key, chunk.context_length, chunk.token_bytes)
        )
        offsets = (np.stack([document_chunk.starts, document_chunk.ends]) - document_chunk.context_start).astype(
            np.int32
        )
        row = (
            document_id,
            int(document_chunk.ends[-1]),
            document_chunk.start_token,
            document_chunk.context_start,
            chunk.key,
            offsets.tobytes(),
        )
        self.connection.execute("INSERT INTO document_chunks VALUES (?, ?, ?, ?, ?, ?)", row)

    def set_token_counts(self, document_id: int, total: int, context: int, preamble: int) -> None:
        """Store the `total` tokens of a document, those that are only `context`, and those before record content."""
        self.connection.execute(
            """UPDATE documents SET (token_count, context_token_count, excluded_token_count, preamble_token_count)
            = (?, ?, ?, ?) WHERE id = ?""",
            (total, context, context, preamble, document_id),
        )

    def exclude_leading_tokens(self, document_ids: Iterable[int], token_count: int) -> None:
        """Exclude the first `token_count` tokens of each document in `document_ids` from findings."""
        rows = ((token_count, document_id) for document_id in document_ids)
        self.connection.executemany("UPDATE documents SET excluded_token_count = ? WHERE id = ?", rows)

    def add_shared_prefix_end(self, document_ids: Iterable[int], end_token: int) -> None:
        """Record that the documents in `document_ids` share record content up to the token index `end_token`."""
        rows = ((document_id, end_token) for document_id in document_ids)
        self.connection.executemany("INSERT INTO shared_prefix_ends VALUES (?, ?)", rows)

    def get_shared_prefix_ends(self, document_id: int) -> list[int]:
        """Return the ascending token indices at which a prefix ends that this document shares with many records."""
        query = "SELECT end_token FROM shared_prefix_ends WHERE document_id = ? ORDER BY end_token"
        return [end_token for (end_token,) in self.connection.execute(query, [document_id])]

    def has_rendering(self, rendering: RenderedText) -> bool:
        """Return whether a document equal to `rendering` is stored."""
        return self._find_document_id(compute_digest(rendering)) is not None

    def get_document(self, document_id: int) -> Document:
        """Return the document whose id is the absolute value of `document_id`."""
        row = self.connection.execute(f"{SELECT_DOCUMENTS} WHERE id = ?", [abs(document_id)]).fetchone()
        return Document._make(row)

    def iter_documents(self, include_variants: bool = False) -> Iterator[Document]:
        """Yield the documents in their source's chosen form, and with `include_variants` their variants too."""
        query = f"{SELECT_DOCUMENTS} WHERE copies OR (? AND variant_copies) ORDER BY id"
        return map(Document._make, self.connection.execute(query, [include_variants]))

    def iter_all_documents(self) -> Iterator[Document]:
        """Yield every document, including those that are stored only for their secrets."""
        return map(Document._make, self.connection.execute(f"{SELECT_DOCUMENTS} ORDER BY id"))

    def get_layout(self, document_id: int) -> DocumentLayout:
        """Return the character ranges of a document's record content, system prompts and answers."""
        query = "SELECT content_spans, system_spans, answer_spans FROM layouts WHERE document_id = ?"
        row = self.connection.execute(query, [abs(document_id)]).fetchone()
        if row is None:  # Plain text.
            row = serialize_spans([(0, self.get_text_length(abs(document_id)))]), b"", b""
        return DocumentLayout.from_bytes(*row)

    def get_content_start(self, document_id: int) -> int:
        """Return the character offset of a document's first record content, or a larger one than any if it has none."""
        content_spans = self.query_value("SELECT content_spans FROM layouts WHERE document_id = ?", document_id)
        if content_spans is None:
            return 0
        return int(np.frombuffer(content_spans, np.int64, count=1)[0]) if content_spans else END_OF_DOCUMENT

    def get_given_tokens(self, document_id: int) -> Tokens:
        """Return the tokens of a document whose rendering came with its token ids."""
        buffer = self.query_value("SELECT tokens FROM token_ids WHERE document_id = ?", document_id)
        return Tokens(*np.frombuffer(buffer, np.int64).reshape(3, -1))

    def get_location(self, document_id: int) -> DocumentLocation:
        """Return the first location at which the document `document_id` was found."""
        query = f"SELECT {LOCATION_COLUMNS} FROM locations WHERE document_id = ?"
        return DocumentLocation._make(self.connection.execute(query, [abs(document_id)]).fetchone())

    def iter_locations(self, document_id: int | None = None) -> Iterator[tuple[int, bool, DocumentLocation]]:
        """Yield the document id, whether its form is the chosen one, and the location, in reading order.

        With `document_id`, yield only the locations of that document.
        """
        condition = "" if document_id is None else "WHERE document_id = ?"
        parameters = [] if document_id is None else [abs(document_id)]
        query = f"""SELECT document_id, is_chosen, {LOCATION_COLUMNS} FROM locations {condition}
            ORDER BY entry_index, record_number"""
        for row in self.connection.execute(query, parameters):
            yield row[0], bool(row[1]), DocumentLocation._make(row[2:])

    def count_records(self) -> int:
        """Return the number of records, including copies."""
        return self.query_value(
            "SELECT count(*) FROM (SELECT DISTINCT source, record_number FROM locations WHERE is_chosen)"
        )

    def count_distinct_records(self) -> int:
        """Return the number of records, with exact copies counted once."""
        return self.query_value("SELECT count(DISTINCT record_key) FROM documents WHERE copies")

    def count_tokens(self) -> int:
        """Return the number of tokens of all records in their chosen form, including copies."""
        return self.query_value("SELECT sum(copies * (token_count - context_token_count)) FROM documents") or 0

    def has_secrets(self) -> bool:
        """Return whether any document contains a secret."""
        return bool(self.query_value("SELECT 1 FROM secret_matches"))

    def count_secrets(self) -> int:
        """Return the number of distinct secret texts."""
        return self.query_value("SELECT count(DISTINCT text) FROM secret_matches")

    def iter_secrets(self) -> Iterator[SecretMatch]:
        """Yield one match of each distinct secret, from the first document that contains it."""
        query = "SELECT text, kind, min(document_id), start, end FROM secret_matches GROUP BY text"
        return map(SecretMatch._make, self.connection.execute(query))

    def iter_secret_matches(self, text: str | None = None) -> Iterator[SecretMatch]:
        """Yield all secret matches, or those of the secret `text`, ordered by text, document and offset."""
        condition = "" if text is None else "WHERE text = ?"
        parameters = [] if text is None else [text]
        query = f"""SELECT text, kind, document_id, start, end FROM secret_matches {condition}
            ORDER BY text, document_id, start"""
        return map(SecretMatch._make, self.connection.execute(query, parameters))

    def iter_secret_spans(self, document_id: int) -> Iterator[tuple[int, int]]:
        """Yield the character range of each secret in the document `document_id`, in ascending order."""
        query = "SELECT start, end FROM secret_matches WHERE document_id = ? ORDER BY start"
        return self.connection.execute(query, [document_id])

    def count_chunks(self) -> int:
        """Return the number of distinct chunks."""
        return self.query_value("SELECT count(*) FROM chunks")

    def iter_chunk_keys(self) -> Iterator[bytes]:
        """Yield the key of each distinct chunk."""
        return (key for (key,) in self.connection.execute("SELECT key FROM chunks"))

    def iter_chunks(self) -> Iterator[Chunk]:
        """Yield each distinct chunk in the order of its token ids, so that common prefixes are scored together."""
        rows = self.connection.execute("SELECT tokens, context_length FROM chunks ORDER BY tokens")
        return (Chunk.from_bytes(*row) for row in rows)

    def iter_leading_chunks(self) -> Iterator[LeadingChunk]:
        """Yield the first chunk of each complete document in the chosen form, in the order of the token ids."""
        query = """SELECT id, record_key, tokens, chunks.context_length - first_token, preamble_token_count
            FROM documents JOIN document_chunks ON document_id = id JOIN chunks USING (key)
            WHERE copies AND NOT context_token_count AND first_token <= 1 ORDER BY tokens"""
        for document_id, record_key, token_bytes, bos_count, preamble_token_count in self.connection.execute(query):
            token_ids = Chunk.from_bytes(token_bytes, 0).tokens[bos_count:]
            yield LeadingChunk(document_id, record_key, token_ids, preamble_token_count)

    def iter_text_blocks(self, document_id: int) -> Iterator[str]:
        """Yield the text of the document `document_id` in consecutive blocks."""
        query = "SELECT text FROM sections WHERE document_id = ? ORDER BY start"
        return (text for (text,) in self.connection.execute(query, [document_id]))

    def get_text(self, document_id: int, start: int, end: int) -> str:
        """Return the characters of the document `document_id` from offset `start` to offset `end`."""
        query = "SELECT start, text FROM sections WHERE document_id = ? AND start > ? AND start < ? ORDER BY start"
        rows = self.connection.execute(query, (abs(document_id), start - SECTION_CHARACTERS, end))
        return "".join(text[max(0, start - offset) : end - offset] for offset, text in rows)

    def get_text_length(self, document_id: int) -> int:
        """Return the number of characters in the document `document_id`."""
        query = "SELECT start, text FROM sections WHERE document_id = ? ORDER BY start DESC LIMIT 1"
        offset, text = self.connection.execute(query, [document_id]).fetchone() or (0, "")
        return offset + len(text)

    def iter_document_chunks(self, document_id: int, after_offset: int = -1) -> Iterator[DocumentChunk]:
        """Yield the chunks of the document `document_id` that end after the character `after_offset`, in order."""
        query = """SELECT tokens, context_length, first_token, context_start, offsets
            FROM document_chunks JOIN chunks USING (key) WHERE document_id = ? AND end > ? ORDER BY end, first_token"""
        rows = self.connection.execute(query, (document_id, after_offset))
        for token_bytes, context_length, first_token, context_start, offsets in rows:
            starts, ends = np.frombuffer(offsets, np.int32).reshape(2, -1).astype(np.int64) + context_start
            yield DocumentChunk(Chunk.from_bytes(token_bytes, context_length), first_token, context_start, starts, ends)

    def find_token_span(self, document_id: int, start: int, end: int) -> TokenSpan | None:
        """Return the scored tokens that overlap the characters from `start` to `end`, or None if there are none."""
        parts = list(takewhile(lambda part: part.starts[0] < end, self.iter_document_chunks(document_id, start)))
        if not parts:
            return None
        token_starts = np.concatenate([part.starts for part in parts])
        token_ends = np.concatenate([part.ends for part in parts])
        first_token = parts[0].start_token + int(token_ends.searchsorted(start, "right"))
        end_token = parts[0].start_token + int(token_starts.searchsorted(end))
        return TokenSpan(document_id, parts, first_token, end_token) if first_token < end_token else None

    def _find_document_id(self, digest: bytes) -> int | None:
        """Return the id of the document whose hash is `digest`, or None if it is not stored."""
        return self.query_value("SELECT id FROM documents WHERE digest = ?", digest)

    def _insert_document(self, rendering: RenderedText, digest: bytes, record_key: int, form: str) -> int:
        """Store the text, layout and given token ids of a new `rendering`, and return its document id."""
        has_token_ids = rendering.tokens is not None
        document_id = self.connection.execute(
            """INSERT INTO documents (digest, record_key, form, is_templated, has_token_ids, context_length)
            VALUES (?, ?, ?, ?, ?, ?)""",
            (digest, record_key, form, rendering.is_templated, has_token_ids, rendering.context_length),
        ).lastrowid
        assert document_id is not None
        rows = ((document_id, offset, text) for offset, text in _iter_sections(rendering.text.iter_blocks()))
        self.connection.executemany("INSERT INTO sections VALUES (?, ?, ?)", rows)
        if rendering.content_spans is not None:
            layout = rendering.content_spans, rendering.system_spans, rendering.answers or ()
            row = document_id, *map(serialize_spans, layout)
            self.connection.execute("INSERT INTO layouts VALUES (?, ?, ?, ?)", row)
        if rendering.tokens is not None:
            token_bytes = np.array(rendering.tokens, np.int64).tobytes()
            self.connection.execute("INSERT INTO token_ids VALUES (?, ?)", (document_id, token_bytes))
        return document_id


@contextmanager
def open_index() -> Iterator[DocumentIndex]:
    """Create an empty index in a temporary database, which is deleted when the block ends."""
    with open_temporary_database(SCHEMA) as connection:
        yield DocumentIndex(connection)


def compute_digest(rendering: RenderedText) -> bytes:
    """Hash everything in `rendering` that decides which tokens are scored."""
    hasher = hashlib.blake2b(b"%d %d " % (rendering.is_templated, rendering.context_length), digest_size=16)
    for block in rendering.text.iter_blocks():
        hasher.update(block.encode())
    if rendering.tokens is not None:
        hasher.update(rendering.tokens.ids.tobytes())
    return hasher.digest()


def _iter_sections(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Split consecutive text `blocks` into sections of bounded size, and yield each with its character offset."""
    block_offset = 0
    for block in blocks:
        for start in range(0, len(block), SECTION_CHARACTERS):
            yield block_offset + start, block[start : start + SECTION_CHARACTERS]
        block_offset += len(block)
