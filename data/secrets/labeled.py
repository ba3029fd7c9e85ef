"""Rules for personal data that only a label identifies. The value needs no valid checksum or range."""
# ruff: noqa: SIM905

import re
from collections.abc import Sequence

from .guessable import extract_digits, is_guessable_number
from .numbers import CARD_DIGITS, NUMBER_END, has_card_format, is_guessable_card, is_guessable_id
from .passwords import OWNER_CLAUSE
from .rules import KeywordRule, Validator, build_longest_prefix_validator, build_predicate_validator

_NATIONAL_ID_LABELS = (
    *(
        "ssn",
        "my social",
        "social security",
        "social insurance",
        "national insurance",
        "national id",
        "national identity",
    ),
    *("national identification", "identity card", "identity number", "id card", "id number", "personal id", "tax id"),
    *("tax number", "tax file", "taxpayer id", "taxpayer identification", "driver's license", "driver's licence"),
    *("drivers license", "driver license", "driving licence", "license number", "licence number", "ni number"),
    *("itin", "nino", "aadhaar", "aadhar", "nric", "hkid", "cnic", "cpf", "curp", "dni", "bsn", "pesel", "cpr number"),
    *("SIN", "TIN", "TFN", "PAN", "NIE", "NIF", "NIN", "NIR", "RUT", "CPR", "AHV", "PPS", "PPSN", "personnummer"),
    *("fødselsnummer", "henkilötunnus", "codice fiscale", "steuer id", "steuernummer", "identifikationsnummer"),
    *("sozialversicherungsnummer", "personalausweis", "ausweisnummer", "sécurité sociale", "cédula", "снилс", "инн"),
    *("身份证", "マイナンバー", "주민등록번호"),
)
_PASSPORT_LABELS = (
    *("passport", "passeport", "pasaporte", "passaporte", "passaporto", "reisepass", "passnummer", "paspoort"),
    *("паспорт", "护照", "パスポート", "여권"),
)
_RECORD_OWNERS = """
    record patient chart member membership subscriber beneficiary policy insurance claim case account acct customer
    client employee staff student prescription rx hospital health
""".split()
_RECORD_LABELS = (
    *(f"{owner} {noun}" for owner in _RECORD_OWNERS for noun in ("number", "num", "no", "id", "#")),
    *("mrn", "medical record", "health record", "health card", "bank account", "nhs", "medicare", "medicaid"),
    *("kundennummer", "kontonummer", "patientennummer", "versichertennummer", "numéro de dossier", "病历号"),
)
_BIRTH_DATE_LABELS = (
    *("birth dt", "date of birth", "birth date", "birthday", "dob", "d.o.b", "born", "geburtsdatum", "geboren", "geb."),
    *("date de naissance", "né le", "née le", "fecha de nacimiento", "nacido el", "nacida el", "data di nascita"),
    *("data de nascimento", "geboortedatum", "дата рождения", "出生日期", "生年月日", "생년월일"),
)
_PHONE_LABELS = (
    *("phone", "telephone", "cellphone", "tel", "mobile", "mob", "cell", "fax", "landline", "whatsapp", "call", "sms"),
    *("contact number", "contact no", "my number", "reach me", "reached", "text me", "contact me", "msisdn"),
    *("his number", "her number", "your number", "ph:", "ph."),
    *("telefon", "telefono", "teléfono", "telefone", "telefoon", "téléphone", "tél", "handy", "mobil", "móvil"),
    *("celular", "cellulare", "portable", "телефон", "тел", "电话", "電話", "手机", "携帯", "전화"),
)
_CARD_LABELS = ("card", "creditcard", "cc number", "visa", "mastercard", "amex", "kreditkarte", "carte", "tarjeta")

_FILLER_WORDS = (
    "numbers?|s|nummer|numéro|número|num|no|nr|n°|nº|id|card|code|value|is|was|reads|on|at|in|file|the|me|us|him|her|them"
    "|ist|lautet|am|est|es|le|el|op|(?:mon|tues|wednes|thurs|fri|satur|sun)day"
)
# Everything between a label and its value: `_number": "`, ` no. `, ` of Ann Lee is `, `</td><td>`.
_SEPARATOR = (
    rf"(?i:(?:(?:[ _]number)?{OWNER_CLAUSE}(?: is| was| on|:))??"
    rf"(?:(?:{_FILLER_WORDS})(?![a-z]|-?\d)\.?|'s |, |[\s:=#*_\"'`\\|>\])?—-]|(?<=[a-z])\.(?! (?-i:[A-Z][a-z]))|&quot;"
    r"|</?[a-z]{1,8}>|\([a-z][a-z ./-]{0,20}\)|号码|番号|번호|[号是为は]){0,60}+)"
    r"(?:(?<![A-Za-z])|(?=\d))"
)
_IDENTIFIER = (
    r"(?:[A-Z]{1,4} ?)?\d{1,4}(?: \d{2,7}){1,6}(?: ?[A-D])?(?![\w/-])"  # Groups that spaces separate.
    r"|(?:[A-Z]{1,3} (?=\d))?(?=[A-Za-z./-]{0,24}\d)"
    r"[A-Za-z0-9]{1,24}+(?:[./-][A-Z0-9]{1,24}+(?![a-z])){0,6}+(?![A-Za-z0-9_(@])"
)
_MONTH_NAME = r"[^\W\d_]{3,10}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|er|\.)?"
_YEAR = r"(?:19|20)\d\d"
_DATE = (
    rf"{_YEAR} ?[./年년-] ?\d\d? ?[./月월-] ?\d\d?[日일]?|\d\d?[./ -] ?\d\d?[./ -] ?(?:{_YEAR}|\d\d)"
    rf"|{_DAY}(?: of| de)?[ /-]?{_MONTH_NAME}(?: de|,)?[ /-]?(?:{_YEAR}|\d\d)|{_MONTH_NAME} {_DAY},? {_YEAR}"
    rf"|{_YEAR}[01]\d[0-3]\d|[0-3]\d[0-3]\d{_YEAR}"
)
_PHONE_NUMBER = r"\+?\(?\+?\d(?:(?:\) ?|[ ./-]|\ ?\(|\)-| - )?\d){6,16}"
_NUMERIC_DATE = re.compile(rf"{_YEAR}[./-]\d\d?[./-]\d\d?|\d\d?[./-]\d\d?[./-]{_YEAR}|{_YEAR} ?[ -] ?{_YEAR}")
_DECIMAL = re.compile(r"\d+\.\d+")
_FIRST_OF_JANUARY = re.compile(r"\D*0?1\D+(?:0?1\D+)?(?:19[0789]0|2000)|(?:19[0789]0|2000)\D*0?1\D*0?1")


def _is_identifier(text: str) -> bool:
    """Return whether `text` has enough digits for a personal identifier, and is not a date, a decimal or trivial."""
    min_digit_count = 4 if any(map(str.isupper, text)) else 5
    if len(extract_digits(text)) < min_digit_count or _NUMERIC_DATE.fullmatch(text) or _DECIMAL.fullmatch(text):
        return False
    return not is_guessable_id(text)


def _is_phone_number(text: str) -> bool:
    """Return whether `text` has the 7 to 15 digits of a phone number, and is not a date, a decimal or trivial."""
    if _NUMERIC_DATE.match(text) or _DECIMAL.fullmatch(text):
        return False
    return 7 <= len(extract_digits(text).removeprefix("00")) <= 15 and not is_guessable_number(text)


def _is_specific_date(text: str) -> bool:
    """Return whether the date `text` is not a form's default, such as 1990-01-01."""
    is_other_month = re.search(r"[^\W\d_]{3}", text) and "jan" not in text.lower()
    return bool(is_other_month) or not _FIRST_OF_JANUARY.fullmatch(text)


def _build_rule(kind: str, labels: Sequence[str], value_pattern: str, validate: Validator) -> KeywordRule:
    """Build the rule for a value that matches `value_pattern` and follows one of `labels`."""
    return KeywordRule(kind, labels, re.compile(rf"{_SEPARATOR}(?P<secret>{value_pattern})(?!\d)"), validate)


LABELED_CARD_RULE = _build_rule(
    "card",
    _CARD_LABELS,
    rf"(?:\d{{13,19}}|\d{{4}}(?:[ .-]\d{{4}}){{3}}){NUMBER_END}|{CARD_DIGITS}",
    build_predicate_validator(lambda text: has_card_format(text) and not is_guessable_card(text)),
)
LABELED_ID_RULES = (
    _build_rule("passport", _PASSPORT_LABELS, _IDENTIFIER, build_predicate_validator(_is_identifier)),
    _build_rule("record_number", _RECORD_LABELS, _IDENTIFIER, build_predicate_validator(_is_identifier)),
    _build_rule("national_id", _NATIONAL_ID_LABELS, _IDENTIFIER, build_predicate_validator(_is_identifier)),
    _build_rule("birth_date", _BIRTH_DATE_LABELS, _DATE, build_predicate_validator(_is_specific_date)),
)
LABELED_PHONE_RULE = _build_rule(
    "phone", _PHONE_LABELS, _PHONE_NUMBER, build_longest_prefix_validator(_is_phone_number)
)
