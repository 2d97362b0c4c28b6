"""The data behind each card of the page, taken from `Model` and put in the form that the page draws."""

import math
from base64 import b64encode
from itertools import product

import numpy as np

from glassgpt.api import Model
from glassgpt.backend import Floats
from glassgpt.decoding.request import TokenLogprob
from glassgpt.decoding.sampling import RAW, Sampling, likeliest
from glassgpt.edits import Edit, check_heads, check_site
from glassgpt.errors import GlassGPTError, check_int
from glassgpt.inspection import Inspection, top_probabilities
from glassgpt.inspection.tracer import check_finite
from glassgpt.server.explorer.bodies import AttentionBody, ContrastBody, InspectBody, PatchBody, SamplingBody
from glassgpt.server.explorer.pipeline import pipeline
from glassgpt.server.explorer.prompts import as_ids, differences, token, window
from glassgpt.server.responses import Object

BARS, LENS_TOP = 10, 3
ALL_HEADS_WEIGHTS = 32 * 15 * 64**2  # up to this many, every head is sent: 116 tokens of gpt2
MAX_ATTENTION_TOKENS = 2048
MAX_PATCH_TOKENS, MAX_PATCHED = 512, 64  # in a prompt, and from the first difference on
WHOLE_MAP = 24  # tokens; a longer prompt's map leaves out the common start, which would be columns of nothing
PATCH_BUDGET = 600  # about how many tokens one request reads, so that other requests get their turns during a sweep


def inspect(lm: Model, body: InspectBody) -> Object:
    """What the page shows for every prompt, from one forward pass."""
    sampling, (ids, dropped) = body.sampling(), window(lm, body)
    data = {"tokens": [token(lm, i) for i in ids], "dropped": dropped, "differences": differences(lm, body, ids)}
    if lm.checkpoint.difference:
        return data | {"next": next_token(lm, body)}
    seen = lm.inspect(ids, edits=body.edits(lm))
    heads = weights(seen, body)  # first, as its pass records the residual stream too
    logits = seen.read_out(seen.activation("residual", position=-1))  # after the embeddings and each block
    return data | {
        "pipeline": pipeline(lm.config, len(ids)),
        "attention": heads,
        "lens": lens(lm, logits),
        "next": bars(lm, sampling, logits[-1], last_logits(lm, ids) if body.off else None),
    }


def attention(lm: Model, body: AttentionBody) -> list[Object]:
    """Another head, for a prompt too long to have been sent them all."""
    return weights(lm.inspect(window(lm, body)[0], edits=body.edits(lm)), body)


def next_token(lm: Model, body: SamplingBody) -> Object:
    sampling, (ids, _) = body.sampling(), window(lm, body)
    return bars(lm, sampling, last_logits(lm, ids, body.edits(lm)), last_logits(lm, ids) if body.off else None)


def attribution(lm: Model, body: ContrastBody) -> Object:
    ids, _ = window(lm, body)
    parts = lm.inspect(ids, edits=body.edits(lm)).attribution(*contrast(lm, body, ids))
    return {"answer": parts.answer, "minus": parts.minus, "total": parts.total, "heads": parts.heads.tolist()}


def patch(lm: Model, body: PatchBody) -> Object:
    """A few layers of the patching map, from `first_layer` on."""
    (target, cut), (source, also_cut) = window(lm, body), window(lm, body.model_copy(update={"text": body.source}))
    if cut or also_cut:
        raise GlassGPTError("a prompt is longer than the context; shorten it")
    if len(source) != len(target):
        raise GlassGPTError(
            f"the two prompts need as many tokens; this has {len(source):,} and the first {len(target):,}"
        )
    alike = next((i for i, (ours, theirs) in enumerate(zip(target, source, strict=True)) if ours != theirs), None)
    if alike is None:
        raise GlassGPTError("the two prompts are the same; change a word in this one")
    patched, count = len(target) - alike, lm.config.n_layers
    if len(target) > MAX_PATCH_TOKENS or patched > MAX_PATCHED:
        raise GlassGPTError(
            f"the page patches prompts of {MAX_PATCH_TOKENS} tokens at most, that differ only in their last "
            f"{MAX_PATCHED}; use lm.patch in Python"
        )
    first = check_int("first_layer", body.first_layer, 0, count - 1)
    shape = check_site(body.site, lm.config)
    layer_tokens = (
        shape[0] * patched if len(shape) == 2 else patched * (patched + 1) // 2
    )  # a run a head, or a position
    # Each request reads the prompt again, so that must be the smaller part of its work.
    layers = range(first, count)[: max(1, (PATCH_BUDGET + 4 * alike) // layer_tokens)]
    sweep = lm.patch(source, target, *contrast(lm, body, target), body.site, layers=layers, edits=body.edits(lm))
    start = alike if sweep.tokens and len(target) > WHOLE_MAP else 0
    pairs = [
        {"target": token(lm, ours), "source": token(lm, theirs)} for ours, theirs in zip(target, source, strict=True)
    ]
    return {
        "answer": sweep.answer,
        "minus": sweep.minus,
        "source": sweep.source,
        "target": sweep.target,
        "changes": (sweep.effects[:, start:] - sweep.target).tolist(),
        "start": start,
        "tokens": pairs[start:] if sweep.tokens else None,
    }


def contrast(lm: Model, body: ContrastBody, ids: list[int]) -> tuple[str | int, str | int | None]:
    """The default answer is the unchanged model's, so that it stays the same as heads are switched off."""

    def one(text: str) -> str | int:
        typed = as_ids(lm, text)
        return typed[0] if isinstance(typed, list) and len(typed) == 1 else text

    answer = one(body.answer) if body.answer else lm.predict(ids, 1).top[0].id
    return answer, one(body.minus) if body.minus else None


def weights(seen: Inspection, body: AttentionBody) -> list[Object]:
    """Each head's lower triangle, row by row, in 65,535ths."""
    config, length = seen.config, len(seen.ids)
    heads = check_heads([(body.layer, body.head)], config)
    if length > MAX_ATTENTION_TOKENS:
        return []
    if config.n_layers * config.n_heads * length**2 <= ALL_HEADS_WEIGHTS:
        heads = list(product(range(config.n_layers), range(config.n_heads)))
    lower = np.tri(length, dtype=bool)

    def packed(square: Floats) -> str:
        return b64encode(np.rint(square[lower] * 65535).astype("<u2").tobytes()).decode()

    squares = zip(heads, check_finite(seen.attention_of(heads)), strict=True)
    return [{"layer": layer, "head": head, "weights": packed(square)} for (layer, head), square in squares]


def last_logits(lm: Model, ids: list[int], edits: list[Edit] | None = None) -> Floats:
    """Less a constant, which no sampling setting notices."""
    with np.errstate(divide="ignore"):
        return np.log(lm.predict(ids, 0, edits=edits).probabilities)


def written(lm: Model, entry: TokenLogprob, before: int) -> Object:
    """A new token, which follows `before` others. Past the context, the model reads only the last part of those."""
    return token(lm, entry.id, surprisal=-entry.logprob / math.log(2), slid=before > lm.context)


def bars(lm: Model, sampling: Sampling, row: Floats, unchanged: Floats | None) -> Object:
    """`probability` is the chance of being drawn under the settings, and `raw` the model's own.

    With heads off, `unchanged` is the chance with all of them on, and tokens that were likely then keep their bars.
    """
    raw, chances = RAW.probabilities(row), sampling.probabilities(row)
    best = likeliest(raw if unchanged is None else np.maximum(raw, RAW.probabilities(unchanged)), BARS)
    top = [token(lm, i, probability=float(chances[i]), raw=float(raw[i])) for i in best]
    others = np.delete(chances, best)
    rest = {"count": int(np.count_nonzero(others)), "probability": float(others.sum())}
    if unchanged is not None:
        before = sampling.probabilities(unchanged)
        for bar in top:
            bar["unchanged"] = float(before[bar["id"]])
        rest["unchanged"] = float(np.delete(before, best).sum())
    return {"top": top, "others": rest}


def lens(lm: Model, logits: Floats) -> list[Object]:
    """Each layer's likeliest tokens, and where it ranks the one that wins in the end."""
    winner, layers = int(logits[-1].argmax()), []
    for row in logits:
        top = [token(lm, i, probability=float(p)) for i, p in zip(*top_probabilities(row, LENS_TOP), strict=True)]
        layers.append({"top": top, "rank": 1 + int(np.count_nonzero(row > row[winner]))})
    return layers
