"""Ministral 3, whose queries grow with the position, and Mistral 3, the multimodal wrapper."""

from dataclasses import replace

from sash.errors import SashError, number_between, shown, whole_number
from sash.kernels.program import QueryGrowth
from sash.model.config_keys import Config
from sash.model.families import common, layer_types, llama, rope_keys
from sash.model.families.family import Family
from sash.model.rope import TRAINED_LENGTH
from sash.model.spec import MAX_SIZE, ModelSpec

_RATE = "llama_4_scaling_beta"
_MINISTRAL3 = common.DEFAULTS | {
    "vocab_size": 131_072,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_attention_heads": 32,
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        TRAINED_LENGTH: 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        _RATE: 0.1,
    },
}
_WITHOUT_TEXT_CONFIG = {
    "vocab_size": 131_072,
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "num_hidden_layers": 40,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "sliding_window": None,
}


def ministral3(config: Config) -> ModelSpec:
    rope = dict(rope_keys.stated(config))
    rate = number_between(_RATE, rope.pop(_RATE, None), 0, 1e3)
    period = whole_number(TRAINED_LENGTH, rope.get(TRAINED_LENGTH), 1, MAX_SIZE)
    rope.pop("max_position_embeddings", None)  # a copy of the top level's, which nothing reads
    config |= {"rope_parameters": rope, "rope_scaling": None}
    layers = common.rotary_layers(config, layer_types.all_local(config))
    growth = QueryGrowth(rate, period) if rate else None
    return replace(common.decoder(config, layers, common.LLAMA), query_growth=growth)


def _either_text_model(config: Config) -> ModelSpec:
    model_type = config.stored.get("model_type", "mistral")
    if model_type not in ("mistral", "ministral3"):
        raise SashError(f"mistral3 with the text model {shown(model_type)} is not supported")
    family = MINISTRAL3 if model_type == "ministral3" else llama.MISTRAL
    return family.read(config.stored or _WITHOUT_TEXT_CONFIG)


MINISTRAL3 = Family(ministral3, _MINISTRAL3)
MISTRAL3 = common.multimodal(Family(_either_text_model, {}), "vision_tower|multi_modal_projector")
