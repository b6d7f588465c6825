"""Binary search in columns that are sorted by time, which stands in for reading every edge's time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from gbpipes.core.csc import Csc, version_of
from gbpipes.core.schema import EdgeType
from gbpipes.kernels.cpu.time_ranges import all_in_time, is_sorted_by_time, last_of, time_ranges
from gbpipes.kernels.rules import DrawOptions, Filters


def filters_for(filters: Filters, edge_types: Sequence[EdgeType]) -> Filters | None:
    """``filters`` for edges of these types alone: without the times that none of them has."""
    if not (filters.without_edge_times or filters.without_node_times):
        return filters
    lacking = filters.without_edge_times, filters.without_node_times
    edges, nodes = (tuple(own.id for own in edge_types if own.id in ids) for ids in lacking)
    filters = filters._replace(without_edge_times=edges, without_node_times=nodes)
    if len(edges) == len(edge_types):
        filters = filters._replace(edge_times=None, without_edge_times=())
    if len(nodes) == len(edge_types):
        filters = filters._replace(node_times=None, without_node_times=())
    if filters.edge_times is not None or filters.node_times is not None:
        return filters
    return None if filters.weights is None and filters.banned is None else filters._replace(before=None, after=None)


def narrow(
    csc: Csc, edge_type: EdgeType, ranges: torch.Tensor, filters: Filters, draw: DrawOptions
) -> tuple[torch.Tensor, bool]:
    """The part of each range that a search leaves to choose from, and whether all of that is eligible."""
    assert filters.before is not None
    exact = filters.weights is None and filters.banned is None
    for times, of_nodes in _times_of(filters, edge_type):
        sources = csc.indices if of_nodes else None
        if _is_sorted(csc, edge_type, times, sources):
            ranges = time_ranges(ranges, times, sources, filters.before, filters.after)
        else:
            exact = False
    return last_of(ranges, draw.fanout) if exact and draw.latest and draw.fanout >= 0 else ranges, exact


def are_in_time(csc: Csc, edge_type: EdgeType, picked: Sequence[torch.Tensor], filters: Filters) -> bool:
    """Whether a search was right. Times can be overwritten unnoticed, through NumPy or a shared file."""
    assert filters.before is not None
    (indptr, positions, sources), (first, size) = picked, csc.schema.nodes[edge_type.source]
    for times, of_nodes in _times_of(filters, edge_type):
        table, rows = (times[first : first + size], sources) if of_nodes else (times, positions)
        if not all_in_time(indptr, rows, table, filters.before, filters.after):
            return False
    return True


def _times_of(filters: Filters, edge_type: EdgeType) -> Iterator[tuple[torch.Tensor, bool]]:
    """The times that limit edges of this type, each with whether it is by node."""
    if filters.edge_times is not None and edge_type.id not in filters.without_edge_times:
        yield filters.edge_times, False
    if filters.node_times is not None and edge_type.id not in filters.without_node_times:
        yield filters.node_times, True


def _is_sorted(csc: Csc, edge_type: EdgeType, times: torch.Tensor, sources: torch.Tensor | None) -> bool:
    """The answer is kept until the times change."""
    versions = version_of(times), None if sources is None else version_of(sources)
    key = "sorted", times.data_ptr(), times.stride(), versions, edge_type.id
    if key not in csc.cache:
        indptr, types = csc.offsets_of(edge_type.destination), csc.parts.type_per_edge
        # The times are held, so that no others get their address.
        csc.cache[key] = is_sorted_by_time(indptr, types, edge_type.id, times, sources), times
    return csc.cache[key][0]
