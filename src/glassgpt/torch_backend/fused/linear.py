"""A matrix product, with the norm before it and the bias, activation or residual sum after it. All sums are float32."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from glassgpt.torch_backend.fused.launching import overlapping, wait

FEW = 4  # rows; with more, the product is left to PyTorch's library
TILE = 8192  # weights that a program holds
WIDEST = 16384  # inputs that a program can hold at once


class Matrix(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    gated: bool  # the rows alternate between a gate and what it multiplies


class Norm(NamedTuple):
    scale: Tensor | None = None  # None for no norm
    shift: Tensor | None = None
    eps: float = 0.0
    centred: bool = False  # as LayerNorm is, and RMSNorm is not


NO_NORM = Norm()


def linear(x: Tensor, matrix: Matrix, norm: Norm = NO_NORM, then: str = "", add_to: Tensor | None = None) -> Tensor:
    """norm(x) @ matrix + bias, `then` passed through the activation of that name, or added to a tensor in place."""
    (weight, bias, gated), (rows, inputs), options = matrix, x.shape, overlapping(x)
    outputs, width = len(weight), triton.next_power_of_2(inputs)
    out = weight.new_empty(rows, outputs // (1 + gated)) if add_to is None else add_to
    finish = bias, out, outputs, gated, then if add_to is None else "add"
    if rows <= FEW and width <= WIDEST:
        columns = max(1 + gated, min(16, TILE // width))
        grid = triton.cdiv(outputs, columns), rows
        _linear[grid](x, *norm, inputs, width, weight, *finish, columns, **options)
        return out
    if norm.scale is not None:
        normed = weight.new_empty(x.shape)
        _normalise_rows[(rows,)](x, *norm, inputs, width, normed, **options)
        x = normed
    _finish_rows[triton.cdiv(outputs, 512), rows](torch.mm(x, weight.T), *finish, 512, **options)
    return out


@triton.jit
def _linear(
    x: tensor, scale: tensor, shift: tensor, eps: tensor, CENTRED: constexpr, INPUTS: constexpr, WIDTH: constexpr,
    weight: tensor, bias: tensor, out: tensor, OUTPUTS: constexpr, GATED: constexpr, THEN: constexpr,
    COLUMNS: constexpr, EARLY: constexpr,
) -> None:  # fmt: skip
    channel, column = tl.arange(0, WIDTH), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (column < OUTPUTS)[:, None] & (channel < INPUTS)[None, :]
    weights = tl.load(weight + column[:, None].to(tl.int64) * INPUTS + channel[None, :], inside, 0.0)
    biases = _load(bias, column, OUTPUTS)
    inputs = _read_row(x + tl.program_id(1) * INPUTS, scale, shift, eps, CENTRED, INPUTS, WIDTH, EARLY)
    _finish(tl.sum(weights.to(tl.float32) * inputs[None, :], 1) + biases, out, OUTPUTS, GATED, THEN, COLUMNS)


@triton.jit
def _normalise_rows(
    x: tensor, scale: tensor, shift: tensor, eps: tensor, CENTRED: constexpr, INPUTS: constexpr, WIDTH: constexpr,
    out: tensor, EARLY: constexpr,
) -> None:  # fmt: skip
    start, channel = tl.program_id(0) * INPUTS, tl.arange(0, WIDTH)
    normed = _read_row(x + start, scale, shift, eps, CENTRED, INPUTS, WIDTH, EARLY)
    tl.store(out + start + channel, normed, channel < INPUTS)


@triton.jit
def _finish_rows(
    products: tensor, bias: tensor, out: tensor, OUTPUTS: constexpr, GATED: constexpr, THEN: constexpr,
    COLUMNS: constexpr, EARLY: constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    biases = _load(bias, column, OUTPUTS)
    wait(EARLY)
    sums = _load(products + tl.program_id(1) * OUTPUTS, column, OUTPUTS)
    _finish(sums + biases, out, OUTPUTS, GATED, THEN, COLUMNS)


@triton.jit
def _read_row(
    x: tensor, scale: tensor, shift: tensor, eps: tensor, CENTRED: constexpr, INPUTS: constexpr, WIDTH: constexpr,
    EARLY: constexpr,
) -> tensor:  # fmt: skip
    """Wait for a row, and normalise it if there is a scale. It is padded with zeros."""
    channel = tl.arange(0, WIDTH)
    scales, shifts = _load(scale, channel, INPUTS), _load(shift, channel, INPUTS)
    wait(EARLY)
    row = _load(x, channel, INPUTS)
    if CENTRED:
        row = tl.where(channel < INPUTS, row - tl.sum(row) / INPUTS, 0.0)
    if scale is not None:
        row = row * tl.rsqrt(tl.sum(row * row) / INPUTS + eps) * scales + shifts
    return row


@triton.jit
def _finish(
    sums: tensor, out: tensor, OUTPUTS: constexpr, GATED: constexpr, THEN: constexpr, COLUMNS: constexpr
) -> None:
    EACH: constexpr = 1 + GATED
    column = tl.program_id(0) * (COLUMNS // EACH) + tl.arange(0, COLUMNS // EACH)
    out += tl.program_id(1) * (OUTPUTS // EACH)
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (COLUMNS // 2, 2)))
        result = _activate(gate, THEN) * up
    elif THEN == "add":
        result = sums + _load(out, column, OUTPUTS)
    else:
        result = _activate(sums, THEN)
    tl.store(out + column, result, column < OUTPUTS // EACH)


@triton.jit
def _activate(x: tensor, NAME: constexpr) -> tensor:
    if NAME == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "gelu_erf":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif NAME == "silu":
        x *= tl.sigmoid(x)
    elif NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    else:
        tl.static_assert(NAME == "", "unknown activation")
    return x


@triton.jit
def _load(vector: tensor, index: tensor, LENGTH: constexpr) -> tensor:
    """As float32, with zeros past the end, or for a vector that the model lacks."""
    if vector is None:
        values = tl.zeros(index.shape, tl.float32)
    else:
        values = tl.load(vector + index, index < LENGTH, 0.0).to(tl.float32)
    return values
