"""`glassgpt.train`. It checks the settings before PyTorch is imported, so that a mistake is reported at once."""

import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from glassgpt.errors import GlassGPTError, require
from glassgpt.files import PathLike
from glassgpt.training.result import TrainResult
from glassgpt.training.settings import InMemory, TrainSettings

SENTENCE = re.compile(r"""(?:[^\s/\\]+ +){3,}[^\s/\\]*[.!?]["'”’)]?|[^/\\]*[。！？]""")


def train(
    files: Any = None, out: PathLike | None = None, *, config: PathLike | None = None, **options: Any
) -> TrainResult:
    """Train a model on files, folders, or a list of texts or rows, and leave its best weights in the folder `out`.

    The options are the flags of `glassgpt train`, with `from_` for --from; `config` names a TOML file of them.
    `model` is a PyTorch module from ids [B, T] to logits [B, T, V], which is trained in place.

        result = glassgpt.train("my.txt", out="run", minutes=2)
        print(result.loss, glassgpt.load(result.out).generate("Once").text)
    """
    data = {"files": _marking_texts(files), "val": _marking_texts(options.get("val"))}
    return train_with(TrainSettings.of({"out": out, **options, **data}, config))


def train_with(settings: TrainSettings) -> TrainResult:
    require("torch", "torch", "training")
    from glassgpt.training.launch import launch

    return launch(settings)


def _marking_texts(data: Any) -> Any:
    """Only here can strings be texts. A mistyped path must not be learned, so they have to be clearly no paths."""
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable) or hasattr(data, "columns"):
        return data
    items = list(data)
    if not items or not all(isinstance(item, str) for item in items):
        return items
    if any(item == "-" or os.path.exists(os.path.expanduser(item)) for item in items):  # noqa: PTH110, PTH111  # any length
        return items
    lines = any("\n" in item.strip() for item in items)  # a path from readlines() ends in one
    if lines or 2 * sum(bool(SENTENCE.fullmatch(item.strip())) for item in items) > len(items):
        return InMemory(items)
    cure = 'if these are texts, give each as {"text": ...}'
    raise GlassGPTError(f"there is no file or folder {reprlib.repr(items[0])}; {cure}")
