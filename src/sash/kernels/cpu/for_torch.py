"""The C++ kernels inside a torch program: on its tensors and its threads, with a backward pass."""

import ctypes
import os
from collections.abc import Callable
from functools import cache, lru_cache

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from sash.kernels.arrays import MMAP_THRESHOLD
from sash.kernels.cpu import NativeKernels, NativePath, selfcheck
from sash.kernels.cpu._native import Batch, Matrix, Pages, Threads
from sash.kernels.paging import dtype_name
from sash.kernels.program import Scoring
from sash.kernels.tensors import Gradients, Packed, SavedForBackward, TensorKernels
from sash.kernels.torch_arrays import TorchArrays, with_adjacent_features

# Each block of queries packs the keys that it sees into the L2 cache. Where more queries than this
# see a key, it is faster to pack all keys once, though into fresh memory.
_MOST_READERS_IN_PLACE = 1024


class NativeTensorKernels(NativeKernels, TensorKernels[Matrix, Pages, Batch]):
    def __init__(self, path: NativePath) -> None:
        super().__init__(path, TorchArrays(), _torch_threads())

    def rows(self, x: Tensor) -> Tensor:
        """The kernels follow the sequences' stride too, so a transposed batch needs no copy."""
        return with_adjacent_features(x.detach() if x.requires_grad else x)

    def attend_window(self, q: Tensor, k: Tensor, v: Tensor, size: int, scoring: Scoring) -> Tensor:
        """Reads the tensors in place, unless the call is large."""
        _, heads, count, features = shape = q.shape
        readers = min(count, size) * heads // k.shape[1]
        if readers > _MOST_READERS_IN_PLACE:
            return super().attend_window(q, k, v, size, scoring)
        self._check(window, dtype_name(q.dtype))
        if q.nbytes < MMAP_THRESHOLD:
            row = heads * features
            out = q.new_empty_strided(shape, (count * row, features, row, 1))
        else:
            out = self.arrays.empty_like(q.transpose(1, 2)).transpose(1, 2)
        arrays = [to_dlpack(self.rows(x)) for x in (q, k, v)]
        self._path.attend_window(self._threads(), arrays, size, scoring, to_dlpack(out))
        return out

    def attend_backward(
        self, attended: SavedForBackward, bounds: Tensor, scoring: Scoring, grad: Tensor
    ) -> Gradients:
        queries, keys, values, out, log_sum_exp = attended
        self._check(backward, dtype_name(queries.dtype))
        packed_keys, packed_values = Packed(self, keys, keys), Packed(self, values, values)
        grads = [self.arrays.empty_like(x) for x in (queries, keys, values)]
        deltas, export = log_sum_exp.new_empty(log_sum_exp.shape), self.arrays.to_dlpack
        self._path.attend_backward(
            self._threads(),
            packed_keys.pages,
            packed_values.pages,
            packed_keys.band(bounds, keys.shape[1]),
            scoring,
            [export(self.rows(x)) for x in (queries, out, grad)],
            export(log_sum_exp.flatten(0, 1).contiguous()),
            [export(x) for x in grads],
            export(deltas.flatten(0, 1)),
        )
        return Gradients(grads[0], grads[1], grads[2], deltas)


def window(kernels: NativeTensorKernels, dtype: str) -> list[Tensor]:
    """The self-check's run, across the end of a segment of keys."""
    q, k, v = selfcheck.noise(kernels, (3, 1, 2, 270, 40), dtype)
    return [kernels.attend_window(q[:, :, -30:], k, v, 13, Scoring(0.3, 5.0))]


def backward(kernels: NativeTensorKernels, dtype: str) -> Gradients:
    """The self-check's run. Any output and log-sum-exp will do, since both paths get the same."""
    queries, out, grad = selfcheck.noise(kernels, (3, 1, 70, 2, 40), dtype)
    keys, values = selfcheck.noise(kernels, (2, 1, 70, 1, 40), dtype)
    attended = SavedForBackward(
        queries, keys, values, out, 3 + selfcheck.noise(kernels, (1, 70, 2))
    )
    bounds = kernels.arrays.integers(n for row in range(70) for n in (max(0, row - 12), row + 1))
    return kernels.attend_backward(attended, bounds.view(1, -1, 2), Scoring(0.3, 5.0), grad)


@cache
def _torch_threads() -> Callable[[], Threads]:
    """The team of whichever OpenMP runtime torch is linked to, or a pool if it has none."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    address = ctypes.cast(parallel, ctypes.c_void_p).value or 0
    if address:
        # Once the team has run, torch's own operations would wait for it for ever in a child.
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    team = lru_cache(1)(Threads)
    return lambda: team(torch.get_num_threads(), address)
