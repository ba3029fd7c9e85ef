"""Secret and PII detection in raw text, in rendered records and in examples."""

from .builtin import BUILTIN_KINDS
from .decoys import COMPARED_CHARACTERS, DecoyFormats
from .detector import SecretDetector, get_legacy_fingerprints
from .in_examples import SecretExamples, extract_secret_examples, find_secret_spans
from .in_records import Occurrence, RecordSecrets, count_unread_fields
from .rules import Match
