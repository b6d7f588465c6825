"""Finding each column's candidate edges: a (2, columns) int64 tensor of start and end positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gbpipes.kernels.cpu.buffers import empty_array
from gbpipes.kernels.cpu.intrinsics import choose, count_bits, mask_up_to_64, prefetch
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u64
from gbpipes.kernels.cpu.paging import reads_cold_files, request_ranges, request_rows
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
    if reads_cold_files.get():
        request_rows(indptr, torch.from_numpy(np.add(ids, first, dtype=np.int64)))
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


@helper
def _end_of_type(types: Array, start: Any, end: Any, wanted: Any) -> Any:
    """`first_above` for a column's edge types. The last 64 are compared at once, which spares unpredictable steps."""
    while end - start > 64:
        middle = (start + end) >> 1
        passed = types[u64(middle - 1)] <= wanted
        start, end = choose(passed, middle, start), choose(passed, end, middle)
    if types.itemsize > 2 or start + 64 > len(types):
        return first_above(types, start, end, wanted)
    return start + count_bits(mask_up_to_64(types, start, wanted) << u64(64 - (end - start)))


@kernel
def _cut_by_type(ranges: Array, types: Array, wanted: Array, bounds: Array) -> int:
    last = ranges.shape[1] - 1
    for i in range(ranges.shape[1]):
        coming = u64(min(i + 16, last))
        prefetch(types, ranges[0, coming])
        prefetch(types, ranges[0, coming] + 63)
        prefetch(types, (ranges[0, coming] + ranges[1, coming]) >> 1)
        prefetch(types, ranges[1, coming] - 1)
        start, end = ranges[0, i], ranges[1, i]
        bounds[0, i] = start
        for t in range(len(wanted)):
            if start < end and types[u64(start)] == wanted[t]:
                start = end if types[u64(end - 1)] == wanted[t] else _end_of_type(types, start, end, wanted[t])
            bounds[t + 1, i] = start
        if start < end:
            return start
    return -1


def type_ranges(ranges: torch.Tensor, type_per_edge: torch.Tensor, edge_types: Sequence[int]) -> list[torch.Tensor]:
    """The part of ``ranges`` that each of the ascending ``edge_types`` has. No other type may occur."""
    bounds = empty_array((len(edge_types) + 1) * ranges.shape[1], np.int64).reshape(len(edge_types) + 1, -1)
    if reads_cold_files.get():
        request_ranges(type_per_edge, ranges, searched=True)
    bad = _cut_by_type(ranges.numpy(), type_per_edge.numpy(), np.array(edge_types, np.int64), bounds)
    if bad >= 0:
        raise bad_edge_type(bad, int(type_per_edge[bad]))
    return [torch.from_numpy(bounds[t : t + 2]) for t in range(len(edge_types))]


@kernel
def to_positions(indptr: Array, places: Array, pieces: Array, first: int) -> None:
    """Turn places into edge positions, where column ``first + i`` is the ranges ``pieces[:, :, first + i]`` joined."""
    for i in range(len(indptr) - 1):
        for e in range(indptr[i], indptr[i + 1]):
            place, piece = places[u64(e)], 0
            while place >= pieces[piece, 1, first + i] - pieces[piece, 0, first + i]:
                place -= pieces[piece, 1, first + i] - pieces[piece, 0, first + i]
                piece += 1
            places[u64(e)] = pieces[piece, 0, first + i] + place
