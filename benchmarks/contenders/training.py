"""Attention forward and backward, and Longformer's layer. Each is checked against another."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import sash
from benchmarks.contenders.attention import PREPARE, Call
from benchmarks.contenders.clock import peak_bytes, seconds
from benchmarks.worker import Figures

_SLICE = 256


def step(kind: str, dtype: str) -> Callable[..., Figures]:
    prepare = (PREPARE | {"sliced": _sliced})[kind]

    @lru_cache(maxsize=1)
    def ready(tokens: int, heads: int, key_heads: int, size: int, window: int) -> Call:
        torch.manual_seed(0)
        q, k, v, grad = (
            torch.randn(1, count, tokens, size, dtype=getattr(torch, dtype))
            for count in (heads, key_heads, key_heads, heads)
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
    imported = peak_bytes()

    def measure(**case: int) -> Figures:
        return {"seconds": seconds(ready(**case)), "peak_bytes": peak_bytes() - imported}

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


def longformer(kind: str) -> Callable[..., Figures]:
    """Longformer-base's layer in float32: 12 heads of 64, and 256 keys on each side."""
    from transformers import LongformerConfig
    from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    layer = LongformerSelfAttention(LongformerConfig(attention_window=[512]), layer_id=0).eval()
    layer.query_global, layer.key_global, layer.value_global = layer.query, layer.key, layer.value

    def measure(tokens: int, global_tokens: int) -> Figures:
        x, marks = torch.randn(1, tokens, 768), (torch.arange(tokens) < global_tokens)[None].float()
        pattern = sash.Longformer(sash.Window(257, ahead=256), range(global_tokens))

        def project() -> list[Tensor]:
            parts = (layer.query, layer.key, layer.value)
            return [part(x).unflatten(2, (12, 64)).transpose(1, 2) for part in parts]

        def ours() -> Tensor:
            return sash.attention(*project(), pattern).transpose(1, 2).flatten(2)

        def theirs() -> Tensor:
            flags = {"is_index_masked": marks < 0, "is_index_global_attn": marks > 0}
            return layer(x, marks, **flags, is_global_attn=True)[0]

        torch.testing.assert_close(ours(), theirs())
        return {
            "seconds": seconds(ours if kind == "sash" else theirs),
            "projections": seconds(project),
        }

    return measure
