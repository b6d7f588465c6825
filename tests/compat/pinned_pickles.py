"""Objects that users keep with pickle or torch.save, each with a use for it. `pin.py` stores them."""

import contextlib
import io
import pickle
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils import _pytree

import gbpipes as gb
from tests.compat import pinned_data as data
from tests.compat.pinned_digests import FOLDER, describe, digest
from tests.compat.pinned_pipes import PIPES

PICKLES = FOLDER / "pickles"
PUBLIC_CLASSES = [value for name, value in vars(gb).items() if name[0] != "_" and isinstance(value, type)]
PLACEHOLDER = b"@FOLDER@"

OBJECTS = {}
"""For each name: a function that makes the object from a folder of `write_files`, and one that uses the object."""
WITH_PATHS = set()
"""The objects that hold the folder's path. Their pickles are text, with `PLACEHOLDER` in its place."""


def add(name, make, use=lambda value: value, holds_paths=False):
    assert name not in OBJECTS, name
    OBJECTS[name] = make, use
    if holds_paths:
        WITH_PATHS.add(name)


def write_files(folder):
    (folder / "edges.csv").write_text("source,target\nann,bo\nbo,cy\ncy,di\ndi,ann\n")
    (folder / "nodes.csv").write_text("name,age,label\ndi,25,dog\nann,31,cat\nbo,47,dog\ncy,60,cat\n")
    np.save(folder / "x.npy", TABLE.numpy())
    np.save(folder / "edges.npy", np.array([[0, 1, 2, 3], [1, 2, 3, 0]]))
    np.save(folder / "seeds.npy", np.arange(3))
    (folder / "metadata.yaml").write_text(
        "dataset_name: ring\n"
        "graph: {nodes: [{num: 4}], edges: [{format: numpy, path: edges.npy}]}\n"
        "feature_data: [{domain: node, name: feat, format: numpy, path: x.npy}]\n"
        "tasks: [{name: classes, train_set: [{data: [{name: seeds, format: numpy, path: seeds.npy}]}]}]\n"
    )


TABLE, IDS = data.floats(30, 4, 2), torch.tensor([3, 0, 3])


# Graphs and item sets


def use_graph(graph):
    seeds = {"item": IDS} if graph.node_type_to_id else IDS
    items = gb.HeteroItemSet({"item": gb.ItemSet(IDS, "seeds")}) if graph.node_type_to_id else gb.ItemSet(IDS, "seeds")
    batches = list(gb.ItemSampler(items, 3, seed=0).sample_neighbor(graph, [2]))
    return graph.num_nodes, graph.num_edges, graph.node_attributes, graph.in_subgraph(seeds), batches


def used_graph(_):
    graph = data.graph()
    list(
        gb.ItemSampler(data.items("nodes"), 7, seed=0).sample_neighbor(graph, [2], prob_name="weight", direction="out")
    )
    return graph


def use_items(items):
    return items.names, list(gb.ItemSampler(items, 4, shuffle=True, seed=0))


add("graph", used_graph, use_graph)
add("graph_typed", lambda _: data.graph(typed=True), use_graph)
add("items", lambda _: data.items("nodes"), use_items)
add("items_count", lambda _: gb.ItemSet(6, names="seeds"), use_items)
add("items_typed", lambda _: data.items("links", True), use_items)
add("items_dict", lambda _: gb.ItemSetDict({"user": gb.ItemSet(IDS, names="seed_nodes")}), use_items)


# Batches


def last_batch(case, _):
    return list(PIPES[case]()[-1])[-1]


def use_batch(batch, *methods):
    leaves, structure = _pytree.tree_flatten(batch)
    return batch, batch.to("cpu"), _pytree.tree_unflatten(leaves, structure), [getattr(batch, m)() for m in methods]


for case, methods in {
    "fetch-nodes": ["to_flat"],
    "fetch-pairs-typed": ["to_flat"],
    "neighbor-pairs_both": [],
    "neighbor_disjoint-links": ["to_graph_batch"],
    "neighbor_out-nodes-typed": [],
    "temporal-timed_nodes": [],
    "pad_walk-nodes": ["unpad"],
    "pad_visits-nodes": ["unpad"],
    "pad_values-nodes": ["unpad", "to_flat"],
    "pad_negatives-links-typed": ["unpad", "to_flat"],
    "fetch_pad-pairs_both": ["unpad"],
    "attributes_pad-nodes": ["unpad"],
    "flat-nodes": [],
    "flat_padded-links-typed": [],
    "graph_batch-links": ["unbatch"],
    "source-graphs": ["unbatch"],
    "pad-graphs-typed": ["unpad", "unbatch"],
    "pack-graphs": ["unpad", "unbatch"],
    "pack_steps-graphs": ["unstack"],
}.items():
    add(f"batch-{case}", partial(last_batch, case), lambda batch, methods=methods: use_batch(batch, *methods))
add(
    "batch_then_stages",
    partial(last_batch, "neighbor-links"),
    lambda batch: list(gb.pipe([batch], seed=0).exclude_seed_edges().fetch_feature(data.store(), ["x"], ["w"])),
)
add(
    "batch_then_fetch_padded",
    lambda _: next(iter(PIPES["pad_values_fetch-nodes"]()[-2])),
    lambda batch: [(b, b.unpad()) for b in gb.pipe([batch], seed=0).fetch_feature(data.store(), ["age"], ["w"])],
)
add("layer", lambda _: data.graph().in_subgraph(IDS))
add(
    "layer_padded",
    lambda _: last_batch("fetch_pad-nodes", _).sampled_subgraphs[0],
    lambda x: (x, gb.dense_adjacency(x)),
)
add("csc", lambda _: gb.CSCFormatBase(torch.tensor([0, 3]), IDS))


def use_graph_set(graphs):
    return graphs.levels, graphs[1], list(gb.ItemSampler(graphs, 3, seed=0).pack(gb.FixedSizeOptions(24, 30, 4)))


add("graph_set", lambda _: data.graph_set(count=5), use_graph_set)
add("graph_set_typed", lambda _: data.graph_set(True, 5), use_graph_set)
add("graph_set_subset", lambda _: data.graph_set(count=5)[[4, 0, 2]], use_graph_set)


# Features, datasets and readers' results


def use_feature(feature):
    return feature.read(IDS), feature.count(), tuple(feature.size()), feature.metadata()


def use_store(store):
    return [(tuple(key), store.read(*key, IDS)) for key in store]


def use_task(task):
    return task.metadata, use_items(task.train_set)


def use_dataset(dataset):
    return dataset.dataset_name, use_graph(dataset.graph), use_store(dataset.feature), use_task(dataset.tasks[0])


def edge_list(folder):
    return gb.read_edges(folder / "edges.csv")


def converted(folder):
    gb.convert_files(folder / "edges.csv", folder / "out", nodes=folder / "nodes.csv", progress=False)
    return gb.load_dataset(folder / "out")


def record(folder, **options):
    return gb.OnDiskFeatureData(domain="node", name="x", format="numpy", path=str(folder / "x.npy"), **options)


def sparse(_):
    return gb.SparseFeature((torch.tensor([0, 1, 1, 2, 3]), torch.tensor([0, 2, 1]), torch.ones(3)), 3)


def task(_):
    return gb.OnDiskTask({"name": "classes"}, gb.ItemSet(IDS, "seeds"), None, None)


add("feature", lambda _: gb.TorchBasedFeature(TABLE, {"unit": "m"}), use_feature)
add("feature_sparse", sparse, use_feature)
add("feature_cached", lambda _: gb.cpu_cached_feature(gb.TorchBasedFeature(TABLE), 16, "lru"), use_feature)
add("feature_cache", lambda _: gb.CPUFeatureCache((2, 2), torch.float32), lambda cache: cache.max_size_in_bytes)
add("feature_disk", lambda folder: gb.DiskBasedFeature(folder / "x.npy"), use_feature, holds_paths=True)
add("feature_key", lambda _: gb.FeatureKey("node", None, "x"), lambda key: (key.domain, key.type, key.name))
add("feature_record", record, lambda one: (one.domain, use_store(gb.TorchBasedFeatureStore([one]))), holds_paths=True)
add("store", lambda _: gb.BasicFeatureStore({("node", "user", "x"): TABLE}), use_store)
add("store_records", lambda folder: gb.TorchBasedFeatureStore([record(folder)]), use_store)
add("store_mapped", lambda f: gb.TorchBasedFeatureStore([record(f, in_memory=False)]), use_store, holds_paths=True)
add("task", task, use_task)
add(
    "dataset",
    lambda f: gb.ArrayDataset(edge_list(f).graph, gb.BasicFeatureStore({("node", None, "x"): TABLE}), [task(f)]),
    use_dataset,
)
add("dataset_converted", converted, use_dataset)
add("dataset_on_disk", lambda folder: gb.OnDiskDataset(str(folder)).load(), use_dataset, holds_paths=True)
add("edge_list", edge_list, lambda edges: (use_graph(edges.graph), edges.node_names.tolist()))
add("node_names", lambda folder: edge_list(folder).node_names, lambda names: (names[IDS], names.ids(["cy"])))
add(
    "node_table",
    lambda folder: gb.read_nodes(folder / "nodes.csv", edge_list(folder)),
    lambda table: (table.features, table.feature_names, table.labels, list(table.classes), table.labelled),
)
add("node_split", lambda _: gb.split_nodes(10), lambda split: (split.train, split.validation, split.test))
add(
    "edge_split",
    lambda folder: gb.split_edges(edge_list(folder).graph, (0.5, 0.25, 0.25)),
    lambda split: (use_graph(split.graph), split.train, split.validation, split.test, split.edge_ids.test),
)


# Sizes, options, enums and errors


def use_sizes(case, sizes):
    return sizes, list(PIPES[case]()[-2].pad_to_fixed_size(sizes))


def stats(_):
    padder = PIPES["pad_trim-nodes"]()[-1]
    list(padder)
    return padder.stats


for case in "attributes_pad-nodes", "fetch_pad-links-typed", "pad_values-graphs", "pad-graphs-typed":
    add(f"sizes-{case}", lambda _, case=case: PIPES[case]()[-1].sizes, partial(use_sizes, case))
add("stats", stats, lambda counts: (counts, counts.waste))
ENUMS = "FixedSizeStrategy OverSizeStrategy OnDiskFeatureDataDomain OnDiskFeatureDataFormat OnDiskGraphTopologyType"
add("enums", lambda _: [member for name in ENUMS.split() for member in getattr(gb, name)])


def raised(action, folder):
    try:
        action(folder)
    except Exception as error:
        return type(error)("A message.")  # the real one may hold a path
    raise AssertionError("Nothing was raised.")


def use_error(error):
    return error.args, sorted(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")


def sample(items, **options):
    return list(gb.ItemSampler(items, 2).temporal_sample_neighbor(data.graph(), [1], **options))


for name, action in {
    "value": lambda _: gb.ItemSampler(gb.ItemSet(3), 0),
    "type": lambda _: gb.ItemSampler(gb.ItemSet(3), "one"),
    "graph": lambda _: gb.fused_csc_sampling_graph(torch.tensor([0, 5]), IDS),
    "graph_types": lambda _: gb.fused_csc_sampling_graph(
        torch.tensor([0, 0, 0]), IDS[:0], node_type_to_id={"a": 0, "b": 1}, edge_type_to_id={"a:r:b": 0}
    ),
    "id": lambda _: gb.TorchBasedFeature(TABLE).read(IDS + 9),
    "name": lambda _: data.store().read("node", None, "absent"),
    "dtype": lambda _: sample(gb.ItemSet((IDS, IDS.float()), ("seeds", "timestamp")), edge_timestamp_attr_name="time"),
    "overflow": lambda _: list(gb.ItemSampler(data.graph_set(), 5).pack(gb.FixedSizeOptions(3, 3))),
    "too_large": lambda _: list(PIPES["neighbor-nodes"]()[-1].pad_to_fixed_size(gb.FixedSizes([2**44] * 3, [9, 9]))),
    "unbatchable": lambda _: gb.GraphSet.from_arrays([2, 3], node_attributes={"ptr": torch.zeros(5)}),
    "file": lambda folder: (folder / "gbpipes.json").write_text("{") and gb.load_graph(folder),
    "dataset": lambda folder: gb.OnDiskDataset(str(folder / "x.npy")),
    "no_dataset": lambda folder: gb.OnDiskDataset(str(folder / "absent")),
}.items():
    add(f"error_{name}", partial(raised, action), use_error)
add("warning", lambda _: gb.GBWarning("A message."), use_error)


def result(name, value):
    """The digest of the object's class name, and of what its use gives."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gb.GBWarning)
        return digest([type(value).__name__, describe(OBJECTS[name][1](value))])


def load(name, form, folder):
    if form == "pickle":
        content = (PICKLES / f"{name}.pkl").read_bytes()
        if name in WITH_PATHS:
            content = content.replace(PLACEHOLDER, folder.as_posix().encode("raw_unicode_escape"))
        return pickle.loads(content)
    if form == "torch":
        return torch.load(PICKLES / f"{name}.pt", weights_only=False)
    # On exit the context forgets all that it was given, even what importing gbpipes had allowed.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([kind for kind in PUBLIC_CLASSES if kind not in allowed]):
        return torch.load(PICKLES / f"{name}.pt", weights_only=True)


class _WholePaths(pickle.Pickler):
    def reducer_override(self, value):
        return (Path, (str(value),)) if isinstance(value, Path) else NotImplemented


def dump(name):
    """Write the object's files. Return the forms that load, and the result of its use."""
    PICKLES.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary, warnings.catch_warnings():
        warnings.simplefilter("ignore", gb.GBWarning)
        folder = Path(temporary).resolve()
        write_files(folder)
        value, forms = OBJECTS[name][0](folder), ["pickle"]
        if name in WITH_PATHS:
            _WholePaths(text := io.BytesIO(), protocol=0).dump(value)
            files = {"pkl": text.getvalue().replace(str(folder).encode(), PLACEHOLDER)}
        else:
            torch.save(value, archive := io.BytesIO())
            files = {"pkl": pickle.dumps(value, protocol=4), "pt": archive.getvalue()}
            forms.append("torch")
        assert not any(folder.name.encode() in content for content in files.values()), "It holds a path."
        expected = result(name, value)
        for suffix, content in files.items():
            with (PICKLES / f"{name}.{suffix}").open("xb") as file:
                file.write(content)
        if "pt" in files:
            with contextlib.suppress(pickle.UnpicklingError):
                load(name, "weights_only", folder)
                forms.append("weights_only")
        for form in forms:
            assert result(name, load(name, form, folder)) == expected, f"It changes on the way through {form}."
    return {"forms": forms, "result": expected}
