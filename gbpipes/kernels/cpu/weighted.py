"""Choosing k of n things in proportion to positive weights, inside kernels. Choices come out in ascending order."""

from __future__ import annotations

import math
import statistics
from typing import Any

import numpy as np

from gbpipes.kernels.cpu.intrinsics import float_bits
from gbpipes.kernels.cpu.jit import Array, helper, i64, u32, u64
from gbpipes.kernels.cpu.random import random_rank, random_unit, random_word
from gbpipes.kernels.cpu.subsets import candidates_wanted, keep_smallest, places_up_to, sorted_fractions


@helper
def _exponential(rank: Any) -> Any:
    return -math.log(1 - (rank + 0.5) * 2.0**-32)  # the subtraction is exact


_STEPS = np.arange(1, 257) / 256
_LOGS, _INVERSES = np.array([-math.log(step) for step in _STEPS]), 1 / _STEPS
_MARGIN = 1 << 17  # units in the last place, about ten times the error of the series


@helper
def _key(rank: Any, weight: Any) -> Any:
    """``_exponential(rank) / weight``, exact in the upper 33 bits, in half the time.

    It comes from a table and a short series, unless that is too close to a change in those bits to be sure of them.
    """
    cell = u64(255) - (u64(rank) >> u64(24))
    rest = ((u64(rank) & u64(2**24 - 1)) + 0.5) * 2.0**-32 * _INVERSES[cell]
    square = rest * rest
    series = rest + square * ((1 / 2 + rest * (1 / 3)) + square * ((1 / 4 + rest * (1 / 5)) + square * (1 / 6)))
    key = (_LOGS[cell] + series) / weight
    if cell >= 32 and (float_bits(key) + u64(_MARGIN)) & u64(2**31 - 1) >= u64(2 * _MARGIN):
        return key
    return _exponential(rank) / weight


@helper
def weighted_subset(ranks: Array, weights: Array, n: Any, k: Any, keys: Array, out: Array) -> None:
    """Successive draws without replacement: the k smallest of Exp(1) / weight (Efraimidis and Spirakis, 2006).

    A uniform variate is at most its exponential one, so most keys are ruled out with no logarithm.
    """
    total = weights[0] + weights[u64(n - 1)]  # it only guides the first limit, so it need not be exact
    for i in range(1, n - 2, 4):
        total += (weights[u64(i)] + weights[u64(i + 1)]) + (weights[u64(i + 2)] + weights[u64(min(i + 3, n - 1))])
    limit, growth = max(candidates_wanted(k) / total, 1e-307), 2.0
    while True:
        scale = limit * 2.0**32
        for i in range(n):
            keys[i] = ranks[i] > weights[i] * scale
        found, sure = places_up_to(keys, n, 0, out), 0
        for i in range(found):
            key = _key(ranks[u64(out[i])], weights[u64(out[i])])
            keys[i] = u32(float_bits(key) >> u64(31))
            sure += key <= limit
        if sure >= k:
            break
        limit, growth = limit * growth, growth * 2
    keep_smallest(keys, found, k, out)


@helper
def weighted_draws(key: Any, weights: Array, n: Any, k: Any, table: Array, out: Array) -> None:
    """Independent draws: sorted uniform variates, merged with the running sum of the weights."""
    heaviest = total = 0.0
    for i in range(n):
        heaviest = max(heaviest, weights[i])
    for i in range(n):
        total += weights[i] / heaviest  # scaled so that the sum cannot overflow
    sorted_fractions(key, k, table, out)
    i, reached = 0, weights[0] / heaviest
    for step in range(k):
        target = out[step] * 2.0**-62 * total
        while reached <= target and i < n - 1:
            i += 1
            reached += weights[u64(i)] / heaviest
        out[step] = i


@helper
def _sift_down(heap: Array, n: Any, at: Any, arrivals: Array) -> None:
    while 2 * at + 1 < n:
        child = 2 * at + 1
        if child + 1 < n and arrivals[heap[child + 1]] < arrivals[heap[child]]:
            child += 1
        if arrivals[heap[at]] <= arrivals[heap[child]]:
            return
        heap[at], heap[child] = heap[child], heap[at]
        at = child


@helper
def shared_draws(
    key: Any, nodes: Array, ranks: Array, weights: Array, n: Any, k: Any, arrivals: Array, heap: Array, out: Array
) -> None:
    """LABOR with replacement: the first k arrivals of a Poisson process for each edge, at the rate of its weight.

    The gaps are keyed by source node, so columns share them. ``ranks`` give the first, and are overwritten.
    """
    for i in range(n):
        arrivals[i], heap[i] = _exponential(ranks[i]) / weights[i], i
        ranks[i] = 0  # from here on, how often the edge was drawn
    for at in range(n // 2 - 1, -1, -1):
        _sift_down(heap, n, at, arrivals)
    for _ in range(k):
        i = heap[0]
        ranks[i] += 1
        arrivals[i] -= math.log(random_unit(random_word(key, nodes[i]), ranks[i])) / weights[i]
        _sift_down(heap, n, 0, arrivals)
    step = 0
    for i in range(n):
        for _ in range(ranks[i]):
            out[step] = i
            step += 1


# Drifting takes two normal quantiles and a normal CDF for each edge. Interpolated tables are within 0.1% of
# them everywhere: quantiles at 32 points in each power of two of the tail, and the CDF at steps of 1/128.
_QUANTILES = np.array([statistics.NormalDist().inv_cdf(2.0 ** (i // 32 - 33) * (1 + i % 32 / 32)) for i in range(1025)])
_CDF = np.array([math.erfc((10 - i / 128) / math.sqrt(2)) / 2 for i in range(20 * 128 + 1)])


@helper
def _normal(rank: Any) -> Any:
    upper = rank >= 2**31
    bits = float_bits((2**32 - 1 - rank if upper else i64(rank)) + 0.5)
    cell = (bits >> u64(47)) - u64(1022 * 32)
    part = (bits & u64(2**47 - 1)) * 2.0**-47
    value = _QUANTILES[cell] + part * (_QUANTILES[cell + u64(1)] - _QUANTILES[cell])
    return -value if upper else value


@helper
def drifting_rank(key: Any, second_key: Any, cosine: Any, sine: Any, node: Any) -> Any:
    """A uniform rank that turns from the one under ``key`` to the one under ``second_key`` as the angle grows."""
    value = cosine * _normal(random_rank(key, node)) + sine * _normal(random_rank(second_key, node))
    place = (value + 10) * 128
    cell = u64(place)
    share = _CDF[cell] + (place - cell) * (_CDF[cell + u64(1)] - _CDF[cell])
    return u32(i64(min(share * 2.0**32, 2.0**32 - 1)))
