"""Tiny models that see, pictures for them, and what transformers makes of both."""

import base64
import io
import json
import re

import gguf
import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import gguf_files
from support import TINY, load_transformers, save_tiny

TEMPLATE = (
    "<bos>{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}"
    "<eot>\n{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
_SPECIAL = (
    "<pad> <bos> <eot> <turn> <soft> <start_of_image> <end_of_image> <|image> <image|>".split()
)
_PIECES = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
SOFT = _SPECIAL.index("<soft>")

_SIGLIP = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 36, "patch_size": 2}
_TOWER = TINY["gemma4"]["vision_config"] | {"num_hidden_layers": 3, "num_attention_heads": 2}
_TOWER |= {"head_dim": 8, "intermediate_size": 40, "position_embedding_size": 560}
_TOWER |= {"patch_size": 2, "pooling_kernel_size": 2}
_DIRECT = {"mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 280}
_DIRECT |= {"patch_size": 2, "pooling_kernel_size": 2}
_NARROW = {"head_dim": 4, "global_head_dim": 8}  # see support.py
_BOTH_WAYS = TINY["gemma4_unified_text"] | {"use_bidirectional_attention": "vision"}
# Each has a family, a text config and a vision config. An image has 81 tokens, or up to 70.
MODELS = {
    "gemma3": ("gemma3", TINY["gemma3_text"] | {"query_pre_attn_scalar": 16}, _SIGLIP),
    "gemma3-wide": ("gemma3", TINY["gemma3_text"] | {"sliding_window": 100}, _SIGLIP),
    "gemma4-causal": (
        "gemma4",
        TINY["gemma4_text"] | _NARROW | {"enable_moe_block": False},
        _TOWER | {"use_clipped_linears": True},
    ),
    "gemma4": (
        "gemma4",
        _BOTH_WAYS | {"hidden_size_per_layer_input": 0, "sliding_window": 40},
        _TOWER | {"standardize": True, "num_key_value_heads": 2},
    ),
    "gemma4-direct": ("gemma4_unified", _BOTH_WAYS, _DIRECT),
}


def save_seeing(folder, name, dtype=torch.float32, tokens=70):
    family, text, vision = MODELS[name]
    ids = {"image_token_index" if family == "gemma3" else "image_token_id": SOFT}
    more = {"mm_tokens_per_image": 81} if family == "gemma3" else {}
    save_tiny(folder, family, text_config=text, vision_config=vision, **ids, **more)
    weights, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for key, weight in weights.items():  # buffers, which start as no-ops
        if key.endswith(("_min", "_max")):
            weight.fill_(rng.uniform(0.7, 1.6) * (-1 if key.endswith("_min") else 1))
        elif key.endswith(("std_bias", "std_scale")):
            weight.copy_(torch.from_numpy(rng.uniform(0.5, 2, len(weight))))
    weights = {key: weight.to(dtype) for key, weight in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(_PIECES)}, [("Ċ", "Ċ")]))
    backend.add_special_tokens(_SPECIAL)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eot>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    processor = {"image_processor": {"max_soft_tokens": tokens}}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def picture(seed=0, size=(50, 30)):
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else encoded(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def says(*parts, role="user"):
    """A message of texts and of images, in any form that the library takes."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    ]
    return {"role": role, "content": content}


def shows(*images):
    """As `says`, but a string is a URL or a path."""
    return {"role": "user", "content": [{"type": "image", "image": image} for image in images]}


def image_inputs(config, images, max_tokens=70):
    """transformers' inputs for those images, and the text that its processor puts for each."""
    vision = config.vision_config
    if config.model_type == "gemma3":
        size = dict.fromkeys(["height", "width"], vision.image_size)
        inputs = transformers.Gemma3ImageProcessorPil(size=size)(images, return_tensors="pt")
        text = f"\n\n<start_of_image>{'<soft>' * config.mm_tokens_per_image}<end_of_image>\n\n"
        return {"pixel_values": inputs["pixel_values"]}, [text] * len(images)
    patch, pooling = vision.patch_size, vision.pooling_kernel_size
    if config.model_type == "gemma4_unified":  # whose own processor needs torchvision
        patch, pooling = patch * pooling, 1
    inputs = transformers.Gemma4ImageProcessorPil(
        patch_size=patch, pooling_kernel_size=pooling, max_soft_tokens=max_tokens
    )(images, return_tensors="pt")
    counts = inputs.pop("num_soft_tokens_per_image")
    return dict(inputs), [f"<|image>{'<soft>' * int(count)}<image|>" for count in counts]


@torch.no_grad()
def expected_log_probs(folder, messages, reply, both_ways=True, max_tokens=70):
    """The prompt's length, and the log-probabilities before each token of the reply."""
    model, tokenizer = load_transformers(folder), transformers.AutoTokenizer.from_pretrained(folder)
    images = [part["image"] for m in messages for part in m["content"] if "image" in part]
    with torch.device("cpu"):
        inputs, frames = image_inputs(model.config, images, max_tokens)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    prompt = tokenizer.encode(re.sub("<image>", lambda _: frames.pop(0), text))
    # A token that the model draws is text, even if it has the placeholder's id.
    tokens = torch.tensor([prompt + [0 if token == SOFT else token for token in reply]])
    assert SOFT not in reply[:-1]
    kind = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
    # As `generate` does. The forward pass of Gemma 4 12B alone would open its global layers too.
    masks = model.create_masks_for_generate(
        model.config,
        model.get_input_embeddings()(tokens),
        None,
        None,
        torch.arange(tokens.shape[1])[None],
        **{kind: (tokens == SOFT).long() * both_ways},
    )
    inputs = {name: x.to(tokens.device) for name, x in inputs.items()}
    logits = model(input_ids=tokens, attention_mask=masks, use_cache=False, **inputs).logits[0]
    return len(prompt), logits[len(prompt) - 1 : -1].log_softmax(-1)


def error_of(llm, folder, messages, **options):
    """How far a short reply's likeliest tokens are from transformers' log-probabilities."""
    out = llm.chat(messages, **GREEDY, top_logprobs=8)
    length, expected = expected_log_probs(folder, messages, out.tokens, **options)
    assert out.stats.prompt_tokens == length
    pairs = zip(expected, out.top_logprobs, strict=True)
    return max(abs(row[token].item() - value) for row, top in pairs for token, value in top)


GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logit_bias": {SOFT: -100}}


def as_gguf(folder):
    """The architecture, keys and tensors of the decoder, and the keys and tensors of its tower."""
    name, keys, tensors = gguf_files.converted(folder)
    keys |= {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": _PIECES,
        "tokenizer.ggml.token_type": [3 if piece in _SPECIAL else 1 for piece in _PIECES],
        "tokenizer.ggml.merges": ["Ċ Ċ"],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }
    config = transformers.AutoConfig.from_pretrained(folder)
    vision, is_siglip = config.vision_config.to_dict(), name == "gemma3"
    tower_keys = {
        "projector_type": {"gemma3": "gemma3", "gemma4": "gemma4v"}.get(
            config.model_type, "gemma4uv"
        ),
        "projection_dim": config.text_config.hidden_size,
        "projector.scale_factor": 2,
        "image_size": vision.get("image_size", 224),
        "patch_size": vision["patch_size"],
        "embedding_length": vision.get("hidden_size") or vision["mm_embed_dim"],
        "feed_forward_length": vision.get("intermediate_size", 0),
        "block_count": vision.get("num_hidden_layers", 0),
        "attention.head_count": vision.get("num_attention_heads", 0),
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [0.5 if is_siglip else 0.0] * 3,
        "image_std": [0.5 if is_siglip else 1.0] * 3,
    }
    weights = load_file(folder / "model.safetensors")
    return name, keys, tensors, tower_keys, dict(_tower_tensors(weights))


def _tower_tensors(weights):
    """With the gguf package's names where it has them."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    newer = {
        "patch_dense": "v.patch_embd",
        "pos_embedding": "v.position_embd",
        "pos_norm": "v.patch_norm.3",
        "patch_ln1": "v.patch_norm.1",
        "patch_ln2": "v.patch_norm.2",
        "embedding_projection": "mm.input_projection",
    }
    for key, weight in weights.items():
        if not re.search("vision|multi_modal", key) or ".head." in key:
            continue
        key = re.sub(r"^(model\.)?", "model.", key).replace(
            "projection_weight", "projection.weight"
        )
        key = key.replace(".linear.", ".")
        key, part = re.fullmatch(r"(.*?)(\.weight|\.bias|\.\w+put_m..|)", key).groups()
        if re.search("input_proj$|patch_dense|patch_ln1", key) and weight.shape[-1] % 3 == 0:
            if part == ".weight" or "ln1" in key:
                weight = weight.unflatten(-1, (-1, 3)).transpose(-1, -2).flatten(-2)
            if key.endswith("input_proj"):
                weight = weight.unflatten(1, (3, 2, 2))
        weight = weight.transpose(0, 1) if key.endswith("pos_embedding") else weight
        weight = weight + 1 if "soft_emb_norm" in key else weight
        spellings = [
            key.replace("model.vision_tower.encoder.", "vision_model.model."),
            re.sub(r"^model\.vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", key),
            key.removeprefix("model."),
        ]
        is_siglip = any("multi_modal" in other for other in weights)
        found = (names.get_name(x + end) for x in spellings[is_siglip:] for end in ("", ".linear"))
        target = newer.get(key.rpartition(".")[2]) or next(filter(None, found))
        yield target + (part or ("" if "std_" in key else ".weight")), np.atleast_1d(weight.numpy())
