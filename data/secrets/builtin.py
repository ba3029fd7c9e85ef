"""The built-in kinds of secret, and the precedence of their rules."""

from functools import cache

from .rules import DetectionRule, RuleScanner

# Increment a kind's version when its rules change, so that `compare` can tell that two audits differ in them.
RULE_VERSIONS = {
    "private_key": 1,
    "jwt": 1,
    "email": 2,
    "iban": 1,
    "key": 2,
    "card": 2,
    "phone": 2,
    "national_id": 1,
    "birth_date": 1,
    "passport": 1,
    "record_number": 1,
    "ip_address": 1,
}
LEGACY_RULE_VERSIONS = dict.fromkeys(["private_key", "jwt", "email", "iban", "key", "card", "phone"], 1)  # Of 0.2.0.
BUILTIN_KINDS = tuple(RULE_VERSIONS)


@cache
def build_scanner(kinds: tuple[str, ...]) -> RuleScanner:
    """Build the scanner for the built-in `kinds`. The rules are imported here, because compiling them takes time."""
    from . import addresses, keys, labeled, numbers, passwords

    rules_by_precedence: list[DetectionRule] = [
        keys.PRIVATE_KEY_RULE,
        keys.JWT_RULE,
        passwords.URL_PASSWORD_RULE,
        addresses.EMAIL_RULE,
        numbers.IBAN_RULE,
        *passwords.PASSWORD_RULES,
        *keys.KEY_RULES,
        numbers.CARD_RULE,
        *labeled.LABELED_ID_RULES,
        labeled.LABELED_CARD_RULE,
        numbers.NATIONAL_ID_RULE,
        *addresses.IP_ADDRESS_RULES,
        *numbers.PHONE_RULES,
        labeled.LABELED_PHONE_RULE,
    ]
    return RuleScanner([rule for rule in rules_by_precedence if rule.kind in kinds])
