"""The sampler that takes each node's top neighbours by personalised PageRank."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadValueError, check_probability, describe
from gbpipes.core.schema import EdgeType, Schema
from gbpipes.core.types import Tensors, TypeName
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.graph.sharded import refuse_sharded
from gbpipes.kernels.cpu.pagerank import top_pagerank
from gbpipes.kernels.rules import DrawOptions, Filters
from gbpipes.pipes.neighbor import NeighborSampler
from gbpipes.sampling.hop import Eligibility, Fanouts, Hop, SampledEdges
from gbpipes.sampling.methods import EdgeBound, Method
from gbpipes.sampling.reverse import on_host


class PPRNeighborSampler(NeighborSampler):
    """Takes as a node's neighbours those with the highest personalised PageRank (PPR) from it, as PPRGo does.

    Functional form: ``sample_ppr_neighbor``. The PPR of ``v`` is the probability that a walk from the node stops at
    ``v``, if it stops at each node with probability ``alpha``. A walk that cannot go on is lost. Nothing is random.

    Layers are laid out as by `NeighborSampler`, but their edges are not the graph's: they have float32 ``scores`` in
    place of IDs. A column's best node comes first, and of two equals the lower ID. A node is never its own neighbour.
    On a typed graph walks take edges of every type, and a neighbour of type ``s`` of a node of type ``t`` has the
    edge type ``s:ppr:t``.

    Args:
        datapipe: Yields batches with node, link or hyperlink seeds.
        graph: The graph.
        fanouts: For each layer, how many neighbours a node keeps of all types together, or -1 for all that the
            approximation reaches. The last applies to the seeds.
        alpha: The probability of stopping at each node. A higher one keeps the neighbours nearer.
        eps: The precision. No score is above the exact one, and on an undirected, unweighted graph that of ``v`` is
            at most ``eps`` times its degree below. A node costs its degree and at most 1 / (alpha * eps) more edges.
        prob_name: An edge attribute of weights, or a bool mask.
        direction: ``"out"`` follows the edges, and builds a reversed copy of the graph. ``"in"`` goes against them
            and copies nothing, so use it for an undirected graph.
        exclude_seed_edges, include_reverse_edges, reverse_etypes_mapping: Keep the walks off the seed links.
        ignore_timestamp: Do not warn that the batch has a ``timestamp``, which walks do not heed.
    """

    _options = ("alpha", "eps")

    def __init__(
        self,
        datapipe: Iterable[Any],
        graph: FusedCSCSamplingGraph,
        fanouts: Any,
        alpha: float = 0.15,
        eps: float = 1e-4,
        *,
        prob_name: str | None = None,
        direction: str = "out",
        exclude_seed_edges: bool = False,
        include_reverse_edges: bool = False,
        reverse_etypes_mapping: Mapping[str, str] | None = None,
        ignore_timestamp: bool = False,
    ) -> None:
        refuse_sharded(graph, {"sample_ppr_neighbor": True})
        self.alpha = check_probability("alpha", alpha)
        if not 0 < self.alpha < 1:
            raise BadValueError(f"alpha must be strictly between 0 and 1, but is {alpha}. 0.15 is usual.")
        if isinstance(eps, bool) or not isinstance(eps, numbers.Real) or not 0 < float(eps) < math.inf:
            raise BadValueError(f"eps must be a positive number, such as 1e-4, but is {describe(eps)}.")
        self.eps: float = float(eps)
        super().__init__(
            datapipe,
            graph,
            fanouts,
            prob_name=prob_name,
            direction=direction,
            exclude_seed_edges=exclude_seed_edges,
            include_reverse_edges=include_reverse_edges,
            reverse_etypes_mapping=reverse_etypes_mapping,
            ignore_timestamp=ignore_timestamp,
        )
        if any(len(fanout) > 1 for fanout in self.fanouts):
            raise BadValueError(f"PPR takes one fanout a layer, not one for each edge type, but got {self.fanouts}.")

    def _method(self) -> Method:
        return TopPageRank(self.alpha, self.eps)


@dataclasses.dataclass(frozen=True)
class TopPageRank(Method):
    """Picks the nodes with the highest approximate PPR, on the host whatever the device."""

    by_walks = True
    alpha: float
    eps: float

    def pick(
        self, csc: Csc, frontier: Tensors, fanouts: Fanouts, draw: DrawOptions, hop: int, eligible: Eligibility | None
    ) -> Hop:
        given = Filters() if eligible is None else eligible.filters
        weights, banned = (None if tensor is None else tensor.cpu() for tensor in (given.weights, given.banned))
        filters, ranges, found = Filters(weights, banned=banned), csc.schema.nodes, {}
        for node_type, nodes in frontier.items():
            starts = nodes.cpu().numpy().astype(np.int64) + ranges[node_type].first
            found[node_type] = top_pagerank(on_host(csc), starts, fanouts[0], self.alpha, self.eps, filters)
        edges, scores = {}, {}
        for _, name, source, destination in _edge_types(csc.schema):
            (offsets, fused, values), (first, size), like = found[destination], ranges[source], frontier[destination]
            own = (fused >= first) & (fused < first + size)
            indptr = torch.from_numpy(np.concatenate([offsets[:1], np.cumsum(own)])[offsets]).to(like.device)
            edges[name] = SampledEdges(indptr, None, torch.from_numpy(fused[own] - first).to(like))
            scores[name] = torch.from_numpy(values[own]).to(like.device)
        return Hop(edges, {"scores": scores})

    def edge_bounds(self, csc: Csc, fanouts: Fanouts) -> dict[EdgeType, EdgeBound]:
        sizes = {edge_type: csc.schema.nodes[edge_type.source].size for edge_type in _edge_types(csc.schema)}
        return {key: EdgeBound(size if fanouts[0] < 0 else min(fanouts[0], size)) for key, size in sizes.items()}


def _edge_types(schema: Schema) -> list[EdgeType]:
    """``s:ppr:t`` for each pair of node types where a walk can get from ``t`` to ``s``."""
    pairs: list[tuple[TypeName, TypeName]] = []
    for start in schema.nodes:
        reached = {edge_type.source for edge_type in schema.edges_into[start]}
        for _ in schema.nodes:
            reached |= {edge_type.source for name in reached for edge_type in schema.edges_into[name]}
        pairs += [(source, start) for source in schema.nodes if source in reached]
    return [EdgeType(i, s and f"{s}:ppr:{t}", s, t) for i, (s, t) in enumerate(pairs)]
