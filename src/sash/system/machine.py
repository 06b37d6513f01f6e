"""What the operating system allows this process. Every call that is particular to Linux is here."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")
_HUGE_PAGE = 2 << 20
_NVIDIA_DEVICES = ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1")


def usable_cores() -> int:
    """The physical cores that this process may run on, and that its CPU quota pays for."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = _read(_ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings or cpu)
    return min(len(cores), cpu_quota() or len(cores))


def cpu_quota() -> int | None:
    """In whole processors. Rounding up would get all threads stopped for part of each period."""
    quotas = []
    for group in _cgroups("cpu"):
        version_1 = [_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdecimal():  # no limit is spelt "max" or -1
            quotas.append(max(1, int(quota) // int(period)))
    return min(quotas, default=None)


def free_memory() -> int:
    """In bytes: what the machine has available, or less if a cgroup allows less."""
    free = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
            counts = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            # The page cache counts as used, but gives way. Version 1 has totals for a subtree.
            cached = sum(
                int(counts.get(f"total_{name}", counts.get(name, 0)))
                for name in ("active_file", "inactive_file")
            )
            free.append(max(0, int(limit) - int(used or 0) + cached))
    return min(free)


def has_nvidia_driver() -> bool:
    """Whether a GPU may be in reach, which takes microseconds to see where torch takes seconds."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any((_ROOT / name).exists() for name in _NVIDIA_DEVICES)


def map_zeros(size: int) -> mmap.mmap:
    """Memory that is committed as it is touched, in huge pages where the system has them."""
    # Linux aligns a mapping to huge pages only if its length is a multiple of one.
    mapping = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE:
        with suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE, 0, size - size % _HUGE_PAGE)
    return mapping


def drop_pages(mapping: mmap.mmap, start: int = 0, stop: int | None = None) -> None:
    """Frees resident memory. Those of `map_zeros` are zeros again, and a file's are read again."""
    start -= start % mmap.PAGESIZE
    mapping.madvise(mmap.MADV_DONTNEED, start, (stop or len(mapping)) - start)


def return_freed_memory() -> None:
    """Trims the heap: glibc's malloc otherwise keeps large freed blocks between small live ones."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, whose limits all apply."""
    paths: dict[str, PurePosixPath] = {}  # by controller in version 1, under "" in version 2
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _read(_ROOT / "proc/self/mountinfo").splitlines():
        _, _, _, top, mount_point, *_, filesystem, _, options = line.split(" ")
        if filesystem == "cgroup2":
            group = paths.get("")
        elif filesystem == "cgroup" and controller in options.split(","):
            group = paths.get(controller)
        else:
            continue
        # A container may see only its own part of the hierarchy.
        inside = group.relative_to(top) if group and group.is_relative_to(top) else PurePosixPath()
        for level in (inside, *inside.parents):
            yield _ROOT / mount_point.lstrip("/") / level


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
