"""BERT, RoBERTa and XLM-R, and Longformer, which adds a window and global tokens to RoBERTa."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sash.errors import SashError, shown, whole_number
from sash.model.config_keys import Config
from sash.model.encoder.spec import Dense, EncoderSpec, HeadSpec
from sash.model.families import common, encoders
from sash.model.families.family import Family
from sash.model.spec import LayerSpec, ModelSpec, NormSpec, Role, WeightNames

_BERT = encoders.CLASSIFIER_DEFAULTS | {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "head_dim": None,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "position_embedding_type": "absolute",
}
_ROBERTA = _BERT | {"pad_token_id": 1}
_ROLES: Mapping[Role, str] = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "output": "attention.output.dense",
    "attention_sum_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_sum_norm": "output.LayerNorm",
}
_GLOBAL_ROLES: Mapping[Role, str] = {
    "global_query": "attention.self.query_global",
    "global_key": "attention.self.key_global",
    "global_value": "attention.self.value_global",
}


def bert(config: Config) -> ModelSpec:
    head = _classifier(config, "bert.pooler.dense", "classifier")
    return _spec(config, [None] * config.num_hidden_layers, _ROLES, None, head)


def roberta(config: Config) -> ModelSpec:
    radii = [None] * config.num_hidden_layers
    return _spec(config, radii, _ROLES, config.pad_token_id, _classifier(config))


def longformer(config: Config) -> ModelSpec:
    count, widths = config.num_hidden_layers, config.attention_window
    widths = [widths] * count if isinstance(widths, int) else widths
    if len(widths) != count or any(whole_number("attention_window", w, 2) % 2 for w in widths):
        raise SashError(
            f"attention_window must be even for each of {count} layers, not {shown(widths)}"
        )
    radii, head = [width // 2 for width in widths], _classifier(config)
    head = head and replace(head, global_tokens=(0,))
    return _spec(config, radii, {**_ROLES, **_GLOBAL_ROLES}, config.pad_token_id, head)


def _classifier(
    config: Config, first: str = "classifier.dense", last: str = "classifier.out_proj"
) -> HeadSpec | None:
    head = HeadSpec(("cls",), (Dense(first, config.hidden_size), "tanh", Dense(last, 1)), True)
    return head if encoders.is_reranker(config) else None


def _spec(
    config: Config,
    radii: Sequence[int | None],
    roles: Mapping[Role, str],
    padding: int | None,
    classifier: HeadSpec | None,
) -> ModelSpec:
    if (kind := config.position_embedding_type) != "absolute":
        raise SashError(f"the config key position_embedding_type={shown(kind)} is not supported")
    if padding is not None and padding + 1 >= config.max_position_embeddings:
        raise SashError("pad_token_id leaves none of the max_position_embeddings")
    heads, size = config.num_attention_heads, common.head_size(config)
    layers = (
        LayerSpec(
            window=encoders.around(radius),
            heads=heads,
            key_heads=heads,
            head_size=size,
            frequencies=(),
            scale=size**-0.5,
            softcap=None,
            mlp_size=config.intermediate_size,
            kv_source=index,
        )
        for index, radius in enumerate(radii)
    )
    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden_size=config.hidden_size,
        positions=config.max_position_embeddings,
        layers=tuple(layers),
        norm=NormSpec(config.layer_norm_eps, centered=True, biased=True),
        activation=common.activation(config, "hidden_act"),
        tied=True,
        names=WeightNames(
            bodies=("", "bert.", "roberta.", "longformer."),
            embedding="embeddings.word_embeddings",
            positions="embeddings.position_embeddings",
            token_types="embeddings.token_type_embeddings",
            embedding_norm="embeddings.LayerNorm",
            final_norm="",
            layer="encoder.layer.{}.",
            roles=roles,
            biased=frozenset(roles),
            ignored=rf"{encoders.HEADS}|embeddings\.(position|token_type)_ids$",
        ),
        encoder=EncoderSpec(config.type_vocab_size, padding, classifier=classifier),
    )


BERT = Family(bert, _BERT)
ROBERTA = Family(roberta, _ROBERTA | {"vocab_size": 50265})
XLM_ROBERTA = Family(roberta, _ROBERTA)
LONGFORMER = Family(longformer, _ROBERTA | {"attention_window": 512})
