"""Builds the decoder from a spec and a checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sash.kernels.arrays import Array
from sash.kernels.interface import (
    AnyKernels,
    AttentionWeights,
    FeedForward,
    FeedForwardWeights,
    HeadWeights,
    KeyWeights,
    MixtureWeights,
    Norm,
    Scoring,
)
from sash.machine import return_freed_memory
from sash.model.decoder import Decoder, Layer
from sash.model.spec import ExpertSpec, LayerInputs, ModelSpec, Role
from sash.model.weight_reader import WeightReader, Weights


def load_decoder(spec: ModelSpec, checkpoint: Weights, kernels: AnyKernels, dtype: str) -> Decoder:
    names, hidden = spec.names, spec.hidden_size
    reader = WeightReader(spec, checkpoint, kernels, dtype)
    present = (body for body in names.bodies if f"{body}{names.final_norm}.weight" in checkpoint)
    body = next(present, names.bodies[0])
    embedding, output = _embedding_and_output(spec, checkpoint, reader, body)
    positions = None
    if names.positions is not None:
        positions = reader.matrix(body + names.positions, (spec.positions, hidden), plain=True)
    final_norm = reader.norm(body + names.final_norm, hidden, spec.logit_scale)
    layers = []
    for index in range(len(spec.layers)):
        prefix = body + names.layer.format(index)
        layers.append(_LayerLoader(spec, index, prefix, reader, kernels).layer())
        return_freed_memory()  # otherwise loading gpt-oss-20b leaves 5 GB of freed buffers resident
    inputs = spec.layer_inputs
    return Decoder(
        spec=spec,
        kernels=kernels,
        embedding=embedding,
        position_embedding=positions,
        layers=layers,
        head=kernels.head(HeadWeights(final_norm, output, spec.logit_softcap)),
        layer_inputs=_layer_inputs(spec, inputs, reader, kernels, body) if inputs else None,
    )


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


class _LayerLoader:
    def __init__(
        self,
        spec: ModelSpec,
        index: int,
        prefix: str,
        reader: WeightReader,
        kernels: AnyKernels,
    ) -> None:
        self._spec, self._index, self._layer_spec = spec, index, spec.layers[index]
        self._reader, self._kernels = reader, kernels
        self._names = {role: prefix + name for role, name in spec.names.roles.items()}
        self._hidden = spec.hidden_size

    def layer(self) -> Layer:
        layer = self._layer_spec
        before, gain = self._norm("before_attention"), self._vector("output_gain", 1)
        attention = AttentionWeights(
            before=before,
            query=self._heads("query", layer.feature_order),
            query_norm=self._head_norm("query_norm", layer.heads),
            scoring=Scoring(layer.scale, layer.softcap, self._vector("sinks", layer.heads)),
            output=self._matrix("output", self._hidden, layer.heads * layer.head_size),
            after=self._norm("after_attention"),
        )
        return Layer(
            store_keys=self._key_writer(before) if layer.kv_source == self._index else None,
            add_attention=self._kernels.attention(attention),
            add_feed_forward=self._feed_forward(),
            add_input=self._input_mlp(),
            gain=1.0 if gain is None else gain.item(),
        )

    def _key_writer(self, before: Norm | None) -> Callable[[Array, Any, Any], None]:
        layer, norm = self._layer_spec, self._spec.norm
        key = self._heads("key", layer.feature_order)
        ones = self._kernels.arrays.from_host(np.ones(layer.head_size, np.float32))
        weights = KeyWeights(
            before=before,
            key=key,
            value=key if layer.values_from_keys else self._heads("value"),
            key_norm=self._head_norm("key_norm", layer.key_heads),
            value_norm=Norm(ones, None, norm.epsilon, False) if norm.of_values else None,
        )
        return self._kernels.key_writer(weights)

    def _feed_forward(self) -> Callable[[Array, Array], None]:
        """The MLP, the experts, or the normalised sum of both."""
        if not self._spec.experts:
            return self._mlp()
        add_experts = self._mixture(self._spec.experts)
        if (norm := self._norm("after_both")) is None:
            return add_experts
        add_mlp, add_sum = self._mlp(), self._kernels.norm_adder(norm)
        arrays = self._kernels.arrays

        def add_both(x: Array, into: Array) -> None:
            add_mlp(x, both := arrays.zeros_like(x))
            add_experts(x, both)
            add_sum(both, into)

        return add_both

    def _mlp(self) -> FeedForward:
        size = self._layer_spec.mlp_size
        sizes: dict[Role, int] = {"gate": size, "up": size}
        weights = FeedForwardWeights(
            before=self._norm("before_mlp"),
            up=self._stacked("up", sizes),
            gate=self._stacked("gate", sizes) if "gate" in self._names else None,
            activation=self._spec.activation,
            down=self._matrix("down", self._hidden, size),
            after=self._norm("after_mlp"),
        )
        return self._kernels.feed_forward(weights)

    def _mixture(self, spec: ExpertSpec) -> Callable[[Array, Array], None]:
        roles: tuple[Role, ...] = ("expert_gate", "expert_up", "expert_down")
        names, experts = [self._names[role] for role in roles], []
        for index in range(spec.count):
            gate, up, down = self._reader.expert(names, spec, index)
            experts.append(FeedForwardWeights(None, up, gate, self._spec.activation, down, None))
        before_router = before = self._norm("before_experts")
        if (gain := self._vector("router_gain", self._hidden)) is not None:
            before_router = Norm(gain * self._hidden**-0.5, None, self._spec.norm.epsilon, False)
        weights = MixtureWeights(
            before_router=before_router,
            router=self._matrix("router", spec.count, self._hidden, plain=True),
            top=spec.top,
            gains=self._vector("expert_gains", spec.count),
            before=before,
            experts=experts,
            after=self._norm("after_experts"),
        )
        return self._kernels.mixture(weights)

    def _input_mlp(self) -> FeedForward | None:
        if (inputs := self._spec.layer_inputs) is None:
            return None
        up = self._matrix("input_up", inputs.size, self._hidden)
        down, after = (
            self._matrix("input_down", self._hidden, inputs.size),
            self._norm("after_input"),
        )
        weights = FeedForwardWeights(None, up, None, self._spec.activation, down, after)
        return self._kernels.feed_forward(weights)

    def _heads(self, role: Role, order: Sequence[int] = ()) -> object:
        layer = self._layer_spec
        queries, keys = layer.heads * layer.head_size, layer.key_heads * layer.head_size
        return self._stacked(role, {"query": queries, "key": keys, "value": keys}, order)

    def _stacked(self, role: Role, sizes: dict[Role, int], order: Sequence[int] = ()) -> object:
        """The rows for `role`, of a tensor that may be fused with the other roles in `sizes`."""
        sharing = [other for other in sizes if self._names.get(other) == self._names[role]]
        start = sum(sizes[other] for other in sharing[: sharing.index(role)])
        rows, outputs = range(start, start + sizes[role]), sum(sizes[other] for other in sharing)
        return self._matrix(role, outputs, self._hidden, rows=rows, order=order)

    def _matrix(self, role: Role, outputs: int, inputs: int, **options: Any) -> object:
        biased = role in self._spec.names.biased
        return self._reader.matrix(self._names[role], (outputs, inputs), biased=biased, **options)

    def _head_norm(self, role: Role, heads: int) -> Norm | None:
        return self._norm(
            role, self._layer_spec.head_size * (heads if self._spec.norm.across_heads else 1)
        )

    def _norm(self, role: Role, size: int | None = None) -> Norm | None:
        name = self._names.get(role)
        return self._reader.norm(name, size or self._hidden) if name else None

    def _vector(self, role: Role, size: int) -> Array | None:
        name = self._names.get(role)
        return self._reader.vector(name, size) if name else None
