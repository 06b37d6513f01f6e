"""Plain keys and values, packed into pages for the length of one call."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from sash.kernels.interface import Span
from sash.paging import page_shape, pages_of
from sash.window import Window

if TYPE_CHECKING:
    from sash.kernels.tensors import AnyTensorKernels

WRITING = Window(1)  # for a batch that attends to nothing


class Packed:
    """Takes `[sequences, tokens, heads, size]`. The first key is at the position `origin`."""

    def __init__(
        self, kernels: "AnyTensorKernels", keys: Tensor, values: Tensor, origin: int = 0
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

    def band(self, bounds: Tensor, width: int) -> Any:
        """A kernel batch for `[sequences, queries, 2]` bounds, relative to the first key."""
        spans = [span._replace(length=bounds.shape[1]) for span in self._spans]
        bounds = bounds + self._origin if self._origin else bounds
        return self._kernels.band(spans, bounds.flatten(0, 1), width)
