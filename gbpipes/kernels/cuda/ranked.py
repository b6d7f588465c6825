"""Choosing the edges of least rank: LABOR, weights without replacement, and whole columns.

Ranks are hashes, so they are computed afresh in each pass and never stored. A few passes narrow down the k-th
rank of a column, and one more writes the edges up to it in stored order. That serves any fanout and any degree.
"""

from __future__ import annotations

import triton.language as tl

from gbpipes.kernels.cuda.columns import emit, first_turn, load_room, load_turn, load_weights, next_turn
from gbpipes.kernels.cuda.jit import Pointer, Tile, helper, kernel
from gbpipes.kernels.cuda.random import random_rank, random_word

_LEAST = tl.constexpr(-(2**31))
_MOST = tl.constexpr(2**31 - 1)
_INFINITE = tl.constexpr(2**31 - 2**21)  # the weighted rank that stands for infinity
_INTERPOLATED_PASSES = tl.constexpr(6)  # then bisection, which ends within 32 more


@helper
def _next_ranks(
    state: Tile,
    start: Tile,
    degree: Tile,
    j: Tile,
    seen: Tile,
    indices: Pointer,
    weights: Pointer,
    given: Pointer,
    BY_SOURCE: tl.constexpr,
) -> Tile:
    """Ranks of the edges at ``j`` as int32, whether they are eligible, and the eligible ones ``seen`` after them."""
    position, eligible = start[:, None] + j, j < degree[:, None]
    if weights is not None:
        weight = load_weights(weights, position, eligible)
        eligible = weight > 0
    if given is not None:
        rank = tl.load(given + position, eligible, 0).to(tl.uint32)
    elif BY_SOURCE:
        rank = random_rank(state[:, None], tl.load(indices + position, eligible, 0))
    else:
        rank = random_rank(state[:, None], seen[:, None] + tl.cumsum(eligible.to(tl.int32), 1) - 1)
        seen += tl.sum(eligible.to(tl.int32), 1)
    if weights is not None:  # Exp(1) / weight (Efraimidis and Spirakis, 2006), whose leading bits keep its order
        exponential = -tl.log(1.0 - (rank.to(tl.float64) + 0.5) / 4294967296.0)
        rank = ((exponential / tl.where(eligible, weight, 1.0)).to(tl.uint64, bitcast=True) >> 31).to(tl.uint32)
    return (rank ^ 0x80000000).to(tl.int32, bitcast=True), eligible, seen


@helper
def _between(low: Tile, high: Tile, share: Tile) -> Tile:
    """The weighted rank that is a ``share`` of the way from ``low`` to ``high``, by the floats that they stand for."""
    start = ((tl.minimum(low, _INFINITE - 1) - _LEAST) << 31).to(tl.float64, bitcast=True)
    end = ((tl.minimum(high, _INFINITE - 1) - _LEAST) << 31).to(tl.float64, bitcast=True)
    value = start + (end - start) * tl.minimum(share, 1.0).to(tl.float64)
    return (value.to(tl.int64, bitcast=True) >> 31) + _LEAST


@helper
def _narrow(
    state: Tile,
    start: Tile,
    degree: Tile,
    wanted: Tile,
    indices: Pointer,
    weights: Pointer,
    given: Pointer,
    BY_SOURCE: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> Tile:
    """The ``wanted``-th rank is from ``low`` to ``high``, and ``under`` ranks are less. Returns those three."""
    zero, lane = tl.zeros_like(start), tl.arange(0, LANES)[None, :]
    low, high, under, up_to, passes = zero + _LEAST, zero + _MOST, zero, degree, 0  # at most up_to are not above high
    unsure = (up_to > wanted) & (low < high)
    while tl.max(unsure.to(tl.int32)) > 0:
        share = (wanted - under).to(tl.float32) / tl.maximum(up_to - under, 1).to(tl.float32)
        if weights is None:
            step = ((high - low).to(tl.float32) * share).to(tl.int64)
        else:
            step = tl.where(high < _INFINITE, tl.maximum(_between(low, high, share) - low, 0), (high - low) >> 1)
        step = tl.where(passes < _INTERPOLATED_PASSES, step, (high - low) >> 1)
        pivot = tl.minimum(low + step, high - 1).to(tl.int32)[:, None]
        counts = tl.zeros((BLOCK, LANES), tl.int32)
        greatest, least = tl.full((BLOCK, LANES), _LEAST, tl.int32), tl.full((BLOCK, LANES), _MOST, tl.int32)
        longest = tl.max(tl.where(unsure, degree, 0))
        done, seen = longest * 0, zero
        while done < longest:
            rank, eligible, seen = _next_ranks(
                state, start, degree, done + lane, seen, indices, weights, given, BY_SOURCE
            )
            counts += (eligible & (rank <= pivot)).to(tl.int32)
            greatest = tl.where(eligible & (rank <= pivot), tl.maximum(greatest, rank), greatest)
            least = tl.where(eligible & (rank > pivot), tl.minimum(least, rank), least)
            done += LANES
        found = tl.sum(counts, 1).to(tl.int64)
        enough, too_few = unsure & (found >= wanted), unsure & (found < wanted)
        high, up_to = tl.where(enough, tl.max(greatest, 1).to(tl.int64), high), tl.where(enough, found, up_to)
        low, under = tl.where(too_few, tl.min(least, 1).to(tl.int64), low), tl.where(too_few, found, under)
        unsure = (up_to > wanted) & (low < high)
        passes += 1
    return low, high, under


@kernel
def pick_ranked(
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
    given: Pointer,
    BY_SOURCE: tl.constexpr,
    HUBS: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fill each column's room in ``indptr``. Ranks are ``given`` by edge, or hashed by source or by place."""
    turn = first_turn(size, ranges, HUBS, BLOCK)
    while turn < size:
        column, start, degree = load_turn(size, ranges, turn, HUBS, BLOCK)
        at, wanted = load_room(size, indptr, column)
        degree = tl.where(wanted > 0, degree, 0)
        zero, lane = tl.zeros_like(start), tl.arange(0, LANES)[None, :]
        state = random_word(tl.load(key) + zero, stream)
        if not BY_SOURCE:
            state = random_word(state, column)

        low, high, under = _narrow(state, start, degree, wanted, indices, weights, given, BY_SOURCE, BLOCK, LANES)
        longest = tl.max(degree)
        done, seen, written, ties = longest * 0, zero, zero, wanted - under
        while done < longest:
            rank, eligible, seen = _next_ranks(
                state, start, degree, done + lane, seen, indices, weights, given, BY_SOURCE
            )
            tied = (eligible & (rank >= low.to(tl.int32)[:, None]) & (rank <= high.to(tl.int32)[:, None])).to(tl.int32)
            taken = (eligible & (rank < low.to(tl.int32)[:, None])) | (
                (tied > 0) & (tl.cumsum(tied, 1) <= ties[:, None])
            )
            place = written[:, None] + tl.cumsum(taken.to(tl.int32), 1) - 1
            inside = taken & (place < wanted[:, None])  # even if the graph is written to between passes
            position = start[:, None] + done + lane
            emit(indices, first, count, position, at[:, None] + place, inside, positions, sources, fault)
            ties -= tl.sum(tied, 1)
            written += tl.sum(taken.to(tl.int32), 1)
            done += LANES
        turn = next_turn(size, ranges, turn, HUBS)
