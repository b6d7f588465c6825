"""Choosing edges from a list of every eligible one: for times, banned edges, and LABOR's drift and replacement.

The list's length comes back to the host, so none of this runs under fixed bounds.
"""

from __future__ import annotations

import math

import torch

from gbpipes.kernels.bounds import first_true, read_sizes
from gbpipes.kernels.cuda.choose import Picked, choose
from gbpipes.kernels.cuda.gather import take_rows
from gbpipes.kernels.cuda.pairs import count_before, has_pairs, positions_of
from gbpipes.kernels.cuda.random import node_variates
from gbpipes.kernels.rules import COPY_SHIFT, DrawOptions, Filters, bad_source, bad_weight

_TYPE_BITS = 20  # a banned edge's source and type share one int64


def pick_listed(
    ranges: torch.Tensor,
    indices: torch.Tensor,
    draw: DrawOptions,
    filters: Filters,
    source_range: tuple[int, int],
    dtype: torch.dtype,
) -> Picked:
    """`pick_edges` for any draw and filters."""
    degrees = ranges[1] - ranges[0]
    ends = count_before(degrees)
    column = torch.repeat_interleave(degrees, output_size=read_sizes(ends[-1:])[0])
    edges = torch.arange(len(column), device=ranges.device) + (ranges[0] - ends[:-1])[column]
    nodes, (first, count) = take_rows(indices, edges), source_range
    if (bad := first_true((nodes < first) | (nodes > first + count - 1))) is not None:
        raise bad_source(int(edges[bad]), int(nodes[bad]), first, count)
    eligible, times, weights = _filter(filters, column, edges, nodes)
    before = count_before(eligible)
    # `choose` reads only the columns' lists, so it needs no count of them. The rest repeats the last edge.
    only_lists = not (draw.latest or draw.has_own_variates)
    kept = positions_of(before, len(edges) if only_lists else read_sizes(before[-1:])[0])
    ends, column, edges, nodes = before[ends], column[kept], edges[kept], nodes[kept]
    weights = None if weights is None else weights[kept]
    lists = torch.stack([ends[:-1], ends[1:]])
    drawing_as = _number_copies(column, nodes) if draw.labor and draw.split_parallel else nodes
    if draw.labor and draw.replace:
        indptr, places = _shared_draws(draw, lists, column, drawing_as, weights)
        wide = dtype if len(places) < 2**31 else torch.int64
        return indptr.to(wide), edges[places].to(wide), nodes[places] - first
    ranks = None
    if draw.latest and times is not None:
        ranks = len(edges) - 1 - times[kept].argsort(stable=True).argsort()
        weights = None
    elif draw.labor and (draw.second_share or draw.split_parallel):
        ranks = (_variates(draw, drawing_as) * 2.0**32).long()
    indptr, places, sources = choose(lists, nodes, draw, weights, source_range, dtype, ranks)
    return indptr, edges[places].to(places.dtype), sources


def _filter(
    filters: Filters, column: torch.Tensor, edges: torch.Tensor, nodes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Whether each edge is eligible, its time (the edge's own, or else its source's), and its weight."""
    eligible, times, weights = torch.ones_like(edges, dtype=torch.bool), None, None
    tables = (
        (filters.node_times, nodes, filters.without_node_times),
        (filters.edge_times, edges, filters.without_edge_times),
    )
    for table, ids, untimed_types in tables:
        if table is None or filters.before is None:
            continue
        own = take_rows(table, ids).to(filters.before.dtype)
        in_time = own < filters.before[column]
        if filters.after is not None:
            in_time &= own > filters.after[column]
        if untimed_types and filters.type_per_edge is not None:
            kinds = take_rows(filters.type_per_edge, edges)
            untimed = torch.stack([kinds == kind for kind in untimed_types]).any(0)
            oldest = -math.inf if own.is_floating_point() else -(2**63)
            own = own.masked_fill(untimed, oldest) if times is None else times.where(untimed, own)
            in_time |= untimed
        eligible, times = eligible & in_time, own
    if filters.banned is not None and filters.columns is not None:
        types, sources, destinations = filters.banned.to(edges.device).T
        codes = nodes.long() << _TYPE_BITS
        if filters.type_per_edge is not None:
            codes += take_rows(filters.type_per_edge, edges)
        eligible &= ~has_pairs(codes, filters.columns[column], (sources << _TYPE_BITS) + types, destinations)
    if filters.weights is not None:
        weights = take_rows(filters.weights, edges).double()
        if (bad := first_true(eligible & ~((weights >= 0) & (weights < math.inf)))) is not None:
            raise bad_weight(int(edges[bad]), float(weights[bad]))
        eligible &= weights > 0
    return eligible, times, weights


def _number_copies(column: torch.Tensor, nodes: torch.Tensor) -> torch.Tensor:
    """Tell parallel edges apart: each source gets its count of earlier copies in its column in its top bits."""
    pairs, order = ((column << COPY_SHIFT) + nodes).sort(stable=True)
    earlier = torch.arange(len(pairs), device=pairs.device) - torch.searchsorted(pairs, pairs)
    return nodes + (torch.empty_like(earlier).scatter_(0, order, earlier) << COPY_SHIFT)


def _variates(draw: DrawOptions, nodes: torch.Tensor) -> torch.Tensor:
    """LABOR's uniform variates, turned from those of the first key towards those of the second."""
    share = draw.second_share
    if share in (0, 1):
        return node_variates(draw.second_key if share else draw.key, draw.stream, nodes)
    start, end = (torch.special.ndtri(node_variates(key, draw.stream, nodes)) for key in (draw.key, draw.second_key))
    mixed = math.cos(share * math.pi / 2) * start + math.sin(share * math.pi / 2) * end
    return torch.special.ndtr(mixed).clamp_(2.0**-33, 1 - 2.0**-33)


def _shared_draws(
    draw: DrawOptions, lists: torch.Tensor, column: torch.Tensor, nodes: torch.Tensor, weights: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """LABOR with replacement: the first arrivals of a Poisson process for each edge, at the rate of its weight."""
    rates = torch.ones_like(nodes, dtype=torch.float64) if weights is None else weights
    arrivals, drawn = -torch.log1p(-_variates(draw, nodes)) / rates, torch.zeros_like(column)
    places, filled = torch.arange(len(column), device=column.device), lists[1] > lists[0]
    filled_columns = filled.nonzero().view(-1)
    for _ in range(draw.fanout):
        soonest = arrivals.new_full(filled.shape, math.inf).scatter_reduce_(0, column, arrivals, "amin")
        bids = places.where(arrivals == soonest[column], len(column))
        winners = lists[1].scatter_reduce(0, column, bids, "amin")[filled_columns]
        drawn[winners] += 1
        arrivals[winners] -= node_variates(draw.key, draw.stream, nodes[winners], drawn[winners]).log() / rates[winners]
    return count_before(filled) * draw.fanout, torch.repeat_interleave(drawn)
