"""A model's weights as the kernels read them: all in one buffer, so that it can be kept as a file and mapped."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from glassgpt import config as described
from glassgpt.backend import Floats, Ids, Samples
from glassgpt.checkpoint import Checkpoint, Tensor
from glassgpt.config import ACTIVATIONS, POSITION_TABLE, TOKEN_TABLE, ModelConfig, Projection, in_block
from glassgpt.cpu.forward import Blocks
from glassgpt.cpu.functions import Norm
from glassgpt.cpu.head import ReadOut
from glassgpt.cpu.linear import BIAS, SCALE, Matrix
from glassgpt.cpu.shortlist import NOTHING
from glassgpt.cpu.target import BLOCK, PANEL, padded
from glassgpt.cpu.tile import BFLOAT16, FLOAT16, FLOAT32, INT2, INT8

# A bfloat16 is kept as its bits, because importing the library that has that type takes most of a second.
FLOAT_TYPES: dict[int, DTypeLike] = {FLOAT32: np.float32, BFLOAT16: np.uint16, FLOAT16: np.float16}
BITS = {FLOAT32: 32, BFLOAT16: 16, FLOAT16: 16, INT8: 8, INT2: 2}
SAMPLE_KEYS, SAMPLE_WIDTH = 8192, 32
PIECE = 4096  # rows
SCREEN_FROM = 8192  # a smaller vocabulary is not worth screening


class Embeddings(NamedTuple):
    tokens: np.ndarray  # [vocabulary / n, width, n]: n is 1, or PANEL where a tied head's panels serve as the table
    scale: np.ndarray  # [1] for a table of int16s, else empty
    positions: np.ndarray  # empty for rotary positions

    def look_up(self, ids: Ids, positions: Ids, out: Floats) -> None:
        panels, columns = np.divmod(ids, self.tokens.shape[2])
        rows = self.tokens[panels, : out.shape[1], columns]
        out[...] = (rows.astype(np.uint32) << 16).view(np.float32) if rows.dtype == np.uint16 else rows
        if len(self.scale):
            out *= self.scale
        if len(self.positions):
            out += self.positions[positions]


class Weights:
    """Views of a buffer. With no buffer, this only works out the size."""

    def __init__(self, config: ModelConfig, kind: int, buffer: np.ndarray | None = None) -> None:
        self.size, self.config, self.kind, self.rounded, self._buffer = 0, config, kind, kind == INT8, buffer
        layers, width, outputs = config.n_layers, config.emb_dim, config.output_size
        norms = [self._norm(layers, width, config.norm == "layer") for _ in range(2)]
        self.qk_norms = [self._norm(layers * config.qk_norm, config.head_dim, False) for _ in range(2)]
        self.norms = dict(zip(config.norms, norms + self.qk_norms, strict=False))
        # Softmax ignores what all keys have in common. In Pythia's unrotated channels that is so large that it would
        # drown the rest in rounding, so the part that comes from biases is subtracted before a key is cached.
        centred = 0 < config.rotary_dim < config.head_dim and not config.qk_norm
        self.key_centres = self._array((layers * centred, config.n_kv_heads, config.head_dim))
        matrices = [self._matrix(kind, layers, role, matrix) for role, matrix in config.matrices.items()]
        activation, (norm1, norm2) = ACTIVATIONS.index(config.activation), norms
        self.blocks = Blocks(activation, config.parallel_residual, norm1, norm2, *matrices)

        norm, screened = self._norm(1, width, config.norm == "layer"), self.rounded and outputs >= SCREEN_FROM
        screen = self._matrix(INT2, 1, "head", config.head) if screened else None
        rows = self._array((outputs * screened, padded(width)), np.int8)
        keys, shape = SAMPLE_KEYS * screened, (SAMPLE_KEYS * screened, SAMPLE_WIDTH)
        self.samples = Samples(self._array((keys, 2), np.int32), self._array(shape, np.int32), self._array(shape))
        # What a draft model does not read comes last, where its pages need never be loaded.
        matrix = self._matrix(kind, 1, "head", config.head)
        self.head = ReadOut(outputs, norm, matrix, screen or matrix, rows)

        scale = self._array((int(self.rounded),))
        positions = self._array((config.context_length * (config.positions == "learned"), width))
        if config.tie_weights and not self.rounded:
            table = matrix.blocks.view(FLOAT_TYPES[kind]).reshape(-1, padded(width), PANEL)
        else:
            table = self._array((config.vocab_size, width, 1), FLOAT_TYPES.get(kind, np.int16))
        self.embeddings = Embeddings(table, scale, positions)

    def _norm(self, layers: int, width: int, centred: bool) -> Norm:
        return Norm(int(width), self.config.norm_eps, centred, self._array((layers, 2, padded(width))))

    def _matrix(self, kind: int, layers: int, role: str, matrix: Projection) -> Matrix:
        gated = role == "widen" and self.config.gated
        inputs, outputs = padded(matrix.inputs), padded(matrix.outputs // (1 + gated)) * (1 + gated)
        blocks = self._array((layers, outputs // BLOCK, inputs * BLOCK * BITS[kind] // 8), np.uint8)
        for_outputs, for_inputs = (3, 3 + (role == "head")) if kind >= INT8 else (1, 0)  # floats need only the bias
        extras = self._array((layers, for_outputs, outputs)), self._array((layers, for_inputs, inputs))
        return Matrix(kind, gated, blocks, *extras)

    def _array(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
        start, size = self.size, math.prod(shape) * np.dtype(dtype).itemsize
        self.size += padded(size)
        if self._buffer is None:
            return np.empty(0, dtype)
        return self._buffer[start : start + size].view(dtype).reshape(shape)


# Gives a weight [out, in] in pieces, each with the number of its first row, so that a head is never held whole.
Pieces = Callable[[], Iterator[tuple[int, Floats]]]
Packer = Callable[[Matrix, str, int, Pieces, Floats], None]  # fills one layer of a matrix from its role and those


def fill(weights: Weights, checkpoint: Checkpoint, pack: Packer) -> Iterator[int]:
    """Copy a checkpoint in, one matrix at a time, yielding how many weights each had."""
    config = checkpoint.config

    def fill_norm(target: np.ndarray, name: str, norm: described.Norm) -> None:
        shift = checkpoint.array_or_zeros(f"{name}.shift", norm.width)
        target[:, : norm.width] = checkpoint.array(f"{name}.scale"), shift

    for layer in range(config.n_layers):
        for role, norm in config.norms.items():
            fill_norm(weights.norms[role].weights[layer], in_block(layer, norm.name), norm)
        for role, projection in config.matrices.items():
            matrix, parts = getattr(weights.blocks, role), {in_block(layer, k): n for k, n in projection.parts.items()}
            join = _interleave if matrix.gated else np.concatenate
            weight = join([checkpoint.array(f"{part}.weight") for part in parts])
            bias = join([checkpoint.array_or_zeros(f"{part}.bias", size) for part, size in parts.items()])
            pack(matrix, role, layer, partial(_pieces, Tensor.of(weight), role), bias)
            if role == "qkv" and len(weights.key_centres):
                constant = bias + weight @ weights.blocks.norm1.weights[layer, 1, : config.emb_dim]
                keys = constant[config.attention_dim :][: config.kv_dim].reshape(config.n_kv_heads, -1)
                weights.key_centres[layer, :, config.rotary_dim :] = keys[:, config.rotary_dim :]
            yield weight.size
    fill_norm(weights.head.norm.weights[0], config.final_norm.name, config.final_norm)

    table, tokens = weights.embeddings, partial(_pieces, checkpoint.tensors[TOKEN_TABLE], TOKEN_TABLE)
    if len(table.positions):
        table.positions[...] = checkpoint.array(POSITION_TABLE)
    if weights.rounded:
        table.scale[0] = max(1e-30, *(np.abs(piece).max() for _, piece in tokens())) / 32767
    if weights.rounded or not config.tie_weights:
        for start, piece in tokens():
            stored = np.rint(piece / table.scale[0]) if weights.rounded else _stored(piece, weights.kind)
            table.tokens[start : start + PIECE, :, 0] = stored
    [(name, outputs)] = config.head.parts.items()
    head = partial(_pieces, checkpoint.tensors[config.head_weight], config.head_weight)
    pack(weights.head.matrix, "head", 0, head, checkpoint.array_or_zeros(f"{name}.bias", outputs))
    for matrix in weights.head.matrix, weights.head.screen:
        matrix.outputs[0, :SCALE, outputs:] = NOTHING
    yield outputs * config.emb_dim


def _pieces(tensor: Tensor, name: str) -> Iterator[tuple[int, Floats]]:
    if tensor.read_rows is None:  # any piece would read all of it
        tensor = Tensor.of(tensor.read())
    for start in range(0, tensor.shape[0], PIECE):
        yield start, tensor.rows(start, min(start + PIECE, tensor.shape[0])).floats(name)


def _stored(piece: Floats, kind: int) -> np.ndarray:
    return piece.view(np.uint32) >> 16 if kind == BFLOAT16 else piece


def _interleave(parts: list[np.ndarray]) -> np.ndarray:
    """BLOCK rows of each part in turn."""
    rows, *rest = parts[0].shape
    blocks = [np.pad(part, [(0, -rows % BLOCK)] + [(0, 0)] * len(rest)).reshape(-1, BLOCK, *rest) for part in parts]
    return np.stack(blocks, axis=1).reshape(-1, *rest)


def pack_floats(matrix: Matrix, _: str, layer: int, pieces: Pieces, bias: Floats) -> None:
    for start, piece in pieces():
        lay_out(_stored(piece, matrix.kind), matrix.blocks[layer, start // BLOCK :], FLOAT_TYPES[matrix.kind])
    matrix.outputs[layer, BIAS, : len(bias)] = bias


def lay_out(words: np.ndarray, blocks: np.ndarray, dtype: DTypeLike) -> None:
    """Write [outputs, steps] as the panels that tile.py describes."""
    panels = blocks.view(dtype).reshape(len(blocks) * BLOCK // PANEL, -1, PANEL)
    for start in range(0, len(words), PANEL):
        columns = words[start : start + PANEL].T
        panels[start // PANEL, : len(columns), : columns.shape[1]] = columns
