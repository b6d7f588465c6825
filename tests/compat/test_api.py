"""Every public name, signature and functional form of GraphBolt, from DGL 2.0 to its last version."""

import importlib
import inspect
import operator

import pytest

import gbpipes as gb

SAMPLER = "datapipe, graph, fanouts, replace=False, prob_name=None"
TUNING = "overlap_fetch=False, num_gpu_cached_edges=0, gpu_cache_threshold=1, cooperative=False, asynchronous=False"
TIMES = "node_timestamp_attr_name=None, edge_timestamp_attr_name=None"
HOP = "seeds, fanouts, replace=False, probs_name=None, returning_indices_and_original_edge_ids_are_optional=False"
TIMED_HOP = f"seeds, seeds_timestamp, fanouts, replace=False, seeds_pre_time_window=None, probs_name=None, {TIMES}"
ITEMS = "item_set, batch_size, minibatcher=gb.minibatcher_default, drop_last=False, shuffle=False"
PREPROCESSING = "include_original_edge_id=False, force_preprocess=None, auto_cast_to_optimal_dtype=True"
EXCLUSION = "include_reverse_edges=False, reverse_etypes_mapping=None"
GRAPH = "FusedCSCSamplingGraph"

# The final dialect's parameters, then after a semicolon the keywords of other versions. A default of ... is one
# that differs on purpose.
SIGNATURES = {
    "ItemSet": "items, names=None",
    "ItemSetDict": "itemsets",
    "HeteroItemSet": "itemsets",
    "minibatcher_default": "batch, names",
    "ItemSampler": f"{ITEMS}, seed=None; use_indexing, buffer_size",
    "DistributedItemSampler": f"{ITEMS}, drop_uneven_inputs=False, seed=None; buffer_size",
    "MiniBatchTransformer": "datapipe, transformer=None",
    "SubgraphSampler": "datapipe",
    "NeighborSampler": f"{SAMPLER}, deduplicate=True, {TUNING}; sampler",
    "LayerNeighborSampler": f"{SAMPLER}, deduplicate=True, layer_dependency=False, batch_dependency=1, {TUNING}",
    "TemporalNeighborSampler": f"{SAMPLER}, {TIMES}",
    "TemporalLayerNeighborSampler": f"{SAMPLER}, {TIMES}",
    "InSubgraphSampler": "datapipe, graph",
    "NegativeSampler": "datapipe, negative_ratio",
    "UniformNegativeSampler": "datapipe, graph, negative_ratio",
    "exclude_seed_edges": f"minibatch, {EXCLUSION}, async_op=False",
    "add_reverse_edges": "edges, reverse_etypes_mapping=None",
    "add_reverse_edges_2": "edges, reverse_etypes_mapping=None",
    "FeatureFetcher": "datapipe, feature_store, node_feature_keys=None, edge_feature_keys=None, overlap_fetch=True, "
    "cooperative=False",
    "CopyTo": "datapipe, device, non_blocking=False; extra_attrs",
    "DataLoader": "datapipe, num_workers=..., persistent_workers=True, max_uva_threads=10240; overlap_feature_fetch, "
    "overlap_graph_fetch, num_gpu_cached_edges, gpu_cache_threshold",
    "Bufferer": "datapipe, buffer_size=1",
    "Waiter": "datapipe",
    "EndMarker": "datapipe",
    "FutureWaiter": "datapipe",
    "FeatureFetcherStartMarker": "datapipe",
    "SamplePerLayer": "datapipe, sampler, fanout, replace, prob_name, overlap_fetch, asynchronous=False",
    "fused_csc_sampling_graph": "csc_indptr, indices, node_type_offset=None, type_per_edge=None, node_type_to_id=None, "
    "edge_type_to_id=None, node_attributes=None, edge_attributes=None",
    "from_dglgraph": "g, is_homogeneous=False, include_original_edge_id=False; DGLGraphInstance",
    "load_from_shared_memory": "shared_memory_name",
    f"{GRAPH}.sample_neighbors": f"self, {HOP}, async_op=False; nodes",
    f"{GRAPH}.sample_layer_neighbors": f"self, {HOP}, random_seed=None, seed2_contribution=0.0, async_op=False; nodes",
    f"{GRAPH}.temporal_sample_neighbors": f"self, {TIMED_HOP}; nodes, input_nodes_timestamp, "
    "input_nodes_pre_time_window",
    f"{GRAPH}.temporal_sample_layer_neighbors": f"self, {TIMED_HOP}, random_seed=None, seed2_contribution=0.0",
    f"{GRAPH}.sample_negative_edges_uniform": "self, edge_type, node_pairs, negative_ratio",
    f"{GRAPH}.sample_negative_edges_uniform_2": "self, edge_type, node_pairs, negative_ratio",
    f"{GRAPH}.in_subgraph": "self, nodes",
    f"{GRAPH}.copy_to_shared_memory": "self, shared_memory_name",
    f"{GRAPH}.to": "self, device",
    f"{GRAPH}.pin_memory_": "self",
    f"{GRAPH}.node_attribute": "self, name",
    f"{GRAPH}.edge_attribute": "self, name",
    f"{GRAPH}.add_node_attribute": "self, name, tensor",
    f"{GRAPH}.add_edge_attribute": "self, name, tensor",
    "CSCFormatBase": "indptr, indices",
    "SampledSubgraphImpl": "sampled_csc=None, original_column_node_ids=None, original_row_node_ids=None, "
    "original_edge_ids=None",
    "SampledSubgraph.exclude_edges": "self, edges, assume_num_node_within_int32=True, async_op=False",
    "SampledSubgraph.to": "self, device",
    "SampledSubgraph.to_pyg": "self, x",
    "MiniBatch.edge_ids": "self, layer_id",
    "MiniBatch.set_node_features": "self, node_features",
    "MiniBatch.set_edge_features": "self, edge_features",
    "MiniBatch.to": "self, device",
    "unique_and_compact": "nodes, rank=..., world_size=..., async_op=False",
    "unique_and_compact_csc_formats": "csc_formats, unique_dst_nodes, rank=..., world_size=..., async_op=False",
    "compact_csc_format": "csc_formats, dst_nodes, dst_timestamps=None",
    "isin": "elements, test_elements",
    "seed": "val",
    "expand_indptr": "indptr, dtype=None, node_ids=None, output_size=None",
    "indptr_edge_ids": "indptr, dtype=None, offset=None, output_size=None",
    "index_select": "tensor, index",
    "etype_tuple_to_str": "c_etype",
    "etype_str_to_tuple": "c_etype",
    "seed_type_str_to_ntypes": "seed_type, seed_size",
    "TorchBasedFeature": "torch_feature, metadata=None",
    "BasicFeatureStore": "features",
    "TorchBasedFeatureStore": "feat_data",
    "DiskBasedFeature": "path, metadata=None, num_threads=None",
    "GPUCachedFeature": "fallback_feature, cache, offset=0; cache_size, max_cache_size_in_bytes",
    "GPUCache": "cache_shape, dtype",
    "GPUFeatureCache": "cache_shape, dtype",
    "CPUCachedFeature": "fallback_feature, cache, offset=0",
    "CPUFeatureCache": "cache_shape, dtype, policy=None, num_parts=None, pin_memory=False",
    "cpu_cached_feature": "fallback_features, max_cache_size_in_bytes, policy=None, pin_memory=False",
    "gpu_cached_feature": "fallback_features, max_cache_size_in_bytes",
    "wrap_with_cached_feature": "cached_feature_type, fallback_features, max_cache_size_in_bytes",
    "bytes_to_number_of_items": "cache_capacity_in_bytes, single_item",
    "FeatureKey": "domain, type, name",
    "OnDiskTask": "metadata, train_set, validation_set, test_set",
    "LegacyDataset": "legacy",
    "BuiltinDataset": "name, root='datasets'",
    "OnDiskDataset": f"path, {PREPROCESSING}",
    "OnDiskDataset.load": "self, tasks=None",
    "preprocess_ondisk_dataset": f"dataset_dir, {PREPROCESSING}",
}

FORMS = {
    "transform": "MiniBatchTransformer",
    "sample_subgraph": "SubgraphSampler",
    "sample_neighbor": "NeighborSampler",
    "sample_layer_neighbor": "LayerNeighborSampler",
    "temporal_sample_neighbor": "TemporalNeighborSampler",
    "temporal_sample_layer_neighbor": "TemporalLayerNeighborSampler",
    "sample_in_subgraph": "InSubgraphSampler",
    "sample_negative": "NegativeSampler",
    "sample_uniform_negative": "UniformNegativeSampler",
    "fetch_feature": "FeatureFetcher",
    "copy_to": "CopyTo",
    "buffer": "Bufferer",
    "wait": "Waiter",
    "mark_end": "EndMarker",
    "wait_future": "FutureWaiter",
    "mark_feature_fetcher_start": "FeatureFetcherStartMarker",
    "sample_per_layer": "SamplePerLayer",
}
FORMS_OF_UNEXPORTED_STAGES = {
    "exclude_seed_edges": f"datapipe, {EXCLUSION}, asynchronous=False",
    "prefetch": "datapipe, buffer_size=10",
    "compact_per_layer": "datapipe, deduplicate, asynchronous=False",
    "enumerate": "datapipe, starting_index=0",
}

OTHER_NAMES = """
    SamplingGraph Feature FeatureStore Dataset Task OnDiskMetaData OnDiskFeatureData OnDiskTaskData OnDiskTVTSet
    OnDiskTVTSetData OnDiskGraphTopology OnDiskFeatureDataFormat.TORCH OnDiskFeatureDataFormat.NUMPY
    OnDiskFeatureDataDomain.NODE OnDiskFeatureDataDomain.EDGE OnDiskFeatureDataDomain.GRAPH
    OnDiskGraphTopologyType.FUSED_CSC_SAMPLING numpy_save_aligned GBWarning gb_warning ItemSet.names ItemSet.num_items
    HeteroItemSet.names ItemSetDict.names MiniBatch.node_ids MiniBatch.num_layers MiniBatch.compute_blocks
    MiniBatch.blocks MiniBatch.to_pyg_data MiniBatch.pin_memory MiniBatch.is_pinned
"""


def check_accepts(function, described, *, exactly):
    """Calls written for ``described`` bind as they did. Unless ``exactly``, some may pass through ``*args``."""
    positional, _, keywords = described.partition(";")
    theirs = inspect.signature(eval(f"lambda {positional}: None")).parameters
    ours = inspect.signature(function)
    named = [p for p in ours.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert len(named) >= len(theirs) or not exactly
    for i, (mine, wanted) in enumerate(zip(named, theirs.values())):
        assert mine.name == wanted.name or (i == 0 and mine.name == "self")
        assert wanted.default in (wanted.empty, ...) or mine.default == wanted.default, wanted.name
    required = [name for name, p in theirs.items() if p.default is p.empty]
    ours.bind(*required)
    ours.bind(*theirs)
    ours.bind(None, **dict.fromkeys([*theirs][1:]))
    for keyword in keywords.replace(",", " ").split():
        ours.bind_partial(**{keyword: None})
        assert keyword in ours.parameters or not exactly


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    check_accepts(operator.attrgetter(name)(gb), SIGNATURES[name], exactly=True)


@pytest.mark.parametrize("form", [*FORMS, *FORMS_OF_UNEXPORTED_STAGES])
def test_signature_of_functional_form(form):
    check_accepts(
        getattr(gb.Pipe, form), FORMS_OF_UNEXPORTED_STAGES.get(form) or SIGNATURES[FORMS[form]], exactly=False
    )


@pytest.mark.filterwarnings("ignore:No timestamp attribute")
@pytest.mark.parametrize("form", FORMS)
def test_functional_form_builds_its_stage(form):
    graph, source = gb.from_edges(([0], [1])), gb.ItemSampler(gb.ItemSet(2, names="seeds"), 1)
    values = {"graph": graph, "fanouts": [1], "negative_ratio": 1, "feature_store": gb.BasicFeatureStore({})}
    values |= {"device": "cpu", "sampler": graph.sample_neighbors, "fanout": 1, "replace": False, "prob_name": None}
    required = [part.strip() for part in SIGNATURES[FORMS[form]].partition(";")[0].split(",")[1:] if "=" not in part]
    stage = getattr(source, form)(*(values.get(name, False) for name in required))
    assert type(stage) is getattr(gb, FORMS[form])


@pytest.mark.parametrize("name", OTHER_NAMES.split())
def test_name_exists(name):
    assert operator.attrgetter(name)(gb) is not None


def test_constants():
    assert (gb.CANONICAL_ETYPE_DELIMITER, gb.ORIGINAL_EDGE_ID) == (":", "_ORIGINAL_EDGE_ID")


@pytest.mark.parametrize(
    ("child", "parent"),
    [
        ("FusedCSCSamplingGraph", "SamplingGraph"),
        ("SampledSubgraphImpl", "SampledSubgraph"),
        ("ItemSetDict", "HeteroItemSet"),
        ("DistributedItemSampler", "ItemSampler"),
        ("LayerNeighborSampler", "SubgraphSampler"),
        ("UniformNegativeSampler", "NegativeSampler"),
        ("FeatureFetcher", "MiniBatchTransformer"),
        ("TorchBasedFeatureStore", "BasicFeatureStore"),
        ("BuiltinDataset", "OnDiskDataset"),
    ],
)
def test_base_classes(child, parent):
    assert issubclass(getattr(gb, child), getattr(gb, parent))


@pytest.mark.parametrize(
    "path",
    [
        "base.etype_str_to_tuple",
        "base.CSCFormatBase",
        "internal.unique_and_compact",
        "impl.TorchBasedFeature",
        "impl.fused_csc_sampling_graph",
        "impl.sampled_subgraph_impl.SampledSubgraphImpl",
        "impl.torch_based_feature_store.TorchBasedFeature",
        "sampling_graph.SamplingGraph",
        "subgraph_sampler.SubgraphSampler",
        "internal_utils.recursive_apply",
    ],
)
def test_submodule_paths(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(f"gbpipes.{module}"), name) is getattr(gb, name)
    assert operator.attrgetter(path)(gb) is getattr(gb, name)
