"""The three measures. They follow lm-evaluation-harness, so that its published figures can be compared."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, tee

import numpy as np

from glassgpt.api import Model
from glassgpt.errors import GlassGPTError, check_int
from glassgpt.evaluation.estimates import Mean, Result
from glassgpt.evaluation.questions import Question, read_passages, read_questions
from glassgpt.evaluation.texts import blame, can_reread, count_bytes, read_texts
from glassgpt.files import PathLike
from glassgpt.progress import progress
from glassgpt.scoring.scorer import Continuation, Window
from glassgpt.scoring.scores import add_up


def perplexity(
    lm: Model,
    path: PathLike,
    *,
    field: str | None = None,
    lines: bool = False,
    bos: bool = False,
    stride: int | None = None,
    limit: int | None = None,
    encoding: str = "utf-8",
) -> Result:
    """Perplexity for each token, and bits for each byte, over a file's texts or their first `limit` scored tokens."""
    texts = partial(read_texts, path, field, lines, encoding)
    windows: Iterable[Window] = (one for text in texts() for one in lm.scorer.windows(text.pieces(lm), bos, stride))
    if limit is None:
        total = count_bytes(texts()) if can_reread(path) else None
    else:
        total = check_int("limit", limit, 1)
        windows = _first_targets(windows, total)
    loss, bits = Mean(), Mean()
    with progress("Scoring", total) as advance:
        for window, scores in lm.scorer.read(window for window in windows if window.targets):
            totals = add_up(lm.tokenizer, window.targets, scores.logprobs)
            loss.add(-totals.logprob, totals.tokens)
            bits.add(totals.surprisal, totals.bytes)
            advance(totals.tokens if limit else totals.bytes)
    if not loss.samples:
        raise GlassGPTError(f"{path} has nothing to score: a text needs two tokens, or one and --bos")
    counts = {"tokens": int(loss.units), "bytes": int(bits.units)}
    return Result(counts, {"perplexity": loss.estimate().exp(), "bits_per_byte": bits.estimate()})


def cloze(
    lm: Model, path: PathLike, *, field: str | None = None, limit: int | None = None, encoding: str = "utf-8"
) -> Result:
    """How often every token of a passage's last word is the likeliest, and the perplexity for each such word."""
    right, loss = Mean(), Mean()
    for _, (word,) in _ask(lm, path, partial(read_passages, path, field, encoding), limit):
        right.add(word.greedy)
        loss.add(-word.logprob)
    counts = {"items": right.samples, "correct": int(right.amount)}
    return Result(counts, {"accuracy": right.estimate(), "perplexity": loss.estimate().exp()})


def choice(lm: Model, path: PathLike, *, limit: int | None = None, encoding: str = "utf-8") -> Result:
    """How often the right choice is the likeliest: as it is, and with log-probabilities divided by characters."""
    plain, normalized = Mean(), Mean()
    for question, ratings in _ask(lm, path, partial(read_questions, path, encoding), limit):
        logprobs = np.array([rating.logprob for rating in ratings])
        plain.add(_credit(logprobs, question.label))
        normalized.add(_credit(logprobs / [len(text) for text in question.choices], question.label))
    return Result(
        {"items": plain.samples}, {"accuracy": plain.estimate(), "normalized_accuracy": normalized.estimate()}
    )


def encode_pair(lm: Model, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """Encode the joined text and split its ids, so that the model sees the tokens that it would in running text."""
    before, whole = lm.encode(context.rstrip()), lm.encode(context + continuation)
    shared = next((i for i, pair in enumerate(zip(before, whole, strict=False)) if pair[0] != pair[1]), len(before))
    return whole[:shared], whole[shared:]


def _credit(values: np.ndarray, label: int) -> float:
    """A tie earns what a guess among the tied would. Taking the first would favour pairs, whose first is right."""
    best = values == values.max()
    return float(best[label] / max(1, best.sum()))


def _ask(
    lm: Model, path: PathLike, read: Callable[[], Iterator[Question]], limit: int | None
) -> Iterator[tuple[Question, list[Continuation]]]:
    if limit is not None:
        limit = min(check_int("limit", limit, 1), 1 << 62)
    total = sum(1 for _ in islice(read(), limit)) if can_reread(path) else limit  # also finds a malformed row early
    ahead, questions = tee(islice(read(), limit))
    ratings = lm.scorer.continuations(pair for question in ahead for pair in _pairs(lm, question))
    question = None
    with progress("Scoring", total) as advance:
        for question in questions:
            yield question, list(islice(ratings, len(question.choices)))
            advance(1)
    if question is None:
        raise GlassGPTError(f"{path} holds no items")


def _pairs(lm: Model, question: Question) -> list[tuple[list[int], list[int]]]:
    with blame(question.record):
        return [encode_pair(lm, question.context, question.continuation(text)) for text in question.choices]


def _first_targets(windows: Iterable[Window], count: int) -> Iterator[Window]:
    for window in windows:
        yield window._replace(tokens=window.tokens[: window.score_from + count])
        if (count := count - len(window.targets)) <= 0:
            return
