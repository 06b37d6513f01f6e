"""Turns each text's rows into one vector.

Its bits must not depend on the other texts. So products go through the kernels, and not through
BLAS, and all else takes one text at a time.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sash.checkpoint.interface import TensorIndex
from sash.checkpoint.safetensors import tensor_index
from sash.checkpoint.tensors import Tensors
from sash.kernels.arrays import HostArray
from sash.kernels.interface import AnyKernels
from sash.kernels.program import Norm, Normalize, Project, Record
from sash.kernels.step import Step
from sash.model.encoder.spec import Dense, Function, HeadSpec, LayerNorm, Pooling
from sash.model.spec import ModelSpec
from sash.model.weight_reader import WeightReader

Stage = Callable[[HostArray], HostArray]

# Each takes the rows to pool, and the position of the first.
_POOLINGS: dict[Pooling, Callable[[HostArray, int], HostArray]] = {
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.mean(0, np.float64),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0, np.float64) / math.sqrt(len(rows)),
    "weightedmean": lambda rows, first: np.average(rows, 0, np.arange(len(rows)) + first + 1),
}
_FUNCTIONS: dict[Function, Stage] = {
    "identity": lambda x: x,
    "gelu": lambda x: x * np.vectorize(math.erfc)(x / -math.sqrt(2)) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "silu": lambda x: x * _FUNCTIONS["sigmoid"](x),
    "tanh": np.tanh,
    "normalize": lambda x: x / max(math.sqrt(np.square(x).sum()), 1e-12),
}


class Head:
    """`files` are the model's own. `size` is that of a vector."""

    def __init__(
        self,
        spec: HeadSpec,
        model: ModelSpec,
        files: Mapping[Path, TensorIndex],
        kernels: AnyKernels,
    ) -> None:
        self.spec, self._stages, self.tensors = spec, list[Stage](), list[Tensors]()
        self.size = spec.size(model.output_size)
        for index, stage in enumerate(spec.stages):
            if isinstance(stage, str):
                self._stages.append(_by_row(_FUNCTIONS[stage]))
            elif isinstance(stage, int):
                self._stages.append(lambda x, size=stage: x[:, :size])  # type: ignore[misc]
            else:
                own = {stage.file: tensor_index(stage.file)} if stage.file else files
                self.tensors.append(Tensors(own, rf"^(?!{re.escape(stage.name)}\.(weight|bias)$)"))
                reader = WeightReader(
                    replace(model, quantize_to=None), self.tensors[-1], kernels, "float32"
                )
                inputs = replace(spec, stages=spec.stages[:index]).size(model.output_size)
                with self.tensors[-1].reading():
                    self._stages.append(_on_device(kernels, _record(stage, inputs, reader)))

    def __call__(self, texts: Sequence[HostArray], starts: Sequence[int]) -> HostArray:
        """A text's rows are pooled from its start on."""
        pooled = [
            np.concatenate([_POOLINGS[name](rows[start:], start) for name in self.spec.poolings])
            for rows, start in zip(texts, starts, strict=True)
        ]
        vectors = np.array(pooled, np.float32)
        for stage in self._stages:
            vectors = stage(vectors)
        return vectors


def _record(stage: Dense | LayerNorm, inputs: int, reader: WeightReader) -> Record:
    name = stage.name
    biased = f"{name}.bias" in reader.tensors
    if isinstance(stage, Dense):
        return Project(reader.matrix(name, (stage.outputs, inputs), biased=biased), "x", "x")
    bias = reader.vector(f"{name}.bias", inputs) if biased else None
    return Normalize(Norm(reader.vector(f"{name}.weight", inputs), bias, stage.epsilon, True))


def shortened(vectors: HostArray, dimensions: int | None) -> HostArray:
    """The first `dimensions` of each, at length 1. With None, they stay as they are."""
    return _by_row(_FUNCTIONS["normalize"])(vectors[:, :dimensions]) if dimensions else vectors


def _by_row(function: Stage) -> Stage:
    return lambda x: np.array([function(row.astype(np.float64)) for row in x], np.float32)


def _on_device(kernels: AnyKernels, record: Record) -> Stage:
    program, arrays = kernels.compile([record]), kernels.arrays
    return lambda x: arrays.to_host(program(Step(), ["x"], x=arrays.from_host(x))[0])
