"""Attention alone, in bfloat16. Each contender's last row is checked against float32."""

import traceback
from collections.abc import Callable
from functools import lru_cache, partial
from statistics import median
from timeit import timeit

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.contenders.clock import seconds
from benchmarks.worker import Figures

Call = Callable[[], Tensor]
Prepare = Callable[[Tensor, Tensor, Tensor, int | None], Call]


def prefill(kind: str) -> Callable[..., Figures]:
    prepare = PREPARE[kind]

    @lru_cache(maxsize=1)
    def ready(
        tokens: int, heads: int, key_heads: int, size: int, window: int | None
    ) -> Call | None:
        torch.manual_seed(0)
        q, k, v = (
            torch.randn(1, count, tokens, size, dtype=torch.bfloat16)
            for count in (heads, key_heads, key_heads)
        )
        try:
            call = prepare(q, k, v, window)
            last_row = call()[:, :, -1:].float()
        except Exception:
            if kind == "sash":
                raise
            traceback.print_exc()  # a peer may refuse a case, which leaves its cell empty
            return None
        recent = slice(-(window or tokens), None)
        expected = scaled_dot_product_attention(
            q[:, :, -1:].float(), k[:, :, recent].float(), v[:, :, recent].float(), enable_gqa=True
        )
        torch.testing.assert_close(last_row, expected, atol=0.02, rtol=0)
        return call

    def measure(**case: int | None) -> Figures:
        call = ready(**case)
        return {"seconds": seconds(call)} if call else {}

    return measure


def short_calls() -> Callable[..., Figures]:
    """Sash and SDPA take turns in one process. Against the ring, SDPA must first append its key."""
    import sash

    def measure(
        queries: int, tokens: int, heads: int, key_heads: int, size: int, window: int, dtype: str
    ) -> Figures:
        q = torch.randn(1, heads, queries, size, dtype=getattr(torch, dtype))
        k, v = torch.randn(2, 1, key_heads, tokens, size, dtype=q.dtype)
        mask = sash.Window(window).mask(tokens)[-queries:] if window else None
        causal, grouped = queries > 1 and not window, heads > key_heads
        sdpa = partial(scaled_dot_product_attention, q, is_causal=causal, enable_gqa=grouped)
        calls = {"Sash": lambda: sash.attention(q, k, v, window), "SDPA": lambda: sdpa(k, v, mask)}
        torch.testing.assert_close(calls["Sash"](), calls["SDPA"](), atol=0.03, rtol=0)
        if queries == 1:
            ring, key, value = sash.RollingCache(tokens), k[:, :, :1], v[:, :, :1]
            ring.attend(q, k, v)
            calls["RollingCache"] = lambda: ring.attend(q, key, value)
            calls["cat and SDPA"] = lambda: sdpa(
                torch.cat([k[:, :, 1:], key], 2), torch.cat([v[:, :, 1:], value], 2)
            )
        rounds = [[timeit(call, number=50) / 50 for call in calls.values()] for _ in range(9)]
        return {who: 1e6 * median(its) for who, *its in zip(calls, *rounds, strict=True)}

    return measure


def _sash(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Call:
    import sash

    return lambda: sash.attention(q, k, v, window)


def _flex(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()
    tokens = q.shape[2]
    width = window or tokens
    mask = create_block_mask(
        lambda _b, _h, i, j: (j <= i) & (i - j < width), None, None, tokens, tokens, q.device
    )
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, block_mask=mask, enable_gqa=True)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Call:
    mask = None
    if window:
        mask = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril().triu(1 - window)
    return lambda: scaled_dot_product_attention(
        q, k, v, mask, is_causal=not window, enable_gqa=True
    )


def _vllm(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Call:
    """The cache write and the kernel, on buffers and a schedule that are made beforehand."""
    from vllm import _custom_ops as ops
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    q, k, v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
    (tokens, heads, size), key_heads, block = q.shape, k.shape[1], 128
    blocks = -(-tokens // block)
    keys, values = q.new_zeros(blocks, key_heads, 2 * block, size).chunk(2, dim=2)
    isa, width = _get_attn_isa(q.dtype, block, size), window or -1
    starts = torch.tensor([0, tokens], dtype=torch.int32)
    lengths, table = starts[1:], torch.arange(blocks, dtype=torch.int32)[None]
    slots, out = torch.arange(tokens), torch.empty_like(q)
    schedule = ops.cpu_attn_get_scheduler_metadata(
        1, heads, key_heads, size, lengths, q.dtype, starts, True, width, isa, True
    )

    def call() -> Tensor:
        ops.cpu_attn_reshape_and_cache(k, v, keys, values, slots, isa)
        ops.cpu_attention_with_kv_cache(
            q, keys, values, out, starts, lengths, size**-0.5, True, None, width, table, 0.0,
            schedule, None,
        )  # fmt: skip
        return out.transpose(0, 1)[None]

    return call


PREPARE: dict[str, Prepare] = {"sash": _sash, "flex": _flex, "sdpa": _sdpa, "vllm": _vllm}
