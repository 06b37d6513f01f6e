"""Whole engines: a prompt of random token ids, then greedy tokens, timed from outside."""

import importlib
import random
import re
import subprocess
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks.contenders.clock import peak_bytes
from benchmarks.worker import CORES, LLAMA, Figures


class Timing(NamedTuple):
    prefill: float  # seconds to the first token
    decode: float  # for the others
    kv_bytes: int = 0  # the most that a request held, if the engine tells


Generate = Callable[[list[int], int], Timing]  # takes the prompt, and the count of new tokens

LLAMA_BENCH = LLAMA / "native/llama-bench"


def engine(kind: str, **options: Any) -> Callable[..., Figures]:
    load = {"sash": _sash, "transformers": _transformers, "vllm": _vllm, "openvino": _openvino}[
        kind
    ]
    generate, rng = load(**options), random.Random(0)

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
        max_model_len=4096,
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


def _openvino(model: str) -> Generate:
    import numpy
    import openvino
    import openvino_genai

    # Its inputs are rounded in groups of 32 by default, and larger ones are faster.
    settings = {"INFERENCE_NUM_THREADS": CORES, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}
    pipeline = openvino_genai.LLMPipeline(model, "CPU", **settings)

    def generate(prompt: list[int], count: int) -> Timing:
        ids, started = openvino.Tensor(numpy.array([prompt])), perf_counter()
        result = pipeline.generate(ids, max_new_tokens=count, ignore_eos=True, do_sample=False)
        prefill = result.perf_metrics.get_ttft().mean / 1e3
        return Timing(prefill, perf_counter() - started - prefill)

    return generate


def llama(model: str) -> Callable[..., Figures]:
    def rate(*test: object) -> float:
        return rate_in(llama_bench(LLAMA_BENCH, model, "--no-warmup", "-lm", "none", *test))

    return lambda prompt_tokens, new_tokens: {
        "prefill": rate("-p", f"16,{prompt_tokens}", "-n", 0),
        "decode": rate("-p", 0, "-d", prompt_tokens, "-n", new_tokens),
    }


def ik_llama(program: str, model: str, repack: bool) -> Callable[..., Figures]:
    """With huge pages. Repacking at load helps some files and hurts others."""

    def measure(prompt_tokens: int, new_tokens: int) -> Figures:
        tests = ["-p", 16, "-n", 0, "-gp", f"{prompt_tokens},{new_tokens}"]
        printed = llama_bench(program, model, "-rtr", int(repack), "-thp", 1, "-v", *tests)
        # For such a test its result is the decode rate, and only its log has the prompt's.
        prefill = rate_in(printed, r"prompt eval time.* ([\d.]+) tokens per")
        return {"prefill": prefill, "decode": rate_in(printed)}

    return measure


def llama_bench(program: object, model: str, *flags: object) -> str:
    command = [program, "-m", model, "-t", CORES, "-fa", 1, "-r", 1, "-o", "json", *flags]
    return subprocess.check_output(list(map(str, command)), text=True, stderr=subprocess.STDOUT)


def rate_in(printed: str, pattern: str = r'"avg_ts": ([\d.]+)') -> float:
    return float(re.findall(pattern, printed)[-1])
