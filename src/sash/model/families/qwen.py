"""Qwen 2 and Qwen 3. Their configs drop the window unless `use_sliding_window` is set."""

from sash.model.families import common
from sash.model.families.common import Config
from sash.model.spec import ModelSpec


def qwen2(config: Config) -> ModelSpec:
    layers = common.rotary_layers(config, config.layer_types)
    return common.decoder(config, layers, common.LLAMA, ("query", "key", "value"))


def qwen3(config: Config) -> ModelSpec:
    layers = common.rotary_layers(config, config.layer_types)
    roles = {**common.LLAMA, **common.QUERY_KEY_NORMS}
    return common.decoder(config, layers, roles, common.attention_biases(config))
