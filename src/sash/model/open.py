"""Puts a model on its device: checks that it fits, loads its weights and makes its cache."""

from collections.abc import Callable
from typing import NamedTuple

from sash.cache.paged import PagedCache
from sash.checkpoint.interface import Checkpoint
from sash.checkpoint.tensors import Tensors
from sash.errors import SashError
from sash.kernels.interface import AnyKernels
from sash.model.decoder import load_decoder
from sash.model.fit import check_fit
from sash.model.runner import ModelRunner
from sash.model.spec import ModelSpec
from sash.model.weight_reader import WeightReader
from sash.system.machine import return_freed_memory


class OpenModel(NamedTuple):
    runner: ModelRunner
    tensors: Tensors
    dtype: str
    byte_inputs: bool  # whether any product takes them
    # Whether float matrices are narrowed, where only that tells `auto` from the dtype it chose.
    float_precision: str | None
    automatic: bool  # as in `WeightReader`

    @property
    def input_precision(self) -> str:
        return "8-bit" if self.byte_inputs else self.dtype


def open_model[T](
    checkpoint: Checkpoint,
    spec: ModelSpec,
    kernels: AnyKernels,
    dtype: str,
    kv_budget: int | None,
    chunk_size: int,
    meanwhile: Callable[[], T],
    budget_share: float = 1,
) -> tuple[OpenModel, T]:
    """Calls `meanwhile` while other threads pack the weights, and gives its result too.

    The cache gets `budget_share` of the budget.
    """
    tensors, reader = open_weights(checkpoint, spec, kernels, dtype, kv_budget)
    automatic, dtype = dtype == "auto" and kernels.quantizes, reader.dtype
    with tensors.reading(), kernels.loading():
        decoder = load_decoder(spec, reader)
        result = meanwhile()
    return_freed_memory()
    budget = int(budget_share * (kv_budget or kernels.arrays.free_bytes() // 2))
    cache_dtype = "int8" if spec.int8_cache else dtype
    cache = PagedCache(kernels, spec.topology, cache_dtype, budget, chunk_size)
    floats = None
    if (
        reader.has_other_floats
        and not reader.has_few_bits
        and dtype == checkpoint.dtype != "float32"
    ):
        floats = "as stored" if automatic else dtype
    runner = ModelRunner(decoder, cache)
    return OpenModel(runner, tensors, dtype, reader.byte_inputs, floats, automatic), result


def open_weights(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    kernels: AnyKernels,
    dtype: str,
    kv_budget: int | None = None,
) -> tuple[Tensors, WeightReader]:
    """Downloads them, unless the device cannot run them."""
    if not kernels.quantizes and (spec.quantize_to or spec.int8_cache):
        raise SashError("quantize and kv_dtype run only on the CPU; choose the device cpu")
    automatic = dtype == "auto"
    known = checkpoint.dtype if automatic else dtype
    # Once before the weights are downloaded, with the least that they can take.
    check_fit(spec, known or "bfloat16", kv_budget, kernels)
    tensors = Tensors(checkpoint.tensor_files(), spec.names.ignored)
    checkpoint.source.mark_complete()
    dtype = known or tensors.dtype
    check_fit(spec, dtype, kv_budget, kernels)
    if not kernels.proven:
        from sash.model.selfcheck import check_kernels  # the reference needs torch

        check_kernels(kernels, spec, dtype)
    return tensors, WeightReader(spec, tensors, kernels, dtype, automatic and kernels.quantizes)
