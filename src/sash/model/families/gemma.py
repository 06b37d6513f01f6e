"""Gemma 2, and Gemma 3 alone or inside its multimodal wrapper."""

from dataclasses import replace

from sash.errors import SashError, positive_number
from sash.model.families import common
from sash.model.families.common import Config
from sash.model.spec import ModelSpec, NormSpec


def gemma2(config: Config) -> ModelSpec:
    return _spec(config, common.read_softcap(config, "attn_logit_softcapping"), head_norms=False)


def gemma3_text(config: Config) -> ModelSpec:
    if unknown := set(config.rope_parameters) - {common.LOCAL, common.GLOBAL}:
        raise SashError(
            f"Gemma 3's rope_parameters must be given by layer type, "
            f"but have the key {min(unknown)}"
        )
    # The config may set attn_logit_softcapping, but Gemma 3 never applies it.
    return _spec(config, None, head_norms=True)


def gemma3(config: Config) -> ModelSpec:
    spec = gemma3_text(config.text_config)
    return common.multimodal_text_model(spec, config, "vision_tower|multi_modal_projector")


def _spec(config: Config, softcap: float | None, head_norms: bool) -> ModelSpec:
    scale = positive_number("query_pre_attn_scalar", config.query_pre_attn_scalar) ** -0.5
    spec = common.decoder(
        config,
        common.rotary_layers(config, config.layer_types, scale, softcap),
        {**common.LLAMA, **common.NORMS_AROUND, **(common.QUERY_KEY_NORMS if head_norms else {})},
        common.attention_biases(config),
        NormSpec(config.rms_norm_eps, gain_offset=1.0),
        "hidden_activation",
    )
    cap = common.read_softcap(config, "final_logit_softcapping")
    return replace(spec, embedding_scale=config.hidden_size**0.5, logit_softcap=cap)
