"""How much memory this process may use, and how much of that its key-value caches may take."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

RESERVE = 400 * 2**20  # for Python, the libraries and the engines' working memory
LARGEST_BUDGET = 16 * 2**30


def cache_budget(weight_bytes: int) -> int:
    """Half of what the weights leave. The rest is for the program's own data, and for a slot's copy as it grows."""
    return min(LARGEST_BUDGET, max(0, memory_limit() - weight_bytes - RESERVE) // 2)


@cache
def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory or, where it is less, the limit of a container or a cluster job."""
    return min([psutil.virtual_memory().total, *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """A limit may be set on the process's own control group or on any above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in group, *group.parents:  # a container sees its own group at the top, under whatever path
            limit = _read(mount / folder / name).strip()
            if limit.isdigit():  # no limit is "max"
                yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
