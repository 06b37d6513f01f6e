"""`close()` gives back all that an engine took."""

import gc
import threading

import psutil
import pytest

import sash
from support import token_ids, with_tokenizer


def test_fifty_rounds_leave_memory_threads_and_descriptors_flat(tiny, tmp_path):
    model = with_tokenizer(tiny("mistral", intermediate_size=4096), tmp_path / "model")
    process, closed, usage = psutil.Process(), [], []
    gc.freeze()  # or each round's collection would go through all of torch
    try:
        for seed in range(50):
            with sash.LLM(model, threads=3, draft=model, cache_dir=tmp_path / "cache") as llm:
                llm.generate(token_ids(130, seed), max_tokens=4)
                stream = llm.stream("a", max_tokens=99, ignore_eos=True)
                next(stream)
                busy = process.num_threads()
            closed.append((llm, stream))  # so that only `close` can have freed anything
            usage.append((process.memory_info().rss, process.num_threads(), process.num_fds()))
    finally:
        gc.unfreeze()
    (memory, threads, descriptors), last = usage[4], usage[-1]
    assert (last[1] <= threads < busy, last[2] <= descriptors) == (True, True)
    assert last[0] - memory < (model / "model.safetensors").stat().st_size


def test_a_closed_model_refuses_every_call(tiny, tmp_path):
    llm = sash.LLM(with_tokenizer(tiny("mistral"), tmp_path / "model"))
    started, waiting = (llm.stream("a", max_tokens=999, ignore_eos=True) for _ in range(2))
    next(started)
    llm.close()
    llm.close()
    for call in (started.finish, waiting.finish, llm.clear_cache, lambda: llm.generate([5])):
        with pytest.raises(sash.SashError, match="has been closed"):
            call()


def test_closing_ends_another_thread_s_request(tiny):
    llm, began, errors = sash.LLM(tiny("mistral")), threading.Event(), []

    def generate():
        try:
            while True:
                llm.generate([5, 6], max_tokens=99, progress=lambda *_: began.set())
        except sash.SashError as error:
            errors.append(str(error))

    (thread := threading.Thread(target=generate)).start()
    assert began.wait(30)
    llm.close()
    thread.join(30)
    assert errors == ["this LLM has been closed"]
