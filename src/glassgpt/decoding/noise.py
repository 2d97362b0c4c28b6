"""The randomness of sampling, as a function of the seed, the tokens so far and the token id.

Add Gumbel noise to log-weights, and the largest sum is a fair draw (the Gumbel-max rule). As the noise depends on
nothing else, no draw depends on the batch, a draft model draws the same token as the real one unless it is a near tie,
and different prompts draw independently. Each id has a fixed random number and each step a random multiplier; their
products, modulo 2⁶⁴, are uniform and as good as independent.
"""

import math
from array import array
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from glassgpt.backend import Ids, token_numbers
from glassgpt.decoding.sampling import Doubles, Options

MANY = 4096  # options; two logarithms for each of a whole vocabulary take a third of a millisecond


class Noise:
    """One sequence's."""

    def __init__(self, seed: int, tokens: Sequence[int], vocabulary: int) -> None:
        self.numbers = token_numbers(vocabulary)
        self._hash = blake2b(seed.to_bytes(8, "little") + array("I", tokens).tobytes(), digest_size=8)

    def append(self, token: int) -> None:
        self._hash.update(array("I", [token]))

    def multiplier(self, drafts: Sequence[int] = ()) -> int:
        """For the token that follows the sequence and then `drafts`."""
        state = self._hash
        if drafts:
            state = state.copy()
            state.update(array("I", drafts))
        return int.from_bytes(state.digest()) | 1

    def add_to(self, options: Options, drafts: Sequence[int] = ()) -> Options:
        """The options that could win, with scores of which the highest does."""
        ids, weights = options
        if len(ids) == 1:
            return options
        bits = self.numbers.take(ids)
        bits *= self.multiplier(drafts)
        if len(ids) > MANY:
            kept = contenders(weights, bits)
            ids, weights, bits = ids[kept], weights[kept], bits[kept]
        return ids, weights + gumbel(bits)


def gumbel(bits: NDArray[np.uint64]) -> Doubles:
    uniform = bits * ((1 - 2**-52) / 2**64)  # never 0 or 1
    return -np.log(-np.log(uniform))


def contenders(weights: Doubles, bits: NDArray[np.uint64]) -> Ids:
    """The indices of the few that could beat the likeliest token: those close to it, and those with far more noise."""
    gap, best = 5.0, weights.argmax()
    needed = gumbel(bits[best : best + 1])[0] + gap
    lucky = int((math.exp(-math.exp(-needed)) - 1e-12) * 2**64)  # the bits that give that noise, less any rounding
    return np.flatnonzero((weights > weights[best] - gap) | (bits > lucky))
