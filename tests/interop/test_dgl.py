import copy
import os
import pickle

import pytest
import torch
from torch import tensor

import gbpipes as gb
from tests.support import assert_same, plain, small_graph, small_typed_graph

dgl = pytest.importorskip("dgl")
dglnn = pytest.importorskip("dgl.nn")


def typed_dgl_graph(idtype=torch.int64):
    """DGL sorts these types as tuples, which is not the order of their strings."""
    generator, counts = torch.Generator().manual_seed(0), {"a": 30, "a1": 20}
    triples = [("a", "r", "a"), ("a", "s", "a1"), ("a1", "t", "a")]
    edges = {t: tuple(torch.randint(counts[end], (120,), generator=generator) for end in t[::2]) for t in triples}
    return dgl.heterograph(edges, counts, idtype=idtype)


def sampled(graph, seeds):
    (batch,) = gb.pipe([gb.MiniBatch(seeds=seeds)]).sample_neighbor(graph, [-1, -1])
    return batch


@pytest.mark.parametrize("idtype", [torch.int32, torch.int64])
def test_a_typed_graph_keeps_its_types_edges_and_data(idtype):
    g = typed_dgl_graph(idtype)
    for i, triple in enumerate(g.canonical_etypes):
        g.edges[triple].data["w"] = torch.arange(120.0) + 1000 * i
    g.ndata["t"] = {"a": torch.arange(30), "a1": torch.arange(30, 50)}
    graph = gb.from_dglgraph(g, include_original_edge_id=True)
    assert graph.node_type_to_id == {"a": 0, "a1": 1} and graph.node_type_offset.tolist() == [0, 30, 50]
    assert graph.edge_type_to_id == {"a:r:a": 0, "a:s:a1": 1, "a1:t:a": 2}
    assert graph.indices.dtype == graph.csc_indptr.dtype == graph.type_per_edge.dtype == idtype
    assert graph.node_attribute("t").tolist() == list(range(50))

    first, expected = {"a": 0, "a1": 30}, []
    for i, triple in enumerate(g.canonical_etypes):
        for edge, (s, d) in enumerate(zip(*plain(g.edges(etype=triple)))):
            expected.append((d + first[triple[2]], i, edge, s + first[triple[0]], edge + 1000 * i))
    parts = gb.expand_indptr(graph.csc_indptr), graph.type_per_edge, graph.edge_attribute(gb.ORIGINAL_EDGE_ID)
    assert list(zip(*plain([*parts, graph.indices, graph.edge_attribute("w")]))) == sorted(expected)
    assert torch.equal(gb.from_dglgraph(g, is_homogeneous=True).indices, graph.indices)


def test_a_plain_graph_is_typed_unless_called_homogeneous():
    g = dgl.graph(([0, 1, 2], [2, 1, 0]))
    typed, untyped = gb.from_dglgraph(DGLGraphInstance=g), gb.from_dglgraph(g, True)
    assert (typed.num_nodes, typed.num_edges) == ({"_N": 3}, {"_N:_E:_N": 3})
    assert (untyped.num_nodes, untyped.type_per_edge, untyped.node_attributes, untyped.edge_attributes) == (
        3,
        None,
        {},
        {},
    )
    g.edata["w"] = tensor([10, 11, 12])
    graph = gb.from_dglgraph(g, True)
    assert plain([graph.indices, graph.edge_attributes]) == [[2, 1, 0], {"w": [12, 11, 10]}]
    with pytest.raises(TypeError, match="needs a DGLGraph"):
        gb.from_dglgraph(graph)


def test_data_of_only_some_types_is_kept_if_narrow_and_else_left_out_with_a_warning():
    g = typed_dgl_graph()
    g.nodes["a"].data.update(time=torch.arange(30), wide=torch.zeros(30, 2))
    with pytest.warns(gb.GBWarning, match=r"\['wide'\]"):
        graph = gb.from_dglgraph(g)
    assert list(graph.node_attributes) == ["time"] and graph.attribute_types("node", "time") == ["a"]
    with pytest.warns(gb.GBWarning, match="time"):
        assert gb.from_dglgraph(g, is_homogeneous=True).node_attributes == {}


def saved(graph, folder):
    graph.save(folder / "graph")
    return gb.load_graph(folder / "graph")


@pytest.mark.parametrize(
    "travel",
    [
        lambda graph, folder: graph.to("cpu"),
        lambda graph, folder: pickle.loads(pickle.dumps(graph)),
        lambda graph, folder: graph.copy_to_shared_memory(f"order-{os.getpid()}"),
        saved,
    ],
)
@pytest.mark.parametrize("name", ["seeds", "seed_nodes"])
def test_edge_features_are_right_or_refused(travel, name, tmp_path):
    def fetch(sources, destinations, keep_ids):
        graph = travel(gb.from_dglgraph(dgl.graph((sources, destinations)), True, keep_ids), tmp_path)
        graph.add_node_attribute("added", torch.ones(3))
        store = gb.BasicFeatureStore({("edge", None, "source"): tensor(sources)})
        (batch,) = (
            gb.pipe([gb.MiniBatch(**{name: tensor([0])})])
            .sample_neighbor(graph, [-1])
            .fetch_feature(store, None, ["source"])
        )
        return batch.edge_features[0]["source"].tolist()

    assert fetch([2, 0, 1], [0, 1, 0], True) == fetch([2, 1, 0], [0, 0, 1], False) == [2, 1]
    with pytest.raises(ValueError, match="include_original_edge_id=True"):
        fetch([2, 0, 1], [0, 1, 0], False)


def test_blocks_mirror_the_layers_and_leave_them_alone():
    batch = sampled(small_graph(), tensor([2, 0]))
    before = copy.deepcopy(batch)
    for i, (block, layer) in enumerate(zip(batch.blocks, batch.sampled_subgraphs, strict=True)):
        assert block.is_block and block.idtype == torch.int32
        assert (block.num_src_nodes(), block.num_dst_nodes()) == (5, len(layer.original_column_node_ids))
        assert plain(block.edges()) == plain([layer.sampled_csc.indices, gb.expand_indptr(layer.sampled_csc.indptr)])
        assert plain(dict(block.srcdata)) == ({} if i else {dgl.NID: [2, 0, 4, 3, 1]}) and not block.dstdata
        assert_same(block.edata[dgl.EID], layer.original_edge_ids)
    assert_same(batch, before)
    assert_same(pickle.loads(pickle.dumps(batch)), before)


def test_typed_blocks_have_every_type():
    for stage in (lambda p, g: p.sample_neighbor(g, [-1]), lambda p, g: p.sample_in_subgraph(g)):
        (batch,) = stage(gb.pipe([gb.MiniBatch(seeds={"i": tensor([0])})]), small_typed_graph())
        (block,) = batch.blocks
        assert plain(block.srcdata[dgl.NID]) == {"u": [0, 1], "i": [0]}
        assert [block.num_dst_nodes(name) for name in "ui"] == [0, 1]
        assert {name: block.edges[name].data[dgl.EID].tolist() for name in block.etypes} == {
            "f": [],
            "b": [3, 4],
            "r": [],
        }


def test_blocks_are_kept_until_their_layer_changes():
    batch = sampled(small_graph(), tensor([[0, 2]]))
    batch.blocks[1].srcdata["h"] = torch.ones(5)
    assert "h" in batch.blocks[1].srcdata and "h" not in batch.compute_blocks()[1].srcdata
    assert gb.exclude_seed_edges(batch).blocks[1].num_edges() == 3
    batch.sampled_subgraphs[1].sampled_csc.indices.zero_()
    assert batch.blocks[1].edges()[0].tolist() == [0, 0, 0]
    batch.sampled_subgraphs = batch.sampled_subgraphs[1:]
    assert dgl.NID in batch.blocks[0].srcdata


def test_an_uncompacted_hop_is_no_block():
    with pytest.raises(ValueError, match="Compact it"):
        gb.MiniBatch(sampled_subgraphs=[small_graph().in_subgraph(tensor([0]))]).compute_blocks()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("typed", [False, True])
def test_dgl_layers_give_the_outputs_and_gradients_of_the_whole_graph(typed, padded):
    torch.manual_seed(0)
    g = typed_dgl_graph() if typed else typed_dgl_graph()["r"]
    x = {name: torch.randn(g.num_nodes(name), 4) for name in g.ntypes}

    def conv():
        if not typed:
            return dglnn.SAGEConv(4, 4, "mean")
        return dglnn.HeteroGraphConv({name: dglnn.SAGEConv(4, 4, "mean") for name in g.etypes})

    convs = torch.nn.ModuleList([conv(), conv()])

    def outputs_and_gradients(graphs, h, rows):
        for layer, graph in zip(convs, graphs):
            h = layer(graph, h)
        out = (h["a"] if typed else h)[rows]
        return out, torch.autograd.grad(out.square().sum(), [*convs.parameters()], materialize_grads=True)

    items, kinds = gb.ItemSet(tensor([7, 3, 11]), names="seeds"), {name: name if typed else None for name in x}
    store = gb.BasicFeatureStore({("node", kinds[name], "x"): table for name, table in x.items()})
    pipe = gb.ItemSampler(gb.HeteroItemSet({"a": items}) if typed else items, 4)
    pipe = pipe.sample_neighbor(gb.from_dglgraph(g, not typed), [-1, -1])
    pipe = pipe.fetch_feature(store, {name: ["x"] for name in x} if typed else ["x"])
    (batch,) = pipe.pad_to_fixed_size() if padded else pipe
    h = {name: batch.node_features[name, "x"] for name in x} if typed else batch.node_features["x"]
    expected = outputs_and_gradients([g, g], x if typed else x["a"], [7, 3, 11])
    torch.testing.assert_close(outputs_and_gradients(batch.blocks, h, slice(3)), expected, rtol=1e-4, atol=1e-4)
