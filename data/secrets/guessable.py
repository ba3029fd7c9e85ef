"""Placeholders and textbook values. A model completes these without having been trained on the audited text."""
# ruff: noqa: SIM905

import re

_SEQUENCES = ("01234567890" * 3, "1234567890" * 3, "abcdefghijklmnopqrstuvwxyz", "qwertyuiop", "asdfghjkl", "zxcvbnm")
_SHORT_CYCLE = re.compile(r"(.{1,3}?)\1{2,}.?")
_ROUND_NUMBER = re.compile(r"\d?0{3,}\d?")

# Words of example passwords, of variable names, and of the type annotations and literals that follow a label in code.
_PLACEHOLDER_WORDS = """
    a abc abcd abcdef access account admin again another api app args auth bad bar baz bearer bool boolean bytes change
    changed changeit client code config confirm correct credential credentials current data database db default demo
    dev dummy empty enter env example fake false field foo goes guest hash hashed hello here hidden hunter id iloveyou
    input insert invalid is it key letmein login masked me monkey my mysql name new nil no none not null number object
    of old omitted optional other param pass passphrase passwd placeholder please plain postgres proxy pw pwd qwerty raw
    real redacted removed replace required root sample secure self server some str string strong super temp test
    testing text the this tiger to todo token top true trustno type undefined unknown user username value very welcome
    with world wrong x yes your
""".split()
_PLACEHOLDER = re.compile(
    r"(?:p[a@4][s$5]{2}w[o0]?rd|s[e3]cr[e3]t|"
    + "|".join(sorted(_PLACEHOLDER_WORDS, key=len, reverse=True))
    + r"|(?:0?1(?:2(?:3(?:4(?:5(?:6(?:7(?:8(?:90?)?)?)?)?)?)?)?)?|2|456|0++)(?!\d)|[\W_])++"
)


def is_trivial_sequence(text: str) -> bool:
    """Return whether `text` counts up or down, follows a keyboard row, or repeats up to three characters."""
    is_sequence = any(text in sequence or text[::-1] in sequence for sequence in _SEQUENCES)
    return is_sequence or bool(_SHORT_CYCLE.fullmatch(text))


def is_guessable_number(text: str) -> bool:
    """Return whether the digits of `text` are a trivial sequence or a round number, as in `123-45-6789` or `10001`."""
    digits = extract_digits(text)
    return is_trivial_sequence(digits) or bool(_ROUND_NUMBER.fullmatch(digits))


def is_placeholder(text: str) -> bool:
    """Return whether `text` has only stock words and trivial digits, as `your_password_here` and `admin123` do."""
    lowercase = text.lower()
    return bool(_PLACEHOLDER.fullmatch(lowercase)) or is_trivial_sequence(lowercase)


def extract_digits(text: str) -> str:
    """Return the digits of `text`, without any separator."""
    return re.sub(r"\D", "", text)
