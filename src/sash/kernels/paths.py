"""Chooses the device and its kernel path: the fastest that runs, or the one in `SASH_KERNEL`."""

import os
from functools import cache
from importlib.util import find_spec

import torch

from sash.errors import SashError
from sash.kernels.interface import CPU, AnyKernels
from sash.kernels.reference import ReferenceKernels

_MIN_CAPABILITY = (8, 0)  # the first with bfloat16


def available_paths() -> list[str]:
    """The CPU paths that run on this machine, the default first."""
    try:
        from sash.kernels.cpu import NATIVE_PATHS
    except ImportError:  # a GPU needs no extension
        return ["reference"]
    return [name for name, path in NATIVE_PATHS.items() if path.runs_here()] + ["reference"]


def choose_device(wanted: object) -> torch.device:
    """Resolves a device name. `auto` picks a usable GPU, unless `SASH_KERNEL` is a CPU path."""
    if wanted == "auto":
        on_gpu = _forced_path() in ("", "triton") and _why_no_gpu(None) is None
        wanted = "cuda" if on_gpu else "cpu"
    kind, colon, number = str(wanted).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not number.isdecimal()):
        raise SashError(f"device must be auto, cpu, cuda or cuda:N, not {wanted!r}")
    if kind == "cpu":
        return CPU
    if reason := _why_no_gpu(int(number) if colon else None):
        raise SashError(f"cannot run on the device {wanted}: {reason}")
    return torch.device("cuda", int(number) if colon else torch.cuda.current_device())


def choose_kernels(device: torch.device = CPU) -> AnyKernels:
    return _kernels_for(device, _forced_path())


def _forced_path() -> str:
    return os.environ.get("SASH_KERNEL", "")


def _why_no_gpu(index: int | None) -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA"
    if not torch.cuda.is_available():
        return "no GPU was found; check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
    if (index or 0) >= (count := torch.cuda.device_count()):
        return f"GPUs are numbered from 0, and this machine has {count}"
    if (capability := torch.cuda.get_device_capability(index)) < _MIN_CAPABILITY:
        return "{} has compute capability {}.{}, and Sash needs {}.{} or later".format(
            torch.cuda.get_device_name(index), *capability, *_MIN_CAPABILITY
        )
    return None if find_spec("triton") else "Triton is not installed"


@cache
def _kernels_for(device: torch.device, name: str) -> AnyKernels:
    if device.type == "cpu" and name != "triton":
        return _cpu_kernels(name)
    if name not in ("", "triton"):
        raise SashError(f"SASH_KERNEL={name} does not run on the device {device}")
    if device.type != "cpu":
        device = choose_device(device)
    elif os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"):
        raise SashError("SASH_KERNEL=triton needs a GPU, or Triton with TRITON_INTERPRET=1")

    from sash.kernels.triton import TritonKernels
    from sash.kernels.triton.gpu import Gpu, Interpreter

    return TritonKernels(Interpreter() if device.type == "cpu" else Gpu(device))


def _cpu_kernels(name: str) -> AnyKernels:
    if name == "reference":
        return ReferenceKernels()
    try:
        from sash.kernels.cpu import NATIVE_PATHS, NativeKernels
    except ImportError as error:
        raise SashError(f"the CPU needs Sash's C++ extension; reinstall Sash: {error}") from error

    available = available_paths()
    name = name or available[0]
    if name not in available:
        cause = "cannot run on this machine" if name in NATIVE_PATHS else "is not in this build"
        raise SashError(f"SASH_KERNEL={name} {cause}; choose from {', '.join(available)}")
    return NativeKernels(NATIVE_PATHS[name])
