"""The kernel paths that run on this processor, and the one that `SASH_KERNEL` asks for."""

import os
from typing import TYPE_CHECKING

from sash.errors import SashError

if TYPE_CHECKING:
    from sash.kernels.cpu import NativePath

TORCH_PATHS = ("reference", "triton")


def forced_path() -> str:
    return os.environ.get("SASH_KERNEL", "")


def available_paths() -> list[str]:
    """The CPU paths that run on this machine, the default first."""
    try:
        from sash.kernels.cpu import NATIVE_PATHS
    except ImportError:  # a GPU needs no extension
        return ["reference"]
    return [name for name, path in NATIVE_PATHS.items() if path.runs_here()] + ["reference"]


def native_path(name: str) -> "NativePath":
    """An empty name is the default."""
    try:
        from sash.kernels.cpu import NATIVE_PATHS
    except ImportError as error:
        raise SashError(f"the CPU needs Sash's C++ extension; reinstall Sash: {error}") from error

    available = available_paths()
    name = name or available[0]
    if name not in available:
        cause = "cannot run on this machine" if name in NATIVE_PATHS else "is not in this build"
        raise SashError(f"SASH_KERNEL={name} {cause}; choose from {', '.join(available)}")
    return NATIVE_PATHS[name]
