"""Making a checkpoint's float32 and int8 weights, or finding them already made."""

import math
from collections.abc import Callable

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
    context = engine.config.context_length
    length = min(context, len(sample))
    count = min(len(sample) // length, len(engine.cache.arrays))
    segments = [Segment(slot, 0, sample[slot * length : (slot + 1) * length], length) for slot in range(count)]
    # Position 0 is unlike any other, and gets by on the scale of its own row.
    rows = [row for row in range(count * length) if row % length or length == 1]
    statistics = {}
    for layer, a in enumerate(engine.run_by_layer(weights, engine.embed(weights, segments))):
        for name, inputs in {"qkv": a.normed1, "out_proj": a.mixed, "widen": a.normed2, "narrow": a.widened}.items():
            statistics[name, layer] = Statistics.of(inputs[rows])
    x = engine.activations.x[rows, : engine.config.emb_dim]
    scale, shift = weights.head.norm[:, : engine.config.emb_dim]
    x = (x - x.mean(axis=1, keepdims=True)) / (x.var(axis=1, keepdims=True) + engine.config.norm_eps) ** 0.5
    statistics["head", 0] = Statistics.of(x * scale + shift)
    return statistics


def _fill(weights: Weights, checkpoint: Checkpoint, pack: Packer, description: str) -> None:
    total = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
    with progress(f"{description} (first run only)", total, show=weights.size > SMALLEST) as advance:
        for amount in fill(weights, checkpoint, pack):
            advance(amount)
