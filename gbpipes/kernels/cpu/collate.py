"""Joining small graphs that are stored in columns, with room left over for padding."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from gbpipes.core.errors import BadGraphError
from gbpipes.core.types import unwrapped
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.intrinsics import copy_bytes, prefetch, prefetch_address
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u32, u64
from gbpipes.kernels.cpu.random import random_below, random_unit, random_word
from gbpipes.kernels.rules import bad_id

_DAMAGED = "The arrays changed after they were validated, or their file is damaged: build or load the set again."


@kernel
def _locate(offsets: Array, rows: Array, ids: Array, starts: Array, counts: Array, totals: Array) -> int:
    for axis in range(len(offsets)):
        total = 0
        for i in range(len(ids)):
            if u64(ids[i]) >= u64(offsets.shape[1] - 1):
                return i
            first, end = offsets[axis, u64(ids[i])], offsets[axis, u64(ids[i] + 1)]
            if not 0 <= first <= end <= rows[axis]:
                return i
            starts[axis, i], counts[axis, i] = first, end - first
            total += end - first
        totals[axis] = total
    return -1


class Runs(NamedTuple):
    """Where some graphs are in their columns, along each axis."""

    starts: Array
    """(axes, graphs) first rows."""
    counts: Array
    """(axes, graphs) numbers of rows."""
    totals: list[int]


def locate(offsets: Array, rows: Array, ids: Array) -> Runs:
    """Find graphs ``ids`` by the (axes, all graphs + 1) ``offsets`` of columns that have so many ``rows``."""
    shape, totals = (len(offsets), len(ids)), np.empty(len(offsets), np.int64)
    starts, counts = np.empty(shape, np.int64), np.empty(shape, np.int64)
    bad = _locate(offsets, rows, ids, starts, counts, totals)
    if bad >= 0:
        if not 0 <= ids[bad] < offsets.shape[1] - 1:
            raise bad_id("Graph", int(ids[bad]), offsets.shape[1] - 1)
        raise BadGraphError(f"The offsets of graph {ids[bad]} decrease or run past its arrays. {_DAMAGED}")
    return Runs(starts, counts, totals.tolist())


@kernel
def _lay_out(counts: Array, limits: Array, ends: Array, is_even: bool, ptr: Array) -> bool:
    real, slots = counts.shape[1], ptr.shape[1] - 1
    for axis in range(len(ptr)):
        ptr[axis, 0] = 0
        for graph in range(real):
            ptr[axis, graph + 1] = ptr[axis, graph] + counts[axis, graph]
    for axis in range(len(limits)):
        spare, holders = limits[axis] - ptr[axis, real], slots - real if is_even else min(slots - real, 1)
        for end in ends[axis]:  # only a graph with nodes can hold edges
            holders = holders if end < 0 else min(holders, limits[end] - ptr[end, real])
        if spare < 0 or (spare > 0 and holders <= 0):
            return False
        for graph in range(real, slots):
            place = graph - (real if is_even else slots - 1)
            share = spare // holders + (place < spare % holders) if 0 <= place < holders else 0
            ptr[axis, graph + 1] = ptr[axis, graph] + share
    return True


def lay_out(runs: Runs, limits: Array, ends: Array, is_even: bool) -> Array | None:
    """(axes, G + 1) each graph's first row in a batch, or ``None`` if the graphs do not fit.

    Args:
        runs: The real graphs, which come first.
        limits: The rows along each axis, of which the last is G. Empty for no padding.
        ends: (axes, 2) for an axis of edges, the axes of its sources and destinations, and else -1.
        is_even: Split spare rows evenly over the padding graphs. Otherwise the last graph gets them all: then
            ``batch`` always ends in G - 1, so pooling yields G rows unasked, and ``ptr[:-1]`` holds valid rows.
    """
    axes, real = runs.counts.shape
    ptr = np.empty((axes, 1 + (max(real, limits[-1]) if len(limits) else real)), np.int64)
    return ptr if _lay_out(runs.counts, limits, ends, is_even, ptr) else None


@kernel
def _copy_runs(column: int, width: int, starts: Array, ptr: Array, out: int, rows: int, fill: Array) -> None:
    count, first = len(starts), 0
    for i in range(count):
        if i + 1 < count and starts[i + 1] == starts[i] + ptr[i + 1] - ptr[i]:
            continue  # neighbours in the column are copied as one
        if i + 2 < count:
            coming = column + starts[i + 2] * width
            for line in range(0, min((ptr[i + 3] - ptr[i + 2]) * width, 2048), 64):
                prefetch_address(coming + line)
        copy_bytes(out + ptr[first] * width, column + starts[first] * width, (ptr[i + 1] - ptr[first]) * width)
        first = i + 1
    tail, size = out + ptr[count] * width, (rows - ptr[count]) * width
    if size > 0:
        done = len(fill)
        copy_bytes(tail, np.int64(fill.ctypes.data), done)
        while done < size:
            step = min(done, size - done)
            copy_bytes(tail + done, tail, step)
            done += step


def copy_runs(column: torch.Tensor, starts: Array, ptr: Array, rows: int, fill: Array) -> torch.Tensor:
    """Runs of a contiguous column, then padding up to ``rows``. ``fill`` has the bytes of an element or row."""
    column = column if type(column) is torch.Tensor else unwrapped("An attribute", column)
    row_shape, dtype = column.shape[1:], column.dtype
    if column.requires_grad:
        real = ptr[: len(starts) + 1]
        index = np.repeat(starts - real[:-1], np.diff(real)) + np.arange(real[-1], dtype=np.int64)
        row = torch.from_numpy(np.resize(fill, row_shape.numel() * dtype.itemsize or len(fill))).view(dtype)
        padding = row[: row_shape.numel()].view(row_shape).expand(rows - len(index), *row_shape)
        return torch.cat([column[torch.from_numpy(index)], padding])
    length, numpy_dtype = row_shape.numel(), buffers.NUMPY_DTYPES.get(dtype)
    if numpy_dtype is None:
        out = buffers.empty((rows, *row_shape), dtype)
    else:  # NumPy shapes an array in a fraction of torch's time
        out = torch.from_numpy(buffers.empty_array(rows * length, numpy_dtype).reshape(rows, *row_shape))
    _copy_runs(column.data_ptr(), length * dtype.itemsize, starts, ptr, out.data_ptr(), rows, fill)
    return out


@helper
def _shift(local: Array, first: int, count: int, out: Array) -> bool:
    largest = u32(0)
    for k in range(len(out)):
        largest = max(largest, u32(local[k]))
        out[k] = local[k] + first
    return len(out) == 0 or largest < count


@kernel
def _copy_ends(local: Array, starts: Array, ptr: Array, node_ptr: Array, spread: bool, out: Array) -> int:
    real = len(starts)
    for graph in range(real):
        if graph + 4 < real:
            for line in range(0, min(ptr[graph + 5] - ptr[graph + 4], 256), 16):
                prefetch(local, starts[graph + 4] + line)
        first, end = ptr[graph], ptr[graph + 1]
        run = local[starts[graph] : starts[graph] + end - first]
        if not _shift(run, node_ptr[graph], node_ptr[graph + 1] - node_ptr[graph], out[first:end]):
            return graph
    for graph in range(real, len(ptr) - 1):
        node = node_ptr[graph]
        for k in range(ptr[graph], ptr[graph + 1]):
            out[u64(k)] = node
            node = node + 1 if spread and node + 1 < node_ptr[graph + 1] else node_ptr[graph]
    return -1


def copy_edges(local: Array, starts: Array, ptr: Array, node_ptrs: tuple[Array, Array], spread: bool) -> torch.Tensor:
    """The (2, E) edges of a batch, from int32 ends that count within their graphs.

    Padding edges stay inside their graph: ``spread`` over its nodes, or else all on the first.
    """
    count = int(ptr[-1])
    out = buffers.empty_array(2 * count, np.int64).reshape(2, count)
    for end in (0, 1):
        bad = _copy_ends(local[end], starts, ptr, node_ptrs[end], spread, out[end])
        if bad >= 0:
            raise BadGraphError(f"An edge of the batch's graph {bad} has an end outside that graph. {_DAMAGED}")
    return torch.from_numpy(out)


@kernel
def _number_rows(ptr: Array, out: Array) -> None:
    for graph in range(len(ptr) - 1):
        for row in range(ptr[graph], ptr[graph + 1]):
            out[u64(row)] = graph


def graph_of_rows(ptr: Array) -> Array:
    """For each row, the graph that it belongs to. ``ptr`` starts at 0 and never decreases."""
    out = buffers.empty_array(int(ptr[-1]), np.int64)
    _number_rows(ptr, out)
    return out


@kernel
def _split_edges(edges: Array, source_ptr: Array, target_ptr: Array, offsets: Array, local: Array) -> bool:
    count, edge = edges.shape[1], u64(0)
    offsets[0] = 0
    for graph in range(len(offsets) - 1):
        first_source, sources = source_ptr[graph], u64(source_ptr[graph + 1] - source_ptr[graph])
        first_target, targets = target_ptr[graph], u64(target_ptr[graph + 1] - target_ptr[graph])
        while edge < u64(count):
            source, target = edges[0, edge] - first_source, edges[1, edge] - first_target
            if u64(source) >= sources or u64(target) >= targets:
                break
            local[0, edge], local[1, edge] = source, target
            edge += u64(1)
        offsets[graph + 1] = edge
    return edge == u64(count)


def split_edges(edges: Array, source_ptr: Array, target_ptr: Array) -> tuple[Array, Array] | None:
    """The inverse of `copy_edges`: offsets and local ends, or ``None`` unless the edges come graph by graph."""
    if edges.ndim != 2 or len(edges) != 2 or source_ptr.shape != target_ptr.shape or not len(source_ptr):
        return None
    offsets = np.empty(len(source_ptr), np.int64)
    local = buffers.empty_array(edges.size, np.int32).reshape(edges.shape)
    return (offsets, local) if _split_edges(edges, source_ptr, target_ptr, offsets, local) else None


@kernel
def redraw(values: Array, real: Array, vocabulary: Array, probability: float, key: int) -> None:
    """Replace each entry of the ``real`` rows, with that probability, by a draw from its column's vocabulary."""
    whether, what = random_word(key, 0), random_word(key, 1)
    entry = 0
    for row in range(len(values)):
        if real[row]:
            for column in range(len(vocabulary)):
                if random_unit(whether, entry) < probability:
                    values[row, column] = random_below(what, entry, vocabulary[column])
                entry += 1
