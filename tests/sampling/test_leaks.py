"""The link that a model must predict stays out of its batch, and nothing else goes with it."""

import functools

import pytest
import torch

import gbpipes as gb
from tests.sampling.frequencies import source
from tests.sampling.plain_reference import lists
from tests.support import random_graph, without_warnings

BUYS, BOUGHT = "user:buys:item", "item:rev_buys:user"
SHOP = gb.from_edges({BUYS: ([0, 1], [0, 1]), "user:knows:user": ([0], [1])}, undirected=True)
WAYS = pytest.mark.parametrize("way", ["option", "stage", "function"])
DIALECTS = pytest.mark.parametrize("name", ["seeds", "node_pairs"])


def excluding(way, pipe, form, *arguments, reverses=None, **options):
    reverses = {"include_reverse_edges": True} if reverses is None else reverses
    if way == "option":
        return getattr(pipe, form)(*arguments, **options, exclude_seed_edges=True, **reverses)
    sampled = getattr(pipe, form)(*arguments, **options)
    if way == "stage":
        return sampled.exclude_seed_edges(**reverses)
    return sampled.transform(functools.partial(gb.exclude_seed_edges, **reverses))


def shopping(way, seed_type=BUYS, name="seeds", graph=SHOP, link=(0, 0), direction="in", **reverses):
    items = gb.HeteroItemSet({seed_type: gb.ItemSet(torch.tensor([link]), name)})
    reverses = {"include_reverse_edges": True, **reverses}
    pipe = gb.ItemSampler(items, 4)
    return excluding(way, pipe, "sample_neighbor", graph, [-1], reverses=reverses, direction=direction)


@WAYS
@DIALECTS
@pytest.mark.parametrize("direction", ["in", "out"])
@pytest.mark.parametrize("seed_type", [BUYS, BOUGHT])
@pytest.mark.parametrize("mapping", [None, {}, {BUYS: BOUGHT}, {BOUGHT: BUYS}])
def test_the_reverse_type_defaults_to_the_twin(way, name, direction, seed_type, mapping):
    (batch,) = without_warnings(shopping(way, seed_type, name, direction=direction, reverse_etypes_mapping=mapping))
    assert all(ids == [] for key, ids in lists(batch.edge_ids(0)).items() if "buys" in key)


@WAYS
def test_a_type_within_one_node_type_is_its_own_reverse_unless_a_mapping_omits_it(way):
    (batch,) = without_warnings(shopping(way, "user:knows:user", link=(0, 1)))
    assert lists(batch.edge_ids(0))["user:knows:user"] == []
    with pytest.warns(gb.GBWarning, match="reverses of 'user:knows:user' links stay"):
        list(shopping(way, "user:knows:user", link=(0, 1), reverse_etypes_mapping={BUYS: BOUGHT}))


@WAYS
@pytest.mark.parametrize("mapping", [{"user:buy:item": BOUGHT}, {BUYS: "item:rev_buy:user"}])
def test_a_misspelt_type_is_refused(way, mapping):
    with pytest.raises(ValueError, match="names '.*buy:"):
        list(shopping(way, reverse_etypes_mapping=mapping))


@pytest.mark.parametrize("way", ["option", "stage"])
def test_a_key_that_neither_graph_nor_seeds_have_is_refused(way):
    with pytest.raises(ValueError, match="user:sells:item"):
        list(shopping(way, reverse_etypes_mapping={BUYS: BOUGHT, "user:sells:item": BOUGHT}))


@WAYS
def test_a_type_that_only_the_seeds_have_can_have_a_reverse(way):
    (batch,) = without_warnings(shopping(way, "user:will:item", reverse_etypes_mapping={"user:will:item": BOUGHT}))
    assert lists(batch.edge_ids(0))[BOUGHT] == []


@WAYS
def test_reverses_that_stay_are_warned_of_unless_the_type_is_said_to_have_none(way):
    graph = gb.from_edges({BUYS: ([0], [0]), "item:sold_to:user": ([0], [0])})
    with pytest.warns(gb.GBWarning, match="item:sold_to:user"):
        list(shopping(way, graph=graph))
    with pytest.warns(gb.GBWarning, match="include_reverse_edges=True"):
        list(shopping(way, include_reverse_edges=False))
    (batch,) = without_warnings(shopping(way, reverse_etypes_mapping={BUYS: None}))
    assert lists(batch.edge_ids(0))[BOUGHT] == [0]


@WAYS
@DIALECTS
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("sample_neighbor", {"disjoint": True, "ignore_timestamp": True}),
        ("sample_layer_neighbor", {"disjoint": True, "induced": True, "ignore_timestamp": True}),
        ("temporal_sample_neighbor", {"edge_timestamp_attr_name": "t"}),
        ("temporal_sample_layer_neighbor", {"edge_timestamp_attr_name": "t", "disjoint": True}),
    ],
)
def test_a_links_subgraph_does_not_depend_on_the_rest_of_its_batch(way, name, form, options):
    edges = torch.randint(8, (2, 14), generator=torch.Generator().manual_seed(0))
    graph = gb.from_edges(edges, undirected=True, edge_attributes={"t": torch.arange(14)})

    def edge_ids(batch_size):
        pipe = source(edges.T[:6], name, batch_size=batch_size, timestamp=[20] * 6)
        batches = list(excluding(way, pipe, form, graph, [-1, -1], **options))
        return [sorted(i for batch in batches for i in batch.edge_ids(layer).tolist()) for layer in (0, 1)]

    assert edge_ids(6) == edge_ids(1)


@pytest.mark.parametrize("way", ["stage", "function"])
@pytest.mark.parametrize("direction", ["in", "out"])
def test_late_exclusion_after_walks_is_refused(way, direction):
    pipe = excluding(way, source([[0, 1]]), "sample_random_walk_neighbor", random_graph(), [3], direction=direction)
    with pytest.raises(ValueError, match="walks"):
        list(pipe)


@pytest.mark.parametrize(
    ("form", "arguments"),
    [
        ("sample_neighbor", [[2]]),
        ("sample_layer_neighbor", [[2]]),
        ("sample_in_subgraph", []),
        ("sample_random_walk", [2]),
        ("sample_random_walk_neighbor", [[2]]),
    ],
)
def test_a_sampler_that_ignores_the_seeds_times_says_so_once(form, arguments):
    add = functools.partial(getattr(source([0, 1], batch_size=1, timestamp=[2, 3]), form), random_graph(), *arguments)
    with pytest.warns(gb.GBWarning, match="temporal") as said:
        list(add())
    assert len(said) == 1
    assert len(without_warnings(add(ignore_timestamp=True))) == 2


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("options", [{}, {"replace": True}, {"prob_name": "w"}])
def test_temporal_labor_takes_repeated_edges_as_often_as_others(in_order, options):
    times = torch.arange(12) if in_order else torch.arange(12).flip(0)
    graph = gb.from_edges(([1] * 9 + [2, 3, 3], [0] * 12), edge_attributes={"t": times, "w": torch.ones(12)})
    pipe = source([0] * 600, batch_size=1, timestamp=[99] * 600)
    pipe = pipe.temporal_sample_layer_neighbor(graph, [4], edge_timestamp_attr_name="t", **options)
    counts = torch.cat([batch.edge_ids(0) for batch in pipe]).bincount(minlength=12)
    assert (counts - 200).abs().max() < 60  # over four standard deviations


def test_the_graphs_own_temporal_labor_reaches_every_repeat():
    graph = gb.from_edges(([1] * 8, [0] * 8), edge_attributes={"t": torch.arange(8)})
    sample = functools.partial(graph.temporal_sample_layer_neighbors, torch.tensor([0]), torch.tensor([9]), 2)
    layers = [sample(edge_timestamp_attr_name="t", random_seed=seed) for seed in range(50)]
    assert {i for layer in layers for i in layer.original_edge_ids.tolist()} == set(range(8))
