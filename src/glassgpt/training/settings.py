"""What a user may ask of a training run. Each setting is declared once, for Python, flags and TOML files."""

import os
import reprlib
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

from glassgpt.errors import GlassGPTError, check_choice, check_int, check_names, check_number
from glassgpt.files import PathLike
from glassgpt.flags import Flag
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


class Between(NamedTuple):
    low: Any
    high: Any


class OneOf(NamedTuple):
    choices: tuple[str, ...]


class Resuming(Enum):
    """What becomes of a setting in a resumed run. One with no mark is inherited if it was given, and may change."""

    FIXED = "inherited, even if the plan chose it, and may not change"
    KEPT = "inherited, even if the plan chose it"
    BUDGET = "inherited, unless any budget is given again"
    FORGOTTEN = "not inherited"


@dataclass(frozen=True)
class InMemory:
    """Texts or rows that were given in place of files."""

    items: Any


IN_MEMORY = " in memory"  # ends what a run remembers of an object
FIXED, KEPT, BUDGET, FORGOTTEN = Resuming
_data, _model, _budget, _learning, _hardware, _output = (
    partial(Flag, group=group) for group in ("Data", "Model", "Budget", "Learning", "Hardware", "Output")
)
Data = tuple[str, ...] | InMemory
Text = str | None
Whole = int | None
Number = float | None
Switch = bool | None


@dataclass(frozen=True)
class TrainSettings:
    """None means "choose for me": see plan.py."""

    files: Annotated[Data, "the command's arguments"] = ()
    val: Annotated[
        Data, _data("Validate on these files. May be repeated.  [default: a tenth of the data]", list[str] | None)
    ] = ()
    field: Annotated[Text, _data("The field or column that holds the text.  [default: text]")] = None
    label: Annotated[Text, _data("Train a classifier, on the labels in this field or column."), FIXED] = None
    read_as: Annotated[
        Text, _data("Read files as text, json, csv, tsv or parquet, or a table as quoted or unquoted.")
    ] = None
    encoding: Annotated[Text, _data("The encoding of files that have no byte-order mark.")] = None
    tokenizer: Annotated[Any, _data("char, bpe, or a model whose tokenizer to use, such as gpt2.", Text), FIXED] = None
    # The smallest vocabulary is all bytes, and end-of-text.
    vocab_size: Annotated[Whole, _data("The size of a bpe tokenizer."), Between(257, 2**20), FIXED] = None

    model: Annotated[Any, "a PyTorch module, to train in place", FIXED] = None
    from_: Annotated[Any, _model("Fine-tune this model: a name, a folder or a file.", Text), FIXED] = None
    lora: Annotated[Switch, _model("Learn only low-rank changes, merged on saving."), FIXED] = None
    lora_rank: Annotated[Whole, _model("The rank of LoRA's changes.  [default: 16]"), Between(1, 2**12), FIXED] = None
    family: Annotated[Text, _model("A new model's block: gpt2 or llama."), OneOf(("gpt2", "llama")), FIXED] = None
    size: Annotated[Text, _model(f"A preset: {', '.join(SIZES)}."), OneOf(tuple(SIZES)), FIXED] = None
    layers: Annotated[Whole, _model("The number of transformer blocks."), Between(1, 2**10), FIXED] = None
    heads: Annotated[Whole, _model("The number of attention heads."), Between(1, 2**10), FIXED] = None
    width: Annotated[Whole, _model("The width of the embeddings."), Between(1, 2**14), FIXED] = None
    context: Annotated[Whole, _model("The number of tokens in a sequence."), Between(1, 2**20), FIXED] = None

    steps: Annotated[Whole, _budget("Stop after this many updates."), Between(1, 10**12), BUDGET] = None
    epochs: Annotated[Number, _budget("Stop after this many passes over the data."), Between(1e-9, 1e9), BUDGET] = None
    minutes: Annotated[Number, _budget("Stop after this long."), Between(1e-6, 1e9), BUDGET] = None

    batch_size: Annotated[
        Whole, _learning("The number of sequences in an update, over all processes."), Between(1, 2**20), FIXED
    ] = None
    optimizer: Annotated[
        Text, _learning("Use muon or adamw.  [default: muon; with --from, adamw]"), OneOf(("muon", "adamw")), FIXED
    ] = None
    learning_rate: Annotated[Number, _learning("The peak learning rate."), Between(0, 1e6), KEPT] = None
    momentum: Annotated[Number, _learning("Muon's momentum, and AdamW's first beta."), Between(0, 0.999), KEPT] = None
    weight_decay: Annotated[Number, _learning("The weight decay of the blocks' matrices."), Between(0, 100), KEPT] = (
        None
    )
    dropout: Annotated[Number, _learning("The share of activations to drop."), Between(0, 0.95), KEPT] = None
    clip: Annotated[Number, _learning("The largest gradient norm; 0 is off."), Between(0, 1e9), KEPT] = None
    seed: Annotated[
        Whole,
        _learning("The seed for first weights, data order and dropout.  [default: 0]"),
        Between(0, 2**64 - 1),
        FIXED,
    ] = None

    device: Annotated[Text, _hardware("Train on auto, cpu, cuda or cuda:N."), FORGOTTEN] = None
    precision: Annotated[
        Text, _hardware("Multiply matrices in float32 or bfloat16."), OneOf(("float32", "bfloat16"))
    ] = None
    compile: Annotated[
        Switch, _hardware("Compile the model first, which pays on long GPU runs.", names=("--compile/--no-compile",))
    ] = None
    threads: Annotated[Whole, _hardware("CPU threads.  [default: all cores]"), Between(1, 2**10), FORGOTTEN] = None
    micro_batch: Annotated[Whole, _hardware("Sequences in a pass. Fewer need less memory."), Between(1, 2**20)] = None

    out: Annotated[Any, _output("The model's folder.  [default: run]", Text, names=("--out", "-o")), FORGOTTEN] = None
    eval_every: Annotated[
        Whole, _output("Evaluate, save and sample at this interval of steps."), Between(1, 10**12)
    ] = None
    prompt: Annotated[Text, _output("The start of each sample.")] = None
    tensorboard: Annotated[Switch, _output("Also log to OUT/tensorboard.")] = None
    quiet: Annotated[Switch, _output("Show no progress."), FORGOTTEN] = None
    pause_at: Annotated[Whole, _output("Save and stop at this step."), Between(1, 10**12), FORGOTTEN] = None
    resume: Annotated[Switch, _output("Go on with the run in --out."), FORGOTTEN] = None
    overwrite: Annotated[Switch, _output("Replace the run in --out."), FORGOTTEN] = None

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, _checked(setting.name, getattr(self, setting.name), setting.type))
        if self.resume and self.overwrite:
            raise GlassGPTError("`resume` continues a run and `overwrite` replaces it; give one of them")
        if self.vocab_size and (self.from_ is not None or self.tokenizer not in (None, "bpe")):
            raise GlassGPTError("`vocab_size` is the size of a new bpe tokenizer; leave it out")
        if self.lora_rank and self.lora is False:
            raise GlassGPTError("`lora_rank` needs `lora`")
        if self.from_ is not None and self.tokenizer in ("char", "bpe"):
            raise GlassGPTError("the weights of `from_` belong to their own tokenizer; leave out `tokenizer`")
        shape = "family", "size", "layers", "width"
        for source, settled in (("from_", shape), ("model", (*shape, "heads", "from_", "label"))):
            given = [name for name in settled if getattr(self, name) is not None]
            if given and getattr(self, source) is not None:
                raise GlassGPTError(f"`{source}` sets the model's shape; leave out `{given[0]}`")
        if self.label is not None and self.prompt is not None:
            raise GlassGPTError("a classifier writes no samples; leave out `prompt`")

    @classmethod
    def of(cls, options: Mapping[str, Any], config: PathLike | None = None) -> "TrainSettings":
        """Settings from a TOML file, if one is named, overridden by those options that are not None."""
        given = {name: value for name, value in options.items() if value is not None}
        merged = (_read_toml(config) if config else {}) | given
        check_names([*merged, *options], [setting.name for setting in fields(cls)])
        return cls(**merged)

    def to_json(self) -> dict[str, Any]:
        """What a run remembers of its settings."""
        return {
            name: value if isinstance(value, str | int | float | tuple) else f"a {type(value).__name__}{IN_MEMORY}"
            for name, value in vars(self).items()
            if value is not None and name not in marked(FORGOTTEN)
        }

    def resuming(self, remembered: Mapping[str, Any]) -> "TrainSettings":
        """The settings of an earlier run, with those changes that it allows."""
        saved = TrainSettings.of(remembered)
        changes = {name: value for name, value in self.to_json().items() if value != ()}
        for name in marked(FIXED):
            if name in changes and changes[name] != (value := getattr(saved, name)):
                before = f"no `{name}`" if value is None else f"`{name}={value!r}`"
                raise GlassGPTError(f"the run in {self.out} has {before}, which `resume` cannot change; leave it out")
        changes = {name: getattr(self, name) for name in (*changes, *marked(FORGOTTEN))}
        if changes.keys() & marked(BUDGET):
            changes = dict.fromkeys(marked(BUDGET)) | changes
        return replace(saved, **changes)


def marked(*marks: Resuming) -> list[str]:
    """The names of the settings that have any of these marks."""
    return [setting.name for setting in fields(TrainSettings) if any(mark in get_args(setting.type) for mark in marks)]


def _checked(name: str, value: Any, annotation: Any) -> Any:
    kind, *marks = get_args(annotation)
    if value is None:
        return () if kind == Data else "run" if name == "out" else None
    if kind == Data:
        return _paths_or_items(name, value)
    if name == "out" or isinstance(value, os.PathLike):
        value = _path(name, value)
    for mark in marks:
        if isinstance(mark, Between):
            return (check_int if kind == Whole else check_number)(name, value, *mark)
        if isinstance(mark, OneOf):
            check_choice(name, value, mark.choices)
    if kind in (Text, Switch) and not isinstance(value, kind):
        raise GlassGPTError(f"{name} must be {'a string' if kind == Text else 'true or false'}, not {value!r}")
    return value


def _paths_or_items(name: str, value: Any) -> Data:
    if isinstance(value, InMemory):
        return value
    if isinstance(value, str | bytes | Mapping | os.PathLike) or not hasattr(value, "__iter__"):
        return (_path(name, value),)
    if hasattr(value, "columns"):  # a DataFrame, which yields its columns' names
        return InMemory(value)
    items = list(value)
    if any(isinstance(item, Mapping) for item in items):
        return InMemory(items)
    return tuple(_path(name, item) for item in items)


def _path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or value == "" or "\0" in str(value):
        raise GlassGPTError(f"{name} must be a path, not {reprlib.repr(value)}")
    return os.fspath(value)


def _read_toml(path: PathLike) -> dict[str, Any]:
    """Keys are spelled like the flags or the Python arguments. Paths count from the working folder, as flags do."""
    try:
        table = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise GlassGPTError(f"{Path(path)} is not valid TOML: {error}") from None
    names = {key: key.lower().replace("-", "_") for key in table}
    settings = {"from_" if name == "from" else name: table[key] for key, name in names.items()}
    if len(settings) < len(table):
        raise GlassGPTError(f"{Path(path)} spells one setting in two ways; keep one")
    return settings
