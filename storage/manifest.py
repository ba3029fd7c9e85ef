"""Reading and writing of the versioned JSON documents: `run.json`, `audit.json` and ranker files."""

import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from lmextract.base import atomic_write, require, wrap_errors
from lmextract.data import check_file_size

from .migrations import MIGRATIONS
from .schemas import FORMAT_VERSIONS


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` to `path` atomically, as indented JSON."""
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def write_document(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    """Write `content` to `path` as JSON, with a header that names its `kind` and the current format version."""
    write_json(path, {"format": f"lmextract {kind}", "format_version": FORMAT_VERSIONS[kind], **content})


def read_document(path: Path, kind: str, schema: type = dict) -> dict[str, Any]:
    """Read the JSON document of the given `kind` from `path`, and migrate it to the current format version.

    The migrated content is validated against `schema`, a TypedDict. Keys that `schema` does not list are kept.
    """
    with wrap_errors(f"cannot read the {kind} {path}", OSError, ValueError, RecursionError):
        check_file_size(path)
        content = json.loads(path.read_bytes())
    has_header = isinstance(content, dict) and content.get("format") == f"lmextract {kind}"
    require(has_header, f"{path} is not an lmextract {kind} file")

    version = content.get("format_version")
    current_version = FORMAT_VERSIONS[kind]
    require(
        type(version) is int and 1 <= version <= current_version,
        f"{path} has format version {version}, but this release of lmextract reads versions 1 to {current_version}",
    )
    with wrap_errors(f"{path} is damaged", KeyError, TypeError, msgspec.ValidationError):
        for old_version in range(version, current_version):
            content = MIGRATIONS[kind, old_version](content)
        msgspec.convert(content, schema)
    return content


def get_library_versions() -> dict[str, str]:
    """Return the installed versions of Python and of the libraries that can affect a result."""
    from importlib.metadata import version

    libraries = ("lmextract", "torch", "transformers", "numba", "numpy")
    return {"python": platform.python_version()} | {name: version(name) for name in libraries}
