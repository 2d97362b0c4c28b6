"""What a model computes on its way from a prompt to the logits. Shapes: L layers, H heads, T tokens, D width."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from glassgpt.backend import Floats, Ids, Trace
from glassgpt.checkpoint import Checkpoint
from glassgpt.config import ModelConfig
from glassgpt.decoding.sampling import likeliest, log_softmax
from glassgpt.decoding.scheduler import Scheduler
from glassgpt.errors import GlassGPTError, check_int, require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Head = tuple[int, int]  # (layer, head), both counted from 0

LENS_TOP = 5
LENS_LOGITS = 1 << 23  # how many exist at a time; all of gpt2's for a full context would take 2.7 GB


@dataclass(frozen=True)
class Lens:
    """The likeliest next tokens if the model stopped early: after the embeddings, then after each block."""

    ids: Ids  # [L + 1, T, top], likeliest first
    probabilities: Floats  # [L + 1, T, top]


class Inspection:
    """A traced prompt. The arrays that can be large are computed when first read."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        scheduler: Scheduler,
        ids: list[int],
        dropped: int = 0,
        off: Iterable[Head] = (),
        watch: Iterable[Head] = (),
    ) -> None:
        self.config, self.tokenizer = checkpoint.config, checkpoint.tokenizer
        self._checkpoint, self._scheduler = checkpoint, scheduler
        self.ids, self.dropped = ids, dropped
        self.tokens = [self.tokenizer.token_text(token) for token in ids]
        self.off, watch = check_heads(off, self.config), check_heads(watch, self.config)
        trace = self._trace(watch)
        self.hidden_states = trace.hidden_states  # [L + 1, T, D]: the input of the blocks, then each block's output
        self._watched = dict(zip(watch, trace.attention, strict=True))

    def __repr__(self) -> str:
        return f"Inspection({len(self.ids)} tokens, {self.config.n_layers} layers, {self.config.n_heads} heads)"

    @cached_property
    def token_embeddings(self) -> Floats:
        """[T, D]"""
        return self._checkpoint.array("tok_emb.weight")[self.ids]

    @cached_property
    def position_embeddings(self) -> Floats:
        """[T, D]"""
        return self._checkpoint.array("pos_emb.weight")[: len(self.ids)].copy()

    @cached_property
    def attention(self) -> Floats:
        """[L, H, T, T]: how much each token (row) takes from each earlier one (column). Rows add up to 1."""
        layers, heads, length = self.config.n_layers, self.config.n_heads, len(self.ids)
        return self._trace(all_heads(self.config)).attention.reshape(layers, heads, length, length)

    def attention_of(self, heads: Iterable[Head]) -> Floats:
        """[len(heads), T, T], without the memory that all heads would take."""
        heads = check_heads(heads, self.config)
        if heads and all(head in self._watched for head in heads):
            return np.stack([self._watched[head] for head in heads])
        return self._trace(heads).attention

    @cached_property
    def logits(self) -> Floats:
        """[T, V]"""
        return self.read_out(self.hidden_states[-1])

    @cached_property
    def lens(self) -> Lens:
        return self.lens_of(self.hidden_states)

    def lens_of(self, hidden: Floats, top: int = LENS_TOP) -> Lens:
        """The lens for any hidden states [..., D], such as the last position's: `hidden_states[:, -1]`."""
        top = min(check_int("top", top, 1), self.config.vocab_size)
        rows, step = self._rows(hidden), max(1, LENS_LOGITS // self.config.vocab_size)
        ids, probabilities = np.empty((len(rows), top), np.int64), np.empty((len(rows), top), np.float32)
        for start in range(0, len(rows), step):
            for i, logits in enumerate(self.read_out(rows[start : start + step]), start):
                ids[i] = likeliest(logits, top)
                probabilities[i] = np.exp(log_softmax(logits)[ids[i]])
        shape = (*np.shape(hidden)[:-1], top)
        return Lens(ids.reshape(shape), probabilities.reshape(shape))

    def read_out(self, hidden: Floats) -> Floats:
        """The logits [..., V] that the final norm and the head make of any hidden states [..., D]."""
        rows = self._rows(hidden)
        with self._scheduler.exclusive():
            logits = self._scheduler.backend.read_out(rows).array()
        if not np.isfinite(logits).all():
            raise GlassGPTError("the logits are not finite; the hidden states or the weights are too large for float32")
        return logits.reshape(*np.shape(hidden)[:-1], -1)

    def plot_attention(self, layer: int = 0, head: int | None = None) -> "Figure":
        """One head's attention or, without `head`, that of every head in the layer."""
        heads = check_heads(product([layer], range(self.config.n_heads) if head is None else [head]), self.config)
        return _plots().attention(self.tokens, heads, self.attention_of(heads))

    def plot_lens(self, last: int = 12) -> "Figure":
        """The likeliest next token after each layer, at the `last` positions."""
        last = check_int("last", last, 1, 100)
        lens = self.lens_of(self.hidden_states[:, -last:], 1)
        guesses = [[self.tokenizer.token_text(token) for token in row] for row in lens.ids[..., 0].tolist()]
        return _plots().lens(self.tokens[-last:], guesses, lens.probabilities[..., 0])

    def plot_next(self, top: int = 10) -> "Figure":
        """Bars for the likeliest next tokens."""
        best = self.lens_of(self.hidden_states[-1, -1], check_int("top", top, 1, 100))
        return _plots().bars([self.tokenizer.token_text(token) for token in best.ids.tolist()], best.probabilities)

    def _trace(self, watch: Sequence[Head]) -> Trace:
        with self._scheduler.exclusive() as slot:
            trace = self._scheduler.backend.trace(slot, self.ids, watch, self.off)
            if not self.off:  # the cache is then what reading the prompt leaves, so later calls need not read it again
                self._scheduler.slots.held[slot] = list(self.ids)
            return trace

    def _rows(self, hidden: Floats) -> Floats:
        """Kernels do no bounds checks, so every array of the caller's passes here."""
        array, width = np.ascontiguousarray(hidden, np.float32), self.config.emb_dim
        if array.shape[-1] != width or not array.size:
            raise GlassGPTError(f"hidden states must have the shape [..., {width}], not {list(array.shape)}")
        return array.reshape(-1, width)


def all_heads(config: ModelConfig) -> list[Head]:
    return list(product(range(config.n_layers), range(config.n_heads)))


def check_heads(heads: Any, config: ModelConfig) -> list[Head]:
    try:
        pairs = [(layer, head) for layer, head in heads]
    except (TypeError, ValueError):
        raise GlassGPTError("name heads as a list of (layer, head) pairs, such as [(0, 1), (5, 1)]") from None
    layers, count = config.n_layers, config.n_heads
    return [(check_int("layer", layer, 0, layers - 1), check_int("head", head, 0, count - 1)) for layer, head in pairs]


def _plots() -> ModuleType:
    require("matplotlib", "plot", "plotting")
    from glassgpt.inspection import plots

    return plots
