import collections
import itertools

import pytest
import torch

import gbpipes as gb
from gbpipes.kernels.cpu.visits import most_visited
from tests.sampling.frequencies import assert_follows, only, source
from tests.support import plain, random_graph, small_graph, small_typed_graph

EDGES = [(0, 1, 1.0), (0, 2, 3.0), (1, 0, 2.0), (1, 2, 1.0), (1, 3, 1.0), (2, 0, 1.0), (2, 1, 0.0)]


def weighted_graph():
    sources, destinations, weights = zip(*EDGES)
    return gb.from_edges((sources, destinations), edge_attributes={"w": torch.tensor(weights)})


def walk_probabilities(length, weighted=False, stop_prob=0.0, direction="out"):
    edges = [(*edge[:2][:: 1 if direction == "out" else -1], edge[2] if weighted else 1) for edge in EDGES]
    walks = {(0,): 1.0}
    for step in range(length):
        longer = collections.defaultdict(float)
        for walk, probability in walks.items():
            onward = {to: weight for at, to, weight in edges if at == walk[-1] and weight}
            going = (1 - stop_prob if step else 1) * bool(onward)
            longer[(*walk, -1)] += probability * (1 - going)
            for node, weight in onward.items():
                longer[(*walk, node)] += probability * going * weight / sum(onward.values())
        walks = longer
    return walks


@pytest.mark.parametrize("direction", ["in", "out"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("stop_prob", [0.0, 0.3])
def test_every_walk_has_its_probability(direction, weighted, stop_prob):
    options = {"direction": direction, "stop_prob": stop_prob}
    pipe = source([0] * 100).sample_random_walk(
        weighted_graph(), 4, 200, prob_name="w" if weighted else None, **options
    )
    assert_follows(map(tuple, only(pipe).walks.view(-1, 5).tolist()), walk_probabilities(4, weighted, **options))


def test_a_metapath_repeats_and_gives_ids_within_each_type():
    graph = gb.from_edges({"u:b:i": ([0, 1], [2, 0]), "i:r:u": ([2], [1]), "u:f:u": ([0], [0])})
    paths = [["u:b:i", ("i", "r", "u")], ["i:r:u", "u:b:i"]]
    batch = only(source({"u": [0], "i": [2]}).sample_random_walk(graph, 5, metapath=paths))
    assert plain(batch.walks) == {"u": [[[0, 2, 1, 0, -1, -1]]], "i": [[[2, 1, 0, -1, -1, -1]]]}


def test_padded_walks_hold_no_node():
    *_, last = source([0, 1, 2, 4, 0], batch_size=3).sample_random_walk(small_graph(), 2).pad_to_fixed_size()
    assert last.walks.shape == (3, 1, 3) and last.walks[2].tolist() == [[-1, -1, -1]]


@pytest.mark.parametrize(
    ("metapath", "message"),
    [
        (None, "needs a metapath"),
        (["u:b:i", "u:f:u"], "arrives at 'i'"),
        (["u:b:i"], "must end where it starts"),
        (["u:x:u"], "no edge type"),
        ([["u:f:u"], ["u:b:i", "i:r:u"]], "Two metapaths"),
        (["i:r:u", "u:b:i"], "No metapath starts"),
    ],
)
def test_a_metapath_that_cannot_be_walked_is_refused(metapath, message):
    with pytest.raises(ValueError, match=message):
        only(source({"u": [0]}).sample_random_walk(small_typed_graph(), 3, metapath=metapath))


@pytest.mark.parametrize("fanout", [-1, 0, 1, 4, 500])
@pytest.mark.parametrize(("width", "nodes"), [(1, 3), (20, 6), (64, 200), (300, 40)])
def test_counting_visits_agrees_with_a_counter(fanout, width, nodes):
    visits = torch.randint(-1, nodes, (30, width), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    starts = torch.arange(30, dtype=torch.int32) % nodes
    indptr, found, counts = plain(most_visited(visits, starts, fanout))
    for row, start, span in zip(visits.tolist(), starts.tolist(), itertools.pairwise(indptr), strict=True):
        counter = collections.Counter(node for node in row if node not in (-1, start))
        assert list(zip(found, counts))[slice(*span)] == counter.most_common(None if fanout < 0 else fanout)


def test_neighbours_and_their_counts_have_the_probabilities_of_the_walks():
    expected = collections.defaultdict(float)
    for (first, p), (second, q) in itertools.product(walk_probabilities(2, True, 0.5).items(), repeat=2):
        expected[tuple(collections.Counter(n for n in first + second if n > 0).most_common(2))] += p * q
    pipe = source([0] * 8000).sample_random_walk_neighbor(weighted_graph(), [2], 2, 2, prob_name="w", stop_prob=0.5)
    (layer,) = only(pipe).sampled_subgraphs
    pairs = list(zip(layer.original_row_node_ids[layer.sampled_csc.indices].tolist(), layer.visit_counts.tolist()))
    assert_follows((tuple(pairs[a:b]) for a, b in itertools.pairwise(layer.sampled_csc.indptr.tolist())), expected)


def test_items_find_the_items_of_their_users():
    graph = gb.from_edges({"user:buys:item": ([0, 0, 1, 1], [0, 1, 2, 3])}, undirected=True)
    path = ["item:rev_buys:user", "user:buys:item"]
    (layer,) = only(source({"item": [0, 3]}).sample_random_walk_neighbor(graph, [5], metapath=path)).sampled_subgraphs
    assert plain(layer.original_row_node_ids) == {"item": [0, 3, 1, 2], "user": []}
    assert plain(layer.sampled_csc) == {"item:visits:item": {"indptr": [0, 1, 2], "indices": [2, 3]}}


def test_visit_counts_are_padded_with_the_edges():
    pipe = source(torch.arange(50), batch_size=16).sample_random_walk_neighbor(random_graph(), [3, 3])
    batches = list(pipe.pad_to_fixed_size())
    for i in (0, 1):
        layers = [batch.sampled_subgraphs[i] for batch in batches]
        assert len({layer.visit_counts.shape for layer in layers}) == 1
        assert all(torch.equal(layer.visit_counts > 0, layer.edges_mask) for layer in layers)
    with pytest.raises(ValueError, match="worst_case"):
        pipe.pad_to_fixed_size("worst_case")


def test_seed_links_are_excluded_before_walking_and_never_after():
    graph = gb.from_edges(([0, 1], [1, 2]), undirected=True)
    pipe = source([[0, 1]]).sample_random_walk_neighbor(
        graph, [-1], exclude_seed_edges=True, include_reverse_edges=True
    )
    assert plain(only(pipe).sampled_subgraphs[0].sampled_csc) == {"indptr": [0, 0, 1], "indices": [2]}
    with pytest.raises(ValueError, match="exclude_seed_edges=True"):
        only(source([[0, 1]]).sample_random_walk_neighbor(graph, [-1]).exclude_seed_edges())
