"""Message passing along a CSC: reducing rows into columns, softmax over a column's edges, and their gradients.

Shapes are ``x`` (rows, heads or 1, width), ``weights`` (edges, heads) and results (columns, heads, width). Results are
float64 for a float64 ``x`` and float32 for any other, and so are the weights and gradients given.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadIdError, BadValueError
from gbpipes.kernels.cpu import buffers, heap
from gbpipes.kernels.cpu.intrinsics import prefetch_address
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u64
from gbpipes.kernels.cpu.parallel import claim, run_in_parallel
from gbpipes.kernels.cpu.rows import add_row, dot_rows, keep_larger, set_row

Tensor = torch.Tensor

_CHUNK = 128  # rows that a thread takes at a time
_AHEAD = 12  # edges between asking for a row and reading it


@helper
def _prefetch_row(x: Array, rows: Array, e: int) -> None:
    first = np.int64(x.ctypes.data) + rows[u64(min(e + _AHEAD, len(rows) - 1))] * x.strides[0]
    for line in range(first & -64, first + min(x.strides[0], 1024), 64):
        prefetch_address(line)


@helper
def _start(x: Array, row: int, head: int) -> int:
    """The flat index of ``x[row, head, 0]``. A single head serves them all."""
    return (row * x.shape[1] + min(head, x.shape[1] - 1)) * x.shape[2]


@helper
def _weight(weights: Any, e: int, head: int) -> Any:
    return np.float32(1) if weights is None else weights[u64(e), u64(head)]


@kernel
def _sum(cursor: Array, indptr: Array, indices: Array, x: Array, weights: Any, mean: bool, out: Array) -> None:
    width = x.shape[2]
    own = out.shape[2] - width
    while cursor[0] < len(out):
        for c in claim(cursor, len(out), _CHUNK):
            first, last = indptr[c], indptr[c + 1]
            for head in range(out.shape[1]):
                set_row(out, _start(out, c, head), x, _start(x, c, head), own, 1)
                total, at = out[c, head, own:], _start(out, c, head) + own
                total[:] = 0
                for e in range(first, last):
                    if head == 0:
                        _prefetch_row(x, indices, e)
                    add_row(out, at, x, _start(x, indices[u64(e)], head), width, _weight(weights, e, head))
                if mean and last > first + 1:
                    count = out.dtype.type(last - first)
                    for f in range(width):
                        total[u64(f)] /= count


@kernel
def _largest(
    cursor: Array, indptr: Array, indices: Array, x: Array, weights: Any, sign: Any, out: Array, winners: Array
) -> None:
    width = x.shape[2]
    while cursor[0] < len(out):
        for c in claim(cursor, len(out), _CHUNK):
            first, last = indptr[c], indptr[c + 1]
            for head in range(out.shape[1]):
                at = _start(out, c, head)
                out[c, head] = -np.inf if last > first else 0
                winners[c, head] = first
                for e in range(first, last):
                    if head == 0:
                        _prefetch_row(x, indices, e)
                    factor = sign * _weight(weights, e, head)
                    keep_larger(out, winners, at, x, _start(x, indices[u64(e)], head), width, factor, e)
                if last > first:
                    set_row(out, at, out, at, width, sign)


@kernel
def _by_row(indptr: Array, indices: Array, offsets: Array, edges: Array, columns: Array) -> None:
    """Sort the edges by row. ``offsets``, given as zeros with one to spare, ends as the rows' offsets."""
    for e in range(len(indices)):
        offsets[u64(indices[e] + 2)] += 1
    for row in range(2, len(offsets)):
        offsets[row] += offsets[row - 1]
    for c in range(len(indptr) - 1):
        for e in range(indptr[c], indptr[c + 1]):
            row = u64(indices[u64(e)] + 1)
            slot = u64(offsets[row])
            edges[slot], columns[slot] = e, c
            offsets[row] += 1


@kernel
def _sum_into_rows(
    cursor: Array, indptr: Array, by_row: Any, grad: Array, weights: Any, mean: bool, winners: Any, out: Array
) -> None:
    offsets, edges, columns = by_row
    width = out.shape[2]
    own = grad.shape[2] - width
    while cursor[0] < len(out):
        for row in claim(cursor, len(out), _CHUNK):
            out[row] = 0
            for head in range(grad.shape[1] if own and row < len(grad) else 0):
                add_row(out, _start(out, row, head), grad, _start(grad, row, head), width, 1)
            for slot in range(offsets[row], offsets[row + 1]):
                _prefetch_row(grad, columns, slot)
                e, c = edges[u64(slot)], columns[u64(slot)]
                count = out.dtype.type(indptr[u64(c + 1)] - indptr[u64(c)] if mean else 1)
                for head in range(grad.shape[1]):
                    factor = _weight(weights, e, head) / count
                    if winners is None:
                        add_row(out, _start(out, row, head), grad, _start(grad, c, head) + own, width, factor)
                    else:
                        total, given, won = out[row, min(head, out.shape[1] - 1)], grad[c, head], winners[c, head]
                        for f in range(width):
                            part = factor * given[u64(f)]
                            total[u64(f)] += part if won[u64(f)] == e else out.dtype.type(0)


@kernel
def _dot_along_edges(
    cursor: Array, indptr: Array, indices: Array, x: Array, grad: Array, mean: bool, winners: Any, out: Array
) -> None:
    width = x.shape[2]
    own = grad.shape[2] - width
    while cursor[0] < len(grad):
        for c in claim(cursor, len(grad), _CHUNK):
            first, last = indptr[c], indptr[c + 1]
            if winners is None:
                count = out.dtype.type(last - first if mean else 1)
                for e in range(first, last):
                    _prefetch_row(x, indices, e)
                    for head in range(grad.shape[1]):
                        start = _start(x, indices[u64(e)], head)
                        out[u64(e), head] = dot_rows(grad, _start(grad, c, head) + own, x, start, width) / count
            elif last > first:
                out[first:last] = 0
                for head in range(grad.shape[1]):
                    for f in range(width):
                        e = winners[c, head, f]
                        start = _start(x, indices[e], head) + f
                        out[e, head] += dot_rows(grad, _start(grad, c, head) + f, x, start, 1)


@kernel
def _softmax(cursor: Array, indptr: Array, scores: Array, out: Array) -> None:
    while cursor[0] < len(indptr) - 1:
        for c in claim(cursor, len(indptr) - 1, _CHUNK):
            for head in range(scores.shape[1]):
                most, total = out.dtype.type(-np.inf), 0.0
                for e in range(indptr[c], indptr[c + 1]):
                    most = max(most, scores[u64(e), head])
                for e in range(indptr[c], indptr[c + 1]):
                    out[u64(e), head] = math.exp(scores[u64(e), head] - most)
                    total += out[u64(e), head]
                for e in range(indptr[c], indptr[c + 1]):
                    out[u64(e), head] /= out.dtype.type(total)


@kernel
def _softmax_gradient(cursor: Array, indptr: Array, shares: Array, grad: Array, out: Array) -> None:
    while cursor[0] < len(indptr) - 1:
        for c in claim(cursor, len(indptr) - 1, _CHUNK):
            for head in range(shares.shape[1]):
                total = 0.0
                for e in range(indptr[c], indptr[c + 1]):
                    total += shares[u64(e), head] * grad[u64(e), head]
                for e in range(indptr[c], indptr[c + 1]):
                    out[u64(e), head] = shares[u64(e), head] * (grad[u64(e), head] - total)


def sum_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which rows of ``x`` are summed."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def result_shape(indptr: Tensor, x: Tensor, weights: Tensor | None, with_own: bool = False) -> tuple[int, int, int]:
    """(columns, heads, width), or twice the width ``with_own``."""
    return indptr.shape[0] - 1, x.shape[1] if weights is None else weights.shape[1], x.shape[2] * (1 + with_own)


def sum_rows(indptr: Tensor, indices: Tensor, x: Tensor, weights: Tensor | None, mean: bool, with_own: bool) -> Tensor:
    """Each column's sum or mean of its edges' weighted rows. ``with_own`` puts the column's own row before it."""
    csc = _checked(indptr, indices, x.shape[0])
    out = buffers.empty(result_shape(indptr, x, weights, with_own), sum_dtype(x))
    heap.reuse_blocks_of(2 * out.nbytes)  # the model's next tensors have as many rows
    run_in_parallel(_sum, _work(indices, out), *csc, _array(x), _array(weights), mean, out.numpy())
    return out


def extreme_rows(
    indptr: Tensor, indices: Tensor, x: Tensor, weights: Tensor | None, largest: bool
) -> tuple[Tensor, Tensor]:
    """Each column's maximum or minimum, and for each of its entries the first edge that gave it."""
    csc, shape = _checked(indptr, indices, x.shape[0]), result_shape(indptr, x, weights)
    out, winners = buffers.empty(shape, sum_dtype(x)), buffers.empty(shape, indptr.dtype)
    arguments = _array(x), _array(weights), np.float32(1 if largest else -1), out.numpy(), winners.numpy()
    run_in_parallel(_largest, _work(indices, out), *csc, *arguments)
    return out, winners


def row_gradient(
    indptr: Tensor, indices: Tensor, x: Tensor, weights: Tensor | None, mean: bool, winners: Tensor | None, grad: Tensor
) -> Tensor:
    """The gradient of `sum_rows` for ``x``, or with ``winners`` that of `extreme_rows`."""
    csc, out = _checked(indptr, indices, x.shape[0]), buffers.empty(tuple(x.shape), sum_dtype(x))
    by_row = np.zeros(x.shape[0] + 2, np.int64), *(buffers.empty_array(len(csc[1]), np.int64) for _ in range(2))
    _by_row(*csc, *by_row)
    arguments = by_row, _array(grad), _array(weights), mean, _array(winners), out.numpy()
    run_in_parallel(_sum_into_rows, _work(indices, out), csc[0], *arguments)
    return out


def weight_gradient(
    indptr: Tensor, indices: Tensor, x: Tensor, mean: bool, winners: Tensor | None, grad: Tensor
) -> Tensor:
    """As `row_gradient`, for the weights."""
    csc, out = _checked(indptr, indices, x.shape[0]), buffers.empty((indices.shape[0], grad.shape[1]), sum_dtype(x))
    arguments = _array(x), _array(grad), mean, _array(winners), out.numpy()
    run_in_parallel(_dot_along_edges, _work(indices, grad), *csc, *arguments)
    return out


def softmax(indptr: Tensor, scores: Tensor) -> Tensor:
    """The softmax of (edges, heads) ``scores`` over each column's edges."""
    out = buffers.empty(tuple(scores.shape), scores.dtype)
    run_in_parallel(_softmax, 16 * out.numel(), _checked_offsets(indptr, len(out)), _array(scores), out.numpy())
    return out


def softmax_gradient(indptr: Tensor, shares: Tensor, grad: Tensor) -> Tensor:
    """The gradient for the scores, where `softmax` gave ``shares``."""
    out = buffers.empty(tuple(shares.shape), shares.dtype)
    arguments = _checked_offsets(indptr, len(out)), _array(shares), _array(grad), out.numpy()
    run_in_parallel(_softmax_gradient, 4 * out.numel(), *arguments)
    return out


def edge_columns(indptr: Tensor, num_edges: int) -> Tensor:
    """The column of each edge. Given offsets that fall, torch's operation would write past the end of its result."""
    _checked_offsets(indptr, num_edges)
    return torch.repeat_interleave(indptr.diff().long(), output_size=num_edges)


def _work(indices: Tensor, rows: Tensor) -> int:
    return (indices.shape[0] + rows.shape[0]) * rows.shape[1] * rows.shape[2]


def _array(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    tensor = tensor.detach().resolve_neg().contiguous()
    if tensor.element_size() > 2:
        return tensor.numpy()
    return tensor.view(torch.int16).numpy().view(np.int16 if tensor.dtype == torch.bfloat16 else np.uint16)


@kernel
def _rises(indptr: Array, num_edges: int) -> bool:
    falls = 0
    for c in range(len(indptr) - 1):
        falls += indptr[c] > indptr[c + 1]
    return falls == 0 and indptr[0] == 0 and indptr[-1] == num_edges


@kernel
def _count_outside(indices: Array, num_rows: int) -> int:
    count = 0
    for e in range(len(indices)):
        count += u64(np.int64(indices[e])) >= u64(num_rows)
    return count


def _checked_offsets(indptr: Tensor, num_edges: int) -> Array:
    offsets: Array = _array(indptr)
    if not _rises(offsets, num_edges):
        raise BadValueError(f"indptr must rise from 0 to the number of edges, {num_edges}, but is {indptr}.")
    return offsets


def _checked(indptr: Tensor, indices: Tensor, num_rows: int) -> tuple[Array, Array]:
    rows = _array(indices)
    if _count_outside(rows, num_rows):
        bad = rows[(rows < 0) | (rows >= num_rows)][0]
        raise BadIdError(f"An edge comes from row {bad}, but x has {num_rows} rows. x must be at the layer's rows.")
    return _checked_offsets(indptr, len(rows)), rows
