"""Llama; Mistral, which is Llama with a window; and Mixtral, which is Mistral with experts."""

from dataclasses import replace

from sash.errors import SashError
from sash.model.families import common
from sash.model.families.common import Config
from sash.model.spec import ExpertSpec, ModelSpec, Role


def llama(config: Config) -> ModelSpec:
    if getattr(config, "sliding_window", None) is not None:
        raise SashError(
            "the config key sliding_window is not supported for llama; "
            "set model_type to mistral to apply the window"
        )
    biased = [*common.attention_biases(config), *(common.MLP if config.mlp_bias else ())]
    layers = common.rotary_layers(config, [common.GLOBAL] * config.num_hidden_layers)
    return common.decoder(config, layers, common.LLAMA, biased)


def mistral(config: Config) -> ModelSpec:
    layer_types = getattr(config, "layer_types", None) or common.all_local(config)
    return common.decoder(config, common.rotary_layers(config, layer_types), common.LLAMA)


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
        config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, "separate"
    )
    return replace(common.decoder(config, layers, roles), experts=experts)
