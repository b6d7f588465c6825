"""The graph's one-hop methods."""

import itertools

import pytest
import torch
from torch import tensor

import gbpipes as gb
from tests.support import assert_same, plain, random_graph, small_graph, small_typed_graph

METHODS = ["sample_neighbors", "sample_layer_neighbors"]


def star(degree, **edge_attributes):
    """Node 0, with an edge from each of 1 to ``degree``."""
    indptr = tensor([0] + [degree] * (degree + 1))
    return gb.fused_csc_sampling_graph(indptr, torch.arange(1, degree + 1), edge_attributes=edge_attributes)


def sources(layer):
    return layer.sampled_csc.indices.tolist()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("fanout", [-1, 2, 9])
def test_whole_columns_come_in_stored_order_and_node_ids(method, fanout):
    layer = getattr(small_graph(), method)(tensor([2, 3, 0, 2]), tensor([fanout]))
    assert isinstance(layer, gb.SampledSubgraphImpl)
    assert plain(layer) == {
        "sampled_csc": {"indptr": [0, 2, 2, 4, 6], "indices": [0, 4, 3, 1, 0, 4]},
        "original_edge_ids": [3, 4, 0, 1, 3, 4],
    }


def test_in_subgraph_takes_repeated_nodes():
    graph, nodes = small_graph(), tensor([2, 3, 0, 2])
    assert_same(graph.in_subgraph(nodes), graph.sample_neighbors(nodes, tensor([-1])))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("fanouts", [[-1], [-1, -1, -1]])
def test_every_edge_type_is_present(method, fanouts):
    sample = getattr(small_typed_graph(), method)
    layer = sample({"u": tensor([1, 0])}, tensor(fanouts))
    assert list(plain(layer.sampled_csc).items()) == [
        ("u:f:u", {"indptr": [0, 0, 1], "indices": [1]}),
        ("u:b:i", {"indptr": [0], "indices": []}),
        ("i:r:u", {"indptr": [0, 1, 2], "indices": [0, 1]}),
    ]
    assert plain(layer.original_edge_ids) == {"u:f:u": [0], "u:b:i": [], "i:r:u": [2, 1]}
    fused = sample(tensor([3, 1, 2]), tensor(fanouts))
    assert_same(fused, sample({"i": tensor([1, 0]), "u": tensor([1])}, tensor(fanouts)))
    empty = sample({"u": tensor([], dtype=torch.int64)}, tensor(fanouts))
    assert [csc.indptr.tolist() for csc in empty.sampled_csc.values()] == [[0]] * 3


def test_fanouts_go_by_type_id_whatever_the_order_of_the_maps():
    graph, seeds = small_typed_graph(), {"i": tensor([0]), "u": tensor([0])}
    expected = graph.sample_neighbors(seeds, tensor([0, -1, -1]))
    assert [len(csc.indices) for csc in expected.sampled_csc.values()] == [0, 2, 1]
    graph.node_type_to_id, graph.edge_type_to_id = {"i": 1, "u": 0}, {"i:r:u": 2, "u:f:u": 0, "u:b:i": 1}
    graph.node_type_offset = graph.node_type_offset.int()
    assert_same(graph.sample_neighbors(seeds, tensor([0, -1, -1])), expected)
    assert_same(graph.sample_neighbors(seeds, {"i:r:u": -1, "u:f:u": 0, ("u", "b", "i"): -1}), expected)


def test_one_fanout_is_a_budget_over_all_types():
    layer = small_typed_graph().sample_neighbors({"u": torch.zeros(200, dtype=torch.int64)}, tensor([1]))
    follows, reviews = (layer.sampled_csc[name].indptr.diff() for name in ("u:f:u", "i:r:u"))
    assert (follows + reviews).tolist() == [1] * 200 and 0 < follows.sum() < 200


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [None, torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_counts(method, dtype):
    eligible = [1, 2, 3, 4, 5] if dtype is None else [2, 4, 5]
    graph = star(5, w=tensor([0, 1, 0, 3, 2]).to(dtype))
    for fanout, replace in itertools.product([-1, 0, 2, 3, 8], [False, True]):
        layer = getattr(graph, method)(tensor([0, 1]), tensor([fanout]), replace, dtype and "w")
        count = len(eligible) if fanout < 0 else fanout if replace else min(fanout, len(eligible))
        assert layer.sampled_csc.indptr.tolist() == [0, count, count]
        assert set(sources(layer)) <= set(eligible) and (replace or len(set(sources(layer))) == count)
        assert (layer.original_edge_ids + 1).tolist() == sources(layer)


@pytest.mark.parametrize(("offsets", "ids"), [(torch.int32, torch.int64), (torch.int64, torch.int32)])
def test_dtypes_follow_the_graph_for_any_seeds(offsets, ids):
    graph = gb.fused_csc_sampling_graph(small_graph().csc_indptr.to(offsets), small_graph().indices.to(ids))
    for dtype in (torch.uint8, torch.int32, torch.int64):
        layer = graph.sample_neighbors(tensor([2], dtype=dtype), -1)
        edges = layer.sampled_csc
        assert (edges.indptr.dtype, edges.indices.dtype, layer.original_edge_ids.dtype) == (offsets, ids, offsets)
    graph.add_edge_attribute(gb.ORIGINAL_EDGE_ID, torch.arange(10, 16, dtype=torch.int16))
    assert_same(graph.sample_neighbors(tensor([2]), -1).original_edge_ids, tensor([13, 14], dtype=torch.int16))


def test_strided_seeds_are_read_by_value():
    assert sources(small_graph().sample_neighbors(tensor([[0, 1], [2, 3]])[:, 0], -1)) == [3, 1, 0, 4]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("arguments", "errors", "message"),
    [
        ((tensor([5]), 1), [RuntimeError, IndexError], "5"),
        ((tensor([-1]), 1), [RuntimeError, IndexError], "-1"),
        ((tensor([2**32]), 1), [RuntimeError], str(2**32)),
        (({"u": tensor([2])}, 1), [RuntimeError], "'u' node"),
        (({"x": tensor([0])}, 1), [KeyError], "no node type 'x'"),
        ((tensor([[0]]), 1), [AssertionError], "one dimension"),
        ((tensor([0.0]), 1), [AssertionError, TypeError], "integers"),
        ((tensor([0]), tensor([1, 1])), [AssertionError], "3 edge types"),
        ((tensor([0]), tensor([[1]])), [AssertionError], "one dimension"),
        ((tensor([0]), tensor([-2])), [AssertionError], "at least -1"),
        ((tensor([0]), 1, False, "missing"), [AssertionError, KeyError], "no edge attribute 'missing'"),
        ((tensor([0]), 1, False, "whole"), [AssertionError], "int64"),
        ((tensor([0]), 1, False, "negative"), [ValueError], "weight"),
        ((tensor([0]), 1, True, "nan"), [ValueError], "weight"),
    ],
)
def test_bad_arguments(method, arguments, errors, message):
    weights = {"whole": torch.arange(6), "negative": -torch.ones(6), "nan": torch.full((6,), torch.nan)}
    with pytest.raises(errors[0], match=message) as caught:
        getattr(small_typed_graph(edge_attributes=weights), method)(*arguments)
    assert isinstance(caught.value, errors[-1])


@pytest.mark.parametrize("method", METHODS)
def test_old_keywords_and_handles(method):
    sample = getattr(small_graph(), method)
    assert sources(sample(nodes=tensor([0]), fanouts=tensor([-1]), async_op=True).wait()) == [3, 1]
    with pytest.raises(TypeError, match="twice"):
        sample(tensor([0]), -1, nodes=tensor([0]))


@pytest.mark.parametrize("reseed", [gb.seed, torch.manual_seed])
def test_one_seed_governs_every_draw(reseed):
    graph, seeds = random_graph(), torch.arange(50)

    def draws(value):
        reseed(value)
        hops = [getattr(graph, method)(seeds, 2, replace) for method in METHODS for replace in (False, True)]
        return plain([*hops, graph.sample_negative_edges_uniform(None, seeds.view(-1, 2), 2)])

    try:
        first = draws(1)
        assert first == draws(1) and all(a != b for a, b in zip(first, draws(2)))
    finally:
        gb.seed(None)


def test_labor_seeds_in_both_positional_orders():
    graph, seeds = star(200), tensor([0, 0])

    def sample(*arguments, **options):
        return sources(graph.sample_layer_neighbors(seeds, tensor([5]), False, None, *arguments, **options))

    first, second = sample(random_seed=tensor([7])), sample(random_seed=tensor([8]))
    assert first[:5] == first[5:] and first != second
    assert sample(tensor([7])) == sample(False, tensor([7])) == sample(tensor([7, 8]), 0.0) == first
    assert sample(tensor([7, 8]), 1.0) == sample(True, tensor([7, 8]), 1.0) == second
    assert sample(tensor([7, 8]), seed2_contribution=1.0) == second
    assert len(sample(None, 0.0)) == 10
    with pytest.raises(ValueError, match="one or two"):
        sample(tensor([1, 2, 3]))
    with pytest.raises(ValueError, match="from 0 to 1"):
        sample(tensor([1, 2]), 1.5)


@pytest.fixture
def timed():
    graph = star(4, when=tensor([2, 3, 4, 5]), w=tensor([1.0, 1, 0, 1]))
    graph.add_node_attribute("born", tensor([0, 5, 4, 3, 2]))
    return graph


@pytest.mark.parametrize("method", ["temporal_sample_neighbors", "temporal_sample_layer_neighbors"])
def test_times_are_strictly_inside_the_window(timed, method):
    def sample(**options):
        return sources(getattr(timed, method)(tensor([0]), tensor([5]), tensor([-1]), **options))

    assert sample(edge_timestamp_attr_name="when") == [1, 2, 3]
    assert sample(node_timestamp_attr_name="born") == [2, 3, 4]
    assert sample(node_timestamp_attr_name="born", edge_timestamp_attr_name="when", probs_name="w") == [2]
    assert sample(edge_timestamp_attr_name="when", seeds_pre_time_window=tensor([3])) == [2, 3]
    with pytest.warns(gb.GBWarning, match="nothing is filtered"):
        assert sample() == [1, 2, 3, 4]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("tail", "options", "expected"),
    [
        (("w", "born", "when"), {}, [2]),
        (("w", None, "when"), {}, [1, 2]),
        (("w", "born"), {}, [2, 4]),
        (("w",), {"edge_timestamp_attr_name": "when"}, [1, 2]),
        ((None, "born", "when"), {}, [2, 3]),
        ((None, None, "when"), {}, [1, 2, 3]),
        ((None, "born"), {}, [2, 3, 4]),
        ((None, "born"), {"edge_timestamp_attr_name": "when"}, [2, 3]),
        ((None, "w", "born"), {}, [2, 4]),
        ((None, None, "born"), {}, [2, 3, 4]),
        ((None, None, None, "when"), {}, [1, 2, 3]),
        ((tensor([3]), "w", None, "when"), {}, [2]),
    ],
)
def test_temporal_arguments_in_both_positional_orders(timed, tail, options, expected):
    assert sources(timed.temporal_sample_neighbors(tensor([0]), tensor([5]), -1, False, *tail, **options)) == expected


def test_temporal_arguments_that_fit_both_orders_warn(timed):
    timed.add_edge_attribute("born", timed.edge_attribute("when"))
    with pytest.warns(gb.GBWarning, match="Use keywords"):
        assert sources(timed.temporal_sample_neighbors(tensor([0]), tensor([5]), -1, False, None, None, "born")) == [
            2,
            3,
            4,
        ]


def test_old_temporal_keywords(timed):
    layer = timed.temporal_sample_neighbors(
        nodes=tensor([0]),
        input_nodes_timestamp=tensor([5]),
        fanouts=tensor([-1]),
        input_nodes_pre_time_window=tensor([3]),
        edge_timestamp_attr_name="when",
    )
    assert sources(layer) == [2, 3]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seeds_timestamp": tensor([5], dtype=torch.float16)}, RuntimeError, "float16"),
        ({"seeds_timestamp": tensor([5, 5])}, ValueError, "needs a time"),
        ({"seeds_timestamp": None}, TypeError, "needs seeds_timestamp"),
        ({"seeds_pre_time_window": tensor([-1])}, ValueError, "negative"),
        ({"edge_timestamp_attr_name": "flag"}, RuntimeError, "int64"),
    ],
)
def test_bad_times(timed, options, error, message):
    timed.add_edge_attribute("flag", timed.edge_attribute("when") > 0)
    good = {"seeds": tensor([0]), "seeds_timestamp": tensor([5]), "fanouts": -1, "edge_timestamp_attr_name": "when"}
    with pytest.raises(error, match=message):
        timed.temporal_sample_neighbors(**good | options)


def test_temporal_sampling_of_all_edges_of_a_hub():
    graph = star(3000, when=torch.arange(3000).flip(0))
    layer = graph.temporal_sample_neighbors(tensor([0]), tensor([2500]), -1, edge_timestamp_attr_name="when")
    assert sources(layer) == list(range(501, 3001))


def test_negatives_answer_in_kind():
    graph, pairs = small_typed_graph(), tensor([[0, 2], [1, 0]], dtype=torch.int32)
    stacked = graph.sample_negative_edges_uniform("u:b:i", pairs, 50)
    assert (stacked.dtype, stacked[:2].tolist()) == (torch.int32, pairs.tolist())
    assert stacked[2:, 0].tolist() == [0] * 50 + [1] * 50 and set(stacked[2:, 1].tolist()) == {0, 1, 2}
    none, drawn = graph.sample_negative_edges_uniform("u:b:i", tuple(pairs.T), 50)
    assert (none, drawn.shape, set(drawn.tolist())) == (None, (100,), {0, 1, 2})
    assert graph.sample_negative_edges_uniform_2("u:b:i", pairs, 1).shape == (4, 2)
