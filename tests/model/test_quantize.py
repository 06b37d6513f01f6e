"""Quantized weights and the int8 cache."""

import pytest
import torch
from hypothesis import given, seed
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import sash
from sash.kernels.reference.quantize import effective_weights
from support import (
    DTYPES,
    assert_matches,
    current_kernels,
    edited,
    load_transformers,
    matrix_rows,
    scores,
    token_ids,
)

PEERS = {"int8": "Q8_0", "int4": "Q4_0"}
each_quant_type = pytest.mark.parametrize("quant_type", PEERS)


def rounded(weight, quant_type, dtype=torch.float32):
    """The matrix, and the weights that it stands for."""
    kernels = current_kernels()
    matrix = kernels.matrix(weight.shape, dtype, weight.split(7), None, PEERS[quant_type])
    return matrix, matrix_rows(matrix, len(weight))


@each_quant_type
def test_rounding_is_that_of_the_reference_and_closer_than_llama_cpp_s(native_path, quant_type):
    weight = torch.randn(100, 256) * torch.rand(100, 1)
    weight[0], weight[1, :32] = 0, 0.5
    _, ours = rounded(weight, quant_type)
    differing = (ours - effective_weights(weight, torch.float32, PEERS[quant_type])).abs() > 1e-6
    assert differing.float().mean() < 0.01  # where two steps are as good, to rounding
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[PEERS[quant_type]]
    theirs = gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
    assert (ours - weight).norm() < (torch.from_numpy(theirs) - weight).norm()


@seed(0)  # its bound is statistical: with one input, float32's six roundings can just exceed it
@given(
    st.sampled_from(list(PEERS)),
    st.sampled_from(DTYPES),
    st.integers(1, 14),
    st.integers(1, 150),
    st.integers(1, 100) | st.just(2100),
)
def test_products_are_of_the_rounded_weights(native_path, quant_type, dtype, rows, outputs, inputs):
    matrix, weight = rounded(torch.randn(outputs, inputs), quant_type, dtype)
    x = torch.randn(rows, inputs).to(dtype).float()
    x[:, 0] *= 64  # models have such features
    project, exact = current_kernels().linear(matrix), x.double() @ weight.double().T
    # Each input is off by at most half of its row's step.
    steps = x.abs().amax(1, keepdim=True) * (2**-22 if dtype == torch.float32 else 2**-15)
    assert ((project(x) - exact).abs() <= steps * weight.abs().sum(1)).all()
    assert torch.equal(project(x[-1:]), project(x)[-1:])
    x[0, -1] = torch.nan
    assert project(x)[0].isnan().all()


@each_quant_type
@pytest.mark.parametrize("family", ["gemma3_text", "mixtral", "phi3"])
def test_a_model_is_that_of_its_rounded_weights(native_path, tiny, tmp_path, family, quant_type):
    weights = load_file(edited(tiny(family), tmp_path) / "model.safetensors")
    for name, weight in weights.items():
        if weight.ndim == 2 and "block_sparse_moe.gate" not in name:
            weights[name] = rounded(weight, quant_type)[1]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    llm = sash.LLM(tiny(family), quantize=quant_type, dtype="float32")
    assert_matches(llm, load_transformers(tmp_path), token_ids(100), 10)


def test_mxfp4_is_transformers_own_dequantisation(path, tiny, tmp_path):
    source = tiny("gpt_oss", hidden_size=64, intermediate_size=96)
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    quantized, plain = (
        edited(source, tmp_path / "a", quantization_config=config),
        edited(source, tmp_path / "b"),
    )
    stored, widened = (load_file(source / "model.safetensors") for _ in range(2))
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        count, inputs, outputs = stored.pop(name).shape
        shape, bytes_ = (count, outputs, inputs // 32), {"dtype": torch.uint8, "device": "cpu"}
        codes = stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **bytes_)
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, shape, **bytes_)
        widened[name] = convert_moe_packed_tensors(codes, scales, dtype=torch.float32).cpu()
    for folder, weights in ((quantized, stored), (plain, widened)):
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert_matches(sash.LLM(quantized), load_transformers(plain), token_ids(20), 2)

    # In 16 bits, which is how these models are run, against the float32 answer. MXFP4's values are
    # exact in both types, so it may be no further off than the same weights stored plainly.
    exact = scores(load_transformers(plain), token_ids(60))
    for dtype in ("bfloat16", "float16"):
        packed, unpacked = (
            (torch.tensor(sash.LLM(folder, dtype=dtype).score(token_ids(60))) - exact)
            .abs()
            .median()
            for folder in (quantized, plain)
        )
        assert 0 < packed <= 2 * unpacked


def test_the_int8_cache_is_that_of_the_reference_and_near_the_exact_one(
    native_path, tiny, monkeypatch
):
    folder, tokens = tiny("gemma2"), token_ids(300)
    llm, exact = sash.LLM(folder, kv_dtype="int8"), sash.LLM(folder)
    found, truth = (torch.tensor(engine.score(tokens)) for engine in (llm, exact))
    monkeypatch.setenv("SASH_KERNEL", "reference")
    expected = torch.tensor(sash.LLM(folder, kv_dtype="int8").score(tokens))
    assert 1e-4 < (found - truth).abs().mean() < 0.01
    assert (found - expected).abs().median() < 1e-5  # a few codes round the other way
    assert llm.cache.pool.page_bytes[0] * 16 * 4 == exact.cache.pool.page_bytes[0] * (16 + 4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {"quantize": "int8"}),
        ("gemma4_text", {"quantize": "int4", "kv_dtype": "int8"}),
        ("gemma4_text", {}),
        ("llama", {"kv_dtype": "int8", "streaming": sash.Window(9, first=2)}),
    ],
    ids=str,
)
def test_bits_still_repeat(native_path, tiny, tmp_path, family, options, dtype):
    prompts, asked = (
        [token_ids(300), token_ids(280), token_ids(5, 1)],
        {"max_tokens": 6, "ignore_eos": True},
    )
    warm = sash.LLM(tiny(family), dtype=dtype, **options)
    warm.generate(prompts[0], **asked)
    warm.save_cache(tmp_path / "cache")
    warm.clear_cache()
    warm.load_cache(tmp_path / "cache")
    together = warm.generate_many(prompts, **asked)
    assert together[0].stats.reused_tokens
    torch.set_num_threads(3)
    cold = sash.LLM(tiny(family), dtype=dtype, chunk_size=7, reuse=False, **options)
    assert [out.logprobs for out in together] == [
        cold.generate(p, **asked).logprobs for p in prompts
    ]
    if options:
        assert together[0].stats.lossy
        with pytest.raises(sash.SashError, match="another model or setting"):
            sash.LLM(tiny(family), dtype=dtype).load_cache(tmp_path / "cache")


def test_the_gpu_path_refuses(triton_path, tiny):
    for options in ({"quantize": "int8"}, {"kv_dtype": "int8"}):
        with pytest.raises(sash.SashError, match="run only on the CPU"):
            sash.LLM(tiny("llama"), **options)


@pytest.mark.parametrize(
    ("free", "advice"),
    [
        (20e9, "bfloat16. they would need 14,482,931,712"),
        (10e9, "--quantize int8"),
        (5e9, "--quantize int4"),
        (4e9, "no option"),
    ],
)
def test_a_model_too_large_is_refused_before_its_weights_are_sought(
    tmp_path, monkeypatch, free, advice
):
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    monkeypatch.setattr("sash.system.machine.free_memory", lambda: int(free))
    with pytest.raises(sash.SashError, match=advice):
        sash.LLM(tmp_path, dtype="float32" if free > 15e9 else "auto")


def test_the_dtype_sets_the_precision_of_inputs_and_the_output_names_it(tiny, tmp_path):
    folder = tiny("gemma2")
    automatic, exact = (sash.LLM(folder, quantize="int4", dtype=d) for d in ("auto", "float32"))
    assert automatic.generate([1], max_tokens=1).stats.lossy == ("int4 weights", "8-bit inputs")
    assert exact.generate([1], max_tokens=1).stats.lossy == ("int4 weights",)
    rounded, truth = (torch.tensor(llm.score(token_ids(99))) for llm in (automatic, exact))
    assert 1e-3 < (rounded - truth).abs().mean() < 0.03
    automatic.save_cache(tmp_path / "cache")
    with pytest.raises(sash.SashError, match="its precision of inputs is 8-bit"):
        exact.load_cache(tmp_path / "cache")
    finer = (sash.LLM(folder, quantize="int8", dtype=d) for d in ("auto", "float32"))
    assert next(finer).score(token_ids(99)) == next(finer).score(token_ids(99))


@pytest.mark.parametrize("options", [{"quantize": "int2"}, {"kv_dtype": "fp8"}])
def test_other_types_are_refused(tiny, options):
    with pytest.raises(sash.SashError, match=f"{min(options)} must be int8"):
        sash.LLM(tiny("llama"), **options)
