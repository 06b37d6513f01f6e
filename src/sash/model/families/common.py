"""Config keys that several families spell alike."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from sash.errors import SashError, whole_number
from sash.kernels.interface import Activation
from sash.model.rope import rotary_frequencies
from sash.model.spec import LayerSpec, Role
from sash.window import Window

Config: TypeAlias = Any  # a transformers config, which holds the family's defaults

LOCAL, GLOBAL = "sliding_attention", "full_attention"

PROJECTIONS: Mapping[Role, str] = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
ATTENTION_ROLES: frozenset[Role] = frozenset({"query", "key", "value", "output"})

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation(config: Config, key: str) -> Activation:
    name = getattr(config, key)
    if name not in _ACTIVATIONS:
        raise SashError(f"{key}={name!r} is not supported; Sash has {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def rotary_layers(
    config: Config, layer_types: Sequence[str], scale: float, softcap: float | None = None
) -> tuple[LayerSpec, ...]:
    """Layers that differ only in their window and, if it is given by layer type, their RoPE."""
    if len(layer_types) != config.num_hidden_layers or not set(layer_types) <= {LOCAL, GLOBAL}:
        raise SashError(
            f"layer_types must be {LOCAL} or {GLOBAL} for each of {config.num_hidden_layers} "
            f"layers, not {layer_types}"
        )
    rope = config.rope_parameters
    frequencies = {
        kind: rotary_frequencies(rope.get(kind, rope), config.head_dim) for kind in set(layer_types)
    }
    size = getattr(config, "sliding_window", None)
    local = Window.of(None if size is None else whole_number("sliding_window", size, 1))
    return tuple(
        LayerSpec(
            window=local if kind == LOCAL else Window.of(None),
            heads=config.num_attention_heads,
            key_heads=config.num_key_value_heads,
            head_size=config.head_dim,
            frequencies=frequencies[kind],
            scale=scale,
            softcap=softcap,
            mlp_size=config.intermediate_size,
            keys_from=index,
        )
        for index, kind in enumerate(layer_types)
    )
