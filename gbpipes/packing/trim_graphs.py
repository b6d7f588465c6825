"""Cutting graphs down to a size."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from gbpipes.core.errors import SizeOverflowError
from gbpipes.kernels.cpu.collate import graph_of_rows
from gbpipes.kernels.cpu.jit import Array
from gbpipes.packing.graph_batch import per_row
from gbpipes.packing.graph_columns import EDGE, NODE, NODES, Axis, Columns, counted, end_axes, offsets_of

_KEEP = -1  # the rank of the row that keeps a graph from being empty


def trim(columns: Columns, most: Mapping[Axis, int], at_random: bool = False) -> Columns:
    """The same graphs with at most so many rows along the axes in ``most``. The rest keep their order.

    Nodes go first and take their edges along. A graph keeps a node of each type, its seeds, and the nodes that an
    index attribute names. Otherwise the last nodes of the largest graphs go, and the edges that reach the latest
    nodes: in a sampled subgraph, the outermost. ``at_random`` draws from torch's global generator instead, and
    also leaves each graph an edge if it can.
    """
    for axis in [axis for axis in columns.offsets if axis in most]:
        if columns.rows[axis] > most[axis]:
            ranks = _random_ranks(columns.offsets[axis]) if at_random else _ranks(columns, axis)
            stays = _staying_nodes(columns, axis, ranks == _KEEP) if axis[0] == NODE else ranks == _KEEP
            ranks[stays], needed = _KEEP - 1, int(stays.sum())
            if needed > most[axis]:
                raise SizeOverflowError(
                    f"Trimming cannot reach {counted(most[axis], axis)}, because the {len(columns)} graphs must keep "
                    f"{needed}. Raise the fixed sizes."
                )
            keep = np.zeros(len(ranks), np.bool_)
            keep[np.argsort(ranks, kind="stable")[: most[axis]]] = True
            columns = _without_nodes(columns, axis, keep) if axis[0] == NODE else _kept(columns, axis, keep)
    return columns


def _ranks(columns: Columns, axis: Axis) -> Array:
    if axis[0] == EDGE:
        return columns.edges[axis[1]].max(0)
    return np.arange(columns.rows[axis], dtype=np.int64) - columns.first_nodes(axis, axis) + _KEEP


def _random_ranks(offsets: Array) -> Array:
    ranks = torch.randperm(int(offsets[-1]), device="cpu").numpy()
    counts = np.diff(offsets)
    shares = torch.rand(len(counts), dtype=torch.float64, device="cpu").numpy()
    chosen = offsets[:-1] + (shares * counts).astype(np.int64)
    ranks[chosen[counts > 0]] = _KEEP
    return ranks


def _staying_nodes(columns: Columns, axis: Axis, one_each: Array) -> Array:
    """A mask of the seeds and the nodes that an index names, and of ``one_each`` in the graphs that have neither."""
    needed = np.zeros(columns.rows[axis], np.bool_)
    for field, column in columns.values.items():
        if field.is_index:
            needed[(column + per_row(columns.first_nodes(field.axis), column)).numpy()] = True
        elif field.name == "is_seed" and field.axis == axis:
            needed[column.nonzero()[:, 0].numpy()] = True
    graphs = graph_of_rows(columns.offsets[axis])
    return needed | (one_each & ~np.isin(graphs, graphs[needed]))


def _without_nodes(columns: Columns, axis: Axis, keep: Array) -> Columns:
    before = offsets_of(keep)
    renumbered = before[:-1] - before[columns.first_nodes(axis, axis)]
    edges, values, whole = dict(columns.edges), dict(columns.values), {}
    for name, ends in columns.edges.items():
        edges[name], whole[name] = ends.copy(), np.ones(ends.shape[1], np.bool_)
        for end in [end for end, end_axis in enumerate(end_axes(name)) if end_axis == axis]:
            nodes = ends[end] + columns.first_nodes((EDGE, name), axis)
            edges[name][end] = renumbered[nodes]
            whole[name] &= keep[nodes]
    for field, column in columns.values.items():
        if field.is_index and axis == NODES:
            nodes = (column + per_row(columns.first_nodes(field.axis), column)).numpy()
            values[field] = torch.from_numpy(renumbered[nodes]).to(column.dtype)
    columns = _kept(Columns(columns.offsets, edges, values, columns.objects, columns.graph_ids), axis, keep)
    for name in edges:
        columns = _kept(columns, (EDGE, name), whole[name])
    return columns


def _kept(columns: Columns, axis: Axis, keep: Array) -> Columns:
    counts = np.bincount(graph_of_rows(columns.offsets[axis])[keep], minlength=len(columns))
    mask = torch.from_numpy(keep)
    return Columns(
        {**columns.offsets, axis: offsets_of(counts)},
        {name: ends.compress(keep, 1) if (EDGE, name) == axis else ends for name, ends in columns.edges.items()},
        {field: column[mask] if field.axis == axis else column for field, column in columns.values.items()},
        columns.objects,
        columns.graph_ids,
    )
