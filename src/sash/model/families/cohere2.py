"""Cohere 2: attention and MLP side by side after one norm, and no RoPE in global layers."""

from dataclasses import replace

from sash.model.config_keys import Config, OrNull
from sash.model.families import common, layer_types
from sash.model.families.family import Family
from sash.model.spec import ModelSpec, NormSpec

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


COHERE2 = Family(cohere2, _DEFAULTS)
