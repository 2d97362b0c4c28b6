"""The settings of a generation, and the distribution that they make of a row of logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from glassgpt.backend import Filters, Floats, Ids
from glassgpt.decoding.schemas import write_grammar
from glassgpt.errors import GlassGPTError, check_int, check_number
from glassgpt.flags import Flag

Doubles = NDArray[np.float64]
Options = tuple[Ids, Doubles]  # the ids that the settings leave, and their log-weights

MAX_STOPS, MAX_STOP_LENGTH = 256, 1024


@dataclass(frozen=True)
class Sampling:
    """The one declaration of the settings: `generate`'s arguments, the flags and the server's fields come from it."""

    max_tokens: Annotated[int, Flag("The most tokens to write.")] = 64
    temperature: Annotated[float, Flag("Higher is more varied; 0 is greedy.")] = 0.8
    top_k: Annotated[int | None, Flag("Draw from this many likeliest tokens; 0 is off.")] = 50
    top_p: Annotated[float | None, Flag("Draw from the fewest tokens that hold this share of the probability.")] = None
    min_p: Annotated[float | None, Flag("Drop tokens under this fraction of the best one's chance.")] = None
    repetition_penalty: Annotated[float | None, Flag("Above 1 discourages tokens already seen.")] = None
    seed: Annotated[int | None, Flag("Fix the random draws, so that the same text comes again.")] = None
    stop: Annotated[str | Sequence[str] | None, Flag("End before this string. May be repeated.", list[str] | None)] = (
        None
    )
    ignore_eos: Annotated[bool, Flag("Go on past end-of-text.")] = False
    presence_penalty: Annotated[float, Flag("Subtracted from the logit of each token already written.")] = 0.0
    frequency_penalty: Annotated[float, Flag("Subtracted from a token's logit for each time that it was written.")] = (
        0.0
    )
    logit_bias: Mapping[int, float] | None = None  # added to the logits of these ids
    schema: Mapping[str, Any] | str | type | None = None  # write JSON that fits this JSON schema or pydantic class
    regex: Annotated[str | None, Flag("Write only text that matches this regular expression.")] = None

    grammar = ""  # not a setting: `schema` or `regex`, in llguidance's notation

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
        if not isinstance(self.logit_bias, Mapping | None):
            raise GlassGPTError("`logit_bias` must map token ids to numbers")
        for token, bias in (self.logit_bias or {}).items():
            check_int("a token id", token, 0)
            check_number("a logit_bias", bias, -10_000, 10_000)
        if len(self.stops) > MAX_STOPS:
            raise GlassGPTError(f"there may be {MAX_STOPS} stop strings, not {len(self.stops):,}")
        if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stops):
            raise GlassGPTError(f"each stop must be a string of 1 to {MAX_STOP_LENGTH:,} characters")
        if self.schema is not None or self.regex is not None:
            if self.stops or self.ignore_eos:
                raise GlassGPTError("`schema` or `regex` decides where the text ends; drop `stop` and `ignore_eos`")
            object.__setattr__(self, "grammar", write_grammar(self.schema, self.regex))

    @property
    def stops(self) -> tuple[str, ...]:
        if self.stop is None:
            return ()
        return tuple(self.stop) if isinstance(self.stop, list | tuple | set) else (self.stop,)  # type: ignore[return-value]

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-12

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty)

    def filter(self, ids: Ids, logits: Floats, unlisted: Doubles | None = None) -> Options:
        """Apply temperature, top-k, top-p and min-p. Returns the ids left and their log-weights, the largest 0.

        unlisted: a `Shortlist`'s, if top-p is the only filter and there are more tokens than these.
        """
        best = logits.argmax() if len(logits) else None
        if best is None or not np.isfinite(logits[best]):
            raise GlassGPTError("the model's logits are not finite; its weights, or an edit, are too large for float32")
        if self.greedy:
            return ids[best : best + 1], np.zeros(1)
        peak = float(logits[best])
        if self.top_k and self.top_k < len(ids):
            kept = logits >= np.partition(logits, -self.top_k)[-self.top_k]
            ids, logits = ids[kept], logits[kept]
        weights = (logits.astype(np.float64) - peak) / self.temperature
        if self.top_p is not None and self.top_p < 1:
            if unlisted is None:
                nucleus = find_nucleus(np.exp(weights), self.top_p)
            else:
                nucleus = listed_nucleus(np.exp(weights), unlisted, self.top_p)
            ids, weights = ids[nucleus], weights[nucleus]
        if self.min_p:
            kept = weights >= np.log(self.min_p) - ROUNDING
            ids, weights = ids[kept], weights[kept]
        return ids, weights

    def filters(self, vocabulary: int) -> Filters:
        """The settings of `filter`, for a back end that draws by itself."""
        if self.greedy:
            return Filters(0, 1, 2, 0)
        top_p = 2.0  # which keeps everything, however the shares are rounded
        if self.top_p is not None and self.top_p < 1:
            top_p = max(0, self.top_p - ROUNDING)
        top_k = min(self.top_k or vocabulary, vocabulary)
        return Filters(self.temperature, top_k, top_p, (self.min_p or 0) * (1 - ROUNDING))

    def probabilities(self, row: Floats) -> Doubles:
        """The chance that each token is drawn from a whole row of logits."""
        ids, weights = self.filter(np.arange(len(row)), row)
        result = np.zeros(len(row))
        result[ids] = np.exp(weights)
        return result / result.sum()


RAW = Sampling(temperature=1, top_k=None)  # the model's own distribution
READ_ONLY = Sampling(max_tokens=0)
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


def listed_nucleus(weights: Doubles, unlisted: Doubles, top_p: float) -> Ids:
    """Those of a shortlist's tokens that `find_nucleus` would find in the whole row."""
    order = np.argsort(-weights, kind="stable")
    descending = weights[order]
    reached = descending.cumsum()
    likelier = reached - descending + unlisted[1:][order]
    return order[likelier < (top_p - ROUNDING) * (reached[-1] + unlisted[0])]


def log_softmax(row: Floats) -> Doubles:
    shifted = row.astype(np.float64) - row.max()
    return shifted - np.log(np.exp(shifted).sum())


def likeliest(row: np.ndarray, count: int) -> list[int]:
    """The ids of the `count` largest values, largest first, and equal ones by id."""
    if count == 0:
        return []
    if count == 1:
        return [int(row.argmax())]
    count = min(count, len(row))
    ids = np.flatnonzero(row >= np.partition(row, -count)[-count])
    return ids[np.argsort(-row[ids], kind="stable")][:count].tolist()
