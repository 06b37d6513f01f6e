"""Parses the header of one GGUF file: its metadata, and where each tensor lies.

The gguf package takes 13 s over Gemma's, since it makes an array of every token.
"""

import math
import mmap
import struct
from typing import Any, NamedTuple

from sash.checkpoint.gguf.metadata import LENGTH, STRING, Metadata, PackedList
from sash.errors import SashError
from sash.kernels.formats import FORMATS, StoredTensor

# Several times what any published file has. They bound the time and memory of a damaged one.
MAX_HEADER_BYTES = 256 << 20
_MAX_KEYS, _MAX_TENSORS, _MAX_ITEMS = 1 << 14, 1 << 18, 1 << 22

_LIST = "["
_VALUE_CODES = "BbHhIif?s[Qqd"  # by the file's number for the type
# ggml's tensor types by number. A dash is one that it no longer has.
_TENSOR_TYPES = """float32 float16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K
    IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M bfloat16 - - -
    TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3""".split()


class Header(NamedTuple):
    metadata: Metadata
    tensors: dict[str, StoredTensor]


class NeedsMore(Exception):
    """The header goes on past the bytes that were given, but not past the file's end."""


def parse_header(start: bytes | mmap.mmap, file_size: int) -> Header:
    """`start` is the file, or its first bytes."""
    cursor = _Cursor(start, file_size)
    if (magic := cursor.take(min(4, file_size))) != b"GGUF":
        raise SashError(
            f"its magic number is {magic!r}, so it is not GGUF; "
            "for other formats, give the model's folder or its hub name"
        )
    if (version := cursor.value("I")) not in (2, 3):
        stated = f"version {version}" if version & 0xFFFF or not version else "big-endian"
        raise SashError(f"it is {stated} GGUF; Sash reads little-endian versions 2 and 3")
    tensor_count = cursor.count("tensors", _MAX_TENSORS)
    values: dict[str, object] = {}
    for _ in range(cursor.count("keys", _MAX_KEYS)):
        if (key := cursor.value(STRING)) in values:
            raise SashError(f"the key {key[:80]} is there twice")
        values[key] = cursor.value(cursor.code())
    metadata, tensors = Metadata(values), dict[str, StoredTensor]()
    for _ in range(tensor_count):
        if (name := cursor.value(STRING)[:200]) in tensors:
            raise SashError(f"the tensor {name} is there twice")
        tensors[name] = _tensor(cursor, name)

    alignment = metadata.get("general.alignment", int, 32)
    if alignment < 1 or alignment.bit_count() != 1:
        raise SashError(f"general.alignment must be a power of two, not {alignment}")
    data_start, end = cursor.offset + -cursor.offset % alignment, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset < end or tensor.offset % alignment:
            raise SashError(f"the offset of {name} is unaligned, or inside another tensor")
        end = tensor.offset + FORMATS[tensor.format].bytes_of(math.prod(tensor.shape))
        if data_start + end > file_size:
            raise SashError(
                f"it is truncated: {name} ends at byte {data_start + end:,}, of {file_size:,}"
            )
        tensors[name] = tensor._replace(offset=data_start + tensor.offset)
    return Header(metadata, tensors)


def _tensor(cursor: "_Cursor", name: str) -> StoredTensor:
    if not 1 <= (rank := cursor.value("I")) <= 4:
        raise SashError(f"the tensor {name} has {rank} dimensions")
    shape = tuple(reversed([cursor.value("Q") for _ in range(rank)]))
    number, offset = cursor.value("I"), cursor.value("Q")
    stored = _TENSOR_TYPES[number] if number < len(_TENSOR_TYPES) else "-"
    if stored not in FORMATS:
        known = (known for known in _TENSOR_TYPES if known in FORMATS)
        what = f"the unknown type {number}" if stored == "-" else stored
        raise SashError(f"{name} is stored as {what}; Sash reads {', '.join(known)}")
    if not all(shape) or shape[-1] % FORMATS[stored].block_size:
        raise SashError(f"{name} cannot have the shape {list(shape)} in {stored}")
    return StoredTensor(stored, shape, offset)


class _Cursor:
    def __init__(self, buffer: bytes | mmap.mmap, file_size: int) -> None:
        self._buffer, self._file_size, self.offset = buffer, file_size, 0

    def take(self, size: int) -> bytes:
        if (end := self.offset + size) > self._file_size:
            raise SashError(
                f"it is truncated or damaged: its header goes on to byte {end:,}, "
                f"of {self._file_size:,}"
            )
        if end > MAX_HEADER_BYTES:
            raise SashError(f"its header is longer than {MAX_HEADER_BYTES:,} bytes")
        if end > len(self._buffer):
            raise NeedsMore
        start, self.offset = self.offset, end
        return self._buffer[start:end]

    def count(self, what: str, most: int) -> int:
        count: int = self.value("Q")
        if count > min(most, self._file_size):
            raise SashError(
                f"it is damaged: it counts {count:,} {what}, in {self._file_size:,} bytes "
                f"and where {most:,} are allowed"
            )
        return count

    def code(self) -> str:
        if (number := self.value("I")) >= len(_VALUE_CODES):
            raise SashError(f"it is damaged: a key has the unknown type {number}")
        return _VALUE_CODES[int(number)]

    def value(self, code: str) -> Any:
        if code == STRING:
            return self.take(self.value("Q")).decode(errors="replace")
        if code != _LIST:
            return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]
        code, count = self.code(), self.count("items in a list", _MAX_ITEMS)
        if code == _LIST:
            raise SashError("it has a list of lists, which llama.cpp does not read either")
        size = self._strings_size(count) if code == STRING else struct.calcsize(f"<{count}{code}")
        return PackedList(code, count, self.take(size))

    def _strings_size(self, count: int) -> int:
        """If they run past the buffer, so does the size."""
        buffer, end, length_at = self._buffer, self.offset, LENGTH.unpack_from
        last = min(len(buffer), MAX_HEADER_BYTES) - LENGTH.size
        for _ in range(count):
            if end > last:
                return end + LENGTH.size - self.offset
            end += LENGTH.size + length_at(buffer, end)[0]
        return end - self.offset
