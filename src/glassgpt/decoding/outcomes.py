"""The end of a step: handing each request its rows of logits."""

from itertools import islice

from glassgpt.backend import Logits, Shortlist, Wish
from glassgpt.decoding.running import Running, Work
from glassgpt.decoding.sampler import fetch_rows
from glassgpt.errors import GlassGPTError


def hand_out(plan: list[Work], logits: Logits) -> list[int]:
    """Score prompt tokens and draw new ones. Returns how many of each sequence's drafts were kept."""
    scored: list[tuple[Work, range]] = []
    indices: list[int] = []
    wishes: list[Wish | None] = []
    start = 0
    for work in plan:
        if work.targets:
            scored.append((work, range(start, start + len(work.targets))))
        start += work.segment.rows
        if work.draws:
            indices += range(start - work.draws, start)
            if work.sequence.request.alternatives is None:
                wishes += work.sequence.sampler.wishes(work.sequence.drafts, work.draws)
            else:
                wishes += [None] * work.draws
    if scored:
        _score(scored, logits)
    rows, kept = iter(fetch_rows(logits, indices, wishes)), []
    for one, segment, _, draws in plan:
        kept.append(_draw(one, list(islice(rows, draws))))
        # Last, so that a slot never gets ahead of the results: rows that an interrupt loses are computed again.
        one.slot.tokens += segment.tokens[: len(segment.tokens) - len(one.drafts) + kept[-1]]
    return kept


def _score(scored: list[tuple[Work, range]], logits: Logits) -> None:
    while scored:
        reader = scored[0][0].sequence.request.reader
        parts = [(work, rows) for work, rows in scored if work.sequence.request.reader == reader]
        scored = [(work, rows) for work, rows in scored if work.sequence.request.reader != reader]
        selected = logits.select([row for _, rows in parts for row in rows])
        results = reader(selected, [work.targets for work, _ in parts])
        for (work, _), result in zip(parts, results, strict=True):
            work.sequence.request.add_result(len(work.targets), result)


def _draw(one: Running, rows: list[Shortlist]) -> int:
    """Draw a token from each row for as long as the drafts were right. Returns how many were."""
    if not rows or one.request.finish_reason:
        return 0
    request, sampler, kept = one.request, one.sampler, 0
    try:
        for row, draft in zip(rows, [*one.drafts, None], strict=True):
            options = sampler.options(row)
            token = sampler.draw(options)
            if one.recall:
                one.recall.add(options, token)
            sampler.append(token, row.logits)
            if token != draft:
                break
            kept += 1
            if request.finish_reason:
                break
        sampler.append_forced()
    except GlassGPTError as error:  # this request's own, so the others go on
        request.fail(error)
    one.decoding = True
    return kept
