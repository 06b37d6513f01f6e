"""Sash against its peers on a GPU. A figure is printed only if the output behind it was right."""

import os
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

import torch
from torch import Tensor

import sash
from benchmarks.contenders.attention import PREPARE
from benchmarks.gpu import cases, engine
from benchmarks.gpu.cases import SMALL, Call
from benchmarks.suites.attention import SHAPES, Shape

TOKENS = 16_384

# Each gives its output for the check, and then the seconds of a call.
Contender = Callable[[Tensor, Tensor, Tensor, int | None], tuple[Tensor, Callable[[], float]]]


def main() -> None:
    name = "Triton's interpreter" if SMALL else torch.cuda.get_device_name()
    print(name, *(f"{package} {version(package)}" for package in ("torch", "triton")), sep=", ")
    shapes = {name: shape._replace(tokens=TOKENS) for name, shape in SHAPES.items()}
    shapes = {"Small": Shape(2, 1, 64, 40, 100)} if SMALL else shapes
    # The peers that compile come last, in case the time runs out.
    _decode(shapes)
    engine.race()
    _prefill(shapes)


def _decode(shapes: dict[str, Shape]) -> None:
    memory = torch.ones(2, 1 << (10 if SMALL else 29), device=cases.DEVICE)
    # A copy reads one half and writes the other.
    limit = memory.nbytes / min(
        map(cases.seconds, [memory.sum, partial(memory[0].copy_, memory[1])])
    )
    cases.print_heading("Decode attention at batch 64, GB/s", "Shape", "Sash", "Memory", "Share")
    for name, shape in shapes.items():
        call, size = cases.paged_decode(
            shape._replace(tokens=shape.tokens + 16), 2 if SMALL else 64
        )
        rate = size / cases.seconds(call)
        cases.print_row(f"{name} ({shape})", rate / 1e9, limit / 1e9, f"{rate / limit:.0%}")


def _prefill(shapes: dict[str, Shape]) -> None:
    peers: dict[str, Contender] = {"FlashAttention": _flash, "cuDNN": _cudnn}
    peers |= {} if SMALL else {"FlexAttention": lambda *given: _queued(PREPARE["flex"](*given))}
    title = "Prefill attention, TFLOP/s over the visible pairs"
    cases.print_heading(title, "Shape", "Sash", *peers, "Lead")
    for name, shape in shapes.items():

        def rate(contender: Contender, shape: Shape = shape) -> float:
            out, clock = contender(*(inputs := cases.heads(shape)), shape.window)
            cases.check_prefill(out, *inputs, shape.window)
            return shape.flops / clock() / 1e12

        ours, theirs = rate(lambda *given: _queued(partial(sash.attention, *given))), []
        for peer, contender in peers.items():
            try:
                theirs.append(rate(contender))
            except Exception as error:  # a peer may be missing, or refuse a case
                theirs.append(f"{peer}: {repr(error)[:90]}")
        best = max((rate for rate in theirs if isinstance(rate, float)), default=0)
        cases.print_row(f"{name} ({shape})", ours, *theirs, f"{ours / best:.2f}" if best else "")


def _queued(call: Call) -> tuple[Tensor, Callable[[], float]]:
    return call(), partial(cases.seconds, call)


def _flash(
    q: Tensor, k: Tensor, v: Tensor, window: int | None
) -> tuple[Tensor, Callable[[], float]]:
    """The FlashAttention inside torch, to which `scaled_dot_product_attention` passes no window."""
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    band = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    arguments = (q, k, v, None, None, q.shape[1], q.shape[1], 0.0, True, False)
    forward = torch.ops.aten._flash_attention_forward
    return _queued(lambda: forward(*arguments, **band)[0].transpose(1, 2))


def _cudnn(
    q: Tensor, k: Tensor, v: Tensor, window: int | None
) -> tuple[Tensor, Callable[[], float]]:
    """Through JAX, since torch passes no window to cuDNN."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    dtype = torch.float32 if SMALL else q.dtype  # on a CPU, JAX has no float16 product
    copies = [x.transpose(1, 2).contiguous().to(dtype) for x in (q, k, v)]
    cases.synchronize()
    attend = partial(
        jax.nn.dot_product_attention,
        is_causal=True,
        local_window_size=window and (window - 1, 0),
        implementation="xla" if SMALL else "cudnn",
    )
    call = partial(jax.jit(attend), *map(jax.dlpack.from_dlpack, copies))
    out = torch.from_dlpack(jax.block_until_ready(call())).transpose(1, 2)
    return out, partial(cases.seconds, call, jax.block_until_ready)


if __name__ == "__main__":
    main()
