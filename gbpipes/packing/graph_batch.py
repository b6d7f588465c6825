"""Several small graphs as one disconnected graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadGraphError, BadTypeError, BadValueError, UnknownNameError, describe
from gbpipes.core.lightning import visible_to_lightning
from gbpipes.core.record import Record, map_record, replace
from gbpipes.core.types import TypeName, as_ids, of_type, to_typed
from gbpipes.kernels.cpu.collate import split_edges
from gbpipes.kernels.cpu.jit import Array
from gbpipes.packing.graph_columns import (
    EDGE,
    GRAPH,
    GRAPHS,
    LEVELS,
    NODE,
    Axis,
    Columns,
    Field,
    Key,
    as_column,
    concatenate,
    counted,
    end_axes,
)
from gbpipes.packing.graph_levels import RESERVED_NAMES, check_levels, settle_level


@visible_to_lightning
class GraphBatch(Record):
    """The disjoint union of some graphs, laid out as in PyG, with each attribute of theirs under its name.

    For typed graphs, whatever belongs to nodes or edges is a dict by type. Real entries come before padding.
    In a stack of packs every tensor has one more leading axis, and indices count within their own pack.

    Attributes that are no tensors, such as names, are lists with an entry for each graph. They stay out of the
    pytree, so that all padded batches have one structure.

    Attributes:
        edge_index: (2, E) int64 rows of the nodes.
        batch: (N,) the graph of each node.
        ptr: (G + 1,) the first node of each graph, and N.
        graph_ids: (G,) each graph's index in its set, or -1 for padding.
        nodes_mask, edges_mask, graphs_mask: After padding, ``True`` where the entry is real.
        batch_size: The number of real graphs.
    """

    __slots__ = ("_objects",)
    _carried = ("_objects",)
    _static = ("_layout",)

    _objects: dict[Key, list[Any]]
    _layout: tuple[Field, ...] = ()
    edge_index: Any = None
    batch: Any = None
    ptr: Any = None
    graph_ids: Any = None
    nodes_mask: Any = None
    edges_mask: Any = None
    graphs_mask: Any = None

    def __init__(self, *_: Any, **__: Any) -> None:
        raise BadTypeError("Take a GraphBatch from a GraphSet: ItemSampler(graph_set, 32), or graph_set.batch([0, 1]).")

    def __getattr__(self, name: str) -> Any:
        if name == "_objects":
            return {}
        found = {owner: column for (owner, key), column in self._objects.items() if key == name}
        if not found and name == "batch_size":
            return self.graph_ids.numel() if self.graphs_mask is None else int(self.graphs_mask.sum())
        if not found:
            raise AttributeError(f"This GraphBatch has no attribute {name!r}.")
        return spelled(found)

    @property
    def num_graphs(self) -> int:
        """G, padding included. Give it to pooling functions as their ``size``."""
        return self.graph_ids.shape[-1]

    @property
    def num_nodes(self) -> int:
        """N, over all types and with padding."""
        return sum(numbers.shape[-1] for numbers in to_typed(self.batch).values())

    @property
    def num_edges(self) -> int:
        """E, over all types and with padding."""
        return sum(edges.shape[-1] for edges in to_typed(self.edge_index).values())

    def declare(self, **levels: str) -> GraphBatch:
        """Say whether attributes that you added belong to each ``"node"``, ``"edge"`` or ``"graph"``.

        Padding and packing otherwise go by the number of rows, and raise if that is ambiguous. Returns this batch.
        """
        for name, level in check_levels(levels).items():
            if name not in vars(self) or name in RESERVED_NAMES:
                raise UnknownNameError(f"This batch has no attribute {name!r} to declare. Set it first.")
            others = [field for field in self._layout if field.name != name]
            self._layout = (*others, *(Field(name, owner, level) for owner in to_typed(getattr(self, name))))
        return self

    def unstack(self) -> list[GraphBatch]:
        """The packs of a stack, as views. A batch without a leading axis is a stack of one."""
        if self.graph_ids.ndim == 1:
            return [self]
        return [self._pack(number) for number in range(self.graph_ids.shape[0])]

    def _pack(self, number: int) -> GraphBatch:
        pack = map_record(self, lambda leaf: leaf[number] if isinstance(leaf, torch.Tensor) else leaf)
        pack._objects = {key: packs[number] for key, packs in self._objects.items()}
        return pack

    def unpad(self) -> GraphBatch:
        """The real graphs alone. A stack becomes one batch."""
        from gbpipes.packing.collate import select_all

        return on_device(select_all(columns_of(self)).collate(), self.graph_ids.device)

    def unbatch(self) -> list[GraphBatch]:
        """Each real graph as a batch of its own."""
        from gbpipes.packing.collate import select_all

        graphs, device = select_all(columns_of(self)), self.graph_ids.device
        return [on_device(graphs[i : i + 1].collate(), device) for i in range(len(graphs))]

    def to_pyg(self) -> Any:
        """A PyG ``Batch`` that shares these tensors, padding and masks included."""
        from gbpipes.packing.pyg_graphs import to_pyg_batch

        return to_pyg_batch(self)

    def _tensors(self) -> Iterator[tuple[Field, torch.Tensor]]:
        """The attributes as they are now: a stage may have added, replaced or removed some."""
        known = {(field.owner, field.name): field for field in self._layout}
        for name, value in vars(self).items():
            for owner, tensor in () if name in RESERVED_NAMES else to_typed(value).items():
                if not isinstance(tensor, torch.Tensor) or tensor.ndim == 0:
                    raise BadTypeError(
                        f"The attribute {name!r} must be a tensor with a row for each node, edge or graph, but is "
                        f"{describe(tensor)}. Add it in a later stage."
                    )
                yield known.get((owner, name)) or self._new_field((owner, name), tensor.shape[0]), tensor

    def _new_field(self, key: Key, length: int) -> Field:
        rows = {(NODE, name): numbers.shape[0] for name, numbers in to_typed(self.batch).items()}
        rows.update({(EDGE, name): edges.shape[1] for name, edges in to_typed(self.edge_index).items()})
        rows[GRAPH, None] = self.num_graphs
        fitting = [level for level in LEVELS if rows.get((level, key[0])) == length]
        if not fitting:
            raise BadValueError(
                f"The attribute {key[1]!r}{of_type(key[0])} has {length} rows, but the batch has "
                f"{', '.join(counted(count, axis) for axis, count in rows.items())}. Add it in a later stage."
            )
        remedy = f"Declare it where you add it, as in batch.declare({key[1]}={fitting[0]!r})."
        return Field(key[1], key[0], settle_level(key, fitting, remedy))


def spelled(values: dict[TypeName, Any]) -> Any:
    """The bare value if untyped, or else the dict, which has the key ``None`` too if the graph shares the name."""
    return values[None] if len(values) == 1 and None in values else values


def on_device(batch: GraphBatch, device: torch.device) -> GraphBatch:
    """A new CPU batch, moved to where its graphs came from."""
    return batch if device.type == "cpu" else batch.to(device)


def stack(packs: Sequence[GraphBatch]) -> GraphBatch:
    """Packs of one shape, on a new leading axis."""
    first = packs[0]
    stacked = replace(first)
    for name, value in vars(first).items():
        if name not in first._static:
            parts = [to_typed(getattr(pack, name)) for pack in packs]
            setattr(stacked, name, spelled({key: torch.stack([p[key] for p in parts]) for key in to_typed(value)}))
    stacked._objects = {key: [pack._objects[key] for pack in packs] for key in first._objects}
    return stacked


def columns_of(batch: GraphBatch) -> Columns:
    """The real graphs of a batch, sharing its memory where possible."""
    if batch.graph_ids.ndim > 1:
        return concatenate([columns_of(pack) for pack in batch.unstack()])
    graph_ids = id_array("graph_ids", batch.graph_ids)
    offsets = {(NODE, name): id_array("ptr", ptr) for name, ptr in to_typed(batch.ptr).items()}
    for ptr in offsets.values():
        if ptr.shape != (len(graph_ids) + 1,) or ptr[0] or (ptr[1:] < ptr[:-1]).any():
            raise BadGraphError(f"ptr must rise from 0 in {len(graph_ids) + 1} entries, but is {ptr}.")
    edges: dict[TypeName, Array] = {}
    orders: dict[Axis, Array | None] = {}
    for name, ends in to_typed(batch.edge_index).items():
        offsets[EDGE, name], edges[name], orders[EDGE, name] = _by_graph(name, id_array("edge_index", ends), offsets)
    offsets[GRAPHS] = np.arange(len(graph_ids) + 1, dtype=np.int64)
    columns = Columns(offsets, edges, {}, batch._objects, graph_ids)
    for field, tensor in batch._tensors():
        axis = field.axis
        if tensor.shape[0] != columns.rows.get(axis):
            raise BadValueError(
                f"The attribute {field.name!r} has {tensor.shape[0]} rows, but the batch has "
                f"{counted(columns.rows.get(axis, 0), axis)}. A stage that adds or removes rows must do so in "
                "every attribute."
            )
        column, order = as_column(tensor), orders.get(axis)
        column = column if order is None else column[torch.from_numpy(order)]
        if field.is_index:
            column = column - per_row(columns.first_nodes(axis), column)
        columns.values[field] = column
    columns.layout = tuple(columns.values)
    return columns if batch.graphs_mask is None else columns.part(0, int((graph_ids >= 0).sum()))


def per_row(numbers: Array, column: torch.Tensor) -> torch.Tensor:
    """A number for each row of ``column``, shaped to be added to it."""
    return torch.from_numpy(numbers).to(column.dtype).view(len(numbers), *[1] * (column.ndim - 1))


def id_array(name: str, ids: torch.Tensor) -> Array:
    """``ids`` as the contiguous int64 array that kernels take."""
    return as_ids(name, ids).cpu().numpy().astype(np.int64, copy=False)


def _by_graph(name: TypeName, ends: Array, offsets: dict[Axis, Array]) -> tuple[Array, Array, Array | None]:
    """Each graph's edges, and the order that brings them together if a stage has mixed them."""
    if ends.ndim != 2 or len(ends) != 2:
        raise BadValueError(f"edge_index{of_type(name)} must have shape (2, E), but has shape {ends.shape}.")
    sources, targets = (offsets[axis] for axis in end_axes(name))
    found, order = split_edges(ends, sources, targets), None
    if found is None:
        order = np.argsort(np.searchsorted(sources, ends[0], "right"), kind="stable")
        found = split_edges(ends.take(order, 1), sources, targets)
    if found is None:
        raise BadGraphError(f"An edge{of_type(name)} of this batch joins two graphs, or a node that does not exist.")
    return *found, order
