"""What scoring a text gives. Whatever can be derived waits until it is asked for."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from glassgpt.backend import Ids
from glassgpt.scoring.words import Word, WordBreaks, find_words
from glassgpt.tokenizer import Tokenizer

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


@dataclass(frozen=True, eq=False)
class Score:
    """Each array has one value for each id. Without `bos` nothing predicts the first: it has NaN, and rank 0."""

    ids: list[int]
    logprobs: Values  # natural logarithms
    ranks: Ids  # 1 is the likeliest
    entropies: Values  # in bits, of the distribution that predicted the token
    break_logprobs: Values = field(repr=False)  # that a word ends here: before each token, and after the last
    tokenizer: Tokenizer = field(repr=False)
    breaks: WordBreaks = field(repr=False)
    start: int = field(default=0, repr=False)  # for a part of a text, how many characters come before it
    last: bool = field(default=True, repr=False)  # and whether it is the last part

    @cached_property
    def text(self) -> str:
        return self.tokenizer.decode(self.ids)

    @cached_property
    def tokens(self) -> list[str]:
        return list(map(self.tokenizer.token_text, self.ids))

    @cached_property
    def surprisals(self) -> Values:
        """In bits."""
        return 0.0 - self.logprobs * BITS  # 0.0 first, so that a certain token has 0.0 and not -0.0

    @cached_property
    def offsets(self) -> Ids:
        """[tokens, 2]: each token's start and end, in characters. Tokens that share a character all span it."""
        spellings = list(map(self.tokenizer.token_bytes, self.ids))
        edges = np.cumsum([0, *map(len, spellings)])
        continues = np.frombuffer(b"".join([*spellings, b" "]), np.uint8) >> 6 == 0b10  # UTF-8's later bytes
        begun = np.concatenate([[0], np.cumsum(~continues)])[edges]
        return self.start + np.stack([np.maximum(0, begun - continues[edges])[:-1], begun[1:]], axis=1)

    @cached_property
    def words(self) -> list[Word]:
        return list(find_words(self, self.breaks))

    @cached_property
    def totals(self) -> Totals:
        first = int(len(self.ids) > 0 and self.ranks[0] == 0)
        return add_up(self.tokenizer, self.ids[first:], self.logprobs[first:])

    @property
    def perplexity(self) -> float:
        return self.totals.perplexity

    @property
    def bits_per_byte(self) -> float:
        return self.totals.bits_per_byte


def add_up(tokenizer: Tokenizer, ids: list[int], logprobs: Values) -> Totals:
    return Totals(len(ids), sum(map(len, map(tokenizer.token_bytes, ids))), float(logprobs.sum()))
