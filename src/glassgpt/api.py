"""The model that `glassgpt.load` returns."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from glassgpt.backend import Backend, Floats
from glassgpt.checkpoint import Checkpoint, hf
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampling import RAW, Sampling, likeliest
from glassgpt.decoding.scheduler import Scheduler
from glassgpt.errors import GlassGPTError, check_int
from glassgpt.files import PathLike
from glassgpt.inspection import Head, Inspection
from glassgpt.scoring.scorer import Scorer
from glassgpt.scoring.scores import Score
from glassgpt.text.chunks import split_text
from glassgpt.tokenizer import check_ids

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Candidate:
    id: int
    text: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    probabilities: Floats = field(repr=False)  # [V]
    top: list[Candidate]
    dropped: int  # tokens cut from the front of a prompt longer than the context


@dataclass(frozen=True)
class Generation:
    text: str
    ids: list[int]  # the new tokens, without a closing end-of-text
    finish_reason: str  # "length", or "stop" for a stop string or end-of-text
    dropped: int

    @classmethod
    def of(cls, request: Request) -> "Generation":
        ids = request.generated[: -1 if request.ended_by_eos else None]
        return cls("".join(request.pieces), ids, str(request.finish_reason), request.dropped)


class Model:
    """A loaded model. Several threads may call it at once; their requests then share a batch."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, drafts: bool = True) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.tokenizer = checkpoint.tokenizer
        self.backend = backend
        self.scheduler = Scheduler(backend, drafts)
        self.scorer = Scorer(self.scheduler, self.tokenizer)

    def __repr__(self) -> str:
        return f"Model({self.config})"

    def logits(self, prompt: Prompt) -> Floats:
        """The logits after each token of the prompt: [T, V]."""
        ids, dropped = self.window(prompt)
        warn_if_cut(dropped)
        return self.scheduler.logits(ids, len(ids))

    def predict(self, prompt: Prompt, top: int = 10) -> Prediction:
        """The probability of every next token, and the `top` likeliest."""
        check_int("top", top, 0)
        ids, dropped = self.window(prompt)
        row = self.scheduler.logits(ids, 1)[0]
        chances = RAW.probabilities(row)
        best = [Candidate(i, self.tokenizer.token_text(i), float(chances[i])) for i in likeliest(row, top)]
        return Prediction(chances.astype(np.float32), best, dropped)

    def generate(self, prompt: Prompt, max_tokens: int = Sampling.max_tokens, **settings: Any) -> Generation:
        """Continue a prompt.

        The settings and their defaults: temperature=0.8 (0 is greedy), top_k=50, top_p=None, min_p=None,
        repetition_penalty=None, seed=None, stop=None, ignore_eos=False, presence_penalty=0, frequency_penalty=0,
        logit_bias=None.
        """
        return self.generate_batch([prompt], max_tokens, **settings)[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], max_tokens: int = Sampling.max_tokens, **settings: Any
    ) -> list[Generation]:
        """Continue many prompts at once. Each gets the text that `generate` would give it."""
        if isinstance(prompts, str):
            raise GlassGPTError("generate_batch takes a list of prompts; for one prompt, use generate")
        sampling = Sampling(max_tokens, **settings)
        requests = [self.request(prompt, sampling) for prompt in prompts]
        return [Generation.of(request) for request in self.scheduler.run(requests)]

    def stream(self, prompt: Prompt, max_tokens: int = Sampling.max_tokens, **settings: Any) -> Iterator[str]:
        """Yield `generate`'s text piece by piece, in whole characters."""
        request = self.request(prompt, Sampling(max_tokens, **settings))
        warn_if_cut(request.dropped)
        return (request.pieces[i] for i in self.scheduler.stream(request) if request.pieces[i])

    def inspect(self, prompt: Prompt, off: Iterable[Head] = ()) -> Inspection:
        """Embeddings, attention, hidden states and the logit lens, with the (layer, head) pairs in `off` zeroed."""
        return Inspection(self.checkpoint, self.scheduler, *self.window(prompt), off)

    def score(self, text: Prompt, bos: bool = False, stride: int | None = None) -> Score:
        """Rate every token and word of a text of any length.

        bos: put end-of-text first, so that the first token is scored too.
        stride: how many tokens each window after the first scores; by default, half the context.
        """
        return self.score_batch([text], bos, stride)[0]

    def score_batch(self, texts: Iterable[Prompt], bos: bool = False, stride: int | None = None) -> list[Score]:
        """Score many texts at once, each as `score` would."""
        if isinstance(texts, str):
            raise GlassGPTError("score_batch takes a list of texts; for one text, use score")
        return list(self.scorer.score([[self.encode(text)] for text in texts], bos, stride))

    def save(self, folder: PathLike) -> None:
        """Write the float32 weights and the tokenizer as a Hugging Face GPT-2 folder."""
        hf.write(self.checkpoint, Path(folder))

    def encode(self, text: Prompt) -> list[int]:
        """The ids of a string, or a list of ids itself, checked against the vocabulary."""
        return [token for piece in self._pieces(text) for token in piece]

    def window(self, prompt: Prompt) -> tuple[list[int], int]:
        """The ids that the model reads for a prompt, and how many were cut from its front to fit the context."""
        ids, total = list[int](), 0
        for piece in self._pieces(prompt):
            ids, total = (ids + piece)[-self.config.context_length :], total + len(piece)
        return ids or self.encode([self.tokenizer.start_id]), total - len(ids)

    def request(self, prompt: Prompt, sampling: Sampling, **options: Any) -> Request:
        """A checked request for `self.scheduler`."""
        check_ids(list(sampling.logit_bias or ()), self.config.vocab_size)
        ids, dropped = self.window(prompt)
        return Request(ids, sampling, self.tokenizer, dropped=dropped, **options)

    def _pieces(self, text: Prompt) -> Iterator[list[int]]:
        """A text's ids a piece at a time, because the tokenizer takes over 100 bytes of memory for each character."""
        if not isinstance(text, str):
            yield check_ids(text, self.config.vocab_size)
            return
        self.tokenizer.check_text(text)  # here, an error can give its place in the whole
        for piece in split_text([text], self.tokenizer):
            yield check_ids(self.tokenizer.encode(piece), self.config.vocab_size)


def warn_if_cut(dropped: int) -> None:
    """For results that have no place to say so."""
    if dropped:
        warnings.warn(f"the prompt is longer than the context: its first {dropped:,} tokens were cut", stacklevel=3)


def load(*arguments: Any, **options: Any) -> Model:  # until training imports it from glassgpt.loading
    import glassgpt

    return glassgpt.load(*arguments, **options)
