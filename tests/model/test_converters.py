"""A checkpoint and its GGUF forms give the same prompt, window and reply, whoever converted it."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import torch

import sash
from chatting import (
    NOTE_TOOLS,
    VOCABULARY,
    called,
    calling,
    prompt_text,
    prompt_tokens,
    random_conversation,
    reply_to,
    result,
    save_chat_model,
    tool,
    user,
)
from gguf_files import converted, write
from sash.checkpoint.open import open_checkpoint
from sash.model.config import spec_of
from styles import STYLES
from support import token_ids

NORMAL, CONTROL, USER_DEFINED, BYTE = 1, 3, 4, 6
GEMMA3 = {"query_pre_attn_scalar": 16, "num_hidden_layers": 7, "sliding_window_pattern": 6}
GEMMA4_MARKERS = f"{STYLES['gemma4'].special} <|turn> <turn|> <|tool> <tool|> <|think|>".split()


def scores(model):
    return torch.tensor(sash.LLM(model).score(token_ids(60)))


def header_only(path, name, layers, hidden, mlp, heads, key_heads, **others):
    """The one tensor that a header needs is a hole in the file."""
    keys = {
        "block_count": layers,
        "embedding_length": hidden,
        "feed_forward_length": mlp,
        "attention.head_count": heads,
        "attention.head_count_kv": key_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-5,
        "context_length": 32768,
    } | {key.replace("__", "."): value for key, value in others.items()}
    keys = {f"{name}.{key}": value for key, value in keys.items()} | {"general.name": "Any"}
    return write(path, name, keys, {"token_embd.weight": np.zeros((8, hidden), np.float16)})


MISTRAL = ("llama", 32, 4096, 14336, 32, 8)


@pytest.mark.parametrize(("base", "gigabytes"), [(1e4, "0.537"), (None, "0.537"), (1e6, "4.295")])
def test_the_rope_base_tells_mistral_s_versions_apart(run, tmp_path, base, gigabytes):
    file = header_only(tmp_path / "a.gguf", *MISTRAL, rope__freq_base=base)
    code, out, _ = run("plan", file, "--context=32k")
    assert (code, re.search(r"([\d.]+) GB", out.partition("ache")[2])[1]) == (0, gigabytes)


@pytest.mark.parametrize(
    ("shape", "keys", "windows"),
    [
        (MISTRAL, {"context_length": 8192}, [4096] * 32),
        (MISTRAL, {"attention__sliding_window": 9}, [9] * 32),
        (MISTRAL, {"rope__freq_base": 5e5}, [None] * 32),  # Llama 3
        (MISTRAL, {"rope__scaling__type": "yarn", "rope__scaling__factor": 16.0}, [None] * 32),
        (MISTRAL, {"expert_count": 8, "expert_used_count": 2}, [None] * 32),
        (("llama", 48, *MISTRAL[2:]), {}, [4096] * 48),  # a merge
        (("llama", 48, *MISTRAL[2:]), {"context_length": 4096}, [None] * 48),  # SOLAR
        (("llama", 32, 4096, 11008, 32, 32), {}, [None] * 32),  # Llama 2
        (("llama", 36, 4096, 12288, 32, 8), {"rope__freq_base": 1e8}, [None, *[32768] * 3] * 9),
        (("starcoder2", 30, 3072, 12288, 24, 2), {}, [4096] * 30),
        (("phi3", 32, 3072, 8192, 32, 32), {"context_length": 4096}, [2047] * 32),
        (("phi3", 40, 5120, 17920, 40, 10), {"context_length": 16384}, [None] * 40),  # Phi-4
        (("exaone4", 64, 5120, 27392, 40, 8), {}, [4096, 4096, 4096, None] * 16),
    ],
)
def test_a_file_without_a_window_has_its_original_s(tmp_path, shape, keys, windows):
    spec = spec_of(open_checkpoint(header_only(tmp_path / "a.gguf", *shape, **keys)))
    assert [None if x.window.is_global else x.window.size for x in spec.layers] == windows
    assert spec.lossy == ()


def respelt(name, keys, tensors, architecture=None, drop="$^", add=(), rename=(), **in_tensors):
    """`rename` and `in_tensors` map parts of names to others."""
    own = {key.partition(".")[2]: value for key, value in keys.items() if not re.search(drop, key)}
    own = {dict(rename).get(key, key): value for key, value in own.items()} | dict(add)
    for old, new in in_tensors.items():
        tensors = {re.sub(rf"\b{old}\b(\.weight)?", new, key): x for key, x in tensors.items()}
    architecture = architecture or name
    return architecture, {f"{architecture}.{key}": value for key, value in own.items()}, tensors


OTHER_FORMS = {
    "Gemma 3 4B": (
        "gemma3_text",
        GEMMA3 | {"max_position_embeddings": 131_072},
        {"drop": "rope|epsilon|pattern", "add": {"mm.tokens_per_image": 256}},
    ),
    "Gemma 3 4B, early": (
        "gemma3_text",
        GEMMA3 | {"num_hidden_layers": 34},
        {"drop": "rope|epsilon|pattern"},
    ),
    "Gemma 3 1B": (
        "gemma3_text",
        GEMMA3 | {"rope_scaling": None, "rope_theta": 3e5, "rope_local_base_freq": 2e3},
        {
            "rename": {
                "rope.freq_base": "rope.global.freq_base",
                "rope.freq_base_swa": "rope.local.freq_base",
            },
            "add": {"final_logit_softcapping": 30.0},
        },
    ),
    "Gemma 3 by llama.cpp, unscaled": (
        "gemma3_text",
        GEMMA3 | {"rope_scaling": None, "max_position_embeddings": 131_072},
        {},
    ),
    "Gemma 4": ("gemma4_text", {}, {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"}),
    "gptoss": (
        "gpt_oss",
        {},
        {
            "architecture": "gptoss",
            "drop": "feed_forward_length|scaling.type|truncate|pattern",
            "attn_sinks": "attn_sinks",
            "post_attention_norm": "ffn_norm.weight",
            r"attn_output(?=\.weight)": "attn_out.weight",
            "attn_output": "attn_out",
        },
    ),
    "OLMo 3": (
        "olmo3",
        {},
        {
            "architecture": "olmo3",
            "rename": {"rope.scaling.yarn_attn_factor": "rope.scaling.attn_factor"},
        },
    ),
    "Laguna": (
        "laguna",
        {},
        {
            "rename": {f"rope.{k}_swa": f"rope.swa.{k}" for k in ("freq_base", "dimension_count")},
            "add": {
                "attention.sink_enabled": False,
                "attention.gating_type": 1,
                "rope.scaling.beta_fast": 32.0,
                "rope.scaling.attn_factor": 1 + 0.1 * float(np.log(8)),
                "rope.swa.scaling.factor": 1.0,
            },
            "attn_gate": "attn_g.weight",
        },
    ),
    "Laguna without a window": (
        "laguna",
        {"layer_types": ["full_attention"] * 4},
        {"drop": "sliding_window|_swa"},
    ),
    "Ministral 3": (
        "ministral3",
        {},
        {
            "rename": {
                "attention.temperature_scale": "rope.scaling_beta",
                "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
            },
            "add": {"rope.scaling.mscale": 1.0, "image_token_index": 10, "spatial_merge_size": 2},
        },
    ),
    "Mistral Nemo": (
        "mistral",
        {},
        {"drop": "count_swa", "add": {"attention.head_dim": 16, "rope.dimension_count": 10}},
    ),
}


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_other_converters_files_score_as_their_originals(tiny, tmp_path, form):
    family, overrides, changes = OTHER_FORMS[form]
    folder = tiny(family, **overrides)
    parts = respelt(*converted(folder), **changes)
    write(tmp_path / "a.gguf", *parts, split_max_tensors=200)
    torch.testing.assert_close(scores(tmp_path), scores(folder), atol=2e-5, rtol=0)


def vocabulary_keys(folder, type_of):
    """`type_of` gives an added token's type, from its entry in tokenizer.json."""
    stored = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token for token in stored["added_tokens"]}
    ids = stored["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [type_of(added[text]) if text in added else NORMAL for text in tokens],
        "merges": [" ".join(pair) for pair in stored["model"]["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def with_gpt2_splitting(folder):
    stored = json.loads((file := folder / "tokenizer.json").read_text())
    stored["pre_tokenizer"]["use_regex"] = True
    file.write_text(json.dumps(stored))
    return folder


def is_marker(token):
    return re.search(r"\||\[|_of_", token["content"])


TYPINGS = {
    "as the original": lambda token: CONTROL if token["special"] else USER_DEFINED,
    "markers as text": lambda token: (
        CONTROL if token["special"] and not is_marker(token) else USER_DEFINED
    ),
    "markers untyped": lambda token: (
        CONTROL if token["special"] and not is_marker(token) else NORMAL
    ),
    "markers as control": lambda token: (
        CONTROL if token["special"] or is_marker(token) else USER_DEFINED
    ),
}


@pytest.mark.parametrize(
    "style", ["gemma3", "gemma4", "harmony", "qwen", "command", "mistral tokens"]
)
def test_token_types_change_no_prompt_and_no_reply(chat_model, tmp_path, style):
    folder, spec = shutil.copytree(chat_model(style), tmp_path / "original"), STYLES[style]
    original, (name, keys, tensors) = sash.LLM(with_gpt2_splitting(folder)), converted(folder)
    options = {"tools": NOTE_TOOLS} if spec.calls else {}
    markers = [text for text in f"{spec.special} {spec.added}".split() if text in spec.template]
    for index, type_of in enumerate(TYPINGS.values()):
        text_keys = vocabulary_keys(folder, type_of) | {"tokenizer.chat_template": spec.template}
        llm = sash.LLM(write(tmp_path / f"{index}.gguf", name, keys | text_keys, tensors))
        assert llm.spec.topology == original.spec.topology
        for rng in map(random.Random, range(8)):
            messages = random_conversation(rng, noise=rng.choice(["", *markers]))
            ours, theirs = (prompt_tokens(x, messages, **options) for x in (llm, original))
            assert ours == theirs
            reply = "".join(rng.choices(["A", "b c", "thought\n", *markers], k=6)) + spec.end
            ours, theirs = (reply_to(x, [user("a")], reply) for x in (llm, original))
            assert (ours.reasoning, ours.text) == (theirs.reasoning, theirs.text)
        if style == "gemma4":
            out = reply_to(llm, [user("a")], "A<channel|><|channel>thought\nB<channel|><eot>")
            assert (out.text, out.reasoning) == ("A", "B")


def gemma_vocabulary(markers, **changes):
    pieces = ["▁", "a", "b", "ab", "▁a", "▁ab", "ba", "<td>", "<unused0>"]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", *markers, *pieces]
    types = [CONTROL] * (4 + len(markers)) + [NORMAL] * len(pieces) + [BYTE] * 256
    tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    keys = {"model": "llama", "tokens": tokens, "token_type": types, "bos_token_id": 2}
    keys |= {"eos_token_id": 1, "scores": [-float(id) for id in range(len(tokens))]} | changes
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def pieces(llm, text):
    return [llm.tokenizer.backend.id_to_token(token) for token in llm.tokenizer.encode(text)]


def test_ollama_s_gemma_3_has_the_original_s_tokens_and_template(tiny, tmp_path):
    name, keys, tensors = respelt(*converted(tiny("gemma3_text", **GEMMA3)), drop="epsilon")
    keys |= gemma_vocabulary(["<start_of_turn>", "<end_of_turn>"])
    spare = [f"<spare{n}>" for n in range(40)]  # past the embedding's rows
    for key, items in {"tokens": spare, "token_type": [4] * 40, "scores": [0.0] * 40}.items():
        keys[f"tokenizer.ggml.{key}"] += items
    llm = sash.LLM(write(tmp_path / "a.gguf", name, keys, tensors))
    assert pieces(llm, "ab<td><unused0>") == ["<bos>", "ab", "<td>", "<unused0>"]
    messages = [
        {"role": "system", "content": "S"},
        user(" a "),
        {"role": "assistant", "content": "b"},
    ]
    assert prompt_text(llm, [*messages, user("c")]) == (
        "<bos><start_of_turn>user\nS\n\na<end_of_turn>\n<start_of_turn>model\nb<end_of_turn>\n"
        "<start_of_turn>user\nc<end_of_turn>\n<start_of_turn>model\n"
    )
    assert reply_to(llm, [user("a")], "a<unused0>b<end_of_turn>").text == "a<unused0>b"
    assert json.loads(reply_to(llm, [user("a")], "12<eos>", json_schema={}).text) == 12


CLOCK = tool(
    "clock", {"type": "object", "properties": {"zone": {"type": "string"}}}, description="D"
)
LOOP = [user("q"), calling(("a", "clock", {"zone": "Z"}), reasoning="R"), result("a", "T")]


def test_ollama_s_gemma_4_has_the_original_s_tokens_and_template(tiny, tmp_path):
    name, keys, tensors = converted(tiny("gemma4_text"))
    changes = {"pre": "gemma4", "add_bos_token": False, "eos_token_ids": [1, 12 + 8]}
    keys |= gemma_vocabulary(GEMMA4_MARKERS, merges=["a b", "▁ ab", "b a", "▁ a"], **changes)
    keys["tokenizer.ggml.scores"] = [-score for score in keys["tokenizer.ggml.scores"]]
    llm = sash.LLM(write(tmp_path / "a.gguf", name, keys, tensors))
    assert pieces(llm, "aba ab") == ["<bos>", "ab", "a", "▁ab"]
    assert 20 in llm.inputs.defaults.end_tokens
    assert prompt_text(llm, LOOP, tools=[CLOCK], reasoning_effort="low").replace('<|"|>', "'") == (
        "<bos><|turn>system\n<|think|>\n<|tool>declaration:clock{description:'D',parameters:{"
        "properties:{zone:{type:'STRING'}},type:'OBJECT'}}<tool|><turn|>\n<|turn>user\nq<turn|>\n"
        "<|turn>model\n<|channel>thought\nR\n<channel|><|tool_call>call:clock{zone:'Z'}<tool_call|>"
        "<|tool_response>response:clock{value:'T'}<tool_response|><|channel>thought\n"
    )
    reply = "<|tool_call>call:clock{}<tool_call|><|tool_response>"
    assert called(reply_to(llm, [user("a")], reply, tools=[CLOCK])) == [("clock", {})]


def test_ollama_s_gpt_oss_has_the_original_s_template(tiny, tmp_path):
    weights = tiny("gpt_oss", vocab_size=VOCABULARY)
    folder = save_chat_model(weights, tmp_path / "original", STYLES["harmony"])
    name, keys, tensors = respelt(*converted(folder), architecture="gptoss")
    keys |= vocabulary_keys(folder, TYPINGS["as the original"]) | {"tokenizer.ggml.pre": "default"}
    llm = sash.LLM(write(tmp_path / "a.gguf", name, keys, tensors))
    assert prompt_text(llm, LOOP, tools=[CLOCK]).partition("Reasoning: ")[2] == (
        "medium\n\n# Valid channels: analysis, commentary, final. Channel must be included for "
        "every message.\nCalls to these tools must go to the commentary channel: 'functions'."
        "<|end|><|start|>developer<|message|># Tools\n\n## functions\n\nnamespace functions {\n\n"
        "// D\ntype clock = (_: {\nzone?: string,\n}) => any;\n\n} // namespace functions<|end|>"
        "<|start|>user<|message|>q<|end|><|start|>assistant<|channel|>analysis<|message|>R<|end|>"
        '<|start|>assistant to=functions.clock<|channel|>commentary json<|message|>{"zone": "Z"}'
        '<|call|><|start|>functions.clock to=assistant<|channel|>commentary<|message|>"T"<|end|>'
        "<|start|>assistant"
    )


@pytest.mark.parametrize("spelling", ["e", "r", "role", "name"])
def test_a_letter_or_a_word_typed_as_a_control_token_does_not_crash(chat_model, tmp_path, spelling):
    name, keys, tensors = converted(folder := chat_model("phi"))
    keys |= vocabulary_keys(folder, TYPINGS["as the original"])
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    if spelling in tokens:
        types[tokens.index(spelling)] = CONTROL
    else:
        tokens.append(spelling), types.append(CONTROL)
    keys["tokenizer.chat_template"] = STYLES["phi"].template
    llm = sash.LLM(write(tmp_path / "a.gguf", name, keys, tensors))
    assert "my role's name" in prompt_text(llm, [user("my role's name")])
    assert reply_to(llm, [user("a")], "here<eot>").text == "here"
