"""Oracles and tiny checkpoints. No oracle uses Sash's own rule or kernels."""

import json
import random
import re
import shutil
import sys
from collections import Counter
from contextlib import contextmanager
from itertools import count, pairwise
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

import sash
from sash.kernels.program import Embed
from sash.kernels.step import Step
from sash.kernels.tensor_paths import choose_kernels

GPT_NEO = "EleutherAI/gpt-neo-125m"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = Path(__file__).parent.parent / "examples" / "sash-windows.txt"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
VOCABULARY = 301
LAYER_TYPES = {"L": "sliding_attention", "G": "full_attention"}

transformers.logging.disable_progress_bar()


def dense_attention(
    q, k, v, window=None, scale=None, softcap=None, sinks=None, dtype=torch.float64
):
    """Attention under a dense mask, which `window` may be itself, with every step in `dtype`."""
    q, k, v = (x.to(dtype) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    length = k.shape[2]
    mask = window
    if not isinstance(window, torch.Tensor):
        mask = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
    scores = scores.masked_fill(~mask[length - q.shape[2] :], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(dtype)[:, None, None].expand_as(scores[..., :1])], -1)
    return scores.softmax(-1)[..., :length] @ v


def assert_exact(out, q, k, v, window=None, **options):
    """The promise: at most twice plain PyTorch's error (thrice with a cap), plus one rounding."""
    truth = dense_attention(q, k, v, window, **options)
    plain = dense_attention(q, k, v, window, **options, dtype=q.dtype)
    allowed = (3 if options.get("softcap") else 2) * (plain - truth).abs().max()
    allowed += torch.finfo(q.dtype).eps * truth.abs().max()
    if q.dtype == torch.float32:
        allowed = 1e-5  # both are at rounding level, where their ratio is chance
    assert out.shape == q.shape
    assert out.dtype == q.dtype
    assert (out - truth).abs().max() <= allowed


def heads(tokens, query_heads=4, key_heads=2, size=16, batch=1, dtype=torch.float32):
    return tuple(
        torch.randn(batch, count, tokens, size).to(dtype)
        for count in (query_heads, key_heads, key_heads)
    )


def token_ids(count, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(VOCABULARY) for _ in range(count)]


_ROTARY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 40,
    "intermediate_size": 72,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
}
_GEMMA = _ROTARY | {"sliding_window": 8, "query_pre_attn_scalar": 24}
TINY = {
    "llama": _ROTARY,
    "mistral": _ROTARY | {"sliding_window": 8},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | {
        "num_hidden_layers": 5,
        "sliding_window_pattern": 3,
        "attn_logit_softcapping": 1.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gpt_neo": {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "num_layers": 4,
        "num_heads": 3,
        "attention_types": [[["global", "local"], 2]],
        "window_size": 8,
        "max_position_embeddings": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
}
TINY["gemma3"] = {
    "text_config": TINY["gemma3_text"],
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 16,
        "patch_size": 8,
    },
    "mm_tokens_per_image": 4,
}
_WINDOWED = _ROTARY | {"sliding_window": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# These have no head_dim in their configs.
_IMPLIED = {key: value for key, value in _WINDOWED.items() if key != "head_dim"} | {
    "hidden_size": 48
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
TINY |= {
    "ministral": _WINDOWED | {"layer_types": [LAYER_TYPES[c] for c in "GLL"]},
    "mixtral": _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": _WINDOWED
    | {"num_local_experts": 5, "num_experts_per_tok": 3, "swiglu_limit": 7.0, "rope_theta": 150000}
    | {"rope_scaling": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}},
    "cohere2": _IMPLIED | {"sliding_window_pattern": 2, "logit_scale": 0.25},
    "olmo3": _IMPLIED
    | {
        "num_hidden_layers": 4,
        "rope_theta": 500000,
        "rope_scaling": _YARN | {"attention_factor": 1.2},
    },
    "exaone4": _WINDOWED
    | {"sliding_window_pattern": "LGL", "layer_types": [LAYER_TYPES[c] for c in "LGL"]},
    "starcoder2": _IMPLIED | {"norm_type": "layer_norm", "mlp_type": "default"},
    "qwen2": _IMPLIED | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": _WINDOWED | {"use_sliding_window": True, "max_window_layers": 2},
    "phi3": _IMPLIED | {"partial_rotary_factor": 0.5},
    "gemma4_text": _WINDOWED
    | {
        "num_hidden_layers": 5,
        "layer_types": [LAYER_TYPES[c] for c in "LGLLG"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 12,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
        "final_logit_softcapping": 3.0,
    },
}
TINY["gemma4"] = {
    "text_config": TINY["gemma4_text"]
    | {
        "enable_moe_block": False,
        "attention_k_eq_v": False,
        "use_bidirectional_attention": "vision",
    },
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "position_embedding_size": 8,
    },
}


_UNIFIED = {
    key: value
    for key, value in TINY["gemma4_text"].items()
    if not re.search("per_layer_input|moe|experts", key)
}
# Its scores are unscaled. With wider heads, transformers' own float32 is 3e-5 from its float64.
_UNIFIED |= {"head_dim": 4, "global_head_dim": 8}
_SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SMALL_TOWER |= {"num_attention_heads": 1, "patch_size": 2}
_GROWING = _YARN | {"rope_theta": 1e4, "original_max_position_embeddings": 96}
_GROWING |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "num_hidden_layers": 4}
TINY |= {
    "gemma4_unified_text": _UNIFIED,
    "gemma4_unified": {
        "text_config": _UNIFIED | {"num_kv_shared_layers": 1},
        "vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4},
    },
    "ministral3": _WINDOWED | {"rope_parameters": _GROWING},
    "mistral3": {
        "text_config": _ROTARY | {"model_type": "ministral3", "rope_parameters": _GROWING},
        "vision_config": _SMALL_TOWER | {"model_type": "pixtral", "image_size": 8},
    },
    "laguna": _WINDOWED
    | _EXPERTS
    | {
        "layer_types": [LAYER_TYPES[c] for c in "GLLL"],
        "num_attention_heads_per_layer": [4, 6, 6, 2],
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 20,
        "moe_routed_scaling_factor": 2.5,
        "rope_parameters": {
            "full_attention": _YARN | {"rope_theta": 5e4, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "muse_glimmer": {
        "text_config": _WINDOWED | {"num_hidden_layers": 4, "final_logit_softcapping": 3.0},
        "vision_config": _SMALL_TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
        "out_hidden_size": 8,
        "projector_hidden_size": 8,
    },
    "cohere2_moe": _WINDOWED
    | _EXPERTS
    | {
        "first_k_dense_replace": 1,
        "prefix_dense_intermediate_size": 56,
        "sliding_window_pattern": 2,
        "num_shared_experts": 2,
        "expert_selection_fn": "sigmoid",
        "logit_scale": 0.25,
    },
}


def _auto_class(config):
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def save_tiny(folder, family, layout=None, dtype=torch.float32, shard="1GB", **overrides):
    if layout:
        overrides |= {
            "layer_types": [LAYER_TYPES[c] for c in layout],
            "num_hidden_layers": len(layout),
        }
    config = transformers.AutoConfig.for_model(
        family, **json.loads(json.dumps(TINY[family] | overrides))
    )
    model = randomized(_auto_class(config).from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


def randomized(model):
    """Weights large enough that the window, the caps and every gain and bias show in the output."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        scalars = [
            buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")
        ]
        for weight in (*model.parameters(), *scalars):
            noise = torch.randn(weight.shape, generator=generator, device="cpu").to(weight.device)
            if weight.ndim == 1:
                weight += 0.3 * noise
            else:
                weight.copy_(noise * weight.shape[-1] ** -0.5)
    return model


def load_transformers(model, dtype=torch.float32):
    with torch.device("cpu"):  # any other default device would need accelerate
        loaded = _auto_class(transformers.AutoConfig.from_pretrained(model)).from_pretrained(
            model, dtype=dtype, attn_implementation="eager"
        )
    return loaded.to(torch.get_default_device())


def current_kernels():
    """Those of the path that the test runs on."""
    return choose_kernels(torch.get_default_device())


def matrix_rows(matrix, count):
    return current_kernels().compile([Embed(matrix)])(Step(range(count)), ["x"])[0]


def with_float64_angles(model):
    """Takes out the drift of transformers' float32 angles, which grows with the position."""

    def exact(module, arguments, keywords, _):
        positions = keywords["position_ids"] if "position_ids" in keywords else arguments[1]
        by_layer_type = f"{arguments[2]}_" if arguments[2:] else ""
        frequencies = getattr(module, f"{by_layer_type}inv_freq")
        angles = (positions[..., None] * frequencies.double()).repeat(1, 1, 2)
        gain = getattr(module, f"{by_layer_type}attention_scaling")
        return (gain * angles.cos()).float(), (gain * angles.sin()).float()

    model.get_decoder().rotary_emb.register_forward_hook(exact, with_kwargs=True)
    return model


@torch.no_grad()
def log_probs(model, tokens):
    """`[tokens, vocabulary]`, from one pass with no cache."""
    return model(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1)


def scores(model, tokens):
    return log_probs(model, tokens)[:-1].gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def assert_matches(llm, model, prompt, new_tokens, tolerance=2e-5):
    """Scores, greedy tokens and their log-probabilities are those of one dense pass."""
    out = llm.generate(prompt, max_tokens=new_tokens, temperature=0, ignore_eos=True)
    tokens = [*prompt, *out.tokens]
    expected = log_probs(model, tokens)[:-1]
    assert out.tokens == expected[len(prompt) - 1 :].argmax(-1).tolist()
    chosen = expected.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    close = {"atol": tolerance, "rtol": 0}
    torch.testing.assert_close(torch.tensor(out.logprobs), chosen[len(prompt) - 1 :], **close)
    torch.testing.assert_close(torch.tensor(llm.score(tokens)), chosen, **close)


def edited(folder, target, drop=(), file="config.json", **changes):
    """A copy of the checkpoint with keys of one JSON file changed."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    content = json.loads((target / file).read_text()) | changes
    (target / file).write_text(json.dumps({k: v for k, v in content.items() if k not in drop}))
    return target


TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "<turn>{{ m.role }} {{ m.content }}</s>{% endfor %}<turn>assistant"
)


def with_tokenizer(folder, target, template=TEMPLATE, added=(), extra_special=()):
    """A copy with a tokenizer like Mistral's: a start token, word marks and byte fallback."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    special = ["<unk>", "<s>", "</s>", "<turn>"]
    words = ["▁", *"abcdefghijklmnopqrstuvwxyz", *(f"▁{c}" for c in "abcdefghijklmn")]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    merges = [("▁", c) for c in "abcdefghijklmn"]
    backend = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    backend.add_special_tokens(special)
    backend.add_special_tokens(list(extra_special))
    backend.add_tokens([AddedToken(text, normalized=False) for text in added])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(target)
    return target


def assert_pages_conserved(cache):
    """Each page has exactly the references that it counts, and no two pages share a byte."""
    nodes = {node for prefix in cache.prefixes.all() for node in prefix.path}
    cached = [page for node in nodes for page in node.pages if page]
    held = [page for sequence in cache.running for table in sequence.tables for page in table.held]
    references = Counter(cached + held)
    assert all(page.references == count for page, count in references.items())
    assert cache.prefixes.cached_bytes == sum(cache.groups.page_bytes[p.group] for p in cached)
    views = [cache.storage[page.group][page.slot] for page in references]
    assert cache.used_bytes == sum(view.nbytes for view in views) <= cache.budget
    starts = (torch.as_tensor(view).data_ptr() for view in views)
    bounds = sorted((start, start + view.nbytes) for start, view in zip(starts, views, strict=True))
    assert all(end <= start for (_, end), (start, _) in pairwise(bounds))


@contextmanager
def ctrl_c_after(lines, *paths):
    """Raises KeyboardInterrupt once that many lines have run in files under those paths."""
    countdown = iter(range(lines))

    def trace(frame, event, _):
        if not any(path in frame.f_code.co_filename for path in paths):
            return None
        if event == "line" and next(countdown, None) is None:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def lines_run(action):
    """How many lines of Sash it runs, which is work that no clock blurs."""
    lines, source = count(), str(Path(sash.__file__).parent)

    def on_line(frame, event, _):
        next(lines)
        return on_line

    sys.settrace(lambda frame, *_: on_line if source in frame.f_code.co_filename else None)
    try:
        action()
    finally:
        sys.settrace(None)
    return next(lines)
