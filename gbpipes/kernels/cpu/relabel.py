"""Compaction: numbering graph IDs in order of first appearance."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable

from gbpipes.kernels.cpu.buffers import empty_array, idle_tables
from gbpipes.kernels.cpu.edge_list import fill_column
from gbpipes.kernels.cpu.intrinsics import choose, multiply_high, prefetch
from gbpipes.kernels.cpu.jit import Array, helper, i64, kernel, u64
from gbpipes.kernels.rules import OWNER_SHIFT, bad_id

MOST_DIRECT = 12 << 20  # nodes, at 4 bytes each, for which a thread keeps an entry each
_FITS_CACHE = 1 << 13  # IDs whose hash table stays in the processor's second cache
_MARK_FROM = 1 << 18  # nodes whose entries outgrow that cache
_AHEAD = 112
NO_TABLE = np.empty(0, np.uint32)


@kernel
def compact_direct(
    known: Array, ids: Array, bound: int, last_copy: bool, table: Array, base: int, rows: Array, out: Array
) -> int:
    """A node's entry is ``base`` plus its row. Smaller entries are from earlier calls, so nothing is cleared."""
    count = len(known)
    for step in range(count):
        i = step if last_copy else count - 1 - step
        prefetch(table, known[u64(min(i + _AHEAD, count - 1) if last_copy else max(i - _AHEAD, 0))])
        node = rows[u64(i)] = known[u64(i)]
        if u64(node) >= u64(bound):
            return -1
        table[u64(node)] = base + i
    coming = ids[_AHEAD:]
    for i in range(min(_AHEAD, len(ids))):
        prefetch(table, ids[i])
    for i in range(len(ids)):
        if i < len(coming):
            prefetch(table, coming[i])
        node = ids[i]
        if u64(node) >= u64(bound):
            return -1
        seen = i64(table[u64(node)]) - base
        row = choose(seen < 0, count, seen)
        table[u64(node)] = base + row
        rows[u64(count)] = node
        out[i] = row
        count += seen < 0
    return count


@helper
def _mark(marks: Array, node: Any) -> Any:
    """Set a node's bit, and return what it was."""
    word = marks[u64(node >> 5)]
    marks[u64(node >> 5)] = word | 1 << (node & 31)
    return i64(word >> (node & 31)) & 1


@kernel
def compact_marked(
    known: Array, ids: Array, bound: int, last_copy: bool, table: Array, base: int, work: Array, rows: Array, out: Array
) -> int:
    """`compact_direct` for IDs that are mostly new. A bitmap tells which, so only repeats go through the table."""
    words = (bound >> 5) + 1
    marks, repeats, repeated_rows = work[:words], work[words:], work[words + len(ids) :]
    count, num_repeats, num_repeated = len(known), 0, 0
    for i in range(words):
        marks[i] = 0
    for i in range(count):
        node = rows[i] = known[i]
        if u64(node) >= u64(bound):
            return -1
        _mark(marks, node)
    for i in range(len(ids)):
        node = ids[i]
        if u64(node) >= u64(bound):
            return -1
        seen = _mark(marks, node)
        rows[u64(count)], repeats[u64(num_repeats)] = node, i
        out[i] = choose(seen != 0, i64(node), count)  # a repeat keeps its ID for now
        count, num_repeats = count + 1 - seen, num_repeats + seen

    for i in range(words):
        marks[i] = 0
    for i in range(num_repeats):
        _mark(marks, out[repeats[i]])
    for row in range(count):
        repeated_rows[u64(num_repeated)] = row
        num_repeated += i64(marks[u64(rows[row] >> 5)] >> (rows[row] & 31)) & 1
    for step in range(num_repeated):
        i = step if last_copy else num_repeated - 1 - step
        prefetch(table, rows[repeated_rows[u64(min(i + 32, num_repeated - 1) if last_copy else max(i - 32, 0))]])
        table[u64(rows[repeated_rows[u64(i)]])] = base + repeated_rows[u64(i)]
    for i in range(num_repeats):
        prefetch(table, out[repeats[u64(min(i + 32, num_repeats - 1))]])
        out[repeats[i]] = i64(table[u64(out[repeats[i]])]) - base
    return count


@helper
def _home(table: Array, node: Any) -> Any:
    return multiply_high(u64(node) * u64(0x9E3779B97F4A7C15), u64(len(table)))


@helper
def _slot_of(table: Array, rows: Array, node: Any) -> Any:
    """A slot holds a row, whose ID is in ``rows``, or -1."""
    slot = _home(table, node)
    while table[u64(slot)] >= 0 and rows[u64(table[u64(slot)])] != node:
        slot = choose(slot + 1 == len(table), 0, slot + 1)
    return u64(slot)


@kernel
def compact_hashed(known: Array, ids: Array, last_copy: bool, table: Array, rows: Array, out: Array) -> int:
    for i in range(len(table)):
        table[i] = -1
    count, ahead = len(known), _AHEAD if len(table) > 8 * _FITS_CACHE else 2**62
    for i in range(count):
        if i + ahead < count:
            prefetch(table, _home(table, known[u64(i + ahead)]))
        node = rows[i] = known[i]
        slot = _slot_of(table, rows, node)
        if last_copy or table[slot] < 0:
            table[slot] = i
    for i in range(len(ids)):
        if i + ahead < len(ids):
            prefetch(table, _home(table, ids[u64(i + ahead)]))
        node = ids[i]
        slot = _slot_of(table, rows, node)
        if table[slot] < 0:
            table[slot], rows[u64(count)], out[i] = count, node, count
            count += 1
        else:
            out[i] = table[slot]
    return count


def compact(
    known: torch.Tensor, ids: torch.Tensor, bound: int | None, last_copy: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns ``known`` followed by the new ones of ``ids``, and the place of each of ``ids`` in that.

    Both have one dtype, and are in ``range(bound)`` if a bound is given. An ID that ``known`` repeats gets the
    place of its first copy, or of its last with ``last_copy``.
    """
    rows, places = compact_arrays(known.numpy(), ids.numpy(), bound, last_copy)
    return torch.from_numpy(rows), torch.from_numpy(places)


def compact_arrays(old: Array, new: Array, bound: int | None, last_copy: bool = False) -> tuple[Array, Array]:
    """`compact`, for arrays."""
    most = len(old) + len(new)
    if most >= 2**31 and new.dtype == np.int32:
        old, new = old.astype(np.int64), new.astype(np.int64)
    rows, places = empty_array(most, new.dtype), empty_array(len(new), new.dtype)
    if bound is None or not suits_direct(bound, most):
        count = compact_hashed(old, new, last_copy, hash_table(most), rows, places)
    else:
        table, base = direct_table(bound, most)
        if suits_marking(bound, most) and len(work := marking_work(bound, most)):
            count = compact_marked(old, new, bound, last_copy, table, base, work, rows, places)
        else:
            count = compact_direct(old, new, bound, last_copy, table, base, rows, places)
        idle_tables.append((table, base + most))
        if count < 0:
            both = np.concatenate([old, new])
            raise bad_id("Node", int(both[(both < 0) | (both >= bound)][0]), bound)
    return rows[:count], places


@kernel
def _compact_per_seed(
    known: Array,
    known_owners: Array,
    ids: Array,
    owners: Array,
    table: Array,
    rows: Array,
    row_owners: Array,
    out: Array,
) -> int:
    """``row_owners`` first holds each ID with its owner, and those are compacted in place."""
    old, new = row_owners[: len(known)], row_owners[len(known) :]
    for i in range(len(known)):
        old[i] = (known_owners[i] << OWNER_SHIFT) + known[i]
    for i in range(len(ids)):
        new[i] = (owners[i] << OWNER_SHIFT) + ids[i]
    count = compact_hashed(old, new, False, table, row_owners, out)
    for i in range(count):
        rows[i], row_owners[i] = row_owners[i] & ((1 << OWNER_SHIFT) - 1), row_owners[i] >> OWNER_SHIFT
    return count


def compact_per_seed(
    known: torch.Tensor, known_owners: torch.Tensor, ids: torch.Tensor, owners: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`compact`, where equal IDs with different int64 owners stay apart. Returns the rows, their owners and places."""
    old, new = known.numpy(), ids.numpy()
    most = len(old) + len(new)
    rows, row_owners = empty_array(most, old.dtype), empty_array(most, np.int64)
    places = empty_array(len(new), old.dtype)
    given = old, known_owners.numpy(), new, owners.numpy()
    count = _compact_per_seed(*given, hash_table(most), rows, row_owners, places)
    return torch.from_numpy(rows[:count]), torch.from_numpy(row_owners[:count]), torch.from_numpy(places)


def suits_direct(bound: int, most: int) -> bool:
    """Whether to number up to ``most`` IDs through an entry for each node, or else through a hash table."""
    return bound <= MOST_DIRECT and most < 2**31 and (most > _FITS_CACHE or bound <= 16 * _FITS_CACHE)


@register_jitable
def suits_marking(bound: int, most: int) -> bool:
    """Whether ``most`` IDs are too few to repeat much, yet repay the bitmap of `compact_marked`."""
    return 8 * most <= bound <= 128 * most


def marking_work(bound: int, most: int) -> Array:
    """Scratch for `compact_marked`, for any number of IDs up to ``most`` that suits it. Empty if none does."""
    if not _MARK_FROM <= bound <= 128 * most:
        return NO_TABLE
    return empty_array((bound >> 5) + 1 + 2 * min(most, bound // 8), np.uint32)


def hash_table(most: int) -> Array:
    """Room for ``most`` IDs. A small table is kept emptier, since a collision then costs more than the space."""
    return empty_array((8 if most <= _FITS_CACHE else 3) * most + 1, np.int32 if most < 2**31 else np.int64)


def direct_table(bound: int, most: int) -> tuple[Array, int]:
    """A table and a base with room for ``most`` rows. Append it to ``idle_tables`` afterwards, with the next base."""
    try:
        table, base = idle_tables.pop()
    except IndexError:
        return np.zeros(bound, np.uint32), 1
    if len(table) < bound or base + most >= 2**32:
        return np.zeros(max(bound, len(table)), np.uint32), 1
    return table, base


@kernel
def _repeat(indptr: Array, values: Array, out: Array) -> None:
    for i in range(len(values)):
        fill_column(out, indptr[i], indptr[i + 1], values[i])


def repeat_by_column(indptr: torch.Tensor, values: torch.Tensor, num_edges: int) -> torch.Tensor:
    """For each edge of a layer that a kernel made, the integer in ``values`` of its column."""
    by_column = values.numpy()
    out = empty_array(num_edges, by_column.dtype)
    _repeat(indptr.numpy(), by_column, out)
    return torch.from_numpy(out)
