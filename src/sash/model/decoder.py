"""Builds a decoder's program from its spec and its weights: embedding, layers and head."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sash.checkpoint.tensors import Tensors
from sash.errors import SashError
from sash.kernels.arrays import Array
from sash.kernels.interface import AnyKernels
from sash.kernels.program import Add, Embed, Head, Program, Project, Record, Scale, Zero
from sash.kernels.step import Step
from sash.model.layer import LAYER_INPUTS, LayerLoader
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
        yield from _embed(spec, reader, body, embedding)
        yield from per_layer_records
        for index in range(len(spec.layers)):
            yield from LayerLoader(spec, index, body + names.layer.format(index), reader).records()
            return_freed_memory()  # or loading gpt-oss-20b leaves 5 GB of freed buffers resident
        yield head

    program = kernels.compile(records())
    program = _with_layer_inputs(program, look_up) if look_up else program
    return Decoder(spec, kernels, program, kernels.compile([head]), embedding, head)


def _with_layer_inputs(program: Program, look_up: Callable[[Sequence[int]], Array]) -> Program:
    def run(step: Step, wanted: Sequence[str], /, **given: Array) -> list[Array]:
        return program(step, wanted, **given, **{LAYER_INPUTS: look_up(step.tokens)})

    return run


def _embed(spec: ModelSpec, reader: WeightReader, body: str, table: object) -> Iterator[Record]:
    if norm := reader.gainless_norm("embedding", spec.hidden_size):
        yield from (Embed(table, "embedded"), Zero("x", "embedded"), Add("embedded", "x", norm))
    else:
        yield Embed(table)
    if spec.embedding_scale != 1:
        yield Scale(spec.embedding_scale)
    if (name := spec.names.positions) is not None:
        positions = reader.matrix(body + name, (spec.positions, spec.hidden_size), plain=True)
        yield from (Embed(positions, "embedded", by_position=True), Add("embedded"))


def _layer_inputs(
    spec: ModelSpec, per_layer: LayerInputs, reader: WeightReader, body: str
) -> Iterator[Record]:
    """Gemma 4's per-layer embeddings: to the rows of a second table it adds a projection of `x`."""
    width = len(spec.layers) * per_layer.size
    yield Scale((per_layer.size / 2) ** 0.5, LAYER_INPUTS)
    yield Project(
        reader.matrix(body + per_layer.projection, (width, spec.hidden_size)), "x", "projected"
    )
    # The model scales the projection by hidden_size**-0.5 before the norm. That is the same as
    # multiplying the norm's epsilon by hidden_size.
    norm = reader.norm(body + per_layer.norm, per_layer.size, 0.5**0.5)
    yield Add("projected", LAYER_INPUTS, replace(norm, epsilon=norm.epsilon * spec.hidden_size))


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
