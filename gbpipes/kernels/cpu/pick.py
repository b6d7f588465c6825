"""Choosing edges from each column's range. A column's edges always come out in stored order."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import check_fits_memory
from gbpipes.kernels.cpu.buffers import empty_array
from gbpipes.kernels.cpu.filtered import pick_filtered
from gbpipes.kernels.cpu.gather import read_sources
from gbpipes.kernels.cpu.intrinsics import prefetch_once
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u64
from gbpipes.kernels.cpu.paging import reads_cold_files, request_ranges, request_rows
from gbpipes.kernels.cpu.random import random_below_32, random_rank, random_word
from gbpipes.kernels.cpu.ranges import to_positions
from gbpipes.kernels.cpu.subsets import BITMAP_WORDS, SLACK, candidates_wanted, smallest_uniform, uniform_choice
from gbpipes.kernels.rules import DrawOptions, Filters, bad_source

_LANES = 128
_LABOR_AHEAD = 128  # edges
FEW = 32  # the largest fanout for which the quadratic work of `pick_few` is the quicker
FEW_SCRATCH = (FEW + 4) * _LANES // 2
"""The int64 entries that `pick_few` works in."""
_IN_ORDER = np.empty(0, np.int64)  # as the columns' numbers: 0, 1, 2 and so on


@kernel
def count_picks(ranges: Array, fanout: int, replace: bool, indptr: Array) -> tuple[int, int]:
    """Fill ``indptr`` as if every edge were eligible. Returns its end and the longest range."""
    total = longest = indptr[0] = 0
    for i in range(ranges.shape[1]):
        degree = ranges[1, i] - ranges[0, i]
        longest = max(longest, degree)
        total += degree if fanout < 0 else fanout * (degree > 0) if replace else min(degree, fanout)
        indptr[i + 1] = total
    return total, longest


@kernel
def pick_few(
    ranges: Array, numbers: Array, k: int, key: int, stream: int, scratch: Array, indptr: Array, positions: Array
) -> None:
    """Floyd's algorithm on many columns at once, one in each vector lane. It chooses as `uniform_choice` does.

    Row j holds each column's j-th smallest choice so far. A draw is carried up through the rows, sorting itself
    in, and if it meets its equal it turns into the step's largest number. No branch depends on a draw.
    """
    state, keys = random_word(key, stream), scratch[:_LANES].view(np.uint64)
    rows = scratch[_LANES:FEW_SCRATCH].view(np.int32).reshape(FEW + 2, _LANES)
    spares = rows[FEW]
    for first in range(0, ranges.shape[1], _LANES):
        starts, ends = ranges[0][first : first + _LANES], ranges[1][first : first + _LANES]
        for lane in range(len(starts)):
            spares[lane] = max(ends[lane] - starts[lane] - k, 0)  # with none, all are chosen
            keys[lane] = random_word(state, first + lane)
        for lane in range(len(starts) if len(numbers) else 0):
            keys[lane] = random_word(state, numbers[u64(first + lane)])
        for step in range(k):
            carried = rows[step]
            for lane in range((len(starts) + 15) & -16):
                carried[lane] = random_below_32(keys[lane], step, spares[lane] + step + 1)
            for j in range(step):
                row = rows[j]
                for lane in range(_LANES):
                    held, drawn = row[lane], carried[lane]
                    row[lane] = min(held, drawn)
                    carried[lane] = np.int32(spares[lane] + step) if held == drawn else max(held, drawn)
        for lane in range(len(starts)):
            start, at = starts[lane], indptr[u64(first + lane)]
            # Writing all k keeps the loop predictable. The next columns overwrite what is too many.
            for j in range(min(k, len(positions) - at)):
                positions[u64(at + j)] = start + rows[j, lane]


@kernel
def _pick_many(
    ranges: Array, numbers: Array, replace: bool, key: int, stream: int, scratch: Array, indptr: Array, positions: Array
) -> None:
    most = (len(scratch) - BITMAP_WORDS - 1) // 4
    bitmap, chosen = scratch[:BITMAP_WORDS].view(np.uint64), scratch[BITMAP_WORDS : BITMAP_WORDS + most]
    table = scratch[BITMAP_WORDS + most :]
    state = random_word(key, stream)
    for i in range(ranges.shape[1]):
        start, degree = ranges[0, i], ranges[1, i] - ranges[0, i]
        if degree == 1 == indptr[i + 1] - indptr[i]:  # as along a foreign key
            positions[u64(indptr[i])] = start
            continue
        column = positions[indptr[i] : indptr[i + 1]]
        if len(column) and (replace or len(column) < degree):
            own = random_word(state, numbers[i] if len(numbers) else i)
            uniform_choice(own, degree, len(column), replace, bitmap, table, chosen)
            for j in range(len(column)):
                column[j] = start + chosen[j]
        else:
            for j in range(len(column)):
                column[j] = start + j


@helper
def _rank_column(state: Any, indices: Array, start: Any, degree: Any, ranks: Array) -> None:
    """Fill ``ranks`` in whole vectors, which beat a scalar remainder, and prefetch the column's rest in step."""
    whole = min((degree + 31) & -32, (len(indices) - start) & -32)
    for first in range(0, whole, 32):
        prefetch_once(indices, start + first + _LABOR_AHEAD)
        prefetch_once(indices, start + first + _LABOR_AHEAD + 16)
        for j in range(32):
            ranks[u64(first + j)] = random_rank(state, indices[u64(start + first + j)])
    for j in range(whole, degree):
        ranks[j] = random_rank(state, indices[u64(start + j)])


@kernel
def pick_labor(
    ranges: Array,
    indices: Array,
    fanout: int,
    key: int,
    stream: int,
    scratch: Array,
    indptr: Array,
    positions: Array,
    first: int,
    count: int,
    sources: Array,
) -> int:
    """LABOR, and then `read_sources`. The uint32 ``scratch`` has two entries for each edge of a column, and `SLACK`."""
    state, wanted, last = random_word(key, stream), candidates_wanted(fanout), ranges.shape[1] - 1
    chosen, ranks = scratch[: (len(scratch) - SLACK) // 2], scratch[(len(scratch) - SLACK) // 2 :]
    for i in range(ranges.shape[1]):
        for line in range(0, _LABOR_AHEAD, 16):
            prefetch_once(indices, ranges[0, u64(min(i + 6, last))] + line)
        start, degree = ranges[0, i], ranges[1, i] - ranges[0, i]
        at, picks = indptr[i], indptr[i + 1] - indptr[i]
        drawn = 0 < picks < degree
        if drawn:
            _rank_column(state, indices, start, degree, ranks)
            smallest_uniform(ranks, degree, picks, wanted, chosen)
        for j in range(picks):
            position = positions[u64(at + j)] = start + (chosen[j] if drawn else j)
            source = indices[u64(position)] - first
            if u64(source) >= u64(count):
                return at + j
            sources[u64(at + j)] = source
    return -1


def _request_candidates(ranges: torch.Tensor, indices: torch.Tensor, draw: DrawOptions, filters: Filters) -> None:
    """Ask for the pages of the arrays that are read at every candidate edge."""
    by_source = draw.labor or filters.node_times is not None
    for table in (indices if by_source else None, filters.weights, filters.edge_times):
        if table is not None:
            request_ranges(table, ranges)


def pick_edges(
    ranges: torch.Tensor,
    indices: torch.Tensor,
    draw: DrawOptions,
    filters: Filters | None,
    first: int,
    count: int,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Sample each column. Returns offsets and edge positions, both of ``dtype``, and the edges' sources.

    Sources must be among the ``count`` fused IDs from ``first``, and come back as graph IDs. With
    (pieces, 2, columns) ``ranges``, a column's candidates are those of all its pieces, which ascend.
    """
    spans, graph_sources, pieces = ranges.numpy(), indices.numpy(), None
    if spans.ndim == 3:
        pieces, spans = spans, np.zeros(spans.shape[1:], np.int64)
        np.sum(pieces[:, 1] - pieces[:, 0], 0, out=spans[1])
    fanout = draw.fanout
    replace = draw.replace and fanout > 0
    if replace:
        check_fits_memory(8 * fanout * (spans.shape[1] + 4), f"A hop with fanout {fanout}", "Lower the fanout.")
    indptr = empty_array(spans.shape[1] + 1, np.int32 if dtype == torch.int32 else np.int64)
    total, longest = count_picks(spans, fanout, replace, indptr)
    if total >= 2**31 and dtype == torch.int32:
        return pick_edges(ranges, indices, draw, filters, first, count, torch.int64)
    positions, sources = empty_array(total, indptr.dtype), empty_array(total, graph_sources.dtype)
    most = fanout if replace else max(min(fanout, longest), 0)

    filtered = filters is not None or draw.has_own_variates or (draw.labor and pieces is not None)
    if reads_cold_files.get() and fanout and (filtered or draw.labor):
        _request_candidates(ranges, indices, draw, filters or Filters())
    labor = draw.labor and fanout >= 0 and not filtered
    numbers = _IN_ORDER if draw.numbers is None else draw.numbers.numpy()
    if filtered:
        draw = draw._replace(replace=replace)
        pick_filtered(spans, pieces, graph_sources, draw, filters or Filters(), longest, indptr, positions)
        positions, sources = positions[: indptr[-1]], sources[: indptr[-1]]
    elif labor:
        lists = empty_array(2 * longest + SLACK, np.uint32), indptr, positions
        bad = pick_labor(spans, graph_sources, most, draw.key, draw.stream, *lists, first, count, sources)
    elif 0 < fanout <= FEW and fanout < longest < 2**31 and not replace:
        pick_few(spans, numbers, fanout, draw.key, draw.stream, np.empty(FEW_SCRATCH, np.int64), indptr, positions)
    else:
        tables = np.zeros(BITMAP_WORDS + 4 * most + 1, np.int64)
        _pick_many(spans, numbers, replace, draw.key, draw.stream, tables, indptr, positions)
    if pieces is not None and not filtered:
        to_positions(indptr, positions, pieces, 0)
    if not labor:
        if reads_cold_files.get():
            request_rows(indices, torch.from_numpy(positions))
        bad = read_sources(positions, graph_sources, first, count, sources)
    if bad >= 0:
        raise bad_source(int(positions[bad]), int(graph_sources[positions[bad]]), first, count)
    return torch.from_numpy(indptr), torch.from_numpy(positions), torch.from_numpy(sources)


@kernel
def _count_within(indptr: Array, positions: Array, ranges: Array, out: Array) -> None:
    total = out[0] = 0
    for i in range(ranges.shape[1]):
        for e in range(indptr[i], indptr[i + 1]):
            total += (positions[u64(e)] >= ranges[0, i]) & (positions[u64(e)] < ranges[1, i])
        out[i + 1] = total


@kernel
def _copy_within(
    indptr: Array, positions: Array, sources: Array, ranges: Array, new_positions: Array, new_sources: Array
) -> None:
    total = 0
    for i in range(ranges.shape[1]):
        for e in range(indptr[i], indptr[i + 1]):
            position = positions[u64(e)]
            new_positions[u64(total)], new_sources[u64(total)] = position, sources[u64(e)]
            total += (position >= ranges[0, i]) & (position < ranges[1, i])


def edges_within(
    picked: tuple[torch.Tensor, torch.Tensor, torch.Tensor], ranges: torch.Tensor, first: int, count: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The part of a `pick_edges` result, with fused sources, that lies in the narrower ``ranges``."""
    indptr, positions, sources = (tensor.numpy() for tensor in picked)
    offsets = empty_array(len(indptr), indptr.dtype)
    _count_within(indptr, positions, ranges.numpy(), offsets)
    kept = [empty_array(int(offsets[-1]) + 1, array.dtype) for array in (positions, sources)]
    _copy_within(indptr, positions, sources, ranges.numpy(), *kept)
    positions, sources = kept[0][:-1], kept[1][:-1]
    if first:
        sources -= first
    if len(sources) and (sources.min() < 0 or sources.max() >= count):
        bad = np.flatnonzero((sources < 0) | (sources >= count))[0]
        raise bad_source(int(positions[bad]), int(sources[bad]) + first, first, count)
    return torch.from_numpy(offsets), torch.from_numpy(positions), torch.from_numpy(sources)
