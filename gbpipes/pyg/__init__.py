"""PopTorch Geometric's loaders, for PyG datasets in and PyG batches out.

They are here, and not at the top level, because ``gbpipes.DataLoader`` is GraphBolt's.
"""

from gbpipes.packing.options import FixedSizeOptions, FixedSizeStrategy, OverSizeStrategy
from gbpipes.pyg.collaters import Collater, CombinedBatchingCollater, FixedSizeCollater, make_exclude_keys
from gbpipes.pyg.flatten import PyGArgsParser
from gbpipes.pyg.loaders import DataLoader, FixedSizeDataLoader
from gbpipes.pyg.stream_packing import StreamPackingSampler

__all__ = [
    "Collater",
    "CombinedBatchingCollater",
    "DataLoader",
    "FixedSizeCollater",
    "FixedSizeDataLoader",
    "FixedSizeOptions",
    "FixedSizeStrategy",
    "OverSizeStrategy",
    "PyGArgsParser",
    "StreamPackingSampler",
    "make_exclude_keys",
]
