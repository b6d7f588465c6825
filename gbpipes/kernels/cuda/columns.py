"""What the kernels that choose edges share. A program works on ``BLOCK`` columns, with ``LANES`` edges of each.

A kernel that reads whole columns is launched twice. First each column gets one warp, so that it holds up no other,
and *hubs*, which have more than `HUB_DEGREE` edges, are passed over. Then, with ``HUBS``, a few programs of many warps
look for the hubs and take them one at a time.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton.language as tl

from gbpipes.kernels.cuda.jit import Pointer, Tile, helper, launch, note_fault

HUB_DEGREE = tl.constexpr(1024)
_HUB_PROGRAMS = tl.constexpr(512)
_HUB_WARPS = 16


def launch_on_whole_columns(
    function: Any, ranges: torch.Tensor, num_edges: int, *args: Any, lanes: int = 64, warps: int = 1, **constants: Any
) -> None:
    """Run a kernel that takes ``ranges`` after its size, and loops from `first_turn` with `next_turn`.

    ``lanes`` and ``warps`` are for a column that is no hub, and ``num_edges`` is the graph's.
    """
    run = functools.partial(launch, function, ranges.device, ranges.shape[1], ranges, *args, BLOCK=1)
    run(HUBS=False, LANES=lanes, num_warps=warps, **constants)
    if num_edges > HUB_DEGREE.value:
        programs, lanes = min(ranges.shape[1], _HUB_PROGRAMS.value), lanes * _HUB_WARPS // warps
        run(programs=programs, HUBS=True, LANES=lanes, num_warps=_HUB_WARPS, **constants)


@helper
def load_range(size: Tile, ranges: Pointer, column: Tile) -> Tile:
    """The columns' first positions and degrees."""
    start = tl.load(ranges + column, column < size, 0)
    return start, tl.load(ranges + size + column, column < size, 0) - start


@helper
def _find_hub(size: Tile, ranges: Pointer, column: Tile) -> Tile:
    """This program's first hub from ``column`` on, or ``size``. Programs interleave, since hubs tend to come first."""
    hub = size
    while (column < size) & (hub == size):
        candidate = column + tl.arange(0, 512) * _HUB_PROGRAMS
        _, degree = load_range(size, ranges, candidate)
        hub = tl.min(tl.where(degree > HUB_DEGREE, candidate, size))
        column += 512 * _HUB_PROGRAMS
    return hub


@helper
def first_turn(size: Tile, ranges: Pointer, HUBS: tl.constexpr, BLOCK: tl.constexpr) -> Tile:
    """The first column that this program takes, or ``size``."""
    turn = tl.program_id(0).to(tl.int64) * BLOCK
    if HUBS:
        turn = _find_hub(size, ranges, turn)
    return turn


@helper
def next_turn(size: Tile, ranges: Pointer, turn: Tile, HUBS: tl.constexpr) -> Tile:
    """The column that it takes after ``turn``, or ``size``."""
    following = size
    if HUBS:
        following = _find_hub(size, ranges, turn + _HUB_PROGRAMS)
    return following


@helper
def load_turn(size: Tile, ranges: Pointer, turn: Tile, HUBS: tl.constexpr, BLOCK: tl.constexpr) -> Tile:
    """The columns' numbers, first positions and degrees. A hub that must wait is empty and numbered ``size``."""
    column = turn + tl.arange(0, BLOCK)
    start, degree = load_range(size, ranges, column)
    if not HUBS:
        column, degree = tl.where(degree > HUB_DEGREE, size, column), tl.where(degree > HUB_DEGREE, 0, degree)
    return column, start, degree


@helper
def load_room(size: Tile, indptr: Pointer, column: Tile) -> Tile:
    """Where each column's edges go, and how many it takes."""
    at = tl.load(indptr + column, column < size, 0).to(tl.int64)
    return at, tl.load(indptr + column + 1, column < size, 0).to(tl.int64) - at


@helper
def load_weights(weights: Pointer, position: Tile, inside: Tile) -> Tile:
    """As float64, and 0 outside the column."""
    weight = tl.load(weights + position, inside)
    if weight.dtype != tl.float64:
        weight = weight.to(tl.float32).to(tl.float64)
    return tl.where(inside, weight, 0.0)


@helper
def emit(
    indices: Pointer,
    first: Tile,
    count: Tile,
    position: Tile,
    place: Tile,
    taken: Tile,
    positions: Pointer,
    sources: Pointer,
    fault: Pointer,
) -> None:
    """Write the ``taken`` edges to their places, with their sources counted from ``first``."""
    source = tl.load(indices + position, taken, 0).to(tl.int64) - first
    good = (source >= 0) & (source < count)
    note_fault(fault, position, taken & ~good)
    tl.store(positions + place, position, taken)
    tl.store(sources + place, tl.where(good, source, -1), taken)
