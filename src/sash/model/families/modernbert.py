"""ModernBERT: two-sided local layers, and a global one at the start of each period."""

from collections.abc import Mapping
from dataclasses import replace

from sash.checkpoint.interface import GLOBAL, LOCAL
from sash.errors import SashError, shown
from sash.model.config_keys import Config
from sash.model.encoder.spec import Dense, EncoderSpec, HeadSpec, LayerNorm
from sash.model.families import common, encoders, layer_types, rope_keys
from sash.model.families.family import Family
from sash.model.spec import ModelSpec, NormSpec, Role, WeightNames

_DEFAULTS = (
    common.HYBRID_DEFAULTS
    | encoders.CLASSIFIER_DEFAULTS
    | {
        "vocab_size": 50368,
        "hidden_size": 768,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
        "hidden_activation": "gelu",
        "norm_eps": 1e-5,
        "norm_bias": False,
        "mlp_bias": False,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "classifier_pooling": "cls",
        "classifier_activation": "gelu",
        "tie_word_embeddings": True,
    }
)
_ROLES: Mapping[Role, str] = {
    "before_attention": "attn_norm",
    "query": "attn.Wqkv",
    "key": "attn.Wqkv",
    "value": "attn.Wqkv",
    "output": "attn.Wo",
    "before_mlp": "mlp_norm",
    "gate": "mlp.Wi",
    "up": "mlp.Wi",
    "down": "mlp.Wo",
}


def modernbert(config: Config) -> ModelSpec:
    kinds = layer_types.listed_or(config, lambda i: i % config.global_attn_every_n_layers != 0)
    config |= {"rope_parameters": _rope(config), "rope_scaling": None}
    radii = {LOCAL: config.local_attention // 2, GLOBAL: None}
    layers = (
        # The first layer reads the embedding, which has just been normalised.
        replace(layer, window=encoders.around(radii[kinds[i]]), normalizes_input=i > 0)
        for i, layer in enumerate(common.rotary_layers(config, kinds))
    )
    biased = [*common.attention_biases(config), *(common.MLP if config.mlp_bias else ())]
    norm = NormSpec(config.norm_eps, centered=True, biased=config.norm_bias)
    names = WeightNames(
        bodies=("", "model."),
        embedding="embeddings.tok_embeddings",
        embedding_norm="embeddings.norm",
        final_norm="final_norm",
        layer="layers.{}.",
        roles=_ROLES,
        biased=frozenset(biased),
        ignored=encoders.HEADS,
    )
    spec = common.decoder(config, tuple(layers), _ROLES, biased, norm, "hidden_activation")
    classifier = _classifier(config) if encoders.is_reranker(config) else None
    return replace(spec, names=names, tied=True, encoder=EncoderSpec(classifier=classifier))


def _rope(config: Config) -> dict[str, object]:
    thetas = {GLOBAL: "global_rope_theta", LOCAL: "local_rope_theta"}
    blocks: dict[str, object] = {}
    for kind, key in thetas.items():
        own = {
            **rope_keys.block(config.rope_parameters or {}, kind, {}),
            **(config.rope_scaling or {}),
        }
        blocks[kind] = own if "rope_theta" in own else own | {"rope_theta": getattr(config, key)}
    return blocks


def _classifier(config: Config) -> HeadSpec:
    pooling, function = config.classifier_pooling, config.classifier_activation
    if pooling not in ("cls", "mean") or function not in ("gelu", "relu", "silu", "tanh"):
        raise SashError(
            f"classifier_pooling={shown(pooling)} with classifier_activation={shown(function)} "
            "is not supported"
        )
    dense, norm = Dense("head.dense", config.hidden_size), LayerNorm("head.norm", config.norm_eps)
    return HeadSpec((pooling,), (dense, function, norm, Dense("classifier", 1)), True)


MODERNBERT = Family(modernbert, _DEFAULTS)
