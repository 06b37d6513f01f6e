"""Chooses an engine's device and kernels. On the CPU it imports no torch."""

import logging
from functools import cache

from sash.errors import SashError, prefixed_errors
from sash.kernels.arrays import NumpyArrays
from sash.kernels.interface import AnyKernels
from sash.kernels.paths import TORCH_PATHS, forced_path, native_path
from sash.system import extras, machine


def choose_device(wanted: object) -> str:
    """`cpu` or `cuda:N`. `auto` picks a usable GPU, unless `SASH_KERNEL` is a CPU path."""
    if wanted == "auto":
        if forced_path() not in ("", "triton") or not machine.has_nvidia_driver():
            return "cpu"
        try:
            engine_kernels(device := _gpu(None))  # Triton may be unable to start
            return device
        except SashError as error:
            _warn_once(f"Sash runs on the CPU, though this machine has a GPU driver: {error}")
            return "cpu"
    kind, colon, number = str(wanted).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not number.isdecimal()):
        raise SashError(f"device must be auto, cpu, cuda or cuda:N, not {wanted!r}")
    if kind == "cpu":
        return kind
    with prefixed_errors(f"cannot run on the device {wanted}: "):
        return _gpu(int(number) if colon else None)


def engine_kernels(device: str = "cpu", threads: int | None = None) -> AnyKernels:
    """Each call has a thread pool of its own, so that engines can run side by side."""
    if device == "cpu" and forced_path() not in TORCH_PATHS:
        path = native_path(forced_path())
        from sash.kernels.cpu import NativeKernels
        from sash.kernels.cpu.threads import own_threads

        return NativeKernels(path, NumpyArrays(), own_threads(threads))
    extras.require("torch", f"SASH_KERNEL={forced_path()}")
    from sash.kernels.tensor_paths import choose_kernels

    return choose_kernels(device)


def _gpu(index: int | None) -> str:
    if cause := extras.why_missing("torch"):
        raise SashError(cause)
    from sash.kernels.tensor_paths import usable_gpu

    return str(usable_gpu(index))


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
