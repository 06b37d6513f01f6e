"""Reads a matrix or a norm from any checkpoint layout, and packs it for the kernels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from sash.checkpoint.tensors import Tensors
from sash.errors import SashError
from sash.kernels.arrays import Array, HostArray, to_float32
from sash.kernels.formats import FORMATS, MAX_BITS_FOR_BYTE_INPUTS, is_quantized
from sash.kernels.interface import GROUP, AnyKernels, Clamp
from sash.kernels.program import Embed, Norm
from sash.kernels.step import Step
from sash.model.spec import ExpertSpec, ModelSpec

_SLAB_ELEMENTS = 2 << 20
_ALL = slice(None)


class Weights(Protocol):
    """Tensors by name, as `Tensors` gives them."""

    def __contains__(self, name: str) -> bool: ...
    def format(self, name: str) -> str: ...
    def vector(self, name: str, size: int) -> HostArray: ...
    def part(self, name: str, shape: tuple[int, ...], rows: slice) -> HostArray: ...


class WeightReader:
    """If the dtype is `automatic`, no stored float is narrowed, and few bits take 8-bit inputs."""

    def __init__(
        self,
        spec: ModelSpec,
        tensors: Weights,
        kernels: AnyKernels,
        dtype: str,
        automatic: bool = False,
    ) -> None:
        self._spec, self.tensors, self.kernels = spec, tensors, kernels
        self.dtype, self._automatic = dtype, automatic
        # Of the matrices so far: whether any has few bits, and any is stored in another float type.
        self.has_few_bits = self.has_other_floats = False

    @property
    def byte_inputs(self) -> bool:
        """Whether any product so far takes them."""
        return self._automatic and self.has_few_bits

    def slabs(
        self, module: str, shape: tuple[int, int], rows: range | None = None, unit: int = 1
    ) -> Iterator[HostArray]:
        """Yields a matrix in chunks of rows, to bound peak memory.

        Chunks are multiples of `unit` rows.
        """
        rows, step = rows or range(shape[0]), max(1, _SLAB_ELEMENTS // shape[1] // unit) * unit
        for start in rows[::step]:
            chunk = slice(start, min(start + step, rows.stop))
            yield self.tensors.part(f"{module}.weight", shape, chunk)

    def matrix(
        self,
        module: str,
        shape: tuple[int, int],
        *,
        rows: range | None = None,
        order: Sequence[int] = (),
        biased: bool = False,
        plain: bool = False,
        clamped: bool = False,
    ) -> object:
        """Loads `rows` of a matrix, permuting each head's rows by `order`.

        It is quantized to the spec's `quantize_to`, if there is one, unless `plain` is set.
        """

        def ordered(x: HostArray) -> HostArray:
            return x[np.add.outer(range(0, len(x), len(order)), order).ravel()] if order else x

        self.tensors.part(f"{module}.weight", shape, slice(0))  # checked before memory is taken
        rows, bias = rows or range(shape[0]), None
        if biased:
            bias = ordered(self.tensors.vector(f"{module}.bias", shape[0])[rows.start : rows.stop])
        slabs = map(ordered, self.slabs(module, shape, rows, len(order) or 1))
        stored = self.tensors.format(f"{module}.weight")
        limits = (self.tensors.vector(f"{module}.{name}", 1).item() for name in Clamp._fields)
        clamp = Clamp(*limits) if clamped else None
        return self._packed((len(rows), shape[1]), slabs, bias, stored, plain, clamp)

    def transposed(self, module: str, shape: tuple[int, int]) -> object:
        """Loads a matrix that is stored as `[inputs, outputs]`."""
        if is_quantized(stored := self.tensors.format(name := f"{module}.weight")):
            raise SashError(f"{name} is stored as {stored}, and must be floats")
        return self._packed(shape, [self.tensors.part(name, shape[::-1], _ALL).T], None, stored)

    def lookup(
        self, tensors: Tensors, module: str, shape: tuple[int, int]
    ) -> Callable[[Sequence[int]], Array]:
        """For a table that stays in its file: gives the rows that `Embed` would of its matrix."""
        name = f"{module}.weight"
        rows, stored = tensors.row_reader(name, shape), tensors.format(name)

        def look_up(ids: Sequence[int]) -> Array:
            matrix = self._packed((len(ids), shape[1]), [rows.read(ids)], None, stored)
            return self.kernels.compile([Embed(matrix)])(Step(range(len(ids))), ["x"])[0]

        look_up([0])  # which notes its format, and has the kernels check themselves on it
        return look_up

    def expert(
        self, names: Sequence[str], experts: ExpertSpec, index: int, biased: bool
    ) -> list[object]:
        """The gate, up and down matrices, whose `names` are given in that order."""
        size, hidden = experts.size, self._spec.hidden_size
        shapes = [(size, hidden), (size, hidden), (hidden, size)]
        if experts.layout == "separate":
            return [
                self.matrix(name.format(index), shape)
                for name, shape in zip(names, shapes, strict=True)
            ]

        def read(name: str, *shape: int) -> HostArray:
            part = self.tensors.part(name, (experts.count, *shape), slice(index, index + 1))
            return part.reshape(part.shape[1:])

        interleaved, matrices = experts.layout == "interleaved", []
        if interleaved:
            halves = [slice(0, None, 2), slice(1, None, 2)]
        else:
            halves = [slice(size), slice(size, None)] if names[0] == names[1] else [_ALL, _ALL]
        for name, shape, rows in zip(names, shapes, [*halves, _ALL], strict=True):
            outputs, inputs = shape[0] * (1 if rows == _ALL else 2), shape[1]
            if experts.mxfp4:
                codes = read(f"{name}_blocks", outputs, inputs // GROUP, GROUP // 2)[rows]
                scales = read(f"{name}_scales", outputs, inputs // GROUP)[rows]
                weight = np.concatenate([scales[..., None], codes], 2).reshape(len(codes), -1)
                stored = "MXFP4_PAIRED"
            else:
                whole = (
                    read(name, inputs, outputs).T if interleaved else read(name, outputs, inputs)
                )
                weight, stored = whole[rows], self.tensors.format(name)
            bias = None
            if biased:
                bias_name = f"{name}_bias" if interleaved else name.replace(".weight", ".bias")
                bias = to_float32(read(bias_name, outputs)[rows])
            matrices.append(self._packed(shape, [weight], bias, stored))
        return matrices

    def norm(self, module: str, size: int, gain: float = 1.0, offset: float | None = None) -> Norm:
        spec = self._spec.norm
        offset = spec.gain_offset if offset is None else offset
        weight = (self.vector(f"{module}.weight", size) + offset) * gain
        bias = self.vector(f"{module}.bias", size) * gain if spec.biased else None
        return Norm(weight, bias, spec.epsilon, spec.centered)

    def gainless_norm(self, of: str, size: int) -> Norm | None:
        spec = self._spec.norm
        return Norm(self.ones(size), None, spec.epsilon, False) if of in spec.gainless else None

    def vector(self, name: str, size: int) -> Array:
        return self.kernels.arrays.from_host(self.tensors.vector(name, size))

    def ones(self, size: int) -> Array:
        return self.kernels.arrays.from_host(np.ones(size, np.float32))

    def _packed(
        self,
        shape: tuple[int, int],
        slabs: Iterable[HostArray],
        bias: HostArray | None,
        stored: str,
        plain: bool = False,
        clamp: Clamp | None = None,
    ) -> object:
        if self._spec.quantize_to and not (plain or is_quantized(stored)):
            format = self._spec.quantize_to
        elif is_quantized(stored) or (self._automatic and self.dtype != "float32"):
            format = stored
        else:
            format = self.dtype
        # gpt-oss as published is its makers' own model, and is run as exactly as any other.
        few_bits = 0 < FORMATS[format].code_bits <= MAX_BITS_FOR_BYTE_INPUTS
        few_bits &= format != "MXFP4_PAIRED"
        byte_inputs = self._automatic and few_bits
        self.has_few_bits |= few_bits
        self.has_other_floats |= not is_quantized(format) and stored != self.dtype
        load = self.kernels.arrays.from_host
        bias = None if bias is None else load(bias)
        return self.kernels.matrix(
            shape, self.dtype, map(load, slabs), bias, format, byte_inputs, clamp
        )
