"""A run on disk: a model folder that holds the best weights, with what a resumed run needs under training/."""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from glassgpt.checkpoint import Checkpoint, hf_folder
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.files import atomic, model_files, saving, scratch
from glassgpt.text.inputs import read_records
from glassgpt.text.reading import read_json_object
from glassgpt.tokenizer import Tokenizer
from glassgpt.training.held_out import hold_out_tenth
from glassgpt.training.learner import ADAPTER, STATE_DICT
from glassgpt.training.settings import IN_MEMORY, Data, InMemory
from glassgpt.training.tokens import TokenFile, Tokens

FORMAT_VERSION = 2
ARRAYS = ("ids", "rows", "scored")  # of the held-out data


@dataclass
class Position:
    """How far a run has come. The step also fixes the place in the data and the random state."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0


@dataclass
class State:
    """All that a run needs to go on, but for its tensors."""

    settings: dict[str, Any]
    about: Checkpoint
    held_out: Tokens | None  # None if a run of format 1 no longer shows what it held out
    position: Position = field(default_factory=Position)
    base: str | None = None  # where another program finds the model that the run started from


class RunFolder:
    def __init__(self, out: str | Path) -> None:
        self.path = Path(out).expanduser()
        self.inner = self.path / "training"
        self.state = self.inner / "state.safetensors"  # one file, so that it is replaced whole or not at all
        self.starting = self.inner / "starting.json"  # a new run's settings, until its first save is complete
        self.tokens = self.inner / "tokens"

    @property
    def has_state(self) -> bool:
        return self.state.exists() and not self.starting.exists()

    @property
    def has_run(self) -> bool:
        return self.state.exists() or self.starting.exists()

    def occupied(self) -> bool:
        """Whether there is more than a run that was refused before its first step leaves behind."""
        ours = [self.inner] if (self.inner / "lock").exists() else []
        return self.state.exists() or any(p not in ours and not p.name.startswith(".") for p in self.path.glob("*"))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out. The system drops the lock when a process dies, so a kill leaves none behind."""
        with saving(self.tokens):
            self.tokens.mkdir(exist_ok=True)
        try:
            lock = FileLock(self.inner / "lock").acquire(timeout=0)
        except Timeout:
            raise GlassGPTError(f"another run is writing to {self.path}; stop it, or choose another `out`") from None
        with lock:
            yield

    @contextmanager
    def first_save(self, settings: Mapping[str, Any], writes_folder: bool) -> Iterator[None]:
        """The block saves step 0. If it fails, `resume` finds the settings and starts again."""
        # No part of an earlier run's model may pass for this run's. A new model folder replaces an old one by itself.
        earlier = self._extras(self._last_settings())
        if others := [path for path in self._extras(settings) if path not in earlier]:
            raise GlassGPTError(
                f"{others[0]} is not from a run, so it is not replaced; move it or choose another `out`"
            )
        if not (writes_folder and hf_folder.has_model(self.path)) and (files := model_files(self.path)):
            if not self.has_run:
                raise GlassGPTError(f"{files[0]} is not from a run, so it is not replaced; choose another `out`")
            earlier += files
        with saving(self.starting), atomic(self.starting) as path:
            path.write_text(json.dumps(settings))
        for path in earlier:
            path.unlink(missing_ok=True)
        yield
        self.starting.unlink()

    def _last_settings(self) -> Mapping[str, Any]:
        """Those of the run that is here, or none if that cannot be read."""
        with suppress(GlassGPTError):
            return read_json_object(self.starting) if self.starting.exists() else self.read_state().settings
        return {}

    def _extras(self, settings: Mapping[str, Any]) -> list[Path]:
        """The files here that a run with these settings writes beside its model. Any others are the user's exports."""
        lora = settings.get("lora") or settings.get("lora_rank")
        adapter = lora and "label" not in settings and not settings.get("from_", IN_MEMORY).endswith(IN_MEMORY)
        files = model_files(self.path / ADAPTER) if adapter else []
        return [*files, *self.path.glob(STATE_DICT)] if "model" in settings else files

    def keep(self, data: Data, role: str, earlier: tuple[str, ...] | None) -> tuple[str, ...]:
        """Paths at which a resumed run finds the data from anywhere. What is in no file yet is copied into the run.

        `earlier` is the data of the run that is being resumed, which an empty pipe stands for.
        """
        if isinstance(data, InMemory):
            return (str(self._copy(_as_jsonl(data), f"{role}-{{}}.jsonl")),)
        paths = []
        for path in data:
            if path == "-":
                paths += self._piped(role, earlier)
            elif Path(path).parent.name == self.inner.name and not Path(path).exists():  # the run has been moved
                paths.append(moved if (moved := self.inner / Path(path).name).exists() else Path(path))
            else:
                paths.append(Path(path).expanduser())
        return tuple(str(path.absolute()) for path in paths)

    def _piped(self, role: str, earlier: tuple[str, ...] | None) -> list[Path]:
        stdin = sys.stdin.buffer
        opening = b"" if earlier is not None and stdin.isatty() else stdin.read(1)
        if opening:
            return [self._copy(chain([opening], iter(partial(stdin.read, 2**20), b"")), f"{role}-stdin-{{}}")]
        copies = [self.inner / Path(path).name for path in earlier or () if "stdin" in Path(path).name]
        if earlier == ():  # the run was stopped before it had any settings
            copies = sorted(self.inner.glob(f"{role}-stdin-*"), key=lambda path: path.stat().st_mtime)[-1:]
        if not (copies := [path for path in copies if path.exists()]):
            raise GlassGPTError("standard input is empty; pipe the data in, or name its files")
        return copies

    def _copy(self, chunks: Iterable[bytes], name: str) -> Path:
        """It may be the only copy, so it is named by its contents, and never replaced by others or deleted."""
        with saving(self.state), scratch(self.inner) as folder:
            with (folder / "data").open("w+b") as file:
                file.writelines(chunks)
                file.seek(0)
                path = self.inner / name.format(hashlib.file_digest(file, "sha256").hexdigest()[:12])
            with atomic(path) as temporary:
                (folder / "data").replace(temporary)
        return path.absolute()

    def drop_tokens_but(self, files: list[TokenFile]) -> None:
        for path in self.tokens.glob("[0-9a-f]" * 16 + ".*"):
            if all(path.stem != file.stem.name for file in files):
                path.unlink()

    def write_state(self, state: State, weights: Mapping[str, Tensor], learned: Mapping[str, Tensor]) -> None:
        """Save `state`, with the model's weights and what a trainer has `learned` beside them."""
        about, tokenizer, held_out = state.about, state.about.tokenizer, state.held_out
        assert held_out is not None
        header = {
            "format_version": FORMAT_VERSION,
            "settings": state.settings,
            "position": asdict(state.position),
            "base": state.base,
            "config": about.config.changed(),
            "difference": about.difference,
            "template": about.template,
            "chat_template": about.chat_template,
            "tokenizer": tokenizer.inner.to_str(),
            "eos_ids": tokenizer.eos_ids,
            "named_tokens": tokenizer.named,
            "held_out": held_out.kind,
        }
        # A user's own module may hold views of one tensor, which safetensors refuses.
        tensors = {f"weights/{name}": (w.clone() if about.difference else w).detach() for name, w in weights.items()}
        tensors |= {f"learned/{name}": tensor for name, tensor in learned.items()}
        tensors |= {f"held_out/{name}": torch.tensor(getattr(held_out, name)) for name in ARRAYS}
        with saving(self.state), atomic(self.state) as path:
            try:
                save_file(
                    {k: t.contiguous() for k, t in tensors.items()}, path, {"glassgpt_training": json.dumps(header)}
                )
            except SafetensorError as error:
                raise OSError(str(error)) from None

    def read_state(self) -> State:
        with self._reading(), safe_open(self.state, "numpy", backend="pread") as file:
            header = json.loads(file.metadata()["glassgpt_training"])
            if header["format_version"] == 1:
                header |= {"difference": None, "chat_template": None, "named_tokens": {}}
                held_out = None if header["settings"].get("val") else self._held_out_in_format_1()
            elif header["format_version"] == FORMAT_VERSION:
                held_out = Tokens(header["held_out"], *(file.get_tensor(f"held_out/{name}") for name in ARRAYS))
            else:
                raise GlassGPTError(
                    f"{self.path} is a run in format {header['format_version']!r}, and this glassgpt reads up to "
                    f"format {FORMAT_VERSION}; upgrade glassgpt"
                )
            inner = tokenizers.Tokenizer.from_str(header["tokenizer"])
            tokenizer = Tokenizer(inner, header["eos_ids"], header["named_tokens"])
            facts = {name: header[name] for name in ("template", "chat_template", "difference")}
            about = Checkpoint(ModelConfig.of(header["config"]), {}, tokenizer, **facts)
            return State(dict(header["settings"]), about, held_out, Position(**header["position"]), header.get("base"))

    def read_tensors(self, part: str) -> dict[str, Tensor]:
        """The "weights", or what was "learned" beside them."""
        with self._reading(), safe_open(self.state, "pt", backend="pread") as file:
            names = [name for name in file.offset_keys() if name.startswith(f"{part}/")]
            return {name.removeprefix(f"{part}/"): file.get_tensor(name) for name in names}

    def _held_out_in_format_1(self) -> Tokens | None:
        """That format held out the end of its one token file, whose rows were a start, an answer's start and an end."""
        for path in self.tokens.glob("*.json"):
            with suppress(OSError, ValueError, KeyError):
                facts = read_json_object(path)
                shape, ids = (facts["examples"], 3), np.memmap(path.with_suffix(".ids"), facts["dtype"], "r")
                rows = np.fromfile(path.with_suffix(".rows"), "<i8").reshape(shape)
                scored = np.zeros(len(ids) if len(rows) else 0, bool)
                for _, answer, end in rows.tolist():
                    scored[answer:end] = True
                tokens = Tokens("answers" if len(rows) else "text", ids, rows[:, [0, 2, 1]] * [1, 1, 0], scored)
                return hold_out_tenth(tokens)[0]
        return None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (GlassGPTError, MemoryError):
            raise
        except Exception as error:  # `tokenizers` raises nothing narrower
            cure = f"train on from its best weights with `from_={str(self.path)!r}` and another `out`"
            raise GlassGPTError(f"cannot read {self.state} ({error}); {cure}") from None


def _as_jsonl(data: InMemory) -> Iterator[bytes]:
    def plain(value: Any) -> Any:
        """Anything that is no data becomes a list, so that it is refused where a text is needed."""
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else [repr(value)]

    for record in read_records(data.items):
        yield json.dumps(record.fields, default=plain).encode() + b"\n"
