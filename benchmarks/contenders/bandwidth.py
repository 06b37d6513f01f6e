"""Decode's share of the memory's bandwidth, which is the best of several ways to read it."""

import ctypes
from collections.abc import Callable
from functools import partial
from statistics import median, quantiles

import sash
from benchmarks.contenders.clock import compiled, seconds
from benchmarks.worker import Figures
from sash.kernels.paging import ELEMENT_BYTES
from sash.kernels.tensor_paths import choose_kernels

_READ_BYTES = 1 << 29


def _reads() -> list[Callable[[], object]]:
    """Ways to read `_READ_BYTES` of memory."""
    read_memory = ctypes.CDLL(str(compiled("read_memory"))).read_memory
    memory = choose_kernels().arrays.reserve((_READ_BYTES,), "uint8").array.fill_(1)

    def read(streams: int, ahead: int) -> object:
        address, size = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(_READ_BYTES)
        return read_memory(address, size, streams, ahead)

    return [partial(read, streams, ahead) for streams in (1, 4, 8) for ahead in (0, 16)]


def decode_share(model: str) -> Callable[..., Figures]:
    """The bandwidth drifts within seconds, so reading and decoding take short turns."""
    llm, reads = sash.LLM(model, reuse=False, speculate=False), _reads()

    def measure(prompt_tokens: int, new_tokens: int) -> Figures:
        engine, spec, prompt = llm.engine, llm.spec, [n % 251 for n in range(prompt_tokens)]
        engine.add(*llm.inputs.text([prompt], {"max_tokens": 4 * new_tokens, "ignore_eos": True}))
        while not any(update.tokens for update in engine.step()):
            pass
        step_bytes = spec.weight_bytes(llm.dtype, active=True)
        step_bytes += spec.topology.cache_bytes(prompt_tokens, ELEMENT_BYTES[llm.dtype])
        shares: list[list[float]] = [[] for _ in reads]
        for turn in range(new_tokens):
            read_seconds = seconds(reads[turn % len(reads)])
            engine.step()  # wakes its threads
            rate = 2 * step_bytes / seconds(lambda: (engine.step(), engine.step()))
            shares[turn % len(reads)].append(rate / (_READ_BYTES / read_seconds))
        low, share, high = quantiles(min(shares, key=median))  # against the fastest way to read
        return {"share": share, "spread": (high - low) / 2}

    return measure
