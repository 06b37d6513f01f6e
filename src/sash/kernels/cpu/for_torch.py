"""The C++ kernels inside a torch program: on its tensors and its threads, with a backward pass."""

import ctypes
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from sash.kernels.cpu import NativeKernels, NativePath, bound_scoring
from sash.kernels.cpu._native import Batch, Matrix, Pages, Threads
from sash.kernels.interface import Scoring
from sash.kernels.packed import Packed, to_rows
from sash.kernels.tensors import Gradients, SavedForBackward, TensorKernels, TorchArrays


class NativeTensorKernels(NativeKernels, TensorKernels[Matrix, Pages, Batch]):
    def __init__(self, path: NativePath) -> None:
        super().__init__(path, TorchArrays(), _torch_threads())

    def attend_backward(
        self, attended: SavedForBackward, bounds: Tensor, scoring: Scoring, grad: Tensor
    ) -> Gradients:
        queries, keys, values, out, log_sum_exp = attended
        packed_keys, packed_values = Packed(self, keys, keys), Packed(self, values, values)
        grads = [self.arrays.empty_like(x) for x in (queries, keys, values)]
        deltas, export = log_sum_exp.new_empty(log_sum_exp.shape), self.arrays.to_dlpack
        self._path.attend_backward(
            self._threads(),
            packed_keys.pages,
            packed_values.pages,
            packed_keys.band(bounds, keys.shape[1]),
            bound_scoring(scoring),
            [export(to_rows(x)) for x in (queries, out, grad)],
            export(log_sum_exp.flatten(0, 1).contiguous()),
            [export(x.flatten(0, 1)) for x in grads],
            export(deltas.flatten(0, 1)),
        )
        return Gradients(grads[0], grads[1], grads[2], deltas)


def _torch_threads() -> Callable[[], Threads]:
    """The team of whichever OpenMP runtime torch is linked to, or a pool if it has none."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    address = ctypes.cast(parallel, ctypes.c_void_p).value or 0
    team = lru_cache(1)(Threads)
    return lambda: team(torch.get_num_threads(), address)
