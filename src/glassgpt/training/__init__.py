"""Training and fine-tuning. start.py prepares a run, loop.py runs it, and trainer.py takes one step."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from glassgpt.errors import require
from glassgpt.files import PathLike
from glassgpt.training.settings import TrainSettings

if TYPE_CHECKING:
    from glassgpt.training.loop import TrainResult


def train(
    files: PathLike | Iterable[PathLike] | None = None,
    out: PathLike | None = None,
    *,
    config: PathLike | None = None,
    **options: Any,
) -> "TrainResult":
    """Train a model on files or folders, and leave its best weights in the folder `out`.

    The options are the flags of `glassgpt train`, with `from_` for --from; `config` names a TOML file of them.

        result = glassgpt.train("my.txt", out="run", minutes=2)
        print(result.loss, glassgpt.load(result.out).generate("Once").text)
    """
    settings = TrainSettings.of({"files": files, "out": out, **options}, config)
    require("torch", "torch", "training")
    from glassgpt.training.loop import run

    return run(settings)
