"""Joining graphs into a batch, and padding it. Every loader of small graphs ends here."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import SizeOverflowError
from gbpipes.core.record import unchecked
from gbpipes.core.types import TypeName
from gbpipes.kernels.cpu.collate import copy_edges, copy_runs, graph_of_rows, lay_out, locate
from gbpipes.kernels.cpu.jit import Array
from gbpipes.packing.graph_batch import GraphBatch, columns_of, per_row, spelled
from gbpipes.packing.graph_columns import EDGE, NODE, NODES, Columns, Key, concatenate, numbered_ends
from gbpipes.packing.graph_padding import Padding

_NO_FILL = np.zeros(16, np.uint8)
_NO_LIMITS = np.zeros(0, np.int64)


class Selection:
    """A batch's graphs as indices into `Columns`, not yet copied, so that they can go straight into a padded batch.

    Args:
        columns: The storage that holds them.
        ids: (graphs,) int64 positions in the columns.
        graph_ids: (graphs,) their indices in the user's set, which become the batch's ``graph_ids``.
    """

    def __init__(self, columns: Columns, ids: Array, graph_ids: Array) -> None:
        self.columns, self.ids, self.graph_ids = columns, ids, graph_ids
        self._runs = locate(columns.table, columns.totals, ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, run: slice) -> Selection:
        return Selection(self.columns, self.ids[run], self.graph_ids[run])

    @property
    def totals(self) -> list[int]:
        """The number of rows along each axis, over all these graphs."""
        return self._runs.totals

    def sizes(self) -> Array:
        """(graphs, axes) row counts."""
        return np.ascontiguousarray(self._runs.counts.T)

    def copied(self) -> Columns:
        """A copy of these graphs alone, as `Columns`."""
        return columns_of(self.collate())

    def collate(self, padding: Padding | None = None) -> GraphBatch:
        """Copy the graphs into a new batch. With ``padding``, which they must fit, padding graphs follow them."""
        columns, totals = self.columns, self.totals
        axes, is_even = tuple(columns.offsets), padding is not None and padding.is_even
        limits, ends = _NO_LIMITS if padding is None else padding.rows, numbered_ends(axes)
        table = lay_out(self._runs, limits, ends, is_even)
        if table is None:
            assert padding is not None
            raise SizeOverflowError(padding.excess("This batch", totals))
        starts, ptrs, rows = list(self._runs.starts), list(table), totals if padding is None else limits.tolist()

        parts: dict[str, dict[TypeName, Any]] = collections.defaultdict(dict)
        for field, column in columns.values.items():
            i = axes.index(field.axis)
            fill = _NO_FILL if padding is None else padding.fill(field, column)
            tensor = parts[field.name][field.owner] = copy_runs(column, starts[i], ptrs[i], rows[i], fill)
            if field.is_index:
                _renumber(tensor, ptrs[i][: len(self) + 1], ptrs[axes.index(NODES)])
        for i, ((level, name), (source, destination)) in enumerate(zip(axes, ends.tolist())):
            if level == NODE:
                parts["batch"][name] = torch.from_numpy(graph_of_rows(ptrs[i]))
                parts["ptr"][name] = torch.from_numpy(ptrs[i])
            elif level == EDGE:
                node_ptrs = ptrs[source], ptrs[destination]
                parts["edge_index"][name] = copy_edges(columns.edges[name], starts[i], ptrs[i], node_ptrs, not is_even)
            if padding is not None:
                mask = np.zeros(rows[i], np.bool_)
                mask[: totals[i]] = True
                parts[f"{level}s_mask"][name] = torch.from_numpy(mask)
        graph_ids = np.empty(rows[-1], np.int64)
        graph_ids[: len(self)], graph_ids[len(self) :] = self.graph_ids, -1

        attributes = {name: spelled(typed) for name, typed in parts.items()}
        batch = unchecked(GraphBatch, _layout=columns.layout, graph_ids=torch.from_numpy(graph_ids), **attributes)
        batch._objects = {key: self._objects(key, padding) for key in columns.objects}
        return batch

    def _objects(self, key: Key, padding: Padding | None) -> list[Any]:
        column = self.columns.objects[key]
        real = [column[i] for i in self.ids.tolist()]
        return real if padding is None else real + [padding.object_for(key, real)] * (padding.rows[-1] - len(real))


def select_all(columns: Columns) -> Selection:
    """Every graph."""
    return Selection(columns, np.arange(len(columns), dtype=np.int64), columns.graph_ids)


def join(parts: Sequence[Selection]) -> Selection:
    """The concatenation of ``parts``. Their graphs are copied only if they come from different columns."""
    if all(part.columns is parts[0].columns for part in parts):
        ids, graph_ids = np.concatenate([p.ids for p in parts]), np.concatenate([p.graph_ids for p in parts])
        return Selection(parts[0].columns, ids, graph_ids)
    return select_all(concatenate([_as_columns(part) for part in parts]))


def _as_columns(part: Selection) -> Columns:
    """`Selection.copied`, but a view if the graphs are consecutive."""
    if not len(part) or (part.ids[1:] - part.ids[:-1] != 1).any():
        return part.copied()
    view = part.columns.part(int(part.ids[0]), int(part.ids[-1]) + 1)
    return dataclasses.replace(view, graph_ids=part.graph_ids)


def _renumber(index: torch.Tensor, real_ptr: Array, node_ptr: Array) -> None:
    """Turn nodes of a graph into rows of the batch. Padding points at the first padding node."""
    real = int(real_ptr[-1])
    index[:real] += per_row(node_ptr[graph_of_rows(real_ptr)], index)
    index[real:] = int(min(node_ptr[len(real_ptr) - 1], node_ptr[-1] - 1))
