"""Gemma 4's assistants: a few layers that have queries only, and attend to the target's keys.

An input is a token's embedding in the target, beside the hidden state that led to that token. The
output is the next token, and a stand-in for the target's next hidden state. All tokens of a draft
attend from one position, that of the newest token, to the keys before it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sash.checkpoint.interface import Checkpoint
from sash.checkpoint.tensors import Tensors
from sash.errors import SashError
from sash.kernels.arrays import Array, HostArray
from sash.kernels.interface import Span
from sash.kernels.paging import PAGE_SIZE, PageTable
from sash.kernels.program import Add, Copy, Embed, Project, Record, Scale, Zero
from sash.kernels.step import LayerWork, Selection, Step
from sash.model.assistant_spec import AssistantSpec
from sash.model.decoder import Decoder
from sash.model.layer import LayerLoader
from sash.model.runner import ModelRunner
from sash.model.weight_reader import WeightReader


class Prediction(NamedTuple):
    token: int
    probability: float
    hidden: Array


class Assistant:
    def __init__(
        self, spec: AssistantSpec, checkpoint: Checkpoint, target: ModelRunner, dtype: str
    ) -> None:
        self._spec, self._cache, self._kernels = spec, target.cache, target.kernels
        tensors = Tensors(checkpoint.tensor_files(), spec.decoder.names.ignored)
        checkpoint.source.mark_complete()
        reader = WeightReader(spec.decoder, tensors, self._kernels, dtype)
        with tensors.reading():
            head, self._members, self._clusters = _head(spec, reader)
            self._program = self._kernels.compile(_records(spec, reader, target.decoder, head))
        normalize = Add("x", "hidden", target.decoder.final_norm)
        self._normalize = self._kernels.compile([Copy(("row",), "x"), Zero("hidden"), normalize])

    def first_hidden(self, target_row: Array) -> Array:
        """Turns a row of the target's last layer into what `predict` takes."""
        return self._normalize(Step(), ["hidden"], row=target_row)[0]

    def predict(
        self, token: int, hidden: Array, position: int, tables: Sequence[PageTable]
    ) -> Prediction:
        arrays, layers = self._kernels.arrays, []
        for layer, source in zip(self._spec.decoder.layers, self._spec.target_layers, strict=True):
            table = tables[self._cache.groups.of_layer[source]]
            # transformers lets it see one key more than the window, if that is still held.
            begin = max(position - 1 - layer.window.size, table.first * PAGE_SIZE)
            span = Span(position, 1, table.first, [page.slot for page in table.pages])
            bounds = arrays.integers([begin, position]).reshape(1, 2)
            batch = self._kernels.band([span], bounds, position - begin + 1, layer.frequencies)
            layers.append(LayerWork(None, Selection(None, batch)))
        step = Step([token], [position], layers, self._cache.layer_pages)
        hidden, final, scores = self._program(step, ["hidden", "final", "scores"], hidden=hidden)
        if self._clusters:
            chosen = arrays.top(scores[0], self._spec.top_clusters).tolist()
            tokens = self._members[chosen].ravel()
            logits = np.concatenate([arrays.to_host(self._clusters[c](final))[0] for c in chosen])
        else:
            tokens, logits = self._members, arrays.to_host(scores)[0]
        best = logits.argmax()
        with np.errstate(invalid="ignore"):
            probability = 1 / float(np.exp(logits - logits[best]).sum())
        return Prediction(int(tokens[best]), probability, hidden)


def _records(
    spec: AssistantSpec, reader: WeightReader, target: Decoder, head: object
) -> Iterator[Record]:
    """From a token and `hidden` to the next `hidden`, and to the `scores` that `head` gives."""
    size, backbone = spec.decoder.hidden_size, target.spec.hidden_size
    yield from (Embed(target.embedding), Scale(target.spec.embedding_scale))
    yield Copy(("x", "hidden"), "x")
    yield Project(reader.matrix("pre_projection", (size, 2 * backbone)), "x", "x")
    for index, source in enumerate(spec.target_layers):
        yield from LayerLoader(spec.decoder, index, f"model.layers.{index}.", reader).records(
            source
        )
    yield from (Zero("final"), Add("x", "final", reader.norm("model.norm", size)))
    yield Project(reader.matrix("post_projection", (backbone, size)), "final", "hidden")
    yield Project(head, "final", "scores")


def _head(
    spec: AssistantSpec, reader: WeightReader
) -> tuple[object, HostArray, list[Callable[[Array], Array]]]:
    """The matrix that scores the tokens, or their clusters; the tokens of each of its outputs; and
    a projection for each cluster, so that a guess reads only the few that it searches."""
    shape = spec.decoder.vocabulary, spec.decoder.hidden_size
    name = "lm_head" if "lm_head.weight" in reader.tensors else "model.embed_tokens"
    if name == "lm_head" and "model.embed_tokens.weight" in reader.tensors:
        reader.tensors.part("model.embed_tokens.weight", shape, slice(0))  # it has no use
    if not spec.clusters:
        return reader.matrix(name, shape), np.arange(shape[0]), []

    ordering = reader.tensors.part("masked_embedding.token_ordering", shape[:1], slice(None))
    if ordering.dtype != np.int64 or ordering.min() < 0 or ordering.max() >= shape[0]:
        raise SashError("masked_embedding.token_ordering must hold token ids")
    members = ordering.reshape(spec.clusters, -1).copy()
    centroids = reader.matrix("masked_embedding.centroids", (spec.clusters, shape[1]))
    return (
        centroids,
        members,
        list(map(reader.kernels.linear, reader.gathered(name, shape, members))),
    )
