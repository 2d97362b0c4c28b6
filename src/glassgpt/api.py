"""The model that `glassgpt.load` returns: a thin face over decoding, scoring and inspection."""

import reprlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import glassgpt
from glassgpt.backend import Backend, Floats
from glassgpt.checkpoint import Checkpoint, hf
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampling import RAW, Sampling, likeliest, log_softmax
from glassgpt.decoding.scheduler import Scheduler
from glassgpt.edits import Edit, Edits, LayerHead, list_edits
from glassgpt.errors import GlassGPTError, GlassGPTWarning, check_int, check_names, warn_if_cut
from glassgpt.files import PathLike
from glassgpt.inspection import Inspection, Sweep, Tracer, patch
from glassgpt.prompts import Prompt, Prompts
from glassgpt.results import Activity, Candidate, Generation, Prediction, Stream
from glassgpt.scoring.scorer import Scorer
from glassgpt.scoring.scores import Rating, Score
from glassgpt.template import EXAMPLE, ChatTemplate, is_chat
from glassgpt.tokenizer import TextOrIds, check_ids

if TYPE_CHECKING:
    from glassgpt.server.notebook import Explorer

AnyEdits = Edit | Iterable[Edit] | None


class Model:
    """A loaded model. Several threads may call it at once; their requests then share a batch.

    A prompt is a string, a list of token ids, or chat messages such as [{"role": "user", "content": "Hello"}].
    """

    def __init__(self, checkpoint: Checkpoint, backend: Backend, drafts: bool = True) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.tokenizer = checkpoint.tokenizer
        self.backend = backend
        self.context = backend.context  # the most tokens that it reads at once
        self.scheduler = Scheduler(backend, drafts)
        self.scorer = Scorer(self.scheduler, self.tokenizer)
        self._prompts = Prompts(checkpoint, self.context)
        self._hinted = False

    def __repr__(self) -> str:
        if self.checkpoint.difference:
            return f"Model(a module of your own: {self.checkpoint.difference})"
        return f"Model({', '.join(f'{name}={value!r}' for name, value in self.config.changed().items())})"

    # Predicting

    def logits(self, prompt: Prompt, *, edits: AnyEdits = None) -> Floats:
        """The logits after each token of the prompt: [T, V]."""
        ids, dropped = self.window(prompt)
        warn_if_cut(dropped)
        return self.scheduler.logits(ids, len(ids), self._check_edits(edits, len(ids), dropped))

    def predict(
        self, prompt: Prompt, top: int = 10, *, choices: Sequence[str] | None = None, edits: AnyEdits = None
    ) -> Prediction:
        """The probability of every next token, and the `top` likeliest. With `choices`, that of each whole string."""
        self._require_language_model("predict")
        check_int("top", top, 0)
        if choices is not None:
            return self._choose(prompt, choices, edits)
        ids, dropped = self.window(prompt)
        row = self.scheduler.logits(ids, 1, self._check_edits(edits, len(ids), dropped))[0]
        chances = RAW.probabilities(row)
        best = [Candidate(i, self.tokenizer.token_text(i), float(chances[i])) for i in likeliest(row, top)]
        return Prediction(chances.astype(np.float32), best, dropped)

    def classify(self, texts: Iterable[Prompt], *, pad_to: int | None = None) -> list[Prediction]:
        """A classifier's labels for each text, likeliest first. A text longer than the context loses its end.

        pad_to: cut or pad each text to this many tokens, for a classifier that was trained so, as the book's is.
        """
        return list(self.classify_each(texts, pad_to=pad_to))

    def classify_each(self, texts: Iterable[Prompt], *, pad_to: int | None = None) -> Iterator[Prediction]:
        """`classify`, lazily and in order, so that memory does not grow with the input."""
        if not self.config.labels:
            raise GlassGPTError("this is a language model, with no labels; train a classifier on a column of labels")
        if pad_to is not None:
            pad_to = check_int("pad_to", pad_to, 1, self.context)
        ahead, behind = tee(self._prompts.front(text, pad_to) for text in _several(texts, "classify", "[text]"))
        rows = zip(self.scheduler.last_logits(ids for ids, _ in ahead), behind, strict=True)
        return (Prediction.ranking(self.config.labels, log_softmax(row), dropped) for row, (_, dropped) in rows)

    # Generating

    def generate(
        self, prompt: Prompt, max_tokens: int = Sampling.max_tokens, *, edits: AnyEdits = None, **settings: Any
    ) -> Generation:
        """Continue a prompt, or answer messages.

        The settings and their defaults: temperature=0.8 (0 is greedy), top_k=50, top_p=None, min_p=None,
        repetition_penalty=None, seed=None, stop=None, ignore_eos=False, presence_penalty=0, frequency_penalty=0,
        logit_bias=None, schema=None (a JSON schema or a pydantic class), regex=None.
        """
        return next(self.run(self._prepare_all([prompt], max_tokens, settings, edits)))

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int = Sampling.max_tokens,
        *,
        edits: AnyEdits = None,
        **settings: Any,
    ) -> list[Generation]:
        """Continue many prompts at once. Each gets the text that `generate` would give it."""
        prompts = _several(prompts, "generate_batch", "generate")
        return list(self.run(self._prepare_all(prompts, max_tokens, settings, edits)))

    def stream(
        self, prompt: Prompt, max_tokens: int = Sampling.max_tokens, *, edits: AnyEdits = None, **settings: Any
    ) -> Stream:
        """An iterator of `generate`'s text, piece by piece. Afterwards its `result` is what `generate` returns."""
        [stream] = self._prepare_all([prompt], max_tokens, settings, edits)
        warn_if_cut(stream.dropped)
        return stream

    # Scoring

    def score(
        self,
        text: TextOrIds,
        bos: bool = False,
        stride: int | None = None,
        *,
        prompt: Prompt | None = None,
        window: int | None = None,
        edits: AnyEdits = None,
    ) -> Score:
        """Rate every token and word of a text of any length.

        bos: put end-of-text first, so that the first token is scored too.
        stride: how many tokens each window after the first scores; by default, half the window.
        prompt: is read before the text, and not scored.
        window: how many tokens the model reads at once; by default its context, up to 4,096.
        """
        return self.score_batch([text], bos, stride, prompt=prompt, window=window, edits=edits)[0]

    def score_batch(
        self, texts: Iterable[TextOrIds], bos: bool = False, stride: int | None = None, **options: Any
    ) -> list[Score]:
        """Score many texts at once, each as `score` would with the same arguments."""
        check_names(options, ("bos", "stride", "prompt", "window", "edits"))
        return list(self.score_each(_several(texts, "score_batch", "score"), bos, stride, **options))

    def score_each(
        self,
        texts: Iterable[Any],
        bos: bool = False,
        stride: int | None = None,
        *,
        prompt: Prompt | None = None,
        window: int | None = None,
        edits: AnyEdits = None,
        parts: str | None = None,
    ) -> Iterator[Score]:
        """`score_batch`, lazily. With parts="tokens" or "words", a long text comes as several scores, cut there."""
        self._require_language_model("score")
        if not isinstance(bos, int | np.bool_ | None):  # as in score(context, continuation)
            raise GlassGPTError(f"bos must be true or false, not {reprlib.repr(bos)}; give a context as `prompt`")
        texts = map(_not_chat, _several(texts, "score_each", "score"))
        return self.scorer.score(texts, bos, stride, window, self._worded(prompt), self._list_edits(edits), parts)

    def rate(self, pairs: Iterable[tuple[Prompt, TextOrIds]], edits: AnyEdits = None) -> Iterator[Rating]:
        """The log-probability of each (context, continuation), lazily. Neighbours read a common context once."""
        self._require_language_model("score")
        worded = ((self._worded(context), after) for context, after in map(_pair, pairs))
        return self.scorer.rate(worded, self._list_edits(edits))

    # Looking inside

    def inspect(
        self, prompt: Prompt, off: Iterable[LayerHead] = (), *, edits: AnyEdits = None, bos: bool = False
    ) -> Inspection:
        """Activations, attention, the logit lens and attribution, with the (layer, head) pairs in `off` zeroed.

        bos: put the start token first, unless the prompt has it already.
        """
        return Inspection(self._tracer(), prompt, off, edits, bos)

    def activations(
        self,
        prompts: Iterable[Prompt],
        site: str,
        layer: int | None = None,
        head: int | None = None,
        position: int | None = None,
        *,
        edits: AnyEdits = None,
        bos: bool = False,
    ) -> list[Floats]:
        """`inspect(prompt).activation(site, layer, head)` for each of many prompts, read in shared batches.

        position: keep only that token's row.
        """
        prompts = _several(prompts, "activations", "inspect")
        return self._tracer().activations(prompts, site, layer, head, bos, edits, position)

    def patch(
        self,
        source: Prompt | Sequence[Prompt],
        target: Prompt | Sequence[Prompt],
        answer: str | int | Sequence[str | int],
        minus: str | int | Sequence[str | int] | None = None,
        site: str = "residual",
        *,
        layers: Iterable[int] | None = None,
        edits: AnyEdits = None,
        bos: bool = False,
    ) -> Sweep:
        """Run `target` with one activation at a time taken from `source`. Lists of pairs give their mean."""
        return patch(self._tracer(), source, target, answer, minus, site, layers, bos, edits)

    def explore(self, port: int = 0) -> "Explorer":
        """Serve the explorer for this model in the background. A notebook shows the result; `.stop()` ends it."""
        return glassgpt.explore({"model": self}, port)

    # Text and files

    @property
    def chat_template(self) -> ChatTemplate | None:
        """What words messages for this model, if it has anything."""
        return self._prompts.chat_template

    def is_bare(self, prompt: Prompt) -> bool:
        """Whether this is a chat model and a plain string, which it would continue instead of answering."""
        return self._prompts.is_bare(prompt)

    def encode(self, prompt: Prompt) -> list[int]:
        """All of a prompt's ids, checked against the vocabulary. Nothing is added to a string."""
        return self._prompts.encode(prompt)

    def window(self, prompt: Prompt, bos: bool = False) -> tuple[list[int], int]:
        """The ids that the model reads for a prompt, and how many were cut from its front to fit the context."""
        return self._prompts.window(prompt, bos)

    def save(self, folder: PathLike) -> None:
        """Write the weights, the tokenizer and any chat template as a Hugging Face folder."""
        hf.write(self.checkpoint, Path(folder))

    # For programs that run many texts at their own pace, such as a server

    def prepare(self, prompt: Prompt, sampling: Sampling, *, edits: AnyEdits = None, **options: Any) -> Stream:
        """A checked stream that has not started. `options` are `Request`'s: score_from, alternatives and choice."""
        self._require_language_model("generate")
        if sampling.logit_bias:  # its ids are whole numbers, so the two ends will do
            check_ids([min(sampling.logit_bias), max(sampling.logit_bias)], self.config.vocab_size)
        ids, dropped = self.window(prompt)
        checked = self._check_edits(edits, len(ids), dropped, sampling.max_tokens)
        return Stream(Request(ids, sampling, self.tokenizer, dropped=dropped, edits=checked, **options), self.scheduler)

    def run(self, streams: Iterable[Stream]) -> Iterator[Generation]:
        """Finish streams in a batch, lazily and in order."""
        return map(Generation.of, self.scheduler.run(stream.request for stream in streams))

    def start(self, streams: Iterable[Stream]) -> None:
        """Queue streams as one caller, who shares the model fairly with others. Never waits; `step` does the work."""
        self.scheduler.submit([stream.request for stream in streams])

    def step(self) -> None:
        """Advance everything that has been started."""
        self.scheduler.step()

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    @property
    def activity(self) -> Activity:
        return Activity.of(self.scheduler)

    def warm_up(self) -> None:
        """Load the kernels and make the draft model now, so that the first request does not wait for them."""
        if self.config.labels:
            self.scheduler.logits([0], 1)
        else:
            self.scheduler.calibrate()
            self.generate([0], 16, temperature=0, ignore_eos=True)

    def forget(self) -> None:
        """Drop what is cached of earlier prompts."""
        self.scheduler.forget()

    def _choose(self, prompt: Prompt, choices: Any, edits: AnyEdits) -> Prediction:
        names = [] if isinstance(choices, str) or not isinstance(choices, Iterable) else list(choices)
        if not (names and all(isinstance(name, str) for name in names)):
            raise GlassGPTError('`choices` must be a list of strings, such as [" yes", " no"]')
        context = self._worded(prompt)
        ratings = list(self.rate(((context, name) for name in names), edits))
        logprobs = np.array([rating.logprob for rating in ratings])
        return Prediction.ranking(names, logprobs, max(rating.dropped for rating in ratings))

    def _prepare_all(
        self, prompts: Iterable[Prompt], max_tokens: int, settings: dict[str, Any], edits: AnyEdits
    ) -> list[Stream]:
        """All at once, so that a bad prompt is found before any work is done."""
        check_names(settings, [one.name for one in fields(Sampling)])
        sampling, edits, streams = Sampling(max_tokens, **settings), list_edits(edits), []
        for prompt in prompts:
            streams.append(self.prepare(prompt, sampling, edits=edits))
            if not self._hinted and self.is_bare(prompt):
                self._hinted = True
                hint = f"this chat model only continues a plain string; for an answer, give it messages: {EXAMPLE}"
                warnings.warn(hint, GlassGPTWarning, stacklevel=3)
        return streams

    def _check_edits(self, edits: AnyEdits, length: int, dropped: int, new_tokens: int = 0) -> Edits:
        return Edits.check(self._list_edits(edits), self.config, length, new_tokens, dropped)

    def _list_edits(self, edits: AnyEdits) -> list[Edit]:
        if listed := list_edits(edits):
            self.checkpoint.require_stock("an edit")
        return listed

    def _worded(self, prompt: Any) -> Any:
        """Messages as ids. A string stays one, so that it can be tokenised together with what follows."""
        return self.encode(prompt) if is_chat(prompt) else prompt

    def _tracer(self) -> Tracer:
        return Tracer(self.checkpoint, self.scheduler, self.window)

    def _require_language_model(self, call: str) -> None:
        if self.config.labels:
            raise GlassGPTError(f"this model is a classifier, so it cannot {call}; use classify")


def _several(prompts: Any, call: str, for_one: str) -> Iterable[Any]:
    """A string, a conversation or a data frame can be iterated over too, and would be taken for many prompts."""
    if hasattr(prompts, "columns"):
        raise GlassGPTError(f"{call} takes a list of texts; give it one column of the table")
    if isinstance(prompts, str | bytes | dict) or is_chat(prompts) or not isinstance(prompts, Iterable):
        raise GlassGPTError(f"{call} takes a list of texts; for one, use {for_one}")
    return prompts


def _pair(pair: Any) -> Sequence[Any]:
    """A string of two characters, or a dict of two keys, would unpack too."""
    if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
        raise GlassGPTError(f"rate takes a list of (context, continuation) pairs, and {reprlib.repr(pair)} is not one")
    return list(pair)


def _not_chat(text: Any) -> Any:
    if is_chat(text):
        raise GlassGPTError("messages cannot be scored whole; give them as `prompt`, and the reply as the text")
    return text
