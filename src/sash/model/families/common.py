"""Helpers for the config keys and weight names that several families share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from sash.errors import SashError, positive_number, whole_number
from sash.kernels.interface import MAX_HEAD_SIZE, Activation
from sash.model.rope import Pairing, read_rotary, scaled_positions
from sash.model.spec import LayerSpec, ModelSpec, NormSpec, Role, WeightNames
from sash.window import Window

Config: TypeAlias = Any  # a transformers config, which holds the family's defaults

LOCAL, GLOBAL = "sliding_attention", "full_attention"

ATTENTION: Mapping[Role, str] = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
}
MLP: Mapping[Role, str] = {"gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"}
QUERY_KEY_NORMS: Mapping[Role, str] = {
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
}
NORMS_BEFORE: Mapping[Role, str] = {
    "before_attention": "input_layernorm",
    "before_mlp": "post_attention_layernorm",
}
NORMS_AFTER: Mapping[Role, str] = {
    "after_attention": "post_attention_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}
NORMS_AROUND: Mapping[Role, str] = {
    **NORMS_BEFORE,
    **NORMS_AFTER,
    "before_mlp": "pre_feedforward_layernorm",
}
LLAMA: Mapping[Role, str] = {**ATTENTION, **MLP, **NORMS_BEFORE}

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


def head_size(config: Config) -> int:
    size = int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)
    return checked_head_size(size)


def checked_head_size(size: int) -> int:
    if not 1 <= size <= MAX_HEAD_SIZE:
        raise SashError(f"the head size is {size}; Sash runs 1 to {MAX_HEAD_SIZE}")
    return size


def all_local(config: Config) -> list[str]:
    """The layer types of a family that applies its sliding window, if any, to every layer."""
    return [LOCAL] * config.num_hidden_layers


def read_softcap(config: Config, key: str) -> float | None:
    value = getattr(config, key)
    return None if value is None else positive_number(key, value)


def windows(config: Config, layer_types: Sequence[str]) -> list[Window]:
    if len(layer_types) != config.num_hidden_layers or not set(layer_types) <= {LOCAL, GLOBAL}:
        raise SashError(
            f"layer_types must be {LOCAL} or {GLOBAL} for each of {config.num_hidden_layers} "
            f"layers, not {layer_types}"
        )
    size = getattr(config, "sliding_window", None)
    local = Window.of(None if size is None else whole_number("sliding_window", size, 1))
    return [local if kind == LOCAL else Window.of(None) for kind in layer_types]


def rotary_layers(
    config: Config,
    layer_types: Sequence[str],
    scale: float | None = None,
    softcap: float | None = None,
    pairing: Pairing = "halves",
) -> tuple[LayerSpec, ...]:
    """Layers that differ only in their window and, if it is given by layer type, their RoPE."""
    layer_windows = windows(config, layer_types)
    rope, size = config.rope_parameters, head_size(config)
    rotaries = {kind: read_rotary(rope.get(kind, rope), size, pairing) for kind in set(layer_types)}
    return tuple(
        LayerSpec(
            window=window,
            heads=config.num_attention_heads,
            key_heads=config.num_key_value_heads,
            head_size=size,
            frequencies=rotaries[kind].frequencies,
            scale=(scale or size**-0.5) * rotaries[kind].attention_factor ** 2,
            softcap=softcap,
            mlp_size=config.intermediate_size,
            kv_source=index,
            feature_order=rotaries[kind].feature_order,
        )
        for index, (kind, window) in enumerate(zip(layer_types, layer_windows, strict=True))
    )


def without_global_rope(layers: Sequence[LayerSpec]) -> tuple[LayerSpec, ...]:
    return tuple(
        replace(layer, frequencies=(), scale=layer.head_size**-0.5)
        if layer.window.is_global
        else layer
        for layer in layers
    )


def decoder(
    config: Config,
    layers: tuple[LayerSpec, ...],
    roles: Mapping[Role, str],
    biased: Iterable[Role] = (),
    norm: NormSpec | None = None,
    activation_key: str = "hidden_act",
) -> ModelSpec:
    """Builds a spec that uses Llama's weight names for everything outside the layers."""
    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden_size=config.hidden_size,
        positions=max(config.max_position_embeddings, scaled_positions(config.rope_parameters)),
        layers=layers,
        norm=norm or NormSpec(config.rms_norm_eps),
        activation=activation(config, activation_key),
        tied=config.tie_word_embeddings,
        names=WeightNames(
            bodies=("model.", ""),
            embedding="embed_tokens",
            final_norm="norm",
            layer="layers.{}.",
            roles=roles,
            biased=frozenset(biased),
        ),
    )


def attention_biases(config: Config) -> Iterable[Role]:
    return ATTENTION if config.attention_bias else ()


def multimodal_text_model(spec: ModelSpec, config: Config, towers: str) -> ModelSpec:
    """The text model of a multimodal checkpoint, whose other `towers` are left unread."""
    names = replace(
        spec.names,
        bodies=("model.language_model.", "language_model.model."),
        heads=("lm_head", "language_model.lm_head"),
        ignored=rf"^(model\.)?({towers})\.|{spec.names.ignored}",
    )
    return replace(spec, names=names, tied=config.tie_word_embeddings is not False)
