"""Whole engines: a prompt of random token ids, then greedy tokens, timed from outside."""

import importlib
import os
import random
import re
import subprocess
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks.contenders.clock import peak_bytes
from benchmarks.worker import HOME, Figures


class Timing(NamedTuple):
    prefill: float  # seconds to the first token
    decode: float  # for the others
    kv_bytes: int = 0  # the most that a request held, if the engine tells


Generate = Callable[[list[int], int], Timing]  # takes the prompt, and the count of new tokens

_POSITIONS = 4096  # that llama.cpp and vLLM make room for


def engine(kind: str, **options: Any) -> Callable[..., Figures]:
    loaders: dict[str, Callable[..., Generate]] = {
        "sash": _sash,
        "transformers": _transformers,
        "vllm": _vllm,
        "llama": _llama,
    }
    generate, rng = loaders[kind](**options), random.Random(0)

    def measure(prompt_tokens: int, new_tokens: int) -> Figures:
        timing = generate(rng.choices(range(10, 256), k=prompt_tokens), new_tokens)
        return {
            "prefill": prompt_tokens / timing.prefill,
            "decode": (new_tokens - 1) / timing.decode,
            "kv_bytes": timing.kv_bytes,
            "peak_bytes": peak_bytes(),
        }

    measure(600, 8)
    return measure


def _sash(model: str, **options: Any) -> Generate:
    import sash

    llm = sash.LLM(model, device="cpu", reuse=False, speculate=False, **options)

    def generate(prompt: list[int], count: int) -> Timing:
        started = perf_counter()
        stats = llm.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True).stats
        decode = perf_counter() - started - stats.prefill_seconds
        return Timing(stats.prefill_seconds, decode, stats.kv_bytes)

    return generate


def _transformers(model: str, dtype: str, chunked: bool = True, drop_in: bool = False) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    if drop_in:
        importlib.import_module("sash.hf").enable(loaded)

    def generate(prompt: list[int], count: int) -> Timing:
        times = [perf_counter()]

        def clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(perf_counter())
            return scores

        loaded.generate(
            torch.tensor([prompt]),
            max_new_tokens=count,
            min_new_tokens=count,
            do_sample=False,
            prefill_chunk_size=512 if chunked else None,
            logits_processor=[clock],
        )
        return Timing(times[1] - times[0], times[-1] - times[1])

    return generate


def _vllm(model: str, dtype: str) -> Generate:
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        dtype=dtype,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=_POSITIONS,
        max_num_seqs=1,
    ).llm_engine

    def generate(prompt: list[int], count: int) -> Timing:
        times = [perf_counter()]
        options = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        llm.add_request(str(times[0]), {"prompt_token_ids": prompt}, options)
        while llm.has_unfinished_requests():
            times += [perf_counter() for _ in llm.step()]
        return Timing(times[1] - times[0], times[-1] - times[1])

    return generate


def _llama(model: str) -> Generate:
    command = [HOME / "llama/native/driver", model, _POSITIONS, len(os.sched_getaffinity(0))]
    driver = subprocess.Popen(
        list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def generate(prompt: list[int], count: int) -> Timing:
        assert driver.stdout
        print(len(prompt), count, file=driver.stdin, flush=True)
        prefill, decode = map(float, driver.stdout.readline().split())
        return Timing(prefill, decode)

    return generate


def ik_llama(program: str, model: str, repack: bool) -> Callable[..., Figures]:
    """Its llama-bench, with huge pages. Repacking at load helps some files and hurts others."""

    def measure(prompt_tokens: int, new_tokens: int) -> Figures:
        command = [program, "-m", model, "-t", len(os.sched_getaffinity(0)), "-r", 1, "-o", "json"]
        command += ["-rtr", int(repack), "-thp", 1, "-fa", 1, "-p", 128, "-n", 0]  # a warm-up
        command += ["-gp", f"{prompt_tokens},{new_tokens}", "-v"]
        printed = subprocess.check_output(
            list(map(str, command)), text=True, stderr=subprocess.STDOUT
        )
        # For such a test its result is the decode rate, and only its log has the prompt's.
        patterns = {
            "prefill": r"prompt eval time.* ([\d.]+) tokens per",
            "decode": r'"avg_ts": ([\d.]+)',
        }
        return {phase: float(re.findall(text, printed)[-1]) for phase, text in patterns.items()}

    return measure
