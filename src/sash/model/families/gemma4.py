"""Gemma 4's text model, alone or inside its multimodal wrapper."""

from dataclasses import replace

from sash.errors import SashError, whole_number
from sash.model.families import common
from sash.model.families.common import Config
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
_INPUTS: dict[Role, str] = {
    "input_up": "per_layer_input_gate",
    "input_down": "per_layer_projection",
    "after_input": "post_per_layer_input_norm",
}


def gemma4(config: Config) -> ModelSpec:
    towers = "vision_tower|audio_tower|embed_vision|embed_audio"
    return common.multimodal_text_model(gemma4_text(config.text_config), config, towers)


def gemma4_text(config: Config) -> ModelSpec:
    if config.use_bidirectional_attention == "all":  # "vision" concerns only images
        raise SashError("the config key use_bidirectional_attention='all' is not supported")
    for changes in (config.to_dict().get("per_layer_config") or {}).values():
        if unknown := set(changes) - {"head_dim", "num_key_value_heads"}:
            raise SashError(f"{min(unknown)} is not supported in per_layer_config")
    roles: dict[Role, str] = {**common.LLAMA, **common.NORMS_AROUND, **common.QUERY_KEY_NORMS}
    roles["output_gain"] = "layer_scalar"
    experts, inputs = None, None
    if config.enable_moe_block:
        roles |= _EXPERTS
        keys = ("num_experts", "top_k_experts", "moe_intermediate_size")
        count, top, size = (whole_number(key, getattr(config, key), 1) for key in keys)
        experts = ExpertSpec(count, top, size, "stacked")
    if size := config.hidden_size_per_layer_input:
        if config.vocab_size_per_layer_input != config.vocab_size:
            raise SashError("vocab_size_per_layer_input must equal vocab_size")
        roles |= _INPUTS
        names = "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"
        inputs = LayerInputs(size, *names)

    layers, norm = _layers(config), NormSpec(config.rms_norm_eps, of_values=True)
    biased = common.attention_biases(config)
    spec = common.decoder(config, layers, roles, biased, norm, "hidden_activation")
    # Published checkpoints have unused key and value weights in the layers that share KV.
    shared_layers = "|".join(str(i) for i, layer in enumerate(layers) if layer.kv_source != i)
    unused = rf"layers\.({shared_layers})\.self_attn\.[kv]_(proj|norm)\.|{spec.names.ignored}"
    return replace(
        spec,
        names=replace(spec.names, ignored=unused),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=common.read_softcap(config, "final_logit_softcapping"),
        experts=experts,
        layer_inputs=inputs,
    )


def _layers(config: Config) -> tuple[LayerSpec, ...]:
    kinds, layers = config.layer_types, []
    first_shared = len(kinds) - config.num_kv_shared_layers
    kv_source = {kind: index for index, kind in enumerate(kinds[: max(0, first_shared)])}
    if kv_source.keys() != set(kinds):
        raise SashError("num_kv_shared_layers leaves a type of layer with no keys to read")
    for index, (kind, window) in enumerate(zip(kinds, common.windows(config, kinds), strict=True)):
        layer_config, shares_kv = config.per_layer_config[index], index >= first_shared
        rotary = read_rotary(
            config.rope_parameters[kind], common.checked_head_size(layer_config.head_dim)
        )
        layers.append(
            LayerSpec(
                window=window,
                heads=config.num_attention_heads,
                key_heads=layer_config.num_key_value_heads,
                head_size=layer_config.head_dim,
                frequencies=rotary.frequencies,
                scale=rotary.attention_factor**2,
                softcap=None,
                mlp_size=config.intermediate_size
                * (2 if shares_kv and config.use_double_wide_mlp else 1),
                kv_source=kv_source[kind] if shares_kv else index,
                values_from_keys=config.attention_k_eq_v and kind == common.GLOBAL,
            )
        )
    return tuple(layers)
