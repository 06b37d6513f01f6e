"""The config, as transformers would spell it, that a GGUF file's metadata stands for."""

import re
from typing import Any

from sash.checkpoint.gguf.architectures import ARCHITECTURES
from sash.checkpoint.gguf.header import Header
from sash.checkpoint.gguf.keys import Keys
from sash.errors import SashError, shown

# They may differ by layer, where the architecture says how.
_COUNTS = {
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
}
_NO_EFFECT_ON_TEXT = (
    r"(vocab_size$|classifier\.output_labels$|dense_\d_feat_|audio\.|mm\.|vision\.)"
)
_WRAPPER_KEYS = ("model_type", "tie_word_embeddings", "backbone_hidden_size")
_OTHER_TRANSFORMS = ("prism.hadamard.",)


def read_config(header: Header) -> dict[str, Any]:
    name = header.metadata.require("general.architecture", str)
    if name not in ARCHITECTURES:
        raise SashError(
            f"the architecture {shown(name)} is not supported; Sash runs {', '.join(ARCHITECTURES)}"
        )
    keys = Keys(header, name, ARCHITECTURES[name])
    if ARCHITECTURES[name].is_encoder:
        keys.expect("attention.causal", False)
        keys.get("pooling_type", int)  # for its head, which has no place in a config
    else:
        keys.expect("attention.causal", True)
        keys.expect("pooling_type", 0)
    layer_norm_epsilon = keys.get("attention.layer_norm_epsilon", float)
    rms_epsilon = keys.get("attention.layer_norm_rms_epsilon", float)
    if layer_norm_epsilon is None and rms_epsilon is None:
        raise SashError(f"the key {name}.attention.layer_norm_rms_epsilon is missing")
    config: dict[str, Any] = {
        "vocab_size": keys.shape_of("token_embd.weight")[0],
        "hidden_size": keys.require("embedding_length", int),
        "num_hidden_layers": keys.layers,
        "max_position_embeddings": keys.require("context_length", int),
        "head_dim": keys.head_size(),
        "rms_norm_eps": rms_epsilon,
        "layer_norm_eps": layer_norm_epsilon if layer_norm_epsilon is not None else rms_epsilon,
        "norm_epsilon": layer_norm_epsilon,
        "sliding_window": keys.window(),
        "layer_types": keys.layer_types(keys.window()),
        "rope_parameters": keys.rope(),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    } | ARCHITECTURES[name].config(keys)
    config |= {ours: keys.uniform(key) for ours, key in _COUNTS.items() if ours not in config}
    if "num_key_value_heads" not in config:
        heads = config["num_attention_heads"]
        config["num_key_value_heads"] = keys.uniform("attention.head_count_kv", heads)

    for key in header.metadata.unread():
        own = key.startswith(f"{name}.") and not re.match(_NO_EFFECT_ON_TEXT, key[len(name) + 1 :])
        if own or key.startswith(_OTHER_TRANSFORMS):
            raise SashError(f"the key {key[:100]!r} is not supported, and may change the results")
    if config["model_type"] in ("muse_glimmer", "gemma4_assistant"):  # which exist only in wrappers
        outer = {key: config[key] for key in _WRAPPER_KEYS if key in config}
        return outer | {"text_config": config}
    return config
