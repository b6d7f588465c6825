"""Stages that take random walks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.batch.subgraph import CSCFormatBase, SampledSubgraphImpl
from gbpipes.core.errors import BadValueError, check_choice, check_flag, check_int, check_probability
from gbpipes.core.keys import BatchContext, derive_key
from gbpipes.core.types import Tensors, TypeName, as_tensor, from_typed, of_type, to_typed
from gbpipes.graph.fused import FusedCSCSamplingGraph, check_graph
from gbpipes.kernels.cpu.visits import most_visited
from gbpipes.kernels.rules import DrawOptions, Filters
from gbpipes.padding.following import with_attribute
from gbpipes.pipes.neighbor import NeighborSampler
from gbpipes.pipes.subgraph_sampler import warn_of_ignored
from gbpipes.pipes.transform import MiniBatchTransformer
from gbpipes.sampling.compaction import relabel
from gbpipes.sampling.hop import attribute_filters, node_ids, with_every_type
from gbpipes.sampling.layers import Layers, Layout
from gbpipes.sampling.reverse import reversed_graph
from gbpipes.sampling.seeds import Seeds
from gbpipes.sampling.walks import parse_metapaths, random_walks


class RandomWalkSampler(MiniBatchTransformer):
    """Adds ``walks`` from each seed node, as DeepWalk and metapath2vec use. Functional form: ``sample_random_walk``.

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
    """

    _options = ("graph", "length", "num_walks", "metapath", "prob_name", "stop_prob", "direction")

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
    ) -> None:
        super().__init__(datapipe)
        self.ignore_timestamp = check_flag("ignore_timestamp", ignore_timestamp)
        self.length, self.num_walks = check_int("length", length, 0), check_int("num_walks", num_walks, 1)
        self.metapath, self.prob_name = metapath, prob_name
        self.stop_prob = check_probability("stop_prob", stop_prob)
        self.direction = check_choice("direction", direction, ("in", "out"))
        outward = direction == "out"
        self._paths = parse_metapaths(check_graph(graph), metapath, outward, False)
        for path in self._paths.values():
            if len(path) < self.length:  # it repeats, so it must be closed
                parse_metapaths(graph, [step.name for step in path], outward, True)
        attribute_filters(graph, prob_name)  # refuses a bad attribute now
        self.graph = reversed_graph(graph, [prob_name]) if outward else graph

    def _apply(self, batch: Any, context: BatchContext) -> MiniBatch:
        if check_minibatch(batch, "sample_random_walk").seeds_mask is not None:
            raise BadValueError("Walks start from unpadded node seeds. Put pad_to_fixed_size after this stage.")
        seeds = {name: as_tensor("seeds", ids) for name, ids in to_typed(batch.seeds).items()}
        if batch.seeds is None or any(ids.ndim != 1 for ids in seeds.values()):
            raise BadValueError("Walks start from nodes, so the batch needs seeds of shape (N,).")
        key, filters, walks = context.next_key("walk"), attribute_filters(self.graph, self.prob_name), {}
        for name, ids in seeds.items():
            starts = node_ids(self.graph, name, ids)
            if name not in self._paths:
                raise BadValueError(
                    f"No metapath starts from the seeds{of_type(name)}, only from {list(self._paths)}. Add one."
                )
            shape, own = (self.num_walks, self.length), derive_key(key, str(name))
            steps = random_walks(self.graph, starts, self._paths[name], shape, 1, self.stop_prob, own, filters)
            walks[name] = torch.cat([starts[:, None, None].expand(-1, self.num_walks, 1), steps], 2)
        warn_of_ignored(self, batch, context, self.ignore_timestamp)
        return with_attribute(batch, "walks", from_typed(walks))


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
        self.num_walks = check_int("num_walks", num_walks, 1)
        self.num_traversals = check_int("num_traversals", num_traversals, 1)
        self.metapath, self.stop_prob = metapath, check_probability("stop_prob", stop_prob)
        outward = check_choice("direction", direction, ("in", "out")) == "out"
        self._paths = parse_metapaths(check_graph(graph), metapath, outward, True)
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

    @property
    def _bounded_by_fanouts(self) -> bool:
        return False

    def _note_dead_ends(self, nodes: Mapping[TypeName, torch.Tensor], context: BatchContext) -> None:
        super()._note_dead_ends({name: ids for name, ids in nodes.items() if name in self._paths}, context)

    def _draw(self, context: BatchContext) -> DrawOptions:
        return DrawOptions(0, False, context.next_key("walk_neighbor"), 0)

    def _layers(self, seeds: Seeds, draw: DrawOptions, layout: Layout, filters: Filters | None) -> Layers:
        graph = self.graph
        columns = with_every_type(graph, seeds.nodes, graph.indices.dtype)
        layers: list[SampledSubgraphImpl] = []
        for hop, (fanout,) in enumerate(reversed(self.fanouts)):
            rows, edges, counts = dict(columns), {}, {}
            for node_type, path in self._paths.items():
                starts, key = columns[node_type], derive_key(draw.key, hop, str(node_type))
                shape = self.num_walks, self.num_traversals
                visits = random_walks(graph, starts, path, shape, len(path), self.stop_prob, key, filters)
                found = most_visited(visits.flatten(1).cpu(), starts.cpu(), fanout)
                name = None if node_type is None else f"{node_type}:visits:{node_type}"
                indptr, nodes, counts[name] = (tensor.to(starts.device) for tensor in found)
                size = graph._schema.nodes[node_type].size
                rows[node_type], (indices,) = relabel(starts, [nodes], True, size, layout.last_copy)
                edges[name] = CSCFormatBase._of(indptr=indptr, indices=indices)
            layers.insert(0, _visit_layer(edges, counts, rows, columns))
            columns = rows
        return Layers(layers, columns, None)


def _visit_layer(
    edges: dict[TypeName, CSCFormatBase], counts: Tensors, rows: Tensors, columns: Tensors
) -> SampledSubgraphImpl:
    return SampledSubgraphImpl._of(
        sampled_csc=from_typed(edges),
        original_column_node_ids=from_typed(columns),
        original_row_node_ids=from_typed(rows),
        visit_counts=from_typed(counts),
    )
