"""GGUF files compute what their originals do, wherever a model is taken."""

import json
import zlib

import gguf
import numpy as np
import pytest
import torch

import sash
from chatting import user
from gguf_files import ARCHITECTURES, QUANTIZED, TYPES, converted, random_blocks, write
from serving import serving
from support import TINY, token_ids

# No key holds this, and llama.cpp takes the head size for it.
SCALE = {"query_pre_attn_scalar": 16}
OVERRIDES = {"gemma2": SCALE, "gemma3_text": SCALE}
OVERRIDES["gemma3"] = {"text_config": TINY["gemma3_text"] | SCALE}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
TOKENIZER = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁"],
    "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, 1],
    "tokenizer.ggml.scores": [0.0] * 260,
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.chat_template": "{% for m in messages %}{{ m.content }}</s>{% endfor %}",
}


def scores(model, length=200, **options):
    return torch.tensor(sash.LLM(model, **options).score(token_ids(length)))


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_each_family_is_its_original_far_past_its_window(tiny, tmp_path, family):
    folder = tiny(family, **OVERRIDES.get(family, {}))
    file = write(tmp_path / "model.gguf", *converted(folder))
    torch.testing.assert_close(scores(file), scores(folder), atol=1e-5, rtol=0)
    assert sash.LLM(file).generate([1], max_tokens=1).stats.lossy == ()


@pytest.mark.parametrize(
    ("architecture", "family", "overrides"),
    [
        ("gemma3", "gemma3_text", SCALE | {"num_hidden_layers": 7, "sliding_window_pattern": 6}),
        ("gemma2", "gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 10}),
        ("gpt-oss", "gpt_oss", {}),
        ("laguna", "laguna", {"rope_parameters": None}),
        ("cohere2", "cohere2", {"num_hidden_layers": 5, "sliding_window_pattern": 4}),
    ],
)
def test_what_files_leave_out_is_supplied(tiny, tmp_path, architecture, family, overrides):
    _, keys, tensors = converted(folder := tiny(family, **overrides))
    unstated = ["attention.sliding_window_pattern", "rope.scaling.yarn_truncate"]
    unstated += ["rope.freq_base_swa"] * (family != "laguna")
    keys |= {f"{architecture}.{key}": None for key in unstated}
    file = write(tmp_path / "model.gguf", architecture, keys, tensors)
    torch.testing.assert_close(scores(file, 60), scores(folder, 60), atol=1e-5, rtol=0)


def test_drafting_layers_and_image_towers_are_passed_over(tiny, tmp_path):
    name, keys, tensors = converted(tiny("llama"))
    keys |= {"llama.block_count": 4, "llama.nextn_predict_layers": 1, "llama.vision.block_count": 2}
    tensors |= dict.fromkeys(["blk.3.attn_q.weight", "v.blk.0.ln1.weight"], np.ones(4, np.float32))
    assert torch.equal(
        scores(write(tmp_path / "a.gguf", name, keys, tensors)), scores(tiny("llama"))
    )


@pytest.fixture(scope="module")
def mixed(tiny, tmp_path_factory):
    """Makes a file whose matrices take every format in turn, and a float32 file of its values."""

    def make(family):
        folder, rng = tmp_path_factory.mktemp("mixed"), np.random.default_rng(0)
        name, keys, values = converted(tiny(family, **WIDE))
        stored, kinds = dict(values), [*QUANTIZED, "F16", "BF16"]
        matrices = [key for key, x in values.items() if x.shape[-1] == 256 and x.ndim > 1]
        for index, key in enumerate(key for key in sorted(matrices) if key.endswith("weight")):
            kind, shape = (
                kinds[(index + zlib.crc32(family.encode())) % len(kinds)],
                values[key].shape,
            )
            if "gate_inp" in key:
                continue
            if kind in QUANTIZED:
                blocks = random_blocks(kind, values[key].size // 256, 256, rng, 1 / 16)
                blocks = blocks.reshape(*shape[:-1], -1)
            else:
                blocks = gguf.quantize(values[key].copy(), TYPES[kind]).view(np.uint8)
            stored[key], values[key] = (blocks, kind), gguf.dequantize(blocks, TYPES[kind])
        keys |= TOKENIZER | {"general.file_type": 15}
        return [write(folder / f"{n}.gguf", name, keys, x) for n, x in enumerate((stored, values))]

    return make


@pytest.mark.parametrize("family", ["gemma3_text", "mixtral", "gpt_oss"])
def test_float32_is_exact_against_the_dequantised_weights(path, mixed, family):
    file, widened = mixed(family)
    length = 5 if path == "triton" else 100
    found, exact = (scores(x, length, dtype="float32") for x in (file, widened))
    torch.testing.assert_close(found, exact, atol=2e-5, rtol=0)


def test_the_default_takes_8_bit_inputs_as_the_reference_does(native_path, mixed, monkeypatch):
    file, widened = mixed("gemma3_text")
    found, truth, finer = scores(file), scores(widened), scores(file, dtype="bfloat16")
    monkeypatch.setenv("SASH_KERNEL", "reference")
    errors = [(x - truth).abs().mean().item() for x in (found, scores(file), finer)]
    assert errors[0] == pytest.approx(errors[1], rel=0.3)
    assert errors[2] < 0.7 * errors[0]


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
@pytest.mark.parametrize("dtype", ["auto", "float32", "float16"])
def test_bits_repeat_on_mixed_files(native_path, mixed, tmp_path, family, dtype):
    file, _ = mixed(family)
    prompts = [token_ids(200), token_ids(150), token_ids(5, 1)]
    asked = {"max_tokens": 5, "ignore_eos": True}
    first = sash.LLM(file, dtype=dtype, threads=1)
    first.generate(prompts[0], **asked)
    first.save_cache(tmp_path / "cache")
    warm = sash.LLM(file, dtype=dtype, threads=2)
    warm.load_cache(tmp_path / "cache")
    together = warm.generate_many(prompts, **asked)
    assert together[0].stats.reused_tokens
    for chunk_size, threads in ((3, 1), (7, 5)):
        cold = sash.LLM(file, dtype=dtype, chunk_size=chunk_size, threads=threads, reuse=False)
        alone = [cold.generate(prompt, **asked).logprobs for prompt in prompts]
        assert alone == [out.logprobs for out in together]


def test_every_interface_takes_one_and_names_its_type(mixed, run):
    file, _ = mixed("gemma3_text")
    llm = sash.LLM(file)
    expected = llm.chat([user("é")], max_tokens=3)
    assert expected.stats.lossy == ("Q4_K_M weights", "8-bit inputs")
    assert sash.LLM(file, dtype="float32").spec.lossy == ("Q4_K_M weights", "float32 inputs")
    with serving(llm) as client:
        body = {"messages": [user("é")], "max_tokens": 3, "temperature": 0}
        reply = client.post("/v1/chat/completions", json=body).json()
    assert reply["choices"][0]["message"]["content"] == expected.text
    assert reply["system_fingerprint"] == "not exact: Q4_K_M weights, 8-bit inputs"
    for command in (["generate", file, "a"], ["chat", file]):
        code, _, err = run(*command, "--max-tokens=2", stdin=b"a\n")
        assert (code, "not exact: Q4_K_M weights, 8-bit inputs" in err) == (0, True)
    assert run("probe", "reach", file, "--context=30", "--trials=1")[0] == 0
    planned = json.loads(run("plan", file, "--context=99", "--json")[1])
    matrices = (x for x in gguf.GGUFReader(file).tensors if len(x.shape) > 1)
    assert planned["weight_bytes"] == sum(x.n_bytes for x in matrices)


def test_only_floats_are_quantized(mixed):
    file, floats = mixed("gemma3_text")
    assert sash.LLM(floats, quantize="int8").spec.lossy == ("int8 weights",)
    with pytest.raises(sash.SashError, match=r"stored as floats, and these are .*Q4_K"):
        sash.LLM(file, quantize="int4")


def test_a_gpu_without_room_for_the_widened_weights_says_so(triton_path, mixed, monkeypatch):
    file, _ = mixed("gemma3_text")
    monkeypatch.setattr("sash.kernels.torch_arrays.TorchArrays.free_bytes", lambda _: 10**6)
    with pytest.raises(sash.SashError, match=r"widens to bfloat16, need 1,\d{3},\d{3} bytes"):
        sash.LLM(file)


def test_float_matrices_that_auto_keeps_whole_have_keys_of_their_own(tiny, tmp_path):
    name, keys, tensors = converted(tiny("mistral", hidden_size=32))
    tensors["output.weight"] = (gguf.quantize(tensors["output.weight"], TYPES.Q8_0), "Q8_0")
    file, prompt = write(tmp_path / "a.gguf", name, keys, tensors), token_ids(200)
    engines = [sash.LLM(file, dtype=dtype, cache_dir=tmp_path) for dtype in ("auto", "bfloat16")]
    for llm in engines:
        assert llm.generate(prompt, max_tokens=1).stats.reused_tokens == 0
        llm.engine.folder.flush()
    engines[0].save_cache(tmp_path / "cache")
    with pytest.raises(sash.SashError, match="precision of float weights is as stored"):
        engines[1].load_cache(tmp_path / "cache")
