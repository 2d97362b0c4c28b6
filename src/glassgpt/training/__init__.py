"""Training and fine-tuning. start.py prepares a run, loop.py runs it, and trainer.py takes one step."""

from glassgpt.training.result import TrainResult
from glassgpt.training.run import train

__all__ = ["TrainResult", "train"]
