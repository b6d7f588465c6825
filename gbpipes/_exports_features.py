from gbpipes.datasets.base import Dataset, OnDiskTask, Task
from gbpipes.datasets.builtin import BuiltinDataset
from gbpipes.datasets.legacy import LegacyDataset
from gbpipes.datasets.ondisk import OnDiskDataset
from gbpipes.datasets.ondisk_preprocess import preprocess_ondisk_dataset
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
    "BuiltinDataset",
    "CPUCachedFeature",
    "CPUFeatureCache",
    "Dataset",
    "DiskBasedFeature",
    "Feature",
    "FeatureKey",
    "FeatureStore",
    "LegacyDataset",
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
    "Task",
    "TorchBasedFeature",
    "TorchBasedFeatureStore",
    "bytes_to_number_of_items",
    "cpu_cached_feature",
    "load_from_shared_memory",
    "numpy_save_aligned",
    "preprocess_ondisk_dataset",
    "wrap_with_cached_feature",
]
