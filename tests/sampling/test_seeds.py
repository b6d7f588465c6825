"""From a batch's seeds, in either dialect, to its layers."""

import pytest
import torch
from torch import tensor

import gbpipes as gb
from tests.support import assert_same, plain, small_graph, small_typed_graph

PAIRS = tensor([[3, 0], [4, 2], [0, 2]])
STAGES = [gb.NeighborSampler, gb.LayerNeighborSampler]


def sample(graph, fanouts, stage=gb.NeighborSampler, timestamp=None, options=(), **fields):
    batch = gb.MiniBatch(**fields)
    batch.timestamp = timestamp
    (batch,) = stage([batch], graph, fanouts, **dict(options))
    return batch


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["seeds", "seed_nodes"])
def test_layers_run_from_the_outermost_hop_to_the_seeds(stage, name):
    batch = sample(small_graph(), [-1, tensor([-1])], stage, **{name: tensor([2, 0])})
    outer, inner = batch.sampled_subgraphs
    assert plain([inner.original_column_node_ids, inner.original_row_node_ids]) == [[2, 0], [2, 0, 4, 3, 1]]
    assert plain(inner.sampled_csc) == {"indptr": [0, 2, 4], "indices": [1, 2, 3, 4]}
    assert plain([outer.original_column_node_ids, outer.original_row_node_ids]) == [[2, 0, 4, 3, 1]] * 2
    assert plain(outer.sampled_csc) == {"indptr": [0, 2, 4, 5, 5, 6], "indices": [1, 2, 3, 4, 0, 2]}
    assert batch.input_nodes.tolist() == [2, 0, 4, 3, 1] and batch.compacted_seeds is None
    assert plain(inner.original_edge_ids) == ([3, 4, 0, 1] if name == "seeds" else None)


def test_the_last_fanout_applies_to_the_seeds():
    for fanouts in ([0, -1], tensor([0, -1])):
        layers = sample(small_graph(), fanouts, seeds=tensor([2])).sampled_subgraphs
        assert [len(layer.sampled_csc.indices) for layer in layers] == [0, 2]
    batch = sample(small_graph(), [], seeds=tensor([2, 0]))
    assert (batch.sampled_subgraphs, batch.input_nodes.tolist()) == ([], [2, 0])


@pytest.mark.parametrize(("name", "copy"), [("seeds", 0), ("seed_nodes", 1)])
def test_repeated_seeds_stay(name, copy):
    (layer,) = sample(small_graph(), [-1], **{name: tensor([0, 0, 2])}).sampled_subgraphs
    assert layer.original_row_node_ids.tolist() == [0, 0, 2, 3, 1, 4]
    assert layer.sampled_csc.indices.tolist() == [3, 4, 3, 4, copy, 5]


def test_without_deduplication_only_the_ends_of_links_are_merged():
    options = {"deduplicate": False}
    for seeds in (tensor([2, 0]), tensor([[2, 0], [0, 2]])):
        (layer,) = sample(small_graph(), [-1], options=options, seeds=seeds).sampled_subgraphs
        assert plain([layer.original_row_node_ids, layer.sampled_csc.indices]) == [[2, 0, 0, 4, 3, 1], [2, 3, 4, 5]]


def test_the_name_of_the_pairs_decides_their_order():
    old = sample(small_graph(), [], node_pairs=tuple(PAIRS.T))
    assert plain([old.input_nodes, old.compacted_node_pairs]) == [[3, 4, 0, 2], [[0, 1, 2], [2, 3, 3]]]
    assert old.compacted_negative_srcs is None and old.compacted_negative_dsts is None
    for seeds in (PAIRS, PAIRS.T.contiguous().T):
        final = sample(small_graph(), [], seeds=seeds)
        assert plain([final.input_nodes, final.compacted_seeds]) == [[3, 0, 4, 2], [[0, 1], [2, 3], [1, 3]]]


def test_old_negatives_are_scanned_last():
    negatives = {"negative_srcs": tensor([[4, 1]]), "negative_dsts": tensor([[2, 4]])}
    batch = sample(small_graph(), [], node_pairs=(tensor([3]), tensor([0])), **negatives)
    assert batch.input_nodes.tolist() == [3, 0, 4, 1, 2]
    assert plain([batch.compacted_negative_srcs, batch.compacted_negative_dsts]) == [[[2, 3]], [[4, 2]]]


def test_typed_links_are_scanned_key_by_key_and_column_by_column():
    seeds = {"i:r:u": tensor([[2, 1]]), "u:f:u": tensor([[1, 0], [0, 0]]), "u:i:i": tensor([[1, 0, 2]])}
    batch = sample(small_typed_graph(), [], seeds=seeds)
    assert plain(batch.input_nodes) == {"u": [1, 0], "i": [2, 0]}
    assert plain(batch.compacted_seeds) == {"i:r:u": [[0, 0]], "u:f:u": [[0, 1], [1, 1]], "u:i:i": [[0, 1, 0]]}


def test_a_typed_negative_side_with_a_gap_is_ignored():
    pairs = {name: (tensor([0]), tensor([0])) for name in ("u:b:i", "u:f:u")}
    sources, destinations = {"u:b:i": tensor([[1]]), "u:f:u": None}, {"u:b:i": tensor([[2]]), "u:f:u": tensor([[0]])}
    batch = sample(small_typed_graph(), [], node_pairs=pairs, negative_srcs=sources, negative_dsts=destinations)
    assert plain(batch.input_nodes) == {"u": [0], "i": [0, 2]} and batch.compacted_negative_srcs is None


def test_layers_have_every_type_but_the_seeds_do_not():
    batch = sample(small_typed_graph(), [-1], seeds={"i": tensor([0])})
    (layer,) = batch.sampled_subgraphs
    assert plain([batch.seeds, layer.original_column_node_ids]) == [{"i": [0]}, {"u": [], "i": [0]}]
    assert plain(layer.original_row_node_ids) == plain(batch.input_nodes) == {"u": [0, 1], "i": [0]}
    assert [csc.indptr.tolist() for csc in layer.sampled_csc.values()] == [[0], [0, 2], [0]]
    (whole,) = gb.InSubgraphSampler([gb.MiniBatch(seeds=batch.seeds)], small_typed_graph())
    assert plain(whole.sampled_subgraphs[0].original_column_node_ids) == {"i": [0]}
    assert_same(whole.sampled_subgraphs[0].sampled_csc, layer.sampled_csc)
    empty = sample(small_typed_graph(), [1, 1], seeds={"i": tensor([], dtype=torch.int64)})
    assert plain(empty.input_nodes) == {"u": [], "i": []}


def test_a_type_that_is_never_a_source_keeps_its_seeds():
    batch = sample(gb.from_edges({"a:r:b": ([1, 2], [0, 1])}), [-1, -1], seeds={"b": tensor([1])})
    assert plain(batch.input_nodes) == {"a": [2], "b": [1]}
    assert [layer.sampled_csc["a:r:b"].indices.tolist() for layer in batch.sampled_subgraphs] == [[0], [0]]


def test_seeds_keep_their_dtype_on_a_narrower_graph():
    batch = sample(gb.from_edges(PAIRS.T), [-1], seeds=PAIRS)
    assert batch.seeds is PAIRS and batch.compacted_seeds.dtype == torch.int64
    assert batch.input_nodes[batch.compacted_seeds].tolist() == PAIRS.tolist()


class ShowTimes(gb.SubgraphSampler):
    def sample_subgraphs(self, seeds, seeds_timestamp):
        return (seeds, seeds_timestamp), []


@pytest.mark.parametrize(
    ("fields", "nodes", "times"),
    [
        ({"seeds": PAIRS[:2]}, [3, 0, 4, 2], [10, 10, 20, 20]),
        ({"node_pairs": tuple(PAIRS[:2].T)}, [3, 4, 0, 2], [10, 20, 10, 20]),
        (
            {"node_pairs": tuple(PAIRS[:2].T), "negative_dsts": PAIRS[1:]},
            [3, 4, 0, 2, 4, 2, 0, 2],
            [10, 20, 10, 20, 10, 10, 20, 20],
        ),
        ({"seeds": PAIRS.repeat(2, 1)}, PAIRS.flatten().tolist() * 2, [10, 10, 20, 20] + [10] * 4 + [20] * 4),
    ],
)
def test_each_end_of_a_timed_link_is_a_node_with_its_links_time(fields, nodes, times):
    batch = gb.MiniBatch(**fields)
    batch.timestamp = tensor([10, 20])
    (batch,) = ShowTimes([batch])
    assert plain(batch.input_nodes) == [nodes, times]
    assert torch.equal(batch.input_nodes[0][batch.compacted_seeds], batch.seeds)


@pytest.mark.parametrize("stage", [gb.TemporalNeighborSampler, gb.TemporalLayerNeighborSampler])
def test_rows_inherit_their_seeds_time_and_are_never_merged(stage):
    graph = gb.from_edges(([1, 2, 3], [0, 1, 1]), edge_attributes={"when": tensor([1, 5, 8])})
    options = {"edge_timestamp_attr_name": "when"}
    batch = sample(graph, [-1, -1], stage, tensor([8, 9, 1]), options, seeds=tensor([0, 0, 0]))
    assert batch.input_nodes.tolist() == [0, 0, 0, 1, 1, 1, 1, 2, 2, 3]
    assert batch.sampled_subgraphs[0].sampled_csc.indptr.tolist() == [0, 1, 2, 2, 3, 5]
    with pytest.raises(AssertionError, match="'timestamp'"):
        sample(graph, [-1], stage, None, options, seeds=tensor([0]))
    with pytest.raises(RuntimeError, match="bool"):
        sample(graph, [-1], stage, tensor([True]), options, seeds=tensor([0]))


@pytest.mark.parametrize(
    ("graph", "seeds", "message"),
    [
        (small_graph, None, "no seeds"),
        (small_graph, {"u": tensor([0])}, "no types"),
        (small_graph, torch.zeros(1, 1, 2, dtype=torch.int64), r"shape \(N,\)"),
        (small_typed_graph, tensor([0]), "is_homogeneous=True"),
        (small_typed_graph, {"u:b:i": tensor([[2, 0]])}, "'u' node"),
        (small_typed_graph, {"u": tensor([0]), "u:b:i": tensor([[0, 0]])}, "mix them"),
    ],
)
def test_bad_seeds(graph, seeds, message):
    with pytest.raises(ValueError, match=message):
        sample(graph(), [1], seeds=seeds)


def test_the_old_way_to_choose_labor_and_arguments_without_effect():
    graph, source = gb.from_edges((range(50), [0] * 50)), gb.ItemSampler(gb.ItemSet(1, names="seeds"), 1, seed=0)

    def first_epoch(stage, *arguments, **options):
        return list(stage(gb.ItemSampler(gb.ItemSet(1, names="seeds"), 1, seed=0), graph, [3], *arguments, **options))

    labor = first_epoch(gb.LayerNeighborSampler)
    assert_same(first_epoch(gb.NeighborSampler, sampler=graph.sample_layer_neighbors), labor)
    assert_same(first_epoch(gb.NeighborSampler, False, None, True, graph.sample_layer_neighbors), labor)
    assert_same(
        first_epoch(gb.NeighborSampler, False, None, True, True, 9, 2, False, True), first_epoch(gb.NeighborSampler)
    )
    with pytest.raises(NotImplementedError, match="Cooperative"):
        source.sample_layer_neighbor(graph, [3], cooperative=True)
    state = torch.get_rng_state()
    source.sample_layer_neighbor(graph, [3], batch_dependency=4)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_mask_as_seeds_is_told_how_to_become_ids():
    with pytest.raises(TypeError, match="nonzero"):
        gb.from_edges(([0], [1])).in_subgraph(torch.tensor([True, False]))
