"""Cohere 2: attention and MLP side by side after one norm, and no RoPE in global layers."""

from dataclasses import replace

from sash.errors import positive_number
from sash.model.families import common
from sash.model.families.common import Config
from sash.model.spec import ModelSpec, NormSpec


def cohere2(config: Config) -> ModelSpec:
    layers = common.rotary_layers(config, config.layer_types, pairing="neighbours")
    spec = common.decoder(
        config,
        common.without_global_rope(layers),
        {**common.LLAMA, "before_mlp": "input_layernorm"},
        common.attention_biases(config),
        NormSpec(config.layer_norm_eps, centered=True),
    )
    return replace(
        spec, parallel=True, logit_scale=positive_number("logit_scale", config.logit_scale)
    )
