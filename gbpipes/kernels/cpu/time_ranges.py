"""Narrowing ranges of edges that are sorted by time.

An edge's time is ``times[position]``, or with ``sources`` it is ``times[sources[position]]``.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gbpipes.kernels.cpu.buffers import empty_array
from gbpipes.kernels.cpu.intrinsics import choose, prefetch
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u64
from gbpipes.kernels.cpu.paging import reads_cold_files, request_ranges

_GROUP = 128
_NO_SOURCES = np.empty(0, np.int32)


@helper
def _row_of(times: Array, sources: Array, position: Any) -> Any:
    """A source that is out of range gets some time. It is reported if its edge is picked."""
    return min(u64(sources[u64(position)]) if len(sources) else u64(position), u64(len(times) - 1))


@kernel
def _search(
    ranges: Array, times: Array, sources: Array, limits: Array, inclusive: bool, found: Array, scratch: Array
) -> None:
    """Binary searches in lockstep over groups of columns, so that their cache misses overlap."""
    columns, lengths, rows = scratch[0], scratch[1], scratch[2]
    for group in range(0, ranges.shape[1], _GROUP):
        active = 0
        for i in range(group, min(group + _GROUP, ranges.shape[1])):
            start, length = ranges[0, u64(i)], ranges[1, u64(i)] - ranges[0, u64(i)]
            found[u64(i)], columns[u64(active)], lengths[u64(active)] = start, i, length
            rows[u64(active)] = start + (length >> 1)
            if len(sources):
                prefetch(sources, start + (length >> 1))
            else:
                prefetch(times, start + (length >> 1))
            active += length > 0
        while active:
            for j in range(active if len(sources) else 0):
                rows[j] = _row_of(times, sources, rows[j])
                prefetch(times, rows[j])
            kept = 0
            for j in range(active):
                i, half, time = u64(columns[j]), lengths[j] >> 1, times[u64(rows[j])]
                passed = (time < limits[i]) | (inclusive & (time == limits[i]))
                start, length = found[i] + choose(passed, half + 1, 0), choose(passed, lengths[j] - half - 1, half)
                found[i], columns[u64(kept)], lengths[u64(kept)] = start, i, length
                rows[u64(kept)] = start + (length >> 1)
                if len(sources):
                    prefetch(sources, start + (length >> 1))
                else:
                    prefetch(times, start + (length >> 1))
                kept += length > 0
            active = kept


def time_ranges(
    ranges: torch.Tensor,
    times: torch.Tensor,
    sources: torch.Tensor | None,
    before: torch.Tensor,
    after: torch.Tensor | None,
) -> torch.Tensor:
    """Narrow ranges that are sorted by time to the edges strictly between ``after`` and ``before``."""
    given, scratch = ranges.numpy(), np.empty((3, _GROUP), np.int64)
    tables = times.numpy(), _NO_SOURCES if sources is None else sources.numpy()
    narrowed = empty_array(given.size, np.int64).reshape(2, -1)
    if reads_cold_files.get():
        request_ranges(times if sources is None else sources, ranges, searched=True)
    _search(given, *tables, before.numpy(), False, narrowed[1], scratch)
    narrowed[0] = given[0]
    if after is not None:
        _search(narrowed, *tables, after.numpy(), True, narrowed[0], scratch)  # each start is read before it is written
    return torch.from_numpy(narrowed)


@kernel
def _keep_last(ranges: Array, count: int, last: Array) -> None:
    for i in range(ranges.shape[1]):
        last[0, i], last[1, i] = max(ranges[0, i], ranges[1, i] - count), ranges[1, i]


def last_of(ranges: torch.Tensor, count: int) -> torch.Tensor:
    """The last ``count`` edges of each range."""
    given = ranges.numpy()
    last = empty_array(given.size, np.int64).reshape(2, -1)
    _keep_last(given, count, last)
    return torch.from_numpy(last)


@kernel
def _is_sorted(indptr: Array, types: Array, edge_type: int, times: Array, sources: Array) -> bool:
    count = len(sources) if len(sources) else len(times)
    for column in range(len(indptr) - 1):
        for i in range(max(indptr[column], 0) + 1, min(indptr[column + 1], count)):
            if len(types) == 0 or (types[u64(i)] == edge_type and types[u64(i - 1)] == edge_type):
                prefetch(times, _row_of(times, sources, min(i + 32, count - 1)))
                if not times[_row_of(times, sources, i - 1)] <= times[_row_of(times, sources, i)]:  # or is NaN
                    return False
    return True


def is_sorted_by_time(
    indptr: torch.Tensor,
    type_per_edge: torch.Tensor | None,
    edge_type: int,
    times: torch.Tensor,
    sources: torch.Tensor | None,
) -> bool:
    """Whether times never fall within a column's edges of one type."""
    types = np.empty(0, np.uint8) if type_per_edge is None else type_per_edge.numpy()
    return _is_sorted(
        indptr.numpy(), types, edge_type, times.numpy(), _NO_SOURCES if sources is None else sources.numpy()
    )


@kernel
def _all_in_time(indptr: Array, rows: Array, times: Array, before: Array, after: Array) -> bool:
    last, good = len(rows) - 1, True
    for i in range(len(indptr) - 1):
        for e in range(indptr[i], indptr[i + 1]):
            prefetch(times, rows[u64(min(e + 64, last))])
            time = times[u64(rows[u64(e)])]
            good &= (time < before[i]) & (len(after) == 0 or time > after[i])
    return good


def all_in_time(
    indptr: torch.Tensor, rows: torch.Tensor, times: torch.Tensor, before: torch.Tensor, after: torch.Tensor | None
) -> bool:
    """Whether the time at each picked edge's row is strictly between its column's ``after`` and ``before``."""
    upper = before.numpy()
    return _all_in_time(
        indptr.numpy(), rows.numpy(), times.numpy(), upper, upper[:0] if after is None else after.numpy()
    )
