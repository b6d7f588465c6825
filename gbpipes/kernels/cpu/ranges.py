"""Finding each column's candidate edges: a (2, columns) int64 tensor of start and end positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gbpipes.kernels.cpu.buffers import empty_array
from gbpipes.kernels.cpu.intrinsics import choose, prefetch
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u64
from gbpipes.kernels.rules import bad_edge_type, bad_id, bad_offsets


@kernel
def read_offsets(indptr: Array, nodes: Array, first: int, count: int, num_edges: int, ranges: Array) -> int:
    """Fill ``ranges``. Returns the place of a bad node, or -1."""
    last = len(nodes) - 1
    for i in range(len(nodes)):
        prefetch(indptr, first + nodes[u64(min(i + 24, last))])
        node = nodes[i]
        if u64(node) >= u64(count):
            return i
        start, end = indptr[u64(first + node)], indptr[u64(first + node + 1)]
        if start < 0 or end < start or end > num_edges:
            return i
        ranges[0, i], ranges[1, i] = start, end
    return -1


def column_ranges(indptr: torch.Tensor, nodes: torch.Tensor, first: int, count: int, num_edges: int) -> torch.Tensor:
    """All edges into ``nodes``, which are graph IDs of the type that has ``count`` fused IDs from ``first``."""
    ids = nodes.numpy()
    ranges = empty_array(2 * len(ids), np.int64).reshape(2, -1)
    bad = read_offsets(indptr.numpy(), ids, first, count, num_edges, ranges)
    if bad >= 0:
        node = int(ids[bad])
        raise bad_offsets(first + node) if 0 <= node < count else bad_id("Node", node, count)
    return torch.from_numpy(ranges)


@helper
def first_above(values: Array, start: Any, end: Any, limit: Any) -> Any:
    """Where the sorted ``values[start:end]`` first exceed ``limit``, or ``end``."""
    length = end - start
    while length > 1:
        half = length >> 1
        start = choose(values[u64(start + half - 1)] <= limit, start + half, start)
        length -= half
    return start + (length == 1 and values[u64(start)] <= limit)


@kernel
def _cut_by_type(ranges: Array, types: Array, wanted: Array, bounds: Array) -> int:
    last = ranges.shape[1] - 1
    for i in range(ranges.shape[1]):
        coming = u64(min(i + 12, last))
        prefetch(types, ranges[0, coming])
        prefetch(types, (ranges[0, coming] + ranges[1, coming]) >> 1)
        prefetch(types, ranges[1, coming] - 1)
        start, end = ranges[0, i], ranges[1, i]
        bounds[0, i] = start
        for t in range(len(wanted)):
            if start < end and types[u64(start)] == wanted[t]:
                start = end if types[u64(end - 1)] == wanted[t] else first_above(types, start, end, wanted[t])
            bounds[t + 1, i] = start
        if start < end:
            return start
    return -1


def type_ranges(ranges: torch.Tensor, type_per_edge: torch.Tensor, edge_types: Sequence[int]) -> list[torch.Tensor]:
    """The part of ``ranges`` that each of the ascending ``edge_types`` has. No other type may occur."""
    bounds = empty_array((len(edge_types) + 1) * ranges.shape[1], np.int64).reshape(len(edge_types) + 1, -1)
    bad = _cut_by_type(ranges.numpy(), type_per_edge.numpy(), np.array(edge_types, np.int64), bounds)
    if bad >= 0:
        raise bad_edge_type(bad, int(type_per_edge[bad]))
    return [torch.from_numpy(bounds[t : t + 2]) for t in range(len(edge_types))]


_GROUP = 32


@kernel
def _search_times(ranges: Array, times: Array, limits: Array, inclusive: bool, found: Array, lengths: Array) -> None:
    """Binary searches in lockstep over groups of columns, so that their cache misses overlap."""
    for group in range(0, ranges.shape[1], _GROUP):
        size = min(_GROUP, ranges.shape[1] - group)
        longest = 0
        for j in range(size):
            found[group + j], lengths[j] = ranges[0, group + j], ranges[1, group + j] - ranges[0, group + j]
            longest = max(longest, lengths[j])
            prefetch(times, found[group + j] + (lengths[j] >> 1))
        while longest:
            longest >>= 1
            for j in range(size):
                i, half = u64(group + j), lengths[j] >> 1
                time = times[u64(min(found[i] + half, len(times) - 1))]
                passed = (lengths[j] > 0) & ((time < limits[i]) | (inclusive & (time == limits[i])))
                found[i] += choose(passed, half + 1, 0)
                lengths[j] = choose(passed, lengths[j] - half - 1, half)
                prefetch(times, found[i] + (lengths[j] >> 1))


def time_ranges(
    ranges: torch.Tensor, times: torch.Tensor, before: torch.Tensor, after: torch.Tensor | None, last: int
) -> torch.Tensor:
    """Narrow ranges that are sorted by time to the edges strictly between ``after`` and ``before``.

    Unless ``last`` is -1, only that many of the latest remain.
    """
    given, lengths = ranges.numpy(), np.empty(_GROUP, np.int64)
    narrowed = empty_array(given.size, np.int64).reshape(2, -1)
    _search_times(given, times.numpy(), before.numpy(), False, narrowed[1], lengths)
    narrowed[0] = given[0] if last < 0 else np.maximum(given[0], narrowed[1] - last)
    if after is not None:
        _search_times(narrowed.copy(), times.numpy(), after.numpy(), True, narrowed[0], lengths)
    return torch.from_numpy(narrowed)


@kernel
def _is_sorted(indptr: Array, types: Array, times: Array) -> bool:
    for column in range(len(indptr) - 1):
        for i in range(max(indptr[column], 0) + 1, min(indptr[column + 1], len(times))):
            if times[u64(i)] < times[u64(i - 1)] and (len(types) == 0 or types[u64(i)] == types[u64(i - 1)]):
                return False
    return True


def is_sorted_by_time(indptr: torch.Tensor, type_per_edge: torch.Tensor | None, times: torch.Tensor) -> bool:
    """Whether times never fall within a column, or within a column's edges of one type if types are given."""
    types = np.empty(0, np.uint8) if type_per_edge is None else type_per_edge.numpy()
    return _is_sorted(indptr.numpy(), types, times.numpy())


@kernel
def _all_in_time(indptr: Array, positions: Array, times: Array, before: Array, after: Array) -> bool:
    last, good = len(positions) - 1, True
    for i in range(len(indptr) - 1):
        for e in range(indptr[i], indptr[i + 1]):
            prefetch(times, positions[u64(min(e + 64, last))])
            time = times[u64(positions[u64(e)])]
            good &= (time < before[i]) & (len(after) == 0 or time > after[i])
    return good


def all_in_time(
    indptr: torch.Tensor, positions: torch.Tensor, times: torch.Tensor, before: torch.Tensor, after: torch.Tensor | None
) -> bool:
    """Whether every picked edge is strictly between its column's ``after`` and ``before``."""
    lower = np.empty(0, np.int64) if after is None else after.numpy()
    return _all_in_time(indptr.numpy(), positions.numpy(), times.numpy(), before.numpy(), lower)
