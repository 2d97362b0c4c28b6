import os

import psutil
import pytest

from glassgpt import memory

GB = 2**30
V1, V2 = "sys/fs/cgroup/memory/{}memory.limit_in_bytes", "sys/fs/cgroup/{}memory.max"
posix = pytest.mark.skipif(os.name != "posix", reason="Windows allows no colon in a name")


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {V2.format(""): GB}, GB),
        ("0::/jobs/7", {V2.format("jobs/"): GB, V2.format("jobs/7/"): "max"}, GB),
        ("0::/jobs/7", {V2.format("jobs/"): GB, V2.format("jobs/7/"): GB // 2}, GB // 2),
        ("3:cpu,cpuacct:/a\n2:memory:/docker/abc\n0::/", {V1.format(""): GB}, GB),
        pytest.param("2:memory:/slurm/job:1", {V1.format("slurm/job:1/"): GB}, GB, marks=posix),
        ("2:memory:/slurm/1", {V1.format(""): 2**63 - 4096, V1.format("slurm/1/"): GB}, GB),
        ("2:memory:/", {V1.format(""): 2**63 - 4096}, None),
        (None, {}, None),
    ],
)
def test_the_limit_is_the_least_of_the_machines_and_the_control_groups(linux_files, groups, files, expected):
    linux_files(files | ({"proc/self/cgroup": groups} if groups else {}))
    assert memory.memory_limit.__wrapped__() == (expected or psutil.virtual_memory().total)


def test_the_budget_leaves_room_for_the_weights(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 2 * GB)
    assert [memory.cache_budget(weights) // 2**20 for weights in (0, GB, 3 * GB)] == [824, 312, 0]
