"""Checks a path that has not been proven on real hardware against the reference."""

import math
import random
from dataclasses import replace

import torch
from torch import Tensor

from sash.cache.paged import PagedCache
from sash.errors import SashError
from sash.kernels.interface import CPU, AnyKernels
from sash.kernels.reference import ReferenceKernels
from sash.model.load import load_decoder
from sash.model.runner import ModelRunner
from sash.model.spec import ExpertSpec, ModelSpec
from sash.model.step import Chunk
from sash.paging import page_shape, pages_of
from sash.window import Window

_PROMPT, _DECODED = 190, 4  # decode crosses into a new page, and has keys enough to split
_SMALL = 64

_passed: set[str] = set()


def check_kernels(kernels: AnyKernels, spec: ModelSpec, dtype: torch.dtype) -> None:
    """Runs prefill and decode on a small model with this one's heads, norms and dtype."""
    first = min(2, max(layer.window.first for layer in spec.layers))
    # In a window this narrow, one key too many or too few is far outside the tolerance.
    layers = tuple(
        replace(spec.layers[0], window=window, mlp_size=_SMALL, kv_source=index)
        for index, window in enumerate((Window(3, first=first), Window.of(None)))
    )
    # Some families leave their scores unscaled, which random weights would make too sharp.
    layers = tuple(replace(layer, scale=layer.head_size**-0.5) for layer in layers)
    small = replace(
        spec,
        vocabulary=_SMALL,
        hidden_size=_SMALL,
        positions=_PROMPT + _DECODED,
        layers=layers,
        tied=False,
        # Every row takes both experts, or rounding could change its choice.
        experts=spec.experts and ExpertSpec(2, 2, _SMALL, spec.experts.layout),
        embedding_scale=_SMALL**0.5,
    )
    if (case := repr((kernels.name, kernels.device, small, dtype))) in _passed:
        return
    with CPU:
        expected, actual = (_logits(path, small, dtype) for path in (ReferenceKernels(), kernels))
    error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    allowed = 1e-4 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    if not error <= allowed:
        raise SashError(
            f"the {kernels.name} kernels differ from the reference on {kernels.device} by "
            f"{error:.2g} in {dtype}, where {allowed:.2g} is allowed. This is a fault in Sash or "
            "in Triton: please report it, and use the device cpu meanwhile"
        )
    _passed.add(case)


def _logits(kernels: AnyKernels, spec: ModelSpec, dtype: torch.dtype) -> Tensor:
    decoder = load_decoder(spec, _RandomWeights(spec.norm.gain_offset), kernels, dtype)
    page = page_shape(spec.layers[0].key_heads, spec.layers[0].head_size, dtype)
    budget = len(spec.layers) * len(pages_of(0, spec.positions)) * math.prod(page) * dtype.itemsize
    cache = PagedCache(kernels, spec.topology, dtype, budget, _PROMPT)
    runner, sequence = ModelRunner(decoder, cache), cache.cold(_PROMPT, all_rows=True)
    tokens, rows = random.Random(0).choices(range(_SMALL), k=_PROMPT + _DECODED), list[Tensor]()
    for stop in range(_PROMPT, len(tokens) + 1):
        cache.allocate(sequence, stop)
        start = sequence.position
        chunk = Chunk(tokens[start:stop], start, sequence.plan.cone, sequence.tables)
        rows.append(runner.forward([chunk]))
        cache.commit(sequence, stop, range)
    return decoder.head(torch.cat(rows))[0].cpu()


class _RandomWeights:
    """The same seeded weights for whichever path loads them."""

    def __init__(self, gain_offset: float) -> None:
        self._gain_offset = gain_offset
        self._generator = torch.Generator().manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return True

    def vector(self, name: str, size: int) -> Tensor:
        mean = 0 if name.endswith(".bias") else 1 - self._gain_offset
        return mean + torch.randn(size, generator=self._generator, dtype=torch.float32) / 4

    def part(self, name: str, shape: tuple[int, ...], rows: slice) -> Tensor:
        whole = torch.randn(shape, generator=self._generator, dtype=torch.float32)
        return whole[rows] / math.sqrt(shape[-1])
