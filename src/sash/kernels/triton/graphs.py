"""Decode steps as CUDA graphs, from the embedding to the sampled token.

Launching a step's kernels takes longer than running them. All that changes between steps lies in
one buffer of integers and in the page tables, so a graph serves any lengths, and batches are padded
to a few sizes. A step then costs the host one upload, one replay and one download.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sash.kernels.interface import Draw
from sash.kernels.paging import PAGE_SIZE
from sash.kernels.program import HEAD_INPUT_AND_OUTPUTS, Program
from sash.kernels.step import PENDING_TOKEN, Chunk, LayerLayout, LayerWork, Selection, Step
from sash.kernels.torch_arrays import upload_array
from sash.kernels.triton import sampling
from sash.kernels.triton.device_tables import DeviceTables, Seat
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.paging import RECORD, Batch, Pages, Part, anchor_bounds, phase_steps

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64)


class _Inputs(NamedTuple):
    """Views of the buffer, on the host or on the device. Each has a row for each of the batch's."""

    tokens: Any  # a negative one, -1 - n, stands for the token that the last step drew in row n
    positions: Any
    settings: Any  # the sampler's float64s
    # By KV group.
    records: Any
    anchor_records: Any
    anchor_bounds: Any

    @staticmethod
    def shapes(size: int, groups: int) -> list[tuple[int, ...]]:
        records, settings = (groups, size, RECORD.value), (size, sampling.SETTINGS.value)
        return [(size,), (size,), settings, records, records, (groups, size, 2)]


class CudaGraphs:
    """The `DecodeGraphs` of the Triton path."""

    def __init__(
        self,
        gpu: Gpu,
        program: Program,
        layouts: Sequence[LayerLayout],
        pages: Sequence[Pages],
        tables: DeviceTables,
    ) -> None:
        self._gpu, self._program, self._layouts = gpu, program, layouts
        self._pages, self._tables, self._record = pages, tables, gpu.graph_capture()
        with torch.inference_mode(False):
            self._drawn = torch.zeros(BATCH_SIZES[-1], dtype=torch.int64, device=gpu.device)
        self._graphs: dict[int, tuple[Tensor, Callable[[], list[Tensor]]]] = {}

    def can_run(self, chunks: Sequence[Chunk]) -> bool:
        return len(chunks) <= BATCH_SIZES[-1] and all(
            len(chunk.tokens) == chunk.logit_rows == 1 and not chunk.targets for chunk in chunks
        )

    def launch(
        self, chunks: Sequence[Chunk], draws: Sequence[Draw], page_moves: int
    ) -> tuple[Tensor, Tensor, Callable[[], list[list[float]]]]:
        count, size = len(chunks), BATCH_SIZES[bisect_left(BATCH_SIZES, len(chunks))]
        in_graph, seats = all(map(sampling.is_plain, draws)), self._tables.seat(chunks, page_moves)
        words = self._words(chunks, seats, draws if in_graph else (), size)
        if size not in self._graphs:  # capturing takes seconds
            with torch.inference_mode(False):  # or it could not be written outside that mode
                buffer = upload_array(words, self._gpu.device).clone()
            self._graphs[size] = buffer, self._record(self._step(buffer, size))
        buffer, replay = self._graphs[size]
        buffer.copy_(upload_array(words, self._gpu.device))
        for row, seat in enumerate(seats):
            seat.row = row
        hidden, logits, log_sum_exp, tokens = replay()
        # The lists of penalties, biases and masks have no fixed size.
        tokens = tokens[:count] if in_graph else sampling.sample(self._gpu, logits, draws)
        self._drawn[:count] = tokens
        chosen = logits.gather(1, tokens[:, None])[:, 0]
        results = torch.stack([tokens.float(), chosen, log_sum_exp[:count, 0]])
        return hidden, logits, self._gpu.download(results)

    def _views(self, buffer: Any, size: int) -> _Inputs:
        shapes = _Inputs.shapes(size, len(self._tables.widths))
        bounds = pairwise(accumulate(map(math.prod, shapes), initial=0))
        return _Inputs(*(buffer[a:b].reshape(s) for (a, b), s in zip(bounds, shapes, strict=True)))

    def _words(
        self, chunks: Sequence[Chunk], seats: Sequence[Seat], draws: Sequence[Draw], size: int
    ) -> Any:
        tables = self._tables
        tokens = [
            -1 - seat.row if chunk.tokens[0] == PENDING_TOKEN else chunk.tokens[0]
            for chunk, seat in zip(chunks, seats, strict=True)
        ]
        positions = np.array([chunk.start for chunk in chunks])
        # Padding repeats the shortest row: it writes the same keys, and wakes no further expert.
        source = np.full(size, positions.argmin())
        source[: len(chunks)] = range(len(chunks))

        words = np.zeros(sum(map(math.prod, _Inputs.shapes(size, len(tables.widths)))), np.int64)
        inputs, positions = self._views(words, size), positions[source]
        inputs.tokens[:], inputs.positions[:] = np.array(tokens)[source], positions
        if draws:  # zeros are greedy
            inputs.settings.view(np.float64)[: len(draws)] = sampling.settings_of(draws)
        starts, rows = np.array([seat.start for seat in seats])[source], np.arange(size)

        def records(origins: Any, offset: int) -> Any:
            return np.array([rows, rows * 0 + 1, positions - origins, positions, starts + offset]).T

        for group, window in enumerate(tables.windows):
            firsts = np.array([chunk.tables[group].first for chunk in chunks])[source]
            inputs.records[group] = records(firsts * PAGE_SIZE, tables.offsets[group])
            if window.first:
                inputs.anchor_records[group] = records(0, tables.anchor_offsets[group])
                inputs.anchor_bounds[group] = [anchor_bounds(window, p) for p in positions.tolist()]
        return words

    def _step(self, buffer: Tensor, size: int) -> Callable[[], list[Tensor]]:
        """With no reference to this object, so that the graphs go as soon as the engine does."""
        program, gpu, drawn, pages = self._program, self._gpu, self._drawn, self._pages
        inputs, entries = self._views(buffer, size), self._tables.entries

        def work_of(layout: LayerLayout) -> LayerWork:
            group, window, frequencies, _ = layout
            max_keys = min(window.size, self._tables.widths[group] * PAGE_SIZE)
            steps = phase_steps(tuple(frequencies), gpu.device)
            batch = Batch([Part(inputs.records[group], size, 1)], entries, window, max_keys, steps)
            if window.first:
                anchors = Part(inputs.anchor_records[group], size, 1)
                batch = batch.with_anchors([anchors], entries, inputs.anchor_bounds[group])
            return LayerWork(every_row := Selection(None, batch), every_row)

        layers, settings = list(map(work_of, self._layouts)), inputs.settings.view(torch.float64)

        def run() -> list[Tensor]:
            pending = drawn.index_select(0, (-1 - inputs.tokens).clamp_(min=0))
            tokens = torch.where(inputs.tokens < 0, pending, inputs.tokens)
            step = Step(tokens, inputs.positions, layers, pages)
            hidden, logits, log_sum_exp = program(step, HEAD_INPUT_AND_OUTPUTS)
            return [hidden, logits, log_sum_exp, sampling.choose(gpu, logits, settings)]

        return run
