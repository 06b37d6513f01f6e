"""Gemma 2, and Gemma 3 alone or inside its multimodal wrapper."""

from collections.abc import Mapping
from dataclasses import replace

from sash.errors import SashError, positive_number
from sash.model.families import common
from sash.model.families.common import Config
from sash.model.spec import ModelSpec, NormSpec, Role, WeightNames


def gemma2(config: Config) -> ModelSpec:
    return _spec(config, _cap(config, "attn_logit_softcapping"), {})


def gemma3_text(config: Config) -> ModelSpec:
    if stray := set(config.rope_parameters) - {common.LOCAL, common.GLOBAL}:
        raise SashError(
            f"Gemma 3's rope_parameters must be given by layer type, but have the key {min(stray)}"
        )
    # Its config may store a cap on the scores, which the model never applies.
    return _spec(config, None, {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"})


def gemma3(config: Config) -> ModelSpec:
    spec = gemma3_text(config.text_config)
    names = replace(
        spec.names,
        bodies=("model.language_model.", "language_model.model."),
        heads=("lm_head", "language_model.lm_head"),
        ignored=r"^(model\.)?(vision_tower|multi_modal_projector)\.",
    )
    return replace(spec, names=names, tied=config.tie_word_embeddings is not False)


def _cap(config: Config, key: str) -> float | None:
    cap = getattr(config, key)
    return None if cap is None else positive_number(key, cap)


def _spec(config: Config, softcap: float | None, head_norms: Mapping[Role, str]) -> ModelSpec:
    scale = positive_number("query_pre_attn_scalar", config.query_pre_attn_scalar) ** -0.5
    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden_size=config.hidden_size,
        positions=config.max_position_embeddings,
        layers=common.rotary_layers(config, config.layer_types, scale, softcap),
        norm=NormSpec(config.rms_norm_eps, gain_offset=1.0),
        activation=common.activation(config, "hidden_activation"),
        tied=config.tie_word_embeddings,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=_cap(config, "final_logit_softcapping"),
        names=WeightNames(
            bodies=("model.", ""),
            embedding="embed_tokens",
            final_norm="norm",
            layer="layers.{}.",
            roles={
                **common.PROJECTIONS,
                **head_norms,
                "before_attention": "input_layernorm",
                "after_attention": "post_attention_layernorm",
                "before_mlp": "pre_feedforward_layernorm",
                "after_mlp": "post_feedforward_layernorm",
            },
            biased=common.ATTENTION_ROLES if config.attention_bias else frozenset(),
        ),
    )
