# ruff: noqa
"""Fast, repeatable, fixed-shape datapipes for graph neural networks."""

from gbpipes._errors import GBWarning, gb_warning
from gbpipes._types import (
    CANONICAL_ETYPE_DELIMITER,
    ORIGINAL_EDGE_ID,
    etype_str_to_tuple,
    etype_tuple_to_str,
    seed_type_str_to_ntypes,
)
from gbpipes.batch.itemset import HeteroItemSet, ItemSet, ItemSetDict
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.subgraph import CSCFormatBase, SampledSubgraph, SampledSubgraphImpl, expand_indptr
from gbpipes.graph.edges import from_edges
from gbpipes.graph.fused import FusedCSCSamplingGraph, SamplingGraph, fused_csc_sampling_graph
from gbpipes.kernels.keys import batch_generator, seed
from gbpipes.pipes.base import Pipe, functional_datapipe
from gbpipes.pipes.copy_to import CopyTo
from gbpipes.pipes.foreign import pipe
from gbpipes.pipes.item_sampler import ItemSampler
from gbpipes.pipes.loader import DataLoader
from gbpipes.pipes.minibatcher import minibatcher_default
from gbpipes.pipes.transform import MiniBatchTransformer
from gbpipes.pipes.exclusion import SeedEdgeExcluder
from gbpipes.pipes.negative import NegativeSampler, UniformNegativeSampler
from gbpipes.pipes.neighbor import (
    InSubgraphSampler,
    LayerNeighborSampler,
    NeighborSampler,
    TemporalLayerNeighborSampler,
    TemporalNeighborSampler,
)
from gbpipes.pipes.subgraph_sampler import CompactPerLayer, SamplePerLayer, SubgraphSampler
from gbpipes.sampling.compaction import compact_csc_format, unique_and_compact, unique_and_compact_csc_formats
from gbpipes.sampling.exclusion import add_reverse_edges, exclude_seed_edges
from gbpipes.pipes.fetcher import FeatureFetcher
from gbpipes.pipes.padder import FixedSizePadder, PaddingStats
from gbpipes.shapes.sizes import FixedSizes
from gbpipes._exports_files import *
from gbpipes._exports_features import *
from gbpipes._exports_graphs import *
from gbpipes._exports_training import *
from gbpipes._exports_gpu import *
from gbpipes._exports_loader import *
from gbpipes._exports_interop import *
from gbpipes._exports_samplers import *

__version__ = "0.1.0"
