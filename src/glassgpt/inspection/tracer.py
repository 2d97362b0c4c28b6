"""Running a model with hooks that record what it computes."""

import math
import reprlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from glassgpt.backend import ATTENTION, Floats, Hook, site_shapes
from glassgpt.checkpoint import Checkpoint
from glassgpt.config import ModelConfig
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampling import READ_ONLY
from glassgpt.decoding.scheduler import Scheduler
from glassgpt.edits import Edits, LayerHead, check_place, layers_of, list_edits
from glassgpt.errors import GlassGPTError, check_int, warn
from glassgpt.memory import memory_limit


class EditedPrompt(NamedTuple):
    """A prompt as the model reads it."""

    ids: list[int]
    dropped: int
    edits: tuple[Hook, ...]


class Recording:
    """An array [layers, T, ...] that its hooks fill with one site's activations, of all heads or of one."""

    def __init__(
        self, config: ModelConfig, site: str, layers: Sequence[int], tokens: range, head: int | None = None
    ) -> None:
        shape = site_shapes(config)[site]
        self.array = _allocate(len(layers), len(tokens), *(shape if head is None else shape[1:]))
        self.hooks = [Hook(site, layer, partial(_copy, tokens, head, self.array[i])) for i, layer in enumerate(layers)]


def _allocate(*shape: int) -> Floats:
    """The system would grant an array that is too large, and then kill the process as it is filled."""
    if (size := 4 * math.prod(shape)) > memory_limit():
        sizes = f"{size / 1e9:,.1f} GB, and there are {memory_limit() / 1e9:,.1f}"
        raise GlassGPTError(f"the result would take {sizes}; ask for fewer layers or heads, or shorten the prompt")
    return np.zeros(shape, np.float32)


def _copy(tokens: range, head: int | None, out: Floats, start: int, activations: Floats) -> None:
    low, high = max(start, tokens.start), min(start + len(activations), tokens.stop)
    if low < high:
        rows = activations[low - start : high - start]
        out[low - tokens.start : high - tokens.start] = rows if head is None else rows[:, head]


class Place(NamedTuple):
    """Which activations a user asks for. None stands for all, and keeps its axis in the result."""

    site: str
    layer: int | None
    head: int | None
    position: int | None

    def check(self, config: ModelConfig, length: int) -> tuple[range, range]:
        """Return its layers and its positions in a prompt of `length` tokens."""
        check_place(self.site, 0 if self.layer is None else self.layer, self.head, config)
        layers = layers_of(self.site, config) if self.layer is None else range(self.layer, self.layer + 1)
        if self.position is None:
            return layers, range(length)
        position = check_position(self.position, length)
        return layers, range(position, position + 1)

    def recording(self, config: ModelConfig, length: int) -> Recording:
        return Recording(config, self.site, *self.check(config, length), self.head)

    def squeeze(self, array: Floats) -> Floats:
        return array[slice(None) if self.layer is None else 0, slice(None) if self.position is None else 0]


class AttentionRecording:
    """An array [len(heads), T, T] that its hooks fill with attention weights."""

    def __init__(self, heads: Sequence[LayerHead], length: int) -> None:
        self.array = _allocate(len(heads), length, length)
        by_layer: dict[int, dict[int, int]] = {}
        for place, (layer, head) in enumerate(heads):
            by_layer.setdefault(layer, {})[place] = head
        self.hooks = [Hook(ATTENTION, layer, partial(_copy_weights, at, self.array)) for layer, at in by_layer.items()]


def _copy_weights(heads: dict[int, int], out: Floats, start: int, weights: Floats) -> None:
    stop = start + len(weights)
    out[list(heads), start:stop, :stop] = weights[:, list(heads.values())].swapaxes(0, 1)


class Tracer:
    """Reads prompts as ordinary requests: in chunks, between other callers' steps, and erasing nobody's prefix."""

    def __init__(self, checkpoint: Checkpoint, scheduler: Scheduler, window: Callable[..., Any]) -> None:
        """`window` is `Model.window`."""
        checkpoint.require_stock("looking inside")
        self.checkpoint, self.scheduler, self._window = checkpoint, scheduler, window
        self.config, self.tokenizer = checkpoint.config, checkpoint.tokenizer

    def edited(self, prompt: Any, bos: bool = False, edits: Any = None) -> EditedPrompt:
        ids, dropped = self._window(prompt, bos)
        return EditedPrompt(ids, dropped, Edits.check(edits, self.config, len(ids), dropped=dropped).hooks(dropped))

    def read(self, jobs: Iterable[tuple[list[int], Sequence[Hook]]]) -> None:
        """Read sequences, each with its hooks, in shared batches."""
        # A request's last token is only ever a target, so each gets a stand-in.
        requests = (Request([*ids, 0], READ_ONLY, self.tokenizer, hooks=hooks) for ids, hooks in jobs)
        for _ in self.scheduler.run(requests):
            pass

    def activations(
        self,
        prompts: Iterable[Any],
        site: str,
        layer: int | None,
        head: int | None,
        bos: bool,
        edits: Any,
        position: int | None = None,
    ) -> list[Floats]:
        """The activations at one place for each of many prompts, without keeping anything else."""
        place, edits = Place(site, layer, head, position), list_edits(edits)
        edited = [self.edited(prompt, bos, edits) for prompt in prompts]
        if cut := [i for i, prompt in enumerate(edited) if prompt.dropped]:
            warn(f"prompts longer than the context lost their first tokens: those at {reprlib.repr(cut)}")
        recordings = [place.recording(self.config, len(one.ids)) for one in edited]
        self.read((one.ids, [*one.edits, *made.hooks]) for one, made in zip(edited, recordings, strict=True))
        return [place.squeeze(read_only(made.array)) for made in recordings]

    def read_out(self, hidden: Floats) -> Floats:
        """The logits [rows, V] of hidden states [rows, D]."""
        backend, step = self.scheduler.backend, self.scheduler.backend.step_tokens
        logits = np.empty((len(hidden), self.config.output_size), np.float32)

        def project(rows: slice) -> None:
            logits[rows] = backend.read_out(np.array(hidden[rows], np.float32, order="C")).array()

        for start in range(0, len(hidden), step):
            self.scheduler.between_steps(partial(project, slice(start, start + step)))
        return check_finite(logits)

    def name(self, output: int) -> str:
        """The token, or a classifier's label, that a logit stands for."""
        return self.config.labels[output] if self.config.labels else self.tokenizer.token_text(output)

    def contrast(self, answer: Any, minus: Any) -> list[tuple[int, int]]:
        """The logits that make up `answer` less `minus`, each with its sign."""
        plus = self._output("answer", answer), 1
        return [plus] if minus is None else [plus, (self._output("minus", minus), -1)]

    def describe(self, contrast: list[tuple[int, int]]) -> tuple[str, str | None]:
        answer, *minus = (self.name(output) for output, _ in contrast)
        return answer, minus[0] if minus else None

    def _output(self, argument: str, value: Any) -> int:
        if not isinstance(value, str):
            return check_int(f"{argument}, unless it is a string,", value, 0, self.config.output_size - 1)
        if labels := self.config.labels:
            if value not in labels:
                raise GlassGPTError(f"`{argument}` must be one of the labels {reprlib.repr(labels)}, not {value!r:.80}")
            return labels.index(value)
        ids = self.tokenizer.encode(value, follows=True)
        if len(ids) != 1:
            pieces = reprlib.repr([self.tokenizer.token_text(token) for token in ids])
            raise GlassGPTError(f"`{argument}` must be one token, and {reprlib.repr(value)} is {len(ids):,}: {pieces}")
        return check_int(f"the id of {argument}", ids[0], 0, self.config.output_size - 1)


def check_position(position: Any, length: int) -> int:
    return check_int("position", position, -length, length - 1) % length


def check_finite(results: Floats) -> Floats:
    if not np.isfinite(results).all():
        raise GlassGPTError("the results are not finite; the hidden states or the weights are too large for float32")
    return results


def read_only(array: np.ndarray) -> Any:
    """Results are kept and shared between views, so a change to one would silently change the others."""
    array.flags.writeable = False
    return array
