"""Every way of choosing edges, by how often each subset comes out."""

import itertools

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.sampling.frequencies import assert_follows, only, source, successive_draws

FORMS = ["sample_neighbor", "sample_layer_neighbor"]


def stars(count, degree, **attributes):
    """Nodes 0 to ``count - 1`` have ``degree`` sources each, all their own. Attributes are one star's."""
    indptr = torch.cat([torch.arange(count + 1) * degree, torch.full((count * degree,), count * degree)]).int()
    indices = torch.arange(count, count * (1 + degree), dtype=torch.int32)
    edge_attributes = {name: values.repeat(count) for name, values in attributes.items()}
    return gb.fused_csc_sampling_graph(indptr, indices, edge_attributes=edge_attributes)


def draw(form, degree, fanout, draws, attributes=None, now=0, **options):
    """(draws, fanout) places in a star. LABOR's draws are independent only between stars or batches."""
    count = min(draws, 200_000 // degree)
    graph, seeds = stars(count, degree, **attributes or {}), torch.arange(count).repeat(-(-draws // count))
    times = {"timestamp": torch.full_like(seeds, now)} if "temporal" in form else {}
    pipe = getattr(source(seeds, batch_size=count, **times), form)(graph, [fanout], **options)
    return np.concatenate([b.sampled_subgraphs[0].original_edge_ids.view(count, fanout) % degree for b in pipe])


def assert_classes_follow(places, sizes, weights, replace):
    """The star's edges fall into runs of these sizes and weights."""
    assert (np.diff(places) >= (0 if replace else 1)).all()
    classes = np.repeat(np.arange(len(sizes)), sizes)[places]
    counts = np.stack([(classes == i).sum(1) for i in range(len(sizes))], 1)
    assert_follows(map(tuple, counts.tolist()), successive_draws(sizes, weights, places.shape[1], replace))


def test_the_test_notices_a_slight_bias():
    outcomes = np.random.default_rng(0).choice(6, 60_000, p=[0.18, *[0.164] * 5])
    with pytest.raises(AssertionError):
        assert_follows(outcomes.tolist(), dict.fromkeys(range(6), 1))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(("degree", "fanout"), [(4, 2), (2, 1), (7, 3), (6, 5), (33, 2), (65, 2)])
def test_every_subset_is_equally_likely(form, replace, degree, fanout):
    places = draw(form, degree, fanout, 60_000, replace=replace)
    subsets = itertools.combinations_with_replacement if replace else itertools.combinations
    orders = {subset: len(set(itertools.permutations(subset))) for subset in subsets(range(degree), fanout)}
    assert_follows(map(tuple, places.tolist()), orders)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(
    ("sizes", "fanout", "draws"),
    [
        ([1, 30, 1, 1, 31, 1], 4, 10_000),
        ([1, 68, 1], 66, 4000),
        ([1, 99, 199, 1], 12, 5000),
        ([2048, 2047, 1], 10, 800),
        ([2048, 2048, 1], 10, 800),
        ([1000, 4000], 200, 500),
    ],
)
def test_long_columns_and_large_fanouts(form, replace, sizes, fanout, draws):
    places = draw(form, sum(sizes), fanout, draws, replace=replace)
    assert_classes_follow(places, sizes, [1] * len(sizes), replace)
    assert_follows(places.flatten().tolist(), dict.fromkeys(range(sum(sizes)), 1))


@pytest.mark.parametrize("form", FORMS)
def test_leaving_out_one_of_thousands_spares_no_part(form):
    places = draw(form, 4200, 4199, 400)
    assert (np.diff(places) > 0).all()
    assert_follows(((4200 * 4199 // 2 - places.sum(1)) // 420).tolist(), dict.fromkeys(range(10), 1))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(
    ("sizes", "weights", "fanout", "dtype"),
    [
        ([1] * 4, [0, 1, 0, 3], 1, torch.float32),
        ([1] * 6, [1, 0, 2, 4, 0.5, 8], 3, torch.float32),
        ([1] * 5, [1, 0, 2, 4, 0.5], 2, torch.float16),
        ([1] * 5, [1, 0, 2, 4, 0.5], 2, torch.bfloat16),
        ([1] * 5, [1, 0, 1, 1, 1], 2, torch.bool),
        ([1] * 4, [1e-300, 2e-300, 3e-300, 4e-300], 2, torch.float64),
        ([1] * 4, [4e307, 8e307, 12e307, 16e307], 2, torch.float64),
        ([1] * 4, [1e30, 1e-30, 2e-30, 3e-30], 2, torch.float32),
        ([1, 40, 9, 50], [100, 1, 0, 3], 5, torch.float32),
        ([100, 100], [1, 4], 70, torch.float32),
        ([4990, 10], [1, 500], 8, torch.float32),
    ],
)
def test_weights_give_successive_proportional_draws(form, replace, sizes, weights, fanout, dtype):
    values = torch.tensor(weights, dtype=torch.float64).repeat_interleave(torch.tensor(sizes)).to(dtype)
    draws = min(20_000, 2_000_000 // sum(sizes))
    places = draw(form, sum(sizes), fanout, draws, {"w": values}, replace=replace, prob_name="w")
    if replace and max(weights) == 1e30:
        assert (places == 0).all()
    else:
        assert_classes_follow(places, sizes, [weight / max(weights) for weight in weights], replace)


@pytest.mark.parametrize("form", ["temporal_" + form for form in FORMS])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("times", [[1, 2, 3, 3, 5, 8, 9, 9], [9, 3, 2, 8, 5, 9, 1, 3]], ids=["sorted", "unsorted"])
def test_draws_are_fair_within_a_window(form, replace, weighted, times):
    attributes = {"t": torch.tensor(times), "w": torch.arange(1.0, 9)}
    options = {"edge_timestamp_attr_name": "t", "window": 7, "prob_name": "w" if weighted else None}
    places = draw(form, 8, 2, 10_000, attributes, now=9, replace=replace, **options)
    weights = [(2 < time < 9) * (i + 1 if weighted else 1) for i, time in enumerate(times)]
    assert_classes_follow(places, [1] * 8, weights, replace)


@pytest.mark.parametrize("form", FORMS)
def test_draws_are_fair_among_the_edges_that_exclusion_leaves(form):
    count = 6000
    links = torch.stack([count + torch.arange(count) * 5 + 1, torch.arange(count)], 1)
    layer = only(getattr(source(links), form)(stars(count, 5), [2], exclude_seed_edges=True)).sampled_subgraphs[0]
    assert_classes_follow(layer.original_edge_ids.view(count, 2).numpy() % 5, [1] * 5, [1, 0, 1, 1, 1], False)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shared", [True, False])
def test_one_fanout_is_shared_by_the_types_and_several_are_independent(form, shared):
    count = 12_000
    edges = {name: (torch.arange(count * 3), torch.arange(count * 3) // 3) for name in ("a:r:c", "b:r:c")}
    fanout = 2 if shared else {"a:r:c": 1, "b:r:c": 1}
    batch = only(getattr(source({"c": torch.arange(count)}), form)(gb.from_edges(edges), [fanout]))
    ids = torch.cat([found // 3 * 6 + found % 3 + 3 * i for i, found in enumerate(batch.edge_ids(0).values())])
    subsets = itertools.combinations(range(6), 2) if shared else itertools.product(range(3), range(3, 6))
    assert_follows(map(tuple, (ids.sort().values.view(count, 2) % 6).tolist()), dict.fromkeys(subsets, 1))


@pytest.mark.parametrize("form", FORMS)
def test_hops_draw_independently(form):
    batch = only(getattr(source(torch.arange(9000)), form)(stars(9000, 3), [1, 1]))
    outcomes = zip(*((batch.edge_ids(i) % 3).tolist() for i in (0, 1)))
    assert_follows(outcomes, dict.fromkeys(itertools.product(range(3), repeat=2), 1))


def test_copies_of_a_seed_draw_independently():
    ids = only(source([0] * 18_000).sample_neighbor(stars(1, 3), [1])).edge_ids(0)
    assert_follows(map(tuple, ids.view(-1, 2).tolist()), dict.fromkeys(itertools.product(range(3), repeat=2), 1))


def test_labor_is_fair_to_the_same_few_sources_from_batch_to_batch():
    pipe = source([0] * 1200, batch_size=1).sample_layer_neighbor(stars(1, 4), [2])
    assert_follows((tuple(b.edge_ids(0).tolist()) for b in pipe), dict.fromkeys(itertools.combinations(range(4), 2), 1))


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"prob_name": "w"}, {"batch_dependency": 4}])
def test_labor_gives_seeds_with_the_same_neighbours_the_same_sample(options):
    sources, destinations = torch.arange(10, 110).repeat(10), torch.arange(10).repeat_interleave(100)
    graph = gb.from_edges((sources, destinations), edge_attributes={"w": sources.float()})
    for batch in source([*range(10)] * 3, batch_size=10).sample_layer_neighbor(graph, [5], **options):
        columns = sources[batch.edge_ids(0)].view(10, 5)
        assert (columns == columns[0]).all()


def test_layer_dependency_repeats_the_draw_in_every_layer():
    batch = only(source(torch.arange(500)).sample_layer_neighbor(stars(500, 9), [2, 2, 2], layer_dependency=True))
    assert batch.edge_ids(0).tolist() == batch.edge_ids(1).tolist() == batch.edge_ids(2).tolist()


def drifting(period, batches, epochs):
    seeds = torch.arange(4000).repeat(batches)
    pipe = source(seeds, batch_size=4000).sample_layer_neighbor(stars(4000, 5), [2], batch_dependency=period)
    return [batch.edge_ids(0).view(4000, 2).numpy() % 5 for _ in range(epochs) for batch in pipe]


def test_batch_dependency_drifts_across_epochs_and_keeps_each_batch_fair():
    draws = drifting(8, 3, 6)
    for places in draws:
        assert_classes_follow(places, [1] * 5, [1] * 5, False)

    def agreement(first, second):
        return (draws[first] == draws[second]).all(1).mean()

    assert all(0.7 < agreement(i, i + 1) < 0.9 for i in range(17))
    assert agreement(0, 1) > agreement(0, 3) > agreement(0, 6) > agreement(0, 8)
    assert agreement(0, 8) == pytest.approx(0.1, abs=0.03)


def test_batch_dependency_of_zero_never_renews_and_of_one_always_does():
    frozen, fresh = drifting(0, 2, 2), drifting(1, 2, 2)
    assert all((places == frozen[0]).all() for places in frozen)
    assert all((a == b).all(1).mean() == pytest.approx(0.1, abs=0.03) for a, b in itertools.combinations(fresh, 2))
