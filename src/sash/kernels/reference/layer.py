"""A decoder layer and the output head in plain PyTorch, computed in float32."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sash.kernels.interface import (
    Activation,
    AttentionWeights,
    FeedForwardWeights,
    HeadWeights,
    KeyWeights,
    Norm,
)
from sash.kernels.reference.attention import Batch, attend, write


class Matrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def store_keys(weights: KeyWeights[Matrix], x: Tensor, pages: Tensor, batch: Batch) -> None:
    inputs = _normalize(x, weights.before)
    keys = _project(inputs, weights.key).unflatten(1, pages.shape[-2:])
    values = _project(inputs, weights.value).unflatten(1, pages.shape[-2:])
    write(pages, batch, _rotate(_normalize(keys, weights.per_head), batch), values)


def add_attention(
    weights: AttentionWeights[Matrix], x: Tensor, pages: Tensor, batch: Batch
) -> None:
    queries = _project(_normalize(x, weights.before), weights.query)
    queries = _normalize(queries.unflatten(1, (-1, pages.shape[-1])), weights.per_head)
    attended, _ = attend(pages, batch, weights.scoring, partial(_rotate, queries))
    x += _normalize(_project(attended.flatten(1), weights.output), weights.after)


def add_feed_forward(weights: FeedForwardWeights[Matrix], x: Tensor) -> None:
    inputs = _normalize(x, weights.before)
    up = _project(inputs, weights.up)
    if weights.gate is None:
        hidden = _activate(up, weights.activation)
    else:
        hidden = _activate(_project(inputs, weights.gate), weights.activation) * up
    x += _normalize(_project(hidden, weights.down), weights.after)


def head(weights: HeadWeights[Matrix], x: Tensor) -> tuple[Tensor, Tensor]:
    logits = _project(_normalize(x, weights.before), weights.output)
    if weights.softcap is not None:
        logits = weights.softcap * torch.tanh(logits / weights.softcap)
    return logits, logits.logsumexp(dim=1)


def _project(x: Tensor, matrix: Matrix) -> Tensor:
    return functional.linear(x, matrix.weight.float(), matrix.bias)


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.centered:
        x = x - x.mean(dim=-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.epsilon) * norm.gain
    return x if norm.bias is None else x + norm.bias


def _activate(x: Tensor, activation: Activation) -> Tensor:
    return functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")


def _rotate(heads: Tensor, batch: Batch) -> Tensor:
    if batch.angles is None:
        return heads
    cos, sin = batch.angles.cos().float()[:, None], batch.angles.sin().float()[:, None]
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
