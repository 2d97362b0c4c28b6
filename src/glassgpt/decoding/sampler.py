"""Choosing one sequence's tokens: the bias and penalties, the grammar's mask, the filters, then the noise."""

from collections.abc import Sequence

import numpy as np

from glassgpt.backend import SHORTLIST, Floats, Ids, Logits, Mask
from glassgpt.decoding.constraint import Constraint, refusal
from glassgpt.decoding.noise import Noise
from glassgpt.decoding.penalties import Penalties
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampling import Options

FEW = 8  # the largest top_k that a shortlist usually still settles after a mask
CLEAR_LEAD = 2.0  # logits above the end of the shortlist, by which a draft may take it to hold all that matters


class Row:
    """A row of logits, or at first only its shortlist."""

    __slots__ = "_index", "_source", "ids", "logits", "short"

    def __init__(self, source: Logits, index: int, ids: Ids, logits: Floats, short: bool) -> None:
        self._source, self._index = source, index
        self.ids, self.logits, self.short = ids, logits, short

    def widen(self) -> None:
        self.logits = self._source.select([self._index]).array()[0]
        self.ids, self.short = np.arange(len(self.logits)), False


def fetch_rows(logits: Logits, indices: Sequence[int], short: Sequence[bool]) -> list[Row]:
    """Get the shortlist of each row for which `short` is true, and the whole of the others."""
    rows: dict[int, Row] = {}
    if narrow := [index for index, is_short in zip(indices, short, strict=True) if is_short]:
        for index, (ids, values) in zip(narrow, logits.select(narrow).shortlists(), strict=True):
            rows[index] = Row(logits, index, ids, values, True)
    if wide := [index for index in indices if index not in rows]:
        array = logits.select(wide).array()
        ids = np.arange(array.shape[1])
        for index, values in zip(wide, array, strict=True):
            rows[index] = Row(logits, index, ids, values, False)
    return [rows[index] for index in indices]


class Sampler:
    """All its state follows from the request's tokens, so it can be dropped at any time and made again.

    A method that takes `drafts` answers for the token that follows the request's tokens and then those.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.sampling = sampling = request.sampling
        prompt, size = request.tokens[: request.prompt_length], request.tokenizer.size
        self.noise = Noise(request.seed, prompt, size)
        self.penalties = Penalties(sampling, prompt, size) if sampling.adjusts_logits else None
        self.constraint = Constraint(sampling.grammar, request.tokenizer) if sampling.grammar else None
        self._top_k = 1 if sampling.greedy else sampling.top_k or 0
        # Whether to start from shortlists. One that does not settle the choice costs another pass over the head.
        self.short_drafts = sampling.fits_shortlist
        self.short = self.short_drafts and request.alternatives is None and (not self.constraint or self._top_k <= FEW)
        for token in request.generated:
            self._note(token)

    def options(self, row: Row, drafts: Sequence[int] = (), exact: bool = True) -> Options:
        """The tokens that may be drawn, and their log-weights. A draft need not be `exact`."""
        mask = None
        if self.constraint:
            forced, mask, error = self.constraint.after(drafts)
            if forced:
                return np.array(forced[:1]), np.zeros(1)
            if mask is None:
                raise refusal(error)
            if row.short and not self._settles(row, mask, exact):
                row.widen()
        ids, logits = row.ids, row.logits
        if self.penalties:
            logits = self.penalties.apply(logits, drafts)
        if mask is not None:
            kept = mask[ids] if row.short else mask[: len(ids)]
            ids, logits = ids[kept], logits[kept]
        return self.sampling.filter(ids, logits)

    def draw(self, options: Options, drafts: Sequence[int] = ()) -> int:
        ids, scores = self.noise.add_to(options, drafts)
        return int(ids[scores.argmax()])

    def forced(self, drafts: Sequence[int] = ()) -> Sequence[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self.constraint.after(drafts).forced if self.constraint else ()

    def may_go_on(self, drafts: Sequence[int]) -> bool:
        """Whether the grammar lets any token follow."""
        return not self.constraint or bool(self.forced(drafts)) or self.constraint.after(drafts).mask is not None

    def append(self, token: int, row: Floats | None = None) -> None:
        self._note(token)
        self.request.append(token, row, bool(self.constraint and self.constraint.after().complete))

    def append_forced(self) -> None:
        """Add what the grammar forces, without a step for each token. The next step reads them all."""
        if self.constraint and self.request.skips_forced:
            while not self.request.finish_reason and (forced := self.forced()):
                self.append(forced[0])

    def _note(self, token: int) -> None:
        self.noise.append(token)
        if self.penalties:
            self.penalties.append(token)
        if self.constraint:
            self.constraint.append(token)

    def _settles(self, row: Row, mask: Mask, exact: bool) -> bool:
        """Whether a shortlist holds the top-k of the allowed tokens. Every token outside it is below its floor."""
        place = min(SHORTLIST, len(row.logits))
        floor, allowed = np.partition(row.logits, -place)[-place], row.logits[mask[row.ids]]
        if not exact and (allowed >= floor + CLEAR_LEAD).any():
            return True
        return np.count_nonzero(allowed >= floor) >= self._top_k or len(allowed) == np.count_nonzero(mask)
