"""One hop: choosing in-edges for each node of a frontier."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from gbpipes.core.errors import BadTypeError, BadValueError, check_int, describe
from gbpipes.core.types import ORIGINAL_EDGE_ID, Tensors, TypeName, as_id_vector, as_ids, of_type, type_name
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.kernels import backend
from gbpipes.kernels.cpu.ranges import all_in_time, is_sorted_by_time, time_ranges
from gbpipes.kernels.rules import STREAMS_PER_HOP, DrawOptions, Filters
from gbpipes.kernels.vectors import with_owners

Fanouts = tuple[int, ...]
"""One budget for all of a node's edges, or one for each edge type in the order of their IDs."""

_WEIGHT_DTYPES = (torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Picked(NamedTuple):
    """The edges of one type that a hop chose, with a column for each frontier node of its destination type."""

    indptr: torch.Tensor
    positions: torch.Tensor
    """In the graph's ``indices``."""
    sources: torch.Tensor
    """IDs within the source type."""


class Eligibility(NamedTuple):
    """What a hop may choose from, beyond being an in-edge."""

    filters: Filters
    """Everything that is not by column."""
    before: Tensors | None = None
    after: Tensors | None = None
    owners: Tensors | None = None
    """Of the frontier's nodes, if each is banned only its owner's edges."""


def sample_hop(
    graph: FusedCSCSamplingGraph,
    frontier: Tensors,
    fanouts: Fanouts,
    draw: DrawOptions,
    eligible: Eligibility | None = None,
) -> dict[TypeName, Picked]:
    """Sample the edges into ``frontier``, which has every node type, in the dtype of the graph's ``indices``.

    ``draw.stream`` is the hop's number, and its fanout is not read. The result has every edge type, in ID order.
    """
    schema, (indptr, indices, _, type_per_edge, *_) = graph._schema, graph._parts
    picked = {}
    for node_type, nodes in frontier.items():
        kernels, edge_types = backend(nodes), schema.edges_into[node_type]
        whole = kernels.column_ranges(indptr, nodes, *schema.nodes[node_type], indices.shape[0])
        parts = (
            [whole] if type_per_edge is None else kernels.type_ranges(whole, type_per_edge, [e.id for e in edge_types])
        )
        filters = None if eligible is None else _column_filters(graph, eligible, node_type, nodes)
        if len(fanouts) == 1 and len(edge_types) > 1:
            together = _pick(
                graph, whole, _for(draw, fanouts[0], edge_types[0].id), filters, (0, schema.num_nodes), True
            )
            for edge_type, ranges in zip(edge_types, parts):
                picked[edge_type.name] = Picked(
                    *kernels.edges_within(together, ranges, *schema.nodes[edge_type.source])
                )
            continue
        for edge_type, ranges in zip(edge_types, parts):
            own = _for(draw, fanouts[edge_type.id if len(fanouts) > 1 else 0], edge_type.id)
            picked[edge_type.name] = _pick(graph, ranges, own, filters, schema.nodes[edge_type.source], False)
    return {name: picked[name] for name in schema.edges}


def _for(draw: DrawOptions, fanout: int, edge_type: int) -> DrawOptions:
    """LABOR shares a source's variate between edge types. Plain sampling gives each its own stream."""
    stream = draw.stream if draw.labor else draw.stream * STREAMS_PER_HOP + edge_type
    return DrawOptions(fanout, draw.replace, draw.key, stream, *draw[4:])


def _column_filters(
    graph: FusedCSCSamplingGraph, eligible: Eligibility, node_type: TypeName, nodes: torch.Tensor
) -> Filters:
    filters = eligible.filters
    if eligible.before is not None:
        after = None if eligible.after is None else eligible.after[node_type]
        filters = filters._replace(before=eligible.before[node_type], after=after)
    if filters.banned is not None:
        columns = nodes.long() + graph._schema.nodes[node_type].first
        if eligible.owners is not None:
            columns = with_owners(columns, eligible.owners[node_type])
        filters = filters._replace(columns=columns, type_per_edge=graph.type_per_edge)
    return filters


def _pick(
    graph: FusedCSCSamplingGraph,
    ranges: torch.Tensor,
    draw: DrawOptions,
    filters: Filters | None,
    sources: tuple[int, int],
    across_types: bool,
) -> Picked:
    indptr, indices = graph._parts[:2]
    pick_edges = backend(ranges).pick_edges
    if filters is not None and filters.before is not None and filters.edge_times is not None and ranges.is_cpu:
        times, limits = filters.edge_times, (filters.before, filters.after)
        others = filters.weights is not None or filters.node_times is not None or filters.banned is not None
        if _is_sorted(graph, times, across_types):
            narrowed = time_ranges(ranges, times, *limits, draw.fanout if draw.latest and not others else -1)
            picked = Picked(*pick_edges(narrowed, indices, draw, filters if others else None, *sources, indptr.dtype))
            # Times can be overwritten unnoticed, through NumPy or a shared file. That must not leak the future.
            if others or all_in_time(picked.indptr, picked.positions, times, *limits):
                return picked
    return Picked(*pick_edges(ranges, indices, draw, filters, *sources, indptr.dtype))


def _is_sorted(graph: FusedCSCSamplingGraph, times: torch.Tensor, across_types: bool) -> bool:
    """Whether binary search can stand in for reading every time. The answer is kept until the times change."""
    key = "sorted", times.data_ptr(), times.stride(), 0 if times.is_inference() else times._version, across_types
    if key not in graph._derived:
        types = None if across_types else graph.type_per_edge
        # The times are held, so that no others get their address.
        graph._derived[key] = is_sorted_by_time(graph.csc_indptr, types, times), times
    return graph._derived[key][0]


def edge_ids_at(graph: FusedCSCSamplingGraph, positions: Tensors) -> Tensors:
    """The ``ORIGINAL_EDGE_ID`` at each of these positions, or the positions if the graph has none."""
    if not graph._has_edge_ids:
        return positions
    ids = graph.edge_attribute(ORIGINAL_EDGE_ID)
    return {name: backend(places).take_rows(ids, places) for name, places in positions.items()}


def ids_are_positions(graph: FusedCSCSamplingGraph) -> bool:
    """Whether `edge_ids_at` gives positions that are not in the order of the user's edge features."""
    return not graph._has_edge_ids and (len(graph._schema.edges) > 1 or graph._edge_order_lost)


def node_ids(graph: FusedCSCSamplingGraph, node_type: TypeName, ids: Any) -> torch.Tensor:
    """``ids`` of any integer dtype and shape, checked against the type's range, in the dtype of ``indices``."""
    size, indices = graph._schema.node_range(node_type).size, graph._parts.indices
    ids = as_ids(f"Seeds{of_type(node_type)}", ids)
    if ids.device != indices.device and not (ids.is_cuda and indices.is_pinned()):
        raise BadValueError(
            f"The seeds are on {ids.device} but the graph is on {indices.device}. To sample on a GPU, move or pin "
            "the graph with graph.to(), and put copy_to directly after the item sampler. Otherwise put copy_to last."
        )
    backend(ids).check_ids(ids, size, "Node" if node_type is None else f"{node_type!r} node")
    return ids if ids.dtype == indices.dtype else ids.to(indices.dtype)


def with_every_type(graph: FusedCSCSamplingGraph, values: Tensors, dtype: torch.dtype) -> Tensors:
    """``values`` in the order of the graph's node types, with an empty tensor for each absent one."""
    if not graph._schema.typed and values:
        return values
    device = next(iter(values.values()), graph.indices).device
    return {
        name: values[name] if name in values else torch.empty(0, dtype=dtype, device=device)
        for name in graph._schema.nodes
    }


def parse_fanouts(graph: FusedCSCSamplingGraph, fanout: Any) -> Fanouts:
    """One layer's fanouts, from an int, a vector by edge type ID, or a dict by edge type."""
    edge_types = graph._schema.edges
    if isinstance(fanout, Mapping):
        named = {graph._schema.edge_type(type_name(name)).name: value for name, value in fanout.items()}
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
    graph: FusedCSCSamplingGraph, weights: str | None, node_times: str | None = None, edge_times: str | None = None
) -> Filters | None:
    """The graph's attributes of these names, checked and ready for the kernels. ``None`` if there is no name."""
    if weights is None and node_times is None and edge_times is None:
        return None
    return Filters(
        weights=_vector(graph, weights, graph.edge_attribute(weights), _WEIGHT_DTYPES, "Sampling weights"),
        edge_times=_vector(graph, edge_times, graph.edge_attribute(edge_times), (torch.int64,), "Timestamps"),
        node_times=_vector(graph, node_times, graph.node_attribute(node_times), (torch.int64,), "Timestamps"),
    )


class BadDtypeError(BadTypeError, RuntimeError):
    """GraphBolt raises ``AssertionError`` for the dtype of weights, and ``RuntimeError`` for that of times."""


def _vector(
    graph: FusedCSCSamplingGraph, name: str | None, values: torch.Tensor | None, dtypes: tuple[Any, ...], role: str
) -> Any:
    if values is None:
        return None
    if values.dtype not in dtypes or values.numel() != values.shape[0]:
        raise BadDtypeError(
            f"{role} must be one number a row, of dtype {' or '.join(map(str, dtypes))}, "
            f"but the attribute {name!r} is {describe(values)}. Convert it."
        )
    vector = values.detach().reshape(-1)
    if vector.is_contiguous() or (vector.is_cpu and not graph.indices.is_pinned()):
        return vector  # CPU kernels read a column of a wider table in place, where a copy would be made for each batch
    return vector.contiguous()
