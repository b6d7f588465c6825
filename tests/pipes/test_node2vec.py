"""node2vec's walks against the exact probability of every path."""

import collections

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.kernels.cpu import node2vec
from tests.sampling.frequencies import assert_follows, only, source
from tests.support import assert_same, random_graph

# Directed, with a loop, parallel edges, an edge of weight 0 and a dead end.
EDGES = [(0, 1), (0, 2), (1, 0), (1, 0), (1, 2), (1, 3), (1, 1), (2, 0), (2, 3), (2, 1), (3, 1), (3, 4), (3, 0), (0, 3)]
WEIGHTS = [1, 2, 1, 3, 0.5, 2, 1, 1, 4, 1, 1, 1, 2, 0]


def path_probabilities(steps, all_edges, start, p, q):
    """``steps`` has each step's edges as (from, to, weight)."""
    paths = {(start,): 1.0}
    for edges in steps:
        longer = collections.defaultdict(float)
        for path, probability in paths.items():
            onward = [(end, weight) for begin, end, weight in edges if begin == path[-1]]
            if len(path) > 1:
                bias = {
                    end: 1 / p if end == path[-2] else 1 if (path[-2], end) in all_edges else 1 / q for end, _ in onward
                }
                onward = [(end, weight * bias[end]) for end, weight in onward]
            total = sum(weight for _, weight in onward)
            for end, weight in onward if total else [(-1, 1)]:
                longer[(*path, end)] += probability * weight / (total or 1)
        paths = {path: probability for path, probability in longer.items() if probability}
    return paths


@pytest.mark.parametrize("direction", ["out", "in"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("p", "q"), [(0.25, 4), (4, 0.25), (1e-3, 1), (1, 50), (2, 3)])
def test_paths_have_their_exact_probabilities(p, q, weighted, direction):
    ends = torch.tensor(EDGES).T
    graph = gb.from_edges(ends if direction == "out" else ends.flip(0), edge_attributes={"w": torch.tensor(WEIGHTS)})
    options = {"p": p, "q": q, "direction": direction, "prob_name": "w" if weighted else None}
    walks = only(source([0]).sample_random_walk(graph, 3, 20_000, **options)).walks[0]
    edges = [(*edge, weight if weighted else 1) for edge, weight in zip(EDGES, WEIGHTS)]
    assert_follows(map(tuple, walks.tolist()), path_probabilities([edges] * 3, set(EDGES), 0, p, q))


@pytest.mark.parametrize("direction", ["out", "in"])
def test_a_typed_walk_returns_by_its_own_type_and_is_near_by_any(direction):
    named = {
        "a:to:b": [(0, 0), (0, 1), (1, 0), (2, 1), (1, 1)],
        "b:back:a": [(0, 0), (0, 1), (0, 2), (1, 0), (1, 0), (1, 1)],
        "b:other:a": [(0, 0), (0, 0)],
        "a:knows:a": [(0, 1)],
    }

    def given(name):
        return name if direction == "out" else ":".join(name.split(":")[::-1])

    ends = {given(name): torch.tensor(edges).T for name, edges in named.items()}
    graph = gb.from_edges({name: pairs if direction == "out" else pairs.flip(0) for name, pairs in ends.items()})
    options = {"metapath": [given("a:to:b"), given("b:back:a")], "direction": direction}
    walks = only(source({"a": [0]}).sample_random_walk(graph, 3, 20_000, p=0.2, q=3, **options)).walks["a"][0]
    edges = {name: [((name[0], u), (name[-1], v), 1) for u, v in listed] for name, listed in named.items()}
    steps, pairs = [edges["a:to:b"], edges["b:back:a"], edges["a:to:b"]], {e[:2] for own in edges.values() for e in own}
    expected = path_probabilities(steps, pairs, ("a", 0), 0.2, 3)
    assert_follows(map(tuple, walks.tolist()), {tuple(node for _, node in path): n for path, n in expected.items()})


def test_an_unweighted_step_reads_few_of_a_hubs_edges():
    """One edge of two million is bad, so a step that read them all would be refused."""
    degree = 2_000_000
    indices = torch.ones(degree, dtype=torch.int32)
    indices[degree // 2] = 7
    lookup = node2vec.SortedGraph(np.zeros(4, np.int32), np.zeros(0, np.int32), np.zeros(0, np.uint8), False)
    ranges, zeros = np.array([[0] * 500, [degree] * 500]), np.zeros(500, np.int64)
    found = node2vec.second_order_step(ranges, indices, None, lookup, zeros, zeros + 2, (0, 0, 3), 0.01, 8, 0)
    assert (found == 1).all()


def test_ones_are_the_first_order_walk_and_others_pad_resume_and_repeat():
    def pipe(**options):
        return source(range(12), batch_size=5).sample_random_walk(random_graph(), 4, 2, stop_prob=0.2, **options)

    assert_same(list(pipe(p=1, q=1)), list(pipe()))
    expected, loader = list(pipe(p=2, q=0.5)), gb.DataLoader(pipe(p=2, q=0.5).pad_to_fixed_size(), 2)
    first, resumed = next(iter(loader)), pipe(p=2, q=0.5).pad_to_fixed_size()
    resumed.load_state_dict(loader.state_dict())
    assert_same([batch.unpad() for batch in (first, *resumed)], expected)
    with pytest.raises(ValueError, match="q = 0.5"):
        pipe(p=2).pad_to_fixed_size().load_state_dict(loader.state_dict())


@pytest.mark.parametrize("bad", [0, -1, float("nan"), float("inf"), "1", None])
def test_a_bad_parameter_is_refused(bad):
    with pytest.raises(ValueError, match="q must be a positive number"):
        source([0]).sample_random_walk(random_graph(), 2, q=bad)
