"""Out-edges: the reversed copy of a graph, and degrees in both directions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.core.csc import Csc
from gbpipes.core.types import ORIGINAL_EDGE_ID, TypeName, reverse_type
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.transpose import add_out_degrees, transpose
from gbpipes.kernels.pinning import pin
from gbpipes.kernels.rules import ALL_EDGES


class Reversed(NamedTuple):
    """A graph with every edge reversed, on the CPU."""

    csc: Csc
    """Its types keep their IDs, the sources of a column ascend within each type, and its edges have no attributes."""
    positions: torch.Tensor
    """(edges,) the position of each of its edges in the original graph's ``indices``."""


def reversed_pairs(pairs: Mapping[TypeName, tuple[Any, Any]]) -> dict[TypeName, tuple[Any, Any]]:
    """``(sources, destinations)`` by type, as they are spelled in the reversed graph."""
    return {reverse_type(name): (ends[1], ends[0]) for name, ends in pairs.items()}


def on_host(csc: Csc) -> Csc:
    """``csc``, or if it is on a GPU a copy that CPU kernels can read."""
    return csc if csc.indices.is_cpu else csc.derived("host", lambda: csc.map(lambda array: array.cpu()))


def edge_ranges(csc: Csc, edge_type: TypeName, nodes: Array | None = None) -> Array:
    """(2, nodes) where each node's in-edges of one type start and end. ``nodes`` are graph IDs, by default all."""
    schema, relation = csc.schema, csc.schema.edges[edge_type]
    first, count = schema.nodes[relation.destination]
    columns = torch.from_numpy(np.arange(count) if nodes is None else nodes)
    ranges = cpu.column_ranges(csc.indptr, columns, first, count, len(csc.indices))
    siblings = schema.edges_into[relation.destination]
    if csc.parts.type_per_edge is not None:
        ranges = cpu.type_ranges(ranges, csc.parts.type_per_edge, [e.id for e in siblings])[siblings.index(relation)]
    return ranges.numpy()


def listed_edges(csc: Csc, edge_type: TypeName, ranges: Array) -> tuple[Array, Array, Array]:
    """Every edge in some `edge_ranges`: the number of its range, its position, and its source's graph ID."""
    sources = csc.schema.nodes[csc.schema.edges[edge_type].source]
    _, positions, ids = cpu.pick_edges(torch.from_numpy(ranges), csc.indices, ALL_EDGES, None, *sources, torch.int64)
    return np.repeat(np.arange(ranges.shape[1]), ranges[1] - ranges[0]), positions.numpy(), ids.numpy()


def degrees(csc: Csc, edge_type: TypeName, of_sources: bool) -> Array:
    """The number of edges of one type that each source has, or each destination."""
    ranges = edge_ranges(csc, edge_type)
    if not of_sources:
        return ranges[1] - ranges[0]
    first, count = csc.schema.nodes[csc.schema.edges[edge_type].source]
    counts = np.zeros(count, np.int64)
    add_out_degrees(ranges, csc.indices.numpy(), first, counts)
    return counts


def reversed_edges(csc: Csc) -> Reversed:
    """The reversed graph. It is built once, and takes twice the memory of ``indices``."""
    return csc.derived("reversed", lambda: _reverse(on_host(csc)))


def _reverse(csc: Csc) -> Reversed:
    schema = csc.schema
    blocks = [
        (edge_ranges(csc, name), schema.nodes[e.destination].first, *schema.nodes[e.source])
        for name, e in schema.edges.items()
    ]
    indptr, indices, positions = map(torch.from_numpy, transpose(blocks, csc.indptr.numpy(), csc.indices.numpy()))
    parts = csc.parts._replace(csc_indptr=indptr, indices=indices, edge_attributes=None, attribute_info=None)
    if parts.edge_type_to_id is not None:
        parts = parts._replace(
            edge_type_to_id={str(reverse_type(name)): i for name, i in parts.edge_type_to_id.items()}
        )
    if csc.parts.type_per_edge is not None:
        parts = parts._replace(type_per_edge=cpu.take_rows(csc.parts.type_per_edge, positions))
    return Reversed(Csc(parts), positions)


def reversed_graph(csc: Csc, attributes: list[str | None]) -> Csc:
    """The reversed graph, on its own device, with these edge attributes and the original graph's edge IDs."""
    turned, positions = reversed_edges(csc)
    kept = {ORIGINAL_EDGE_ID: positions}
    for name in [*attributes, ORIGINAL_EDGE_ID if csc.has_edge_ids else None]:
        if name is not None:
            kept[name] = cpu.take_rows(csc.attribute("edge", name).detach().cpu(), positions)
    pinned = csc.indices.is_cpu and csc.indptr.is_pinned()
    parts = csc.current_parts()
    parts = turned.parts._replace(
        node_attributes=parts.node_attributes, edge_attributes=kept, attribute_info=parts.attribute_info
    )
    return Csc(parts).map(pin if pinned else lambda array: array.to(csc.indices.device))
