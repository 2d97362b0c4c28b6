"""A run on disk: a model folder that holds the best weights, with what a resumed run needs under training/."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import tokenizers
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor as TorchTensor

from glassgpt.checkpoint import Checkpoint, Tensor, saving
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.files import atomic
from glassgpt.nn import GPTModel
from glassgpt.tokenizer import Tokenizer

FORMAT_VERSION = 1
# What a kill during a save leaves: the temporary files of `atomic`, and of safetensors.
LEFTOVERS = (".log.jsonl.*.tmp", ".loss.png.*.tmp", "training/**/.*.????????.tmp", "training/.tmp??????")


@dataclass
class Position:
    """How far a run has come. The step also fixes the place in the data and the random state."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0


@dataclass
class State:
    """All that a run needs to go on."""

    settings: dict[str, Any]
    latest: Checkpoint
    position: Position = field(default_factory=Position)


class RunFolder:
    def __init__(self, out: str) -> None:
        self.path = Path(out).expanduser()
        self.inner = self.path / "training"
        self.state = self.inner / "state.safetensors"  # one file, so that it is replaced whole or not at all
        self.tokens = self.inner / "tokens"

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
            raise GlassGPTError(f"another run is writing to {self.path}; stop it, or choose another --out") from None
        with lock:
            for pattern in LEFTOVERS:
                for leftover in self.path.glob(pattern):
                    leftover.unlink()
            yield

    def write_state(self, state: State, model: GPTModel, learned: dict[str, TorchTensor]) -> None:
        """Save `state`, with the weights of `model` and what a trainer has `learned` beside them."""
        tokenizer = state.latest.tokenizer
        header = {
            "format_version": FORMAT_VERSION,
            "settings": state.settings,
            "position": asdict(state.position),
            "config": asdict(state.latest.config),
            "template": state.latest.template,
            "tokenizer": tokenizer.inner.to_str(),
            "eos_ids": tokenizer.eos_ids,
        }
        tensors = {f"weights/{name}": weight.detach() for name, weight in model.named_parameters()}
        tensors |= {f"learned/{name}": tensor for name, tensor in learned.items()}
        with saving(self.state), atomic(self.state) as path:
            try:
                save_file(tensors, path, {"glassgpt_training": json.dumps(header)})
            except SafetensorError as error:
                raise OSError(str(error)) from None

    def read_state(self) -> State:
        """The weights stay on disk until they are read."""
        with self._reading():
            file = safe_open(self.state, "numpy", backend="pread")
            header = json.loads(file.metadata()["glassgpt_training"])
            if header["format_version"] != FORMAT_VERSION:
                raise GlassGPTError(
                    f"{self.path} is a run in format {header['format_version']!r}, and this glassgpt reads format "
                    f"{FORMAT_VERSION}; upgrade glassgpt"
                )

            def weight(name: str) -> Tensor:
                return Tensor(tuple(file.get_slice(name).get_shape()), lambda: file.get_tensor(name))

            config = ModelConfig.of(header["config"])
            tensors = {name: weight(f"weights/{name}") for name in config.tensor_shapes()}
            tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(header["tokenizer"]), header["eos_ids"])
            latest = Checkpoint.build(config, tensors, tokenizer, template=header["template"])
            return State(dict(header["settings"]), latest, Position(**header["position"]))

    def read_learned(self) -> dict[str, TorchTensor]:
        with self._reading(), safe_open(self.state, "pt", backend="pread") as file:
            names = [name for name in file.offset_keys() if name.startswith("learned/")]
            return {name.removeprefix("learned/"): file.get_tensor(name) for name in names}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (GlassGPTError, MemoryError):
            raise
        except Exception as error:  # `tokenizers` raises nothing narrower
            cure = f"train on from its best weights with --from {self.path} and another --out"
            raise GlassGPTError(f"cannot read {self.state} ({error}); {cure}") from None
