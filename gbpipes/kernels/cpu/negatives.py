"""Kernels for negative sampling: drawing candidate nodes, and testing pairs against edges.

A *place* is a position among the candidates, and a *slot* is a negative's number in its batch.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gbpipes.kernels.cpu.buffers import empty_array
from gbpipes.kernels.cpu.intrinsics import prefetch
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u64
from gbpipes.kernels.cpu.pairs import has_pair
from gbpipes.kernels.cpu.random import random_below, random_unit, random_word
from gbpipes.kernels.cpu.ranges import first_above


@kernel
def _stack_uniform(
    pairs: Array, bound: int, key: int, stream: int, seeds: Array, labels: Array, indexes: Array
) -> bool:
    state, count = random_word(key, stream), len(pairs)
    ratio = len(seeds) // count - 1
    for i in range(count):
        source, destination = pairs[i, 0], pairs[i, 1]
        if u64(source) >= u64(bound) or u64(destination) >= u64(bound):
            return False
        seeds[i, 0], seeds[i, 1], labels[i], indexes[i] = source, destination, 1, i
        for slot in range(i * ratio, (i + 1) * ratio):
            row = u64(count + slot)
            seeds[row, 0], seeds[row, 1], labels[row], indexes[row] = source, random_below(state, slot, bound), 0, i
    return True


def stack_uniform(
    pairs: torch.Tensor, bound: int, ratio: int, key: int, stream: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
    """Some (N, 2) pairs with destinations from `random_integers` stacked under them, and their labels and indexes.

    Returns ``None`` unless every ID is in ``range(bound)``.
    """
    given = pairs.numpy()
    rows = len(given) * (1 + ratio)
    seeds = empty_array(2 * rows, given.dtype).reshape(rows, 2)
    labels, indexes = empty_array(rows, np.float32), empty_array(rows, np.int64)
    if not _stack_uniform(given, bound, key, stream, seeds, labels, indexes):
        return None
    return torch.from_numpy(seeds), torch.from_numpy(labels), torch.from_numpy(indexes)


@helper
def _draw_place(state: Any, slot: Any, limit: Any, totals: Array) -> Any:
    if limit == 0:
        return -1
    if len(totals) == 0:
        return random_below(state, slot, limit)
    place = first_above(totals, 0, limit, random_unit(state, slot) * totals[limit - 1])
    return place if place < limit else -1


@kernel
def _propose(key: int, stream: int, slots: Array, limits: Array, totals: Array, out: Array) -> None:
    state = random_word(key, stream)
    for i in range(len(slots)):
        out[i] = _draw_place(state, slots[i], limits[i], totals)


def propose(key: int, stream: int, slots: Array, limits: Array, totals: Array) -> Array:
    """For each slot a place below its limit, or -1 if none can be drawn.

    ``totals`` are the running sums of the places' weights, or empty for equal ones. The slot is the counter of
    the draw, so equal weights give what `random_integers` has there.
    """
    out = np.empty(len(slots), np.int64)
    _propose(key, stream, slots, limits, totals, out)
    return out


@kernel
def _hash_links(sources: Array, destinations: Array, times: Array, counters: Array) -> None:
    for i in range(len(sources)):
        state = random_word(random_word(random_word(0, sources[i]), destinations[i]), times[i])
        for j in range(counters.shape[1]):
            counters[i, j] = random_word(state, j) >> u64(1)


def link_counters(sources: Array, destinations: Array, times: Array, ratio: int) -> Array:
    """Counters for the ``ratio`` draws of each link that depend only on its int64 ends and time."""
    counters = np.empty((len(sources), ratio), np.int64)
    _hash_links(sources, destinations, times, counters)
    return counters.reshape(-1)


@kernel
def _choose_free(
    key: int,
    stream: int,
    free: Array,
    rows: Array,
    slots: Array,
    limits: Array,
    weights: Array,
    totals: Array,
    out: Array,
) -> None:
    state = random_word(key, stream)
    for i in range(len(slots)):
        if i == 0 or rows[i] != rows[i - 1]:
            row, total = free[rows[i]], 0.0
            for j in range(len(row)):
                total += row[j] * (weights[j] if len(weights) else 1.0)
                totals[j] = total
        out[i] = _draw_place(state, slots[i], limits[i], totals)


def choose_free(key: int, stream: int, free: Array, rows: Array, slots: Array, limits: Array, weights: Array) -> Array:
    """`propose`, among the places that are true in each slot's row of ``free``. Equal ``rows`` are adjacent."""
    out = np.empty(len(slots), np.int64)
    _choose_free(key, stream, free, rows, slots, limits, weights, np.empty(free.shape[1]), out)
    return out


@kernel
def _look_up_pairs(table: Array, sources: Array, destinations: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = has_pair(table, sources[i], destinations[i])


def are_listed(table: Array, sources: Array, destinations: Array) -> Array:
    """Which int64 pairs a `pair_set` holds."""
    out = np.empty(len(sources), np.bool_)
    _look_up_pairs(table, sources, destinations, out)
    return out


@kernel
def _find_in_ranges(ranges: Array, indices: Array, wanted: Array, ascending: bool, out: Array) -> None:
    for i in range(len(out)):
        start, end = ranges[0, i], ranges[1, i]
        if ascending:
            after = first_above(indices, start, end, wanted[i])
            out[i] = after > start and indices[u64(after - 1)] == wanted[i]
            continue
        coming = u64(min(i + 4, len(out) - 1))
        for position in range(ranges[0, coming], min(ranges[1, coming] + 15, ranges[0, coming] + 128), 16):
            prefetch(indices, position)
        column, found = indices[start:end], False
        for j in range(len(column)):
            found |= column[j] == wanted[i]
        out[i] = found


def are_in_ranges(ranges: Array, indices: Array, wanted: Array, ascending: bool) -> Array:
    """Whether each range of ``indices`` holds its ``wanted`` node: by bisection if ``ascending``."""
    out = np.empty(len(wanted), np.bool_)
    _find_in_ranges(ranges, indices, wanted.astype(indices.dtype), ascending, out)
    return out
