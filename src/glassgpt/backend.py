"""What the decoding layer asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from hashlib import shake_128
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glassgpt.config import ModelConfig

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]

SHORTLIST = 64  # tokens that `Logits.shortlists` always holds
LUCK = 48  # see `Wish`


def site_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The places in a block where a token's activation can be read or changed, in order, and its shape at each."""
    width, heads, kv_heads = (config.emb_dim,), (config.n_heads, config.head_dim), (config.n_kv_heads, config.head_dim)
    return {
        "residual": width,  # the block's input; at layer n_layers, the last block's output
        "queries": heads,  # as they leave their linear layers, before any norm or rotation
        "keys": kv_heads,
        "values": kv_heads,
        "heads": heads,  # each head's mixed values
        "attention_output": width,
        "neurons": (config.hidden_dim,),  # what the feed-forward layer's last matrix reads
        "feed_forward_output": width,
    }


ATTENTION = "attention"  # one more site, which can only be read: the weights [n_heads, start + len(tokens)]


class Hook(NamedTuple):
    """Reads or changes an activation in the middle of a forward pass."""

    site: str
    layer: int
    # Takes the position of a segment's first token and its activations [tokens, *shape]. It may change them in
    # place, and must copy what it wants to keep.
    function: Callable[[int, Floats], None]


class Segment(NamedTuple):
    """Tokens to read into a cache slot. The caller owns the lengths: to undo or reuse, pass a smaller start."""

    slot: int
    start: int  # the position of the first token; the slot must hold everything before it
    tokens: Sequence[int]  # at least one
    rows: int  # how many of the last tokens need logits
    hooks: Sequence[Hook] = ()  # those at one site run in this order


class TargetScores(NamedTuple):
    """One value for each row of logits."""

    logprobs: NDArray[np.float64]
    ranks: Ids  # 1 is the likeliest
    entropies: NDArray[np.float64]  # in nats
    marked: NDArray[np.float64]  # the log of the total probability of the tokens in the mask; NaN without one


class Wish(NamedTuple):
    """What a shortlist must hold beside the SHORTLIST likeliest tokens and their ties.

    With a temperature, that is each token whose uniform number, `token_numbers[id] × key / 2⁶⁴` modulo 1, lies within
    LUCK times its probability of 1. They number about LUCK, and miss a draw's winner with a chance of e^-LUCK.
    """

    named: Sequence[int] | Ids = ()  # distinct tokens whose logits are to change: listed, and left out of all the rest
    temperature: float = 0.0
    key: int = 0
    weigh: bool = False  # whether to fill in `Shortlist.unlisted`


class Shortlist(NamedTuple):
    ids: Ids  # in rising order
    logits: Floats
    # The weight of all unlisted tokens, then of those above each id. At the temperature, the likeliest weighs 1.
    unlisted: NDArray[np.float64] | None = None


class Filters(NamedTuple):
    """The sampling settings that a back end may apply by itself, in this order."""

    temperature: float  # 0 is greedy
    top_k: int  # from 1 to the vocabulary's size
    top_p: float  # keeps each token if those before it hold no more than this share
    min_p: float


class Samples(NamedTuple):
    """What a model predicts, on average, after the last one or two tokens in text that it wrote unprompted."""

    keys: NDArray[np.int32]  # [n, 2]; the first is -1 in a key of one token
    ids: NDArray[np.int32]  # [n, some]: the likeliest next tokens
    logits: Floats


@lru_cache(maxsize=8)
def token_numbers(vocabulary: int) -> NDArray[np.uint64]:
    """A fixed, odd, random number for each id, whatever the vocabulary's size."""
    return np.frombuffer(shake_128(b"glassgpt").digest(8 * vocabulary), "<u8") | 1


class Logits(ABC):
    """Rows of logits that are not computed until asked for, so that they can be reduced where they are made."""

    @abstractmethod
    def select(self, rows: Sequence[int]) -> "Logits": ...

    @abstractmethod
    def array(self) -> Floats:
        """[rows, V]"""

    @abstractmethod
    def shortlists(self, wishes: Sequence[Wish]) -> list[Shortlist]:
        """For each row, at least the tokens that its wish asks for. The whole row, without `unlisted`, will do."""

    @abstractmethod
    def score(self, targets: Sequence[int], mask: Mask | None = None) -> TargetScores:
        """How each row rates its target, and the tokens of a [V] mask, without keeping a [rows, V] array."""


class Backend(ABC):
    """A model and its key-value cache. Callers validate all input and call from one thread at a time."""

    config: ModelConfig
    context: int  # the most positions that a slot may hold: the model's context, or less if the user capped it
    slots: int  # how many sequences the cache holds; at least 2
    step_tokens: int  # how many tokens one `forward` should read: enough to be efficient, few enough to be brief
    weight_bytes = 0  # the memory that the weights take, or will with a draft model
    cache_budget: int | None = None  # in bytes, where the cache is not in the process's own memory
    batch_invariant = False  # whether a row's logits are the same to the bit whatever else is in the call
    patience: int | None = None  # decoding steps after which a draft model is worth making, if one is yet to be made
    most_steps = 1  # that `write` may take; 1 if the back end leaves all drawing to the sampler

    @abstractmethod
    def forward(self, segments: Sequence[Segment], first_layer: int = 0) -> Logits:
        """Read segments of distinct slots, and return their wanted rows in order.

        Blocks below `first_layer` are skipped, so a hook must set that layer's "residual".
        """

    def write(
        self, segments: Sequence[Segment], filters: Sequence[Filters], keys: Callable[[], list[int]], steps: int
    ) -> Iterator[list[int | None]]:
        """Read segments of one token each, draw their next tokens, read those, and so on. Yields each step's tokens.

        keys: gives each sequence's `Wish.key` for the next draw. A token is None if only the sampler can settle it.
        """
        raise NotImplementedError

    def cache_bytes(self, length: int) -> int:
        """The memory that a slot takes once it has held `length` positions. 0 if it was all set aside at the start."""
        return 0

    def release(self, slot: int) -> None:  # noqa: B027
        """Forget a slot's positions, and give its memory back."""

    @abstractmethod
    def copy(self, source: int, target: int, length: int) -> None:
        """Give slot `target` the first `length` positions of slot `source`."""

    @abstractmethod
    def read_out(self, hidden: Floats) -> Logits:
        """Apply the final norm and the head to [rows, D] hidden states."""

    def calibrate(self) -> None:  # noqa: B027
        """Make the draft model, or find it made. That may take many seconds, during which other threads may step."""

    def samples(self) -> Samples | None:
        """A table to guess from, if calibration made one."""
        return None

    def drafter(self) -> "Backend | None":
        """A cheaper, approximate model that reads on from this one's slots, once there is one."""
        return None
