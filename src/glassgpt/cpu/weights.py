"""A model's weights as the kernels read them: all in one buffer, so that it can be kept as a file and mapped."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from glassgpt.backend import Floats
from glassgpt.checkpoint import Checkpoint
from glassgpt.config import ACTIVATIONS, ModelConfig
from glassgpt.cpu.forward import Blocks, Embeddings
from glassgpt.cpu.head import NOTHING, Head
from glassgpt.cpu.linear import BIAS, SCALE, Matrix
from glassgpt.cpu.target import BLOCK, PANEL, padded

# The tensors that make up each matrix of a block.
PARTS = {
    "qkv": ("attn.W_query", "attn.W_key", "attn.W_value"),
    "out_proj": ("attn.out_proj",),
    "widen": ("ff.layers.0",),
    "narrow": ("ff.layers.2",),
}
SCREEN_FROM = 8192  # a smaller vocabulary is not worth screening


class Weights:
    """Views of a buffer. With no buffer, this only works out the size."""

    def __init__(self, config: ModelConfig, bits: int, buffer: np.ndarray | None = None) -> None:
        self.size, self._buffer = 0, buffer
        layers, width, vocabulary, eps = config.n_layers, config.emb_dim, config.vocab_size, float(config.norm_eps)
        norm1, norm2 = self._array((layers, 2, padded(width))), self._array((layers, 2, padded(width)))
        qkv = self._matrix(bits, layers, width, 3 * config.attention_dim)
        out_proj = self._matrix(bits, layers, config.attention_dim, width)
        widen = self._matrix(bits, layers, width, config.hidden_dim)
        narrow = self._matrix(bits, layers, config.hidden_dim, width)

        norm, screened = self._array((2, padded(width))), bits == 8 and vocabulary >= SCREEN_FROM
        screen = self._matrix(2, 1, width, vocabulary, head=True) if screened else None
        rows = self._array((vocabulary * screened, padded(width)), np.int8)
        matrix = self._matrix(bits, 1, width, vocabulary, head=True)
        self.head = Head(width, eps, vocabulary, norm, matrix, screen or matrix, rows)

        # The embeddings come last, away from the pages that a draft model touches: it borrows the float32 ones.
        scale, positions = self._array((int(bits == 8),)), self._array((config.context_length, padded(width)))
        if bits == 32 and config.tie_weights:
            embeddings = Embeddings(PANEL, scale, matrix.blocks.reshape(-1, 4 * PANEL * padded(width)), positions)
        else:
            table = self._array((vocabulary, (2 if bits == 8 else 4) * padded(width)), np.uint8)
            embeddings = Embeddings(1, scale, table, positions)
        activation = ACTIVATIONS.index(config.activation)
        self.blocks = Blocks(embeddings, width, eps, activation, norm1, qkv, out_proj, norm2, widen, narrow)

    def _matrix(self, bits: int, layers: int, inputs: int, outputs: int, head: bool = False) -> Matrix:
        inputs, outputs = padded(inputs), padded(outputs)
        blocks = self._array((layers, outputs // BLOCK, inputs * BLOCK * bits // 8), np.uint8)
        for_outputs, for_inputs = (1, 0) if bits == 32 else (3, 3 + head)  # float32 needs only the bias
        return Matrix(
            bits, blocks, self._array((layers, for_outputs, outputs)), self._array((layers, for_inputs, inputs))
        )

    def _array(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
        start, size = self.size, math.prod(shape) * np.dtype(dtype).itemsize
        self.size += padded(size)
        if self._buffer is None:
            return np.empty(0, dtype)
        return self._buffer[start : start + size].view(dtype).reshape(shape)


# Fills one layer of a matrix from its name, weight [out, in] and bias.
Packer = Callable[[Matrix, str, int, Floats, Floats], None]


def fill(weights: Weights, checkpoint: Checkpoint, pack: Packer) -> Iterator[int]:
    """Copy a checkpoint in, one matrix at a time, yielding how many weights each had."""
    config, width = checkpoint.config, checkpoint.config.emb_dim

    def fill_norm(target: np.ndarray, name: str) -> None:
        target[:, :width] = checkpoint.array(f"{name}.scale"), checkpoint.array_or_zeros(f"{name}.shift", width)

    for layer in range(config.n_layers):
        prefix = f"trf_blocks.{layer}"
        fill_norm(weights.blocks.norm1[layer], f"{prefix}.norm1")
        fill_norm(weights.blocks.norm2[layer], f"{prefix}.norm2")
        for name, parts in PARTS.items():
            weight = np.concatenate([checkpoint.array(f"{prefix}.{part}.weight") for part in parts])
            bias = [checkpoint.array_or_zeros(f"{prefix}.{part}.bias", len(weight) // len(parts)) for part in parts]
            pack(getattr(weights.blocks, name), name, layer, weight, np.concatenate(bias))
            yield weight.size
    fill_norm(weights.head.norm, "final_norm")
    table = weights.blocks.embeddings
    table.positions[:, :width] = checkpoint.array("pos_emb.weight")
    weight = checkpoint.array("tok_emb.weight")
    if len(table.scale):
        table.scale[0] = max(weight.max(), -weight.min(), 1e-30) / 32767
        for target, row in zip(table.tokens.view(np.int16), weight, strict=True):
            target[:width] = np.rint(row / table.scale[0])
    elif table.together == 1:
        table.tokens.view(np.float32)[:, :width] = weight
    if not config.tie_weights:
        weight = checkpoint.array("out_head.weight")
    pack(weights.head.matrix, "head", 0, weight, checkpoint.array_or_zeros("out_head.bias", config.vocab_size))
    for matrix in weights.head.matrix, weights.head.screen:
        matrix.outputs[0, :SCALE, config.vocab_size :] = NOTHING
    yield weight.size


def pack_floats(matrix: Matrix, _: str, layer: int, weight: Floats, bias: Floats) -> None:
    lay_out(weight, matrix.blocks[layer], np.float32)
    matrix.outputs[layer, BIAS, : len(bias)] = bias


def lay_out(words: np.ndarray, blocks: np.ndarray, dtype: DTypeLike) -> None:
    """Write 32-bit words [outputs, steps] as the panels that tile.py describes."""
    panels = blocks.view(dtype).reshape(len(blocks) * BLOCK // PANEL, -1, PANEL)
    for start in range(0, len(words), PANEL):
        columns = words[start : start + PANEL].T
        panels[start // PANEL, : len(columns), : columns.shape[1]] = columns
