"""What is done to a row of floats at a time. Plain ints are addresses or counts."""

from typing import Any, NamedTuple

import numpy as np

from glassgpt.config import ACTIVATIONS
from glassgpt.cpu.compiling import routine
from glassgpt.cpu.simd import (
    ROUNDER,
    at,
    first,
    floats_at,
    fma,
    larger,
    largest,
    load,
    magnitude,
    smaller,
    splat,
    store,
    store_shorts,
    times_power_of_two,
    total,
)
from glassgpt.cpu.target import BLOCK

Vector = Any

GELU_TANH, GELU_ERF, SILU = (ACTIVATIONS.index(name) for name in ("gelu_tanh", "gelu_erf", "silu"))
FLOOR = -60.0  # e^-60 is nothing beside 1, yet keeps products clear of the slow subnormal numbers


class Norm(NamedTuple):
    """One norm of every layer."""

    width: int
    eps: float
    centred: bool  # LayerNorm subtracts the mean, and RMSNorm does not
    weights: np.ndarray  # [layers, (scale, shift), padded width]


@routine
def exp(x: Vector) -> Vector:
    """e^x for x up to 60, to float32's precision: 2ⁿ times a Taylor series for what is left."""
    x = larger(x, FLOOR)
    rounded = fma(x, 1.4426950408889634, ROUNDER)
    n = rounded - ROUNDER
    r = fma(n, 2.1219444005469057e-4, fma(n, -0.693359375, x))  # x - n ln 2, in two parts to lose no digits
    series = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    return times_power_of_two(fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0), rounded)


@routine
def activate(x: Vector, activation: int) -> Vector:
    if activation == GELU_TANH:  # (1 + tanh u) / 2 = 1 / (1 + e^-2u), with u = √(2/π) (x + 0.044715 x³)
        return x / (1.0 + exp(smaller(x * fma(x * x, -0.07135481627260025, -1.5957691216057308), -FLOOR)))
    if activation == GELU_ERF:  # the normal tail by Abramowitz and Stegun's 26.2.17, good to 1e-7
        t = 1.0 / fma(magnitude(x), 0.2316419, 1.0)
        series = fma(fma(fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782), t, 0.319381530)
        return larger(x, 0.0) - magnitude(x) * series * t * 0.3989422804014327 * exp(x * x * -0.5)
    if activation == SILU:
        return x / (1.0 + exp(smaller(0.0 - x, -FLOOR)))
    return larger(x, 0.0)


@routine
def apply_norm(source: int, norm: Norm, layer: int, target: int) -> None:
    """Normalise one row. If it is to be centred, its padding must be zero."""
    width, sums = norm.width, splat(0.0)
    if norm.centred:
        for i in range(0, width, BLOCK):
            sums = sums + load(source + 4 * i)
    mean, sums = total(sums) / width, splat(0.0)
    for i in range(0, width, BLOCK):
        deviation = first(load(source + 4 * i) - mean, width - i, 0.0)
        sums = fma(deviation, deviation, sums)
    factor = 1 / np.sqrt(total(sums) / width + norm.eps)
    for i in range(0, width, BLOCK):
        scale, shift = load(at(norm.weights, layer, 0, i)), load(at(norm.weights, layer, 1, i))
        store(target + 4 * i, fma((load(source + 4 * i) - mean) * factor, scale, shift))


@routine
def rotate(row: int, turn: np.ndarray) -> None:
    """Turn channels i and i + pairs of a head by the angle whose cosine and sine are turn[:, i]."""
    x, pairs = floats_at(row), turn.shape[1]
    for i in range(pairs):
        a, b, cosine, sine = x[i], x[i + pairs], turn[0, i], turn[1, i]
        x[i], x[i + pairs] = a * cosine - b * sine, b * cosine + a * sine


@routine
def softmax(scores: int, visible: int, length: int, scale: float) -> float:
    """Turn `visible` scores into weights, and the rest up to `length` into zeros. Returns the weights' sum."""
    last = (visible - 1) // BLOCK * BLOCK
    peaks = first(load(scores + 4 * last), visible - last, -np.inf)
    for i in range(0, last, BLOCK):
        peaks = larger(peaks, load(scores + 4 * i))
    peak, sums = largest(peaks), splat(0.0)
    for i in range(0, length, BLOCK):
        weights = exp((load(scores + 4 * i) - peak) * scale)
        if i >= last:
            weights = first(weights, visible - i, 0.0)
        store(scores + 4 * i, weights)
        sums = sums + weights
    return total(sums)


@routine
def to_shorts(source: int, count: int, limits: tuple[float, float], target: int) -> float:
    """Round floats to int16s whose largest, and sum of magnitudes, are within `limits`. Returns the scale."""
    peaks, sums = splat(1e-20), splat(0.0)
    for i in range(0, count, BLOCK):
        sizes = first(magnitude(load(source + 4 * i)), count - i, 0.0)
        peaks, sums = larger(peaks, sizes), sums + sizes
    scale = max(largest(peaks) / np.float32(limits[0]), total(sums) / np.float32(limits[1]))
    for i in range(0, count, BLOCK):
        store_shorts(target + 2 * i, first(load(source + 4 * i) * (np.float32(1) / scale), count - i, 0.0))
    return scale


@routine
def copy(source: int, target: int, count: int, factor: float | np.float32) -> None:
    whole = count - count % BLOCK
    for i in range(0, whole, BLOCK):
        store(target + 4 * i, load(source + 4 * i) * factor)
    for i in range(whole, count):
        floats_at(target)[i] = floats_at(source)[i] * factor
