"""The GPU path: Triton kernels around torch's matrix products.

No operation but `sample` waits for the device, so a whole step can be captured as a CUDA graph.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sash.kernels.interface import Clamp, Draw, Span
from sash.kernels.program import Program, Record, Scoring
from sash.kernels.reference.layer import Matrix
from sash.kernels.reference.quantize import effective_weights
from sash.kernels.step import LayerLayout
from sash.kernels.tensors import Gradients, SavedForBackward, TensorKernels
from sash.kernels.torch_arrays import TorchArrays, torch_dtype, with_adjacent_features
from sash.kernels.triton import heads, rows, sampling
from sash.kernels.triton.attention import attend, attend_band
from sash.kernels.triton.backward import attend_backward
from sash.kernels.triton.device_tables import DeviceTables
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.graphs import BATCH_SIZES, CudaGraphs
from sash.kernels.triton.paging import Batch, Pages, Part, make_batch
from sash.kernels.triton.program import TritonProgram
from sash.kernels.triton.rows import Pending
from sash.window import Window


class TritonKernels(TensorKernels[Matrix, Pages, Batch]):
    name = "triton"
    proven = quantizes = False

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.device, self.arrays = gpu.device, TorchArrays(gpu.device)

    def try_launch(self) -> None:
        """Raises whatever keeps Triton from compiling and running a kernel here."""
        x = torch.ones((1, 16), dtype=torch.float32, device=self.device)
        rows.normalize(self.gpu, x, None, torch.float32).tolist()

    def compile(self, records: Iterable[Record]) -> Program:
        return TritonProgram(self.gpu, records)

    def decode_graphs(
        self,
        program: Program,
        layouts: Sequence[LayerLayout],
        pages: Sequence[Pages],
        capacities: Sequence[int],
        max_length: int | None,
    ) -> CudaGraphs:
        windows = {layout.group: layout.window for layout in layouts}
        by_group = [windows[group] for group in range(len(capacities))]
        tables = DeviceTables(by_group, capacities, BATCH_SIZES[-1], max_length, self.device)
        return CudaGraphs(self.gpu, program, layouts, pages, tables)

    def release(self) -> None:
        torch.cuda.empty_cache()

    def pages(self, storage: Tensor, head_size: int) -> Pages:
        return Pages.of(storage, head_size)

    def batch(
        self, spans: Sequence[Span], window: Window, frequencies: Sequence[float] = ()
    ) -> Batch:
        return make_batch(spans, window, frequencies, self.device)

    def band(
        self,
        spans: Sequence[Span],
        bounds: Tensor,
        window: Window,
        frequencies: Sequence[float] = (),
        columns: int = 0,
    ) -> Batch:
        return make_batch(spans, window, frequencies, self.device, bounds.contiguous(), columns)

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
        bounds: Tensor | None,
        width: int,
        scoring: Scoring,
        origin: int,
        log_sum_exp: Tensor | None,
    ) -> Tensor:
        """Reads the tensors in place."""
        queries, keys, values = map(with_adjacent_features, heads)
        if bounds is not None:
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
        clamp: Clamp | None = None,
    ) -> Matrix:
        """Every format is widened to `dtype`."""
        weight, first = torch.empty(shape, dtype=torch_dtype(dtype), device=self.device), 0
        for slab in slabs:
            weight[first : first + len(slab)] = effective_weights(
                slab.to(self.device), dtype, format
            )
            first += len(slab)
        return Matrix(weight, bias, clamps=(clamp,) if clamp else ())

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return sampling.sample(self.gpu, logits, draws).tolist() if draws else []
