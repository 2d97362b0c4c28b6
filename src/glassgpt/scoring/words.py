"""Where words end: in a text, and among the tokens of a vocabulary."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from glassgpt.backend import TargetScores
from glassgpt.offsets import Located
from glassgpt.tokenizer import Tokenizer

_WORD = re.compile(r"\S+", re.ASCII)
_WORD_END = re.compile(r"\S\s", re.ASCII)


class WordBreaks:
    """Which tokens of a vocabulary end the word before them."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer, self.separators = tokenizer, tokenizer.separators
        firsts = [b" " if i in self.separators else tokenizer.token_bytes(i)[:1] for i in range(size)]
        self.starts = np.array([first.isspace() for first in firsts])
        self.mask = np.array([first == b" " for first in firsts])  # the published correction's set
        self._others = self.starts & ~self.mask
        self.stand_in = int(self._others.argmin())  # a token that changes nothing in `logprobs`

    def logprobs(self, ids: list[int], scores: TargetScores) -> NDArray[np.float64]:
        """That a word ends before each row's token. A new line or a tab counts only where the text has one."""
        result, others = scores.marked.copy(), np.flatnonzero(self._others[ids])
        result[others] = np.logaddexp(result[others], scores.logprobs[others])
        return result

    def spans(self, located: Located) -> list[tuple[int, int]]:
        """Where the words are, which white space and end-of-text separate."""
        characters = list(located.text)
        for token, (start, end) in zip(located.ids, located.offsets.tolist(), strict=True):
            if token in self.separators:
                characters[start:end] = " " * len(characters[start:end])
        return [word.span() for word in _WORD.finditer("".join(characters))]


def between_words(pieces: Iterable[Located]) -> Iterator[Located]:
    """Move the cuts between a text's pieces to where a word ends and a token begins."""
    held: list[Located] = []
    for piece in pieces:
        if held:
            text = held[-1].text[-1:].rjust(1) + piece.text  # so that text[i] comes before piece.text[i]
            ends = (i for i, start in enumerate(piece.offsets[:, 0].tolist()) if _WORD_END.match(text, start))
            if (cut := next(ends, None)) is not None:
                head, piece = piece.split(cut)
                yield Located.join([*held, head])
                held = []
        held.append(piece)
    yield Located.join(held)
