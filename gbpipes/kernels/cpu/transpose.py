"""Transposing a CSC graph, so that its edges are listed by source."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gbpipes.kernels.cpu.intrinsics import prefetch
from gbpipes.kernels.cpu.jit import Array, kernel, u64
from gbpipes.kernels.rules import bad_source

Block = tuple[Array, int, int, int]
"""One edge type: its ranges for each destination, the first fused destination and source, and the sources' number."""


@kernel
def _count_sources(ranges: Array, indices: Array, first: int, degrees: Array) -> int:
    for i in range(ranges.shape[1]):
        for e in range(ranges[0, i], ranges[1, i]):
            prefetch(degrees, indices[u64(min(e + 32, len(indices) - 1))] - first)
            source = u64(indices[u64(e)] - first)
            if source >= u64(len(degrees)):
                return e
            degrees[source] += 1
    return -1


def add_out_degrees(ranges: Array, indices: Array, first: int, degrees: Array) -> None:
    """Count the edges in ``ranges`` by source, where ``degrees`` starts at the fused ID ``first``."""
    bad = _count_sources(ranges, indices, first, degrees)
    if bad >= 0:
        raise bad_source(bad, int(indices[bad]), first, len(degrees))


@kernel
def _scatter(ranges: Array, indices: Array, first: int, cursors: Array, targets: Array, positions: Array) -> int:
    for i in range(ranges.shape[1]):
        for e in range(ranges[0, i], ranges[1, i]):
            prefetch(cursors, indices[u64(min(e + 32, len(indices) - 1))])
            source = u64(indices[u64(e)])
            if source >= u64(len(cursors)) or cursors[source] >= len(targets):
                return e
            slot = u64(cursors[source])
            cursors[source] += 1
            targets[slot], positions[slot] = first + i, e
    return -1


def transpose(blocks: Sequence[Block], indptr: Array, indices: Array) -> tuple[Array, Array, Array]:
    """Offsets by source, and each out-edge's fused destination and position, in (block, position) order."""
    slots = np.zeros(len(indptr) + 1, np.int64)  # node v is counted at v + 2, so that v + 1 becomes its cursor
    for ranges, _, first, count in blocks:
        add_out_degrees(ranges, indices, first, slots[first + 2 : first + 2 + count])
    total = int(np.cumsum(slots, out=slots)[-1])
    targets, positions = np.zeros(total, indices.dtype), np.zeros(total, indptr.dtype)
    for ranges, first_destination, first, count in blocks:
        bad = _scatter(ranges, indices, first_destination, slots[1:-1], targets, positions)
        if bad >= 0:
            raise bad_source(bad, int(indices[bad]), first, count)
    return slots[:-1].astype(indptr.dtype, copy=False), targets, positions
