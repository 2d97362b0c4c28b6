"""Logits that are reduced on the device, so that little crosses to the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from glassgpt.backend import SHORTLIST, Floats, Ids, Logits, Mask, TargetScores
from glassgpt.nn.model import GPTModel
from glassgpt.torch_backend.runtime import Runtime

CHUNK_LOGITS = 1 << 24  # how many exist at a time
TIE_ROOM = 8


@dataclass(frozen=True)
class TorchLogits(Logits):
    model: GPTModel
    runtime: Runtime
    hidden: Tensor  # [rows, D], before the final norm

    def select(self, rows: Sequence[int]) -> "TorchLogits":
        if list(rows) == list(range(len(self.hidden))):  # an index would make the host wait for the device
            return self
        return replace(self, hidden=self.hidden[list(rows)])

    def array(self) -> Floats:
        result = np.empty((len(self.hidden), self.model.cfg.vocab_size), np.float32)
        with self.runtime.active():
            for rows, logits in self._chunks():
                torch.from_numpy(result[rows]).copy_(logits)
        return result

    def shortlists(self) -> list[tuple[Ids, Floats]]:
        result = []
        size = min(SHORTLIST + TIE_ROOM, self.model.cfg.vocab_size)
        with self.runtime.active():
            for _, logits in self._chunks():
                top = logits.topk(size, sorted=False)
                ids, order = top.indices.sort(1)
                values = _host(top.values.gather(1, order))
                lists = list(zip(_host(ids), values, strict=True))
                floors = values.min(1, keepdims=True)
                for row in np.flatnonzero((values > floors).sum(1) < SHORTLIST):  # a tie may have been cut
                    whole = _host(logits[row])
                    kept = np.flatnonzero(~(whole < floors[row]))  # NaN is kept too, for the sampler to report
                    lists[row] = kept, whole[kept]
                result += lists
        return result

    def score(self, targets: Sequence[int], mask: Mask | None = None) -> TargetScores:
        count = len(self.hidden)
        scores = TargetScores(np.empty(count), np.empty(count, np.int64), np.empty(count), np.full(count, np.nan))
        with self.runtime.active():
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
                scores.entropies[rows] = np.log(total) - _host(weights.mul_(logits).sum(1)) / total
        return scores

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        size = max(1, CHUNK_LOGITS // self.model.cfg.vocab_size)
        for start in range(0, len(self.hidden), size):
            rows = slice(start, start + size)
            yield rows, self.model.out_head(self.model.final_norm(self.hidden[rows].float()))


def _host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
