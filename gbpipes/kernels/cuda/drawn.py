"""Choosing edges by drawing their places: uniformly, or by weight with replacement. A lane holds one draw."""

from __future__ import annotations

import triton.language as tl

from gbpipes.kernels.cuda.columns import emit, load_columns, load_room, load_weights
from gbpipes.kernels.cuda.jit import Pointer, Tile, helper, kernel
from gbpipes.kernels.cuda.random import below, random_word


@helper
def _floyd(words: Tile, lane: Tile, degree: Tile, wanted: Tile) -> Tile:
    """A uniform subset by Floyd's algorithm."""
    top = (degree - wanted)[:, None] + lane
    chosen = below(words, top + 1)
    step, steps = 1, tl.max(wanted)
    while step < steps:
        drawn = tl.sum(tl.where(lane == step, chosen, 0), 1)
        seen = tl.max(((lane < step) & (chosen == drawn[:, None])).to(tl.int32), 1)
        chosen = tl.where((lane == step) & (seen[:, None] > 0), top, chosen)
        step += 1
    return chosen


@helper
def _shares(weights: Pointer, start: Tile, degree: Tile, done: Tile, heaviest: Tile, SCAN: tl.constexpr) -> Tile:
    """The next weights as integers whose sum fits 63 bits. Unlike sums of floats, theirs ignore the order."""
    j = done + tl.arange(0, SCAN)[None, :]
    weight = load_weights(weights, start[:, None] + j, j < degree[:, None])
    scale = (0x4000000000000000 // tl.maximum(degree, 1)).to(tl.float64)
    return tl.where(weight > 0, tl.maximum((weight / heaviest[:, None] * scale[:, None]).to(tl.int64), 1), 0)


@helper
def _by_weight(words: Tile, weights: Pointer, start: Tile, degree: Tile, SCAN: tl.constexpr) -> Tile:
    """Independent draws: each passes the edges at which the running sum of weights has not yet exceeded it."""
    longest = tl.max(degree)
    heaviest, done = tl.zeros_like(start).to(tl.float64), longest * 0
    while done < longest:
        j = done + tl.arange(0, SCAN)[None, :]
        heaviest = tl.maximum(heaviest, tl.max(load_weights(weights, start[:, None] + j, j < degree[:, None]), 1))
        done += SCAN
    heaviest = tl.where(heaviest > 0, heaviest, 1.0)
    total, done = tl.zeros_like(start), longest * 0
    while done < longest:
        total += tl.sum(_shares(weights, start, degree, done, heaviest, SCAN), 1)
        done += SCAN
    target = below(words, total[:, None])
    chosen, reached, done = tl.zeros_like(target), tl.zeros_like(start), longest * 0
    while done < longest:
        shares = _shares(weights, start, degree, done, heaviest, SCAN)
        sums = reached[:, None] + tl.cumsum(shares, 1)
        chosen += tl.sum((sums[:, None, :] <= target[:, :, None]).to(tl.int32), 2)
        reached += tl.sum(shares, 1)
        done += SCAN
    return tl.minimum(chosen, degree[:, None] - 1)  # only weights that are no numbers lead beyond


@helper
def _order(chosen: Tile, lane: Tile, wanted: Tile) -> Tile:
    """Each draw's place when its column's draws are sorted."""
    place = tl.zeros_like(chosen)
    step, steps = 0, tl.max(wanted)
    while step < steps:
        other = tl.sum(tl.where(lane == step, chosen, 0), 1)[:, None]
        place += ((step < wanted[:, None]) & ((other < chosen) | ((other == chosen) & (step < lane)))).to(tl.int64)
        step += 1
    return place


@kernel
def pick_drawn(
    size: tl.int64,
    ranges: Pointer,
    indptr: Pointer,
    key: Pointer,
    stream: tl.int64,
    weights: Pointer,
    indices: Pointer,
    first: tl.int64,
    count: tl.int64,
    positions: Pointer,
    sources: Pointer,
    fault: Pointer,
    REPLACE: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """Fill each column's room in ``indptr``, which is at most ``LANES``. ``SCAN`` weights are read at a time."""
    column, start, degree = load_columns(size, ranges, BLOCK)
    at, wanted = load_room(size, indptr, column)
    lane = tl.arange(0, LANES)[None, :]
    words = random_word(random_word(random_word(tl.load(key), stream), column)[:, None], lane)
    if weights is not None:
        chosen = _by_weight(words, weights, start, degree, SCAN)
    elif REPLACE:
        chosen = below((words >> 2) << 2, degree[:, None])
    else:
        chosen = _floyd(words, lane, degree, wanted)
    place = at[:, None] + _order(chosen, lane, wanted)
    emit(indices, first, count, start[:, None] + chosen, place, lane < wanted[:, None], positions, sources, fault)
