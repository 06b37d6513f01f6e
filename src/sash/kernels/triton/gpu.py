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

_ONE_CAPTURE = threading.Lock()  # torch allows a process no more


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
        """`x @ weight.T`, left in the float32 that it was summed in."""
        if x.dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            raise SashError(
                "torch is set to round float32 products to TF32, which is not exact; call "
                'torch.set_float32_matmul_precision("highest"), or choose dtype="bfloat16"'
            )
        return torch.mm(x, weight.T)

    def recorder(self) -> Callable[[Callable[[], Tensor]], Callable[[], Tensor]]:
        """Its graphs share their working memory, so they must be replayed one at a time."""
        stream, pool = torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle()

        def record(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
            graph = torch.cuda.CUDAGraph()
            with _ONE_CAPTURE, torch.cuda.device(self.device):
                # Once for real, since compiling and cuBLAS's first call cannot be captured.
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    run()
                stream.synchronize()
                capture = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
                with _apart_from_other_graphs(), capture:
                    result = run()

            def replay() -> Tensor:
                graph.replay()
                return result.clone()

            return replay

        return record


@contextmanager
def _apart_from_other_graphs() -> Iterator[None]:
    """Destroying any graph ends a capture, and frees the cuBLAS workspace of its stream. So the
    collector waits, and the workspace is made anew inside the capture's own memory."""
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
    """Triton's interpreter, on CPU tensors. It has few processors, so that keys get split."""

    def __init__(self) -> None:
        self.device, self.processors, self.shared_bytes = torch.device("cpu"), 4, 227 << 10

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options)

    def multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.mm(x.float(), weight.float().T)

    def recorder(self) -> Callable[[Callable[[], Tensor]], Callable[[], Tensor]]:
        return lambda run: run
