"""The device that the kernels run on: its limits, launches and CUDA graphs."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from sash.errors import SashError

_CAPTURE_LOCK = threading.Lock()  # torch allows one graph capture at a time per process


class Gpu:
    def __init__(self, device: torch.device) -> None:
        properties = driver.active.utils.get_device_properties(device.index)
        self.device = device
        self.processors: int = properties["multiprocessor_count"]
        self.shared_bytes: int = properties["max_shared_mem"]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        with torch.cuda.device(self.device):  # Triton launches on the current device
            kernel[grid](*arguments, enable_fp_fusion=True, **options)

    def multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x @ weight.T`, accumulated and returned in float32."""
        if x.dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            raise SashError(
                "torch is set to round float32 products to TF32, which is not exact; call "
                'torch.set_float32_matmul_precision("highest"), or choose dtype="bfloat16"'
            )
        return torch.mm(x, weight.T)

    def graph_capture(self) -> Callable[[Callable[[], Tensor]], Callable[[], Tensor]]:
        """The recorder's graphs share one memory pool, so they must be replayed one at a time."""
        stream, pool = torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle()

        def record(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
            graph = torch.cuda.CUDAGraph()
            with _CAPTURE_LOCK, torch.cuda.device(self.device):
                # Warm up first: Triton compilation and cuBLAS initialisation cannot be captured.
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    run()
                stream.synchronize()
                capture = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
                with _protect_capture(), capture:
                    result = run()

            def replay() -> Tensor:
                graph.replay()
                return result.clone()

            return replay

        return record


@contextmanager
def _protect_capture() -> Iterator[None]:
    """Protects a capture from the destruction of other CUDA graphs.

    Destroying a graph aborts any capture in progress, so garbage collection is paused. It also
    frees its stream's cuBLAS workspace, so the workspace is reallocated in this capture's pool.
    """
    collecting = gc.isenabled()
    gc.disable()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if collecting:
            gc.enable()


class Interpreter(Gpu):
    """Triton's interpreter, on CPU tensors. It reports few SMs, so tests reach split-KV too."""

    def __init__(self) -> None:
        self.device, self.processors, self.shared_bytes = torch.device("cpu"), 4, 227 << 10

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options)

    def multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.mm(x.float(), weight.float().T)

    def graph_capture(self) -> Callable[[Callable[[], Tensor]], Callable[[], Tensor]]:
        return lambda run: run
