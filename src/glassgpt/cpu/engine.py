"""Calling the kernels: their working memory, and the checks that they leave to Python."""

from collections.abc import Iterator, Sequence

import numpy as np

from glassgpt.backend import Floats, Ids, Mask, Segment, TargetScores
from glassgpt.config import ModelConfig
from glassgpt.cpu import head as head_kernels
from glassgpt.cpu.attention import COUNT, Heads, scratch_floats
from glassgpt.cpu.cache import Cache
from glassgpt.cpu.forward import Activations, run_blocks
from glassgpt.cpu.head import ABOVE, CHUNK, CHUNK_ROWS, MARKED, PEAK, SUM, TILE_FLOATS, WEIGHTED
from glassgpt.cpu.linear import Quantised
from glassgpt.cpu.memory import allocate
from glassgpt.cpu.target import BLOCK, ROWS, padded
from glassgpt.cpu.team import Team
from glassgpt.cpu.weights import Weights

SMALL_JOB = 2**21  # bytes of weights × rows, under which a second thread costs more than it saves


class Engine:
    """What the float32 and the int8 copy of a model share: threads, cache and working memory."""

    def __init__(self, config: ModelConfig, threads: int, halved_cache: bool = False) -> None:
        self.config, self.cache = config, Cache(config, 2 if halved_cache else 1)
        self._widest = padded(max(config.emb_dim, config.attention_dim, config.hidden_dim))
        attending = scratch_floats(config.head_dim, config.context_length)
        self.team = Team(threads, max(self._widest, attending, TILE_FLOATS + CHUNK * CHUNK_ROWS))
        self.heads = Heads(
            config.head_dim,
            self.cache.per_word,
            scales=np.array([config.attention_scale(layer) for layer in range(config.n_layers)], np.float32),
            gains=np.ones((config.n_layers, config.n_heads), np.float32),
            watch=np.full((config.n_layers, config.n_heads), -1),
            watched=np.empty((0, 0, 0), np.float32),
        )
        self.activations = self._allocate(BLOCK)
        self._logits, self._ids = allocate((0, padded(config.vocab_size))), allocate((0, config.vocab_size), np.int32)

    def describe(self, segments: Sequence[Segment]) -> np.ndarray:
        """Put the segments' tokens in the activations, and return the table that describes them to the kernels."""
        table, pairs, wanted = [], list[tuple[int, int]](), 0
        for slot, start, tokens, rows, _ in segments:
            stop = start + len(tokens)
            fits = 0 <= start < stop <= self.config.context_length and 0 <= rows <= len(tokens)
            if not (fits and min(tokens) >= 0 and max(tokens) < self.config.vocab_size):
                raise IndexError(f"the segment from position {start} to {stop} does not fit the model")
            table.append((len(pairs), len(tokens), start, wanted, rows, *self.cache.reserve(slot, start, stop)))
            pairs += zip(tokens, range(start, stop), strict=True)
            wanted += rows
        self._room(len(pairs)).ids[: len(pairs)] = pairs
        return np.array(table, np.int64)

    def run(self, weights: Weights, table: np.ndarray, layers: range, heads: Heads | None = None) -> None:
        alone = weights.size < SMALL_JOB and weights.size * table[:, COUNT].sum() < 4 * SMALL_JOB
        arguments = weights.blocks, heads or self.heads, self.activations, table, layers.start, layers.stop
        self.team.run(run_blocks, *arguments, alone=alone)

    def run_by_layer(self, weights: Weights, table: np.ndarray, heads: Heads | None = None) -> Iterator[Activations]:
        for layer in range(self.config.n_layers):
            self.run(weights, table, range(layer, layer + 1), heads)
            yield self.activations

    def logits(self, weights: Weights, hidden: Floats) -> Floats:
        out = allocate((len(hidden), padded(self.config.vocab_size)))
        self._run_head(head_kernels.project, weights, hidden, out, self._ids, np.empty(0, np.int64))
        return out[:, : self.config.vocab_size]

    def shortlists(self, weights: Weights, hidden: Floats) -> list[tuple[Ids, Floats]]:
        if len(hidden) > len(self._logits):
            self._logits = allocate((len(hidden), self._logits.shape[1]))
            self._ids = allocate((len(hidden), self._ids.shape[1]), np.int32)
        counts = np.empty(len(hidden), np.int64)
        self._run_head(head_kernels.project, weights, hidden, self._logits, self._ids, counts)
        return [(self._ids[r, :n].astype(np.int64), self._logits[r, :n].copy()) for r, n in enumerate(counts.tolist())]

    def score(self, weights: Weights, hidden: Floats, targets: Sequence[int], mask: Mask | None) -> TargetScores:
        size, ids = self.config.vocab_size, np.array(targets, np.int64)
        if len(ids) != len(hidden) or not ((ids >= 0) & (ids < size)).all():
            raise IndexError("scoring needs one target in the vocabulary for each row")
        marks, chosen = allocate(padded(size)), np.empty(len(ids), np.float32)
        marks[:size] = np.nan if mask is None else mask
        parts = np.empty((-(-size // CHUNK), len(ids), 5), np.float32)
        self._run_head(head_kernels.score, weights, hidden, ids, marks, chosen, parts)

        peak = parts[..., PEAK].max(axis=0)
        drop = (parts[..., PEAK] - peak).astype(np.float64)  # each chunk's sums are relative to its own peak
        share = np.exp(drop)

        def merged(values: np.ndarray) -> np.ndarray:
            return values.cumsum(axis=0)[-1]  # `sum` picks its order by the array's shape, and so by the batch

        total = merged(share * parts[..., SUM])
        entropies = np.log(total) - merged(share * (parts[..., WEIGHTED] + drop * parts[..., SUM])) / total
        with np.errstate(divide="ignore"):
            marked = np.log(merged(share * parts[..., MARKED]) / total)
        ranks = 1 + parts[..., ABOVE].sum(axis=0, dtype=np.int64)
        return TargetScores(chosen.astype(np.float64) - peak - np.log(total), ranks, entropies, marked)

    def _run_head(self, kernel: head_kernels.Kernel, weights: Weights, hidden: Floats, *rest: np.ndarray) -> None:
        if len(hidden):
            room, alone = self._room(len(hidden)), weights.head.matrix.blocks.size * len(hidden) < 4 * SMALL_JOB
            self.team.run(kernel, weights.head, hidden, room.normed1, room.quantised, *rest, alone=alone)

    def _room(self, rows: int) -> Activations:
        if rows > len(self.activations.x):
            self.activations = self._allocate(rows + ROWS)
        return self.activations

    def _allocate(self, rows: int) -> Activations:
        c = self.config
        # Attention reads whole Vectors, and so past the end of the last head's values.
        widths = c.emb_dim, c.emb_dim, 3 * c.attention_dim + BLOCK, c.attention_dim, c.emb_dim, c.hidden_dim
        x, normed1, qkv, mixed, normed2, widened = (allocate((rows, padded(width))) for width in widths)
        values = allocate((rows, self._widest + BLOCK), np.int8)  # the extra line spreads rows over the cache's sets
        quantised = Quantised(
            values, allocate(rows, np.int32), allocate(rows), allocate(rows), allocate(rows, np.uint8)
        )
        return Activations(allocate((rows, 2), np.int64), x, normed1, qkv, mixed, normed2, widened, quantised)
