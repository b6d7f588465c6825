"""All hops of an untyped batch in one call, which spares the Python between separate kernels and holds no GIL."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

from gbpipes.kernels.cpu.buffers import empty_array, idle_tables
from gbpipes.kernels.cpu.gather import read_sources
from gbpipes.kernels.cpu.jit import Array, kernel
from gbpipes.kernels.cpu.pick import FEW, FEW_SCRATCH, count_picks, pick_few, pick_labor
from gbpipes.kernels.cpu.ranges import read_offsets
from gbpipes.kernels.cpu.relabel import (
    NO_TABLE,
    compact_direct,
    compact_hashed,
    compact_marked,
    direct_table,
    hash_table,
    marking_work,
    suits_direct,
    suits_marking,
)
from gbpipes.kernels.cpu.subsets import SLACK
from gbpipes.kernels.rules import STREAMS_PER_HOP, DrawOptions

_MOST_ROWS = 1 << 21  # outputs are allocated for the worst case
_LONGEST_LABOR = 1 << 20  # edges of one column
_TRIM_FROM = 1 << 18  # entries of an output that is worth giving back if it is mostly unused
_NO_HASH_TABLE = np.empty(0, np.int32)

Hop = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
"""One layer: ``indptr``, the edges' positions in the graph, the rows' graph IDs, and the sources' compacted IDs."""


@kernel
def _sample_hops(
    indptr: Array,
    indices: Array,
    seeds: Array,
    hops: Array,
    key: int,
    last_copy: bool,
    new_only: bool,
    table: Array,
    base: int,
    work: Array,
    hashed: Array,
    scratch: Array,
    labor_scratch: Array | None,
    edge_memory: Array,
    node_memory: Array,
) -> bool:
    """Each row of ``hops`` brings a fanout, and receives the hop's numbers of edges and rows. False on bad data."""
    nodes, columns, edge_at, node_at, expanded = len(indptr) - 1, seeds, 0, 0, 0
    widest = max(len(seeds), 1)
    for hop in range(len(hops)):
        widest *= 1 + hops[hop, 0]
    for hop in range(len(hops)):
        fanout, count = hops[hop, 0], len(columns) - expanded
        ranges = scratch[FEW_SCRATCH:][: 2 * count].reshape(2, count)
        if read_offsets(indptr, columns[expanded:], 0, nodes, len(indices), ranges) >= 0:
            return False
        offsets = edge_memory[edge_at : edge_at + count + 1]
        edges, longest = count_picks(ranges, fanout, False, offsets)
        positions = edge_memory[edge_at + count + 1 :][:edges]
        places, rows = node_memory[node_at : node_at + edges], node_memory[node_at + edges :]
        if longest >= 2**31:
            return False
        if labor_scratch is None:  # Numba compiles only the branch that is taken
            pick_few(ranges, scratch[:0], fanout, key, hop * STREAMS_PER_HOP, scratch, offsets, positions)
            if read_sources(positions, indices, 0, nodes, places) >= 0:
                return False
        elif 2 * longest + SLACK > len(labor_scratch) or (
            pick_labor(ranges, indices, fanout, key, hop, labor_scratch, offsets, positions, 0, nodes, places) >= 0
        ):
            return False
        if len(hashed):
            size = len(hashed) * (len(columns) + edges) // widest + 1  # as full as it would be at the worst
            found = compact_hashed(columns, places, last_copy, hashed[:size], rows, places)
        elif len(work) and suits_marking(nodes, len(columns) + edges):
            found = compact_marked(columns, places, nodes, last_copy, table, base, work, rows, places)
        else:
            found = compact_direct(columns, places, nodes, last_copy, table, base, rows, places)
        if found < 0:
            return False
        hops[hop, 0], hops[hop, 1] = edges, found
        expanded = len(columns) * new_only
        columns, base = rows[:found], base + found
        edge_at, node_at = edge_at + count + 1 + edges, node_at + edges + found
    return True


@functools.lru_cache(256)
def _worst_case(rows: int, fanouts: tuple[tuple[int, ...], ...]) -> tuple[Array, int, int, int]:
    """The kernel's ``hops``, the last hop's columns and rows, and the sum of all hops' rows with one more for each."""
    columns = total = 0
    for (fanout,) in reversed(fanouts):
        columns, rows = rows, rows * (1 + fanout) if 0 < fanout <= FEW else 2**62
        total += rows + 1
    return np.array([(min(fanout, FEW), 0) for (fanout,) in reversed(fanouts)], np.int64), columns, rows, total


def sample_hops(
    indptr: torch.Tensor,
    indices: torch.Tensor,
    seeds: torch.Tensor,
    fanouts: Sequence[tuple[int, ...]],
    draw: DrawOptions,
    last_copy: bool,
    new_only: bool,
) -> list[Hop] | None:
    """Uniform sampling or LABOR, without replacement, and `compact`, from the last of ``fanouts`` outward.

    With ``new_only``, a hop's columns are only the rows that the hop before added.

    Returns ``None`` if the batch is too large for this, or the data is bad: the separate kernels then do the same
    work, or say what is wrong.
    """
    offsets, sources, columns = indptr.numpy(), indices.numpy(), seeds.numpy()
    count, nodes = len(columns), len(offsets) - 1
    hops, widest, rows, total = _worst_case(count, tuple(fanouts))
    if not fanouts or rows > _MOST_ROWS:
        return None
    hops, scratch = hops.copy(), empty_array(FEW_SCRATCH + 2 * widest, np.int64)
    edge_memory, node_memory = empty_array(total, offsets.dtype), empty_array(2 * total, columns.dtype)
    direct = suits_direct(nodes, rows)
    table, base = direct_table(nodes, total) if direct else (NO_TABLE, 0)
    work, hashed = (marking_work(nodes, rows), _NO_HASH_TABLE) if direct else (NO_TABLE, hash_table(rows))
    labor_scratch = empty_array(2 * min(len(sources), _LONGEST_LABOR) + SLACK, np.uint32) if draw.labor else None
    memory = table, base, work, hashed, scratch, labor_scratch, edge_memory, node_memory
    sound = _sample_hops(offsets, sources, columns, hops, draw.key, last_copy, new_only, *memory)
    if direct:
        idle_tables.append((table, base + total))
    if not sound:
        return None
    sizes = hops.tolist()
    if total > _TRIM_FROM and 4 * (used := count + sum(map(sum, sizes)) + len(sizes)) < total:
        edge_memory, node_memory = edge_memory[:used].copy(), node_memory[:used].copy()
    results, wrap = [], torch.from_numpy
    edge_at = node_at = 0
    known = count
    for edges, found in sizes:
        edge_cut, node_cut = edge_at + count + 1, node_at + edges
        edge_parts = wrap(edge_memory[edge_at:edge_cut]), wrap(edge_memory[edge_cut : edge_cut + edges])
        results.append(
            (*edge_parts, wrap(node_memory[node_cut : node_cut + found]), wrap(node_memory[node_at:node_cut]))
        )
        count, known = found - known * new_only, found
        edge_at, node_at = edge_cut + edges, node_cut + found
    return results
