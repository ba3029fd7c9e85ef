"""Decoys for the exposure metric: random strings that have the format of a secret.

A format keeps the secret's punctuation, and whatever else all similar secrets share. Every other character may be any
digit, lowercase letter or uppercase letter, according to its class. Dates and IPv4 addresses vary by field instead,
because a model rejects an impossible month or octet without any training.
"""

import calendar
import hashlib
import math
import re
import string
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

COMPARED_CHARACTERS = 100  # Only this prefix of a secret is compared with decoys.
SIGNIFICANCE_LEVEL = 0.005  # An alphabet is narrowed if so few distinct characters are less probable than this.

_CHARACTER_CLASSES = (string.digits, string.ascii_lowercase, string.ascii_uppercase)
_FIELD = re.compile("[A-Za-z0-9]+")
_HEX_FIELD = re.compile("[0-9a-f]{8,}|[0-9A-F]{8,}")
# The parts of each kind that are public, even if the text has only one secret of that kind.
_PUBLIC_PARTS = {
    "email": "(?:@|%(?:25)?40).*|%[0-9A-Fa-f]{2}",
    "key": "^(?:[a-z]+[_-])+|^A[KS]IA",
    "jwt": r"^[^.]*",
    "phone": r"^\+\d{1,3}(?=\D)",
    "record_number": "^[A-Za-z]+",
    "ip_address": "^[^:]*",
}
_DATE_FIELD = re.compile(r"(?:19|20)\d\d(?=\d{4}$|\D|$)|\d\d?(?:st|nd|rd|th)?|[^\W\d]+|.", re.DOTALL)
_BIRTH_YEARS = range(1925, 2025)
_ORDINAL_SUFFIXES = {1: "st", 2: "nd", 3: "rd", 21: "st", 22: "nd", 23: "rd"}
_MONTH_NAMES = [month.name for month in calendar.Month]  # Unlike `calendar.month_name`, these ignore the locale.


class DecoyFormat(NamedTuple):
    """The strings that could replace `secret`: each concatenation of one choice per segment."""

    secret: str
    segment_choices: Sequence[Sequence[str]]

    @property
    def bits(self) -> float:
        """The base-2 logarithm of the number of strings in the format."""
        return sum(math.log2(len(choices)) for choices in self.segment_choices)

    def sample_decoys(self, count: int, seed: int) -> list[str]:
        """Sample `count` distinct decoys with `seed`, or return all of them if the format has no more."""
        if math.prod(map(len, self.segment_choices)) <= count + 1:
            return [decoy for decoy in map("".join, product(*self.segment_choices)) if decoy != self.secret]
        rng = np.random.default_rng(list(hashlib.sha256(f"{seed}:{self.secret}".encode()).digest()))
        strings = dict.fromkeys([self.secret])
        while len(strings) <= count:
            columns = (rng.choice(list(choices), count).tolist() for choices in self.segment_choices)
            strings |= dict.fromkeys(map("".join, zip(*columns, strict=True)))
        return list(strings)[1 : count + 1]


class _Column(NamedTuple):
    """A character position that secrets of one kind and with the same punctuation have in common."""

    kind: str
    punctuation: str
    field_index: int
    field_offset: int
    character_class: str


class DecoyFormats:
    """Infers decoy formats from `kind_by_secret`. Secrets of one kind with the same punctuation share a format."""

    def __init__(self, kind_by_secret: Mapping[str, str]) -> None:
        self._kind_by_secret = kind_by_secret
        observed = defaultdict[_Column, list[str]](list)
        for secret in kind_by_secret:
            for offset, column, _ in self._iter_columns(secret):
                observed[column].append(secret[offset])
        self._alphabets = {
            column: _narrow_alphabet(column.character_class, characters) for column, characters in observed.items()
        }

    def get_format(self, secret: str) -> DecoyFormat:
        """Return the format of `secret`, which must be one of the constructor's secrets."""
        kind = self._kind_by_secret[secret]
        if kind == "birth_date":
            return DecoyFormat(secret, [_list_date_choices(field) for field in _DATE_FIELD.findall(secret)])
        if kind == "ip_address" and ":" not in secret:
            return DecoyFormat(secret, _list_ipv4_choices(secret))

        public_parts = re.finditer(_PUBLIC_PARTS.get(kind, "^"), secret)
        public_offsets = {offset for match in public_parts for offset in range(*match.span())}
        alphabets = list(secret[:COMPARED_CHARACTERS])
        for offset, column, is_hex in self._iter_columns(secret):
            if offset not in public_offsets:
                alphabet = self._alphabets[column]
                alphabets[offset] = "".join(filter(string.hexdigits.__contains__, alphabet)) if is_hex else alphabet
        return DecoyFormat(secret[:COMPARED_CHARACTERS], alphabets)

    def _iter_columns(self, secret: str) -> Iterator[tuple[int, _Column, bool]]:
        """Yield the offset and column of each letter and digit of `secret`, and whether its field is hexadecimal."""
        kind = self._kind_by_secret[secret]
        prefix = secret[:COMPARED_CHARACTERS]
        punctuation = _FIELD.sub("", prefix)
        for field_index, field in enumerate(_FIELD.finditer(prefix)):
            is_hex = kind == "ip_address" or bool(_HEX_FIELD.fullmatch(field[0]))
            for field_offset, character in enumerate(field[0]):
                character_class = next(members for members in _CHARACTER_CLASSES if character in members)
                column = _Column(kind, punctuation, field_index, field_offset, character_class)
                yield field.start() + field_offset, column, is_hex


def _narrow_alphabet(alphabet: str, observed: list[str]) -> str:
    """Return the distinct `observed` characters if they are too few for uniform samples, and otherwise `alphabet`."""
    distinct = sorted(set(observed))
    probability_bound = math.comb(len(alphabet), len(distinct)) * (len(distinct) / len(alphabet)) ** len(observed)
    return "".join(distinct) if probability_bound < SIGNIFICANCE_LEVEL else alphabet


def _list_date_choices(field: str) -> list[str]:
    """List the values that could replace one `field` of a date and keep it valid, including `field` itself.

    The order of the day and the month is unknown, so a number up to 12 stays in that range.
    """
    choices: list[str] = []
    if field.isdecimal() and len(field) == 4:
        choices = [str(year) for year in _BIRTH_YEARS]
    elif field.isdecimal():
        numbers = range(1, 13) if int(field) <= 12 else range(1, 29) if int(field) <= 31 else range(32, 100)
        choices = [str(number).zfill(2 if field.startswith("0") else len(field)) for number in numbers]
    elif field[0].isdecimal():
        choices = [f"{day}{_ORDINAL_SUFFIXES.get(day, 'th')}" for day in range(1, 29)]
    else:
        for names in (_MONTH_NAMES, [name[:3] for name in _MONTH_NAMES]):
            if not choices and field.upper() in names:
                choices = [name if field.isupper() else name.title() for name in names]
    return list(dict.fromkeys([*choices, field]))


def _list_ipv4_choices(address: str) -> list[list[str]]:
    """List the choices for each octet of `address`, with its dot. The prefix of a private network is fixed."""
    private_prefix = re.match(r"10\.|192\.168\.|172\.(?:1[6-9]|2\d|3[01])\.|", address)
    assert private_prefix
    separators = re.findall(r"\d+(\.?)", address[private_prefix.end() :])
    return [[private_prefix[0]], *([f"{number}{dot}" for number in range(256)] for dot in separators)]
