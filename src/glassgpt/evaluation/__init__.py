"""Measuring a model on a file: a corpus, last words, or multiple choice."""

from glassgpt.evaluation.estimates import Estimate, Result
from glassgpt.evaluation.tasks import choice, cloze, perplexity

__all__ = ["Estimate", "Result", "choice", "cloze", "perplexity"]
