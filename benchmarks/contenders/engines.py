"""Whole engines: a prompt of random token ids, then greedy tokens, timed from outside."""

import importlib
import os
import random
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import psutil

from benchmarks.worker import HOME, Figures


class Timing(NamedTuple):
    prefill: float  # seconds to the first token
    decode: float  # for the others
    kv_bytes: int = 0  # if the engine tells


# Takes the prompt and the count of new tokens.
Generate = Callable[[list[int], int], Timing]

_IMPORTS = {
    "sash": ["sash.engine.llm"],
    "transformers": ["transformers.models.auto.modeling_auto", "transformers.modeling_utils"],
    "vllm": ["vllm.entrypoints.llm"],
    "llama": [],
}


def engine(kind: str, **options: Any) -> Callable[..., Figures]:
    for module in _IMPORTS[kind]:
        importlib.import_module(module)
    imported = _peak_bytes()
    started = perf_counter()
    loaders: dict[str, Callable[..., Generate]] = {
        "sash": _sash,
        "transformers": _transformers,
        "vllm": _vllm,
        "llama": _llama,
    }
    generate = loaders[kind](**options)
    rng = random.Random(0)

    def run(length: int, new_tokens: int) -> Timing:
        return generate([rng.randrange(10, 256) for _ in range(length)], new_tokens)

    run(16, 1)
    start_seconds = perf_counter() - started
    run(600, 8)

    def measure(prompt_tokens: int, new_tokens: int) -> Figures:
        prefill, decode, kv_bytes = run(prompt_tokens, new_tokens)
        return {
            "prefill": prompt_tokens / prefill,
            "decode": (new_tokens - 1) / decode,
            "kv_bytes": kv_bytes,
            "start_seconds": start_seconds,
            "peak_bytes": _peak_bytes() - imported,
        }

    return measure


def _peak_bytes() -> int:
    """The resident high-water marks of this process and its children."""
    own = psutil.Process()
    statuses = (Path(f"/proc/{p.pid}/status").read_text() for p in (own, *own.children(True)))
    return 1024 * sum(int(kb) for text in statuses for kb in re.findall(r"VmHWM:\s*(\d+)", text))


def _sash(model: str, positions: int, device: str = "cpu") -> Generate:
    import sash

    llm = sash.LLM(model, device=device)

    def generate(prompt: list[int], count: int) -> Timing:
        started = perf_counter()
        stats = llm.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True).stats
        prefill = perf_counter() - started - stats.decode_seconds
        return Timing(prefill, stats.decode_seconds, stats.kv_bytes)

    return generate


def _transformers(model: str, positions: int, dtype: str = "auto", device: str = "cpu") -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)

    def generate(prompt: list[int], count: int) -> Timing:
        times = [perf_counter()]

        def clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            scores[0, 0].item()  # waits for a GPU
            times.append(perf_counter())
            return scores

        loaded.generate(
            torch.tensor([prompt], device=device),
            max_new_tokens=count,
            min_new_tokens=count,
            do_sample=False,
            prefill_chunk_size=512 if device == "cpu" else 4096,
            logits_processor=[clock],
        )
        return Timing(times[1] - times[0], times[-1] - times[1])

    return generate


def _vllm(model: str, positions: int) -> Generate:
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=positions,
        max_num_seqs=1,
    ).llm_engine

    def generate(prompt: list[int], count: int) -> Timing:
        times = [perf_counter()]
        options = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        llm.add_request(str(times[0]), {"prompt_token_ids": prompt}, options)
        while llm.has_unfinished_requests():
            if llm.step():
                times.append(perf_counter())
        return Timing(times[1] - times[0], times[-1] - times[1])

    return generate


def _llama(model: str, positions: int, build: str) -> Generate:
    threads = len(os.sched_getaffinity(0))
    command = [HOME / "llama" / build / "driver", f"{model}.gguf", positions, threads]
    driver = subprocess.Popen(
        list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def generate(prompt: list[int], count: int) -> Timing:
        assert driver.stdout
        print(len(prompt), count, file=driver.stdin, flush=True)
        prefill, decode = map(float, driver.stdout.readline().split())
        return Timing(prefill, decode)

    return generate
