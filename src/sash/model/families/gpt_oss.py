"""gpt-oss: sinks, YaRN, and experts with biases, which are published in MXFP4."""

from dataclasses import replace

from sash.errors import SashError
from sash.model.families import common
from sash.model.families.common import Config
from sash.model.spec import ExpertSpec, ModelSpec, Role


def gpt_oss(config: Config) -> ModelSpec:
    for key, fixed in (("swiglu_limit", 7), ("swiglu_alpha", 1.702)):
        if getattr(config, key, fixed) != fixed:
            raise SashError(f"{key} must be {fixed}, not {getattr(config, key)}")
    roles: dict[Role, str] = {
        **common.ATTENTION,
        "sinks": "self_attn.sinks",
        "before_attention": "input_layernorm",
        "before_experts": "post_attention_layernorm",
        "router": "mlp.router",
        "expert_gate": "mlp.experts.gate_up_proj",
        "expert_up": "mlp.experts.gate_up_proj",
        "expert_down": "mlp.experts.down_proj",
    }
    layers = common.rotary_layers(config, config.layer_types)
    layers = tuple(replace(layer, mlp_size=0) for layer in layers)
    spec = common.decoder(config, layers, roles, ["router", *common.attention_biases(config)])
    experts = ExpertSpec(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        "interleaved",
        mxfp4=bool(getattr(config, "quantization_config", None)),
    )
    return replace(spec, activation="clamped_swiglu", experts=experts)
