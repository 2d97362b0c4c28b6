"""What scoring a text gives. Whatever can be derived waits until it is asked for."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glassgpt import display
from glassgpt.backend import Ids
from glassgpt.errors import check_int
from glassgpt.offsets import Located
from glassgpt.scoring.words import WordBreaks

Values = NDArray[np.float64]
BITS = 1 / math.log(2)  # in a nat


def exp(value: float) -> float:
    return math.inf if value > 709 else math.exp(value)


@dataclass(frozen=True)
class Totals:
    """Sums over the tokens that have a score."""

    tokens: int = 0
    bytes: int = 0
    logprob: float = 0.0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(self.tokens + other.tokens, self.bytes + other.bytes, self.logprob + other.logprob)

    @property
    def surprisal(self) -> float:
        return -self.logprob * BITS if self.tokens else math.nan

    @property
    def perplexity(self) -> float:
        return exp(-self.logprob / self.tokens) if self.tokens else math.nan

    @property
    def bits_per_byte(self) -> float:
        return self.surprisal / self.bytes if self.bytes else math.nan

    def as_row(self) -> dict[str, float]:
        logprob = self.logprob if self.tokens else math.nan
        rates = {"perplexity": self.perplexity, "bits_per_byte": self.bits_per_byte}
        return {"tokens": self.tokens, "logprob": logprob, "surprisal": self.surprisal, **rates}


class Rating(NamedTuple):
    """Of a continuation, given its context."""

    logprob: float
    greedy: bool  # whether each of its tokens was the likeliest
    ids: list[int]
    dropped: int  # tokens cut from the front of the context


@dataclass(frozen=True)
class Word:
    """Surprisals are in bits. They include the white space before the word; `text` and its offsets do not."""

    text: str
    start: int
    end: int
    surprisal: float  # the sum over the word's tokens
    surprisal_corrected: float  # with the word-boundary correction


@dataclass(frozen=True)
class Region(Word):
    """Any stretch of a text. A token that runs on into the next region counts in the one where it starts."""

    tokens: int
    shares_token: bool


@dataclass(frozen=True, eq=False, repr=False)
class Score:
    """Each array has one value for each id. If nothing comes before the first, it has NaN, and rank 0."""

    located: Located
    logprobs: Values  # natural logarithms
    ranks: Ids  # 1 is the likeliest
    entropies: Values  # in bits, of the distribution that predicted the token
    break_logprobs: Values  # that a word ends here: before each token, and after the last
    window: int
    stride: int
    breaks: WordBreaks
    start: int  # for a part of a text, how many characters come before it
    opens: bool  # whether no text comes before it, not even a prompt
    last: bool  # whether it is its text's last part

    def __repr__(self) -> str:
        windows = f"window={self.window}, stride={self.stride}"
        return f"Score(tokens={len(self.ids)}, perplexity={self.perplexity:.3f}, {windows})"

    def _repr_html_(self) -> str:
        pieces = [self.text[start:end] for start, end in pairwise(self._edges[1])]
        caption = f"Stronger colour is more surprising. Perplexity {self.perplexity:,.2f}"
        return display.coloured_text(pieces, self.surprisals, caption)

    @property
    def ids(self) -> list[int]:
        return self.located.ids

    @property
    def text(self) -> str:
        return self.located.text

    @cached_property
    def tokens(self) -> list[str]:
        return list(map(self.breaks.tokenizer.token_text, self.ids))

    @cached_property
    def surprisals(self) -> Values:
        """In bits."""
        return 0.0 - self.logprobs * BITS  # 0.0 first, so that a certain token has 0.0 and not -0.0

    @cached_property
    def offsets(self) -> Ids:
        """[tokens, 2]: each token's start and end, in characters. Tokens that share a character all span it."""
        return self.start + self.located.offsets

    @cached_property
    def words(self) -> list[Word]:
        regions = self.divide(self.breaks.spans(self.located))
        return [Word(one.text, one.start, one.end, one.surprisal, one.surprisal_corrected) for one in regions]

    def regions(self, spans: Iterable[tuple[int, int]]) -> list[Region]:
        """Sum the tokens of each (start, end) of `text`, with the white space before it."""
        regions = []
        for start, end in spans:
            since = start = check_int("a span's start", start, 0, len(self.text))
            while since and self.text[since - 1].isspace():
                since -= 1
            regions.append(self._region(since, start, check_int("a span's end", end, start, len(self.text))))
        return regions

    def divide(self, spans: Iterable[tuple[int, int]]) -> list[Region]:
        """`regions` for spans in order that are to add up: each takes all that follows the one before."""
        return [self._region(before[1], *span) for before, span in pairwise([(0, 0), *spans])]

    @cached_property
    def totals(self) -> Totals:
        return self.totals_of(np.flatnonzero(self.ranks))

    def totals_of(self, tokens: Ids) -> Totals:
        """For the tokens at some indices."""
        return Totals(len(tokens), int(self.located.sizes[tokens].sum()), float(self.logprobs[tokens].sum()))

    @property
    def perplexity(self) -> float:
        return self.totals.perplexity

    @property
    def bits_per_byte(self) -> float:
        return self.totals.bits_per_byte

    def _region(self, since: int, start: int, end: int) -> Region:
        """Sum the tokens that start from the character `since` up to `end`.

        A word's tokens give the chance that the text goes on with it, or with any longer word that starts alike. The
        correction multiplies by the chance of a break after the word, and divides by that of the break before it,
        which the previous word has paid for (Pimentel and Meister 2024; Oh and Schuler 2024).
        """
        place, (starts, ends) = (self.start + start, self.start + end), self._edges
        if start == end:
            return Region("", *place, math.nan, math.nan, 0, False)
        first, stop = bisect_left(starts, since), bisect_left(starts, end)
        plain = corrected = math.fsum(self.surprisals[first:stop].tolist())
        if stop > first:
            corrected += self._paid_for_breaks[stop] - self._paid_for_breaks[first]
        shares = ends[first] > start or bool(self.text[end : ends[stop]].strip())
        return Region(self.text[start:end], *place, plain, corrected, stop - first, shares)

    @cached_property
    def _edges(self) -> tuple[list[int], list[int]]:
        """Where each token starts, and where the one before it ends."""
        starts, ends = self.located.offsets.T.tolist()
        return starts, [0, *ends]

    @cached_property
    def _paid_for_breaks(self) -> list[float]:
        """Before each token and after the last: the bits that move to what ends there, which are none inside a word."""
        is_break = np.append(self.breaks.starts[self.ids], True)
        logprobs = np.where(is_break, self.break_logprobs, 0)
        if self.opens and not is_break[0]:  # a text's first word is known to have no space before it
            with np.errstate(divide="ignore", invalid="ignore"):
                logprobs[0] = np.log(-np.expm1(self.break_logprobs[0]))
        return (-logprobs * BITS).tolist()
