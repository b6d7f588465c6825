"""Reading a graph against the direction in which it is stored."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.core.types import ORIGINAL_EDGE_ID, TypeName
from gbpipes.graph.edges import reverse_type
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.transpose import add_out_degrees, transpose


class Reversed(NamedTuple):
    """A graph with every edge turned round, on the CPU."""

    graph: FusedCSCSamplingGraph
    """Its types keep their IDs, the sources of a column ascend within each type, and its edges have no attributes."""
    positions: torch.Tensor
    """Where each of its edges is in the first graph."""


def reversed_name(edge_type: TypeName) -> TypeName:
    """``b:rev_r:a`` for ``a:r:b``."""
    return None if edge_type is None else reverse_type(edge_type)


def reversed_pairs(pairs: Mapping[TypeName, tuple[Any, Any]]) -> dict[TypeName, tuple[Any, Any]]:
    """``(sources, destinations)`` by type, as they are spelled in the reversed graph."""
    return {reversed_name(name): (ends[1], ends[0]) for name, ends in pairs.items()}


def on_host(graph: FusedCSCSamplingGraph) -> FusedCSCSamplingGraph:
    """``graph``, or if it is on a GPU a copy that CPU kernels can read."""
    return graph if graph.indices.is_cpu else derived(graph, "host", lambda: graph.to("cpu"))


def derived(graph: FusedCSCSamplingGraph, name: Any, build: Callable[[], Any]) -> Any:
    """``build()``, which one thread works out and the graph keeps until its edges change."""
    version = [0 if part.is_inference() else part._version for part in graph._parts[:2]]
    with graph._derived.setdefault("lock", threading.RLock()):
        if graph._derived.get(name, (None,))[0] != version:
            graph._derived[name] = version, build()
        return graph._derived[name][1]


def edge_ranges(graph: FusedCSCSamplingGraph, edge_type: TypeName, nodes: Array | None = None) -> Array:
    """Where the edges of one type into ``nodes`` start and end. By default, into every node that they can lead to."""
    schema, relation = graph._schema, graph._schema.edges[edge_type]
    first, count = schema.nodes[relation.destination]
    columns = torch.from_numpy(np.arange(count) if nodes is None else nodes)
    ranges = cpu.column_ranges(graph.csc_indptr, columns, first, count, graph.total_num_edges)
    siblings = schema.edges_into[relation.destination]
    if graph.type_per_edge is not None:
        ranges = cpu.type_ranges(ranges, graph.type_per_edge, [e.id for e in siblings])[siblings.index(relation)]
    return ranges.numpy()


def degrees(graph: FusedCSCSamplingGraph, edge_type: TypeName, of_sources: bool) -> Array:
    """The number of edges of one type that each source has, or each destination."""
    ranges = edge_ranges(graph, edge_type)
    if not of_sources:
        return ranges[1] - ranges[0]
    first, count = graph._schema.nodes[graph._schema.edges[edge_type].source]
    counts = np.zeros(count, np.int64)
    add_out_degrees(ranges, graph.indices.numpy(), first, counts)
    return counts


def reversed_edges(graph: FusedCSCSamplingGraph) -> Reversed:
    """The graph turned round. It is built once, and takes twice the memory of ``indices``."""
    return derived(graph, "reversed", lambda: _reverse(on_host(graph)))


def _reverse(graph: FusedCSCSamplingGraph) -> Reversed:
    schema = graph._schema
    blocks = [
        (edge_ranges(graph, name), schema.nodes[e.destination].first, *schema.nodes[e.source])
        for name, e in schema.edges.items()
    ]
    indptr, indices, positions = map(
        torch.from_numpy, transpose(blocks, graph.csc_indptr.numpy(), graph.indices.numpy())
    )
    parts = graph._parts._replace(csc_indptr=indptr, indices=indices, edge_attributes=None)
    if graph.edge_type_to_id is not None:
        parts = parts._replace(edge_type_to_id={reverse_type(name): i for name, i in graph.edge_type_to_id.items()})
    if graph.type_per_edge is not None:
        parts = parts._replace(type_per_edge=cpu.take_rows(graph.type_per_edge, positions))
    return Reversed(FusedCSCSamplingGraph._trusting(parts), positions)


def reversed_graph(graph: FusedCSCSamplingGraph, attributes: list[str | None]) -> FusedCSCSamplingGraph:
    """The graph turned round, on its own device, with these edge attributes and the first graph's edge IDs."""
    turned, positions = reversed_edges(graph)
    kept = {ORIGINAL_EDGE_ID: positions}
    for name in [*attributes, ORIGINAL_EDGE_ID if graph._has_edge_ids else None]:
        values = graph.edge_attribute(name)
        if name is not None and values is not None:
            kept[name] = cpu.take_rows(values.detach().cpu(), positions)
    turned = turned._trusting(turned._parts._replace(edge_attributes=kept))
    return turned.to("pinned" if graph.indices.is_cpu and graph.is_pinned() else graph.indices.device)
