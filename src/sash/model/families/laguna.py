"""Laguna: gated attention, head counts by layer, and sigmoid-routed experts beside a shared one."""

from dataclasses import replace

from sash.checkpoint.interface import GLOBAL, LOCAL
from sash.errors import SashError, shown, whole_number
from sash.kernels.program import Routing
from sash.model.config_keys import Config
from sash.model.families import common, layer_types, rope_keys
from sash.model.families.family import Family
from sash.model.rope import Rotary, read_rotary
from sash.model.spec import MAX_SIZE, AttentionGate, ExpertSpec, LayerSpec, ModelSpec, Role

_ROLES: dict[Role, str] = {
    **common.LLAMA,
    **common.QUERY_KEY_NORMS,
    **common.experts_beside("mlp.shared_expert"),
    "attention_gate": "self_attn.g_proj",
    "before_experts": "post_attention_layernorm",
    "selection_bias": "mlp.experts.e_score_correction_bias",
}
_DEFAULTS = common.HYBRID_DEFAULTS | {
    "vocab_size": 100_352,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 40,
    "num_attention_heads": 48,
    "num_attention_heads_per_layer": None,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mlp_layer_types": None,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "moe_routed_scaling_factor": 1.0,
    "moe_router_logit_softcapping": 0.0,
    "rms_norm_eps": 1e-6,
    "sliding_window": 512,
    "rope_parameters": {
        LOCAL: {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
        GLOBAL: {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
    },
}


def laguna(config: Config) -> ModelSpec:
    gating = config.stored.get("gating", True)
    if gating not in (True, "per-head", "per-element"):
        raise SashError(f"gating must be true, per-head or per-element, not {shown(gating)}")
    cap = config.moe_router_logit_softcapping or None
    experts = ExpertSpec(
        config.num_experts,
        Routing(config.num_experts_per_tok, sigmoid=True, softcap=cap),
        config.moe_intermediate_size,
        "separate",
        gain=config.moe_routed_scaling_factor,
    )
    spec = common.decoder(config, _layers(config), _ROLES, common.attention_biases(config))
    gate = AttentionGate("softplus", per_head=gating != "per-element")
    return replace(spec, experts=experts, attention_gate=gate)


def _layers(config: Config) -> tuple[LayerSpec, ...]:
    kinds, size = layer_types.listed_or(config, lambda _: False), common.head_size(config)
    rotaries = {kind: _rotary(config, kind, size) for kind in set(kinds)}
    heads = config.num_attention_heads_per_layer or [config.num_attention_heads] * len(kinds)
    if len(heads) != len(kinds):
        raise SashError(f"num_attention_heads_per_layer must have {len(kinds)} entries")
    windows, dense = layer_types.windows(config, kinds), layer_types.dense_layers(config, 1)
    shared_size = config.shared_expert_intermediate_size
    return tuple(
        LayerSpec(
            window=windows[index],
            heads=whole_number("num_attention_heads_per_layer", heads[index], 1, MAX_SIZE),
            key_heads=config.num_key_value_heads,
            head_size=size,
            frequencies=rotaries[kind].frequencies,
            scale=size**-0.5,
            softcap=None,
            mlp_size=config.intermediate_size if dense[index] else shared_size,
            kv_source=index,
            feature_order=rotaries[kind].feature_order,
            rotary_gain=rotaries[kind].attention_factor,
            dense=dense[index],
        )
        for index, kind in enumerate(kinds)
    )


def _rotary(config: Config, kind: str, size: int) -> Rotary:
    block = rope_keys.block(rope_keys.stated(config), kind)
    # transformers would take the top level's only if some layer type scales its RoPE.
    if config.partial_rotary_factor not in (None, 1) and "partial_rotary_factor" not in block:
        raise SashError(f"partial_rotary_factor must be given in rope_parameters, for {kind}")
    return read_rotary(block, size, "halves of a part")


LAGUNA = Family(laguna, _DEFAULTS, implements=["modeling_laguna.Laguna"])
