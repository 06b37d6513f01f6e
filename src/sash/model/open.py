"""Puts a model on its device: checks that it fits, loads its weights and makes its cache."""

from typing import NamedTuple

import torch

from sash.cache.paged import PagedCache
from sash.errors import SashError
from sash.kernels.interface import DTYPES, AnyKernels
from sash.kernels.memory import free_bytes
from sash.model.checkpoint import Checkpoint
from sash.model.fit import check_fit
from sash.model.load import load_decoder
from sash.model.runner import ModelRunner
from sash.model.selfcheck import check_kernels
from sash.model.source import Source
from sash.model.spec import ModelSpec


class OpenModel(NamedTuple):
    runner: ModelRunner
    checkpoint: Checkpoint
    dtype: torch.dtype


def open_model(
    source: Source,
    spec: ModelSpec,
    kernels: AnyKernels,
    dtype_name: str,
    kv_budget: int | None,
    chunk_size: int,
) -> OpenModel:
    if not kernels.quantizes and (spec.quant_type or spec.int8_cache):
        raise SashError("quantize and kv_dtype run only on the CPU; choose the device cpu")
    # Once before the weights are downloaded, with the least that they can take.
    least = DTYPES.get(dtype_name, torch.bfloat16)
    check_fit(spec, least, kv_budget, kernels, free_bytes(kernels.device))
    checkpoint = Checkpoint(source, spec.names.ignored)
    source.mark_complete()
    dtype = DTYPES.get(dtype_name, checkpoint.dtype)
    check_fit(spec, dtype, kv_budget, kernels, free_bytes(kernels.device))
    if not kernels.proven:
        check_kernels(kernels, spec, dtype)
    decoder = load_decoder(spec, checkpoint, kernels, dtype)
    checkpoint.check_all_read()
    budget = kv_budget or free_bytes(kernels.device) // 2
    cache_dtype = torch.int8 if spec.int8_cache else dtype
    cache = PagedCache(kernels, spec.topology, cache_dtype, budget, chunk_size)
    return OpenModel(ModelRunner(decoder, cache), checkpoint, dtype)
