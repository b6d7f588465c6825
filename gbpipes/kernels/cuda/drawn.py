"""Choosing edges by drawing their places: uniformly, or by weight with replacement.

A column's draws are a row of a tile, which is ``DRAWS`` wide.
"""

from __future__ import annotations

import triton.language as tl

from gbpipes.kernels.cuda.columns import emit, first_turn, load_range, load_room, load_turn, load_weights, next_turn
from gbpipes.kernels.cuda.jit import Pointer, Tile, entries, helper, kernel
from gbpipes.kernels.cuda.random import below, random_word

MOST_UNROLLED = tl.constexpr(16)
"""The largest fanout that gets code of its own, which grows with its square. At 32 it takes 7 times as long to
compile as at 10."""


@helper
def _unrolled(state: Tile, degree: Tile, FANOUT: tl.constexpr, REPLACE: tl.constexpr, DRAWS: tl.constexpr) -> Tile:
    """Sorted draws, by Floyd's algorithm or with replacement. A thread has a column, and keeps its draws in registers.

    A column of at most ``FANOUT`` edges draws as one of ``FANOUT``, and so gets all its places in order.
    """
    chosen: Tile = ()
    for step in tl.static_range(FANOUT):
        word = random_word(state, tl.full((), step, tl.int64))
        if REPLACE:
            drawn = below((word >> 2) << 2, degree).to(degree.dtype)
        else:
            top = tl.maximum(degree - FANOUT, 0) + step
            drawn = below(word, top + 1).to(degree.dtype)
            for j in tl.static_range(step):
                drawn = tl.where(chosen[j] == drawn, top, drawn)
        merged: Tile = ()
        for j in tl.static_range(step):
            merged += (tl.minimum(chosen[j], drawn),)
            drawn = tl.maximum(chosen[j], drawn)
        merged += (drawn,)
        chosen = merged
    for _ in tl.static_range(FANOUT, DRAWS):
        chosen += (degree,)
    return _side_by_side(chosen, DRAWS)


@helper
def _side_by_side(vectors: Tile, COUNT: tl.constexpr) -> Tile:
    """A tile with these columns. Each join adds a dimension for one bit of a column's number, from the highest."""
    for level in tl.static_range(1, MOST_UNROLLED):
        if COUNT >> level > 0:
            joined: Tile = ()
            for j in tl.static_range(COUNT >> level):
                joined += (tl.join(vectors[j], vectors[j + (COUNT >> level)]),)
            vectors = joined
    return tl.reshape(vectors[0], (vectors[0].shape[0], COUNT))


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
def _shares(weights: Pointer, start: Tile, degree: Tile, done: Tile, heaviest: Tile, LANES: tl.constexpr) -> Tile:
    """The next weights as integers whose sum fits 63 bits. Unlike sums of floats, theirs ignore the order."""
    j = done + tl.arange(0, LANES)[None, :]
    weight = load_weights(weights, start[:, None] + j, j < degree[:, None])
    scale = (0x4000000000000000 // tl.maximum(degree, 1)).to(tl.float64)
    return tl.where(weight > 0, tl.maximum((weight / heaviest[:, None] * scale[:, None]).to(tl.int64), 1), 0)


@helper
def _by_weight(words: Tile, weights: Pointer, start: Tile, degree: Tile, LANES: tl.constexpr) -> Tile:
    """Independent draws: each passes the edges at which the running sum of weights has not yet exceeded it."""
    longest = tl.max(degree)
    heaviest, done = tl.zeros_like(start).to(tl.float64), longest * 0
    while done < longest:
        j = done + tl.arange(0, LANES)[None, :]
        heaviest = tl.maximum(heaviest, tl.max(load_weights(weights, start[:, None] + j, j < degree[:, None]), 1))
        done += LANES
    heaviest = tl.where(heaviest > 0, heaviest, 1.0)
    total, done = tl.zeros_like(start), longest * 0
    while done < longest:
        total += tl.sum(_shares(weights, start, degree, done, heaviest, LANES), 1)
        done += LANES
    target = below(words, total[:, None])
    chosen, reached, done = tl.zeros_like(target), tl.zeros_like(start), longest * 0
    while done < longest:
        shares = _shares(weights, start, degree, done, heaviest, LANES)
        sums = reached[:, None] + tl.cumsum(shares, 1)
        chosen += tl.sum((sums[:, None, :] <= target[:, :, None]).to(tl.int32), 2)
        reached += tl.sum(shares, 1)
        done += LANES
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
    indices: Pointer,
    first: tl.int64,
    count: tl.int64,
    positions: Pointer,
    sources: Pointer,
    fault: Pointer,
    REPLACE: tl.constexpr,
    FANOUT: tl.constexpr,
    DRAWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill each column's room in ``indptr`` uniformly. With a ``FANOUT`` the draws are unrolled, in int32."""
    column, lane = entries(BLOCK), tl.arange(0, DRAWS)[None, :]
    start, degree = load_range(size, ranges, column)
    at, wanted = load_room(size, indptr, column)
    state = random_word(random_word(tl.load(key), stream), column)
    if FANOUT is not None:
        chosen, place = _unrolled(state, degree.to(tl.int32), FANOUT, REPLACE, DRAWS), lane
    else:
        words = random_word(state[:, None], lane)
        chosen = below((words >> 2) << 2, degree[:, None]) if REPLACE else _floyd(words, lane, degree, wanted)
        place = _order(chosen, lane, wanted)
    position, taken = start[:, None] + chosen, lane < wanted[:, None]
    emit(indices, first, count, position, at[:, None] + place, taken, positions, sources, fault)


@kernel
def pick_by_weight(
    size: tl.int64,
    ranges: Pointer,
    indptr: Pointer,
    key: Pointer,
    stream: tl.int64,
    indices: Pointer,
    first: tl.int64,
    count: tl.int64,
    positions: Pointer,
    sources: Pointer,
    fault: Pointer,
    weights: Pointer,
    DRAWS: tl.constexpr,
    HUBS: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fill each column's room in ``indptr`` with replacement. ``LANES`` weights are read at a time."""
    turn, lane = first_turn(size, ranges, HUBS, BLOCK), tl.arange(0, DRAWS)[None, :]
    while turn < size:
        column, start, degree = load_turn(size, ranges, turn, HUBS, BLOCK)
        at, wanted = load_room(size, indptr, column)
        words = random_word(random_word(random_word(tl.load(key), stream), column)[:, None], lane)
        chosen = _by_weight(words, weights, start, degree, LANES)
        position, place = start[:, None] + chosen, at[:, None] + _order(chosen, lane, wanted)
        emit(indices, first, count, position, place, lane < wanted[:, None], positions, sources, fault)
        turn = next_turn(size, ranges, turn, HUBS)
