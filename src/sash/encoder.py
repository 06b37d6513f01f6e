"""`sash.Encoder`: embeddings, reranking and hidden states."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sash.checkpoint.open import open_checkpoint
from sash.engine.config import EngineConfig
from sash.engine.encoder.loading import open_encoder
from sash.engine.inputs import Prompt
from sash.errors import SashError, whole_number
from sash.kernels.devices import choose_device, engine_kernels
from sash.model.encoder.spec import Encoded

Floats = NDArray[np.float32]
Progress = Callable[[int, int], None]  # takes the texts done so far, and in all
_Encode = Callable[[Iterable[tuple[str, Prompt]]], Iterator[Encoded]]


class Encoder:
    """A model that reads a text both ways. Any number of threads may share it.

    A text is a string or a list of token ids. docs/encoders.md has the details.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        dtype: str = "auto",
        quantize: str | None = None,
        threads: int | None = None,
        device: str = "auto",
        *,
        chunk_size: int | None = None,
    ) -> None:
        config = EngineConfig(
            model,
            revision=revision,
            dtype=dtype,
            quantize=quantize,
            threads=threads,
            device=device,
            chunk_size=chunk_size,
        )
        kernels = engine_kernels(choose_device(device), config.threads)
        engine = self.engine = open_encoder(config, open_checkpoint(model, revision), kernels)
        self._model, self._inputs, self._lock = engine.model, engine.inputs, threading.Lock()
        self.spec, self.tokenizer = engine.spec, engine.inputs.tokenizer
        self.dtype, self.device = self._model.dtype, self._model.kernels.arrays.device
        self.size, self.max_tokens = self._inputs.size, self._inputs.max_tokens

    def close(self) -> None:
        """Gives back the model's memory and threads. Any later call is refused."""
        with self._lock:
            self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def embed(
        self,
        texts: Iterable[Prompt],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        progress: Progress | None = None,
        *,
        names: Sequence[str] | None = None,
    ) -> Floats:
        """A vector for each text, `[texts, size]`. `names` are what an error calls them."""
        dimensions = self._inputs.dimensions(dimensions)
        return self._vectors(
            lambda named: self._inputs.to_embed(named, prompt_name, truncate),
            _listed(texts, "text"),
            lambda index: names[index] if names else f"text {index}",
            dimensions,
            progress,
        )

    def rerank(self, query: Prompt, documents: Iterable[Prompt], truncate: bool = False) -> Floats:
        """A score for each document, in their order. A higher one is more relevant."""
        return self._vectors(
            lambda named: self._inputs.to_rerank(query, named, truncate),
            _listed(documents, "document"),
            "document {}".format,
        )[:, 0]

    def hidden_states(self, text: Prompt, global_tokens: Iterable[int] | None = None) -> Floats:
        """The last layer's rows, `[tokens, hidden]`. `global_tokens` are Longformer's positions."""
        tokens = self._inputs.whole(text)
        given = _listed(() if global_tokens is None else global_tokens, "position")
        positions = {whole_number("a global token", at, 0, len(tokens) - 1) for at in given}
        if positions and not self.spec.has_global_tokens:
            raise SashError("global_tokens are for Longformer, and this model has none")
        with self._lock:
            return self._model.hidden_states(tokens, sorted(positions))

    def _vectors(
        self,
        encode: _Encode,
        texts: Sequence[Prompt],
        name: Callable[[int], str],
        dimensions: int | None = None,
        progress: Progress | None = None,
    ) -> Floats:
        """No tokens are kept, so that memory does not grow with the number of texts."""
        # A long job must not fail near its end. A token has a byte at least, so only long texts
        # can be too long, and those are tokenized twice.
        shortest = self.max_tokens // 4
        risky = (
            (name(index), text)
            for index, text in enumerate(texts)
            if not isinstance(text, str) or len(text) > shortest
        )
        deque(encode(risky), maxlen=0)
        out, done = np.empty((len(texts), dimensions or self.size), np.float32), 0
        for step in self._model.steps(encode((name(i), text) for i, text in enumerate(texts))):
            with self._lock:
                vectors = self._model.vectors(step)
            out[done : (done := done + len(step))] = self._model.finished(vectors, dimensions)
            if progress:
                progress(done, len(texts))
        return out


def _listed[T](items: Iterable[T], noun: str) -> Sequence[T]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise SashError(f"give a list of {noun}s; for one, use a list of one")
    return items if isinstance(items, list) else list(items)
