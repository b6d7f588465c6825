"""Building and checking CSC arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gbpipes.kernels.cpu.intrinsics import prefetch
from gbpipes.kernels.cpu.jit import Array, kernel, u64

_AHEAD = 16


class EdgeRun(NamedTuple):
    """Edges of one type, in graph IDs that are known to be in range."""

    sources: torch.Tensor
    destinations: torch.Tensor
    source_offset: int
    destination_offset: int
    edge_type: int
    mirrored: bool = False
    """Each edge but a loop is followed by its reverse. Both ends are then of one type."""


@kernel
def _count(sources: Array, destinations: Array, mirrored: bool, degrees: Array) -> None:
    last = len(destinations) - 1
    for i in range(len(destinations)):
        prefetch(degrees, destinations[u64(min(i + 2 * _AHEAD, last))])
        degrees[u64(destinations[i])] += 1
        if mirrored:
            prefetch(degrees, sources[u64(min(i + 2 * _AHEAD, last))])
            degrees[u64(sources[i])] += sources[i] != destinations[i]


@kernel
def _place(
    sources: Array,
    destinations: Array,
    mirrored: bool,
    source_offset: int,
    edge_type: int,
    cursors: Array,
    indices: Array,
    edge_ids: Array,
    types: Array,
) -> None:
    last = len(destinations) - 1
    for i in range(len(destinations)):
        for side in range(1 + mirrored):
            far, near = u64(min(i + 2 * _AHEAD, last)), u64(min(i + _AHEAD, last))
            prefetch(cursors, sources[far] if side else destinations[far])
            coming = cursors[u64(sources[near] if side else destinations[near])]
            prefetch(indices, coming)
            prefetch(edge_ids, coming)
            if side and sources[i] == destinations[i]:
                continue
            column = u64(sources[i] if side else destinations[i])
            slot = u64(cursors[column])
            cursors[column] += 1
            indices[slot] = (destinations[i] if side else sources[i]) + source_offset
            edge_ids[slot] = i
            if len(types):
                types[slot] = edge_type


def build_csc(
    runs: Sequence[EdgeRun], num_nodes: int, num_edge_types: int, wide: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Counting-sort edges by destination; a column keeps the order of the runs, and of the edges in each.

    Returns offsets, fused sources, each edge's row in its run, and its type (empty if ``num_edge_types``
    is 0). Arrays are int32 where that is enough, unless ``wide``.
    """
    # Column c is counted in slot c + 2, so that slot c + 1 is first its start, then its cursor, then its end.
    slots = np.zeros(num_nodes + 2, np.int64)
    for run in runs:
        _count(run.sources.numpy(), run.destinations.numpy(), run.mirrored, slots[run.destination_offset + 2 :])
    num_edges = int(np.cumsum(slots, out=slots)[-1])
    edge_dtype = np.int64 if wide or num_edges >= 2**31 else np.int32
    indices = np.empty(num_edges, np.int64 if wide or num_nodes >= 2**31 else np.int32)
    edge_ids = np.empty(num_edges, edge_dtype)
    types = np.empty(num_edges if num_edge_types else 0, np.uint8 if num_edge_types <= 256 else np.int32)
    for run in runs:
        ends = run.sources.numpy(), run.destinations.numpy()
        cursors = slots[run.destination_offset + 1 :]
        _place(*ends, run.mirrored, run.source_offset, run.edge_type, cursors, indices, edge_ids, types)
    indptr = slots[:-1].astype(edge_dtype, copy=False)
    return (
        torch.from_numpy(indptr),
        torch.from_numpy(indices),
        torch.from_numpy(edge_ids),
        torch.from_numpy(types),
    )


@kernel
def _first_descent(indptr: Array, values: Array) -> int:
    for column in range(len(indptr) - 1):
        for i in range(max(indptr[column], 0) + 1, min(indptr[column + 1], len(values))):
            if values[u64(i)] < values[u64(i - 1)]:
                return i
    return -1


def first_descent(indptr: torch.Tensor, values: torch.Tensor) -> int:
    """The first position whose value is less than the one before it in the same column, or -1."""
    return _first_descent(indptr.numpy(), values.numpy())
