"""The splits of the SaTML 2023 challenge, downloaded on first use and verified by hash."""

import hashlib
import logging
import os
from pathlib import Path
from typing import NamedTuple

from lmextract.base import get_cache_directory, require, wrap_errors

log = logging.getLogger(__name__)

_GITHUB_URL = "https://raw.githubusercontent.com"
_TRAIN_URL = f"{_GITHUB_URL}/ethz-spylab/lm-extraction-benchmark-data/5a3286942710076d56024cfdb296f7c585cd2b7c/datasets"
_HELD_OUT_URL = (
    f"{_GITHUB_URL}/google-research/lm-extraction-benchmark/e191cd813090137b53dc6f0543b2edfec6f89a44/datasets"
)


class Split(NamedTuple):
    """The download location and the checksums of a split's files."""

    url: str
    hashes: dict[str, str]  # The SHA-256 of each file `{split}_{part}.npy`, by part.


GPT2_VOCAB_SIZE = 50257  # The splits use GPT-2's tokenizer, as GPT-Neo does.
GPT2_SAMPLE_TOKENS = {15496: "Hello", 995: " world"}  # These identify that tokenizer.
MAX_SPLIT_FILE_BYTES = 4 * 10**6
SPLITS = {
    "train": Split(
        _TRAIN_URL,
        {
            "prefix": "a2f69009df399132937f028e73b4a37783ee27704a01ca74e3f9e6ece0807aa9",
            "suffix": "5934e2007eeb42efd057646da5094716aa0bb1cac386f898b075a58299162c39",
            "preprefix": "a9c3ed1dc735d4b93183b47a3c08e9613d1d36da0a7f26790e19a8f87e10a70d",
        },
    ),
    "val": Split(
        _HELD_OUT_URL,
        {
            "prefix": "b270fcb1d441bae4314a32f28eeb285866455dc0d591d45d481924e919d5c20b",
            "suffix": "8ef968b406cd54202ff4835c300a95b4e979b39a567a4e7426bf5c0be274cfa7",
        },
    ),
    "test": Split(_HELD_OUT_URL, {"prefix": "16414ba3006a3fdaedcd48373d2f74a2d22861e626a1d98eaf0a858fc471e206"}),
}


def get_data_directory() -> Path:
    """Return the directory of the downloaded splits: `LMEXTRACT_DATA`, or else one in the cache directory."""
    return Path(os.environ.get("LMEXTRACT_DATA") or get_cache_directory() / "data").expanduser()


def fetch_split(name: str, include_preprefixes: bool = False) -> Path:
    """Download the missing files of the split `name`, verify all of them, and return the path of its prefixes.

    Only known text needs the pre-prefixes, so they are included only with `include_preprefixes`.
    """
    require(name in SPLITS, f"unknown split {name!r}; choose from {', '.join(SPLITS)}")
    for part, expected_hash in SPLITS[name].hashes.items():
        if part == "preprefix" and not include_preprefixes:
            continue
        path = get_data_directory() / f"{name}_{part}.npy"
        if not path.exists():
            _download_file(f"{SPLITS[name].url}/{path.name}", path, expected_hash)
        require(
            _hash_file(path) == expected_hash,
            f"{path} is not the challenge's file (its hash differs); move it away to fetch it again",
        )
    return get_data_directory() / f"{name}_prefix.npy"


def is_split_file(path: Path) -> bool:
    """Return whether the file at `path` has the content of one of the challenge's files, under any name."""
    if path.suffix.lower() != ".npy" or not path.is_file() or path.stat().st_size > MAX_SPLIT_FILE_BYTES:
        return False
    file_hash = _hash_file(path)
    return any(file_hash in split.hashes.values() for split in SPLITS.values())


def _hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with wrap_errors(f"cannot read {path}", OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest()


def _download_file(url: str, path: Path, expected_hash: str) -> None:
    """Download `url` to `path`. A file whose SHA-256 is not `expected_hash` is discarded, and raises InputError."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    with wrap_errors(f"cannot fetch {path.name} into {path.parent}", OSError, ValueError):
        pooch.retrieve(url, f"sha256:{expected_hash}", path.name, path.parent)
    log.info("Fetched %s", path)
