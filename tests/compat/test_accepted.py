"""What GraphBolt and PopTorch Geometric accept, although few of their programs rely on it."""

import warnings

import numpy as np
import pytest
import torch
from torch import tensor

import gbpipes as gb
from gbpipes.storage.npy import read_tensor
from tests.support import plain, small_graph, small_typed_graph


def test_assigned_columns_take_effect():
    items = gb.ItemSet((tensor([1, 2]), tensor([0, 1])), names=("seeds", "labels"))
    typed = gb.HeteroItemSet({"u": items})
    items._items = tuple(column.repeat(2) + 1 for column in items._items)
    with pytest.raises(ValueError, match="1 columns"):
        items._items = tensor([5])
    (batch,) = gb.ItemSampler(typed, 9)
    assert plain([batch.seeds, batch.labels]) == [{"u": [2, 3, 2, 3]}, {"u": [1, 2, 1, 2]}]


def test_an_item_set_of_an_item_set_without_a_length():
    class Stream:
        def __iter__(self):
            return iter(torch.arange(3))

    items = gb.ItemSet(gb.ItemSet(Stream()), names="seeds")
    assert [batch.seeds.tolist() for batch in gb.ItemSampler(items, 2)] == [[0, 1], [2]]


@pytest.mark.parametrize("workers", [0, 2])
def test_enumerate(workers):
    pipe = gb.ItemSampler(gb.ItemSet(6, names="seeds"), 2)
    assert len(pipe.enumerate()) == 3
    loader = gb.DataLoader(pipe.filter(lambda batch: batch.seeds[0] != 2).enumerate(5), workers)
    for _ in range(2):
        assert [(i, batch.seeds.tolist()) for i, batch in loader] == [(5, [0, 1]), (6, [4, 5])]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_torch_file_may_hold_an_array(tmp_path, protocol):
    table = np.arange(6, dtype=np.float32).reshape(2, 3)
    for array in (table, table.T, table > 2, table.astype(">i8"), table[:0]):
        torch.save(array, tmp_path / "x.pt", pickle_protocol=protocol)
        read = read_tensor(tmp_path / "x.pt", "torch").numpy()
        assert (read.tolist(), read.shape, read.dtype.name) == (array.tolist(), array.shape, array.dtype.name)


def test_a_torch_file_may_not_hold_objects(tmp_path):
    for array in (np.array([{}, 1]), np.array(["a"])):
        torch.save(array, tmp_path / "x.pt")
        with pytest.raises(ValueError, match="array of numbers"):
            read_tensor(tmp_path / "x.pt", "torch")


def test_plain_torch_load_opens_graphs(tmp_path):
    (tmp_path / "e.csv").write_text("0,1\n")
    (tmp_path / "metadata.yaml").write_text("graph: {nodes: [{num: 2}], edges: [{format: csv, path: e.csv}]}")
    gb.preprocess_ondisk_dataset(tmp_path)
    mapped = torch.load(tmp_path / "preprocessed" / "fused_csc_sampling_graph.pt")
    assert mapped.csc_indptr.tolist() == [0, 0, 1]
    assert [ends.tolist() for ends in gb.internal.read_edges(tmp_path, "csv", "e.csv")] == [[0], [1]]
    for graph in (mapped, small_typed_graph(edge_attributes={"w": torch.ones(6)})):
        torch.save(graph, tmp_path / "graph.pt")
        loaded = torch.load(tmp_path / "graph.pt")
        assert (repr(loaded), loaded.indices.tolist()) == (repr(graph), graph.indices.tolist())


def test_positions_of_earlier_versions():
    source, graph = gb.ItemSampler(gb.ItemSet(tensor([0]), names="seeds"), 1), small_graph()
    for form, options in [(source.sample_neighbor, ()), (source.sample_layer_neighbor, (False, 1))]:
        before = (graph, [-1], False, None, True, *options, False, 0, 1)
        for tail in [(True, False, 6144), (True, False, 0, 1, 6144)]:
            (batch,) = gb.DataLoader(form(*before, True), 0, True, *tail)
            assert batch.input_nodes.tolist() == [0, 3, 1]
        for after, named in [((True, False), {}), ((True,), {"asynchronous": False}), ((), {"cooperative": True})]:
            with pytest.raises(NotImplementedError, match="Cooperative"):
                form(*before, *after, **named)
    gb.DataLoader(source, 0, True, False, max_uva_threads=6144)
    with pytest.raises(TypeError, match="overlap_graph_fetch was given twice"):
        gb.DataLoader(source, 0, True, True, True, overlap_graph_fetch=True)
    arguments = gb.CSCFormatBase(tensor([0, 1]), tensor([7])), tensor([3])
    assert gb.unique_and_compact_csc_formats(*arguments, True).wait()[0].tolist() == [3, 7]
    assert [len(gb.unique_and_compact_csc_formats(*arguments, third)) for third in (False, 0)] == [2, 3]


def test_a_warning_can_point_further_out():
    def warn(level):
        gb.gb_warning("careful", stacklevel=level)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn(2)
        warn(3)
    assert [warning.lineno - warn.__code__.co_firstlineno for warning in caught] == [1, 6]


def test_pyg_batches_keep_the_order_of_the_graphs_attributes():
    data, loader = pytest.importorskip("torch_geometric.data"), pytest.importorskip("torch_geometric.loader")
    from gbpipes import pyg

    ends, x = tensor([[0], [1]]), torch.zeros(2, 1)
    untyped = data.Data(x=x, edge_index=ends, y=tensor([1]), title="a", pos=x)
    typed = data.HeteroData()
    typed["b", "r", "a"].edge_index, typed["b", "r", "a"].w = ends, torch.ones(1)
    typed["b"].num_nodes, typed["a"].z, typed["a"].x, typed.y = 2, x, x, tensor([1])
    for graph in (untyped, typed):
        ours, theirs = (next(iter(of.DataLoader([graph] * 2, 2, follow_batch=["x"]))) for of in (pyg, loader))
        assert [list(store) for store in ours.stores] == [list(store) for store in theirs.stores]
    assert pyg.make_exclude_keys("edge_index", untyped) == ("pos", "title", "x", "y")
