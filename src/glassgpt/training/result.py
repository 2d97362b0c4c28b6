"""What a run returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TrainResult:
    out: Path  # a model folder with the best weights
    loss: float  # theirs on held-out data, in nats per token or, for a classifier, per text
    held_out_tokens: int  # how many of those that loss covers
    steps: int
    tokens: int
    seconds: float  # from the first step to the last, with the evaluations and saves in between
    finished: bool  # False if the run was paused
    accuracy: float | None = None  # a classifier's, on the held-out texts
    confusion: dict[str, dict[str, int]] | None = None  # for each true label, how many of them got each label
