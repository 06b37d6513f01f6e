"""gpt-oss: sinks, YaRN, and experts with biases, which are published in MXFP4."""

from dataclasses import replace

from sash.errors import SashError
from sash.kernels.program import Routing
from sash.model.config_keys import Config, OrNull
from sash.model.families import common, layer_types
from sash.model.families.family import Family
from sash.model.spec import ExpertSpec, ModelSpec, Role

_SWIGLU = {"swiglu_limit": 7, "swiglu_alpha": 1.702}  # the kernels have no others
_DEFAULTS = common.HYBRID_DEFAULTS | {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "sliding_window": OrNull(128),
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    **_SWIGLU,
}


def gpt_oss(config: Config) -> ModelSpec:
    for key, fixed in _SWIGLU.items():
        if getattr(config, key) != fixed:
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
    layers = common.rotary_layers(config, layer_types.periodic(config, 2))
    layers = tuple(replace(layer, mlp_size=0) for layer in layers)
    biased: list[Role] = ["router", "expert_gate", "expert_up", "expert_down"]
    spec = common.decoder(config, layers, roles, [*biased, *common.attention_biases(config)])
    experts = ExpertSpec(
        config.num_local_experts,
        Routing(config.num_experts_per_tok),
        config.intermediate_size,
        "interleaved",
        mxfp4=bool(config.unchecked("quantization_config")),
    )
    return replace(spec, activation="clamped_swiglu", experts=experts)


GPT_OSS = Family(
    gpt_oss, _DEFAULTS, aliases={"num_local_experts": "num_experts"}, handles=["mxfp4"]
)
