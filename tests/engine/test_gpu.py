"""What the engine does for a GPU. Without one, the Triton path runs under the interpreter."""

from contextlib import suppress
from functools import cache
from itertools import count
from types import SimpleNamespace

import pytest
import torch

import sash
from drafting import always_ask_models
from posed_gpu import pretend_gpu
from sash import Window
from sash.cache.paged import PagedCache
from sash.cache.prefix import page_keys
from sash.engine.core import Engine
from sash.engine.loading import DEFAULT_CHUNK_SIZES, default_chunk_size
from sash.engine.speculation.drafter import ModelDrafter
from sash.kernels.devices import choose_device
from sash.kernels.paging import dtype_name
from sash.kernels.step import Chunk
from sash.kernels.triton import TritonKernels
from sash.kernels.triton.device_tables import DeviceTables
from sash.kernels.triton.experts import Groups
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.graphs import CudaGraphs
from sash.model import selfcheck
from support import (
    DTYPES,
    assert_matches,
    assert_pages_conserved,
    current_kernels,
    load_transformers,
    token_ids,
)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gemma3_text", "gpt_neo"])
def test_generation_matches_transformers(triton_path, tiny, family):
    llm = sash.LLM(tiny(family), chunk_size=50)
    assert_matches(llm, load_transformers(tiny(family)), token_ids(125), 6)
    assert llm.generate([1], max_tokens=1).stats.kernel == "triton"


@pytest.mark.parametrize("streaming", [None, Window(70, first=3)])
def test_queued_steps_give_what_the_cpu_does(triton_path, tiny, monkeypatch, streaming):
    """Requests join, cross pages, end at a token, are aborted and wait for room."""
    monkeypatch.setattr("sash.engine.scheduler.RESERVATION", 6)
    folder = tiny("llama", num_hidden_layers=1) if streaming else tiny("gemma2", layout="LG")
    sampled = {"temperature": 1, "seed": 2, "ignore_eos": True}
    arrivals = {0: (125, 14, {}), 2: (60, 9, sampled), 3: (9, 30, sampled), 12: (3, 4, {})}
    arrivals[14] = 61, 5, {"top_logprobs": 2, "min_tokens": 3, "frequency_penalty": 1}

    def replies(stop=()):
        budget = sash.LLM(folder).cache.groups.full_attention_bytes(330)
        engine, ids, drawn = sash.LLM(folder, streaming=streaming, kv_budget=budget).engine, {}, {}
        for step in range(50):
            if step in arrivals:
                length, limit, options = arrivals[step]
                options = options | {"max_tokens": limit, "stop_token_ids": stop * (step == 2)}
                (request,) = engine.inputs.text([token_ids(length, step)], options)
                engine.add(request)
                ids[request.id] = drawn[step] = []
            for update in engine.step():
                ids[update.request_id] += update.tokens
                if ids[update.request_id] is drawn.get(3) and len(drawn[3]) >= 5:
                    engine.abort(update.request_id)
                    del drawn[3][5:]
            assert_pages_conserved(engine.cache)
        return [token for tokens in drawn.values() for token in tokens], drawn[2]

    with monkeypatch.context() as patch, torch.device("cpu"):
        patch.setenv("SASH_KERNEL", "reference")
        stop = (replies()[1][5].token,)
        expected, _ = replies(stop)
    actual, _ = replies(stop)
    assert [drawn.token for drawn in actual] == [drawn.token for drawn in expected]
    logprobs = ([drawn.logprob for drawn in tokens] for tokens in (actual, expected))
    assert next(logprobs) == pytest.approx(next(logprobs), abs=2e-5)
    assert [len(drawn.top) for drawn in actual] == [len(drawn.top) for drawn in expected]


def test_a_graph_from_inference_mode_replays_outside_it(triton_path, tiny):
    with torch.inference_mode():
        llm = sash.LLM(tiny("gemma2", layout="LG"))
        expected = llm.generate([5, 6], max_tokens=3).logprobs
    assert llm.generate([5, 6], max_tokens=3).logprobs == expected


def test_device_tables_follow_pages_that_move_or_are_exchanged(triton_path, tiny):
    llm = sash.LLM(tiny("gemma2", layout="LG", sliding_window=100))
    size = llm.cache.groups.page_bytes[0]
    cache = PagedCache(current_kernels(), llm.spec.topology, "float32", 7 * size, 64)
    capacities, tokens = [cache.pool.capacity(group) for group in range(2)], token_ids(200)
    tables = DeviceTables(cache.groups.windows, capacities, 2, 4096, torch.get_default_device())

    def assert_sent(sequence):
        (seat,) = tables.seat(
            [Chunk([5], sequence.position, sequence.plan.cone, sequence.tables)], cache.pool.moves
        )
        for offset, table in zip(tables.offsets, sequence.tables, strict=True):
            sent = tables.entries[seat.start + offset :][: len(table.pages)]
            assert sent.tolist() == [page.slot for page in table.pages]

    for _ in range(2):  # the second sequence's first page gives way to the first's
        sequence = cache.match([], 1, 70, "", ())
        assert cache.reserve(sequence, 70)
        cache.allocate(sequence, 70)
        assert_sent(sequence)
        cache.commit(sequence, 66, lambda first, end: page_keys(tokens)[first:end])
        assert_sent(sequence)
        cache.free(sequence)
    assert sequence.tables[1].exchanges

    cache.reset()
    others, sequence = [cache.new_page(0) for _ in range(5)], cache.cold(1)
    cache.allocate(sequence, 1)
    assert_sent(sequence)
    for page in others:
        cache.pool.release(page)
    cache.new_page(1)  # for which the sequence's local page must make way
    assert cache.pool.moves
    assert_sent(sequence)


def test_a_draft_model_s_rows_may_cross_a_page_before_they_are_committed(
    triton_path, tiny, monkeypatch
):
    always_ask_models(monkeypatch)
    folder = tiny("gemma2", layout="LG", sliding_window=64)
    llm = sash.LLM(folder, draft=folder)
    llm.engine.speculator.sources[:-1] = []
    monkeypatch.setattr(ModelDrafter, "_PRIORS", (0.99,))
    out = llm.generate(token_ids(124), max_tokens=12, temperature=0, ignore_eos=True)
    assert out.stats.accepted_tokens == out.stats.drafted_tokens > 7


@pytest.mark.parametrize(
    ("owner", "name"), [(Engine, "_finish"), (CudaGraphs, "_step"), (CudaGraphs, "launch")]
)
def test_an_interrupted_wait_or_capture_loses_nothing(triton_path, tiny, monkeypatch, owner, name):
    llm, options = sash.LLM(tiny("gemma2", layout="LG")), {"max_tokens": 6, "seed": 1, "top_k": 9}
    expected = sash.LLM(tiny("gemma2", layout="LG")).generate([5, 6], **options).tokens
    real, calls = getattr(owner, name), count()

    def interrupted(*arguments):
        if not next(calls) % 2:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, interrupted)
    llm.engine.add(*llm.inputs.text([[5, 6]], options))
    tokens = []
    while llm.engine.stats().running or not tokens:
        with suppress(KeyboardInterrupt):
            tokens += [drawn.token for update in llm.engine.step() for drawn in update.tokens]
    assert tokens == expected


def test_autocast_changes_nothing(triton_path, tiny, monkeypatch):
    folder, options = tiny("mixtral", num_hidden_layers=1), {"max_tokens": 3, "ignore_eos": True}
    expected = sash.LLM(folder).generate([5, 6, 7], **options)
    monkeypatch.setattr(selfcheck, "_passed", set())
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        assert sash.LLM(folder).generate([5, 6, 7], **options).logprobs == expected.logprobs


def test_sampling_takes_every_option(triton_path, tiny):
    llm = sash.LLM(tiny("mistral"))
    options = {"max_tokens": 5, "ignore_eos": True, "top_k": 50, "top_p": 0.9, "min_p": 0.01}
    options |= {"repetition_penalty": 1.5}
    first, again, other = (llm.generate([5, 6], seed=s, **options).tokens for s in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_check_at_the_start_passes(triton_path, tiny, monkeypatch, dtype):
    monkeypatch.setattr(selfcheck, "_passed", set())
    assert sash.LLM(tiny("mistral"), dtype=dtype).dtype == dtype_name(dtype)


def wider(kernels, spans, window, frequencies, batch=TritonKernels.batch):
    return batch(kernels, spans, Window(window.size + 1), frequencies)


def stale(gpu):
    return lambda run: cache(run)


def one_table(tables, chunks, moves, seat=DeviceTables.seat):
    return seat(tables, chunks, moves)[:1] * len(chunks)


@pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("kernels.triton.TritonKernels.batch", wider),
        ("kernels.triton.device_tables.DeviceTables.seat", one_table),
        ("kernels.triton.gpu.Interpreter.graph_capture", stale),
        ("kernels.triton.layer.Groups.of", lambda chosen, n, of=Groups.of: of(chosen * 0, n)),
        ("kernels.triton.TritonKernels.sample", lambda _, logits, draws: [0] * len(draws)),
    ],
    ids=["window", "batch", "replay", "experts", "sampling"],
)
def test_the_check_at_the_start_stops_wrong_kernels(triton_path, tiny, monkeypatch, target, fault):
    monkeypatch.setattr(selfcheck, "_passed", set())
    monkeypatch.setattr(f"sash.{target}", fault)
    if fault is stale:
        monkeypatch.setattr(Gpu, "graph_capture", stale)
    with pytest.raises(sash.SashError, match="triton kernels differ from the reference"):
        sash.LLM(tiny("mixtral"), dtype="bfloat16")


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
    monkeypatch.setattr("sash.kernels.tensor_paths.choose_kernels", lambda _: None)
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
    monkeypatch.setattr("sash.system.machine.free_memory", lambda: weights - 1)
    with pytest.raises(sash.SashError, match=f"need {weights:,} bytes, .* {weights - 1:,} free"):
        sash.LLM(tiny("mistral"))
    monkeypatch.setattr("sash.system.machine.free_memory", lambda: weights + 99_999)
    with pytest.raises(sash.SashError, match=f"kv_budget of 100,000 need {weights + 100_000:,}"):
        sash.LLM(tiny("mistral"), kv_budget=100_000)
    assert sash.LLM(tiny("mistral"), kv_budget=99_999).cache.budget == 99_999


def test_float32_products_are_never_rounded_to_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(sash.SashError, match="TF32"):
            Gpu._multiply(None, torch.eye(2), torch.eye(2))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(Gpu._multiply(None, torch.eye(2), torch.eye(2)), torch.eye(2))


@pytest.mark.parametrize(
    ("hidden", "rows"), [(640, 8192), (1152, 8192), (2560, 4096), (8192, 2048)]
)
def test_a_narrow_model_takes_more_rows_on_a_gpu(hidden, rows):
    spec = SimpleNamespace(hidden_size=hidden)
    assert default_chunk_size(spec, "cuda:1", DEFAULT_CHUNK_SIZES) == rows
    assert default_chunk_size(spec, "cpu", DEFAULT_CHUNK_SIZES) == 512
