"""Stops attention across documents that are packed into one row of a batch.

transformers encodes packing in the mask only if there is neither a padding mask nor a cache, and a
model creates a cache by default even in training. So the boundaries are read from the attention
function's arguments.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sash.errors import SashError

POSITIONS = "sash_position_ids"


def forward_position_ids(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook that copies `position_ids` to the keyword `POSITIONS`.

    Some models do not pass `position_ids` to their attention, but do pass unknown keywords.
    """
    pretrained: Any = model
    if pretrained.config._attn_implementation == "sash" and kwargs.get("position_ids") is not None:
        kwargs = {**kwargs, POSITIONS: kwargs["position_ids"]}
    return args, kwargs


def within_documents(bounds: Tensor, first_query: int, arguments: Mapping[str, Any]) -> Tensor:
    """Narrows `[batch, runs, queries, 2]` bounds to each query's own document."""
    if (count := bounds.shape[2]) == 1:
        return bounds
    positions = torch.arange(count, device=bounds.device) + first_query
    unpadded = ((bounds[..., 0] <= positions) & (positions < bounds[..., 1])).any(dim=1)
    if (starts := _document_starts(unpadded, arguments)) is None:
        return bounds
    no_limit = torch.iinfo(bounds.dtype).max
    first = positions.where(starts, 0).cummax(dim=1).values
    later_starts = positions.where(starts, no_limit).roll(-1, dims=1)
    later_starts[:, -1] = no_limit
    stop = later_starts.flip(1).cummin(dim=1).values.flip(1)
    return bounds.clamp(first[:, None, :, None], stop[:, None, :, None])


def _document_starts(unpadded: Tensor, arguments: Mapping[str, Any]) -> Tensor | None:
    """`[batch, queries]`: true at the first token of each document but the row's first."""
    labels: Tensor | None
    if (ends := arguments.get("cu_seq_lens_q")) is not None:
        key_ends = arguments.get("cu_seq_lens_k")
        if key_ends is not None and key_ends is not ends and not torch.equal(key_ends, ends):
            raise SashError("Sash cannot honour cu_seq_lens_k that differ from cu_seq_lens_q")
        # cu_seq_lens index the flattened batch, with padding removed.
        ranks = unpadded.flatten().cumsum(0).view_as(unpadded)
        labels, is_boundary = torch.searchsorted(ends.to(ranks), ranks), torch.ne
    elif (labels := arguments.get("seq_idx")) is not None:
        is_boundary = torch.ne
    elif (labels := arguments.get(POSITIONS, arguments.get("position_ids"))) is not None:
        is_boundary = torch.le
    if labels is None or labels.ndim != 2 or labels.shape[1] != unpadded.shape[1]:
        return None  # for example image positions, which have more axes
    labels = labels.to(unpadded.device).expand_as(unpadded)
    # Labels of padding are arbitrary, so compare each token with the previous unpadded one.
    indices = torch.arange(unpadded.shape[1], device=unpadded.device).where(unpadded, -1)
    previous = indices.cummax(dim=1).values.roll(1, dims=1)
    previous[:, 0] = -1
    return unpadded & (previous >= 0) & is_boundary(labels, labels.gather(1, previous.clamp(min=0)))
