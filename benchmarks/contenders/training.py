"""Attention forward and backward, with the last query's gradient checked."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import sash
from benchmarks.contenders.attention import PREPARE, Call
from benchmarks.contenders.clock import seconds
from benchmarks.worker import Figures

_SLICE = 256


def step(kind: str) -> Callable[..., Figures]:
    prepare = (PREPARE | {"sliced": _sliced})[kind]

    @lru_cache(maxsize=1)
    def ready(tokens: int, heads: int, key_heads: int, size: int, window: int) -> Call:
        torch.manual_seed(0)
        q, k, v, grad = (
            torch.randn(1, count, tokens, size) for count in (heads, key_heads, key_heads, heads)
        )
        forward = prepare(*(x.requires_grad_() for x in (q, k, v)), window)
        last = q[:, :, -1:].detach().float().requires_grad_()
        recent = (x[:, :, -window:].detach().float() for x in (k, v))
        scaled_dot_product_attention(last, *recent, enable_gqa=True).backward(grad[:, :, -1:])

        def call() -> Tensor:
            found = torch.autograd.grad(forward(), (q, k, v), grad)[0][:, :, -1:].float()
            torch.testing.assert_close(found, last.grad, atol=0.02, rtol=0)
            return found

        return call

    ready(512, 2, 1, 64, 128)()  # a first call imports parts of torch

    def measure(**case: int) -> Figures:
        return {"seconds": seconds(ready(**case))}

    return measure


def _sliced(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Call:
    assert window
    mask = sash.Window(window).mask(window + _SLICE)[window:]

    def call() -> Tensor:
        # Split and joined again, since the gradient of each plain slice would be of full length.
        keys, values, outputs = k.split(_SLICE, 2), v.split(_SLICE, 2), []
        for index, queries in enumerate(q.split(_SLICE, 2)):
            blocks = slice(max(0, index + -window // _SLICE), index + 1)
            recent = [torch.cat(x[blocks], 2)[:, :, -window - _SLICE :] for x in (keys, values)]
            seen = mask[:, -recent[0].shape[2] :]
            outputs.append(scaled_dot_product_attention(queries, *recent, seen, enable_gqa=True))
        return torch.cat(outputs, 2)

    return call
