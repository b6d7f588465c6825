"""Many small graphs in columns: the one form in which they are stored, padded, trimmed and packed.

A *column* here is one attribute of all graphs, concatenated along dimension 0, as in PyG's ``InMemoryDataset``. Its
*level* says whether it has a row for each node, each edge or each graph.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from gbpipes.core.errors import BadGraphError, BadValueError
from gbpipes.core.types import TypeName, as_tensor, ends_of, of_type
from gbpipes.kernels.cpu.collate import graph_of_rows
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.mapping import view_of_array

NODE, EDGE, GRAPH = LEVELS = ("node", "edge", "graph")

Axis: TypeAlias = tuple[str, TypeName]
"""What a column has a row for: a level and a type."""
Key: TypeAlias = tuple[TypeName, str]
"""An attribute's type and name."""

GRAPHS: Axis = (GRAPH, None)
NODES: Axis = (NODE, None)


class Field(NamedTuple):
    """A tensor attribute: its name, the node or edge type that owns it (or ``None``), and its level."""

    name: str
    owner: TypeName
    level: str
    is_block: bool = False
    """A graph-level attribute with k > 1 rows for each graph, stored as (graphs, k, ...)."""
    is_index: bool = False
    """The values are node numbers, which batching offsets as it does ``edge_index``."""

    @property
    def axis(self) -> Axis:
        return GRAPHS if self.level == GRAPH else (self.level, self.owner)


@dataclasses.dataclass
class Columns:
    """Concatenated graphs, on the CPU. Edges and index attributes count nodes within their own graph.

    Attributes:
        offsets: For node types, then edge types, then `GRAPHS`: each graph's first row, and the number of rows.
        edges: (2, E) int32 for each edge type.
        values: The tensor attributes, each contiguous.
        objects: Attributes that are no tensors, with an entry for each graph.
        graph_ids: (graphs,) int64.
        table: ``offsets`` as one array.
        rows, totals: The number of rows along each axis, as a dict and as an array.
    """

    offsets: dict[Axis, Array]
    edges: dict[TypeName, Array]
    values: dict[Field, torch.Tensor]
    objects: dict[Key, list[Any]]
    graph_ids: Array

    def __post_init__(self) -> None:
        self.table = np.array([*self.offsets.values()], np.int64)
        self.offsets, self.totals = dict(zip(self.offsets, self.table)), self.table[:, -1].copy()
        self.rows: dict[Axis, int] = dict(zip(self.offsets, self.totals.tolist()))
        self.layout = tuple(self.values)

    def __len__(self) -> int:
        return len(self.graph_ids)

    def __getstate__(self) -> dict[str, Any]:
        """Edges travel as tensors, since those of a mapped file reach another process as its path."""
        return {**vars(self), "edges": {name: view_of_array(ends) for name, ends in self.edges.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.edges = {name: ends.numpy() if torch.is_tensor(ends) else ends for name, ends in state["edges"].items()}

    def sizes(self) -> Array:
        """(graphs, axes) row counts."""
        return np.ascontiguousarray(np.diff(self.table).T)

    def part(self, start: int, stop: int) -> Columns:
        """A view of consecutive graphs."""
        if start == 0 and stop == len(self):
            return self
        rows = {axis: slice(int(offsets[start]), int(offsets[stop])) for axis, offsets in self.offsets.items()}
        return Columns(
            {axis: offsets[start : stop + 1] - offsets[start] for axis, offsets in self.offsets.items()},
            {name: np.ascontiguousarray(edges[:, rows[EDGE, name]]) for name, edges in self.edges.items()},
            {field: column[rows[field.axis]] for field, column in self.values.items()},
            {key: column[start:stop] for key, column in self.objects.items()},
            self.graph_ids[start:stop],
        )

    def first_nodes(self, axis: Axis, node_axis: Axis = NODES) -> Array:
        """For each row of ``axis``, the first node of its graph."""
        return self.offsets[node_axis][graph_of_rows(self.offsets[axis])]


def concatenate(parts: Sequence[Columns]) -> Columns:
    """The graphs of all ``parts``, which must have the same types and attributes."""
    first = parts[0]
    if len(parts) == 1:
        return first
    for part in parts[1:]:
        check_alike(first, part)
    offsets = {axis: offsets_of(np.concatenate([np.diff(p.offsets[axis]) for p in parts])) for axis in first.offsets}
    return Columns(
        offsets,
        {name: np.concatenate([part.edges[name] for part in parts], 1) for name in first.edges},
        {field: torch.cat([part.values[field] for part in parts]) for field in first.values},
        {key: [*itertools.chain.from_iterable(part.objects[key] for part in parts)] for key in first.objects},
        np.concatenate([part.graph_ids for part in parts]),
    )


def check_alike(first: Columns, other: Columns) -> None:
    """Raise unless the two could share a batch."""

    def traits(columns: Columns) -> list[Any]:
        tensors = [(field, tuple(column.shape[1:]), column.dtype) for field, column in columns.values.items()]
        return [[*columns.offsets], {*tensors, *columns.objects}]

    (axes, attributes), (other_axes, other_attributes) = traits(first), traits(other)
    if axes != other_axes or attributes != other_attributes:
        difference = sorted(map(str, attributes ^ other_attributes)) or [axes, other_axes]
        raise BadValueError(
            f"Graphs that are packed together need the same types and attributes, but these differ in {difference}."
        )


def offsets_of(counts: Iterable[int] | Array) -> Array:
    """The cumulative sums of ``counts``, after a leading 0, like PyG's ``ptr``."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(np.asarray(counts, np.int64))])


@functools.cache
def numbered_ends(axes: tuple[Axis, ...]) -> Array:
    """For each axis of edges, the positions of its `end_axes`, and for any other -1."""
    ends = [[*map(axes.index, end_axes(name))] if level == EDGE else [-1, -1] for level, name in axes]
    return np.array(ends, np.int64)


def end_axes(edge_type: TypeName) -> tuple[Axis, Axis]:
    """The axes of an edge type's sources and destinations."""
    source, destination = ends_of(edge_type)
    return (NODE, source), (NODE, destination)


def counted(count: int, axis: Axis) -> str:
    """Words for a number of rows, such as ``3 nodes of type 'atom'``."""
    return f"{count} {axis[0]}{'' if count == 1 else 's'}{of_type(axis[1])}"


def local_edges(edge_type: TypeName, ends: Array, offsets: dict[Axis, Array], is_local: bool = True) -> Array:
    """Check that each of the (2, E) edges stays within its graph, and count its ends within that graph."""
    graphs = graph_of_rows(offsets[EDGE, edge_type])
    local = np.empty(ends.shape, np.int32)
    for end, axis in enumerate(end_axes(edge_type)):
        nodes = ends[end] if is_local else ends[end] - offsets[axis][graphs]
        counts = np.diff(offsets[axis])
        outside = (nodes < 0) | (nodes >= np.minimum(counts, 2**31 - 1)[graphs])
        if outside.any():
            edge = int(outside.argmax())
            graph = graphs[edge]
            first = 0 if is_local else offsets[axis][graph]
            raise BadGraphError(
                f"Graph {graph} has {counted(counts[graph], axis)}, numbered from {first}, but one of its edges"
                f"{of_type(edge_type)} has the end {ends[end, edge]}. Check the node counts, and whether edges "
                "count nodes within each graph or across all."
            )
        local[end] = nodes
    return local


def as_column(tensor: torch.Tensor) -> torch.Tensor:
    """``tensor`` as plain consecutive bytes on the CPU."""
    return as_tensor("An attribute of the graphs", tensor).cpu().resolve_conj().resolve_neg().contiguous()
