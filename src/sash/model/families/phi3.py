"""Phi-3: fused projections, and rotary positions that may cover only part of a head."""

from typing import Any

from sash.model.families import common
from sash.model.families.common import Config
from sash.model.spec import ModelSpec, Role


def respell(stored: dict[str, Any]) -> None:
    """Drops `auto_map` entries for remote code that predates Phi-3's support in transformers."""
    if isinstance(code := stored.get("auto_map"), dict):
        stored["auto_map"] = {
            key: name for key, name in code.items() if "modeling_phi3.Phi3" not in str(name)
        }


def phi3(config: Config) -> ModelSpec:
    roles: dict[Role, str] = {**common.LLAMA, "gate": "mlp.gate_up_proj", "up": "mlp.gate_up_proj"}
    for role in ("query", "key", "value"):
        roles[role] = "self_attn.qkv_proj"
    layers = common.rotary_layers(config, common.all_local(config), pairing="halves of a part")
    return common.decoder(config, layers, roles)
