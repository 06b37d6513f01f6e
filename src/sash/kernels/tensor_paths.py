"""Chooses the kernel path for torch's tensors on a device."""

import os
from functools import cache
from importlib.util import find_spec

import torch

from sash.errors import SashError, prefixed_errors
from sash.kernels.paths import forced_path, native_path
from sash.kernels.reference import ReferenceKernels
from sash.kernels.tensors import AnyTensorKernels
from sash.kernels.torch_arrays import CPU

_MIN_CAPABILITY = (8, 0)  # the first with bfloat16


def choose_kernels(device: torch.device | str = CPU) -> AnyTensorKernels:
    return _kernels_for(device, forced_path())


def usable_gpu(index: int | None) -> torch.device:
    """That one, or else torch's current one. Raises the reason if Sash cannot run on it."""
    if torch.version.cuda is None:
        raise SashError(f"torch {torch.__version__} is built without CUDA")
    if not torch.cuda.is_available():
        raise SashError(
            "no GPU was found; check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
        )
    if (index or 0) >= (count := torch.cuda.device_count()):
        raise SashError(f"GPUs are numbered from 0, and this machine has {count}")
    if (capability := torch.cuda.get_device_capability(index)) < _MIN_CAPABILITY:
        raise SashError(
            "{} has compute capability {}.{}, and Sash needs {}.{} or later".format(
                torch.cuda.get_device_name(index), *capability, *_MIN_CAPABILITY
            )
        )
    if not find_spec("triton"):
        raise SashError("Triton is not installed")
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


@cache
def _kernels_for(wanted: torch.device | str, name: str) -> AnyTensorKernels:
    device = torch.device(wanted)
    if device.type == "cpu" and name == "reference":
        return ReferenceKernels()
    if device.type == "cpu" and name != "triton":
        path = native_path(name)
        from sash.kernels.cpu.for_torch import NativeTensorKernels

        return NativeTensorKernels(path)
    if name not in ("", "triton"):
        raise SashError(f"SASH_KERNEL={name} does not run on the device {device}")
    if device.type == "cuda":
        with prefixed_errors(f"cannot run on the device {device}: "):
            device = usable_gpu(device.index)
    elif device.type != "cpu":
        raise SashError(f"the device must be cpu or cuda, not {device}")
    elif os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"):
        raise SashError("SASH_KERNEL=triton needs a GPU, or Triton with TRITON_INTERPRET=1")

    try:
        from sash.kernels.triton import TritonKernels
        from sash.kernels.triton.gpu import Gpu, Interpreter

        if device.type == "cpu":
            return TritonKernels(Interpreter())
        kernels = TritonKernels(Gpu(device))
        kernels.try_launch()
    except Exception as error:  # from the C compiler, the driver or ptxas, each of its own type
        raise SashError(f"Triton cannot start on {device}: {error}") from error
    return kernels
