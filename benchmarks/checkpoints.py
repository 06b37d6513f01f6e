"""Trained models, and published shapes with seeded random weights, which run just as fast."""

import json
import math
import subprocess
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.worker import HOME, OPENVINO

_GEMMA3 = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "dtype": "bfloat16",
    "vocab_size": 262_144,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
}
SHAPES: dict[str, dict[str, Any]] = {
    "gemma-3-270m": _GEMMA3
    | {"num_hidden_layers": 18, "hidden_size": 640, "intermediate_size": 2048},
    "gemma-3-1b": _GEMMA3
    | {"num_hidden_layers": 26, "hidden_size": 1152, "intermediate_size": 6912},
    "gpt-oss-4-layers": {  # of the 20b's 24
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "dtype": "bfloat16",
        "quantization_config": {"quant_method": "mxfp4"},
        "vocab_size": 201_088,
        "num_hidden_layers": 4,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "max_position_embeddings": 131_072,
    },
}
SHAPES["gemma-4-e2b"] = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "vocab_size": 262_144,
    "num_hidden_layers": 35,
    "num_kv_shared_layers": 20,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "use_double_wide_mlp": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 131_072,
}
# With fewer layers than the published ones, so that a race on two cores takes minutes.
SHAPES["gemma-3-4b-12-layers"] = _GEMMA3 | {
    "num_hidden_layers": 12,
    "hidden_size": 2560,
    "intermediate_size": 10_240,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 1024,
    "max_position_embeddings": 131_072,
}

_NOISE = 50_000_017  # a prime, so that no two rows of a matrix are alike


def checkpoint(name: str) -> Path:
    """The folder of one of `SHAPES`, or of a model on the hub."""
    folder = HOME / "models" / name
    if name not in SHAPES:
        for file in ("tokenizer.json", "tokenizer_config.json", "model.safetensors", "config.json"):
            if not (folder / file).exists():
                hf_hub_download(name, file, local_dir=folder)
    elif not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        # Every tensor is cut from one stretch of noise, since billions of draws take minutes.
        shapes, generator = _tensor_shapes(SHAPES[name]), torch.Generator().manual_seed(0)
        noise = (0.02 * torch.randn(_NOISE, generator=generator)).bfloat16()
        noise = noise.repeat(max(map(math.prod, shapes.values())) // _NOISE + 2)

        def tensor(start: int, key: str) -> torch.Tensor:
            if key.endswith("_scales"):
                return torch.full(shapes[key], 120, dtype=torch.uint8)
            source = noise.view(torch.uint8) if key.endswith("_blocks") else noise
            return source[start : start + math.prod(shapes[key])].view(shapes[key]).clone()

        tensors = {key: tensor(start, key) for start, key in enumerate(shapes)}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        AutoConfig.for_model(**SHAPES[name]).save_pretrained(folder)
        written = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(written | SHAPES[name]))
    return folder


def with_words(name: str) -> Path:
    """The same weights, with a chat template and a tokenizer whose token `n` is the word `wn`."""
    source, folder = checkpoint(name), HOME / "models" / f"{name}-words"
    if not folder.exists():
        special = ["<pad>", "<eos>", "<bos>", "<unk>", "<system>", "<user>", "<assistant>"]
        words = [f"▁w{token}" for token in range(len(special), SHAPES[name]["vocab_size"])]
        backend = Tokenizer(
            models.WordLevel({w: n for n, w in enumerate(special + words)}, "<unk>")
        )
        backend.add_special_tokens(special)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        template = (
            "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}<assistant>"
        )
        PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="<eos>", chat_template=template
        ).save_pretrained(folder)
        for file in ("config.json", "model.safetensors"):
            (folder / file).symlink_to(source / file)
    return folder


def for_openvino(name: str) -> Path | None:
    """The same weights in OpenVINO's own int4, or None if its exporter refuses the model."""
    if not (folder := HOME / "models" / f"{name}-openvino").exists():
        group = 32 if SHAPES[name]["hidden_size"] % 128 else 128  # it must divide every row
        options = ["--task=text-generation-with-past", "--weight-format=int4", "--sym"]
        command = [OPENVINO / "optimum-cli", "export", "openvino", "-m", with_words(name), *options]
        folder.mkdir()
        with (folder / "export.log").open("w") as log:
            words = [*command, f"--group-size={group}", "--disable-convert-tokenizer", folder]
            subprocess.run(words, stdout=log, stderr=log, check=False)
        (folder / "generation_config.json").write_text('{"eos_token_id": 1}')  # it needs one
    return folder if (folder / "openvino_model.bin").exists() else None


def _tensor_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    shapes = {key: tuple(weight.shape) for key, weight in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    for key in [key for key in shapes if ".experts." in key and key.endswith("_proj")]:
        experts, inputs, outputs = shapes.pop(key)  # which are stored in MXFP4
        shapes[f"{key}_scales"] = experts, outputs, inputs // 32
        shapes[f"{key}_blocks"] = experts, outputs, inputs // 32, 16
    return shapes
