"""Named-entity recognition of people and locations with a transformers token classifier."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from lmextract.base import require, wrap_errors

from .normalization import is_word_character
from .rules import Match

# The entity types of CoNLL, OntoNotes and the usual PII models, without their `B-` or `I-` prefix and separators.
_ENTITY_TYPES = {
    "person": re.compile(r"PER|PERS|PERSON|PATIENT|(?:FIRST|GIVEN|MIDDLE|LAST|SUR|FULL|PERSON)?NAME\d?|NAMESTUDENT"),
    "location": re.compile(r"LOC|LOCATION|GPE|CITY|STREET|(?:STREET)?ADDRESS|BUILDINGNUM(?:BER)?|(?:ZIP|POST)CODE"),
}
ENTITY_KINDS = tuple(_ENTITY_TYPES)
MAX_WINDOW_TOKENS = 512
MIN_ENTITY_LENGTH = 2


class EntityRecognizer:
    """Finds people and locations with `classify`, a token-classification pipeline that groups tokens into entities."""

    def __init__(self, classify: Callable[[str], Iterable[Mapping[str, Any]]]) -> None:
        self._classify = classify
        self._matches_by_digest: dict[bytes, tuple[Match, ...]] = {}  # An audit scans each text several times.

    def find_matches(self, text: str) -> tuple[Match, ...]:
        """Return the entities in `text` as whole words. Each distinct text is classified once."""
        if not any(map(str.isalpha, text)):
            return ()
        encoded = text.encode(errors="replace")  # A lone surrogate, which tokenizers reject, becomes one `?`.
        digest = hashlib.blake2b(encoded, digest_size=16).digest()
        if digest not in self._matches_by_digest:
            self._matches_by_digest[digest] = _merge_entities(text, self._classify(encoded.decode()))
        return self._matches_by_digest[digest]


def _get_entity_kind(label: str) -> str | None:
    """Return `person` or `location` for a classifier's `label`, or None for any other entity type."""
    entity_type = re.sub(r"^[BIELSU]-|[_ -]", "", label.upper())
    return next((kind for kind, pattern in _ENTITY_TYPES.items() if pattern.fullmatch(entity_type)), None)


def _merge_entities(text: str, entities: Iterable[Mapping[str, Any]]) -> tuple[Match, ...]:
    """Extend `entities` to whole words of `text`, and join those that overlap or are consecutive words of one kind."""
    matches: list[Match] = []
    for entity in sorted(entities, key=lambda entity: entity["start"]):
        kind = _get_entity_kind(entity["entity_group"])
        if kind is None or (matches and entity["end"] <= matches[-1].end):
            continue
        start, end = _align_to_words(text, entity["start"], entity["end"])
        if start == end:
            continue
        previous = matches[-1] if matches else None
        is_continuation = previous and previous.kind == kind and text[previous.end : start] in ("", " ", "-", "'")
        if previous and (start < previous.end or is_continuation):
            matches[-1] = previous._replace(end=max(end, previous.end))
        else:
            matches.append(Match(start, end, kind))
    return tuple(match for match in matches if match.end - match.start >= MIN_ENTITY_LENGTH)


def _align_to_words(text: str, start: int, end: int) -> tuple[int, int]:
    """Strip punctuation and spaces from `text[start:end]`, and then extend it to the nearest word boundaries."""
    while start < end and not text[start].isalnum():
        start += 1
    while start < end and not text[end - 1].isalnum():
        end -= 1
    if start == end:
        return start, end
    while start > 0 and is_word_character(text[start - 1]) and is_word_character(text[start]):
        start -= 1
    while end < len(text) and is_word_character(text[end - 1]) and is_word_character(text[end]):
        end += 1
    return start, end


@lru_cache(maxsize=1)
def load_entity_recognizer(model: str, device: str) -> EntityRecognizer:
    """Load the token classifier `model`, a hub name or a directory, onto `device`. Repository code never runs."""
    import transformers

    with wrap_errors(f"cannot load `ner={model}`", Exception):  # transformers and the hub client raise many types.
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
        require(
            any(map(_get_entity_kind, config.id2label.values())),
            f"`ner={model}` is not a token classifier with a label for people or locations, such as PER or LOC",
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        classifier = transformers.AutoModelForTokenClassification.from_pretrained(model, trust_remote_code=False)
        # RoBERTa reserves two positions.
        position_count = getattr(config, "max_position_embeddings", MAX_WINDOW_TOKENS) - 2
        tokenizer.model_max_length = min(tokenizer.model_max_length, position_count, MAX_WINDOW_TOKENS)
        pipeline = transformers.TokenClassificationPipeline(
            model=classifier,
            tokenizer=tokenizer,
            device=device,
            aggregation_strategy="simple",
            stride=tokenizer.model_max_length // 4,  # The number of tokens that consecutive windows share.
        )
    return EntityRecognizer(pipeline)
