import numpy as np
import pytest
import torch
from torch import tensor

import gbpipes as gb
from tests.support import plain, random_graph, small_graph, small_typed_graph

pyg = pytest.importorskip("torch_geometric")
Data, HeteroData = pyg.data.Data, pyg.data.HeteroData
EDGES = tensor([[2, 0, 1], [0, 1, 0]])


def hetero_data():
    torch.manual_seed(0)
    data = HeteroData()
    data["u"].x, data["i"].x = torch.randn(30, 4), torch.randn(20, 4)
    for triple in [("u", "f", "u"), ("u", "b", "i"), ("i", "r", "u")]:
        pairs = torch.stack([torch.randint(data[end].num_nodes, (60,)) for end in triple[::2]])
        data[triple].edge_index = pairs.unique(dim=1)[:, torch.randperm(40)]
        data[triple].edge_attr = torch.randn(40, 2)
    return data


def sampled(graph, **fields):
    return gb.pipe([gb.MiniBatch(**fields)]).sample_neighbor(graph, [-1, -1])


def test_data_becomes_a_graph_and_a_store():
    x = torch.randn(3, 2)
    data = Data(x=x, edge_index=EDGES, y=np.array([4, 5, 6]), edge_weight=tensor([10.0, 11, 12]), name="text")
    data.edge_label_index, data.center, data.count = EDGES, torch.ones(1, 2), tensor(3)
    data.words = torch.eye(3).to_sparse()
    graph, store = gb.from_pyg(data, node_attributes=["y"], edge_attributes=["edge_weight"])
    assert plain([graph.indices, graph.edge_attribute("edge_weight"), graph.node_attribute("y")]) == [
        [2, 1, 0],
        [10, 12, 11],
        [4, 5, 6],
    ]
    domains = {
        "x": "node",
        "y": "node",
        "words": "node",
        "edge_weight": "edge",
        "edge_label_index": "graph",
        "center": "graph",
    }
    assert {key.name: key.domain for key in store.keys()} == domains  # noqa: SIM118
    assert store.read("node", None, "x").data_ptr() == x.data_ptr()
    (batch,) = sampled(graph, seeds=tensor([0])).fetch_feature(store, ["words"], ["edge_weight"])
    assert batch.edge_features[1]["edge_weight"].tolist() == [10, 12]
    assert torch.equal(batch.node_features["words"], torch.eye(3)[[0, 2, 1]])


def test_isolated_nodes_and_types_are_kept():
    assert gb.from_pyg(Data(edge_index=EDGES, num_nodes=9))[0].num_nodes == 9
    assert gb.from_pyg(Data(x=torch.ones(2, 1)))[0].num_edges == 0
    data = hetero_data()
    data["lone"].num_nodes = 5
    data["u", "asks", "i"].edge_label_index = EDGES
    graph, store = gb.from_pyg(data)
    assert graph.num_nodes == {"u": 30, "i": 20, "lone": 5}
    assert graph.num_edges == {"u:f:u": 40, "u:b:i": 40, "i:r:u": 40}
    assert store.read("edge", "u:b:i", "edge_attr") is data["b"].edge_attr


def test_bad_data_is_refused():
    for data, options, error, message in [
        ([Data()], {}, TypeError, "dataset"),
        (Data(num_nodes=3, adj_t=torch.eye(3).to_sparse()), {}, ValueError, "needs edge_index"),
        (Data(num_nodes=2, edge_index=EDGES), {}, ValueError, "2"),
        (hetero_data(), {"edge_attributes": ["time"]}, KeyError, "no 'time'"),
        (hetero_data(), {"edge_attributes": "edge_attr"}, TypeError, "list of names"),
    ]:
        with pytest.raises(error, match=message):
            gb.from_pyg(data, **options)


def test_the_layers_become_one_sorted_graph():
    store = gb.BasicFeatureStore({("node", None, "feat"): torch.arange(5.0), ("edge", None, "w"): torch.arange(6.0)})
    (batch,) = sampled(small_graph(), seeds=tensor([2, 0]), labels=tensor([7, 8])).fetch_feature(store, ["feat"], ["w"])
    data = batch.to_pyg_data()
    assert isinstance(data, Data) and data.validate() and data.edge_index.dtype == torch.int64
    assert data.edge_index.tolist() == [[0, 1, 2, 2, 3, 4], [2, 0, 0, 4, 1, 1]]
    assert plain([data.x, data.n_id, data.y, data.batch_size]) == [[2, 0, 4, 3, 1]] * 2 + [[7, 8], 2]
    assert data.edge_attr.tolist() == data.e_id.tolist() == [5, 3, 4, 2, 0, 1]


def test_missing_parts_are_none():
    data = gb.MiniBatch().to_pyg_data()
    assert (data.x, data.edge_index, data.y) == (None, None, None)
    layer = gb.SampledSubgraphImpl(gb.CSCFormatBase(tensor([0, 3]), tensor([1, 0, 1])), tensor([8]), tensor([8, 9]))
    assert gb.MiniBatch(sampled_subgraphs=[layer]).to_pyg_data(merge_parallel_edges=True).edge_index.tolist() == [
        [0, 1],
        [0, 0],
    ]


def test_several_features_keep_their_names():
    (batch,) = sampled(small_graph(), seeds=tensor([2]), labels=tensor([1]))
    batch.node_features = {"a": torch.ones(5), "b": torch.zeros(5)}
    data = batch.to_pyg_data()
    assert data.x is None and data.a is batch.node_features["a"] and data.b is batch.node_features["b"]
    batch.node_features["y"] = torch.ones(5)
    with pytest.raises(ValueError, match="one 'y'"):
        batch.to_pyg_data()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", ["seeds", "node_pairs"])
@pytest.mark.parametrize("typed", [False, True])
def test_links(typed, name, padded):
    graph, items = small_typed_graph() if typed else small_graph(), gb.ItemSet(tensor([[0, 2], [1, 0]]), names=name)
    pipe = gb.ItemSampler(gb.HeteroItemSet({"u:b:i": items}) if typed else items, 3, seed=0)
    pipe = pipe.sample_uniform_negative(graph, 2).sample_neighbor(graph, [2])
    (batch,) = pipe.pad_to_fixed_size() if padded else pipe
    data = batch.to_pyg_data()
    links, ends = (data["u", "b", "i"], (data["u"], data["i"])) if typed else (data, (data, data))
    real = links.seeds_mask if padded else slice(None)
    found = torch.stack([end.n_id[rows[real]] for end, rows in zip(ends, links.edge_label_index)], 1)
    assert found.tolist() == (batch.seeds["u:b:i"] if typed else batch.seeds)[real].tolist()
    assert links.edge_label[real].tolist() == [1, 1, 0, 0, 0, 0]
    assert (links.edge_label.dtype, links.edge_label_index.dtype) == (torch.float32, torch.int64)


@pytest.mark.parametrize("merge", [False, True])
def test_padded_data_has_one_shape(merge):
    pipe = gb.ItemSampler(gb.ItemSet(10, names="seeds"), 4, seed=0).sample_neighbor(random_graph(), [3, 3])
    shapes = set()
    for batch in pipe.pad_to_fixed_size():
        data, real = (each.to_pyg_data(merge_parallel_edges=merge) for each in (batch, batch.unpad()))
        assert torch.equal(data.edge_index[:, data.edges_mask], real.edge_index)
        assert not data.nodes_mask[data.edge_index[:, ~data.edges_mask]].any()
        shapes.add((data.num_nodes, data.num_edges, data.batch_size))
    assert len(shapes) == 1


@pytest.mark.parametrize("padded", [False, True])
def test_a_typed_model_gives_the_outputs_of_the_whole_graph(padded):
    whole = hetero_data()
    graph, store = gb.from_pyg(whole)
    convs = [
        pyg.nn.HeteroConv({triple: pyg.nn.GINEConv(torch.nn.Linear(4, 4), edge_dim=2) for triple in whole.edge_types})
        for _ in range(2)
    ]

    def model(data):
        x = data.x_dict
        for conv in convs:
            x = conv(x, data.edge_index_dict, edge_attr_dict=data.edge_attr_dict)
        return x["u"]

    items = gb.HeteroItemSet({"u": gb.ItemSet((tensor([7, 3]), tensor([1, 0])), names=("seeds", "labels"))})
    keys = {name: ["x"] for name in whole.node_types}, {triple: ["edge_attr"] for triple in whole.edge_types}
    pipe = gb.ItemSampler(items, 3).sample_neighbor(graph, [-1, -1]).fetch_feature(store, *keys)
    (batch,) = pipe.pad_to_fixed_size() if padded else pipe
    data = batch.to_pyg_data()
    assert isinstance(data, HeteroData) and data["u"].y[:2].tolist() == [1, 0]
    torch.testing.assert_close(model(data)[: data["u"].batch_size][:2], model(whole)[[7, 3]])


@pytest.mark.filterwarnings("error::gbpipes.GBWarning")
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", ["seeds", "seed_nodes"])
@pytest.mark.parametrize("typed", [False, True])
def test_parallel_edges_names_and_dtypes(typed, name, padded):
    node, edge = ("a", "a:r:a") if typed else (None, None)
    ends = [2, 1, 1, 1], [0, 0, 0, 0]
    graph, items = gb.from_edges({edge: ends} if typed else ends), gb.ItemSet(1, name)
    store = gb.BasicFeatureStore({("edge", edge, "edge_weight"): torch.arange(4.0), ("node", node, "h"): torch.ones(3)})
    keys = ({node: ["h"]}, {edge: ["edge_weight"]}) if typed else (["h"], ["edge_weight"])
    pipe = gb.ItemSampler(gb.HeteroItemSet({node: items}) if typed else items, 1).sample_neighbor(graph, [-1, -1])
    (batch,) = (pipe.pad_to_fixed_size() if padded else pipe).fetch_feature(store, *keys)
    with pytest.warns(gb.GBWarning, match="merge_parallel_edges=False"):
        default = batch.to_pyg_data()
    merged, kept = (batch.to_pyg_data(merge_parallel_edges=merge) for merge in (True, False))
    for data, expected in (default, [0, 1]), (merged, [0, 1]), (kept, [0, 1, 2, 3]):
        nodes, edges = (data["a"], data["a", "r", "a"]) if typed else (data, data)
        real = edges.edges_mask if padded else slice(None)
        assert edges.e_id[real].tolist() == edges.edge_weight[real].tolist() == expected
        assert nodes.n_id[edges.edge_index[0, real]].tolist() == ends[0][: len(expected)]
        assert edges.edge_attr is edges.edge_weight and nodes.x is nodes.h
        assert nodes.n_id.dtype == edges.e_id.dtype == edges.edge_index.dtype == torch.int64


@pytest.mark.filterwarnings("error::gbpipes.GBWarning")
def test_an_edge_that_two_layers_sampled_is_no_parallel_edge():
    (batch,) = sampled(small_graph(), seeds=tensor([2, 0]), labels=tensor([7, 8]))
    batch.node_features = {"y": torch.ones(5)}
    data = batch.to_pyg_data()
    assert data.num_edges == 6 and data.y is batch.labels and data.x is batch.node_features["y"]


@pytest.mark.filterwarnings("error::gbpipes.GBWarning")
def test_what_cannot_be_a_feature_is_named():
    gb.from_pyg(Data(edge_index=pyg.EdgeIndex(EDGES), num_nodes=3, name="three", classes=tensor(2)))
    data = Data(edge_index=EDGES, num_nodes=3, text=["a", "b", "c"], kind=np.array(["a", "b", "c"]), frame=object())
    with pytest.warns(gb.GBWarning, match="left out 'text' .*'kind' .*'frame'"):
        gb.from_pyg(data)
    data = hetero_data()
    data["u", "b", "i"].notes = [""] * 40
    with pytest.warns(gb.GBWarning, match="'notes' of type 'u:b:i'"):
        gb.from_pyg(data)
