"""The module in training: one that a config describes, or a user's own. This is all that tells them apart on disk."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glassgpt import checkpoint
from glassgpt.checkpoint import Checkpoint, hf, hf_folder, peft
from glassgpt.checkpoint.tokenizer_files import tokenizer_texts
from glassgpt.config import in_block
from glassgpt.errors import GlassGPTError
from glassgpt.files import atomic, saving
from glassgpt.nn import GPTModel
from glassgpt.training.lora import Adapters

STATE_DICT = "model.pth"
ADAPTER = "adapter"


@dataclass
class Learner:
    module: nn.Module
    about: Checkpoint  # its config, tokenizer, templates and any difference from the stock model, with no tensors
    borrowed: bool = False  # whether the module is the caller's

    @property
    def stock(self) -> GPTModel | None:
        """The module, if it is known to be the stock computation, whose parts may be run apart."""
        return self.module if isinstance(self.module, GPTModel) and not self.about.difference else None

    def matrices(self) -> dict[str, nn.Linear]:
        """The blocks' linear layers, which Muon, weight decay and LoRA are for."""
        config = self.about.config
        layers = {name: layer for name, layer in self.module.named_modules() if isinstance(layer, nn.Linear)}
        if not self.stock:
            tables = {table.weight for table in self.module.modules() if isinstance(table, nn.Embedding)}
            inner = {name: layer for name, layer in layers.items() if layer.weight not in tables}
            heads = [name for name, layer in layers.items() if layer.out_features == config.vocab_size]
            return {name: layer for name, layer in inner.items() if name not in heads[-1:]}
        parts = [part for matrix in config.matrices.values() for part in matrix.parts]
        return {name: layers[name] for layer in range(config.n_layers) for name in map(partial(in_block, layer), parts)}

    @property
    def head(self) -> Any:
        """A stock model's last linear layer."""
        (name,) = self.about.config.head.parts
        return self.module.get_submodule(name)

    def tensors(self) -> dict[str, Tensor]:
        """Its parameters and lasting buffers, themselves and once each."""
        if self.stock:
            return dict(self.module.named_parameters())
        found: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor):
                found.setdefault(id(tensor), (name, tensor))
        return dict(found.values())

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for tensor, value in self._paired(tensors):
            tensor.copy_(value)

    @contextmanager
    def holding(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Run with other weights for a while."""
        with ExitStack() as undo:
            for tensor, value in self._paired(tensors):
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = value.to(tensor)
            yield

    def write(self, folder: Path, adapters: Adapters | None = None, base: str | None = None) -> None:
        """Save the weights as they are now, with any adapters merged in. `base` names what those adapt."""

        def merged(name: str, tensor: Tensor) -> Tensor:
            return (adapters.merged(name, tensor) if adapters else tensor).detach().cpu()

        def read(name: str, tensor: Tensor) -> np.ndarray:
            return merged(name, tensor).numpy()

        if self.stock:  # one tensor at a time, so that there is never a second model
            tensors = {
                name: checkpoint.Tensor(tuple(t.shape), partial(read, name, t)) for name, t in self.tensors().items()
            }
            whole = replace(self.about, tensors=tensors)
            if adapters and base is not None and not whole.config.labels:
                pairs = {name: (read("", one.down), read("", one.up)) for name, one in adapters.by_layer.items()}
                peft.write(whole, folder / ADAPTER, pairs, base)
            hf.write(whole, folder)
        else:
            for name, text in tokenizer_texts(self.about.tokenizer, self.about.config, None).items():
                with saving(folder / name) as target, atomic(target) as path:
                    path.write_bytes(text.encode())
        if self.borrowed:
            state: Any = self.module.state_dict()
            if adapters:
                for name in adapters.by_layer:
                    state[f"{name}.weight"] = merged(name, state[f"{name}.weight"])
            # So that the file is never taken for a stock model that has the same tensors.
            notes = {"difference": self.about.difference} if self.about.difference else asdict(self.about.config)
            state._metadata["glassgpt"] = notes
            with saving(folder / STATE_DICT) as target, atomic(target) as path, path.open("wb") as file:
                torch.save(state, file)

    def read(self, folder: Path) -> dict[str, Tensor] | None:
        """The weights that `write` left in a folder, if they are still there."""
        if self.borrowed:
            path = folder / STATE_DICT
            return torch.load(path, "cpu", weights_only=True) if path.exists() else None
        if not hf_folder.has_model(folder):
            return None
        saved = hf.read(folder)
        return {name: torch.tensor(saved.array(name)).contiguous() for name in saved.tensors}

    def _paired(self, tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        own = self.tensors()
        for name, tensor in own.items():
            if name not in tensors or tensors[name].shape != tensor.shape:
                raise GlassGPTError(f"the run's saved weights have no {name} of this model's shape; use another `out`")
        return [(tensor, tensors[name]) for name, tensor in own.items()]
