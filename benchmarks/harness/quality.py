"""How far an engine's answers are from those of transformers in float64."""

import numpy as np

from glassgpt.files import atomic
from harness.engines import GREEDY, WINDOW

GREEDY_PROMPTS, GREEDY_PROMPT_TOKENS, GREEDY_TOKENS = 4, 16, 32


def save_reference(engine, ids, path):
    """Keep the log-probabilities of whole windows of `ids`, and some greedy texts. float32 holds those to 4e-6."""
    windows = [np.array([_log_softmax(row) for row in engine.logits(window)], np.float32) for window in _windows(ids)]
    with atomic(path) as temporary, temporary.open("wb") as file:
        np.savez(file, *windows, greedy=_greedy_texts(engine, ids))


def compare(engine, ids, path):
    same = []

    def rows(reference):
        for index, window in enumerate(_windows(ids)):
            truths, logits = reference[f"arr_{index}"], engine.logits(window)
            same.extend(truths.argmax(-1) == engine.top_tokens(window, logits))
            yield from zip(truths, logits, strict=True)

    with np.load(path) as reference:
        figures = divergence(rows(reference), ids[1:]) | {"same": float(np.mean(same))}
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
    return [ids[start : start + WINDOW] for start in range(0, len(ids) - 1, WINDOW)]


def _greedy_texts(engine, ids):
    starts = np.linspace(100, len(ids) - 100, GREEDY_PROMPTS, dtype=int)
    return [engine.generate([ids[at : at + GREEDY_PROMPT_TOKENS]], GREEDY_TOKENS, GREEDY)[0] for at in starts]
