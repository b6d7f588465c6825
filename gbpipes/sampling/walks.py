"""Random walks, as hops of fanout 1 that are never relabelled, and the neighbours that they visit most."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadTypeError, BadValueError, check_fits_memory, describe
from gbpipes.core.keys import derive_key
from gbpipes.core.schema import EdgeType
from gbpipes.core.types import Tensors, TypeName, type_name
from gbpipes.kernels import backend
from gbpipes.kernels.cpu.node2vec import SortedGraph, second_order_step
from gbpipes.kernels.cpu.visits import most_visited
from gbpipes.kernels.rules import DrawOptions
from gbpipes.sampling.hop import Eligibility, Fanouts, Hop, SampledEdges, sample_hop, with_every_type
from gbpipes.sampling.methods import Method
from gbpipes.sampling.reverse import edge_ranges, on_host, reversed_edges

Metapath = list[EdgeType]
"""The edge type of each step, in a graph that is read from destination to source."""


@dataclasses.dataclass(frozen=True)
class WalkOptions:
    """How to walk from each node."""

    metapaths: Mapping[TypeName, Metapath]
    """By the node type that they start from. Steps cycle through one."""
    num_walks: int
    length: int
    """The number of visits that a walk records."""
    stop_prob: float = 0.0
    """The chance of stopping after each visit."""
    whole_rounds: bool = False
    """Record a visit after each round of the metapath, and not after each step."""
    p: float = 1.0
    q: float = 1.0
    """node2vec's return and in-out parameters."""
    sorted_columns: bool = False
    """Whether the sources of each column ascend within each type, as they do in a reversed copy."""


def parse_metapaths(csc: Csc, metapath: Any, outward: bool, closed: bool) -> dict[TypeName, Metapath]:
    """By the node type that they start from, the steps of one metapath or of a list of several.

    If ``outward`` they are steps in the reversed graph. A ``closed`` one must end on the type that it starts from.
    """
    schema = csc.schema
    if metapath is None and len(schema.edges) != 1:
        raise BadValueError(f"On a typed graph a walk needs a metapath: a list out of {list(schema.edges)}.")
    metapath = list(schema.edges) if metapath is None else metapath
    if isinstance(metapath, (str, Mapping)) or not isinstance(metapath, Sequence) or not metapath:
        raise BadTypeError(f"metapath must be a list of edge types, or a list of such, but is {describe(metapath)}.")
    paths: dict[TypeName, Metapath] = {}
    for names in metapath if all(isinstance(item, list) and item for item in metapath) else [metapath]:
        if not all(name is None or isinstance(name, (str, tuple)) for name in names):
            raise BadTypeError(f"A metapath must list edge types, but is {names}.")
        steps = [schema.edge_type(type_name(name)) for name in names]
        path = [e._replace(source=e.destination, destination=e.source) if outward else e for e in steps]
        for step, following in zip(path, path[1:] + path[:closed]):
            if step.source != following.destination:
                raise BadValueError(
                    f"In the metapath {names}, {step.name!r} arrives at {step.source!r}, but {following.name!r} "
                    f"leaves from {following.destination!r}. A metapath that repeats must end where it starts."
                )
        if paths.setdefault(path[0].destination, path) is not path:
            raise BadValueError(f"Two metapaths start from {path[0].destination!r}. Give one for each node type.")
    return paths


def random_walks(
    csc: Csc, node_type: TypeName, starts: torch.Tensor, options: WalkOptions, key: int, eligible: Eligibility | None
) -> torch.Tensor:
    """(starts, num_walks, length) graph IDs: each walk's visits after its start, and -1 once it has ended."""
    count, num_walks, length, path = starts.shape[0], options.num_walks, options.length, options.metapaths[node_type]
    cells = max(count, 1) * num_walks * (length + 8)
    check_fits_memory(8 * cells, f"{count * num_walks:,} walks of length {length:,}", "Take fewer or shorter walks.")
    visits = starts.new_full((length, count * num_walks), -1)
    nodes, walkers = starts.repeat_interleave(num_walks), torch.arange(count * num_walks, device=starts.device)
    stride, stop_key = len(path) if options.whole_rounds else 1, derive_key(key, "stop")
    previous, second_order = nodes, None if options.p == options.q == 1 else _SecondOrder(csc, options, eligible)
    for step in range(length * stride):
        if step and options.stop_prob and step % stride == 0:
            coins = backend(nodes).random_integers(stop_key, step, 2**53, nodes.shape[0], nodes.device)
            going = (coins >= int(options.stop_prob * 2**53)).nonzero()[:, 0]
            previous, nodes, walkers = previous[going], nodes[going], walkers[going]
        if not nodes.shape[0]:
            break
        relation = path[step % len(path)]
        if second_order is not None and step:
            came_from = path[(step - 1) % len(path)].destination
            indptr, found = second_order.step(relation, came_from, previous, nodes, derive_key(key, "node2vec", step))
        else:
            indptr, _, found = _step(csc, relation, nodes, key, step, eligible)
        previous, nodes = nodes, found
        if nodes.shape[0] < walkers.shape[0]:
            moved = indptr.diff() > 0
            previous, walkers = previous[moved], walkers[moved]
        if (step + 1) % stride == 0:
            visits[step // stride].index_copy_(0, walkers, nodes)
    return visits.t().contiguous().view(count, num_walks, length)


def _step(
    csc: Csc, relation: EdgeType, nodes: torch.Tensor, key: int, step: int, eligible: Eligibility | None
) -> SampledEdges:
    """One edge of this type into each of ``nodes`` that has any."""
    names = list(csc.schema.edges)
    frontier = with_every_type(csc, {relation.destination: nodes}, nodes.dtype)
    fanouts = tuple(int(i == relation.id) for i in range(len(names)))
    draw = DrawOptions(0, eligible is not None, key, step)  # one weighted draw is cheaper with replacement
    return sample_hop(csc, frontier, fanouts, draw, eligible).edges[names[relation.id]]


class _SecondOrder:
    """Takes node2vec's steps, on the host whatever the device."""

    def __init__(self, csc: Csc, options: WalkOptions, eligible: Eligibility | None) -> None:
        self.csc, self.options = on_host(csc), options
        weights = None if eligible is None else eligible.filters.weights
        self.weights = None if weights is None else weights.cpu()
        parts = (self.csc if options.sorted_columns else reversed_edges(self.csc)[0]).parts
        types = np.empty(0, np.uint8) if parts.type_per_edge is None else parts.type_per_edge.numpy()
        self.lookup = SortedGraph(parts.csc_indptr.numpy(), parts.indices.numpy(), types, not options.sorted_columns)

    def step(
        self, relation: EdgeType, came_from: TypeName, previous: torch.Tensor, nodes: torch.Tensor, key: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Offsets that tell which walks go on, and those walks' next nodes."""
        ranges, here = self.csc.schema.nodes, nodes.cpu().numpy().astype(np.int64)
        edges = edge_ranges(self.csc, list(self.csc.schema.edges)[relation.id], here)
        ends = (
            previous.cpu().numpy().astype(np.int64) + ranges[came_from].first,
            here + ranges[relation.destination].first,
        )
        allowed, biases = (relation.id, *ranges[relation.source]), (self.options.p, self.options.q)
        found = second_order_step(edges, self.csc.indices, self.weights, self.lookup, *ends, allowed, *biases, key)
        indptr = np.concatenate([np.zeros(1, np.int64), np.cumsum(found >= 0)])
        return torch.from_numpy(indptr).to(nodes.device), torch.from_numpy(found[found >= 0] - allowed[1]).to(nodes)


@dataclasses.dataclass(frozen=True)
class MostVisited(Method):
    """Takes as a node's neighbours those that walks from it visit most (PinSAGE), with their ``visit_counts``."""

    key_kind = "walk_neighbor"
    by_walks = True
    walks: WalkOptions

    def pick(
        self, csc: Csc, frontier: Tensors, fanouts: Fanouts, draw: DrawOptions, hop: int, eligible: Eligibility | None
    ) -> Hop:
        edges, counts = {}, {}
        for node_type in self.walks.metapaths:
            starts, key = frontier[node_type], derive_key(draw.key, hop, str(node_type))
            visits = random_walks(csc, node_type, starts, self.walks, key, eligible)
            found = most_visited(visits.flatten(1).cpu(), starts.cpu(), fanouts[0])
            name = None if node_type is None else f"{node_type}:visits:{node_type}"
            indptr, nodes, counts[name] = (tensor.to(starts.device) for tensor in found)
            edges[name] = SampledEdges(indptr, None, nodes)
        return Hop(edges, {"visit_counts": counts})

    def expands(self, csc: Csc) -> Collection[TypeName]:
        return self.walks.metapaths
