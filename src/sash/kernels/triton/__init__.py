"""The GPU path: Triton kernels around torch's matrix products.

No operation but `sample` waits for the device, so a whole step can be captured as a CUDA graph.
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
    HeadWeights,
    KeyWeights,
    MixtureWeights,
    Norm,
    PlainLayer,
    Scoring,
    Span,
)
from sash.kernels.reference.layer import Matrix
from sash.kernels.reference.quantize import effective_weights
from sash.kernels.tensors import (
    Gradients,
    SavedForBackward,
    TensorKernels,
    TorchArrays,
    with_adjacent_features,
)
from sash.kernels.triton import heads, layer, rows, sampling
from sash.kernels.triton.attention import attend, attend_band
from sash.kernels.triton.backward import attend_backward
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.paging import Batch, Pages, Part, make_batch
from sash.kernels.triton.rows import Pending
from sash.window import UNBOUNDED, Window


class TritonKernels(TensorKernels[Matrix, Pages, Batch]):
    name = "triton"
    proven = quantizes = False
    has_graphs, max_stacked_rows = True, UNBOUNDED

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.device, self.arrays = gpu.device, TorchArrays(gpu.device)

    def try_launch(self) -> None:
        """Raises whatever keeps Triton from compiling and running a kernel here."""
        x = torch.ones((1, 16), dtype=torch.float32, device=self.device)
        rows.normalize(self.gpu, x, None, torch.float32).tolist()

    def pages(self, storage: Tensor, head_size: int) -> Pages:
        return Pages.of(storage, head_size)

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
        batch = replace(batch, phase_steps=None)
        heads.prepare(self.gpu, pages, batch, None, Pending(keys), Pending(values))

    def attend(
        self,
        pages: Pages,
        batch: Batch,
        scoring: Scoring,
        queries: Tensor,
        log_sum_exp: Tensor | None = None,
    ) -> Tensor:
        return attend(self.gpu, pages, batch, scoring, queries, lambda _: queries, log_sum_exp)

    def attend_plain(
        self,
        heads: tuple[Tensor, Tensor, Tensor],
        bounds: Tensor,
        width: int,
        scoring: Scoring,
        origin: int,
        log_sum_exp: Tensor | None,
    ) -> Tensor:
        """Reads the tensors in place."""
        queries, keys, values = (with_adjacent_features(x.detach()) for x in heads)
        bounds = bounds.contiguous().expand(len(queries), -1, -1)
        batch = Batch([Part(None, *queries.shape[:2])], None, Window(width), width, bounds=bounds)
        return attend_band(self.gpu, Pages(keys, values), batch, scoring, queries, log_sum_exp)

    def attend_backward(
        self, attended: SavedForBackward, bounds: Tensor, scoring: Scoring, grad: Tensor
    ) -> Gradients:
        return attend_backward(self.gpu, attended, bounds, scoring, grad)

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
        return Matrix(weight, bias)

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        return matrix.weight.index_select(0, tokens).float()

    def key_writer(self, weights: KeyWeights[Matrix]) -> Callable[[Tensor, Pages, Batch], None]:
        return layer.KeyWriter(self.gpu, weights)

    def attention(
        self, weights: AttentionWeights[Matrix]
    ) -> Callable[[Tensor, Pages, Batch], None]:
        return layer.Attention(self.gpu, weights)

    def feed_forward(self, weights: FeedForwardWeights[Matrix]) -> FeedForward:
        return layer.Mlp(self.gpu, weights)

    def mixture(self, weights: MixtureWeights[Matrix]) -> Callable[[Tensor, Tensor], None]:
        return layer.Experts(self.gpu, weights)

    def stack(
        self, layers: Sequence[PlainLayer]
    ) -> Callable[[Tensor, Sequence[Pages], Sequence[Batch]], None] | None:
        fused = []
        for operations in layers:
            match operations:
                case (
                    layer.KeyWriter() as keys,
                    layer.Attention() as attention,
                    (layer.Mlp() | layer.Experts()) as mlp,
                ) if keys.before is attention.before:
                    attention.fuse(keys)
                    fused.append((attention, mlp))
                case _:
                    return None
        return partial(layer.run_stack, self.gpu, fused)

    def linear(self, matrix: Matrix) -> Callable[[Tensor], Tensor]:
        return partial(self._project, None, matrix)

    def norm_adder(self, norm: Norm) -> Callable[[Tensor, Tensor], None]:
        return lambda x, into: rows.add(self.gpu, into, Pending(x, None, norm))

    def head(self, weights: HeadWeights[Matrix]) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        def run(x: Tensor) -> tuple[Tensor, Tensor]:
            logits = self._project(weights.before, weights.output, x)
            if (cap := weights.softcap) is not None:
                logits.div_(cap).tanh_().mul_(cap)
            return logits, logits.logsumexp(dim=1)

        return run

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return sampling.sample(self.gpu, logits, draws).tolist() if draws else []

    def _project(self, norm: Norm | None, matrix: Matrix, x: Tensor) -> Tensor:
        inputs = rows.normalize(self.gpu, x, norm, matrix.weight.dtype)
        return layer.with_bias(layer.project(self.gpu, inputs, matrix))
