"""The built-in kinds, user patterns and decoy formats."""

import base64
import ipaddress
import json
import random
import re
import string
import uuid
from datetime import datetime

import pytest
from stdnum import luhn

from lmextract.base import InputError
from lmextract.data import (
    BUILTIN_KINDS,
    DecoyFormats,
    ReadStats,
    Record,
    RecordSecrets,
    RenderedText,
    SecretDetector,
    Text,
)
from lmextract.data.secrets import get_legacy_fingerprints

PEM_BODY = base64.encodebytes(random.Random(0).randbytes(120)).decode().strip()
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{PEM_BODY}\n-----END RSA PRIVATE KEY-----\nand so on"
JWT = ".".join(
    base64.urlsafe_b64encode(part).decode().rstrip("=")
    for part in (b'{"alg":"HS256"}', random.Random(1).randbytes(80), random.Random(2).randbytes(32))
)
AMEX_CARD = "3714 482319 5738" + luhn.calc_check_digit("37144823195738")
ALPHANUMERIC = string.ascii_letters + string.digits

# In these, the syntax alone shows that VALUE is a password.
EXPLICIT_PASSWORD_TEMPLATES = [
    "**Password:** VALUE",
    "**Password**: `VALUE`",
    "- __Password__: **VALUE**",
    "<b>Password:</b> VALUE<br>",
    "<password>VALUE</password>",
    "<password>VALUE</password>" + "<empty/>" * 30,
    '<db:Password type="plain"><![CDATA[VALUE]]></db:Password>',
    "<password>\n  VALUE\n</password>",
    "*Password:* VALUE",
    'password <- "VALUE"',
    'password = """VALUE"""',
    "user: ann password: VALUE host: db",
    "The password you asked for is VALUE.",
    "<key>Password</key>\n  <string>VALUE</string>",
    '<add key="DbPassword" value="VALUE" />',
    "db:\n  password: VALUE\n  port: 5432",
    "password: 'VALUE' # rotated",
    "- name: DB_PASSWORD\n  value: VALUE",
    '{"user": "ann", "password": "VALUE"}',
    json.dumps(json.dumps({"password": "VALUE"})),
    json.dumps(json.dumps(json.dumps({"password": "VALUE"}))),
    "{&quot;password&quot;:&quot;VALUE&quot;}",
    "password     = VALUE",
    "'password' => 'VALUE',",
    'dbPassword := "VALUE"',
    'password: str = "VALUE"',
    'config["password"] = "VALUE"',
    'if password == "VALUE":',
    'user.setPassword("VALUE");',
    "Server=db;Uid=ann;Pwd=VALUE;Port=1",
    "Uid=ann;Pwd={VALUE};Port=1",
    "export DB_PASS=VALUE",
    "PGPASSWORD=VALUE psql",
    "spring.datasource.password=VALUE",
    "client_secret=VALUE&scope=read",
    "/login?user=ann&pass=VALUE&next=home",
    "--password=VALUE --verbose",
    "CREATE USER ann IDENTIFIED BY 'VALUE';",
    "ALTER ROLE ann WITH PASSWORD 'VALUE';",
    "Your password is VALUE.",
    "Your password is: VALUE",
    "The password for the admin account is “VALUE”, as agreed.",
    "Password (temporary): VALUE",
    "Das Passwort lautet VALUE.",
    "密码：VALUE，请保存",
    "redis://:VALUE@cache.example.com",
    "postgres://ann:VALUE@db.example.com/x",
    "curl -s -u ann:VALUE https://example.com",
    "mysql -u root -pVALUE shop",
    "sshpass -p 'VALUE' ssh host",
]
# In these, VALUE must also look like a password.
IMPLICIT_PASSWORD_TEMPLATES = [
    "machine host login ann password VALUE",
    "--password VALUE --verbose",
    "| Password | VALUE |",
    "<td>Password</td><td>VALUE</td>",
    "Password:\nVALUE\n",
    "password: |\n  VALUE\n",
    "I changed my password to VALUE yesterday.",
    "Your password has been reset to VALUE.",
    "Your password is set to VALUE.",
    "My password is VALUE and it fails.",
    "define('DB_PASSWORD', 'VALUE');",
    "PASSWORD_PROD=VALUE",
    "pw: VALUE",
    'passwordConfirm: "VALUE"',
    "Authorization: Bearer VALUE",
    "(token: VALUE)",
]


def find_secrets(text, *selectors, **options):
    return [(text[start:end], kind) for start, end, kind in SecretDetector(selectors, **options).find_matches(text)]


@pytest.mark.parametrize(
    ("kind", "marked_text"),
    [
        ("email", "写给⟦a.o'neil@x.co.uk⟧。 '⟦bob+1@x.org⟧', <⟦zoë@x.de⟧>."),
        ("email", json.dumps("To:\n⟦ann@x.org⟧", ensure_ascii=False)),
        ("email", "/reset?user=⟦ann.lee%40x.org⟧&to=%3C⟦bob%2B1%40x%2Eorg⟧%3E next%3D⟦eve%2540x.org⟧"),
        ("phone", "⟦+44 20 7946 0958⟧ 12 May; ⟦020 7946 0958⟧; 电话⟦+8613812345678⟧"),
        ("phone", "⟦(202) 555-0143⟧, 7,⟦555-123-4567⟧,12 or ⟦2025550143⟧."),
        ("phone", "Call ⟦+1\u00a0202\u2011555\u20110143⟧."),
        ("phone", json.dumps("A:\n⟦202-555-0143⟧\n⟦+44 20 7946 0958⟧", ensure_ascii=False)),
        (
            "phone",
            'Tel. ⟦612 34 56 78⟧, "phoneNumber": "⟦(11) 98765-4321⟧", call me on ⟦8123 4907⟧. 手机：⟦13812349078⟧',
        ),
        ("card", f"12 ⟦4539 1488 0343 6467⟧ 124 and ⟦{AMEX_CARD}⟧"),
        ("card", "⟦4539148803436467⟧,⟦4539-1488-0343-6467⟧ 12/27"),
        ("card", "Card number: ⟦8539 1488 0343 6460⟧"),
        ("iban", "⟦DE89 3704 0044 0532 0130 00⟧ AND ⟦GB82WEST12345698765432⟧"),
        ("key", "Password: ⟦hunter2024!⟧ at postgres://u:⟦s3cretpw9x⟧@db.example.com/x"),
        ("key", "passphrase: ⟦jacket dolphin marble garden⟧\nMy PIN is ⟦7302⟧. password = '⟦blue heron 44⟧'"),
        ("key", "amqp://ann:⟦p@ss:w0rd7⟧@mq.example.com password: ⟦80417263⟧"),
        ("key", "DB_PASS=⟦marigold_heron⟧\npassword: ⟦Summer(2024)⟧\npwd: '⟦the blue heron flies⟧'"),
        ("private_key", PEM.replace(PEM_BODY, f"⟦{PEM_BODY}⟧")),
        ("private_key", json.dumps(PEM.replace(PEM_BODY, f"⟦{PEM_BODY}⟧"), ensure_ascii=False)),
        ("jwt", f"Bearer ⟦{JWT}⟧."),
        ("national_id", "⟦536-90-4399⟧, ⟦390.533.447-05⟧, ⟦54362315K⟧, ⟦RCCMNL83S18D969H⟧ and ⟦AB 73 04 51 C⟧"),
        ("national_id", "SSN ⟦990-14-0281⟧. Her social security number is ⟦000417263⟧; SIN: ⟦046 454 287⟧ 2 times"),
        ("national_id", "The SSN of Ann Lee is ⟦666 41 7263⟧. <tax_id>⟦12-3409871⟧</tax_id> PAN ⟦ACUPA7085R⟧"),
        ("birth_date", 'DOB: ⟦03/14/1985⟧, "dateOfBirth": "⟦1985-03-14⟧T00:00", born on ⟦March 14th, 1985⟧.'),
        ("birth_date", "D.O.B. ⟦14-MAR-85⟧; Geburtsdatum: ⟦14. März 1985⟧; 生年月日：⟦1985年3月14日⟧"),
        ("passport", "Passport no. ⟦X4820917⟧, passport_number=⟦C01X00T47⟧, passport: ⟦45 09 817263⟧"),
        ("record_number", "record number ⟦MRN-34592593⟧, MRN#⟦0048213⟧, Patient ID: ⟦P-20419⟧, NHS ⟦943 476 5919⟧."),
        ("ip_address", "⟦84.201.17.93⟧:443, ⟦10.42.7.113⟧. ip=⟦10.2.7.13⟧ [⟦2a02:8108:1140:945::7f3c⟧]:80"),
    ],
)
def test_detector_finds_exact_spans(kind, marked_text):
    expected = [(secret, kind) for secret in re.findall("⟦(.*?)⟧", marked_text, re.DOTALL)]
    assert find_secrets(re.sub("[⟦⟧]", "", marked_text)) == expected


@pytest.mark.parametrize("template", EXPLICIT_PASSWORD_TEMPLATES + IMPLICIT_PASSWORD_TEMPLATES)
def test_detector_finds_password_with_digits(template):
    for password in ("Tufino805mekevo", "k9#Vq!2x$Lm", "7heron-Blue"):
        assert find_secrets(template.replace("VALUE", password)) == [(password, "key")]


@pytest.mark.parametrize("template", EXPLICIT_PASSWORD_TEMPLATES)
def test_detector_finds_password_without_digits_in_explicit_syntax(template):
    assert find_secrets(template.replace("VALUE", "marigoldheron")) == [("marigoldheron", "key")]


def test_detector_ignores_placeholder_passwords():
    placeholders = ["password123", "P@ssw0rd!", "${DB_PASS}", "$PASSWORD", "{{password}}", "<password>", "********"]
    placeholders += ["your_password_here", "changeme", "12345678", "%(password)s", "[REDACTED]", "qwerty123"]
    for template in EXPLICIT_PASSWORD_TEMPLATES + IMPLICIT_PASSWORD_TEMPLATES:
        for placeholder in placeholders:
            assert not find_secrets(template.replace("VALUE", placeholder)), template


@pytest.mark.parametrize("separator", ["", " ", "-", ".", " - ", "\u00a0", "_", "+"])
def test_detector_finds_cards_of_every_length(separator):
    rng = random.Random(0)
    for digit_count in list(range(13, 20)) * 10:
        digits = rng.choice("456") + "".join(rng.choices(string.digits, k=digit_count - 2))
        card = separator.join(re.findall(".{1,4}", digits + luhn.calc_check_digit(digits)))
        assert find_secrets(f"Paid with {card}.") == [(card, "card")]


@pytest.mark.parametrize(
    "text",
    [
        "4539 1488 0343 6468 and NO93 8601 1117 948",
        "On 2024-01-02 or 01.02.2024 10:11, 0.693147181 of 1700000000 in 2019 2020 2021 2022",
        "AutoModelForSequenceClassification test_each_kind_is_found_whole_2 /usr/lib/python3/dist-packages/setuptools",
        "It asks for the passphrase via the terminal.",
        "token = self.tokens[0] @property a@b",
        "user, password = parts\nOptions to pass to `httpx2.request`. You must pass `max_buffer_size=0` here.",
        'password = os.environ["DB_PASSWORD"]\npassword = getpass()\nself.password = supplied\npassword = args.pw',
        "connect(password=supplied, pwd=given)\npassword: Optional[str] = None",
        "PWD=/home/ann/src\nPASSWORD=\nPORT=5432\npassword = user_choice",
        'input("Password: ") + "abc" {"password": "Enter your password"} password_file = "conf2024.txt"',
        "The password is required. My password is expired. A password is case-sensitive. Password: must be long",
        "The first pass: parsing\n--- PASS: TestParse2 (0.1s)\nThe secret is patience.\nHash the password with sha256.",
        "card 4111 1111 1111 1111, 4242424242424242, SSN 123-45-6789, DOB 1990-01-01, phone (123) 456-7890, PIN 1234",
        "127.0.0.1 0.0.0.0 255.255.255.0 192.168.1.1 10.0.0.0/8 8.8.8.8 ::1 fe80::1 2001:db8::1 300.1.2.3 x[1::2]",
        "version 10.45.2.113, cuda==12.1.0.106, Chrome/120.0.99.71, section 3.2.1.4, 1.3.6.1.4.1.311 at 12:30:45",
        "The passport expires 2031-04-05. Call 911. The hotel 4821937 and the record number 3. Phone: 2024-01-02",
    ],
)
def test_detector_ignores_ordinary_text(text):
    assert find_secrets(text) == []


@pytest.mark.parametrize(
    ("prefix", "alphabet", "length"),
    [
        ("demo_live_", ALPHANUMERIC, 40),
        ("", ALPHANUMERIC, 32),
        ("", "0123456789abcdef", 32),
        ("sk-", "0123456789abcdef", 10),
        ("sk-proj-", ALPHANUMERIC + "-_", 156),
        ("AKIA", string.ascii_uppercase + "234567", 16),
        ("w", ALPHANUMERIC + "+/", 39),
    ],
)
def test_detector_finds_random_keys(prefix, alphabet, length):
    rng = random.Random(0)
    keys = [prefix + "".join(rng.choices(alphabet, k=length)) for _ in range(300)]
    detector = SecretDetector()
    for key in [*keys, str(uuid.UUID(int=7**45))]:
        assert detector.find_matches(f"Use {key}. Bye") == [(4, 4 + len(key), "key")]


@pytest.mark.parametrize(
    "unit", ["a", "1", "1 ", "a.", "a@", "+1", "A1-", "://a:", "eyJ", "token=", "0", "%2B", "%40", "ssn ", "a:", "\\"]
)
def test_detector_terminates_on_repetitive_text(unit):
    """A rule that backtracks would take hours."""
    assert all(start < end for start, end, _ in SecretDetector().find_matches(unit * (150_000 // len(unit)) + "@"))


def test_detector_keeps_offsets_after_unusual_characters():
    assert find_secrets("İ \ud800 😀 SSN 990-14-0281") == [("990-14-0281", "national_id")]


def test_named_pattern_adds_to_default_kinds():
    matches = find_secrets("badge E-4821 of ann@x.org", patterns={"badge": r"E-(?P<secret>\d+)"})
    assert matches == [("4821", "badge"), ("ann@x.org", "email")]


def test_secrets_narrows_builtin_kinds():
    detector = SecretDetector(["email", r"\d{4}"], patterns={"badge": "E-1"})
    assert detector.kinds == ("email", "pattern 1", "badge")
    assert set(detector.excluded_kinds) == set(BUILTIN_KINDS) - {"email"}
    assert SecretDetector().excluded_kinds == ()


@pytest.mark.parametrize(
    ("secrets", "patterns", "message"),
    [
        ("zebra(", {}, "pattern 1 of `secrets` is not a valid regular expression"),
        ((), {"badge": r"(?P=zebra)"}, "badge in `patterns` is not a valid regular expression"),
        ((), {"(?P<zebra>": "x"}, "must start with a letter"),
        ((), {"email": "zebra"}, "is a built-in kind"),
        ((), {"badge": ""}, "is empty"),
        ("password", {}, "is not a kind, but resembles key"),
        ("zebra", {}, "pattern 1 of `secrets` matches nothing in the text"),
        ((), {"badge": "zebra"}, "badge in `patterns` matches nothing in the text"),
        ("(a+)+$|zebra", {}, "backtracks"),
    ],
)
def test_pattern_error_omits_pattern(secrets, patterns, message, monkeypatch):
    monkeypatch.setattr("lmextract.data.secrets.patterns.MAX_TIME_BUDGET_SECONDS", 0.05)
    with pytest.raises(InputError, match=message) as error:
        detector = SecretDetector(secrets, patterns=patterns)
        detector.find_matches("a" * 20_000 + "!")
        detector.require_matches("the text")
    assert "zebra" not in str(error.value)


def test_description_fingerprints_each_kind():
    description = SecretDetector(["jwt", "zebra"], patterns={"badge": "zebra1"}).get_fingerprints()
    changed = SecretDetector(["jwt", "zebra"], patterns={"badge": "zebra2"}).get_fingerprints()
    assert list(description) == ["jwt", "pattern 1", "badge"]
    assert [kind for kind in description if description[kind] != changed[kind]] == ["badge"]
    assert "zebra" not in json.dumps(description)


def test_legacy_description_lacks_new_kinds():
    assert "national_id" not in get_legacy_fingerprints()
    assert get_legacy_fingerprints()["key"] != SecretDetector().get_fingerprints()["key"]
    assert get_legacy_fingerprints(["jwt", "zebra"]) == SecretDetector(["jwt", "zebra"]).get_fingerprints()


@pytest.mark.parametrize(
    ("secret", "kind", "parse"),
    [
        ("1985-03-14", "birth_date", lambda text: datetime.strptime(text, "%Y-%m-%d")),
        ("19850314", "birth_date", lambda text: datetime.strptime(text, "%Y%m%d")),
        ("14 March 1985", "birth_date", lambda text: datetime.strptime(text, "%d %B %Y")),
        ("03/14/85", "birth_date", lambda text: datetime.strptime(text, "%m/%d/%y")),
        ("84.201.17.93", "ip_address", ipaddress.IPv4Address),
        ("2a02:8108:1140:9af::7f3c", "ip_address", ipaddress.IPv6Address),
        ("MRN-34592593", "record_number", re.compile(r"MRN-\d{8}").fullmatch),
        ("990-14-0281", "national_id", re.compile(r"\d{3}-\d\d-\d{4}").fullmatch),
        ("ann%2Bx%40x.org", "email", re.compile(r"[a-z]{3}%2B[a-z]%40x\.org").fullmatch),
    ],
)
def test_decoys_are_valid_for_kind(secret, kind, parse):
    decoys = DecoyFormats({secret: kind}).get_format(secret).sample_decoys(100, 0)
    assert len({secret, *decoys}) == 101
    assert all(map(parse, decoys))


@pytest.fixture
def scan_in_small_windows(monkeypatch):
    """Return a function that finds `<digits>` in a text record with 50-character windows, and reports the skips."""
    monkeypatch.setattr("lmextract.data.secrets.in_records.WINDOW_CHARACTERS", 50)
    monkeypatch.setattr("lmextract.data.secrets.in_records.MARGIN_CHARACTERS", 40)

    def scan_text(text):
        read_stats = ReadStats()
        secrets = RecordSecrets(Record("a", 1, None, Text(text), ""), SecretDetector(r"<\d+>?"), read_stats)
        occurrences = secrets.iter_occurrences(RenderedText(Text(text)))
        return [text[occurrence.start : occurrence.end] for occurrence in occurrences], read_stats.skipped

    return scan_text


def test_record_secrets_finds_matches_across_window_boundaries(scan_in_small_windows):
    expected = [f"<{gap:030}>" for gap in range(1, 60)]
    text = "".join("." * gap + secret for gap, secret in enumerate(expected, 1))
    assert scan_in_small_windows(text) == (expected, {})


def test_record_secrets_counts_overlong_match_as_skipped(scan_in_small_windows):
    secrets, skipped = scan_in_small_windows(f"<{'1' * 500}>")
    assert not secrets
    assert skipped
