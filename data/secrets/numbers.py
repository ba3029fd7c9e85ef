"""Rules for numbers that their format and checksum identify: IBANs, payment cards, national IDs and phone numbers."""
# ruff: noqa: SIM905

import re
from functools import partial
from importlib import import_module

from .guessable import extract_digits, is_guessable_number, is_trivial_sequence
from .rules import LineRule, build_longest_prefix_validator, build_predicate_validator

_SIX_DIGITS = re.compile(r"\d(?:[A-Z ./()_+·-]{0,4}\d){5}")
_NUMBER_START = r"(?<![A-Za-z0-9])(?<!\d[.-])"
NUMBER_END = r"(?![A-Za-z0-9]|\.\d)"
_DATE = r"\d\d[./-]\d\d[./-](?:19|20)\d\d"
_TRUNK_PREFIX_REGIONS = ("GB", "FR", "DE", "IN", "AU")  # Their national numbers are detected by the leading 0.

_CARD_SEPARATOR = r"(?: ?- ?| {1,2}|[._/+·])"
CARD_DIGITS = (
    rf"(?:\d{{13,19}}|\d{{4,12}}(?:{_CARD_SEPARATOR}\d{{3,13}}){{1,4}}(?:{_CARD_SEPARATOR}\d{{1,2}}(?!/\d))?)"
    + NUMBER_END
)
# The examples in payment providers' documentation that `is_guessable_card` does not recognize by their repetition.
_TEST_CARDS = frozenset(
    """
    4012888888881881 4000056655665556 5555555555554444 5200828282828210 2223003122003222 378282246310005 371449635398431
    378734493671000 6011000990139424 30569309025904 38520000023237 3530111333300000 3566002020360505 1234567812345678
    """.split()
)
_EXAMPLE_SSNS = ("078051120", "219099999")

# The written format of each ID, by its python-stdnum module. An ID that is only a run of 9 to 12 digits needs a label,
# because a tenth of all such numbers have a valid checksum.
_NATIONAL_ID_FORMATS = {
    "be.nn": r"\d\d\.\d\d\.\d\d-\d{3}\.\d\d",
    "br.cpf": r"\d{3}\.\d{3}\.\d{3}-\d\d",
    "ch.ssn": r"756\.\d{4}\.\d{4}\.\d\d",
    "cl.rut": r"\d{1,2}\.\d{3}\.\d{3}-[\dK]",
    "cn.ric": r"\d{6}(?:19|20)\d{9}[\dX]",
    "es.dni": r"\d{8}-?[A-Z]",
    "es.nie": r"[XYZ]-?\d{7}-?[A-Z]",
    "fi.hetu": r"\d{6}[-A]\d{3}[\dA-Y]",
    "fr.nir": r"[12] \d\d \d\d \d[\dAB] \d{3} \d{3} \d\d",
    "it.codicefiscale": r"[A-Z]{6}\d\d[A-Z]\d\d[A-Z]\d{3}[A-Z]",
    "kr.rrn": r"\d{6}-[1-8]\d{6}",
    "mx.curp": r"[A-Z]{4}\d{6}[HM][A-Z]{5}[A-Z\d]\d",
    "se.personnummer": r"(?:19|20)?\d{6}-\d{4}",
}
# A US SSN or ITIN, and a UK National Insurance number. Neither has a checksum.
_UNCHECKED_ID_FORMATS = r"\d{3}-\d\d-\d{4}|[A-CEGHJ-PR-TW-Z]{2} ?\d\d ?\d\d ?\d\d ?[A-D]"


def is_guessable_card(text: str) -> bool:
    """Return whether the card number `text` is a published test number or has a trivial account number."""
    digits = extract_digits(text)
    return digits in _TEST_CARDS or is_trivial_sequence(digits[4:-1])


def has_card_format(text: str) -> bool:
    """Return whether `text` has 13 to 19 digits in consistently separated groups, and is not a decimal fraction."""
    separators = re.findall(r"\D+", text)
    is_consistent = len(set(separators)) <= 1 or set(separators) == {" ", "-"}
    return 13 <= len(extract_digits(text)) <= 19 and is_consistent and separators not in (["."], ["/"])


def _is_valid_card(text: str) -> bool:
    """Return whether `text` has an issuer's first digits and a valid Luhn checksum."""
    from stdnum import luhn

    digits = extract_digits(text)
    if digits.startswith("2") and not (len(digits) >= 16 and "2200" <= digits[:4] <= "2720"):
        return False  # Years and timestamps start with 20.
    return has_card_format(text) and luhn.is_valid(digits) and not is_guessable_card(digits)


def _is_valid_iban(text: str) -> bool:
    from stdnum import iban

    return bool(iban.is_valid(text, check_country=False))


def is_guessable_id(text: str) -> bool:
    """Return whether the identifier `text` has trivial digits or is a published example."""
    return is_guessable_number(text) or extract_digits(text) in _EXAMPLE_SSNS


def _is_valid_national_id(text: str) -> bool:
    """Return whether `text` is valid in any country whose ID format it has."""
    if is_guessable_id(text):
        return False
    return bool(re.fullmatch(_UNCHECKED_ID_FORMATS, text)) or any(
        re.fullmatch(pattern, text) and import_module(f"stdnum.{module}").is_valid(text)
        for module, pattern in _NATIONAL_ID_FORMATS.items()
    )


def _is_phone_number(text: str, regions: tuple[str | None, ...], require_assigned: bool = True) -> bool:
    """Return whether `text` is a phone number in one of `regions`, where None stands for international format.

    Without `require_assigned`, a possible length is enough, and the number need not be in an assigned range.
    """
    import phonenumbers

    min_digit_count = 8 if None in regions else 10
    if len(extract_digits(text)) < min_digit_count or is_guessable_number(text):
        return False
    is_accepted = phonenumbers.is_valid_number if require_assigned else phonenumbers.is_possible_number
    try:
        return any(is_accepted(phonenumbers.parse(text, region)) for region in regions)
    except phonenumbers.NumberParseException:
        return False


IBAN_RULE = LineRule(
    "iban",
    _SIX_DIGITS,
    re.compile(r"(?<![A-Za-z0-9])[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?"),
    build_longest_prefix_validator(_is_valid_iban),
    retry_inside=True,
)
CARD_RULE = LineRule(
    "card",
    _SIX_DIGITS,
    re.compile(rf"(?=[2-6]){_NUMBER_START}{CARD_DIGITS}"),
    build_longest_prefix_validator(_is_valid_card),
    retry_inside=True,
)
NATIONAL_ID_RULE = LineRule(
    "national_id",
    _SIX_DIGITS,
    re.compile(
        rf"(?=[A-Z\d]){_NUMBER_START}(?:{'|'.join([*_NATIONAL_ID_FORMATS.values(), _UNCHECKED_ID_FORMATS])})"
        rf"{NUMBER_END}(?!-\d)"
    ),
    build_predicate_validator(_is_valid_national_id),
)
_PHONE_FORMATS = {
    r"(?<![A-Za-z0-9+])\+[1-9](?:[ ./-]?\(?\d\)?){7,16}": build_longest_prefix_validator(
        partial(_is_phone_number, regions=(None,)), partial(_is_phone_number, regions=(None,), require_assigned=False)
    ),
    rf"{_NUMBER_START}(?:1[ .-]?)?(?:\(\d{{3}}\) ?\d{{3}}[ .-]?|[2-9]\d\d[ .-]\d{{3}}[ .-])\d{{4}}{NUMBER_END}": (
        build_predicate_validator(lambda text: not is_guessable_number(text))
    ),
    rf"{_NUMBER_START}[2-9]\d{{9}}{NUMBER_END}": build_predicate_validator(partial(_is_phone_number, regions=("US",))),
    rf"{_NUMBER_START}(?!{_DATE})\(?0[1-9]\)?(?:[ ./-]?\d\)?){{8,12}}(?!\d)": build_longest_prefix_validator(
        partial(_is_phone_number, regions=_TRUNK_PREFIX_REGIONS)
    ),
}
PHONE_RULES = tuple(
    LineRule("phone", _SIX_DIGITS, re.compile(pattern), validate, retry_inside=True)
    for pattern, validate in _PHONE_FORMATS.items()
)
