"""What the engine does for a GPU. Without one, the Triton path runs under the interpreter."""

import pytest
import torch

import sash
from sash import Window
from sash.kernels.paths import choose_device
from sash.kernels.triton import TritonKernels
from sash.kernels.triton.gpu import Gpu
from sash.model import selfcheck
from sash.paging import dtype_name
from support import DTYPES, assert_matches, load_transformers, token_ids


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gemma3_text", "gpt_neo"])
def test_generation_matches_transformers(triton_path, tiny, family):
    llm = sash.LLM(tiny(family), chunk_size=50)
    assert_matches(llm, load_transformers(tiny(family)), token_ids(125), 6)
    assert llm.generate([1], max_tokens=1).stats.kernel == "triton"


def test_decode_steps_are_recorded_once_for_each_shape(triton_path, tiny, monkeypatch):
    recorded, recorder = [], TritonKernels.graph_capture

    def counting(kernels):
        record = recorder(kernels)
        return lambda run: recorded.append(run) or record(run)

    folder = tiny("gemma2", layout="LG")
    sash.LLM(folder)  # the check at the start has steps of its own
    monkeypatch.setattr(TritonKernels, "graph_capture", counting)
    llm, model = sash.LLM(folder), load_transformers(folder)
    with torch.inference_mode():
        assert_matches(llm, model, token_ids(150), 4)
    assert len(recorded) == 1
    assert_matches(llm, model, token_ids(210, seed=1), 4)  # other pages, tokens and positions
    assert len(recorded) == 1
    assert_matches(llm, model, token_ids(254), 5)  # both tables outgrow their padding
    assert len(recorded) == 2


def test_sampling_takes_every_option(triton_path, tiny):
    llm = sash.LLM(tiny("mistral"))
    options = {"max_tokens": 5, "ignore_eos": True, "top_k": 50, "top_p": 0.9, "min_p": 0.01}
    options |= {"repetition_penalty": 1.5}
    first, again, other = (llm.generate([5, 6], seed=s, **options).tokens for s in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fault", ["none", "wider window", "stale replay"])
def test_the_check_at_the_start_stops_wrong_kernels(triton_path, tiny, monkeypatch, dtype, fault):
    def wider(kernels, spans, window, frequencies, batch=TritonKernels.batch):
        return batch(kernels, spans, Window(window.size + 1), frequencies)

    monkeypatch.setattr(selfcheck, "_passed", set())
    if fault == "none":
        assert sash.LLM(tiny("mistral"), dtype=dtype).dtype == dtype_name(dtype)
        return
    if fault == "wider window":
        monkeypatch.setattr(TritonKernels, "batch", wider)
    else:
        monkeypatch.setattr(TritonKernels, "graph_capture", lambda _: lambda run: run().clone)
    with pytest.raises(sash.SashError, match="triton kernels differ from the reference"):
        sash.LLM(tiny("mistral"), dtype=dtype)


@pytest.mark.parametrize(
    ("machine", "device", "cause"),
    [
        ({"cuda": None}, "cuda", "is built without CUDA"),
        ({"count": 0}, "cuda", "no GPU was found"),
        ({"count": 1}, "cuda:1", "numbered from 0, and this machine has 1"),
        ({"capability": (7, 5)}, "cuda", "T4 has compute capability 7.5, and Sash needs 8.0"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_named(tiny, monkeypatch, machine, device, cause):
    pretend_gpu(monkeypatch, **machine)
    with pytest.raises(sash.SashError, match=cause):
        sash.LLM(tiny("mistral"), device=device)


def test_auto_takes_a_gpu_that_it_can_use(monkeypatch):
    monkeypatch.delenv("SASH_KERNEL")
    pretend_gpu(monkeypatch)
    assert choose_device("auto") == "cuda:0"
    pretend_gpu(monkeypatch, capability=(7, 5))
    assert choose_device("auto") == "cpu"


def test_a_forced_path_must_suit_the_device(tiny, monkeypatch):
    pretend_gpu(monkeypatch)
    monkeypatch.setenv("SASH_KERNEL", "reference")
    assert choose_device("auto") == "cpu"
    with pytest.raises(sash.SashError, match="reference does not run on the device cuda:0"):
        sash.LLM(tiny("mistral"), device="cuda")


def test_what_does_not_fit_is_refused_at_load_with_the_bytes(tiny, monkeypatch):
    weights = 4 * sum(
        w.numel() for w in load_transformers(tiny("mistral")).parameters() if w.ndim > 1
    )
    monkeypatch.setattr("sash.machine.free_memory", lambda: weights - 1)
    with pytest.raises(sash.SashError, match=f"need {weights:,} bytes, .* {weights - 1:,} free"):
        sash.LLM(tiny("mistral"))
    monkeypatch.setattr("sash.machine.free_memory", lambda: weights + 99_999)
    with pytest.raises(sash.SashError, match=f"kv_budget of 100,000 need {weights + 100_000:,}"):
        sash.LLM(tiny("mistral"), kv_budget=100_000)
    assert sash.LLM(tiny("mistral"), kv_budget=99_999).cache.budget == 99_999


def test_float32_products_are_never_rounded_to_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(sash.SashError, match="TF32"):
            Gpu.multiply(None, torch.eye(2), torch.eye(2))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(Gpu.multiply(None, torch.eye(2), torch.eye(2)), torch.eye(2))


def pretend_gpu(monkeypatch, cuda="13.0", count=1, capability=(9, 0)):
    monkeypatch.setattr("sash.machine.has_nvidia_driver", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "T4")
