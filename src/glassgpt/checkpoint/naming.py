"""Translating between glassgpt's tensor names and another format's."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from glassgpt.checkpoint import Checkpoint, Tensor, check_shapes
from glassgpt.config import ModelConfig

BIAS_FLAGS = ("qkv_bias", "out_bias", "ff_bias", "norm_bias")
TORCH_NORMS = {"scale": "weight", "shift": "bias"}
GPT2_NAMES = {
    "tok_emb": "wte",
    "pos_emb": "wpe",
    "trf_blocks": "h",
    "norm1": "ln_1",
    "W_query": "c_attn",
    "W_key": "c_attn",
    "W_value": "c_attn",
    "out_proj": "c_proj",
    "norm2": "ln_2",
    "ff.layers.0": "mlp.c_fc",
    "ff.layers.2": "mlp.c_proj",
    "final_norm": "ln_f",
    "out_head": "lm_head",
    **TORCH_NORMS,
}


@dataclass(frozen=True)
class Naming:
    """Tensors that are renamed to the same name are stacked there, as Q, K and V often are."""

    renames: dict[str, str]  # part of our name → the format's word for it
    transposed: bool = False  # the blocks' matrices are [in, out]

    def name(self, ours: str) -> str:
        for part, theirs in self.renames.items():
            ours = ours.replace(part, theirs)
        return ours

    def flips(self, ours: str) -> bool:
        return self.transposed and ours.startswith("trf_blocks")

    def read(self, found: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
        """Give a file's tensors our names. A missing, extra or misshapen one is refused under the file's name."""
        shapes, groups = config.tensor_shapes(), self._groups(config)
        check_shapes(found, {name: self._shape(parts, shapes) for name, parts in groups.items()})
        tensors: dict[str, Tensor] = {}
        for name, parts in groups.items():
            whole = found[name].transposed() if self.flips(parts[0]) else found[name]
            rows = shapes[parts[0]][0]
            tensors |= {part: whole.rows(i * rows, (i + 1) * rows) for i, part in enumerate(parts)}
        return tensors

    def write(self, checkpoint: Checkpoint, config: ModelConfig) -> dict[str, Tensor]:
        """The format's tensors for `config`, which may ask for biases that the model lacks: those are zeros."""
        shapes = config.tensor_shapes()

        def stacked(parts: list[str]) -> np.ndarray:
            arrays = [checkpoint.array_or_zeros(part, shapes[part][0]) for part in parts]
            array = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
            return np.ascontiguousarray(array.T if self.flips(parts[0]) else array)

        groups = self._groups(config)
        return {name: Tensor(self._shape(parts, shapes), partial(stacked, parts)) for name, parts in groups.items()}

    def _groups(self, config: ModelConfig) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for ours in config.tensor_shapes():
            groups[self.name(ours)].append(ours)
        return groups

    def _shape(self, parts: list[str], shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
        rows, *rest = shapes[parts[0]]
        return (rows * len(parts), *rest)[:: -1 if self.flips(parts[0]) else 1]


def with_biases(config: ModelConfig, flags: tuple[str, ...] = BIAS_FLAGS) -> ModelConfig:
    return replace(config, **dict.fromkeys(flags, True))  # type: ignore[arg-type]


def bare_name(name: str) -> str:
    """A tensor's name without what torch.compile, DataParallel and wrapping classes add to it."""
    return re.sub(r"^(module\.|transformer\.|gpt\.)+", "", name.replace("_orig_mod.", ""))


def tie_if_equal(found: dict[str, Tensor], naming: Naming) -> tuple[dict[str, Tensor], bool]:
    """Keep one of the embedding and the head if they are equal or the other is absent, and say whether that was so."""
    embedding, head = naming.name("tok_emb.weight"), naming.name("out_head.weight")
    if embedding in found and head in found and not np.array_equal(found[embedding].read(), found[head].read()):
        return found, False
    rest = {name: tensor for name, tensor in found.items() if name != head}
    return ({embedding: found[head]} if head in found else {}) | rest, True
