"""The settings of a generation, and how they turn logits into a token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import blake2b, shake_128

import numpy as np
from numpy.typing import NDArray

from glassgpt.backend import SHORTLIST, Floats, Ids
from glassgpt.errors import GlassGPTError, check_int, check_number

Doubles = NDArray[np.float64]

MAX_STOPS, MAX_STOP_LENGTH = 256, 1024


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 64
    temperature: float = 0.8  # 0 is greedy
    top_k: int | None = 50  # None or 0 is off
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        check_int("max_tokens", self.max_tokens, 0)
        check_number("temperature", self.temperature, 0)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)
        if self.top_k is not None:
            check_int("top_k", self.top_k, 0)
        if self.top_p is not None:
            check_number("top_p", self.top_p, 0, 1)
        if self.min_p is not None:
            check_number("min_p", self.min_p, 0, 1)
        if self.repetition_penalty is not None:
            check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        if self.seed is not None:
            check_int("seed", self.seed, 0, 2**64 - 1)
        for bias in (self.logit_bias or {}).values():
            check_number("a logit_bias", bias, -10_000, 10_000)
        if len(self.stops) > MAX_STOPS:
            raise GlassGPTError(f"there may be {MAX_STOPS} stop strings, not {len(self.stops):,}")
        if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stops):
            raise GlassGPTError(f"each stop must be a string of 1 to {MAX_STOP_LENGTH:,} characters")

    @cached_property
    def stops(self) -> tuple[str, ...]:
        if self.stop is None:
            return ()
        return tuple(self.stop) if isinstance(self.stop, list | tuple | set) else (self.stop,)  # type: ignore[return-value]

    @cached_property
    def greedy(self) -> bool:
        return self.temperature < 1e-12

    @cached_property
    def adjusts_logits(self) -> bool:
        repeats = self.repetition_penalty not in (None, 1)
        return bool(repeats or self.logit_bias or self.presence_penalty or self.frequency_penalty)

    @cached_property
    def fits_shortlist(self) -> bool:
        """Whether the likeliest few logits decide the outcome."""
        return not self.adjusts_logits and (self.greedy or 0 < (self.top_k or 0) <= SHORTLIST)

    @cached_property
    def _bias(self) -> tuple[Ids, Floats]:
        bias = self.logit_bias or {}
        return np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)

    def adjust(self, row: Floats, prompt: Sequence[int], generated: Sequence[int]) -> Floats:
        """Apply the bias and the penalties to a whole row of logits."""
        row = row.copy()
        if self.logit_bias:
            row[self._bias[0]] += self._bias[1]
        if penalty := self.repetition_penalty:
            seen = np.array([*prompt, *generated])
            row[seen] = np.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
        if generated and (self.presence_penalty or self.frequency_penalty):
            repeated, counts = np.unique(generated, return_counts=True)
            row[repeated] -= self.presence_penalty + self.frequency_penalty * counts
        return row

    def filter(self, ids: Ids, logits: Floats) -> tuple[Ids, Doubles]:
        """Apply temperature, top-k, top-p and min-p. Returns the ids left and their log-weights, the largest 0."""
        best = logits.argmax() if len(logits) else None
        if best is None or not np.isfinite(logits[best]):
            raise GlassGPTError("the model's logits are not finite; its weights are too large for float32")
        if self.greedy:
            return ids[best : best + 1], np.zeros(1)
        peak = float(logits[best])
        if self.top_k and self.top_k < len(ids):
            kept = logits >= np.partition(logits, -self.top_k)[-self.top_k]
            ids, logits = ids[kept], logits[kept]
        weights = (logits.astype(np.float64) - peak) / self.temperature
        if self.top_p is not None and self.top_p < 1:
            nucleus = find_nucleus(np.exp(weights), self.top_p)
            ids, weights = ids[nucleus], weights[nucleus]
        if self.min_p:
            kept = weights >= np.log(self.min_p) - ROUNDING
            ids, weights = ids[kept], weights[kept]
        return ids, weights

    def probabilities(self, row: Floats) -> Doubles:
        """The chance that each token is drawn from a whole row of logits."""
        ids, weights = self.filter(np.arange(len(row)), row)
        result = np.zeros(len(row))
        result[ids] = np.exp(weights)
        return result / result.sum()


RAW = Sampling(temperature=1, top_k=None)  # the model's own distribution
ROUNDING = 1e-7  # so that float32 logits do not tip a threshold that is met exactly


def find_nucleus(weights: Doubles, top_p: float) -> Ids:
    """The indices of the fewest likeliest tokens whose share reaches top_p."""
    total = weights.sum()
    # Tokens this unlikely cannot add up to the share left outside, so only the rest need sorting.
    likely = np.flatnonzero(weights >= min(1.0, total * (1 - top_p) / len(weights)))
    descending = np.sort(weights[likely])[::-1]
    count = min(int(np.searchsorted(descending.cumsum(), (top_p - ROUNDING) * total)) + 1, len(likely))
    above, tied = (likely[compare(weights[likely], descending[count - 1])] for compare in (np.greater, np.equal))
    return np.concatenate([above, tied[: count - len(above)]])


def gumbel_noise(ids: Ids, vocabulary: int, seed: int, position: int) -> Doubles:
    """Add this to log-weights, and the largest sum is a fair draw (the Gumbel-max rule).

    The noise depends only on (seed, position, id). So no draw depends on the batch, and a draft model draws the same
    token as the real one unless it is a near tie. Each id has a fixed random number and each step a random multiplier;
    their products, modulo 2⁶⁴, are uniform and as good as independent.
    """
    uniform = _random_bits(ids, vocabulary, seed, position) * ((1 - 2**-52) / 2**64)  # never 0 or 1
    return -np.log(-np.log(uniform))


def contenders(ids: Ids, weights: Doubles, vocabulary: int, seed: int, position: int) -> Ids:
    """The indices of the few that could beat the likeliest token: those close to it, and those with far more noise."""
    gap, best = 5.0, weights.argmax()
    needed = gumbel_noise(ids[best : best + 1], vocabulary, seed, position)[0] + gap
    lucky = int((math.exp(-math.exp(-needed)) - 1e-12) * 2**64)  # the bits that give that noise, less any rounding
    return np.flatnonzero((weights > weights[best] - gap) | (_random_bits(ids, vocabulary, seed, position) > lucky))


def _random_bits(ids: Ids, vocabulary: int, seed: int, position: int) -> NDArray[np.uint64]:
    bits = _token_numbers(vocabulary).take(ids)
    bits *= int.from_bytes(blake2b(b"%d %d" % (seed, position), digest_size=8).digest()) | 1
    return bits


@lru_cache(maxsize=8)
def _token_numbers(vocabulary: int) -> NDArray[np.uint64]:
    return np.frombuffer(shake_128(b"glassgpt").digest(8 * vocabulary), "<u8") | 1


def log_softmax(row: Floats) -> Doubles:
    shifted = row.astype(np.float64) - row.max()
    return shifted - np.log(np.exp(shifted).sum())


def likeliest(row: np.ndarray, count: int) -> list[int]:
    """The ids of the `count` largest values, largest first, and equal ones by id."""
    if count == 0:
        return []
    count = min(count, len(row))
    ids = np.flatnonzero(row >= np.partition(row, -count)[-count])
    return ids[np.argsort(-row[ids], kind="stable")][:count].tolist()
