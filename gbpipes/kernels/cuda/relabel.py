"""Compaction: numbering graph IDs in order of first appearance.

Every entry bids its own number for its node's place in a table, and the lowest bid wins. A prefix sum over the
winners then gives the order in which a CPU would have met them, whatever the order of the bids.
"""

from __future__ import annotations

import torch
import triton.language as tl

from gbpipes.core.types import id_dtype
from gbpipes.kernels.bounds import PAD_ID, current_bounds, fault_word, first_fault
from gbpipes.kernels.cuda.jit import Pointer, Tile, entries, helper, kernel, launch, note_fault
from gbpipes.kernels.rules import bad_id

_MOST_DIRECT = 1 << 28  # nodes that get an entry each. Of more, the IDs present are ranked by sorting first.


@helper
def _nodes(size: Tile, joined: Pointer, bound: Tile, BLOCK: tl.constexpr) -> Tile:
    i = entries(BLOCK)
    node = tl.load(joined + i, i < size, -1).to(tl.int64)
    return i, node, (node >= 0) & (node < bound)


@helper
def _bid_of(i: Tile, known: Tile, LAST_COPY: tl.constexpr) -> Tile:
    """An entry's bid, and a bid's entry."""
    if LAST_COPY:
        i = tl.where(i < known, known - 1 - i, i)
    return i


@kernel
def _open(
    size: tl.int64,
    joined: Pointer,
    bound: tl.int64,
    table: Pointer,
    fault: Pointer,
    VACANCIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Only the entries in use are set, so the cost does not grow with the graph."""
    i, node, real = _nodes(size, joined, bound, BLOCK)
    tl.store(table + node, tl.zeros_like(i) + size, real)
    if not VACANCIES:
        note_fault(fault, i, (i < size) & ~real)


@kernel
def _bid(
    size: tl.int64,
    joined: Pointer,
    bound: tl.int64,
    table: Pointer,
    known: tl.int64,
    LAST_COPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i, node, real = _nodes(size, joined, bound, BLOCK)
    tl.atomic_min(table + node, _bid_of(i, known, LAST_COPY).to(table.dtype.element_ty), mask=real, sem="relaxed")


@kernel
def _mark(
    size: tl.int64,
    joined: Pointer,
    bound: tl.int64,
    table: Pointer,
    known: tl.int64,
    winners: Pointer,
    has_row: Pointer,
    LAST_COPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i, node, real = _nodes(size, joined, bound, BLOCK)
    winner = tl.where(real, _bid_of(tl.load(table + node, real, 0).to(tl.int64), known, LAST_COPY), -1)
    tl.store(winners + i, winner, i < size)
    tl.store(has_row + i, real & ((i < known) | (winner == i)), i < size)


@kernel
def _number(
    size: tl.int64,
    joined: Pointer,
    known: tl.int64,
    winners: Pointer,
    totals: Pointer,
    room: tl.int64,
    rows: Pointer,
    places: Pointer,
    fault: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    i = entries(BLOCK)
    winner = tl.load(winners + i, i < size, -1).to(tl.int64)
    row = tl.load(totals + tl.where(i < known, i, winner), winner >= 0, 0).to(tl.int64) - 1
    own = (winner >= 0) & ((i < known) | (winner == i))
    tl.store(rows + row, tl.load(joined + i, own, 0), own & (row < room))
    note_fault(fault, i, own & (row >= room))
    tl.store(places + (i - known), tl.where(row < room, row, -1), (i >= known) & (i < size))


def compact(
    known: torch.Tensor, ids: torch.Tensor, bound: int | None, last_copy: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns ``known`` followed by the new ones of ``ids``, and the place of each of ``ids`` in that.

    Both have one dtype, and are in ``range(bound)`` if a bound is given. An ID that ``known`` repeats gets the
    place of its first copy, or of its last with ``last_copy``.
    """
    device, old, size, bounds = ids.device, len(known), len(known) + len(ids), current_bounds.get()
    joined = torch.cat([known, ids]).to(torch.int64 if size >= 2**31 else ids.dtype)
    if not size:
        return joined, joined
    if bound is not None and bound <= _MOST_DIRECT:
        keys, slots = joined, bound
    else:
        keys, slots = _ranks(joined), size
        if bound is not None:
            keys.masked_fill_((joined < 0) | (joined >= bound), PAD_ID)
    table, winners, has_row = (torch.empty(n, dtype=id_dtype(size), device=device) for n in (slots, size, size))
    fault = fault_word(device)
    launch(_open, device, size, keys, slots, table, fault, VACANCIES=bounds is not None)
    if (bad := first_fault(fault)) is not None:
        raise bad_id("Node", int(joined[bad]), bound or 0)
    launch(_bid, device, size, keys, slots, table, old, LAST_COPY=last_copy)
    launch(_mark, device, size, keys, slots, table, old, winners, has_row, LAST_COPY=last_copy)
    totals = has_row.cumsum(0, dtype=has_row.dtype)
    room = int(totals[-1]) if bounds is None else max(old, min(size, bounds.rows))
    rows, places = joined.new_full((room,), PAD_ID), joined.new_empty(len(ids))
    launch(_number, device, size, joined, old, winners, totals, room, rows, places, fault)
    return rows, places


def _ranks(values: torch.Tensor) -> torch.Tensor:
    """For each value, how many are smaller."""
    return torch.searchsorted(values.sort().values, values)


def columns_of(indptr: torch.Tensor, num_edges: int) -> torch.Tensor:
    """The column of each edge, as int64. Padding edges get the last column."""
    edges = torch.arange(num_edges, dtype=indptr.dtype, device=indptr.device)
    return torch.searchsorted(indptr[1:-1], edges, right=True)


def repeat_by_column(indptr: torch.Tensor, values: torch.Tensor, num_edges: int) -> torch.Tensor:
    """For each edge of a layer that a kernel made, the integer in ``values`` of its column."""
    return values[columns_of(indptr, num_edges)]
