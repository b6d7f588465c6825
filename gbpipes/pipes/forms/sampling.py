"""Functional forms of the stages that read the graph or its features."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from gbpipes.pipes.forms import Forms

if TYPE_CHECKING:
    from gbpipes.features.base import FeatureStore
    from gbpipes.graph.fused import FusedCSCSamplingGraph
    from gbpipes.graph.sharded import ShardedGraph
    from gbpipes.pipes.base import Pipe


class SamplingForms(Forms):
    def sample_neighbor(
        self,
        graph: FusedCSCSamplingGraph | ShardedGraph,
        fanouts: Any,
        replace: bool = False,
        prob_name: str | None = None,
        deduplicate: bool = True,
        *tuning: Any,
        **options: Any,
    ) -> Pipe:
        """Add a `NeighborSampler`."""
        from gbpipes.pipes.neighbor import NeighborSampler

        return NeighborSampler(self, graph, fanouts, replace, prob_name, deduplicate, *tuning, **options)

    def sample_layer_neighbor(
        self,
        graph: FusedCSCSamplingGraph | ShardedGraph,
        fanouts: Any,
        replace: bool = False,
        prob_name: str | None = None,
        deduplicate: bool = True,
        layer_dependency: bool = False,
        batch_dependency: int = 1,
        *tuning: Any,
        **options: Any,
    ) -> Pipe:
        """Add a `LayerNeighborSampler`."""
        from gbpipes.pipes.neighbor import LayerNeighborSampler

        return LayerNeighborSampler(
            self,
            graph,
            fanouts,
            replace,
            prob_name,
            deduplicate,
            layer_dependency,
            batch_dependency,
            *tuning,
            **options,
        )

    def temporal_sample_neighbor(
        self,
        graph: FusedCSCSamplingGraph | ShardedGraph,
        fanouts: Any,
        replace: bool = False,
        prob_name: str | None = None,
        node_timestamp_attr_name: str | None = None,
        edge_timestamp_attr_name: str | None = None,
        **options: Any,
    ) -> Pipe:
        """Add a `TemporalNeighborSampler`."""
        from gbpipes.pipes.neighbor import TemporalNeighborSampler

        return TemporalNeighborSampler(
            self, graph, fanouts, replace, prob_name, node_timestamp_attr_name, edge_timestamp_attr_name, **options
        )

    def temporal_sample_layer_neighbor(
        self,
        graph: FusedCSCSamplingGraph | ShardedGraph,
        fanouts: Any,
        replace: bool = False,
        prob_name: str | None = None,
        node_timestamp_attr_name: str | None = None,
        edge_timestamp_attr_name: str | None = None,
        **options: Any,
    ) -> Pipe:
        """Add a `TemporalLayerNeighborSampler`."""
        from gbpipes.pipes.neighbor import TemporalLayerNeighborSampler

        return TemporalLayerNeighborSampler(
            self, graph, fanouts, replace, prob_name, node_timestamp_attr_name, edge_timestamp_attr_name, **options
        )

    def sample_in_subgraph(
        self, graph: FusedCSCSamplingGraph | ShardedGraph, *, ignore_timestamp: bool = False
    ) -> Pipe:
        """Add an `InSubgraphSampler`."""
        from gbpipes.pipes.neighbor import InSubgraphSampler

        return InSubgraphSampler(self, graph, ignore_timestamp=ignore_timestamp)

    def sample_random_walk(self, graph: FusedCSCSamplingGraph, length: int, num_walks: int = 1, **options: Any) -> Pipe:
        """Add a `RandomWalkSampler`."""
        from gbpipes.pipes.walks import RandomWalkSampler

        return RandomWalkSampler(self, graph, length, num_walks, **options)

    def sample_random_walk_neighbor(
        self, graph: FusedCSCSamplingGraph, fanouts: Any, num_walks: int = 10, num_traversals: int = 2, **options: Any
    ) -> Pipe:
        """Add a `RandomWalkNeighborSampler`."""
        from gbpipes.pipes.walks import RandomWalkNeighborSampler

        return RandomWalkNeighborSampler(self, graph, fanouts, num_walks, num_traversals, **options)

    def sample_ppr_neighbor(
        self, graph: FusedCSCSamplingGraph, fanouts: Any, alpha: float = 0.15, eps: float = 1e-4, **options: Any
    ) -> Pipe:
        """Add a `PPRNeighborSampler`."""
        from gbpipes.pipes.pagerank import PPRNeighborSampler

        return PPRNeighborSampler(self, graph, fanouts, alpha, eps, **options)

    def sample_subgraph(self, *args: Any, **kwargs: Any) -> Pipe:
        """Add a `SubgraphSampler`."""
        from gbpipes.pipes.subgraph_sampler import SubgraphSampler

        return SubgraphSampler(self, *args, **kwargs)

    def sample_per_layer(
        self,
        sampler: Callable[..., Any],
        fanout: Any,
        replace: bool = False,
        prob_name: str | None = None,
        overlap_fetch: bool = False,
        asynchronous: bool = False,
    ) -> Pipe:
        """Add a `SamplePerLayer`."""
        from gbpipes.pipes.subgraph_sampler import SamplePerLayer

        return SamplePerLayer(self, sampler, fanout, replace, prob_name, overlap_fetch, asynchronous)

    def compact_per_layer(self, deduplicate: bool, asynchronous: bool = False) -> Pipe:
        """Give the layer that `SamplePerLayer` added its rows and columns. ``asynchronous`` has no effect."""
        from gbpipes.pipes.subgraph_sampler import CompactPerLayer

        return CompactPerLayer(self, deduplicate)

    def sample_negative(self, negative_ratio: int, *, keep_labels: bool | None = None) -> Pipe:
        """Add a `NegativeSampler`."""
        from gbpipes.pipes.negative import NegativeSampler

        return NegativeSampler(self, negative_ratio, keep_labels=keep_labels)

    def sample_uniform_negative(
        self, graph: FusedCSCSamplingGraph | ShardedGraph, negative_ratio: int, **options: Any
    ) -> Pipe:
        """Add a `UniformNegativeSampler`."""
        from gbpipes.pipes.negative import UniformNegativeSampler

        return UniformNegativeSampler(self, graph, negative_ratio, **options)

    def exclude_seed_edges(
        self,
        include_reverse_edges: bool = False,
        reverse_etypes_mapping: Mapping[str, str] | None = None,
        asynchronous: bool = False,
    ) -> Pipe:
        """Apply the function `exclude_seed_edges` to each batch. ``asynchronous`` has no effect."""
        from gbpipes.pipes.exclusion import SeedEdgeExcluder

        return SeedEdgeExcluder(self, include_reverse_edges, reverse_etypes_mapping, asynchronous)

    def fetch_feature(
        self,
        feature_store: FeatureStore,
        node_feature_keys: Any = None,
        edge_feature_keys: Any = None,
        overlap_fetch: bool = True,
        cooperative: bool = False,
    ) -> Pipe:
        """Add a `FeatureFetcher`."""
        from gbpipes.pipes.fetcher import FeatureFetcher

        return FeatureFetcher(self, feature_store, node_feature_keys, edge_feature_keys, overlap_fetch, cooperative)
