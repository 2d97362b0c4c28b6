"""What the decoding layer asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glassgpt.config import ModelConfig

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]

SHORTLIST = 64  # tokens that `Logits.shortlists` always holds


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


class Trace(NamedTuple):
    hidden_states: Floats  # [layers + 1, T, D]: the input of the blocks, then each block's output
    attention: Floats  # [watched heads, T, T]


class Logits(ABC):
    """Rows of logits that are not computed until asked for, so that they can be reduced where they are made."""

    @abstractmethod
    def select(self, rows: Sequence[int]) -> "Logits": ...

    @abstractmethod
    def array(self) -> Floats:
        """[rows, V]"""

    @abstractmethod
    def shortlists(self) -> list[tuple[Ids, Floats]]:
        """For each row, ids in rising order and their logits: at least the SHORTLIST likeliest, with their ties."""

    @abstractmethod
    def score(self, targets: Sequence[int], mask: Mask | None = None) -> TargetScores:
        """How each row rates its target, and the tokens of a [V] mask, without keeping a [rows, V] array."""


class Backend(ABC):
    """A model and its key-value cache. Callers validate all input and call from one thread at a time."""

    config: ModelConfig
    context: int  # the most positions that a slot may hold: the model's context, or less if the user capped it
    slots: int  # how many sequences the cache holds; at least 2
    step_tokens: int  # how many tokens one `forward` should read: enough to be efficient, few enough to be brief
    batch_invariant = False  # whether a row's logits are the same to the bit whatever else is in the call

    @abstractmethod
    def forward(self, segments: Sequence[Segment], first_layer: int = 0) -> Logits:
        """Read segments of distinct slots, and return their wanted rows in order.

        Blocks below `first_layer` are skipped, so a hook must set that layer's "residual".
        """

    def cache_bytes(self, length: int) -> int:
        """The memory that a slot takes once it has held `length` positions. 0 if it was all set aside at the start."""
        return 0

    def release(self, slot: int) -> None:  # noqa: B027
        """Forget a slot's positions, and give its memory back."""

    @abstractmethod
    def copy(self, source: int, target: int, length: int) -> None:
        """Give slot `target` the first `length` positions of slot `source`."""

    @abstractmethod
    def trace(
        self, slot: int, tokens: Sequence[int], watch: Sequence[tuple[int, int]], off: Sequence[tuple[int, int]]
    ) -> Trace:
        """Read tokens from position 0, recording the (layer, head) pairs in `watch` and zeroing those in `off`."""

    @abstractmethod
    def read_out(self, hidden: Floats) -> Logits:
        """Apply the final norm and the head to [rows, D] hidden states."""

    def drafter(self) -> "Backend | None":
        """A cheaper, approximate model that shares this one's cache, if one is worth having."""
        return None
