"""A dictionary of terms on disk, which finds their occurrences in linear time and constant memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, compress, count
from sqlite3 import Connection

from lmextract.data.secrets import Match
from lmextract.data.secrets.normalization import is_word_character, normalize_text
from lmextract.storage import open_temporary_database

FILTER_BITS = 2**28
MAX_PREFIX_TOKENS = 32  # The filter holds the prefixes of a term up to this length.
MAX_REJECTED_TOKENS = 2**15
MIN_TERM_LENGTH = 4  # Letters and digits. A shorter term would match by chance, unless it is a word.
MIN_WORD_LENGTH = 3
MIN_CJK_WORD_LENGTH = 2
MIN_RESPELLED_LENGTH = 9  # A term with this many letters and digits also matches with other separators.

# A run of letters, or one digit, or one character of a script that has no spaces.
_TOKEN = re.compile(r"([^\W\d_\u0e00-\u0eff\u2e80-\U0010ffff]+|[^\W_])")
_ASCII_TOKEN = re.compile("([a-z]+|[0-9])")  # The same for folded ASCII text, and faster.
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
_PERCENT_ESCAPE = re.compile(r"%(?:25(?=40))?[2-7][0-9a-f]")
_SCHEMA = """
CREATE TABLE terms (hash INTEGER, text BLOB, kind TEXT, PRIMARY KEY (hash, text)) WITHOUT ROWID;
CREATE TABLE lengths (prefix_hash INTEGER, token_count INTEGER, PRIMARY KEY (prefix_hash, token_count)) WITHOUT ROWID;
CREATE TABLE spellings (key BLOB PRIMARY KEY, text BLOB, kind TEXT) WITHOUT ROWID;
"""


def fold_text(text: str) -> str:
    """Return `text` in lowercase, with plain separators and with blanks for escapes, at the same length."""
    folded = normalize_text(text).lower().replace("ς", "σ")
    return _PERCENT_ESCAPE.sub(lambda escape: " " * len(escape[0]), folded) if "%" in folded else folded


def compute_term_key(text: str) -> str:
    """Return the lowercase letters and digits of `text`, which all spellings of a value share."""
    return _NOT_ALPHANUMERIC.sub("", fold_text(text))


def encode_text(text: str) -> bytes:
    """Encode `text` for SQLite or for a hash, including any lone surrogate."""
    return text.encode(errors="surrogatepass")


def decode_text(data: bytes) -> str:
    """Invert `encode_text`."""
    return data.decode(errors="surrogatepass")


class TermIndex:
    """Terms in the SQLite database `connection`, behind a Bloom filter of the token prefixes of each.

    The filter has a fixed size. As it fills, more lookups reach the database, and the results stay the same.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._filter = bytearray(FILTER_BITS // 8)
        self._rejected_tokens = set[str]()  # A cache of tokens with which no term starts.
        self._is_empty = True

    def add_term(self, text: str, kind: str) -> None:
        """Add the term `text` of `kind`. A term that is too short to be searched for only gets its spelling stored."""
        key = compute_term_key(text)
        data = encode_text(text)
        self._connection.execute("INSERT OR IGNORE INTO spellings VALUES (?, ?, ?)", (encode_text(key), data, kind))
        if not _is_searchable(key):
            return
        prefix_hash = 0
        tokens = tuple(_TOKEN.findall(fold_text(text)))
        for token in tokens[:MAX_PREFIX_TOKENS]:
            prefix_hash = hash((prefix_hash, token))
            self._set_bit(prefix_hash)
        self._set_bit(~prefix_hash)  # Marks the end of a term, or of its longest prefix.
        if len(tokens) >= MAX_PREFIX_TOKENS:
            self._connection.execute("INSERT OR IGNORE INTO lengths VALUES (?, ?)", (prefix_hash, len(tokens)))
        self._connection.execute("INSERT OR IGNORE INTO terms VALUES (?, ?, ?)", (hash(tokens), data, kind))
        self._rejected_tokens.clear()
        self._is_empty = False

    def get_first_spelling(self, text: str) -> tuple[str, str] | None:
        """Return the text and kind of the first term that has the letters and digits of `text`, or None."""
        key = encode_text(compute_term_key(text))
        row = self._connection.execute("SELECT text, kind FROM spellings WHERE key = ?", [key]).fetchone()
        return (decode_text(row[0]), row[1]) if row else None

    def find_terms(self, text: str) -> Iterator[tuple[Match, str]]:
        """Yield each occurrence in `text` that splits no word or number, with its term. Occurrences may overlap."""
        if self._is_empty:
            return
        folded = fold_text(text)
        segments = (_ASCII_TOKEN if folded.isascii() else _TOKEN).split(folded)  # Separators alternate with tokens.
        tokens = segments[1::2]
        token_starts: list[int] = []
        for first_index, end_index in self._iter_candidates(tokens):
            candidate = tokens[first_index:end_index]
            query = "SELECT text, kind FROM terms WHERE hash = ?"
            for data, kind in self._connection.execute(query, [hash(tuple(candidate))]):
                term = decode_text(data)
                if _TOKEN.findall(fold_text(term)) == candidate:
                    token_starts = token_starts or list(accumulate(map(len, segments)))[::2]
                    end = token_starts[end_index - 1] + len(candidate[-1])
                    if span := _verify_occurrence(term, text, folded, token_starts[first_index], end):
                        yield Match(*span, kind), term

    def _iter_candidates(self, tokens: list[str]) -> Iterator[tuple[int, int]]:
        """Yield each range of `tokens` that the filter cannot rule out as a term."""
        if len(self._rejected_tokens) > MAX_REJECTED_TOKENS:
            self._rejected_tokens.clear()
        new_tokens = set(tokens) - self._rejected_tokens
        first_tokens = {token for token in new_tokens if self._has_bit(hash((0, token)))}
        self._rejected_tokens |= new_tokens - first_tokens
        for first_index in compress(count(), map(first_tokens.__contains__, tokens)) if first_tokens else ():
            prefix_hash = 0
            for length, token in enumerate(tokens[first_index : first_index + MAX_PREFIX_TOKENS], 1):
                prefix_hash = hash((prefix_hash, token))
                if not self._has_bit(prefix_hash):
                    break
                if not self._has_bit(~prefix_hash):
                    continue
                if length < MAX_PREFIX_TOKENS:
                    yield first_index, first_index + length
                else:
                    query = "SELECT token_count FROM lengths WHERE prefix_hash = ? AND token_count <= ?"
                    rows = self._connection.execute(query, (prefix_hash, len(tokens) - first_index))
                    yield from ((first_index, first_index + token_count) for (token_count,) in rows)

    def _set_bit(self, value_hash: int) -> None:
        self._filter[value_hash % FILTER_BITS >> 3] |= 1 << (value_hash & 7)

    def _has_bit(self, value_hash: int) -> int:
        return self._filter[value_hash % FILTER_BITS >> 3] >> (value_hash & 7) & 1


@contextmanager
def open_term_index() -> Iterator[TermIndex]:
    """Yield an empty index in a temporary database."""
    with open_temporary_database(_SCHEMA) as connection:
        yield TermIndex(connection)


def _is_searchable(key: str) -> bool:
    """Return whether a term with the letters and digits `key` is long enough not to match by chance."""
    if not key.isalpha():
        return len(key) >= MIN_TERM_LENGTH
    return len(key) >= (MIN_WORD_LENGTH if is_word_character(key[0]) else MIN_CJK_WORD_LENGTH)


def _verify_occurrence(term: str, text: str, folded: str, start: int, end: int) -> tuple[int, int] | None:
    """Return the span of `term` if `text[start:end]`, which has its tokens, is an occurrence. `folded` folds `text`."""
    if any(0 < offset < len(text) and folded[offset - 1 : offset + 1].isdigit() for offset in (start, end)):
        return None
    if term.isalpha() and not term.islower() and text[start:end].islower():  # The name Will is not the verb.
        return None
    folded_term = fold_text(term)
    first_token = _TOKEN.search(folded_term)
    assert first_token
    term_start = start - first_token.start()
    if term_start >= 0 and folded.startswith(folded_term, term_start):
        return term_start, term_start + len(term)
    if len(compute_term_key(term)) >= MIN_RESPELLED_LENGTH and end - start <= 2 * len(term):
        return start, end
    return None
