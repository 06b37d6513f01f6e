"""Checks a path that has not been proven on real hardware against the reference."""

import math
import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sash.cache.paged import PagedCache
from sash.errors import SashError
from sash.kernels.arrays import HostArray
from sash.kernels.interface import AnyKernels, Draw
from sash.kernels.paging import ELEMENT_BYTES, page_shape, pages_of
from sash.kernels.reference import ReferenceKernels
from sash.kernels.step import Chunk
from sash.kernels.torch_arrays import CPU, torch_dtype
from sash.model.decoder import load_decoder
from sash.model.encoder.runner import EncoderRunner
from sash.model.encoder.spec import Encoded
from sash.model.families.encoders import around
from sash.model.runner import ModelRunner
from sash.model.spec import LayerSpec, ModelSpec
from sash.model.weight_reader import WeightReader
from sash.window import Window

# Decode crosses into a new page, and has keys enough to split. Three sequences need padding.
_PROMPTS, _DECODED = (189, 2, 7), 4
_POSITIONS = max(_PROMPTS) + _DECODED
_SMALL = 64

_passed: set[str] = set()


def check_kernels(kernels: AnyKernels, spec: ModelSpec, dtype: str) -> None:
    """Runs a batch through small models with this one's kinds of layer, in prefill and decode."""
    kinds = {_kind(layer): layer for layer in reversed(spec.layers)}
    for layer in kinds.values():
        _check_layer(kernels, spec, layer, dtype)
    if not spec.encoder:
        _check_sampling(kernels)


def _kind(layer: LayerSpec) -> LayerSpec:
    """The layer without what the check replaces, or what runs the same code at any value."""
    rotates, mlp_size = (1.0,) if layer.frequencies else (), min(layer.mlp_size, _SMALL)
    return replace(layer, window=Window(1), kv_source=0, frequencies=rotates, mlp_size=mlp_size)


def _check_layer(kernels: AnyKernels, spec: ModelSpec, layer: LayerSpec, dtype: str) -> None:
    first = min(2, max(layer.window.first for layer in spec.layers))
    # Some families leave their scores unscaled, which random weights would make too sharp.
    layer = replace(layer, mlp_size=min(layer.mlp_size, _SMALL), scale=layer.head_size**-0.5)
    # In a window this narrow, one key too many or too few is far outside the tolerance.
    windows = (
        (around(2), around(None)) if spec.encoder else (Window(3, first=first), Window.of(None))
    )
    layers = tuple(replace(layer, window=w, kv_source=index) for index, w in enumerate(windows))
    experts = spec.experts
    small = replace(
        spec,
        vocabulary=_SMALL,
        hidden_size=_SMALL,
        positions=_POSITIONS,
        layers=layers,
        tied=False,
        # Every row takes every expert, or rounding could change its choice.
        experts=experts
        and replace(
            experts, count=3, routing=experts.routing._replace(top=3), size=_SMALL, mxfp4=False
        ),
        names=replace(spec.names, frequency_divisors=None),
        embedding_scale=_SMALL**0.5,
    )
    device = kernels.arrays.device
    if (case := repr((kernels.name, device, small, dtype))) in _passed:
        return
    with CPU, torch.autocast("cpu", enabled=False):
        run = _hidden_states if spec.encoder else _logits
        expected, actual = (run(path, small, dtype) for path in (ReferenceKernels(), kernels))
    error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    allowed = 1e-4 if dtype == "float32" else 4 * torch.finfo(torch_dtype(dtype)).eps
    if not error <= allowed:
        raise _fault(kernels, f"by {error:.2g} in {dtype}, where {allowed:.2g} is allowed")
    _passed.add(case)


def _fault(kernels: AnyKernels, how: str) -> SashError:
    return SashError(
        f"the {kernels.name} kernels differ from the reference on {kernels.arrays.device} {how}. "
        "This is a fault in Sash or in Triton: please report it, and use the device cpu meanwhile"
    )


def _check_sampling(kernels: AnyKernels) -> None:
    logits = np.random.default_rng(0).standard_normal((2, 3000), np.float32) * 3
    # Greedy, unfiltered and filtered. A setting that is not given is 0.
    settings: list[dict[str, float]] = [
        {},
        {"temperature": 0.8, "top_p": 1},
        {"temperature": 2, "top_k": 20, "top_p": 0.8},
    ]
    draws = [Draw(i % 2, defaultdict(float, given), 7) for i, given in enumerate(settings)]
    if (case := repr((kernels.name, kernels.arrays.device))) not in _passed:
        with CPU:
            paths = ReferenceKernels(), kernels
            expected, actual = (path.sample(path.arrays.from_host(logits), draws) for path in paths)
        if actual != expected:
            raise _fault(kernels, "in sampling")
        _passed.add(case)


def _hidden_states(kernels: AnyKernels, spec: ModelSpec, dtype: str) -> Tensor:
    spec = replace(spec, encoder=spec.encoder and replace(spec.encoder, padding=None))
    reader = WeightReader(spec, _RandomWeights(spec.norm.gain_offset), kernels, dtype)
    runner, tokens = EncoderRunner(spec, reader), random.Random(0)
    texts = [Encoded(tokens.choices(range(_SMALL), k=length)) for length in (70, 2, 7)]
    rows = runner(texts, 40, [1] * spec.has_global_tokens)
    return torch.from_numpy(np.concatenate(rows))


def _logits(kernels: AnyKernels, spec: ModelSpec, dtype: str) -> Tensor:
    decoder = load_decoder(
        spec, WeightReader(spec, _RandomWeights(spec.norm.gain_offset), kernels, dtype)
    )
    page = page_shape(spec.layers[0].key_heads, spec.layers[0].head_size, dtype)
    page_bytes = math.prod(page) * ELEMENT_BYTES[dtype]
    pages = sum(len(pages_of(0, length + _DECODED)) for length in _PROMPTS)
    budget = len(spec.layers) * pages * page_bytes
    cache = PagedCache(kernels, spec.topology, dtype, budget, _POSITIONS)
    runner, tokens = ModelRunner(decoder, cache), random.Random(0)
    sequences, rows = [cache.cold(length, all_rows=True) for length in _PROMPTS], list[Tensor]()
    # In the second step one sequence ends its prompt while the others decode.
    for counts in [(*_PROMPTS[:-1], 2), (1, 1, _PROMPTS[-1] - 2), *[(1, 1, 1)] * (_DECODED - 1)]:
        chunks = []
        for sequence, count in zip(sequences, counts, strict=True):
            cache.allocate(sequence, sequence.position + count)
            new = tokens.choices(range(_SMALL), k=count)
            chunks.append(Chunk(new, sequence.position, sequence.plan.cone, sequence.tables, count))
        logits = runner.submit(chunks)().logits
        assert logits
        rows.append(logits.values[: sum(counts)].to(CPU, copy=True))
        for sequence, chunk in zip(sequences, chunks, strict=True):
            cache.commit(sequence, chunk.stop, lambda *_: ())
    return torch.cat(rows)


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
