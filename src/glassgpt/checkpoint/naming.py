"""Translating between glassgpt's tensors and another format's."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from glassgpt.checkpoint.tensor import Tensor, check_shapes, common_dtype
from glassgpt.config import BLOCKS, HEAD_WEIGHT, TOKEN_TABLE, ModelConfig

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Naming:
    """A format's name for each module. Modules that share a name are stacked there, as Q, K and V often are."""

    outer: dict[str, str] = field(default_factory=dict)
    block: dict[str, str] = field(default_factory=dict)
    blocks: str = BLOCKS
    norm_kinds: tuple[str, str] = ("weight", "bias")  # what a norm's scale and shift are called
    transposed: bool = False  # the blocks' matrices are [in, out]
    # By the format's name for a block's module: which of our stacked rows each of its rows is.
    row_orders: dict[str, Callable[[ModelConfig], np.ndarray]] = field(default_factory=dict)

    def name(self, ours: str) -> str:
        layer, module, kind = split_name(ours)
        kind = dict(zip(("scale", "shift"), self.norm_kinds, strict=True)).get(kind, kind)
        if layer is None:
            return f"{self.outer.get(module, module)}.{kind}"
        return f"{self.blocks}.{layer}.{self.block.get(module, module)}.{kind}"

    def flips(self, theirs: str) -> bool:
        return self.transposed and theirs.startswith(f"{self.blocks}.")

    def groups(self, config: ModelConfig) -> dict[str, Shapes]:
        """Each of the format's tensors, with the shapes of ours that it is made of."""
        groups: dict[str, Shapes] = defaultdict(dict)
        for ours, shape in config.tensor_shapes().items():
            groups[self.name(ours)][ours] = shape
        return groups

    def row_order(self, ours: str, config: ModelConfig) -> np.ndarray | None:
        order = self.row_orders.get(self.block.get(split_name(ours)[1], ""))
        return order(config) if order else None

    def read(self, found: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
        """Give a file's tensors our names. A missing, extra or misshapen one is refused under the file's name."""
        groups = self.groups(config)
        shapes = {name: _stacked(parts) for name, parts in groups.items()}
        check_shapes(found, {name: shape[::-1] if self.flips(name) else shape for name, shape in shapes.items()})
        tensors: dict[str, Tensor] = {}
        for name, parts in groups.items():
            whole, start = found[name].transposed() if self.flips(name) else found[name], 0
            if (order := self.row_order(next(iter(parts)), config)) is not None:
                whole = whole.reordered(np.argsort(order))
            for part, (rows, *_) in parts.items():
                tensors[part] = whole.rows(start, start + rows)
                start += rows
        return {name: tensors[name] for name in config.tensor_shapes()}

    def write(self, tensors: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
        """The format's tensors for `config`, which may ask for biases that the model lacks: those are zeros."""

        def stack(parts: Shapes) -> np.ndarray:
            arrays = [
                tensors[p].floats(p) if p in tensors else np.zeros(shape, np.float32) for p, shape in parts.items()
            ]
            return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]

        written = {}
        for name, parts in self.groups(config).items():
            dtype = common_dtype(tensors[part] for part in parts if part in tensors)
            whole = Tensor(_stacked(parts), partial(stack, parts), dtype)
            if (order := self.row_order(next(iter(parts)), config)) is not None:
                whole = whole.reordered(order)
            written[name] = whole.transposed() if self.flips(name) else whole
        return written


OWN = Naming(norm_kinds=("scale", "shift"))


def split_name(ours: str) -> tuple[str | None, str, str]:
    """A tensor's layer (None outside the blocks), its module, and its kind, such as "bias"."""
    match = re.fullmatch(rf"(?:{OWN.blocks}\.(\d+)\.)?(.+)\.(\w+)", ours)
    assert match
    return match[1], match[2], match[3]


def _stacked(parts: Shapes) -> tuple[int, ...]:
    return sum(shape[0] for shape in parts.values()), *next(iter(parts.values()))[1:]


def tie_if_equal(found: dict[str, Tensor], naming: Naming) -> tuple[dict[str, Tensor], bool]:
    """Keep one of the embedding and the head if they are equal or the other is absent, and say whether that was so."""
    embedding, head = naming.name(TOKEN_TABLE), naming.name(HEAD_WEIGHT)
    if embedding in found and head in found and not found[embedding].equals(found[head]):
        return found, False
    rest = {name: tensor for name, tensor in found.items() if name != head}
    return ({embedding: found[head]} if head in found else {}) | rest, True
