"""transformers' mask functions as bands, in memory linear in the length.

A mask function is a tree of small rules. Each rule known here lets a query see one run of keys
around its own position, and so do their intersections and unions. The run's ends can then be found
by bisection, without knowing what the rules are. A rule that is not known is refused.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sash.errors import SashError

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_RULES = {
    "and_masks",
    "bidirectional_mask_function",
    "blockwise_overlay",
    "causal_mask_function",
    "chunked_overlay",
    "or_masks",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
    "sliding_window_bidirectional_overlay",
    "sliding_window_overlay",
}
_ALLOWED_METHODS = {"__get__", "__repr__", "__len__", "contiguous", "detach", "dim", "size", "to"}


class Bounds(Tensor):
    """`[batch, runs, queries, 2]`: each query's visible key range in each unpadded run of keys.

    It stands in for a dense mask and has the same rank, so a model may move it between devices or
    slice its queries. Arithmetic on it would be wrong, and raises.
    """

    key_count: int  # how many keys the mask was made for
    width: int  # the most keys that a query sees in one run
    first_query: int  # the first query's index among those keys

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            name, bounds = getattr(func, "__name__", str(func)), args[0]
            if name in _ALLOWED_METHODS or name == "__getitem__":
                result = func(*args, **kwargs or {})
                if not isinstance(result, Tensor):
                    return result
                shapes = [(x.ndim, x.dtype, *x.shape[1::2]) for x in (bounds, result)]
                if shapes[0] == shapes[1]:
                    return _bounds(result, bounds.key_count, bounds.width, bounds.first_query)
        raise SashError(
            f"this model computes with its attention mask ({name}), which Sash never makes dense"
        )

    def plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)


def _bounds(tensor: Tensor, key_count: int, width: int, first_query: int) -> Bounds:
    bounds = tensor.as_subclass(Bounds)
    bounds.key_count, bounds.width, bounds.first_query = key_count, width, first_query
    return bounds


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_bounds(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: MaskFunction,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **_: object,
) -> Bounds:
    _check_rules(mask_function)
    positions = torch.arange(q_length, device=device) + q_offset
    rows = torch.arange(batch_size, device=device)[:, None, None]
    # Bisect both ends of each query's run at once: `inside` is always visible, `outside` never.
    inside = positions.clamp(kv_offset, kv_offset + kv_length - 1)[:, None].repeat(batch_size, 1, 2)
    outside = inside.new_tensor([kv_offset - 1, kv_offset + kv_length]).expand_as(inside)
    head, queries = rows.new_zeros(()), positions[None, :, None]
    for _step in range(kv_length.bit_length()):
        middle = inside + (outside - inside).div(2, rounding_mode="trunc")
        seen = mask_function(rows, head, queries, middle)
        inside, outside = torch.where(seen, middle, inside), torch.where(seen, outside, middle)
    bounds = (inside + inside.new_tensor([0, 1]) - kv_offset)[:, None]
    if (bounds.diff(dim=2) < 0).any():
        raise SashError("this mask lets a later query see earlier keys, which is not a band")
    if attention_mask is not None:
        runs = _unpadded_runs(attention_mask[:, kv_offset : kv_offset + kv_length])[:, :, None]
        bounds = bounds.clamp(runs[..., :1], runs[..., 1:])
    width = max(1, int(bounds.diff(dim=3).max()))
    return _bounds(bounds, kv_length, width, int(q_offset) - kv_offset)


def _unpadded_runs(padding_mask: Tensor) -> Tensor:
    """`[batch, runs, 2]`: begin and end of each unpadded run. Rows with fewer get empty runs."""
    if padding_mask.ndim != 2:
        raise SashError(f"a padding mask must be [batch, tokens], not {list(padding_mask.shape)}")
    changes = torch.nn.functional.pad(padding_mask.to(torch.int8), (1, 1)).diff(dim=1) != 0
    count = max(2, int(changes.sum(dim=1).max()))
    indices = torch.arange(changes.shape[1], device=padding_mask.device).where(
        changes, padding_mask.shape[1]
    )
    return indices.topk(count, largest=False).values.view(len(padding_mask), -1, 2)


def _check_rules(function: Callable[..., Any]) -> None:
    name = getattr(function, "__qualname__", repr(function)).partition(".<locals>")[0]
    if getattr(function, "__module__", "") != "transformers.masking_utils" or name not in _RULES:
        raise SashError(f"Sash cannot honour the mask function {name}")
    captured = inspect.getclosurevars(function).nonlocals
    for inner in (*captured.get("mask_functions", ()), captured.get("mask_function")):
        if inner is not None:
            _check_rules(inner)
    if (blocks := captured.get("block_sequence_ids")) is not None:
        for row in blocks:
            block_ids = row.unique_consecutive()
            if len(block_ids[block_ids >= 0]) != len(row[row >= 0].unique()):
                raise SashError("Sash cannot honour block_sequence_ids whose blocks have gaps")
