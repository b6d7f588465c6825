"""Joining graphs into a batch, and padding it. Every loader of small graphs ends here."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gbpipes._errors import SizeOverflowError
from gbpipes._types import TypeName
from gbpipes.batch.graph_batch import GraphBatch, columns_of, per_row, spelled
from gbpipes.batch.graph_columns import EDGE, GRAPHS, NODE, NODES, Axis, Columns, end_axes
from gbpipes.kernels.cpu.collate import Runs, copy_edges, copy_runs, graph_of_rows, locate, share_out
from gbpipes.kernels.cpu.jit import Array
from gbpipes.shapes.graph_padding import Padding

_NO_FILL = np.zeros(16, np.uint8)


def collate(
    columns: Columns, ids: Array | None = None, padding: Padding | None = None, graph_ids: Array | None = None
) -> GraphBatch:
    """Copy the graphs at ``ids``, or all, into a new batch.

    With ``padding``, which they must fit, padding graphs follow them. ``graph_ids`` replace the columns' own.
    """
    ids = np.arange(len(columns)) if ids is None else ids
    slots = len(ids) if padding is None else padding.limits[GRAPHS]
    runs = {axis: locate(offsets, columns.rows[axis], ids, slots) for axis, offsets in columns.offsets.items()}
    rows = {axis: run.real for axis, run in runs.items()} if padding is None else padding.limits
    if padding is not None:
        _place_padding(runs, padding)

    parts: dict[str, dict[TypeName, Any]] = {}
    for field, column in columns.values.items():
        axis = field.axis
        fill = _NO_FILL if padding is None else padding.fill(field, column.dtype)
        tensor = parts.setdefault(field.name, {})[field.owner] = copy_runs(column, runs[axis], rows[axis], fill)
        if field.is_index:
            _renumber(tensor, runs[axis], runs[NODES])
    for (level, name), run in runs.items():
        if level == NODE:
            parts.setdefault("batch", {})[name] = torch.from_numpy(graph_of_rows(run.ptr))
            parts.setdefault("ptr", {})[name] = torch.from_numpy(run.ptr)
        elif level == EDGE:
            source, destination = end_axes(name)
            spread = padding is not None and not padding.is_even
            edges = copy_edges(columns.edges[name], run, (runs[source].ptr, runs[destination].ptr), spread)
            parts.setdefault("edge_index", {})[name] = edges
        if padding is not None:
            mask = np.zeros(rows[level, name], np.bool_)
            mask[: run.real] = True
            parts.setdefault(f"{level}s_mask", {})[name] = torch.from_numpy(mask)
    numbers = np.empty(slots, np.int64)
    numbers[: len(ids)] = columns.graph_ids[ids] if graph_ids is None else graph_ids
    numbers[len(ids) :] = -1

    batch = GraphBatch._of(_layout=columns.layout, graph_ids=torch.from_numpy(numbers))
    vars(batch).update({name: spelled(typed) for name, typed in parts.items()})
    batch._objects = {}
    for key, objects in columns.objects.items():
        real = [objects[i] for i in ids.tolist()]
        batch._objects[key] = real if padding is None else real + [padding.object_for(key, real)] * (slots - len(ids))
    return batch


def select(columns: Columns, ids: Array, graph_ids: Array | None = None) -> Columns:
    """A copy of the graphs at ``ids``."""
    return columns_of(collate(columns, ids, graph_ids=graph_ids))


def _place_padding(runs: dict[Axis, Runs], padding: Padding) -> None:
    """Give the spare nodes and edges to the padding graphs.

    By default the last graph gets them all. Then ``batch`` always ends in G - 1, so pooling yields G rows even
    without being told, and ``ptr[:-1]`` holds valid rows.
    """
    spare = {axis: padding.limits[axis] - run.real for axis, run in runs.items()}
    real, slots = runs[GRAPHS].real, padding.limits[GRAPHS]
    for axis, run in runs.items():
        holders = spare[GRAPHS] if padding.is_even else min(spare[GRAPHS], 1)
        if axis[0] == EDGE:  # only a graph with nodes can hold edges
            holders = min(holders, *(spare[end] for end in end_axes(axis[1])))
        if spare[axis] < 0 or spare[GRAPHS] < 0 or (spare[axis] and holders <= 0):
            raise SizeOverflowError(padding.excess("This batch", [run.real for run in runs.values()]))
        share_out(run.ptr, real, spare[axis], real if padding.is_even else slots - 1, holders)


def _renumber(index: torch.Tensor, rows: Runs, nodes: Runs) -> None:
    """Turn nodes of a graph into rows of the batch. Padding points at the first padding node."""
    graphs = graph_of_rows(rows.ptr[: len(rows.starts) + 1])
    index[: rows.real] += per_row(nodes.ptr[graphs], index)
    index[rows.real :] = min(nodes.real, int(nodes.ptr[-1]) - 1)
