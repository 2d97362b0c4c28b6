"""The transformer blocks, step for step as in nn/model.py. Each line is a stage that all threads share."""

from typing import NamedTuple

import numpy as np

from glassgpt.cpu.attention import COUNT, FIRST_ROW, FIRST_WANTED_ROW, WANTED, Heads, attention, copy
from glassgpt.cpu.compiling import Kernel, routine
from glassgpt.cpu.linear import ADD, STORE, Matrix, Quantised, linear, normalise, prepare
from glassgpt.cpu.simd import at
from glassgpt.cpu.team import Member, begin, claim, end


class Blocks(NamedTuple):
    width: int
    eps: float
    activation: int
    norm1: np.ndarray  # [layers, (scale, shift), width]
    qkv: Matrix
    out_proj: Matrix
    norm2: np.ndarray
    widen: Matrix
    narrow: Matrix


class Activations(NamedTuple):
    """One row for each token being read."""

    x: np.ndarray  # the residual stream
    normed1: np.ndarray
    qkv: np.ndarray
    mixed: np.ndarray
    normed2: np.ndarray
    widened: np.ndarray
    quantised: Quantised  # the input of the next product, if its matrix is int8


@Kernel
def run_blocks(me: Member, w: Blocks, heads: Heads, a: Activations, segments: np.ndarray, start: int, stop: int) -> None:
    """Take a.x through layers `start` to `stop`. After the model's last layer, it holds the wanted rows only."""
    begin(me)
    rows, q = segments[-1, FIRST_ROW] + segments[-1, COUNT], a.quantised
    for layer in range(start, stop):
        last = layer == len(w.norm1) - 1
        normalise(me, a.x[:rows], w.norm1[layer], w.width, w.eps, a.normed1, w.qkv, layer, q)
        linear(me, a.normed1[:rows], q, w.qkv, layer, STORE, a.qkv)
        attention(me, a.qkv[:rows], segments, heads, layer, last, a.mixed)
        if last:  # the other rows have given their keys and values, and nothing else depends on them
            rows = keep_wanted(me, a.x, segments)
            if rows == 0:
                break
        prepare(me, a.mixed[:rows], w.out_proj, layer, q)
        linear(me, a.mixed[:rows], q, w.out_proj, layer, ADD, a.x)

        normalise(me, a.x[:rows], w.norm2[layer], w.width, w.eps, a.normed2, w.widen, layer, q)
        linear(me, a.normed2[:rows], q, w.widen, layer, w.activation, a.widened)
        prepare(me, a.widened[:rows], w.narrow, layer, q)
        linear(me, a.widened[:rows], q, w.narrow, layer, ADD, a.x)
    end(me)


@routine
def keep_wanted(me: Member, x: np.ndarray, segments: np.ndarray) -> int:
    """Move the wanted rows to the top, and return how many there are."""
    while claim(me, 1, 1):
        for s in range(len(segments)):
            wanted, source = segments[s, WANTED], segments[s, FIRST_ROW] + segments[s, COUNT] - segments[s, WANTED]
            if source != segments[s, FIRST_WANTED_ROW]:
                copy(at(x, source), at(x, segments[s, FIRST_WANTED_ROW]), wanted * x.shape[1], np.float32(1))
    return segments[-1, FIRST_WANTED_ROW] + segments[-1, WANTED]
