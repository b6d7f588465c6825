"""PyG's neighbour loaders and PopTorch Geometric's loaders, for PyG data in and PyG batches out.

They are here, and not at the top level, because ``gbpipes.DataLoader`` is GraphBolt's.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from gbpipes.core.errors import import_extra
from gbpipes.packing.options import FixedSizeOptions, FixedSizeStrategy, OverSizeStrategy
from gbpipes.pyg.collaters import Collater, CombinedBatchingCollater, FixedSizeCollater, make_exclude_keys
from gbpipes.pyg.flatten import PyGArgsParser
from gbpipes.pyg.loaders import DataLoader, FixedSizeDataLoader
from gbpipes.pyg.stream_packing import StreamPackingSampler

if TYPE_CHECKING:
    from gbpipes.pyg.neighbor_loaders import LinkNeighborLoader, NeighborLoader
    from gbpipes.pyg.neighbor_sampler import NeighborSampler

__all__ = [
    "Collater",
    "CombinedBatchingCollater",
    "DataLoader",
    "FixedSizeCollater",
    "FixedSizeDataLoader",
    "FixedSizeOptions",
    "FixedSizeStrategy",
    "LinkNeighborLoader",
    "NeighborLoader",
    "NeighborSampler",
    "OverSizeStrategy",
    "PyGArgsParser",
    "StreamPackingSampler",
    "make_exclude_keys",
]

_NEED_PYG = "LinkNeighborLoader", "NeighborLoader", "NeighborSampler"
if importlib.util.find_spec("torch_geometric") is None:  # so that a star import still works
    __all__ = [name for name in __all__ if name not in _NEED_PYG]


def __getattr__(name: str) -> Any:
    """The classes that derive from PyG's, which is imported when one of them is first used."""
    if name not in _NEED_PYG:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_extra("torch_geometric", "pyg")
    return getattr(importlib.import_module("gbpipes.pyg.neighbor_loaders"), name)
