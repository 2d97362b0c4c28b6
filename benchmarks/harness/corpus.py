"""Prompts from the user's texts. None is dealt twice, so no engine gains from remembering one."""

import random
import re
from itertools import cycle
from pathlib import Path

from glassgpt.errors import GlassGPTError

MOST_CHARACTERS = 400_000  # of each file
SHORTEST_TEXT = 5000  # tokens
SENTENCE_WORDS = range(3, 81)


class Corpus:
    def __init__(self, paths, tokenizer):
        self.tokenizer = tokenizer
        texts = [Path(path).read_text("utf-8-sig")[:MOST_CHARACTERS] for path in paths]
        self.ids = [tokenizer.encode(text) for text in texts]
        for path, ids in zip(paths, self.ids, strict=True):
            if len(ids) < SHORTEST_TEXT:
                raise GlassGPTError(f"{path} has {len(ids):,} tokens; the benchmark needs {SHORTEST_TEXT:,}")
        self.turns = cycle(self.ids)
        self.random = random.Random(0)
        self.openings = set()
        pieces = (piece.strip() for piece in re.split(r"(?<=[.!?])\s|\n", texts[0]))
        self.unused_sentences = list(dict.fromkeys(piece for piece in pieces if len(piece.split()) in SENTENCE_WORDS))
        self.random.shuffle(self.unused_sentences)

    def passage(self, length):
        """Ids from a random place in the next file, which open unlike any passage before."""
        ids = next(self.turns)
        for start in self.random.sample(range(len(ids) - length), 500):
            if (opening := tuple(ids[start : start + 2])) not in self.openings:
                self.openings.add(opening)
                return ids[start : start + length]
        raise GlassGPTError("the text repeats itself too much; give a longer or more varied one")

    def opening(self, length):
        """The same ids every time."""
        return self.ids[0][:length]

    def sentences(self, count):
        """Sentences of the first file, in no order."""
        if count > len(self.unused_sentences):
            raise GlassGPTError("the first text has too few sentences; give a longer one")
        return [self.unused_sentences.pop() for _ in range(count)]
