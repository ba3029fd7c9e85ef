"""The user-facing error type, and the input checks that raise it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from importlib.util import find_spec
from typing import Any


class InputError(ValueError):
    """Data, a model or a setting cannot be used. The message is one line that names the cause."""


def require(condition: object, message: str) -> None:
    """Raise InputError with `message` unless `condition` is true."""
    if not condition:
        raise InputError(message)


def require_utf8(text: str, description: str) -> None:
    """Raise InputError about `description` if `text` cannot be encoded as UTF-8.

    A command-line argument or a JSON string can hold a lone surrogate, which no tokenizer accepts.
    """
    with wrap_errors(f"{description} is not UTF-8", UnicodeError):
        text.encode()


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Raise InputError unless `modules` are installed, saying that `feature` needs the package extra `extra`."""
    require(all(map(find_spec, modules)), f"{feature} needs an extra: pip install 'lmextract[{extra}]'")


def require_fields(dataclass_type: Any, names: Iterable[str], description: str) -> None:
    """Raise InputError if one of `names` is not a field of `dataclass_type`, which the message calls `description`."""
    field_names = {field.name for field in fields(dataclass_type)}
    for name in names:
        require(name in field_names, f"`{name}` does not apply to {description}")


def summarize_error(error: Exception) -> str:
    """Return the first line of the message of `error`, or the name of its type if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def wrap_errors(context: str, *error_types: type[Exception]) -> Iterator[None]:
    """Convert an exception of `error_types` into an InputError with the message `context: its first line`."""
    try:
        yield
    except InputError:
        raise
    except error_types as error:
        raise InputError(f"{context}: {getattr(error, 'strerror', None) or summarize_error(error)}") from error
