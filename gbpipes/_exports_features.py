from gbpipes.datasets.base import Dataset, OnDiskTask, Task
from gbpipes.features.base import Feature, FeatureKey, FeatureStore
from gbpipes.features.memory import BasicFeatureStore, TorchBasedFeature

__all__ = [
    "BasicFeatureStore",
    "Dataset",
    "Feature",
    "FeatureKey",
    "FeatureStore",
    "OnDiskTask",
    "Task",
    "TorchBasedFeature",
]
