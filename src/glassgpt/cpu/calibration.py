"""What a model's matrices are given when it reads its own text, which is what its int8 copy is fitted to."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from glassgpt.backend import Floats, Segment
from glassgpt.checkpoint import Checkpoint
from glassgpt.cpu.engine import Engine
from glassgpt.cpu.logits import OutputLayer

TEXT, FIRST_TOKENS = 256, 16  # tokens read at a time; how many are also read alone, at position 0


class Statistics(NamedTuple):
    """Of each input channel of a matrix."""

    mean: Floats
    deviation: Floats
    first_mean: Floats  # at position 0


Calibration = dict[tuple[str, int], Statistics]  # by role and layer


def as_language_model(checkpoint: Checkpoint) -> Checkpoint:
    """A classifier cannot write a sample, but its blocks can, with the token table for a head."""
    if not checkpoint.config.labels:
        return checkpoint
    config = replace(checkpoint.config, labels=(), tie_weights=True, head_bias=False)
    tensors = {name: checkpoint.tensors[name] for name in config.tensor_shapes()}
    return replace(checkpoint, config=config, tensors=tensors, stamp=None)


def measure_inputs(engine: Engine, sample: list[int]) -> Calibration:
    first = [Segment(slot, 0, [token], 1) for slot, token in enumerate(sample[:FIRST_TOKENS])]
    first_means = {key: inputs.mean(axis=0) for key, inputs in _matrix_inputs(engine, first)}
    for segment in first:
        engine.cache.release(segment.slot)

    sums: dict[tuple[str, int], np.ndarray] = {}
    context, count = engine.workspace.context, 0
    for text in (sample[start : start + context] for start in range(0, len(sample), context)):
        for start in range(0, len(text), TEXT):
            tokens = text[start : start + TEXT]
            skipped = start == 0 and context > 1
            count += len(tokens) - skipped
            for key, inputs in _matrix_inputs(engine, [Segment(0, start, tokens, len(tokens))]):
                later = inputs[skipped:].astype(np.float64)
                sums[key] = sums.get(key, 0) + np.stack([later.sum(axis=0), np.einsum("ij,ij->j", later, later)])

    statistics = {}
    for key, both in sums.items():
        mean, squares = both / count
        mean, deviation = mean.astype(np.float32), np.sqrt(np.maximum(squares - mean**2, 0)).astype(np.float32)
        # The head is given hidden states without their positions, so both its means must be the same.
        statistics[key] = Statistics(mean, deviation, mean if key[0] == "head" else first_means[key])
    return statistics


def _matrix_inputs(engine: Engine, segments: list[Segment]) -> Iterator[tuple[tuple[str, int], Floats]]:
    config, rows = engine.config, sum(segment.rows for segment in segments)
    for layer, a in enumerate(engine.layer_by_layer(engine.describe(segments))):
        for (role, matrix), inputs in zip(
            config.matrices.items(), (a.normed1, a.mixed, a.normed2, a.widened), strict=True
        ):
            yield (role, layer), inputs[:rows, : matrix.inputs]
    yield ("head", 0), OutputLayer(engine.workspace, engine.weights.head).normed(a.x[:rows])
