"""The slow, obvious path that the others are tested against."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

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
    Scoring,
    Span,
)
from sash.kernels.reference import attention, backward, layer, sampling
from sash.kernels.reference.attention import Batch
from sash.kernels.reference.layer import Matrix
from sash.window import Window


class ReferenceKernels(Kernels[Matrix, Tensor, Batch]):
    name = "reference"

    def pages(self, storage: Tensor, head_size: int) -> Tensor:
        return attention.view_pages(storage, head_size)

    def batch(
        self, spans: Sequence[Span], window: Window, frequencies: Sequence[float] = ()
    ) -> Batch:
        return attention.window_batch(spans, window, frequencies)

    def band(self, spans: Sequence[Span], bounds: Tensor, width: int) -> Batch:
        return Batch(spans, bounds)

    def write(self, pages: Tensor, batch: Batch, keys: Tensor, values: Tensor) -> None:
        attention.write(pages, batch, keys, values)

    def attend(
        self,
        pages: Tensor,
        batch: Batch,
        scoring: Scoring,
        queries: Tensor,
        log_sum_exp: Tensor | None = None,
    ) -> Tensor:
        out, sums = attention.attend(pages, batch, scoring, lambda _: queries)
        if log_sum_exp is not None:
            log_sum_exp.copy_(sums)
        return out.to(queries.dtype).contiguous()

    def attend_backward(
        self, attended: Attended, bounds: Tensor, scoring: Scoring, grad: Tensor
    ) -> Gradients:
        return backward.attend_backward(attended, bounds, scoring, grad)

    def matrix(
        self,
        shape: tuple[int, int],
        dtype: torch.dtype,
        slabs: Iterable[Tensor],
        bias: Tensor | None = None,
    ) -> Matrix:
        return Matrix(torch.cat([slab.to(dtype) for slab in slabs]), bias)

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        return matrix.weight[tokens].float()

    def key_writer(self, weights: KeyWeights[Matrix]) -> Callable[[Tensor, Tensor, Batch], None]:
        return partial(layer.store_keys, weights)

    def attention(
        self, weights: AttentionWeights[Matrix]
    ) -> Callable[[Tensor, Tensor, Batch], None]:
        return partial(layer.add_attention, weights)

    def feed_forward(self, weights: FeedForwardWeights[Matrix]) -> Callable[[Tensor], None]:
        return partial(layer.add_feed_forward, weights)

    def head(self, weights: HeadWeights[Matrix]) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        return partial(layer.head, weights)

    def draw(self, logits: Tensor, filters: Filters, uniform: float) -> int:
        return sampling.draw(logits, filters, uniform)
