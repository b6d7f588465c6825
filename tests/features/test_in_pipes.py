"""Features, stores and datasets in a running pipe, users' own classes included."""

import threading

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.datasets import ondisk_samples as samples
from tests.support import random_graph

KEY = ("node", None, "x")
TABLE = torch.arange(200.0).view(-1, 1).repeat(1, 4)


def batches_from(store, workers):
    pipe = gb.ItemSampler(gb.ItemSet(200, names="seeds"), 10, shuffle=True, seed=0)
    pipe = pipe.sample_neighbor(random_graph(), [3, 3]).fetch_feature(store, ["x"])
    batches = list(gb.DataLoader(pipe, num_workers=workers))
    assert len(batches) == 20
    for batch in batches:
        assert torch.equal(batch.node_features["x"], TABLE[batch.input_nodes])
    return batches


class Log:
    """Notes each read, and fails if two overlap."""

    def __init__(self):
        self.reads, self.busy = [], threading.Lock()

    def rows(self, ids):
        assert self.busy.acquire(blocking=False)
        threading.Event().wait(0.001 * (len(self.reads) % 3))
        self.reads.append(ids.tolist())
        self.busy.release()
        return TABLE[ids]


def own_feature(log, base=gb.Feature, *args):
    return type("Own", (base,), {"read": lambda self, ids=None: log.rows(ids), "__module__": __name__})(*args)


def own_store_with_read(log):
    class Store(gb.FeatureStore):
        def read(self, domain, type_name, feature_name, ids=None):
            return log.rows(ids)

    return Store()


def own_store_with_getitem(log):
    class Store(gb.FeatureStore):
        def __getitem__(self, feature_key):
            return {KEY: own_feature(log)}[feature_key]

    return Store()


def own_basic_store(log):
    class Store(gb.BasicFeatureStore):
        def read(self, domain, type_name, feature_name, ids=None):
            return log.rows(ids)

    return Store({KEY: TABLE})


USERS = {
    "feature": lambda log: gb.BasicFeatureStore({KEY: own_feature(log)}),
    "torch feature": lambda log: gb.BasicFeatureStore({KEY: own_feature(log, gb.TorchBasedFeature, TABLE)}),
    "cached feature": lambda log: gb.BasicFeatureStore({KEY: gb.cpu_cached_feature(own_feature(log), 0)}),
    "store with read": own_store_with_read,
    "store with getitem": own_store_with_getitem,
    "basic store": own_basic_store,
}


@pytest.mark.parametrize("kind", USERS)
@pytest.mark.parametrize("workers", [0, 4])
def test_users_classes_are_read_one_batch_at_a_time_and_in_order(kind, workers):
    log = Log()
    store = USERS[kind](log)
    log.reads.clear()
    assert [batch.input_nodes.tolist() for batch in batches_from(store, workers)] == log.reads


@pytest.mark.parametrize("policy", [None, "sieve", "s3-fifo", "lru", "clock"])
def test_disk_and_cached_features_are_read_on_all_threads(policy, tmp_path):
    np.save(tmp_path / "x.npy", TABLE.numpy())
    feature = gb.DiskBasedFeature(tmp_path / "x.npy")
    store = gb.BasicFeatureStore({KEY: gb.cpu_cached_feature(feature, 1600, policy) if policy else feature})
    assert store._thread_safe(KEY)
    batches_from(store, 4)


def test_a_feature_that_every_rank_must_read_cannot_be_cached():
    feature = gb.TorchBasedFeature(TABLE)
    feature._collective = True
    with pytest.raises(ValueError, match="Every rank"):
        gb.cpu_cached_feature(feature, 100)


@pytest.mark.filterwarnings("ignore:This dataset has edge features")
@pytest.mark.parametrize("seeds", ["seeds", "seed_nodes"])
def test_a_datasets_edge_features_reach_their_own_edges(seeds, tmp_path):  # T9, T19
    samples.typed(tmp_path, seeds, edge_features=True)
    dataset = gb.OnDiskDataset(tmp_path).load()
    pipe = gb.ItemSampler(dataset.tasks[0].train_set, 5).sample_neighbor(dataset.graph, [torch.tensor([-1, -1, -1])])
    (batch,) = gb.DataLoader(pipe.fetch_feature(dataset.feature, None, {name: ["e"] for name in samples.TYPED_EDGES}))
    (layer,) = batch.sampled_subgraphs
    for i, (name, pairs) in enumerate(samples.TYPED_EDGES.items()):
        source, _, destination = name.split(":")
        csc = layer.sampled_csc[name]
        sources = layer.original_row_node_ids[source][csc.indices]
        destinations = gb.expand_indptr(csc.indptr, node_ids=layer.original_column_node_ids[destination])
        found = zip(batch.edge_features[0][name, "e"].flatten().tolist(), sources.tolist(), destinations.tolist())
        assert sorted(found) == [(100 * i + row, *pair) for row, pair in enumerate(pairs)]


def test_edge_features_added_to_a_dataset_that_kept_no_edge_ids_are_refused(tmp_path):  # T9
    samples.untyped(tmp_path)
    dataset = gb.OnDiskDataset(tmp_path).load()
    dataset.feature["edge", None, "e"] = torch.arange(4)
    pipe = gb.ItemSampler(dataset.all_nodes_set, 3).sample_neighbor(dataset.graph, [-1])
    with pytest.raises(ValueError, match="include_original_edge_id=True"):
        list(pipe.fetch_feature(dataset.feature, edge_feature_keys=["e"]))
