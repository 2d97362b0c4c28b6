"""What Linux tells a process about its machine and its limits. Other systems have none of these files."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def read(name: str) -> str:
    """The text of a file in /proc or /sys, which is empty if there is no such file."""
    with suppress(OSError):
        return (ROOT / name).read_text(errors="surrogateescape").strip()
    return ""


def limits(controller: str, v1: Sequence[str], v2: Sequence[str]) -> Iterator[list[int]]:
    """The numbers of each limit that is set on the process's control group (cgroup), or on any group above it.

    `v1` and `v2` name the files that hold one limit, in either version of control groups.
    """
    for line in read("proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, names = "sys/fs/cgroup", v2
        elif controller in controllers.split(","):
            mount, names = f"sys/fs/cgroup/{controller}", v1
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in group, *group.parents:  # a container sees its own group at the top, under whatever path
            words = " ".join(read(f"{mount}/{folder}/{name}") for name in names).split(" ")
            if all(map(str.isdigit, words)):  # no limit is "max", -1 or no file
                yield list(map(int, words))
