"""Patches Triton's interpreter, which multiplies bfloat16 as integers and truncates casts to it."""

import numpy
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

_cast, _dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot


def _to_float32(handle):
    if handle.dtype.scalar != tl.bfloat16:
        # NumPy multiplies float16 matrices a hundred times slower.
        return TensorHandle(handle.data.astype(numpy.float32), tl.float32)
    return TensorHandle((handle.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)


def cast(self, source, target):
    if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return TensorHandle(rounded.numpy(), tl.bfloat16)
    return _cast(
        self, _to_float32(source) if source.dtype.scalar == tl.bfloat16 else source, target
    )


def dot(self, left, right, *others):
    return _dot(self, _to_float32(left), _to_float32(right), *others)


def _call_helper(function, *arguments, call=InterpretedFunction.__call__, **keywords):
    if function.fn.__module__.startswith("sash."):
        return function.rewrite()(*arguments, **keywords)
    return call(function, *arguments, **keywords)


def mend():
    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast, dot
    # For speed: half of its time goes on disabled overflow checks and on re-patching for each call.
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None
    InterpretedFunction.__call__ = _call_helper
