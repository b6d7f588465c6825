"""Stages that take random walks."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from gbpipes.core.errors import BadValueError, check_choice, check_flag, check_int, check_probability, describe
from gbpipes.engine.step import RunOptions, Step
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of, from_csc
from gbpipes.graph.sharded import refuse_sharded
from gbpipes.pipes.neighbor import NeighborSampler
from gbpipes.pipes.transform import MiniBatchTransformer
from gbpipes.sampling.hop import attribute_filters
from gbpipes.sampling.methods import Method
from gbpipes.sampling.reverse import reversed_graph
from gbpipes.sampling.walks import MostVisited, WalkOptions, parse_metapaths
from gbpipes.steps.sampling import SampleWalks


class RandomWalkSampler(MiniBatchTransformer):
    """Adds ``walks`` from each seed node, as DeepWalk, node2vec and metapath2vec use.

    Functional form: ``sample_random_walk``.
    ``walks`` is (seeds, num_walks, 1 + length), in a dict by the seeds' type if typed. Each starts with its seed,
    and holds -1 after a dead end or a stop. IDs count within the type that the metapath has reached.

    Args:
        datapipe: Yields batches with nodes as seeds.
        graph: The graph.
        length: The number of steps.
        num_walks: The number of walks from each seed.
        metapath: On a typed graph, the edge type of each step, repeated as needed. For seeds of several types, a
            list of such lists.
        prob_name: An edge attribute of weights, or a bool mask.
        stop_prob: The chance of stopping after each step.
        direction: ``"out"`` follows the edges, and builds a reversed copy of the graph. ``"in"`` goes against
            them and copies nothing, so use it for an undirected graph.
        ignore_timestamp: Do not warn that the batch has a ``timestamp``, which walks do not heed.
        p, q: node2vec's return and in-out parameters (Grover and Leskovec, 2016). After the first step, an edge back
            to the previous node has its weight divided by ``p``, and an edge to a node that the previous one has no
            edge to has its weight divided by ``q``. With ``direction="in"`` they build the reversed copy too.
    """

    _options = ("graph", "length", "num_walks", "metapath", "prob_name", "stop_prob", "direction", "p", "q")

    def __init__(
        self,
        datapipe: Iterable[Any],
        graph: FusedCSCSamplingGraph,
        length: int,
        num_walks: int = 1,
        *,
        metapath: Any = None,
        prob_name: str | None = None,
        stop_prob: float = 0.0,
        direction: str = "out",
        ignore_timestamp: bool = False,
        p: float = 1.0,
        q: float = 1.0,
    ) -> None:
        super().__init__(datapipe)
        refuse_sharded(graph, {"sample_random_walk": True})
        self.p, self.q = _check_bias("p", p), _check_bias("q", q)
        self.ignore_timestamp = check_flag("ignore_timestamp", ignore_timestamp)
        self.length, self.num_walks = check_int("length", length, 0), check_int("num_walks", num_walks, 1)
        self.metapath, self.prob_name = metapath, prob_name
        self.stop_prob = check_probability("stop_prob", stop_prob)
        self.direction = check_choice("direction", direction, ("in", "out"))
        csc, outward = csc_of(graph), direction == "out"
        self._paths = parse_metapaths(csc, metapath, outward, False)
        for path in self._paths.values():
            if len(path) < self.length:  # it repeats, so it must be closed
                parse_metapaths(csc, [step.name for step in path], outward, True)
        attribute_filters(csc, prob_name)  # refuses a bad attribute now
        self.graph = from_csc(reversed_graph(csc, [prob_name])) if outward else graph

    def _step(self, options: RunOptions) -> Step:
        csc, is_copy = csc_of(self.graph), self.direction == "out"
        walks = WalkOptions(self._paths, self.num_walks, self.length, self.stop_prob, False, self.p, self.q, is_copy)
        return SampleWalks("sample_random_walk", csc, walks, self.prob_name, self._warnings, self.ignore_timestamp)


class RandomWalkNeighborSampler(NeighborSampler):
    """Takes as a node's neighbours those that short walks from it visit most, as PinSAGE (Ying et al., 2018) does.

    Functional form: ``sample_random_walk_neighbor``. Layers are laid out as by `NeighborSampler`, but their edges
    are not the graph's: they have int64 ``visit_counts`` in place of IDs, and the type ``t:visits:t`` on a typed
    graph. A column's most visited node comes first, and of two equals the one visited first. A node is never its
    own neighbour, and one of a type that no metapath starts from has none.

    Args:
        datapipe: Yields batches with node, link or hyperlink seeds.
        graph: The graph.
        fanouts: For each layer, how many neighbours a node keeps, or -1 for all. The last applies to the seeds.
        num_walks: The number of walks from each node.
        num_traversals: How often a walk goes round the metapath. It counts a visit at the end of each round.
        metapath: On a typed graph, edge types that lead from a node type back to it, such as item to user to item.
            For several node types, a list of such lists. On an untyped graph a round is one step.
        prob_name: An edge attribute of weights, or a bool mask.
        stop_prob: The chance of stopping after each round.
        direction, ignore_timestamp: As for `RandomWalkSampler`.
        exclude_seed_edges, include_reverse_edges, reverse_etypes_mapping: Keep the walks off the seed links.
    """

    _options = ("num_walks", "num_traversals", "metapath", "stop_prob")

    def __init__(
        self,
        datapipe: Iterable[Any],
        graph: FusedCSCSamplingGraph,
        fanouts: Any,
        num_walks: int = 10,
        num_traversals: int = 2,
        *,
        metapath: Any = None,
        prob_name: str | None = None,
        stop_prob: float = 0.0,
        direction: str = "out",
        exclude_seed_edges: bool = False,
        include_reverse_edges: bool = False,
        reverse_etypes_mapping: Mapping[str, str] | None = None,
        ignore_timestamp: bool = False,
    ) -> None:
        refuse_sharded(graph, {"sample_random_walk_neighbor": True})
        self.num_walks = check_int("num_walks", num_walks, 1)
        self.num_traversals = check_int("num_traversals", num_traversals, 1)
        self.metapath, self.stop_prob = metapath, check_probability("stop_prob", stop_prob)
        outward = check_choice("direction", direction, ("in", "out")) == "out"
        self._paths = parse_metapaths(csc_of(graph), metapath, outward, True)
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
            raise BadValueError(f"Walks take one fanout a layer, not one for each edge type, but got {self.fanouts}.")

    def _method(self) -> Method:
        return MostVisited(WalkOptions(self._paths, self.num_walks, self.num_traversals, self.stop_prob, True))


def _check_bias(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 1e-100 <= float(value) <= 1e100:
        raise BadValueError(f"{name} must be a positive number, from 1e-100 to 1e100, but is {describe(value)}.")
    return float(value)
