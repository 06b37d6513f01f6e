"""Compiles the Triton path without a GPU: compile_ahead.py CAPABILITY SHARED_BYTES.

The real launch code runs on CPU tensors, so each kernel is specialised as it would be for a user.
Prints one line of JSON for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from sash import Window
from sash.kernels import program as ops
from sash.kernels.interface import Span
from sash.kernels.paging import page_shape
from sash.kernels.step import LayerWork, Selection, Step
from sash.kernels.tensors import SavedForBackward
from sash.kernels.triton import TritonKernels
from sash.kernels.triton.gpu import Interpreter
from sash.kernels.triton.sampling import choose
from sash.kernels.triton.tiles import TILES


class Compiler(Interpreter):
    def __init__(self, shared_bytes):
        super().__init__()
        self.shared_bytes, self.case = shared_bytes, None

    def launch(self, kernel, grid, *arguments, **options):
        compiled = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=True, **options)
        report = {"case": self.case, "kernel": compiled.name, "shared": compiled.metadata.shared}
        if self.case and (self.case[0], compiled.name) == ("dq", "_key_gradients"):
            report["case"] = ["dkv", self.case[1]]
        report["tile"] = [options.get(key) for key in ("ROWS", "KEYS", "num_warps")]
        report["uses"] = [op for op in ("mma", "wgmma", "cp.async") if op in compiled.asm["ptx"]]
        # What a loop keeps in flight: the fewest buffers of any tile that it loads ahead.
        buffers = re.findall(
            r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", compiled.asm["ttgir"]
        )
        report["buffers"] = min(map(int, buffers), default=0)
        report["stack"] = stack_bytes(compiled.asm["cubin"])
        print(json.dumps(report))


def stack_bytes(cubin):
    """Stack bytes per thread, which measure register spills."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def prepare(kernels, dtype, size, window, rows, frequencies=()):
    storage = torch.zeros(8, *page_shape(1, size, dtype), dtype=dtype)
    batch = kernels.batch([Span(300, rows, 0, range(8), [0])], Window.of(window), frequencies)
    return kernels.pages(storage, size), batch


def compile_tiles(gpu, kernels):
    """Forward over pages and over plain tensors, and backward."""
    gpu.processors = 0  # nothing is split
    for regime, size in TILES:
        dtype = torch.float32 if "float32" in regime else torch.bfloat16
        rows, window = 1 if regime == "decode" else 100, 128 if regime == "narrow" else 4096
        scoring = ops.Scoring(1.0, 50.0, torch.zeros(4))
        q, kv = (torch.zeros(1, rows, count, size, dtype=dtype) for count in (4, 1))
        bounds = torch.zeros(1, rows, 2, dtype=torch.int64)
        if regime in ("dq", "float32 gradients"):  # which compiles dkv too
            gpu.case = [regime, size]
            attended = SavedForBackward(q, kv, kv, q, torch.zeros(1, rows, 4))
            kernels.attend_backward(attended, bounds, scoring, q)
        elif regime != "dkv":
            gpu.case = [regime, size]
            kernels.attend(*prepare(kernels, dtype, size, window, rows), scoring, q[0])
            if regime == "wide":
                kernels.attend_plain((q, kv, kv), bounds, window, scoring, 0, None)


def compile_layer(gpu, kernels, dtype, size, extras):
    """With `extras`, every optional part is there, and the keys are split."""
    gpu.case, gpu.processors = None, 132 if extras else 0

    def matrix(outputs, inputs):
        bias = torch.zeros(outputs) if extras else None
        return kernels.matrix((outputs, inputs), dtype, [torch.zeros(outputs, inputs)], bias)

    def norm(width):
        return ops.Norm(torch.ones(width), torch.ones(width), 1e-6, True) if extras else None

    window, frequencies = (Window(400, first=4), [1.0] * (size // 2)) if extras else (None, ())
    pages, batch = prepare(kernels, dtype, size, window, 1, frequencies)
    x, scoring = torch.zeros(1, 640), ops.Scoring(1.0)
    keys = ops.StoreKeys(norm(640), matrix(size, 640), matrix(size, 640), norm(size))
    query, output = matrix(size, 640), matrix(640, size)
    attention = ops.Attend(keys.before, query, norm(size), scoring, output, norm(640))
    gate, activation = (query, "clamped_swiglu") if extras else (None, "gelu_tanh")
    mlp = ops.FeedForward(None, query, gate, activation, output, None)
    mixture = ops.Mixture(None, matrix(3, 640), ops.Routing(2), None, None, [mlp] * 3, None)
    step = Step(layers=[LayerWork(every := Selection(None, batch), every)], pages=[pages])
    kernels.compile([keys, attention, mlp])(step, ["x"], x=x)
    for rows in (x, x.repeat(99, 1)) if extras else ():
        kernels.compile([mixture])(step, ["x"], x=rows)
    if extras:  # as in a vision tower
        spans, bounds = [Span(0, 9, 0, [0])], torch.tensor([[0, 9]] * 9)
        grid = Selection(None, kernels.band(spans, bounds, Window(9), frequencies, columns=3))
        kernels.compile([keys])(
            Step(layers=[LayerWork(grid, None)], pages=[pages]), ["x"], x=x.repeat(9, 1)
        )
    kernels.attend(pages, batch, scoring, torch.zeros(1, 1, size, dtype=dtype), torch.zeros(1, 1))


if __name__ == "__main__":
    capability, shared_bytes = map(int, sys.argv[1:])
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    gpu = Compiler(shared_bytes)
    kernels = TritonKernels(gpu)
    compile_tiles(gpu, kernels)
    compile_layer(gpu, kernels, torch.float16, 96, extras=True)
    compile_layer(gpu, kernels, torch.bfloat16, 33, extras=False)
    choose(gpu, torch.zeros(1, 50_257), torch.zeros(1, 5, dtype=torch.float64))
