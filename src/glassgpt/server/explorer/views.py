"""The data behind each part of the page. Whatever runs the model is called on the model's thread."""

import math
from base64 import b64encode
from typing import Any

import numpy as np

from glassgpt.api import Model
from glassgpt.backend import Floats
from glassgpt.config import ModelConfig
from glassgpt.decoding.request import TokenLogprob
from glassgpt.decoding.sampling import RAW, Sampling, likeliest
from glassgpt.errors import GlassGPTError
from glassgpt.inspection import Inspection, all_heads, check_heads
from glassgpt.server.explorer.bodies import AttentionBody, InspectBody, SamplingBody
from glassgpt.summary.counts import count_parameters
from glassgpt.summary.stages import expected_shapes

Data = dict[str, Any]

BARS, LENS_TOP = 10, 3
ALL_HEADS_WEIGHTS = 12 * 12 * 64**2  # up to this many, every head is sent: 64 tokens of gpt2
MAX_ATTENTION_TOKENS = 2048
EXAMPLES = [
    "When Mary and John went to the store, John gave a drink to",
    "The Eiffel Tower is in the city of",
    "Every effort moves you",
    "one, two, three, four,",
]


def describe(name: str, lm: Model) -> Data:
    config = lm.config
    return {
        "name": name,
        "layers": config.n_layers,
        "heads": config.n_heads,
        "width": config.emb_dim,
        "context": config.context_length,
        "parameters": config.parameter_count,
        "examples": [text for text in EXAMPLES if can_read(lm, text)],
    }


def can_read(lm: Model, text: str) -> bool:
    try:
        lm.encode(text)
    except GlassGPTError:
        return False
    return True


def inspect(lm: Model, body: InspectBody) -> Data:
    sampling = body.sampling()
    seen, heads = trace(lm, body)
    logits = seen.read_out(seen.hidden_states[:, -1])  # the last position's, after the embeddings and each block
    return {
        "tokens": [token(lm, i) for i in seen.ids],
        "dropped": seen.dropped,
        "pipeline": pipeline(lm.config, len(seen.ids)),
        "attention": heads,
        "lens": lens(lm, logits),
        "next": bars(lm, logits[-1], sampling),
    }


def attention(lm: Model, body: AttentionBody) -> list[Data]:
    return trace(lm, body)[1]


def next_token(lm: Model, body: SamplingBody) -> Data:
    sampling = body.sampling()
    return bars(lm, lm.scheduler.logits(lm.window(body.ids(lm))[0], 1)[0], sampling)


def trace(lm: Model, body: AttentionBody) -> tuple[Inspection, list[Data]]:
    ids, dropped = lm.window(body.ids(lm))
    watch = check_heads([(body.layer, body.head)], lm.config)
    if len(ids) > MAX_ATTENTION_TOKENS:
        watch = []
    elif lm.config.n_layers * lm.config.n_heads * len(ids) ** 2 <= ALL_HEADS_WEIGHTS:
        watch = all_heads(lm.config)
    seen = Inspection(lm.checkpoint, lm.scheduler, ids, dropped, watch=watch)
    # Each head's lower triangle, row by row, in 65,535ths.
    weights = seen.attention_of(watch)[:, np.tri(len(ids), dtype=bool)] if watch else np.empty(0)
    packed = [b64encode(row.tobytes()).decode() for row in np.rint(np.nan_to_num(weights) * 65535).astype("<u2")]
    return seen, [{"layer": at[0], "head": at[1], "weights": text} for at, text in zip(watch, packed, strict=True)]


def token(lm: Model, token_id: int, **facts: float) -> Data:
    spelling = {"text": lm.tokenizer.token_text(token_id), "bytes": list(lm.tokenizer.token_bytes(token_id))}
    return {"id": token_id, **spelling, **facts}


def written(lm: Model, entry: TokenLogprob) -> Data:
    return token(lm, entry.id, surprisal=-entry.logprob / math.log(2))


def bars(lm: Model, row: Floats, sampling: Sampling) -> Data:
    """`probability` is the chance of being drawn under the settings, and `raw` the model's own."""
    raw, chances, best = RAW.probabilities(row), sampling.probabilities(row), likeliest(row, BARS)
    others = np.delete(chances, best)
    return {
        "top": [token(lm, i, probability=float(chances[i]), raw=float(raw[i])) for i in best],
        "others": int(np.count_nonzero(others)),
        "remainder": float(others.sum()),
    }


def lens(lm: Model, logits: Floats) -> list[Data]:
    """Each layer's likeliest tokens, and where it ranks the one that wins in the end."""
    winner, layers = int(logits[-1].argmax()), []
    for row in logits:
        chances = RAW.probabilities(row)
        top = [token(lm, i, probability=float(chances[i])) for i in likeliest(row, LENS_TOP)]
        layers.append({"top": top, "rank": 1 + int(np.count_nonzero(row > row[winner]))})
    return layers


def pipeline(config: ModelConfig, tokens: int) -> dict[str, Data]:
    """Each step's output shape for one sequence, and its parameters. Those inside the blocks count one block."""
    shapes, parameters = expected_shapes(config, 1, tokens), count_parameters(config)
    parts = parameters.components | parameters.block

    def step(stage: str, *names: str) -> Data:
        counts = [parts[name] for name in names]
        return {
            "shape": shapes[stage][1:],
            "parameters": sum(part.count for part in counts),
            "arithmetic": " + ".join(part.arithmetic for part in counts),
        }

    return {
        "embed": step("input of the blocks", "token embedding", "position embedding"),
        "block": step("block output", *parameters.block),
        "attention": step("attention output", "attention"),
        "widen": step("feed-forward, widened", "widen"),
        "narrow": step("feed-forward, narrowed", "narrow"),
        "norm": step("final norm", "final norm"),
        "head": step("logits", "head"),
        "softmax": step("last position's logits"),
    }
