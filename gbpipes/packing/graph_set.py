"""A dataset of many small graphs."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, overload

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, check_int, describe
from gbpipes.core.types import as_id_vector, as_tensor
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.rules import bad_id
from gbpipes.packing.collate import Selection
from gbpipes.packing.graph_batch import GraphBatch, spelled
from gbpipes.packing.graph_columns import EDGE, NODE, Axis, Columns, counted


class GraphSet:
    """Small graphs with the same attributes, stored in columns so that a batch is a few copies of memory.

    Build one with `from_pyg`, `from_dgl`, `from_arrays`, `load` or `read_tu`. Whether an attribute belongs to
    nodes, edges or graphs is settled then, over the whole set. ``graph_set[i]`` is a `GraphBatch` of one graph.
    A slice, indices or a boolean mask give a set that shares these columns, and numbers its graphs from 0.

    >>> graphs = GraphSet.from_arrays([2, 3], [1, 2], [[0, 0, 1], [1, 1, 2]], y=[0.5, 1.5])
    >>> batch = graphs.batch([1, 0])
    >>> batch.edge_index.tolist(), batch.ptr.tolist(), batch.y.tolist()
    ([[0, 1, 3], [1, 2, 4]], [0, 3, 5], [1.5, 0.5])
    """

    _seekable = True

    def __init__(self, columns: Columns) -> None:
        if not isinstance(columns, Columns):
            raise BadTypeError(
                f"GraphSet cannot be built from {describe(columns)} directly. Use GraphSet.from_pyg, from_dgl or "
                "from_arrays."
            )
        self._columns = columns
        self._chosen: Array | None = None

    @staticmethod
    def from_arrays(
        num_nodes: Any,
        num_edges: Any = None,
        edge_index: Any = None,
        *,
        local_ids: bool = True,
        node_attributes: Mapping[str, Any] | None = None,
        edge_attributes: Mapping[str, Any] | None = None,
        graph_attributes: Mapping[str, Any] | None = None,
        **attributes: Any,
    ) -> GraphSet:
        """Build from arrays that hold the graphs end to end. Contiguous attributes are shared, not copied.

        For typed graphs, whatever belongs to nodes or edges is a dict by type.

        Args:
            num_nodes, num_edges: A count for each graph.
            edge_index: (2, E) sources and destinations.
            local_ids: Edges count nodes within their own graph. If ``False``, they count across the set.
            node_attributes, edge_attributes, graph_attributes: Arrays by name. A graph attribute may also be a
                list of strings or other objects.
            attributes: More arrays, each of which belongs to whatever it has a row for.
        """
        from gbpipes.packing.graph_arrays import columns_from_arrays

        declared = {"node": node_attributes, "edge": edge_attributes, "graph": graph_attributes, None: attributes}
        return GraphSet(columns_from_arrays(num_nodes, num_edges, edge_index, local_ids, declared))

    @staticmethod
    def from_pyg(
        graphs: Iterable[Any], *, levels: Mapping[Any, str] | None = None, exclude_keys: Iterable[str] | None = None
    ) -> GraphSet:
        """Copy a PyG dataset, or any iterable of ``Data`` or ``HeteroData``. A dataset's transform is applied once.

        Args:
            graphs: The graphs.
            levels: ``"node"``, ``"edge"`` or ``"graph"``, by name or by ``(type, name)``. It is needed only where
                the number of rows does not tell.
            exclude_keys: Attributes to leave out.
        """
        from gbpipes.packing.pyg_graphs import columns_from_pyg

        return GraphSet(columns_from_pyg(graphs, levels, exclude_keys))

    @staticmethod
    def from_dgl(graphs: Iterable[Any], labels: Any = None) -> GraphSet:
        """Copy DGL graphs, or ``(graph, label)`` pairs as DGL's datasets yield them.

        Labels become ``y``; a dict of them keeps its names. If an untyped graph has one name in both ``ndata``
        and ``edata``, the edges' gains the prefix ``edge_``.
        """
        from gbpipes.packing.dgl_graphs import columns_from_dgl

        return GraphSet(columns_from_dgl(graphs, labels))

    @staticmethod
    def load(folder: str | os.PathLike[str], *, mmap: bool = True, verify: bool = False) -> GraphSet:
        """Open what `save` wrote. Headers and lengths are always checked, and checksums if ``verify``."""
        from gbpipes.packing.graph_set_folder import load_columns

        return GraphSet(load_columns(folder, mmap, verify))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the set to a folder of arrays. A failure leaves what was there before."""
        from gbpipes.packing.graph_set_folder import save_columns

        save_columns(self._columns, self._chosen, folder)

    def __len__(self) -> int:
        return len(self._columns if self._chosen is None else self._chosen)

    @property
    def num_nodes(self) -> Any:
        """The number of nodes in each graph; a dict by type if typed."""
        return self._counts(NODE)

    @property
    def num_edges(self) -> Any:
        """The number of edges in each graph; a dict by type if typed."""
        return self._counts(EDGE)

    @property
    def levels(self) -> dict[Any, str]:
        """Whether each tensor belongs to a ``"node"``, ``"edge"`` or ``"graph"``, by name or ``(type, name)``."""
        return {f.name if f.owner is None else (f.owner, f.name): f.level for f in self._columns.layout}

    def batch(self, indices: Any = None) -> GraphBatch:
        """The graphs at ``indices``, or all, as one new batch."""
        return self._take(checked_positions(slice(None) if indices is None else indices, len(self)))

    @overload
    def __getitem__(self, index: int) -> GraphBatch: ...
    @overload
    def __getitem__(self, index: slice | list[int] | Array | torch.Tensor) -> GraphSet: ...
    def __getitem__(self, index: Any) -> GraphBatch | GraphSet:
        if not isinstance(index, (slice, list, tuple, range)) and getattr(index, "ndim", 0) == 0:
            return self.batch([check_int("A graph's index", index)])
        subset = copy.copy(self)
        subset._chosen = stored_positions(self, checked_positions(index, len(self)))
        return subset

    def __iter__(self) -> Iterator[GraphBatch]:
        return (self._take(graph) for graph in np.arange(len(self), dtype=np.int64)[:, None])

    def __repr__(self) -> str:
        totals = [counted(int(total), axis) for axis, total in zip(graph_axes(self), graph_sizes(self).sum(0))]
        return f"GraphSet({', '.join([totals[-1], *totals[:-1]])}, levels={self.levels})"

    def _take(self, index: Array | torch.Tensor) -> GraphBatch:
        return select_graphs(self, index).collate()

    def _counts(self, level: str) -> Any:
        counts = {
            name: torch.from_numpy(c.copy())
            for (kind, name), c in zip(graph_axes(self), graph_sizes(self).T)
            if kind == level
        }
        return spelled(counts) if counts else torch.zeros(len(self), dtype=torch.int64, device="cpu")


def stored_columns(graphs: GraphSet) -> Columns:
    """The columns that hold a set's graphs. Those of a subset hold the other graphs of the whole set too."""
    return graphs._columns


def stored_positions(graphs: GraphSet, positions: Array) -> Array:
    """The indices in `stored_columns` of the set's graphs at these positions."""
    chosen = graphs._chosen
    return positions if chosen is None else chosen[positions]


def graph_axes(graphs: GraphSet) -> tuple[Axis, ...]:
    """The set's node types, edge types and `GRAPHS`, in the order of `graph_sizes`."""
    return tuple(stored_columns(graphs).offsets)


def graph_sizes(graphs: GraphSet) -> Array:
    """(graphs, axes) the number of rows that each graph has along each axis."""
    sizes, chosen = stored_columns(graphs).sizes(), graphs._chosen
    return sizes if chosen is None else sizes[chosen]


def select_graphs(graphs: GraphSet, index: Array | torch.Tensor) -> Selection:
    """The graphs at int64 positions that are known to be in range, not yet copied."""
    positions = index.numpy() if isinstance(index, torch.Tensor) else index
    return Selection(stored_columns(graphs), stored_positions(graphs, np.ascontiguousarray(positions)), positions)


def graph_contents(graphs: GraphSet, index: torch.Tensor) -> list[Any]:
    """The sizes, edges and attributes of the graphs at ``index``."""
    columns = select_graphs(graphs, index).copied()
    arrays = map(torch.from_numpy, [columns.table, *columns.edges.values()])
    return [*arrays, *columns.values.values(), *columns.objects.values()]


def checked_positions(index: Any, count: int) -> Array:
    """A slice, indices or a mask over ``count`` graphs, as int64 indices from 0."""
    if isinstance(index, slice):
        return np.arange(*index.indices(count), dtype=np.int64)
    if isinstance(index, np.ndarray) and index.dtype == np.int64 and index.ndim == 1:
        return _wrapped(index, count)
    tensor = as_tensor("The indices of graphs", index).cpu()
    if tensor.dtype == torch.bool and tensor.shape == (count,):
        return np.flatnonzero(tensor.numpy())
    if tensor.dtype == torch.bool:
        raise BadTypeError(f"A mask over {count} graphs must have shape ({count},), but is {describe(index)}.")
    return _wrapped(as_id_vector("The indices of graphs", tensor).numpy().astype(np.int64), count)


def _wrapped(positions: Array, count: int) -> Array:
    """A checked copy, in which negative positions count from the end."""
    outside = (positions < -count) | (positions >= count)
    if outside.any():
        raise bad_id("Graph", int(positions[outside.argmax()]), count)
    return positions % max(count, 1)


def without_subset(value: Any) -> Any:
    """A `GraphSet` for torch's ``Subset`` of one, as ``random_split`` returns. Anything else comes back as it is."""
    whole = without_subset(value.dataset) if type(value) is torch.utils.data.Subset else None
    return whole[value.indices] if isinstance(whole, GraphSet) else value


def check_graph_set(value: Any) -> GraphSet:
    """Return ``value`` if it is a `GraphSet`."""
    value = without_subset(value)
    if not isinstance(value, GraphSet):
        raise BadTypeError(
            f"Expected a GraphSet, but got {describe(value)}. Convert it with GraphSet.from_pyg, from_dgl or "
            "from_arrays."
        )
    return value
