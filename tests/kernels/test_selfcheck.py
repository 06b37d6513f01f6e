"""A path that computes wrongly is stopped before it gives a result."""

from types import SimpleNamespace

import pytest
import torch

import sash
from sash.kernels import cpu
from sash.kernels.interface import Kernels
from support import token_ids


class Faulty:
    """The portable path, but for one operation whose output is off by a factor."""

    def __init__(self, operation, output, factor):
        self.name, self.calls = f"faulty_{operation}_{factor}", 0
        self._operation, self._output, self._factor = operation, output, factor

    def __getattr__(self, name):
        real = getattr(cpu.NATIVE_PATHS["portable"], name)

        def spoiled(*arguments):
            self.calls += 1
            if name == "sample":
                return [int(token * self._factor) for token in real(*arguments)]
            # A capsule can be taken only once, so the output is taken here and passed on.
            output = torch.from_dlpack(arguments[self._output])
            arguments = [*arguments]
            arguments[self._output] = torch.utils.dlpack.to_dlpack(output)
            real(*arguments)
            return output.mul_(self._factor)

        return spoiled if name == self._operation else real

    def compile(self, records, program=cpu._native.Program):
        """For a record, `output` is the buffer that is off."""
        run = program(cpu.NATIVE_PATHS["portable"], records).run
        if self._operation not in {type(record).__name__ for record in records}:
            return SimpleNamespace(run=run)

        def spoiled(threads, step, wanted, given):
            results = zip(wanted, run(threads, step, wanted, given), strict=True)
            return [x * self._factor if name == self._output else x for name, x in results]

        return SimpleNamespace(run=spoiled)


@pytest.fixture
def use(monkeypatch):
    monkeypatch.setattr(cpu.NativeKernels, "loading", Kernels.loading)  # the queue is native too

    def register(path, program=cpu._native.Program, matrix=cpu.Matrix):
        monkeypatch.setattr(cpu, "Matrix", lambda _, *a: matrix(cpu.NATIVE_PATHS["portable"], *a))
        monkeypatch.setattr(
            cpu._native, "Program", lambda p, r: path.compile(r) if p is path else program(p, r)
        )
        monkeypatch.setitem(cpu.NATIVE_PATHS, path.name, path)
        monkeypatch.setenv("SASH_KERNEL", path.name)
        return path

    return register


@pytest.mark.parametrize(
    ("operation", "output", "factor", "run"),
    [
        ("Embed", "x", 1.001, "projections"),
        ("FeedForward", "mlp", 1.001, "feed_forward"),
        ("Project", "x", 1.001, "projections"),
        ("Mixture", "experts", float("nan"), "feed_forward"),
        ("Head", "logits", 1.001, "feed_forward"),
        ("Attend", "x", 1.001, "attention"),
        ("sample", None, 0.9, "sampling"),
    ],
)
def test_the_engine_stops(use, tiny, operation, output, factor, run):
    name = use(Faulty(operation, output, factor)).name
    for _ in range(2):
        with pytest.raises(sash.SashError, match=f"the {name} kernels differ .* in {run} with"):
            sash.LLM(tiny("mistral")).generate(token_ids(9), max_tokens=1)


@pytest.mark.parametrize(
    ("operation", "output", "length", "run"),
    [("attend", 5, 1100, "attention"), ("attend_window", 4, 9, "window")],
)
def test_attention_stops(use, operation, output, length, run):
    use(Faulty(operation, output, 1.001))
    with pytest.raises(sash.SashError, match=rf"in {run} with float32.*SASH_KERNEL"):
        sash.attention(*torch.randn(3, 1, 1, length, 8))


def test_training_stops(use):
    use(Faulty("attend_backward", 8, 1.001))
    out = sash.attention(*torch.randn(3, 1, 1, 9, 8, requires_grad=True), window=4)
    with pytest.raises(sash.SashError, match="in backward with float32"):
        out.sum().backward()


def test_a_run_happens_once_for_each_dtype(use):
    path, counts = use(Faulty("attend_window", 4, 1)), []
    for dtype in (torch.float32, torch.float32, torch.bfloat16, torch.bfloat16):
        sash.attention(*torch.randn(3, 1, 1, 9, 8, dtype=dtype), window=4)
        counts.append(path.calls)
    assert counts == [2, 3, 5, 6]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_path_passes_every_run(native_path, tiny, dtype):
    for options in ({}, {"quantize": "int8", "kv_dtype": "int8"}, {"quantize": "int4"}):
        assert sash.LLM(tiny("mistral"), dtype=dtype, **options).generate([5], max_tokens=1).tokens
