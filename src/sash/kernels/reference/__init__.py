"""The slow, obvious path that the others are tested against."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sash.kernels.interface import Clamp, Draw, Shortlist, Span
from sash.kernels.program import Head, Program, Record, Scoring
from sash.kernels.reference import attention, backward, layer, quantize, sampling
from sash.kernels.reference.attention import Batch, Pages
from sash.kernels.reference.layer import Matrix
from sash.kernels.reference.program import TensorProgram
from sash.kernels.tensors import Gradients, SavedForBackward, TensorKernels
from sash.kernels.torch_arrays import TorchArrays
from sash.window import Window


class ReferenceKernels(TensorKernels[Matrix, Pages, Batch]):
    name = "reference"
    arrays = TorchArrays()

    def compile(self, records: Iterable[Record]) -> Program:
        return TensorProgram(records)

    def shortlist(self, head: Head, first: int, capacity: int) -> Shortlist:
        listed = list(range(first))

        def logits(x: Tensor) -> tuple[Tensor, list[float]]:
            whole, _ = layer.head(head, x)
            values = torch.full_like(whole, -torch.inf)
            values[:, listed] = whole[:, listed]
            return values, values.logsumexp(dim=1).tolist()

        return Shortlist(listed.extend, logits)

    def pages(self, storage: Tensor, head_size: int) -> Pages:
        return attention.view_pages(storage, head_size)

    def batch(
        self, spans: Sequence[Span], window: Window, frequencies: Sequence[float] = ()
    ) -> Batch:
        return attention.window_batch(spans, window, frequencies)

    def band(
        self,
        spans: Sequence[Span],
        bounds: Tensor,
        window: Window,
        frequencies: Sequence[float] = (),
        columns: int = 0,
    ) -> Batch:
        return attention.window_batch(spans, window, frequencies, bounds, columns)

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
        clamp: Clamp | None = None,
    ) -> Matrix:
        rows = [quantize.effective_weights(slab, dtype, format) for slab in slabs]
        return Matrix(torch.cat(rows), bias, byte_inputs, (clamp,) if clamp else ())

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return sampling.sample(logits, draws)
