import pytest
import torch

import gbpipes as gb
from tests.packing.small_graphs import TYPED, UNTYPED, check_holds, random_graphs
from tests.pyg.fakes import assert_same_graph, check_padding, fake, geometric

Data = geometric.data.Data


@pytest.mark.parametrize("kind", ["molecules", "node task", "typed"])
def test_pyg_graphs_come_back_from_padded_packs(kind):
    dataset = fake(kind)[:12]
    graphs = gb.GraphSet.from_pyg(dataset)
    for pack in gb.PackedSampler(graphs, gb.FixedSizeOptions.from_dataset(dataset, 5), shuffle=True):
        batch = pack.to_pyg()
        check_padding(batch)
        for one in batch.to_data_list()[: int(pack.graphs_mask.sum())]:
            original = dataset[int(one.graph_ids)]
            for store in one.stores:
                for name in {"graph_ids", "nodes_mask", "edges_mask", "graphs_mask"} & {*store}:
                    del store[name]
            assert_same_graph(one, original)


def test_levels_are_settled_over_the_whole_set():
    def graph(nodes, edges):
        ends = torch.zeros(2, edges, dtype=torch.int64)
        return Data(edge_index=ends, num_nodes=nodes, a=torch.ones(nodes), b=torch.ones(edges), y=torch.ones(1))

    assert gb.GraphSet.from_pyg([graph(1, 1), graph(2, 2), graph(3, 4)]).levels == {
        "y": "graph",
        "a": "node",
        "b": "edge",
    }
    with pytest.raises(ValueError, match="'a' is ambiguous"):
        gb.GraphSet.from_pyg([graph(1, 1), graph(2, 2)])
    declared = gb.GraphSet.from_pyg([graph(2, 2)], levels={"a": "node", "b": "graph"})
    assert declared.batch().b.shape == (1, 2)
    with pytest.raises(ValueError, match=r"'a' must have a row for each edge, but graph 1 \(3 nodes, 4 edges\) has 3"):
        gb.GraphSet.from_pyg([graph(2, 2), graph(3, 4)], levels={"a": "edge"})


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (Data(x=torch.ones(2, 1)), "Graph 1 lacks the attribute 'y'"),
        (Data(x=torch.ones(2, 3), y=0), "one shape in all graphs"),
        (Data(torch.ones(2, 1), torch.tensor([[0], [2]]), y=0), "Graph 1 has 2 nodes.*the end 2"),
        (Data(torch.ones(2, 1), torch.zeros(3, 2, dtype=torch.int64), y=0), r"shape \(2, E\)"),
        ("a graph", "Expected a PyG Data"),
    ],
)
def test_graphs_that_disagree_are_named(second, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gb.GraphSet.from_pyg([Data(x=torch.ones(3, 1), y=1), second])


@pytest.mark.parametrize("types", [UNTYPED, TYPED])
def test_dgl_graphs_keep_their_features_and_labels(types):
    dgl = pytest.importorskip("dgl")
    graphs, converted = random_graphs(8, types=types), []
    for graph in graphs:
        triples = {name: gb.etype_str_to_tuple(name or "_N:_E:_N") for name in graph["edge_index"]}
        edges = {triples[name]: tuple(ends) for name, ends in graph["edge_index"].items()}
        one = dgl.heterograph(edges, {name or "_N": len(x) for name, x in graph["x"].items()})
        for name, x in graph["x"].items():
            one.nodes[name or "_N"].data["x"] = x
        for name, values in graph["edge_attr"].items():
            one.edges[triples[name]].data["edge_attr"] = values
        converted.append(one)
    labels = torch.cat([graph["y"][None] for graph in graphs])
    check_holds(gb.GraphSet.from_dgl(converted, labels).batch(), graphs)
    check_holds(gb.GraphSet.from_dgl(zip(converted, labels)).batch(), graphs)


def test_dgls_edge_features_make_way_for_node_features_of_their_name():
    graph = pytest.importorskip("dgl").graph(([0, 1], [1, 0]))
    graph.ndata["feat"], graph.edata["feat"] = torch.zeros(2), torch.ones(2)
    assert gb.GraphSet.from_dgl([graph, graph]).levels == {"feat": "node", "edge_feat": "edge"}


def test_dgls_first_graph_does_not_decide_which_feature_keeps_a_name():
    dgl = pytest.importorskip("dgl")
    empty, graph = dgl.graph(([], [])), dgl.graph(([0], [1]))
    empty.edata["feat"], graph.ndata["feat"], graph.edata["feat"] = torch.ones(0), torch.zeros(2), torch.ones(1)
    assert gb.GraphSet.from_dgl([empty, graph]).levels == {"feat": "node", "edge_feat": "edge"}


def test_rows_that_could_be_nodes_or_one_block_warn_unless_declared():
    graphs = [Data(pos=torch.ones(3, 3), cell=torch.eye(3), graph_cell=torch.eye(3))] * 2
    with pytest.warns(gb.GBWarning, match="'cell' is taken to have a row for each node") as caught:
        assert gb.GraphSet.from_pyg(graphs).levels == {"pos": "node", "cell": "node", "graph_cell": "graph"}
    assert len(caught) == 1
    assert gb.GraphSet.from_pyg(graphs, levels={"cell": "graph"}).batch().cell.shape == (2, 3, 3)


def test_wrapper_tensors_are_read_through_their_values():
    ends, parents = geometric.EdgeIndex([[0], [1]]), geometric.Index([1, 1])
    batch = gb.GraphSet.from_pyg([Data(x=torch.ones(2, 1), edge_index=ends, node_index=parents)] * 2).batch()
    assert (batch.edge_index.tolist(), batch.node_index.tolist()) == ([[0, 2], [1, 3]], [1, 1, 3, 3])
