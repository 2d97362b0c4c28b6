"""The three measures. They follow lm-evaluation-harness, so that its published figures can be compared."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from functools import partial
from itertools import islice, tee
from typing import Any

import numpy as np

from glassgpt.api import Model
from glassgpt.errors import GlassGPTError, check_int, check_names
from glassgpt.evaluation.estimates import Mean, Result
from glassgpt.evaluation.questions import Question, read_passages, read_questions
from glassgpt.progress import progress
from glassgpt.scoring.scores import Rating, Score, Totals
from glassgpt.text.inputs import Reading, Source, can_reread, checked, count_bytes, describe, read_texts
from glassgpt.text.records import Record, blame

OnItem = Callable[[Record | None, dict[str, Any]], None]  # takes an item's row of the input, and its results


def perplexity(
    lm: Model,
    path: Source,
    *,
    bos: bool = False,
    stride: int | None = None,
    window: int | None = None,
    limit: int | None = None,
    on_item: OnItem | None = None,
    **reading: Any,
) -> Result:
    """Perplexity for each token, and bits for each byte, over a file's texts or their first `limit` scored tokens."""
    read = partial(read_texts, path, _reading(reading))
    if limit is None:
        total = count_bytes(read()) if can_reread(path) else None
    else:
        total = limit = check_int("limit", limit, 1)
    ahead, texts = tee(read())
    parts = lm.score_each(checked(ahead, lm.tokenizer), bos, stride, window=window, parts="tokens")
    loss, bits, settings, room = Mean(), Mean(), {}, limit or sys.maxsize
    with progress("Scoring", total) as advance:
        for text in texts:
            samples: list[Totals] = []
            for part in parts:
                added = _add_by_window(samples, part, room)
                room -= added.tokens
                advance(added.tokens if limit else added.bytes)
                settings = {"window": part.window, "stride": part.stride}
                if part.last or not room:
                    break
            for sample in samples:
                loss.add(-sample.logprob, sample.tokens)
                bits.add(sample.surprisal, sample.bytes)
            if on_item:
                on_item(text.record, {"text": text.string if text.record else None, **sum(samples, Totals()).as_row()})
            if not room:
                break
    if not loss.samples:
        raise GlassGPTError(f"{describe(path)} has nothing to score: a text needs two tokens, or one and `bos=True`")
    counts = {"tokens": int(loss.units), "bytes": int(bits.units)}
    return Result(counts, {"perplexity": loss.estimate().exp(), "bits_per_byte": bits.estimate()}, settings)


def cloze(
    lm: Model, path: Source, *, limit: int | None = None, on_item: OnItem | None = None, **reading: Any
) -> Result:
    """How often every token of a passage's last word is the likeliest, and the perplexity for each such word."""
    right, loss = Mean(), Mean()
    for question, (word,) in _ask(lm, path, partial(read_passages, path, _reading(reading)), limit):
        right.add(word.greedy)
        loss.add(-word.logprob)
        if on_item:
            texts = {"context": question.context, "word": question.choices[0].lstrip()}
            on_item(question.record, texts | {"tokens": len(word.ids), "logprob": word.logprob, "correct": word.greedy})
    counts = {"items": right.samples, "correct": int(right.amount)}
    return Result(counts, {"accuracy": right.estimate(), "perplexity": loss.estimate().exp()})


def choice(
    lm: Model,
    path: Source,
    *,
    limit: int | None = None,
    on_item: OnItem | None = None,
    read_as: str | None = None,
    encoding: str = "utf-8",
) -> Result:
    """How often the right choice is the likeliest: as it is, and with log-probabilities divided by characters."""
    plain, normalized = Mean(), Mean()
    for question, ratings in _ask(lm, path, partial(read_questions, path, encoding, read_as), limit):
        logprobs, label = np.array([rating.logprob for rating in ratings]), question.label
        credits = _credit(logprobs, label), _credit(logprobs / [len(text) for text in question.choices], label)
        plain.add(credits[0])
        normalized.add(credits[1])
        if on_item:
            row = {
                "context": question.context,
                "answer": question.choices[label],
                "predicted": question.choices[logprobs.argmax()],
                "correct": credits[0],
                "normalized_correct": credits[1],
                "margin": float(logprobs[label] - np.delete(logprobs, label).max()),
                "logprobs": logprobs.tolist(),
            }
            on_item(question.record, row)
    metrics = {"accuracy": plain.estimate(), "normalized_accuracy": normalized.estimate()}
    return Result({"items": plain.samples}, metrics)


def _reading(settings: dict[str, Any]) -> Reading:
    check_names(settings, ["limit", "on_item", *(one.name for one in fields(Reading))])
    return Reading(**settings)


def _add_by_window(samples: list[Totals], part: Score, most: int) -> Totals:
    """Add a part's scored tokens to its text's samples: one for the first window, and one for each stride after."""
    scored, added = np.flatnonzero(part.ranks)[:most], Totals()
    while len(scored):
        if not samples or samples[-1].tokens == (part.stride if len(samples) > 1 else part.window):
            samples.append(Totals())
        room = (part.stride if len(samples) > 1 else part.window) - samples[-1].tokens
        totals, scored = part.totals_of(scored[:room]), scored[room:]
        samples[-1] += totals
        added += totals
    return added


def _credit(values: np.ndarray, label: int) -> float:
    """A tie earns what a guess among the tied would. Taking the first would favour pairs, whose first is right."""
    best = values == values.max()
    return float(best[label] / max(1, best.sum()))


def _ask(
    lm: Model, path: Source, read: Callable[[], Iterable[Question]], limit: int | None
) -> Iterator[tuple[Question, list[Rating]]]:
    if limit is not None:
        limit = min(check_int("limit", limit, 1), sys.maxsize)
    total = sum(1 for _ in islice(read(), limit)) if can_reread(path) else limit  # also finds a malformed row early
    ahead, questions = tee(islice(read(), limit))
    ratings = lm.rate(pair for question in ahead for pair in _pairs(lm, question))
    question = None
    with progress("Scoring", total) as advance:
        for question in questions:
            yield question, list(islice(ratings, len(question.choices)))
            advance(1)
    if question is None:
        raise GlassGPTError(f"{describe(path)} holds no items")


def _pairs(lm: Model, question: Question) -> list[tuple[str, str]]:
    with blame(question.record):
        for text in (question.context, *question.choices):
            lm.tokenizer.check_text(text)
    return question.pairs
