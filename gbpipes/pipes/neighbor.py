"""The built-in subgraph samplers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from gbpipes.batch.convert import to_minibatch, to_sample
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.core.errors import BadTypeError, BadValueError, check_choice, check_flag, check_int, describe
from gbpipes.core.keys import BatchContext, current_context, fresh_key
from gbpipes.core.positions import flag_in_place_of
from gbpipes.core.record import unchecked
from gbpipes.engine.step import RunOptions, Step
from gbpipes.graph.fused import FusedCSCSamplingGraph, from_csc
from gbpipes.graph.methods import warn_if_untimed
from gbpipes.graph.sharded import ShardedGraph, arrays_of, refuse_sharded
from gbpipes.pipes.base import as_pipe
from gbpipes.pipes.chain import seed_types_of
from gbpipes.pipes.copy_to import check_gpu_fanouts, is_on_gpu
from gbpipes.pipes.subgraph_sampler import SubgraphSampler, overrides
from gbpipes.sampling.carried import checked_carried
from gbpipes.sampling.hop import attribute_filters, parse_fanouts
from gbpipes.sampling.layers import SamplingOptions
from gbpipes.sampling.methods import InEdges, Labor, Method, Uniform
from gbpipes.sampling.reverse import reversed_graph
from gbpipes.sampling.seed_edges import ExclusionOptions
from gbpipes.sampling.times import clock_of, warn_of_empty_times
from gbpipes.steps.sampling import SampleLayers, SampleShardedLayers


class NeighborSampler(SubgraphSampler):
    """Samples in-edges hop by hop, independently for each node (GraphSAGE). Functional form: ``sample_neighbor``.

    Layer 0 is the outermost hop. Each layer's rows are its columns followed by new nodes in order of first
    appearance, and they are the next hop's columns. A column's edges are in stored order.

    Args:
        datapipe: Yields batches with node, link or hyperlink seeds.
        graph: The graph, or a `ShardedGraph`.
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
        share_sources: In a disjoint or temporal batch, sample a link's source once for it and all its negatives, so
            that they are scored against one neighbourhood. Likewise a destination that they have in common.
        node_attributes, edge_attributes: Names of the graph's attributes to read at ``input_nodes``, into
            ``batch.node_attributes[name]``, and at each layer's edges, into ``layer.edge_attributes[name]``. On a
            typed graph each is a dict over the types that have it.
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
        "share_sources",
        "node_attributes",
        "edge_attributes",
    )
    _labor = False
    _needs_timestamp = False
    layer_dependency = False
    batch_dependency = 1
    node_timestamp_attr_name: str | None = None
    edge_timestamp_attr_name: str | None = None
    window: Any = None
    inclusive = False
    ages = False
    strategy = "uniform"

    @flag_in_place_of("cooperative", "asynchronous")  # DGL 2.4
    def __init__(
        self,
        datapipe: Iterable[Any],
        graph: FusedCSCSamplingGraph | ShardedGraph,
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
        share_sources: bool = False,
        node_attributes: Iterable[str] | None = None,
        edge_attributes: Iterable[str] | None = None,
    ) -> None:
        if check_flag("cooperative", cooperative):
            raise NotImplementedError("Cooperative sampling across GPUs is not supported. Leave cooperative off.")
        self.graph: Any = graph
        csc = arrays_of(graph)
        sampler = overlap_fetch if callable(overlap_fetch) else sampler
        refuse_sharded(
            graph,
            {
                "direction='out'": isinstance(direction, str) and direction == "out",
                "sampler": sampler is not None,
                **{f"An override of {name}": overrides(self, name) for name in ("sample_subgraphs", "sampling_stages")},
                "Sampling after copy_to a GPU": not csc.is_whole and is_on_gpu(as_pipe(datapipe)),
            },
        )
        if isinstance(fanouts, (str, Mapping)) or not isinstance(fanouts, Iterable) or getattr(fanouts, "ndim", 1) == 0:
            raise BadTypeError(f"fanouts must be a list with an entry for each layer, but is {describe(fanouts)}.")
        self.fanouts = [parse_fanouts(csc, fanout) for fanout in fanouts]
        self.replace = check_flag("replace", replace)
        self.prob_name = prob_name
        self.deduplicate = check_flag("deduplicate", deduplicate)
        self.disjoint = check_flag("disjoint", disjoint)
        self.share_sources = check_flag("share_sources", share_sources)
        self.excludes_seed_edges = check_flag("exclude_seed_edges", exclude_seed_edges)
        self.include_reverse_edges = check_flag("include_reverse_edges", include_reverse_edges)
        self.reverse_etypes_mapping = reverse_etypes_mapping
        if not isinstance(reverse_etypes_mapping, (Mapping, type(None))):
            raise BadTypeError(f"reverse_etypes_mapping must be a dict, but is {describe(reverse_etypes_mapping)}.")
        if (include_reverse_edges or reverse_etypes_mapping) and not exclude_seed_edges:
            raise BadValueError("Reverse edges are excluded only with exclude_seed_edges=True. Pass that too.")
        self.ignore_timestamp = check_flag("ignore_timestamp", ignore_timestamp)
        self._choose_method(sampler)
        times = self.node_timestamp_attr_name, self.edge_timestamp_attr_name
        attribute_filters(csc, prob_name, *times)  # refuses a bad attribute now
        clock = clock_of(csc, *times)
        warn_of_empty_times(csc, *times)
        if self.window is not None:
            self.window = clock.width(self.window)
        self.node_attributes, self.edge_attributes, _ = checked_carried(csc, node_attributes, edge_attributes, False)
        self.induced = check_flag("induced", induced)
        if induced and not (deduplicate and self.fanouts):
            raise BadValueError(
                "induced=True needs at least one layer, and nodes that are merged: deduplicate=True, "
                "or in a temporal sampler disjoint=True."
            )
        self.direction = check_choice("direction", direction, ("in", "out"))
        if direction == "out":
            self.graph = from_csc(
                reversed_graph(csc, [prob_name, self.edge_timestamp_attr_name, *self.edge_attributes])
            )
        self._ids_are_positions, self._edge_types = csc.ids_are_positions, tuple(csc.schema.edges)
        if overrides(self, "sampling_stages"):
            super().__init__(datapipe, self.graph, fanouts, replace, prob_name, deduplicate, self.sampler)
        else:
            super().__init__(datapipe)
        if (exclusion := self._exclusion()) is not None:
            exclusion.check_types(self._edge_types)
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
    def sampler(self) -> Any:
        """The graph's method that samples one hop as this stage does."""
        return self.graph.sample_layer_neighbors if self._labor else self.graph.sample_neighbors

    @property
    def _needs_caller(self) -> bool:
        return isinstance(self.graph, ShardedGraph)  # how far a later stage reads ahead must not differ between ranks

    def sample_subgraphs(self, seeds: Any, seeds_timestamp: Any = None, seeds_pre_time_window: Any = None) -> Any:
        """Return ``(input_nodes, subgraphs)`` for seed nodes, as the stage would sample them."""
        if seeds_pre_time_window is not None:
            raise BadValueError("A stage has one window for all seeds: pass window= to a temporal sampler.")
        sample = to_sample(unchecked(MiniBatch, seeds=seeds, timestamp=seeds_timestamp))
        batch = to_minibatch(self._sampling_step()(sample, current_context.get() or BatchContext(fresh_key(), 0, 0)))
        return batch.input_nodes, batch.sampled_subgraphs

    def _describe(self) -> dict[str, Any]:
        return {**super()._describe(), "labor": self._labor}

    def _step(self, options: RunOptions) -> Step:
        return super()._step(options) if self._runs_user_code else self._sampling_step()

    def _sampling_step(self) -> SampleLayers:
        csc: Any = arrays_of(self.graph)
        step = SampleShardedLayers if self.fanouts and not csc.is_whole else SampleLayers
        times = self._needs_timestamp, self.ignore_timestamp
        return step(type(self).__name__, csc, self._sampling_options(), self._warnings, *times)

    def _sampling_options(self) -> SamplingOptions:
        exclusion, outward = self._exclusion(), self.direction == "out"
        csc, times = arrays_of(self.graph), (self.node_timestamp_attr_name, self.edge_timestamp_attr_name)
        return SamplingOptions(
            fanouts=tuple(parse_fanouts(csc, fanout) for fanout in self.fanouts),
            method=self._method(),
            weights=self.prob_name,
            node_times=self.node_timestamp_attr_name,
            edge_times=self.edge_timestamp_attr_name,
            window=None if self.window is None else clock_of(csc, *times).width(self.window),
            inclusive=self.inclusive,
            carried=checked_carried(csc, self.node_attributes, self.edge_attributes, self.ages),
            deduplicate=self.deduplicate,
            disjoint=self.disjoint,
            share_sources=self.share_sources,
            induced=self.induced,
            outward=outward,
            exclusion=exclusion,
            edge_types=() if exclusion is None else self._edge_types,
            ids_are_positions=outward and self._ids_are_positions,
        )

    def _method(self) -> Method:
        """The `Method` by which each hop picks neighbours. A new sampler overrides this."""
        if self._labor:
            return Labor(self.replace, self.layer_dependency, self.batch_dependency, self._needs_timestamp)
        return Uniform(self.replace, self.strategy == "last")

    def _exclusion(self) -> ExclusionOptions | None:
        if not self.excludes_seed_edges:
            return None
        reverses = self.include_reverse_edges, self.reverse_etypes_mapping
        return ExclusionOptions.checked(*reverses, seed_types_of(self.datapipe))


class LayerNeighborSampler(NeighborSampler):
    """LABOR sampling (Balin and Çatalyürek, 2023). Functional form: ``sample_layer_neighbor``.

    Each node gets as many edges as from `NeighborSampler`, with the same distribution, but all share one random
    number for each source. So they favour the same neighbours, and a batch has far fewer nodes.

    Args:
        layer_dependency: Use the same random numbers in every layer.
        batch_dependency: Let the random numbers drift, renewing them over this many batches. 0 never renews them.
        options: As for `NeighborSampler`, like the other arguments.
    """

    _options: ClassVar[tuple[str, ...]] = ("layer_dependency", "batch_dependency")
    _labor = True

    @flag_in_place_of("cooperative", "asynchronous")  # DGL 2.4
    def __init__(
        self,
        datapipe: Iterable[Any],
        graph: FusedCSCSamplingGraph | ShardedGraph,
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

    Seeds take their time from the batch's ``timestamp``, and every row inherits its seed's. Times are numbers in the
    graph's unit, or dates if the graph was given dates. A type that has no time is always eligible. Nodes are never
    merged, except within one subgraph with ``disjoint=True``. Columns that are sorted by time (``sort_by`` in
    `from_edges`) are searched, at O(log degree + fanout) a node; others are read whole.

    Args:
        node_timestamp_attr_name: The node attribute with the time of each edge's source.
        edge_timestamp_attr_name: The edge attribute with the time of each edge.
        window: Times must also be strictly after the seed's time minus this number or ``timedelta``.
        strategy: ``"uniform"``, or ``"last"`` for the most recent edges: by edge time if there is one, and the
            later stored of two at the same time. A type with no time is drawn uniformly, and comes last in a
            budget that it shares with types that have one.
        inclusive: Also take what happened at the seed's own time.
        ages: Give the seed's time minus each row's in ``batch.node_ages``, and minus each edge's (or else its
            source's) in ``layer.edge_ages``, for the types that have times.
        options: As for `NeighborSampler`, like the other arguments.
    """

    _options: ClassVar[tuple[str, ...]] = (
        "node_timestamp_attr_name",
        "edge_timestamp_attr_name",
        "window",
        "strategy",
        "inclusive",
        "ages",
    )

    _needs_timestamp = True

    def __init__(
        self,
        datapipe: Iterable[Any],
        graph: FusedCSCSamplingGraph | ShardedGraph,
        fanouts: Any,
        replace: bool = False,
        prob_name: str | None = None,
        node_timestamp_attr_name: str | None = None,
        edge_timestamp_attr_name: str | None = None,
        *,
        window: Any = None,
        strategy: str = "uniform",
        inclusive: bool = False,
        ages: bool = False,
        disjoint: bool = False,
        **options: Any,
    ) -> None:
        self.node_timestamp_attr_name = node_timestamp_attr_name
        self.edge_timestamp_attr_name = edge_timestamp_attr_name
        self.window, self.inclusive, self.ages = window, check_flag("inclusive", inclusive), check_flag("ages", ages)
        self.strategy = check_choice("strategy", strategy, ("uniform", "last"))
        if strategy == "last" and (replace or self._labor):
            raise BadValueError("strategy='last' draws nothing at random, so it goes with neither replace nor LABOR.")
        needs_times = window is not None or strategy == "last" or inclusive or ages
        if needs_times and not (node_timestamp_attr_name or edge_timestamp_attr_name):
            raise BadValueError(
                "window, strategy, inclusive and ages need edge_timestamp_attr_name or node_timestamp_attr_name."
            )
        if "deduplicate" in options:
            raise BadTypeError("A temporal sampler takes no deduplicate: it merges nodes only with disjoint=True.")
        if options.get("ignore_timestamp"):
            raise BadValueError("A temporal sampler heeds the seeds' times. To ignore them, use sample_neighbor.")
        warn_if_untimed(node_timestamp_attr_name, edge_timestamp_attr_name)
        super().__init__(datapipe, graph, fanouts, replace, prob_name, disjoint, disjoint=disjoint, **options)


class TemporalLayerNeighborSampler(TemporalNeighborSampler):
    """`TemporalNeighborSampler`, choosing by LABOR. Functional form: ``temporal_sample_layer_neighbor``."""

    _labor = True


class InSubgraphSampler(NeighborSampler):
    """One layer with all edges into the seeds. Functional form: ``sample_in_subgraph``."""

    def __init__(
        self, datapipe: Iterable[Any], graph: FusedCSCSamplingGraph | ShardedGraph, *, ignore_timestamp: bool = False
    ) -> None:
        super().__init__(datapipe, graph, [-1], ignore_timestamp=ignore_timestamp)

    def _method(self) -> Method:
        return InEdges()

    def _sampling_options(self) -> SamplingOptions:  # both are as in GraphBolt
        return dataclasses.replace(super()._sampling_options(), keep_edge_ids=True, seed_types_only=True)
