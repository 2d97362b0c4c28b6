import psutil
import pytest

from glassgpt import memory

GB = 2**30
V1, V2 = "sys/fs/cgroup/memory/{}memory.limit_in_bytes", "sys/fs/cgroup/{}memory.max"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {V2.format(""): GB}, GB),
        ("0::/jobs/7", {V2.format("jobs/"): GB, V2.format("jobs/7/"): "max"}, GB),
        ("0::/jobs/7", {V2.format("jobs/"): GB, V2.format("jobs/7/"): GB // 2}, GB // 2),
        ("3:cpu,cpuacct:/a\n2:memory:/docker/abc\n0::/", {V1.format(""): GB}, GB),
        ("2:memory:/slurm/job:1", {V1.format(""): 2**63 - 4096, V1.format("slurm/job:1/"): GB}, GB),
        ("2:memory:/", {V1.format(""): 2**63 - 4096}, None),
        (None, {}, None),
    ],
)
def test_the_limit_is_the_least_of_the_machines_and_the_control_groups(tmp_path, groups, files, expected):
    for name, content in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.memory_limit(tmp_path) == (expected or psutil.virtual_memory().total)


def test_the_budget_leaves_room_for_the_weights(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 2 * GB)
    assert [memory.cache_budget(weights) // 2**20 for weights in (0, GB, 3 * GB)] == [824, 312, 0]
