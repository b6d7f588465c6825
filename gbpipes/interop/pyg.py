"""From and to PyTorch Geometric's ``Data`` and ``HeteroData``."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gbpipes.batch.flat import to_flat
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.union import Union, sorted_by_source, without_parallel_edges
from gbpipes.core.errors import (
    BadTypeError,
    BadValueError,
    UnknownNameError,
    check_flag,
    describe,
    gb_warning,
    import_extra,
)
from gbpipes.core.types import (
    TypeName,
    etype_str_to_tuple,
    from_typed,
    is_compiling,
    map_tensors,
    of_type,
    to_typed,
    type_name,
)
from gbpipes.features.memory import BasicFeatureStore
from gbpipes.features.sparse import SparseFeature
from gbpipes.graph.edges import from_edges
from gbpipes.graph.fused import FusedCSCSamplingGraph

Tables = dict[tuple[str, TypeName, str], Any]


def from_pyg(
    data: Any, *, node_attributes: Iterable[str] | None = None, edge_attributes: Iterable[str] | None = None
) -> tuple[FusedCSCSamplingGraph, BasicFeatureStore]:
    """Convert a ``Data`` or ``HeteroData`` to a graph on the CPU and a store that shares its tensors.

    Every tensor or array but ``edge_index`` and scalars becomes a feature under its own name, labels and masks
    included. Its domain is ``"node"`` or ``"edge"`` if it has a row for each, and otherwise ``"graph"``. An edge's
    ID is its column in ``edge_index``. Lists, arrays of strings and other objects are left out with a warning.

    Args:
        data: The graph.
        node_attributes, edge_attributes: Names that also become attributes of the graph, for sampling by weight
            or by time. On a typed graph every type must have them.
    """
    pyg = import_extra("torch_geometric.data", "pyg")
    if not isinstance(data, (pyg.Data, pyg.HeteroData)):
        raise BadTypeError(
            f"from_pyg needs a Data or a HeteroData, but got {describe(data)}. Pass dataset[0] for a dataset of "
            "one graph, or use GraphSet.from_pyg for many."
        )
    typed = isinstance(data, pyg.HeteroData)
    edges, counts, tables, left_out = {}, {}, {}, []
    for store in data.stores:
        key = type_name(store._key)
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
            else:
                left_out.append(f"{name!r}{of_type(key)} ({describe(value)})")
    for store in data.node_stores:
        counts[store._key] = store.num_nodes
        if counts[store._key] is None:
            raise BadValueError(f"The number of nodes{of_type(store._key)} is not known. Set num_nodes in the data.")
    graph = from_edges(
        edges if typed else edges.get(None, ([], [])),
        from_typed(counts),
        node_attributes=_chosen("node", node_attributes, tables),
        edge_attributes=_chosen("edge", edge_attributes, tables),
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


def _chosen(domain: str, names: Iterable[str] | None, tables: Tables) -> dict[str, Any] | None:
    if names is None:
        return None
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise BadTypeError(f"{domain}_attributes must be a list of names, but is {describe(names)}.")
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


def to_pyg_data(batch: MiniBatch, merge_parallel_edges: bool | None = None) -> Any:
    """`MiniBatch.to_pyg_data`."""
    merge = None if merge_parallel_edges is None else check_flag("merge_parallel_edges", merge_parallel_edges)
    pyg = import_extra("torch_geometric.data", "pyg")
    layers = batch.sampled_subgraphs
    typed = any(
        isinstance(part, dict) for part in (batch.input_nodes, layers[0].sampled_csc if layers else batch.seeds)
    )
    data = pyg.HeteroData() if typed else pyg.Data()
    renamed = []

    def put(name: str, values: Any) -> None:
        for key, value in to_typed(values).items():
            store = data[_store_key(key)] if typed else data
            if name in store:
                raise BadValueError(
                    f"A PyG graph has room for one {name!r}{of_type(key)}, but a feature has that name too. "
                    "Rename the feature, or use batch.to_flat()."
                )
            store[name] = value

    def put_features(features: Any, lone_name: str) -> None:
        keys = {key: key if isinstance(key, tuple) else (None, key) for key in features or ()}
        kinds = [kind for kind, _ in keys.values()]
        for key, (kind, name) in keys.items():
            put(lone_name if kinds.count(kind) == 1 else name, {kind: features[key]})
            if kinds.count(kind) == 1:
                renamed.append((kind, name, features[key]))

    put("n_id", map_tensors(torch.Tensor.long, batch.input_nodes))
    put("num_nodes", {key: ids.shape[0] for key, ids in to_typed(batch.input_nodes).items()})
    put("nodes_mask", batch.input_nodes_mask)
    put_features(batch.node_features, "x")
    links = batch.compacted_seeds
    if layers:
        nodes = layers[0].original_row_node_ids if batch.input_nodes is None else batch.input_nodes
        flat = to_flat(batch._with(input_nodes=nodes), functools.partial(_in_pyg_order, merge))
        put("edge_index", flat.edge_index)
        put("e_id", map_tensors(torch.Tensor.long, flat.edge_ids))
        put("edges_mask", flat.edges_mask)
        put_features(flat.edge_features, "edge_attr")
        links = None if links is None else flat.compacted_seeds
    labels, mask = batch.labels, batch.seeds_mask
    if batch.node_pairs_with_labels is not None:
        labels, mask = batch.node_pairs_with_labels[1], batch.node_pairs_with_labels_mask
        labels = map_tensors(torch.Tensor.float, labels) if batch.labels is None else labels
    if links is not None:
        counts = {key: len(values) for key, values in to_typed(labels).items()}  # old labels skip the negatives
        put("edge_label_index", {key: ends[: counts.get(key)].T.long() for key, ends in to_typed(links).items()})
        put("edge_label", labels)
    if links is None or not typed:
        put("y", batch.labels)
    put("seeds_mask", mask)
    sizes = {key: len(seeds) for key, seeds in to_typed(batch.seeds).items()}
    put("batch_size", sizes if typed or not sizes else sum(sizes.values()))
    for kind, name, feature in renamed:
        if name not in (data[_store_key(kind)] if typed else data):
            put(name, {kind: feature})
    return data


def _in_pyg_order(merge: bool | None, union: Union) -> Union:
    union = sorted_by_source(union)
    if merge is False:
        return union
    merged = without_parallel_edges(union)
    if merge is None and _can_be_read(union.mask) and not torch.equal(merged.mask, union.mask):
        gb_warning(
            "to_pyg_data() merged parallel edges, as GraphBolt does, and kept the ID and features of only the first. "
            "Pass merge_parallel_edges=False or use to_flat() to keep them all, or pass True to merge them quietly."
        )
    return merged


def _can_be_read(tensor: torch.Tensor) -> bool:
    return not (is_compiling() or tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def _store_key(key: Any) -> Any:
    if key is None:
        raise BadValueError("This batch has both typed and untyped parts. Key all of them by type.")
    return etype_str_to_tuple(key) if isinstance(key, tuple) or ":" in key else key
