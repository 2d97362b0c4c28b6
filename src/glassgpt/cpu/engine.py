"""Calling the kernels: their working memory, the hooks between their steps, and the checks that they lack."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from glassgpt.backend import ATTENTION, Hook, Segment, site_shapes
from glassgpt.config import ModelConfig
from glassgpt.cpu import attention, head, shortlist
from glassgpt.cpu.attention import COUNT, FIRST_ROW, WATCHED, Heads
from glassgpt.cpu.cache import PagedCache, layout_of
from glassgpt.cpu.forward import ATTEND, MERGE, NARROW, PROJECT, STEPS, WIDEN, Activations, run_blocks
from glassgpt.cpu.memory import allocate
from glassgpt.cpu.rounding import Quantised
from glassgpt.cpu.target import BLOCK, ROWS, padded
from glassgpt.cpu.team import Team
from glassgpt.cpu.weights import Weights
from glassgpt.rotary import rotary_frequencies

TURNS_AT_ONCE = 1024  # positions
# The step after which each site can be seen, and where it then is.
SITES = {
    "residual": (-1, "x"),
    "queries": (PROJECT, "qkv"),
    "keys": (PROJECT, "qkv"),
    "values": (PROJECT, "qkv"),
    ATTENTION: (ATTEND, ""),
    "heads": (ATTEND, "mixed"),
    "attention_output": (MERGE, "branch"),
    "neurons": (WIDEN, "widened"),
    "feed_forward_output": (NARROW, "branch"),
}


class Workspace:
    """What the exact and the int8 copy of a model share: threads and working memory."""

    def __init__(self, config: ModelConfig, threads: int, context: int) -> None:
        self.config, self.context = config, context
        self._widest = padded(max(matrix.inputs for matrix in config.matrices.values()))
        needs = (
            2 * self._widest,
            attention.scratch_floats(config.head_dim, context),
            shortlist.scratch_floats(config.output_size),
            head.TILE_FLOATS + head.CHUNK * head.CHUNK_ROWS,
        )
        self.team = Team(threads, max(needs))
        self._activations = self._allocate(BLOCK)
        self._turns = np.empty((0, 2, config.rotary_dim // 2), np.float32)

    def activations(self, rows: int) -> Activations:
        if rows > len(self._activations.x):
            self._activations = self._allocate(rows + ROWS)
        return self._activations

    def turns(self, length: int) -> np.ndarray:
        """`Heads.turns`, for at least `length` positions."""
        if self.config.rotary_dim and length > (known := len(self._turns)):
            positions = np.arange(known, length + TURNS_AT_ONCE, dtype=np.float32)
            angles = np.outer(positions, rotary_frequencies(self.config)).astype(np.float64)
            self._turns = np.concatenate([self._turns, np.stack([np.cos(angles), np.sin(angles)], 1)], dtype=np.float32)
        return self._turns

    def _allocate(self, rows: int) -> Activations:
        # A spare Vector after each row spreads rows over the cache's sets, and lets a kernel read past the last head.
        c, widest = self.config, self._widest
        widths = c.emb_dim, c.emb_dim, c.matrices["qkv"].outputs, c.attention_dim, c.emb_dim, c.hidden_dim, c.emb_dim
        values = allocate((rows, padded(widest + widest // 8) | BLOCK), np.int8)
        sums, is_first = allocate(rows, np.int32), allocate(rows, np.uint8)
        quantised = Quantised(values, widest, sums, allocate(rows), allocate(rows), is_first)
        return Activations._make([*(allocate((rows, padded(width) + BLOCK)) for width in widths), quantised])


class Engine:
    """One copy of a model's weights, with its cache."""

    def __init__(self, workspace: Workspace, weights: Weights) -> None:
        self.workspace, self.weights, self.config = workspace, weights, workspace.config
        self.cache = PagedCache(self.config, 2 if weights.rounded else 1)
        c = self.config
        scales = np.array([c.attention_scale(layer) for layer in range(c.n_layers)], np.float32)
        layouts = self.cache.layout, layout_of(c.head_dim, 1)
        (q_norm, k_norm), centres = weights.qk_norms, weights.key_centres
        self._heads = Heads(c.n_heads, c.n_kv_heads, *layouts, scales, q_norm, k_norm, centres, workspace.turns(0))

    def describe(self, segments: Sequence[Segment]) -> np.ndarray:
        """Embed the segments' tokens, and return the table that describes them to the kernels."""
        table, ids, positions, wanted, longest = [], list[int](), list[int](), 0, 0
        for slot, start, tokens, rows, _ in segments:
            stop = start + len(tokens)
            fits = 0 <= start < stop <= self.workspace.context and 0 <= rows <= len(tokens)
            if not (fits and min(tokens) >= 0 and max(tokens) < self.config.vocab_size):
                raise IndexError(f"the segment from position {start} to {stop} does not fit the model")
            table.append((len(ids), len(tokens), start, wanted, rows, self.cache.reserve(slot, stop), 0, start, 0))
            ids += tokens
            positions += range(start, stop)
            wanted, longest = wanted + rows, max(longest, stop)
        if (turns := self.workspace.turns(longest)) is not self._heads.turns:
            self._heads = self._heads._replace(turns=turns)
        a, places = self.workspace.activations(len(ids)), np.array(positions)
        self.weights.embeddings.look_up(np.array(ids), places, a.x[: len(ids), : self.config.emb_dim])
        a.x[: len(ids), self.config.emb_dim :] = 0  # an overflow spreads to the padding, and must not stay there
        a.quantised.is_first[: len(ids)] = places == 0
        return np.array(table, np.int64)

    def forward(self, segments: Sequence[Segment], table: np.ndarray, first_layer: int) -> np.ndarray:
        """The last block's output, for the wanted rows."""
        x, step, end = self.workspace.activations(0).x, STEPS * first_layer, STEPS * self.config.n_layers
        if not 0 <= step <= end:
            raise IndexError(f"there is no layer {first_layer}")
        if any(segment.hooks for segment in segments):
            step = self._run_hooks(segments, table, step)
            if step > end - STEPS + ATTEND:  # too late to leave out the rows that nobody wants
                self._run(table, step, end, hooked=False)
                ends = (table[:, FIRST_ROW] + table[:, COUNT]).tolist()
                return np.concatenate([x[stop - one.rows : stop] for one, stop in zip(segments, ends, strict=True)])
        self._run(table, step, end, hooked=False)
        return x[: sum(segment.rows for segment in segments)].copy()

    def layer_by_layer(self, table: np.ndarray) -> Iterator[Activations]:
        """For segments that want all their rows."""
        for start, stop in pairwise(range(0, STEPS * self.config.n_layers + 1, STEPS)):
            self._run(table, start, stop, hooked=False)
            yield self.workspace.activations(0)

    def _run(self, table: np.ndarray, start: int, stop: int, hooked: bool) -> None:
        workspace, read = self.workspace, self.weights.size * (stop - start) // (STEPS * self.config.n_layers)
        arguments = self.weights.blocks, self._heads, workspace.activations(0), table, start, stop, hooked
        workspace.team.run(run_blocks, read, int(table[:, COUNT].sum()), *arguments)

    def _run_hooks(self, segments: Sequence[Segment], table: np.ndarray, step: int) -> int:
        """Run from `step` until the last hook has been called, and return the step that comes next."""
        a, rows = self.workspace.activations(0), table[:, COUNT].sum()
        stops: dict[tuple[int, int], list[tuple[int, Hook]]] = {}
        for index, segment in enumerate(segments):
            for hook in segment.hooks:
                stop = STEPS * hook.layer + SITES[hook.site][0] + 1
                if not step + (hook.site != "residual") <= stop <= STEPS * self.config.n_layers:
                    raise IndexError(f"this pass does not reach {hook.site} in layer {hook.layer}")
                stops.setdefault((stop, hook.site == "residual"), []).append((index, hook))
        for (stop, _), hooks in sorted(stops.items()):
            watched = {i: self._watch(segments[i], table[i]) for i in {i for i, one in hooks if one.site == ATTENTION}}
            ran = stop > step
            if ran:
                self._run(table, step, stop, hooked=True)
            table[:, WATCHED], step = 0, stop
            branch = ran and (stop - 1) % STEPS in (MERGE, NARROW)
            if branch and hooks[0][1].site == "residual":
                a.x[:rows] += a.branch[:rows]
            for index, hook in hooks:
                seen = watched[index] if hook.site == ATTENTION else self._view(hook.site, table[index])
                hook.function(segments[index].start, seen)
            if branch and hooks[0][1].site != "residual":
                a.x[:rows] += a.branch[:rows]
        return step

    def _watch(self, segment: Segment, entry: np.ndarray) -> np.ndarray:
        weights = np.zeros((len(segment.tokens), self.config.n_heads, segment.start + len(segment.tokens)), np.float32)
        entry[WATCHED] = weights.ctypes.data
        return weights

    def _view(self, site: str, entry: np.ndarray) -> np.ndarray:
        c, shape = self.config, site_shapes(self.config)[site]
        rows = getattr(self.workspace.activations(0), SITES[site][1])[entry[FIRST_ROW] :][: entry[COUNT]]
        column = {"keys": c.attention_dim, "values": c.attention_dim + c.kv_dim}.get(site, 0)
        return rows[:, column : column + np.prod(shape)].reshape(len(rows), *shape)
