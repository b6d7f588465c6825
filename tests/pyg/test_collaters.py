import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import gbpipes as gb
from gbpipes import pyg
from tests.pyg.fakes import assert_same_graph, check_padding, fake, geometric, molecule
from tests.support import assert_same

Data, Batch = geometric.data.Data, geometric.data.Batch
kinds = pytest.mark.parametrize("kind", ["small", "typed"])


def graph(nodes, edges, **attributes):
    ends = torch.arange(2 * edges).view(2, edges) % nodes
    return Data(torch.ones(nodes, 1), ends, torch.ones(edges, 1), **{"y": torch.tensor([1]), **attributes})


@kinds
def test_a_batch_survives_pickling(kind):
    batch = pyg.Collater()([fake(kind)[0]])
    assert_same_graph(pickle.loads(pickle.dumps(batch)), batch)


@kinds
def test_a_batch_is_rebuilt_from_its_flat_tensors(kind):
    batch, other = (pyg.Collater()([fake(kind)[number]]) for number in (0, 0))
    parser = pyg.PyGArgsParser()
    tensors = list(parser.yieldTensors(other))
    rebuilt = parser.reconstruct(batch, iter(tensors))
    assert_same_graph(rebuilt, batch)
    assert [*map(id, parser.yieldTensors(rebuilt))] == [*map(id, tensors)] != [*map(id, parser.yieldTensors(batch))]
    assert (rebuilt.num_graphs, rebuilt.num_nodes, rebuilt.num_edges) == (1, batch.num_nodes, batch.num_edges)
    ours = gb.GraphSet.from_pyg(fake(kind)[:1]).batch()
    assert_same(pytree.tree_unflatten(*pytree.tree_flatten(ours)), ours)


def test_flat_tensors_come_in_a_fixed_order_and_counts_are_the_templates():
    parser, one = pyg.PyGArgsParser(), molecule()
    assert_same(list(parser.yieldTensors(one)), [one[name] for name in sorted(one.keys()) if name != "name"])
    typed = fake("typed")[0]
    assert_same(list(parser.yieldTensors(typed))[:2], [typed.y, typed["v0"].x])
    rebuilt = parser.reconstruct(Batch.from_data_list([one]), parser.yieldTensors(Batch.from_data_list([one, one])))
    assert (rebuilt.num_graphs, rebuilt.num_nodes, rebuilt.num_edges, "name" in rebuilt) == (1, 29, 56, False)
    with pytest.raises(ValueError, match="7 tensors, but only 1"):
        parser.reconstruct(one, [one.x])
    with pytest.raises(ValueError, match="Expected a PyG"):
        parser.yieldTensors({"x": one.x})


def test_only_the_included_keys_are_kept():
    one = molecule()
    batch = pyg.Collater(exclude_keys=pyg.make_exclude_keys(("x", "y", "z"), one))([one])
    assert isinstance(batch, Batch) and isinstance(batch, Data)
    assert set(batch.keys()) == {"x", "y", "z", "batch", "ptr"}
    assert all(torch.equal(batch[name], one[name]) and getattr(batch, name) is batch[name] for name in "xyz")
    typed = fake("typed node task")[0]
    batch = pyg.Collater(exclude_keys=pyg.make_exclude_keys(["x"], typed))([typed])
    assert isinstance(batch, geometric.data.HeteroData) and set(batch.keys()) == {"x", "batch", "ptr"}
    assert_same(batch.x_dict, typed.x_dict)


def test_two_collaters_do_not_affect_each_other():
    one = molecule()
    collaters = {name: pyg.Collater(exclude_keys=pyg.make_exclude_keys([name], one)) for name in "xz"}
    batches = {name: collater([one]) for name, collater in collaters.items()}
    assert all(set(batch.keys()) == {name, "batch", "ptr"} for name, batch in batches.items())


def test_excluding_an_unknown_name_is_harmless():
    one, collater = molecule(), pyg.Collater(exclude_keys=["name", "no such key"])
    batch = collater([one])
    assert len(batch.keys()) == 7 + 2
    assert all(torch.equal(batch[name], one[name]) for name in one.keys() if name != "name")  # noqa: SIM118
    assert {"edge_index", "x", "y"} <= set(collater([fake("typed")[0]]).keys())


@pytest.mark.parametrize("size", [1, 16])
def test_combined_mini_batches_are_joined_along_dimension_0(size):
    one = molecule()
    batch = pyg.CombinedBatchingCollater(pyg.Collater(), size)([one] * 4 * size)
    assert (len(batch.batch), len(batch.ptr), batch.edge_index.shape) == (116 * size, 4 * (size + 1), (8, 56 * size))
    assert all(len(batch[name]) == 4 * size * len(one[name]) for name in ("x", "pos", "z", "edge_attr", "y", "idx"))
    assert (batch.num_graphs, batch.num_nodes, batch.num_edges, len(batch.name)) == (
        size,
        29 * size,
        56 * size,
        4 * size,
    )
    assert len(pyg.CombinedBatchingCollater(pyg.Collater(), size)([fake("typed")[0]] * 4 * size).y) == 4 * size


def test_combining_needs_whole_mini_batches_with_equal_edge_counts():
    with pytest.raises(AssertionError, match="Invalid batch size"):
        pyg.CombinedBatchingCollater(pyg.Collater(), 8)([molecule()] * 9)
    with pytest.raises(RuntimeError, match="'edge_index' differ"):
        pyg.CombinedBatchingCollater(pyg.Collater(), 1)([molecule(3), molecule(4)])


class Stacked(Data):
    def __cat_dim__(self, key, value, *args, **kwargs):
        return None if key == "summary" else super().__cat_dim__(key, value, *args, **kwargs)


ODD = {
    "numbers": lambda n: graph(n, 2 * n, count=n, weight=n / 2, flag=n > 2, scalar=torch.tensor(n), tags=["a"] * n),
    "several rows": lambda n: graph(n, 2 * n, y=torch.arange(7.0) * n),
    "node numbers": lambda n: graph(n, 2 * n, root_index=torch.tensor([n - 1]), mate_index=torch.arange(n).flip(0)),
    "no features": lambda n: Data(edge_index=torch.zeros(2, n, dtype=torch.int64), num_nodes=n),
    "stated count": lambda n: graph(n, 2, num_nodes=n),
    "no edges": lambda n: Data(pos=torch.rand(n, 3)),
    "new axis": lambda n: Stacked(x=torch.rand(n, 1), summary=torch.rand(5)),
    "ragged": lambda n: graph(n, n, notes=torch.arange(n + 3), face=torch.zeros(3, n, dtype=torch.int64)),
}


@pytest.mark.parametrize("kind", ODD)
def test_unusual_attributes_are_joined_as_pyg_joins_them(kind):
    graphs = [ODD[kind](nodes) for nodes in (3, 1, 4)]
    follow = ["x", "y", "edge_attr"]
    expected = Batch.from_data_list(graphs, follow)
    for batch in (pyg.Collater(follow)(graphs), *pyg.DataLoader(graphs, 3, follow_batch=follow)):
        assert_same_graph(batch, expected)
        assert [one.num_nodes for one in batch.to_data_list()] == [3, 1, 4]
        if kind != "new axis":
            assert_same(*([one.to_dict() for one in each.to_data_list()] for each in (batch, expected)))


def test_padding_is_split_evenly_and_loops_on_first_nodes():
    graphs = [graph(3, 4, name="a", source="s", train_mask=torch.ones(3, dtype=torch.bool))]
    graphs.append(graph(2, 3, name="b", source="t", train_mask=torch.ones(2, dtype=torch.bool)))
    options = gb.FixedSizeOptions(10, 12, 4, 7, 8, pad_graph_defaults={"name": "pad"})
    batch = pyg.FixedSizeCollater(options, add_masks_to_batch=True)(graphs)
    check_padding(batch)
    assert (batch.ptr.tolist(), batch.edge_index[:, 7:].tolist()) == ([0, 3, 5, 8, 10], [[5, 5, 5, 8, 8]] * 2)
    assert (batch.x[5:].unique().item(), batch.edge_attr[7:].unique().item(), batch.y.tolist()) == (7, 8, [1, 1, 0, 0])
    assert (batch.name, batch.source) == (["a", "b", "pad", "pad"], ["s", "t", "s", "s"])
    assert torch.equal(batch.train_mask, batch.nodes_mask) and len(graphs) == 2
    assert "nodes_mask" not in pyg.FixedSizeCollater(options)(graphs)


@pytest.mark.parametrize("sizes", [(5, 7, 2), (5, 7, 4), (6, 7, 3), (6, 20, 6), (7, 8, 6)])
def test_exact_and_tight_fits_keep_shapes_and_valid_edges(sizes):
    batch = pyg.FixedSizeCollater(gb.FixedSizeOptions(*sizes), True)([graph(3, 4), graph(2, 3)])
    check_padding(batch)
    assert (len(batch.x), len(batch.edge_attr), len(batch.y), len(batch.ptr) - 1) == (*sizes, sizes[2])


@pytest.mark.parametrize(
    ("sizes", "trims"),
    [
        ((4, 9, 3), (False, True)),
        ((9, 6, 3), (True, False)),
        ((5, 8, 3), (False, False)),  # a padding edge, but no padding node
        ((6, 7, 2), (True, True)),  # a padding node, but no padding graph
        ((2, 9, 3), (True, True)),
        ((9, 1, 3), (True, True)),
    ],
)
def test_what_cannot_be_padded_raises(sizes, trims):
    with pytest.raises(RuntimeError, match="fixed sizes"):
        pyg.FixedSizeCollater(gb.FixedSizeOptions(*sizes), True, *trims)([graph(3, 4), graph(2, 3)])


@pytest.mark.parametrize("sizes", [(12, 500), (500, 9), (4, 3), (60, 500)])
def test_trimming_keeps_every_graph_valid_and_is_counted(sizes):
    graphs = [molecule(atoms) for atoms in (2, 29, 29)]
    collater = pyg.FixedSizeCollater(gb.FixedSizeOptions(*sizes, 5), True, True, True)
    batch = collater(graphs)
    check_padding(batch)
    assert (len(batch.x), batch.num_edges) == sizes and batch.ptr.diff()[:3].min() >= 1
    kept = int(batch.nodes_mask.sum()), int(batch.edges_mask.sum())
    assert (kept[0] + collater.stats.trimmed_nodes, kept[1] + collater.stats.trimmed_edges) == (60, 114)
    rows = torch.cat([one.x[:, 0] for one in graphs]).tolist()
    original = torch.tensor([rows.index(value) for value in batch.x[: kept[0], 0].tolist()])
    assert (original.diff() > 0).all() and (original[batch.edge_index[:, : kept[1]]].diff(dim=0).abs() == 1).all()


def test_a_level_is_settled_over_all_graphs_and_not_by_the_first():
    collater = pyg.FixedSizeCollater(gb.FixedSizeOptions(9, 9, 3))
    with pytest.raises(AssertionError, match=r"'y' is ambiguous.*levels=\{'y': 'graph'\}"):
        collater([graph(1, 2)])
    assert len(collater([graph(1, 2), graph(3, 2)]).y) == len(collater([graph(1, 2)]).y) == 3
    assert len(pyg.FixedSizeCollater(gb.FixedSizeOptions(9, 9, 3), levels={"y": "node"})([graph(1, 2)]).y) == 9


def test_a_collater_without_an_edge_limit_leaves_room_for_larger_graphs():
    collater = pyg.FixedSizeCollater(gb.FixedSizeOptions(300))
    assert collater([molecule(3)]).num_edges == collater([molecule(299)]).num_edges < 1000


def test_bad_input_to_a_collater():
    collater = pyg.FixedSizeCollater(gb.FixedSizeOptions({"v0": 500}, 5000, 3))
    with pytest.raises(TypeError, match="list of graphs"):
        collater(fake("typed")[0])
    with pytest.raises(AssertionError, match="one class"):
        collater([fake("typed")[0], molecule()])
    with pytest.raises(AssertionError, match="no limit for the nodes of type 'v1'"):
        collater([fake("typed")[0]])
    with pytest.raises(ValueError, match="exclude_keys=\\['face'\\]"):
        pyg.FixedSizeCollater(gb.FixedSizeOptions(9, 9))([ODD["ragged"](2)])


@pytest.mark.parametrize("seed", range(3))
def test_trimming_counts_a_named_node_as_the_one_that_a_graph_keeps(seed):
    graphs = [Data(x=torch.arange(9.0)[:, None], root_index=torch.tensor([8]))] * 2
    torch.manual_seed(seed)
    batch = pyg.FixedSizeCollater(pyg.FixedSizeOptions(3, num_graphs=3), trim_nodes=True, trim_edges=True)(graphs)
    assert batch.x[batch.root_index[:2], 0].tolist() == [8, 8]
    (pack,) = gb.PackedSampler(gb.GraphSet.from_pyg(graphs[:1]), pyg.FixedSizeOptions(2), on_overflow="trim")
    assert pack.x[pack.root_index[0], 0] == 8


def test_a_collater_keeps_the_attributes_of_earlier_lists():
    collater = pyg.FixedSizeCollater(pyg.FixedSizeOptions(9, 9, 3))
    first, later = collater([graph(2, 3), graph(3, 4)]), collater([Data(x=torch.ones(1, 1), y=torch.tensor([1]))])
    assert (later.edge_attr.shape, later.edge_index.shape) == (first.edge_attr.shape, first.edge_index.shape)
    assert "y" not in collater([Data(x=torch.ones(1, 1))])
