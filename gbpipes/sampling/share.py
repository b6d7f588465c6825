"""Sampling from a graph whose columns are split over ranks. The rank that holds a column picks its edges.

A draw depends on the batch's key and on the column's place in the frontier. Both go with the request, so the holder
runs the kernels of one machine and gets their very bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from gbpipes.collective.group import Call, Group
from gbpipes.collective.messages import by_rank, gather, swap
from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadGraphError, BadTypeError, BadValueError
from gbpipes.core.schema import EdgeType
from gbpipes.core.types import Tensors, TypeName
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.rules import ALL_EDGES, DrawOptions
from gbpipes.kernels.vectors import converted, ids_and_owners, join
from gbpipes.sampling.hop import Eligibility, Fanouts, Hop, SampledEdges, edge_ids_at, sample_hop

if TYPE_CHECKING:
    from gbpipes.sampling.layers import SamplingOptions


class Share(Csc):
    """One rank's run of columns, with their edges and edge attributes. The schema and node attributes are the whole's.

    Building one is a collective call, in a turn. It reads no other edges of ``whole``.

    Attributes:
        bounds: (ranks + 1,) rank ``r`` has the columns from fused ID ``bounds[r]`` up to ``bounds[r + 1]``.
        first_edge: The position in the whole graph of ``indices[0]``.
    """

    is_whole = False

    def __init__(self, whole: Csc, group: Group) -> None:
        parts, offsets = whole.current_parts(), whole.indptr.numpy()
        self.group, self.num_edges = group, len(whole.indices)
        even = np.array([self.num_edges * rank // group.world_size for rank in range(group.world_size)], offsets.dtype)
        self.bounds = np.append(offsets.searchsorted(even), whole.schema.num_nodes)
        self.first_column, end = self.bounds[group.rank : group.rank + 2].tolist()
        self.first_edge = int(offsets[self.first_column])
        edges = slice(self.first_edge, int(offsets[end]))
        attributes = {name: whole.attribute("edge", name) for name in parts.edge_attributes or ()}
        own = parts._replace(
            csc_indptr=torch.from_numpy(offsets[self.first_column : end + 1] - offsets[self.first_column]),
            indices=_copy("indices", parts.indices, edges),
            type_per_edge=None if parts.type_per_edge is None else _copy("type_per_edge", parts.type_per_edge, edges),
            node_attributes=dict(parts.node_attributes or {}),
            edge_attributes={name: _copy(name, values, edges) for name, values in attributes.items()},
        )
        super().__init__(own)
        self.schema = whole.schema
        counts, degrees, outlines = zip(
            *gather(group, Call.BUILDING, (super().edge_counts(), super().max_degrees(), self._outline(offsets)))
        )
        for rank, outline in enumerate(outlines):
            if differing := [name for name in outline if outline[name] != outlines[0][name]]:
                raise BadValueError(
                    f"split needs the same whole graph on every rank, but the {differing[0]} are "
                    f"{outlines[0][differing[0]]} on rank 0 and {outline[differing[0]]} on rank {rank}."
                )
        self._edge_counts = {name: sum(own[name] for own in counts) for name in counts[0]}
        self._max_degrees = {name: max(own[name] for own in degrees) for name in degrees[0]}

    def _outline(self, offsets: Array) -> dict[str, Any]:
        """What can be compared between the ranks without reading the whole graph."""
        parts = self.parts
        arrays = {"csc_indptr": self.indptr, "indices": self.indices}
        arrays |= {f"node {name}": values for name, values in (parts.node_attributes or {}).items()}
        arrays |= {f"edge {name}": values for name, values in (parts.edge_attributes or {}).items()}
        return {
            "numbers of nodes and edges": (self.schema.num_nodes, self.num_edges),
            "types": ([(name, own.size) for name, own in self.schema.nodes.items()], list(self.schema.edges)),
            "arrays": {name: f"{values.dtype} {tuple(values.shape[1:])}" for name, values in arrays.items()},
            "first columns and edges of the shares": (self.bounds.tolist(), offsets[self.bounds].tolist()),
        }

    def edge_counts(self) -> dict[Any, int]:
        return dict(self._edge_counts)

    def max_degrees(self) -> dict[Any, int]:
        return dict(self._max_degrees)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(self.group.one_process)


def _copy(name: str, values: torch.Tensor, rows: slice) -> torch.Tensor:
    if values.layout != torch.strided or not values.is_cpu:
        raise BadTypeError(
            f"To be split, the graph's {name!r} must be a dense tensor on the CPU. Convert or remove it."
        )
    return values.detach()[rows].clone(memory_format=torch.contiguous_format)


class _Route(NamedTuple):
    """Which rank holds each of some columns."""

    order: torch.Tensor
    """The columns' places, sorted by that rank."""
    counts: list[int]

    def deal(self, values: torch.Tensor) -> Sequence[torch.Tensor]:
        """For each rank, the rows of ``values`` at its columns."""
        return cpu.take_rows(values, self.order).split(self.counts)


class AllShares(Share):
    """The whole graph as one batch sees it: `pick` asks the ranks that hold the columns, and answers theirs.

    The *positions* that it gives count the edges that have arrived for the batch, and index `sampled_attribute`.

    Args:
        options: The sampler's, which must be the same on every rank.
        last_hop: After this many hops, it ends the turn that it is in, so that the next batch can start.
    """

    def __init__(self, share: Share, options: SamplingOptions, last_hop: int | None = None) -> None:
        vars(self).update(vars(share))
        self._options, self._hops, self._last_hop = repr(options), 0, last_hop
        self._arrived: dict[str, list[torch.Tensor]] = {name: [] for name in options.read_at_edges}
        self._num_arrived = 0

    def sampled_attribute(self, name: str) -> torch.Tensor:
        if len(self._arrived[name]) != 1:
            self._arrived[name] = [torch.cat([self.attribute("edge", name)[:0], *self._arrived[name]])]
        return self._arrived[name][0]

    def pick(self, frontier: Tensors, fanouts: Fanouts, draw: DrawOptions, eligible: Eligibility | None) -> Hop:
        """What `sample_hop` gives on the whole graph. Every rank makes this call, in a turn."""
        routes = {}
        for name, nodes in frontier.items():
            first, size = self.schema.nodes[name]
            cpu.check_ids(nodes, size, "Node" if name is None else f"{name!r} node")
            routes[name] = self._route(nodes.numpy(), first)
        requests = swap(self.group, Call.SAMPLING, self._requests(frontier, routes, draw, eligible), self._options)
        try:
            answers = [self._answer(iter(request), fanouts, draw, eligible) for request in requests]
        except BadGraphError as error:
            raise BadGraphError(
                f"{error} (This rank counts columns from {self.first_column} and edges from {self.first_edge}.)"
            ) from None
        answers = swap(self.group, Call.SAMPLING, answers)
        self._hops += 1
        if self._hops == self._last_hop:
            self.group.end_turn()
        parts, edges, ids = zip(*answers), {}, {}
        for name, edge_type in self.schema.edges.items():
            edges[name], ids[name] = self._merged(edge_type, routes[edge_type.destination], parts)
        return Hop(edges, edge_ids=ids)

    def _route(self, nodes: Array, first: int = 0) -> _Route:
        order, counts = by_rank((self.bounds[1:] - first).searchsorted(nodes, "right"), self.group.world_size)
        return _Route(torch.from_numpy(order), counts)

    def _requests(
        self, frontier: Tensors, routes: dict[TypeName, _Route], draw: DrawOptions, eligible: Eligibility | None
    ) -> list[Any]:
        """For each rank: the draw's keys, what `_by_column` lists for its columns, and their banned edges."""
        keys = np.array([draw.key, draw.second_key, np.float64(draw.second_share).view(np.int64)], np.int64)
        parts: list[Sequence[torch.Tensor]] = [[torch.from_numpy(keys)] * self.group.world_size]
        for name in self.schema.nodes:
            route = routes[name]
            parts += [route.deal(converted(frontier[name], self.indices.dtype)), route.order.split(route.counts)]
            parts += [route.deal(values[name]) for values in _by_column(eligible).values()]
        if eligible is not None and (banned := eligible.filters.banned) is not None:
            parts.append(self._route(ids_and_owners(banned[:, 2], torch.int64)[0].numpy()).deal(banned))
        return list(zip(*parts))

    def _answer(
        self, request: Iterator[torch.Tensor], fanouts: Fanouts, draw: DrawOptions, eligible: Eligibility | None
    ) -> list[torch.Tensor]:
        """For each edge type: each column's number of edges, and those edges' sources, IDs and carried attributes."""
        keys = next(request).numpy()
        draw = draw._replace(key=int(keys[0]), second_key=int(keys[1]), second_share=float(keys.view(np.float64)[2]))
        nodes: Tensors = {}
        numbers: Tensors = {}
        by_column: dict[str, Any] = {field: {} for field in _by_column(eligible)}
        for name in self.schema.nodes:
            for values in (nodes, numbers, *by_column.values()):
                values[name] = next(request)
        if eligible is not None:
            eligible = Eligibility(eligible.filters._replace(banned=next(request, None)), **by_column)
        picked = sample_hop(self, nodes, fanouts, draw, eligible, numbers).edges
        ids, answer = edge_ids_at(self, {name: own.positions for name, own in picked.items()}), []
        for name, (indptr, positions, sources) in picked.items():
            own_ids = ids[name] if self.has_edge_ids else torch.from_numpy(positions.numpy() + self.first_edge)
            answer += [torch.from_numpy(np.diff(indptr.numpy())), sources, own_ids]
            answer += [cpu.take_rows(self.attribute("edge", carried), positions) for carried in self._arrived]
        return answer

    def _merged(
        self, edge_type: EdgeType, route: _Route, parts: Iterator[Sequence[torch.Tensor]]
    ) -> tuple[SampledEdges, torch.Tensor]:
        """One edge type of all ranks' answers, with its columns back in the frontier's order, and its edge IDs."""
        counts, sources, ids = itertools.islice(parts, 3)
        degrees, order = join(counts).numpy(), route.order.numpy()
        ends, ranges = degrees.cumsum(dtype=np.int64), np.empty((2, len(order)), np.int64)
        ranges[0, order], ranges[1, order] = ends - degrees, ends
        size = self.schema.nodes[edge_type.source].size
        indptr, places, nodes = cpu.pick_edges(
            torch.from_numpy(ranges), join(sources), ALL_EDGES, None, 0, size, self.indptr.dtype
        )
        for arrived in self._arrived.values():
            arrived += next(parts)
        positions = places.long() + self._num_arrived if self._arrived else None
        self._num_arrived += len(places)
        return SampledEdges(indptr, positions, nodes), cpu.take_rows(join(ids), places)


def _by_column(eligible: Eligibility | None) -> dict[str, Tensors]:
    """The fields of ``eligible`` that have an entry for each column, and that the kernels will read."""
    if eligible is None:
        return {}
    owners = None if eligible.filters.banned is None else eligible.owners
    fields = {"before": eligible.before, "after": eligible.after, "owners": owners}
    return {field: values for field, values in fields.items() if values is not None}
