"""Message passing along a CSC, with the shapes, dtypes and rules of `gbpipes.kernels.cpu.messages`.

Nothing is read back, so a bad index or offset raises no error. It is never followed, and its column gets NaN.
No sum uses atomics, so a result has the same bits in every run.

A program reads ``EDGES`` edges of a column at once. One padding column may hold all of a layer's padding edges, and
taken one by one each would cost two trips to memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from gbpipes.kernels.cpu.messages import result_shape, sum_dtype
from gbpipes.kernels.cuda.jit import Pointer, Tile, entries, helper, kernel, launch, power_of_two

Tensor = torch.Tensor

_TILE = 2048  # numbers that a program holds
_MOST_LANES = 128
_MOST_ENTRIES = 128


@helper
def _split(i: Tile, PARTS: tl.constexpr) -> Tile:
    """The quotient and the remainder. Unsigned division takes fewer instructions."""
    whole = (i.to(tl.uint64) // PARTS).to(tl.int64)
    return whole, (i - whole * PARTS).to(tl.int32)


@helper
def _stretch(i: Tile, HEADS: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr) -> Tile:
    """Entry ``i`` is a stretch of ``LANES`` features of one head of one node: that node, head and features."""
    rest, part = _split(i, (WIDTH + LANES - 1) // LANES)
    node, head = _split(rest, HEADS)
    return node, head, part[:, None] * LANES + tl.arange(0, LANES)[None, :]


@helper
def _edges_of(indptr: Pointer, column: Tile, live: Tile, num_columns: Tile, num_edges: Tile) -> Tile:
    """Each column's first edge and number of edges, and whether its offsets are bad. If so it has no edges."""
    first = tl.load(indptr + column, live, 0).to(tl.int64)
    last = tl.load(indptr + column + 1, live, 0).to(tl.int64)
    bad = (first < 0) | (first > last) | (last > num_edges)
    bad |= ((column == 0) & (first != 0)) | ((column == num_columns - 1) & (last != num_edges))
    return first, tl.where(bad, 0, last - first), bad


@kernel
def _reduce(
    size: tl.int64,
    indptr: Pointer,
    num_columns: tl.int64,
    indices: Pointer,
    num_edges: tl.int64,
    x: Pointer,
    num_rows: tl.int64,
    weights: Pointer,
    mean: tl.int64,
    sign: tl.int64,
    out: Pointer,
    winners: Pointer,
    OWN: tl.constexpr,
    HEADS: tl.constexpr,
    X_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Sums, or with ``winners`` the maxima of ``sign`` times the messages. ``OWN`` is 0 or ``WIDTH``."""
    dtype: tl.constexpr = out.dtype.element_ty
    i = entries(BLOCK)
    column, head, lane = _stretch(i, HEADS, WIDTH, LANES)
    wanted = (i < size)[:, None] & (lane < WIDTH)
    first, count, bad = _edges_of(indptr, column, i < size, num_columns, num_edges)
    in_row = (head % X_HEADS * WIDTH)[:, None] + lane
    kept = tl.full((BLOCK, EDGES, LANES), 0 if winners is None else float("-inf"), dtype)
    best_turn = tl.zeros((BLOCK, EDGES, LANES), tl.int64)
    turn, left = tl.arange(0, EDGES).to(tl.int64)[None, :], tl.max(count)
    while left > 0:
        edge, live = first[:, None] + turn, turn < count[:, None]
        row = tl.load(indices + edge, live, 0).to(tl.int64)
        found = live & (row >= 0) & (row < num_rows)
        factor = tl.where(live & ~found, float("nan"), sign.to(dtype))
        if weights is not None:
            factor *= tl.load(weights + edge * HEADS + head[:, None], live, 0)
        places = row[:, :, None] * (X_HEADS * WIDTH) + in_row[:, None, :]
        message = tl.load(x + places, found[:, :, None] & wanted[:, None, :], 0.0).to(dtype) * factor[:, :, None]
        if winners is None:
            kept += message
        else:
            wins = live[:, :, None] & (kept == kept) & ~(message <= kept)  # the first NaN wins
            kept, best_turn = tl.where(wins, message, kept), tl.where(wins, turn[:, :, None], best_turn)
        turn, left = turn + EDGES, left - EDGES
    at = ((column * HEADS + head) * (OWN + WIDTH))[:, None] + lane
    if winners is None:
        result = tl.sum(kept, 1) / tl.maximum(count * mean, 1).to(dtype)[:, None]
    else:
        is_nan = kept != kept
        has_nan, most = tl.max(is_nan.to(tl.int32), 1) > 0, tl.max(tl.where(is_nan, float("-inf"), kept), 1)
        tied = tl.where(has_nan[:, None, :], is_nan, kept == most[:, None, :])
        tl.store(winners + at, first[:, None] + tl.min(tl.where(tied, best_turn, num_edges), 1), wanted)
        result = tl.where(has_nan, float("nan"), tl.where(count[:, None] > 0, most * sign.to(dtype), 0))
    tl.store(out + at + OWN, tl.where(bad[:, None], float("nan"), result), wanted)
    if OWN:
        own = tl.load(x + column[:, None] * (X_HEADS * WIDTH) + in_row, wanted & (column < num_rows)[:, None], 0.0)
        tl.store(out + at, own.to(dtype), wanted)


@helper
def _divisor(indptr: Pointer, column: Tile, live: Tile, mean: Tile) -> Tile:
    """What a column's sum was divided by."""
    live &= mean != 0
    return tl.load(indptr + column + 1, live, 1) - tl.load(indptr + column, live, 0)


@kernel
def _sum_into_rows(
    size: tl.int64,
    offsets: Pointer,
    edges: Pointer,
    columns: Pointer,
    indptr: Pointer,
    num_columns: tl.int64,
    grad: Pointer,
    weights: Pointer,
    mean: tl.int64,
    winners: Pointer,
    out: Pointer,
    OWN: tl.constexpr,
    HEADS: tl.constexpr,
    X_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """``edges`` and their ``columns`` are sorted by row, and ``offsets`` says where each row's start."""
    dtype: tl.constexpr = out.dtype.element_ty
    i = entries(BLOCK)
    row, x_head, lane = _stretch(i, X_HEADS, WIDTH, LANES)
    wanted = (i < size)[:, None] & (lane < WIDTH)
    first, last = tl.load(offsets + row, i < size, 0), tl.load(offsets + row + 1, i < size, 0)
    total = tl.zeros((BLOCK, EDGES, LANES), dtype)
    slot, left = first[:, None] + tl.arange(0, EDGES)[None, :], tl.max(last - first)
    while left > 0:
        column = tl.load(columns + slot, slot < last[:, None], num_columns)
        live = column < num_columns
        edge, share = tl.load(edges + slot, live, 0), 1 / _divisor(indptr, column, live, mean).to(dtype)
        for further in range(HEADS // X_HEADS):  # a single head of x serves them all
            head, factor = (x_head + further)[:, None], share
            if weights is not None:
                factor *= tl.load(weights + edge * HEADS + head, live, 0)
            at = ((column * HEADS + head) * (OWN + WIDTH))[:, :, None] + lane[:, None, :]
            counts = live[:, :, None] & wanted[:, None, :]
            if winners is not None:
                counts &= tl.load(winners + at, counts, 0) == edge[:, :, None]
            total += tl.where(counts, tl.load(grad + at + OWN, counts, 0) * factor[:, :, None], 0)
        slot, left = slot + EDGES, left - EDGES
    result = tl.sum(total, 1)
    if OWN:
        for further in range(HEADS // X_HEADS):
            own = ((row * HEADS + x_head + further) * (OWN + WIDTH))[:, None] + lane
            result += tl.load(grad + own, wanted & (row < num_columns)[:, None], 0)
    tl.store(out + ((row * X_HEADS + x_head) * WIDTH)[:, None] + lane, result, wanted)


@kernel
def _dot_along_edges(
    size: tl.int64,
    indptr: Pointer,
    num_columns: tl.int64,
    columns: Pointer,
    indices: Pointer,
    x: Pointer,
    num_rows: tl.int64,
    grad: Pointer,
    mean: tl.int64,
    winners: Pointer,
    out: Pointer,
    OWN: tl.constexpr,
    HEADS: tl.constexpr,
    X_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    i = entries(BLOCK)
    edge, head = _split(i, HEADS)
    row, column = tl.load(indices + edge, i < size, -1).to(tl.int64), tl.load(columns + edge, i < size, 0)
    found = (row >= 0) & (row < num_rows) & (column < num_columns)
    total = tl.zeros((BLOCK, LANES), dtype)
    for start in range(0, WIDTH, LANES):
        lane = start + tl.arange(0, LANES)[None, :]
        at, counts = ((column * HEADS + head) * (OWN + WIDTH))[:, None] + lane, found[:, None] & (lane < WIDTH)
        if winners is not None:
            counts &= tl.load(winners + at, counts, 0) == edge[:, None]
        values = tl.load(x + ((row * X_HEADS + head % X_HEADS) * WIDTH)[:, None] + lane, counts, 0.0)
        total += values.to(dtype) * tl.load(grad + at + OWN, counts, 0)
    result = tl.sum(total, 1) / _divisor(indptr, column, found, mean).to(dtype)
    tl.store(out + i, tl.where(found, result, float("nan")), i < size)


@kernel
def _softmax(
    size: tl.int64,
    indptr: Pointer,
    num_columns: tl.int64,
    num_edges: tl.int64,
    values: Pointer,
    grad: Pointer,
    out: Pointer,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGES: tl.constexpr,
) -> None:
    """The softmax of ``values``. With ``grad``, they are a softmax, and this is the gradient for its scores."""
    i = entries(BLOCK)
    column, head = _split(i, HEADS)
    first, count, _ = _edges_of(indptr, column, i < size, num_columns, num_edges)
    turn = tl.arange(0, EDGES)[None, :]
    start, spare, longest = (first[:, None] + turn) * HEADS + head[:, None], count[:, None] - turn, tl.max(count)
    if grad is None:
        most, done = tl.full((BLOCK, EDGES), float("-inf"), out.dtype.element_ty), longest * 0
        while done < longest:
            most = tl.maximum(most, tl.load(values + start + done * HEADS, done < spare, float("-inf")))
            done += EDGES
        shift = tl.where(count > 0, tl.max(most, 1), 0)[:, None]
    terms, done = tl.zeros((BLOCK, EDGES), out.dtype.element_ty), longest * 0
    while done < longest:
        at, live = start + done * HEADS, done < spare
        if grad is None:
            terms += tl.exp(tl.load(values + at, live, float("-inf")) - shift)
        else:
            terms += tl.load(values + at, live, 0) * tl.load(grad + at, live, 0)
        done += EDGES
    total, done = tl.where(count > 0, tl.sum(terms, 1), 1)[:, None], longest * 0
    while done < longest:
        at, live = start + done * HEADS, done < spare
        if grad is None:
            tl.store(out + at, tl.exp(tl.load(values + at, live, float("-inf")) - shift) / total, live)
        else:
            tl.store(out + at, tl.load(values + at, live, 0) * (tl.load(grad + at, live, 0) - total), live)
        done += EDGES


def sum_rows(indptr: Tensor, indices: Tensor, x: Tensor, weights: Tensor | None, mean: bool, with_own: bool) -> Tensor:
    """Each column's sum or mean of its edges' weighted rows. ``with_own`` puts the column's own row before it."""
    out = x.new_empty(result_shape(indptr, x, weights, with_own), dtype=sum_dtype(x))
    _launch_reduce(indptr, indices, x, weights, mean, 1, out, None)
    return out


def extreme_rows(
    indptr: Tensor, indices: Tensor, x: Tensor, weights: Tensor | None, largest: bool
) -> tuple[Tensor, Tensor]:
    """Each column's maximum or minimum, and for each of its entries the first edge that gave it."""
    shape = result_shape(indptr, x, weights)
    out, winners = x.new_empty(shape, dtype=sum_dtype(x)), indptr.new_empty(shape)
    _launch_reduce(indptr, indices, x, weights, False, 1 if largest else -1, out, winners)
    return out, winners


def row_gradient(
    indptr: Tensor, indices: Tensor, x: Tensor, weights: Tensor | None, mean: bool, winners: Tensor | None, grad: Tensor
) -> Tensor:
    """The gradient of `sum_rows` for ``x``, or with ``winners`` that of `extreme_rows`."""
    rows, edges = indices.contiguous().sort(stable=True)
    offsets = torch.searchsorted(rows, torch.arange(len(x) + 1, dtype=rows.dtype, device=x.device))
    out, (size, tile) = grad.new_empty(x.shape), _tiling(x.shape, len(indices))
    arguments = offsets, edges, _columns_at(indptr, edges), indptr, len(grad), grad, weights, int(mean), winners, out
    launch(_sum_into_rows, x.device, size, *_plain(*arguments), **_dimensions(x, grad), **tile)
    return out


def weight_gradient(
    indptr: Tensor, indices: Tensor, x: Tensor, mean: bool, winners: Tensor | None, grad: Tensor
) -> Tensor:
    """As `row_gradient`, for the weights."""
    out, lanes = grad.new_empty((len(indices), grad.shape[1])), _lanes(x.shape[2])
    columns, tile = edge_columns(indptr, len(indices)), {"BLOCK": min(_TILE // lanes, _MOST_ENTRIES), "LANES": lanes}
    arguments = indptr, len(grad), columns, indices, x, len(x), grad, int(mean), winners, out
    launch(_dot_along_edges, x.device, out.numel(), *_plain(*arguments), **_dimensions(x, grad), **tile)
    return out


def softmax(indptr: Tensor, scores: Tensor) -> Tensor:
    """The softmax of (edges, heads) ``scores`` over each column's edges."""
    return _launch_softmax(indptr, scores, None)


def softmax_gradient(indptr: Tensor, shares: Tensor, grad: Tensor) -> Tensor:
    """The gradient for the scores, where `softmax` gave ``shares``."""
    return _launch_softmax(indptr, shares, grad)


def edge_columns(indptr: Tensor, num_edges: int) -> Tensor:
    """The column of each edge."""
    return _columns_at(indptr, torch.arange(num_edges, device=indptr.device))


def _columns_at(indptr: Tensor, edges: Tensor) -> Tensor:
    """The columns of these edges. Whatever the offsets, none is beyond the last."""
    return torch.searchsorted(indptr[1:-1].long().contiguous(), edges, right=True)


def _launch_reduce(
    indptr: Tensor, indices: Tensor, x: Tensor, weights: Any, mean: bool, sign: int, out: Tensor, winners: Any
) -> None:
    size, tile = _tiling((*out.shape[:2], x.shape[2]), len(indices))
    arguments = indptr, len(out), indices, len(indices), x, len(x), weights, int(mean), sign, out, winners
    launch(_reduce, x.device, size, *_plain(*arguments), **_dimensions(x, out), **tile)


def _launch_softmax(indptr: Tensor, values: Tensor, grad: Tensor | None) -> Tensor:
    out = values.new_full(values.shape, torch.nan)  # which stays where bad offsets leave an edge in no column
    columns, (count, heads) = len(indptr) - 1, values.shape
    arguments = _plain(indptr, columns, count, values, grad, out)
    launch(_softmax, values.device, columns * heads, *arguments, HEADS=heads, BLOCK=32, EDGES=16)
    return out


def _dimensions(x: Tensor, at_columns: Tensor) -> dict[str, int]:
    width = x.shape[2]
    return {"OWN": at_columns.shape[2] - width, "HEADS": at_columns.shape[1], "X_HEADS": x.shape[1], "WIDTH": width}


def _tiling(shape: Sequence[int], num_edges: int) -> tuple[int, dict[str, int]]:
    """The number of entries in a result of (nodes, heads, width), and the shape of a program's tile."""
    nodes, heads, width = shape
    lanes, edges = _lanes(width), 16 if num_edges > 4 * nodes else 4
    block = min(_TILE // (edges * lanes), _MOST_ENTRIES)
    return nodes * heads * -(-width // lanes), {"BLOCK": block, "EDGES": edges, "LANES": lanes}


def _lanes(width: int) -> int:
    return min(power_of_two(width), _MOST_LANES)


def _plain(*values: Any) -> list[Any]:
    """The arguments, with each tensor's values in order in its memory."""
    return [value.detach().resolve_neg().contiguous() if isinstance(value, Tensor) else value for value in values]
