"""For each of llama.cpp's architectures: the family, and the keys that are particular to it."""

from typing import Any

from sash.checkpoint.gguf.keys import Architecture, Keys
from sash.checkpoint.interface import GLOBAL, LOCAL
from sash.errors import SashError

Config = dict[str, Any]

ASSISTANT = "gemma4-assistant"
_SOFTMAX, _SIGMOID = 1, 2  # the values of expert_gating_func


def _plain(model_type: str) -> Architecture:
    return Architecture(lambda keys: {"model_type": model_type})


def _llama(keys: Keys) -> Config:
    """Mistral's family runs Llama too, and takes a window if the file has one."""
    if not (count := keys.get("expert_count", int)):
        keys.expect("expert_used_count", 0)
        return {"model_type": "mistral"}
    top = keys.uniform("expert_used_count")
    return {"model_type": "mixtral", "num_local_experts": count, "num_experts_per_tok": top}


def _mistral3(keys: Keys) -> Config:
    if not (rate := keys.get("attention.temperature_scale", float)):
        return _llama(keys)
    rope = keys.rope()[GLOBAL] | {"llama_4_scaling_beta": rate}
    return {"model_type": "ministral3", "rope_parameters": rope}


def _gemma(keys: Keys, layers_of_27b: int) -> Config:
    # No key holds the scale of scores, which differs only in the largest model.
    by_width = keys.require("embedding_length", int) // keys.uniform("attention.head_count")
    return {"query_pre_attn_scalar": by_width if keys.layers == layers_of_27b else keys.head_size()}


def _gemma2(keys: Keys) -> Config:
    return _gemma(keys, 46) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float) or None,
        "final_logit_softcapping": keys.get("final_logit_softcapping", float) or None,
    }


def _gemma3(keys: Keys) -> Config:
    cap = keys.get("final_logit_softcapping", float) or None
    return _gemma(keys, 62) | {"model_type": "gemma3_text", "final_logit_softcapping": cap}


def _gemma4(keys: Keys) -> Config:
    kinds, sizes = keys.layer_types(keys.window()), keys.by_layer("feed_forward_length")
    shared = keys.get("attention.shared_kv_layers", int, 0)
    doubled = [sizes[0] * (2 if i >= keys.layers - shared else 1) for i in range(keys.layers)]
    if sizes != doubled and len(set(sizes)) > 1:
        raise SashError("feed_forward_length may only double, in the layers that share keys")
    if kinds[-1] != GLOBAL:
        raise SashError("sliding_window_pattern must end with a global layer")
    head_sizes = {GLOBAL: keys.head_size(), LOCAL: keys.head_size("_swa")}
    key_heads = keys.by_layer("attention.head_count_kv")
    projections = {f"blk.{kinds.index(GLOBAL)}.attn_{part}.weight" for part in ("v", "qkv")}
    config: Config = {
        "model_type": "gemma4_text",
        "intermediate_size": sizes[0],
        "num_key_value_heads": key_heads[0],
        "use_double_wide_mlp": len(set(sizes)) > 1,
        "num_kv_shared_layers": shared,
        "attention_k_eq_v": projections.isdisjoint(keys.tensors),
        "per_layer_config": {
            str(index): {"head_dim": head_sizes[kind], "num_key_value_heads": key_heads[index]}
            for index, kind in enumerate(kinds)
        },
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": keys.shape_of("token_embd.weight")[0],
        "final_logit_softcapping": keys.get("final_logit_softcapping", float) or None,
    }
    experts = {
        "num_experts": keys.get("expert_count", int),
        "top_k_experts": keys.get("expert_used_count", int),
        "moe_intermediate_size": keys.get("expert_feed_forward_length", int),
    }
    return config | experts | {"enable_moe_block": "blk.0.ffn_gate_inp.weight" in keys.tensors}


def _gemma4_assistant(keys: Keys) -> Config:
    backbone = keys.require("embedding_length_out", int)
    return _gemma4(keys) | {"model_type": "gemma4_assistant", "backbone_hidden_size": backbone}


def _gpt_oss(keys: Keys) -> Config:
    keys.get("feed_forward_length", int)  # the same again
    return {
        "model_type": "gpt_oss",
        "num_local_experts": keys.require("expert_count", int),
        "num_experts_per_tok": keys.uniform("expert_used_count"),
        "intermediate_size": keys.uniform("expert_feed_forward_length"),
    }


def _cohere2(keys: Keys) -> Config:
    return {"model_type": "cohere2", "logit_scale": keys.require("logit_scale", float)}


def _experts(keys: Keys) -> Config:
    leading = keys.get("leading_dense_block_count", int, 0)
    return {
        "num_experts": keys.require("expert_count", int),
        "num_experts_per_tok": keys.uniform("expert_used_count"),
        "mlp_layer_types": ["dense" if i < leading else "sparse" for i in range(keys.layers)],
    }


def _cohere2_moe(keys: Keys) -> Config:
    size, shared = (
        keys.uniform("expert_feed_forward_length"),
        keys.get("expert_shared_count", int, 0),
    )
    keys.expect("expert_shared_feed_forward_length", size * shared)
    keys.expect("expert_weights_scale", 1.0)
    function = keys.get("expert_gating_func", int) or _SIGMOID
    return (
        _cohere2(keys)
        | _experts(keys)
        | {
            "model_type": "cohere2_moe",
            "intermediate_size": size,
            "prefix_dense_intermediate_size": keys.uniform("feed_forward_length"),
            "num_shared_experts": shared,
            "expert_selection_fn": {_SOFTMAX: "softmax", _SIGMOID: "sigmoid"}.get(
                function, str(function)
            ),
            "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        }
    )


def _laguna(keys: Keys) -> Config:
    for key, value in (("gating_func", _SIGMOID), ("weights_norm", True), ("shared_count", 1)):
        keys.expect(f"expert_{key}", value)
    heads = keys.by_layer("attention.head_count")
    per_head = keys.shape_of("blk.0.attn_gate.weight")[0] == heads[0]
    return _experts(keys) | {
        "model_type": "laguna",
        "num_attention_heads": heads[0],
        "num_attention_heads_per_layer": heads,
        "gating": "per-head" if per_head else "per-element",
        "moe_intermediate_size": keys.uniform("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.require("expert_shared_feed_forward_length", int),
        "moe_routed_scaling_factor": keys.get("expert_weights_scale", float) or 1.0,
        "sliding_window": keys.window() or 1,  # the family needs one, even with no local layer
    }


def _muse_glimmer(keys: Keys) -> Config:
    return {
        "model_type": "muse_glimmer",
        "output_multiplier": keys.require("logit_scale", float),
        "final_logit_softcapping": keys.require("final_logit_softcapping", float),
        "layer_rope_theta": [int(kind == LOCAL) for kind in keys.layer_types(keys.window())],
        "qk_scale_factor": 1.0,  # the converter makes it the gain of the queries' norm
    }


def _qwen(model_type: str) -> Architecture:
    def config(keys: Keys) -> Config:
        rope = keys.rope()
        for block in rope.values():
            # Qwen's configs give it as attn_factor, which both transformers and llama.cpp ignore.
            block.pop("attention_factor", None)
        return {"model_type": model_type, "use_sliding_window": True, "rope_parameters": rope}

    return Architecture(config)


def _labels(keys: Keys) -> Config:
    if "cls.output.weight" not in keys.tensors:
        return {}
    labels = keys.shape_of("cls.output.weight")[0]
    return {"architectures": ["ForSequenceClassification"], "num_labels": labels}


def _bert(keys: Keys) -> Config:
    """RoBERTa and XLM-R too, whose unused first positions the converter has cut off."""
    types = keys.shape_of("token_types.weight")[0]
    return _labels(keys) | {"model_type": "bert", "type_vocab_size": types}


def _modernbert(keys: Keys) -> Config:
    return _labels(keys) | {
        "model_type": "modernbert",
        "local_attention": keys.window() or 1,
        "norm_eps": keys.require("attention.layer_norm_epsilon", float),
        "norm_bias": "output_norm.bias" in keys.tensors,
        "hidden_activation": keys.get("hidden_activation", str, "gelu"),
        "classifier_pooling": "cls" if keys.get("classifier.pooling_type", int) == 2 else "mean",
        "classifier_activation": keys.get("classifier.activation", str, "gelu"),
    }


def _gemma_embedding(keys: Keys) -> Config:
    return _gemma3(keys) | {"use_bidirectional_attention": True}


def _gemma_embedding2(keys: Keys) -> Config:
    return _gemma4(keys) | {
        "model_type": "embedding_gemma2_text",
        "sliding_window": keys.require("attention.sliding_window", int) // 2,
        "embedding_dim": keys.require("embedding_length_out", int),
    }


_PARALLEL = {"before_mlp": "attn_norm", "before_experts": "attn_norm"}
ARCHITECTURES = {
    "bert": Architecture(_bert, is_encoder=True),
    "cohere2": Architecture(_cohere2, period=4, names=_PARALLEL),
    "cohere2moe": Architecture(_cohere2_moe, period=4, global_first=True, names=_PARALLEL),
    "exaone4": Architecture(lambda _: {"model_type": "exaone4"}, period=4),
    "gemma-embedding": Architecture(
        _gemma_embedding, period=6, scales_local_rope=False, is_encoder=True
    ),
    "gemma-embedding2": Architecture(
        _gemma_embedding2, period=6, scales_local_rope=False, is_encoder=True
    ),
    "gemma2": Architecture(_gemma2, period=2),
    "gemma3": Architecture(_gemma3, period=6, scales_local_rope=False),
    "gemma4": Architecture(
        _gemma4,
        period=6,
        scales_local_rope=False,
        names={"before_experts": "pre_ffw_norm_2"},
    ),
    ASSISTANT: Architecture(_gemma4_assistant, period=6, scales_local_rope=False, is_drafter=True),
    "gpt-oss": Architecture(_gpt_oss, period=2, names={"before_experts": "post_attention_norm"}),
    "laguna": Architecture(_laguna, period=4, global_first=True, scales_local_rope=False),
    "llama": Architecture(_llama, pairs_neighbours=True),
    "mistral3": Architecture(_mistral3, pairs_neighbours=True),
    "modern-bert": Architecture(_modernbert, period=3, global_first=True, is_encoder=True),
    "muse-glimmer": Architecture(_muse_glimmer, period=4, pairs_neighbours=True),
    "olmo2": Architecture(lambda _: {"model_type": "olmo3"}, period=4, scales_local_rope=False),
    "phi3": _plain("phi3"),
    "qwen2": _qwen("qwen2"),
    "qwen3": _qwen("qwen3"),
    "starcoder2": _plain("starcoder2"),
}
