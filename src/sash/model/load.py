"""Builds the decoder from a spec and a checkpoint."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sash.errors import SashError
from sash.kernels.arrays import Array
from sash.kernels.interface import (
    AnyKernels,
    HeadWeights,
)
from sash.machine import return_freed_memory
from sash.model.decoder import Decoder
from sash.model.load_layer import LayerLoader
from sash.model.spec import LayerInputs, ModelSpec
from sash.model.weight_reader import WeightReader, Weights


def load_decoder(spec: ModelSpec, reader: WeightReader) -> Decoder:
    names, hidden, kernels, checkpoint = (
        spec.names,
        spec.hidden_size,
        reader.kernels,
        reader.tensors,
    )
    spec = _with_divided_frequencies(spec, checkpoint)
    present = (body for body in names.bodies if f"{body}{names.final_norm}.weight" in checkpoint)
    body = next(present, names.bodies[0])
    embedding, output = _embedding_and_output(spec, checkpoint, reader, body)
    positions = None
    if names.positions is not None:
        positions = reader.matrix(body + names.positions, (spec.positions, hidden), plain=True)
    final_norm = reader.norm(
        body + names.final_norm, hidden, spec.logit_scale, spec.norm.final_gain_offset
    )
    embedding_norm = reader.gainless_norm("embedding", hidden)
    layers = []
    for index in range(len(spec.layers)):
        prefix = body + names.layer.format(index)
        layers.append(LayerLoader(spec, index, prefix, reader).layer())
        return_freed_memory()  # otherwise loading gpt-oss-20b leaves 5 GB of freed buffers resident
    inputs = spec.layer_inputs
    return Decoder(
        spec=spec,
        kernels=kernels,
        embedding=embedding,
        add_normalized_embedding=kernels.norm_adder(embedding_norm) if embedding_norm else None,
        position_embedding=positions,
        layers=layers,
        final_norm=final_norm,
        head=kernels.head(HeadWeights(final_norm, output, spec.logit_softcap)),
        layer_inputs=_layer_inputs(spec, inputs, reader, kernels, body) if inputs else None,
    )


def _with_divided_frequencies(spec: ModelSpec, checkpoint: Weights) -> ModelSpec:
    if spec.names.frequency_divisors is None:
        return spec
    (name, indices), layers = spec.names.frequency_divisors, list(spec.layers)
    for index in indices:
        frequencies = layers[index].frequencies
        divisors = checkpoint.vector(name, len(frequencies))
        if not (divisors > 0).all():
            raise SashError(f"{name} must hold positive numbers")
        layers[index] = replace(layers[index], frequencies=tuple((frequencies / divisors).tolist()))
    return replace(spec, layers=tuple(layers))


def _embedding_and_output(
    spec: ModelSpec, checkpoint: Weights, reader: WeightReader, body: str
) -> tuple[object, object]:
    """The embedding and the LM head: one matrix if they are tied, unless the stored ones differ."""
    shape, heads = (spec.vocabulary, spec.hidden_size), spec.names.heads
    head = next((name for name in heads if f"{name}.weight" in checkpoint), heads[0])
    both = [body + spec.names.embedding, head]
    stored = [name for name in both if f"{name}.weight" in checkpoint]
    if spec.tied and (
        len(stored) == 1 or all(map(np.array_equal, *(reader.slabs(name, shape) for name in both)))
    ):
        shared = reader.matrix(stored[0], shape)
        return shared, shared
    return reader.matrix(both[0], shape), reader.matrix(both[1], shape)


def _layer_inputs(
    spec: ModelSpec, per_layer: LayerInputs, reader: WeightReader, kernels: AnyKernels, body: str
) -> Callable[[Array, Array], Array]:
    width = len(spec.layers) * per_layer.size
    table = reader.matrix(body + per_layer.table, (spec.vocabulary, width))
    project = kernels.linear(reader.matrix(body + per_layer.projection, (width, spec.hidden_size)))
    # The model scales the projection by hidden_size**-0.5 before the norm. That is the same as
    # multiplying the norm's epsilon by hidden_size.
    norm = reader.norm(body + per_layer.norm, per_layer.size, 0.5**0.5)
    add = kernels.norm_adder(replace(norm, epsilon=norm.epsilon * spec.hidden_size))

    def run(tokens: Array, x: Array) -> Array:
        inputs = kernels.embed(table, tokens)
        inputs *= (per_layer.size / 2) ** 0.5
        add(project(x).reshape(-1, per_layer.size), inputs.reshape(-1, per_layer.size))
        return inputs.reshape(len(x), -1, per_layer.size)

    return run
