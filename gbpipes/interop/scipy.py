"""Graphs from SciPy's sparse matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.types import ends_of, type_name
from gbpipes.graph.edges import from_edges
from gbpipes.graph.fused import FusedCSCSamplingGraph


def from_scipy(matrix: Any, *, weight: str | None = "weight", undirected: bool = False) -> FusedCSCSamplingGraph:
    """Build a graph with an edge from i to j for each stored entry ``matrix[i, j]``, zeros and repeats included.

    Edge IDs follow the order of ``matrix.tocoo()``.

    Args:
        matrix: A square sparse matrix or array of any format, or a dict of matrices by edge type.
        weight: The name of the edge attribute for the entries' values, or ``None`` to leave them out. Floats and
            booleans keep their dtype, and integers become floats that hold them exactly.
        undirected: Add each edge's reverse, as `from_edges` does.
    """
    if weight is not None and not isinstance(weight, str):
        raise BadTypeError(f"weight must be an attribute's name or None, but is {describe(weight)}.")
    typed = isinstance(matrix, dict) and not hasattr(matrix, "tocoo")  # SciPy's DOK format is a dict
    edges, values = {}, {}
    counts: dict[Any, int] = {}
    for key, given in (matrix if typed else {None: matrix}).items():
        if not hasattr(given, "tocoo") or len(given.shape) != 2:
            raise BadTypeError(
                f"from_scipy takes two-dimensional sparse matrices, but got {describe(given)}. "
                "Wrap a dense one in scipy.sparse.coo_array."
            )
        name, entries = type_name(key), given.tocoo()
        edges[name], values[name] = (entries.row, entries.col), entries.data
        for node_type, count in zip(ends_of(name), entries.shape):
            if counts.setdefault(node_type, count) != count:
                raise BadValueError(
                    f"The matrix of {name!r} has {count} nodes of type {node_type!r}, but elsewhere there are "
                    f"{counts[node_type]}."
                    if typed
                    else f"The matrix has the shape {entries.shape}, so it joins two kinds of node. Name them, as in "
                    "from_scipy({'user:rates:item': matrix})."
                )
    attributes = {}
    if weight is not None and values:
        dtype = np.result_type(*(data.dtype for data in values.values()))
        if dtype.kind in "iu":
            small = all(not len(data) or max(int(data.max()), -int(data.min())) <= 2**24 for data in values.values())
            dtype = np.dtype(np.float32 if small else np.float64)
        attributes[weight] = {name: data.astype(dtype, copy=False) for name, data in values.items()}
    if typed:
        return from_edges(edges, counts, undirected=undirected, edge_attributes=attributes)
    return from_edges(edges[None], counts[None], undirected=undirected, edge_attributes=attributes)
