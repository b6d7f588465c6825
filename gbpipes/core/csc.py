"""The graph as samplers and kernels read it: compressed sparse columns, with node and edge types."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gbpipes.core.errors import BadGraphError, BadTypeError, UnknownNameError, describe
from gbpipes.core.schema import Schema
from gbpipes.core.types import ORIGINAL_EDGE_ID, as_tensor, map_tensors


class Parts(NamedTuple):
    """A graph's arrays: the arguments of `fused_csc_sampling_graph`, and whether edge order was lost."""

    csc_indptr: torch.Tensor
    indices: torch.Tensor
    node_type_offset: torch.Tensor | None = None
    type_per_edge: torch.Tensor | None = None
    node_type_to_id: dict[str, int] | None = None
    edge_type_to_id: dict[str, int] | None = None
    node_attributes: dict[str, torch.Tensor] | None = None
    edge_attributes: dict[str, torch.Tensor] | None = None
    edge_order_lost: bool = False
    """The edges were reordered and their IDs not kept, so a position in ``indices`` is no row of a feature."""
    attribute_info: dict[str, dict[str, Any]] | None = None
    """Under ``"node/NAME"`` or ``"edge/NAME"``, the fields of that attribute's `AttributeInfo`, as JSON data."""


class AttributeInfo(NamedTuple):
    """What an attribute's tensor does not show."""

    absent: Sequence[int] = ()
    """The IDs of the types that lack it. Their rows hold a filler."""
    unit: str | None = None
    """If it holds dates, the unit in which it counts from 1970."""
    rounded: bool = False
    """Whether it holds times that were rounded down, so that each stands for some moment before the next."""


def with_info(parts: Parts, kind: str, name: str, info: AttributeInfo) -> Parts:
    """``parts`` with ``info`` about one attribute."""
    entry = {"absent": list(info.absent), "unit": info.unit} | ({"rounded": True} if info.rounded else {})
    entries = {**(parts.attribute_info or {}), f"{kind}/{name}": entry}
    return parts._replace(attribute_info={key: own for key, own in entries.items() if any(own.values())} or None)


def format_version(attribute_info: Mapping[str, Any] | None) -> int:
    """The version in which a graph is stored: 2 if a reader of version 1 would take fillers for data."""
    return 2 if any(own["absent"] for own in (attribute_info or {}).values()) else 1


def stored_parts(state: Mapping[str, Any]) -> Parts:
    """The parts in the state of a pickled graph."""
    if state["version"] not in (1, 2):
        raise ValueError(f"This graph was pickled in format {state['version']}. Upgrade gbpipes to read it.")
    return Parts(**{name: state[name] for name in Parts._fields if name in state})


class Csc:
    """A graph's arrays, its schema, and a cache of what samplers derive from them. It checks nothing.

    A `FusedCSCSamplingGraph` wraps one for its whole life, so a running pass sees what is assigned to the graph.

    Attributes:
        indptr: (nodes + 1,) offsets: the in-edges of the node with fused ID ``v`` are at ``indptr[v]:indptr[v + 1]``.
        indices: (edges,) the fused ID of each edge's source.
    """

    is_whole = True
    first_column = 0
    """In one rank's share of a graph, the fused ID of the first column that ``indptr`` has."""

    def __init__(self, parts: Parts) -> None:
        self.assign(parts)

    def assign(self, parts: Parts) -> None:
        """Replace the arrays, and clear the cache of derived data."""
        offsets = [0, len(parts.csc_indptr) - 1] if parts.node_type_offset is None else parts.node_type_offset.tolist()
        self.schema = Schema(offsets, parts.node_type_to_id, parts.edge_type_to_id)
        self.parts, self.indptr, self.indices = parts, parts.csc_indptr, parts.indices
        self.cache: dict[Any, Any] = {}
        self._lock = threading.RLock()
        self._described = {key: _attribute_at(parts, key) for key in parts.attribute_info or ()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Csc, (self.current_parts(),)

    def current_parts(self, parts: Parts | None = None) -> Parts:
        """The graph's parts, or a changed copy of them, without the info on attributes that have been replaced."""
        parts = self.parts if parts is None else parts
        entries = (parts.attribute_info or {}).items()
        kept = {key: own for key, own in entries if _attribute_at(parts, key) is self._described[key]}
        return parts._replace(attribute_info=kept or None)

    def info(self, kind: str, name: str | None) -> AttributeInfo:
        """Which types lack an attribute, and its unit."""
        key, parts = f"{kind}/{name}", self.parts
        if name is None or key not in self._described or _attribute_at(parts, key) is not self._described[key]:
            return AttributeInfo()
        return AttributeInfo(**(parts.attribute_info or {})[key])

    @property
    def has_edge_ids(self) -> bool:
        """Whether the graph records each edge's ID. If not, an edge's position in ``indices`` stands in."""
        return ORIGINAL_EDGE_ID in (self.parts.edge_attributes or ())

    @property
    def ids_are_positions(self) -> bool:
        """Whether positions stand in for edge IDs, and are not the rows of the user's edge features."""
        return not self.has_edge_ids and (len(self.schema.edges) > 1 or self.parts.edge_order_lost)

    def attribute(self, kind: str, name: str) -> torch.Tensor:
        """A ``"node"`` attribute, with a row for each fused ID, or an ``"edge"`` one, which follows ``indices``."""
        nodes = kind == "node"
        attributes = (self.parts.node_attributes if nodes else self.parts.edge_attributes) or {}
        if not isinstance(name, str) or name not in attributes:
            raise UnknownNameError(f"The graph has no {kind} attribute {name!r}. It has {list(attributes)}.")
        count = self.schema.num_nodes if nodes else self.indices.shape[0]
        return checked_attribute(kind, name, attributes[name], count)  # the user can write to the dict

    def sampled_attribute(self, name: str) -> torch.Tensor:
        """The table of an edge attribute that the positions of sampled edges index."""
        return self.attribute("edge", name)

    def offsets_of(self, node_type: Any) -> torch.Tensor:
        """The stretch of ``indptr`` that bounds the columns of one node type."""
        first, size = self.schema.nodes[node_type]
        return self.indptr[max(first - self.first_column, 0) : max(first + size - self.first_column, 0) + 1]

    def max_degrees(self) -> dict[Any, int]:
        """The most in-edges of any node, by node type."""
        degrees = {name: self.offsets_of(name).diff() for name in self.schema.nodes}
        return {name: int(own.max()) if len(own) else 0 for name, own in degrees.items()}

    def edge_counts(self) -> dict[Any, int]:
        """The number of edges of each type."""
        edge_types, types = self.schema.edges, self.parts.type_per_edge
        if types is None:
            return dict.fromkeys(edge_types, len(self.indices))
        return dict(zip(edge_types, torch.bincount(types, minlength=len(edge_types)).tolist()))

    def derived(self, name: Any, build: Callable[[], Any]) -> Any:
        """``build()``, cached under ``name`` until the edges change. Only one thread computes it."""
        version = [version_of(self.indptr), version_of(self.indices)]
        with self._lock:
            if self.cache.get(name, (None,))[0] != version:
                self.cache[name] = version, build()
            return self.cache[name][1]

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Csc:
        """The graph of ``function`` of each array, such as its copy on another device."""
        return Csc(map_tensors(function, self.current_parts()))


def _attribute_at(parts: Parts, key: str) -> torch.Tensor | None:
    kind, name = key.split("/", 1)
    return ((parts.node_attributes if kind == "node" else parts.edge_attributes) or {}).get(name)


def version_of(tensor: torch.Tensor) -> int:
    """A number that rises whenever torch writes to ``tensor``. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def checked_attribute(kind: str, name: Any, value: Any, count: int) -> torch.Tensor:
    """``value`` as an attribute of ``count`` nodes or edges."""
    if not isinstance(name, str):
        raise BadTypeError(f"The name of a {kind} attribute must be a string, but is {describe(name)}.")
    tensor = as_tensor(f"The {kind} attribute {name!r}", value, sparse=True)
    if tensor.ndim == 0 or tensor.shape[0] != count:
        raise BadGraphError(
            f"The {kind} attribute {name!r} has shape {tuple(tensor.shape)}, but needs one row for each of "
            f"the {count} {kind}s."
        )
    return tensor
