"""The bias and the penalties, from running counts, so that a token costs the same however many came before."""

from collections.abc import Sequence

import numpy as np

from glassgpt.backend import Floats, Ids, Mask
from glassgpt.decoding.sampling import Sampling


class Penalties:
    """One sequence's. Each method answers for the token that follows the sequence and then `drafts`."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], vocabulary: int) -> None:
        self.sampling = sampling
        self._bias = np.zeros(vocabulary, np.float32)
        self._bias[list(sampling.logit_bias or ())] = list((sampling.logit_bias or {}).values())
        self._biased = self._bias != 0
        self._written = np.zeros(vocabulary, np.int32)
        self._seen = np.zeros(vocabulary, np.bool_)
        if sampling.repetition_penalty:  # the other two ignore the prompt
            self._seen[list(prompt)] = True

    def append(self, token: int) -> None:
        self._seen[token] = True
        self._written[token] += 1

    def affected(self, drafts: Sequence[int] = ()) -> Mask:
        """The tokens whose logits may change."""
        if not self.sampling.penalises:
            return self._biased
        affected = self._biased | self._seen
        affected[list(drafts)] = True
        return affected

    def apply(self, ids: Ids, logits: Floats, drafts: Sequence[int] = ()) -> Floats:
        sampling, logits = self.sampling, logits + self._bias[ids]
        drafted = (ids == np.array(drafts)[:, None]).sum(axis=0) if drafts else 0
        if penalty := sampling.repetition_penalty:
            seen = self._seen[ids] | (drafted > 0)
            logits = np.where(seen, np.where(logits < 0, logits * penalty, logits / penalty), logits)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = self._written[ids] + drafted
            logits -= np.where(counts > 0, sampling.presence_penalty + sampling.frequency_penalty * counts, 0)
        return logits
