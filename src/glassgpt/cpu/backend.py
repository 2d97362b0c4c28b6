"""The CPU engine as the decoding layer sees it: an exact or an int8 model and, for an exact one, its draft model."""

from collections.abc import Callable, Sequence

import numpy as np

from glassgpt.backend import Backend, Floats, Logits, Samples, Segment
from glassgpt.checkpoint import Checkpoint
from glassgpt.cpu import store
from glassgpt.cpu.attention import COPIED, SOURCE
from glassgpt.cpu.cache import SLOTS
from glassgpt.cpu.calibration import Calibration, as_language_model, read_sample
from glassgpt.cpu.engine import Engine, Workspace
from glassgpt.cpu.logits import CpuLogits, OutputLayer
from glassgpt.cpu.preparing import exact_weights, int8_weights
from glassgpt.cpu.target import padded
from glassgpt.cpu.tile import INT8
from glassgpt.cpu.weights import Weights
from glassgpt.threads import default_threads

DRAFT_FROM = 12 * 10**6  # parameters. Fewer stay in the processor's cache, and are as fast as a draft
PATIENCE = 1000  # steps before an int8 copy that cannot be kept for next time is worth making
CALIBRATION_CONTEXT = 1024


class CpuBackend(Backend):
    batch_invariant = True
    slots = SLOTS

    def __init__(
        self, workspace: Workspace, weights: Weights, make_draft: Callable[[], Weights] | None = None, patience: int = 0
    ) -> None:
        self.config, self.context, self.weights = workspace.config, workspace.context, weights
        self.engine, self.output = Engine(workspace, weights), OutputLayer(workspace, weights.head)
        self.weight_bytes = weights.size + (Weights(self.config, INT8).size if make_draft else 0)
        self._make_draft, self.patience = make_draft, patience if make_draft else None
        self._drafter: Drafter | None = None
        # Whole groups of tiles, and enough for each thread to keep its own rows through several products.
        self.step_tokens = 288 * min(4, -(-workspace.team.size // 4))

    @classmethod
    def open(
        cls,
        checkpoint: Checkpoint,
        precision: str,
        threads: int | None,
        write_sample: Callable[[Backend], list[int]],
        context: int | None = None,
    ) -> "CpuBackend":
        """`write_sample` has the exact model write the text on which its int8 copy is calibrated."""
        config, threads = checkpoint.config, threads or default_threads()
        workspace = Workspace(config, threads, context or config.context_length)
        exact = exact_weights(checkpoint) if precision == "exact" else None

        def calibrate() -> Calibration:
            writer = as_language_model(checkpoint)
            spare = Workspace(writer.config, threads, min(config.context_length, CALIBRATION_CONTEXT))  # ours is in use
            backend = cls(spare, exact if exact and writer is checkpoint else exact_weights(writer))
            backend.weight_bytes = 0  # they are counted already, or soon gone
            return read_sample(backend.engine, write_sample(backend))

        if exact is None:
            return cls(workspace, int8_weights(checkpoint, calibrate))
        if config.parameter_count < DRAFT_FROM or config.labels:
            return cls(workspace, exact)
        patience = 0 if store.is_kept(checkpoint) else PATIENCE
        return cls(workspace, exact, lambda: int8_weights(checkpoint, calibrate), patience)

    def forward(self, segments: Sequence[Segment], first_layer: int = 0) -> Logits:
        for segment in segments:
            self._overwrite(segment.slot, segment.start)
        return CpuLogits(self.output, self.engine.forward(segments, self.engine.describe(segments), first_layer))

    def copy(self, source: int, target: int, length: int) -> None:
        self._overwrite(target, 0)
        self.engine.cache.copy(source, target, length)

    def cache_bytes(self, length: int) -> int:
        size = self.engine.cache.size(length)
        return size * 8 // 5 if self._make_draft or self._drafter else size  # with the draft model's narrower copy

    def release(self, slot: int) -> None:
        self._overwrite(slot, 0)
        self.engine.cache.release(slot)

    def read_out(self, hidden: Floats) -> Logits:
        rows = np.zeros((len(hidden), padded(self.config.emb_dim)), np.float32)
        rows[:, : self.config.emb_dim] = hidden
        return CpuLogits(self.output, rows)

    def calibrate(self) -> None:
        if make := self._make_draft:
            weights = make()
            weights.embeddings = self.weights.embeddings  # already in memory
            self._drafter, self._make_draft, self.patience = Drafter(self.engine, weights), None, None

    def samples(self) -> Samples | None:
        used = np.count_nonzero(self.weights.samples.logits.any(axis=1))
        return Samples._make(column[:used] for column in self.weights.samples) if used else None

    def drafter(self) -> Backend | None:
        return self._drafter

    def _overwrite(self, slot: int, start: int) -> None:
        if self._drafter:
            self._drafter.forget(slot, start)


class Drafter(CpuBackend):
    """Reads an int16 copy of the exact model's cache, which is half the bytes, and brings it up to date as it goes."""

    def __init__(self, exact: Engine, weights: Weights) -> None:
        super().__init__(exact.workspace, weights)
        self._source, self._held = exact.cache, [0] * SLOTS

    def forward(self, segments: Sequence[Segment], first_layer: int = 0) -> Logits:
        table = self.engine.describe(segments)
        for entry, segment in zip(table, segments, strict=True):
            if (held := self._held[segment.slot]) < segment.start:
                entry[COPIED], entry[SOURCE] = held, self._source.reserve(segment.slot, segment.start)
        hidden = self.engine.forward(segments, table, first_layer)
        for segment in segments:
            self._held[segment.slot] = segment.start + len(segment.tokens)
        return CpuLogits(self.output, hidden)

    def forget(self, slot: int, start: int) -> None:
        self._held[slot] = min(self._held[slot], start)
        if start == 0:
            self.engine.cache.release(slot)
