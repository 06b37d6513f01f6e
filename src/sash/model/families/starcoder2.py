"""StarCoder 2: LayerNorm, biases and an MLP without a gate."""

from sash.model.families import common
from sash.model.families.common import Config
from sash.model.spec import ModelSpec, NormSpec, Role


def starcoder2(config: Config) -> ModelSpec:
    matrices: dict[Role, str] = {**common.ATTENTION, "up": "mlp.c_fc", "down": "mlp.c_proj"}
    return common.decoder(
        config,
        common.rotary_layers(config, common.all_local(config)),
        {**matrices, **common.NORMS_BEFORE},
        matrices if config.use_bias else (),
        NormSpec(config.norm_epsilon, centered=True, biased=True),
    )
