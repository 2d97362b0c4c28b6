"""How much memory this process may use, and how much of that its key-value caches may take."""

from functools import cache

import psutil

from glassgpt import linux

RESERVE = 400 * 2**20  # for Python, the libraries and the engines' working memory
LARGEST_BUDGET = 16 * 2**30


def cache_budget(weight_bytes: int) -> int:
    """Half of what the weights leave. The rest is for the program's own data, and for a slot's copy as it grows."""
    return min(LARGEST_BUDGET, max(0, memory_limit() - weight_bytes - RESERVE) // 2)


@cache
def memory_limit() -> int:
    """The machine's memory or, where it is less, the limit of a container or a cluster job."""
    limits = linux.limits("memory", v1=["memory.limit_in_bytes"], v2=["memory.max"])
    return min([psutil.virtual_memory().total, *(size for (size,) in limits)])
