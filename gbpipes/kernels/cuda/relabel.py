"""Compaction: numbering graph IDs in order of first appearance.

Every entry bids its own number for its node's place in a table, and the lowest bid wins. A prefix sum over the
winners then gives the order in which a CPU would have met them, whatever the order of the bids.
"""

from __future__ import annotations

import torch
import triton.language as tl

from gbpipes.core.types import id_dtype
from gbpipes.kernels.bounds import PAD_ID, current_bounds, fault_word, first_fault, read_sizes, shortened
from gbpipes.kernels.cuda.jit import Pointer, Tile, entries, helper, kernel, launch, note_fault
from gbpipes.kernels.cuda.sums import SUM_BLOCK, launch_counting, own_run, store_length, store_sums, sum_through
from gbpipes.kernels.rules import bad_id
from gbpipes.kernels.vectors import converted, ids_and_owners, with_owners

_MOST_DIRECT = 1 << 28  # nodes that get an entry each. Of more, the IDs present are ranked by sorting first.


@helper
def _nodes(size: Tile, known: Pointer, old: Tile, ids: Pointer, i: Tile) -> Tile:
    """The entries ``i`` of the ``old`` known IDs followed by ``ids``."""
    return tl.load(tl.where(i < old, known + i, ids + (i - old)), i < size, -1).to(tl.int64)


@helper
def _bid_of(i: Tile, old: Tile, LAST_COPY: tl.constexpr) -> Tile:
    """An entry's bid, and a bid's entry."""
    if LAST_COPY:
        i = tl.where(i < old, old - 1 - i, i)
    return i


@kernel
def _open(
    size: tl.int64,
    known: Pointer,
    old: tl.int64,
    ids: Pointer,
    bound: tl.int64,
    table: Pointer,
    fault: Pointer,
    VACANCIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Only the entries in use are set, so the cost does not grow with the graph."""
    i = entries(BLOCK)
    node = _nodes(size, known, old, ids, i)
    real = (node >= 0) & (node < bound)
    tl.store(table + node, tl.zeros_like(i) + size, real)
    if not VACANCIES:
        note_fault(fault, i, (i < size) & ~real)


@kernel
def _bid(
    size: tl.int64,
    known: Pointer,
    old: tl.int64,
    ids: Pointer,
    bound: tl.int64,
    table: Pointer,
    LAST_COPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = entries(BLOCK)
    node, bid = _nodes(size, known, old, ids, i), _bid_of(i, old, LAST_COPY).to(table.dtype.element_ty)
    tl.atomic_min(table + node, bid, mask=(node >= 0) & (node < bound), sem="relaxed")


@kernel
def _mark(
    size: tl.int64,
    sums: Pointer,
    shift: tl.int64,
    known: Pointer,
    old: tl.int64,
    ids: Pointer,
    bound: tl.int64,
    table: Pointer,
    winners: Pointer,
    LAST_COPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the entry that won each entry's node, and sum the entries that get a row."""
    done, end, total = own_run(size, shift)
    while done < end:
        i = done + tl.arange(0, BLOCK)
        node = _nodes(size, known, old, ids, i)
        real = (node >= 0) & (node < bound)
        winner = tl.where(real, _bid_of(tl.load(table + node, real, 0).to(tl.int64), old, LAST_COPY), -1)
        tl.store(winners + i, winner, i < size)
        total = store_sums(size, sums, i, (real & ((i < old) | (winner == i))).to(tl.int32), total)
        done += BLOCK


@kernel
def _number(
    size: tl.int64,
    sums: Pointer,
    shift: tl.int64,
    known: Pointer,
    old: tl.int64,
    ids: Pointer,
    winners: Pointer,
    room: tl.int64,
    rows: Pointer,
    length: Pointer,
    places: Pointer,
    fault: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    """Write at most ``room`` rows, with `PAD_ID` after them, and the places."""
    i = entries(BLOCK)
    total = store_length(size, sums, shift, room, length, fault)
    winner = tl.load(winners + i, i < size, -1).to(tl.int64)
    row = sum_through(size, sums, shift, tl.where(i < old, i, winner), winner >= 0) - 1
    own = (winner >= 0) & ((i < old) | (winner == i))
    tl.store(rows + row, _nodes(size, known, old, ids, i), own & (row < room))
    tl.store(rows + i, -1, (i >= total) & (i < room))
    tl.store(places + (i - old), tl.where(row < room, row, -1), (i >= old) & (i < size))


def compact(
    known: torch.Tensor, ids: torch.Tensor, bound: int | None, last_copy: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns ``known`` followed by the new ones of ``ids``, and the place of each of ``ids`` in that.

    Both have one dtype, and are in ``range(bound)`` if a bound is given. An ID that ``known`` repeats gets the
    place of its first copy, or of its last with ``last_copy``.
    """
    device, old, size, bounds = ids.device, len(known), len(known) + len(ids), current_bounds.get()
    dtype = torch.int64 if size >= 2**31 else ids.dtype
    known, ids = known.to(dtype).contiguous(), ids.to(dtype).contiguous()
    room = size if bounds is None else max(old, min(size, bounds.rows))
    rows, places = ids.new_empty(room), torch.empty_like(ids)
    if not size:
        return rows, places
    if bound is not None and bound <= _MOST_DIRECT:
        keys, slots = (known, old, ids), bound
    else:
        joined = torch.cat([known, ids])
        ranks, slots = _ranks(joined), size
        if bound is not None:
            ranks.masked_fill_((joined < 0) | (joined >= bound), PAD_ID)
        keys = ranks[:old], old, ranks[old:]
    table, winners = (ids.new_empty(length, dtype=id_dtype(size)) for length in (slots, size))
    fault, length = fault_word(device), ids.new_empty(1, dtype=torch.int64)
    launch(_open, device, size, *keys, slots, table, fault, VACANCIES=bounds is not None)
    if (bad := first_fault(fault)) is not None:
        raise bad_id("Node", int(known[bad] if bad < old else ids[bad - old]), bound or 0)
    launch(_bid, device, size, *keys, slots, table, LAST_COPY=last_copy)
    sums = launch_counting(_mark, device, size, *keys, slots, table, winners, LAST_COPY=last_copy)
    launch(_number, device, size, *sums, known, old, ids, winners, room, rows, length, places, fault, BLOCK=SUM_BLOCK)
    if bounds is None:
        return shortened(rows, *read_sizes(length)), places
    bounds.note_length(rows, length)
    return rows, places


def compact_per_seed(
    known: torch.Tensor, known_owners: torch.Tensor, ids: torch.Tensor, owners: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`compact`, where equal IDs with different int64 owners stay apart. Returns the rows, their owners and places."""
    both, places = compact(with_owners(known, known_owners), with_owners(ids, owners), None)
    return *ids_and_owners(both, known.dtype), converted(places, known.dtype)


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
