"""One hop: choosing in-edges for each node of a frontier."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadValueError, check_int, describe
from gbpipes.core.schema import EdgeType
from gbpipes.core.types import ORIGINAL_EDGE_ID, Tensors, TypeName, as_id_vector, as_ids, of_type, type_name
from gbpipes.kernels import backend
from gbpipes.kernels.cpu.paging import reads_cold_files, request_rows
from gbpipes.kernels.rules import STREAMS_PER_HOP, DrawOptions, Filters
from gbpipes.kernels.vectors import with_owners
from gbpipes.sampling.time_search import are_in_time, filters_for, narrow
from gbpipes.sampling.times import TIME_DTYPES, BadDtypeError

Fanouts = tuple[int, ...]
"""One budget for all of a node's edges, or one for each edge type in the order of their IDs."""

_WEIGHT_DTYPES = (torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class SampledEdges(NamedTuple):
    """The edges of one type that a hop chose, with a column for each frontier node of its destination type."""

    indptr: torch.Tensor
    positions: Any
    """(edges,) positions in the graph's ``indices``, or ``None`` for edges that are not the graph's."""
    sources: torch.Tensor
    """(edges,) graph IDs."""


class Hop(NamedTuple):
    """The result of one hop: its edges by type, not yet compacted."""

    edges: dict[TypeName, SampledEdges]
    attributes: Mapping[str, Tensors] = {}
    """By name and edge type, tensors with a row for each edge, which become attributes of the layer."""
    edge_ids: Tensors | None = None
    """By edge type, if they came with the edges and cannot be looked up by position."""


class Eligibility(NamedTuple):
    """The conditions that an in-edge must meet to be sampled."""

    filters: Filters
    """Those that are the same for every frontier node: weights, the graph's times and banned edges."""
    before: Tensors | None = None
    after: Tensors | None = None
    """For each frontier node, the times that its edges must lie strictly between."""
    owners: Tensors | None = None
    """For each frontier node, the number of its seed link, if an edge is banned only in that link's subgraph."""


def sample_hop(
    csc: Csc,
    frontier: Tensors,
    fanouts: Fanouts,
    draw: DrawOptions,
    eligible: Eligibility | None = None,
    numbers: Tensors | None = None,
) -> Hop:
    """Sample the edges into ``frontier``, which has graph IDs of every node type, in the dtype of ``indices``.

    ``draw.stream`` is the hop's number, and its fanout is not read. The result has every edge type, in ID order.
    If these nodes are part of a larger frontier, and must draw as they would there, ``numbers`` has their places in it.
    """
    schema, (indptr, indices, _, type_per_edge, *_) = csc.schema, csc.parts
    picked: dict[TypeName, SampledEdges] = {}
    for node_type, nodes in frontier.items():
        kernels, edge_types = backend(nodes), schema.edges_into[node_type]
        first, size = schema.nodes[node_type]
        whole = kernels.column_ranges(indptr, nodes, first - csc.first_column, size, indices.shape[0])
        if numbers is not None:
            draw = draw._replace(numbers=numbers[node_type])
        parts = (
            [whole] if type_per_edge is None else kernels.type_ranges(whole, type_per_edge, [e.id for e in edge_types])
        )
        filters = None if eligible is None else _column_filters(csc, eligible, node_type, nodes)
        if len(fanouts) == 1 and len(edge_types) > 1:
            picked |= _pick_together(
                csc, edge_types, whole, parts, _typed_draw(draw, fanouts[0], edge_types[0].id), filters
            )
            continue
        for edge_type, ranges in zip(edge_types, parts):
            own = _typed_draw(draw, fanouts[edge_type.id if len(fanouts) > 1 else 0], edge_type.id)
            picked[edge_type.name] = _pick(csc, edge_type, ranges, own, filters)
    return Hop({name: picked[name] for name in schema.edges})


def _typed_draw(draw: DrawOptions, fanout: int, edge_type: int) -> DrawOptions:
    """``draw`` for one edge type. Each type has its own random stream, except in LABOR, where they share one."""
    stream = draw.stream if draw.labor else draw.stream * STREAMS_PER_HOP + edge_type
    return DrawOptions(fanout, draw.replace, draw.key, stream, *draw[4:])


def _column_filters(csc: Csc, eligible: Eligibility, node_type: TypeName, nodes: torch.Tensor) -> Filters:
    filters = eligible.filters
    if eligible.before is not None:
        after = None if eligible.after is None else eligible.after[node_type]
        filters = filters._replace(before=eligible.before[node_type], after=after)
    if filters.banned is not None:
        columns = nodes.long() + csc.schema.nodes[node_type].first
        if eligible.owners is not None:
            columns = with_owners(columns, eligible.owners[node_type])
        filters = filters._replace(columns=columns, type_per_edge=csc.parts.type_per_edge)
    return filters


def _pick(
    csc: Csc, edge_type: EdgeType, ranges: torch.Tensor, draw: DrawOptions, filters: Filters | None
) -> SampledEdges:
    """Pick within the ranges of one edge type."""
    pick_edges, rest = backend(ranges).pick_edges, (*csc.schema.nodes[edge_type.source], csc.indptr.dtype)
    if filters is not None and filters.before is not None:
        draw, filters = _for_types(draw, filters, [edge_type])
    if filters is not None and filters.before is not None and ranges.is_cpu:
        narrowed, exact = narrow(csc, edge_type, ranges, filters, draw)
        picked = SampledEdges(*pick_edges(narrowed, csc.indices, draw, None if exact else filters, *rest))
        if not exact or are_in_time(csc, edge_type, picked, filters):
            return picked
    return SampledEdges(*pick_edges(ranges, csc.indices, draw, filters, *rest))


def _pick_together(
    csc: Csc,
    edge_types: list[EdgeType],
    whole: torch.Tensor,
    parts: list[torch.Tensor],
    draw: DrawOptions,
    filters: Filters | None,
) -> dict[TypeName, SampledEdges]:
    """Pick within ``whole`` columns, under one budget for all their edge types, whose ranges are ``parts``."""
    kernels, nodes = backend(whole), csc.schema.nodes

    def pick(ranges: torch.Tensor, own: Filters | None) -> dict[TypeName, SampledEdges]:
        together = kernels.pick_edges(ranges, csc.indices, draw, own, 0, csc.schema.num_nodes, csc.indptr.dtype)
        return {
            edge_type.name: SampledEdges(*kernels.edges_within(together, part, *nodes[edge_type.source]))
            for edge_type, part in zip(edge_types, parts)
        }

    if filters is not None and filters.before is not None:
        draw, filters = _for_types(draw, filters, edge_types)
    if filters is not None and filters.before is not None and whole.is_cpu:
        pieces, exact = zip(*(narrow(csc, own, part, filters, draw) for own, part in zip(edge_types, parts)))
        if draw.latest or not all(exact):
            return pick(torch.stack(pieces) if any(map(operator.is_not, pieces, parts)) else whole, filters)
        picked = pick(torch.stack(pieces), None)
        if all(are_in_time(csc, own, picked[own.name], filters) for own in edge_types):
            return picked
    return pick(whole, filters)


def _for_types(draw: DrawOptions, filters: Filters, edge_types: list[EdgeType]) -> tuple[DrawOptions, Filters | None]:
    """Where these types have no time at all, none of their edges is the latest, and they are drawn uniformly."""
    own = filters_for(filters, edge_types)
    return draw._replace(latest=False) if draw.latest and (own is None or own.before is None) else draw, own


def edge_ids_at(csc: Csc, positions: Tensors) -> Tensors:
    """The ``ORIGINAL_EDGE_ID`` at each of these positions, or the positions if the graph has none."""
    if not csc.has_edge_ids:
        return positions
    ids = csc.attribute("edge", ORIGINAL_EDGE_ID)
    return {name: rows_at(ids, places) for name, places in positions.items()}


def rows_at(attribute: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Some rows of one of the graph's attributes."""
    if reads_cold_files.get() and attribute.layout is torch.strided:
        request_rows(attribute, places)
    return backend(places).take_rows(attribute, places)


def node_ids(csc: Csc, node_type: TypeName, ids: Any) -> torch.Tensor:
    """Graph IDs of any integer dtype and shape, checked against the type's range, in the dtype of ``indices``."""
    size, indices = (csc.schema.nodes.get(node_type) or csc.schema.node_range(node_type)).size, csc.indices
    if type(ids) is not torch.Tensor or ids.dtype != indices.dtype or ids.layout is not torch.strided:
        ids = as_ids(f"Seeds{of_type(node_type)}", ids)
    ids = ids.contiguous()
    readable = indices.is_cpu if ids.is_cpu else ids.device == indices.device or (ids.is_cuda and indices.is_pinned())
    if not readable:
        raise BadValueError(
            f"The seeds are on {ids.device} but the graph is on {indices.device}. To sample on a GPU, move or pin "
            "the graph with graph.to(), and put copy_to directly after the item sampler. Otherwise put copy_to last."
        )
    backend(ids).check_ids(ids, size, "Node" if node_type is None else f"{node_type!r} node")
    return ids if ids.dtype == indices.dtype else ids.to(indices.dtype)


def with_every_type(csc: Csc, values: Tensors, dtype: torch.dtype) -> Tensors:
    """``values`` in the order of the graph's node types, with an empty tensor for each absent one."""
    if not csc.schema.typed and values:
        return values
    device = next(iter(values.values()), csc.indices).device
    return {
        name: values[name] if name in values else torch.empty(0, dtype=dtype, device=device)
        for name in csc.schema.nodes
    }


def parse_fanouts(csc: Csc, fanout: Any) -> Fanouts:
    """One layer's fanouts, from an int, a vector by edge type ID, or a dict by edge type."""
    edge_types = csc.schema.edges
    if isinstance(fanout, Mapping):
        named = {csc.schema.edge_type(type_name(name)).name: value for name, value in fanout.items()}
        if len(named) != len(edge_types):
            missing = [name for name in edge_types if name not in named]
            raise BadValueError(f"The fanouts lack the edge types {missing}. Give 0 to sample none of a type.")
        values = [named[name] for name in edge_types]
    elif isinstance(fanout, (list, tuple)):
        values = list(fanout)
    elif getattr(fanout, "ndim", 0) > 0:
        values = as_id_vector("A layer's fanouts", fanout).tolist()
    else:
        values = [fanout]
    if len(values) not in (1, len(edge_types)):
        raise BadValueError(
            f"A layer needs one fanout, or one for each of the graph's {len(edge_types)} edge types, but has {values}."
        )
    return tuple(check_int("A fanout", value, -1) for value in values)


def attribute_filters(
    csc: Csc, weights: str | None, node_times: str | None = None, edge_times: str | None = None
) -> Filters | None:
    """The graph's attributes of these names, checked and ready for the kernels. ``None`` if there is no name."""
    if weights is None and node_times is None and edge_times is None:
        return None
    filters = Filters(
        weights=_vector(csc, "edge", weights, _WEIGHT_DTYPES, "Sampling weights"),
        edge_times=_vector(csc, "edge", edge_times, TIME_DTYPES, "Timestamps"),
        node_times=_vector(csc, "node", node_times, TIME_DTYPES, "Timestamps"),
    )
    if csc.parts.attribute_info is None:
        return filters
    untimed = {name for i, name in enumerate(csc.schema.nodes) if i in csc.info("node", node_times).absent}
    return filters._replace(
        type_per_edge=csc.parts.type_per_edge,
        without_edge_times=tuple(csc.info("edge", edge_times).absent),
        without_node_times=tuple(own.id for own in csc.schema.edges.values() if own.source in untimed),
    )


def _vector(csc: Csc, kind: str, name: str | None, dtypes: tuple[Any, ...], role: str) -> Any:
    if name is None:
        return None
    values = csc.attribute(kind, name)
    if values.dtype not in dtypes or values.numel() != values.shape[0]:
        raise BadDtypeError(
            f"{role} must be one number a row, of dtype {' or '.join(map(str, dtypes))}, "
            f"but the attribute {name!r} is {describe(values)}. Convert it."
        )
    vector = values.detach().reshape(-1)
    if vector.is_contiguous() or (vector.is_cpu and not csc.indices.is_pinned()):
        return vector  # CPU kernels read a column of a wider table in place, where a copy would be made for each batch
    return vector.contiguous()
