"""Making a checkpoint's float32 and int8 weights, or finding them already made."""

from collections.abc import Callable, Iterator

import numpy as np

from glassgpt.backend import Floats, Segment
from glassgpt.checkpoint import Checkpoint
from glassgpt.cpu.engine import Engine
from glassgpt.cpu.linear import Matrix
from glassgpt.cpu.quantising import Statistics, pack_bytes
from glassgpt.cpu.store import SMALLEST, open_weights
from glassgpt.cpu.weights import Packer, Weights, fill, pack_floats
from glassgpt.progress import progress

Calibration = dict[tuple[str, int], Statistics]


def float_weights(checkpoint: Checkpoint) -> Weights:
    return open_weights(checkpoint, 32, lambda weights: _fill(weights, checkpoint, pack_floats, "Packing weights"))


def int8_weights(checkpoint: Checkpoint, calibrate: Callable[[], Calibration]) -> Weights:
    def make(weights: Weights) -> None:
        with progress("Calibrating the int8 copy (first run only)", show=weights.size > SMALLEST):
            statistics = calibrate()

        def pack(matrix: Matrix, name: str, layer: int, weight: Floats, bias: Floats) -> None:
            screened = name == "head" and len(weights.head.rows)
            pack_bytes(matrix, layer, weight, bias, statistics[name, layer], weights.head if screened else None)

        _fill(weights, checkpoint, pack, "Packing the int8 copy")

    return open_weights(checkpoint, 8, make)


def measure_inputs(engine: Engine, weights: Weights, sample: list[int]) -> Calibration:
    """Read a sample with the float32 weights, and note what each matrix is given."""
    slots, length = len(engine.cache.arrays), min(engine.config.context_length, len(sample))
    texts = [sample[start : start + length] for start in range(0, len(sample) - length + 1, length)][:slots]
    openings = [[token] for token in sample[: min(slots, 32)]]
    opening_means = {key: inputs.mean(axis=0) for key, inputs in _matrix_inputs(engine, weights, openings)}
    statistics = {}
    for key, inputs in _matrix_inputs(engine, weights, texts):
        later = inputs[np.arange(len(inputs)) % length >= (length > 1)]
        mean = later.mean(axis=0)
        # The head is given hidden states without their positions, so both its means must be the same.
        statistics[key] = Statistics(mean, later.std(axis=0), mean if key[0] == "head" else opening_means[key])
    return statistics


def _matrix_inputs(
    engine: Engine, weights: Weights, texts: list[list[int]]
) -> Iterator[tuple[tuple[str, int], Floats]]:
    table = engine.describe([Segment(slot, 0, text, len(text)) for slot, text in enumerate(texts)])
    rows = sum(map(len, texts))
    for layer, a in enumerate(engine.run_by_layer(weights, table)):
        for name, inputs in {"qkv": a.normed1, "out_proj": a.mixed, "widen": a.normed2, "narrow": a.widened}.items():
            yield (name, layer), inputs[:rows]
    x, (scale, shift) = a.x[:rows, : engine.config.emb_dim], weights.head.norm[:, : engine.config.emb_dim]
    yield (
        ("head", 0),
        (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + weights.head.eps) * scale + shift,
    )


def _fill(weights: Weights, checkpoint: Checkpoint, pack: Packer, description: str) -> None:
    total = checkpoint.config.parameter_count
    with progress(f"{description} (first run only)", total, show=weights.size > SMALLEST) as advance:
        for amount in fill(weights, checkpoint, pack):
            advance(amount)
