"""Llama, and Mistral, which is Llama with a window."""

from collections.abc import Sequence

from sash.errors import SashError
from sash.model.families import common
from sash.model.families.common import Config
from sash.model.spec import ModelSpec, NormSpec, Role, WeightNames


def llama(config: Config) -> ModelSpec:
    if getattr(config, "sliding_window", None) is not None:
        raise SashError(
            "the config key sliding_window is not supported for llama; "
            "set model_type to mistral to apply the window"
        )
    biased: set[Role] = set()
    if config.attention_bias:
        biased |= common.ATTENTION_ROLES
    if config.mlp_bias:
        biased |= {"gate", "up", "down"}
    return _spec(config, [common.GLOBAL] * config.num_hidden_layers, frozenset(biased))


def mistral(config: Config) -> ModelSpec:
    given = getattr(config, "layer_types", None)
    return _spec(config, given or [common.LOCAL] * config.num_hidden_layers, frozenset())


def _spec(config: Config, layer_types: Sequence[str], biased: frozenset[Role]) -> ModelSpec:
    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden_size=config.hidden_size,
        positions=config.max_position_embeddings,
        layers=common.rotary_layers(config, layer_types, config.head_dim**-0.5),
        norm=NormSpec(config.rms_norm_eps),
        activation=common.activation(config, "hidden_act"),
        tied=config.tie_word_embeddings,
        names=WeightNames(
            bodies=("model.", ""),
            embedding="embed_tokens",
            final_norm="norm",
            layer="layers.{}.",
            roles={
                **common.PROJECTIONS,
                "before_attention": "input_layernorm",
                "before_mlp": "post_attention_layernorm",
            },
            biased=biased,
        ),
    )
