"""Launching the kernels that choose edges straight from the graph."""

from __future__ import annotations

from typing import Any

import torch
import triton.language as tl

from gbpipes.kernels.bounds import NO_LIMIT, PAD_ID, check_fanout, current_bounds, fault_word, first_fault, read_sizes
from gbpipes.kernels.cuda.columns import (
    first_turn,
    launch_on_whole_columns,
    load_range,
    load_turn,
    load_weights,
    next_turn,
)
from gbpipes.kernels.cuda.drawn import MOST_UNROLLED, pick_by_weight, pick_drawn
from gbpipes.kernels.cuda.jit import Pointer, entries, kernel, launch, note_fault, power_of_two
from gbpipes.kernels.cuda.random import key_on
from gbpipes.kernels.cuda.ranked import pick_ranked
from gbpipes.kernels.cuda.sums import SUM_BLOCK, launch_counting, own_run, store_length, store_sums, sum_through
from gbpipes.kernels.rules import DrawOptions, bad_source, bad_weight

Picked = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_DRAWS_A_PROGRAM = 256


@kernel
def _count_weighted(
    size: tl.int64,
    ranges: Pointer,
    weights: Pointer,
    eligible: Pointer,
    fault: Pointer,
    HUBS: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """How many edges of each column weigh more than 0."""
    turn = first_turn(size, ranges, HUBS, BLOCK)
    while turn < size:
        column, start, degree = load_turn(size, ranges, turn, HUBS, BLOCK)
        longest = tl.max(degree)
        found, done = tl.zeros_like(degree), longest * 0
        while done < longest:
            j = done + tl.arange(0, LANES)[None, :]
            weight = load_weights(weights, start[:, None] + j, j < degree[:, None])
            infinite = weight.to(tl.int64, bitcast=True) >= 0x7FF0000000000000
            note_fault(fault, start[:, None] + j, infinite | ~(weight >= 0))
            found += tl.sum((weight > 0).to(tl.int32), 1)
            done += LANES
        tl.store(eligible + column, found, column < size)
        turn = next_turn(size, ranges, turn, HUBS)


@kernel
def _count(
    size: tl.int64,
    sums: Pointer,
    shift: tl.int64,
    ranges: Pointer,
    eligible: Pointer,
    fanout: tl.int64,
    REPLACE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum how many edges each column takes, of all in its range or of an ``eligible`` number."""
    done, end, total = own_run(size, shift)
    while done < end:
        column = done + tl.arange(0, BLOCK)
        if eligible is None:
            _, choice = load_range(size, ranges, column)
        else:
            choice = tl.load(eligible + column, column < size, 0)
        if REPLACE:
            choice = tl.where(choice > 0, fanout, 0)
        total = store_sums(size, sums, column, tl.where(fanout < 0, choice, tl.minimum(choice, fanout)), total)
        done += BLOCK


@kernel
def _make_room(
    size: tl.int64,
    columns: tl.int64,
    sums: Pointer,
    shift: tl.int64,
    room: tl.int64,
    indptr: Pointer,
    length: Pointer,
    positions: Pointer,
    sources: Pointer,
    fault: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    """Write offsets that stay within ``room``, and fill any ``positions`` and ``sources`` with `PAD_ID`."""
    i = entries(BLOCK)
    if tl.program_id(0).to(tl.int64) * BLOCK < columns:
        store_length(columns, sums, shift, room, length, fault)
        tl.store(indptr + i + 1, tl.minimum(sum_through(columns, sums, shift, i, i < columns), room), i < columns)
        tl.store(indptr, 0, tl.program_id(0) == 0)
    if positions is not None:
        tl.store(positions + i, -1, i < room)
        tl.store(sources + i, -1, i < room)


def choose(
    ranges: torch.Tensor,
    indices: torch.Tensor,
    draw: DrawOptions,
    weights: torch.Tensor | None,
    source_range: tuple[int, int],
    dtype: torch.dtype,
    ranks: torch.Tensor | None = None,
) -> Picked:
    """`pick_edges` for a draw with no filter but ``weights``. ``ranks`` by edge, below 2**32, replace the hashes."""
    device, num_edges = ranges.device, len(indices)
    if weights is not None and weights.dtype == torch.bool:
        weights = weights.view(torch.uint8)
    indptr, positions, sources = _room_for(ranges, indices, draw, weights, dtype)
    if not len(positions):
        return indptr, positions, sources
    fault = fault_word(device)
    common = indptr, key_on(device, draw.key), draw.stream, indices, *source_range, positions, sources, fault
    if draw.replace and weights is not None:
        launch_on_whole_columns(pick_by_weight, ranges, num_edges, *common, weights, **_weighted_tile(draw.fanout))
    elif draw.replace or (draw.fanout > 0 and not draw.labor and weights is None and ranks is None):
        tile = _uniform_tile(draw.fanout, num_edges)
        launch(pick_drawn, device, ranges.shape[1], ranges, *common, REPLACE=draw.replace, **tile)
    else:
        by_source = draw.labor or draw.fanout < 0
        launch_on_whole_columns(pick_ranked, ranges, num_edges, *common, weights, ranks, BY_SOURCE=by_source)
    if (bad := first_fault(fault)) is not None:
        raise bad_source(bad, int(indices[bad]), *source_range)
    return indptr, positions, sources


def _room_for(
    ranges: torch.Tensor, indices: torch.Tensor, draw: DrawOptions, weights: torch.Tensor | None, dtype: torch.dtype
) -> Picked:
    """Where each column's edges go, and positions and sources that are all `PAD_ID`."""
    device, columns, bounds = ranges.device, ranges.shape[1], current_bounds.get()
    if not columns:
        return (
            ranges.new_zeros(1, dtype=dtype),
            ranges.new_empty(0, dtype=dtype),
            ranges.new_empty(0, dtype=indices.dtype),
        )
    fault, eligible = fault_word(device), None
    if weights is not None:
        eligible = ranges.new_empty(columns)
        launch_on_whole_columns(_count_weighted, ranges, len(indices), weights, eligible, fault)
        if (bad := first_fault(fault)) is not None:
            raise bad_weight(bad, float(weights[bad]))
    sums = launch_counting(_count, device, columns, ranges, eligible, draw.fanout, REPLACE=draw.replace)
    room = min(columns * draw.fanout if draw.fanout >= 0 else NO_LIMIT, NO_LIMIT if bounds is None else bounds.edges)
    indptr, length = ranges.new_empty(columns + 1, dtype=dtype if room < 2**31 else torch.int64), ranges.new_empty(1)
    if bounds is not None:
        positions, sources = indptr.new_empty(room), ranges.new_empty(room, dtype=indices.dtype)
        outputs = indptr, length, positions, sources, fault
        launch(_make_room, device, max(columns, room), columns, *sums, room, *outputs, BLOCK=SUM_BLOCK)
        bounds.note_length(indptr, length)
        return indptr, positions, sources
    launch(_make_room, device, columns, columns, *sums, room, indptr, length, None, None, fault, BLOCK=SUM_BLOCK)
    (room,) = read_sizes(length)
    indptr = indptr.to(dtype if room < 2**31 else torch.int64)
    return indptr, indptr.new_full((room,), PAD_ID), ranges.new_full((room,), PAD_ID, dtype=indices.dtype)


def _uniform_tile(fanout: int, num_edges: int) -> dict[str, Any]:
    check_fanout(fanout)
    draws = power_of_two(fanout)
    if fanout <= MOST_UNROLLED.value and num_edges < 2**31:
        return {"FANOUT": fanout, "DRAWS": draws, "BLOCK": 64, "num_warps": 2}
    return {"FANOUT": None, "DRAWS": draws, "BLOCK": max(_DRAWS_A_PROGRAM // draws, 1)}


def _weighted_tile(fanout: int) -> dict[str, Any]:
    check_fanout(fanout)
    draws = power_of_two(fanout)
    return {"DRAWS": draws, "lanes": max(min(32, 1024 // draws), 1), "warps": 4 if draws > 64 else 1}
