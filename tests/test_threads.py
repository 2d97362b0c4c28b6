import os
import sys

import psutil
import pytest

from glassgpt.threads import default_threads

CPU = "sys/devices/system/cpu/cpu"
PAIRS = {f"{CPU}{n}/topology/thread_siblings_list": f"{n // 2 * 2}-{n // 2 * 2 + 1}" for n in range(8)}


@pytest.fixture
def threads_on_linux(linux_files, monkeypatch):
    """The default for eight CPUs, given the files that describe them."""

    def threads(files):
        linux_files(files)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "linux")
            patch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
            return default_threads()

    return threads


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        (PAIRS, 4),
        (PAIRS | {"sys/devices/cpu_atom/cpus": "4-5,6,7"}, 2),
        ({"sys/devices/cpu_atom/cpus": "0-7"}, 8),
        ({f"{CPU}{n}/cpu_capacity": size for n, size in enumerate([400] * 5 + [870, 870, 1024])}, 3),
    ],
)
def test_linux_counts_fast_physical_cores(threads_on_linux, files, expected):
    assert threads_on_linux(files) == expected


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/jobs/7", {"jobs/7/cpu.max": "300000 100000"}, 3),
        ("0::/jobs/7", {"jobs/cpu.max": "100000 50000", "jobs/7/cpu.max": "400000 100000"}, 2),
        ("0::/jobs/7", {"jobs/8/cpu.max": "100000 100000"}, 8),
        ("3:cpu,cpuacct:/docker/abc", {"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ("3:cpu,cpuacct:/a\n2:cpuset:/b", {"cpu/a/cpu.cfs_quota_us": 200000, "cpu/a/cpu.cfs_period_us": 100000}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_linux_keeps_to_the_least_quota_of_its_control_groups(threads_on_linux, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert threads_on_linux(files | {"proc/self/cgroup": groups}) == expected


@pytest.mark.parametrize(("physical", "logical", "expected"), [(8, 16, 8), (8, 8, 8), (14, 20, 6), (4, 16, 4)])
def test_windows(physical, logical, expected, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: physical)
    monkeypatch.setattr(os, "cpu_count", lambda: logical)
    assert default_threads() == expected
