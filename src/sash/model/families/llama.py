"""Llama; Mistral, which is Llama with a window; and Mixtral, which is Mistral with experts."""

from dataclasses import replace

from sash.checkpoint.interface import GLOBAL
from sash.errors import SashError
from sash.kernels.program import Routing
from sash.model.config_keys import Config, OrNull
from sash.model.families import common, layer_types
from sash.model.families.family import Family
from sash.model.spec import ExpertSpec, ModelSpec, Role

_LLAMA = common.DEFAULTS | {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "mlp_bias": False,
    "rms_norm_eps": 1e-6,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "layer_types": None,
    "sliding_window": OrNull(4096),
}
_MIXTRAL = _MISTRAL | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000.0,
    "sliding_window": None,
}


def llama(config: Config) -> ModelSpec:
    if config.sliding_window is not None:
        raise SashError(
            "the config key sliding_window is not supported for llama; "
            "set model_type to mistral to apply the window"
        )
    if not config.head_dim and config.hidden_size % config.num_attention_heads:
        raise SashError("hidden_size must be a multiple of num_attention_heads, or head_dim given")
    biased = [*common.attention_biases(config), *(common.MLP if config.mlp_bias else ())]
    layers = common.rotary_layers(config, [GLOBAL] * config.num_hidden_layers)
    return common.decoder(config, layers, common.LLAMA, biased)


def mistral(config: Config) -> ModelSpec:
    kinds = layer_types.listed_or(config, lambda _: True)
    return common.decoder(config, common.rotary_layers(config, kinds), common.LLAMA)


def ministral(config: Config) -> ModelSpec:
    """Without a window its layers are of the global type, and so take that type's RoPE."""
    kinds = layer_types.listed_or(config, lambda _: config.sliding_window is not None)
    return mistral(config | {"layer_types": kinds})


def mixtral(config: Config) -> ModelSpec:
    roles: dict[Role, str] = {
        **common.ATTENTION,
        "before_attention": "input_layernorm",
        "before_experts": "post_attention_layernorm",
        "router": "block_sparse_moe.gate",
        "expert_gate": "block_sparse_moe.experts.{}.w1",
        "expert_up": "block_sparse_moe.experts.{}.w3",
        "expert_down": "block_sparse_moe.experts.{}.w2",
    }
    layers = tuple(replace(layer, mlp_size=0) for layer in mistral(config).layers)
    experts = ExpertSpec(
        config.num_local_experts,
        Routing(config.num_experts_per_tok),
        config.intermediate_size,
        "separate",
    )
    return replace(common.decoder(config, layers, roles), experts=experts)


LLAMA = Family(llama, _LLAMA)
MISTRAL = Family(mistral, _MISTRAL)
MINISTRAL = Family(ministral, _MISTRAL)
MIXTRAL = Family(mixtral, _MIXTRAL, aliases={"num_local_experts": "num_experts"})
