"""Pairs that must not become negatives. All IDs are graph IDs, in int64 arrays."""

from __future__ import annotations

from typing import Protocol

import numpy as np
import torch

from gbpipes.core.csc import Csc
from gbpipes.core.types import TypeName, reverse_type
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.negatives import are_in_ranges, are_listed
from gbpipes.kernels.cpu.pairs import pair_set
from gbpipes.kernels.rules import ALL_EDGES
from gbpipes.sampling.reverse import edge_ranges, reversed_edges

_LONGEST_SCAN = 1 << 17  # in-edges of one node; beyond it, bisecting the reversed graph pays for building it


class ExcludedPairs(Protocol):
    """A set of (source, destination) pairs."""

    def holds(self, sources: Array, destinations: Array) -> Array:
        """A bool for each of these pairs: whether it is in the set."""

    def partners(self, anchors: Array, end: int) -> tuple[Array, Array]:
        """The nodes that the set forbids at ``end`` (0 for the source), when the other end is one of ``anchors``.

        ``anchors`` ascend. Returns two vectors with an entry for each such pair: an index of ``anchors``, and the node.
        """


class LinkExclusion(Protocol):
    """`ExcludedPairs` with a set for each of a batch's links. Anchors may repeat, and come in any order."""

    def holds(self, sources: Array, destinations: Array, links: Array) -> Array:
        """A bool for each of these pairs: whether it is in the set of its link."""

    def partners(self, anchors: Array, end: int, links: Array) -> tuple[Array, Array]:
        """The nodes that the set of each anchor's link forbids at ``end``."""


class SelfLoops:
    """The pairs (v, v)."""

    def holds(self, sources: Array, destinations: Array) -> Array:
        return sources == destinations

    def partners(self, anchors: Array, end: int) -> tuple[Array, Array]:
        return np.arange(len(anchors)), anchors


class PairList:
    """Pairs that are listed one by one, such as a batch's positives, in a hash table."""

    def __init__(self, sources: Array, destinations: Array) -> None:
        self.ends, self.table = (sources, destinations), pair_set(sources, destinations)

    def holds(self, sources: Array, destinations: Array) -> Array:
        return are_listed(self.table, sources, destinations)

    def partners(self, anchors: Array, end: int) -> tuple[Array, Array]:
        rows, found = find_sorted(anchors, self.ends[1 - end])
        return rows[found], self.ends[end][found]


class GraphEdges:
    """The edges of one type in a graph on the CPU."""

    def __init__(self, csc: Csc, edge_type: TypeName) -> None:
        self.csc, self.edge_type = csc, edge_type
        relation = csc.schema.edge_type(edge_type)
        self.nodes = csc.schema.nodes[relation.source], csc.schema.nodes[relation.destination]

    def holds(self, sources: Array, destinations: Array) -> Array:
        if "reversed" not in self.csc.cache:
            ranges, indices = self._neighbor_ranges(destinations, 0)
            if (ranges[1] - ranges[0]).max(initial=0) <= _LONGEST_SCAN:
                return are_in_ranges(ranges, indices.numpy(), sources + self.nodes[0].first, False)
        ranges, indices = self._neighbor_ranges(sources, 1)
        return are_in_ranges(ranges, indices.numpy(), destinations + self.nodes[1].first, True)

    def partners(self, anchors: Array, end: int) -> tuple[Array, Array]:
        ranges, indices = self._neighbor_ranges(anchors, end)
        nodes = cpu.pick_edges(torch.from_numpy(ranges), indices, ALL_EDGES, None, *self.nodes[end], torch.int64)[2]
        return np.repeat(np.arange(len(anchors)), ranges[1] - ranges[0]), nodes.numpy()

    def _neighbor_ranges(self, anchors: Array, end: int) -> tuple[Array, torch.Tensor]:
        csc = reversed_edges(self.csc).csc if end else self.csc
        return edge_ranges(csc, reverse_type(self.edge_type) if end else self.edge_type, anchors), csc.indices


def find_sorted(ascending: Array, values: Array) -> tuple[Array, Array]:
    """Where each of ``values`` is in an array that is not empty, and whether it is there at all."""
    places = np.minimum(np.searchsorted(ascending, values), len(ascending) - 1)
    return places, ascending[places] == values
