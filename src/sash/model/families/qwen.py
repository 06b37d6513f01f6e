"""Qwen 2 and Qwen 3. Their configs drop the window unless `use_sliding_window` is set."""

from sash.model.config_keys import Config, OrNull
from sash.model.families import common, layer_types
from sash.model.families.family import Family
from sash.model.spec import LayerSpec, ModelSpec

_DEFAULTS = common.HYBRID_DEFAULTS | {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 32768,
    "num_key_value_heads": OrNull(32),
    "rms_norm_eps": 1e-6,
    "use_sliding_window": False,
    "sliding_window": OrNull(4096),
    "max_window_layers": 28,
}


def qwen2(config: Config) -> ModelSpec:
    return common.decoder(config, _layers(config), common.LLAMA, ("query", "key", "value"))


def qwen3(config: Config) -> ModelSpec:
    roles = {**common.LLAMA, **common.QUERY_KEY_NORMS}
    return common.decoder(config, _layers(config), roles, common.attention_biases(config))


def _layers(config: Config) -> tuple[LayerSpec, ...]:
    if not config.use_sliding_window:
        config |= {"sliding_window": None}
    kinds = layer_types.listed_or(
        config, lambda i: config.sliding_window is not None and i >= config.max_window_layers
    )
    return common.rotary_layers(config, kinds)


QWEN2 = Family(qwen2, _DEFAULTS)
QWEN3 = Family(qwen3, _DEFAULTS | {"head_dim": 128})
