"""EXAONE 4: norms after each block, and no RoPE in the global layers of a hybrid."""

from sash.model.families import common
from sash.model.families.common import Config
from sash.model.spec import ModelSpec


def exaone4(config: Config) -> ModelSpec:
    layers = common.rotary_layers(config, config.layer_types)
    return common.decoder(
        config,
        layers if config.sliding_window is None else common.without_global_rope(layers),
        {**common.ATTENTION, **common.MLP, **common.QUERY_KEY_NORMS, **common.NORMS_AFTER},
    )
