"""Rules for keys and tokens that their own syntax or randomness identifies."""

import re

from .rules import KeywordRule, LineRule, build_predicate_validator

_BASE64 = "[A-Za-z0-9+/=]"
_BASE64_URL = "[A-Za-z0-9_-]"
_VENDORS = (
    *("sk", "pk", "rk", "ghp", "gho", "ghu", "ghs", "ghr", "github_pat", "glpat", "hf", "npm", "pypi", "whsec", "SG"),
    *(f"xox{letter}" for letter in "abcdeoprs"),
)
_LONG_TOKEN = re.compile(r"[A-Za-z0-9+/_-]{20}")
_CHARACTER_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")  # One component of a camelCase identifier.
_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}(?![a-z])")
_VOWEL = re.compile("[aeiouy]", re.IGNORECASE)


def is_random_token(text: str) -> bool:
    """Return whether `text` mixes letters with digits or both cases, and is not mostly words as an identifier is."""
    runs = _CHARACTER_RUN.findall(text)
    letter_count = sum(len(run) for run in runs if run.isalpha())
    has_one_case = text.islower() or text.isupper()
    if letter_count < 3 or (has_one_case and not _has_digit(text)):
        return False
    if re.fullmatch("[0-9a-fA-F-]{24,}", text):
        return True
    segments = re.split("[-_/]+", text)
    if any(map(_is_random_segment, segments)):
        return True
    pronounceable_words = (word for word in _WORD.findall(text) if 4 * len(_VOWEL.findall(word)) >= len(word) - 1)
    return sum(map(len, pronounceable_words)) < 0.6 * letter_count and len(runs) >= 1.5 * len(segments) + 1.5


def _is_random_segment(segment: str) -> bool:
    """Return whether an alphanumeric `segment` is long and changes character class more often than camelCase does."""
    if len(segment) < 16:
        return False
    min_run_count = 4 if segment.islower() or segment.isupper() else len(segment) / 3
    return len(_CHARACTER_RUN.findall(segment)) >= min_run_count


def _is_base64_key(text: str) -> bool:
    """Return whether `text` is random Base64 and not a path. Without `+` or `/`, the next rules decide."""
    if "+" not in text and "/" not in text:
        return False
    word_length = sum(map(len, re.findall("[a-z]{5,}", text)))
    is_path = text.count("/") > len(text) / 6 or word_length > 0.4 * len(text)
    return not is_path and is_random_token(text)


def _is_vendor_key(text: str) -> bool:
    """Return whether `text`, which has a vendor's prefix, is a key and not an identifier such as `hf_hub_download`."""
    if _has_digit(text):
        return True
    return len(text) >= 24 and len(_CHARACTER_RUN.findall(text)) >= len(text) / 4 and not text.islower()


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


# The header is the same for every key, so only the body is the secret.
PRIVATE_KEY_RULE = KeywordRule(
    "private_key",
    ["-----BEGIN"],
    re.compile(
        r" [A-Z0-9 ]{0,40}PRIVATE KEY(?: BLOCK)?-----(?:\s++|[\w-]{1,40}: .{0,500}){0,20}+"
        rf"(?P<secret>{_BASE64}{{8,}}+(?:\s++(?:{_BASE64}{{16,}}+|{_BASE64}++(?=\s*+[-=])))*+)"
    ),
)
JWT_RULE = KeywordRule(
    "jwt",
    ["eyJ"],
    re.compile(rf"(?<!{_BASE64_URL})eyJ{_BASE64_URL}{{8,}}+(?:\.{_BASE64_URL}{{2,}}+){{1,4}}+"),
    includes_keyword=True,
)
KEY_RULES = (
    LineRule(
        "key",
        _LONG_TOKEN,
        re.compile(r"(?<![A-Za-z0-9+/_.-])[A-Za-z0-9+][A-Za-z0-9+/]{31,}+={0,2}(?![_-])"),
        build_predicate_validator(_is_base64_key),
    ),
    KeywordRule(
        "key",
        [vendor + separator for vendor in _VENDORS for separator in "-_."],
        re.compile(rf"(?<!{_BASE64_URL})(?:{'|'.join(_VENDORS)})[-_.](?:{_BASE64_URL}{{22}}\.)?{_BASE64_URL}{{8,}}+"),
        build_predicate_validator(_is_vendor_key),
        includes_keyword=True,
    ),
    KeywordRule(
        "key",
        ["AKIA", "ASIA"],
        re.compile(r"(?<![A-Za-z0-9])A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])"),
        includes_keyword=True,
    ),
    LineRule(
        "key",
        _LONG_TOKEN,
        re.compile(rf"(?<!{_BASE64_URL}){_BASE64_URL}{{20,}}+"),
        build_predicate_validator(is_random_token),
    ),
)
