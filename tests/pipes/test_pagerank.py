"""Neighbours by personalised PageRank, against a dense solve."""

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.sampling.frequencies import only, source
from tests.sampling.plain_reference import ends, lists, typed
from tests.support import assert_same, random_graph, random_typed_graph

NODES = 40
EDGES = torch.from_numpy(np.random.default_rng(0).integers(NODES - 2, size=(2, 90)))
WEIGHTS = torch.from_numpy(np.random.default_rng(1).integers(4, size=90)).float()


def exact(edges, weights, count, alpha):
    """Entry (s, v) is the probability that a walk from s stops at v."""
    steps = np.zeros((count, count))
    np.add.at(steps, tuple(edges.numpy()), weights.numpy())
    steps /= np.maximum(steps.sum(1, keepdims=True), 1e-300)
    return alpha * np.linalg.inv(np.eye(count) - (1 - alpha) * steps)


def columns_of(layer, firsts=None):
    """By each column's fused ID, its neighbours' fused IDs and scores."""
    firsts, found = firsts or {None: 0}, {}
    rows, columns = lists(layer.original_row_node_ids), lists(layer.original_column_node_ids)
    for name, csc in typed(layer.sampled_csc).items():
        source_type, own = ends(name)
        for row, column, score in zip(csc.indices, gb.expand_indptr(csc.indptr), lists(layer.scores)[name]):
            found.setdefault(firsts[own] + columns[own][column], []).append(
                (firsts[source_type] + rows[source_type][row], score)
            )
    return found


def assert_top(found, expected, starts, fanout):
    for start in starts:
        best = np.sort(np.delete(expected[start], start))[::-1]
        scores = sorted((score for _, score in found.get(start, ())), reverse=True)
        assert scores == pytest.approx(best[best > 1e-12][:fanout].tolist(), abs=1e-6)
        assert all(
            node != start and score == pytest.approx(expected[start, node], abs=1e-6)
            for node, score in found.get(start, ())
        )


@pytest.mark.parametrize("direction", ["out", "in"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("alpha", [0.15, 0.6])
def test_each_layer_has_the_top_nodes_and_their_scores_best_first(direction, weighted, alpha):
    graph = gb.from_edges(EDGES if direction == "out" else EDGES.flip(0), NODES, edge_attributes={"w": WEIGHTS})
    options = {"direction": direction, "prob_name": "w" if weighted else None}
    batch = only(source([0, 5, 39]).sample_ppr_neighbor(graph, [3, 6], alpha, 1e-10, **options))
    expected = exact(EDGES, WEIGHTS if weighted else torch.ones(90), NODES, alpha)
    for layer, fanout in zip(batch.sampled_subgraphs, [3, 6]):
        found = columns_of(layer)
        assert_top(found, expected, layer.original_column_node_ids.tolist(), fanout)
        assert all(own == sorted(own, key=lambda pair: -pair[1]) for own in found.values())


def test_scores_are_within_eps_times_the_degree_below_the_exact_ones():
    edges = EDGES[:, EDGES[0] != EDGES[1]]
    both, eps = torch.cat([edges, edges.flip(0)], 1), 2e-3
    (layer,) = only(
        source(range(NODES)).sample_ppr_neighbor(gb.from_edges(both, NODES), [-1], eps=eps)
    ).sampled_subgraphs
    missing = exact(both, torch.ones(both.shape[1]), NODES, 0.15)
    for start, own in columns_of(layer).items():
        for node, score in own:
            missing[start, node] -= score
    np.fill_diagonal(missing, 0)
    assert (missing > -1e-6).all() and (missing <= eps * both[1].bincount(minlength=NODES).numpy() + 1e-6).all()
    assert missing.max() > 1e-4


def test_a_hub_has_neighbours_however_coarse_eps_is():
    star = gb.from_edges(([0] * 50, range(1, 51)), undirected=True)
    assert only(source([0]).sample_ppr_neighbor(star, [3], eps=0.5)).input_nodes.tolist() == [0, 1, 2, 3]


def test_types_share_the_fanout():
    graph = random_typed_graph(12, 9, 25)
    edges = torch.stack([graph.indices, gb.expand_indptr(graph.csc_indptr)]).long()
    (layer,) = only(source({"u": [0, 3], "i": [2]}).sample_ppr_neighbor(graph, [5], eps=1e-10)).sampled_subgraphs
    assert list(layer.sampled_csc) == ["i:ppr:i", "u:ppr:i", "i:ppr:u", "u:ppr:u"]
    assert_top(columns_of(layer, {"i": 0, "u": 9}), exact(edges, torch.ones(75), 21, 0.15), [9, 12, 2], 5)


def test_walks_can_be_kept_off_the_seed_links_but_not_afterwards():
    graph, link = gb.from_edges(EDGES, NODES), EDGES[:, :1]
    (layer,) = only(
        source(link.T).sample_ppr_neighbor(graph, [4], eps=1e-10, exclude_seed_edges=True)
    ).sampled_subgraphs
    assert_top(columns_of(layer), exact(EDGES, (link != EDGES).any(0).float(), NODES, 0.15), link[:, 0].tolist(), 4)
    with pytest.raises(ValueError, match="walks"):
        list(source(link.T).sample_ppr_neighbor(graph, [4]).exclude_seed_edges())


@pytest.mark.parametrize("sizes", ["auto", "worst_case"])
@pytest.mark.parametrize("is_typed", [False, True])
def test_it_pads_resumes_and_repeats(sizes, is_typed):
    def pipe(alpha=0.2):
        seeds, graph = ({"u": range(12)}, random_typed_graph()) if is_typed else (range(12), random_graph())
        return source(seeds, batch_size=5).sample_ppr_neighbor(graph, [2, 3], alpha, 1e-2)

    loader, resumed = gb.DataLoader(pipe().pad_to_fixed_size(sizes), 2), pipe().pad_to_fixed_size(sizes)
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert_same([batch.unpad() for batch in (first, *resumed)], list(pipe()))
    for layer in first.sampled_subgraphs:
        assert {key: [score > 0 for score in own] for key, own in lists(layer.scores).items()} == lists(
            layer.edges_mask
        )
    with pytest.raises(ValueError, match="alpha"):
        pipe(0.3).pad_to_fixed_size(sizes).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("bad", [{"alpha": 0}, {"alpha": 1}, {"eps": 0}, {"eps": float("nan")}, {"eps": "1"}])
def test_a_bad_parameter_is_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        source([0]).sample_ppr_neighbor(random_graph(), [2], **bad)
