from gbpipes.batch.graph_batch import GraphBatch
from gbpipes.batch.graph_set import GraphSet
from gbpipes.datasets.generated_graphs import GeneratedGraphData
from gbpipes.datasets.tu import read_tu
from gbpipes.pipes.noise import FeatureCorrupter
from gbpipes.pipes.packed_generator import PackedBatchGenerator
from gbpipes.pipes.packed_sampler import DistributedPackedSampler, PackedSampler
from gbpipes.pipes.packer import GraphPacker
from gbpipes.shapes.options import FixedSizeOptions, FixedSizeStrategy, OverSizeStrategy

__all__ = [
    "DistributedPackedSampler",
    "FeatureCorrupter",
    "FixedSizeOptions",
    "FixedSizeStrategy",
    "GeneratedGraphData",
    "GraphBatch",
    "GraphPacker",
    "GraphSet",
    "OverSizeStrategy",
    "PackedBatchGenerator",
    "PackedSampler",
    "read_tu",
]
