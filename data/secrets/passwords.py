"""Rules for passwords and tokens that a label or a URL identifies.

How much a value must look like a password depends on the syntax. A quoted value may be any word, while a value that
only a space separates from its label must mix letters with digits.
"""

# ruff: noqa: SIM905

import re
from enum import Enum, auto
from functools import partial

from .guessable import is_guessable_number, is_placeholder
from .keys import is_random_token
from .rules import KeywordRule, Span, build_predicate_validator

MIN_PASSWORD_LENGTH = 5
MIN_TOKEN_LENGTH = 8
MAX_PASSWORD_LENGTH = 200  # A longer value is left to the rules for random keys, which have no limit.


class LabelType(Enum):
    PASSWORD = auto()  # The label always means a password.
    AMBIGUOUS = auto()  # The label is also an ordinary word, such as "pass".
    TOKEN = auto()  # The value is machine-generated, or else it is not a credential.


_PASSWORD_LABELS = (
    *("password", "passwd", "pass phrase", "passcode", "pwd", "pswd", "psk", "_pass", "_pw", "identified by"),
    *("passwort", "kennwort", "mot de passe", "contraseña", "contrasena", "senha", "wachtwoord", "hasło", "lösenord"),
    *("salasana", "şifre", "пароль", "密码", "密碼", "パスワード", "비밀번호", "requirepass"),
    *("db pass", "wifi key", "wi-fi key", "network key"),
)
_AMBIGUOUS_LABELS = ("pass", "pw", "secret", "secret key", "api key", "access key", "DBPASS", "SSHPASS")
_TOKEN_LABELS = (
    *("token", "authtoken", "accesstoken", "apitoken", "bearer", "authorization: basic", "credential", "credentials"),
    *("auth key", "app key", "account key", "client key", "private key", "license key", "encryption key"),
)
_PIN_LABELS = ("PIN", "pin code", "pin number", "my pin", "passcode", "security code", "access code", "door code")
_PHRASE_LABELS = ("pass phrase", "seed phrase", "recovery phrase", "secret phrase", "mnemonic")

_QUOTE = r"""(?:\\{0,7}["'`]|&quot;)"""
_HTML_TAG = r"</?(?:b|i|em|strong|code|tt|span|label|t[dh]|d[dt])>"
_LABEL_END = rf"""(?:[*\]]|_(?![a-z0-9])|{_QUOTE}(?!s\ )|{_HTML_TAG}|</key>|\ \([^()\n"']{{1,30}}\)){{0,6}}+"""
OWNER_CLAUSE = (
    r"\ (?:for|of|to|on|at|in|you|that)(?:\ [^\s:=]{1,40}+(?<![.?!,])){1,5}?"  # "password for the admin account"
)
_VERB = r"(?:\ (?:is|was|will\ be|ist|lautet|est|es|é|è)|'s)(?:\ (?:now|still))?(?![a-z])|\ ?[是为為は]"
_LABELED_VALUE = re.compile(
    rf"""
    (?P<suffix>\d{{1,2}}|(?:[_-][a-z0-9]{{1,15}}+|(?-i:[A-Z][a-z]{{2,14}}+)){{1,2}}|s)?{_LABEL_END}
    (?:
        (?P<element>(?:\ \w{{1,20}}="[^"\n]{{0,40}}"){{0,3}}>(?:<!\[CDATA\[)?|\s{{0,40}}<string>)
            (?=\s{{0,80}}+[^<\n]{{1,200}}+\s{{0,80}}+</)
      | (?P<assignment>
            [\ \t]{{0,80}}+(?::\ ?&?str(?:ing)?\ ?=|:=|:-|=>|<-|→|%3D|[=!]==?|=|:(?!:)(?:[*_](?=\ ))?)
          | ,?\s{{1,40}}+{_QUOTE}?value{_QUOTE}?\ ?[=:]
        )
      | (?P<prose>(?:{OWNER_CLAUSE})??(?:(?:{_VERB})\ ?:?|:))(?!\ ?(?:(?:re)?set|changed|updated)\ to)
      | (?:\ (?:is|was|has\ been))?(?:\ (?:(?:re)?set|changed|updated))?\ (?:to|as)(?=\ ):?
      | [\ \t]{{0,80}}+(?:\||->|-(?=\ )|—)
      | (?P<argument>,|\((?={_QUOTE}))
      | (?=\s)|(?<=>)
    )
    (?P<gap>(?:\s|\*\*(?!\*)|{_HTML_TAG}|[|>]-?(?=\n)){{0,80}}+)
    (?:
        [@bru]?(?P<quote>"{{3}}|'{{3}}|{_QUOTE})(?P<quoted>(?:(?!(?P=quote))(?:\\.|.)){{1,200}}+)(?P=quote)
      | (?P<bare>[^\s"'`][^\s"`]{{0,{MAX_PASSWORD_LENGTH}}}+)
    )
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SHORT_SEPARATOR = rf"{_LABEL_END}(?:{OWNER_CLAUSE})??(?:{_VERB}|\ ?[:=#]|(?=\ )):?[\ *]{{0,40}}+{_QUOTE}?"
_PIN = re.compile(rf"{_SHORT_SEPARATOR}(?P<secret>\d{{4,10}})(?!\w|[.,/-]\d)", re.IGNORECASE)
_PHRASE = re.compile(
    rf"(?i:{_SHORT_SEPARATOR})(?<!phrase )(?<!mnemonic )(?P<secret>[a-z]{{3,12}}(?: [a-z]{{3,12}}){{2,23}})(?![\w ])"
)
_URL_PASSWORD = re.compile(r"""[^\s:/@"]{0,100}+:(?P<secret>[^\s/"]{1,200})@(?=[\w\[])""")
_COMMAND_PASSWORD = re.compile(
    r"""(?:\ [^\s|;]{1,100}+){0,12}?\ (?:(?:-u|--user)\ ["']?[^\s:]{1,60}+:|-p["']?|(?<=sshpass\ )-p\ ["']?)"""
    r"""(?P<secret>[^\s"'`]{1,200}+)"""
)

# A bare value ends at a closing tag, at the next `key=value` pair, or at CJK text.
_VALUE_TERMINATOR = re.compile(r"</|<br|<\||\]\]>|[;&,]\w{1,30}=|%26|;(?:User|Initial|Data)$|',|[\u2e80-\uffef]")
_TRAILING_PUNCTUATION = re.compile(r"(?:[.,;?)\]}'\\|]|\*\*){1,8}$")
_FIELD_END = re.compile(r"""[ \t]{0,80}(?:[\r\n"`|#]|\Z)|[.;&<\\*]|,\s| (?:[/(]|and |\w+:)|[\u2e80-\uffef]""")
_METADATA_SUFFIX = re.compile(
    r"file|path|dir|ur[il]|len|size|min|max|type|name|field|label|prompt|policy|regex|pattern|hint|error|expir|reset"
    r"|time|date|_at$|_ids?$|count|algo|method|mode|format|version|env|var|manager|protect|based|text|message|help",
    re.IGNORECASE,
)
_TEMPLATE_OR_PATH = re.compile(
    r"\$[{(]|\$(?:[A-Z_][A-Z0-9_]*|[a-z_][A-Za-z_]*\d?)(?:$|->|[\[:])|\{[A-Za-z_.\[\]'!:]*\d?\}?$|\{[{%]|#\{|%\(|%\w+%$|%[sdrv]"
    r"|<[\w %=?-]+>?$|\[[A-Za-z _-]+\]?$|(?:~|\.{0,2})/[\w.-]+/|[A-Z]:\\|\w+://|--?[a-z-]+$|[\s),]|\+.*\+$|:\w+:"
    r"|.*(?:\*{3}|x{4}|X{4}|•|\.{3}|…|\$\{|\{\{)"
)
_CODE_EXPRESSION = re.compile(
    r"[(\[{*&!@-]*(?=[A-Za-z][a-z]|[A-Z]{3}|\w*[._])"
    r"[A-Za-z_]+\d{0,3}(?:(?:\??\.|->|::)[A-Za-z_][A-Za-z_]*\d{0,3})*[(\[](?:$|[A-Za-z_'(\[)\]*:-]|\d+[,:\]]|\d\d?\)?$)"
    r"|[(\[{*&!]*[a-z_][A-Za-z_]*\d?(?:(?:\??\.|->|::)[A-Za-z_]+\d?)+$|(?:self|this|args|os|config|settings|process)\."
    r"|[a-z_]+(?:\.[a-z_]+)+\.\w+$"
    r"|[(\[{*&_]+[A-Za-z_]+$|[A-Za-z_]+=|[\w-]+:$|[Tt]est[_A-Z]|[A-Za-z]+<[A-Za-z]"
)
_COMPOUND_IDENTIFIER = re.compile(r"[A-Za-z]*(?:[._][A-Za-z]+)+_?\d?")  # A variable, or words that form a password.
_TECHNICAL_TERM = re.compile(
    r"(?:sha|md|utf|base|argon|pbkdf|aes|rsa|u?int|float|oauth|ipv|rfc|pkcs|python|win|v)-?\d[\d.]{0,4}(?:id|\W\w+)?"
    r"|\d+(?:\.\d+)+|\d{4}-\d\d-\d\d.*|\d[\d-]{0,4}(?:char(?:acter)?|digit|bit|byte|day|hour|minute)s?",
    re.IGNORECASE,
)
_CREDENTIAL_WORD = re.compile(r"pass(?:w|phrase|$)|pwd|secret|token|credential|key$|kennwort|contraseña|senha", re.I)
# Words that describe a password, or that make a quoted string a sentence.
_PROSE_WORDS = frozenset(
    """
    about above absent accepted after allowed already also always and any anything are automatic before below between
    blank broken but can cannot case characters clear common complex critical different difficult does done easy either
    else enough equal error essential everything failure false fine for forgot forgotten found from given good has have
    here identical important incorrect into invalid just keyword known later least length long longer lost mandatory
    match may mismatch more must necessary need needed never none not nothing null okay one only optional our parameter
    please plaintext present private prompt public random ready required reset right safe same see sent set shall short
    should shown simple something still string strong stronger success such taken text than that the their them then
    there these they this those too true unique unknown unsafe unset use used valid was weak what when where whether
    which will with without written wrong you your
    """.split()
)
_INFLECTED_WORD = re.compile(r"[A-Za-z][a-z-]+(?:[^e]ed|ing|[ai]ble|ly|ive|less|ful|ous|tion|ment|ity)")


def is_plausible_password(value: str) -> bool:
    """Return whether `value` is long enough, and is not a placeholder, a template variable, a path or prose."""
    if len(value) < MIN_PASSWORD_LENGTH or is_placeholder(value):
        return False
    if _TEMPLATE_OR_PATH.match(value) or _TECHNICAL_TERM.fullmatch(value):
        return False
    if _CREDENTIAL_WORD.search(value) and not re.search(r"\d\d|\d\D", value):
        return False
    words = value.lower().split()
    prose_word_count = sum(word.strip(".,:!") in _PROSE_WORDS for word in words)
    is_sentence = prose_word_count > 0 and (value[0].isupper() or 2 * prose_word_count >= len(words))
    return not is_sentence


def _has_password_shape(value: str) -> bool:
    """Return whether `value` cannot be a word or a number: it mixes letters with digits or symbols, or is random."""
    if " " in value or not any(map(str.isalpha, value)):
        return False
    return bool(re.search(r"\d|[!@#$%^&*+~?]\w|\w[@#$%^&+~]", value)) or (value.isalpha() and is_random_token(value))


def _trim_bare_value(value: str) -> str:
    """Remove the markup, the following fields and the sentence punctuation from the end of an unquoted `value`."""
    value = _VALUE_TERMINATOR.split(value, maxsplit=1)[0]
    trimmed = _TRAILING_PUNCTUATION.sub("", value)
    closes_parenthesis = value.startswith(")", len(trimmed)) and trimmed.count("(") > trimmed.count(")")
    return trimmed + ")" if closes_parenthesis else trimmed


def _is_literal_word(match: re.Match[str], value: str, label_type: LabelType) -> bool:
    """Return whether the syntax in `match` shows that `value`, which could be an ordinary word, is a password."""
    if label_type is LabelType.TOKEN or match["suffix"] or match["argument"] == ",":
        return False
    if match["element"] or match["quote"]:
        is_assigned = match["element"] or match["assignment"]
        return bool(is_assigned) or (label_type is LabelType.PASSWORD and " " not in value and match["quote"] != "`")

    value_end = match.start("bare") + len(value)
    next_character = match.string[value_end : value_end + 1]
    if "\n" in match["gap"] or next_character in (")", "]", "}", "?"):
        return False
    if match["assignment"] == "=" and not match["gap"]:  # An environment variable, unless it is a keyword argument.
        return next_character != ","
    if label_type is LabelType.AMBIGUOUS or not _FIELD_END.match(match.string, value_end):
        return False
    if match["assignment"]:
        is_statement = next_character in (";", ",") and ("=" in match["assignment"] or not value.islower())
        label_context = match.string[max(0, match.start() - 40) : match.start()]
        is_code_target = "=" in match["assignment"] and re.search(r"(?:self\.|this\.|\w, )\w+$", label_context)
        return not is_statement and not is_code_target
    return bool(match["prose"]) and not _INFLECTED_WORD.fullmatch(value)


def _validate_labeled_value(label_type: LabelType, match: re.Match[str]) -> Span | None:
    """Return the span of the password in a match of `_LABELED_VALUE`, or None if its value is not one."""
    if match["suffix"] and (label_type is LabelType.TOKEN or _METADATA_SUFFIX.search(match["suffix"])):
        return None
    allows_newline = match["element"] or match.string.endswith((":", "*"), 0, match.start("gap"))
    if "\n" in match["gap"] and not allows_newline:
        return None

    if match["quote"]:
        start = match.start("quoted")
        value = match["quoted"]
        if match["quote"] == "`" and (_CODE_EXPRESSION.match(value) or _COMPOUND_IDENTIFIER.fullmatch(value)):
            return None
    elif match["element"]:
        start = match.start("bare")
        value = match.string[start : match.string.find("<", start)].removesuffix("]]>").rstrip()
    else:
        start = match.start("bare")
        value = _trim_bare_value(match["bare"])
        if value.startswith("{") and match.string.startswith("};", start + len(value)):  # ODBC quotes with braces.
            start += 1
            value = value[1:]
        if match["argument"] or len(value) > MAX_PASSWORD_LENGTH or _CODE_EXPRESSION.match(value):
            return None
        if _COMPOUND_IDENTIFIER.fullmatch(value):
            is_setting = match["assignment"] in (":", "=") and _is_literal_word(match, value, label_type)
            return (start, start + len(value)) if is_setting and is_plausible_password(value) else None

    is_explicit = match["assignment"] or match["element"] or match["prose"]
    is_weak_label = label_type is LabelType.AMBIGUOUS and not (is_explicit or match["quote"])
    if len(value) < MIN_TOKEN_LENGTH and (label_type is LabelType.TOKEN or is_weak_label):
        return None
    if not is_plausible_password(value):
        return None
    is_assigned_number = is_explicit and value.isdigit() and len(value) >= MIN_TOKEN_LENGTH
    if is_assigned_number or _has_password_shape(value) or _is_literal_word(match, value, label_type):
        return start, start + len(value)
    return None


URL_PASSWORD_RULE = KeywordRule("key", ["://"], _URL_PASSWORD, build_predicate_validator(is_plausible_password))
PASSWORD_RULES = (
    KeywordRule("key", _PHRASE_LABELS, _PHRASE, build_predicate_validator(is_plausible_password)),
    KeywordRule("key", _PASSWORD_LABELS, _LABELED_VALUE, partial(_validate_labeled_value, LabelType.PASSWORD)),
    KeywordRule("key", _AMBIGUOUS_LABELS, _LABELED_VALUE, partial(_validate_labeled_value, LabelType.AMBIGUOUS)),
    KeywordRule("key", _TOKEN_LABELS, _LABELED_VALUE, partial(_validate_labeled_value, LabelType.TOKEN)),
    KeywordRule("key", _PIN_LABELS, _PIN, build_predicate_validator(lambda pin: not is_guessable_number(pin))),
    KeywordRule(
        "key",
        ["curl", "mysql", "mysqldump", "sshpass"],
        _COMMAND_PASSWORD,
        build_predicate_validator(is_plausible_password),
    ),
)
