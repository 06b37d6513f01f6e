"""The formats of stored tensors. The quantized ones are ggml's, and go by its names."""

from typing import NamedTuple


class Format(NamedTuple):
    block_size: int  # in elements, along a row
    block_bytes: int
    code_bits: int = 0  # 0 if it is not quantized

    def bytes_of(self, elements: int) -> int:
        return -(-elements // self.block_size) * self.block_bytes


FORMATS = {
    "float32": Format(1, 4),
    "bfloat16": Format(1, 2),
    "float16": Format(1, 2),
    "Q8_0": Format(32, 34, 8),
    "Q4_0": Format(32, 18, 4),
    "Q4_1": Format(32, 20, 4),
    "Q5_0": Format(32, 22, 5),
    "Q5_1": Format(32, 24, 5),
    "Q2_K": Format(256, 84, 2),
    "Q3_K": Format(256, 110, 3),
    "Q4_K": Format(256, 144, 4),
    "Q5_K": Format(256, 176, 5),
    "Q6_K": Format(256, 210, 6),
    "IQ4_NL": Format(32, 18, 4),
    "IQ4_XS": Format(256, 136, 4),
    "MXFP4": Format(32, 17, 4),
    # As gpt-oss is published: a byte holds the codes of two neighbours, and not of i and i + 16.
    "MXFP4_PAIRED": Format(32, 17, 4),
}
QUANTIZE_FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}  # what each value of `quantize` stores
MAX_BITS_FOR_BYTE_INPUTS = 6  # finer weights would lose more to 8-bit inputs than to their codes


class StoredTensor(NamedTuple):
    format: str  # one of FORMATS, or another element type
    shape: tuple[int, ...]
    offset: int  # in its file


def is_quantized(format: str) -> bool:
    return format in FORMATS and FORMATS[format].code_bits > 0
