"""Every family against transformers' eager float32, far past its window."""

import json
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

import sash
import support
from support import assert_matches, edited, load_transformers, token_ids

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, {}) for family in support.TINY),
        ("llama", {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": None, "tie_word_embeddings": True, "shard": "40KB"}),
        ("gemma2", {"attention_bias": True, "tie_word_embeddings": False}),
        ("laguna", {"gating": "per-element", "moe_router_logit_softcapping": 0.7}),
        ("cohere2_moe", {"expert_selection_fn": "softmax", "num_shared_experts": 0}),
        ("cohere2_moe", {"norm_topk_prob": False, "rms_norm_eps": 1e-3}),
        ("cohere2_moe", {"shared_expert_combination_strategy": "sum", "attention_bias": True}),
        ("mistral3", {"text_config": support.TINY["mistral"], "tie_word_embeddings": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
@pytest.mark.long
def test_tiny_checkpoint(path, tiny, family, overrides):
    folder = tiny(family, **overrides)
    llm, model = sash.LLM(folder, chunk_size=50), load_transformers(folder)
    # Their large scores expose the drift of float32 RoPE angles early.
    if family.startswith(("gemma4", "laguna")):
        support.with_float64_angles(model)
    assert_matches(llm, model, token_ids(400), 70)
    assert_matches(llm, model, [*token_ids(330), 5], 3)  # rewinds into the cached prefix


@pytest.mark.parametrize("family", ["gemma4_text", "olmo3", "cohere2", "laguna", "muse_glimmer"])
def test_unusual_layers_on_the_gpu_path(triton_path, tiny, family):
    assert_matches(sash.LLM(tiny(family)), load_transformers(tiny(family)), token_ids(12), 2)


@pytest.mark.parametrize("family", support.TINY)
def test_a_decode_step_is_one_native_call(tiny, monkeypatch, family):
    from sash.kernels.cpu import _native  # here, since the GPU check runs this file without a build

    calls, program = [], _native.Program

    def counted(*arguments):
        run = program(*arguments).run
        return SimpleNamespace(run=lambda *given: calls.append(given[2]) or run(*given))

    monkeypatch.setattr(_native, "Program", counted)
    llm = sash.LLM(tiny(family), speculate=False)
    llm.engine.add(*llm.inputs.text([token_ids(20)], {"max_tokens": 9, "ignore_eos": True}))
    llm.engine.step()
    calls.clear()
    assert len(llm.engine.step()[0].tokens) == 1
    rows_from_the_file = [["x"]] if llm.spec.layer_inputs else []
    assert calls == [*rows_from_the_file, ("x", "logits", "log_sum_exp")]


def test_per_layer_embeddings_stay_in_the_file(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma4_text"), tmp_path / "model")
    llm, options = sash.LLM(folder, reuse=False), {"max_tokens": 3, "temperature": 0}
    expected = llm.generate(token_ids(9), **options).logprobs
    table = 4 * support.VOCABULARY * 5 * 12
    assert (
        llm.spec.weight_bytes("float32", packed=False) == llm.spec.weight_bytes("float32") + table
    )

    moved = (folder / "model.safetensors").rename(tmp_path / "moved")
    with moved.open("r+b") as file:
        moved.unlink()
        assert llm.generate(token_ids(9), **options).logprobs == expected
        file.truncate(100)
    with pytest.raises(sash.SashError, match="has changed since the model was loaded"):
        llm.generate(token_ids(9), **options)


def test_closing_lets_go_of_the_file_of_per_layer_embeddings(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma4_text"), tmp_path / "model")

    def is_open():
        return any(str(folder) in file.path for file in psutil.Process().open_files())

    with sash.LLM(folder) as llm:
        llm.generate(token_ids(9), max_tokens=3)
        assert is_open()
    assert not is_open()


def test_queries_grow_by_each_row_s_own_position(path, tiny):
    rope = support.TINY["ministral3"]["rope_parameters"] | {"original_max_position_embeddings": 4}
    folder, prompts = tiny("ministral3", rope_parameters=rope), [token_ids(3), token_ids(14, 1)]
    outputs = sash.LLM(folder).generate_many(prompts, max_tokens=2, ignore_eos=True)
    for prompt, out in zip(prompts, outputs, strict=True):
        expected = support.scores(load_transformers(folder), prompt + out.tokens)[-2:]
        torch.testing.assert_close(torch.tensor(out.logprobs), expected, atol=2e-5, rtol=0)


def test_the_swiglu_of_gpt_oss_is_clamped(path, tiny, tmp_path):
    weights = load_file(
        edited(tiny("gpt_oss", num_hidden_layers=1), tmp_path) / "model.safetensors"
    )
    weights["model.layers.0.mlp.experts.gate_up_proj"] *= 10
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert_matches(sash.LLM(tmp_path), load_transformers(tmp_path), token_ids(12), 1)


def test_layers_that_read_others_keys_hold_none_and_run_only_for_the_last_rows(tiny):
    llm = sash.LLM(tiny("gemma4_text"))
    assert llm.cache.groups.writers == [[0, 2], [1]]
    assert llm.spec.topology.cone(400, 399)[3:] == [(399, 400)] * 2


@pytest.mark.parametrize("length", [400, 3000])
@pytest.mark.long
def test_mistral_with_layer_types_against_float64_angles(path, tiny, length):
    folder = tiny("mistral", layout="LGL")
    model = support.with_float64_angles(load_transformers(folder))
    assert_matches(sash.LLM(folder), model, token_ids(length), 70)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "gpt_neo"])
@pytest.mark.long
def test_16_bits_are_no_further_from_float32_than_transformers_is(path, tiny, family, dtype):
    folder, tokens = tiny(family, dtype=dtype), token_ids(400)
    llm = sash.LLM(folder)
    assert getattr(torch, llm.dtype) == dtype
    truth = support.scores(load_transformers(folder), tokens)
    theirs = support.scores(load_transformers(folder, dtype), tokens)
    assert (torch.tensor(llm.score(tokens)) - truth).abs().mean() <= (theirs - truth).abs().mean()


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_both_prefixes_of_the_multimodal_wrapper(tiny, tmp_path, prefix):
    folder = edited(tiny("gemma3"), tmp_path)
    weights = load_file(tiny("gemma3") / "model.safetensors")
    renamed = {
        name.replace("language_model.model.", "*")
        .replace("model.language_model.", "*")
        .replace("*", prefix): weight
        for name, weight in weights.items()
    }
    assert any(name.startswith(prefix) for name in renamed)
    save_file(renamed, folder / "model.safetensors")
    assert sash.LLM(folder).score(token_ids(30)) == sash.LLM(tiny("gemma3")).score(token_ids(30))


def test_a_stored_head_that_differs_from_a_tied_embedding_is_used(tiny, tmp_path):
    folder = edited(tiny("mistral"), tmp_path, tie_word_embeddings=True)
    assert_matches(sash.LLM(folder), load_transformers(folder), token_ids(20), 2)


def test_positions_far_past_the_trained_length_do_not_drift(path, tiny):
    """With only local rotary layers, the output depends on the last tokens and not on where."""
    folder, tail = tiny("mistral"), token_ids(22)
    out = sash.LLM(folder).generate([0] * 1_000_000 + tail, max_tokens=5, ignore_eos=True)
    expected = support.scores(load_transformers(folder), tail + out.tokens)[-5:]
    torch.testing.assert_close(torch.tensor(out.logprobs), expected, atol=2e-5, rtol=0)


@pytest.mark.hub
def test_gpt_neo_125m():
    llm = sash.LLM(support.GPT_NEO)
    prompt = llm.tokenizer.encode(support.DOCUMENT.read_text())
    assert len(prompt) > 1000
    assert_matches(llm, load_transformers(support.GPT_NEO), prompt, 50, tolerance=2e-4)


@pytest.mark.hub
def test_smollm2_under_a_mistral_config(tmp_path):
    with open(hf_hub_download(support.SMOL, "config.json")) as file:  # noqa: PTH123
        config = json.load(file) | {"model_type": "mistral", "sliding_window": 100}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(hf_hub_download(support.SMOL, name))
    llm = sash.LLM(tmp_path, dtype="float32")
    prompt = llm.tokenizer.encode(support.DOCUMENT.read_text())
    assert_matches(llm, load_transformers(tmp_path), prompt, 30, tolerance=2e-4)


@pytest.mark.hub
def test_smollm2_in_bfloat16_is_no_further_from_float32_than_transformers_is():
    llm = sash.LLM(support.SMOL)
    assert llm.dtype == "bfloat16"
    tokens = llm.tokenizer.encode(support.DOCUMENT.read_text())[:400]
    truth = support.scores(load_transformers(support.SMOL), tokens)
    theirs = (support.scores(load_transformers(support.SMOL, llm.dtype), tokens) - truth).abs()
    ours = (torch.tensor(llm.score(tokens)) - truth).abs()
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()
