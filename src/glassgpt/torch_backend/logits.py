"""Logits that are reduced on the device, so that little crosses to the host."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from glassgpt.backend import SHORTLIST, Floats, Logits, Mask, Shortlist, TargetScores, Wish
from glassgpt.torch_backend.runtime import Runtime

CHUNK_LOGITS = 1 << 24  # how many exist at a time
TIE_ROOM = 8


@dataclass(frozen=True)
class TorchLogits(Logits):
    runtime: Runtime
    head: Callable[[Tensor], Tensor]  # from rows of `hidden` to new float32 logits
    width: int  # how many logits a row has
    hidden: Tensor

    def select(self, rows: Sequence[int]) -> "TorchLogits":
        if list(rows) == list(range(len(self.hidden))):  # an index would make the host wait for the device
            return self
        return replace(self, hidden=self.hidden[list(rows)])

    def array(self) -> Floats:
        return self.runtime.call(self._array)

    def shortlists(self, wishes: Sequence[Wish]) -> list[Shortlist]:
        if any(wish.temperature for wish in wishes):  # whole rows grant any wish
            ids = np.arange(self.width)
            return [Shortlist(ids, row) for row in self.array()]
        return self.runtime.call(self._shortlists, wishes)

    def score(self, targets: Sequence[int], mask: Mask | None = None) -> TargetScores:
        return self.runtime.call(self._score, targets, mask)

    def _array(self) -> Floats:
        result = np.empty((len(self.hidden), self.width), np.float32)
        for rows, logits in self._chunks():
            torch.from_numpy(result[rows]).copy_(logits)
        return result

    def _shortlists(self, wishes: Sequence[Wish]) -> list[Shortlist]:
        result = []
        for rows, logits in self._chunks():
            named = [np.asarray(wish.named, np.int64) for wish in wishes[rows]]
            if not any(map(len, named)):
                result += _likeliest(logits)
                continue
            flat = np.concatenate([row * self.width + ids for row, ids in enumerate(named)])
            index = torch.from_numpy(flat).to(logits.device)
            values = np.split(_host(logits.take(index)), np.cumsum([len(ids) for ids in named[:-1]], dtype=np.int64))
            logits.view(-1)[index] = -torch.inf  # they must not take others' places
            for own_ids, own_values, rest in zip(named, values, _likeliest(logits), strict=True):
                ids, first = np.unique(np.concatenate([own_ids, rest.ids]), return_index=True)
                result.append(Shortlist(ids, np.concatenate([own_values, rest.logits])[first]))
        return result

    def _score(self, targets: Sequence[int], mask: Mask | None) -> TargetScores:
        count = len(self.hidden)
        scores = TargetScores(np.empty(count), np.empty(count, np.int64), np.empty(count), np.full(count, np.nan))
        wanted = torch.tensor(targets, dtype=torch.int64, device=self.hidden.device)[:, None]
        marks = None if mask is None else torch.tensor(mask, dtype=torch.float32, device=self.hidden.device)
        for rows, logits in self._chunks():
            scores.ranks[rows] = 1 + _host((logits > logits.gather(1, wanted[rows])).sum(1))
            logits -= logits.amax(1, keepdim=True)
            weights = logits.exp()
            total = _host(weights.sum(1)).astype(np.float64)
            scores.logprobs[rows] = _host(logits.gather(1, wanted[rows]))[:, 0] - np.log(total)
            if marks is not None:
                scores.marked[rows] = _host((weights * marks).sum(1).log()) - np.log(total)
            logits.clamp_(min=-1e30)  # a user's module may ban a token with -inf, and 0 × -inf is NaN
            scores.entropies[rows] = np.log(total) - _host(weights.mul_(logits).sum(1)) / total
        return scores

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        size = max(1, CHUNK_LOGITS // self.width)
        for start in range(0, len(self.hidden), size):
            rows = slice(start, start + size)
            yield rows, self.head(self.hidden[rows])


def _likeliest(logits: Tensor) -> list[Shortlist]:
    top = logits.topk(min(SHORTLIST + TIE_ROOM, logits.shape[1]), sorted=False)
    ids, order = top.indices.sort(1)
    values = _host(top.values.gather(1, order))
    lists = list(map(Shortlist, _host(ids), values))
    floors = values.min(1, keepdims=True)
    for row in np.flatnonzero((values > floors).sum(1) < SHORTLIST):  # a tie may have been cut
        whole = _host(logits[row])
        kept = np.flatnonzero(~(whole < floors[row]))  # NaN is kept too, for the sampler to report
        lists[row] = Shortlist(kept, whole[kept])
    return lists


def _host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
