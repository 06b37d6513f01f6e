"""The one decoder. The spec says what it computes, and a step says for which rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sash.kernels.arrays import Array
from sash.kernels.interface import AnyKernels, FeedForward, Norm, PlainLayer
from sash.model.spec import ModelSpec
from sash.model.step import Step

_MAX_STACKED_ROWS = 64  # Ctrl-C waits for a call to end


class Layer(NamedTuple):
    store_keys: Callable[[Array, Any, Any], None] | None  # None if it shares another layer's KV
    add_attention: Callable[[Array, Any, Any], None]
    add_feed_forward: Callable[[Array, Array], None]
    add_input: FeedForward | None  # mixes in the per-layer embedding (Gemma 4)
    gain: float


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    kernels: AnyKernels
    embedding: object
    add_normalized_embedding: Callable[[Array, Array], None] | None
    position_embedding: object | None
    layers: Sequence[Layer]
    final_norm: Norm  # which the head includes
    head: Callable[[Array], tuple[Array, Array]]
    # Maps (tokens, x) to per-layer embeddings of shape [rows, layers, size].
    layer_inputs: Callable[[Array, Array], Array] | None

    def forward(self, step: Step, layer_pages: Sequence[object]) -> Array | None:
        """Writes the step's KV, and returns the last layer's hidden states if any are needed.

        The cone narrows on the way up: each layer keeps only the rows that are its queries.
        """
        x = self.kernels.embed(self.embedding, step.tokens)
        if self.add_normalized_embedding:
            embedded, x = x, self.kernels.arrays.zeros_like(x)
            self.add_normalized_embedding(embedded, x)
        if self.spec.embedding_scale != 1:
            x *= self.spec.embedding_scale
        if self.position_embedding is not None:
            x += self.kernels.embed(self.position_embedding, step.positions)
        if step.batches and self._stack and len(x) <= _MAX_STACKED_ROWS:
            self._stack(x, layer_pages, step.batches)
            return x
        inputs = self.layer_inputs(step.tokens, x) if self.layer_inputs else None
        for index, (layer, pages, (writes, queries)) in enumerate(
            zip(self.layers, layer_pages, step.layers, strict=True)
        ):
            if layer.store_keys and writes:
                layer.store_keys(
                    x if writes.index is None else x[writes.index], pages, writes.batch
                )
            if queries is None:
                return None
            if queries.index is not None:
                x, inputs = x[queries.index], None if inputs is None else inputs[queries.index]
            source = self.kernels.arrays.copy(x) if self.spec.parallel else x
            layer.add_attention(x, pages, queries.batch)
            layer.add_feed_forward(source, x)
            if layer.add_input and inputs is not None:
                layer.add_input(x, x, inputs[:, index])
            if layer.gain != 1:
                x *= layer.gain
        return x

    @cached_property
    def _stack(self) -> Callable[[Array, Sequence[object], Sequence[object]], None] | None:
        if self.spec.parallel or any(layer.add_input or layer.gain != 1 for layer in self.layers):
            return None
        return self.kernels.stack([PlainLayer(*layer[:3]) for layer in self.layers])
