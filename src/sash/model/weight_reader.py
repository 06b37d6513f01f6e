"""Reads a matrix or a norm from any checkpoint layout, and packs it for the kernels."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from sash.kernels.arrays import Array, HostArray, to_float32
from sash.kernels.interface import GROUP, AnyKernels, Norm, QuantType
from sash.model.spec import ExpertSpec, ModelSpec

_SLAB_ELEMENTS = 2 << 20


class Weights(Protocol):
    """Tensors by name, as a `Checkpoint` gives them."""

    def __contains__(self, name: str) -> bool: ...
    def vector(self, name: str, size: int) -> HostArray: ...
    def part(self, name: str, shape: tuple[int, ...], rows: slice) -> HostArray: ...


class WeightReader:
    def __init__(
        self, spec: ModelSpec, checkpoint: Weights, kernels: AnyKernels, dtype: str
    ) -> None:
        self._spec, self._checkpoint, self._kernels, self._dtype = spec, checkpoint, kernels, dtype

    def slabs(
        self, module: str, shape: tuple[int, int], rows: range | None = None, unit: int = 1
    ) -> Iterator[HostArray]:
        """Yields a matrix in chunks of rows, to bound peak memory.

        Chunks are multiples of `unit` rows.
        """
        rows, step = rows or range(shape[0]), max(1, _SLAB_ELEMENTS // shape[1] // unit) * unit
        for start in rows[::step]:
            chunk = slice(start, min(start + step, rows.stop))
            yield self._checkpoint.part(f"{module}.weight", shape, chunk)

    def matrix(
        self,
        module: str,
        shape: tuple[int, int],
        *,
        rows: range | None = None,
        order: Sequence[int] = (),
        biased: bool = False,
        plain: bool = False,
    ) -> object:
        """Loads `rows` of a matrix, permuting each head's rows by `order`.

        It is quantized to the spec's `quant_type`, if there is one, unless `plain` is set.
        """

        def ordered(x: HostArray) -> HostArray:
            return x[np.add.outer(range(0, len(x), len(order)), order).ravel()] if order else x

        rows, bias = rows or range(shape[0]), None
        if biased:
            bias = ordered(
                self._checkpoint.vector(f"{module}.bias", shape[0])[rows.start : rows.stop]
            )
        slabs = map(ordered, self.slabs(module, shape, rows, len(order) or 1))
        quant_type = None if plain else self._spec.quant_type
        return self._packed((len(rows), shape[1]), slabs, bias, quant_type)

    def expert(self, names: Sequence[str], experts: ExpertSpec, index: int) -> list[object]:
        """The gate, up and down matrices, whose `names` are given in that order."""
        size, hidden = experts.size, self._spec.hidden_size
        shapes = [(size, hidden), (size, hidden), (hidden, size)]
        if experts.layout == "separate":
            return [
                self.matrix(name.format(index), shape)
                for name, shape in zip(names, shapes, strict=True)
            ]

        def read(name: str, *shape: int) -> HostArray:
            part = self._checkpoint.part(name, (experts.count, *shape), slice(index, index + 1))
            return part.reshape(shape)

        interleaved, matrices = experts.layout == "interleaved", []
        halves = (
            [slice(0, None, 2), slice(1, None, 2)]
            if interleaved
            else [slice(size), slice(size, None)]
        )
        for name, shape, rows in zip(names, shapes, [*halves, slice(None)], strict=True):
            outputs, inputs = shape[0] * (1 if rows == slice(None) else 2), shape[1]
            quant_type: QuantType | None = self._spec.quant_type
            if experts.mxfp4:
                codes = read(f"{name}_blocks", outputs, inputs // GROUP, GROUP // 2)[rows]
                scales = read(f"{name}_scales", outputs, inputs // GROUP)[rows]
                weight = np.concatenate([codes, scales[..., None]], 2).reshape(len(codes), -1)
                quant_type = "mxfp4"
            else:
                weight = (
                    read(name, inputs, outputs).T if interleaved else read(name, outputs, inputs)
                )[rows]
            bias = to_float32(read(f"{name}_bias", outputs)[rows]) if interleaved else None
            matrices.append(self._packed(shape, [weight], bias, quant_type))
        return matrices

    def norm(self, module: str, size: int, gain: float = 1.0) -> Norm:
        spec = self._spec.norm
        weight = (self.vector(f"{module}.weight", size) + spec.gain_offset) * gain
        bias = self.vector(f"{module}.bias", size) * gain if spec.biased else None
        return Norm(weight, bias, spec.epsilon, spec.centered)

    def vector(self, name: str, size: int) -> Array:
        return self._kernels.arrays.from_host(self._checkpoint.vector(name, size))

    def _packed(
        self,
        shape: tuple[int, int],
        slabs: Iterable[HostArray],
        bias: HostArray | None,
        quant_type: QuantType | None,
    ) -> object:
        load = self._kernels.arrays.from_host
        bias = None if bias is None else load(bias)
        return self._kernels.matrix(shape, self._dtype, map(load, slabs), bias, quant_type)
