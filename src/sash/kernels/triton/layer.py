"""A layer's operations. Each gives its update to the residual stream, for `program.py` to add.

Fused, a dense layer is ten launches: the residual sum with the norm; one product for queries, keys
and values; their rotation and storing; attention and its merge; the output's product; the sum and
norm again; and the MLP's two products with the activation between.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sash.kernels.program import Attend, FeedForward, Mixture, Norm, StoreKeys
from sash.kernels.reference.layer import Matrix, clamped, gated, grown, route
from sash.kernels.triton import heads, rows
from sash.kernels.triton.attention import attend
from sash.kernels.triton.experts import Groups, grouped_product
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.paging import Batch, Pages
from sash.kernels.triton.rows import Pending


class KeyWriter:
    def __init__(self, gpu: Gpu, weights: StoreKeys) -> None:
        self._gpu, self._norms = gpu, (weights.key_norm, weights.value_norm)
        self.before, self.matrix = weights.before, _stacked(weights.key, weights.value)
        self.layer = weights.layer

    def joins(self, attention: Attend) -> bool:
        """Whether the two can share one product."""
        same_inputs = attention.before is self.before and not self.matrix.clamps
        return same_inputs and attention.layer == attention.kv_source == self.layer

    def __call__(self, x: Tensor, pages: Pages, batch: Batch) -> None:
        inputs = rows.normalize(self._gpu, x, self.before, self.matrix.weight.dtype)
        projected = clamped(self._gpu.multiply, inputs, self.matrix)
        heads.prepare(self._gpu, pages, batch, None, *self.split(projected, pages))

    def split(self, projected: Tensor, pages: Pages) -> list[Pending]:
        """Into keys and values."""
        biases = (None, None) if self.matrix.bias is None else self.matrix.bias.chunk(2)
        halves = map(Pending, projected.chunk(2, dim=1), biases, self._norms)
        return [_by_head(self._gpu, half, pages) for half in halves]


class Attention:
    """With `keys`, it joins the two operations' matrices, which become views of the one."""

    def __init__(self, gpu: Gpu, weights: Attend, keys: KeyWriter | None) -> None:
        self.keys, self.layer, self.kv_source = keys, weights.layer, weights.kv_source
        self.before, self.dtype = weights.before, weights.query.weight.dtype
        if keys:
            self._joined = torch.cat([weights.query.weight, keys.matrix.weight])
            first, rest = self._joined.tensor_split([len(weights.query.weight)])
            weights = replace(weights, query=weights.query._replace(weight=first))
            keys.matrix = keys.matrix._replace(weight=rest)
        self._gpu, self._weights = gpu, weights

    def update(self, inputs: Tensor, pages: Pages, batch: Batch, with_keys: bool) -> Pending:
        """`with_keys` also stores the keys of the same rows, if it has joined their matrix."""
        gpu, weights, keys = self._gpu, self._weights, list[Pending]()
        if self.keys and with_keys:
            joined = gpu.multiply(inputs, self._joined)
            projected, rest = joined.tensor_split([len(weights.query.weight)], dim=1)
            keys = self.keys.split(rest, pages)
        else:
            projected = clamped(gpu.multiply, inputs, weights.query)
        pending = Pending(projected, weights.query.bias, weights.query_norm)
        if weights.growth:
            values = grown(with_bias(pending), batch.positions(len(inputs)), weights.growth)
            pending = Pending(values, None, pending.norm)
        pending = _by_head(gpu, pending, pages)
        queries = heads.prepare(gpu, pages, batch, pending, *keys)
        attended = attend(
            gpu,
            pages,
            batch,
            weights.scoring,
            queries,
            lambda b: heads.prepare(gpu, pages, b, pending),
        )
        if weights.gate:
            gate = with_bias(project(gpu, inputs, weights.gate))
            attended = gated(attended, gate, weights.gate_function)
        return project(gpu, attended.flatten(1), weights.output, weights.after)


class Mlp:
    def __init__(self, gpu: Gpu, weights: FeedForward) -> None:
        self._gpu, self._gated, self._activation = gpu, bool(weights.gate), weights.activation
        self._up = _stacked(weights.gate, weights.up) if weights.gate else weights.up
        self._down, self._after = weights.down, weights.after
        self.before, self.dtype = weights.before, weights.up.weight.dtype
        self.source, self.into = weights.source, weights.into
        self.factors, self.size = weights.factors, len(weights.up.weight)

    def update(self, inputs: Tensor, factors: Tensor | None) -> Pending:
        hidden, paired = project(self._gpu, inputs, self._up), self._gated
        if factors is not None:
            hidden, paired = Pending(torch.cat([with_bias(hidden), factors], dim=1)), True
        activated = rows.activate(self._gpu, hidden, self._activation, paired, self.dtype)
        return project(self._gpu, activated, self._down, self._after)


class Experts:
    def __init__(self, gpu: Gpu, weights: Mixture) -> None:
        experts = weights.experts
        self._gpu, self._weights = gpu, replace(weights, experts=())
        self._up = _grouped([_stacked(e.gate, e.up) if e.gate else e.up for e in experts])
        self._down = _grouped([expert.down for expert in experts])
        self._gated, self._activation = bool(experts[0].gate), experts[0].activation
        self.before, self.dtype = weights.before, self._up.weight.dtype
        self.source, self.into = weights.source, weights.into

    def update(self, x: Tensor, inputs: Tensor) -> Pending:
        gpu, weights, router_inputs = self._gpu, self._weights, inputs
        if weights.before_router is not self.before:
            router_inputs = rows.normalize(gpu, x, weights.before_router, self.dtype)
        chosen, shares = route(weights, with_bias(project(gpu, router_inputs, weights.router)))
        groups = Groups.of(chosen, len(self._up.weight))
        hidden = Pending(grouped_product(gpu, inputs, self._up, groups))
        activated = rows.activate(gpu, hidden, self._activation, self._gated, self.dtype)
        outputs = grouped_product(gpu, activated, self._down, groups, shares.contiguous())
        return Pending(outputs.view(*chosen.shape, -1).sum(dim=1), None, weights.after)


def project(gpu: Gpu, x: Tensor, matrix: Matrix, norm: Norm | None = None) -> Pending:
    return Pending(clamped(gpu.multiply, x, matrix), matrix.bias, norm)


def with_bias(x: Pending) -> Tensor:
    return x.values if x.bias is None else x.values + x.bias


def _by_head(gpu: Gpu, x: Pending, pages: Pages) -> Pending:
    """A norm over all heads is applied now. One for each head is left to be fused with RoPE."""
    size = pages.keys.shape[3]
    if x.norm and len(x.norm.gain) > size:
        x = Pending(rows.normalize(gpu, with_bias(x).contiguous(), x.norm, torch.float32))
    return x._replace(values=x.values.unflatten(1, (-1, size)))


def _stacked(first: Matrix, second: Matrix) -> Matrix:
    """Two matrices of one shape, to be multiplied in one call."""
    weight = torch.cat([first.weight, second.weight])
    if first.bias is None and second.bias is None:
        return Matrix(weight, None, clamps=first.clamps + second.clamps)
    zeros = weight.new_zeros(len(first.weight), dtype=torch.float32)
    return Matrix(weight, torch.cat([zeros if m.bias is None else m.bias for m in (first, second)]))


def _grouped(matrices: Sequence[Matrix]) -> Matrix:
    """With a first axis for the experts."""
    biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
    return Matrix(
        torch.stack([m.weight for m in matrices]), torch.stack(biases) if biases else None
    )
