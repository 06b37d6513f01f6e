"""Gemma 4's assistants: a few layers that have queries only, and attend to the target's keys.

An input is a token's embedding in the target, beside the hidden state that led to that token. The
output is the next token, and a stand-in for the target's next hidden state. All tokens of a draft
attend from one position, that of the newest token, to the keys before it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sash.cache.sequence import PageTable
from sash.checkpoint.interface import Checkpoint
from sash.checkpoint.tensors import Tensors
from sash.errors import SashError
from sash.kernels.arrays import Array, HostArray
from sash.kernels.interface import Span
from sash.model.assistant_spec import AssistantSpec
from sash.model.load_layer import LayerLoader
from sash.model.runner import ModelRunner
from sash.model.weight_reader import WeightReader
from sash.paging import PAGE_SIZE

# From a normalised hidden state to some tokens, and their logits.
Head = Callable[[Array], tuple[HostArray, HostArray]]


class Prediction(NamedTuple):
    token: int
    probability: float
    hidden: Array


class Assistant:
    def __init__(
        self, spec: AssistantSpec, checkpoint: Checkpoint, target: ModelRunner, dtype: str
    ) -> None:
        self._spec, self._target, self._kernels = spec, target, target.decoder.kernels
        decoder, kernels, backbone = spec.decoder, self._kernels, target.decoder.spec.hidden_size
        hidden = decoder.hidden_size
        tensors = Tensors(checkpoint.tensor_files(), decoder.names.ignored)
        checkpoint.source.mark_complete()
        reader = WeightReader(decoder, tensors, kernels, dtype)
        with tensors.reading():
            self._project_in = kernels.linear(
                reader.matrix("pre_projection", (hidden, 2 * backbone))
            )
            self._project_out = kernels.linear(reader.matrix("post_projection", (backbone, hidden)))
            self._layers = [
                LayerLoader(decoder, index, f"model.layers.{index}.", reader).layer()
                for index in range(len(decoder.layers))
            ]
            self._add_normalized = kernels.norm_adder(reader.norm("model.norm", hidden))
            self._add_target_normalized = kernels.norm_adder(target.decoder.final_norm)
            self._head = _head(spec, reader)

    def first_hidden(self, target_row: Array) -> Array:
        """From the target's last layer to what `predict` takes."""
        arrays = self._kernels.arrays
        self._add_target_normalized(
            arrays.copy(target_row), hidden := arrays.zeros_like(target_row)
        )
        return hidden

    def predict(
        self, token: int, hidden: Array, position: int, tables: Sequence[PageTable]
    ) -> Prediction:
        kernels, arrays, target = self._kernels, self._kernels.arrays, self._target.decoder
        inputs = arrays.empty((2, target.spec.hidden_size), "float32")
        inputs[:1] = kernels.embed(target.embedding, arrays.integers([token]))
        inputs[:1] *= target.spec.embedding_scale
        inputs[1:] = hidden
        x, cache = self._project_in(inputs.reshape(1, -1)), self._target.cache
        for layer, spec, source in zip(
            self._layers, self._spec.decoder.layers, self._spec.target_layers, strict=True
        ):
            table = tables[cache.groups.of_layer[source]]
            # transformers lets it see one key more than the window, if that is still held.
            begin = max(position - 1 - spec.window.size, table.first * PAGE_SIZE)
            span = Span(position, 1, table.first, [page.slot for page in table.pages])
            bounds = arrays.integers([begin, position]).reshape(1, 2)
            batch = kernels.band([span], bounds, position - begin + 1, spec.frequencies)
            layer.add_attention(x, cache.layer_pages[source], batch)
            layer.add_feed_forward(x, x)
            x *= layer.gain
        self._add_normalized(x, normalized := arrays.zeros_like(x))
        tokens, logits = self._head(normalized)
        best = logits.argmax()
        with np.errstate(invalid="ignore"):
            probability = 1 / float(np.exp(logits - logits[best]).sum())
        return Prediction(int(tokens[best]), probability, self._project_out(normalized))


def _head(spec: AssistantSpec, reader: WeightReader) -> Head:
    kernels, to_host = reader.kernels, reader.kernels.arrays.to_host
    shape = spec.decoder.vocabulary, spec.decoder.hidden_size
    name = "lm_head" if "lm_head.weight" in reader.tensors else "model.embed_tokens"
    if name == "lm_head" and "model.embed_tokens.weight" in reader.tensors:
        reader.tensors.part("model.embed_tokens.weight", shape, slice(0))  # it has no use
    if not spec.clusters:
        project, everything = kernels.linear(reader.matrix(name, shape)), np.arange(shape[0])
        return lambda x: (everything, to_host(project(x))[0])

    ordering = reader.tensors.part("masked_embedding.token_ordering", shape[:1], slice(None))
    if ordering.dtype != np.int64 or ordering.min() < 0 or ordering.max() >= shape[0]:
        raise SashError("masked_embedding.token_ordering must hold token ids")
    members = ordering.reshape(spec.clusters, -1).copy()
    rank = kernels.linear(reader.matrix("masked_embedding.centroids", (spec.clusters, shape[1])))
    # A matrix for each cluster, so that a guess reads only the few that it searches.
    clusters = list(map(kernels.linear, reader.gathered(name, shape, members)))

    def search(x: Array) -> tuple[HostArray, HostArray]:
        chosen = kernels.arrays.top(rank(x)[0], spec.top_clusters).tolist()
        return members[chosen].ravel(), np.concatenate([to_host(clusters[c](x))[0] for c in chosen])

    return search
