"""The GPU path: Triton kernels around torch's matrix products.

No operation reads a result back but `draw`, so a whole step can be captured as a CUDA graph.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sash.kernels.interface import (
    Attended,
    AttentionWeights,
    FeedForwardWeights,
    Filters,
    Gradients,
    HeadWeights,
    Kernels,
    KeyWeights,
    Norm,
    Recorder,
    Scoring,
    Span,
)
from sash.kernels.reference import sampling
from sash.kernels.reference.layer import Matrix
from sash.kernels.triton import heads, rows
from sash.kernels.triton.attention import attend
from sash.kernels.triton.backward import attend_backward
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.paging import Batch, Pages, make_batch
from sash.window import Window


class TritonKernels(Kernels[Matrix, Pages, Batch]):
    name = "triton"
    proven = False

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.device = gpu.device

    def recorder(self) -> Recorder:
        return self._gpu.recorder()

    def pages(self, storage: Tensor, head_size: int) -> Pages:
        return Pages(storage, head_size)

    def batch(
        self, spans: Sequence[Span], window: Window, frequencies: Sequence[float] = ()
    ) -> Batch:
        return make_batch(spans, window, frequencies, self.device)

    def band(self, spans: Sequence[Span], bounds: Tensor, width: int) -> Batch:
        batch = make_batch(spans, Window(width), (), self.device)
        return replace(batch, bounds=bounds.contiguous())

    def write(self, pages: Pages, batch: Batch, keys: Tensor, values: Tensor) -> None:
        heads.write(self._gpu, pages, replace(batch, phase_steps=None), keys, values, None)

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
        self, attended: Attended, bounds: Tensor, scoring: Scoring, grad: Tensor
    ) -> Gradients:
        return attend_backward(self._gpu, attended, bounds, scoring, grad)

    def matrix(
        self,
        shape: tuple[int, int],
        dtype: torch.dtype,
        slabs: Iterable[Tensor],
        bias: Tensor | None = None,
    ) -> Matrix:
        weight, first = torch.empty(shape, dtype=dtype, device=self.device), 0
        for slab in slabs:
            weight[first : first + len(slab)] = slab
            first += len(slab)
        return Matrix(weight, self._vector(bias))

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        return matrix.weight.index_select(0, tokens).float()

    def key_writer(self, weights: KeyWeights[Matrix]) -> Callable[[Tensor, Pages, Batch], None]:
        before, per_head = self._norm(weights.before), self._norm(weights.per_head)
        both = _stacked(weights.key, weights.value)

        def run(x: Tensor, pages: Pages, batch: Batch) -> None:
            projected = self._project_normalized(x, before, both)
            keys, values = projected.view(len(x), 2, pages.heads, -1).unbind(1)
            heads.write(self._gpu, pages, batch, keys, values, per_head)

        return run

    def attention(
        self, weights: AttentionWeights[Matrix]
    ) -> Callable[[Tensor, Pages, Batch], None]:
        before, per_head, after = map(self._norm, (weights.before, weights.per_head, weights.after))
        scoring = weights.scoring._replace(sinks=self._vector(weights.scoring.sinks))
        gpu, query, output = self._gpu, weights.query, weights.output

        def run(x: Tensor, pages: Pages, batch: Batch) -> None:
            queries = self._project_normalized(x, before, query).view(len(x), -1, pages.head_size)

            def placed(by: Batch) -> Tensor:
                return heads.place_queries(gpu, by, queries, per_head, pages.storage.dtype)

            attended = attend(gpu, pages, batch, scoring, placed).flatten(1)
            rows.add_normalized(gpu, self._project(attended, output), after, x)

        return run

    def feed_forward(self, weights: FeedForwardWeights[Matrix]) -> Callable[[Tensor], None]:
        before, after = self._norm(weights.before), self._norm(weights.after)
        up = weights.up if weights.gate is None else _stacked(weights.gate, weights.up)
        # `run` must not hold `weights`, or the stacked matrices would be kept twice.
        gated, activation, down = weights.gate is not None, weights.activation, weights.down

        def run(x: Tensor) -> None:
            hidden = self._project_normalized(x, before, up)
            hidden = rows.activate(self._gpu, hidden, activation, gated, down.weight.dtype)
            rows.add_normalized(self._gpu, self._project(hidden, down), after, x)

        return run

    def head(self, weights: HeadWeights[Matrix]) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        before, cap = self._norm(weights.before), weights.softcap

        def run(x: Tensor) -> tuple[Tensor, Tensor]:
            logits = self._project_normalized(x, before, weights.output)
            if cap is not None:
                logits.div_(cap).tanh_().mul_(cap)
            return logits, logits.logsumexp(dim=1)

        return run

    def draw(self, logits: Tensor, filters: Filters, uniform: float) -> int:
        return sampling.draw(logits, filters, uniform)

    def _project(self, x: Tensor, matrix: Matrix) -> Tensor:
        y = self._gpu.multiply(x, matrix.weight)
        return y if matrix.bias is None else y.add_(matrix.bias)

    def _project_normalized(self, x: Tensor, norm: Norm | None, matrix: Matrix) -> Tensor:
        return self._project(rows.normalize(self._gpu, x, norm, matrix.weight.dtype), matrix)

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
