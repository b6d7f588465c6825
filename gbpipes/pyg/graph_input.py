"""Reading the edges, times and weights of PyG's ``Data``, ``HeteroData`` or pair of stores."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData

from gbpipes.core.csc import Csc, Parts
from gbpipes.core.errors import BadGraphError, BadTypeError, BadValueError, UnknownNameError, describe
from gbpipes.core.types import as_id_vector, as_tensor, id_dtype, of_type
from gbpipes.sampling.relations import Relation, build_relation
from gbpipes.sampling.times import Clock, Times, checked_times

Key = Any
"""A node type, an edge type as PyG's triple, or ``None`` in a graph without types."""
Ends = tuple[torch.Tensor, torch.Tensor]

_LEAST_WEIGHT = 1e-30  # as a share of the greatest


def node_types_of(edge_type: Key) -> tuple[Key, Key]:
    """The source and destination types."""
    return (None, None) if edge_type is None else (edge_type[0], edge_type[-1])


def is_store_pair(data: Any) -> bool:
    """Whether ``data`` is a ``(FeatureStore, GraphStore)``, and not a ``Data`` or ``HeteroData``. Refuses the rest."""
    if isinstance(data, (Data, HeteroData)):
        return False
    if isinstance(data, (tuple, list)) and len(data) == 2 and all(map(isinstance, data, (FeatureStore, GraphStore))):
        return True
    raise BadArgumentError(
        f"data must be a Data, a HeteroData or a pair (FeatureStore, GraphStore), but is {describe(data)}. "
        "For a dataset of one graph, pass dataset[0]."
    )


class BadArgumentError(BadValueError, TypeError, RuntimeError, IndexError):
    """A mistake for which PyG raises one of these types, depending on its back end and on where it shows."""


class Topology:
    """The types, sizes and edges of a graph in any of PyG's forms. It reads edges only when asked.

    Attributes:
        typed: Whether the graph has types.
        edge_types: In PyG's order.
    """

    def __init__(self, data: Any) -> None:
        self._features: Any
        self._graph: Any
        self._features, self._graph = data if is_store_pair(data) else (None, None)
        if self._graph is None:
            self._data = data = copy.copy(data)  # stores cache what they are asked, and hold their parent weakly
            self.typed = isinstance(data, HeteroData)
            self._nodes = dict(data.node_items()) if self.typed else {None: data.stores[0]}
            self._edges = dict(data.edge_items()) if self.typed else {None: data.stores[0]}
        else:
            self._tensors = {(a.group_name, a.attr_name): a for a in self._features.get_all_tensor_attrs()}
            self._edges = {}
            for attr in self._graph.get_all_edge_attrs():
                if attr.edge_type not in self._edges or attr.layout.value == "csc":
                    self._edges[attr.edge_type] = attr
            self._nodes = {group: None for group, _ in self._tensors if not isinstance(group, tuple)}
            self.typed = any(key is not None for key in [*self._nodes, *self._edges])
            if self.typed:
                self._nodes.pop(None, None)
        self.edge_types: list[Key] = list(self._edges)

    def node_counts(self) -> dict[Key, int]:
        """The number of nodes of each type, in PyG's order."""
        names = dict.fromkeys([*self._nodes, *itertools.chain(*map(node_types_of, self._edges))])
        return {name: self._count(name) for name in names}

    def canonical(self, edge_type: Any) -> Key:
        """The triple for an edge type that may leave out the relation, or give only that."""
        if isinstance(edge_type, (tuple, list)) and len(edge_type) == 3:
            return tuple(edge_type)
        is_pair = isinstance(edge_type, (tuple, list)) and len(edge_type) == 2
        found = [key for key in self.edge_types if (key[::2] == tuple(edge_type) if is_pair else key[1] == edge_type)]
        if len(found) == 1 or (is_pair and not found):
            return found[0] if found else (edge_type[0], "to", edge_type[1])
        raise UnknownNameError(f"{edge_type!r} does not name one of the edge types {self.edge_types}. Give a triple.")

    def ends(self, key: Key) -> Ends:
        """The sources and destinations of a type's edges, on the CPU, in the order in which PyG numbers them."""
        if key not in self._edges:
            raise UnknownNameError(f"The data has no edge type {key!r}. Its edge types are {self.edge_types}.")
        store = self._edges[key]
        if self._graph is not None:
            sources, destinations = self._graph.get_edge_index(copy.copy(store))
            sources = _expanded(sources) if store.layout.value == "csr" else sources
            destinations = _expanded(destinations) if store.layout.value == "csc" else destinations
        elif "adj_t" in store:
            destinations, sources, _ = sparse_entries(store["adj_t"])
        elif "edge_index" in store:
            return checked_ends(f"edge_index{of_type(key)}", store["edge_index"])
        elif "adj" in store:
            raise BadArgumentError(f"The edges{of_type(key)} are in adj. Give edge_index, or the transpose as adj_t.")
        else:
            sources = destinations = torch.empty(0, dtype=torch.int64)
        return checked_ends(f"The edges{of_type(key)}", (sources, destinations))

    def attribute(self, name: str, argument: str, of_nodes: bool) -> dict[Key, Any]:
        """The attribute ``name`` of the node types, or else of the edge types, that have it."""
        if not isinstance(name, str):
            raise BadTypeError(f"{argument} must be the name of an attribute, but is {describe(name)}.")
        stores = self._nodes if of_nodes else self._edges
        if self._graph is None:
            found = {key: store[name] for key, store in stores.items() if name in store}
        else:
            attrs = {key: copy.copy(self._tensors[key, name]) for key in stores if (key, name) in self._tensors}
            found = {key: self._features.get_tensor(with_index(attr, None)) for key, attr in attrs.items()}
        if None in found and argument == "time_attr":  # without types, only its length and name tell
            fits = len(found[None]) == self._count(None) and (
                "edge" not in name or len(found[None]) != len(self.ends(None)[0])
            )
            return found if fits == of_nodes else {}
        return found

    def _count(self, name: Key) -> int:
        count = None
        if self._graph is None:
            count = self._nodes[name].num_nodes if name in self._nodes else None
        else:
            for key, attr in self._edges.items():
                if attr.size is not None and name in node_types_of(key):
                    return int(attr.size[node_types_of(key).index(name)])
            for (group, _), attr in self._tensors.items():
                if group == name:
                    return int(self._features.get_tensor_size(with_index(copy.copy(attr), None))[0])
        if count is None:
            ends = [(key, end) for key in self._edges for end in (0, 1) if node_types_of(key)[end] == name]
            count = max((int(ids.max()) + 1 for key, end in ends if len(ids := self.ends(key)[end])), default=0)
        return int(count)


def with_index(attr: Any, index: Any) -> Any:
    """A ``TensorAttr``, set to read the rows at ``index``, or all for ``None``."""
    attr.index = index
    return attr


def checked_ends(name: str, value: Any) -> Ends:
    """The two rows of an edge index, as plain, contiguous vectors on the CPU."""
    if not isinstance(value, (tuple, list)):
        value = value.as_tensor() if hasattr(value, "as_tensor") else as_tensor(name, value)
    if getattr(value, "ndim", 2) != 2 or len(value) != 2:
        raise BadArgumentError(f"{name} must have shape (2, E), but is {describe(value)}. Transpose an (E, 2) array.")
    sources, destinations = (as_id_vector(name, _plain(ids)).cpu() for ids in value)
    if len(sources) != len(destinations):
        raise BadArgumentError(f"{name} has {len(sources)} sources but {len(destinations)} destinations.")
    return sources, destinations


def sparse_entries(matrix: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The rows, columns and values of a sparse tensor of torch or torch-sparse, in stored order."""
    if not isinstance(matrix, torch.Tensor):
        return matrix.coo()
    if matrix.layout == torch.sparse_csr:
        return _expanded(matrix.crow_indices()), matrix.col_indices(), matrix.values()
    if matrix.layout == torch.sparse_csc:
        return matrix.row_indices(), _expanded(matrix.ccol_indices()), matrix.values()
    if matrix.layout != torch.sparse_coo:
        raise BadArgumentError(f"adj_t must be sparse, in COO, CSR or CSC form, but has the layout {matrix.layout}.")
    matrix = matrix.coalesce()
    return matrix.indices()[0], matrix.indices()[1], matrix.values()


def _plain(ids: Any) -> Any:
    return ids.as_tensor() if hasattr(ids, "as_tensor") else ids


def _expanded(offsets: torch.Tensor) -> torch.Tensor:
    return torch.repeat_interleave(_plain(offsets).diff())


class SamplingGraph(NamedTuple):
    """A PyG graph as the hop loop reads it, where types are named by their numbers."""

    csc: Csc
    """The graph itself if it has no types, and otherwise only its types."""
    relations: dict[Any, Relation]
    node_names: dict[Key, Any]
    edge_names: dict[Key, Any]
    """These two give each of PyG's types its name in ``csc`` and ``relations``."""
    num_nodes: dict[Key, int]
    node_times: dict[Key, Times]
    clock: Clock | None
    """``None`` without times."""


def read_graph(
    topology: Topology, time_attr: str | None, weight_attr: str | None, is_sorted: bool, backward: bool
) -> SamplingGraph:
    """Sort the edges of each type by destination, or if ``backward`` by source."""
    counts, typed = topology.node_counts(), topology.typed
    node_times, edge_times = ({}, {}) if time_attr is None else _times(topology, time_attr, counts)
    weights = {} if weight_attr is None else topology.attribute(weight_attr, "weight_attr", False)
    if weight_attr is not None and not weights:
        raise UnknownNameError(f"weight_attr is {weight_attr!r}, but the data has no edge attribute of that name.")
    node_names = {key: str(i) if typed else None for i, key in enumerate(counts)}
    edge_names, relations, step = {}, {}, -1 if backward else 1
    for i, key in enumerate(topology.edge_types):
        (source, destination), ends = node_types_of(key)[::step], topology.ends(key)[::step]
        name = edge_names[key] = f"{node_names[source]}:{i}:{node_names[destination]}" if typed else None
        own_weights = _weights(f"{weight_attr!r}{of_type(key)}", weights[key]) if key in weights else None
        own_times = edge_times[key].values if key in edge_times else None
        for attr, values in ((weight_attr, own_weights), (time_attr, own_times)):
            _check_rows(f"{attr!r}{of_type(key)}", values, len(ends[0]), "edge")
        size, by_source = (
            (counts[source], counts[destination]),
            node_times[source].values if source in node_times else None,
        )
        relations[name] = build_relation(
            ends[0], ends[1], size, of_type(key), is_sorted, own_weights, own_times, by_source
        )

    if typed:
        none = torch.zeros(1, dtype=id_dtype(max(counts.values(), default=0)), device="cpu")
        offsets = torch.tensor([0, *itertools.accumulate(counts.values())], device="cpu")
        node_ids, edge_ids = (
            {str(name): i for i, name in enumerate(names.values())} for names in (node_names, edge_names)
        )
        parts = Parts(none, none[:0], offsets, None, node_ids, edge_ids)
    else:
        parts = Parts(relations[None].indptr, relations[None].indices)
    some = next(iter((node_times or edge_times).values()), None)
    clock = None if some is None else Clock(some.unit, some.values.is_floating_point())
    return SamplingGraph(Csc(parts), relations, node_names, edge_names, counts, node_times, clock)


def _times(topology: Topology, name: str, counts: Mapping[Key, int]) -> tuple[dict[Key, Times], dict[Key, Times]]:
    found = [topology.attribute(name, "time_attr", of_nodes) for of_nodes in (True, False)]
    if not any(found):
        raise UnknownNameError(f"time_attr is {name!r}, but the data has no node or edge attribute of that name.")
    if all(found):
        raise BadValueError(
            f"The time_attr {name!r} holds both node-level and edge-level information. Give the times of one kind."
        )
    of_nodes, of_edges = ({key: cpu_times(f"{name!r}{of_type(key)}", v) for key, v in own.items()} for own in found)
    if len({(own.unit, own.values.dtype) for own in (of_nodes or of_edges).values() if len(own.values)}) > 1:
        raise BadArgumentError(f"{name!r} must be all integers, all floats or all dates of one unit, but mixes them.")
    for key, times in of_nodes.items():
        _check_rows(f"{name!r}{of_type(key)}", times.values, counts[key], "node")
    return of_nodes, of_edges


def cpu_times(name: str, value: Any) -> Times:
    """`checked_times`, on the CPU."""
    times = checked_times(name, value)
    return times._replace(values=times.values.cpu())


def _weights(name: str, value: Any) -> torch.Tensor:
    """Weights for the kernels. PyG takes an edge of weight 0 if the others are too few, so 0 becomes tiny."""
    weights = as_tensor(name, value).detach().cpu()
    if weights.ndim == 0 or weights.numel() != len(weights) or weights.is_complex():
        raise BadArgumentError(f"The weights {name} must be one real number an edge, but are {describe(weights)}.")
    weights = weights.reshape(-1).to(torch.float64 if weights.dtype == torch.float64 else torch.float32).contiguous()
    least, most = map(float, weights.aminmax()) if len(weights) else (1.0, 1.0)
    if not 0 <= least <= most < torch.inf:
        raise BadGraphError(f"The weights {name} must be finite and not negative, but run from {least} to {most}.")
    trace = max(most * _LEAST_WEIGHT, torch.finfo(weights.dtype).tiny)
    return weights if least > 0 else weights.where(weights > 0, trace)


def _check_rows(name: str, values: torch.Tensor | None, count: int, kind: str) -> None:
    if values is not None and len(values) != count:
        raise BadGraphError(f"The attribute {name} has {len(values)} rows, but needs one for each of {count} {kind}s.")
