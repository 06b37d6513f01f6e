"""Puts a model on its device: checks that it fits, loads its weights and makes its cache."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from sash.cache.paged import PagedCache
from sash.errors import SashError
from sash.kernels.interface import AnyKernels
from sash.machine import return_freed_memory
from sash.model.checkpoint import Checkpoint
from sash.model.fit import check_fit
from sash.model.load import load_decoder
from sash.model.runner import ModelRunner
from sash.model.source import Source
from sash.model.spec import ModelSpec

T = TypeVar("T")


class OpenModel(NamedTuple):
    runner: ModelRunner
    checkpoint: Checkpoint
    dtype: str


def open_model(
    source: Source,
    spec: ModelSpec,
    kernels: AnyKernels,
    dtype: str,
    kv_budget: int | None,
    chunk_size: int,
    meanwhile: Callable[[], T],
) -> tuple[OpenModel, T]:
    """Calls `meanwhile` while other threads pack the weights, and gives its result too."""
    if not kernels.quantizes and (spec.quant_type or spec.int8_cache):
        raise SashError("quantize and kv_dtype run only on the CPU; choose the device cpu")
    # Once before the weights are downloaded, with the least that they can take.
    check_fit(spec, "bfloat16" if dtype == "auto" else dtype, kv_budget, kernels)
    checkpoint = Checkpoint(source, spec.names.ignored)
    source.mark_complete()
    dtype = checkpoint.dtype if dtype == "auto" else dtype
    check_fit(spec, dtype, kv_budget, kernels)
    if not kernels.proven:
        from sash.model.selfcheck import check_kernels  # the reference needs torch

        check_kernels(kernels, spec, dtype)
    with kernels.loading():
        decoder = load_decoder(spec, checkpoint, kernels, dtype)
        checkpoint.finish()
        result = meanwhile()
    return_freed_memory()
    budget = kv_budget or kernels.arrays.free_bytes() // 2
    cache_dtype = "int8" if spec.int8_cache else dtype
    cache = PagedCache(kernels, spec.topology, cache_dtype, budget, chunk_size)
    return OpenModel(ModelRunner(decoder, cache), checkpoint, dtype), result
