"""From `config.json` to the spec, refusing what Sash would not compute exactly."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig

from sash.errors import SashError, whole_number
from sash.kernels.interface import MAX_HEAD_SIZE
from sash.model.families import FAMILIES
from sash.model.spec import ModelSpec

# Keys that would change the maths, each with the value under which it does not. Null is as good.
_NEUTRAL: dict[str, object] = {
    "attention_chunk_size": None,
    "is_causal": True,
    "per_layer_config": {},
    "quantization": None,
    "quantization_config": None,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
}
_SIZES = ("hidden_size", "num_attention_heads", "num_heads", "num_hidden_layers", "num_layers")


def read_spec(stored: Mapping[str, Any]) -> ModelSpec:
    family = stored.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise SashError(
            f"the model_type {family!r} is not supported; Sash runs {', '.join(FAMILIES)}"
        )
    _check_keys(stored)
    if isinstance(text := stored.get("text_config"), dict):
        _check_keys(text)
    try:
        config = AutoConfig.for_model(**copy.deepcopy(stored))
    except Exception as error:  # transformers' validators raise many types
        raise SashError(f"config.json is not a valid {family} config: {error}") from error
    spec = FAMILIES[family](config)
    for layer in spec.layers:
        if layer.key_heads < 1 or layer.heads % layer.key_heads:
            raise SashError(
                f"{layer.heads} heads cannot be grouped over {layer.key_heads} key heads"
            )
        if not 1 <= layer.head_size <= MAX_HEAD_SIZE:
            raise SashError(f"the head size is {layer.head_size}; Sash runs 1 to {MAX_HEAD_SIZE}")
    return spec


def _check_keys(stored: Mapping[str, Any]) -> None:
    for key, neutral in _NEUTRAL.items():
        if stored.get(key) not in (None, neutral):
            raise SashError(f"the config key {key}={stored[key]!r} is not supported")
    for key in _SIZES:
        if key in stored:
            whole_number(key, stored[key], 1)
    if any(name.startswith("AutoModel") for name in stored.get("auto_map") or ()):
        raise SashError(
            "the config key auto_map asks for the checkpoint's own code, which Sash never runs"
        )
