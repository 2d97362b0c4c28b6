"""Activation patching: run one prompt again and again, each time with one activation taken from another.

A patch changes nothing below its layer or before its position. So a patched run starts there, from the target's
recorded residual stream and cached keys and values, and the runs of one layer share batches.
"""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from glassgpt import display
from glassgpt.backend import Floats, Hook, Segment
from glassgpt.decoding.sampling import Doubles
from glassgpt.decoding.slots import shared_length
from glassgpt.edits import as_plain, check_site, layers_of, list_edits
from glassgpt.errors import GlassGPTError, check_int
from glassgpt.inspection.drawing import plots
from glassgpt.inspection.labels import logit_of
from glassgpt.inspection.tracer import EditedPrompt, Recording, Tracer, check_finite, read_only

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_RUNS = 32  # in one batch


@dataclass(frozen=True, eq=False)
class Sweep:
    """Each number is the answer's logit, less the other's, at the last position. For many pairs, it is their mean."""

    site: str
    effects: Doubles = field(repr=False)  # [layers, T], or [layers, heads] for a site that has heads
    source: float  # of the source prompt
    target: float  # of the target prompt, with nothing patched
    layers: list[int] = field(repr=False)
    tokens: list[str] | None = field(repr=False)  # the first target's, or None if the columns are heads
    answer: str | None  # None if the pairs have different answers
    minus: str | None

    @property
    def columns(self) -> list[str]:
        return self.tokens or [str(head) for head in range(self.effects.shape[1])]

    def plot(self) -> "Figure":
        """A map of how far each patch moves the target's number."""
        title = f"Patching {self.site}: the change in {logit_of(self.answer, self.minus)}\n{self._ends()}"
        axis = "position" if self.tokens else "head"
        return plots().signed_map(self.effects - self.target, self.layers, self.columns, axis, title)

    def _repr_html_(self) -> str:
        caption = f"Patching {self.site}: {logit_of(self.answer, self.minus)}. {self._ends()}"
        rows = [f"layer {layer}" for layer in self.layers]
        return display.heat_map(self.effects, rows, self.columns, caption, middle=self.target)

    def _ends(self) -> str:
        return f"The target gives {self.target:.2f} and the source {self.source:.2f}."


class Pair(NamedTuple):
    source: EditedPrompt
    target: EditedPrompt
    contrast: list[tuple[int, int]]


def patch(
    tracer: Tracer,
    source: Any,
    target: Any,
    answer: Any,
    minus: Any,
    site: str,
    layers: Iterable[int] | None,
    bos: bool,
    edits: Any,
) -> Sweep:
    has_heads = len(check_site(site, tracer.config)) == 2
    swept = _check_layers(layers, site, tracer)
    pairs = _check_pairs(tracer, source, target, answer, minus, bos, edits)
    if not has_heads and len(lengths := sorted({len(pair.target.ids) for pair in pairs})) > 1:
        raise GlassGPTError(
            f"a mean over positions needs pairs of one length, and these have {reprlib.repr(lengths)} tokens; "
            "sweep each length apart"
        )
    results = []
    for pair in pairs:
        sweeper = Sweeper(tracer, pair, site, swept)
        results.append(tracer.scheduler.borrow(sweeper.run, len(pair.target.ids), least=2, most=1 + MOST_RUNS))
    effects, of_source, of_target = (np.mean(values, axis=0) for values in zip(*results, strict=True))
    tokens = None if has_heads else [tracer.tokenizer.token_text(token) for token in pairs[0].target.ids]
    names = {tracer.describe(pair.contrast) for pair in pairs}
    named = names.pop() if len(names) == 1 else (None, None)
    return Sweep(site, read_only(effects), float(of_source), float(of_target), swept, tokens, *named)


class Run(NamedTuple):
    """A reading of the target from `start` on, that fills one cell of the effects."""

    column: int
    start: int
    patch: Hook


class Sweeper:
    """One pair's sweep, in scratch slots: the first keeps the plain target, and each of the others takes one run."""

    def __init__(self, tracer: Tracer, pair: Pair, site: str, layers: list[int]) -> None:
        self.config, self.scheduler, self.backend = tracer.config, tracer.scheduler, tracer.scheduler.backend
        self.pair, self.site, self.layers = pair, site, layers
        self.ids = pair.target.ids
        self._held: dict[int, int] = {}  # how many of the plain target's positions each other slot has

    def run(self, slots: list[int]) -> tuple[Doubles, float, float]:
        """The effects, and the numbers of the source and of the plain target."""
        source, target, tokens = self.pair.source, self.pair.target, range(len(self.ids))
        theirs, ours = (Recording(self.config, self.site, self.layers, tokens) for _ in range(2))
        first_layers = [min(layer, self.config.n_layers - 1) for layer in self.layers]
        inputs = Recording(self.config, "residual", first_layers, tokens)  # before the edits, which each run repeats
        [of_target] = self._measure([Segment(slots[0], 0, target.ids, 1, [*inputs.hooks, *target.edits, *ours.hooks])])
        # Up to the prompts' first difference there is nothing to read again, and nothing to patch.
        alike = shared_length(source.ids[:-1], target.ids)
        theirs.array[:, :alike] = ours.array[:, :alike]
        rest = Segment(slots[1], alike, source.ids[alike:], 1, [*source.edits, *theirs.hooks])
        [of_source] = self._branch(slots[0], [rest])
        differs = (theirs.array != ours.array).any(axis=-1)  # [layers, T] or [layers, T, heads]
        effects = np.full((len(self.layers), differs.shape[-1]), of_target)
        for i, (layer, first_layer) in enumerate(zip(self.layers, first_layers, strict=True)):
            resume = Hook("residual", first_layer, partial(_set, inputs.array[i], slice(None)))
            hooks = [resume, *(hook for hook in target.edits if hook.layer >= first_layer)]
            for batch in self._batches(self._runs(layer, theirs.array[i], differs[i]), len(slots) - 1):
                segments = [
                    Segment(slot, run.start, self.ids[run.start :], 1, [*hooks, run.patch])
                    for slot, run in zip(slots[1:], batch, strict=False)
                ]
                effects[i, [run.column for run in batch]] = self._branch(slots[0], segments, first_layer)
        return effects, of_source, of_target

    def _runs(self, layer: int, values: Floats, differs: np.ndarray) -> Iterator[Run]:
        if differs.ndim == 1:
            for position in np.flatnonzero(differs).tolist():
                yield Run(position, position, Hook(self.site, layer, partial(_set_token, values, position)))
        else:
            for head in np.flatnonzero(differs.any(axis=0)).tolist():
                yield Run(head, int(differs[:, head].argmax()), Hook(self.site, layer, partial(_set, values, head)))

    def _batches(self, runs: Iterator[Run], most: int) -> Iterator[list[Run]]:
        """As many runs at a time as there are slots for, and as make a step that others need not wait long for."""
        batch, tokens = list[Run](), 0
        for run in runs:
            length = len(self.ids) - run.start
            if batch and (len(batch) == most or tokens + length > self.backend.step_tokens):
                yield batch
                batch, tokens = [], 0
            batch.append(run)
            tokens += length
        if batch:
            yield batch

    def _branch(self, plain: int, segments: list[Segment], first_layer: int = 0) -> list[float]:
        """Measure segments that go on from the plain target's first positions."""
        for slot, start, *_ in segments:
            if self._held.get(slot, 0) < start:
                self.scheduler.between_steps(partial(self.backend.copy, plain, slot, start))
            self._held[slot] = start
        return self._measure(segments, first_layer)

    def _measure(self, segments: list[Segment], first_layer: int = 0) -> list[float]:
        """The answer's logit less the other's, at the end of each segment. Only a lone one may exceed a step."""
        outputs, signs = zip(*self.pair.contrast, strict=True)
        step = self.backend.step_tokens
        while len(segments[0].tokens) > step:
            [long] = segments
            self._forward([long._replace(tokens=long.tokens[:step], rows=0)], first_layer)
            segments = [long._replace(start=long.start + step, tokens=long.tokens[step:])]
        logits = check_finite(self._forward(segments, first_layer)[:, outputs])
        return (logits.astype(np.float64) @ signs).tolist()

    def _forward(self, segments: Sequence[Segment], first_layer: int) -> Floats:
        return self.scheduler.between_steps(lambda: self.backend.forward(segments, first_layer).array())


def _set(values: Floats, part: int | slice, start: int, activations: Floats) -> None:
    """Set one head, or a slice of the channels, at every position."""
    activations[:, part] = values[start : start + len(activations), part]


def _set_token(values: Floats, position: int, start: int, activations: Floats) -> None:
    if start <= position < start + len(activations):
        activations[position - start] = values[position]


def _check_layers(layers: Any, site: str, tracer: Tracer) -> list[int]:
    if layers is None:
        return list(range(tracer.config.n_layers))
    layers = as_plain(layers)
    listed = list(layers) if isinstance(layers, Iterable) else [layers]
    if not listed:
        raise GlassGPTError("`layers` is empty; leave it out to sweep them all")
    return [check_int("a layer", layer, 0, layers_of(site, tracer.config)[-1]) for layer in listed]


def _prompts(given: Any) -> Sequence[Any]:
    """One string, one list of ids or one conversation becomes a list of one."""
    given = as_plain(given)
    is_many = isinstance(given, list | tuple) and not (given and isinstance(given[0], Integral | Mapping))
    return given if is_many else [given]


def _for_each(count: int, given: Any) -> Sequence[Any]:
    given = as_plain(given)
    return given if isinstance(given, list | tuple) else [given] * count


def _check_pairs(
    tracer: Tracer, source: Any, target: Any, answer: Any, minus: Any, bos: bool, edits: Any
) -> list[Pair]:
    sources, targets = _prompts(source), _prompts(target)
    if not targets:
        raise GlassGPTError("`target` holds no prompts")
    count, edits = len(targets), list_edits(edits)
    answers, others = _for_each(count, answer), _for_each(count, minus)
    for name, values in {"source": sources, "answer": answers, "minus": others}.items():
        if len(values) != count:
            raise GlassGPTError(f"`{name}` has {len(values):,} entries and `target` {count:,}; give one for each pair")
    pairs = []
    for i, (theirs, ours, *wanted) in enumerate(zip(sources, targets, answers, others, strict=True)):
        pair = Pair(tracer.edited(theirs, bos, edits), tracer.edited(ours, bos, edits), tracer.contrast(*wanted))
        where = f" of pair {i}" if count > 1 else ""
        if cut := pair.source.dropped or pair.target.dropped:
            raise GlassGPTError(f"a prompt{where} is {cut:,} tokens longer than the context; shorten it")
        if len(pair.source.ids) != len(pair.target.ids):
            raise GlassGPTError(
                f"the source{where} has {len(pair.source.ids):,} tokens and the target {len(pair.target.ids):,}; "
                "a patch goes from a position to the same one, so they need as many"
            )
        pairs.append(pair)
    return pairs
