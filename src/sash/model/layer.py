"""What a layer is made of, and in which order. No other file says so."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sash.kernels.arrays import Array
from sash.kernels.program import (
    Add,
    Attend,
    Copy,
    FeedForward,
    Mixture,
    Norm,
    Normalize,
    Project,
    Record,
    Scale,
    Scoring,
    StoreKeys,
    Zero,
)
from sash.model.spec import ExpertSpec, LayerInputs, ModelSpec, Role
from sash.model.weight_reader import WeightReader

LAYER_INPUTS = "layer_inputs"  # the buffer of Gemma 4's per-layer embeddings, side by side
EMBEDDED = "embedded"  # where there is no table for those, each layer projects this buffer


class LayerLoader:
    def __init__(self, spec: ModelSpec, index: int, body: str, reader: WeightReader) -> None:
        self._spec, self._index, self._layer_spec = spec, index, spec.layers[index]
        self._reader, self._kernels = reader, reader.kernels
        prefix = body + spec.names.layer.format(index)
        self._names = {role: prefix + name for role, name in spec.names.roles.items()}
        self._hidden, self._body = spec.hidden_size, body

    def records(self, foreign_keys: int | None = None) -> Iterator[Record]:
        """With `foreign_keys`, the layer stores no keys and reads those of that target layer."""
        source = "before_attention" if self._spec.parallel else "x"
        if self._spec.parallel:  # the MLP reads what the attention does
            yield Copy(("x",), source)
        before = self._norm("before_attention") if self._layer_spec.normalizes_input else None
        kv_source = self._layer_spec.kv_source
        if foreign_keys is None and kv_source == self._index:
            yield self._store_keys(before)
        attention = self._attend(before, kv_source if foreign_keys is None else foreign_keys)
        if self._spec.has_global_tokens:
            yield from self._global_attention(attention)
        yield attention
        yield from self._normalized_sum("attention_sum_norm")
        yield from self._feed_forward(source)
        yield from self._normalized_sum("mlp_sum_norm")
        if inputs := self._spec.layer_inputs:
            yield from self._input_mlp(inputs)
        if (gain := self._vector("output_gain", 1)) is not None and gain.item() != 1:
            yield Scale(gain.item())

    def _attend(self, before: Norm | None, kv_source: int) -> Attend:
        layer = self._layer_spec
        attention = Attend(
            before=before,
            query=self._heads("query", layer.feature_order),
            query_norm=self._head_norm("query_norm", layer.heads),
            scoring=Scoring(layer.scale, layer.softcap, self._vector("sinks", layer.heads)),
            output=self._matrix("output", self._hidden, layer.heads * layer.head_size),
            after=self._norm("after_attention"),
            growth=self._spec.query_growth,
            layer=self._index,
            kv_source=kv_source,
        )
        if gate := self._spec.attention_gate:
            width = layer.heads * (1 if gate.per_head else layer.head_size)
            matrix = self._matrix("attention_gate", width, self._hidden)
            attention = replace(attention, gate=matrix, gate_function=gate.function)
        return attention

    def _store_keys(self, before: Norm | None) -> StoreKeys:
        layer = self._layer_spec
        key = self._heads("key", layer.feature_order)
        return StoreKeys(
            before=before,
            key=key,
            value=key if layer.values_from_keys else self._heads("value"),
            key_norm=self._head_norm("key_norm", layer.key_heads),
            value_norm=self._reader.gainless_norm("value_norm", layer.head_size),
            layer=self._index,
        )

    def _global_attention(self, local: Attend) -> Iterator[Record]:
        """Longformer's global tokens attend by their own projections, as if in a further layer.

        The other rows see no key there. With the output's bias left to the local attention, they
        come to that unchanged.
        """
        size = self._layer_spec.heads * self._layer_spec.head_size
        layer = len(self._spec.layers) + self._index
        roles: tuple[Role, ...] = ("global_query", "global_key", "global_value")
        query, key, value = (self._matrix(role, size, self._hidden) for role in roles)
        output = self._reader.matrix(self._names["output"], (self._hidden, size))
        yield StoreKeys(None, key, value, None, layer=layer)
        yield replace(local, query=query, output=output, layer=layer, kv_source=layer)

    def _normalized_sum(self, role: Role) -> Iterator[Record]:
        if norm := self._norm(role):
            yield Normalize(norm)

    def _feed_forward(self, source: str) -> Iterator[Record]:
        """The MLP, the experts, or the sum of both."""
        if (experts := self._spec.experts) is None or self._layer_spec.dense:
            yield self._mlp("gate", "up", "down", source, "x")
        elif not self._layer_spec.mlp_size:
            yield self._mixture(experts, source, "x")
        else:
            yield Zero("both")
            if "shared_up" in self._names:
                yield self._mlp("shared_gate", "shared_up", "shared_down", source, "both")
            else:
                yield self._mlp("gate", "up", "down", source, "both")
            yield self._mixture(experts, source, "both")
            if (norm := self._norm("after_both")) is None and experts.averaged:
                yield Scale(0.5, "both")
            yield Add("both", "x", norm)

    def _mlp(self, gate: Role, up: Role, down: Role, source: str, into: str) -> FeedForward:
        size = self._layer_spec.mlp_size
        sizes = {gate: size, up: size}
        return FeedForward(
            before=self._norm("before_mlp"),
            up=self._stacked(up, sizes),
            gate=self._stacked(gate, sizes) if gate in self._names else None,
            activation=self._spec.activation,
            down=self._matrix(down, self._hidden, size),
            after=self._norm("after_mlp"),
            source=source,
            into=into,
        )

    def _mixture(self, spec: ExpertSpec, source: str, into: str) -> Mixture:
        roles: tuple[Role, ...] = ("expert_gate", "expert_up", "expert_down")
        names, experts = [self._names[role] for role in roles], []
        biased = "expert_down" in self._spec.names.biased
        for index in range(spec.count):
            gate, up, down = self._reader.expert(names, spec, index, biased)
            experts.append(FeedForward(None, up, gate, self._spec.activation, down, None))
        gains = self._vector("expert_gains", spec.count)
        if spec.gain != 1:
            gains = self._reader.ones(spec.count) * spec.gain
        before_router = before = self._norm("before_experts")
        if (gain := self._vector("router_gain", self._hidden)) is not None:
            before_router = Norm(gain * self._hidden**-0.5, None, self._spec.norm.epsilon, False)
        return Mixture(
            before_router=before_router,
            router=self._matrix("router", spec.count, self._hidden, plain=True),
            routing=spec.routing,
            gains=gains,
            before=before,
            experts=experts,
            after=self._norm("after_experts"),
            selection_bias=self._vector("selection_bias", spec.count),
            source=source,
            into=into,
        )

    def _input_mlp(self, inputs: LayerInputs) -> Iterator[Record]:
        """Mixes in this layer's part of the per-layer embeddings."""
        size, first = inputs.size, self._index * inputs.size
        if not inputs.table:
            shape, rows = (len(self._spec.layers) * size, self._hidden), range(first, first + size)
            projection = self._reader.matrix(self._body + inputs.projection, shape, rows=rows)
            yield Project(projection, EMBEDDED, LAYER_INPUTS)
            yield Normalize(
                layer_input_norm(self._spec, inputs, self._reader, self._body), LAYER_INPUTS
            )
        yield FeedForward(
            before=None,
            up=self._matrix("input_up", size, self._hidden),
            gate=None,
            activation=self._spec.activation,
            down=self._matrix("input_down", self._hidden, size),
            after=self._norm("after_input"),
            factors=(LAYER_INPUTS, first if inputs.table else 0),
        )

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
        options |= {"biased": role in self._spec.names.biased, "clamped": self._spec.names.clamped}
        return self._reader.matrix(self._names[role], (outputs, inputs), **options)

    def _head_norm(self, role: Role, heads: int) -> Norm | None:
        layer = self._layer_spec
        size = layer.head_size * (heads if self._spec.norm.across_heads else 1)
        if (norm := self._norm(role, size) or self._reader.gainless_norm(role, size)) is None:
            return None
        gain = norm.gain[list(layer.feature_order)] if layer.feature_order else norm.gain
        if layer.rotary_gain != 1:
            factors = np.where(layer.frequencies * 2, layer.rotary_gain, 1).astype(np.float32)
            gain = gain * self._kernels.arrays.from_host(factors)
        return replace(norm, gain=gain)

    def _norm(self, role: Role, size: int | None = None) -> Norm | None:
        if (name := self._names.get(role)) is None:
            return None
        norm, epsilon = self._reader.norm(name, size or self._hidden), self._spec.norm.epsilon_after
        is_after = role in ("after_attention", "after_mlp")
        return replace(norm, epsilon=epsilon) if is_after and epsilon is not None else norm

    def _vector(self, role: Role, size: int) -> Array | None:
        name = self._names.get(role)
        return self._reader.vector(name, size) if name else None


def layer_input_norm(
    spec: ModelSpec, inputs: LayerInputs, reader: WeightReader, body: str, gain: float = 1
) -> Norm:
    """The model scales the projection by `hidden_size**-0.5` before this norm. That is the same as
    multiplying the norm's epsilon by `hidden_size`."""
    norm = reader.norm(body + inputs.norm, inputs.size, gain)
    return replace(norm, epsilon=norm.epsilon * spec.hidden_size)
