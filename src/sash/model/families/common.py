"""Helpers for the config keys and weight names that several families share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from sash.errors import SashError, shown
from sash.kernels.interface import MAX_HEAD_SIZE
from sash.kernels.program import Activation
from sash.model.config_keys import Config, OrNull
from sash.model.families import layer_types, rope_keys
from sash.model.families.family import Family
from sash.model.rope import Pairing, read_rotary
from sash.model.spec import LayerSpec, ModelSpec, NormSpec, Role, WeightNames

# What most rotary families share. Each adds its sizes, and whatever else it reads.
DEFAULTS: dict[str, object] = {
    "attention_bias": False,
    "head_dim": None,  # hidden_size / num_attention_heads
    "hidden_act": "silu",
    "num_key_value_heads": None,  # num_attention_heads
    "partial_rotary_factor": None,
    "rope_parameters": None,
    "rope_scaling": None,
    "rope_theta": 10_000.0,
    "sliding_window": None,
    "tie_word_embeddings": False,
}
HYBRID_DEFAULTS = DEFAULTS | {"layer_types": None}  # None leaves them to the family's rule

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
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation(config: Config, key: str) -> Activation:
    name = getattr(config, key)
    if name not in _ACTIVATIONS:
        raise SashError(f"{key}={name!r} is not supported; Sash has {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def head_size(config: Config) -> int:
    if config.head_dim:
        return checked_head_size(config.head_dim)
    size = config.hidden_size // config.num_attention_heads
    return checked_head_size(size, "hidden_size / num_attention_heads")


def checked_head_size(size: int, source: str = "head_dim") -> int:
    if not 1 <= size <= MAX_HEAD_SIZE:
        raise SashError(
            f"the head size is {shown(size)} ({source}); Sash runs 1 to {MAX_HEAD_SIZE}"
        )
    return size


def rotary_layers(
    config: Config,
    kinds: Sequence[str],
    scale: float | None = None,
    softcap: float | None = None,
    pairing: Pairing = "halves",
) -> tuple[LayerSpec, ...]:
    """Layers that differ only in their window and, if it is given by layer type, their RoPE."""
    windows, size = layer_types.windows(config, kinds), head_size(config)
    rotaries = {
        kind: read_rotary(rope_keys.parameters(config, kind), size, pairing) for kind in set(kinds)
    }
    return tuple(
        LayerSpec(
            window=window,
            heads=config.num_attention_heads,
            key_heads=config.num_key_value_heads or config.num_attention_heads,
            head_size=size,
            frequencies=rotaries[kind].frequencies,
            scale=(scale or size**-0.5) * rotaries[kind].attention_factor ** 2,
            softcap=softcap,
            mlp_size=config.intermediate_size,
            kv_source=index,
            feature_order=rotaries[kind].feature_order,
        )
        for index, (kind, window) in enumerate(zip(kinds, windows, strict=True))
    )


def with_rope_only_in(
    layers: Sequence[LayerSpec], rotary: Iterable[object]
) -> tuple[LayerSpec, ...]:
    """`rotary` has a true value for each layer that keeps its RoPE."""
    return tuple(
        layer if keeps else replace(layer, frequencies=(), scale=layer.head_size**-0.5)
        for layer, keeps in zip(layers, rotary, strict=True)
    )


def without_global_rope(layers: Sequence[LayerSpec]) -> tuple[LayerSpec, ...]:
    return with_rope_only_in(layers, (not layer.window.is_global for layer in layers))


def experts_beside(shared: str) -> dict[Role, str]:
    """The names of a router, of a module for each expert, and of the module `shared`."""
    return {
        "router": "mlp.gate",
        "expert_gate": "mlp.experts.{}.gate_proj",
        "expert_up": "mlp.experts.{}.up_proj",
        "expert_down": "mlp.experts.{}.down_proj",
        "shared_gate": f"{shared}.gate_proj",
        "shared_up": f"{shared}.up_proj",
        "shared_down": f"{shared}.down_proj",
    }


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
        positions=rope_keys.positions(config),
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


def multimodal(text: Family, towers: str, tied: bool = True) -> Family:
    """The family that has `text` as its `text_config`. The weights of `towers` are left unread."""

    def text_model(config: Config) -> ModelSpec:
        spec = text.read(config.text_config)
        names = replace(
            spec.names,
            bodies=("model.language_model.", "language_model.model.", "language_model."),
            heads=("lm_head", "language_model.lm_head"),
            ignored=rf"^(model\.)?({towers})\.|{spec.names.ignored}",
        )
        stated = config.tie_word_embeddings
        return replace(spec, names=names, tied=tied if stated is None else stated)

    defaults = {"text_config": {}, "tie_word_embeddings": OrNull(tied)}
    return Family(text_model, defaults, handles=text.handles)
