"""What the kernels that choose edges share. A program works on ``BLOCK`` columns, with ``LANES`` edges of each."""

from __future__ import annotations

import triton.language as tl

from gbpipes.kernels.cuda.jit import Pointer, Tile, entries, helper, note_fault


@helper
def load_columns(size: Tile, ranges: Pointer, BLOCK: tl.constexpr) -> Tile:
    """The columns' numbers, first positions and degrees."""
    column = entries(BLOCK)
    start = tl.load(ranges + column, column < size, 0)
    return column, start, tl.load(ranges + size + column, column < size, 0) - start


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
