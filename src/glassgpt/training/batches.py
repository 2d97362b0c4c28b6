"""Which tokens each step learns from. A batch depends only on the seed and the step, so a run can resume anywhere.

Texts and examples are both cut into rows: three positions in the token file, for the row's start, its first
target, and its end.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glassgpt.backend import Ids


class Batch(NamedTuple):
    """What one forward pass reads."""

    inputs: Tensor  # [B, T], padded on the right, where causal attention never looks
    scored: Tensor  # [N] the places in the flattened inputs that have a target
    targets: Tensor  # [N]

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))

    def pin_memory(self) -> "Batch":
        return Batch(*(tensor.pin_memory() for tensor in self))


class Dataset(ABC):
    def __init__(self, tokens: np.ndarray, count: int, targets: int, mean_length: float) -> None:
        self.tokens = tokens
        self.count = count  # rows in an epoch
        self.targets = targets  # tokens that can be scored
        self.mean_length = mean_length  # of a row's inputs
        self._epoch: tuple[int, int, Ids, float] | None = None

    @abstractmethod
    def rows(self, numbers: Ids, shift: float) -> Ids:
        """[len(numbers), 3]. `shift`, from 0 to 1, varies the rows from epoch to epoch."""

    @abstractmethod
    def sample(self, targets: int) -> Ids:
        """Rows spread evenly over the data, with about that many targets. Enough covers each target once."""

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

    def batches(self, rows: Ids, size: int | None, tokens: int = 0) -> list[Batch]:
        """Batches of `size` rows or, without one, of as many as fit in `tokens`. Rows of like length go together."""
        rows, batches = rows[np.argsort(rows[:, 0] - rows[:, 2], kind="stable")], []
        while len(rows):
            count = size or max(1, tokens // count_inputs(rows[:1]))
            batches.append(self._batch(rows[:count]))
            rows = rows[count:]
        return batches

    def _batch(self, rows: Ids) -> Batch:
        start, first_target, end = rows.T[:, :, None]
        places = start + np.arange((end - start).max())  # [B, T + 1]
        ids = self.tokens[np.minimum(places, end - 1)].astype(np.int64)
        scored = ((places >= first_target) & (places < end))[:, 1:]
        return Batch(*map(torch.from_numpy, (ids[:, :-1].copy(), np.flatnonzero(scored), ids[:, 1:][scored])))

    def _spread(self, count: int, targets: int) -> Ids:
        wanted = min(count, -(-count * targets // self.targets))
        return np.arange(wanted) * count // wanted


class Windows(Dataset):
    """A text, in windows of `context` targets."""

    def __init__(self, tokens: np.ndarray, context: int) -> None:
        super().__init__(tokens, max(1, len(tokens) // context - 1), len(tokens) - 1, context)
        self.context = context

    def rows(self, numbers: Ids, shift: float) -> Ids:
        spare = len(self.tokens) - self.count * self.context
        return self._from(numbers * self.context + int(shift * spare))

    def sample(self, targets: int) -> Ids:
        return self._from(self._spread(-(-self.targets // self.context), targets) * self.context)

    def _from(self, starts: Ids) -> Ids:
        return np.stack([starts, starts + 1, np.minimum(starts + self.context + 1, len(self.tokens))], axis=1)


class Examples(Dataset):
    """Prompts with answers. Only an answer, with its end-of-text, is scored."""

    def __init__(self, tokens: np.ndarray, rows: Ids, context: int) -> None:
        self._rows = rows[rows[:, 1] - rows[:, 0] < context]
        limits = self._rows[:, 0] + context + 1
        self.skipped = len(rows) - len(self._rows)  # the prompt alone fills the context
        self.cut = int((self._rows[:, 2] > limits).sum())  # the answer runs past it
        self._rows[:, 2] = np.minimum(self._rows[:, 2], limits)
        count = len(self._rows)
        super().__init__(tokens, count, count_targets(self._rows), count_inputs(self._rows) / max(1, count))

    def rows(self, numbers: Ids, shift: float) -> Ids:
        return self._rows[numbers]

    def sample(self, targets: int) -> Ids:
        return self._rows[self._spread(self.count, targets)]


def count_targets(rows: Ids) -> int:
    return int((rows[:, 2] - rows[:, 1]).sum())


def count_inputs(rows: Ids) -> int:
    return int((rows[:, 2] - rows[:, 0] - 1).sum())
