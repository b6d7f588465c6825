"""GraphBolt's modules, as in ``from gbpipes.subgraph_sampler import SubgraphSampler``.

Their names are all in `gbpipes` itself too, so most of them are entries in ``sys.modules`` and have no file.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FILES = ("base", "impl", "impl.sampled_subgraph_impl", "internal")
_EXCLUSION = "add_reverse_edges add_reverse_edges_2 exclude_seed_edges"
_NAMES = {
    "dataloader": "DataLoader",
    "dataset": "Dataset Task",
    "external_utils": _EXCLUSION,
    "feature_fetcher": "FeatureFetcher FeatureFetcherStartMarker",
    "feature_store": "Feature FeatureKey FeatureStore bytes_to_number_of_items wrap_with_cached_feature",
    "internal_utils": "GBWarning built_with_cuda check_sha1 download extract_archive gb_warning gb_warning_format "
    "get_attributes get_nonproperty_attributes is_listlike is_wsl recursive_apply recursive_apply_reduce_all",
    "item_sampler": "DistributedItemSampler ItemSampler minibatcher_default",
    "itemset": "HeteroItemSet ItemSet ItemSetDict",
    "minibatch": "MiniBatch",
    "minibatch_transformer": "MiniBatchTransformer",
    "negative_sampler": "NegativeSampler",
    "sampled_subgraph": "SampledSubgraph",
    "sampling_graph": "SamplingGraph",
    "subgraph_sampler": "SubgraphSampler",
    "utils": _EXCLUSION,
    "impl.basic_feature_store": "BasicFeatureStore",
    "impl.cpu_cached_feature": "CPUCachedFeature cpu_cached_feature",
    "impl.cpu_feature_cache": "CPUFeatureCache",
    "impl.fused_csc_sampling_graph": "FusedCSCSamplingGraph from_dglgraph fused_csc_sampling_graph "
    "load_from_shared_memory",
    "impl.gpu_cache": "GPUCache",
    "impl.gpu_cached_feature": "GPUCachedFeature gpu_cached_feature",
    "impl.gpu_feature_cache": "GPUFeatureCache",
    "impl.in_subgraph_sampler": "InSubgraphSampler",
    "impl.legacy_dataset": "LegacyDataset",
    "impl.neighbor_sampler": "LayerNeighborSampler NeighborSampler SamplePerLayer",
    "impl.ondisk_dataset": "BuiltinDataset OnDiskDataset OnDiskTask preprocess_ondisk_dataset",
    "impl.ondisk_metadata": "OnDiskFeatureData OnDiskFeatureDataDomain OnDiskFeatureDataFormat OnDiskGraphTopology "
    "OnDiskGraphTopologyType OnDiskMetaData OnDiskTVTSet OnDiskTVTSetData OnDiskTaskData",
    "impl.temporal_neighbor_sampler": "TemporalLayerNeighborSampler TemporalNeighborSampler",
    "impl.torch_based_feature_store": "DiskBasedFeature TorchBasedFeature TorchBasedFeatureStore",
    "impl.uniform_negative_sampler": "UniformNegativeSampler",
}


def module_of(name: str, members: Mapping[str, Any], is_package: bool = False) -> ModuleType:
    """A module that has these members and no file."""
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=is_package))
    vars(module).update(members, __all__=list(members))
    return module


def add_submodules() -> None:
    """Make each module importable, and an attribute of its parent unless a function has its name."""
    for path, names in _NAMES.items():
        name = f"gbpipes.{path}"
        module = sys.modules[name] = module_of(name, {})
        vars(module).update(__all__=names.split(), __getattr__=functools.partial(_member, name, names.split()))
        parent, _, child = name.rpartition(".")
        if child not in names.split():
            setattr(sys.modules[parent], child, module)


def _member(module: str, names: list[str], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(sys.modules["gbpipes"], name)


def submodules() -> dict[str, ModuleType]:
    """All the modules, by their paths below the package."""
    return {path: sys.modules[f"gbpipes.{path}"] for path in (*_FILES, *_NAMES)}
