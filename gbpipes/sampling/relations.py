"""Graphs that keep each edge type in arrays of its own, as PyG does, and the `Method` that samples them.

Such a *relation* can use the caller's arrays without a copy, which a `Csc` of several types cannot.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from gbpipes.core.csc import Csc
from gbpipes.core.types import Tensors, TypeName, id_dtype
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu.build import EdgeRun, build_csc
from gbpipes.kernels.cpu.edge_list import offsets_if_sorted
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.negatives import are_in_ranges
from gbpipes.kernels.cpu.sort import sort_ranges
from gbpipes.kernels.cpu.time_ranges import is_sorted_by_time, last_of, time_ranges
from gbpipes.kernels.rules import ALL_EDGES, STREAMS_PER_HOP, DrawOptions, Filters
from gbpipes.kernels.vectors import converted, with_owners
from gbpipes.sampling.excluded_pairs import find_sorted
from gbpipes.sampling.hop import Eligibility, Fanouts, Hop, SampledEdges
from gbpipes.sampling.methods import Method


class Relation(NamedTuple):
    """The edges of one type in CSC form, in graph IDs. It is also their set of `ExcludedPairs`."""

    indptr: torch.Tensor
    indices: torch.Tensor
    num_sources: int
    edge_ids: torch.Tensor | None = None
    """By position, each edge's number in the input, unless that is its position."""
    weights: torch.Tensor | None = None
    edge_times: torch.Tensor | None = None
    """These two are by position."""
    source_times: torch.Tensor | None = None
    """By source node. With either kind of time, each column is in time order."""

    def ranges(self, nodes: torch.Tensor) -> torch.Tensor:
        """The (2, N) start and end positions of the edges into ``nodes``."""
        return cpu.column_ranges(self.indptr, nodes, 0, self.indptr.shape[0] - 1, self.indices.shape[0])

    def holds(self, sources: Array, destinations: Array) -> Array:
        """`ExcludedPairs.holds`."""
        return are_in_ranges(self.ranges(torch.from_numpy(destinations)).numpy(), self.indices.numpy(), sources, False)

    def partners(self, anchors: Array, end: int) -> tuple[Array, Array]:
        """`ExcludedPairs.partners`. For destinations it reads every edge."""
        if end:
            positions = np.flatnonzero(np.isin(self.indices.numpy(), anchors))
            rows = find_sorted(anchors, self.indices.numpy()[positions])[0]
            return rows, np.searchsorted(self.indptr.numpy(), positions, "right") - 1
        ranges = self.ranges(torch.from_numpy(anchors))
        indptr, _, nodes = cpu.pick_edges(ranges, self.indices, ALL_EDGES, None, 0, self.num_sources, torch.int64)
        return np.repeat(np.arange(len(anchors)), np.diff(indptr.numpy())), nodes.numpy()


def build_relation(
    sources: torch.Tensor,
    destinations: torch.Tensor,
    size: tuple[int, int],
    what: str,
    is_sorted: bool,
    weights: torch.Tensor | None,
    edge_times: torch.Tensor | None,
    source_times: torch.Tensor | None,
) -> Relation:
    """Sort contiguous edges by destination, then time, then input order. ``what`` names their type in errors.

    With ``is_sorted``, edges that prove to be in that order are not copied, and their sources are checked as they
    are sampled.
    """
    times = edge_times if source_times is None else source_times
    indptr, by_source = offsets_if_sorted(destinations, size[1]), None if source_times is None else sources
    if not len(sources):
        times = edge_times = source_times = None
    if times is not None and indptr is not None and not is_sorted_by_time(indptr, None, 0, times, by_source):
        indptr = None
    if indptr is None or not is_sorted:
        cpu.check_ids(sources, size[0], f"Source node{what}")
    if indptr is not None:
        indices = sources if is_sorted else converted(sources, id_dtype(size[0]))
        return Relation(indptr, indices, size[0], None, weights, edge_times, source_times)

    cpu.check_ids(destinations, size[1], f"Destination node{what}")
    indptr, indices, ids, _ = build_csc([EdgeRun(sources, destinations, 0, 0, 0)], size[1], 0, size[0] >= 2**31)
    if times is not None:
        offsets = indptr.numpy().astype(np.int64)
        sort_ranges(np.stack([offsets[:-1], offsets[1:]]), times, source_times is not None, indices, ids)
    weights, edge_times = (None if own is None else cpu.take_rows(own, ids) for own in (weights, edge_times))
    return Relation(indptr, indices, size[0], ids, weights, edge_times, source_times)


@dataclasses.dataclass(frozen=True)
class ByRelation(Method):
    """Draws each node's in-edges of each type from a `Relation`. The `Csc` gives it the types alone.

    It is made for one batch, since it holds that batch's limits.
    """

    key_kind = "neighbor"
    reads_owners = True

    relations: Mapping[TypeName, Relation]
    replace: bool = False
    latest: bool = False
    """Take the most recent edges of the types that have times."""
    before: torch.Tensor | None = None
    """By owner, the time that an edge must be earlier than."""
    banned: Mapping[TypeName, torch.Tensor] = dataclasses.field(default_factory=dict)
    """By edge type, `Filters.banned` with the type ID 0. Its destinations carry one of ``groups``, if there are any."""
    groups: torch.Tensor | None = None
    """By owner, the number of the seed link whose edges its subgraph must lack."""

    def pick(
        self, csc: Csc, frontier: Tensors, fanouts: Fanouts, draw: DrawOptions, hop: int, eligible: Eligibility | None
    ) -> Hop:
        owners, picked = (eligible and eligible.owners) or {}, {}
        for number, name, _, destination in csc.schema.edges.values():
            relation, nodes, fanout = self.relations[name], frontier[destination], fanouts[number]
            if not (fanout and nodes.shape[0] and relation.indices.shape[0]):
                indptr = torch.from_numpy(np.zeros(nodes.shape[0] + 1, np.int32))
                picked[name] = SampledEdges(indptr, _NONE[torch.int32], _NONE[nodes.dtype])
                continue
            ranges = relation.ranges(nodes)
            times = relation.edge_times if relation.source_times is None else relation.source_times
            if self.before is not None and times is not None:
                by_source = None if relation.source_times is None else relation.indices
                ranges = time_ranges(ranges, times, by_source, cpu.take_rows(self.before, owners[destination]), None)
            filters = None if relation.weights is None or fanout < 0 else Filters(relation.weights)
            if name in self.banned and (owners or not hop):  # a seed that is no copy is expanded only in the first hop
                filters = self._with_bans(filters or Filters(), name, nodes, owners.get(destination))
            own = DrawOptions(fanout, self.replace, draw.key, hop * STREAMS_PER_HOP + number)
            if self.latest and fanout > 0 and times is not None:
                ranges = self._latest(relation, ranges, fanout, filters)
            indptr, positions, sources = cpu.pick_edges(
                ranges, relation.indices, own, filters, 0, relation.num_sources, relation.indptr.dtype
            )
            picked[name] = SampledEdges(indptr, positions, converted(sources, nodes.dtype))
        return Hop(picked)

    def _with_bans(self, filters: Filters, name: TypeName, nodes: torch.Tensor, owners: torch.Tensor | None) -> Filters:
        columns = converted(nodes, torch.int64)
        if owners is not None and self.groups is not None:
            columns = with_owners(columns, cpu.take_rows(self.groups, owners))
        return filters._replace(banned=self.banned[name], columns=columns)

    @staticmethod
    def _latest(relation: Relation, ranges: torch.Tensor, count: int, filters: Filters | None) -> torch.Tensor:
        """The end of each range that holds its last ``count`` edges that are not banned."""
        last = last_of(ranges, count)
        if filters is None or filters.banned is None:
            return last
        bans, starts = filters._replace(weights=None), last.numpy()[0]
        while True:
            kept = cpu.pick_edges(last, relation.indices, ALL_EDGES, bans, 0, relation.num_sources, torch.int64)[0]
            earlier = np.minimum(count - np.diff(kept.numpy()), starts - ranges.numpy()[0])
            if not earlier.any():
                return last
            starts -= earlier


_NONE = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.int32, torch.int64)}
