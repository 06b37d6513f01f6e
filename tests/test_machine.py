"""Limits are read from a made-up /proc and /sys, laid out as Linux lays them out."""

from types import SimpleNamespace

import pytest

from sash.system import machine

GB = 10**9
VERSION_2 = {
    "proc/self/cgroup": "0::/outer/inner\n",
    "proc/self/mountinfo": "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
}
# A container that sees only its own part of each hierarchy.
VERSION_1 = {
    "proc/self/cgroup": "5:memory:/docker/a/job\n3:cpu,cpuacct:/docker/a\n0::/\n",
    "proc/self/mountinfo": (
        "40 30 0:31 /docker/a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
        "41 30 0:32 /docker/a /sys/fs/cgroup/cpu ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
        "42 30 8:1 / /my\\040disk rw - ext4 /dev/sda1 rw\n"
    ),
}


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Eight cores of two hardware threads each, and 64 GB available."""

    def make(files, cgroups=None):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        files = files | {siblings.format(n): f"{n % 8},{n % 8 + 8}\n" for n in range(16)}
        files |= {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in (cgroups or {}).items()}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr("sash.system.machine._ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    return make


@pytest.mark.parametrize(
    ("layout", "limits", "cores"),
    [
        ({}, {}, 8),
        (VERSION_2, {"outer/inner/cpu.max": "max 100000"}, 8),
        (VERSION_2, {"outer/inner/cpu.max": "350000 100000"}, 3),
        (VERSION_2, {"outer/inner/cpu.max": "20000 100000"}, 1),
        (VERSION_2, {"outer/inner/cpu.max": "1200000 100000"}, 8),
        (VERSION_2, {"outer/inner/cpu.max": "max 100000", "outer/cpu.max": "100000 50000"}, 2),
        (VERSION_2, {"other/cpu.max": "100000 100000"}, 8),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
    ],
)
def test_cores_are_physical_and_within_every_quota(system, layout, limits, cores):
    system(layout, limits)
    assert machine.usable_cores() == cores


def test_only_the_cores_of_the_affinity_mask_count(system, monkeypatch):
    system({})
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 8, 3})
    assert machine.usable_cores() == 2


@pytest.mark.parametrize(
    ("layout", "limits", "free"),
    [
        ({}, {}, 64),
        (VERSION_2, {"outer/inner/memory.max": "max", "outer/memory.max": 100 * GB}, 64),
        (VERSION_2, {"outer/inner/memory.max": 8 * GB, "outer/inner/memory.current": 3 * GB}, 5),
        (
            VERSION_2,
            {
                "outer/inner/memory.max": 8 * GB,
                "outer/memory.max": 10 * GB,
                "outer/memory.current": 9 * GB,
                "outer/memory.stat": f"anon {7 * GB}\nactive_file {GB}\ninactive_file {GB}",
            },
            3,
        ),
        (
            VERSION_1,
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 6 * GB,
                "memory/job/memory.usage_in_bytes": 5 * GB,
                "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GB}",
            },
            4,
        ),
    ],
)
def test_free_memory_is_the_least_that_any_level_allows(system, layout, limits, free):
    system(layout, limits)
    assert machine.free_memory() == free * GB


@pytest.mark.parametrize(("visible", "expected"), [("0,1", True), ("", False), ("-1", False)])
def test_a_driver_counts_unless_its_gpus_are_hidden(system, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert not machine.has_nvidia_driver()
    system({"dev/nvidiactl": ""})
    assert machine.has_nvidia_driver() == expected
