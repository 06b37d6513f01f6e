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
    retained_bytes: int = 0  # afterwards, likewise


# Takes prompts of one length, and the count of new tokens for each.
Generate = Callable[[list[list[int]], int], Timing]

_IMPORTS = {
    "sash": ["sash.llm"],
    "transformers": ["transformers.models.auto.modeling_auto", "transformers.modeling_utils"],
    "vllm": ["vllm.entrypoints.llm"],
    "llama": [],
}


def engine(kind: str, **options: Any) -> Callable[..., Figures]:
    for module in _IMPORTS[kind]:
        importlib.import_module(module)
    imported = peak_bytes()
    loaders: dict[str, Callable[..., Generate]] = {
        "sash": _sash,
        "transformers": _transformers,
        "vllm": _vllm,
        "llama": _llama,
    }
    generate = loaders[kind](**options)
    rng = random.Random(0)

    def prompts(count: int, length: int) -> list[list[int]]:
        return [rng.choices(range(10, 256), k=length) for _ in range(count)]

    generate(prompts(1, 600), 8)

    def measure(prompt_tokens: int, new_tokens: int, sequences: int = 1, edit: int = 0) -> Figures:
        """With `edit`, the prompts go again with the token that far from their end changed."""
        batch = prompts(sequences, prompt_tokens)
        timing, edited = generate(batch, new_tokens), {}
        if edit:
            for prompt in batch:
                prompt[-edit] = 9
            edited["edit_seconds"] = generate(batch, 1).prefill
        return edited | {
            "prefill": sequences * prompt_tokens / timing.prefill,
            "decode": sequences * (new_tokens - 1) / timing.decode,
            "kv_bytes": timing.kv_bytes,
            "retained_bytes": timing.retained_bytes,
            "peak_bytes": peak_bytes() - imported,
        }

    return measure


def _sash(
    model: str,
    positions: int,
    reuse: bool = False,
    quantize: str | None = None,
) -> Generate:
    import sash

    llm = sash.LLM(model, device="cpu", reuse=reuse, quantize=quantize, speculate=False)

    def generate(batch: list[list[int]], count: int) -> Timing:
        before, started = llm.cache.used_bytes, perf_counter()
        outputs = llm.generate_many(batch, max_tokens=count, temperature=0, ignore_eos=True)
        elapsed, stats = perf_counter() - started, outputs[0].stats
        decode = elapsed - stats.prefill_seconds if count > 1 else 0
        return Timing(elapsed - decode, decode, stats.kv_bytes, llm.cache.used_bytes - before)

    return generate


def _transformers(
    model: str,
    positions: int,
    dtype: str = "auto",
    chunked: bool = True,
    drop_in: bool = False,
) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    if drop_in:
        importlib.import_module("sash.hf").enable(loaded)

    def generate(batch: list[list[int]], count: int) -> Timing:
        times = [perf_counter()]

        def clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(perf_counter())
            return scores

        loaded.generate(
            torch.tensor(batch),
            max_new_tokens=count,
            min_new_tokens=count,
            do_sample=False,
            prefill_chunk_size=512 if chunked else None,
            logits_processor=[clock],
        )
        return Timing(times[1] - times[0], times[-1] - times[1])

    return generate


def _vllm(model: str, positions: int, reuse: bool = False, sequences: int = 1) -> Generate:
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        skip_tokenizer_init=True,
        enable_prefix_caching=reuse,
        max_model_len=positions,
        max_num_seqs=sequences,
    ).llm_engine

    def generate(batch: list[list[int]], count: int) -> Timing:
        started, lengths = perf_counter(), dict[str, int]()
        options = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        for index, prompt in enumerate(batch):
            llm.add_request(f"{started}-{index}", {"prompt_token_ids": prompt}, options)
        while len(lengths) < len(batch):
            lengths |= {out.request_id: len(out.outputs[0].token_ids) for out in llm.step()}
        prefilled = perf_counter()
        while llm.has_unfinished_requests():
            llm.step()
        # Some requests start a step or two early, and what they had by then was not timed.
        timed = max(1, len(batch) * count - sum(lengths.values()))
        decode = (perf_counter() - prefilled) * len(batch) * (count - 1) / timed
        return Timing(prefilled - started, decode)

    return generate


def _llama(model: str, positions: int, build: str, sequences: int = 1) -> Generate:
    threads = len(os.sched_getaffinity(0))
    file = model if model.endswith(".gguf") else f"{model}-BF16.gguf"
    command = [HOME / "llama" / build / "driver", file, positions, threads, sequences]
    driver = subprocess.Popen(
        list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def generate(batch: list[list[int]], count: int) -> Timing:
        assert driver.stdout
        print(len(batch), len(batch[0]), count, file=driver.stdin, flush=True)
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
