"""A decoder layer and the output head in plain PyTorch, computed in float32."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sash.kernels.interface import Clamp
from sash.kernels.program import (
    Activation,
    Attend,
    FeedForward,
    GateFunction,
    Head,
    Mixture,
    Norm,
    QueryGrowth,
    StoreKeys,
)
from sash.kernels.reference.attention import Batch, Pages, attend, write
from sash.kernels.reference.quantize import to_byte_precision


class Matrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    byte_inputs: bool = False
    clamps: tuple[Clamp, ...] = ()  # none, or one for each of the matrices that are stacked in it


def store_keys(weights: StoreKeys, x: Tensor, pages: Pages, batch: Batch) -> None:
    inputs = normalize(x, weights.before)
    keys = _heads(project(inputs, weights.key), weights.key_norm, pages)
    values = _heads(project(inputs, weights.value), weights.value_norm, pages)
    write(pages, batch, _rotate(keys, batch), values)


def add_attention(weights: Attend, x: Tensor, pages: Pages, batch: Batch) -> None:
    inputs = normalize(x, weights.before)
    queries = project(inputs, weights.query)
    if weights.growth:
        queries = grown(queries, batch.bounds[:, 1] - 1, weights.growth)
    queries = _heads(queries, weights.query_norm, pages)
    attended, _ = attend(pages, batch, weights.scoring, partial(_rotate, queries))
    if weights.gate:
        attended = gated(attended, project(inputs, weights.gate), weights.gate_function)
    add_normalized(weights.after, project(attended.flatten(1), weights.output), x)


def grown(queries: Tensor, positions: Tensor, growth: QueryGrowth) -> Tensor:
    return queries * (1 + growth.rate * torch.log1p(positions // growth.period))[:, None]


def gated(attended: Tensor, gate: Tensor, function: GateFunction) -> Tensor:
    factors = gate.sigmoid() if function == "sigmoid" else functional.softplus(gate)
    return (attended * factors.view(*attended.shape[:2], -1)).to(attended.dtype)


def add_feed_forward(
    weights: FeedForward, x: Tensor, into: Tensor, factors: Tensor | None = None
) -> None:
    inputs = normalize(x, weights.before)
    up = project(inputs, weights.up)
    if weights.gate is None:
        hidden = _activate(
            up, torch.ones_like(up) if factors is None else factors, weights.activation
        )
    else:
        hidden = _activate(project(inputs, weights.gate), up, weights.activation)
    add_normalized(weights.after, project(hidden, weights.down), into)


def add_experts(weights: Mixture, x: Tensor, into: Tensor) -> None:
    logits = project(normalize(x, weights.before_router), weights.router)
    chosen, routing_weights = route(weights, logits)
    inputs, total = normalize(x, weights.before), torch.zeros_like(x)
    for index in chosen.unique().tolist():
        rows, ranks = (chosen == index).nonzero(as_tuple=True)
        expert = replace(weights.experts[index], before=None, after=None)
        add_feed_forward(expert, routed := inputs[rows], out := torch.zeros_like(routed))
        total[rows] += routing_weights[rows, ranks, None] * out
    add_normalized(weights.after, total, into)


def route(weights: Mixture, logits: Tensor) -> tuple[Tensor, Tensor]:
    top, sigmoid, normalized, cap = weights.routing
    logits, bias = cap * torch.tanh(logits / cap) if cap else logits, weights.selection_bias
    chosen = (logits if bias is None else logits.sigmoid() + bias).topk(top, dim=1).indices
    logits = logits.gather(1, chosen)
    shares = logits.sigmoid() if sigmoid else logits.softmax(dim=1)
    if sigmoid and normalized:
        shares = shares / shares.sum(dim=1, keepdim=True)
    return chosen, shares if weights.gains is None else shares * weights.gains[chosen]


def add_normalized(norm: Norm | None, x: Tensor, into: Tensor) -> None:
    into += normalize(x, norm)


def head(weights: Head, x: Tensor) -> tuple[Tensor, Tensor]:
    logits = project(normalize(x, weights.before), weights.output)
    if weights.softcap is not None:
        logits = weights.softcap * torch.tanh(logits / weights.softcap)
    return logits, logits.logsumexp(dim=1, keepdim=True)


def project(x: Tensor, matrix: Matrix) -> Tensor:
    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        x = to_byte_precision(x) if matrix.byte_inputs else x
        return functional.linear(x, weight.float(), matrix.bias)

    return clamped(multiply, x, matrix)


def clamped(multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, matrix: Matrix) -> Tensor:
    """The product of `x` and the matrix's weight, within its clamps."""
    if not matrix.clamps:
        return multiply(x, matrix.weight)
    parts = zip(matrix.weight.chunk(len(matrix.clamps)), matrix.clamps, strict=True)
    return torch.cat([multiply(x.clamp(*c[:2]), w).clamp(*c[2:]) for w, c in parts], dim=1)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.centered:
        x = x - x.mean(dim=-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.epsilon) * norm.gain
    return x if norm.bias is None else torch.add(x, norm.bias)


def _heads(x: Tensor, norm: Norm | None, pages: Pages) -> Tensor:
    width = len(norm.gain) if norm else x.shape[1]
    return normalize(x.view(len(x), -1, width), norm).view(len(x), -1, pages.entries.shape[-1])


def _activate(x: Tensor, other: Tensor, activation: Activation) -> Tensor:
    if activation == "clamped_swiglu":
        x = x.clamp(max=7)
        return x * torch.sigmoid(1.702 * x) * (other.clamp(-7, 7) + 1)
    if activation == "silu":
        return functional.silu(x) * other
    return functional.gelu(x, approximate="none" if activation == "gelu" else "tanh") * other


def _rotate(heads: Tensor, batch: Batch) -> Tensor:
    if batch.angles is None:
        return heads
    cos, sin = batch.angles.cos().float()[:, None], batch.angles.sin().float()[:, None]
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
