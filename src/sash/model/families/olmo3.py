"""OLMo 3: norms after each block and across the heads, and YaRN in global layers only."""

from typing import Any

from sash.model.families import common
from sash.model.families.common import Config
from sash.model.spec import ModelSpec, NormSpec


def respell(stored: dict[str, Any]) -> None:
    """Splits flat RoPE parameters by layer type.

    Otherwise transformers would lose YaRN, or the local layers' `rope_theta`.
    """
    rope = stored.get("rope_parameters") or {}
    if isinstance(rope, dict) and not rope.keys() & {common.LOCAL, common.GLOBAL}:
        base = {"rope_theta": rope.get("rope_theta", stored.pop("rope_theta", 500_000.0))}
        scaling = stored.pop("rope_scaling", None) or rope
        stored["rope_parameters"] = {common.LOCAL: base, common.GLOBAL: base | scaling}


def olmo3(config: Config) -> ModelSpec:
    return common.decoder(
        config,
        common.rotary_layers(config, config.layer_types),
        {**common.ATTENTION, **common.MLP, **common.QUERY_KEY_NORMS, **common.NORMS_AFTER},
        common.attention_biases(config),
        NormSpec(config.rms_norm_eps, across_heads=True),
    )
