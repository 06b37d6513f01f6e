"""Under load the engine's cost stays flat, waits are bounded, and no request hurts another."""

import gc
import re
import tracemalloc
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import accumulate, count, pairwise
from pathlib import Path

import pytest

import sash
from sash.engine.sampler import SamplingState
from support import assert_pages_conserved, ctrl_c_after, lines_run, token_ids, with_tokenizer

Plain = partial(sash.LLM, speculate=False)  # so that steps and lines can be counted


def questions(first, number):
    """They share one page, and each has a second page to itself."""
    shared = token_ids(64)
    return [[*shared, n % 256, n // 256, *shared] for n in range(first, first + number)]


@pytest.fixture
def folder(tiny):
    return tiny("gemma2", layout="LG")


@pytest.mark.parametrize("kv_budget", [None, 2_000_000], ids=["all retained", "evicting"])
def test_ten_times_the_prompts_take_ten_times_the_work(folder, kv_budget):
    def work(number):
        llm, prompts = Plain(folder, kv_budget=kv_budget), questions(0, number)
        return lines_run(lambda: llm.generate_many(prompts, max_tokens=1))

    assert work(3000) <= 12 * work(300)


def test_a_request_costs_the_same_however_many_are_retained(folder):
    llm, work = Plain(folder), []
    for first, number in ((0, 10), (11, 2000)):
        llm.generate_many(questions(first, number), max_tokens=1)
        (prompt,) = questions(first + number, 1)
        work.append(lines_run(lambda prompt=prompt: llm.generate(prompt, max_tokens=1)))
    assert len(llm.cache.prefixes.all()) == 2012
    assert work[0] == work[1]


def test_a_long_line_of_short_prompts_takes_work_in_its_length(folder):
    def work(number):
        llm, prompts = Plain(folder, reuse=False), [[n % 256, 5] for n in range(number)]
        return lines_run(lambda: llm.generate_many(prompts, max_tokens=2))

    assert work(3000) <= 10.5 * work(300)


def test_a_penalty_costs_each_token_the_same(folder):
    def work(tokens):
        llm, options = Plain(folder), {"frequency_penalty": 0.5, "repetition_penalty": 1.1}
        return lines_run(lambda: llm.generate([5], max_tokens=tokens, ignore_eos=True, **options))

    assert work(3000) <= 10.5 * work(300)


def test_an_endless_stream_does_not_grow(tiny, tmp_path, monkeypatch):
    # Each of these bounds is reached early here.
    monkeypatch.setattr("sash.files.spool.MEMORY_BYTES", 1000)
    monkeypatch.setattr("sash.cache.manager.MAX_CACHED_REPLY", 256)
    monkeypatch.setattr("sash.output._BATCH", 64)
    monkeypatch.setattr("sash.engine.speculation.lookup.MAX_TEXT", 128)
    folder = with_tokenizer(tiny("llama"), tmp_path)
    llm, held = sash.LLM(folder, streaming=sash.Window(60, first=4)), []
    letters = dict.fromkeys(range(261, 287), 100)
    stream = llm.stream([5], max_tokens=3073, temperature=1, seed=0, logit_bias=letters)
    tracemalloc.start()
    try:
        for length in accumulate(map(len, stream)):  # a letter is a token
            if length >= (1024, 3072, 9999)[len(held)]:
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 2 * 2048  # two bytes a token
    assert len(stream.finish().tokens) == len(stream.finish().logprobs) == 3073


def test_a_stream_that_nobody_reads_ends_at_its_stop_string(tiny, tmp_path):
    llm = Plain(with_tokenizer(tiny("llama"), tmp_path))
    letters = dict.fromkeys(range(261, 287), 100)
    options = {"max_tokens": 500, "temperature": 1, "seed": 0, "logit_bias": letters}
    stop = llm.generate([5], **options).text[8:11]
    unread = llm.stream([5], stop=stop, **options)
    next(unread)
    llm.generate([6], max_tokens=12, ignore_eos=True)
    assert llm.engine.stats().running == 0
    assert len(unread.finish().tokens) == 11


def run_in_steps(llm, arrivals):
    """Adds each request at its step, and gives the steps at which each gained a token."""
    engine, gains, unfinished = llm.engine, defaultdict(list), {r.id for r in arrivals.values()}
    for step in count():
        if step in arrivals:
            engine.add(arrivals[step])
        for update in engine.step():
            assert update.error is None
            gains[update.request_id] += [step] * len(update.tokens)
            if update.is_last:
                unfinished.remove(update.request_id)
        if not unfinished:
            break
    return [gains[request.id] for request in arrivals.values()]


def test_under_a_tight_budget_nobody_waits_for_a_whole_stream(folder, monkeypatch):
    monkeypatch.setattr("sash.engine.scheduler.RESERVATION", 64)
    roomy = Plain(folder, chunk_size=128).cache
    llm = Plain(folder, chunk_size=128, kv_budget=roomy.bytes_needed(roomy.cold(1500), 1600))

    def request(prompt, tokens):
        return llm.inputs.text([prompt], {"max_tokens": tokens, "ignore_eos": True})[0]

    arrivals = {0: request([5], 1000), 300: request(token_ids(1500), 5), 301: request([6], 5)}
    stream, long, short = run_in_steps(llm, arrivals)
    prefill = 1500 // 128 + 1
    assert long[-1] - 300 <= 64 + prefill + 5
    assert short[-1] - 301 <= 64 + prefill + 10
    assert max(b - a for a, b in pairwise(stream)) <= prefill + 15
    assert_pages_conserved(llm.cache)


@pytest.mark.parametrize("scarce", ["places", "bytes"])
def test_a_flood_of_requests_starves_none(folder, monkeypatch, scarce):
    monkeypatch.setattr("sash.engine.scheduler.RESERVATION", 16)
    monkeypatch.setattr("sash.engine.scheduler.MAX_RUNNING", 2 if scarce == "places" else 64)
    roomy = Plain(folder, chunk_size=128).cache
    budget = roomy.bytes_needed(roomy.cold(600), 620) if scarce == "bytes" else None
    llm = Plain(folder, chunk_size=128, kv_budget=budget)
    options = {"max_tokens": 20, "ignore_eos": True}
    # Small ones overlap without a pause, so the cache is never empty of its own accord.
    arrivals = {step: llm.inputs.text([[5]], options)[0] for step in range(0, 400, 12)}
    arrivals[50] = llm.inputs.text([token_ids(600)], options)[0]
    for arrival, gains in zip(arrivals, run_in_steps(llm, arrivals), strict=True):
        assert gains[-1] - arrival < 100


@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("scores", [True, False])
def test_a_request_preempted_in_its_prefill_gives_what_it_would_alone(folder, max_tokens, scores):
    llm = Plain(folder, chunk_size=64, kv_budget=50 * 16384)
    prompts = [token_ids(length, seed=length) for length in (1200, 2200, 1000)]
    first, large, overtaker = llm.inputs.text(prompts, {"max_tokens": 5, "ignore_eos": True})
    overtaker = replace(overtaker, max_tokens=max_tokens if scores else 1, scores_prompt=scores)
    llm.engine.add(first)
    while not any(update.tokens for update in llm.engine.step()):
        pass
    llm.engine.add(large)
    llm.engine.add(overtaker)
    steps = [llm.engine.step() for _ in range(100)]
    updates = [u for step in steps for u in step if u.request_id == overtaker.id]
    active = [n for n, step in enumerate(steps) if any(u.request_id == overtaker.id for u in step)]
    assert max(b - a for a, b in pairwise(active)) > 10  # it was preempted
    found = [score.logprob for update in updates for score in update.prompt_logprobs]
    assert found == (llm.score(prompts[2]) if scores else [])
    assert (updates[-1].finish_reason, updates[-1].stats.reused_tokens) == ("length", 0)


def test_one_request_s_error_reaches_no_other(folder, monkeypatch):
    llm, advance = Plain(folder), SamplingState.advance
    (doomed,), (sound,) = (llm.inputs.text([[5]], {"seed": n, "max_tokens": 3}) for n in (1, 2))
    monkeypatch.setattr(
        SamplingState,
        "advance",
        lambda self, t: 1 / 0 if self._params.seed == 1 else advance(self, t),
    )
    llm.engine.add(doomed)
    llm.engine.add(sound)
    updates = [update for _ in range(4) for update in llm.engine.step()]
    (failure,) = (update for update in updates if update.request_id == doomed.id)
    assert isinstance(failure.error, ZeroDivisionError)
    tokens = [drawn.token for update in updates for drawn in update.tokens]
    assert tokens == llm.generate([5], max_tokens=3).tokens
    assert_pages_conserved(llm.cache)


def test_ctrl_c_at_any_line_of_the_driver_leaves_other_threads_a_way_in(folder):
    llm = Plain(folder)
    expected = llm.generate([5], max_tokens=2).logprobs
    for lines in count():
        try:
            with ctrl_c_after(lines, "sash/engine/blocking.py"):
                llm.generate([5], max_tokens=2)
            break
        except KeyboardInterrupt:
            pool = ThreadPoolExecutor(1)
            assert pool.submit(llm.generate, [5], max_tokens=2).result(30).logprobs == expected
            pool.shutdown()
    assert lines > 50


def test_a_file_loaded_twice_is_held_once(folder, tmp_path):
    writer, reader = Plain(folder), Plain(folder)
    writer.generate_many([token_ids(300), token_ids(200, seed=1)], max_tokens=1)
    writer.save_cache(tmp_path / "cache")
    for _ in range(2):
        reader.load_cache(tmp_path / "cache")
        assert reader.cache.used_bytes == writer.cache.used_bytes
        assert len(reader.cache.prefixes.all()) == 2
    assert_pages_conserved(reader.cache)


def test_a_sampling_option_is_named_only_where_it_is_declared_stored_and_computed():
    root = Path(__file__).parents[2]
    sources = [*(root / "src").rglob("*.py*"), *(root / "csrc").rglob("*.*")]
    sources = [path for path in sources if path.suffix != ".pyc"]
    named = sorted(path.name for path in sources if re.search(r"\bmin_p\b", path.read_text()))
    # The three samplers are the CPU's, the reference and the GPU's.
    assert named == ["generation.py", "params.py", "sampling.h", "sampling.py", "sampling.py"]
