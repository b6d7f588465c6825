"""A graph's types, in the form that samplers use: an untyped graph has one of each, named ``None``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from gbpipes.core.errors import UnknownNameError
from gbpipes.core.types import TypeName, ends_of


class NodeRange(NamedTuple):
    """The fused IDs of one node type."""

    first: int
    size: int


class EdgeType(NamedTuple):
    """An edge type: its ID, its name, and the node types of its ends."""

    id: int
    name: TypeName
    source: TypeName
    destination: TypeName


class Schema:
    """Node ranges and edge types, by name and in the order of their IDs."""

    def __init__(
        self, offsets: list[int], node_ids: Mapping[str, int] | None, edge_ids: Mapping[str, int] | None
    ) -> None:
        self.typed = node_ids is not None
        self.num_nodes = offsets[-1]
        node_names: list[TypeName] = [*sorted(node_ids, key=node_ids.__getitem__)] if node_ids else [None]
        edge_names: list[TypeName] = [*sorted(edge_ids, key=edge_ids.__getitem__)] if edge_ids else []
        self.nodes = {name: NodeRange(offsets[i], offsets[i + 1] - offsets[i]) for i, name in enumerate(node_names)}
        self.edges = {
            name: EdgeType(i, name, *ends_of(name)) for i, name in enumerate(edge_names if self.typed else [None])
        }
        self.edges_into = {name: [e for e in self.edges.values() if e.destination == name] for name in self.nodes}
        self.edges_from = {name: [e for e in self.edges.values() if e.source == name] for name in self.nodes}

    def node_range(self, name: TypeName) -> NodeRange:
        """The range of a node type that the caller named."""
        return self._find("node", self.nodes, name)

    def edge_type(self, name: TypeName) -> EdgeType:
        """The edge type that the caller named."""
        return self._find("edge", self.edges, name)

    def _find(self, kind: str, types: Mapping[TypeName, Any], name: TypeName) -> Any:
        if name in types:
            return types[name]
        if not self.typed:
            raise UnknownNameError(
                f"Got the {kind} type {name!r}, but the graph has no types. Pass plain tensors, not dicts."
            )
        if name is None:
            raise UnknownNameError(
                f"The graph has the {kind} types {list(types)}, but these IDs name none. Pass a dict by type "
                "(a HeteroItemSet in a pipe), or build an untyped graph: from_dglgraph(g, is_homogeneous=True)."
            )
        raise UnknownNameError(f"The graph has no {kind} type {name!r}. Its {kind} types are {list(types)}.")
