"""A model's shapes, parameters, memory and arithmetic, worked out from its config."""

from glassgpt.summary.summarizing import Summary, summarize

__all__ = ["Summary", "summarize"]
