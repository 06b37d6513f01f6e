"""Cohere 2: attention and MLP side by side after one norm, and no RoPE in global layers.

Cohere 2 MoE has experts in place of most MLPs.
"""

from dataclasses import replace

from sash.errors import SashError
from sash.kernels.program import Routing
from sash.model.config_keys import Config, OrNull
from sash.model.families import common, layer_types
from sash.model.families.family import Family
from sash.model.spec import ExpertSpec, ModelSpec, NormSpec, Role

_DEFAULTS = common.HYBRID_DEFAULTS | {
    "vocab_size": 256_000,
    "hidden_size": 8192,
    "intermediate_size": 22528,
    "num_hidden_layers": 40,
    "num_attention_heads": 64,
    "max_position_embeddings": 8192,
    "layer_norm_eps": 1e-5,
    "logit_scale": 0.0625,
    "sliding_window": OrNull(4096),
    "sliding_window_pattern": 4,
    "tie_word_embeddings": True,
}
_MOE = _DEFAULTS | {
    "head_dim": 128,
    "rms_norm_eps": None,  # LayerNorm, unless it is given
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "expert_selection_fn": "softmax",
    "norm_topk_prob": True,
    "num_shared_experts": 0,
    "shared_expert_combination_strategy": "average",
    "mlp_layer_types": None,
    "first_k_dense_replace": 0,
    "prefix_dense_intermediate_size": None,
    "prefix_dense_sliding_window_pattern": 1,
}


def cohere2(config: Config) -> ModelSpec:
    layers = common.rotary_layers(config, layer_types.periodic(config), pairing="neighbours")
    spec = common.decoder(
        config,
        common.without_global_rope(layers),
        {**common.LLAMA, "before_mlp": "input_layernorm"},
        common.attention_biases(config),
        NormSpec(config.layer_norm_eps, centered=True),
    )
    return replace(spec, parallel=True, logit_scale=config.logit_scale)


def cohere2_moe(config: Config) -> ModelSpec:
    leading, leading_period = (
        config.first_k_dense_replace,
        config.prefix_dense_sliding_window_pattern,
    )

    def is_local(index: int) -> bool:
        if index < leading:
            return bool((index + 1) % leading_period)
        return bool((index + 1 - leading) % config.sliding_window_pattern)

    kinds, dense = (
        layer_types.listed_or(config, is_local),
        layer_types.dense_layers(config, leading),
    )
    size = config.intermediate_size
    dense_size = config.prefix_dense_intermediate_size or size
    layers = [
        replace(
            layer, dense=plain, mlp_size=dense_size if plain else size * config.num_shared_experts
        )
        for layer, plain in zip(
            common.rotary_layers(config, kinds, pairing="neighbours"), dense, strict=True
        )
    ]
    rotary = (
        not layer.window.is_global or (layer.dense and leading_period == 1) for layer in layers
    )
    roles: dict[Role, str] = {**common.LLAMA, **common.experts_beside("mlp.shared_experts")}
    roles |= {"before_mlp": "input_layernorm", "before_experts": "input_layernorm"}
    rms = config.rms_norm_eps
    norm = NormSpec(config.layer_norm_eps, centered=True) if rms is None else NormSpec(rms)
    biased = common.attention_biases(config)
    spec = common.decoder(config, common.with_rope_only_in(layers, rotary), roles, biased, norm)
    return replace(spec, parallel=True, logit_scale=config.logit_scale, experts=_experts(config))


def _experts(config: Config) -> ExpertSpec:
    def is_first(key: str, first: str, second: str) -> bool:
        if (value := getattr(config, key)) not in (first, second):
            raise SashError(f"{key} must be {first} or {second}, not {value!r}")
        return bool(value == first)

    sigmoid = is_first("expert_selection_fn", "sigmoid", "softmax")
    routing = Routing(config.num_experts_per_tok, sigmoid, config.norm_topk_prob or not sigmoid)
    averaged = is_first("shared_expert_combination_strategy", "average", "sum")
    return ExpertSpec(
        config.num_experts, routing, config.intermediate_size, "separate", averaged=averaged
    )


COHERE2 = Family(cohere2, _DEFAULTS)
COHERE2_MOE = Family(cohere2_moe, _MOE)
