"""Keyed fingerprints of findings. An unkeyed hash of a phone number is reversed by hashing every number."""

import hashlib
import hmac
import logging
import os
import secrets
from collections.abc import Callable

from lmextract.base import atomic_write, get_cache_directory, require

log = logging.getLogger(__name__)

KEY_VARIABLE = "LMEXTRACT_FINGERPRINT_KEY"
MIN_KEY_CHARACTERS = 16
FINGERPRINT_CHARACTERS = 32


def derive_fingerprint_key(get_text_digest: Callable[[], bytes | None]) -> bytes:
    """Derive the key from `KEY_VARIABLE`, or else from the result of `get_text_digest`, or else from a local secret.

    scrypt makes each guess at that input cost about 0.1 s.
    """
    secret = os.fsencode(os.environ.get(KEY_VARIABLE, ""))  # CI systems set an unavailable secret to "".
    require(
        not secret or len(secret) >= MIN_KEY_CHARACTERS,
        f"{KEY_VARIABLE} must have at least {MIN_KEY_CHARACTERS} random characters",
    )
    secret = secret or get_text_digest() or _load_local_secret()
    return hashlib.scrypt(secret, salt=b"lmextract fingerprint", n=2**15, r=8, p=1, maxmem=2**26)


def compute_fingerprint(key: bytes, rule: str, text: str) -> str:
    """Return the fingerprint under `key` of the finding of `rule` that has this `text`."""
    return hmac.digest(key, f"{rule}\0{text}".encode(), "sha256").hex()[:FINGERPRINT_CHARACTERS]


def _load_local_secret() -> bytes:
    """Return the random secret in the user's cache directory, after creating it if it does not exist."""
    path = get_cache_directory() / "fingerprint-key"
    log.warning(
        "The training text is missing, changed or too short to key the fingerprints, so they use %s."
        " Set %s to get the same ones on other machines.",
        path,
        KEY_VARIABLE,
    )
    if not path.is_file() or path.stat().st_size < MIN_KEY_CHARACTERS:
        with atomic_write(path) as file:
            file.write(secrets.token_hex().encode())
    return path.read_bytes()
