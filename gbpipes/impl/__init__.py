"""The names that GraphBolt programs import from ``graphbolt.impl``. All are in `gbpipes` itself too."""

from typing import Any

from gbpipes.impl import sampled_subgraph_impl as sampled_subgraph_impl

__all__ = """
    BasicFeatureStore BuiltinDataset CPUCachedFeature CPUFeatureCache Dataset DiskBasedFeature FusedCSCSamplingGraph
    GPUCache GPUCachedFeature GPUFeatureCache HeteroItemSet InSubgraphSampler ItemSet ItemSetDict LayerNeighborSampler
    LegacyDataset NeighborSampler OnDiskDataset OnDiskFeatureData OnDiskFeatureDataDomain OnDiskFeatureDataFormat
    OnDiskGraphTopology OnDiskGraphTopologyType OnDiskMetaData OnDiskTVTSet OnDiskTVTSetData OnDiskTask OnDiskTaskData
    SamplePerLayer SampledSubgraphImpl SamplingGraph Task TemporalLayerNeighborSampler TemporalNeighborSampler
    TorchBasedFeature TorchBasedFeatureStore UniformNegativeSampler cpu_cached_feature etype_tuple_to_str
    from_dglgraph fused_csc_sampling_graph gpu_cached_feature load_from_shared_memory preprocess_ondisk_dataset
""".split()  # noqa: SIM905


def __getattr__(name: str) -> Any:
    import gbpipes

    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(gbpipes, name)
