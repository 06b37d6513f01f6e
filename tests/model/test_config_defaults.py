"""Sash reads configs without transformers, and must read them as transformers does."""

import copy
import json
import os
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest
from transformers import AutoConfig

import sash
from sash import SashError
from sash.model.config import read_spec
from sash.model.config_keys import Config
from sash.model.families import FAMILIES
from support import LAYER_TYPES, TINY

LOCAL, GLOBAL = LAYER_TYPES["L"], LAYER_TYPES["G"]
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LENGTH = {"original_max_position_embeddings": 512}
SPELLINGS = [
    ("llama", {"rope_theta": 500000.0, "rope_scaling": LLAMA3 | LENGTH, "num_key_value_heads": 8}),
    ("llama", {"rope_scaling": LLAMA3, "num_key_value_heads": None, "head_dim": None}),
    ("llama", {"rope_scaling": None, "rope_theta": 100000}),
    ("llama", {"rope_scaling": LLAMA3 | LENGTH, "original_max_position_embeddings": 64}),
    ("mistral", {"rope_scaling": YARN, **LENGTH}),
    ("mistral", {"rope_scaling": {"type": "linear", "factor": 2.0}, "sliding_window": None}),
    ("mistral", {"rope_parameters": {"rope_theta": 5e5}, "rope_theta": 1e3}),
    ("ministral", {"sliding_window": None, "head_dim": 64}),
    ("mixtral", {"num_experts": 4, "sliding_window": 4096}),
    ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    ("gemma2", {"sliding_window_pattern": 3, "hidden_act": "gelu"}),
    ("gemma3_text", {"rope_local_base_freq": 2e4, "rope_theta": 3e6, "rope_scaling": None}),
    ("gemma3_text", {"rope_parameters": {GLOBAL: {"rope_type": "linear", "factor": 8.0}}}),
    ("gemma3", {"text_config": None, "tie_word_embeddings": False}),
    ("gemma3", {"text_config": {"hidden_size": 2560, "tie_word_embeddings": False}}),
    ("gemma4_text", {"num_hidden_layers": 8, "num_global_key_value_heads": 1}),
    ("gemma4_text", {"attention_k_eq_v": True, "rope_parameters": None}),
    ("gemma4_text", {"per_layer_config": {}}),
    ("gemma4_text", {"num_hidden_layers": 6, "per_layer_config": {"05": {"head_dim": 64}}}),
    ("gpt_neo", {"num_hidden_layers": 3, "attention_types": [[["local"], 2], [["global"], 1]]}),
    ("gpt_neo", {"num_attention_heads": 8, "attention_layers": ["local", "global"] * 12}),
    ("gpt_oss", {"rope_parameters": None, "rope_theta": 1e5, "num_experts": 32}),
    ("gpt_oss", {"rope_scaling": YARN | LENGTH}),
    ("cohere2", {"rope_theta": 50000, "head_dim": 64, "sliding_window_pattern": 3}),
    ("cohere2_moe", {"first_k_dense_replace": 3, "prefix_dense_sliding_window_pattern": 2}),
    ("mistral3", {"text_config": {"model_type": "mistral", "sliding_window": None}}),
    ("mistral3", {"text_config": {"model_type": "ministral3"}, "tie_word_embeddings": False}),
    ("olmo3", {"rope_parameters": {LOCAL: {}, GLOBAL: YARN}, "rope_theta": 1e4}),
    ("olmo3", {"rope_scaling": YARN, **LENGTH}),
    ("exaone4", {"sliding_window": None, "layer_types": [GLOBAL] * 32}),
    ("exaone4", {"sliding_window_pattern": "LG", "layer_types": [LOCAL, GLOBAL] * 16}),
    ("phi3", {"sliding_window": 2047, "rope_scaling": None, "partial_rotary_factor": 0.75}),
    ("qwen2", {"sliding_window": 131072, "max_window_layers": 2, "num_key_value_heads": None}),
    ("qwen2", {"use_sliding_window": True, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
    ("qwen3", {"use_sliding_window": True, "layer_types": [LOCAL, "attention"] * 16}),
    ("starcoder2", {"sliding_window": 4096, "rope_theta": 999999.4420358813}),
]
CASES = [*((name, {}) for name in FAMILIES), *TINY.items(), *SPELLINGS]


def transformers_config(name, keys):
    return AutoConfig.for_model(name, **copy.deepcopy(keys))


def first_of(config, *keys):
    return next((getattr(config, key) for key in keys if getattr(config, key, None)), None)


def rotary_module(config):
    module = import_module(type(config).__module__.replace("configuration_", "modeling_"))
    prefix = type(config).__name__.removesuffix("Config")
    names = [f"{stem}RotaryEmbedding" for stem in (prefix, prefix.removesuffix("Text"))]
    return first_of(module, *names)(config)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_default_is_that_of_transformers(name):
    family, theirs = FAMILIES[name], type(transformers_config(name, {}))
    ours = Config({}, family.defaults, {})
    # The class has the defaults before any is derived from another. None marks the derived ones.
    declared = {key: field.default for key, field in theirs.__dataclass_fields__.items()}
    keys = [key for key in family.defaults if declared.get(key) is not None]
    assert keys or "text_config" in family.defaults  # a wrapper may have none of its own
    assert {key: getattr(ours, key) for key in keys} == {key: declared[key] for key in keys}


@pytest.mark.parametrize(("name", "keys"), CASES)
def test_the_spec_has_the_values_of_transformers(name, keys):
    stored = {"model_type": name} | copy.deepcopy(keys)
    spec, whole = read_spec(stored), transformers_config(name, keys)
    assert stored == {"model_type": name} | keys
    assert read_spec(json.loads(whole.to_json_string(use_diff=False))) == spec

    text = whole.get_text_config()
    assert (spec.vocabulary, spec.hidden_size) == (text.vocab_size, text.hidden_size)
    assert spec.tied == getattr(whole, "tie_word_embeddings", False)
    assert spec.logit_softcap == first_of(text, "final_logit_softcapping")
    assert spec.norm.epsilon == first_of(
        text, "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"
    )
    if spec.experts:
        assert spec.experts.count == text.num_experts
        assert spec.experts.routing.top == first_of(text, "num_experts_per_tok", "top_k_experts")

    kinds = first_of(text, "layer_types", "attention_layers") or [LOCAL] * text.num_hidden_layers
    rotary = rotary_module(text) if hasattr(text, "rope_parameters") else None
    heads = first_of(text, "num_attention_heads_per_layer")
    assert [x.heads for x in spec.layers] == (heads or [text.num_attention_heads] * len(kinds))
    for layer, kind, theirs in zip(spec.layers, kinds, text.per_layer_config, strict=True):
        window = first_of(text, "sliding_window", "window_size")
        assert (None if layer.window.is_global else layer.window.size) == (
            window if kind in (LOCAL, "local") else None
        )
        assert layer.key_heads == first_of(theirs, "num_key_value_heads", "num_heads")
        assert layer.head_size == (first_of(theirs, "head_dim") or text.hidden_size // layer.heads)
        if layer.frequencies:
            expected = getattr(rotary, f"{kind}_inv_freq", getattr(rotary, "inv_freq", None))
            expected = [*expected.tolist(), *[0] * (layer.head_size // 2 - len(expected))]
            assert layer.frequencies == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_bad_value_is_refused_or_else_unread(name):
    stored = {"model_type": name} | TINY[name]
    for key in FAMILIES[name].defaults:
        # No key that Sash reads may hold these, so if one passes it must have had no effect.
        for value in ("false", [[1]], float("nan")):
            with suppress(SashError):
                assert read_spec(stored | {key: value}) == read_spec(stored), (key, value)
        for value in (None, 0, -1, 1.5, True, {"a": 1}, 10**400):
            with suppress(SashError):  # any other error fails the test
                read_spec(stored | {key: value})


def test_reading_a_config_does_not_import_transformers():
    code = f"""
import sys
sys.modules["transformers"] = sys.modules["torch"] = None
from sash.model.config import read_spec
for name in {list(FAMILIES)}:
    read_spec({{"model_type": name}})
"""
    # Without site's import hooks, the child finds the copy of Sash that is being tested.
    path = os.pathsep.join([str(Path(sash.__file__).parents[1]), *sys.path])
    subprocess.run([sys.executable, "-Sc", code], check=True, env=os.environ | {"PYTHONPATH": path})
