"""`glassgpt.train`. It checks the settings before PyTorch is imported, so that a mistake is reported at once."""

from typing import Any

from glassgpt.errors import require
from glassgpt.files import PathLike
from glassgpt.training.result import TrainResult
from glassgpt.training.settings import TrainSettings


def train(
    files: Any = None, out: PathLike | None = None, *, config: PathLike | None = None, **options: Any
) -> TrainResult:
    """Train a model on files, folders, or a list of texts or rows, and leave its best weights in the folder `out`.

    The options are the flags of `glassgpt train`, with `from_` for --from; `config` names a TOML file of them.
    `model` is a PyTorch module from ids [B, T] to logits [B, T, V], which is trained in place.

        result = glassgpt.train("my.txt", out="run", minutes=2)
        print(result.loss, glassgpt.load(result.out).generate("Once").text)
    """
    settings = TrainSettings.of({"files": files, "out": out, **options}, config)
    require("torch", "torch", "training")
    from glassgpt.training.loop import run

    return run(settings)
