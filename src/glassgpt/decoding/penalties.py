"""The bias and the penalties, from running counts, so that a token costs the same however many came before."""

from collections.abc import Sequence

import numpy as np

from glassgpt.backend import Floats
from glassgpt.decoding.sampling import Sampling


class Penalties:
    """One sequence's."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], vocabulary: int) -> None:
        self.sampling = sampling
        bias = sampling.logit_bias or {}
        self._biased, self._bias = np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)
        self._seen = np.zeros(vocabulary, np.bool_)  # in the prompt too
        self._seen[list(prompt)] = True
        self._written = np.zeros(vocabulary, np.int32)

    def append(self, token: int) -> None:
        self._seen[token] = True
        self._written[token] += 1

    def apply(self, row: Floats, drafts: Sequence[int] = ()) -> Floats:
        """Adjust a whole row of logits, for the token that follows the sequence and then `drafts`."""
        sampling, row = self.sampling, row.copy()
        row[self._biased] += self._bias
        unseen = {token for token in drafts if not self._seen[token]}
        seen = np.concatenate([np.flatnonzero(self._seen), np.fromiter(unseen, np.int64)])
        logits = row[seen]
        if penalty := sampling.repetition_penalty:
            logits = np.where(logits < 0, logits * penalty, logits / penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = self._written[seen]
            for token in drafts:
                counts += seen == token
            logits -= np.where(counts > 0, sampling.presence_penalty + sampling.frequency_penalty * counts, 0)
        row[seen] = logits
        return row
