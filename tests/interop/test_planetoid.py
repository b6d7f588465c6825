"""Files in Planetoid's layout, read by PyG's own dataset class."""

import pickle

import numpy as np
import pytest
import torch

import gbpipes as gb

datasets = pytest.importorskip("torch_geometric.datasets")
sparse = pytest.importorskip("scipy.sparse")


class LocalPlanetoid(datasets.Planetoid):
    def download(self):
        pytest.fail("a raw file is missing")


def test_planetoid_data_feeds_a_pipe(tmp_path):
    count, train, known = 560, 20, 540  # Planetoid validates on the 500 nodes after the training ones
    x, y = np.eye(7, dtype=np.float32)[np.arange(count) % 7], np.eye(3, dtype=np.int32)[np.arange(count) % 3]
    rows = {"": slice(train), "all": slice(known), "t": slice(known, count)}
    parts = {f"{prefix}x": sparse.csr_matrix(x[part]) for prefix, part in rows.items()}
    parts |= {f"{prefix}y": y[part] for prefix, part in rows.items()}
    parts["graph"] = {node: [(node - 1) % count, (node + 1) % count] for node in range(count)}
    raw = tmp_path / "Cora" / "raw"
    raw.mkdir(parents=True)
    for name, value in parts.items():
        (raw / f"ind.cora.{name}").write_bytes(pickle.dumps(value))
    (raw / "ind.cora.test.index").write_text("".join(f"{node}\n" for node in range(known, count)))

    graph, store = gb.from_pyg(LocalPlanetoid(str(tmp_path), "Cora")[0])
    seeds = store.read("node", None, "train_mask").nonzero()[:, 0]
    items = gb.ItemSet((seeds, store.read("node", None, "y", seeds)), names=("seeds", "labels"))
    (batch,) = gb.ItemSampler(items, 64).sample_neighbor(graph, [-1]).fetch_feature(store, ["x"])
    assert (graph.num_nodes, graph.num_edges, batch.seeds.tolist()) == (count, 2 * count, list(range(train)))
    assert sorted(batch.input_nodes.tolist()) == [*range(train + 1), count - 1]
    assert torch.equal(batch.labels, seeds % 3) and torch.equal(
        batch.node_features["x"].argmax(1), batch.input_nodes % 7
    )
