"""Attention over bands, and its backward pass, as the torch operator `sash::attention`.

Tensors are `[sequences, tokens, heads, size]`. A custom op cannot take named tuples, so bands are
passed as one list per field.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sash.kernels.bands import Band
from sash.kernels.merge import merge
from sash.kernels.program import Scoring
from sash.kernels.tensor_paths import choose_kernels
from sash.kernels.tensors import Gradients, SavedForBackward


def attend_bands(
    q: Tensor, k: Tensor, v: Tensor, bands: Sequence[Band], scoring: Scoring, origin: int = 0
) -> Tensor:
    """`origin` is the first key's position. It aligns the key segments, and so affects rounding."""
    if not needs_operator(q, k, v, scoring.sinks):
        if _is_single(bands):
            return _attend_band(q, k, v, bands[0], scoring, origin, None)
        return _forward(q, k, v, bands, scoring, origin)[0]
    fields = [[band[field] for band in bands] for field in range(len(Band._fields))]
    scale, softcap, sinks = scoring
    out: Tensor = _attention(q, k, v, sinks, *fields, origin, scale, softcap)[0]
    return out


def needs_operator(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> bool:
    """Other calls bypass it: its first imports torch's compiler, which takes seconds."""
    learns = q.requires_grad or k.requires_grad or v.requires_grad
    learns = learns or (sinks is not None and sinks.requires_grad)
    return (learns and torch.is_grad_enabled()) or torch.compiler.is_compiling()


def _is_single(bands: Sequence[Band]) -> bool:
    """Whether one band gives every query's whole result."""
    return len(bands) == 1 and bands[0].queries is None


def _attend_band(
    q: Tensor, k: Tensor, v: Tensor, band: Band, scoring: Scoring, origin: int, lse: Tensor | None
) -> Tensor:
    heads = _select(q, band.queries), _select(k, band.keys), _select(v, band.keys)
    kernels = choose_kernels(q.device)
    return kernels.attend_plain(heads, band.bounds, band.width, scoring, origin, lse)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, bands: Sequence[Band], scoring: Scoring, origin: int
) -> tuple[Tensor, Tensor]:
    def attend(band: Band, scoring: Scoring) -> tuple[Tensor, Tensor]:
        count = q.shape[1] if band.queries is None else len(band.queries)
        lse = q.new_empty((len(q), count, q.shape[2]), dtype=torch.float32)
        return _attend_band(q, k, v, band, scoring, origin, lse), lse

    if _is_single(bands):
        return attend(bands[0], scoring)
    out = q.new_zeros(q.shape, dtype=torch.float32)
    lse = out.new_full(q.shape[:3], -torch.inf)
    if scoring.sinks is not None:
        lse[:] = scoring.sinks
    for band in bands:
        part = attend(band, scoring._replace(sinks=None))
        merged = merge(_select(out, band.queries), _select(lse, band.queries), *part)
        if band.queries is None:
            out, lse = merged
        else:
            out.index_copy_(1, band.queries, merged[0])
            lse.index_copy_(1, band.queries, merged[1])
    return out.to(q.dtype), lse


def _backward(
    attended: SavedForBackward, bands: Sequence[Band], scoring: Scoring, grad: Tensor
) -> Gradients:
    kernels = choose_kernels(grad.device)

    def band_gradients(band: Band) -> Gradients:
        rows, columns = band.queries, band.keys
        selected = SavedForBackward(*map(_select, attended, (rows, columns, columns, rows, rows)))
        bounds = band.bounds.expand(len(grad), -1, -1)
        return kernels.attend_backward(selected, bounds, scoring, _select(grad, rows))

    if _is_single(bands) and bands[0].keys is None:
        return band_gradients(bands[0])
    totals = [x.new_zeros(x.shape, dtype=torch.float32) for x in attended[:3]]
    for band in bands:
        for total, index, part in zip(
            totals, (band.queries, band.keys, band.keys), band_gradients(band)[:3], strict=True
        ):
            if index is None:
                total += part
            else:
                total.index_add_(1, index, part.float())
    queries, keys, values = (total.to(grad.dtype) for total in totals)
    return Gradients(queries, keys, values, (grad.float() * attended.out).sum(dim=3).contiguous())


def _select(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else x.index_select(1, index)


@torch.library.custom_op("sash::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bounds: list[Tensor],
    widths: list[int],
    queries: list[Tensor | None],
    keys: list[Tensor | None],
    origin: int,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    bands = list(map(Band, bounds, widths, queries, keys))
    return _forward(q, k, v, bands, Scoring(scale, softcap, sinks), origin)


@torch.library.custom_op("sash::attention_backward", mutates_args=())
def _attention_backward(
    grad: Tensor,
    attended: list[Tensor],
    bounds: list[Tensor],
    widths: list[int],
    queries: list[Tensor | None],
    keys: list[Tensor | None],
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    bands = list(map(Band, bounds, widths, queries, keys))
    grads = _backward(SavedForBackward(*attended), bands, Scoring(scale, softcap), grad)
    return grads.queries, grads.keys, grads.values, grads.products


@_attention.register_fake
def _attention_shapes(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)


@_attention_backward.register_fake
def _backward_shapes(grad: Tensor, attended: list[Tensor], *_: object) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (*attended[:3], attended[4]))


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, sinks, bounds, ctx.widths, queries, keys, _, ctx.scale, ctx.softcap = inputs
    ctx.save_for_backward(q, k, v, *output, sinks, *bounds, *queries, *keys)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Tensor, _: object) -> tuple[Any, ...]:
    saved, count = list(ctx.saved_tensors), len(ctx.widths)
    attended, sinks = saved[:5], saved[5]
    bounds, queries, keys = (saved[6 + i * count :][:count] for i in range(3))
    *grads, deltas = _attention_backward(
        grad, attended, bounds, ctx.widths, queries, keys, ctx.scale, ctx.softcap
    )
    sink_grad = None
    if sinks is not None:
        sink_grad = -((sinks - attended[4]).exp() * deltas).sum(dim=(0, 1)).to(sinks.dtype)
    # For an input that is a list of tensors, autograd expects a list of the same length.
    no_grads = (
        [None] * count if isinstance(need, list) else None for need in ctx.needs_input_grad[4:]
    )
    return *grads, sink_grad, *no_grads


_attention.register_autograd(_gradients, setup_context=_save_context)
