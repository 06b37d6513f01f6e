"""The GPU path: Triton kernels around torch's matrix products.

Only `sample` and expert routing synchronise with the host, so the forward pass of a dense model can
be captured as a CUDA graph.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sash.kernels.interface import (
    AttentionWeights,
    Draw,
    FeedForward,
    FeedForwardWeights,
    GraphCapture,
    HeadWeights,
    KeyWeights,
    MixtureWeights,
    Norm,
    Scoring,
    Span,
)
from sash.kernels.reference import sampling
from sash.kernels.reference.layer import Matrix, add_experts, gated, grown
from sash.kernels.reference.quantize import effective_weights
from sash.kernels.tensors import (
    Gradients,
    SavedForBackward,
    TensorKernels,
    TorchArrays,
)
from sash.kernels.triton import heads, rows
from sash.kernels.triton.attention import attend
from sash.kernels.triton.backward import attend_backward
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.paging import Batch, Pages, make_batch
from sash.window import Window


class TritonKernels(TensorKernels[Matrix, Pages, Batch]):
    name = "triton"
    proven = quantizes = False

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.device, self.arrays = gpu.device, TorchArrays(gpu.device)

    def graph_capture(self) -> GraphCapture:
        return self._gpu.graph_capture()

    def pages(self, storage: Tensor, head_size: int) -> Pages:
        return Pages(storage, head_size)

    def batch(
        self, spans: Sequence[Span], window: Window, frequencies: Sequence[float] = ()
    ) -> Batch:
        return make_batch(spans, window, frequencies, self.device)

    def band(
        self, spans: Sequence[Span], bounds: Tensor, width: int, frequencies: Sequence[float] = ()
    ) -> Batch:
        batch = make_batch(spans, Window(width), frequencies, self.device)
        return replace(batch, bounds=bounds.contiguous())

    def write(self, pages: Pages, batch: Batch, keys: Tensor, values: Tensor) -> None:
        heads.write(self._gpu, pages, replace(batch, phase_steps=None), keys, None, values)

    def attend(
        self,
        pages: Pages,
        batch: Batch,
        scoring: Scoring,
        queries: Tensor,
        log_sum_exp: Tensor | None = None,
    ) -> Tensor:
        return attend(self._gpu, pages, batch, scoring, lambda _: queries, log_sum_exp)

    def attend_backward(
        self, attended: SavedForBackward, bounds: Tensor, scoring: Scoring, grad: Tensor
    ) -> Gradients:
        return attend_backward(self._gpu, attended, bounds, scoring, grad)

    def matrix(
        self,
        shape: tuple[int, int],
        dtype: str,
        slabs: Iterable[Tensor],
        bias: Tensor | None = None,
        format: str | None = None,
        byte_inputs: bool = False,
    ) -> Matrix:
        """Every format is widened to `dtype`."""
        weight, first = self.arrays.empty(shape, dtype), 0
        for slab in slabs:
            weight[first : first + len(slab)] = effective_weights(
                slab.to(self.device), dtype, format
            )
            first += len(slab)
        return Matrix(weight, self._vector(bias))

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        return matrix.weight.index_select(0, tokens).float()

    def key_writer(self, weights: KeyWeights[Matrix]) -> Callable[[Tensor, Pages, Batch], None]:
        before, key_norm = self._norm(weights.before), self._norm(weights.key_norm)
        value_norm = self._norm(weights.value_norm)
        both = _stacked(weights.key, weights.value)

        def run(x: Tensor, pages: Pages, batch: Batch) -> None:
            projected = self._project_normalized(x, before, both)
            keys, values = projected.view(len(x), 2, pages.heads, -1).unbind(1)
            if value_norm:
                values = self._normalized_heads(values, value_norm)
            heads.write(self._gpu, pages, batch, *self._fusable(keys, key_norm), values)

        return run

    def attention(
        self, weights: AttentionWeights[Matrix]
    ) -> Callable[[Tensor, Pages, Batch], None]:
        before, norm, after = map(self._norm, (weights.before, weights.query_norm, weights.after))
        scoring = weights.scoring._replace(sinks=self._vector(weights.scoring.sinks))
        gpu, query, output, gate = self._gpu, weights.query, weights.output, weights.gate

        def run(x: Tensor, pages: Pages, batch: Batch) -> None:
            inputs = rows.normalize(gpu, x, before, query.weight.dtype)
            queries = self._project(inputs, query)
            if weights.growth:
                queries = grown(queries, batch.positions(len(x)), weights.growth)
            queries, per_head = self._fusable(queries.view(len(x), -1, pages.head_size), norm)

            def rotated_queries(rope_batch: Batch) -> Tensor:
                return heads.prepare_queries(
                    gpu, rope_batch, queries, per_head, pages.storage.dtype
                )

            attended = attend(gpu, pages, batch, scoring, rotated_queries)
            if gate:
                attended = gated(attended, self._project(inputs, gate), weights.gate_function)
            rows.add_normalized(gpu, self._project(attended.flatten(1), output), after, x)

        return run

    def feed_forward(self, weights: FeedForwardWeights[Matrix]) -> FeedForward:
        before, after = self._norm(weights.before), self._norm(weights.after)
        up = weights.up if weights.gate is None else _stacked(weights.gate, weights.up)
        # `run` must not hold `weights`, or the stacked matrices would be kept twice.
        has_gate, activation, down = weights.gate is not None, weights.activation, weights.down

        def run(x: Tensor, into: Tensor, factors: Tensor | None = None) -> None:
            hidden, paired = self._project_normalized(x, before, up), has_gate
            if factors is not None:
                hidden, paired = torch.cat([hidden, factors], dim=1), True
            hidden = rows.activate(self._gpu, hidden, activation, paired, down.weight.dtype)
            rows.add_normalized(self._gpu, self._project(hidden, down), after, into)

        return run

    def mixture(self, weights: MixtureWeights[Matrix]) -> Callable[[Tensor, Tensor], None]:
        """Routes in PyTorch, which synchronises with the host and so rules out CUDA graphs."""
        routing = replace(
            weights,
            before_router=self._norm(weights.before_router),
            gains=self._vector(weights.gains),
            before=self._norm(weights.before),
            experts=(),
            selection_bias=self._vector(weights.selection_bias),
            after=self._norm(weights.after),
        )
        return partial(add_experts, routing, list(map(self.feed_forward, weights.experts)))

    def linear(self, matrix: Matrix) -> Callable[[Tensor], Tensor]:
        return lambda x: self._project_normalized(x, None, matrix)

    def norm_adder(self, norm: Norm) -> Callable[[Tensor, Tensor], None]:
        device_norm = self._norm(norm)
        return lambda x, into: rows.add_normalized(self._gpu, x, device_norm, into)

    def head(self, weights: HeadWeights[Matrix]) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        before, cap = self._norm(weights.before), weights.softcap

        def run(x: Tensor) -> tuple[Tensor, Tensor]:
            logits = self._project_normalized(x, before, weights.output)
            if cap is not None:
                logits.div_(cap).tanh_().mul_(cap)
            return logits, logits.logsumexp(dim=1)

        return run

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return sampling.sample(logits, draws)

    def _project(self, x: Tensor, matrix: Matrix) -> Tensor:
        y = self._gpu.multiply(x, matrix.weight)
        return y if matrix.bias is None else y.add_(matrix.bias)

    def _project_normalized(self, x: Tensor, norm: Norm | None, matrix: Matrix) -> Tensor:
        return self._project(rows.normalize(self._gpu, x, norm, matrix.weight.dtype), matrix)

    def _normalized_heads(self, x: Tensor, norm: Norm) -> Tensor:
        flat = x.reshape(-1, len(norm.gain)).contiguous()
        return rows.normalize(self._gpu, flat, norm, x.dtype).view(x.shape)

    def _fusable(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Norm | None]:
        """Applies a norm over all heads now; returns a per-head norm to be fused with RoPE."""
        if norm and len(norm.gain) > x.shape[2]:
            return self._normalized_heads(x, norm), None
        return x, norm

    def _vector(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector.to(self.device)

    def _norm(self, norm: Norm | None) -> Norm | None:
        return norm and replace(norm, gain=norm.gain.to(self.device), bias=self._vector(norm.bias))


def _stacked(first: Matrix, second: Matrix) -> Matrix:
    """Two matrices of one shape, to be multiplied in one call."""
    weight = torch.cat([first.weight, second.weight])
    if first.bias is None and second.bias is None:
        return Matrix(weight, None)
    zeros = weight.new_zeros(len(first.weight), dtype=torch.float32)
    return Matrix(weight, torch.cat([zeros if m.bias is None else m.bias for m in (first, second)]))
