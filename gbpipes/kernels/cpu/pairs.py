"""Sets of (source, destination) pairs, and removing the edges that they list."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gbpipes.core.types import unwrapped
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.intrinsics import copy_bytes, multiply_high
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u64
from gbpipes.kernels.rules import bad_id, bad_offsets

ANY_SOURCE = -(2**63) + 1
"""A set also holds this with each of its destinations, so that one look-up clears a whole column."""
_VACANT = -(2**63)
_MARK_BITS = 17  # a bitmap of 16 KiB


@helper
def _mixed(source: Any, destination: Any) -> Any:
    return (u64(source) * u64(0xD1342543DE82EF95) + u64(destination)) * u64(0x9E3779B97F4A7C15)


@helper
def _slot_of(table: Array, source: Any, destination: Any) -> Any:
    slot = u64(multiply_high(_mixed(source, destination), u64(len(table))))
    while table[slot, 0] != _VACANT and (table[slot, 0] != source or table[slot, 1] != destination):
        slot = (slot + u64(1)) & u64(len(table) - 1)
    return slot


@helper
def has_pair(table: Array, source: Any, destination: Any) -> Any:
    """Whether a `pair_set` holds the pair."""
    return table[_slot_of(table, source, destination), 0] != _VACANT


@kernel
def _insert_pairs(sources: Array, destinations: Array, table: Array) -> None:
    for slot in range(len(table)):
        table[slot, 0] = _VACANT
    for i in range(len(sources)):
        for source in (np.int64(sources[i]), np.int64(ANY_SOURCE)):
            slot = _slot_of(table, source, destinations[i])
            table[slot, 0], table[slot, 1] = source, destinations[i]


def pair_set(sources: Array, destinations: Array) -> Array:
    """A hash table of int64 pairs, at most half full."""
    table = buffers.empty_array(2 << (4 * len(sources)).bit_length(), np.int64).reshape(-1, 2)
    _insert_pairs(sources, destinations, table)
    return table


@helper
def _mark_of(source: Any, destination: Any) -> Any:
    """A word of a bitmap, and a bit in it."""
    mark = _mixed(source, destination) >> u64(64 - _MARK_BITS)
    return mark >> u64(6), u64(1) << (mark & u64(63))


@kernel
def _find_listed(
    indptr: Array,
    indices: Array,
    rows: Array,
    columns: Array,
    identity: bool,
    listed: tuple[Array, Array],
    scratch: Array,
    kept: Array,
    found: Array,
) -> int:
    """Returns the number found, or minus one minus the column that holds a bad offset or index.

    A bitmap in the first cache rules out most columns and edges, with branches that the processor can predict.
    """
    marks = scratch[: 2**_MARK_BITS // 64].view(np.uint64)
    table = scratch[len(marks) :].reshape((len(scratch) - len(marks)) // 2, 2)
    for word in range(len(marks)):
        marks[word] = 0
    for slot in range(len(table)):
        table[slot, 0] = _VACANT
    for i in range(len(listed[0])):
        source, destination = listed[0][i], listed[1][i]
        slot = _slot_of(table, source, destination)
        table[slot, 0], table[slot, 1] = source, destination
        for word, bit in (_mark_of(source, destination), _mark_of(ANY_SOURCE, destination)):
            marks[word] |= bit
    count, kept[0] = 0, indptr[0]
    for i in range(len(indptr) - 1):
        start, end = indptr[i], indptr[i + 1]
        if start < 0 or end < start or end > len(indices):
            return -1 - i
        word, bit = _mark_of(ANY_SOURCE, columns[i])
        if marks[word] & bit:
            for e in range(start, end):
                source = indices[u64(e)]
                if not identity and u64(source) >= u64(len(rows)):
                    return -1 - i
                node = source if identity else rows[u64(source)]
                word, bit = _mark_of(node, columns[i])
                if marks[word] & bit and has_pair(table, node, columns[i]):
                    found[u64(count)] = e
                    count += 1
        kept[i + 1] = end - count
    return count


def find_edges(
    indptr: torch.Tensor,
    indices: torch.Tensor,
    rows: torch.Tensor | None,
    columns: torch.Tensor,
    sources: torch.Tensor,
    destinations: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Find a layer's edges that run from a listed int64 source to its destination, in graph IDs.

    Without ``rows``, ``indices`` are graph IDs. Returns the offsets that the layer has without those edges,
    and their ascending positions.
    """
    offsets, edges = indptr.numpy(), indices.numpy()
    listed = sources.numpy(), destinations.numpy()
    scratch = np.empty(2**_MARK_BITS // 64 + (2 << (3 * len(listed[0]) // 2).bit_length()), np.int64)
    kept, found = buffers.empty_array(len(offsets), offsets.dtype), buffers.empty_array(len(edges), np.int64)
    nodes = edges if rows is None else rows.numpy()
    count = _find_listed(offsets, edges, nodes, columns.numpy(), rows is None, listed, scratch, kept, found)
    if count < 0:
        start, end = offsets[-1 - count], offsets[-count]
        if not 0 <= start <= end <= len(edges):
            raise bad_offsets(-1 - count)
        column = edges[start:end]
        raise bad_id("Row", int(column[(column < 0) | (column >= len(nodes))][0]), len(nodes))
    return torch.from_numpy(kept), torch.from_numpy(found[:count].copy())


@kernel
def _drop_links(links: Array, reverse: bool, indptr: Array, indices: Array, ids: Array, scratch: Array) -> int:
    """Move the edges that stay towards the end, and return where they now start, or -1 if the links are not first."""
    count = 0
    for i in range(len(links)):
        count = max(count, links[i] + 1)
    if count > len(links):
        return -1
    heads, marks, chain = scratch[:count], scratch[count : 2 * count + 1], scratch[2 * count + 1 :]
    for i in range(2 * count + 1):
        scratch[i] = -1
    for i in range(0 if reverse else 1, len(links), 1 if reverse else 2):  # list the links by destination
        chain[i], heads[u64(links[i])] = heads[u64(links[i])], i
    kept = end = indptr[count]
    for column in range(count - 1, -1, -1):
        i = heads[column]
        while i >= 0:
            marks[u64(links[u64(i ^ 1)])], i = column, chain[u64(i)]
        start = indptr[column]
        for e in range(end - 1, start - 1, -1):
            row = indices[u64(kept - 1)] = indices[u64(e)]
            if len(ids):
                ids[u64(kept - 1)] = ids[u64(e)]
            kept -= marks[u64(min(row, count))] != column
        indptr[column], end = kept, start
    for column in range(len(indptr)):
        indptr[column] -= kept
    return kept


def drop_links(
    links: Array, reverse: bool, indptr: torch.Tensor, indices: torch.Tensor, ids: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Remove edges in place from a layer that the sampler has just made. Returns the ``indices`` and ``ids`` left.

    ``links`` has each source and destination in turn, as compacted IDs of seed nodes. Those are the first
    rows and columns, so no other column is read or moved.
    """
    rows = indices.numpy()
    edge_ids = rows[:0] if ids is None else ids.numpy()
    offsets = indptr.numpy()
    gone = _drop_links(links, reverse, offsets, rows, edge_ids, np.empty(3 * len(links) + 1, np.int64))
    assert gone >= 0
    return torch.from_numpy(rows[gone:]), None if ids is None else torch.from_numpy(edge_ids[gone:])


@kernel
def _copy_between(source: int, count: int, width: int, gaps: Array, out: int) -> None:
    start = 0
    for g in range(len(gaps) + 1):
        end = gaps[g] if g < len(gaps) else count
        copy_bytes(out + (start - g) * width, source + start * width, (end - start) * width)
        start = end + 1


def delete_rows(values: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """``values`` without the rows at ``positions``, which `find_edges` found in as many edges."""
    if not positions.shape[0]:
        return values
    if values.requires_grad or not values.is_cpu or not values.is_contiguous():
        return values[torch.ones(len(values), dtype=torch.bool).index_fill_(0, positions, False)]
    values, count = unwrapped("An attribute of edges", values), values.shape[0]
    out = buffers.empty((count - positions.shape[0], *values.shape[1:]), values.dtype)
    _copy_between(values.data_ptr(), count, values.nbytes // count, positions.numpy(), out.data_ptr())
    return out
