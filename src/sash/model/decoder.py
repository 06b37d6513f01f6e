"""The one decoder. The spec says what it computes, and a step says for which rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from sash.kernels.arrays import Array
from sash.kernels.interface import AnyKernels, FeedForward, Norm, PlainLayer
from sash.model.spec import ModelSpec
from sash.model.step import Step

Stack = Callable[[Array, Sequence[object], Sequence[object]], None]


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
    _stacks: dict[int, Stack | None] = field(default_factory=dict, init=False)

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
        inputs = self.layer_inputs(step.tokens, x) if self.layer_inputs else None
        done, count = 0, len(step.batches)
        if count and len(x) <= self.kernels.max_stacked_rows and (stack := self.stack(count)):
            stack(x, layer_pages[:count], step.batches)
            done = count
        if done == len(self.layers):
            return x
        layers = enumerate(zip(self.layers, layer_pages, step.layers, strict=True))
        for index, (layer, pages, (writes, queries)) in islice(layers, done, None):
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

    def stack(self, count: int) -> Stack | None:
        """One call for the lowest `count` layers, if they are plain and the path has one."""
        if count not in self._stacks:
            layers = self.layers[:count]
            plain = not (self.spec.parallel or any(x.add_input or x.gain != 1 for x in layers))
            operations = [PlainLayer(*layer[:3]) for layer in layers]
            self._stacks[count] = self.kernels.stack(operations) if plain else None
        return self._stacks[count]
