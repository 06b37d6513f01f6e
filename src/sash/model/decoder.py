"""Builds a decoder's program from its spec and its weights: embedding, layers and head."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sash.checkpoint.tensors import Tensors
from sash.errors import SashError
from sash.kernels.arrays import Array
from sash.kernels.interface import AnyKernels
from sash.kernels.program import (
    Add,
    Copy,
    Embed,
    Head,
    Insert,
    Normalize,
    Program,
    Project,
    Record,
    Scale,
)
from sash.kernels.step import Step
from sash.model.layer import EMBEDDED, LAYER_INPUTS, LayerLoader, layer_input_norm
from sash.model.spec import LayerInputs, ModelSpec
from sash.model.weight_reader import WeightReader, Weights
from sash.system.machine import return_freed_memory


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    kernels: AnyKernels
    program: Program  # from tokens to `x` and the logits
    head: Program  # its last record alone, from `x` to the logits
    # Drafters use these two.
    embedding: object
    output: Head


def load_decoder(spec: ModelSpec, reader: WeightReader) -> Decoder:
    names, kernels, tensors = spec.names, reader.kernels, reader.tensors
    spec = _with_divided_frequencies(spec, tensors)
    present = (body for body in names.bodies if f"{body}{names.final_norm}.weight" in tensors)
    body = next(present, names.bodies[0])
    embedding, output = _embedding_and_output(spec, tensors, reader, body)
    final_norm = reader.norm(
        body + names.final_norm, spec.hidden_size, spec.logit_scale, spec.norm.final_gain_offset
    )
    head = Head(final_norm, output, spec.logit_softcap)

    look_up, per_layer_records = None, list[Record]()
    if per_layer := spec.layer_inputs:
        table = body + per_layer.table, (spec.vocabulary, len(spec.layers) * per_layer.size)
        # It is half of the weights, and a token reads one row. Only a GPU must hold it.
        if kernels.quantizes and isinstance(tensors, Tensors):
            look_up = reader.lookup(tensors, *table)
        else:
            per_layer_records.append(Embed(reader.matrix(*table), LAYER_INPUTS))
        per_layer_records += _layer_inputs(spec, per_layer, reader, body)

    def records() -> Iterator[Record]:
        yield from embedding_records(spec, reader, body, embedding)
        yield Insert()
        yield from per_layer_records
        for index in range(len(spec.layers)):
            yield from LayerLoader(spec, index, body, reader).records()
            return_freed_memory()  # or loading gpt-oss-20b leaves 5 GB of freed buffers resident
        yield head

    program = kernels.compile(records())
    program = _with_layer_inputs(program, look_up) if look_up else program
    return Decoder(spec, kernels, program, kernels.compile([head]), embedding, head)


def _with_layer_inputs(program: Program, look_up: Callable[[Sequence[int]], Array]) -> Program:
    def run(step: Step, wanted: Sequence[str], /, **given: Array) -> list[Array]:
        return program(step, wanted, **given, **{LAYER_INPUTS: look_up(step.tokens)})

    return run


def embedding_records(
    spec: ModelSpec, reader: WeightReader, body: str, table: object
) -> Iterator[Record]:
    """All that comes before the first layer. Encoders start in the same way."""
    names, hidden = spec.names, spec.hidden_size
    yield Embed(table)
    if norm := reader.gainless_norm("embedding", hidden):
        yield Normalize(norm)
    if spec.embedding_scale != 1:
        yield Scale(spec.embedding_scale)
    if names.token_types and spec.encoder:
        shape = spec.encoder.token_types, hidden
        types = reader.matrix(body + names.token_types, shape, plain=True)
        yield from (Embed(types, EMBEDDED, "types"), Add(EMBEDDED))
    if names.positions:
        positions = reader.matrix(body + names.positions, (spec.positions, hidden), plain=True)
        yield from (Embed(positions, EMBEDDED, "positions"), Add(EMBEDDED))
    if names.embedding_norm:
        yield Normalize(reader.norm(body + names.embedding_norm, hidden))
    if spec.layer_inputs and not spec.layer_inputs.table:
        yield Copy(("x",), EMBEDDED)


def _layer_inputs(
    spec: ModelSpec, per_layer: LayerInputs, reader: WeightReader, body: str
) -> Iterator[Record]:
    """Gemma 4's per-layer embeddings: to the rows of a second table it adds a projection of `x`."""
    width = len(spec.layers) * per_layer.size
    yield Scale((per_layer.size / 2) ** 0.5, LAYER_INPUTS)
    yield Project(
        reader.matrix(body + per_layer.projection, (width, spec.hidden_size)), "x", "projected"
    )
    yield Add("projected", LAYER_INPUTS, layer_input_norm(spec, per_layer, reader, body, 0.5**0.5))


def _with_divided_frequencies(spec: ModelSpec, tensors: Weights) -> ModelSpec:
    if spec.names.frequency_divisors is None:
        return spec
    (name, indices), layers = spec.names.frequency_divisors, list(spec.layers)
    for index in indices:
        frequencies = layers[index].frequencies
        divisors = tensors.vector(name, len(frequencies))
        if not (divisors > 0).all():
            raise SashError(f"{name} must hold positive numbers")
        layers[index] = replace(layers[index], frequencies=tuple((frequencies / divisors).tolist()))
    return replace(spec, layers=tuple(layers))


def _embedding_and_output(
    spec: ModelSpec, tensors: Weights, reader: WeightReader, body: str
) -> tuple[object, object]:
    """The embedding and the LM head: one matrix if they are tied, unless the stored ones differ."""
    shape, heads = (spec.vocabulary, spec.hidden_size), spec.names.heads
    head = next((name for name in heads if f"{name}.weight" in tensors), heads[0])
    both = [body + spec.names.embedding, head]
    stored = [name for name in both if f"{name}.weight" in tensors]
    if spec.tied and (
        len(stored) == 1 or all(map(np.array_equal, *(reader.slabs(name, shape) for name in both)))
    ):
        shared = reader.matrix(stored[0], shape)
        return shared, shared
    return reader.matrix(both[0], shape), reader.matrix(both[1], shape)
