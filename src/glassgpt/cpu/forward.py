"""The transformer blocks, step for step as in nn/model.py. Each line is a stage that all threads share."""

from typing import NamedTuple

import numpy as np

from glassgpt.cpu.attention import COUNT, FIRST_ROW, FIRST_WANTED_ROW, WANTED, Heads, attention
from glassgpt.cpu.compiling import Kernel, routine
from glassgpt.cpu.functions import copy
from glassgpt.cpu.linear import ADD, STORE, Matrix, Quantised, linear, normalise, prepare
from glassgpt.cpu.simd import at, floats_at, shorts_at
from glassgpt.cpu.team import Member, begin, claim, end, share


class Embeddings(NamedTuple):
    together: int  # how many tokens' vectors are interleaved: a tied head's panels serve as the table
    scale: np.ndarray  # [1] for a table of int16s; empty for float32s
    tokens: np.ndarray  # uint8 [vocabulary / together, bytes]
    positions: np.ndarray


class Blocks(NamedTuple):
    embeddings: Embeddings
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

    ids: np.ndarray  # int64 [rows, (token, position)]
    x: np.ndarray  # the residual stream
    normed1: np.ndarray
    qkv: np.ndarray
    mixed: np.ndarray
    normed2: np.ndarray
    widened: np.ndarray
    quantised: Quantised  # the input of the next product, if its matrix is int8


@Kernel
def run_blocks(
    me: Member, w: Blocks, heads: Heads, a: Activations, segments: np.ndarray, start: int, stop: int
) -> None:
    """Run layers `start` to `stop`. After the model's last layer, a.x holds the wanted rows only."""
    begin(me)
    rows, q = segments[-1, FIRST_ROW] + segments[-1, COUNT], a.quantised
    while start == 0 and claim(me, rows, 2):
        for row in share(me):
            embed(w.embeddings, a.ids[row, 0], a.ids[row, 1], a.x[row])
            q.opening[row] = a.ids[row, 1] == 0
    for layer in range(start, stop):
        last = layer == len(w.norm1) - 1
        normalise(me, a.x[:rows], w.norm1[layer], w.width, w.eps, a.normed1, w.qkv, layer, q)
        linear(me, a.normed1[:rows], q, w.qkv, layer, STORE, a.qkv)
        attention(me, a.qkv[:rows], segments, heads, layer, last, a.mixed)
        if last:  # the other rows have given their keys and values, and nothing else depends on them
            rows = keep_wanted(me, a, segments)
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
def embed(table: Embeddings, token: int, position: int, out: np.ndarray) -> None:
    source = at(table.tokens, token // table.together, 4 * (token % table.together))
    if len(table.scale):
        for i in range(len(out)):
            out[i] = np.float32(shorts_at(source)[i]) * table.scale[0] + table.positions[position, i]
    else:
        for i in range(len(out)):
            out[i] = floats_at(source)[i * table.together] + table.positions[position, i]


@routine
def keep_wanted(me: Member, a: Activations, segments: np.ndarray) -> int:
    """Move the wanted rows to the top, and return how many there are."""
    while claim(me, 1, 1):
        for segment in segments:
            for i in range(segment[WANTED]):
                source, target = (
                    segment[FIRST_ROW] + segment[COUNT] - segment[WANTED] + i,
                    segment[FIRST_WANTED_ROW] + i,
                )
                copy(at(a.x, source), at(a.x, target), a.x.shape[1], np.float32(1))
                a.quantised.opening[target] = a.quantised.opening[source]
    return segments[-1, FIRST_WANTED_ROW] + segments[-1, WANTED]
