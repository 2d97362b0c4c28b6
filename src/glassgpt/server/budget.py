"""Memory that open requests share, so that their total is bounded whatever clients send."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    """No request takes more than half of what is free, so a smaller one that comes after it still finds room."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self.largest = size * 3 // 8  # under half, so that it need not wait until the server is idle
        self.changed = asyncio.Event()

    @contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            share.resize(0)


class Share:
    """One request's part of a budget, in bytes."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.size = budget, 0

    def fits(self, size: int) -> bool:
        return 2 * size <= self.budget.free + self.size

    def resize(self, size: int) -> None:
        if size < self.size:
            self.budget.changed.set()
        self.budget.free -= size - self.size
        self.size = size

    async def reserve(self, size: int) -> None:
        """Wait for room, and take it."""
        while not self.fits(min(size, self.budget.largest)):
            self.budget.changed.clear()
            await self.budget.changed.wait()
        self.resize(size)
