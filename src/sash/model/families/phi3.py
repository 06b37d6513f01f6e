"""Phi-3: fused projections, and rotary positions that may cover only part of a head."""

from sash.errors import SashError, shown
from sash.model.config_keys import Config
from sash.model.families import common, layer_types, rope_keys
from sash.model.families.family import Family
from sash.model.spec import ModelSpec, Role

_DEFAULTS = common.DEFAULTS | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def phi3(config: Config) -> ModelSpec:
    rope = rope_keys.stated(config)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind in ("su", "yarn"):  # Phi-3's earlier names for it
        config |= {"rope_scaling": {"rope_type": "longrope"}}
    elif kind not in ("default", "longrope"):
        raise SashError(f"the rope_type {shown(kind)} is not supported for phi3")
    roles: dict[Role, str] = {**common.LLAMA, "gate": "mlp.gate_up_proj", "up": "mlp.gate_up_proj"}
    for role in ("query", "key", "value"):
        roles[role] = "self_attn.qkv_proj"
    layers = common.rotary_layers(config, layer_types.all_local(config), pairing="halves of a part")
    return common.decoder(config, layers, roles)


# Published configs name the remote code that predates Phi-3's support in transformers.
PHI3 = Family(phi3, _DEFAULTS, implements=["modeling_phi3.Phi3"])
