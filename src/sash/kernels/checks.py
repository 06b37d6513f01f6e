"""Checks of what users pass to `attention` and `RollingCache.attend`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sash.errors import SashError, positive_number
from sash.kernels.interface import MAX_HEAD_SIZE
from sash.kernels.paging import FLOAT_DTYPES
from sash.kernels.program import Scoring
from sash.kernels.torch_arrays import torch_dtype

_DTYPES = tuple(map(torch_dtype, FLOAT_DTYPES))


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """Casts to the active autocast dtype, as SDPA does. Invalid inputs are left to the checks."""
    if not torch._C._is_any_autocast_enabled():
        return tensors

    def cast(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Tensor) and tensor.dtype in _DTYPES:
            device = tensor.device.type
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                return tensor.to(torch.get_autocast_dtype(device))
        return tensor

    return [cast(tensor) for tensor in tensors]


def check_heads(q: Tensor, k: Tensor, v: Tensor, last_rows: bool = True) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        _check_tensor(name, tensor, q)
        if tensor.ndim != 4:
            raise SashError(
                f"{name} must be [batch, heads, tokens, head_dim], not {list(tensor.shape)}"
            )
    if not q.dtype == k.dtype == v.dtype or q.dtype not in _DTYPES:
        raise SashError(
            f"q, k and v must share one dtype among {', '.join(FLOAT_DTYPES)}; "
            f"they are {q.dtype}, {k.dtype} and {v.dtype}"
        )
    (batch, heads, queries, size), (key_batch, key_heads, keys, key_size) = q.shape, k.shape
    if k.shape != v.shape:
        cause = "k and v must have one shape"
    elif batch != key_batch:
        cause = "q and k must have one batch size"
    elif size != key_size or not 1 <= size <= MAX_HEAD_SIZE:
        cause = f"q and k must have one head size, from 1 to {MAX_HEAD_SIZE}"
    elif not 0 < key_heads <= heads or heads % key_heads:
        cause = "the query heads must be a multiple of the key heads"
    elif last_rows and queries > keys:
        cause = "queries are the last rows of the keys' sequence, so they cannot outnumber the keys"
    else:
        return
    raise SashError(f"{cause}: q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}")


def checked_scoring(
    q: Tensor, scale: float | None, softcap: float | None, sinks: Tensor | None
) -> Scoring:
    if sinks is not None:
        _check_tensor("sinks", sinks, q)
        if sinks.shape != q.shape[1:2] or not sinks.is_floating_point():
            raise SashError(
                f"sinks must be {q.shape[1]} floats, one for each query head, "
                f"not {sinks.dtype} {list(sinks.shape)}"
            )
    return Scoring(
        q.shape[3] ** -0.5 if scale is None else positive_number("scale", scale),
        None if softcap is None else positive_number("softcap", softcap),
        sinks,
    )


def _check_tensor(name: str, tensor: object, q: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise SashError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != q.device:
        raise SashError(f"{name} is on the device {tensor.device}, and q on {q.device}")


def check_no_gradients(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise SashError(
                f"{name} needs gradients, which do not pass through a cache; "
                "call this under torch.no_grad(), or train with sash.attention"
            )
