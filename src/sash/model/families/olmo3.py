"""OLMo 3: norms after each block and across the heads, and YaRN in global layers only."""

from sash.checkpoint.interface import GLOBAL, LOCAL
from sash.model.config_keys import Config, OrNull
from sash.model.families import common, layer_types, rope_keys
from sash.model.families.family import Family
from sash.model.spec import ModelSpec, NormSpec

_THETA = 500_000.0
_DEFAULTS = common.HYBRID_DEFAULTS | {
    "vocab_size": 50304,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": _THETA,
    "sliding_window": OrNull(4096),
}


def olmo3(config: Config) -> ModelSpec:
    rope = config.rope_parameters or {}
    if not rope.keys() & {LOCAL, GLOBAL}:
        # One block gives its theta to all layers, and the rest only to the global ones.
        # transformers would lose YaRN here, or the local layers' theta.
        base = {"rope_theta": rope.get("rope_theta", config.unchecked("rope_theta"))}
        blocks = {LOCAL: base, GLOBAL: {**base, **(config.rope_scaling or rope)}}
        config |= {"rope_parameters": blocks, "rope_scaling": None}
    config = rope_keys.scaled_in_global_layers(config, lambda: _THETA)
    return common.decoder(
        config,
        common.rotary_layers(config, layer_types.periodic(config, 4)),
        {**common.ATTENTION, **common.MLP, **common.QUERY_KEY_NORMS, **common.NORMS_AFTER},
        common.attention_biases(config),
        NormSpec(config.rms_norm_eps, across_heads=True),
    )


OLMO3 = Family(olmo3, _DEFAULTS)
