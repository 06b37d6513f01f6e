"""The benchmarks' checkpoints as GGUF files, quantized by llama.cpp's own program."""

import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from benchmarks.checkpoints import SHAPES, checkpoint
from benchmarks.worker import HOME

TYPES = gguf.GGMLQuantizationType
_KEYS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}


def ensure_gguf(name: str, kind: str = "BF16") -> Path:
    """Of one of `SHAPES`. It has no vocabulary."""
    return quantized(checkpoint(name), kind, lambda path: _write(name, path))


def quantized(folder: Path, kind: str, convert: Callable[[Path], object]) -> Path:
    """The file beside the folder, made if it is missing. `convert` writes the one in bfloat16."""
    if not (path := Path(f"{folder}-{kind}.gguf")).exists():
        partial = path.with_suffix(".partial")
        if kind == "BF16":
            convert(partial)
        else:
            whole = quantized(folder, "BF16", convert)
            command = [HOME / "llama/native/llama-quantize", whole, partial, kind]
            subprocess.run(command, check=True, capture_output=True)
        partial.rename(path)
    return path


def _write(name: str, path: Path) -> None:
    config, is_gemma = SHAPES[name], SHAPES[name]["model_type"] == "gemma3_text"
    architecture = gguf.MODEL_ARCH.GEMMA3 if is_gemma else gguf.MODEL_ARCH.GPT_OSS
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    for key in _KEYS.keys() & config.keys():
        writer.add_uint32(f"{writer.arch}.{_KEYS[key]}", config[key])
    if not is_gemma:
        writer.add_expert_feed_forward_length(config["intermediate_size"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for key, weight in _tensors(checkpoint(name)):
        target = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if weight.dtype == torch.uint8:
            writer.add_tensor(target, weight.numpy(), raw_dtype=TYPES.MXFP4)
        elif weight.ndim == 1 or key.endswith((".bias", "router.weight")):
            writer.add_tensor(target, (weight.float() + is_gemma).numpy())
        else:
            writer.add_tensor(target, weight.view(torch.int16).numpy(), raw_dtype=TYPES.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """gpt-oss's experts get GGUF's shapes. Their codes are random, so the order does not matter."""
    weights = {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}
    for key, weight in weights.items():
        if key.endswith("_blocks"):
            scales = weights[key.replace("_blocks", "_scales")]
            weight = torch.cat([scales[..., None], weight], dim=3).flatten(2)
        key = key.replace("_blocks", ".weight").replace("_bias", ".bias")
        key = key.replace("sinks", "sinks.weight")
        if "gate_up" in key and not key.endswith("_scales"):
            yield key.replace("gate_up", "gate"), weight[:, ::2].contiguous()
            yield key.replace("gate_up", "up"), weight[:, 1::2].contiguous()
        elif not key.endswith("_scales"):
            yield key, weight
