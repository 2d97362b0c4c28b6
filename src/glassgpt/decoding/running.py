"""A request that has a cache slot, and the rows of logits that come back for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from glassgpt.backend import Logits
from glassgpt.decoding.request import Candidates, Request


@dataclass(eq=False)
class Running:
    request: Request
    slot: int
    offset: int = 0  # how many tokens have slid out of the window; position = index - offset
    leader: "Running | None" = None  # who is reading a prefix that this one will copy
    shared: int = 0  # the length of that prefix
    drafts: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        """How many tokens of the window must be read. Scoring alone needs no logits after the last."""
        return len(self.request.tokens) - self.offset - (self.request.sampling.max_tokens == 0)


def fetch_candidates(logits: Logits, rows: Sequence[int], short: Sequence[bool]) -> list[Candidates]:
    """Get the shortlist of each row for which `short` is true, and the whole of the others."""
    found: dict[int, Candidates] = {}
    if narrow := [row for row, is_short in zip(rows, short, strict=True) if is_short]:
        found.update(zip(narrow, logits.select(narrow).shortlists(), strict=True))
    if wide := [row for row in rows if row not in found]:
        array = logits.select(wide).array()
        ids = np.arange(array.shape[1])
        found.update((row, (ids, values)) for row, values in zip(wide, array, strict=True))
    return [found[row] for row in rows]
