from gbpipes.datasets.base import Dataset, OnDiskTask, Task
from gbpipes.datasets.ondisk_schema import (
    OnDiskFeatureData,
    OnDiskFeatureDataDomain,
    OnDiskFeatureDataFormat,
    OnDiskGraphTopology,
    OnDiskGraphTopologyType,
    OnDiskMetaData,
    OnDiskTaskData,
    OnDiskTVTSet,
    OnDiskTVTSetData,
)
from gbpipes.features.base import Feature, FeatureKey, FeatureStore
from gbpipes.features.cached import bytes_to_number_of_items, wrap_with_cached_feature
from gbpipes.features.cpu_cache import CPUCachedFeature, CPUFeatureCache, cpu_cached_feature
from gbpipes.features.disk import DiskBasedFeature, TorchBasedFeatureStore
from gbpipes.features.memory import BasicFeatureStore, TorchBasedFeature
from gbpipes.features.npy import numpy_save_aligned
from gbpipes.graph.shared_memory import load_from_shared_memory

__all__ = [
    "BasicFeatureStore",
    "CPUCachedFeature",
    "CPUFeatureCache",
    "Dataset",
    "DiskBasedFeature",
    "Feature",
    "FeatureKey",
    "FeatureStore",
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
    "Task",
    "TorchBasedFeature",
    "TorchBasedFeatureStore",
    "bytes_to_number_of_items",
    "cpu_cached_feature",
    "load_from_shared_memory",
    "numpy_save_aligned",
    "wrap_with_cached_feature",
]
