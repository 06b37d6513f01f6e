"""Gemma 2, and Gemma 3 alone or inside its multimodal wrapper."""

from dataclasses import replace

from sash.checkpoint.interface import GLOBAL, LOCAL
from sash.errors import SashError
from sash.model.config_keys import Config, OrNull
from sash.model.families import common, layer_types, rope_keys
from sash.model.families.family import Family
from sash.model.spec import ModelSpec, NormSpec

_SHARED = common.HYBRID_DEFAULTS | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": OrNull(4096),
    "tie_word_embeddings": True,
}
_GEMMA2 = _SHARED | {
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": OrNull(50.0),
    "final_logit_softcapping": OrNull(30.0),
}
_GEMMA3 = _SHARED | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "final_logit_softcapping": None,
    "rope_local_base_freq": 10_000.0,
    "rope_theta": 1_000_000.0,
    "sliding_window_pattern": 6,
}


def gemma2(config: Config) -> ModelSpec:
    kinds = layer_types.periodic(config, 2)
    return _spec(config, kinds, config.attn_logit_softcapping, head_norms=False)


def gemma3_text(config: Config) -> ModelSpec:
    if unknown := set(config.rope_parameters or ()) - {LOCAL, GLOBAL}:
        raise SashError(
            f"Gemma 3's rope_parameters must be given by layer type, "
            f"but have the key {min(unknown)}"
        )
    config = rope_keys.scaled_in_global_layers(config, lambda: config.rope_local_base_freq)
    # The config may set attn_logit_softcapping, but Gemma 3 never applies it.
    spec = _spec(config, layer_types.periodic(config), None, head_norms=True)
    return replace(spec, layers=tuple(replace(layer, sees_blocks=True) for layer in spec.layers))


def _spec(config: Config, kinds: list[str], softcap: float | None, head_norms: bool) -> ModelSpec:
    spec = common.decoder(
        config,
        common.rotary_layers(config, kinds, config.query_pre_attn_scalar**-0.5, softcap),
        {**common.LLAMA, **common.NORMS_AROUND, **(common.QUERY_KEY_NORMS if head_norms else {})},
        common.attention_biases(config),
        NormSpec(config.rms_norm_eps, gain_offset=1.0),
        "hidden_activation",
    )
    cap = config.final_logit_softcapping
    return replace(spec, embedding_scale=config.hidden_size**0.5, logit_softcap=cap)


GEMMA2 = Family(gemma2, _GEMMA2)
GEMMA3_TEXT = Family(gemma3_text, _GEMMA3)
GEMMA3 = common.multimodal(GEMMA3_TEXT, "vision_tower|multi_modal_projector")
