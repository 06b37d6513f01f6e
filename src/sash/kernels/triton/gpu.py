"""The device that the kernels run on: its limits, launches and CUDA graphs."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from triton.runtime import OutOfResources, driver

from sash.errors import SashError

# Captures a call as a CUDA graph and returns a function that replays it on the same tensors. The
# call must be idempotent, because it also runs once as a warm-up.
GraphCapture = Callable[[Callable[[], Any]], Callable[[], Any]]

_CAPTURE_LOCK = threading.Lock()  # torch allows one graph capture at a time per process


class Gpu:
    def __init__(self, device: torch.device) -> None:
        properties = driver.active.utils.get_device_properties(device.index)
        self.device = device
        self.processors: int = properties["multiprocessor_count"]
        self.shared_bytes: int = properties["max_shared_mem"]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        with torch.cuda.device(self.device):  # Triton launches on the current device
            try:
                kernel[grid](*arguments, enable_fp_fusion=True, **options)
            except OutOfResources as error:
                cause = f"it needs {error.required:,} of {error.name}, and there is {error.limit:,}"
                raise SashError(f"this GPU cannot run that head size and dtype: {cause}") from error

    def multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x @ weight.T`, accumulated and returned in float32."""
        with torch.autocast(self.device.type, enabled=False):
            return self._multiply(x, weight)

    def download(self, x: Tensor) -> Callable[[], list[Any]]:
        """Starts the copy. The function waits for it, and not for work that was queued later."""
        host = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)
        host.copy_(x, non_blocking=True)
        copied = torch.cuda.current_stream(self.device).record_event()

        def wait() -> list[Any]:
            copied.synchronize()
            return host.tolist()

        return wait

    def graph_capture(self) -> GraphCapture:
        """The recorder's graphs share memory, so a replay spoils the results of those before it."""
        stream, pool = torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle()

        def record[T](run: Callable[[], T]) -> Callable[[], T]:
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

            def replay() -> T:
                graph.replay()
                return result

            return replay

        return record

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            raise SashError(
                "torch is set to round float32 products to TF32, which is not exact; call "
                'torch.set_float32_matmul_precision("highest"), or choose dtype="bfloat16"'
            )
        return torch.mm(x, weight.T)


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

    def download(self, x: Tensor) -> Callable[[], list[Any]]:
        return x.tolist

    def graph_capture(self) -> GraphCapture:
        return lambda run: run

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.mm(x.float(), weight.float().T)
