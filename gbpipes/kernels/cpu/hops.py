"""All hops of untyped batches in one call, which spares the Python between separate kernels and holds no GIL."""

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
    keys: Array,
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
    """``seeds`` and ``keys`` have a row for each batch. Returns False on bad data.

    ``hops[batch, hop]`` brings a fanout, and receives the hop's numbers of edges and rows.
    """
    nodes, edge_at, node_at, widest = len(indptr) - 1, 0, 0, max(seeds.shape[1], 1)
    for hop in range(hops.shape[1]):
        widest *= 1 + hops[0, hop, 0]
    for batch in range(len(keys)):
        columns, key, expanded = seeds[batch], keys[batch], 0
        for hop in range(hops.shape[1]):
            fanout, count = hops[batch, hop, 0], len(columns) - expanded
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
            hops[batch, hop, 0], hops[batch, hop, 1] = edges, found
            expanded = len(columns) * new_only
            columns, base = rows[:found], base + found
            edge_at, node_at = edge_at + count + 1 + edges, node_at + edges + found
    return True


@functools.lru_cache(256)
def _worst_case(batches: int, rows: int, fanouts: tuple[tuple[int, ...], ...]) -> tuple[Array, int, int, int]:
    """The kernel's ``hops``, the last hop's columns and rows, and the sum of all hops' rows with one more for each."""
    columns = total = 0
    for (fanout,) in reversed(fanouts):
        columns, rows = rows, rows * (1 + fanout) if 0 < fanout <= FEW else 2**62
        total += rows + 1
    hops = [(min(fanout, FEW), 0) for (fanout,) in reversed(fanouts)]
    return np.array([hops] * batches, np.int64), columns, rows, batches * total


def most_rows(seeds: int, fanouts: Sequence[tuple[int, ...]]) -> int:
    """The most input nodes of a batch with so many seeds, or a huge number if `sample_hops` takes no such fanouts."""
    return _worst_case(1, seeds, tuple(fanouts))[2]


def sample_hops(
    indptr: torch.Tensor,
    indices: torch.Tensor,
    seeds: Sequence[torch.Tensor],
    fanouts: Sequence[tuple[int, ...]],
    draws: Sequence[DrawOptions],
    last_copy: bool,
    new_only: bool,
) -> list[list[Hop]] | None:
    """Uniform sampling or LABOR, without replacement, and `compact`, from the last of ``fanouts`` outward.

    ``seeds``, ``draws`` and the result have an entry for each batch, and all batches have equally many seeds.
    With ``new_only``, a hop's columns are only the rows that the hop before added.

    Returns ``None`` if a batch is too large for this, or the data is bad: the separate kernels then do the same
    work, or say what is wrong.
    """
    offsets, sources = indptr.numpy(), indices.numpy()
    columns = seeds[0].numpy()[None] if len(seeds) == 1 else np.array([own.numpy() for own in seeds])
    nodes = len(offsets) - 1
    hops, widest, rows, total = _worst_case(*columns.shape, tuple(fanouts))
    if not fanouts or rows > _MOST_ROWS:
        return None
    hops, keys = hops.copy(), np.array([draw.key for draw in draws], np.int64)
    scratch = empty_array(FEW_SCRATCH + 2 * widest, np.int64)
    edge_memory, node_memory = empty_array(total, offsets.dtype), empty_array(2 * total, columns.dtype)
    direct = suits_direct(nodes, rows)
    table, base = direct_table(nodes, total) if direct else (NO_TABLE, 0)
    work, hashed = (marking_work(nodes, rows), _NO_HASH_TABLE) if direct else (NO_TABLE, hash_table(rows))
    labor_scratch = empty_array(2 * min(len(sources), _LONGEST_LABOR) + SLACK, np.uint32) if draws[0].labor else None
    memory = table, base, work, hashed, scratch, labor_scratch, edge_memory, node_memory
    sound = _sample_hops(offsets, sources, columns, hops, keys, last_copy, new_only, *memory)
    if direct:
        idle_tables.append((table, base + total))
    if not sound:
        return None
    if total > _TRIM_FROM and 4 * (used := columns.size + int(hops.sum()) + hops.size) < total:
        edge_memory, node_memory = edge_memory[:used].copy(), node_memory[:used].copy()
    return _cut_up(edge_memory, node_memory, columns.shape[1], hops.tolist(), new_only)


def _cut_up(edges: Array, nodes: Array, seeds: int, sizes: list[list[list[int]]], new_only: bool) -> list[list[Hop]]:
    """The kernel's two outputs as tensors."""
    batches: list[list[Hop]] = []
    wrap, edge_at, node_at = torch.from_numpy, 0, 0
    for own in sizes:
        hops, columns, known = [], seeds, seeds
        for picked, found in own:
            edge_cut, node_cut = edge_at + columns + 1, node_at + picked
            indptr, positions = wrap(edges[edge_at:edge_cut]), wrap(edges[edge_cut : edge_cut + picked])
            hops.append((indptr, positions, wrap(nodes[node_cut : node_cut + found]), wrap(nodes[node_at:node_cut])))
            columns, known = found - known * new_only, found
            edge_at, node_at = edge_cut + picked, node_cut + found
        batches.append(hops)
    return batches
