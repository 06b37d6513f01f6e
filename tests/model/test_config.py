import pytest

import sash
from sash import SashError
from sash.model.config import read_spec
from support import LAYER_TYPES, assert_matches, load_transformers, token_ids

L, G = 4096, None


def windows(**config):
    layers = read_spec({"num_hidden_layers": 6} | config).layers
    return [None if layer.window.is_global else layer.window.size for layer in layers]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "mistral"}, [L] * 6),
        ({"model_type": "mistral", "sliding_window": None}, [G] * 6),
        ({"model_type": "mistral", "sliding_window": 7}, [7] * 6),
        ({"model_type": "llama"}, [G] * 6),
        ({"model_type": "gemma2"}, [L, G] * 3),
        ({"model_type": "gemma2", "sliding_window": None}, [G] * 6),
        ({"model_type": "gemma3_text"}, [L] * 5 + [G]),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 3}, [L, L, G] * 2),
        *(
            (
                {"model_type": family, "layer_types": [LAYER_TYPES[c] for c in "GLLLGL"]},
                [G, L, L, L, G, L],
            )
            for family in ("gemma2", "gemma3_text", "mistral")
        ),
        (
            {"model_type": "gemma3", "text_config": {"num_hidden_layers": 7, "sliding_window": 9}},
            [9] * 5 + [G, 9],
        ),
        ({"model_type": "mixtral"}, [G] * 6),
        ({"model_type": "gpt_oss"}, [128, G] * 3),
        ({"model_type": "gemma4", "text_config": {"num_hidden_layers": 7}}, [512] * 5 + [G, G]),
        *(({"model_type": name}, [L, L, L, G, L, L]) for name in ("cohere2", "olmo3", "exaone4")),
        ({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 2}, [G] * 6),
        (
            {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 4},
            [G] * 4 + [L] * 2,
        ),
        (
            {
                "model_type": "phi3",
                "sliding_window": 2047,
                "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
            },
            [2047] * 6,
        ),
        ({"model_type": "gpt_neo", "attention_types": [[["global", "local"], 3]]}, [G, 256] * 3),
    ],
)
def test_each_family_has_its_own_layout(config, expected):
    assert windows(**config) == expected


@pytest.mark.parametrize("spelling", ["rope_type", "type"])
def test_gemma3_scales_only_its_global_layers(spelling):
    config = {
        "model_type": "gemma3_text",
        "head_dim": 4,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rope_scaling": {spelling: "linear", "factor": 8.0},
    }
    for stored in (config, {"model_type": "gemma3", "text_config": config}):
        layers = read_spec(stored).layers
        assert layers[0].frequencies == pytest.approx((1, 1e-2))
        assert layers[5].frequencies == pytest.approx((1 / 8, 1e-3 / 8))


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_olmo3_has_yarn_in_its_global_layers_only(key):
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
    layers = read_spec({"model_type": "olmo3", "head_dim": 4, "rope_theta": 1e4, key: yarn}).layers
    assert (layers[0].frequencies, layers[0].scale) == (pytest.approx((1, 1e-2)), 0.5)
    assert layers[3].frequencies == pytest.approx((1, 1e-2 / 8))
    assert layers[3].scale == pytest.approx(0.5 * 1.2079442**2)


@pytest.mark.parametrize("stated", [32768, 40960, 200_000])
def test_yarn_reaches_its_scaled_length(stated):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = {"model_type": "qwen2", "max_position_embeddings": stated}
    assert read_spec(config).max_length == stated
    assert read_spec(config | {"rope_scaling": yarn}).max_length == max(stated, 131072)


@pytest.mark.parametrize(
    "keys", [{"attn_factor": 0.88}, {"mscale": 2.0, "mscale_all_dim": 0.5}, {"mscale": 2.0}]
)
def test_yarn_s_other_keys_mean_what_they_do_in_transformers(tiny, keys):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    folder = tiny("qwen3", max_position_embeddings=16, rope_scaling=yarn | keys)
    assert_matches(sash.LLM(folder), load_transformers(folder), token_ids(50), 5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "model_type 't5' is not supported; Sash runs cohere2"),
        ({"model_type": None}, "model_type None"),
        ({"sliding_window": 0}, "sliding_window must be a whole number of at least 1"),
        ({"sliding_window": "wide"}, "sliding_window"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 5}, "32 heads cannot be grouped over 5"),
        ({"head_dim": 1024}, "head size is 1024"),
        ({"head_dim": 2**31}, "head size is 2147483648"),
        ({"vocab_size": 0}, "vocab_size must be a whole number of at least 1"),
        ({"num_hidden_layers": 2**31}, "num_hidden_layers must be at most 4,096"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be"),
        ({"rope_theta": 10**400}, "rope_theta must be"),
        ({"model_type": "gpt_neo", "attention_types": [[["local"], 2**31]]}, "attention_types"),
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"rope_scaling": {"factor": 2.0}}, "config key factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        *(
            ({"quantization_config": {"quant_method": name.lower()}}, f"quantised with {name}")
            for name in ("AWQ", "GPTQ", "FP8", "bitsandbytes", "MXFP4")
        ),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization": {"bits": 4}}, "MLX"),
        (
            {
                "model_type": "phi3",
                "hidden_size": 64,
                "rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]},
            },
            "longrope is not",
        ),
        ({"model_type": "gpt_oss", "swiglu_limit": 5.0}, "swiglu_limit must be 7"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 of 8 experts"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        (
            {"model_type": "gemma4_text", "per_layer_config": {"1": {"sliding_window": 3}}},
            "sliding_window",
        ),
        ({"auto_map": {"AutoModelForCausalLM": "x.Y"}}, "auto_map"),
        ({"num_hidden_layers": 1, "layer_types": ["chunked_attention"]}, "layer_types"),
        ({"model_type": "llama", "sliding_window": 8}, "sliding_window is not supported for llama"),
        (
            {"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}},
            "use_bidirectional_attention",
        ),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5.0}}, "rope_theta"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"rms_norm_eps": True}, "rms_norm_eps must be a number"),
        ({"hidden_size": None}, "hidden_size must be"),
        ({"model_type": "mixtral", "num_experts": None}, "num_experts must be"),
        ({"model_type": "llama", "hidden_size": 4100}, "multiple of num_attention_heads"),
        ({"model_type": "cohere2", "sliding_window_pattern": 0}, "sliding_window_pattern"),
        ({"model_type": "gemma3", "text_config": []}, "text_config must be an object"),
        ({"model_type": "gemma4_text", "per_layer_config": {"30": {}}}, "layers 0 to 29"),
        ({"model_type": "gemma4_text", "rope_parameters": {"rope_theta": 5}}, "object for sliding"),
        ({"model_type": "gpt_neo", "num_layers": 3}, "attention_types must give"),
        ({"model_type": "gpt_neo", "attention_types": [[["local"] * 2, 4096]]}, "more than 4,096"),
        ({"model_type": "phi3", "rope_scaling": {"type": "yarn", "factor": 2}}, "longrope is not"),
        ({"model_type": "phi3", "rope_scaling": {"type": "linear", "factor": 2}}, "for phi3"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "truncate": "false"}}, "truncate must be"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}, "rope_theta": 1}, "'rope_theta': 1.0"),
    ],
)
def test_what_would_change_the_maths_is_refused_by_name(config, message):
    with pytest.raises(SashError, match=message):
        read_spec({"model_type": "mistral"} | config)
