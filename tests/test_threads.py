import os
import sys

import psutil
import pytest

from glassgpt import threads

CPU = "devices/system/cpu/cpu"
PAIRS = {f"{CPU}{n}/topology/thread_siblings_list": f"{n // 2 * 2}-{n // 2 * 2 + 1}" for n in range(8)}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"fs/cgroup/cpu.max": "150000 100000"}, 2),
        ({"fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"fs/cgroup/cpu/cpu.cfs_quota_us": "100000", "fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 8),
        (PAIRS, 4),
        (PAIRS | {"devices/cpu_atom/cpus": "4-5,6,7\n"}, 2),
        ({"devices/cpu_atom/cpus": "0-7"}, 8),
        ({f"{CPU}{n}/cpu_capacity": size for n, size in enumerate(["400"] * 5 + ["870", "870", "1024"])}, 3),
    ],
)
def test_linux(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "SYS", tmp_path)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.default_threads() == expected


@pytest.mark.parametrize(("physical", "logical", "expected"), [(8, 16, 8), (8, 8, 8), (14, 20, 6)])
def test_windows(physical, logical, expected, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: physical)
    monkeypatch.setattr(os, "cpu_count", lambda: logical)
    assert threads.default_threads() == expected
