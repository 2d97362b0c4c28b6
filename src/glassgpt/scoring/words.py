"""From tokens to words, which are what white space and end-of-text separate."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from glassgpt.backend import TargetScores
from glassgpt.tokenizer import Tokenizer

if TYPE_CHECKING:
    from glassgpt.scoring.scores import Score


@dataclass(frozen=True)
class Word:
    """Surprisals are in bits. They include the white space before the word; `text` and its offsets do not."""

    text: str
    start: int
    end: int
    surprisal: float  # the sum over the word's tokens
    surprisal_corrected: float  # with the word-boundary correction


class WordBreaks:
    """Which tokens of a vocabulary end the word before them."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        spellings = [b" " if i in tokenizer.eos_ids else tokenizer.token_bytes(i) for i in range(size)]
        self.starts = np.array([spelling[:1].isspace() for spelling in spellings])
        self.mask = np.array([spelling[:1] == b" " for spelling in spellings])  # the published correction's set
        self.blank = np.array([spelling.isspace() for spelling in spellings])

    def find(self, ids: Sequence[int]) -> list[int]:
        """The index of each token that follows the end of a word."""
        return (np.flatnonzero(self.starts[ids[1:]] & ~self.blank[ids[:-1]]) + 1).tolist()

    def logprobs(self, ids: list[int], scores: TargetScores) -> NDArray[np.float64]:
        """That a word ends before each row's token. A new line or a tab counts only where the text has one."""
        result, others = scores.marked.copy(), np.flatnonzero(self.starts[ids] & ~self.mask[ids])
        with np.errstate(invalid="ignore"):  # an unscored first token
            result[others] = np.logaddexp(result[others], scores.logprobs[others])
        return result


def find_words(score: "Score", breaks: WordBreaks) -> Iterator[Word]:
    """A word's tokens give the chance that the text goes on with it, or with any longer word that starts alike.

    The correction multiplies by the chance of a break after the word, and divides by that of the break before it,
    which the previous word has paid for (Pimentel and Meister 2024; Oh and Schuler 2024).
    """
    ids, surprisals, offsets = score.ids, score.surprisals.tolist(), score.offsets.tolist()
    at_break = score.break_logprobs
    before = at_break.copy()
    with np.errstate(divide="ignore", invalid="ignore"):
        if ids and not breaks.starts[ids[0]]:  # a text's first word is known to have no space before it
            before[0] = np.log(-np.expm1(at_break[0]))
    for first, stop in pairwise([0, *breaks.find(ids), len(ids)]):
        letters = next((i for i in range(first, stop) if not breaks.blank[ids[i]]), None)
        if letters is None:
            continue
        spelling = b"".join(map(score.tokenizer.token_bytes, ids[letters:stop]))
        text = spelling.strip().decode(errors="replace")
        start = offsets[letters][0] + len(spelling) - len(spelling.lstrip())
        plain = math.fsum(surprisals[first:stop])
        correction = (float(before[first]) - float(at_break[stop])) / math.log(2)
        yield Word(text, start, start + len(text), plain, plain + correction)
