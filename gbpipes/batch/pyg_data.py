"""A sampled batch as PyTorch Geometric's ``Data`` or ``HeteroData``."""

from __future__ import annotations

import functools
from typing import Any

import torch

from gbpipes.batch.flat import to_flat
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.union import Union, sorted_by_source, without_parallel_edges
from gbpipes.core.errors import (
    BadValueError,
    check_flag,
    gb_warning,
    import_extra,
)
from gbpipes.core.record import replace
from gbpipes.core.types import (
    etype_str_to_tuple,
    is_compiling,
    map_tensors,
    of_type,
    to_typed,
)
from gbpipes.kernels import streams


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
        flat = to_flat(replace(batch, input_nodes=nodes), functools.partial(_in_pyg_order, merge))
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
    return not (is_compiling() or tensor.is_meta or (tensor.is_cuda and streams.is_capturing()))


def _store_key(key: Any) -> Any:
    if key is None:
        raise BadValueError("This batch has both typed and untyped parts. Key all of them by type.")
    return etype_str_to_tuple(key) if isinstance(key, tuple) or ":" in key else key
