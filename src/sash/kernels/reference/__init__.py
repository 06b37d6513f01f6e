"""The slow, obvious path that the others are tested against."""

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
    HeadWeights,
    KeyWeights,
    MixtureWeights,
    Norm,
    Scoring,
    Span,
)
from sash.kernels.reference import attention, backward, layer, quantize, sampling
from sash.kernels.reference.attention import Batch, Pages
from sash.kernels.reference.layer import Matrix
from sash.kernels.tensors import (
    Gradients,
    SavedForBackward,
    TensorKernels,
    TorchArrays,
)
from sash.window import Window


class ReferenceKernels(TensorKernels[Matrix, Pages, Batch]):
    name = "reference"
    arrays = TorchArrays()

    def pages(self, storage: Tensor, head_size: int) -> Pages:
        return attention.view_pages(storage, head_size)

    def batch(
        self, spans: Sequence[Span], window: Window, frequencies: Sequence[float] = ()
    ) -> Batch:
        return attention.window_batch(spans, window, frequencies)

    def band(
        self, spans: Sequence[Span], bounds: Tensor, width: int, frequencies: Sequence[float] = ()
    ) -> Batch:
        return replace(attention.window_batch(spans, Window(1), frequencies), bounds=bounds)

    def write(self, pages: Pages, batch: Batch, keys: Tensor, values: Tensor) -> None:
        attention.write(pages, batch, keys, values)

    def attend(
        self,
        pages: Pages,
        batch: Batch,
        scoring: Scoring,
        queries: Tensor,
        log_sum_exp: Tensor | None = None,
    ) -> Tensor:
        out, lse = attention.attend(pages, batch, scoring, lambda _: queries)
        if log_sum_exp is not None:
            log_sum_exp.copy_(lse)
        return out.to(queries.dtype).contiguous()

    def attend_backward(
        self, attended: SavedForBackward, bounds: Tensor, scoring: Scoring, grad: Tensor
    ) -> Gradients:
        return backward.attend_backward(attended, bounds, scoring, grad)

    def matrix(
        self,
        shape: tuple[int, int],
        dtype: str,
        slabs: Iterable[Tensor],
        bias: Tensor | None = None,
        format: str | None = None,
        byte_inputs: bool = False,
    ) -> Matrix:
        rows = [quantize.effective_weights(slab, dtype, format) for slab in slabs]
        return Matrix(torch.cat(rows), bias, byte_inputs)

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        return matrix.weight[tokens].float()

    def key_writer(self, weights: KeyWeights[Matrix]) -> Callable[[Tensor, Pages, Batch], None]:
        return partial(layer.store_keys, weights)

    def attention(
        self, weights: AttentionWeights[Matrix]
    ) -> Callable[[Tensor, Pages, Batch], None]:
        return partial(layer.add_attention, weights)

    def feed_forward(self, weights: FeedForwardWeights[Matrix]) -> FeedForward:
        return partial(layer.add_feed_forward, weights)

    def mixture(self, weights: MixtureWeights[Matrix]) -> Callable[[Tensor, Tensor], None]:
        experts = list(map(self.feed_forward, weights.experts))
        return partial(layer.add_experts, weights, experts)

    def linear(self, matrix: Matrix) -> Callable[[Tensor], Tensor]:
        return partial(layer.project, matrix=matrix)

    def norm_adder(self, norm: Norm) -> Callable[[Tensor, Tensor], None]:
        return partial(layer.add_normalized, norm)

    def head(self, weights: HeadWeights[Matrix]) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        return partial(layer.head, weights)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return sampling.sample(logits, draws)
