"""What a model computes on its way from one prompt to the logits."""

import math
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from glassgpt import display
from glassgpt.backend import Floats, Hook, Ids, site_shapes
from glassgpt.config import POSITION_TABLE, TOKEN_TABLE
from glassgpt.decoding.sampling import likeliest
from glassgpt.edits import LayerHead, check_heads, layers_of, list_edits, switch_off
from glassgpt.errors import GlassGPTError, check_int
from glassgpt.inspection.attribution import Attribution, attribute
from glassgpt.inspection.drawing import plots
from glassgpt.inspection.labels import lens_rows
from glassgpt.inspection.tracer import AttentionRecording, Place, Recording, Tracer, check_position, read_only

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LENS_TOP = 5
LENS_LOGITS = 1 << 23  # how many exist at a time; all of gpt2's for a full context would take 2.7 GB
KEPT_ACTIVATIONS = 1 << 24  # all the sites of 165 tokens of gpt2


@dataclass(frozen=True)
class Lens:
    """The likeliest next tokens if the model stopped early: after the embeddings, then after each block."""

    ids: Ids  # [L + 1, T, top], likeliest first
    probabilities: Floats  # [L + 1, T, top]


def top_probabilities(logits: Floats, count: int) -> tuple[list[int], Floats]:
    """The likeliest ids of a row, and their probabilities. In float64 this would take longer than the head itself."""
    ids = likeliest(logits, count)
    odds = np.exp(logits - logits[ids[0]])
    return ids, odds[ids] / odds.sum()


class Inspection:
    """A prompt, and what the model makes of it. Each array is computed when it is first read, and is read-only."""

    def __init__(
        self, tracer: Tracer, prompt: Any, off: Iterable[LayerHead] = (), edits: Any = None, bos: bool = False
    ) -> None:
        self.config, self.tokenizer = tracer.config, tracer.tokenizer
        self.off = check_heads(off, self.config)
        self._tracer = tracer
        self._prompt = tracer.edited(prompt, bos, [*list_edits(edits), *switch_off(self.off, self.config)])
        self.ids, self.dropped = list(self._prompt.ids), self._prompt.dropped
        self.tokens = [self.tokenizer.token_text(token) for token in self.ids]
        self._kept: dict[str, Floats] = {}  # a site's activations at every layer

    def __repr__(self) -> str:
        return f"Inspection({len(self.ids)} tokens, {self.config.n_layers} layers, {self.config.n_heads} heads)"

    def _repr_html_(self) -> str:
        tokens, guesses, probabilities = self._guesses(12)
        caption = "The likeliest next token after each layer, in a stronger colour where it is likelier."
        if len(tokens) < len(self.tokens):
            caption += f" These are the last {len(tokens)} of {len(self.tokens):,} tokens."
        return display.heat_map(probabilities, lens_rows(len(guesses)), tokens, caption, cells=guesses, reach=1)

    @cached_property
    def token_embeddings(self) -> Floats:
        """[T, D]"""
        return read_only(self._tracer.checkpoint.array(TOKEN_TABLE)[self.ids])

    @cached_property
    def position_embeddings(self) -> Floats:
        """[T, D]. Rotary positions add nothing here, so theirs are zeros."""
        if self.config.positions != "learned":
            return read_only(np.zeros((len(self.ids), self.config.emb_dim), np.float32))
        return read_only(self._tracer.checkpoint.array(POSITION_TABLE)[: len(self.ids)].copy())

    @property
    def hidden_states(self) -> Floats:
        """[L + 1, T, D]: the input of the blocks, then each block's output."""
        if "residual" not in self._kept:
            self._read(keep=["residual"])
        return self._kept["residual"]

    def activation(
        self, site: str, layer: int | None = None, head: int | None = None, position: int | None = None
    ) -> Floats:
        """[layers, T, width] or [layers, T, heads, head_dim], without the axis of each index that is given."""
        place = Place(site, layer, head, position)
        layers, tokens = place.check(self.config, len(self.ids))
        sites = list(site_shapes(self.config))
        if site not in self._kept and self._fits(sites):
            self._read(keep=sites)
        if site in self._kept:
            array = self._kept[site][layers.start : layers.stop, tokens.start : tokens.stop]
            return place.squeeze(array if head is None else array[:, :, head])
        recording = place.recording(self.config, len(self.ids))
        self._read(recording.hooks)
        return place.squeeze(read_only(recording.array))

    @cached_property
    def attention(self) -> Floats:
        """[L, H, T, T]: how much each token (row) takes from each earlier one (column). Rows add up to 1."""
        layers, heads, length = self.config.n_layers, self.config.n_heads, len(self.ids)
        return self.attention_of(product(range(layers), range(heads))).reshape(layers, heads, length, length)

    def attention_of(self, heads: Iterable[LayerHead]) -> Floats:
        """[len(heads), T, T], without the memory that all heads would take."""
        recording = AttentionRecording(check_heads(heads, self.config), len(self.ids))
        if recording.hooks:
            self._read(recording.hooks, keep=["residual"] if self._fits(["residual"]) else [])
        return read_only(recording.array)

    @cached_property
    def logits(self) -> Floats:
        """[T, V]"""
        return read_only(self.read_out(self.hidden_states[-1]))

    def attribution(self, answer: str | int, minus: str | int | None = None, position: int = -1) -> Attribution:
        """Split the logit of `answer` after `position`, less that of `minus`, into parts that add up to it."""
        position = check_position(position, len(self.ids))
        return attribute(self._tracer, self._prompt, position, self._tracer.contrast(answer, minus))

    @cached_property
    def lens(self) -> Lens:
        return self.lens_of(self.hidden_states)

    def lens_of(self, hidden: Floats, top: int = LENS_TOP) -> Lens:
        """The lens for any hidden states [..., D], such as the last position's: `hidden_states[:, -1]`."""
        top = min(check_int("top", top, 1), self.config.output_size)
        rows, step = self._rows(hidden), max(1, LENS_LOGITS // self.config.output_size)
        ids, probabilities = np.empty((len(rows), top), np.int64), np.empty((len(rows), top), np.float32)
        for start in range(0, len(rows), step):
            for i, logits in enumerate(self.read_out(rows[start : start + step]), start):
                ids[i], probabilities[i] = top_probabilities(logits, top)
        shape = (*np.shape(hidden)[:-1], top)
        return Lens(read_only(ids.reshape(shape)), read_only(probabilities.reshape(shape)))

    def read_out(self, hidden: Floats) -> Floats:
        """The logits [..., V] that the final norm and the head make of any hidden states [..., D]."""
        return self._tracer.read_out(self._rows(hidden)).reshape(*np.shape(hidden)[:-1], -1)

    def plot_attention(self, layer: int = 0, head: int | None = None) -> "Figure":
        """One head's attention or, without `head`, that of every head in the layer."""
        heads = check_heads(product([layer], range(self.config.n_heads) if head is None else [head]), self.config)
        return plots().attention(self.tokens, heads, self.attention_of(heads))

    def plot_lens(self, last: int = 12) -> "Figure":
        """The likeliest next token after each layer, at the `last` positions."""
        return plots().lens(*self._guesses(check_int("last", last, 1, 100)))

    def plot_next(self, top: int = 10) -> "Figure":
        """Bars for the likeliest next tokens."""
        best = self.lens_of(self.hidden_states[-1, -1], check_int("top", top, 1, 100))
        return plots().bars([self._tracer.name(token) for token in best.ids.tolist()], best.probabilities)

    def _guesses(self, last: int) -> tuple[list[str], list[list[str]], Floats]:
        """The last tokens, and each layer's likeliest token after them with its probability."""
        lens = self.lens_of(self.hidden_states[:, -last:], 1)
        guesses = [[self._tracer.name(output) for output in row] for row in lens.ids[..., 0].tolist()]
        return self.tokens[-last:], guesses, lens.probabilities[..., 0]

    def _fits(self, sites: Sequence[str]) -> bool:
        """Whether these sites are small enough to keep unasked, which saves a pass if they are asked for later."""
        widths = sum(math.prod(site_shapes(self.config)[site]) for site in sites)
        return self.config.n_layers * len(self.ids) * widths <= KEPT_ACTIVATIONS

    def _read(self, hooks: Sequence[Hook] = (), keep: Sequence[str] = ()) -> None:
        """Run the prompt with `hooks`, and record on the way whichever sites in `keep` are still missing."""
        config, tokens = self.config, range(len(self.ids))
        missing = [site for site in keep if site not in self._kept]
        made = {site: Recording(config, site, layers_of(site, config), tokens) for site in missing}
        keeping = [hook for recording in made.values() for hook in recording.hooks]
        self._tracer.read([(self._prompt.ids, [*self._prompt.edits, *hooks, *keeping])])
        self._kept |= {site: read_only(recording.array) for site, recording in made.items()}

    def _rows(self, hidden: Any) -> Floats:
        """Kernels do no bounds checks, so every array of the caller's passes here."""
        if hasattr(hidden, "detach"):  # a tensor, of any type and on any device
            hidden = hidden.detach().cpu().float()
        try:
            array, width = np.ascontiguousarray(hidden, np.float32), self.config.emb_dim
        except (TypeError, ValueError):
            raise GlassGPTError(f"hidden states must be an array of numbers, not {reprlib.repr(hidden)}") from None
        if array.shape[-1] != width or not array.size:
            raise GlassGPTError(f"hidden states must have the shape [..., {width}], not {list(array.shape)}")
        return array.reshape(-1, width)
