"""What a user may ask of a training run: one dataclass for Python, the command line and TOML files."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from glassgpt.errors import GlassGPTError, check_choice, check_int, check_number
from glassgpt.files import PathLike
from glassgpt.text.reading import read_text


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int

    @property
    def weights(self) -> int:
        """The number in the blocks' matrices."""
        return 12 * self.layers * self.width**2


SIZES = {
    "tiny": Size(2, 2, 64, 64),
    "1m": Size(4, 4, 128, 128),
    "3m": Size(4, 4, 256, 128),
    "10m": Size(6, 6, 384, 256),
    "25m": Size(8, 8, 512, 512),
    "124m": Size(12, 12, 768, 1024),
    "355m": Size(24, 16, 1024, 1024),
}

CHOICES = {"size": tuple(SIZES), "optimizer": ("muon", "adamw"), "precision": ("float32", "bfloat16")}
WHOLE_NUMBERS = {
    "vocab_size": (257, 2**20),  # all bytes, and end-of-text
    "layers": (1, 2**10),
    "heads": (1, 2**10),
    "width": (1, 2**14),
    "context": (1, 2**20),
    "lora_rank": (1, 2**12),
    "steps": (1, 10**12),
    "batch_size": (1, 2**20),
    "micro_batch": (1, 2**20),
    "seed": (0, 2**64 - 1),
    "threads": (1, 2**10),
    "eval_every": (1, 10**12),
    "pause_at": (1, 10**12),
}
NUMBERS = {
    "epochs": (1e-9, 1e9),
    "minutes": (1e-6, 1e9),
    "learning_rate": (0, 1e6),
    "momentum": (0, 0.999),
    "weight_decay": (0, 100),
    "dropout": (0, 0.95),
    "clip": (0, 1e9),
}
SWITCHES = ("lora", "compile", "tensorboard", "quiet", "resume", "overwrite")
TEXTS = ("encoding", "device", "prompt")
BUDGETS = ("steps", "epochs", "minutes")
# What a resumed run cannot change, and what it does not inherit.
FIXED = (
    *Size._fields,
    "size",
    "from_",
    "tokenizer",
    "vocab_size",
    "lora",
    "lora_rank",
    "optimizer",
    "batch_size",
    "seed",
)
PER_LAUNCH = ("out", "device", "threads", "pause_at", "quiet", "resume", "overwrite")


@dataclass(frozen=True)
class TrainSettings:
    """None means "choose for me": see plan.py. docs/training.md describes each setting."""

    # Data
    files: tuple[str, ...] = ()
    val: tuple[str, ...] = ()
    encoding: str | None = None
    tokenizer: Any = None  # "char", "bpe", or the name or folder of a model that has one
    vocab_size: int | None = None
    # Model
    from_: Any = None  # anything that `glassgpt.load` takes
    size: str | None = None
    layers: int | None = None
    heads: int | None = None
    width: int | None = None
    context: int | None = None
    lora: bool | None = None
    lora_rank: int | None = None
    # Budget: the first of these to run out ends the run
    steps: int | None = None
    epochs: float | None = None
    minutes: float | None = None
    # Optimisation
    batch_size: int | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    dropout: float | None = None
    clip: float | None = None
    seed: int | None = None
    # Hardware
    device: str | None = None
    precision: str | None = None
    compile: bool | None = None
    threads: int | None = None
    micro_batch: int | None = None
    # Output
    out: str = "run"
    eval_every: int | None = None
    prompt: str | None = None
    tensorboard: bool | None = None
    quiet: bool = False
    pause_at: int | None = None
    resume: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name in ("out", "files", "val"):
                object.__setattr__(self, name, _checked(name, value))
        if self.resume and self.overwrite:
            raise GlassGPTError("--resume continues a run and --overwrite replaces it; give one of them")
        if self.vocab_size and (self.from_ is not None or self.tokenizer not in (None, "bpe")):
            raise GlassGPTError("--vocab-size is the size of a new bpe tokenizer; leave it out")
        if self.lora_rank and self.lora is False:
            raise GlassGPTError("--lora-rank needs --lora")
        if self.from_ is not None and self.tokenizer in ("char", "bpe"):
            raise GlassGPTError(
                f"the weights of --from belong to their own tokenizer; leave out --tokenizer {self.tokenizer}"
            )
        if self.from_ is not None and (self.size or self.layers or self.width):
            raise GlassGPTError("--from sets the model's size; leave out --size, --layers and --width")

    @classmethod
    def of(cls, options: Mapping[str, Any], config: PathLike | None = None) -> "TrainSettings":
        """Settings from a TOML file, if one is named, overridden by those options that are not None."""
        given = {name: value for name, value in options.items() if value is not None}
        merged = (_read_toml(config) if config else {}) | given
        names = [field.name for field in fields(cls)]
        for name in (*merged, *options):
            if name not in names:
                guess = get_close_matches(name, names, 1)
                cure = f"did you mean {guess[0]}?" if guess else "see glassgpt train --help"
                raise GlassGPTError(f"unknown training setting {name!r}; {cure}")
        return cls(**merged)

    def to_json(self) -> dict[str, Any]:
        """What a run remembers of its settings."""
        return {
            name: value if isinstance(value, str | int | float | tuple) else f"a {type(value).__name__} in memory"
            for name, value in vars(self).items()
            if value is not None and name not in PER_LAUNCH
        }

    def resuming(self, remembered: Mapping[str, Any]) -> "TrainSettings":
        """The settings of an earlier run, with those changes that it allows."""
        saved = TrainSettings.of(remembered)
        changes = {name: value for name, value in self.to_json().items() if value != ()}
        for name in changes.keys() & FIXED:
            if changes[name] != getattr(saved, name):
                before = f"no {flag(name)}" if getattr(saved, name) is None else f"{flag(name)} {getattr(saved, name)}"
                raise GlassGPTError(f"the run in {self.out} has {before}, which --resume cannot change; leave it out")
        if changes.keys() & BUDGETS:
            changes = dict.fromkeys(BUDGETS) | changes
        return replace(saved, **changes, **{name: getattr(self, name) for name in PER_LAUNCH})


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def _checked(name: str, value: Any) -> Any:
    if name in ("files", "val"):
        several = [value] if isinstance(value, str | os.PathLike) or not hasattr(value, "__iter__") else value
        return tuple(_path(name, path) for path in several)
    if name == "out" or isinstance(value, os.PathLike):
        value = _path(name, value)
    if name in WHOLE_NUMBERS:
        return check_int(flag(name), value, *WHOLE_NUMBERS[name])
    if name in NUMBERS:
        return check_number(flag(name), value, *NUMBERS[name])
    if name in CHOICES:
        check_choice(flag(name), value, CHOICES[name])
    if name in SWITCHES and not isinstance(value, bool):
        raise GlassGPTError(f"{name} must be true or false, not {value!r}")
    if name in TEXTS and not isinstance(value, str):
        raise GlassGPTError(f"{name} must be a string, not {value!r}")
    return value


def _path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or value == "" or "\0" in str(value):
        raise GlassGPTError(f"{name} must be a path, not {value!r}")
    return os.fspath(value)


def _read_toml(path: PathLike) -> dict[str, Any]:
    """Keys are spelled like the flags or the Python arguments. Paths count from the working folder, as flags do."""
    try:
        table = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise GlassGPTError(f"{Path(path)} is not valid TOML: {error}") from None
    names = {key: key.lower().replace("-", "_") for key in table}
    return {"from_" if name == "from" else name: table[key] for key, name in names.items()}
