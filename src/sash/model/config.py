"""From `config.json` to the spec, refusing what Sash would not compute exactly."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig

from sash.errors import SashError, whole_number
from sash.kernels.interface import MAX_HEAD_SIZE
from sash.model.families import FAMILIES, Family
from sash.model.spec import ModelSpec

# Keys that would change the maths, each with the value under which it does not. Null is as good.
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
_METHODS = {"awq": "AWQ", "fbgemm_fp8": "FP8", "fp8": "FP8", "gptq": "GPTQ", "mxfp4": "MXFP4"}
_SIZES = ("hidden_size", "num_attention_heads", "num_heads", "num_hidden_layers", "num_layers")


def read_spec(stored: Mapping[str, Any]) -> ModelSpec:
    family = stored.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise SashError(
            f"the model_type {family!r} is not supported; Sash runs {', '.join(FAMILIES)}"
        )
    own, stored = FAMILIES[family], copy.deepcopy(dict(stored))
    own.respell(stored)
    _check_keys(stored, own)
    if isinstance(text := stored.get("text_config"), dict):
        _check_keys(text, own)
    try:
        config = AutoConfig.for_model(**stored)
    except Exception as error:  # transformers' validators raise many types
        raise SashError(f"config.json is not a valid {family} config: {error}") from error
    spec = own.spec(config)
    for layer in spec.layers:
        if layer.key_heads < 1 or layer.heads % layer.key_heads:
            raise SashError(
                f"{layer.heads} heads cannot be grouped over {layer.key_heads} key heads"
            )
        if not 1 <= layer.head_size <= MAX_HEAD_SIZE:
            raise SashError(f"the head size is {layer.head_size}; Sash runs 1 to {MAX_HEAD_SIZE}")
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
            f"this checkpoint is quantised with {_METHODS.get(method, method)}, which Sash does "
            "not read; give the original one, with quantize if it must be small"
        )
    for key, neutral in _NEUTRAL.items():
        if key not in family.handles and stored.get(key) not in (None, neutral):
            raise SashError(f"the config key {key}={stored[key]!r} is not supported")
    for key in _SIZES:
        if key in stored:
            whole_number(key, stored[key], 1)
    if any(name.startswith("AutoModel") for name in stored.get("auto_map") or ()):
        raise SashError(
            "the config key auto_map asks for the checkpoint's own code, which Sash never runs"
        )
