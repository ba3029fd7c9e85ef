"""A JSON client for one inference server, with retries."""

import ipaddress
import os
from typing import Any
from urllib.parse import urlsplit

import msgspec

from lmextract.base import InputError, require, wrap_errors

API_KEY_VARIABLE = "LMEXTRACT_API_KEY"
RETRIED_STATUSES = 408, 429, 500, 502, 503, 504
MAX_RETRIES = 9
MAX_CONNECT_RETRIES = 4
BACKOFF_SECONDS = 0.25  # It doubles with each retry, so `MAX_RETRIES` span about two minutes.
CONNECT_TIMEOUT_SECONDS = 10
READ_TIMEOUT_SECONDS = 600
MAX_CONNECTIONS = 256


class UnsupportedRequestError(InputError):
    """The server rejected a request, or its response lacks a required field."""


class ServerClient:
    """Sends requests to one base URL. It follows no redirect and uses no proxy, so the text reaches no other host."""

    def __init__(self, url: str, allow_http: bool = False) -> None:
        """Validate `url`. Plain HTTP to a host other than loopback requires `allow_http`."""
        import urllib3

        self.url = _normalize_url(url, allow_http)
        self.request_count = 0
        retries = urllib3.Retry(
            total=MAX_RETRIES,
            connect=MAX_CONNECT_RETRIES,
            other=0,  # A TLS failure is permanent.
            allowed_methods=None,  # Completion requests have no side effects, so POST is retried too.
            status_forcelist=RETRIED_STATUSES,
            backoff_factor=BACKOFF_SECONDS,
            backoff_jitter=BACKOFF_SECONDS,
            raise_on_status=False,
        )
        timeout = urllib3.Timeout(connect=CONNECT_TIMEOUT_SECONDS, read=READ_TIMEOUT_SECONDS)
        self._pool = urllib3.PoolManager(
            headers=_get_authorization_header(), maxsize=MAX_CONNECTIONS, retries=retries, timeout=timeout
        )

    def send_request[Response](self, path: str, response_type: type[Response], body: Any = None) -> Response:
        """GET `path`, or POST the JSON `body` to it, and return the response as a validated `response_type`.

        Error messages omit the response body, because servers quote the prompt in it.
        """
        import urllib3

        self.request_count += 1
        try:
            response = self._pool.request("POST" if body else "GET", self.url + path, json=body, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", None) or error
            raise ConnectionError(f"cannot reach `server={self.url}`: {cause}") from error

        failure = f"`server={self.url}` answered {path} with HTTP status {response.status}"
        if response.status in RETRIED_STATUSES:
            raise ConnectionError(f"{failure} after {MAX_RETRIES} retries")
        require(response.status not in (401, 403), f"{failure}; set {API_KEY_VARIABLE} to its API key")
        if response.status != 200:
            raise UnsupportedRequestError(failure)
        try:
            # A model can generate half of a UTF-8 character, which some servers pass on unescaped.
            return msgspec.json.decode(response.data.decode(errors="replace"), type=response_type)
        except msgspec.DecodeError as error:
            raise UnsupportedRequestError(
                f"`server={self.url}` sent an unexpected response to {path}: {error}"
            ) from None


def _normalize_url(url: str, allow_http: bool) -> str:
    """Return `url` without a trailing `/v1`. Raise `InputError` if it holds credentials or is not confidential."""
    with wrap_errors("`server` is not a valid URL", ValueError):
        parts = urlsplit(url)
        _ = parts.port  # Parsing the port validates it.
    require(
        parts.scheme in ("http", "https") and parts.hostname, "`server` must be a URL such as http://127.0.0.1:8080"
    )
    require(
        parts.username is None and not parts.query and not parts.fragment,
        f"`server` must not hold credentials or a query; put the API key in {API_KEY_VARIABLE}",
    )
    require(
        parts.scheme == "https" or allow_http or _is_loopback(str(parts.hostname)),
        f"`server={url}` would receive the training text unencrypted; use https, or pass `allow_http`",
    )
    return url.rstrip("/").removesuffix("/v1")


def _is_loopback(hostname: str) -> bool:
    """Return whether `hostname` is `localhost` or a loopback address. No name is resolved."""
    try:
        return ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return hostname == "localhost"


def _get_authorization_header() -> dict[str, str]:
    """Return the bearer header for the key in `API_KEY_VARIABLE`, or no header if that is not set."""
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    require(api_key.isascii() and api_key.isprintable(), f"{API_KEY_VARIABLE} must be one line of ASCII characters")
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}
