"""Which tokens each step learns from. A batch depends only on the seed and the step, so a run can resume anywhere.

Texts and examples are both cut into rows of four numbers, whose names are below.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glassgpt.backend import Ids, Mask
from glassgpt.training.held_out import Spliced
from glassgpt.training.tokens import Tokens

START, LENGTH, TARGETS, LABEL = range(4)  # a row's place in the token file, its inputs, how many have a target
NO_TARGET = -1
MOST_PADDING = 3  # attention reads packed rows side by side, in up to this many times as many places as a pass may hold


class Batch(NamedTuple):
    """What one forward pass reads."""

    inputs: Tensor  # [B, T], padded on the right, where causal attention never looks
    scored: Tensor  # [N] the places in the flattened inputs that have a target
    targets: Tensor  # [N]
    # In a packed batch the inputs are [1, P]: the rows end to end, with an opening that they all share held once.
    positions: Tensor | None = None  # [P] where each token is in its row
    layout: Tensor | None = None  # [B, T] which token stands at each place when the rows are side by side
    places: Tensor | None = None  # [P] and where each token then stands, flattened

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch._make(None if tensor is None else function(tensor) for tensor in self)


class Dataset(ABC):
    def __init__(self, ids: np.ndarray | Spliced, count: int, inputs: int, targets: int) -> None:
        self.ids = ids
        self.count, self.inputs, self.targets = count, inputs, targets  # rows in an epoch, and their tokens
        self.mean_length = inputs / max(1, count)
        self.shared = 0  # how many tokens all rows begin with
        self._epoch: tuple[int, int, Ids, float] | None = None

    @abstractmethod
    def rows(self, numbers: Ids, shift: float) -> Ids:
        """[len(numbers), 4]. `shift`, from 0 to 1, varies the rows from epoch to epoch."""

    @abstractmethod
    def sample(self, inputs: int) -> Ids:
        """Rows spread evenly over the data, with about that many inputs. Enough covers each target once."""

    def targets_at(self, places: Ids, rows: Ids) -> Ids:
        """What should follow the tokens at these [B, T] places."""
        return self.ids[places + 1].astype(np.int64)

    def opening_of(self, row: Ids) -> list[int]:
        """A row's prompt or, if it has none, its first few tokens."""
        places = row[START] + np.arange(row[LENGTH])
        first = int(np.argmax(self.targets_at(places[None], row[None]) != NO_TARGET))
        return self.ids[places[: first + 1 if first else 8]].tolist()

    def shuffled(self, first: int, count: int, seed: int) -> Ids:
        """Rows `first` to `first + count` of an endless series of shuffled epochs."""
        parts = []
        while count:
            epoch, start = divmod(first, self.count)
            if self._epoch is None or self._epoch[:2] != (seed, epoch):
                random = np.random.default_rng([seed, epoch])
                self._epoch = seed, epoch, random.permutation(self.count), random.random()
            parts.append(self.rows(self._epoch[2][start : start + count], self._epoch[3]))
            first, count = first + len(parts[-1]), count - len(parts[-1])
        return np.concatenate(parts)

    def batches(self, rows: Ids, size: int | None, tokens: int = 0, pack: bool = False) -> list[Batch]:
        """Batches of `size` rows or, without one, of as many as fit in `tokens`. Rows of like length go together."""
        rows, batches = rows[np.argsort(-rows[:, LENGTH], kind="stable")], []
        while len(rows):
            count = tokens // rows[0, LENGTH]
            if pack:
                own = rows[: MOST_PADDING * count, LENGTH] - self.shared
                count = np.searchsorted(self.shared + own.cumsum(), tokens, "right")
            count = size or max(1, count)
            batches.append(self._batch(rows[:count], pack))
            rows = rows[count:]
        return batches

    def _batch(self, rows: Ids, pack: bool) -> Batch:
        positions, lengths = np.arange(rows[0, LENGTH]), rows[:, LENGTH, None]
        real = positions < lengths  # [B, T]
        places = rows[:, START, None] + np.minimum(positions, lengths - 1)
        inputs, targets = self.ids[places].astype(np.int64), self.targets_at(places, rows)
        scored = real & (targets != NO_TARGET)
        if pack and not (real.all() and (len(rows) == 1 or not self.shared)):
            return _packed(inputs, real, scored, targets[scored], self.shared)
        return Batch(*map(torch.from_numpy, (inputs, np.flatnonzero(scored), targets[scored])))

    def _spread(self, count: int, inputs: int) -> Ids:
        wanted = min(count, -(-count * inputs // self.inputs))
        return np.arange(wanted) * count // wanted


def _packed(inputs: Ids, real: Mask, scored: Mask, targets: Ids, opening: int) -> Batch:
    """A token's state depends only on those before it, so a shared opening, such as a system prompt, is read once."""
    own = real.copy()
    own[1:, :opening] = False
    places = np.flatnonzero(own)
    layout = np.zeros_like(inputs)
    layout[own] = np.arange(len(places))
    layout[1:, :opening] = layout[0, :opening]
    parts = inputs[own][None], layout[scored], targets, places % inputs.shape[1], layout, places
    return Batch(*map(torch.from_numpy, parts))


class Windows(Dataset):
    """A text, in windows of `context` targets."""

    def __init__(self, ids: np.ndarray | Spliced, context: int) -> None:
        super().__init__(ids, max(1, len(ids) // context - 1), len(ids) - 1, len(ids) - 1)
        self.context = self.mean_length = context

    def rows(self, numbers: Ids, shift: float) -> Ids:
        spare = len(self.ids) - self.count * self.context
        return self._from(numbers * self.context + int(shift * spare))

    def sample(self, inputs: int) -> Ids:
        return self._from(self._spread(-(-self.inputs // self.context), inputs) * self.context)

    def _from(self, starts: Ids) -> Ids:
        lengths = np.minimum(self.context, self.inputs - starts)
        return np.stack([starts, lengths, lengths, np.zeros_like(starts)], axis=1)


class Examples(Dataset):
    """Rows that stand alone. One that runs past the context is cut, and skipped if that leaves it no target."""

    def __init__(self, tokens: Tokens, context: int) -> None:
        self.tokens = tokens
        starts, ends, labels = tokens.rows.T
        whole = ends - starts - (tokens.kind == "answers")  # an answer's last token is only a target
        lengths = np.minimum(whole, context)
        targets = np.ones_like(starts)
        if tokens.kind == "answers":
            for number, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
                targets[number] = np.count_nonzero(tokens.scored[start + 1 : start + 1 + length])
        self._rows = rows = np.stack([starts, lengths, targets, labels], axis=1)[targets > 0]
        self.skipped = len(starts) - len(rows)
        self.cut = int(((whole > context) & (targets > 0)).sum())
        super().__init__(tokens.ids, len(rows), count_inputs(rows), count_targets(rows))
        for position in range(rows[:, LENGTH].min() if len(rows) else 0):
            if np.ptp(tokens.ids[rows[:, START] + position]):
                break
            self.shared = position + 1

    def rows(self, numbers: Ids, shift: float) -> Ids:
        return self._rows[numbers]

    def sample(self, inputs: int) -> Ids:
        return self._rows[self._spread(self.count, inputs)]

    def targets_at(self, places: Ids, rows: Ids) -> Ids:
        if self.tokens.kind == "answers":
            return np.where(self.tokens.scored[places + 1], super().targets_at(places, rows), NO_TARGET)
        last = np.arange(places.shape[1]) == rows[:, LENGTH, None] - 1  # the only token that has seen all the text
        return np.where(last, rows[:, LABEL, None], NO_TARGET)


def count_targets(rows: Ids) -> int:
    return int(rows[:, TARGETS].sum())


def count_inputs(rows: Ids) -> int:
    return int(rows[:, LENGTH].sum())
