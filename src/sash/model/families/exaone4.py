"""EXAONE 4: norms after each block, and no RoPE in the global layers of a hybrid."""

from sash.model.config_keys import Config, OrNull
from sash.model.families import common, layer_types
from sash.model.families.family import Family
from sash.model.spec import ModelSpec

_DEFAULTS = common.HYBRID_DEFAULTS | {
    "vocab_size": 102_400,
    "hidden_size": 4096,
    "intermediate_size": 16384,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "num_key_value_heads": 32,
    "rms_norm_eps": 1e-5,
    "sliding_window": OrNull(4096),
    "sliding_window_pattern": 4,
}


def exaone4(config: Config) -> ModelSpec:
    layers = common.rotary_layers(config, layer_types.periodic(config))
    return common.decoder(
        config,
        layers if config.sliding_window is None else common.without_global_rope(layers),
        {**common.ATTENTION, **common.MLP, **common.QUERY_KEY_NORMS, **common.NORMS_AFTER},
    )


EXAONE4 = Family(exaone4, _DEFAULTS)
