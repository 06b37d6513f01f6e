"""Builds the decoder from a spec and a checkpoint."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from sash.kernels.interface import (
    AnyKernels,
    AttentionWeights,
    FeedForwardWeights,
    HeadWeights,
    KeyWeights,
    Norm,
    Scoring,
)
from sash.model.decoder import Decoder, Layer
from sash.model.spec import ModelSpec, Role


class Weights(Protocol):
    """Tensors by name, as a `Checkpoint` gives them."""

    def __contains__(self, name: str) -> bool: ...
    def vector(self, name: str, size: int) -> Tensor: ...
    def slabs(self, name: str, shape: tuple[int, int]) -> Iterator[Tensor]: ...


def load_decoder(
    spec: ModelSpec, checkpoint: Weights, kernels: AnyKernels, dtype: torch.dtype
) -> Decoder:
    return _Loader(spec, checkpoint, kernels, dtype).decoder()


class _Loader:
    def __init__(
        self, spec: ModelSpec, checkpoint: Weights, kernels: AnyKernels, dtype: torch.dtype
    ) -> None:
        self._spec = spec
        self._checkpoint = checkpoint
        self._kernels = kernels
        self._dtype = dtype
        bodies, final_norm = spec.names.bodies, spec.names.final_norm
        self._body = next((b for b in bodies if f"{b}{final_norm}.weight" in checkpoint), bodies[0])

    def decoder(self) -> Decoder:
        spec, names = self._spec, self._spec.names
        embedding, output = self._embedding_and_output()
        positions = None
        if names.positions is not None:
            positions = self._matrix(self._body + names.positions, spec.positions, spec.hidden_size)
        final_norm = self._norm(self._body + names.final_norm, spec.hidden_size)
        return Decoder(
            spec=spec,
            kernels=self._kernels,
            embedding=embedding,
            position_embedding=positions,
            layers=[self._layer(index) for index in range(len(spec.layers))],
            head=self._kernels.head(HeadWeights(final_norm, output, spec.logit_softcap)),
        )

    def _embedding_and_output(self) -> tuple[object, object]:
        """One matrix for both, if they are tied and the file does not hold two that differ."""
        spec, checkpoint = self._spec, self._checkpoint
        shape = (spec.vocabulary, spec.hidden_size)
        heads = spec.names.heads
        head = next((name for name in heads if f"{name}.weight" in checkpoint), heads[0])
        both = [self._body + spec.names.embedding, head]
        stored = [name for name in both if f"{name}.weight" in checkpoint]
        if spec.tied and (
            len(stored) == 1
            or all(map(torch.equal, *(checkpoint.slabs(f"{n}.weight", shape) for n in both)))
        ):
            shared = self._matrix(stored[0], *shape)
            return shared, shared
        return self._matrix(both[0], *shape), self._matrix(both[1], *shape)

    def _layer(self, index: int) -> Layer:
        layer, names, hidden = self._spec.layers[index], self._spec.names, self._spec.hidden_size
        prefix = self._body + names.layer.format(index)

        def matrix(role: Role, outputs: int, inputs: int) -> object:
            return self._matrix(prefix + names.roles[role], outputs, inputs, role in names.biased)

        def norm(role: Role, size: int) -> Norm | None:
            return self._norm(prefix + names.roles[role], size) if role in names.roles else None

        before = norm("before_attention", hidden)
        key_width, query_width = layer.key_heads * layer.head_size, layer.heads * layer.head_size
        store_keys = None
        if layer.keys_from == index:
            store_keys = self._kernels.key_writer(
                KeyWeights(
                    before=before,
                    key=matrix("key", key_width, hidden),
                    value=matrix("value", key_width, hidden),
                    per_head=norm("key_norm", layer.head_size),
                )
            )
        attention = AttentionWeights(
            before=before,
            query=matrix("query", query_width, hidden),
            per_head=norm("query_norm", layer.head_size),
            scoring=Scoring(layer.scale, layer.softcap),
            output=matrix("output", hidden, query_width),
            after=norm("after_attention", hidden),
        )
        feed_forward = FeedForwardWeights(
            before=norm("before_mlp", hidden),
            up=matrix("up", layer.mlp_size, hidden),
            gate=matrix("gate", layer.mlp_size, hidden) if "gate" in names.roles else None,
            activation=self._spec.activation,
            down=matrix("down", hidden, layer.mlp_size),
            after=norm("after_mlp", hidden),
        )
        return Layer(
            store_keys, self._kernels.attention(attention), self._kernels.feed_forward(feed_forward)
        )

    def _matrix(self, module: str, outputs: int, inputs: int, biased: bool = False) -> object:
        slabs = self._checkpoint.slabs(f"{module}.weight", (outputs, inputs))
        bias = self._checkpoint.vector(f"{module}.bias", outputs) if biased else None
        return self._kernels.matrix((outputs, inputs), self._dtype, slabs, bias)

    def _norm(self, module: str, size: int) -> Norm:
        spec = self._spec.norm
        gain = self._checkpoint.vector(f"{module}.weight", size) + spec.gain_offset
        bias = self._checkpoint.vector(f"{module}.bias", size) if spec.centered else None
        return Norm(gain, bias, spec.epsilon, spec.centered)
