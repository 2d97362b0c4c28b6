"""How many threads to use: one for each physical performance core that the process may run on.

A second thread on a core adds no arithmetic, and an efficiency core is too slow to be worth waiting for.
"""

import math
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

SYS = Path("/sys")


def default_threads() -> int:
    if sys.platform == "linux":
        return min(_linux_cores(os.sched_getaffinity(0)), _quota())
    if sys.platform == "darwin":
        with suppress(OSError, ValueError):
            return int(
                subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True).stdout
            )
    import psutil

    cores = psutil.cpu_count(logical=False) or 1
    return (os.cpu_count() or cores) - cores or cores  # where only some cores have two threads, those are the fast ones


def _linux_cores(cpus: set[int]) -> int:
    fast = cpus - _numbers(_read("devices/cpu_atom/cpus")) or cpus  # Intel lists its efficiency cores
    capacity = {cpu: int(_read(f"devices/system/cpu/cpu{cpu}/cpu_capacity") or 1024) for cpu in fast}  # Arm rates them
    fast = {cpu for cpu in fast if 2 * capacity[cpu] > max(capacity.values())}
    return len({_read(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast})


def _quota() -> int:
    """A container's share of CPU time, in cores."""
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with suppress(ValueError):
            quota, period = (int(word) for file in files for word in _read(f"fs/cgroup/{file}").split())
            if quota > 0:
                return math.ceil(quota / period)
    return sys.maxsize


def _read(name: str) -> str:
    with suppress(OSError):
        return (SYS / name).read_text().strip()
    return ""


def _numbers(text: str) -> set[int]:
    """Those in a list such as "0-3,8"."""
    spans = [span.split("-") for span in text.split(",") if span]
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}
