import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import gbpipes as gb
from tests.packing.small_graphs import TYPED, UNTYPED, as_set, check_holds, random_graphs, real_ids
from tests.support import assert_same

both = pytest.mark.parametrize("types", [UNTYPED, TYPED], ids=["untyped", "typed"])


@both
def test_a_batch_holds_the_graphs_asked_for(types):
    graphs = random_graphs(30, types=types)
    graph_set = as_set(graphs)
    for indices in ([], [4], [3, 4, 5, 9, 9, 0, 29], range(30)):
        batch = graph_set.batch(list(indices))
        assert real_ids(batch) == list(indices)
        check_holds(batch, graphs)
    assert real_ids(graph_set[-1]) == [29]


@both
@pytest.mark.parametrize("workers", [0, 2])
def test_the_item_sampler_yields_every_graph_once(types, workers):
    graphs = random_graphs(30, types=types)
    batches = list(gb.DataLoader(gb.ItemSampler(as_set(graphs), 7, shuffle=True, seed=1), workers))
    order = [number for batch in batches for number in real_ids(batch)]
    assert sorted(order) == list(range(30)) != order
    for batch in batches:
        check_holds(batch, graphs)


def test_a_subset_numbers_its_graphs_from_zero():
    graphs = random_graphs(20)
    whole = as_set(graphs)
    for index in (slice(2, 12, 3), [2, 5, 8, 11], torch.tensor([2, 5, 8, -9]), np.isin(np.arange(20), [2, 5, 8, 11])):
        check_holds(whole[index].batch(), graphs[2:12:3])
    check_holds(whole[5:][::-2].batch(), graphs[5:][::-2])
    assert whole[5:8].num_nodes.tolist() == [len(graph["x"][None]) for graph in graphs[5:8]]


@pytest.mark.parametrize("index", [20, -21, [0, 20], torch.tensor([2**40])])
def test_an_index_out_of_range_is_named(index):
    with pytest.raises(IndexError, match="valid IDs are 0 to 19"):
        as_set(random_graphs(20))[index]


def test_a_batch_shares_no_memory_with_its_set():
    graphs = random_graphs(5)
    graph_set = as_set(graphs)
    for batch in (graph_set.batch(), *gb.ItemSampler(graph_set, 5).pad_to_fixed_size()):
        pytree.tree_map(lambda tensor: tensor.zero_(), batch)
    check_holds(graph_set.batch(), graphs)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16, torch.bfloat16, torch.complex128])
def test_every_dtype_is_copied_and_padded(dtype):
    x = torch.arange(24).view(2, 6, 2).permute(1, 0, 2).to(dtype)
    graphs = gb.GraphSet.from_arrays([1, 2, 3], x=x)
    (batch,) = gb.ItemSampler(graphs[[2, 0]], 2).pad_to_fixed_size(gb.FixedSizeOptions(7, None, 3, node_pad_value=1))
    assert_same(batch.x, torch.cat([x[3:], x[:1], torch.ones(3, 2, 2, dtype=dtype)]))
    assert batch.edge_index is None


def test_gradients_reach_an_attribute_that_needs_them():
    x = torch.ones(6, 2, requires_grad=True)
    (batch,) = gb.ItemSampler(gb.GraphSet.from_arrays([1, 2, 3], x=x)[[2, 0]], 2).pad_to_fixed_size()
    batch.x.sum().backward()
    assert x.grad[:, 0].tolist() == [1, 0, 0, 1, 1, 1]


def test_edges_may_count_nodes_across_the_set():
    local = gb.GraphSet.from_arrays([2, 3], [1, 2], ([0, 0, 1], [1, 1, 2]))
    across = gb.GraphSet.from_arrays([2, 3], [1, 2], [[0, 2, 3], [1, 3, 4]], local_ids=False)
    assert_same(across.batch([1, 0]), local.batch([1, 0]))


def test_levels_follow_from_lengths_names_or_a_declaration():
    square = [2, 1], [2, 1], [[0, 1, 0], [1, 0, 0]]
    graphs = gb.GraphSet.from_arrays(
        *square, x=[1, 2, 3], edge_weight=[1, 2, 3], y=[0, 1], edge_attributes={"w": [1] * 3}
    )
    assert graphs.levels == {"x": "node", "edge_weight": "edge", "y": "graph", "w": "edge"}
    with pytest.raises(ValueError, match="'w' is ambiguous.*nodes.*edges.*node_attributes or edge_attributes"):
        gb.GraphSet.from_arrays(*square, w=[1, 2, 3])


@pytest.mark.parametrize(
    ("arguments", "attributes", "message"),
    [
        (([2, 3], [1, 1], [[0, 3], [1, 0]]), {}, "Graph 1 has 3 nodes.*the end 3"),
        (([2, 3], [1, 1], [[0, 0], [-1, 0]]), {}, "Graph 0 has 2 nodes.*the end -1"),
        (([2, 3], [1, 1], [[0, 0], [2**32, 0]]), {}, "the end 4294967296"),
        (([2, 3], [1, 2], [[0, 0], [1, 0]]), {}, r"shape \(2, 3\)"),
        (([2, 3], [1, 1], [[0.5, 0], [1, 0]]), {}, "must hold integers"),
        (([2, 3], [2], [[0, 0], [1, 0]]), {}, "same graphs"),
        (([2, 3], [1, 1]), {}, "go together"),
        (([2, -3],), {}, "spans -3 to 2"),
        (({"a": [1]}, {"a:r:b": [0]}, {"a:r:b": [[], []]}), {}, "lacks an end"),
        (([2, 3],), {"x": [1] * 4}, "4 rows, but needs one for each of the 5 nodes or the 2 graphs"),
        (([2, 3],), {"name": ["one"]}, "1 rows"),
        (([2, 3],), {"batch": [1] * 5}, "use the name 'batch'"),
        (([2, 3],), {"x": {"a": [1] * 5}}, "of type 'a'"),
        (([2, 3],), {"y": [0, 1], "node_attributes": {"y": [1] * 5}}, "two attributes 'y'"),
    ],
)
def test_bad_arrays_are_refused(arguments, attributes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gb.GraphSet.from_arrays(*arguments, **attributes)


def padded(types):
    graphs = random_graphs(6, types=types)
    graph_set = as_set(graphs, name=list("uvwxyz"))
    return graph_set, next(iter(gb.ItemSampler(graph_set, 6).pad_to_fixed_size(gb.FixedSizeOptions(60, 90, 8))))


@both
def test_a_batch_pickles_copies_moves_and_is_a_pytree(types):
    _, batch = padded(types)
    for twin in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch), copy.copy(batch).to("cpu")):
        assert_same(twin, batch)
        assert twin.name == [*"uvwxyz", None, None]
    leaves, structure = pytree.tree_flatten(batch)
    assert all(torch.is_tensor(leaf) for leaf in leaves)
    assert_same(pytree.tree_unflatten(leaves, structure), batch)
    assert all(leaf.is_meta for leaf in pytree.tree_leaves(batch.to("meta")))


@both
def test_a_padded_batch_splits_back_into_its_graphs(types):
    graph_set, batch = padded(types)
    assert_same(batch.unpad(), graph_set.batch())
    assert_same(batch.unbatch(), list(graph_set))
    assert [graph.name for graph in batch.unbatch()] == [[letter] for letter in "uvwxyz"]


def test_attributes_that_a_stage_adds_are_padded_at_their_level():
    batch = gb.GraphSet.from_arrays([2, 1], [2, 1], [[0, 1, 0], [1, 0, 0]]).batch()
    batch.weight, batch.score = torch.tensor([1, 2, 3]), torch.tensor([4, 5])
    pad = gb.pipe([batch]).pad_to_fixed_size(gb.FixedSizeOptions(4, 5, 3))
    with pytest.raises(ValueError, match=r"'weight' is ambiguous.*batch.declare"):
        list(pad)
    batch.declare(weight="edge")
    (result,) = pad
    assert (result.weight.tolist(), result.score.tolist()) == ([1, 2, 3, 0, 0], [4, 5, 0])


def test_edges_that_a_stage_appends_go_back_to_their_graphs():
    batch = gb.GraphSet.from_arrays([2, 1], [1, 1], [[0, 0], [1, 0]], edge_attr=[7, 8]).batch()
    batch.edge_index = torch.cat([batch.edge_index, torch.tensor([[1], [1]])], 1)
    with pytest.raises(ValueError, match="'edge_attr' has 2 rows, but the batch has 3 edges"):
        batch.unbatch()
    batch.edge_attr = torch.tensor([7, 8, 9])
    first, second = batch.unbatch()
    assert (first.edge_index.tolist(), first.edge_attr.tolist(), second.edge_attr.tolist()) == (
        [[0, 1], [1, 1]],
        [7, 9],
        [8],
    )
    batch.edge_index[1, 0] = 2
    with pytest.raises(ValueError, match="joins two graphs"):
        batch.unbatch()


@pytest.mark.parametrize("objects", [[["C", "O"], ["N"]], [[], ["N"]], [1, "two"], [np.array(["C"]), None]])
def test_a_list_holds_objects_if_any_entry_is_no_number(objects):
    for given in ({"about": objects}, {"graph_attributes": {"about": objects}}):
        assert all(a is b for a, b in zip(gb.GraphSet.from_arrays([2, 1], **given).batch().about, objects, strict=True))


def test_integers_in_a_list_with_floats_are_not_rounded():
    with pytest.raises(ValueError, match="'stamp' mixes integers with torch.float32.*1700000001"):
        gb.GraphSet.from_arrays([2, 1], stamp=[1_700_000_001, float("nan")])
