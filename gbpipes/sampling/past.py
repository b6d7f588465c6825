"""What was known at each link's time, for negatives. All IDs are graph IDs, in int64 arrays.

An edge exists from the latest of its own time and those of its ends, as far as they have any.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from gbpipes.core.csc import Csc
from gbpipes.core.types import TypeName, reverse_type
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.negatives import propose
from gbpipes.sampling.excluded_pairs import ExcludedPairs, GraphEdges, PairList
from gbpipes.sampling.negatives import DESTINATION, EQUAL, SOURCE, STREAMS_PER_TYPE, Rules
from gbpipes.sampling.reverse import edge_ranges, listed_edges, reversed_edges


class TimedPairs(ExcludedPairs, Protocol):
    """Pairs that each have a time."""

    def timed_partners(self, anchors: Array, end: int) -> tuple[Array, Array, Array | None]:
        """`partners` of ``anchors`` in any order, and the pairs' times, if they have any."""


class TimeNames(NamedTuple):
    """The attributes that hold a graph's times."""

    nodes: str | None = None
    edges: str | None = None


def node_times(csc: Csc, name: str | None, node_type: TypeName) -> Array | None:
    """The times of one type's nodes in a graph on the CPU, if it has any."""
    if name is None or list(csc.schema.nodes).index(node_type) in csc.info("node", name).absent:
        return None
    first, size = csc.schema.node_range(node_type)
    return csc.attribute("node", name).detach().numpy().reshape(-1)[first : first + size]


class TimedEdges(GraphEdges):
    """`GraphEdges`, with the times from which they exist."""

    def __init__(self, csc: Csc, edge_type: TypeName, names: TimeNames) -> None:
        super().__init__(csc, edge_type)
        relation = csc.schema.edges[edge_type]
        self.tables = [node_times(csc, names.nodes, end) for end in (relation.source, relation.destination)]
        timed = names.edges is not None and relation.id not in csc.info("edge", names.edges).absent
        self.tables.append(csc.attribute("edge", str(names.edges)).detach().numpy().reshape(-1) if timed else None)

    def timed_partners(self, anchors: Array, end: int) -> tuple[Array, Array, Array | None]:
        if end == SOURCE:
            rows, positions, nodes = listed_edges(
                self.csc, self.edge_type, edge_ranges(self.csc, self.edge_type, anchors)
            )
        else:
            (turned, origins), name = reversed_edges(self.csc), reverse_type(self.edge_type)
            rows, positions, nodes = listed_edges(turned, name, edge_ranges(turned, name, anchors))
            positions = origins.numpy()[positions]
        ids = (nodes, anchors[rows], positions) if end == SOURCE else (anchors[rows], nodes, positions)
        times = [table[own] for table, own in zip(self.tables, ids) if table is not None]
        return rows, nodes.astype(np.int64), functools.reduce(np.maximum, times) if times else None


class TimedList(PairList):
    """`PairList`, with a time for each pair."""

    def __init__(self, sources: Array, destinations: Array, times: Array | None) -> None:
        super().__init__(sources, destinations)
        self.times = times

    def timed_partners(self, anchors: Array, end: int) -> tuple[Array, Array, Array | None]:
        order = np.argsort(self.ends[1 - end])
        starts, stops = (np.searchsorted(self.ends[1 - end][order], anchors, side) for side in ("left", "right"))
        rows = np.repeat(np.arange(len(anchors)), stops - starts)
        pairs = order[np.arange(len(rows)) + (stops - np.cumsum(stops - starts))[rows]]
        return rows, self.ends[end][pairs], None if self.times is None else self.times[pairs]


class During(NamedTuple):
    """For each link, the pairs whose time is ``before`` its entry, and no earlier than that of ``since``.

    Pairs without times have always been there. It is a `LinkExclusion`.
    """

    pairs: TimedPairs
    before: Array | None
    since: Array | None = None

    def holds(self, sources: Array, destinations: Array, links: Array) -> Array:
        ever, held = np.flatnonzero(self.pairs.holds(sources, destinations)), np.zeros(len(links), np.bool_)
        if len(ever):
            rows, nodes = self.partners(sources[ever], DESTINATION, links[ever])
            held[ever[rows[nodes == destinations[ever[rows]]]]] = True
        return held

    def partners(self, anchors: Array, end: int, links: Array) -> tuple[Array, Array]:
        rows, nodes, times = self.pairs.timed_partners(anchors, end)
        if times is None or self.before is None:
            return rows, nodes
        kept = times < self.before[links[rows]]
        if self.since is not None:
            kept &= times >= self.since[links[rows]]
        return rows[kept], nodes[kept]


class OwnLink(NamedTuple):
    """For each link, its own pair. It is a `LinkExclusion`."""

    ends: Sequence[Array]

    def holds(self, sources: Array, destinations: Array, links: Array) -> Array:
        return (sources == self.ends[SOURCE][links]) & (destinations == self.ends[DESTINATION][links])

    def partners(self, anchors: Array, end: int, links: Array) -> tuple[Array, Array]:
        rows = np.flatnonzero(anchors == self.ends[1 - end][links])
        return rows, self.ends[end][links[rows]]


def earlier_partners(
    rules: Rules, edges: TimedEdges, end: int, anchors: Array, before: Array | None, through: Array | None
) -> Array:
    """For each slot, one of the distinct nodes that its link's anchor had at ``end`` ``before`` its time, or -1.

    A node that it also has from then until ``through`` is a positive, and is not drawn. Nor is what ``rules`` exclude.
    """
    rows, nodes, times = edges.timed_partners(anchors, end)
    size = max(edges.nodes[end].size, 1)
    codes = rows * size + nodes
    if times is not None and before is not None and through is not None:
        earlier = times < before[rows]
        codes = codes[earlier][~np.isin(codes[earlier], codes[~earlier & (times < through[rows])])]
    rows, nodes = np.divmod(np.unique(codes), size)
    free = ~rules.excludes(end, anchors[rows], nodes, rows)
    counts, slots = np.bincount(rows[free], minlength=len(anchors)), np.arange(len(anchors) * rules.ratio)
    stream = rules.stream + STREAMS_PER_TYPE - 2
    places = propose(rules.key, stream, rules.counters_of(slots), counts.repeat(rules.ratio), EQUAL)
    starts = (np.cumsum(counts) - counts).repeat(rules.ratio)
    return np.append(nodes[free], -1)[np.where(places < 0, -1, starts + places)]


def historical_slots(rules: Rules, count: int, share: float) -> Array:
    """Which of the slots of ``count`` links are historical: each link's first. A coin settles a fraction of one."""
    firsts, stream, sides = np.arange(count) * rules.ratio, rules.stream + STREAMS_PER_TYPE - 3, 1 << 20
    coins = propose(rules.key, stream, rules.counters_of(firsts), np.full(count, sides), EQUAL)
    return (np.arange(rules.ratio) < (round(rules.ratio * share * sides) + coins[:, None]) // sides).reshape(-1)
