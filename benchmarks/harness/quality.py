"""How far an engine's answers are from those of transformers in float32."""

import numpy as np

from glassgpt.files import atomic
from harness.engines import CONTEXT, GREEDY

GREEDY_PROMPTS, GREEDY_PROMPT_TOKENS, GREEDY_TOKENS = 4, 16, 32


def save_reference(engine, ids, path):
    """Keep the logits of whole windows of `ids`, and some greedy texts."""
    with atomic(path) as temporary, temporary.open("wb") as file:
        np.savez(file, *(engine.logits(window) for window in _windows(ids)), greedy=_greedy_texts(engine, ids))


def compare(engine, ids, path):
    with np.load(path) as reference:
        pairs = ((reference[f"arr_{index}"], engine.logits(window)) for index, window in enumerate(_windows(ids)))
        rows = (row for truths, logits in pairs for row in zip(truths, logits, strict=True))
        figures = divergence(rows, ids[1:])
        same_texts = (reference["greedy"] == _greedy_texts(engine, ids)).all(axis=1)
    return figures | {"same_greedy_texts": int(same_texts.sum()), "greedy_texts": len(same_texts)}


def divergence(rows, targets):
    """Compare pairs of rows of logits, the true one first."""
    table = []
    for (truth, logits), target in zip(rows, targets, strict=True):
        truth, logits = _log_softmax(truth), _log_softmax(logits)
        error = truth - logits
        kl = (np.exp(truth) * error).sum()
        table.append((kl, truth.argmax() == logits.argmax(), error[target], np.abs(error).max()))
    kl, same, added_loss, largest_error = np.transpose(table)
    return {
        "kl": float(kl.mean()),
        "same": float(same.mean()),
        "perplexity_change": float(np.expm1(added_loss.mean())),
        "largest_error": float(largest_error.max()),
        "tokens": len(table),
    }


def _log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def _windows(ids):
    return [ids[start : start + CONTEXT] for start in range(0, len(ids) - 1, CONTEXT)]


def _greedy_texts(engine, ids):
    starts = np.linspace(100, len(ids) - 100, GREEDY_PROMPTS, dtype=int)
    return [engine.generate([ids[at : at + GREEDY_PROMPT_TOKENS]], GREEDY_TOKENS, GREEDY)[0] for at in starts]
