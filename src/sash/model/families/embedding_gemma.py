"""EmbeddingGemma is Gemma 3 with a two-sided window. Its second generation has Gemma 4's layers."""

from dataclasses import replace

from sash.checkpoint.interface import GLOBAL, LOCAL
from sash.model.config_keys import Config
from sash.model.encoder.spec import EncoderSpec
from sash.model.families import common, encoders, gemma, gemma4, layer_types
from sash.model.families.family import Family
from sash.model.spec import LayerInputs, ModelSpec

_SECOND = {
    **gemma4.GEMMA4_TEXT.defaults,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "max_position_embeddings": 262_144,
    "sliding_window_pattern": 6,
    "hidden_size_per_layer_input": 512,
    "embedding_dim": 768,
    "rope_parameters": {LOCAL: {"rope_theta": 1e4}, GLOBAL: {"rope_theta": 1e6}},
}


def first(config: Config) -> ModelSpec:
    """Its `sliding_window` is the width of both sides together."""
    spec = _two_sided(gemma.gemma3_text(config), (config.sliding_window or 0) // 2)
    names = replace(spec.names, ignored=f"{encoders.HEADS}|{spec.names.ignored}")
    return replace(spec, names=names, encoder=EncoderSpec())


def second(config: Config) -> ModelSpec:
    """Its `sliding_window` is the radius."""
    kinds, size = [*layer_types.periodic(config)[:-1], GLOBAL], config.hidden_size_per_layer_input
    wide = {
        "head_dim": config.global_head_dim,
        "num_key_value_heads": config.num_global_key_value_heads,
    }
    by_layer = {str(index): wide for index, kind in enumerate(kinds) if kind == GLOBAL}
    as_gemma4 = {
        "layer_types": kinds,
        "per_layer_config": config.stored.get("per_layer_config", by_layer),
        "hidden_size_per_layer_input": 0,
    }
    spec = _two_sided(gemma4.gemma4_text(config | as_gemma4), config.sliding_window)
    roles = {role: f"ple_block.{name}" for role, name in gemma4.INPUT_ROLES.items()}
    inputs = "ple.per_layer_model_projection", "ple.per_layer_projection_norm"
    return replace(
        spec,
        names=replace(
            spec.names, roles={**spec.names.roles, **roles}, projection="embedding_projection"
        ),
        layer_inputs=LayerInputs(size, "", *inputs) if size else None,
        encoder=EncoderSpec(output_size=config.embedding_dim),
    )


def _two_sided(spec: ModelSpec, radius: int) -> ModelSpec:
    layers = (
        replace(layer, window=encoders.around(None if layer.window.is_global else radius))
        for layer in spec.layers
    )
    return replace(spec, layers=tuple(layers), tied=True)


FIRST = Family(first, gemma.GEMMA3_TEXT.defaults, handles=["use_bidirectional_attention"])
SECOND_TEXT = Family(second, _SECOND, handles=["per_layer_config"])
SECOND = common.multimodal(SECOND_TEXT, gemma4.TOWERS)
