"""Runs a vision tower: from an image's pixels to the vectors that the decoder reads."""

from collections.abc import Generator, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sash.checkpoint.tensors import Tensors
from sash.checkpoint.tower import NOT_OF_TOWER, StoredTower
from sash.errors import SashError
from sash.kernels.arrays import Array, HostArray
from sash.kernels.formats import is_quantized
from sash.kernels.interface import AnyKernels, Span
from sash.kernels.paging import page_shape, pages_of
from sash.kernels.program import Add, Embed, Norm, Normalize, Program, Project, Record
from sash.kernels.step import LayerWork, Selection, Step
from sash.model.layer import EMBEDDED, LayerLoader
from sash.model.vision.image import Image
from sash.model.vision.spec import EVERY_PATCH, read_tower
from sash.model.weight_reader import WeightReader
from sash.system import progress
from sash.system.machine import return_freed_memory


class _Programs(NamedTuple):
    stages: list[Program]  # the embedding, each layer, and any last norm
    standardizing: tuple[Array, Array] | None  # a bias to subtract, and then a scale
    projector: Program  # from the pooled rows on


class Tower:
    """Making one downloads its file. The weights are read for the first image."""

    def __init__(
        self, stored: StoredTower, width: int, kernels: AnyKernels, dtype: str, automatic: bool
    ) -> None:
        self.spec, self.tensors = read_tower(stored), Tensors(stored.files(), NOT_OF_TOWER)
        quantized = sorted(filter(is_quantized, self.tensors.matrix_formats))
        self.lossy = tuple(f"{format} vision weights" for format in quantized)
        self._reader = WeightReader(self.spec.body, self.tensors, kernels, dtype, automatic)
        self._kernels, self._width, self._is_gguf = kernels, width, stored.is_gguf

    def encode(self, image: Image) -> Generator[None, None, HostArray]:
        """Returns a vector for each token. It yields between layers, so that other work can run."""
        spec, arrays = self.spec, self._kernels.arrays
        stages, standardizing, projector = self._programs
        columns, rows = (length // spec.patch_size for length in image.size)
        step, x = self._step(columns, rows), arrays.from_host(self._patches(image))
        for done, stage in enumerate(stages):
            if done > 1:
                progress.report("Seeing", done, len(stages))
                yield
            (x,) = stage(step, ["x"], x=x)
        side, hidden = spec.pooling, spec.body.hidden_size
        x = x.reshape(-1, side, columns // side, side, hidden).mean((1, 3)).reshape(-1, hidden)
        if spec.kind == "gemma4":
            x = x * hidden**0.5
        if standardizing:
            x = (x - standardizing[0]) * standardizing[1]
        vectors = arrays.to_host(projector(Step(), ["x"], x=x)[0])
        if not np.isfinite(vectors).all():
            raise SashError(
                "an image's vectors are not finite: the vision tower's weights are damaged, "
                f"or overflow in {self._reader.dtype}"
            )
        return vectors

    def _patches(self, image: Image) -> HostArray:
        spec, (width, height), side = self.spec, image.size, self.spec.patch_size
        grid = np.frombuffer(image.pixels, np.uint8).reshape(height // side, side, -1, side, 3)
        grid = (grid * np.array(spec.pixel_scale) + spec.pixel_shift).astype(np.float32)
        # The weights of a convolution, and all of llama.cpp's, have the channels first.
        by_channel = self._is_gguf or spec.kind == "siglip"
        patches = grid.transpose((0, 2, 4, 1, 3) if by_channel else (0, 2, 1, 3, 4))
        return np.ascontiguousarray(patches).reshape(width * height // side**2, -1)

    def _step(self, columns: int, rows: int) -> Step:
        """Its positions and types are the rows of the position table, for the two axes."""
        spec, kernels, count = self.spec, self._kernels, columns * rows
        y, x = np.divmod(np.arange(count), columns)
        if spec.kind == "siglip":
            x = np.arange(count)
        elif spec.kind == "direct" and not self._is_gguf:  # whose axes are interleaved
            x, y = 2 * x, 2 * y + 1
        else:
            y += spec.body.positions
        if not (layers := spec.body.layers):
            return Step(positions=x.tolist(), types=y.tolist())
        # Keys last only for their layer, so all layers share their pages.
        table, dtype, layer = list(pages_of(0, count)), self._reader.dtype, layers[0]
        shape = len(table), *page_shape(layer.key_heads, layer.head_size, dtype)
        pages = kernels.pages(kernels.arrays.reserve(shape, dtype).array, layer.head_size)
        bounds = kernels.arrays.from_host(np.tile([0, count], (count, 1)))
        spans = [Span(0, count, 0, table)]
        every = Selection(
            None, kernels.band(spans, bounds, EVERY_PATCH, layer.frequencies, columns)
        )
        work = [LayerWork(every, every)] * len(layers)
        return Step((), x.tolist(), work, [pages] * len(layers), y.tolist())

    @cached_property
    def _programs(self) -> _Programs:
        reader, kernels, body = self._reader, self._kernels, self.spec.body
        hidden, last_norm, standardizing = body.hidden_size, body.names.final_norm, None
        needed = body.weight_bytes(reader.dtype, packed=kernels.quantizes)
        if needed > (free := kernels.arrays.free_bytes()):
            raise SashError(f"the vision tower needs {needed:,} bytes, and {free:,} are free")
        with self.tensors.reading(), kernels.loading():
            stages = [kernels.compile(self._embedding())]
            for index in range(len(body.layers)):
                stages.append(kernels.compile(LayerLoader(body, index, "v.", reader).records()))
            if last_norm:
                stages.append(kernels.compile([Normalize(reader.norm(f"v.{last_norm}", hidden))]))
            if self.spec.standardizes:
                standardizing = (
                    reader.vector("v.std_bias", hidden),
                    reader.vector("v.std_scale", hidden),
                )
            projector = kernels.compile(self._projector())
        return_freed_memory()
        return _Programs(stages, standardizing, projector)

    def _embedding(self) -> Iterator[Record]:
        reader, kind, body = self._reader, self.spec.kind, self.spec.body
        hidden, features = body.hidden_size, 3 * self.spec.patch_size**2
        if kind == "direct":
            yield Normalize(reader.norm("v.patch_norm.1", features))
        matrix = reader.matrix("v.patch_embd", (hidden, features), biased=kind != "gemma4")
        yield Project(matrix, "x", "x")
        if kind == "direct":
            yield Normalize(reader.norm("v.patch_norm.2", hidden))
        axes = 1 if kind == "siglip" else 2
        table = reader.matrix("v.position_embd", (axes * body.positions, hidden))
        yield from (Embed(table, EMBEDDED, "positions"), Add(EMBEDDED))
        if axes == 2:
            yield from (Embed(table, EMBEDDED, "types"), Add(EMBEDDED))

    def _projector(self) -> Iterator[Record]:
        reader, hidden = self._reader, self.spec.body.hidden_size
        name, shape = "mm.input_projection", (self._width, hidden)
        if self.spec.kind == "siglip":  # llama.cpp's converter has added the 1
            gain = reader.vector("mm.soft_emb_norm.weight", hidden) + (0 if self._is_gguf else 1)
            matrix = reader.transposed(name, shape)
        else:
            gain, matrix = reader.ones(hidden), reader.matrix(name, shape)
        yield Normalize(Norm(gain, None, self.spec.epsilon, centered=False))
        yield Project(matrix, "x", "x")
