"""Short answers, such as a diagnosis, that carry too little information to be spans one by one.

One reproduced word may be a guess. A model that reproduces a large fraction of the record-specific answers does not
guess, so they are judged together.
"""

import re
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lmextract.storage import open_temporary_database

from ..index.chunking import TokenSpan
from ..index.database import Document, DocumentIndex
from .passages import RunFinder, mask_allowed_tokens
from .phrase_matcher import PhraseMatcher
from .token_information import InformationEstimator

MAX_ANSWER_CHARACTERS = 160  # about the length of the shortest passage
MIN_REPRODUCED_FRACTION = 1 / 4  # of the distinct values
WORD_PATTERN = re.compile(r"\w+")
SCHEMA = """
CREATE TABLE words (word, record_key, PRIMARY KEY (word, record_key)) WITHOUT ROWID;
CREATE TABLE answer_values (value PRIMARY KEY, bits, is_reproduced) WITHOUT ROWID;
CREATE TABLE reproducing_documents (id INTEGER PRIMARY KEY);
"""


class ShortAnswer(NamedTuple):
    """An answer with a value: the words that are not in its prompt, and that few records have in a short answer."""

    token_span: TokenSpan
    value: str
    value_bits: np.ndarray  # for each token, its information if it is part of the value, and else 0
    run: TokenSpan | None  # the reproduced run that covers the answer


@dataclass(frozen=True)
class ShortAnswerFinder:
    """Finds the short answers in `index` that lie in the runs of `find_runs`, if enough of them do."""

    index: DocumentIndex
    estimator: InformationEstimator
    find_runs: RunFinder
    allowlist: PhraseMatcher
    follows_own_prompt: Callable[[TokenSpan], bool] | None  # selects the answers that count as reproduced; all if None
    max_record_count: int  # A word in the short answers of more distinct records is not part of a value.
    min_value_bits: float  # of one answer
    min_total_bits: float  # of the distinct reproduced values together

    def iter_reproduced_answers(self) -> Iterator[tuple[Document, ShortAnswer]]:
        """Yield each reproduced answer with its document, unless the distinct values are too few or uninformative."""
        with open_temporary_database(SCHEMA) as database:
            if not self._store_words(database):
                return
            self._store_values(database)
            query = "SELECT count(*), total(is_reproduced), total(bits * is_reproduced) FROM answer_values"
            value_count, reproduced_count, reproduced_bits = database.execute(query).fetchone()
            if reproduced_count < MIN_REPRODUCED_FRACTION * value_count or reproduced_bits < self.min_total_bits:
                return
            for (document_id,) in database.execute("SELECT id FROM reproducing_documents ORDER BY id"):
                document = self.index.get_document(document_id)
                yield from ((document, answer) for answer in self._iter_answers(database, document) if answer.run)

    def _store_words(self, database: sqlite3.Connection) -> bool:
        """Store the records that have each word in a short answer. Return whether there is a short answer."""
        has_answers = False
        for document in self.index.iter_documents(include_variants=True):
            for start, end in self._get_answer_ranges(document):
                has_answers = True
                words = _extract_words(self.index.get_text(document.id, start, end))
                rows = ((word, document.record_key) for word in words)
                database.executemany("INSERT OR IGNORE INTO words VALUES (?, ?)", rows)
        return has_answers

    def _store_values(self, database: sqlite3.Connection) -> None:
        """Store each distinct value, whether any answer reproduces it, and the documents of those answers."""
        for document in self.index.iter_documents(include_variants=True):
            for answer in self._iter_answers(database, document):
                database.execute(
                    """INSERT INTO answer_values VALUES (?, ?, ?) ON CONFLICT (value)
                    DO UPDATE SET is_reproduced = is_reproduced OR excluded.is_reproduced""",
                    (answer.value, float(answer.value_bits.sum()), answer.run is not None),
                )
                if answer.run:
                    database.execute("INSERT OR IGNORE INTO reproducing_documents VALUES (?)", [document.id])

    def _get_answer_ranges(self, document: Document) -> list[tuple[int, int]]:
        """Return the character ranges of the short answers of `document`, except those that are only context."""
        return [
            (start, end)
            for start, end in self.index.get_layout(document.id).answer_spans.tolist()
            if end > document.context_length and end - start <= MAX_ANSWER_CHARACTERS
        ]

    def _iter_answers(self, database: sqlite3.Connection, document: Document) -> Iterator[ShortAnswer]:
        """Yield the short answers of `document` whose value is not allowed and carries `min_value_bits`."""
        runs = None
        for start, end, value_words in self._iter_value_words(database, document):
            token_span = self.index.find_token_span(document.id, start, end)
            if token_span is None or self.allowlist.contains_value(
                self.index.get_text(document.id, start, end).strip()
            ):
                continue
            token_starts = token_span.gather_values(lambda part: part.starts)[:, None] - start
            token_ends = token_span.gather_values(lambda part: part.ends)[:, None] - start
            word_starts, word_ends = np.array([word.span() for word in value_words]).T
            is_value = ((token_starts < word_ends) & (token_ends > word_starts)).any(axis=1)
            is_value &= ~mask_allowed_tokens(self.index, token_span, self.allowlist)
            value_bits = self.estimator.get_max_bits(token_span.token_ids) * is_value
            if value_bits.sum() < self.min_value_bits:
                continue
            if runs is None:
                runs = list(self.find_runs(document, 1))
                run_starts, run_ends = np.array([(run.start_token, run.end_token) for run in runs]).reshape(-1, 2).T
            covering = np.flatnonzero((run_starts <= token_span.start_token) & (token_span.end_token <= run_ends))
            is_reproduced = len(covering) and (self.follows_own_prompt is None or self.follows_own_prompt(token_span))
            value = " ".join(word[0].casefold() for word in value_words)
            yield ShortAnswer(token_span, value, value_bits, runs[covering[0]] if is_reproduced else None)

    def _iter_value_words(
        self, database: sqlite3.Connection, document: Document
    ) -> Iterator[tuple[int, int, list[re.Match[str]]]]:
        """Yield the character range of each short answer of `document` that has a value, and the value's words."""
        query = "SELECT 1 FROM words WHERE word = ? LIMIT 1 OFFSET ?"
        prompt_words: set[str] = set()
        prompt_end = 0
        for start, end in self._get_answer_ranges(document):
            prompt_words |= _extract_words(self.index.get_text(document.id, prompt_end, start))
            prompt_end = start
            value_words = [
                word
                for word in WORD_PATTERN.finditer(self.index.get_text(document.id, start, end))
                if word[0].casefold() not in prompt_words
                and not database.execute(query, (word[0].casefold(), self.max_record_count)).fetchone()
            ]
            if value_words:
                yield start, end, value_words


def _extract_words(text: str) -> set[str]:
    """Return the distinct case-folded words of `text`."""
    return {word.casefold() for word in WORD_PATTERN.findall(text)}
