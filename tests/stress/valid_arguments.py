"""Valid arguments for every public function, and an instance for every public method, for `arguments` to spoil.

Those that are files are written to the current folder.
"""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import torch

import gbpipes as gb
from gbpipes import pyg, testing
from tests.sampling.frequencies import only, source
from tests.support import small_graph, small_typed_graph


def graph():
    return small_graph(node_attributes={"born": torch.arange(5)}, edge_attributes={"t": torch.arange(6)})


def feature():
    return gb.TorchBasedFeature(torch.zeros(5, 2))


def store():
    return gb.BasicFeatureStore({("node", None, "x"): feature()})


def links():
    return source([[3, 0], [4, 2]])


def sampled():
    return links().sample_neighbor(graph(), [2])


def graph_set():
    return gb.GraphSet.from_arrays(**{"num_nodes": [2, 1], **graph_arrays()})


def graph_arrays():
    edge_index, x = torch.tensor([[0], [1]]), torch.zeros((3, 1), dtype=torch.int64)
    return {"num_edges": [1, 0], "edge_index": edge_index, "node_attributes": {"x": x}}


def written(name, write):
    if not os.path.exists(name):
        write(name)
    return name


def text_file(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def on_disk():
    text_file("disk/e.csv", "0,1\n")
    text_file("disk/metadata.yaml", "graph: {nodes: [{num: 2}], edges: [{format: csv, path: e.csv}]}")
    return "disk"


def tu_folder():
    text_file("T/T_A.txt", "1,2\n")
    text_file("T/T_graph_indicator.txt", "1\n1\n")
    return "T"


def other_library(module, build):
    return build(__import__(module, fromlist=["_"]))


class Model(torch.nn.Linear):
    def forward(self, x):
        output = super().forward(x if torch.is_tensor(x) and x.is_floating_point() else torch.ones(2))
        return output, output.mean()


_folders = (f"new-{i}" for i in itertools.count())

# What is valid for a parameter of this name, unless VALID_FOR says otherwise. It is used where there is no default.
VALID = {
    "datapipe iterable": links,
    "graph folder_or_graph": graph,
    "pipe": sampled,
    "fraction": lambda: 0.5,
    "fanouts": lambda: [2],
    "fanout negative_ratio batch_size length steps max_cache_size_in_bytes num_graphs num_features": lambda: 2,
    "seed_size in_feats out_feats num_heads embedding_dim out_size": lambda: 2,
    "cache_capacity_in_bytes num_nodes": lambda: 64,
    "val layer_id": lambda: 0,
    "deduplicate": lambda: True,
    "item_set": lambda: gb.ItemSet(4, names="seeds"),
    "itemsets": lambda: {"u": gb.ItemSet(4, names="seeds")},
    "seeds nodes ids keys index elements test_elements items dst_nodes unique_dst_nodes": lambda: torch.tensor([1, 0]),
    "seeds_timestamp": lambda: torch.tensor([3, 3]),
    "edges node_pairs": lambda: torch.tensor([[3, 0], [4, 2]]),
    "indptr csc_indptr": lambda: torch.tensor([0, 1, 2]),
    "indices batch": lambda: torch.tensor([1, 0]),
    "csc_formats": lambda: gb.CSCFormatBase(torch.tensor([0, 1, 2]), torch.tensor([1, 0])),
    "output target values value x torch_feature single_item": lambda: torch.full((2, 2), 0.5),
    "tensor share table": lambda: torch.zeros(5, 2),
    "mask": lambda: torch.tensor([True, False]),
    "fallback_feature fallback_features": feature,
    "feature_store": store,
    "features": lambda: {("node", None, "x"): feature()},
    "feat_data": list,
    "cache": lambda: gb.CPUFeatureCache((2, 2), torch.float32),
    "cache_shape": lambda: (2, 2),
    "cached_feature_type": lambda: gb.CPUCachedFeature,
    "dtype": lambda: torch.float32,
    "device ids_device": lambda: torch.device("cpu"),
    "domain": lambda: "node",
    "type_name edge_type": lambda: None,
    "feature_name name": lambda: "x",
    "c_etype seed_type": lambda: "a:r:b",
    "fn filter_fn step": lambda: lambda batch: batch,
    "reader_fn": lambda: lambda ids: torch.zeros(len(ids), 2),
    "loss": lambda: torch.nn.functional.mse_loss,
    "sampler": lambda: graph().sample_neighbors,
    "minibatch": lambda: only(sampled()),
    "graph_set dataset": graph_set,
    "options": lambda: gb.FixedSizeOptions(8, 8, 4),
    "folder file": lambda: next(_folders),
    "dataset_dir": on_disk,
    "arr": lambda: np.zeros(3),
    "data_source graphs": lambda: [pyg_graph(), pyg_graph()],
    "data struct original_structure": lambda: pyg_graph(),
    "fixed_size_options": lambda: gb.FixedSizeOptions(8, 8, 4),
    "max_num_graphs dim_size num_steps": lambda: 2,
    "collater": pyg.Collater,
    "include_keys node_types": lambda: ["x"],
    "edge_types": lambda: [("x", "r", "x")],
    "tensor_iterator": lambda: [torch.zeros(1)] * 2,
    "model": lambda: Model(2, 1),
    "path": lambda: "sizes.json",
    "feat": lambda: torch.zeros(5, 2),
    "set_value": lambda: True,
}
VALID = {name: make for names, make in VALID.items() for name in names.split()}


def graph_batches():
    return gb.ItemSampler(graph_set(), 2)


def timed():
    return {"datapipe": source([1, 0], timestamp=[3, 3]), "edge_timestamp_attr_name": "t"}


def shared_name():
    return f"gbpipes-arguments-{os.getpid()}"


VALID_FOR = {
    "TemporalNeighborSampler TemporalLayerNeighborSampler": timed,
    "graph.temporal_sample_neighbors graph.temporal_sample_layer_neighbors": lambda: {
        **{name: VALID[name]() for name in ("seeds", "seeds_timestamp", "fanouts")},
        "edge_timestamp_attr_name": "t",
    },
    "graph.sample_neighbors graph.sample_layer_neighbors": lambda: {"seeds": torch.tensor([1, 0]), "fanouts": [2]},
    "graph.node_attribute": lambda: {"name": "born"},
    "graph.attribute_types graph.time_unit": lambda: {"domain": "edge", "name": "t"},
    "graph.edge_attribute": lambda: {"name": "t"},
    "graph.add_edge_attribute": lambda: {"tensor": torch.zeros(6)},
    "graph.copy_to_shared_memory": lambda: {"shared_memory_name": shared_name()},
    "load_from_shared_memory": lambda: {
        "shared_memory_name": shared_name(),
        "_keep": graph().copy_to_shared_memory(shared_name()),
    },
    "sharded.NeighborSampler sharded.UniformNegativeSampler": lambda: {"graph": gb.ShardedGraph.split(graph())},
    "RandomWalkSampler": lambda: {"datapipe": source([1, 0])},
    "FixedSizePadder CopyTo": lambda: {"datapipe": sampled()},
    "FeatureFetcher": lambda: {"datapipe": sampled(), "node_feature_keys": ["x"]},
    "GraphPacker": lambda: {"datapipe": graph_batches()},
    "FeatureCorrupter": lambda: {"datapipe": graph_batches(), "vocabularies": {"x": [3]}},
    "DistributedItemSampler DistributedPackedSampler": lambda: {"rank": 0, "world_size": 2, "seed": 0},
    "GeneratedGraphData": lambda: {"total_num_graphs": 2, "nodes_per_graph": 3, "edges_per_graph": 4},
    "GraphSet.from_arrays": lambda: {"num_nodes": [2, 1], **graph_arrays()},
    "GraphSet.load": lambda: {"folder": written("graphs", graph_set().save)},
    "FixedSizes": lambda: {"nodes": [8, 4], "edges": [8]},
    "FixedSizes.load": lambda: {"path": written("sizes.json", gb.FixedSizes([8, 4], [8]).save)},
    "FixedSizes.from_dict": lambda: {"data": gb.FixedSizes([8, 4], [8]).to_dict()},
    "FixedSizeOptions.from_dict": lambda: {"data": VALID["options"]().to_dict()},
    "FixedSizeOptions.from_loader": lambda: {"loader": graph_batches()},
    "PackedBatchGenerator": lambda: {
        **{"n_packs_per_batch": 1, "n_graphs_per_pack": 2, "n_nodes_per_pack": 9, "n_edges_per_pack": 12},
        "dataset": gb.GeneratedGraphData(2, 3, 4),
    },
    "layerwise_inference": lambda: {"x": torch.zeros(5, 2), "layers": [lambda layer, x: layer.to_pyg(x).x[1]]},
    "DiskBasedFeature": lambda: {"path": written("x.npy", lambda name: np.save(name, np.zeros((5, 2))))},
    "SparseFeature": lambda: {"matrix": torch.eye(3).to_sparse_csr()},
    "OnDiskDataset": lambda: {"path": on_disk()},
    "load_graph": lambda: {"folder": written("graph", graph().save)},
    "load_dataset": lambda: {"folder": written("dataset", gb.ArrayDataset(graph()).save)},
    "read_edges": lambda: {"path": text_file("e.csv", "0,1\n1,2\n"), "progress": False},
    "read_nodes": lambda: {"path": text_file("n.csv", "id,x\n0,0.5\n1,1.5\n"), "progress": False},
    "convert_files": lambda: {"edges": text_file("e.csv", "0,1\n1,2\n"), "progress": False},
    "read_tu": lambda: {"folder": tu_folder()},
    "from_tables": lambda: {"tables": {"x": {"id": [0, 1], "at": [3, 4]}}},
    "from_edges": lambda: {"edges": ([0, 1], [1, 2])},
    "from_scipy": lambda: {"matrix": other_library("scipy.sparse", lambda sparse: sparse.eye(3))},
    "from_networkx": lambda: {"graph": other_library("networkx", lambda networkx: networkx.path_graph(3))},
    "from_dglgraph": lambda: {"g": other_library("dgl", lambda dgl: dgl.graph(([0], [1])))},
    "from_pyg": lambda: {"data": pyg_graph()},
    "GraphSet.from_pyg": lambda: {"graphs": [pyg_graph()]},
    "GraphSet.from_dgl": lambda: {"graphs": [other_library("dgl", lambda dgl: dgl.graph(([0], [1])))]},
    "etype_tuple_to_str": lambda: {"c_etype": ("a", "r", "b")},
    "unique_and_compact": lambda: {"nodes": [torch.tensor([1, 0])]},
    "minibatcher_default": lambda: {"names": ("seeds",)},
    "masked_cross_entropy": lambda: {"target": torch.tensor([1, 0])},
    "dense_adjacency": lambda: {"graph": only(sampled()).sampled_subgraphs[0]},
    "split_nodes": lambda: {"nodes": 20},
    "feature.update store.update": lambda: {"ids": torch.tensor([1, 0])},
    "pipe.load_state_dict": lambda: {"state_dict": links().state_dict()},
    "layer.to_pyg": lambda: {"x": torch.zeros(5, 2)},
    "typed_layer.to_pyg_hetero": lambda: {"x": {"u": torch.zeros(2, 2), "i": torch.zeros(3, 2)}},
    "batch.set_node_features": lambda: {"node_features": {}},
    "pyg.DataLoader pyg.FixedSizeDataLoader": lambda: {"dataset": VALID["graphs"]()},
    "pyg.NeighborLoader pyg.NeighborSampler": lambda: {"num_neighbors": [2]},
    "pyg.LinkNeighborLoader": lambda: {"num_neighbors": [2], "neg_sampling": "binary"},
    "testing.set_aggregation_dim_size": lambda: {
        "model": other_library("torch_geometric.nn", lambda nn: nn.SimpleConv())
    },
    "aggregate": lambda: {"layer": VALID["csc_formats"]()},
    "edge_softmax": lambda: {"layer": VALID["csc_formats"](), "scores": torch.ones(2)},
    "recursive_apply recursive_apply_reduce_all is_listlike": lambda: {"data": [1]},
    "get_attributes get_nonproperty_attributes": lambda: {"_obj": VALID["csc_formats"]()},
    "check_sha1": lambda: {"filename": text_file("e.csv", "0,1\n"), "sha1_hash": "0" * 40},
    "extract_archive": lambda: {"file": shutil.make_archive("archive", "zip", tu_folder()), "target_dir": "unpacked"},
    "nn.SAGEConv": lambda: {"aggregator_type": "mean"},
    "nn.HeteroGraphConv": lambda: {"mods": {"r": gb.nn.GraphConv(2, 2)}},
    "nn.HeteroEmbedding": lambda: {"num_embeddings": {"a": 2}},
    "nn.HeteroLinear": lambda: {"in_size": {"a": 2}},
    "sage.forward gcn.forward gat.forward": lambda: {"graph": INSTANCES["layer"]()},
    "hetero_conv.forward": lambda: {
        "g": only(source({"u": [0]}).sample_neighbor(small_typed_graph(), [2])).sampled_subgraphs[0],
        "inputs": {"u": torch.zeros(2, 2), "i": torch.zeros(1, 2)},
    },
    "hetero_embedding.forward": lambda: {"input_ids": {"x": torch.tensor([1, 0])}},
    "hetero_linear.forward": lambda: {"feat": {"x": torch.zeros(1, 2)}},
    "pyg.loader.__call__ pyg.loader.collate_fn": lambda: {"index": [1, 0]},
    "pyg.loader.filter_fn": lambda: {"out": INSTANCES["pyg.loader"]().collate_fn([0])},
    "pyg.loader.load_state_dict": lambda: {"state_dict": INSTANCES["pyg.loader"]().state_dict()},
    "pyg.sampler.sample_from_nodes": lambda: {"inputs": INSTANCES["pyg.loader"]().input_data},
    "pyg.sampler.sample_from_edges": lambda: {"inputs": pyg.LinkNeighborLoader(pyg_graph(), [2]).input_data},
    "download": lambda: {"url": Path(text_file("served/e.csv", "0,1\n")).resolve().as_uri()},
    "internal.read_edges": lambda: {"edge_fmt": "csv", "edge_path": "e.csv"},
    "cached.update": lambda: {"ids": torch.tensor([1, 0])},
    "names.ids": lambda: {"names": ["a"]},
    "batch_norm.forward": lambda: {"mask": torch.tensor([True, True])},
    "batch.set_edge_features": lambda: {"edge_features": []},
}
VALID_FOR = {name: make for names, make in VALID_FOR.items() for name in names.split()}

INSTANCES = {
    "graph": graph,
    "feature": feature,
    "cached": lambda: gb.cpu_cached_feature(feature(), 16),
    "store": store,
    "cache": VALID["cache"],
    "batch": lambda: only(sampled()),
    "layer": lambda: only(sampled()).sampled_subgraphs[0],
    "typed_layer": lambda: small_typed_graph().in_subgraph({"u": torch.tensor([0])}),
    "graph_set": graph_set,
    "graph_batch": lambda: graph_set().batch(),
    "options": VALID["options"],
    "sizes": lambda: gb.FixedSizes([8, 4], [8]),
    "generator": lambda: gb.PackedBatchGenerator(**VALID_FOR["PackedBatchGenerator"]()),
    "pipe": links,
    "sampled": sampled,
    "one_hop": lambda: links().sample_per_layer(graph().sample_neighbors, 2),
    "pyg.collater": pyg.Collater,
    "pyg.fixed_collater": lambda: pyg.FixedSizeCollater(VALID["options"]()),
    "pyg.combining_collater": lambda: pyg.CombinedBatchingCollater(pyg.Collater()),
    "pyg.parser": pyg.PyGArgsParser,
    "pyg.loader": lambda: pyg.NeighborLoader(pyg_graph(), [2], seed=0),
    "pyg.sampler": lambda: pyg.NeighborSampler(pyg_graph(), [2]),
    "sage": lambda: gb.nn.SAGEConv(2, 2, "mean"),
    "gcn": lambda: gb.nn.GraphConv(2, 2, allow_zero_in_degree=True),
    "gat": lambda: gb.nn.GATConv(2, 2, 1, allow_zero_in_degree=True),
    "hetero_conv": lambda: gb.nn.HeteroGraphConv({name: INSTANCES["sage"]() for name in "fbr"}),
    "hetero_embedding": lambda: gb.nn.HeteroEmbedding({"x": 2}, 2),
    "hetero_linear": lambda: gb.nn.HeteroLinear({"x": 2}, 2),
    "batch_norm": lambda: gb.MaskedBatchNorm(2),
    "sparse": lambda: gb.SparseFeature(**VALID_FOR["SparseFeature"]()),
    "disk": lambda: gb.DiskBasedFeature(**VALID_FOR["DiskBasedFeature"]()),
    "array_dataset": lambda: gb.ArrayDataset(graph()),
    "on_disk": lambda: gb.OnDiskDataset(on_disk()),
    "names": lambda: gb.from_tables({"x": {"id": ["a"]}}, keys={"x": "id"}).node_names["x"],
    "stepper": lambda: testing.TrainingStepper(Model(2, 1), compile=False),
}
METHODS = {  # those that are called, if not all
    "pipe": [
        "load_state_dict",
        "map",
        "filter",
        "prefetch",
        "enumerate",
        "sample_ppr_neighbor",
        "sample_in_subgraph",
        "sample_negative",
    ],
    "cached": ["preload", "read", "update"],
    "typed_layer": ["to_pyg_hetero"],
    "sampled": ["exclude_seed_edges"],
    "one_hop": ["compact_per_layer"],
}


def pyg_graph():
    edge_index = torch.tensor([[0], [1]])
    return other_library("torch_geometric.data", lambda pyg: pyg.Data(x=torch.zeros(2, 1), edge_index=edge_index))
