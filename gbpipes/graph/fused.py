"""The graph that samplers read."""

from __future__ import annotations

import operator
import os
from typing import Any, Generic, TypeVar

import torch

from gbpipes.core.csc import AttributeInfo, Csc, Parts, format_version, stored_parts, with_info
from gbpipes.core.errors import BadTypeError, check_choice, check_device, describe
from gbpipes.core.trees import allow_in_torch_load
from gbpipes.graph.attributes import join_attribute
from gbpipes.graph.input_order import InputEdges, input_edges
from gbpipes.graph.methods import SamplingMethods
from gbpipes.graph.parts import check_contents, check_layout
from gbpipes.kernels.cpu.buffers import release_with
from gbpipes.kernels.pinning import pin

_T = TypeVar("_T")


class _Part(Generic[_T]):
    """A part of the graph. Assigning validates the whole, and changes nothing if that fails."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, graph: Any, owner: type | None = None) -> _T:
        return self if graph is None else getattr(csc_of(graph).parts, self.name)  # type: ignore[return-value]

    def __set__(self, graph: FusedCSCSamplingGraph, value: _T) -> None:
        csc = csc_of(graph)
        parts = check_layout(csc.parts._replace(**{self.name: value}))  # type: ignore[arg-type]
        if not self.name.endswith("attributes"):
            check_contents(parts)
        csc.assign(csc.current_parts(parts))


class SamplingGraph:
    """The base class of graphs that samplers accept."""


class GraphSizes:
    """The numbers of a graph's nodes and edges."""

    _csc: Csc

    @property
    def total_num_nodes(self) -> int:
        """The number of nodes of all types."""
        return self._csc.schema.num_nodes

    @property
    def num_nodes(self) -> Any:
        """The number of nodes: an int, or a dict over all node types."""
        names = self._csc.parts.node_type_to_id
        return self.total_num_nodes if names is None else {name: self._csc.schema.nodes[name].size for name in names}

    @property
    def num_edges(self) -> Any:
        """The number of edges: an int, or a dict over all edge types."""
        counts = self._csc.edge_counts()
        if not self._csc.schema.typed:
            return counts[None]
        return {name: counts[name] for name in self._csc.parts.edge_type_to_id or ()}


class FusedCSCSamplingGraph(SamplingMethods, GraphSizes, SamplingGraph):
    """A graph in compressed sparse columns: column ``v`` lists the sources of the edges into ``v``.

    All node types share one range of *fused* IDs, cut by ``node_type_offset``, and the edges of a column are
    sorted by type. Dicts by type, in arguments and results, hold *graph* IDs, which count from 0 within the type.
    Build one with `from_edges`, or from its arrays with `fused_csc_sampling_graph`, whose arguments this
    takes and keeps as assignable properties.
    """

    csc_indptr = _Part[torch.Tensor]()
    indices = _Part[torch.Tensor]()
    node_type_offset = _Part[torch.Tensor | None]()
    type_per_edge = _Part[torch.Tensor | None]()
    node_type_to_id = _Part[dict[str, int] | None]()
    edge_type_to_id = _Part[dict[str, int] | None]()
    node_attributes = _Part[dict[str, torch.Tensor] | None]()
    edge_attributes = _Part[dict[str, torch.Tensor] | None]()

    def __init__(self, *parts: Any, **named_parts: Any) -> None:
        checked = check_layout(Parts(*parts, **named_parts))
        check_contents(checked)
        _wrap(self, Csc(checked))

    def __getstate__(self) -> dict[str, Any]:
        # Stored pickles also name this class and its module, so neither can be renamed.
        parts = self._csc.current_parts()
        return {"version": format_version(parts.attribute_info), **parts._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _wrap(self, Csc(check_layout(stored_parts(state))))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(num_nodes={self.num_nodes}, num_edges={self.num_edges}, "
            f"node_attributes={list(self.node_attributes or ())}, edge_attributes={list(self.edge_attributes or ())})"
        )

    @property
    def total_num_edges(self) -> int:
        """The number of edges of all types."""
        return len(self.indices)

    def node_attribute(self, name: str | None) -> torch.Tensor | None:
        """The attribute ``name``, with a row for each fused node ID. No name gives ``None``."""
        return None if name is None else self._csc.attribute("node", name)

    def edge_attribute(self, name: str | None) -> torch.Tensor | None:
        """The attribute ``name``, with a row for each position in ``indices``. No name gives ``None``."""
        return None if name is None else self._csc.attribute("edge", name)

    def add_node_attribute(self, name: str, tensor: Any) -> None:
        """Add or replace a node attribute, with a row for each fused node ID."""
        self._add_attribute("node", name, tensor, self.total_num_nodes)

    def add_edge_attribute(self, name: str, tensor: Any) -> None:
        """Add or replace an edge attribute, whose rows follow ``indices``."""
        self._add_attribute("edge", name, tensor, self.total_num_edges)

    def _add_attribute(self, kind: str, name: str, value: Any, count: int) -> None:
        joined, part = join_attribute(kind, name, {None: value}, {None: count}), f"{kind}_attributes"
        setattr(self, part, {**(getattr(self, part) or {}), name: joined.values})
        if joined.unit is not None:
            self._csc.assign(with_info(self._csc.parts, kind, name, AttributeInfo(unit=joined.unit)))

    def edges(self, edge_type: Any = None) -> InputEdges:
        """``(sources, destinations, attributes)`` of one type's edges, in the order of the input, on the CPU.

        IDs count within their types. ``attributes`` has, by name, those that the type has, ``ORIGINAL_EDGE_ID``
        included. The reverse that ``undirected`` adds to an edge within one node type is next to it.

        >>> import gbpipes as gb
        >>> sources, destinations, attributes = gb.from_edges(([2, 0], [1, 0]), edge_attributes={"t": [5, 7]}).edges()
        >>> sources.tolist(), destinations.tolist(), attributes["t"].tolist()
        ([2, 0], [1, 0], [5, 7])
        """
        return input_edges(self._csc, edge_type)

    def attribute_types(self, domain: str, name: str) -> list[str | None]:
        """The types that have the ``"node"`` or ``"edge"`` attribute ``name``. An untyped graph gives ``[None]``."""
        schema = self._csc.schema
        types, absent = schema.nodes if domain == "node" else schema.edges, self._info(domain, name).absent
        return [key for i, key in enumerate(types) if i not in absent]

    def time_unit(self, domain: str, name: str) -> str | None:
        """``"s"``, ``"ms"``, ``"us"`` or ``"ns"`` if the ``"node"`` or ``"edge"`` attribute ``name`` came as dates."""
        return self._info(domain, name).unit

    def _info(self, domain: str, name: str) -> AttributeInfo:
        self._csc.attribute(check_choice("domain", domain, ("node", "edge")), name)
        return self._csc.info(domain, name)

    def to(self, device: torch.device | str | int) -> FusedCSCSamplingGraph:
        """A new graph on ``device``, or in page-locked host memory for ``"pinned"``."""
        move = pin if device == "pinned" else operator.methodcaller("to", check_device(device))
        return from_csc(self._csc.map(move), type(self))

    def pin_memory_(self) -> FusedCSCSamplingGraph:
        """Page-lock the graph's memory, which a GPU can then sample from directly, and return this graph."""
        self._csc.assign(self._csc.map(lambda array: pin(array, in_place=True)).parts)
        return self

    def is_pinned(self) -> bool:
        """Whether the graph is in page-locked host memory."""
        return self.csc_indptr.is_pinned()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the graph to ``folder`` as plain arrays, atomically. `load_graph` opens it."""
        from gbpipes.graph.folder import save_graph

        save_graph(self, folder)

    def copy_to_shared_memory(self, shared_memory_name: str) -> FusedCSCSamplingGraph:
        """A copy in named shared memory, which `load_from_shared_memory` maps in any process.

        The name lasts until the returned graph is collected.
        """
        from gbpipes.graph.shared_memory import copy_to_shared_memory

        return copy_to_shared_memory(self, shared_memory_name)


allow_in_torch_load(FusedCSCSamplingGraph)


def fused_csc_sampling_graph(
    csc_indptr: torch.Tensor,
    indices: torch.Tensor,
    node_type_offset: torch.Tensor | None = None,
    type_per_edge: torch.Tensor | None = None,
    node_type_to_id: dict[str, int] | None = None,
    edge_type_to_id: dict[str, int] | None = None,
    node_attributes: dict[str, torch.Tensor] | None = None,
    edge_attributes: dict[str, torch.Tensor] | None = None,
) -> FusedCSCSamplingGraph:
    """Validate CSC arrays and wrap them. Contiguous int32 and int64 tensors are not copied.

    Args:
        csc_indptr: (N + 1,) offsets: the edges into node ``v`` are at ``csc_indptr[v]:csc_indptr[v + 1]``.
        indices: (E,) the fused ID of each edge's source.
        node_type_offset: (types + 1,) type ``t`` owns the IDs from entry ``t`` up to entry ``t + 1``.
        type_per_edge: (E,) edge type IDs, sorted within each column.
        node_type_to_id: The ID of each node type, counting from 0.
        edge_type_to_id: The ID of each ``"source:relation:destination"``, counting from 0.
        node_attributes: Tensors with a row for each fused ID.
        edge_attributes: Tensors with a row for each position in ``indices``.

    >>> fused_csc_sampling_graph(torch.tensor([0, 2, 3, 3]), torch.tensor([1, 2, 0])).num_edges
    3
    """
    types = node_type_offset, type_per_edge, node_type_to_id, edge_type_to_id
    return FusedCSCSamplingGraph(csc_indptr, indices, *types, node_attributes, edge_attributes)


def csc_of(graph: Any) -> Csc:
    """The arrays and schema inside a graph, which is checked to be one."""
    return check_graph(graph)._csc


def from_csc(csc: Csc, cls: type[FusedCSCSamplingGraph] = FusedCSCSamplingGraph) -> FusedCSCSamplingGraph:
    """The public graph that wraps ``csc``."""
    return _wrap(cls.__new__(cls), csc)


def from_parts(parts: Parts) -> FusedCSCSamplingGraph:
    """A graph of arrays whose contents were checked before, and are not read again. Kernels check what they read."""
    return from_csc(Csc(check_layout(parts)))


def _wrap(graph: FusedCSCSamplingGraph, csc: Csc) -> FusedCSCSamplingGraph:
    graph._csc = csc
    release_with(graph)
    return graph


def check_graph(graph: Any) -> FusedCSCSamplingGraph:
    """Return ``graph`` if samplers can read it."""
    if not isinstance(graph, FusedCSCSamplingGraph):
        if isinstance(graph, GraphSizes):
            raise BadTypeError(f"This needs a whole graph, but got {describe(graph)}. Use load_graph, which maps one.")
        raise BadTypeError(
            f"graph must be a FusedCSCSamplingGraph, but is {describe(graph)}. "
            "Build one with from_edges, from_pyg or from_dglgraph."
        )
    return graph
