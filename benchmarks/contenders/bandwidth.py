"""Decode's share of the memory's bandwidth, which is the best of several ways to read it."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median, quantiles

import numpy as np

import sash
from benchmarks.contenders.clock import compiled, seconds
from benchmarks.worker import Figures
from sash.kernels.devices import engine_kernels
from sash.kernels.interface import Span
from sash.kernels.paging import ELEMENT_BYTES, page_shape, pages_of
from sash.kernels.program import Attend, Scoring
from sash.kernels.step import LayerWork, Selection, Step
from sash.kernels.tensor_paths import choose_kernels

Call = Callable[[], object]

_READ_BYTES = 1 << 29


def _reads() -> list[Call]:
    """Ways to read `_READ_BYTES` of memory."""
    read_memory = ctypes.CDLL(str(compiled("read_memory"))).read_memory
    memory = choose_kernels().arrays.reserve((_READ_BYTES,), "uint8").array.fill_(1)

    def read(streams: int, ahead: int) -> object:
        address, size = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(_READ_BYTES)
        return read_memory(address, size, streams, ahead)

    return [partial(read, streams, ahead) for streams in (1, 4, 8) for ahead in (0, 16)]


def decode_share(model: str) -> Callable[..., Figures]:
    llm, reads = sash.LLM(model, reuse=False, speculate=False), _reads()

    def measure(prompt_tokens: int, new_tokens: int) -> Figures:
        engine, spec, prompt = llm.engine, llm.spec, [n % 251 for n in range(prompt_tokens)]
        engine.add(*llm.inputs.text([prompt], {"max_tokens": 4 * new_tokens, "ignore_eos": True}))
        while not any(update.tokens for update in engine.step()):
            pass
        step_bytes = spec.weight_bytes(llm.dtype, active=True)
        step_bytes += spec.topology.cache_bytes(prompt_tokens, ELEMENT_BYTES[llm.dtype])
        wake, two_steps = engine.step, lambda: (engine.step(), engine.step())
        return _share(reads, wake, two_steps, 2 * step_bytes, new_tokens)

    return measure


def attention_share(sequences: int, dtype: str) -> Callable[..., Figures]:
    """One query a sequence and layer, over so many layers that every key comes from memory."""
    kernels, reads = engine_kernels(), _reads()
    memory = kernels.arrays.reserve((_READ_BYTES // ELEMENT_BYTES[dtype],), dtype).array
    memory.view(np.uint8)[:] = 0x3C  # an ordinary number in any type

    def measure(tokens: int, heads: int, key_heads: int, size: int, window: int | None) -> Figures:
        rule, shape = sash.Window.of(window), page_shape(key_heads, size, dtype)
        visible = rule.visible(tokens - 1)
        numbers = pages_of(visible.start, tokens)
        count = sequences * len(numbers)
        layers = len(memory) // (count * math.prod(shape))
        # As in the engine, a page has all the layers, so one layer's pages lie far apart.
        storage = memory[: layers * count * math.prod(shape)].reshape(-1, layers, *shape)
        pages = [kernels.pages(storage[:, layer], size) for layer in range(layers)]
        tables = np.arange(count).reshape(sequences, -1).tolist()
        batch = kernels.batch([Span(tokens - 1, 1, numbers.start, t) for t in tables], rule)
        step = Step(layers=[LayerWork(None, Selection(None, batch))], pages=pages)
        # The projections around it are from and to a single feature, so they take next to no time.
        query, output = (
            kernels.matrix(shape, "bfloat16", [np.ones(shape, np.float32)])
            for shape in ((heads * size, 1), (1, heads * size))
        )
        attend = Attend(None, query, None, Scoring(size**-0.5), output, None)
        program = kernels.compile(replace(attend, kv_source=layer) for layer in range(layers))
        run = partial(program, step, ["x"], x=np.ones((sequences, 1), np.float32))
        read = sequences * layers * len(visible) * key_heads * size * 2 * memory.itemsize
        return _share(reads, lambda: None, run, read, 3 * len(reads))

    return measure


def _share(reads: list[Call], prepare: Call, work: Call, work_bytes: int, turns: int) -> Figures:
    """The bandwidth drifts within seconds, so reading and the work take short turns."""
    shares: list[list[float]] = [[] for _ in reads]
    for turn in range(turns):
        read_rate = _READ_BYTES / seconds(reads[turn % len(reads)])
        prepare()
        shares[turn % len(reads)].append(work_bytes / seconds(work) / read_rate)
    low, share, high = quantiles(min(shares, key=median))  # against the fastest way to read
    return {"share": share, "spread": (high - low) / 2}
