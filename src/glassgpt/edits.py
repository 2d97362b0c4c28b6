"""Changing activations in the middle of a forward pass: ablation, patching and steering."""

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from glassgpt.backend import Floats, Hook, Ids, site_shapes
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError, check_choice, check_int

LayerHead = tuple[int, int]  # (layer, head), both counted from 0

MAX_EDITS = 10_000
MAX_VALUE = 1e9  # far above any real activation, and low enough that no product of two overflows float32


@dataclass(frozen=True, eq=False)
class Edit:
    """Replace an activation with `set`, or add `add` to it.

    site: residual, queries, keys, values, heads, attention_output, neurons or feed_forward_output.
    head: one head of a site that has heads. Without it, all of them.
    positions: an index, a list or a slice, into the prompt's tokens and then the generated ones. Negative indices
        count from the end of the prompt. Without it, every token is edited.
    set, add: a number, one token's activation, or an activation for each of `positions`.
    """

    site: str
    layer: int
    _: KW_ONLY
    head: int | None = None
    positions: int | slice | Sequence[int] | None = None
    set: Any = field(default=None, repr=False)
    add: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (self.set is None) == (self.add is None):
            raise GlassGPTError("an Edit takes either set or add; set=0 switches an activation off")
        name = "set" if self.add is None else "add"
        object.__setattr__(self, name, _frozen_copy(name, getattr(self, name)))


class _Change(NamedTuple):
    """An edit that has been checked against a model and a sequence."""

    edit: Edit
    indices: range | Ids  # into the sequence, rising
    values: Floats  # a row for each index; a single value is broadcast, and takes no more memory

    def apply(self, slid: int, kept: int, start: int, activations: Floats) -> None:
        target = activations if self.edit.head is None else activations[:, self.edit.head]
        positions = np.arange(start, start + len(activations))
        rows, chosen = _find(np.where(positions < kept, positions, positions + slid), self.indices)
        if self.edit.add is None:
            target[rows] = self.values[chosen]
        else:
            target[rows] += self.values[chosen]


@dataclass(frozen=True, eq=False)
class Edits:
    """The edits of one sequence, ready to run. It is false if there are none."""

    changes: tuple[_Change, ...] = ()
    dropped: int = 0

    @classmethod
    def check(cls, edits: Any, config: ModelConfig, length: int, new_tokens: int = 0, dropped: int = 0) -> "Edits":
        """For a prompt of `length` tokens, after `dropped` were cut from it, that `new_tokens` more may follow."""
        # The last new token is drawn and never read.
        total = length + max(0, new_tokens - 1)
        return cls(tuple(_check(edit, config, length, total, dropped) for edit in list_edits(edits)), dropped)

    def __bool__(self) -> bool:
        return bool(self.changes)

    def hooks(self, offset: int = 0, kept: int = 0) -> tuple[Hook, ...]:
        """For a window that lacks `offset` tokens, those cut from the prompt included, after its first `kept`."""
        slid = offset - self.dropped
        return tuple(Hook(one.edit.site, one.edit.layer, partial(one.apply, slid, kept)) for one in self.changes)


def list_edits(edits: Any) -> list[Edit]:
    """What a user gave as `edits`, read once, so that several prompts can share it."""
    if edits is None:
        return []
    listed = list(islice(edits, MAX_EDITS + 1)) if isinstance(edits, Iterable) else [edits]
    if not all(isinstance(edit, Edit) for edit in listed):
        raise GlassGPTError(f"edits must be a list of glassgpt.Edit, not {reprlib.repr(edits)}")
    if len(listed) > MAX_EDITS:
        raise GlassGPTError(f"a call takes {MAX_EDITS:,} edits at most; give one Edit several positions")
    return listed


def as_plain(value: Any) -> Any:
    """An array, a tensor or a table's column as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def switch_off(heads: Any, config: ModelConfig) -> list[Edit]:
    """The edits that zero the output of some heads."""
    return [Edit("heads", layer, head=head, set=0) for layer, head in check_heads(heads, config)]


def check_heads(heads: Any, config: ModelConfig) -> list[LayerHead]:
    try:
        pairs = [(layer, head) for layer, head in as_plain(heads)]
    except (TypeError, ValueError):
        raise GlassGPTError("name heads as a list of (layer, head) pairs, such as [(0, 1), (5, 1)]") from None
    layers, count = config.n_layers, config.n_heads
    return [(check_int("layer", layer, 0, layers - 1), check_int("head", head, 0, count - 1)) for layer, head in pairs]


def check_site(site: Any, config: ModelConfig) -> tuple[int, ...]:
    """Return the shape of a token's activation at a site: [width], or [heads, head_dim]."""
    shapes = site_shapes(config)
    check_choice("site", site, tuple(shapes))
    return shapes[site]


def layers_of(site: str, config: ModelConfig) -> range:
    """The residual stream has one more than the blocks: the last block's output."""
    return range(config.n_layers + (site == "residual"))


def check_place(site: Any, layer: Any, head: Any, config: ModelConfig) -> tuple[int, ...]:
    """Return the shape of a token's activation at a site and a layer, in one head unless `head` is None."""
    shape = check_site(site, config)
    check_int("layer", layer, 0, layers_of(site, config)[-1])
    if head is None:
        return shape
    if len(shape) == 1:
        raise GlassGPTError(f"the site {site} has no heads; those with heads are queries, keys, values and heads")
    check_int(f"head, of the {shape[0]} that {site} has,", head, 0, shape[0] - 1)
    return shape[1:]


def _check(edit: Edit, config: ModelConfig, length: int, total: int, dropped: int) -> _Change:
    shape = check_place(edit.site, edit.layer, edit.head, config)
    indices = _indices(edit.positions, length, total, dropped)
    value = edit.set if edit.add is None else edit.add
    by_position = (len(indices), *shape)
    if value.shape not in ((), shape, by_position):
        raise GlassGPTError(
            f"an edit of {edit.site} takes a number, an array of shape {list(shape)} or, with a row for each of its "
            f"positions, {list(by_position)}; not {list(value.shape)}"
        )
    if isinstance(indices, range):
        return _Change(edit, indices, np.broadcast_to(value, by_position))
    order = np.argsort(indices)
    values = value[order] if value.shape == by_position else np.broadcast_to(value, by_position)
    return _Change(edit, indices[order], values)


def _indices(positions: Any, length: int, total: int, dropped: int) -> range | Ids:
    """Positions as indices into a sequence of `total` tokens, of which the first `length` are the prompt."""

    def place(position: Any, last: int = total - 1) -> int:
        index = check_int("a position", position, -length, last)
        if dropped and index >= 0:
            raise GlassGPTError(
                f"position {index} is ambiguous, as the prompt's first {dropped:,} tokens were cut to fit the context; "
                "count from the end with negative positions, or shorten the prompt"
            )
        return index if index >= 0 else length + index

    indices: range | Ids
    if positions is None:
        indices = range(total)
    elif isinstance(positions, slice):
        start = 0 if positions.start is None else place(positions.start)
        stop = total if positions.stop is None else place(positions.stop, total)
        indices = range(start, stop, 1 if positions.step is None else check_int("a slice's step", positions.step, 1))
    else:
        listed = as_plain(positions)
        if isinstance(listed, Integral):
            listed = [listed]
        if not isinstance(listed, list | tuple | range):
            raise GlassGPTError(f"positions must be an index, a list or a slice, not {reprlib.repr(positions)}")
        indices = np.array([place(position) for position in listed], np.int64)
        if len(np.unique(indices)) < len(indices):
            raise GlassGPTError(f"positions names a token twice: {reprlib.repr(positions)}")
    if not len(indices):
        raise GlassGPTError(f"positions {reprlib.repr(positions)} names none of the sequence's {total:,} tokens")
    return indices


def _find(wanted: Ids, indices: range | Ids) -> tuple[Ids, Ids]:
    """Which of `wanted` are among the rising `indices`, and where."""
    if isinstance(indices, range):
        places, remainders = np.divmod(wanted - indices.start, indices.step)
        found = (remainders == 0) & (places >= 0) & (places < len(indices))
    else:
        places = np.searchsorted(indices, wanted).clip(max=len(indices) - 1)
        found = indices[places] == wanted
    return np.flatnonzero(found), places[found]


def _frozen_copy(name: str, value: Any) -> Floats:
    """A copy, so that a stream is not changed by what its caller does to the array meanwhile."""
    try:
        array = np.asarray(value.tolist() if hasattr(value, "detach") else value)  # a tensor, on any device
    except ValueError:
        raise GlassGPTError(f"{name} must be a number or an array, and its rows differ in length") from None
    if array.dtype.kind not in "iuf":
        raise GlassGPTError(f"{name} must be a number or an array of numbers, not {reprlib.repr(value)}")
    if not (np.abs(array, dtype=np.float64) <= MAX_VALUE).all():
        raise GlassGPTError(f"{name} must hold numbers from {-MAX_VALUE:g} to {MAX_VALUE:g}, and no NaN")
    array = array.astype(np.float32)
    array.flags.writeable = False
    return array
