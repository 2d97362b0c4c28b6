"""Choosing one sequence's tokens: the bias and penalties, the grammar's mask, the filters, then the noise.

A whole row of logits is seldom needed. The back end gives a shortlist that holds every token that could be drawn.
"""

from collections.abc import Sequence

import numpy as np

from glassgpt.backend import SHORTLIST, Floats, Logits, Shortlist, Wish
from glassgpt.decoding.constraint import Constraint, refusal
from glassgpt.decoding.noise import Noise
from glassgpt.decoding.penalties import Penalties
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampling import Options

LIKELIEST = Wish()
TEMPERATURES = 0.01, 100  # between these, a back end's float32 weights are good enough to pick the lucky tokens
LEAST_TOP_P = 0.5  # the lucky tokens miss the winner with a chance of e^(-LUCK × top_p)


def fetch_rows(logits: Logits, indices: Sequence[int], wishes: Sequence[Wish | None]) -> list[Shortlist]:
    """The shortlists of some rows or, where the wish is None, the whole row."""
    rows: dict[int, Shortlist] = {}
    if short := {index: wish for index, wish in zip(indices, wishes, strict=True) if wish is not None}:
        rows.update(zip(short, logits.select(list(short)).shortlists(list(short.values())), strict=True))
    if whole := [index for index in indices if index not in short]:
        array = logits.select(whole).array()
        ids = np.arange(array.shape[1])
        rows.update((index, Shortlist(ids, row)) for index, row in zip(whole, array, strict=True))
    return [rows[index] for index in indices]


class Sampler:
    """All its state follows from the request's tokens, so it can be dropped at any time and made again.

    A method that takes `drafts` answers for the token that follows the request's tokens and then those.
    """

    def __init__(self, request: Request, vocabulary: int) -> None:
        self.request, self._vocabulary = request, vocabulary
        self.sampling = sampling = request.sampling
        prompt = request.tokens[: request.prompt_length]
        self.noise = Noise(request.seed, prompt, vocabulary)
        self.penalties = Penalties(sampling, prompt, vocabulary) if sampling.penalises or sampling.logit_bias else None
        self.constraint = Constraint(sampling.grammar, request.tokenizer, vocabulary) if sampling.grammar else None
        self._few = sampling.greedy or 0 < (sampling.top_k or 0) <= SHORTLIST  # whether the likeliest few decide
        # Set if a back end could draw its tokens, as nothing but the filters and the noise comes into it.
        plain = not (self.penalties or self.constraint) and request.alternatives is None
        self.filters = sampling.filters(vocabulary) if plain else None
        for token in request.generated:
            self._note(token)

    def wishes(self, drafts: list[int], rows: int) -> list[Wish | None]:
        """For the last `rows` of the rows that end with the one after `drafts`."""
        if self._few and not (self.penalties or self.constraint):
            return [LIKELIEST] * rows
        return [self._wish(drafts[:length]) for length in range(len(drafts) + 1 - rows, len(drafts) + 1)]

    def options(self, row: Shortlist, drafts: Sequence[int] = ()) -> Options:
        """The tokens that may be drawn, and their log-weights."""
        ids, logits, unlisted = row
        if self.constraint:
            forced, mask, error = self.constraint.after(drafts)
            if forced:
                return np.array(forced[:1]), np.zeros(1)
            if mask is None:
                raise refusal(error)
            allowed = np.flatnonzero(mask[ids])
            ids, logits = ids[allowed], logits[allowed]
        if self.penalties:
            logits = self.penalties.apply(ids, logits, drafts)
        return self.sampling.filter(ids, logits, unlisted)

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

    def _wish(self, drafts: list[int]) -> Wish | None:
        """Name the tokens whose logits are to change or be masked. The likeliest and the lucky are among the rest."""
        sampling, changed = self.sampling, self.penalties.affected(drafts) if self.penalties else None
        if self.constraint:
            mask = self.constraint.after(drafts).mask
            if mask is None:
                return LIKELIEST  # there is no choice
            if 2 * np.count_nonzero(mask) <= len(mask):
                return Wish(np.flatnonzero(mask))  # so all that is allowed is listed, whatever the settings
            changed = ~mask if changed is None else changed | ~mask
        named = () if changed is None else np.flatnonzero(changed)
        if self._few:
            return Wish(named)
        if sampling.top_k or sampling.min_p or not TEMPERATURES[0] <= sampling.temperature <= TEMPERATURES[1]:
            return None
        weigh = sampling.top_p is not None and sampling.top_p < 1
        if weigh and (changed is not None or (sampling.top_p or 0) < LEAST_TOP_P):
            return None
        return Wish(named, sampling.temperature, self.noise.multiplier(drafts), weigh)
