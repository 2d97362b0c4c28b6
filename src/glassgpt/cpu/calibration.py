"""Watching a model read its own text: what its matrices are given, to fit its int8 copy to, and what it predicts."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glassgpt.backend import Floats, Samples, Segment, Shortlist, Wish
from glassgpt.checkpoint import Checkpoint
from glassgpt.cpu.engine import Engine
from glassgpt.cpu.logits import OutputLayer
from glassgpt.cpu.weights import SAMPLE_WIDTH

EVERY = 8  # one row in this many is kept as an example
HEAD_ROWS = 48  # at a time
TEXT, FIRST_TOKENS = 256, 16  # tokens read at a time; how many are also read alone, at position 0


class Statistics(NamedTuple):
    """Of each input channel of a matrix."""

    mean: Floats
    deviation: Floats
    first_mean: Floats  # at position 0
    examples: NDArray[np.float16]  # some of the rows themselves, less the mean, in deviations


Place = tuple[str, int]  # a matrix's role and layer


class Calibration(NamedTuple):
    statistics: dict[Place, Statistics]
    samples: Samples


def as_language_model(checkpoint: Checkpoint) -> Checkpoint:
    """A classifier cannot write a sample, but its blocks can, with the token table for a head."""
    if not checkpoint.config.labels:
        return checkpoint
    config = replace(checkpoint.config, labels=(), tie_weights=True, head_bias=False)
    tensors = {name: checkpoint.tensors[name] for name in config.tensor_shapes()}
    return replace(checkpoint, config=config, tensors=tensors, stamp=None)


def read_sample(engine: Engine, sample: list[int]) -> Calibration:
    predictions: list[Shortlist] = []
    first = [Segment(slot, 0, [token], 1) for slot, token in enumerate(sample[:FIRST_TOKENS])]
    first_means = {place: inputs.mean(axis=0) for place, inputs in _matrix_inputs(engine, first, [])}
    for segment in first:
        engine.cache.release(segment.slot)

    sums: dict[Place, np.ndarray] = {}
    examples: dict[Place, list[Floats]] = defaultdict(list)
    context, count = engine.workspace.context, 0
    for text in (sample[start : start + context] for start in range(0, len(sample), context)):
        for start in range(0, len(text), TEXT):
            tokens = text[start : start + TEXT]
            skipped = start == 0 and context > 1
            count += len(tokens) - skipped
            for place, inputs in _matrix_inputs(engine, [Segment(0, start, tokens, len(tokens))], predictions):
                sums[place] = sums.get(place, 0) + moments(inputs[skipped:])
                examples[place].append(inputs[skipped::EVERY].copy())

    statistics = {}
    for place, both in sums.items():
        mean, squares = both / count
        # The head is given hidden states without their positions, so both its means must be the same.
        first_mean = mean if place[0] == "head" else first_means[place]
        spread = deviation(mean, squares)
        rows = ((np.concatenate(examples.pop(place)) - mean) / np.maximum(spread, 1e-20)).clip(-100, 100)
        centres = mean.astype(np.float32), first_mean.astype(np.float32)
        statistics[place] = Statistics(centres[0], spread, centres[1], rows.astype(np.float16))
    return Calibration(statistics, _average(sample, predictions))


def moments(rows: Floats) -> np.ndarray:
    """Each column's sum, and its sum of squares."""
    return np.stack([rows.sum(axis=0, dtype=np.float64), np.einsum("ij,ij->j", rows, rows, dtype=np.float64)])


def deviation(mean: np.ndarray, mean_square: np.ndarray) -> Floats:
    return np.sqrt(np.maximum(mean_square - mean**2, 0)).astype(np.float32)


def _matrix_inputs(
    engine: Engine, segments: list[Segment], predictions: list[Shortlist]
) -> Iterator[tuple[Place, Floats]]:
    """Read segments, and add what each row predicts to `predictions`."""
    config, rows = engine.config, sum(segment.rows for segment in segments)
    for layer, a in enumerate(engine.layer_by_layer(engine.describe(segments))):
        given = a.normed1, a.mixed, a.normed2, a.widened
        for (role, matrix), inputs in zip(config.matrices.items(), given, strict=True):
            yield (role, layer), inputs[:rows, : matrix.inputs]
    output, normed = OutputLayer(engine.workspace, engine.weights.head), []
    for hidden in np.array_split(a.x[:rows], -(-rows // HEAD_ROWS)):
        predictions += output.shortlists(hidden, [Wish()] * len(hidden))
        normed.append(a.normed1[: len(hidden), : config.emb_dim].copy())
    yield ("head", 0), np.concatenate(normed)


def _average(sample: list[int], predictions: list[Shortlist]) -> Samples:
    chances: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    for before, token, (ids, logits, _) in zip([0, *sample], sample, predictions, strict=False):
        best = np.argsort(-logits)[:SAMPLE_WIDTH]
        weights = np.exp(logits[best] - logits.max())
        prediction = dict(zip(ids[best].tolist(), (weights / weights.sum()).tolist(), strict=True))
        for key in (-1, token), (before, token):
            chances[key].update(prediction)
    top = np.array([counter.most_common(min(SAMPLE_WIDTH, len(best))) for counter in chances.values()])
    logits = np.log(np.maximum(top[..., 1], 1e-30), dtype=np.float32)
    return Samples(np.array(list(chances), np.int32), top[..., 0].astype(np.int32), logits)
