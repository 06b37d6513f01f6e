"""Checks a path that has not been proven on real hardware against the reference."""

import math
import random
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sash.cache.paged import PagedCache
from sash.errors import SashError
from sash.kernels.arrays import HostArray
from sash.kernels.interface import AnyKernels
from sash.kernels.reference import ReferenceKernels
from sash.kernels.tensors import CPU, torch_dtype
from sash.model.load import load_decoder
from sash.model.runner import ModelRunner
from sash.model.spec import LayerSpec, ModelSpec
from sash.model.step import Chunk
from sash.model.weight_reader import WeightReader
from sash.paging import ELEMENT_BYTES, page_shape, pages_of
from sash.window import Window

_PROMPT, _DECODED = 190, 4  # decode crosses into a new page, and has keys enough to split
_SMALL = 64

_passed: set[str] = set()


def check_kernels(kernels: AnyKernels, spec: ModelSpec, dtype: str) -> None:
    """Runs prefill and decode on small models with this one's heads, norms and dtype."""
    shapes = {
        (x.heads, x.key_heads, x.head_size, x.values_from_keys, not x.frequencies, x.dense): x
        for x in reversed(spec.layers)
    }
    for layer in shapes.values():
        _check_layer(kernels, spec, layer, dtype)


def _check_layer(kernels: AnyKernels, spec: ModelSpec, layer: LayerSpec, dtype: str) -> None:
    first = min(2, max(layer.window.first for layer in spec.layers))
    # Some families leave their scores unscaled, which random weights would make too sharp.
    layer = replace(layer, mlp_size=min(layer.mlp_size, _SMALL), scale=layer.head_size**-0.5)
    # In a window this narrow, one key too many or too few is far outside the tolerance.
    layers = tuple(
        replace(layer, window=window, kv_source=index)
        for index, window in enumerate((Window(3, first=first), Window.of(None)))
    )
    experts = spec.experts
    small = replace(
        spec,
        vocabulary=_SMALL,
        hidden_size=_SMALL,
        positions=_PROMPT + _DECODED,
        layers=layers,
        tied=False,
        # Every row takes both experts, or rounding could change its choice.
        experts=experts
        and replace(
            experts, count=2, routing=experts.routing._replace(top=2), size=_SMALL, mxfp4=False
        ),
        names=replace(spec.names, frequency_divisors=None),
        embedding_scale=_SMALL**0.5,
    )
    device = kernels.arrays.device
    if (case := repr((kernels.name, device, small, dtype))) in _passed:
        return
    with CPU:
        expected, actual = (_logits(path, small, dtype) for path in (ReferenceKernels(), kernels))
    error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    allowed = 1e-4 if dtype == "float32" else 4 * torch.finfo(torch_dtype(dtype)).eps
    if not error <= allowed:
        raise SashError(
            f"the {kernels.name} kernels differ from the reference on {device} by "
            f"{error:.2g} in {dtype}, where {allowed:.2g} is allowed. This is a fault in Sash or "
            "in Triton: please report it, and use the device cpu meanwhile"
        )
    _passed.add(case)


def _logits(kernels: AnyKernels, spec: ModelSpec, dtype: str) -> Tensor:
    decoder = load_decoder(
        spec, WeightReader(spec, _RandomWeights(spec.norm.gain_offset), kernels, dtype)
    )
    page = page_shape(spec.layers[0].key_heads, spec.layers[0].head_size, dtype)
    page_bytes = math.prod(page) * ELEMENT_BYTES[dtype]
    budget = len(spec.layers) * len(pages_of(0, spec.positions)) * page_bytes
    cache = PagedCache(kernels, spec.topology, dtype, budget, _PROMPT)
    runner, sequence = ModelRunner(decoder, cache), cache.cold(_PROMPT, all_rows=True)
    tokens, rows = random.Random(0).choices(range(_SMALL), k=_PROMPT + _DECODED), list[Tensor]()
    for stop in range(_PROMPT, len(tokens) + 1):
        cache.allocate(sequence, stop)
        start = sequence.position
        chunk = Chunk(tokens[start:stop], start, sequence.plan.cone, sequence.tables)
        rows.append(runner.forward([chunk]))
        cache.commit(sequence, stop, range)
    logits: Tensor = decoder.head(torch.cat(rows))[0]
    return logits.cpu()


class _RandomWeights:
    """The same seeded weights for whichever path loads them."""

    def __init__(self, gain_offset: float) -> None:
        self._gain_offset = gain_offset
        self._generator = np.random.default_rng(0)

    def __contains__(self, name: str) -> bool:
        return True

    def format(self, name: str) -> str:
        return "float32"

    def vector(self, name: str, size: int) -> HostArray:
        mean = 0 if name.endswith(".bias") else 1 - self._gain_offset
        return mean + self._generator.standard_normal(size, np.float32) / 4

    def part(self, name: str, shape: tuple[int, ...], rows: slice) -> HostArray:
        whole = self._generator.standard_normal(shape, np.float32)
        return whole[rows] / math.sqrt(shape[-1])
