"""Chooses the kernel path: the fastest that the processor runs, or the one in `SASH_KERNEL`."""

import os
from functools import cache

from sash.errors import SashError
from sash.kernels.cpu import NATIVE_PATHS, NativeKernels
from sash.kernels.interface import AnyKernels
from sash.kernels.reference import ReferenceKernels


def available_paths() -> list[str]:
    """The paths that run on this machine, the default first."""
    return [name for name, path in NATIVE_PATHS.items() if path.runs_here()] + ["reference"]


def choose_kernels() -> AnyKernels:
    return _kernels_named(os.environ.get("SASH_KERNEL", ""))


@cache
def _kernels_named(name: str) -> AnyKernels:
    available = available_paths()
    name = name or available[0]
    if name not in available:
        cause = "cannot run on this machine" if name in NATIVE_PATHS else "is not in this build"
        raise SashError(f"SASH_KERNEL={name} {cause}; choose from {', '.join(available)}")
    return ReferenceKernels() if name == "reference" else NativeKernels(NATIVE_PATHS[name])
