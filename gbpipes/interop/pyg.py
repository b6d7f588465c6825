"""Converting PyTorch Geometric's ``Data`` and ``HeteroData``."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import (
    BadTypeError,
    BadValueError,
    UnknownNameError,
    describe,
    gb_warning,
    import_extra,
)
from gbpipes.core.types import (
    TypeName,
    from_typed,
    of_type,
    type_name,
)
from gbpipes.features.memory import BasicFeatureStore
from gbpipes.features.sparse import SparseFeature
from gbpipes.graph.edges import from_edges
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.packing.pyg_graphs import store_key

Tables = dict[tuple[str, TypeName, str], Any]


def from_pyg(
    data: Any,
    *,
    node_attributes: Iterable[str] | None = None,
    edge_attributes: Iterable[str] | None = None,
    sort_by: str | None = None,
) -> tuple[FusedCSCSamplingGraph, BasicFeatureStore]:
    """Convert a ``Data`` or ``HeteroData`` to a graph on the CPU and a store that shares its tensors.

    Every tensor or array but ``edge_index`` and scalars becomes a feature under its own name, labels and masks
    included. Its domain is ``"node"`` or ``"edge"`` if it has a row for each, and otherwise ``"graph"``. An edge's
    ID is its column in ``edge_index``. Lists, arrays of strings and other objects are left out with a warning.

    Args:
        data: The graph.
        node_attributes, edge_attributes: Names that also become attributes of the graph, for sampling by weight
            or by time. On a typed graph some types may lack them.
        sort_by: One of those names, to order each column's edges by, as `from_edges` does.
    """
    pyg = import_extra("torch_geometric.data", "pyg")
    if not isinstance(data, (pyg.Data, pyg.HeteroData)):
        raise BadTypeError(
            f"from_pyg needs a Data or a HeteroData, but got {describe(data)}. Pass dataset[0] for a dataset of "
            "one graph, or use GraphSet.from_pyg for many."
        )
    typed = isinstance(data, pyg.HeteroData)
    node_attributes, edge_attributes = _names("node", node_attributes), _names("edge", edge_attributes)
    edges, counts, tables, dates, left_out = {}, {}, {}, {}, []
    for store in data.stores:
        key = type_name(store_key(store))
        if "edge_index" in store:
            edges[key] = store.edge_index
        elif "adj_t" in store or "adj" in store:
            raise BadValueError(
                f"The edges{of_type(key)} are a sparse matrix, but from_pyg needs edge_index. "
                "Leave out ToSparseTensor, or give it remove_edge_index=False."
            )
        for name, value in store.items():
            if name in ("edge_index", "adj_t", "adj") or _is_scalar(value):
                continue
            if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
                tables[_domain(data, store, name), key, name] = value
            elif (
                isinstance(value, np.ndarray) and value.dtype.kind == "M" and name in node_attributes + edge_attributes
            ):
                dates[_domain(data, store, name), key, name] = value
            else:
                left_out.append(f"{name!r}{of_type(key)} ({describe(value)})")
    for store in data.node_stores:
        counts[store_key(store)] = store.num_nodes
        if counts[store_key(store)] is None:
            raise BadValueError(
                f"The number of nodes{of_type(store_key(store))} is not known. Set num_nodes in the data."
            )
    graph = from_edges(
        edges if typed else edges.get(None, ([], [])),
        from_typed(counts),
        node_attributes=_chosen("node", node_attributes, tables | dates),
        edge_attributes=_chosen("edge", edge_attributes, tables | dates),
        sort_by=sort_by,
    )
    if left_out:
        gb_warning(
            f"from_pyg left out {', '.join(left_out)}, because a feature must be a tensor or an array of numbers. "
            "Convert what the model needs, and delete the rest from the data or index it by batch.input_nodes."
        )
    return graph, BasicFeatureStore({key: _feature(table) for key, table in tables.items()})


def _domain(data: Any, store: Any, name: str) -> str:
    value = store[name]
    sparse = isinstance(value, torch.Tensor) and value.layout != torch.strided
    if not sparse and data.__cat_dim__(name, value, store) not in (0, -value.ndim):
        return "graph"
    by_node = any(store is other for other in data.node_stores) and value.shape[0] == store.num_nodes
    by_edge = "edge_index" in store and value.shape[0] == store.num_edges
    if by_edge and (not by_node or "edge" in name):  # PyG breaks the tie by name too
        return "edge"
    return "node" if by_node else "graph"


def _names(domain: str, names: Iterable[str] | None) -> list[str]:
    if names is not None and (isinstance(names, str) or not isinstance(names, Iterable)):
        raise BadTypeError(f"{domain}_attributes must be a list of names, but is {describe(names)}.")
    return [] if names is None else list(names)


def _chosen(domain: str, names: list[str], tables: Tables) -> dict[str, Any] | None:
    chosen = {}
    for name in names:
        pieces = {key[1]: table for key, table in tables.items() if key[::2] == (domain, name)}
        if not pieces:
            known = sorted({key[2] for key in tables if key[0] == domain})
            raise UnknownNameError(f"The data has no {name!r} with a row for each {domain}. It has {known}.")
        chosen[name] = from_typed(pieces)
    return chosen or None


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, (numbers.Number, str)) or getattr(value, "ndim", None) == 0


def _feature(table: Any) -> Any:
    return SparseFeature(table) if isinstance(table, torch.Tensor) and table.layout != torch.strided else table
