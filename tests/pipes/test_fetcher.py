import pytest
import torch
from torch import tensor

import gbpipes as gb
from gbpipes.kernels.cpu import buffers
from tests.support import assert_same, plain, random_graph, random_typed_graph, small_graph, small_typed_graph


def store_for(graph):
    """Row i of every "id" holds i, and of every "minus" -i."""
    tables = {}
    for domain, counts in [("node", graph.num_nodes), ("edge", graph.num_edges)]:
        for key, count in counts.items() if isinstance(counts, dict) else [(None, counts)]:
            tables |= {(domain, key, "id"): torch.arange(count)[:, None], (domain, key, "minus"): -torch.arange(count)}
    return gb.BasicFeatureStore(tables)


def sampled(graph, fanouts, **fields):
    return gb.pipe([gb.MiniBatch(**fields)]).sample_neighbor(graph, fanouts)


@pytest.mark.parametrize("name", ["seeds", "seed_nodes"])
def test_features_are_read_at_the_input_nodes_and_each_layers_edges(name):
    graph = random_graph()
    (batch,) = sampled(graph, [3, 3], **{name: torch.arange(9)}).fetch_feature(
        store_for(graph), ["id", "minus"], ["id"]
    )
    assert plain(batch.node_features) == plain({"id": batch.input_nodes[:, None], "minus": -batch.input_nodes})
    assert plain(batch.edge_features) == plain([{"id": batch.edge_ids(i)[:, None]} for i in range(2)])


def test_typed_features_and_empty_types():
    graph = random_typed_graph()
    keys = {"u": ["id"], "i": ["minus"]}, {("u", "b", "i"): ["minus"], "i:r:u": ["id"]}
    (batch,) = sampled(graph, [3], seeds={"i": torch.arange(9)}).fetch_feature(store_for(graph), *keys)
    nodes, edges = batch.input_nodes, batch.edge_ids(0)
    assert plain(batch.node_features) == plain({("u", "id"): nodes["u"][:, None], ("i", "minus"): -nodes["i"]})
    assert plain(batch.edge_features) == [{("u:b:i", "minus"): (-edges["u:b:i"]).tolist(), ("i:r:u", "id"): []}]
    assert batch.edge_features[0]["i:r:u", "id"].shape == (0, 1)


def test_both_fields_are_always_overwritten():
    store = store_for(small_graph())
    pipe = sampled(small_graph(), [1, 1], seeds=tensor([0])).fetch_feature(store, ["id"], ["id"])
    (batch,) = pipe.fetch_feature(store)
    assert (batch.node_features, batch.edge_features) == ({}, [{}, {}])
    (batch,) = gb.FeatureFetcher([gb.MiniBatch(seeds=tensor([0]))], store, ["id"], ["id"])
    assert (batch.node_features, batch.edge_features) == ({}, [])


def test_a_type_that_the_batch_lacks_is_skipped_with_a_warning_if_the_store_lacks_it_too():
    source, store = gb.pipe([gb.MiniBatch(input_nodes={"u": tensor([1])})]), store_for(small_typed_graph())
    (batch,) = source.fetch_feature(store, {"u": ["minus"], "i": ["minus"]})
    assert plain(batch.node_features) == {("u", "minus"): [-1]}
    with pytest.raises(KeyError, match="has no"):
        list(source.fetch_feature(store, {"u": ["typo"]}))
    layer = gb.SampledSubgraphImpl({"u:f:u": gb.CSCFormatBase(tensor([0, 1]), tensor([0]))})
    layer.original_edge_ids = {"u:f:u": tensor([0])}
    nodes = {"u": tensor([1]), "none": tensor([], dtype=torch.int64)}
    source = gb.pipe([gb.MiniBatch(input_nodes=nodes, sampled_subgraphs=[layer])] * 2)
    pipe = source.fetch_feature(store, {"u": ["minus"], "user": ["minus"], "none": ["x"]}, {"u:typo:u": ["w"]})
    with pytest.warns(gb.GBWarning, match="has no.*passed over") as caught:
        assert [plain(batch.node_features) for batch in pipe] == [{("u", "minus"): [-1]}] * 2
    assert len(caught) == 3


@pytest.mark.parametrize("name", ["seeds", "seed_nodes"])
def test_edge_features_stay_with_their_edges(name):
    store = gb.BasicFeatureStore({("edge", None, "x"): tensor([10, 11, 12])})
    by_hand = gb.fused_csc_sampling_graph(tensor([0, 2, 3, 3]), tensor([2, 1, 0]))
    for graph, expected in [(gb.from_edges(([2, 0, 1], [0, 1, 0])), [10, 12]), (by_hand, [10, 11])]:
        (batch,) = sampled(graph, [-1], **{name: tensor([0])}).fetch_feature(store, None, ["x"])
        assert plain([batch.input_nodes, batch.edge_features]) == [[0, 2, 1], [{"x": expected}]]


@pytest.mark.parametrize("name", ["seeds", "seed_nodes"])
def test_positions_in_a_typed_graph_are_not_taken_for_edge_ids(name):
    graph = small_typed_graph()
    source = gb.pipe([gb.MiniBatch(**{name: {"i": tensor([0])}})])
    by_layer = source.sample_per_layer(graph.sample_neighbors, -1).compact_per_layer(True)
    for pipe in (source.sample_neighbor(graph, [-1]), source.sample_in_subgraph(graph), by_layer):
        with pytest.raises(ValueError, match="ORIGINAL_EDGE_ID"):
            list(pipe.fetch_feature(store_for(graph), None, {"u:b:i": ["id"]}))


def test_users_features_and_stores():
    class Doubled(gb.Feature):
        def read(self, ids=None):
            return ids * 2

    class Store(gb.FeatureStore):
        def read(self, domain, type_name, feature_name, ids=None):
            return ids * 2

    graph = random_graph()
    for store in (gb.BasicFeatureStore({("node", None, "x"): Doubled()}), Store()):
        pipe = gb.ItemSampler(gb.ItemSet(20, names="seeds"), 5).sample_neighbor(graph, [2]).fetch_feature(store, ["x"])
        batches = list(gb.DataLoader(pipe, num_workers=2))
        assert len(batches) == 4
        assert_same([batch.node_features["x"] for batch in batches], [batch.input_nodes * 2 for batch in batches])


def test_bad_arguments():
    graph = small_graph()
    pipe, store = sampled(graph, [-1], seeds=tensor([2])), store_for(graph)
    for build, error, message in [
        (lambda: pipe.fetch_feature(store, "id"), TypeError, "list of names"),
        (lambda: pipe.fetch_feature({"id": torch.ones(5)}, ["id"]), TypeError, "BasicFeatureStore"),
        (lambda: pipe.fetch_feature(store, {"u": ["id"]}), TypeError, "no types"),
        (lambda: pipe.fetch_feature(store, ["id"], cooperative=True), NotImplementedError, "Cooperative"),
        (
            lambda: pipe.fetch_feature(gb.BasicFeatureStore({("node", None, "x"): torch.ones(4)}), ["x"]),
            IndexError,
            "4",
        ),
    ]:
        with pytest.raises(error, match=message):
            list(build())


@pytest.mark.parametrize("pad_first", [False, True])
@pytest.mark.parametrize("hold", [gb.TorchBasedFeature, gb.SparseFeature])
def test_fetched_rows_are_padded_in_place_however_much_padding_there_is(monkeypatch, hold, pad_first):
    table, extend, in_place = torch.rand(20, 1 << 14), buffers.extend, []

    def spy(rows, slots):
        longer = extend(rows, slots)
        in_place.extend([longer is not None] * (rows.ndim == 2))
        return longer

    monkeypatch.setattr(buffers, "extend", spy)
    store, sizes = gb.BasicFeatureStore({("node", None, "x"): hold(table)}), gb.FixedSizes([40, 8], [8])
    pipe = sampled(gb.from_edges(([5, 6], [0, 1]), 20), [1], seeds=torch.arange(4))
    if pad_first:
        (batch,) = pipe.pad_to_fixed_size(sizes).fetch_feature(store, ["x"])
    else:
        (batch,) = pipe.fetch_feature(store, ["x"]).pad_to_fixed_size(sizes)
    assert in_place == [True]
    assert torch.equal(batch.node_features["x"], table[batch.input_nodes] * batch.input_nodes_mask[:, None])
