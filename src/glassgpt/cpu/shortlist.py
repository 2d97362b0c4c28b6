"""Cutting a row of logits down to the tokens that a draw could pick. `backend.Wish` says which those are.

Tokens are marked in a set of bits, a word for each Vector. A screened row starts as the 2-bit head's estimates, and
only tokens that may matter get their int8 logits.
"""

from typing import NamedTuple

import numpy as np

from glassgpt.backend import LUCK, SHORTLIST
from glassgpt.cpu.compiling import routine
from glassgpt.cpu.functions import exp
from glassgpt.cpu.linear import BIAS, SCALE
from glassgpt.cpu.rounding import Quantised
from glassgpt.cpu.simd import (
    addresses_at,
    at,
    count_bits,
    lanes_below,
    larger,
    largest,
    load,
    prefetch,
    splat,
    store,
    total,
    where_above,
)
from glassgpt.cpu.target import BLOCK

NOTHING = -1e30  # the logit of a padding column
SCREENED = 320  # tokens that the 2-bit head passes on at first
DOUBT = 2.5  # and then any that are within this many of its errors of making the list,
SPREAD = 6.0  # with a logit this close to the best
GROUPS = 1024
WISH = np.dtype([("coldness", "f4"), ("weigh", "i4"), ("key", "u8"), ("start", "i8"), ("stop", "i8")])
Rescoring = tuple[np.ndarray, np.ndarray, Quantised]  # the int8 rows, if there is a screen; their scales; the inputs


class Shortlists(NamedTuple):
    wishes: np.ndarray  # WISH [rows]; coldness is 1 / temperature, or 0 if no noise is to be added
    named: np.ndarray  # each wish's ids, from its start to its stop
    numbers: np.ndarray  # uint64 [padded vocabulary]: a token's random bits are its number times the key
    counts: np.ndarray  # the results: [rows]
    ids: np.ndarray  # int32 [rows, vocabulary]. Their logits are moved to the front of the row
    unlisted: np.ndarray  # [rows, 1 + vocabulary]: the weight of all unlisted tokens, then of those above each id


def scratch_floats(vocabulary: int) -> int:
    return GROUPS + 2 * (vocabulary + BLOCK)


@routine
def make_shortlist(row: np.ndarray, size: int, lists: Shortlists, r: int, exact: Rescoring, room: np.ndarray) -> None:
    wish, ids, spare, screened = lists.wishes[r], lists.ids[r], lists.unlisted[r], len(exact[0]) > 0
    named, weights, marks = lists.named[wish.start : wish.stop], room[GROUPS:], at(room, GROUPS + len(row))
    for i in range(len(named)):  # their logits will change, so they must not take others' places
        spare[i], row[named[i]] = row[named[i]], NOTHING

    if screened:
        first_bar = cutoff(row, SCREENED, room)
        mark(row, first_bar, marks)
        error = rescore(exact, r, ids[: collect(marks, size, ids)], row)
        bar = max(cutoff(row, SHORTLIST, room), highest(room[:GROUPS]) - SPREAD) - DOUBT * error
        if bar < first_bar:
            for i in range(0, len(row), BLOCK):
                addresses_at(marks)[i // BLOCK] = ~(
                    addresses_at(marks)[i // BLOCK] | lanes_below(load(at(row, i)), bar)
                )
            rescore(exact, r, ids[: collect(marks, size, ids)], row)

    bar, peak = cutoff(row, SHORTLIST, room), np.float32(0)
    mark(row, bar, marks)
    if wish.coldness:
        peak = highest(row)
        mark_lucky(weights, weigh(row, peak, wish.coldness, weights), lists.numbers, wish.key, marks, room)
    for i in range(len(named)):
        row[named[i]] = spare[i]
        addresses_at(marks)[named[i] // BLOCK] |= 1 << named[i] % BLOCK
    listed = ids[: collect(marks, size, ids)]
    if screened:
        rescore(exact, r, listed, row)
    if wish.weigh:
        weigh_unlisted(row, bar, listed, weights, spare)
    for i in range(len(listed)):
        row[i] = row[listed[i]]
    lists.counts[r] = len(listed)


@routine
def highest(row: np.ndarray) -> np.float32:
    peaks = splat(-np.inf)
    for i in range(0, len(row), BLOCK):
        peaks = larger(peaks, load(at(row, i)))
    return largest(peaks)


@routine
def cutoff(row: np.ndarray, count: int, peaks: np.ndarray) -> np.float32:
    """A value that `count` entries reach, and not many more: the count-th largest of the peaks of strided groups."""
    if len(row) <= GROUPS:
        return np.float32(NOTHING)
    for group in range(0, GROUPS, BLOCK):
        store(at(peaks, group), load(at(row, group)))
    for i in range(GROUPS, len(row), BLOCK):
        store(at(peaks, i % GROUPS), larger(load(at(peaks, i % GROUPS)), load(at(row, i))))
    lowest = splat(-np.inf)
    for group in range(0, GROUPS, BLOCK):
        lowest = larger(lowest, 0.0 - load(at(peaks, group)))
    low, high = -largest(lowest), highest(peaks[:GROUPS])
    for _ in range(12):
        middle, reached = np.float32((low + high) / 2), GROUPS
        for group in range(0, GROUPS, BLOCK):
            reached -= count_bits(lanes_below(load(at(peaks, group)), middle))
        low, high = (middle, high) if reached >= count else (low, middle)
    return low


@routine
def mark(row: np.ndarray, bar: np.float32, marks: int) -> None:
    for i in range(0, len(row), BLOCK):
        addresses_at(marks)[i // BLOCK] = ~lanes_below(load(at(row, i)), bar)


@routine
def collect(marks: int, size: int, ids: np.ndarray) -> int:
    """List the marked tokens, and return how many there are."""
    count = 0
    for i in range(0, size, BLOCK):
        lanes = addresses_at(marks)[i // BLOCK]
        while lanes:
            token = i + count_bits(~lanes & (lanes - 1))
            lanes &= lanes - 1
            if token < size:
                ids[count] = token
                count += 1
    return count


@routine
def weigh(row: np.ndarray, peak: np.float32, coldness: np.float32, weights: np.ndarray) -> float:
    """The softmax's numerators, and their sum."""
    sums = splat(0.0)
    for i in range(0, len(row), BLOCK):
        v = exp((load(at(row, i)) - peak) * coldness)
        store(at(weights, i), v)
        sums = sums + v
    return total(sums)


@routine
def mark_lucky(weights: np.ndarray, whole: float, numbers: np.ndarray, key: int, marks: int, room: np.ndarray) -> None:
    """Mark the tokens whose uniform random number is within LUCK times their probability of 1."""
    for i in range(0, len(numbers), BLOCK):
        for lane in range(BLOCK):
            room[lane] = np.int32(~(numbers[np.uint64(i + lane)] * key) >> np.uint64(33))
        addresses_at(marks)[i // BLOCK] |= lanes_below(load(at(room, 0)), load(at(weights, i)) * (LUCK * 2**31 / whole))


@routine
def weigh_unlisted(row: np.ndarray, bar: np.float32, listed: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    for token in listed:
        weights[token] = 0
    for place in range(-1, len(listed)):
        sums, logit = splat(0.0), row[listed[place]] if place >= 0 else -np.inf
        if logit < bar:
            for i in range(0, len(row), BLOCK):
                sums = sums + where_above(load(at(row, i)), logit, load(at(weights, i)))
        out[1 + place] = total(sums)


@routine
def rescore(exact: Rescoring, r: int, ids: np.ndarray, row: np.ndarray) -> np.float32:
    """Give some tokens their logits, to the bit as the whole int8 head does. Returns their typical error."""
    rows, outputs, q = exact
    depth, inputs, squares = rows.shape[1], q.values[r], 0.0
    for i in range(-8, len(ids)):
        if i + 8 < len(ids):
            prefetch(at(rows, ids[i + 8]), depth)
        if i >= 0:
            token, product = ids[i], np.int32(0)
            for k in range(depth):
                product = np.int32(product + np.int32(rows[token, k]) * np.int32(inputs[k]))
            logit = np.float32(product) * outputs[SCALE, token] * q.scales[r] + q.offsets[r] + outputs[BIAS, token]
            squares += (logit - row[token]) ** 2
            row[token] = logit
    return np.float32(np.sqrt(squares / max(1, len(ids))))
