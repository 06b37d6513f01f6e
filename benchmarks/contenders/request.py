"""Measures one Sash request, using the statistics that the engine reports."""

import random
from collections.abc import Callable
from time import perf_counter

import sash
from benchmarks.contenders.clock import peak_bytes
from benchmarks.worker import Figures


def request(model: str, reuse: bool = False, quantize: str | None = None) -> Callable[..., Figures]:
    started = perf_counter()
    llm = sash.LLM(model, device="cpu", reuse=reuse, quantize=quantize, speculate=False)
    load_seconds = perf_counter() - started

    def measure(prompt_tokens: int, new_tokens: int) -> Figures:
        llm.clear_cache()
        prompt = random.Random(0).choices(range(30_000), k=prompt_tokens)
        stats = llm.generate(prompt, max_tokens=new_tokens, temperature=0, ignore_eos=True).stats
        return {
            "load_seconds": load_seconds,
            "prefill_seconds": stats.prefill_seconds,
            "decode_seconds": stats.decode_seconds,
            "kv_bytes": stats.kv_bytes,
            "peak_bytes": peak_bytes(),
        }

    return measure
