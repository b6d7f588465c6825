import copy
import pickle

import pytest
import torch
from torch import tensor

import gbpipes as gb
from tests.support import assert_same, plain, small_graph, small_typed_graph

PARTS = ["csc_indptr", "indices", "node_type_offset", "type_per_edge", "node_type_to_id", "edge_type_to_id"]
PARTS += ["node_attributes", "edge_attributes"]


def parts_of(graph):
    return {name: getattr(graph, name) for name in PARTS}


def attributed():
    return small_typed_graph(node_attributes={"age": torch.arange(5)}, edge_attributes={"w": torch.ones(6, 2)})


def test_tensors_are_held_without_copying():
    given = parts_of(attributed())
    graph = gb.fused_csc_sampling_graph(**given)
    assert all(getattr(graph, name) is given[name] for name in PARTS[:4])
    assert graph.edge_attribute("w") is given["edge_attributes"]["w"]
    assert [getattr(small_graph(), name) for name in PARTS[2:]] == [None] * 6


def test_counts():
    graph = small_graph()
    assert (graph.num_nodes, graph.num_edges, graph.total_num_nodes, graph.total_num_edges) == (5, 6, 5, 6)
    graph = small_typed_graph()
    graph.edge_type_to_id = {**graph.edge_type_to_id, "i:none:i": 3}
    assert graph.num_nodes == {"u": 2, "i": 3}
    assert graph.num_edges == {"u:f:u": 1, "u:b:i": 3, "i:r:u": 2, "i:none:i": 0}
    assert (graph.total_num_nodes, graph.total_num_edges) == (5, 6)


@pytest.mark.parametrize("count", [0, 3])
def test_graphs_without_edges(count):
    indptr, nothing = torch.zeros(count + 1, dtype=torch.int64), tensor([])
    graph = gb.fused_csc_sampling_graph(indptr, nothing)
    assert (graph.num_nodes, graph.num_edges) == (count, 0)
    assert graph.sample_neighbors(torch.arange(count), 2).sampled_csc.indptr.tolist() == [0] * (count + 1)
    typed = gb.fused_csc_sampling_graph(indptr, nothing, tensor([0, 0, count]), nothing, {"a": 0, "b": 1}, {"a:r:b": 0})
    assert (typed.num_nodes, typed.num_edges) == ({"a": 0, "b": count}, {"a:r:b": 0})


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph)), lambda g: g.to("cpu")]
)
def test_copies_are_new_and_equal(duplicate):
    graph = attributed()
    other = duplicate(graph)
    assert_same(parts_of(other), parts_of(graph))
    other.add_node_attribute("more", torch.ones(5))
    other.edge_attributes["more"] = torch.ones(6)
    assert list(graph.node_attributes) == ["age"] and list(graph.edge_attributes) == ["w"]


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("node_type_to_id", {5: 0, "i": 1}, AssertionError, "maps 5"),
        ("node_type_to_id", {"u": 0.0, "i": 1}, AssertionError, "to 0.0"),
        ("node_type_to_id", {"u": 1, "i": 1}, AssertionError, "each ID"),
        ("edge_type_to_id", {"u:f": 0}, AssertionError, "'u:f'"),
        ("edge_type_to_id", {"u:f:x": 0}, AssertionError, "names 'x'"),
        ("edge_type_to_id", None, RuntimeError, "needs edge_type_to_id"),
        ("node_type_offset", tensor([0, 5]), AssertionError, "3 entries"),
        ("node_type_offset", tensor([0, 6, 5]), ValueError, "must rise"),
        ("csc_indptr", tensor([[0, 2, 3, 5, 6, 6]]), RuntimeError, "one dimension"),
        ("csc_indptr", tensor([0, 2, 3, 5, 6, 9]), ValueError, "0 to 9"),
        ("csc_indptr", tensor([1, 2, 3, 5, 6, 6]), ValueError, "1 to 6"),
        ("csc_indptr", tensor([0, 99, 3, 5, 6, 6]), ValueError, "from 99 to 3 at node 1"),
        ("indices", tensor([1, 3, 2, 0, 1, 5]), ValueError, "holds 5"),
        ("indices", tensor([1, 3, 2, 0, 1, -1]), ValueError, "holds -1"),
        ("indices", torch.zeros(6), TypeError, "integers"),
        ("type_per_edge", tensor([0, 2]), RuntimeError, "6 edges"),
        ("type_per_edge", tensor([0, 3, 2, 1, 1, 1]), ValueError, "holds 3"),
        ("type_per_edge", tensor([2, 0, 2, 1, 1, 1]), ValueError, "sorted by type"),
        ("node_attributes", {"a": torch.ones(6)}, RuntimeError, "5 nodes"),
        ("edge_attributes", {"a": torch.ones(5)}, RuntimeError, "6 edges"),
    ],
)
def test_bad_parts_are_refused_when_building_and_when_assigning(name, value, error, message):
    graph = attributed()
    with pytest.raises(error, match=message):
        gb.fused_csc_sampling_graph(**{**parts_of(graph), name: value})
    with pytest.raises(error, match=message):
        setattr(graph, name, value)
    assert_same(parts_of(graph), parts_of(attributed()))


def test_type_arrays_need_their_maps():
    for name, value in [("node_type_offset", tensor([0, 5])), ("type_per_edge", torch.zeros(6, dtype=torch.int64))]:
        with pytest.raises(RuntimeError, match="to name the types"):
            small_graph(**{name: value})


def test_assigned_parts_are_sampled():
    graph = small_graph()
    graph.indices = tensor([4, 4, 4, 0, 4, 2])
    graph.edge_attributes = {gb.ORIGINAL_EDGE_ID: torch.arange(10, 16)}
    expected = {"sampled_csc": {"indptr": [0, 2], "indices": [4, 4]}, "original_edge_ids": [10, 11]}
    assert plain(graph.in_subgraph(tensor([0]))) == expected


def test_attributes_by_name():
    graph = small_graph()
    assert graph.node_attribute(None) is None and graph.edge_attribute(None) is None
    graph.add_node_attribute("a", torch.arange(5))
    graph.add_edge_attribute("b", torch.arange(6))
    assert (len(graph.node_attribute("a")), len(graph.edge_attribute("b"))) == (5, 6)
    with pytest.raises(RuntimeError, match=r"no node attribute 'b'. It has \['a'\]"):
        graph.node_attribute("b")
    graph.edge_attributes["short"] = torch.ones(2)
    with pytest.raises(ValueError, match="6 edges"):
        graph.sample_neighbors(tensor([4]), 1, probs_name="short")


def test_a_source_of_the_wrong_type_is_refused_when_sampled():
    graph = small_typed_graph()
    graph.indices = tensor([4, 3, 2, 0, 1, 1])  # an item at the start of a u:f:u edge
    for fanouts in ([-1], [-1, -1, -1]):
        with pytest.raises(ValueError):
            graph.sample_neighbors({"u": tensor([0])}, fanouts)


SAMPLERS = {
    "plain": lambda source, graph: source.sample_neighbor(graph, [2, 2]),
    "all": lambda source, graph: source.sample_neighbor(graph, [-1], deduplicate=False),
    "replace": lambda source, graph: source.sample_neighbor(graph, [40], replace=True),
    "labor": lambda source, graph: source.sample_layer_neighbor(graph, [2]),
    "weighted": lambda source, graph: source.sample_neighbor(graph, [2], prob_name="w"),
    "temporal": lambda source, graph: source.temporal_sample_neighbor(graph, [2], False, None, "born", "when"),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("part", ["csc_indptr", "indices"])
@pytest.mark.parametrize("value", [-1, 7, 2**40, -(2**63)])
def test_arrays_that_change_after_validation_cannot_crash(sampler, typed, part, value):
    zeros = torch.zeros(6, dtype=torch.int64)
    graph = (small_typed_graph if typed else small_graph)(
        node_attributes={"born": zeros[:5]}, edge_attributes={"w": torch.ones(6), "when": zeros}
    )
    batch = gb.MiniBatch(seeds={"u": tensor([0])} if typed else tensor([0]))
    batch.timestamp = {"u": tensor([5])} if typed else tensor([5])
    pipe = SAMPLERS[sampler](gb.pipe([batch]), graph)
    assert len(list(pipe)) == 1
    getattr(graph, part).numpy()[1] = value
    with pytest.raises(ValueError):
        list(pipe)
