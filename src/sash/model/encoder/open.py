"""Puts an encoder on its device, and turns steps of texts into vectors."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from sash.checkpoint.interface import Checkpoint
from sash.errors import SashError
from sash.kernels.arrays import HostArray
from sash.kernels.interface import AnyKernels
from sash.model.encoder.head import Head, shortened
from sash.model.encoder.runner import EncoderRunner
from sash.model.encoder.spec import Encoded, HeadSpec
from sash.model.open import open_weights
from sash.model.spec import ModelSpec
from sash.system.machine import return_freed_memory

_LEAST_COST = 16  # of a text, since even the shortest takes a page


class OpenEncoder:
    """For one thread at a time. A step has up to `step_size` tokens, or else one longer text."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        head: HeadSpec,
        kernels: AnyKernels,
        dtype: str,
        step_size: int,
    ) -> None:
        self._tensors, reader = open_weights(checkpoint, spec, kernels, dtype)
        self.kernels, self.dtype, self.step_size = kernels, reader.dtype, step_size
        with self._tensors.reading(), kernels.loading():
            runner = EncoderRunner(spec, reader)
        self._parts: tuple[EncoderRunner, Head] | None
        self._parts = runner, Head(head, spec, checkpoint.tensor_files(), kernels)
        return_freed_memory()
        inputs = [f"{'8-bit' if reader.byte_inputs else self.dtype} inputs"]
        rounds = reader.byte_inputs or spec.is_stored_quantized
        self.spec = replace(spec, lossy=(*spec.lossy, *inputs)) if rounds else spec

    def cost(self, text: Encoded) -> int:
        """What it takes of a step."""
        return max(len(text.tokens), _LEAST_COST)

    def steps(self, texts: Iterable[Encoded]) -> Iterator[list[Encoded]]:
        step, room = list[Encoded](), self.step_size
        for text in texts:
            if step and self.cost(text) > room:
                yield step
                step, room = [], self.step_size
            step.append(text)
            room -= self.cost(text)
        yield step

    def vectors(self, texts: Sequence[Encoded]) -> HostArray:
        """Runs one step. A reranker's vectors have one element, the score."""
        runner, head = self._loaded()
        if not texts:
            return np.empty((0, head.size), np.float32)
        starts = [text.pooled_from for text in texts]
        wanted = max(starts) + 1 if head.spec.poolings == ("cls",) else None
        return head(runner(texts, wanted, head.spec.global_tokens), starts)

    def hidden_states(self, tokens: Sequence[int], global_tokens: Sequence[int]) -> HostArray:
        return self.finished(self._loaded()[0]([Encoded(tokens)], None, global_tokens)[0])

    def finished(self, vectors: HostArray, dimensions: int | None = None) -> HostArray:
        if not np.isfinite(vectors).all():
            raise SashError(
                f"a result is not finite: the weights are damaged, or overflow in {self.dtype}"
            )
        return shortened(vectors, dimensions)

    def digest(self) -> list[str]:
        """Of all that the vectors depend on. It reads the weight files again."""
        head = self._loaded()[1]
        weights = (tensors.digest for tensors in (self._tensors, *head.tensors))
        spec = self.spec
        settings = spec.layers, spec.norm, spec.activation, spec.lossy, head.spec
        return [*weights, *map(repr, settings), self.dtype, self.kernels.name]

    def close(self) -> None:
        self._parts = None
        gc.collect()
        self.kernels.release()
        return_freed_memory()

    def _loaded(self) -> tuple[EncoderRunner, Head]:
        if self._parts is None:
            raise SashError("this Encoder has been closed")
        return self._parts
