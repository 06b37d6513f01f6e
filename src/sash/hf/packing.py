"""Keeps apart the documents that are packed into one row of a batch.

transformers puts packing into the mask only if there is neither a padding mask nor a cache, and a
model in training makes a cache unless told not to. So the attention reads it from its arguments.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sash.errors import SashError

POSITIONS = "sash_position_ids"


def pass_positions_on(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A hook. Some models keep `position_ids` from their attention, but not unknown keywords."""
    own: Any = model
    if own.config._attn_implementation == "sash" and kwargs.get("position_ids") is not None:
        kwargs = {**kwargs, POSITIONS: kwargs["position_ids"]}
    return args, kwargs


def within_documents(bounds: Tensor, first_query: int, arguments: Mapping[str, Any]) -> Tensor:
    """Narrows `[batch, runs, queries, 2]` bounds to each query's own document."""
    if (count := bounds.shape[2]) == 1:
        return bounds
    places = torch.arange(count, device=bounds.device) + first_query
    real = ((bounds[..., 0] <= places) & (places < bounds[..., 1])).any(dim=1)  # not padding
    if (starts := _document_starts(real, arguments)) is None:
        return bounds
    endless = torch.iinfo(bounds.dtype).max
    first = places.where(starts, 0).cummax(dim=1).values
    later_starts = places.where(starts, endless).roll(-1, dims=1)
    later_starts[:, -1] = endless
    stop = later_starts.flip(1).cummin(dim=1).values.flip(1)
    return bounds.clamp(first[:, None, :, None], stop[:, None, :, None])


def _document_starts(real: Tensor, arguments: Mapping[str, Any]) -> Tensor | None:
    """`[batch, queries]`: where a document begins that is not the row's first."""
    labels: Tensor | None
    if (ends := arguments.get("cu_seq_lens_q")) is not None:
        key_ends = arguments.get("cu_seq_lens_k")
        if key_ends is not None and key_ends is not ends and not torch.equal(key_ends, ends):
            raise SashError("Sash cannot honour cu_seq_lens_k that differ from cu_seq_lens_q")
        # They count the whole batch's tokens, without its padding.
        ranks = real.flatten().cumsum(0).view_as(real)
        labels, starts_anew = torch.searchsorted(ends.to(ranks), ranks), torch.ne
    elif (labels := arguments.get("seq_idx")) is not None:
        starts_anew = torch.ne
    elif (labels := arguments.get(POSITIONS, arguments.get("position_ids"))) is not None:
        starts_anew = torch.le
    if labels is None or labels.ndim != 2 or labels.shape[1] != real.shape[1]:
        return None  # as an image's positions, which have more axes
    labels = labels.to(real.device).expand_as(real)
    # Padding has any label, so each token is compared with the last real one before it.
    indices = torch.arange(real.shape[1], device=real.device).where(real, -1)
    previous = indices.cummax(dim=1).values.roll(1, dims=1)
    previous[:, 0] = -1
    return real & (previous >= 0) & starts_anew(labels, labels.gather(1, previous.clamp(min=0)))
