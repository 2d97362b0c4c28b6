"""Making a checkpoint's exact and int8 weights, or finding them already made."""

from collections.abc import Callable

from glassgpt.backend import Floats
from glassgpt.checkpoint import Checkpoint
from glassgpt.cpu.calibration import Calibration
from glassgpt.cpu.linear import Matrix
from glassgpt.cpu.quantising import pack_bytes
from glassgpt.cpu.store import is_large, open_weights
from glassgpt.cpu.target import HALF_FLOATS
from glassgpt.cpu.tile import BFLOAT16, FLOAT16, FLOAT32, INT8
from glassgpt.cpu.weights import Packer, Pieces, Weights, fill, pack_floats
from glassgpt.progress import progress


def exact_weights(checkpoint: Checkpoint) -> Weights:
    """Weights published in 16 bits stay so. The tile widens them, which gives the same numbers from half the bytes."""
    kinds = {"bfloat16": BFLOAT16, "float16": FLOAT16 if HALF_FLOATS else FLOAT32}
    kind = kinds.get(checkpoint.weight_dtype, FLOAT32)
    return open_weights(checkpoint, kind, lambda weights: _fill(weights, checkpoint, pack_floats, "Packing weights"))


def int8_weights(checkpoint: Checkpoint, calibrate: Callable[[], Calibration]) -> Weights:
    def make(weights: Weights) -> None:
        with progress("Calibrating the int8 copy (first run only)", show=is_large(checkpoint)):
            statistics, samples = calibrate()

        def pack(matrix: Matrix, role: str, layer: int, pieces: Pieces, bias: Floats) -> None:
            screened = role == "head" and len(weights.head.rows)
            pack_bytes(matrix, layer, pieces, bias, statistics[role, layer], weights.head if screened else None)

        _fill(weights, checkpoint, pack, "Packing the int8 copy")
        if len(weights.samples.keys) and not checkpoint.config.labels:
            for kept, made in zip(weights.samples, samples, strict=True):
                kept[: len(made)] = made[: len(kept)]

    return open_weights(checkpoint, INT8, make)


def _fill(weights: Weights, checkpoint: Checkpoint, pack: Packer, description: str) -> None:
    total = checkpoint.config.parameter_count
    with progress(f"{description} (first run only)", total, show=is_large(checkpoint)) as advance:
        for amount in fill(weights, checkpoint, pack):
            advance(amount)
