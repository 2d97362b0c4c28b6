"""One sequence's job and its progress."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from glassgpt.backend import Floats, Ids, TargetScores
from glassgpt.decoding.sampling import Doubles, Sampling, contenders, gumbel_noise, likeliest, log_softmax
from glassgpt.decoding.text import TextStream
from glassgpt.tokenizer import Tokenizer

Candidates = tuple[Ids, Floats]  # token ids and their logits: a shortlist or a whole row
Options = tuple[Ids, Doubles]  # the ids that the sampling settings leave, and their log-weights


class TokenLogprob(NamedTuple):
    """A token's raw log-probability, before any sampling setting."""

    id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at its position


class Request:
    """A prompt to read, perhaps to score, and perhaps to continue.

    The prompt is valid ids that fit the context. With max_tokens 0 its last token is never read, so it may be one
    longer. `score_from` is the index, from 1, of the first prompt token to score: into `scores`, or into `logprobs` if
    `alternatives` says how many of the likeliest tokens to record too. Generated tokens then get `logprobs` as well.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        tokenizer: Tokenizer,
        *,
        score_from: int | None = None,
        alternatives: int | None = None,
        dropped: int = 0,
    ) -> None:
        self.sampling, self.tokenizer, self.alternatives = sampling, tokenizer, alternatives
        self.dropped = dropped  # tokens cut from the front of the prompt
        self.tokens = list(prompt)  # grows as tokens are generated, end-of-text included
        self.prompt_length = len(prompt)
        self.score_from = len(prompt) if score_from is None else score_from
        self.seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed)
        self.fits_shortlist = sampling.fits_shortlist and alternatives is None

        self.pieces: list[str] = []  # the text that each generated token released
        self.scores: list[TargetScores] = []
        self.logprobs: list[TokenLogprob] = []
        self.ended_by_eos = False
        self.finish_reason: str | None = None  # "length", "stop" or "cancelled"; set last, after all results
        self._text = TextStream(sampling.stops)
        if sampling.max_tokens == 0 and self.score_from >= len(prompt):
            self.finish_reason = "length"

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_tokens - (len(self.tokens) - self.prompt_length)

    def cancel(self) -> None:
        """Stop the work, from any thread. The scheduler frees the slot at its next step."""
        self.finish_reason = self.finish_reason or "cancelled"

    def options(self, candidates: Candidates, drafts: Sequence[int] = ()) -> Options:
        """What may come after this request's tokens and then `drafts`."""
        ids, logits = candidates
        if self.sampling.adjusts_logits:
            logits = self.sampling.adjust(logits, self.tokens[: self.prompt_length], [*self.generated, *drafts])
        return self.sampling.filter(ids, logits)

    def with_noise(self, options: Options, ahead: int = 0) -> Options:
        """The options for the token `ahead` places after the next one, with scores of which the highest wins."""
        ids, weights = options
        if len(ids) == 1:
            return options
        step = self.tokenizer.size, self.seed, len(self.tokens) + ahead
        if len(ids) > 4096:  # two logarithms for each of a whole vocabulary take a third of a millisecond
            kept = contenders(ids, weights, *step)
            ids, weights = ids[kept], weights[kept]
        return ids, weights + gumbel_noise(ids, *step)

    def draw(self, options: Options, ahead: int = 0) -> int:
        ids, scores = self.with_noise(options, ahead)
        return int(ids[scores.argmax()])

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.ended_by_eos = token in self.tokenizer.eos_ids and not self.sampling.ignore_eos
        last = self.ended_by_eos or self.tokens_left == 0
        self.pieces.append(self._text.add(b"" if self.ended_by_eos else self.tokenizer.token_bytes(token), last))
        if self.ended_by_eos or self._text.stopped:
            self.finish_reason = "stop"
        elif last:
            self.finish_reason = "length"

    def record_logprob(self, token: int, row: Floats) -> None:
        logprobs = log_softmax(row)
        top = [(i, float(logprobs[i])) for i in likeliest(row, self.alternatives or 0)]
        self.logprobs.append(TokenLogprob(token, float(logprobs[token]), top))
