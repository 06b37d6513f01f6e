"""Gemma 4's text models, alone or inside their multimodal wrappers."""

from collections.abc import Mapping
from dataclasses import replace

from sash.checkpoint.interface import GLOBAL, LOCAL
from sash.errors import SashError, shown, whole_number
from sash.kernels.program import Routing
from sash.model.config_keys import Config
from sash.model.families import common, layer_types, rope_keys
from sash.model.families.family import Family
from sash.model.rope import read_rotary
from sash.model.spec import ExpertSpec, LayerInputs, LayerSpec, ModelSpec, NormSpec, Role

_EXPERTS: dict[Role, str] = {
    "router": "router.proj",
    "router_gain": "router.scale",
    "expert_gains": "router.per_expert_scale",
    "before_experts": "pre_feedforward_layernorm_2",
    "expert_gate": "experts.gate_up_proj",
    "expert_up": "experts.gate_up_proj",
    "expert_down": "experts.down_proj",
    "after_mlp": "post_feedforward_layernorm_1",
    "after_experts": "post_feedforward_layernorm_2",
    "after_both": "post_feedforward_layernorm",
}
INPUT_ROLES: dict[Role, str] = {
    "input_up": "per_layer_input_gate",
    "input_down": "per_layer_projection",
    "after_input": "post_per_layer_input_norm",
}
_DEFAULTS = common.HYBRID_DEFAULTS | {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": None,
    "per_layer_config": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
    "enable_moe_block": False,
    "num_experts": None,
    "top_k_experts": None,
    "moe_intermediate_size": None,
    "final_logit_softcapping": None,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "rope_parameters": {
        LOCAL: {"rope_theta": 1e4},
        GLOBAL: {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25},
    },
}


def gemma4_text(config: Config) -> ModelSpec:
    bidirectional = config.unchecked("use_bidirectional_attention")
    if bidirectional not in (None, False, "vision"):  # "vision" concerns only images
        raise SashError(
            f"the config key use_bidirectional_attention={shown(bidirectional)} is not supported"
        )
    roles: dict[Role, str] = {**common.LLAMA, **common.NORMS_AROUND, **common.QUERY_KEY_NORMS}
    roles["output_gain"] = "layer_scalar"
    experts, inputs = None, None
    if config.enable_moe_block:
        roles |= _EXPERTS
        keys = ("num_experts", "top_k_experts", "moe_intermediate_size")
        count, top, size = (whole_number(key, getattr(config, key), 1) for key in keys)
        experts = ExpertSpec(count, Routing(top), size, "stacked")
    if size := config.hidden_size_per_layer_input:
        if config.vocab_size_per_layer_input != config.vocab_size:
            raise SashError("vocab_size_per_layer_input must equal vocab_size")
        roles |= INPUT_ROLES
        names = "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"
        inputs = LayerInputs(size, *names)

    layers, norm = (
        _layers(config),
        NormSpec(config.rms_norm_eps, gainless=frozenset({"value_norm"})),
    )
    biased = common.attention_biases(config)
    spec = common.decoder(config, layers, roles, biased, norm, "hidden_activation")
    # Published checkpoints have unused key and value weights in the layers that share KV.
    shared_layers = "|".join(str(i) for i, layer in enumerate(layers) if layer.kv_source != i)
    unused = rf"layers\.({shared_layers})\.self_attn\.[kv]_(proj|norm)\.|{spec.names.ignored}"
    return replace(
        spec,
        names=replace(spec.names, ignored=unused),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        experts=experts,
        layer_inputs=inputs,
    )


def _layers(config: Config) -> tuple[LayerSpec, ...]:
    # transformers makes the last layer global, whatever the config says.
    kinds, layers = [*layer_types.periodic(config, 6)[:-1], GLOBAL], []
    first_shared = len(kinds) - config.num_kv_shared_layers
    kv_source = {kind: index for index, kind in enumerate(kinds[: max(0, first_shared)])}
    if kv_source.keys() != set(kinds):
        raise SashError("num_kv_shared_layers leaves a type of layer with no keys to read")
    windows, layer_configs = layer_types.windows(config, kinds), _layer_configs(config, kinds)
    both_ways = config.unchecked("use_bidirectional_attention") == "vision"
    for index, (kind, layer_config) in enumerate(zip(kinds, layer_configs, strict=True)):
        size, shares_kv = common.checked_head_size(layer_config.head_dim), index >= first_shared
        # Its blocks are complete, and take nothing from the top level.
        rotary = read_rotary(rope_keys.block(rope_keys.stated(config), kind), size)
        layers.append(
            LayerSpec(
                window=windows[index],
                heads=config.num_attention_heads,
                key_heads=layer_config.num_key_value_heads,
                head_size=size,
                frequencies=rotary.frequencies,
                scale=rotary.attention_factor**2,
                softcap=None,
                mlp_size=config.intermediate_size
                * (2 if shares_kv and config.use_double_wide_mlp else 1),
                kv_source=kv_source[kind] if shares_kv else index,
                values_from_keys=config.attention_k_eq_v and kind == GLOBAL,
                sees_blocks=both_ways and kind == LOCAL,
            )
        )
    return tuple(layers)


def _layer_configs(config: Config, kinds: list[str]) -> list[Config]:
    """`per_layer_config` changes keys by layer index. Older configs have keys for global layers."""
    if "per_layer_config" not in config.stored:
        changes = {"head_dim": common.checked_head_size(config.global_head_dim, "global_head_dim")}
        if config.attention_k_eq_v and config.num_global_key_value_heads:
            changes["num_key_value_heads"] = config.num_global_key_value_heads
        return [config | changes if kind == GLOBAL else config for kind in kinds]
    # transformers pads the indices with zeros.
    indices = {str(index).lstrip("0"): index for index in range(len(kinds))}
    configs = [config] * len(kinds)
    for name, changes in (config.per_layer_config or {}).items():
        index = indices.get(str(name).lstrip("0")) if name != "" else None
        if index is None or not isinstance(changes, Mapping):
            raise SashError(
                f"per_layer_config must map layers 0 to {len(kinds) - 1} to objects, "
                f"not {shown(name)} to {shown(changes)}"
            )
        for key, value in changes.items():
            if key not in ("head_dim", "num_key_value_heads") and value != config.unchecked(key):
                raise SashError(f"{key} is not supported in per_layer_config")
        configs[index] = config | changes
    return configs


def gemma4_unified_text(config: Config) -> ModelSpec:
    if "use_bidirectional_attention" not in config.stored:
        config |= {"use_bidirectional_attention": "vision"}
    return gemma4_text(config | {"enable_moe_block": False, "hidden_size_per_layer_input": 0})


_HANDLED = ("per_layer_config", "use_bidirectional_attention")
_UNIFIED = _DEFAULTS | {"max_position_embeddings": 262_144, "sliding_window": 1024}
GEMMA4_TEXT = Family(gemma4_text, _DEFAULTS, handles=_HANDLED)
UNIFIED_TEXT = Family(gemma4_unified_text, _UNIFIED, handles=_HANDLED)
UNIFIED = common.multimodal(UNIFIED_TEXT, "vision_embedder|embed_vision|embed_audio")
TOWERS = "vision_tower|audio_tower|embed_vision|embed_audio"
GEMMA4 = common.multimodal(GEMMA4_TEXT, TOWERS)

# By an assistant's model_type: that of its text_config, and its default backbone_hidden_size.
ASSISTANTS = {
    "gemma4_assistant": ("gemma4_text", 1536),
    "gemma4_unified_assistant": ("gemma4_unified_text", 3840),
}
