"""From `config.json` to the spec, refusing what Sash would not compute exactly."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig

from sash.errors import SashError, number_between, shown, whole_number
from sash.model.families import FAMILIES, Family
from sash.model.spec import MAX_LAYERS, MAX_SIZE, ModelSpec

# Unsupported keys that would change the maths, each with its no-op value. Null is accepted too.
_NEUTRAL: dict[str, object] = {
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
    "is_causal": True,
    "mlp_type": "default",
    "norm_type": "layer_norm",
    "per_layer_config": {},
    "rope_interleaved": False,
    "rotary_pct": 1,
    "use_bidirectional_attention": False,
    "use_parallel_block": True,
    "use_qk_norm": False,
}
_METHOD_NAMES = {
    "awq": "AWQ",
    "fbgemm_fp8": "FP8",
    "fp8": "FP8",
    "gptq": "GPTQ",
    "mxfp4": "MXFP4",
}
# The upper limit of each count. Null is left to transformers, which often has a default.
_COUNT_LIMITS = dict.fromkeys(("num_hidden_layers", "num_layers"), MAX_LAYERS) | dict.fromkeys(
    """hidden_size hidden_size_per_layer_input intermediate_size max_position_embeddings
    moe_intermediate_size num_attention_heads num_experts num_heads num_local_experts sliding_window
    vocab_size window_size""".split(),
    MAX_SIZE,
)
# A config may turn these off with 0. The family checks them if it needs them.
_MAY_BE_ZERO = (
    "hidden_size_per_layer_input moe_intermediate_size num_experts sliding_window".split()
)
_EPSILONS = {"layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "rms_norm_eps"}


def read_spec(stored: Mapping[str, Any]) -> ModelSpec:
    model_type = stored.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise SashError(
            f"the model_type {model_type!r} is not supported; Sash runs {', '.join(FAMILIES)}"
        )
    family, stored = FAMILIES[model_type], copy.deepcopy(dict(stored))
    try:
        family.respell(stored)
        _check_keys(stored, family)
        if isinstance(text := stored.get("text_config"), dict):
            _check_keys(text, family)
        spec = family.spec(AutoConfig.for_model(**stored))
    except SashError:
        raise
    except Exception as error:  # from transformers' validators, or from a value that passed them
        raise SashError(f"config.json is not a valid {model_type} config: {error}") from error
    for layer in spec.layers:
        if layer.key_heads < 1 or layer.heads % layer.key_heads:
            raise SashError(
                f"{layer.heads} heads cannot be grouped over {layer.key_heads} key heads"
            )
    if spec.experts and not 1 <= spec.experts.top <= spec.experts.count:
        raise SashError(f"a token cannot take {spec.experts.top} of {spec.experts.count} experts")
    return spec


def _quantization(stored: Mapping[str, Any]) -> str | None:
    match stored.get("quantization_config") or stored.get("quantization"):
        case None:
            return None
        case {"quant_method": method}:
            return str(method).lower()
        case {"load_in_4bit": _} | {"load_in_8bit": _}:
            return "bitsandbytes"
    return "MLX" if "quantization" in stored else "a method that it does not name"


def _check_keys(stored: Mapping[str, Any], family: Family) -> None:
    if (method := _quantization(stored)) and method not in family.handles:
        raise SashError(
            f"this checkpoint is quantised with {_METHOD_NAMES.get(method, method)}, which Sash "
            "does not read; give the original one, with quantize if it must be small"
        )
    for key, neutral in _NEUTRAL.items():
        if key not in family.handles and stored.get(key) not in (None, neutral):
            raise SashError(f"the config key {key}={shown(stored[key])} is not supported")
    for key, limit in _COUNT_LIMITS.items():
        if stored.get(key) is not None and (stored[key] or key not in _MAY_BE_ZERO):
            whole_number(key, stored[key], 1, limit)
    for key in _EPSILONS & stored.keys():
        number_between(key, stored[key], 0, 1)
    if "AutoModel" in str(stored.get("auto_map")):
        raise SashError(
            "the config key auto_map asks for the checkpoint's own code, which Sash never runs"
        )
