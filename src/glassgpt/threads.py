"""How many threads to use: one for each physical performance core that the process may run on.

A second thread on a core adds no arithmetic, and an efficiency core is too slow to be worth waiting for.
"""

import math
import os
import subprocess
import sys
from contextlib import suppress

import psutil

from glassgpt import linux

CPU = "sys/devices/system/cpu/cpu"


def default_threads() -> int:
    if sys.platform == "linux":
        return min([_linux_cores(os.sched_getaffinity(0)), *_quotas()])
    if sys.platform == "darwin":
        with suppress(OSError, ValueError):
            command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
            return int(subprocess.run(command, capture_output=True).stdout)
    cores = psutil.cpu_count(logical=False) or 1
    second_threads = (os.cpu_count() or cores) - cores
    if 0 < second_threads < cores:  # only some cores have two threads, and those are the fast ones
        return second_threads
    return cores


def _linux_cores(cpus: set[int]) -> int:
    fast = cpus - _numbers(linux.read("sys/devices/cpu_atom/cpus")) or cpus  # Intel lists its efficiency cores
    capacity = {cpu: int(linux.read(f"{CPU}{cpu}/cpu_capacity") or 1024) for cpu in fast}  # Arm rates them
    fast = {cpu for cpu in fast if 2 * capacity[cpu] > max(capacity.values())}
    return len({linux.read(f"{CPU}{cpu}/topology/thread_siblings_list") or cpu for cpu in fast})


def _quotas() -> list[int]:
    """The shares of CPU time, in cores, that a container, a service or a cluster job is held to."""
    limits = linux.limits("cpu", v1=["cpu.cfs_quota_us", "cpu.cfs_period_us"], v2=["cpu.max"])
    return [math.ceil(quota / period) for quota, period in limits]


def _numbers(text: str) -> set[int]:
    """Those in a list such as "0-3,8"."""
    spans = [span.split("-") for span in text.split(",") if span]
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}
