"""PyG graphs as flat sequences of tensors, and back."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gbpipes.core.errors import BadValueError, describe
from gbpipes.packing.graph_levels import check_iterable
from gbpipes.packing.pyg_graphs import pyg_data


class PyGArgsParser:
    """Flattens a PyG graph or batch for code that takes only tensors, such as a traced function.

    An untyped graph's tensors come sorted by name. A typed one's come in insertion order: global ones, those of
    each node type, and those of each edge type.
    """

    def yieldTensors(self, struct: Any) -> Iterator[torch.Tensor]:
        """The tensors of ``struct``."""
        return (store[name] for store, name in _places(check_graph(struct)))

    def reconstruct(self, original_structure: Any, tensor_iterator: Iterable[torch.Tensor]) -> Any:
        """A copy of ``original_structure`` with the next tensors, in the order of `yieldTensors`, as its own.

        Shapes are not checked. A batch keeps the original's counts, but can no longer be split into graphs.
        Attributes that are no tensors are kept only in typed graphs.
        """
        result, tensors = (
            copy.copy(check_graph(original_structure)),
            iter(check_iterable("tensor_iterator", tensor_iterator)),
        )
        places = _places(result)
        for number, (store, name) in enumerate(places):
            tensor = next(tensors, None)
            if tensor is None:
                raise BadValueError(f"The structure has {len(places)} tensors, but only {number} were given.")
            store[name] = tensor
        if isinstance(result, pyg_data().Data):
            for name in set(result.keys()) - {name for _, name in places} - {"num_nodes", "num_edges"}:
                del result[name]
        for name in ("_slice_dict", "_inc_dict"):
            if hasattr(result, name):
                delattr(result, name)
        if isinstance(result, pyg_data().Batch):
            for level, stores in (("node", "node_stores"), ("edge", "edge_stores")):
                for own, original in zip(getattr(result, stores), getattr(original_structure, stores)):
                    count = getattr(original, f"num_{level}s")
                    if getattr(own, f"num_{level}s") != count:
                        own[f"num_{level}s"] = count
        return result


def check_graph(struct: Any) -> Any:
    """Return ``struct`` if it is a PyG graph or batch."""
    if not isinstance(struct, (pyg_data().Data, pyg_data().HeteroData)):
        raise BadValueError(f"Expected a PyG Data, HeteroData or Batch, but got {describe(struct)}.")
    return struct


def _places(data: Any) -> list[tuple[Any, str]]:
    order = sorted if isinstance(data, pyg_data().Data) else list
    return [(store, name) for store in data.stores for name in order(store.keys()) if torch.is_tensor(store[name])]
