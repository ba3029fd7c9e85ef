"""The detected secrets, passages and spans of one index, in tables of that index so that memory does not grow."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..metrics import LeakVerdict
from ..summary import FindingCounts, KindCounts
from .builder import IndexBuilder
from .chunking import TokenSpan
from .database import DocumentIndex

PASSAGE = "passage"
SPAN = "span"


class Detection(NamedTuple):
    """A distinct secret, passage or span, at the location where the model reproduces it most readily."""

    id: int
    is_secret: bool
    text: str
    kind: str
    document_id: int
    start_token: int  # the range of tokens in the document
    end_token: int
    start: int  # the range of characters in the document
    end: int
    counted_tokens: int  # the tokens that count toward the threshold of a passage or a span
    bits: float | None  # the information in a span
    leaked: bool  # This field and the following ones are the `LeakVerdict`.
    certain: bool
    greedy: bool
    probability_per_draw: float
    logprob: float


class Finding(NamedTuple):
    """A leaked detection, and whether the reference and the controls reproduce it too (None without them)."""

    detection: Detection
    by_reference: bool | None
    by_control: bool | None


# A finding is a detection that leaked. An occurrence is a location in any document that contains a finding's text.
SCHEMA = """
CREATE TABLE detections (
    id INTEGER PRIMARY KEY, is_secret, text, kind, document, first, last, start, end, counted_tokens, bits,
    leaked, certain, greedy, probability_per_draw, logprob, UNIQUE (is_secret, text)
);
CREATE TABLE reproductions (detection_id INTEGER PRIMARY KEY, by_reference, by_control);
CREATE TABLE occurrences (detection_id, document_id, start, end, PRIMARY KEY (detection_id, document_id, start));
CREATE INDEX occurrences_by_document ON occurrences (document_id, start);
CREATE TABLE findings (number INTEGER PRIMARY KEY, detection_id UNIQUE);
CREATE TABLE minimal_prompts (detection_id INTEGER PRIMARY KEY, token_ids);
"""
RANK_FINDINGS = f"""
INSERT INTO findings (detection_id)
SELECT finding.id FROM detections finding LEFT JOIN reproductions ON detection_id = finding.id WHERE leaked
ORDER BY
    coalesce(by_reference, 0) OR coalesce(by_control, 0),
    NOT is_secret,
    NOT EXISTS ( -- It contains a leaked secret.
        SELECT 1 FROM occurrences CROSS JOIN detections secret ON secret.id = occurrences.detection_id
        WHERE document_id = finding.document AND occurrences.start BETWEEN finding.start AND finding.end
        AND occurrences.end <= finding.end AND secret.is_secret
    ),
    NOT certain,
    kind = '{SPAN}',
    ( -- The number of distinct documents that contain it.
        SELECT count(DISTINCT document_id) FROM occurrences JOIN documents ON documents.id = document_id
        WHERE occurrences.detection_id = finding.id AND copies
    ),
    NOT greedy, bits DESC, counted_tokens DESC, logprob DESC, text
"""
# The other forms of a record are listed only if its chosen form does not contain the text.
SELECT_LOCATIONS = """
WITH located AS (SELECT * FROM occurrences JOIN locations USING (document_id) WHERE detection_id = ?)
SELECT DISTINCT source, record_number, record_id, offset + start, offset + end FROM located
WHERE is_chosen OR entry_index NOT IN (SELECT entry_index FROM located WHERE is_chosen)
ORDER BY entry_index, record_number, start
"""
MAX_COVER_DISTANCE = 4096  # in characters; it bounds the search for a finding that covers a span
SELECT_COVERED_SPANS = f"""
SELECT id FROM detections span WHERE kind = '{SPAN}' AND NOT EXISTS (
    SELECT 1 FROM occurrences covered WHERE covered.detection_id = span.id AND NOT EXISTS (
        SELECT 1 FROM occurrences covering CROSS JOIN detections finding ON finding.id = covering.detection_id
        WHERE covering.document_id = covered.document_id AND covering.end >= covered.end
        AND covering.start BETWEEN covered.start - {MAX_COVER_DISTANCE} AND covered.start
        AND finding.id != span.id AND finding.greedy >= span.greedy
    )
)
"""
COUNT_AFFECTED_RECORDS = """
SELECT count(*) FROM (
    SELECT DISTINCT source, record_number FROM locations WHERE document_id IN (
        SELECT document_id FROM occurrences JOIN detections ON id = detection_id WHERE kind = coalesce(?, kind)
    )
)
"""


class DetectionStore:
    """The detections in the index of `index_builder`. An index holds at most one store."""

    def __init__(self, index_builder: IndexBuilder) -> None:
        self.index_builder = index_builder
        self.index = index_builder.index
        self.passage_token_count = 0  # in all records, with each copy counted
        self._execute = index_builder.index.connection.execute
        index_builder.index.connection.executescript(SCHEMA)

    def add_detection(
        self,
        text: str,
        kind: str,
        location: tuple[int, ...],
        counted_tokens: int,
        verdict: LeakVerdict,
        bits: float | None = None,
    ) -> None:
        """Store a detection, unless the same `text` is already stored with a `verdict` that is at least as severe.

        `location` is (document id, first token, last token, start character, end character). A span never replaces a
        passage.
        """
        is_secret = kind not in (PASSAGE, SPAN)
        # A log-probability that a server did not report is stored as NULL, and compares as −∞.
        query = """SELECT kind, leaked, certain, greedy, probability_per_draw, ifnull(logprob, -9e999)
            FROM detections WHERE is_secret = ? AND text = ?"""
        stored = self._execute(query, (is_secret, text)).fetchone()
        if stored is None or (kind != SPAN, *verdict) > (stored[0] != SPAN, *stored[1:]):
            row = None, is_secret, text, kind, *location, counted_tokens, bits, *verdict
            self._execute(f"REPLACE INTO detections VALUES ({', '.join('?' * len(row))})", row)

    def get_excerpt(self, detection: Detection) -> TokenSpan:
        """Return the tokens of `detection` in its document."""
        surrounding = self.index.find_token_span(detection.document_id, detection.start - 1, detection.end + 1)
        assert surrounding
        return surrounding.get_subspan(detection.start_token, detection.end_token)

    def iter_leaked_detections(self) -> Iterator[Detection]:
        return self._select_detections("WHERE leaked")

    def iter_secrets(self) -> Iterator[Detection]:
        """Yield each distinct secret, whether or not it leaks."""
        return self._select_detections("WHERE is_secret")

    def iter_secrets_by_severity(self) -> Iterator[Detection]:
        """Yield each distinct secret: the leaked ones first, and then by descending sampling probability."""
        return self._select_detections(
            "WHERE is_secret ORDER BY NOT leaked, probability_per_draw DESC, logprob DESC, text"
        )

    def iter_secret_matches(self, document_id: int, start: int, end: int) -> Iterator[tuple[str, int, int, bool]]:
        """Yield (text, start, end, leaked) for each secret that overlaps these characters of a document."""
        # Secrets rarely nest, so only the last few matches that start before the range are examined.
        query = """SELECT matches.text, matches.start, matches.end, coalesce(leaked, 0) FROM (
                SELECT * FROM (SELECT * FROM secret_matches WHERE document_id = :document AND start < :start
                    ORDER BY start DESC LIMIT 8)
                UNION ALL SELECT * FROM secret_matches
                    WHERE document_id = :document AND start >= :start AND start < :end
            ) matches LEFT JOIN detections ON is_secret = 1 AND detections.text = matches.text
            WHERE matches.end > :start"""
        return self._execute(query, {"document": document_id, "start": start, "end": end})

    def is_leaked_secret(self, text: str) -> bool:
        return bool(
            self._select_value("SELECT count(*) FROM detections WHERE is_secret = 1 AND text = ? AND leaked", text)
        )

    def mark_reproduced_by(self, detection_id: int, reference: bool | None, control: bool | None) -> None:
        """Record whether the `reference` model and the `control` text reproduce a detection too."""
        self._execute("REPLACE INTO reproductions VALUES (?, ?, ?)", (detection_id, reference, control))

    def set_minimal_prompt(self, detection_id: int, packed_token_ids: bytes) -> None:
        self._execute("INSERT INTO minimal_prompts VALUES (?, ?)", (detection_id, packed_token_ids))

    def get_minimal_prompt(self, detection_id: int) -> bytes:
        return self._select_value("SELECT token_ids FROM minimal_prompts WHERE detection_id = ?", detection_id)

    def add_known_occurrences(self) -> None:
        """Add the occurrences that a text search could miss: a template may escape the characters of a secret."""
        self._execute(
            """INSERT OR IGNORE INTO occurrences
            SELECT detections.id, document_id, secret_matches.start, secret_matches.end
            FROM detections JOIN secret_matches USING (text) JOIN documents ON documents.id = document_id
            WHERE leaked AND is_secret AND secret_matches.end > context_length"""
        )
        self._execute(
            "INSERT OR IGNORE INTO occurrences SELECT id, document, start, end FROM detections WHERE NOT is_secret"
        )

    def add_occurrence(self, detection_id: int, document_id: int, start: int, end: int) -> None:
        self._execute("INSERT OR IGNORE INTO occurrences VALUES (?, ?, ?, ?)", (detection_id, document_id, start, end))

    def remove_covered_spans(self) -> None:
        """Remove each span that occurs only inside other findings, such as those from another form of its record."""
        for (detection_id,) in self._execute(SELECT_COVERED_SPANS).fetchall():
            self._execute("DELETE FROM detections WHERE id = ?", [detection_id])
            self._execute("DELETE FROM occurrences WHERE detection_id = ?", [detection_id])
            self._execute("DELETE FROM reproductions WHERE detection_id = ?", [detection_id])

    def rank_findings(self) -> None:
        """Assign numbers from 1 to the leaked detections, by severity. All occurrences must have been added."""
        self._execute(RANK_FINDINGS)

    def iter_findings(self) -> Iterator[Finding]:
        """Yield the findings in the order of `rank_findings`."""
        query = """SELECT by_reference, by_control, detections.* FROM findings JOIN detections ON id = detection_id
            LEFT JOIN reproductions USING (detection_id) ORDER BY number"""
        for by_reference, by_control, *row in self._execute(query):
            flags = (None if flag is None else bool(flag) for flag in (by_reference, by_control))
            yield Finding(Detection._make(row), *flags)

    def get_locations(self, detection_id: int) -> list[dict[str, Any]]:
        """Return the `records` column of a finding: each location whose text contains it."""
        names = "source", "record", "id", "start", "end"
        return [dict(zip(names, row, strict=True)) for row in self._execute(SELECT_LOCATIONS, [detection_id])]

    def get_documents_by_severity(self, limit: int) -> list[int]:
        """Return the ids of up to `limit` documents that contain a finding, ordered by their most severe one."""
        query = """SELECT document_id FROM occurrences JOIN findings USING (detection_id)
            JOIN documents ON id = document_id WHERE copies OR variant_copies
            GROUP BY document_id ORDER BY min(number), document_id LIMIT ?"""
        return [document_id for (document_id,) in self._execute(query, [limit])]

    def get_marks(self, document_id: int, limit: int) -> list[tuple[int, int, int]]:
        """Return (start, end, finding number) for the first `limit` occurrences in a document."""
        query = """SELECT start, end, number FROM occurrences JOIN findings USING (detection_id)
            WHERE document_id = ? ORDER BY start LIMIT ?"""
        return self._execute(query, (document_id, limit)).fetchall()

    def count_leaked_detections(self) -> int:
        return self._select_value("SELECT count(*) FROM detections WHERE leaked")

    def count_secrets(self) -> int:
        return self._select_value("SELECT count(*) FROM detections WHERE is_secret")

    def count_uncertain_findings(self) -> int:
        """Return the number of findings that depend on half-precision scores."""
        return self._select_value("SELECT count(*) FROM detections WHERE leaked AND NOT certain")

    def count_reproduced_by_reference(self) -> int:
        return self._select_value("SELECT count(*) FROM reproductions WHERE by_reference")

    def count_reproduced_by_control(self) -> int:
        return self._select_value("SELECT count(*) FROM reproductions WHERE by_control")

    def get_counts(self) -> FindingCounts:
        """Return the summary's counts. The affected records are those whose occurrences have been added."""
        query = "SELECT kind, count(*), sum(leaked), sum(greedy) FROM detections WHERE is_secret GROUP BY kind"
        kinds: dict[str, KindCounts] = {}
        greedy_count = 0
        for kind, count, leaked_count, kind_greedy_count in self._execute(query):
            kinds[self.index_builder.detector.get_label(kind)] = {"count": count, "leaked": leaked_count}
            greedy_count += kind_greedy_count
        token_count = self.index.count_tokens()
        return {
            "records": self.index.count_records(),
            "tokens_read": token_count,
            # Passages in variants of a record count too, although `tokens_read` excludes the variants.
            "tokens_reproduced": min(self.passage_token_count, token_count),
            "passages": self._select_value("SELECT count(*) FROM detections WHERE kind = ? AND NOT is_secret", PASSAGE),
            "spans": self._select_value("SELECT count(*) FROM detections WHERE kind = ? AND NOT is_secret", SPAN),
            "records_with_spans": self._select_value(COUNT_AFFECTED_RECORDS, SPAN),
            "records_with_findings": self._select_value(COUNT_AFFECTED_RECORDS, None),
            "secrets": sum(counts["count"] for counts in kinds.values()),
            "secrets_leaked": sum(counts["leaked"] for counts in kinds.values()),
            "secrets_greedy": greedy_count,
            "kinds": kinds,
        }

    def _select_detections(self, clauses: str) -> Iterator[Detection]:
        """Yield the detections that the SQL `clauses` select."""
        return map(Detection._make, self._execute(f"SELECT * FROM detections {clauses}"))

    def _select_value(self, query: str, *parameters: Any) -> Any:
        """Return the first column of the first row of `query`."""
        return self._execute(query, parameters).fetchone()[0]


def count_distinct_records(index: DocumentIndex) -> int:
    """Return the number of records in `index`, with exact copies counted once."""
    return index.connection.execute("SELECT count(DISTINCT record_key) FROM documents").fetchone()[0]
