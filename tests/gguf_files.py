"""Writes GGUF files as llama.cpp's converter would, with the gguf package's names and writer."""

import re

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file

TYPES = gguf.GGMLQuantizationType
QUANTIZED = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()
ARCHITECTURES = {
    **dict.fromkeys(["llama", "mistral", "ministral", "mixtral"], "llama"),
    **dict.fromkeys(["gemma4", "gemma4_text", "gemma4_unified"], "gemma4"),
    **dict.fromkeys(["gemma3", "gemma3_text"], "gemma3"),
    **dict.fromkeys(["mistral3", "ministral3"], "mistral3"),
    **{name: name for name in "cohere2 exaone4 gemma2 laguna phi3 qwen2 qwen3 starcoder2".split()},
    "cohere2_moe": "cohere2moe",
    "gpt_oss": "gpt-oss",
    "muse_glimmer": "muse-glimmer",
    "olmo3": "olmo2",
}
# Where a block keeps its float16 scale and minimum, if not at its start.
_SCALES = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208]}
_SCALES |= {name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "prefix_dense_intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_attention_heads_per_layer": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "sliding_window": "attention.sliding_window",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "norm_epsilon": "attention.layer_norm_epsilon",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logit_scale",
    "output_multiplier": "logit_scale",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_routed_scaling_factor": "expert_weights_scale",
    "num_shared_experts": "expert_shared_count",
    "norm_topk_prob": "expert_weights_norm",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
_ROPE_KEYS = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}


def random_blocks(kind, rows, columns, rng, spread=1.0):
    """Random bytes, with scales that give the values about that spread."""
    size, width = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    blocks = rng.integers(256, size=(rows * columns // size, width), dtype=np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = rng.integers(-2, 1, len(blocks)) + 126 + round(np.log2(spread))
        return blocks.reshape(rows, -1)

    def with_scales(largest):
        for place in _SCALES.get(kind, [0]):
            scales = rng.uniform(-largest, largest, (len(blocks), 1)).astype(np.float16)
            blocks[:, place : place + 2] = scales.view(np.uint8)
        return blocks.reshape(rows, -1)

    return with_scales(spread / gguf.dequantize(with_scales(1), TYPES[kind]).std())


def converted(folder):
    """The architecture, keys and float32 tensors of a checkpoint that transformers saved."""
    whole = transformers.AutoConfig.from_pretrained(folder)
    name, config = ARCHITECTURES[whole.model_type], whole.get_text_config()
    tensors = _tensors(load_file(folder / "model.safetensors"), name, config)
    keys = _keys(name, config, tensors)
    return name, {f"{name}.{key}": value for key, value in keys.items()}, tensors


def write(path, architecture, keys, tensors, **options):
    """A tensor is an array, or a pair of bytes and their type. A key of None is left out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        array, kind = (tensor[0], TYPES[tensor[1]]) if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _keys(name, config, tensors):
    stored, layers = config.to_dict(), config.per_layer_config
    keys = {ours: stored[key] for key, ours in _KEYS.items() if stored.get(key) is not None}
    kinds = stored.get("layer_types") or ["sliding_attention"] * len(layers)
    keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    for kind, suffix in (("full_attention", ""), ("sliding_attention", "_swa")):
        layer = layers[kinds.index(kind) if kind in kinds else 0]
        size = getattr(layer, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        rope = config.rope_parameters.get(kind, config.rope_parameters)
        keys[f"attention.key_length{suffix}"] = keys[f"attention.value_length{suffix}"] = size
        keys[f"rope.freq_base{suffix}"] = float(rope["rope_theta"])
        rotated = int(size * rope.get("partial_rotary_factor", 1))
        if rope["rope_type"] == "proportional":
            divisors = np.where(np.arange(size // 2) < rotated // 2, 1, 1e30)
            tensors["rope_freqs.weight"], rotated = divisors.astype(np.float32), size
        elif not suffix and rope["rope_type"] != "default":
            keys["rope.scaling.type"] = rope["rope_type"]
            keys |= {ours: rope.get(key) for key, ours in _ROPE_KEYS.items()}
        keys[f"rope.dimension_count{suffix}"] = rotated
    if name == "gemma2":
        keys["attn_logit_softcapping"] = config.attn_logit_softcapping
    if name == "gemma4":
        keys["attention.head_count_kv"] = [layer.num_key_value_heads for layer in layers]
        keys["feed_forward_length"] = [
            len(tensors[f"blk.{index}.ffn_up.weight"]) for index in range(len(layers))
        ]
    if name in ("gpt-oss", "cohere2moe"):
        keys["expert_feed_forward_length"] = config.intermediate_size
    if "mlp_layer_types" in stored:
        keys["leading_dense_block_count"] = config.mlp_layer_types.count("dense")
    return keys


def _tensors(weights, name, config):
    # The package may be older than these architectures, whose names are those of others.
    similar = {"laguna": "dots1", "cohere2moe": "dots1", "muse-glimmer": "gemma3"}.get(name, name)
    kind = next(kind for kind, spelt in gguf.MODEL_ARCH_NAMES.items() if spelt == similar)
    names, tensors = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for key, weight in _text_weights(weights, name, config):
        key, part = re.fullmatch(r"(.*?)(\.weight|\.bias|(?<=router)\.scale|)", key).groups()
        if name in ("gemma2", "gemma3") and key.endswith("norm"):
            weight = weight + 1
        if name == "muse-glimmer" and key.endswith("layernorm"):
            weight = weight + 1
        if name in ("llama", "mistral3", "muse-glimmer") and key.endswith(("q_proj", "k_proj")):
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        if key.endswith("router.per_expert_scale"):
            key, part = key.replace("router.per_expert_scale", "experts.down_proj"), ".scale"
        target = names.get_name(
            key + (".proj" if key.endswith(".router") and part == ".scale" else "")
        )
        if gate := re.fullmatch(r"model\.layers\.(\d+)\.self_attn\.g(ate)?_proj", key):
            target = f"blk.{gate[1]}.attn_gate"
        assert target, key
        tensors[target + (part or ".weight")] = weight.numpy()
    return tensors


def _text_weights(weights, name, config):
    """Under the names and in the shapes that the package's table knows."""
    experts = {}
    for key, weight in weights.items():
        key = re.sub(r"^(model\.language_model|language_model\.model)\.", "model.", key)
        key = key.removeprefix("language_model.").replace("correction_bias", "correction.bias")
        key = key.replace("experts.e_score", "gate.e_score")
        if re.search("vision|multi_modal", key):
            continue
        if found := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", key):
            stacked = found[1].replace("block_sparse_moe", "feed_forward") + found[3]
            stacked = stacked.removeprefix("model.") if name == "llama" else stacked
            experts.setdefault(stacked, {})[int(found[2])] = weight
        elif name == "gpt-oss" and "experts" in key:
            key = key.replace("_bias", ".bias")
            weight = weight if key.endswith("bias") else weight.mT
            if "gate_up" in key:
                yield key.replace("gate_up", "gate"), weight[:, ::2]
                key, weight = key.replace("gate_up", "up"), weight[:, 1::2]
            yield key, weight
        else:
            yield key, weight
            if name == "muse-glimmer" and key.endswith("q_proj.weight"):
                ones = torch.ones(config.head_dim, device="cpu")
                yield key.replace("q_proj", "q_norm"), ones * config.qk_scale_factor
                yield key.replace("q_proj", "k_norm"), ones
    for key, parts in experts.items():
        yield key, torch.stack([parts[index] for index in sorted(parts)])
