"""Gemma 4's assistants: a few layers that have queries only, and attend to the target's keys.

An input is a token's embedding in the target, beside the hidden state that led to that token. The
output is the next token, and a stand-in for the target's next hidden state. All tokens of a draft
attend from one position, that of the newest token, to the keys before it.
"""

from collections.abc import Iterator, Sequence
from typing import cast

from sash.checkpoint.interface import Checkpoint
from sash.checkpoint.tensors import Tensors
from sash.kernels.arrays import Array
from sash.kernels.interface import Span
from sash.kernels.paging import PAGE_SIZE, PageTable
from sash.kernels.program import (
    HEAD_INPUT_AND_OUTPUTS,
    Copy,
    Embed,
    Head,
    Norm,
    Normalize,
    Project,
    Record,
    Scale,
)
from sash.kernels.step import LayerWork, Selection, Step
from sash.model.assistant_spec import AssistantSpec
from sash.model.decoder import Decoder
from sash.model.layer import LayerLoader
from sash.model.logits import Logits
from sash.model.runner import ModelRunner
from sash.model.weight_reader import WeightReader
from sash.window import Window


class Assistant:
    def __init__(
        self, spec: AssistantSpec, checkpoint: Checkpoint, target: ModelRunner, dtype: str
    ) -> None:
        self.spec, self._target, kernels = spec, target, target.kernels
        tensors = Tensors(checkpoint.tensor_files(), spec.decoder.names.ignored)
        checkpoint.source.mark_complete()
        reader = WeightReader(spec.decoder, tensors, kernels, dtype, kernels.quantizes)
        with tensors.reading():
            self.output = _head(spec, reader)
            self._program = kernels.compile(_records(spec, reader, target.decoder, self.output))
        self._head = kernels.compile([self.output])
        self._normalize = kernels.compile([Normalize(cast(Norm, target.decoder.output.before))])

    def first_hidden(self, target_row: Array) -> Array:
        """Turns a row of the target's last layer into what `predict` takes."""
        return self._normalize(Step(), ["x"], x=target_row)[0]

    def predict(
        self, token: int, hidden: Array, position: int, tables: Sequence[PageTable]
    ) -> list[Array]:
        """Returns the next `hidden`, and the input of its head."""
        kernels, cache, layers = self._target.kernels, self._target.cache, []
        for layer, source in zip(self.spec.decoder.layers, self.spec.target_layers, strict=True):
            table = tables[cache.groups.of_layer[source]]
            # transformers lets it see one key more than the window, if that is still held.
            begin = max(position - 1 - layer.window.size, table.first * PAGE_SIZE)
            span = Span(position, 1, table.first, [page.slot for page in table.pages])
            bounds = kernels.arrays.integers([begin, position]).reshape(1, 2)
            frequencies = self._target.decoder.spec.layers[source].frequencies  # as its keys have
            batch = kernels.band([span], bounds, Window(position - begin + 1), frequencies)
            layers.append(LayerWork(None, Selection(None, batch)))
        step = Step([token], [position], layers, cache.layer_pages)
        return self._program(step, ["hidden", "x"], hidden=hidden)

    def logits(self, x: Array) -> Logits:
        return Logits.of(self._target.kernels, *self._head(Step(), HEAD_INPUT_AND_OUTPUTS, x=x))


def _records(
    spec: AssistantSpec, reader: WeightReader, target: Decoder, head: Head
) -> Iterator[Record]:
    """From a token and `hidden` to the next `hidden`, and to the `x` that the head takes."""
    size, backbone, names = spec.decoder.hidden_size, target.spec.hidden_size, spec.decoder.names
    yield from (Embed(target.embedding), Scale(target.spec.embedding_scale))
    yield Copy(("x", "hidden"), "x")
    yield Project(reader.matrix(f"{spec.prefix}pre_projection", (size, 2 * backbone)), "x", "x")
    for index, source in enumerate(spec.target_layers):
        yield from LayerLoader(spec.decoder, index, names.bodies[0], reader).records(source)
    yield from (Copy(("x",), "final"), Normalize(cast(Norm, head.before), "final"))
    yield Project(
        reader.matrix(f"{spec.prefix}post_projection", (backbone, size)), "final", "hidden"
    )


def _head(spec: AssistantSpec, reader: WeightReader) -> Head:
    names, shape = spec.decoder.names, (spec.decoder.vocabulary, spec.decoder.hidden_size)
    both = names.heads[0], names.bodies[0] + names.embedding
    name, *unused = [name for name in both if f"{name}.weight" in reader.tensors] or both[1:]
    for other in unused:
        reader.tensors.part(f"{other}.weight", shape, slice(0))
    norm = reader.norm(names.bodies[0] + names.final_norm, shape[1])
    return Head(norm, reader.matrix(name, shape), None)
