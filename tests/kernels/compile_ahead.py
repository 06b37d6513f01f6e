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
from sash.kernels import interface as ops
from sash.kernels.tensors import SavedForBackward
from sash.kernels.triton import TritonKernels
from sash.kernels.triton.gpu import Interpreter
from sash.kernels.triton.tiles import TILES
from sash.paging import page_shape


class Compiler(Interpreter):
    def __init__(self, shared_bytes):
        super().__init__()
        self.shared_bytes, self.case = shared_bytes, None

    def launch(self, kernel, grid, *arguments, **options):
        compiled = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=True, **options)
        report = {"case": self.case, "kernel": compiled.name, "shared": compiled.metadata.shared}
        report["tile"] = [options.get(key) for key in ("ROWS", "KEYS", "num_warps", "num_stages")]
        report["uses"] = [op for op in ("mma", "wgmma", "cp.async") if op in compiled.asm["ptx"]]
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
    batch = kernels.batch([ops.Span(300, rows, 0, range(8), [0])], Window.of(window), frequencies)
    return kernels.pages(storage, size), batch


def compile_tiles(gpu, kernels):
    gpu.processors = 0  # nothing is split
    for regime, size in TILES:
        gpu.case, rows = [regime, size], 1 if regime == "decode" else 100
        dtype = torch.float32 if regime == "float32" else torch.bfloat16
        pages, batch = prepare(kernels, dtype, size, 128 if regime == "narrow" else None, rows)
        scoring = ops.Scoring(1.0, 50.0, torch.zeros(4))
        kernels.attend(pages, batch, scoring, torch.zeros(rows, 4, size, dtype=dtype))


def compile_backward(gpu, kernels):
    gpu.case = None
    for dtype, size in [*((torch.bfloat16, size) for size in (64, 256, 512)), (torch.float32, 128)]:
        x, bounds = torch.zeros(1, 9, 1, size, dtype=dtype), torch.zeros(1, 9, 2, dtype=torch.int64)
        attended = SavedForBackward(x, x, x, x, torch.zeros(1, 9, 1))
        kernels.attend_backward(attended, bounds, ops.Scoring(1.0, 50.0), x)


def compile_layer(gpu, kernels, dtype, size, extras):
    """With `extras`, every optional part is there, and the keys are split."""
    gpu.case, gpu.processors = None, 132 if extras else 0

    def matrix(outputs, inputs):
        return kernels.matrix((outputs, inputs), dtype, [torch.zeros(outputs, inputs)])

    def norm(width):
        return ops.Norm(torch.ones(width), torch.ones(width), 1e-6, True) if extras else None

    window, frequencies = (Window(400, first=4), [1.0] * (size // 2)) if extras else (None, ())
    pages, batch = prepare(kernels, dtype, size, window, 1, frequencies)
    x, scoring = torch.zeros(1, 640), ops.Scoring(1.0)
    keys = ops.KeyWeights(norm(640), matrix(size, 640), matrix(size, 640), norm(size))
    kernels.key_writer(keys)(x, pages, batch)
    query, output = matrix(size, 640), matrix(640, size)
    attention = ops.AttentionWeights(norm(640), query, norm(size), scoring, output, norm(640))
    kernels.attention(attention)(x, pages, batch)
    gate, activation = (query, "clamped_swiglu") if extras else (None, "gelu_tanh")
    kernels.feed_forward(ops.FeedForwardWeights(None, query, gate, activation, output, None))(x, x)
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
    compile_backward(gpu, kernels)
    compile_layer(gpu, kernels, torch.float16, 96, extras=True)
    compile_layer(gpu, kernels, torch.bfloat16, 33, extras=False)
