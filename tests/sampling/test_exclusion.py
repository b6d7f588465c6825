import functools

import pytest
import torch
from torch import tensor

import gbpipes as gb
from gbpipes.core.types import ends_of, to_typed
from tests.support import assert_same, plain, random_graph, random_typed_graph, small_graph, small_typed_graph

REVERSES = {"u:b:i": "i:r:u", "u:f:u": "u:f:u"}


def edges_of(layer):
    """(type, source, destination, ID) in node IDs and stored order."""
    rows, columns, found = to_typed(layer.original_row_node_ids), to_typed(layer.original_column_node_ids), []
    for name, csc in to_typed(layer.sampled_csc).items():
        source, destination = ends_of(name)
        ends = rows[source][csc.indices], gb.expand_indptr(csc.indptr, node_ids=columns[destination])
        found += [(name, *edge) for edge in zip(*plain([*ends, to_typed(layer.original_edge_ids)[name]]))]
    return found


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("deduplicate", [False, True])
def test_exactly_the_listed_edges_go_from_every_layer(typed, reverse, deduplicate):
    graph = random_typed_graph(8, 8, 60) if typed else random_graph(8, 100)
    pairs = torch.randint(8, (12, 2), generator=torch.Generator().manual_seed(0))
    seeds = {"u:b:i": pairs, "u:f:u": pairs} if typed else pairs
    (batch,) = gb.pipe([gb.MiniBatch(seeds=seeds)]).sample_neighbor(graph, [-1, -1], deduplicate=deduplicate)
    banned = {(name, s, d) for name in to_typed(seeds) for s, d in pairs.tolist()}
    banned |= {(REVERSES.get(name), d, s) for name, s, d in banned if reverse}
    (after,) = gb.pipe([batch]).exclude_seed_edges(reverse, REVERSES if typed and reverse else None)
    for whole, rest in zip(batch.sampled_subgraphs, after.sampled_subgraphs, strict=True):
        assert edges_of(rest) == [edge for edge in edges_of(whole) if edge[:3] not in banned] != edges_of(whole)
        assert_same(rest.original_row_node_ids, whole.original_row_node_ids)
        assert_same(rest.original_column_node_ids, whole.original_column_node_ids)


@pytest.mark.parametrize("spell", [lambda pairs: pairs, lambda pairs: tuple(pairs.T)])
def test_a_layer_without_node_ids_holds_them_itself(spell):
    layer = gb.SampledSubgraphImpl(
        gb.CSCFormatBase(tensor([0, 2, 3]), tensor([1, 1, 0])), None, None, tensor([5.0, 6, 7])
    )
    rest = layer.exclude_edges(spell(tensor([[1, 0], [9, 9]])))
    assert type(rest) is gb.SampledSubgraphImpl and len(layer.sampled_csc.indices) == 3
    assert plain(rest) == {"sampled_csc": {"indptr": [0, 0, 1], "indices": [0]}, "original_edge_ids": [7]}
    assert_same(layer.exclude_edges(spell(tensor([[1, 0]])), False, True).wait(), rest)


def test_large_ids_are_compared_in_full():
    layer = gb.SampledSubgraphImpl(gb.CSCFormatBase(tensor([0, 1]), tensor([0])), tensor([0]), tensor([1]))
    for pair in ([0, 2**32], [2**32 + 1, 0], [1, 2**32]):
        assert layer.exclude_edges(tensor([pair])).sampled_csc.indices.tolist() == [0]


def test_a_users_layer_class_is_kept():
    class Layer(gb.SampledSubgraph):
        def __init__(self, *parts):
            self.parts = parts

        sampled_csc = property(lambda self: self.parts[0])
        original_edge_ids = property(lambda self: self.parts[3])

    rest = Layer(gb.CSCFormatBase(tensor([0, 2]), tensor([3, 4])), None, None, tensor([8, 9])).exclude_edges(
        tensor([[3, 0]])
    )
    assert type(rest) is Layer and plain([rest.sampled_csc.indices, rest.original_edge_ids]) == [[4], [9]]


def test_negatives_are_excluded_only_in_the_final_dialect():
    old = gb.MiniBatch(node_pairs=(tensor([0]), tensor([2])), negative_dsts=tensor([[1]]), negative_srcs=tensor([[4]]))
    graph = small_graph(edge_attributes={gb.ORIGINAL_EDGE_ID: torch.arange(6)})
    pipe = gb.pipe([old, gb.MiniBatch(seeds=old.seeds)]).sample_neighbor(graph, [-1]).transform(gb.exclude_seed_edges)
    kept = [{edge[1:3] for edge in edges_of(batch.sampled_subgraphs[0])} for batch in pipe]
    assert kept[0] - kept[1] == {(4, 1)} and (0, 2) not in kept[0] | kept[1]


def test_features_go_with_their_edges():
    store = gb.BasicFeatureStore({("edge", None, "id"): torch.arange(6)})
    pipe = gb.pipe([gb.MiniBatch(seeds=tensor([[0, 2]]))]).sample_neighbor(small_graph(), [-1])
    (batch,) = pipe.fetch_feature(store, None, ["id"])
    assert gb.exclude_seed_edges(batch) is batch
    assert batch.edge_features[0]["id"].tolist() == batch.edge_ids(0).tolist() == [0, 1, 4]


@pytest.mark.parametrize("typed", [False, True])
def test_seed_links_go_from_layers_of_out_edges(typed):
    edges = ([0, 0, 1], [1, 2, 0])
    graph = gb.from_edges({"a:r:a": edges} if typed else edges)
    seeds = {"a:r:a": tensor([[0, 1]])} if typed else tensor([[0, 1]])
    pipe = gb.pipe([gb.MiniBatch(seeds=seeds)]).sample_neighbor(graph, [-1], direction="out")
    both = pipe.exclude_seed_edges(True, {"a:r:a": "a:r:a"} if typed else None)
    kept = [[edge[3] for edge in edges_of(batch.sampled_subgraphs[0])] for batch in (*pipe.exclude_seed_edges(), *both)]
    assert kept == [[1, 2], [1]]


def test_reverse_edges_answer_in_kind():
    pairs = tensor([[0, 1], [2, 3]])
    assert (
        gb.add_reverse_edges(pairs).tolist()
        == gb.add_reverse_edges_2(pairs).tolist()
        == [[0, 1], [2, 3], [1, 0], [3, 2]]
    )
    both = gb.add_reverse_edges(tuple(pairs.T))
    assert isinstance(both, tuple) and plain(both) == [[0, 2, 1, 3], [1, 3, 0, 2]]
    with pytest.raises(AssertionError, match=r"\(N, 2\)"):
        gb.add_reverse_edges(tensor([[0, 1, 2]]))


def test_the_mapping_of_reverses_goes_one_way():
    edges = {"a:r:b": tensor([[0, 1]]), "b:s:a": tensor([[2, 3]]), "a:t:a": tensor([[4, 5]])}
    before = plain(edges)
    both = gb.add_reverse_edges(edges, {"a:r:b": "b:s:a", "a:t:a": "a:new:a", "a:absent:b": "b:s:a"})
    assert plain(both) == {**before, "b:s:a": [[2, 3], [1, 0]], "a:new:a": [[5, 4]]}
    assert plain(edges) == before
    with pytest.raises(TypeError, match="need reverse_etypes_mapping"):
        gb.add_reverse_edges(edges)


def test_mistakes_that_would_leave_the_links_in_are_refused():
    source = gb.pipe([gb.MiniBatch(seeds={"u:b:i": tensor([[0, 0]])})])
    pipe = source.sample_neighbor(small_typed_graph(), [-1])
    exclude = functools.partial(pipe.exclude_seed_edges, True)
    for wrong, message in [
        (source.exclude_seed_edges(), "after the subgraph sampler"),
        (pipe.pad_to_fixed_size().exclude_seed_edges(), "padded"),
        (pipe.exclude_seed_edges(False, REVERSES), "include_reverse_edges=True"),
        (exclude({"u:b:i": "i:typo:u"}), "i:typo:u"),
        (exclude({"u:b:i": "u:f:u"}), "do not match"),
    ]:
        with pytest.raises(ValueError, match=message):
            list(wrong)
    with pytest.raises(AssertionError, match="both be typed"):
        next(iter(pipe)).sampled_subgraphs[0].exclude_edges(tensor([[0, 0]]))


def test_an_edge_in_no_column_joins_none():
    csc = gb.CSCFormatBase(torch.tensor([1, 2, 3]), torch.tensor([0, 1, 2]))
    layer = gb.SampledSubgraphImpl(csc, torch.tensor([1, 2]), torch.tensor([0, 1, 2]))
    assert layer.exclude_edges(torch.tensor([[2, 2]])).sampled_csc.indptr.tolist() == [1, 2, 2]
