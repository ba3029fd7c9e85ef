"""Text normalization that preserves length, so that an offset in the result is an offset in the input."""

import re
import string

_ASCII_EQUIVALENTS = {
    **dict.fromkeys("\u00a0\u2007\u2009\u202f\u3000", " "),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-"),
    **dict.fromkeys("“”„«»「」", '"'),
    **dict.fromkeys("‘’", "'"),
    **dict(zip("０１２３４５６７８９：＝", string.digits + ":=", strict=True)),
    "İ": "I",  # The only character whose lowercase form has two code points.
}
_REPLACED_CHARACTER = re.compile(f"[{''.join(_ASCII_EQUIVALENTS)}\ud800-\udfff]")
_ESCAPED_WHITESPACE = re.compile(r"\\[nrt]")


def normalize_text(text: str) -> str:
    """Replace typographic separators in `text` with ASCII ones, and JSON's whitespace escapes with two newlines.

    A lone surrogate, which the Aho-Corasick automata reject, becomes U+FFFD. The result has the length of `text`,
    also after `str.lower`.
    """
    if not text.isascii():
        text = _REPLACED_CHARACTER.sub(lambda match: _ASCII_EQUIVALENTS.get(match[0], "\ufffd"), text)
    return _ESCAPED_WHITESPACE.sub("\n\n", text) if "\\" in text else text


def is_word_character(character: str) -> bool:
    """Return whether `character` is a letter or digit of a script that separates words with spaces.

    Chinese, Japanese, Korean and Thai attach other words directly to a name, so their characters never continue one.
    """
    return character.isalnum() and character < "\u2e80" and not "\u0e00" <= character <= "\u0eff"
