"""Random replacements that have the format of the original text, and are the same for each occurrence of a value."""

import hashlib
import random
import re
import secrets
import string
import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache

from lmextract.data import BUILTIN_KINDS, DecoyFormats
from lmextract.data.secrets.builtin import build_scanner
from lmextract.data.secrets.entities import ENTITY_KINDS
from lmextract.data.secrets.values import VALUE_KIND

from ..index.detection_store import PASSAGE, SPAN
from .term_index import TermIndex, compute_term_key, encode_text, fold_text

TEXT_KINDS = SPAN, PASSAGE
CACHED_VALUE_COUNT = 4096
MAX_CACHED_LENGTH = 1000
# How many candidates are drawn to find one that is no other original value, and that the detector accepts as its kind.
MAX_ATTEMPTS = 30
MAX_NATIONAL_ID_ATTEMPTS = 3000  # A checksum and a date of birth must both be valid.
VALIDATED_KINDS = "card", "iban", "phone", "national_id", "ip_address"
VOWELS = "aeiou"
CONSONANTS = "bcdfghklmnprstvz"

_WORD = re.compile(r"[^\W_]+")
_HEX_WORD = re.compile(r"(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{8,}")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PUBLIC_DOMAINS = "example|gmail|googlemail|outlook|hotmail|live|yahoo|icloud|aol|gmx|proton|protonmail|qq|163"
# The parts of a value that identify nobody, and are kept.
_PUBLIC_PARTS = {
    "email": re.compile(rf"(?:@|%40)(?:{_PUBLIC_DOMAINS})\.[a-z]+$|(?<=\.)[a-z]+$", re.IGNORECASE),
    "key": re.compile(r"^(?:[a-z]{2,6}[_-]){1,2}(?=[\w-]*\d)(?=[\w-]*[A-Za-z0-9]{16})|^A[KS]IA(?=[A-Z0-9]{16}$)"),
    "jwt": re.compile(r"(?<![^.])eyJ"),  # A header can hold a key id, and an audit reports it as a span.
    "phone": re.compile(r"^\+(?:[17]|2[07]|3[0-469]|4[013-9]|5[1-8]|6[0-6]|8[1246]|9[0-58]|\d{3})|^1(?=\D)"),
    "card": re.compile(r"^\d\d"),
    "iban": re.compile(r"^[A-Z]{2}"),
    "record_number": re.compile(r"^[A-Za-z]{1,4}(?=[\W_]?\d{4})"),
    "ip_address": re.compile(r"^[^:]*(?=:)"),
}


class ReplacementGenerator:
    """Derives replacements from a keyed hash, whose random key exists only in this object.

    `originals` holds the private values, so that all spellings of one get the same replacement, and none replaces
    another.
    """

    def __init__(self, originals: TermIndex) -> None:
        self._originals = originals
        self._key = secrets.token_bytes(32)
        self._replace_cached_value = lru_cache(CACHED_VALUE_COUNT)(self._replace_value)

    def replace_text(self, text: str, kind: str) -> str:
        """Return the replacement for `text`, which is a value or a finding of `kind`. It differs from `text`."""
        if not compute_term_key(text):  # A password can consist of symbols.
            stream = self._open_stream(text)
            return re.sub(r"\S", lambda _: stream.choice(string.ascii_letters), text)
        if kind in TEXT_KINDS:
            return self._replace_words(text, context=compute_term_key(text))
        return (self._replace_cached_value if len(text) <= MAX_CACHED_LENGTH else self._replace_value)(text, kind)

    def compute_tag(self, text: str) -> str:
        """Return eight hexadecimal digits that distinguish `text` from other texts."""
        return self._open_stream(text).read_bytes(4).hex()

    def _replace_value(self, value: str, kind: str) -> str:
        """Return the replacement of the first spelling of `value`, in the case and with the separators of `value`."""
        spelling, first_kind = self._originals.get_first_spelling(value) or (value, kind)
        replacement = self._generate_value(spelling, first_kind)
        if spelling == value:
            return replacement
        characters = compute_term_key(replacement)
        if len(characters) != len(compute_term_key(value)):
            return self._generate_value(value, kind)
        return _overlay_characters(value, characters)

    def _generate_value(self, value: str, kind: str) -> str:
        """Draw candidates for `value` until one is valid for its `kind` and is no original, or the attempts run out."""
        detected_kind = _detect_kind(value) if kind in VALIDATED_KINDS or kind not in BUILTIN_KINDS else None
        if kind not in BUILTIN_KINDS:
            is_name = kind in (VALUE_KIND, *ENTITY_KINDS, *TEXT_KINDS) and not _HEX_WORD.search(value.lower())
            if is_name and not detected_kind:
                return self._replace_words(value)
            kind = detected_kind or kind

        key = compute_term_key(value)
        stream = self._open_stream(key)
        attempt_count = MAX_NATIONAL_ID_ATTEMPTS if detected_kind == "national_id" else MAX_ATTEMPTS
        fallback = None
        is_fallback_original = True
        for _ in range(attempt_count):
            candidate = _draw_value(value, kind, stream)
            if compute_term_key(candidate) == key:
                continue
            is_original = self._originals.get_first_spelling(candidate) is not None
            if not is_original and (detected_kind != kind or _detect_kind(candidate) == kind):
                return candidate
            if is_fallback_original:  # The originals can fill a small format, such as that of a PIN.
                fallback = candidate
                is_fallback_original = is_original
        return fallback or self._replace_words(value)

    def _replace_words(self, text: str, context: str = "") -> str:
        """Replace each word of `text` with a pronounceable one of the same shape.

        A name or a number gets the same replacement everywhere. That of another word depends on `context` and on its
        position, since word frequencies would reveal a fixed substitution.
        """
        context_stream = self._open_stream(context) if context else None
        words = []
        for match in _WORD.finditer(fold_text(text)):
            word = match[0]
            original = text[match.start() : match.end()]
            is_name = original[0].isupper() or any(map(str.isdigit, word))
            stream = context_stream if context_stream and not is_name else self._open_stream(word)
            candidate = word
            while candidate == word:
                candidate = _draw_word(word, stream)
            words.append(candidate)
        return _overlay_characters(text, "".join(words))

    def _open_stream(self, text: str) -> "_KeyedRandom":
        """Return the random numbers that the key determines for `text`."""
        return _KeyedRandom(hashlib.blake2b(encode_text(text), key=self._key).digest())


class _KeyedRandom(random.Random):
    """A generator whose bits are BLAKE2b in counter mode under `key`, so that its output does not reveal its state."""

    def __init__(self, key: bytes) -> None:  # The base class's own state is not used.
        self._key = key
        self._block_count = 0
        self._buffer = b""

    def read_bytes(self, count: int) -> bytes:
        """Return the next `count` bytes of the stream."""
        while len(self._buffer) < count:
            self._buffer += hashlib.blake2b(self._block_count.to_bytes(8), key=self._key).digest()
            self._block_count += 1
        data = self._buffer[:count]
        self._buffer = self._buffer[count:]
        return data

    def getrandbits(self, bit_count: int, /) -> int:
        return int.from_bytes(self.read_bytes(bit_count // 8 + 1)) % (1 << bit_count)


def _detect_kind(value: str) -> str | None:
    """Return the built-in kind that the whole of `value` has without any label, or None."""
    matches = build_scanner(BUILTIN_KINDS).find_matches(value)
    return next((kind for start, end, kind in matches if end - start == len(value)), None)


def _draw_value(value: str, kind: str, stream: random.Random) -> str:
    """Return a random value with the format of `value` and, for a card or an IBAN, a valid checksum."""
    from stdnum import iban, luhn

    if kind == "birth_date" or (kind == "ip_address" and ":" not in value):
        segments = DecoyFormats({value: kind}).get_format(value).segment_choices
        # The last choice for a day can be the original 29 to 31, which not every month has.
        return "".join(stream.choice(choices[:28] if len(choices) == 29 else choices) for choices in segments)

    folded = fold_text(value)
    public_parts = _PUBLIC_PARTS[kind].finditer(value) if kind in _PUBLIC_PARTS else ()
    public_offsets = {offset for part in public_parts for offset in range(*part.span())}
    is_all_hex = kind == "ip_address" or bool(_UUID.fullmatch(folded))
    characters = []
    for word in _WORD.finditer(folded):
        is_hex = is_all_hex or bool(_HEX_WORD.fullmatch(word[0]))
        new_word = _draw_word(word[0], stream) if kind == "email" else _draw_characters(word[0], stream, is_hex)
        characters += [
            folded[offset] if offset in public_offsets else character
            for offset, character in enumerate(new_word, word.start())
        ]
    key = compute_term_key(value)
    characters[0] = _match_leading_digit(characters[0], key, stream)
    new_key = "".join(characters)
    if kind == "card" and new_key.isdecimal():
        new_key = new_key[:-1] + luhn.calc_check_digit(new_key[:-1])
    elif kind == "iban" and new_key.isascii():
        new_key = new_key[:2] + iban.calc_check_digits(new_key) + new_key[4:]
    return _overlay_characters(value, new_key)


def _draw_word(word: str, stream: random.Random) -> str:
    """Return a random word with the shape of the lowercase `word`, in which consonants and vowels alternate."""
    characters = [
        stream.choice(_get_alphabet(character, VOWELS if index % 2 else CONSONANTS))
        for index, character in enumerate(word)
    ]
    characters[0] = _match_leading_digit(characters[0], word, stream)
    return "".join(characters)


def _draw_characters(word: str, stream: random.Random, is_hex: bool) -> str:
    """Return a random character of the same class for each one in the lowercase `word`."""
    letters = "abcdef" if is_hex else string.ascii_lowercase
    return "".join(stream.choice(_get_alphabet(character, letters)) for character in word)


def _match_leading_digit(character: str, original: str, stream: random.Random) -> str:
    """Return the first `character` of a replacement so that it is a leading zero exactly if `original` has one."""
    if len(original) == 1 or not character.isdigit():
        return character
    if original[0] == "0":
        return "0"
    return stream.choice("123456789") if character == "0" else character


def _get_alphabet(character: str, latin_letters: str) -> str:
    """Return the characters that may replace the lowercase `character`, which are `latin_letters` if it is Latin."""
    if character.isdigit():
        return string.digits
    return latin_letters if character.isascii() else _list_script_letters(character) or latin_letters


@cache
def _list_script_letters(character: str) -> str:
    """Return the letters near `character` in Unicode that have its script and category, unless it is Latin or alone."""

    def describe_letter(letter: str) -> tuple[str, str]:
        return unicodedata.name(letter, "").partition(" ")[0], unicodedata.category(letter)

    description = describe_letter(character)
    block_start = ord(character) // 128 * 128
    block = map(chr, range(block_start, block_start + 128))
    letters = "".join(letter for letter in block if describe_letter(letter) == description and len(letter.upper()) == 1)
    return letters if description[0] != "LATIN" and len(letters) > 2 else ""


def _overlay_characters(text: str, characters: str) -> str:
    """Return `text` with `characters` in place of its letters and digits, each in the case of the one it replaces."""
    remaining: Iterator[str] = iter(characters)
    return "".join(
        original if not folded.isalnum() else next(remaining).upper() if original.isupper() else next(remaining)
        for original, folded in zip(text, fold_text(text), strict=True)
    )
