"""Converting between CSC and a list of edges (COO) that is sorted by destination."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from gbpipes.kernels.cpu.buffers import empty_array
from gbpipes.kernels.cpu.intrinsics import prefetch_once
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u64

_BLOCK = 2048  # edges that are read twice while they are in the first cache
_EDGES_PER_THREAD = 1 << 21
_AHEAD = 96
_NO_IDS = np.empty(0, np.int32)


@kernel
def _mark_ends(destinations: Array, start: int, low: int, high: int, ends: Array) -> bool:
    """Set ``ends[v]`` to the position after the last edge into ``v``, for the edges from position ``start``.

    Returns whether they ascend within ``range(low, high)``.
    """
    if len(destinations) and destinations[0] < low:
        return False
    for first in range(0, len(destinations), _BLOCK):
        block, falls = destinations[first : first + _BLOCK + 1], False
        for i in range(1, len(block)):
            falls |= block[u64(i)] < block[u64(i - 1)]
        if falls or block[len(block) - 1] >= high:
            return False
        for i in range(len(block)):
            ends[u64(block[i])] = start + first + i + 1
    return True


def offsets_if_sorted(destinations: torch.Tensor, num_columns: int) -> torch.Tensor | None:
    """The CSC offsets of edges whose contiguous ``destinations`` ascend within ``range(num_columns)``, or ``None``.

    Many edges are read on as many threads as torch uses, each of which takes a range of columns.
    """
    nodes, count = destinations.numpy(), destinations.shape[0]
    indptr = np.zeros(num_columns + 1, np.int32 if count < 2**31 else np.int64)
    parts = max(min(torch.get_num_threads(), count // _EDGES_PER_THREAD), 1)
    inner = np.sort(nodes[[count * i // parts for i in range(1, parts)]])
    bounds, starts = [0, *inner.clip(0, num_columns).tolist(), num_columns], [0, *nodes.searchsorted(inner), count]

    def mark(i: int) -> bool:
        start, end = int(starts[i]), int(starts[i + 1])
        return start <= end and _mark_ends(nodes[start:end], start, bounds[i], bounds[i + 1], indptr[1:])

    with ThreadPoolExecutor(parts) as threads:
        is_sorted = all((threads.map if parts > 1 else map)(mark, range(parts)))
    return torch.from_numpy(np.maximum.accumulate(indptr, out=indptr)) if is_sorted else None


@helper
def fill_column(out: Array, start: Any, end: Any, value: Any) -> None:
    """Set ``out[start:end]``. Fill columns in order, since this may write past ``end``, though within ``out``."""
    if end - start == 1:  # as along a foreign key
        out[u64(start)] = value
    elif end - start <= 16 <= len(out) - start:  # a fixed length needs no branch
        for j in range(16):
            out[u64(start + j)] = value
    else:
        for e in range(start, end):
            out[u64(e)] = value


@kernel
def _list_edges(
    indptr: Array, indices: Array, positions: Array, ids: Array, first: int, at: int, ends: Array, edge_ids: Array
) -> None:
    count = len(indices)
    sources, destinations, out = ends[0][at : at + count], ends[1][at : at + count], edge_ids[at : at + count]
    for e in range(count):
        sources[e] = indices[e]
    for i in range(len(indptr) - 1):
        fill_column(destinations, indptr[i], indptr[i + 1], first + i)
    if len(ids):
        for e in range(count):
            prefetch_once(ids, positions[u64(min(e + _AHEAD, count - 1))])
            out[e] = ids[u64(positions[e])]
    else:
        for e in range(count):
            out[e] = positions[e]


def list_edges(
    hops: Sequence[tuple[torch.Tensor, torch.Tensor, torch.Tensor]], ids: torch.Tensor | None
) -> tuple[Array, Array]:
    """The (2, E) ends and the (E,) IDs, all int64, of the edges of hops whose columns follow each other.

    A hop is its offsets, its sources, and its edges' positions in the graph, as kernels made them. An edge's ID is the
    entry of ``ids`` at its position, or without ``ids`` the position.
    """
    total, table = sum(indices.shape[0] for _, indices, _ in hops), _NO_IDS if ids is None else ids.numpy()
    ends, edge_ids = empty_array(2 * total, np.int64).reshape(2, total), empty_array(total, np.int64)
    first = at = 0
    for indptr, indices, positions in hops:
        if count := indices.shape[0]:
            _list_edges(indptr.numpy(), indices.numpy(), positions.numpy(), table, first, at, ends, edge_ids)
        first, at = first + indptr.shape[0] - 1, at + count
    return ends, edge_ids
