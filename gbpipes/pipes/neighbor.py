"""The built-in subgraph samplers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch

from gbpipes.batch.links import is_old
from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.core.errors import BadTypeError, BadValueError, check_choice, check_flag, check_int, describe
from gbpipes.core.keys import BatchContext, current_context, derive_key, fresh_key
from gbpipes.core.types import TypeName, from_typed, to_typed
from gbpipes.engine.run import Step
from gbpipes.graph.fused import FusedCSCSamplingGraph, check_graph
from gbpipes.graph.methods import warn_if_untimed
from gbpipes.kernels.rules import DrawOptions, Filters
from gbpipes.padding.following import ready_for_layers, with_attribute
from gbpipes.pipes.base import Stage
from gbpipes.pipes.copy_to import check_gpu_fanouts
from gbpipes.pipes.exclusion import SampleAndExclude, seed_types_of
from gbpipes.pipes.subgraph_sampler import SubgraphSampler, overrides, warn_of_ignored
from gbpipes.sampling.exclusion import banned_edges, seed_edges
from gbpipes.sampling.hop import attribute_filters, ids_are_positions, parse_fanouts
from gbpipes.sampling.induced import induced_layers
from gbpipes.sampling.layers import Layers, Layout, sample_layers
from gbpipes.sampling.reverse import reversed_graph, reversed_pairs
from gbpipes.sampling.reverse_types import check_reverse_types
from gbpipes.sampling.seeds import Seeds, find_seeds

_ALL_EDGES = DrawOptions(-1, False, 0, 0)


class NeighborSampler(SubgraphSampler):
    """Samples in-edges hop by hop, independently for each node (GraphSAGE). Functional form: ``sample_neighbor``.

    Layer 0 is the outermost hop. Each layer's rows are its columns followed by new nodes in order of first
    appearance, and they are the next hop's columns. A column's edges are in stored order.

    Args:
        datapipe: Yields batches with node, link or hyperlink seeds.
        graph: The graph.
        fanouts: An entry for each layer; **the last applies to the seeds**. An entry is the number of edges
            for each node, or -1 for all. On a typed graph one number is a budget over all edge types together,
            and a vector by type ID or a dict by name gives each type its own.
        replace: Draw with replacement.
        prob_name: An edge attribute of weights, or a bool mask. Edges of weight 0 are never taken.
        deduplicate: If ``False``, every sampled edge brings a row of its own.
        overlap_fetch, num_gpu_cached_edges, gpu_cache_threshold, asynchronous: These tuned GraphBolt's
            internals, and have no effect.
        cooperative: Not supported.
        sampler: GraphBolt 2.1's way to choose LABOR: ``graph.sample_layer_neighbors``.
        disjoint: Give each seed or link a subgraph of its own. The batch's ``owners`` then has, for each of
            ``input_nodes``, the number of its seed or link, counted over all types.
        exclude_seed_edges: Sample as if the seed links were not in the graph, so that their ends keep their
            full fanout. In a disjoint or temporal batch, each link is absent from its own subgraph only.
        include_reverse_edges, reverse_etypes_mapping: With ``exclude_seed_edges``, as in the function of that name.
        direction: ``"out"`` samples each node's out-edges, from a reversed copy of the graph. Layers still run
            from neighbours to seeds, so ``a:r:b`` is called ``b:rev_r:a`` in them. Edge IDs are the graph's own.
        induced: Keep the sampled nodes, and give the layers every eligible edge among them. Each layer then has
            all nodes as rows, and all but the last as columns too. A fanout of 0 adds a layer but no nodes.
        ignore_timestamp: Do not warn that the batch has a ``timestamp``, which only temporal samplers heed.
    """

    _options: ClassVar[tuple[str, ...]] = (
        "graph",
        "fanouts",
        "replace",
        "prob_name",
        "deduplicate",
        "disjoint",
        "excludes_seed_edges",
        "include_reverse_edges",
        "reverse_etypes_mapping",
        "induced",
        "direction",
    )
    _labor = False
    _needs_edge_ids = False
    """Whether a later stage reads edge features, so that the old dialect gets edge IDs too."""
    layer_dependency = False
    batch_dependency = 1
    node_timestamp_attr_name: str | None = None
    edge_timestamp_attr_name: str | None = None
    window: int | None = None
    strategy = "uniform"

    def __init__(
        self,
        datapipe: Iterable[Any],
        graph: FusedCSCSamplingGraph,
        fanouts: Any,
        replace: bool = False,
        prob_name: str | None = None,
        deduplicate: bool = True,
        overlap_fetch: bool = False,
        num_gpu_cached_edges: int = 0,
        gpu_cache_threshold: int = 1,
        cooperative: bool = False,
        asynchronous: bool = False,
        *,
        sampler: Any = None,
        disjoint: bool = False,
        exclude_seed_edges: bool = False,
        include_reverse_edges: bool = False,
        reverse_etypes_mapping: Mapping[str, str] | None = None,
        direction: str = "in",
        induced: bool = False,
        ignore_timestamp: bool = False,
    ) -> None:
        if check_flag("cooperative", cooperative):
            raise NotImplementedError("Cooperative sampling across GPUs is not supported. Leave cooperative off.")
        self.graph = check_graph(graph)
        if isinstance(fanouts, (str, Mapping)) or not isinstance(fanouts, Iterable) or getattr(fanouts, "ndim", 1) == 0:
            raise BadTypeError(f"fanouts must be a list with an entry for each layer, but is {describe(fanouts)}.")
        self.fanouts = [parse_fanouts(graph, fanout) for fanout in fanouts]
        self.replace = check_flag("replace", replace)
        self.prob_name = prob_name
        self.deduplicate = check_flag("deduplicate", deduplicate)
        self.disjoint = check_flag("disjoint", disjoint)
        self.excludes_seed_edges = check_flag("exclude_seed_edges", exclude_seed_edges)
        self.include_reverse_edges = check_flag("include_reverse_edges", include_reverse_edges)
        self.reverse_etypes_mapping = reverse_etypes_mapping
        if not isinstance(reverse_etypes_mapping, (Mapping, type(None))):
            raise BadTypeError(f"reverse_etypes_mapping must be a dict, but is {describe(reverse_etypes_mapping)}.")
        if (include_reverse_edges or reverse_etypes_mapping) and not exclude_seed_edges:
            raise BadValueError("Reverse edges are excluded only with exclude_seed_edges=True. Pass that too.")
        self.ignore_timestamp = check_flag("ignore_timestamp", ignore_timestamp)
        self._choose_method(overlap_fetch if callable(overlap_fetch) else sampler)
        self._filters()  # refuses a bad attribute now
        self.induced = check_flag("induced", induced)
        if induced and not (deduplicate and self.fanouts):
            raise BadValueError(
                "induced=True needs at least one layer, and nodes that are merged: deduplicate=True, "
                "or in a temporal sampler disjoint=True."
            )
        self.direction = check_choice("direction", direction, ("in", "out"))
        if direction == "out":
            self.graph = reversed_graph(graph, [prob_name, self.edge_timestamp_attr_name])
        self._ids_are_positions = ids_are_positions(graph)
        self._edge_types = graph._schema.edges
        self._customised = overrides(self, "sample_subgraphs") or overrides(self, "sampling_stages")
        staged = (self.graph, fanouts, replace, prob_name, deduplicate, self.sampler)
        super().__init__(datapipe, *(staged if overrides(self, "sampling_stages") else ()))
        check_reverse_types(reverse_etypes_mapping, self._edge_types, seed_types_of(self.datapipe))
        if not self._labor and (self.replace or prob_name is None):
            check_gpu_fanouts(self.datapipe, self.fanouts)

    def _choose_method(self, sampler: Any) -> None:
        if sampler is not None and sampler not in (self.graph.sample_neighbors, self.graph.sample_layer_neighbors):
            raise BadValueError(
                "sampler must be this graph's sample_neighbors or sample_layer_neighbors. "
                "For a function of your own, use sample_per_layer and compact_per_layer."
            )
        if sampler is not None:
            self._labor = sampler == self.graph.sample_layer_neighbors

    @property
    def _bounded_by_fanouts(self) -> bool:
        """Whether the fanouts and the graph's degrees bound the size of a batch."""
        return not (self._customised or self.induced)

    @property
    def sampler(self) -> Any:
        """The graph's method that samples one hop as this stage does."""
        return self.graph.sample_layer_neighbors if self._labor else self.graph.sample_neighbors

    def sample_subgraphs(self, seeds: Any, seeds_timestamp: Any = None, seeds_pre_time_window: Any = None) -> Any:
        """Return ``(input_nodes, subgraphs)`` for seed nodes, as the stage would sample them."""
        if seeds_pre_time_window is not None:
            raise BadValueError("A stage has one window for all seeds: pass window= to a temporal sampler.")
        batch = MiniBatch._of(seeds=seeds, timestamp=seeds_timestamp)
        batch = self._sample(batch, current_context.get() or BatchContext(fresh_key(), 0, 0))
        return batch.input_nodes, batch.sampled_subgraphs

    def _describe(self) -> dict[str, Any]:
        return {**super()._describe(), "labor": self._labor}

    def _keeping_edge_ids(self) -> Stage:
        if self.graph._has_edge_ids:
            return self
        twin = object.__new__(type(self))
        vars(self).setdefault("_warned", set())
        vars(twin).update(vars(self), _needs_edge_ids=True)
        return twin

    def _joined_with(self, following: Step) -> Step | None:
        plain = self.deduplicate and self.direction == "in" and not (self.disjoint or self.induced)
        if (
            type(self) not in (NeighborSampler, LayerNeighborSampler, InSubgraphSampler)
            or not plain
            or self.graph._schema.typed
        ):
            return None
        return SampleAndExclude.of(self, following)

    def _apply(self, batch: Any, context: BatchContext) -> MiniBatch:
        if self._customised:
            return super()._apply(batch, context)
        return self._sample(check_minibatch(batch, type(self).__name__), context)

    def _sample(self, batch: MiniBatch, context: BatchContext) -> MiniBatch:
        graph = self.graph
        seeds, layout = find_seeds(batch, graph, self.disjoint), self._layout(batch)
        batch, filters = ready_for_layers(batch), self._filters()
        warn_of_ignored(self, batch, context, self.ignore_timestamp or isinstance(self, TemporalNeighborSampler))
        if self.excludes_seed_edges:
            reverses = self.include_reverse_edges, self.reverse_etypes_mapping
            links = seed_edges(batch, *reverses, self._edge_types, layout.owned)
            banned = banned_edges(graph, reversed_pairs(links) if self.direction == "out" else links)
            filters = (filters or Filters())._replace(banned=banned)
        if graph._schema.typed:
            self._note_dead_ends(seeds.nodes, context)
        layers = self._layers(seeds, self._draw(context), layout, filters)
        batch = batch._with(**seeds.fields, sampled_subgraphs=layers.subgraphs, input_nodes=from_typed(layers.rows))
        if layers.owners is not None:
            batch._per_seed = True
            batch = with_attribute(batch, "owners", from_typed(layers.owners)) if self.disjoint else batch
        return batch

    def _layers(self, seeds: Seeds, draw: DrawOptions, layout: Layout, filters: Filters | None) -> Layers:
        graph, window = self.graph, self.window
        layers = sample_layers(graph, seeds, self.fanouts, draw, layout, filters, window, self.layer_dependency)
        if self.induced:
            everyone = seeds._replace(nodes=layers.rows, owners=layers.owners)
            (hop,) = sample_layers(graph, everyone, [(-1,)], _ALL_EDGES, layout, filters, window).subgraphs
            columns = to_typed(layers.subgraphs[-1].original_column_node_ids)
            layers = layers._replace(subgraphs=induced_layers(hop, columns, len(self.fanouts)))
        if self.direction == "out":
            for layer in layers.subgraphs:
                layer._out_edges = True
                if self._ids_are_positions:
                    layer._ids_are_positions = True
        return layers

    def _layout(self, batch: MiniBatch) -> Layout:
        timed = self.node_timestamp_attr_name is not None or self.edge_timestamp_attr_name is not None
        old = is_old(batch)
        return Layout(
            self.deduplicate, self.disjoint or timed, last_copy=old, positions_as_ids=not old or self._needs_edge_ids
        )

    def _filters(self) -> Filters | None:
        return attribute_filters(
            self.graph, self.prob_name, self.node_timestamp_attr_name, self.edge_timestamp_attr_name
        )

    def _draw(self, context: BatchContext) -> DrawOptions:
        if not self._labor:
            return DrawOptions(0, self.replace, context.next_key("neighbor"), 0, latest=self.strategy == "last")
        period = self.batch_dependency
        if period == 1 or (context.calibrating and period):
            return DrawOptions(0, self.replace, context.next_key("labor"), 0, True)
        key = functools.partial(derive_key, context.seed, context.rank, "labor", context.next_ordinal("labor"))
        if period == 0:
            return DrawOptions(0, self.replace, key(), 0, True)
        # A source of unknown length gives each epoch a stretch of its own.
        turn, step = divmod(context.epoch * (context.length or period << 40) + context.position, period)
        return DrawOptions(0, self.replace, key(turn), 0, True, key(turn + 1), step / period)

    def _note_dead_ends(self, nodes: Mapping[TypeName, torch.Tensor], context: BatchContext) -> None:
        for name in nodes:
            if not self.graph._schema.edges_into[name] and self.fanouts:
                self._warn_once(
                    context,
                    f"The node type {name!r} has no {self.direction}-edges, so its seeds get no neighbours. "
                    "Add reverse edge types, as from_edges(..., undirected=True) does.",
                )


class LayerNeighborSampler(NeighborSampler):
    """LABOR sampling (Balin and Çatalyürek, 2023). Functional form: ``sample_layer_neighbor``.

    Each node gets as many edges as from `NeighborSampler`, with the same distribution, but all share one variate
    for each source. So they favour the same neighbours, and a batch has far fewer nodes.

    Args:
        layer_dependency: Use the same variates in every layer.
        batch_dependency: Let the variates drift, renewing them over this many batches. 0 never renews them.
        options: As for `NeighborSampler`, like the other arguments.
    """

    _options: ClassVar[tuple[str, ...]] = ("layer_dependency", "batch_dependency")
    _labor = True

    def __init__(
        self,
        datapipe: Iterable[Any],
        graph: FusedCSCSamplingGraph,
        fanouts: Any,
        replace: bool = False,
        prob_name: str | None = None,
        deduplicate: bool = True,
        layer_dependency: bool = False,
        batch_dependency: int = 1,
        overlap_fetch: bool = False,
        num_gpu_cached_edges: int = 0,
        gpu_cache_threshold: int = 1,
        cooperative: bool = False,
        asynchronous: bool = False,
        **options: Any,
    ) -> None:
        self.layer_dependency = check_flag("layer_dependency", layer_dependency)
        self.batch_dependency = check_int("batch_dependency", batch_dependency, 0)
        super().__init__(datapipe, graph, fanouts, replace, prob_name, deduplicate, cooperative=cooperative, **options)


class TemporalNeighborSampler(NeighborSampler):
    """Samples only edges from strictly before each seed's time. Functional form: ``temporal_sample_neighbor``.

    Seeds take their int64 time from the batch's ``timestamp``, and every row inherits its seed's. Nodes are never
    merged, except within one subgraph with ``disjoint=True``. Columns that are sorted by edge time are searched,
    at O(log degree + fanout) a node; others are read whole.

    Args:
        node_timestamp_attr_name: The node attribute with the time of each edge's source.
        edge_timestamp_attr_name: The edge attribute with the time of each edge.
        window: Times must also be strictly after the seed's time minus this.
        strategy: ``"uniform"``, or ``"last"`` for the most recent edges: by edge time if there is one, and the
            later stored of two at the same time.
        options: As for `NeighborSampler`, like the other arguments.
    """

    _options: ClassVar[tuple[str, ...]] = ("node_timestamp_attr_name", "edge_timestamp_attr_name", "window", "strategy")

    def __init__(
        self,
        datapipe: Iterable[Any],
        graph: FusedCSCSamplingGraph,
        fanouts: Any,
        replace: bool = False,
        prob_name: str | None = None,
        node_timestamp_attr_name: str | None = None,
        edge_timestamp_attr_name: str | None = None,
        *,
        window: int | None = None,
        strategy: str = "uniform",
        disjoint: bool = False,
        **options: Any,
    ) -> None:
        self.node_timestamp_attr_name = node_timestamp_attr_name
        self.edge_timestamp_attr_name = edge_timestamp_attr_name
        self.window = None if window is None else check_int("window", window, 0)
        self.strategy = check_choice("strategy", strategy, ("uniform", "last"))
        if strategy == "last" and (replace or self._labor):
            raise BadValueError("strategy='last' draws nothing at random, so it goes with neither replace nor LABOR.")
        if (window is not None or strategy == "last") and not (node_timestamp_attr_name or edge_timestamp_attr_name):
            raise BadValueError("window and strategy need edge_timestamp_attr_name or node_timestamp_attr_name.")
        if "deduplicate" in options:
            raise BadTypeError("A temporal sampler takes no deduplicate: it merges nodes only with disjoint=True.")
        if options.get("ignore_timestamp"):
            raise BadValueError("A temporal sampler heeds the seeds' times. To ignore them, use sample_neighbor.")
        warn_if_untimed(node_timestamp_attr_name, edge_timestamp_attr_name)
        super().__init__(datapipe, graph, fanouts, replace, prob_name, disjoint, disjoint=disjoint, **options)

    def _sample(self, batch: MiniBatch, context: BatchContext) -> MiniBatch:
        if vars(batch).get("timestamp") is None:
            raise BadValueError("Temporal sampling needs each seed's time. Add an ItemSet column named 'timestamp'.")
        return super()._sample(batch, context)

    def _draw(self, context: BatchContext) -> DrawOptions:
        return super()._draw(context)._replace(split_parallel=self._labor)


class TemporalLayerNeighborSampler(TemporalNeighborSampler):
    """`TemporalNeighborSampler`, choosing by LABOR. Functional form: ``temporal_sample_layer_neighbor``."""

    _labor = True


class InSubgraphSampler(NeighborSampler):
    """One layer with all edges into the seeds. Functional form: ``sample_in_subgraph``."""

    def __init__(
        self, datapipe: Iterable[Any], graph: FusedCSCSamplingGraph, *, ignore_timestamp: bool = False
    ) -> None:
        super().__init__(datapipe, graph, [-1], ignore_timestamp=ignore_timestamp)

    def _draw(self, context: BatchContext) -> DrawOptions:
        return _ALL_EDGES

    def _layout(self, batch: MiniBatch) -> Layout:
        return super()._layout(batch)._replace(positions_as_ids=True)

    def _sample(self, batch: MiniBatch, context: BatchContext) -> MiniBatch:
        batch = super()._sample(batch, context)
        (layer,) = batch.sampled_subgraphs
        columns = to_typed(layer.original_column_node_ids)  # GraphBolt lists only the seeds' types here
        layer.original_column_node_ids = from_typed(
            {key: ids for key, ids in columns.items() if key is None or len(ids)}
        )
        return batch
