"""Refuses a model that the device has no room for, and says what would make it fit."""

from dataclasses import replace

from sash.checkpoint.interface import Checkpoint
from sash.errors import SashError
from sash.kernels.formats import QUANTIZE_FORMATS
from sash.kernels.interface import AnyKernels
from sash.kernels.paging import FLOAT_DTYPES
from sash.model.spec import ModelSpec


def expected_dtype(checkpoint: Checkpoint, dtype: str = "auto") -> str:
    """What `dtype` will be, as far as the config tells without the weights."""
    sections = checkpoint.config, checkpoint.config.get("text_config") or {}
    stated = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    return next((d for d in (dtype, checkpoint.dtype, *stated) if d in FLOAT_DTYPES), "float32")


def check_fit(spec: ModelSpec, dtype: str, kv_budget: int | None, kernels: AnyKernels) -> None:
    free = kernels.arrays.free_bytes()

    def needed(variant: ModelSpec, dtype: str = dtype) -> int:
        return variant.weight_bytes(dtype, packed=kernels.quantizes) + (kv_budget or 0)

    if needed(spec) <= free:
        return
    ways = {'dtype="bfloat16" (--dtype bfloat16)': needed(spec, "bfloat16")}
    for name, format in QUANTIZE_FORMATS.items() if kernels.quantizes else ():
        ways[f'quantize="{name}" (--quantize {name})'] = needed(replace(spec, quantize_to=format))
    # Some room must be left for the cache.
    fitting = [way for way, size in ways.items() if size <= 0.9 * free]
    if kv_budget and needed(spec) - kv_budget < free:
        advice = "lower kv_budget"
    elif fitting:
        advice = f"with {fitting[0]} they would need {ways[fitting[0]]:,}"
    else:
        advice = f"no option makes room enough, the least being {min(ways.values()):,}"
    what = f"the weights and the kv_budget of {kv_budget:,}" if kv_budget else "the weights"
    if not kernels.quantizes and spec.is_stored_quantized:
        what += f", which a GPU widens to {dtype},"
        advice += f"; on the CPU they stay at {spec.weight_bytes(dtype):,}"
    raise SashError(
        f"{what} need {needed(spec):,} bytes, and the device {kernels.arrays.device} has "
        f"{free:,} free; {advice}"
    )


def check_pair_fits(
    spec: ModelSpec, draft: ModelSpec, stored_dtype: str | None, dtype: str, kernels: AnyKernels
) -> None:
    """Before either is downloaded, with the least that they can take."""
    dtype = (stored_dtype or "bfloat16") if dtype == "auto" else dtype
    free = kernels.arrays.free_bytes()
    needed = spec.weight_bytes(dtype, packed=kernels.quantizes)
    more = draft.weight_bytes("bfloat16", packed=kernels.quantizes)
    if needed <= free < needed + more:
        raise SashError(
            f"the weights need {needed:,} bytes and the draft's {more:,}, and the device "
            f"{kernels.arrays.device} has {free:,} free; leave out the draft, or take a smaller one"
        )
