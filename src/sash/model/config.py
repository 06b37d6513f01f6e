"""From a config to the spec, refusing what Sash would not compute exactly."""

from collections.abc import Mapping
from typing import Any

from sash.checkpoint.interface import Checkpoint
from sash.errors import SashError, prefixed_errors, shown
from sash.model.families import ENCODERS, FAMILIES
from sash.model.families.family import Family
from sash.model.families.gemma4 import ASSISTANTS
from sash.model.gguf_spec import as_in_gguf
from sash.model.spec import ModelSpec

# Unsupported keys that would change the maths, each with its no-op value. Null is accepted too.
_NEUTRAL: dict[str, object] = {
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
    "is_causal": True,
    "mlp_type": "default",
    "moe_apply_router_weight_on_input": False,
    "norm_type": "layer_norm",
    "per_layer_config": {},
    "rope_interleaved": False,
    "rotary_pct": 1,
    "use_bidirectional_attention": False,
    "use_parallel_block": True,
    "use_qk_norm": False,
}
_BOTH_WAYS: dict[str, object] = {"is_causal": False, "is_decoder": False}  # in an encoder
_METHOD_NAMES = {
    "awq": "AWQ",
    "fbgemm_fp8": "FP8",
    "fp8": "FP8",
    "gptq": "GPTQ",
    "mxfp4": "MXFP4",
}


def spec_of(checkpoint: Checkpoint, encoder: bool = False) -> ModelSpec:
    """Refuses a model of the other kind."""
    config, name = checkpoint.config, checkpoint.name
    if is_encoder(config) and not encoder:
        raise SashError(
            f"{name} is an encoder, which writes no text and keeps no cache; "
            "run it with sash.Encoder, sash embed or sash serve"
        )
    if encoder and str(config.get("model_type")) in FAMILIES and not is_encoder(config):
        raise SashError(
            f"{name} is a decoder, which writes text; run it with sash.LLM or sash chat"
        )
    if checkpoint.header is None:
        return read_spec(config)
    with prefixed_errors(f"{name} stands for a config in which "):
        return as_in_gguf(read_spec(config), checkpoint.header)


def is_encoder(stored: Mapping[str, Any]) -> bool:
    name = str(stored.get("model_type"))
    return name in ENCODERS and (
        name not in FAMILIES or stored.get("use_bidirectional_attention") is True
    )


def is_assistant(stored: Mapping[str, Any]) -> bool:
    return str(stored.get("model_type")) in ASSISTANTS


def read_spec(stored: Mapping[str, Any]) -> ModelSpec:
    model_type = stored.get("model_type")
    if is_assistant(stored):
        raise SashError("this is an assistant, which cannot run alone; give it as the draft")
    families = ENCODERS if is_encoder(stored) else FAMILIES
    if not isinstance(model_type, str) or model_type not in families:
        known = ", ".join(FAMILIES | ENCODERS)
        raise SashError(f"the model_type {model_type!r} is not supported; Sash runs {known}")
    family = families[model_type]
    _check_keys(stored, family)
    if isinstance(text := stored.get("text_config"), Mapping):
        _check_keys(text, family)
    spec = family.read(stored)
    for layer in spec.layers:
        if layer.heads % layer.key_heads:
            raise SashError(
                f"{layer.heads} heads cannot be grouped over {layer.key_heads} key heads "
                "(num_attention_heads, num_key_value_heads)"
            )
    if spec.experts and spec.experts.routing.top > spec.experts.count:
        raise SashError(
            f"a token cannot take {spec.experts.routing.top} of {spec.experts.count} experts "
            "(num_experts_per_tok or top_k_experts)"
        )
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
    both_ways = _BOTH_WAYS if family in ENCODERS.values() else {}
    for key, neutral in (_NEUTRAL | both_ways).items():
        if key not in family.handles and stored.get(key) not in (None, neutral):
            raise SashError(f"the config key {key}={shown(stored[key])} is not supported")
    code = stored.get("auto_map")
    entries = map(str, code.items() if isinstance(code, Mapping) else [code])
    if any(
        "AutoModel" in entry and not any(name in entry for name in family.implements)
        for entry in entries
    ):
        raise SashError(
            "the config key auto_map asks for the checkpoint's own code, which Sash never runs"
        )
