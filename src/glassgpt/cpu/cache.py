"""The key-value cache: its layout, what writes to it, and its memory.

A slot is a list of pages of PAGE positions, so its memory follows its tokens and growing copies nothing. A page is
[layers × key-value heads, (keys, values), words]. A word is one float32 or, beside int8 weights, two int16s; then each
half starts with a scale for each position. Both halves are panels for tile.py: keys with a column for each position,
values with a column for each channel.
"""

from typing import NamedTuple

import numpy as np

from glassgpt.config import ModelConfig
from glassgpt.cpu.compiling import routine
from glassgpt.cpu.functions import copy, to_shorts
from glassgpt.cpu.memory import allocate
from glassgpt.cpu.simd import addresses_at, floats_at, shorts_at
from glassgpt.cpu.target import PANEL
from glassgpt.cpu.tile import RUN

SLOTS = 65
PAGE = RUN
CACHED = 4095.0, np.inf  # limits on the largest int16 and on their sum, as `to_shorts` takes them


class Layout(NamedTuple):
    """Of one head in a page."""

    width: int
    per_word: int
    depth: int  # the words in a key
    row: int  # bytes from one step of the values to the next
    scales: int  # bytes of them
    half: int  # bytes of keys, and of values, with their scales


def layout_of(width: int, per_word: int) -> Layout:
    row, scales = 4 * PANEL * -(-width // PANEL), 4 * PAGE * (per_word > 1)
    return Layout(width, per_word, -(-width // per_word), row, scales, scales + row * PAGE // per_word)


@routine
def locate(pages: int, head: int, position: int, layout: Layout) -> int:
    """The address of a head's keys in the page that holds a position. Heads are counted through all layers."""
    return addresses_at(pages)[position // PAGE] + 2 * layout.half * head


@routine
def remember(key: int, value: int, pages: int, head: int, position: int, layout: Layout, scratch: int) -> None:
    keys, place = locate(pages, head, position, layout), position % PAGE
    row = keys + layout.half + layout.scales + place // layout.per_word * layout.row
    if layout.per_word == 2:
        floats_at(keys + layout.half)[place] = to_shorts(value, layout.width, CACHED, scratch)
        for channel in range(layout.width):
            shorts_at(row)[2 * channel + place % 2] = shorts_at(scratch)[channel]
        floats_at(keys)[place] = to_shorts(key, layout.width, CACHED, scratch)
        key = scratch
    else:
        copy(value, row, layout.width, np.float32(1))
    column = key_column(keys, place, layout)
    for word in range(layout.depth):
        floats_at(column)[word * PANEL] = floats_at(key)[word]


@routine
def look_up(pages: int, head: int, position: int, layout: Layout, key: int) -> int:
    """Copy a position's key out of a float32 cache, and return the address of its value."""
    keys, place = locate(pages, head, position, layout), position % PAGE
    column = key_column(keys, place, layout)
    for channel in range(layout.width):
        floats_at(key)[channel] = floats_at(column)[channel * PANEL]
    return keys + layout.half + place * layout.row


@routine
def key_column(keys: int, place: int, layout: Layout) -> int:
    return keys + layout.scales + 4 * (place // PANEL * PANEL * layout.depth + place % PANEL)


class Slot(NamedTuple):
    """Replaced whole, so that an interrupt cannot part the addresses from their memory."""

    pages: list[np.ndarray]
    addresses: np.ndarray
    address: int  # of those


class PagedCache:
    def __init__(self, config: ModelConfig, per_word: int) -> None:
        self.layout = layout_of(config.head_dim, per_word)
        self._shape = config.n_layers * config.n_kv_heads, 2, self.layout.half
        self._slots = [Slot([], np.empty(0, np.int64), 0)] * SLOTS

    def size(self, length: int) -> int:
        """The bytes of a slot with room for `length` positions."""
        return -(-length // PAGE) * 2 * self._shape[0] * self.layout.half

    def reserve(self, slot: int, length: int) -> int:
        """Make room for `length` positions. Returns the address of the slot's table of pages."""
        pages = self._slots[slot].pages
        if (missing := -(-length // PAGE) - len(pages)) > 0:
            pages = pages + [allocate(self._shape, np.uint8) for _ in range(missing)]
            addresses = np.array([page.ctypes.data for page in pages], np.int64)
            self._slots[slot] = Slot(pages, addresses, addresses.ctypes.data)
        return self._slots[slot].address

    def release(self, slot: int) -> None:
        self._slots[slot] = Slot([], np.empty(0, np.int64), 0)

    def copy(self, source: int, target: int, length: int) -> None:
        self.reserve(target, length)
        for page, start in enumerate(range(0, length, PAGE)):
            used = self.layout.scales + -(-(length - start) // PANEL) * PANEL * self.layout.row // self.layout.per_word
            self._slots[target].pages[page][..., :used] = self._slots[source].pages[page][..., :used]
