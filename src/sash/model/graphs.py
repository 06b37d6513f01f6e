"""Decode steps as CUDA graphs, from the embedding to the sampled token.

Launching a step's kernels takes longer than running them. All that changes between steps lies in
one buffer of integers and in the page tables, so a graph serves any lengths, and batches are padded
to a few sizes. A step then costs the host one upload, one replay and one download.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from sash.cache.paged import PagedCache
from sash.kernels.interface import Draw
from sash.kernels.tensors import upload_array
from sash.kernels.triton import TritonKernels, sampling
from sash.kernels.triton.paging import RECORD, Batch, Part, anchor_bounds, phase_steps
from sash.model.decoder import Decoder
from sash.model.device_tables import DeviceTables, Seat
from sash.model.logits import SampledLogits
from sash.model.step import PENDING_TOKEN, Chunk, StepBuilder
from sash.paging import PAGE_SIZE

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


class _Outputs(NamedTuple):
    hidden: Tensor
    logits: Tensor
    log_sum_exp: Tensor
    tokens: Tensor


class DecodeGraphs:
    def __init__(self, decoder: Decoder, cache: PagedCache, steps: StepBuilder) -> None:
        self._decoder, self._cache, self._steps = decoder, cache, steps
        self._kernels = cast(TritonKernels, decoder.kernels)
        self._gpu, device = self._kernels.gpu, self._kernels.device
        self._record = self._gpu.graph_capture()
        self._tables = DeviceTables(cache, BATCH_SIZES[-1], decoder.spec.max_length, device)
        with torch.inference_mode(False):
            self._drawn = torch.zeros(BATCH_SIZES[-1], dtype=torch.int64, device=device)
        self._graphs: dict[int, tuple[Tensor, Callable[[], _Outputs]]] = {}
        # Now, since fusing a stack moves weights, which no graph could follow.
        for count in range(len(decoder.layers)):
            decoder.stack(count + 1)

    @staticmethod
    def can_run(chunks: Sequence[Chunk]) -> bool:
        return len(chunks) <= BATCH_SIZES[-1] and all(
            len(chunk.tokens) == 1 and chunk.start >= chunk.cone[-1].queries for chunk in chunks
        )

    def capture(self, chunks: Sequence[Chunk]) -> None:
        """Does what takes seconds the first time that a size is launched. It may be interrupted."""
        if (size := _padded(len(chunks))) not in self._graphs:
            with torch.inference_mode(False):  # or it could not be written outside that mode
                buffer = upload_array(self._words(chunks, (), size)[0], self._gpu.device).clone()
            self._graphs[size] = buffer, self._record(self._step(buffer, size))

    def launch(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> Callable[[], SampledLogits]:
        """Queues a step, with a draw for each chunk, or none. The function waits for its tokens.

        Its logits and hidden states last only until the next launch.
        """
        self.capture(chunks)
        count, size = len(chunks), _padded(len(chunks))
        in_graph, (buffer, replay) = all(map(sampling.is_plain, draws)), self._graphs[size]
        words, seats = self._words(chunks, draws if in_graph else (), size)
        buffer.copy_(upload_array(words, self._gpu.device))
        for row, seat in enumerate(seats):
            seat.row = row
        hidden, logits, log_sum_exp, tokens = replay()
        # The lists of penalties, biases and masks have no fixed size.
        tokens = tokens[:count] if in_graph else sampling.sample(self._gpu, logits, draws)
        self._drawn[:count] = tokens
        chosen = logits.gather(1, tokens[:, None])[:, 0]
        wait = self._gpu.download(torch.stack([tokens.float(), chosen, log_sum_exp[:count]]))
        return lambda: SampledLogits(self._kernels, hidden, logits, wait())

    def _views(self, buffer: Any, size: int) -> _Inputs:
        shapes = _Inputs.shapes(size, len(self._tables.widths))
        bounds = pairwise(accumulate(map(math.prod, shapes), initial=0))
        return _Inputs(*(buffer[a:b].reshape(s) for (a, b), s in zip(bounds, shapes, strict=True)))

    def _words(
        self, chunks: Sequence[Chunk], draws: Sequence[Draw], size: int
    ) -> tuple[Any, list[Seat]]:
        tables, seats = self._tables, self._tables.seat(chunks)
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

        for group, window in enumerate(self._cache.groups.windows):
            firsts = np.array([chunk.tables[group].first for chunk in chunks])[source]
            inputs.records[group] = records(firsts * PAGE_SIZE, tables.offsets[group])
            if window.first:
                inputs.anchor_records[group] = records(0, tables.anchor_offsets[group])
                inputs.anchor_bounds[group] = [anchor_bounds(window, p) for p in positions.tolist()]
        return words, seats

    def _step(self, buffer: Tensor, size: int) -> Callable[[], _Outputs]:
        """With no reference to this object, so that the graphs go as soon as the engine does."""
        decoder, gpu, drawn = self._decoder, self._gpu, self._drawn
        inputs = self._views(buffer, size)
        layer_pages, entries = self._cache.layer_pages, self._tables.entries

        def batch_of(index: int) -> Batch:
            group, layer = self._cache.groups.of_layer[index], decoder.spec.layers[index]
            max_keys = min(layer.window.size, self._tables.widths[group] * PAGE_SIZE)
            steps = phase_steps(tuple(layer.frequencies), gpu.device)
            part = Part(inputs.records[group], size, 1)
            batch = Batch([part], entries, layer.window, max_keys, steps)
            if layer.window.first:
                anchors = Part(inputs.anchor_records[group], size, 1)
                return batch.with_anchors([anchors], entries, inputs.anchor_bounds[group])
            return batch

        step = self._steps.whole(inputs.tokens, inputs.positions, batch_of)
        settings = inputs.settings.view(torch.float64)

        def run() -> _Outputs:
            pending = drawn.index_select(0, (-1 - step.tokens).clamp_(min=0))
            tokens = torch.where(step.tokens < 0, pending, step.tokens)
            hidden = cast(Tensor, decoder.forward(step._replace(tokens=tokens), layer_pages))
            logits, log_sum_exp = decoder.head(hidden)
            return _Outputs(hidden, logits, log_sum_exp, sampling.choose(gpu, logits, settings))

        return run


def _padded(count: int) -> int:
    return BATCH_SIZES[bisect_left(BATCH_SIZES, count)]
