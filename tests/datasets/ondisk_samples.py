"""Small datasets in GraphBolt's layout, and a way to compare two readings of one.

This imports neither gbpipes nor DGL, so that a peer can run it too.
"""

import hashlib
import json

import numpy as np
import torch
import tqdm
import yaml

EDGES = [(2, 1), (0, 2), (1, 0), (0, 1)]
TYPED_EDGES = {
    "user:likes:item": [(1, 2), (0, 0), (1, 0)],
    "item:sold_to:user": [(2, 1), (0, 0)],
    "user:knows:user": [(0, 1)],
}
TYPED_NODES = {"user": 2, "item": 3}


def array(folder, path, values, **fields):
    """Save ``values`` by the suffix of ``path``, and return its entry for the YAML."""
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith(".pt"):
        torch.save(torch.as_tensor(values), folder / path)
    else:
        np.save(folder / path, values)
    return {**fields, "format": "torch" if str(path).endswith(".pt") else "numpy", "path": str(path)}


def edge_file(folder, path, pairs, **fields):
    if path.endswith(".npy"):
        return array(folder, path, np.array(pairs, dtype=np.int64).reshape(-1, 2).T, **fields)
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    (folder / path).write_text("".join(f"{source},{destination}\n" for source, destination in pairs))
    return {**fields, "format": "csv", "path": path}


def write(folder, data, name="metadata.yaml"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(yaml.safe_dump(data, sort_keys=False))
    return data


def untyped(folder, seeds="seeds", edge_features=False, edge_attributes=False):
    """Node i has the feature [i, 10 i], and the edge in row r the feature 100 + r and the weight 10 + r."""
    graph = {"nodes": [{"num": 3}], "edges": [edge_file(folder, "edges/all.csv", EDGES)]}
    graph["feature_data"] = [array(folder, "data/born.npy", np.array([5, 6, 7]), domain="node", name="born")]
    if edge_attributes:
        graph["feature_data"].append(array(folder, "data/w.npy", np.arange(10.0, 14), domain="edge", name="weight"))
    x = np.array([[0, 0], [1, 10], [2, 20]], np.float32)
    features = [
        array(folder, "data/x.npy", x, domain="node", type=None, name="x", in_memory=False, unit="m"),
        array(folder, "data/age.pt", [30, 31, 32], domain="node", type=None, name="age"),
    ]
    if edge_features:
        features.append(array(folder, "data/e.npy", np.arange(100, 104), domain="edge", type=None, name="e"))

    def split(name, ids):
        columns = [(seeds, np.array(ids)), ("labels", np.array(ids) % 2)]
        return [{"type": None, "data": [array(folder, f"set/{name}-{c}.npy", v, name=c) for c, v in columns]}]

    pairs = array(folder, "set/pairs.npy", np.array(EDGES), name="seeds" if seeds == "seeds" else "node_pairs")
    tasks = [
        {"name": "classify", "num_classes": 2, "train_set": split("train", [2, 0]), "test_set": split("test", [1])},
        {"name": "link", "train_set": [{"type": None, "data": [pairs]}]},
    ]
    return write(folder, {"dataset_name": "three", "graph": graph, "feature_data": features, "tasks": tasks})


def typed(folder, seeds="seeds", edge_features=False, edge_attributes=False):
    """Types are listed out of alphabetical order. Edge data say 100 × the type's place in the list + the row."""
    graph = {"nodes": [{"type": name, "num": count} for name, count in TYPED_NODES.items()], "edges": []}
    graph["feature_data"], features = [], []
    for i, (name, pairs) in enumerate(TYPED_EDGES.items()):
        graph["edges"].append(edge_file(folder, f"edges/{i}.npy", pairs, type=name))
        entry = array(folder, f"data/e{i}.npy", 100.0 * i + np.arange(len(pairs)), domain="edge", type=name, name="e")
        graph["feature_data"] += [dict(entry)] * edge_attributes
        features += [dict(entry)] * edge_features
    for name, count in TYPED_NODES.items():
        entry = array(folder, f"data/{name}.npy", np.arange(count) + 10 * count, domain="node", type=name, name="x")
        graph["feature_data"].append(dict(entry))
        features.append(entry)
    train = [
        {"type": name, "data": [array(folder, f"set/{name}.npy", np.arange(count)[::-1], name=seeds)]}
        for name, count in TYPED_NODES.items()
    ]
    return write(folder, {"graph": graph, "feature_data": features, "tasks": [{"name": "rank", "train_set": train}]})


def show_progress_at_once(monkeypatch):
    bar = tqdm.tqdm
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: bar(**{**options, "delay": 0}))


def snapshot(folder):
    """Every file's checksum and time."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): (hashlib.md5(path.read_bytes()).hexdigest(), path.stat().st_mtime_ns)
        for path in files
    }


def summary(dataset):
    """All that a loaded dataset holds, as JSON data."""

    def plain(value):
        if isinstance(value, torch.Tensor):
            return [str(value.dtype), value.tolist()]
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, (tuple, list)) else value

    def items(item_set):
        return item_set and plain([item_set.names, item_set[0 : len(item_set)]])

    parts = "csc_indptr indices node_type_offset type_per_edge node_type_to_id edge_type_to_id"
    store = dataset.feature
    return {
        "name": dataset.dataset_name,
        **{
            part: plain(getattr(dataset.graph, part)) for part in [*parts.split(), "node_attributes", "edge_attributes"]
        },
        "features": {
            json.dumps(key): plain([store.read(*key), store.metadata(*key)])
            for key in store.keys()  # noqa: SIM118
        },
        "tasks": [
            [task.metadata, *map(items, (task.train_set, task.validation_set, task.test_set))] for task in dataset.tasks
        ],
        "all_nodes": items(dataset.all_nodes_set),
    }
