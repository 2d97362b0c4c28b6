"""Keeping work on a request's text off the event loop, where it would hold up the streams."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

SMALL = 2**16  # characters or tokens

# An unbroken text takes the tokenizer up to 500 bytes of memory a character, so large work is done one piece at a
# time. That also leaves the other threads to small requests.
_large = ThreadPoolExecutor(1, "glassgpt large requests")


async def in_thread(function: Callable[[], T], size: int) -> T:
    return await asyncio.get_running_loop().run_in_executor(_large if size > SMALL else None, function)
