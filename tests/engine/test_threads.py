"""Threads are counted as the system sees them."""

import gc
import multiprocessing
import os
import subprocess
import sys

import psutil
import pytest
import torch

import sash
from sash.kernels.cpu._native import Threads
from support import token_ids


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def reply(llm):
    return llm.generate(token_ids(150), max_tokens=5, temperature=0, ignore_eos=True).logprobs


@pytest.mark.parametrize(("option", "torch_s", "expected"), [(1, 3, 1), (5, 1, 5), (None, 3, 3)])
def test_the_option_sets_the_count_or_else_torch_does(tiny, monkeypatch, option, torch_s, expected):
    monkeypatch.setattr("sash.system.machine.cpu_quota", lambda: None)
    folder = tiny("mistral")
    torch.set_num_threads(torch_s)
    before, llm = thread_ids(), sash.LLM(folder, threads=option)
    reply(llm)
    helpers = thread_ids() - before
    assert 1 + len(helpers) == expected
    del llm
    gc.collect()
    assert not helpers & thread_ids()


@pytest.mark.parametrize(("variable", "expected"), [("", 4), ("3", 3), ("2,1", 2), ("0", 4)])
def test_without_torch_there_is_one_a_core_or_as_the_variable_says(tiny, variable, expected):
    code = """
import sys, psutil, sash, sash.llm, sash.system.machine
sash.system.machine.usable_cores = lambda: 4
before = psutil.Process().num_threads()
llm = sash.LLM(sys.argv[1], device="cpu")
llm.generate([*range(150)], max_tokens=2)
print(1 + psutil.Process().num_threads() - before)
"""
    command = [sys.executable, "-c", code, tiny("mistral")]
    assert (
        int(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": variable}))
        == expected
    )


def test_torch_s_count_is_held_to_a_quota(tiny, monkeypatch):
    monkeypatch.setattr("sash.system.machine.cpu_quota", lambda: 2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    folder = tiny("mistral")
    torch.set_num_threads(6)
    before, llm = thread_ids(), sash.LLM(folder)
    reply(llm)
    assert len(thread_ids() - before) == 1


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True, 10**6])
def test_a_bad_count_is_refused(tiny, count):
    with pytest.raises(sash.SashError, match="threads must be"):
        sash.LLM(tiny("mistral"), threads=count)


def test_attention_runs_on_torch_s_own_threads():
    torch.set_num_threads(3)
    q, k, v = torch.randn(3, 1, 4, 2000, 32).tanh()  # large enough to start torch's team
    before = thread_ids()
    sash.attention(q, k, v, window=9)
    assert thread_ids() <= before


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("interface", ["LLM", "attention"])
def test_a_forked_child_gives_the_same_answer(tiny, interface):
    torch.set_num_threads(2)
    llm, (q, k, v) = sash.LLM(tiny("mistral"), reuse=False), torch.randn(3, 1, 2, 300, 16)

    def answer():
        return reply(llm) if interface == "LLM" else sash.attention(q, k, v, window=9).tolist()

    expected = answer()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(answer() != expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert answer() == expected


def test_timing_the_tasks_of_many_workers_changes_no_bit(tiny, monkeypatch):
    expected, threads = reply(sash.LLM(tiny("mixtral"))), Threads(64)
    threads.task_times = []
    monkeypatch.setattr("sash.kernels.cpu.threads.own_threads", lambda _: lambda: threads)
    assert reply(sash.LLM(tiny("mixtral"))) == expected
    assert max(map(len, threads.task_times)) > 20
    assert min(seconds for loop in threads.task_times for seconds in loop) >= 0


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"kv_dtype": "int8"}], ids=str)
@pytest.mark.parametrize(("heads", "size"), [(4, 80), (8, 16)])
def test_more_threads_than_work_give_the_same_bits(native_path, tiny, options, heads, size):
    shape = {"num_attention_heads": heads, "num_key_value_heads": 1, "head_dim": size}
    folder = tiny("gemma2", layout="LG", sliding_window=100, **shape)
    alone, many = (
        sash.LLM(folder, threads=threads, **options).generate(token_ids(250), max_tokens=12)
        for threads in (1, 40)
    )
    assert alone.logprobs == many.logprobs
