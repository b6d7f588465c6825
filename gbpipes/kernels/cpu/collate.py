"""Joining small graphs that are stored in columns, with room left over for padding."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from gbpipes._errors import BadGraphError
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.intrinsics import copy_bytes, prefetch, prefetch_address
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u32, u64
from gbpipes.kernels.cpu.random import random_below, random_unit, random_word
from gbpipes.kernels.rules import bad_id

_DAMAGED = "The arrays changed after they were validated, or their file is damaged: build or load the set again."


class Runs(NamedTuple):
    """Where each graph's rows are in a column, and where they go in a batch."""

    starts: Array
    """(R,) the first row of each real graph in the column."""
    ptr: Array
    """(G + 1,) the first row of each graph in the batch. Padding graphs follow the real ones."""
    real: int
    """The number of real rows."""


@kernel
def _locate(offsets: Array, rows: int, ids: Array, starts: Array, ptr: Array) -> int:
    ptr[0] = 0
    for i in range(len(ids)):
        if u64(ids[i]) >= u64(len(offsets) - 1):
            return i
        first, end = offsets[ids[i]], offsets[ids[i] + 1]
        if not 0 <= first <= end <= rows:
            return i
        starts[i] = first
        ptr[i + 1] = ptr[i] + end - first
    return -1


def locate(offsets: Array, rows: int, ids: Array, slots: int) -> Runs:
    """The runs of graphs ``ids`` in a column of ``rows`` rows. `share_out` completes ``ptr`` up to ``slots``."""
    count = len(ids)
    starts, ptr = np.empty(count, np.int64), np.empty(max(slots, count) + 1, np.int64)
    bad = _locate(offsets, rows, ids, starts, ptr)
    if bad >= 0:
        if not 0 <= ids[bad] < len(offsets) - 1:
            raise bad_id("Graph", int(ids[bad]), len(offsets) - 1)
        raise BadGraphError(f"The offsets of graph {ids[bad]} decrease or run past its arrays. {_DAMAGED}")
    return Runs(starts, ptr, int(ptr[count]))


@kernel
def share_out(ptr: Array, real: int, spare: int, first: int, holders: int) -> None:
    """Split ``spare`` rows evenly over ``holders`` graphs from ``first`` on. Other padding graphs are empty."""
    for graph in range(real, len(ptr) - 1):
        place = graph - first
        ptr[graph + 1] = ptr[graph]
        if 0 <= place < holders:
            ptr[graph + 1] += spare // holders + (place < spare % holders)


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


def copy_runs(column: torch.Tensor, runs: Runs, rows: int, fill: Array) -> torch.Tensor:
    """The runs of a contiguous column, then padding up to ``rows``. ``fill`` holds the bytes of one pad value."""
    row_shape = column.shape[1:]
    if column.requires_grad:
        counts = np.diff(runs.ptr[: len(runs.starts) + 1])
        index = np.repeat(runs.starts - runs.ptr[: len(counts)], counts) + np.arange(runs.real)
        padding = torch.from_numpy(fill).view(column.dtype)[0].expand(rows - runs.real, *row_shape)
        return torch.cat([column[torch.from_numpy(index)], padding])
    out = buffers.empty((rows, *row_shape), column.dtype)
    width = math.prod(row_shape) * column.element_size()
    _copy_runs(column.data_ptr(), width, runs.starts, runs.ptr, out.data_ptr(), rows, fill)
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


def copy_edges(local: Array, runs: Runs, node_ptrs: tuple[Array, Array], spread: bool) -> torch.Tensor:
    """The (2, E) edges of a batch, from int32 ends that count within their graphs.

    Padding edges stay inside their graph: ``spread`` over its nodes, or else all on the first.
    """
    count = int(runs.ptr[-1])
    out = buffers.empty_array(2 * count, np.int64).reshape(2, count)
    for end in (0, 1):
        bad = _copy_ends(local[end], runs.starts, runs.ptr, node_ptrs[end], spread, out[end])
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
