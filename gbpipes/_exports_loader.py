from gbpipes.features.sharded import ShardedFeature
from gbpipes.pipes.buffering import Bufferer, EndMarker, FeatureFetcherStartMarker, FutureWaiter, Waiter
from gbpipes.pipes.distributed import DistributedItemSampler

__all__ = [
    "Bufferer",
    "DistributedItemSampler",
    "EndMarker",
    "FeatureFetcherStartMarker",
    "FutureWaiter",
    "ShardedFeature",
    "Waiter",
]
