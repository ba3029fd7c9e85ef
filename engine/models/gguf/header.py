"""The metadata and the tensor table of a GGUF file.

`gguf.GGUFReader` takes seconds to read a vocabulary, and the reader of transformers rejects Q5_0 tensors.
"""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from lmextract.base import InputError, ceil_div, require, wrap_errors

MAGIC = b"GGUF"
SUPPORTED_VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
STRING_TYPE = 8
ARRAY_TYPE = 9
SCALAR_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


class TensorInfo(NamedTuple):
    """The location and the encoding of one tensor."""

    shape: tuple[int, ...]  # In NumPy's order.
    ggml_type: Any  # A `gguf.GGMLQuantizationType`.
    offset: int  # From `Header.data_offset`.
    byte_count: int


class Header(NamedTuple):
    """Everything in a GGUF file that precedes the tensor data."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    data_offset: int


def read_header(path: Path) -> Header:
    """Read the header of the GGUF file at `path`. Raise `InputError` unless the file holds all of its tensors."""
    with wrap_errors(f"cannot read {path}", OSError, ValueError), path.open("rb") as file:
        require(file.read(4) == MAGIC, f"{path} is not a GGUF file; pass a model directory, a Hub name or a GGUF file")
        parser = _Parser(file, path)
        version, tensor_count, metadata_count = parser.unpack("IQQ")
        require(version in SUPPORTED_VERSIONS, f"{path} has GGUF version {version}, and only 2 and 3 are supported")
        metadata = {parser.read_string(): parser.read_value(*parser.unpack("I")) for _ in range(metadata_count)}
        tensors = {parser.read_string(): parser.read_tensor_info() for _ in range(tensor_count)}
        alignment = metadata.get("general.alignment") or DEFAULT_ALIGNMENT
        data_offset = ceil_div(file.tell(), alignment) * alignment
        parser.check_size(max((data_offset + info.offset + info.byte_count for info in tensors.values()), default=0))
    split_count = metadata.get("split.count", 1)
    require(split_count <= 1, f"{path} is one of {split_count} parts; join them with `llama-gguf-split --merge`")
    return Header(metadata, tensors, data_offset)


class _Parser:
    """Reads little-endian GGUF values from `file`, which was opened from `path`."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._file_size = path.stat().st_size

    def check_size(self, min_size: int) -> None:
        """Raise `InputError` if the file has fewer than `min_size` bytes."""
        if min_size > self._file_size:
            raise InputError(f"{self._path} is truncated: it has {self._file_size:,} of at least {min_size:,} bytes")

    def unpack(self, struct_format: str) -> tuple[Any, ...]:
        """Read the values that `struct_format` describes."""
        return struct.unpack(f"<{struct_format}", self._read_bytes(struct.calcsize(f"<{struct_format}")))

    def read_string(self) -> str:
        """Read a UTF-8 string that follows its length."""
        return self._read_bytes(*self.unpack("Q")).decode()

    def read_value(self, value_type: int) -> Any:
        """Read a metadata value of `value_type`. An array becomes a list."""
        if value_type == STRING_TYPE:
            return self.read_string()
        if value_type == ARRAY_TYPE:
            element_type, element_count = self.unpack("IQ")
            return [self.read_value(element_type) for _ in range(element_count)]
        require(value_type in SCALAR_FORMATS, f"{self._path} is damaged: it has metadata of type {value_type}")
        return self.unpack(SCALAR_FORMATS[value_type])[0]

    def read_tensor_info(self) -> TensorInfo:
        """Read the part of an entry in the tensor table that follows the tensor's name."""
        import gguf

        (dimension_count,) = self.unpack("I")
        shape = self.unpack(f"{dimension_count}Q")[::-1]
        type_id, offset = self.unpack("IQ")
        ggml_type = gguf.GGMLQuantizationType(type_id)
        return TensorInfo(shape, ggml_type, offset, math.prod(gguf.quant_shape_to_byte_shape(shape, ggml_type)))

    def _read_bytes(self, byte_count: int) -> bytes:
        self.check_size(self._file.tell() + byte_count)
        return self._file.read(byte_count)
