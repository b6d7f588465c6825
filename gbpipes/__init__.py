"""Fast, repeatable, fixed-shape datapipes for graph neural networks."""

import typing as _typing

from gbpipes import _moved as _moved
from gbpipes import base as base
from gbpipes import impl as impl
from gbpipes import internal as internal
from gbpipes import nn as nn
from gbpipes.batch.compaction import compact_csc_format, unique_and_compact, unique_and_compact_csc_formats
from gbpipes.batch.dense import dense_adjacency
from gbpipes.batch.exclusion import add_reverse_edges, add_reverse_edges_2, exclude_seed_edges
from gbpipes.batch.flat import FlatBatch
from gbpipes.batch.itemset import HeteroItemSet, ItemSet, ItemSetDict
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.subgraph import CSCFormatBase, SampledSubgraph, SampledSubgraphImpl, expand_indptr
from gbpipes.core.errors import GBWarning, gb_warning
from gbpipes.core.keys import batch_generator, seed
from gbpipes.core.types import (
    CANONICAL_ETYPE_DELIMITER,
    ORIGINAL_EDGE_ID,
    etype_str_to_tuple,
    etype_tuple_to_str,
    seed_type_str_to_ntypes,
)
from gbpipes.datasets.array_dataset import ArrayDataset, load_dataset
from gbpipes.datasets.base import Dataset, OnDiskTask, Task
from gbpipes.datasets.builtin import BuiltinDataset
from gbpipes.datasets.convert import convert_files
from gbpipes.datasets.edge_list import EdgeList, read_edges
from gbpipes.datasets.generated_graphs import GeneratedGraphData
from gbpipes.datasets.legacy import LegacyDataset
from gbpipes.datasets.names import NodeNames
from gbpipes.datasets.node_table import NodeTable, read_nodes
from gbpipes.datasets.ondisk import OnDiskDataset
from gbpipes.datasets.ondisk_enums import OnDiskFeatureDataDomain, OnDiskFeatureDataFormat, OnDiskGraphTopologyType
from gbpipes.datasets.ondisk_preprocess import preprocess_ondisk_dataset
from gbpipes.datasets.splits import split_edges, split_nodes
from gbpipes.datasets.tables import from_tables
from gbpipes.datasets.tu import read_tu
from gbpipes.features.base import Feature, FeatureKey, FeatureStore
from gbpipes.features.cached import bytes_to_number_of_items, wrap_with_cached_feature
from gbpipes.features.cpu_cache import CPUCachedFeature, CPUFeatureCache, cpu_cached_feature
from gbpipes.features.disk import DiskBasedFeature, TorchBasedFeatureStore
from gbpipes.features.gpu_cache import GPUCache, GPUCachedFeature, GPUFeatureCache, gpu_cached_feature
from gbpipes.features.memory import BasicFeatureStore, TorchBasedFeature
from gbpipes.features.sharded import ShardedFeature
from gbpipes.features.sparse import SparseFeature
from gbpipes.graph.edges import from_edges
from gbpipes.graph.folder import load_graph
from gbpipes.graph.fused import FusedCSCSamplingGraph, SamplingGraph, fused_csc_sampling_graph
from gbpipes.graph.sharded import ShardedGraph
from gbpipes.graph.shared_memory import load_from_shared_memory
from gbpipes.interop.dgl import from_dglgraph
from gbpipes.interop.graphbolt_utils import (
    built_with_cuda,
    check_sha1,
    download,
    extract_archive,
    gb_warning_format,
    get_attributes,
    get_nonproperty_attributes,
    is_listlike,
    is_wsl,
    recursive_apply,
    recursive_apply_reduce_all,
)
from gbpipes.interop.networkx import from_networkx
from gbpipes.interop.ogb import from_ogb
from gbpipes.interop.pyg import from_pyg
from gbpipes.interop.scipy import from_scipy
from gbpipes.interop.tensors import index_select, indptr_edge_ids, isin
from gbpipes.packing.graph_batch import GraphBatch
from gbpipes.packing.graph_set import GraphSet
from gbpipes.packing.options import FixedSizeOptions, FixedSizeStrategy, OverSizeStrategy
from gbpipes.padding.sizes import FixedSizes
from gbpipes.padding.stats import PaddingStats
from gbpipes.pipes.base import Pipe, functional_datapipe
from gbpipes.pipes.buffering import Bufferer, EndMarker, FeatureFetcherStartMarker, FutureWaiter, Waiter
from gbpipes.pipes.copy_to import CopyTo
from gbpipes.pipes.distributed import DistributedItemSampler
from gbpipes.pipes.fetcher import FeatureFetcher
from gbpipes.pipes.foreign import pipe
from gbpipes.pipes.hot_nodes import hot_nodes
from gbpipes.pipes.item_sampler import ItemSampler
from gbpipes.pipes.loader import DataLoader
from gbpipes.pipes.minibatcher import minibatcher_default
from gbpipes.pipes.negative import NegativeSampler, UniformNegativeSampler
from gbpipes.pipes.neighbor import (
    InSubgraphSampler,
    LayerNeighborSampler,
    NeighborSampler,
    TemporalLayerNeighborSampler,
    TemporalNeighborSampler,
)
from gbpipes.pipes.noise import FeatureCorrupter
from gbpipes.pipes.packed_generator import PackedBatchGenerator
from gbpipes.pipes.packed_sampler import DistributedPackedSampler, PackedSampler
from gbpipes.pipes.packer import GraphPacker
from gbpipes.pipes.padder import FixedSizePadder
from gbpipes.pipes.pagerank import PPRNeighborSampler
from gbpipes.pipes.subgraph_sampler import SamplePerLayer, SubgraphSampler
from gbpipes.pipes.transform import MiniBatchTransformer
from gbpipes.pipes.walks import RandomWalkNeighborSampler, RandomWalkSampler
from gbpipes.replacement import paths as _paths
from gbpipes.replacement.imports import replace_graphbolt
from gbpipes.storage.npy import numpy_save_aligned
from gbpipes.training.capture import capture
from gbpipes.training.inference import layerwise_inference
from gbpipes.training.losses import (
    masked_binary_cross_entropy_with_logits,
    masked_cross_entropy,
    masked_l1_loss,
    masked_loss,
    masked_mse_loss,
)
from gbpipes.training.messages import aggregate, edge_softmax
from gbpipes.training.reductions import MaskedBatchNorm, masked_mean, masked_pool

_paths.add_submodules()

if _typing.TYPE_CHECKING:
    from gbpipes.datasets.ondisk_schema import (
        OnDiskFeatureData,
        OnDiskGraphTopology,
        OnDiskMetaData,
        OnDiskTaskData,
        OnDiskTVTSet,
        OnDiskTVTSetData,
    )
else:

    def __getattr__(name: str) -> _typing.Any:
        """The records of ``metadata.yaml`` need pydantic, so they are imported on first use."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gbpipes.datasets import ondisk_schema

        return globals().setdefault(name, getattr(ondisk_schema, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "CANONICAL_ETYPE_DELIMITER",
    "ORIGINAL_EDGE_ID",
    "ArrayDataset",
    "BasicFeatureStore",
    "Bufferer",
    "BuiltinDataset",
    "CPUCachedFeature",
    "CPUFeatureCache",
    "CSCFormatBase",
    "CopyTo",
    "DataLoader",
    "Dataset",
    "DiskBasedFeature",
    "DistributedItemSampler",
    "DistributedPackedSampler",
    "EdgeList",
    "EndMarker",
    "Feature",
    "FeatureCorrupter",
    "FeatureFetcher",
    "FeatureFetcherStartMarker",
    "FeatureKey",
    "FeatureStore",
    "FixedSizeOptions",
    "FixedSizePadder",
    "FixedSizeStrategy",
    "FixedSizes",
    "FlatBatch",
    "FusedCSCSamplingGraph",
    "FutureWaiter",
    "GBWarning",
    "GPUCache",
    "GPUCachedFeature",
    "GPUFeatureCache",
    "GeneratedGraphData",
    "GraphBatch",
    "GraphPacker",
    "GraphSet",
    "HeteroItemSet",
    "InSubgraphSampler",
    "ItemSampler",
    "ItemSet",
    "ItemSetDict",
    "LayerNeighborSampler",
    "LegacyDataset",
    "MaskedBatchNorm",
    "MiniBatch",
    "MiniBatchTransformer",
    "NegativeSampler",
    "NeighborSampler",
    "NodeNames",
    "NodeTable",
    "OnDiskDataset",
    "OnDiskFeatureData",
    "OnDiskFeatureDataDomain",
    "OnDiskFeatureDataFormat",
    "OnDiskGraphTopology",
    "OnDiskGraphTopologyType",
    "OnDiskMetaData",
    "OnDiskTVTSet",
    "OnDiskTVTSetData",
    "OnDiskTask",
    "OnDiskTaskData",
    "OverSizeStrategy",
    "PPRNeighborSampler",
    "PackedBatchGenerator",
    "PackedSampler",
    "PaddingStats",
    "Pipe",
    "RandomWalkNeighborSampler",
    "RandomWalkSampler",
    "SamplePerLayer",
    "SampledSubgraph",
    "SampledSubgraphImpl",
    "SamplingGraph",
    "ShardedFeature",
    "ShardedGraph",
    "SparseFeature",
    "SubgraphSampler",
    "Task",
    "TemporalLayerNeighborSampler",
    "TemporalNeighborSampler",
    "TorchBasedFeature",
    "TorchBasedFeatureStore",
    "UniformNegativeSampler",
    "Waiter",
    "add_reverse_edges",
    "add_reverse_edges_2",
    "aggregate",
    "batch_generator",
    "built_with_cuda",
    "bytes_to_number_of_items",
    "capture",
    "check_sha1",
    "compact_csc_format",
    "convert_files",
    "cpu_cached_feature",
    "dense_adjacency",
    "download",
    "edge_softmax",
    "etype_str_to_tuple",
    "etype_tuple_to_str",
    "exclude_seed_edges",
    "expand_indptr",
    "extract_archive",
    "from_dglgraph",
    "from_edges",
    "from_networkx",
    "from_ogb",
    "from_pyg",
    "from_scipy",
    "from_tables",
    "functional_datapipe",
    "fused_csc_sampling_graph",
    "gb_warning",
    "gb_warning_format",
    "get_attributes",
    "get_nonproperty_attributes",
    "gpu_cached_feature",
    "hot_nodes",
    "index_select",
    "indptr_edge_ids",
    "is_listlike",
    "is_wsl",
    "isin",
    "layerwise_inference",
    "load_dataset",
    "load_from_shared_memory",
    "load_graph",
    "masked_binary_cross_entropy_with_logits",
    "masked_cross_entropy",
    "masked_l1_loss",
    "masked_loss",
    "masked_mean",
    "masked_mse_loss",
    "masked_pool",
    "minibatcher_default",
    "numpy_save_aligned",
    "pipe",
    "preprocess_ondisk_dataset",
    "read_edges",
    "read_nodes",
    "read_tu",
    "recursive_apply",
    "recursive_apply_reduce_all",
    "replace_graphbolt",
    "seed",
    "seed_type_str_to_ntypes",
    "split_edges",
    "split_nodes",
    "unique_and_compact",
    "unique_and_compact_csc_formats",
    "wrap_with_cached_feature",
]
