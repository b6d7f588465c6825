"""DGL's and OGB's older dataset objects, seen as a `Dataset`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gbpipes.batch.itemset import HeteroItemSet, ItemSet
from gbpipes.core.errors import BadValueError, describe
from gbpipes.core.types import as_id_vector, as_tensor, etype_tuple_to_str, from_typed, of_type
from gbpipes.datasets.base import Dataset, OnDiskTask, all_nodes_of, item_set_of, official_split
from gbpipes.features.memory import BasicFeatureStore
from gbpipes.graph.edges import build_graph
from gbpipes.kernels import cpu

_Split = dict[str | None, torch.Tensor]


class LegacyDataset(Dataset):
    """A DGL or OGB node-classification dataset of one ``DGLGraph``. It needs no ``load()``.

    It has one task, whose sets hold ``seeds`` and ``labels``. All node and edge data become features, with 1-D
    data as a column. The splits come from ``get_idx_split()``, or ``train_idx``, ``val_idx`` and ``test_idx``, or
    the node data ``train_mask``, ``val_mask`` and ``test_mask``.
    """

    def __init__(self, legacy: Any) -> None:
        if not hasattr(legacy, "__len__") or not hasattr(legacy, "__getitem__") or isinstance(legacy, (str, Mapping)):
            raise BadValueError(f"legacy must be a DGL or OGB dataset object, but is {describe(legacy)}.")
        if len(legacy) != 1:
            raise BadValueError(
                f"legacy must be a dataset of one graph, but has {len(legacy)}. For many, use GraphSet."
            )
        item = legacy[0]
        graph, labels = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
        if not hasattr(graph, "canonical_etypes"):
            raise BadValueError(f"legacy must hold a DGLGraph, but holds {describe(graph)}.")
        typed = not graph.is_homogeneous
        node_data = {name if typed else None: graph.nodes[name].data for name in graph.ntypes}
        edge_types = {etype_tuple_to_str(each) if typed else None: each for each in graph.canonical_etypes}
        edge_data = {name: graph.edges[each].data for name, each in edge_types.items()}

        self._dataset_name = getattr(legacy, "name", None)
        self._feature = BasicFeatureStore(
            {
                (domain, type_name, name): values.view(-1, 1) if values.ndim == 1 else values
                for domain, by_type in (("node", node_data), ("edge", edge_data))
                for type_name, data in by_type.items()
                for name, values in data.items()
            }
        )
        counts = {name if typed else None: graph.num_nodes(name) for name in graph.ntypes}
        edges = {name: graph.edges(order="eid", etype=each) for name, each in edge_types.items()}
        self._graph = build_graph(
            from_typed(edges),
            from_typed(counts),
            False,
            None if typed else dict(node_data[None]),
            None if typed else dict(edge_data[None]),
            wide=graph.idtype == torch.int64,
        )
        target = getattr(legacy, "predict_category", getattr(legacy, "target_ntype", None)) if typed else None
        labels = _node_data(node_data, "label", "labels") if labels is None else _by_type(labels, target)
        sets = [_labelled(split, labels, counts) for split in _splits(legacy, node_data, target)]
        num_classes = getattr(legacy, "num_classes", None)
        self._tasks = [OnDiskTask({"num_classes": num_classes, "name": "node_classification"}, *sets)]

    @property
    def tasks(self) -> list[OnDiskTask]:
        """The one task."""
        return self._tasks

    @property
    def graph(self) -> Any:
        """The `FusedCSCSamplingGraph`, with original edge IDs. If it is untyped, the data are its attributes too."""
        return self._graph

    @property
    def feature(self) -> BasicFeatureStore:
        """The node and edge data."""
        return self._feature

    @property
    def dataset_name(self) -> str | None:
        """The legacy dataset's name."""
        return self._dataset_name

    @property
    def all_nodes_set(self) -> ItemSet | HeteroItemSet:
        """Every node, named ``seeds``."""
        return all_nodes_of(self._graph)


def _by_type(values: Any, target: str | None) -> _Split:
    given = values if isinstance(values, Mapping) else {target: values}
    return {name: as_tensor("A split or its labels", each) for name, each in given.items()}


def _node_data(node_data: dict[Any, Any], *names: str) -> _Split:
    return {node_type: data[name] for node_type, data in node_data.items() for name in names if name in data}


def _splits(legacy: Any, node_data: dict[Any, Any], target: str | None) -> list[_Split]:
    if hasattr(legacy, "get_idx_split"):
        return [_by_type(part, target) for part in official_split(legacy.get_idx_split())]
    if hasattr(legacy, "train_idx"):
        return [_by_type(getattr(legacy, f"{name}_idx", {}), target) for name in ("train", "val", "test")]
    masks = [_node_data(node_data, f"{name}_mask") for name in ("train", "val", "test")]
    if not masks[0]:
        raise BadValueError(
            "legacy has no get_idx_split(), train_idx or node data 'train_mask'. Give it splits with "
            "dgl.data.AsNodePredDataset(legacy, [0.8, 0.1, 0.1])."
        )
    for mask in (mask for by_type in masks for mask in by_type.values() if mask.numel() != len(mask)):
        raise BadValueError(
            f"legacy has masks of shape {tuple(mask.shape)}, which hold several splits. Keep one in each mask, as in "
            "g.ndata['train_mask'] = g.ndata['train_mask'][:, 0]."
        )
    return [{name: mask.nonzero()[:, 0] for name, mask in by_type.items()} for by_type in masks]


def _labelled(split: _Split, labels: _Split, counts: dict[Any, int]) -> ItemSet | HeteroItemSet | None:
    sets = {}
    for node_type, nodes in split.items():
        if node_type not in labels:
            raise BadValueError(f"legacy has no labels for its nodes of type {node_type!r}: no node data 'label'.")
        ids, values = as_id_vector("A split", nodes), labels[node_type]
        if values.ndim == 0 or len(values) != counts.get(node_type):
            raise BadValueError(
                f"legacy needs a label for each node of a type, but has the nodes {from_typed(counts)}, and its "
                f"labels{of_type(node_type)} are {describe(values)}."
            )
        cpu.check_ids(ids.cpu(), len(values), f"A split's node{of_type(node_type)}")
        sets[node_type] = ItemSet(
            (ids, values[ids].squeeze(-1) if values.ndim > 1 else values[ids]), ("seeds", "labels")
        )
    return item_set_of(sets) if sets else None
