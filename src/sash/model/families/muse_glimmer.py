"""Muse Glimmer's text model: gated attention, norms without gains, and no RoPE in some layers."""

from dataclasses import replace

from sash.errors import SashError, shown
from sash.model.config_keys import Config, OrNull
from sash.model.families import common, layer_types
from sash.model.families.family import Family
from sash.model.spec import AttentionGate, ModelSpec, NormSpec

_DEFAULTS = common.HYBRID_DEFAULTS | {
    "vocab_size": 202_048,
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 52,
    "num_attention_heads": 32,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "final_logit_softcapping": 20.0,
    "hidden_activation": "silu",
    "layer_rope_theta": None,
    "output_multiplier": 0.19611613513818404,
    "post_norm_eps": 1e-8,
    "qk_scale_factor": 3.87,
    "rms_norm_eps": 1e-5,
    "sliding_window": OrNull(2048),
}


def muse_glimmer_text(config: Config) -> ModelSpec:
    count = config.num_hidden_layers
    usual = [(count - 1 - index) % 4 != 0 for index in range(count)]  # local, and with RoPE
    # Despite its name, transformers takes each entry only as a switch.
    rotary = usual if config.layer_rope_theta is None else config.layer_rope_theta
    if len(rotary) != count or not all(isinstance(theta, int | float) for theta in rotary):
        raise SashError(f"layer_rope_theta must be {count} numbers, not {shown(rotary)}")
    layers = common.rotary_layers(config, layer_types.listed_or(config, usual.__getitem__))
    layers = tuple(
        replace(layer, scale=layer.scale * config.qk_scale_factor)
        for layer in common.with_rope_only_in(layers, rotary)
    )
    norm = NormSpec(
        config.rms_norm_eps,
        gain_offset=1.0,
        final_gain_offset=0.0,
        epsilon_after=config.post_norm_eps,
        gainless=frozenset({"embedding", "query_norm", "key_norm"}),
    )
    roles = {**common.LLAMA, **common.NORMS_AROUND}
    roles["attention_gate"] = "self_attn.gate_proj"
    biased = common.attention_biases(config)
    return replace(
        common.decoder(config, layers, roles, biased, norm, "hidden_activation"),
        attention_gate=AttentionGate("sigmoid", per_head=False),
        logit_scale=config.output_multiplier,
        logit_softcap=config.final_logit_softcapping,
    )


MUSE_GLIMMER = common.multimodal(
    Family(muse_glimmer_text, _DEFAULTS),
    "vision_tower|vision_adapter|vision_projection",
    tied=False,
)
