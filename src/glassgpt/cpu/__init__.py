"""The CPU engine: Numba kernels behind the back-end interface. forward.py is the place to start reading."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from glassgpt.backend import Backend, Floats, Ids, Logits, Mask, Segment, TargetScores, Trace
from glassgpt.checkpoint import Checkpoint
from glassgpt.cpu.engine import Engine
from glassgpt.cpu.preparing import Calibration, float_weights, int8_weights, measure_inputs
from glassgpt.cpu.store import is_kept
from glassgpt.cpu.target import padded
from glassgpt.cpu.team import usable_cpus
from glassgpt.cpu.weights import Weights

DRAFT_FROM = 48 * 2**20  # smaller weights stay in the processor's cache, and are as fast as a draft
PATIENCE = 1000  # steps before an int8 copy that cannot be kept for next time is worth making


@dataclass(frozen=True)
class CpuLogits(Logits):
    """Holds the hidden states; the head runs when a result is asked for."""

    engine: Engine
    weights: Weights
    hidden: Floats

    def select(self, rows: Sequence[int]) -> Logits:
        return CpuLogits(self.engine, self.weights, self.hidden.take(rows, axis=0))

    def array(self) -> Floats:
        return self.engine.logits(self.weights, self.hidden)

    def shortlists(self) -> list[tuple[Ids, Floats]]:
        return self.engine.shortlists(self.weights, self.hidden)

    def score(self, targets: Sequence[int], mask: Mask | None = None) -> TargetScores:
        return self.engine.score(self.weights, self.hidden, targets, mask)


class CpuBackend(Backend):
    batch_invariant = True
    step_tokens = 264  # a whole number of tiles

    def __init__(
        self, engine: Engine, weights: Weights, make_draft: Callable[[], Weights] | None = None, patience: int = 0
    ) -> None:
        self.engine, self.weights = engine, weights
        self.config, self.slots = engine.config, len(engine.cache.arrays)
        self.context = engine.config.context_length
        self._make_draft, self._patience = make_draft, patience
        self._drafter: Backend | None = None

    @classmethod
    def open(
        cls, checkpoint: Checkpoint, precision: str, threads: int | None, write_sample: Callable[[Backend], list[int]]
    ) -> "CpuBackend":
        """`write_sample` has the float32 model write the text on which its int8 copy is calibrated."""
        threads = threads or usable_cpus()
        engine = Engine(checkpoint.config, threads, halved_cache=precision == "int8")
        exact = float_weights(checkpoint) if precision == "exact" else None

        def calibrate() -> Calibration:
            spare = cls(Engine(checkpoint.config, threads), exact or float_weights(checkpoint))  # ours may be in use
            return measure_inputs(spare.engine, spare.weights, write_sample(spare))

        if exact is None:
            return cls(engine, int8_weights(checkpoint, calibrate))
        if exact.size < DRAFT_FROM:
            return cls(engine, exact)
        return cls(engine, exact, lambda: int8_weights(checkpoint, calibrate), 0 if is_kept(checkpoint) else PATIENCE)

    def forward(self, segments: Sequence[Segment], first_layer: int = 0) -> Logits:
        self.engine.run(self.weights, self.engine.describe(segments), range(self.config.n_layers))
        wanted = sum(segment.rows for segment in segments)
        return CpuLogits(self.engine, self.weights, self.engine.activations.x[:wanted].copy())

    def copy(self, source: int, target: int, length: int) -> None:
        self.engine.cache.copy(source, target, length)

    def trace(
        self, slot: int, tokens: Sequence[int], watch: Sequence[tuple[int, int]], off: Sequence[tuple[int, int]]
    ) -> Trace:
        engine, length = self.engine, len(tokens)
        gains, places = engine.heads.gains.copy(), engine.heads.watch.copy()
        for pair in off:
            gains[pair] = 0
        for place, pair in enumerate(watch):
            places[pair] = place
        watched = np.zeros((len(watch), length, length), np.float32)
        heads = engine.heads._replace(gains=gains, watch=places, watched=watched)
        table = engine.describe([Segment(slot, 0, tokens, length)])
        engine.run(self.weights, table, range(0))  # the embeddings alone
        states = np.empty((self.config.n_layers + 1, length, self.config.emb_dim), np.float32)
        states[0] = engine.activations.x[:length, : self.config.emb_dim]
        for layer, activations in enumerate(engine.run_by_layer(self.weights, table, heads), 1):
            states[layer] = activations.x[:length, : self.config.emb_dim]
        for place, pair in enumerate(watch):
            if places[pair] != place:  # a head that was named twice
                watched[place] = watched[places[pair]]
        return Trace(states, watched)

    def read_out(self, hidden: Floats) -> Logits:
        rows = np.zeros((len(hidden), padded(self.config.emb_dim)), np.float32)
        rows[:, : self.config.emb_dim] = hidden
        return CpuLogits(self.engine, self.weights, rows)

    def drafter(self) -> Backend | None:
        self._patience -= 1
        if self._make_draft and not self._drafter and self._patience < 0:
            draft = self._make_draft()
            draft.blocks = draft.blocks._replace(embeddings=self.weights.blocks.embeddings)  # already in memory
            self._drafter = CpuBackend(self.engine, draft)
        return self._drafter
