"""What a kernel path adds for `sash.attention`: plain tensors, and the backward pass."""

from abc import abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from sash.kernels.interface import Kernels, Span
from sash.kernels.paging import page_shape, pages_of
from sash.kernels.program import Scoring
from sash.kernels.torch_arrays import TorchArrays, with_adjacent_features
from sash.window import Window

WRITING = Window(1)  # for a batch that attends to nothing


class SavedForBackward(NamedTuple):
    """Tensors saved for the backward pass, as `[sequences, tokens, heads, ...]`."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    out: Tensor
    log_sum_exp: Tensor


class Gradients(NamedTuple):
    queries: Tensor
    keys: Tensor
    values: Tensor
    products: Tensor  # rowsum(dO * O), FlashAttention's delta; gives the sinks' gradient


class TensorKernels[MatrixT, PagesT, BatchT](Kernels[MatrixT, PagesT, BatchT]):
    """A kernel path whose arrays are torch's."""

    arrays: TorchArrays

    def rows(self, x: Tensor) -> Tensor:
        """`[sequences, tokens, heads, size]` as `write` and `attend` take it: if it can, a view."""
        return with_adjacent_features(x.detach().flatten(0, 1))

    def attend_window(self, q: Tensor, k: Tensor, v: Tensor, size: int, scoring: Scoring) -> Tensor:
        """`sash.attention` in a causal window. It makes no bands, which would be most of a short
        call's time. Tensors are `[sequences, heads, tokens, size]`."""
        if origin := max(0, k.shape[2] - q.shape[2] - size + 1):
            k, v = k[:, :, origin:], v[:, :, origin:]
        heads = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        width = min(size, k.shape[2])
        return self.attend_plain(heads, None, width, scoring, origin, None).transpose(1, 2)

    def attend_plain(
        self,
        heads: tuple[Tensor, Tensor, Tensor],
        bounds: Tensor | None,
        width: int,
        scoring: Scoring,
        origin: int,
        log_sum_exp: Tensor | None,
    ) -> Tensor:
        """For queries, keys and values of `[sequences, tokens, heads, size]`, in one band.

        `bounds` and `width` are a `Band`'s, and count from the first key, whose position is
        `origin`. Without bounds, the queries are the last rows, and each sees `width` keys. It
        fills `log_sum_exp`, `[sequences, queries, heads]`, if that is given.
        """
        queries, packed = heads[0], Packed(self, *heads[1:], origin)
        if bounds is None:
            batch = packed.last_rows(queries.shape[1], width)
        else:
            batch = packed.band(bounds.expand(len(queries), -1, -1), width)
        flat = None if log_sum_exp is None else log_sum_exp.flatten(0, 1)
        out: Tensor = self.attend(packed.pages, batch, scoring, self.rows(queries), flat)
        return out.view(queries.shape)

    @abstractmethod
    def attend_backward(
        self, attended: SavedForBackward, bounds: Tensor, scoring: Scoring, grad: Tensor
    ) -> Gradients:
        """The gradients through the keys in `bounds`, `[sequences, queries, 2]`.

        The forward pass may also have covered other keys and sinks; its output and log-sum-exp
        account for them.
        """


AnyTensorKernels = TensorKernels[Any, Any, Any]


class Packed:
    """Plain keys and values, packed into pages for the length of one call.

    They are `[sequences, tokens, heads, size]`, and the first key is at the position `origin`.
    """

    def __init__(
        self, kernels: AnyTensorKernels, keys: Tensor, values: Tensor, origin: int = 0
    ) -> None:
        sequences, length, heads, size = keys.shape
        page_range = pages_of(origin, origin + length)
        shape = (sequences * len(page_range), *page_shape(heads, size, keys.dtype))
        self._kernels, self._origin = kernels, origin
        self._spans = [
            Span(
                origin,
                length,
                page_range.start,
                range(i * len(page_range), (i + 1) * len(page_range)),
            )
            for i in range(sequences)
        ]
        self.pages = kernels.pages(kernels.arrays.reserve(shape, keys.dtype).array, size)
        batch = kernels.batch(self._spans, WRITING)
        kernels.write(self.pages, batch, kernels.rows(keys), kernels.rows(values))

    def last_rows(self, count: int, width: int) -> Any:
        """A kernel batch for the last `count` positions, each of which sees `width` keys."""
        start = self._origin + self._spans[0].length - count
        spans = [Span(start, count, span.first_page, span.table) for span in self._spans]
        return self._kernels.batch(spans, Window(width))

    def band(self, bounds: Tensor, width: int) -> Any:
        """A kernel batch for `[sequences, queries, 2]` bounds, relative to the first key."""
        spans = [span._replace(length=bounds.shape[1]) for span in self._spans]
        bounds = bounds + self._origin if self._origin else bounds
        return self._kernels.band(spans, bounds.flatten(0, 1), Window(width))
