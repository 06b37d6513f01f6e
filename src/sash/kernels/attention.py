"""`sash.attention`: plain tensors through the paged kernel."""

from torch import Tensor

from sash.kernels.checks import check_heads, checked_scoring
from sash.kernels.interface import Span, page_shape, pages_of
from sash.kernels.memory import Reservation
from sash.kernels.paths import choose_kernels
from sash.window import Window


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Window | int | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention in which each query sees its last `window` keys, its own among them.

    Tensors are `[batch, heads, tokens, head_dim]` with any strides. `k` and `v` may have fewer
    heads than `q`, and more tokens: the queries are the last rows of the keys' sequence.

    Args:
        window: None for full causal attention.
        scale: multiplies the scores; `head_dim ** -0.5` by default.
        softcap: bounds a scaled score to `softcap * tanh(score / softcap)`.
        sinks: one logit for each query head, which joins only the softmax's denominator.
    """
    window = Window.of(window)
    check_heads(q, k, v)
    scoring = checked_scoring(q, scale, softcap, sinks)
    kernels = choose_kernels(q.device)
    if q.numel() == 0:
        return q.new_empty(q.shape)

    sequences, key_heads, length, head_size = k.shape
    first_query = length - q.shape[2]
    first_key = window.visible(first_query).start
    numbers = pages_of(first_key, length)
    shape = (sequences * len(numbers), *page_shape(key_heads, head_size, k.dtype))
    pages = kernels.pages(Reservation(shape, k.dtype, k.device).tensor, head_size)
    tables = [range(i * len(numbers), (i + 1) * len(numbers)) for i in range(sequences)]

    def rows_from(start: int) -> object:
        spans = [Span(start, length - start, numbers.start, table) for table in tables]
        return kernels.batch(spans, window)

    kernels.write(
        pages, rows_from(first_key), to_rows(k[:, :, first_key:]), to_rows(v[:, :, first_key:])
    )
    out = kernels.attend(pages, rows_from(first_query), scoring, to_rows(q))
    return from_rows(out, sequences)


def to_rows(x: Tensor) -> Tensor:
    """`[batch, heads, tokens, size]` as `[rows, heads, size]`; a view wherever one will do."""
    rows = x.detach().transpose(1, 2).flatten(0, 1)
    return rows if rows.stride(2) == 1 else rows.contiguous()


def from_rows(rows: Tensor, sequences: int) -> Tensor:
    return rows.view(sequences, -1, *rows.shape[1:]).transpose(1, 2)
