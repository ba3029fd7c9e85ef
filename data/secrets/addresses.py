"""Rules for email addresses and IP addresses."""
# ruff: noqa: SIM905

import ipaddress
import re

import regex

from .rules import LineRule, Span, build_predicate_validator

_LOCAL_CHARACTER = r"[\p{Latin}0-9._+-]"
_LOCAL_ESCAPE = r"%(?i:2[7BDE]|5F|[89A-F][0-9A-F])"  # Any other percent escape, such as `%3D`, is a delimiter.
_ESCAPE_DIGITS = "[0-9A-Fa-f]{2}"
_LOCAL_PART = rf"(?:{_LOCAL_CHARACTER}++|{_LOCAL_ESCAPE}|%(?!{_ESCAPE_DIGITS}))*+"
_EMAIL = regex.compile(
    rf"(?:(?<!{_LOCAL_CHARACTER}|%)|(?<=%{_ESCAPE_DIGITS})(?<!{_LOCAL_ESCAPE}))[._+-]*+"
    rf"(?P<secret>[\p{{Latin}}0-9]{_LOCAL_PART}(?:'{_LOCAL_PART})?"
    r"(?:@(?<!://[^\s/@:]{0,100}:[^\s/@]{1,100}@)|%(?:25)?40)"  # In a URL, a password precedes the `@`.
    r"(?:[\p{Latin}0-9-]{1,63}(?:\.|%2[Ee])){1,8}[A-Za-z]{2,24})"
)

_IPV4 = re.compile(r"(?<![A-Za-z0-9])(?<![A-Za-z0-9]\.)\d{1,3}(?:\.\d{1,3}){3}(?![A-Za-z0-9]|\.\d)")
_IPV6 = re.compile(
    r"(?<![A-Za-z0-9])(?<![0-9A-Fa-f:]{2}:)[23Ff][0-9A-Fa-f]{3}(?::[0-9A-Fa-f]{0,4}){2,7}(?<=[0-9A-Fa-f])(?!\w|:\w)"
)
_VERSION_CONTEXT = re.compile(
    r"(?:(?i:version|\bver|\bv|release|build|firmware|section|chapter|clause|\boid|§)[\W_]{0,6}|[=<>~!]=|[A-Z][a-z]+/)$"
)
_ADDRESS_CONTEXT = re.compile(r"(?<![a-z])ip|addr|host|server|client|from|ssh|ping|dns|gateway|@|//", re.IGNORECASE)
_CONTEXT_LENGTH = 24
_MAX_VERSION_COMPONENT = 31
_EXAMPLE_NETWORK = re.compile(
    r"192\.168\.[012]|10\.(?:[01]\.[01]|10\.10)|172\.1[67]\.0|192\.0\.2|198\.51\.100|203\.0\.113"
)
_EXAMPLE_HOSTS = frozenset([*range(6), 10, 20, 50, 100, 101, 102, 123, 200, 254])
_WELL_KNOWN_ADDRESSES = frozenset(
    map(
        ipaddress.ip_address,
        """
        1.0.0.1 1.2.3.4 4.3.2.1 5.6.7.8 8.8.4.4 12.34.56.78 123.45.67.89 93.184.216.34 208.67.222.222 208.67.220.220
        2001:db8:85a3::8a2e:370:7334 2001:4860:4860::8888 2001:4860:4860::8844 2606:4700:4700::1111
        """.split(),
    )
)


def _is_specific_host(text: str) -> bool:
    """Return whether `text` is a valid IP address of one host, and not a special-purpose or textbook address."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    if address.is_loopback or address.is_multicast or address.is_reserved or address in _WELL_KNOWN_ADDRESSES:
        return False
    if address.version == 6:
        return len(re.sub("[:0]", "", text)) >= 11  # `2001:db8::1` and `fe80::1` have fewer significant digits.
    octets = address.packed
    if address.is_link_local or octets[0] == 0 or octets[3] in (0, 255) or len(set(octets)) == 1:
        return False
    return not (_EXAMPLE_NETWORK.fullmatch(text.rpartition(".")[0]) and octets[3] in _EXAMPLE_HOSTS)


def _validate_ipv4(match: re.Match[str]) -> Span | None:
    """Return the span of `match` if it is a host's address and not a version or section number."""
    context = match.string[max(0, match.start() - _CONTEXT_LENGTH) : match.start()]
    if _VERSION_CONTEXT.search(context) or not _is_specific_host(match[0]):
        return None
    has_small_components = max(map(int, match[0].split("."))) <= _MAX_VERSION_COMPONENT
    return None if has_small_components and not _ADDRESS_CONTEXT.search(context) else match.span()


EMAIL_RULE = LineRule("email", re.compile(r"@|%(?:25)?40"), _EMAIL)
IP_ADDRESS_RULES = (
    LineRule("ip_address", re.compile(r"\.\d{1,3}\.\d{1,3}\.\d"), _IPV4, _validate_ipv4),
    LineRule(
        "ip_address", re.compile(r":[0-9A-Fa-f]{0,4}:[0-9A-Fa-f:]"), _IPV6, build_predicate_validator(_is_specific_host)
    ),
)
