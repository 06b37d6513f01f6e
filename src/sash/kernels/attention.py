"""`sash.attention`: plain tensors through the band kernel."""

from typing import cast

from torch import Tensor

from sash.kernels.bands import bands_of, first_needed
from sash.kernels.checks import autocast, check_heads, checked_scoring
from sash.kernels.operator import attend_bands, needs_operator
from sash.kernels.tensor_paths import choose_kernels
from sash.window import Pattern, Window


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Pattern | int | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention in which each query sees its last `window` keys, its own among them.

    Tensors are `[batch, heads, tokens, head_dim]` with any strides. `k` and `v` may have fewer
    heads than `q`, and more tokens: the queries are the last rows of the keys' sequence.
    Gradients flow to `q`, `k`, `v` and `sinks`.

    Args:
        window: a number, a `Window` or another pattern; None for full causal attention.
        scale: multiplies the scores; `head_dim ** -0.5` by default.
        softcap: bounds a scaled score to `softcap * tanh(score / softcap)`.
        sinks: one logit for each query head, which joins only the softmax's denominator.
    """
    pattern = window if isinstance(window, Pattern) else Window.of(window)
    q, k, v = autocast(q, k, v)
    check_heads(q, k, v)
    scoring = checked_scoring(q, scale, softcap, sinks)
    if q.numel() == 0:
        return q.clone()
    is_causal = isinstance(pattern, Window) and pattern.rolls and not pattern.first
    if is_causal and not needs_operator(q, k, v, sinks):
        return choose_kernels(q.device).attend_window(q, k, v, cast(Window, pattern).size, scoring)
    count, length = q.shape[2], k.shape[2]
    origin = first_needed(pattern, length - count)
    if origin:
        k, v = k[:, :, origin:], v[:, :, origin:]
    bands = bands_of(pattern, count, length, q.device)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return attend_bands(q, k, v, bands, scoring, origin).transpose(1, 2)
