"""Negatives for evaluation: fixed, historical, knowing only the past, masked, and sharing a source."""

import collections

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.sampling.frequencies import assert_follows, only, source

RNG = np.random.default_rng(0)
EDGES, TIMES = RNG.integers(8, size=(2, 90)), RNG.integers(30, size=90)
EVENTS = list(zip(*EDGES.tolist(), TIMES.tolist()))
TIMED = {"edge_timestamp_attr_name": "t"}
DIALECTS = pytest.mark.parametrize("name", ["seeds", "node_pairs"])


def graph_until(end=99):
    return gb.from_edges(EDGES[:, end >= TIMES], 8, edge_attributes={"t": TIMES[end >= TIMES]})


GRAPH = graph_until()


def by_link(pipe, ratio):
    """For each (source, destination, time), its negatives, with None for a masked one."""
    found = {}
    for batch in pipe:
        count, links = len(batch.timestamp), [*map(tuple, batch.seeds.tolist())]
        real = [True] * len(links) if batch.seeds_mask is None else batch.seeds_mask.tolist()
        assert all(real[:count])
        negatives = [link if ok else None for link, ok in zip(links[count:], real[count:])]
        for i, time in enumerate(batch.timestamp.tolist()):
            found[(*links[i], time)] = negatives[i * ratio : (i + 1) * ratio]
    return found


def negatives(events, ratio, graph=GRAPH, name="seeds", **options):
    pipe = source([event[:2] for event in events], name, timestamp=[event[2] for event in events])
    return by_link(pipe.sample_uniform_negative(graph, ratio, **options), ratio)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strict": True},
        {"strict": True, "corrupt": "either", "exclude_self_loops": True},
        {"strict": True, "corrupt": "both", **TIMED},
        {"weights": "degree", "power": 0.75, "strict": True, **TIMED},
        {"historical": 0.5, **TIMED},
    ],
)
def test_fixed_negatives_depend_on_the_link_alone(options):
    items = gb.ItemSet((torch.tensor(EDGES.T), torch.tensor(TIMES)), ("seeds", "timestamp"))

    def pipe(batch_size, seed, fixed_seed=7):
        links = gb.ItemSampler(items, batch_size, shuffle=True, seed=seed)
        return links.sample_uniform_negative(GRAPH, 3, fixed_seed=fixed_seed, on_no_candidate="mask", **options)

    whole = pipe(90, 0)
    first = by_link(whole, 3)
    assert first == by_link(whole, 3) == by_link(pipe(7, 1), 3) == by_link(pipe(1, 2), 3) != by_link(pipe(90, 0, 8), 3)


def test_fixed_negatives_are_uniform_and_never_the_link_if_strict():
    empty = gb.from_edges(([], []), 8)
    drawn = negatives([(0, 1, time) for time in range(500)], 4, empty, fixed_seed=0, strict=True)
    assert_follows([link for own in drawn.values() for link in own], {(0, v): 1 for v in range(8) if v != 1})


@pytest.mark.parametrize("corrupt", ["destination", "source", "either", "both"])
def test_strict_negatives_can_be_exactly_the_pairs_that_had_not_happened(corrupt):
    links = [*EVENTS[:12], (0, 0, 3), (1, 2, 99)]
    drawn = negatives(links, 1500, strict=True, corrupt=corrupt, on_no_candidate="mask", **TIMED)
    for (u, v, now), own in drawn.items():
        by_destination, by_source = {(u, b) for b in range(8)}, {(a, v) for a in range(8)}
        ways = {"destination": by_destination, "source": by_source, "either": by_destination | by_source}
        pairs = ways.get(corrupt, {(a, b) for a in range(8) for b in range(8)})
        assert set(own) == (pairs - {(a, b) for a, b, time in EVENTS + links if time <= now} or {None})


@pytest.mark.parametrize(("power", "inclusive"), [(1, False), (0.5, True), (0, False), (2, False)])
@pytest.mark.parametrize("strict", [False, True])
def test_degrees_count_only_the_past(power, inclusive, strict):
    options = {"weights": "degree", "power": power, "inclusive": inclusive, "strict": strict}
    (drawn,) = negatives([(0, 1, 5)], 3000, **options, **TIMED).values()
    degrees = collections.Counter((0, v) for _, v, time in EVENTS if time < 5 + inclusive)
    taken = {(0, 1), *((u, v) for u, v, time in EVENTS if time <= 5)} if strict else ()
    assert_follows(drawn, {pair: degree**power for pair, degree in degrees.items() if pair not in taken})


@pytest.mark.parametrize(
    "options", [{"strict": True}, {"weights": "degree", "power": 2, "strict": True}, {"historical": 1}]
)
def test_later_edges_change_no_negative(options):
    links, options = [event for event in EVENTS if event[2] <= 15], {"on_no_candidate": "mask", **TIMED, **options}
    assert negatives(links, 5, **options) == negatives(links, 5, graph_until(15), **options)


def test_an_edge_is_as_late_as_its_ends():
    edges, times = {"order:of:item": ([0, 1, 2], [0, 1, 1])}, {"order": [1, 5, 9]}
    graph = gb.from_edges(edges, node_attributes={"t": times})
    pipe = source({"order:of:item": [[1, 1]]}, timestamp={"order:of:item": [5]})
    options = {"weights": "degree", "past_only": True, "node_timestamp_attr_name": "t"}
    assert only(pipe.sample_uniform_negative(graph, 20, **options)).seeds["order:of:item"][1:].tolist() == [[1, 0]] * 20


@DIALECTS
@pytest.mark.parametrize("corrupt", ["destination", "source"])
def test_historical_negatives_are_earlier_partners_that_are_no_positives_now(name, corrupt):
    links, stays = [*EVENTS[:30], (0, 0, 20), (0, 1, 20)], int(corrupt == "source")
    drawn = negatives(links, 200, name=name, historical=True, corrupt=corrupt, on_no_candidate="mask", **TIMED)
    for link, own in drawn.items():
        earlier = {event[:2] for event in EVENTS if event[stays] == link[stays] and event[2] < link[2]}
        assert set(own) == (earlier - {event[:2] for event in EVENTS + links if event[2] == link[2]} or {None})


def test_historical_negatives_come_first_and_ignore_repeats():
    graph = gb.from_edges(([0] * 5, [1, 1, 1, 2, 3]), 6)
    drawn = negatives([(0, 3, time) for time in range(1000)], 3, graph, historical=0.5, strict=True).values()
    assert_follows([own[0] for own in drawn], {(0, 1): 1, (0, 2): 1})
    assert_follows([own[1] for own in drawn], {(0, 1): 3, (0, 2): 3, (0, 0): 2, (0, 4): 2, (0, 5): 2})
    assert_follows([own[2] for own in drawn], {(0, 0): 1, (0, 4): 1, (0, 5): 1})


@DIALECTS
def test_a_link_without_a_candidate_fails_or_is_masked_or_gets_random_ones(name):
    def pipe(policy):
        links = source([[0, 1], [0, 1]], name, timestamp=[0, 40])
        return links.sample_uniform_negative(GRAPH, 2, historical=1, on_no_candidate=policy, **TIMED)

    with pytest.raises(ValueError, match=r"\(0, 1\) can have no negative.*on_no_candidate"):
        only(pipe("error"))
    assert only(pipe("random")).seeds_mask is None
    masked = pipe("mask")
    batch = only(masked.temporal_sample_neighbor(GRAPH, [2], **TIMED).pad_to_fixed_size())
    assert batch.unpad().seeds_mask.tolist() == [True, True, False, False, True, True]
    assert (int(batch.seeds_mask.sum()), masked.num_masked) == (4, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (TIMED, "no effect"),
        ({"past_only": True, "strict": True}, "need edge_timestamp_attr_name"),
        ({"historical": 1, "strict": True}, "do not apply"),
        ({"historical": 1, "corrupt": "both"}, "keeps one end"),
        ({"historical": 2}, "from 0 to 1"),
        ({"on_no_candidate": "random"}, "for historical"),
        ({"weights": "degree", "power": -1, **TIMED}, "must not be negative"),
        ({"strict": True, **TIMED}, "each pair's time"),
    ],
)
def test_options_that_cannot_be_heeded_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        only(source([[0, 1]]).sample_uniform_negative(GRAPH, 1, **options))


@pytest.mark.parametrize("options", [{"fixed_seed": 0}, {"historical": 1}])
def test_they_cannot_be_borrowed(options):
    with pytest.raises(ValueError, match="before the subgraph sampler"):
        only(source([[0, 1]]).sample_neighbor(GRAPH, [1]).sample_uniform_negative(GRAPH, 1, **options))


@DIALECTS
@pytest.mark.parametrize("corrupt", ["destination", "either"])
@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("late", [False, True])
def test_a_shared_source_is_sampled_once_and_lacks_its_positive(name, corrupt, disjoint, late):
    links = [[u, v] for u, v, _ in EVENTS if u != v][:3] * 2
    pipe = source(links, name, timestamp=[99] * 6).sample_uniform_negative(GRAPH, 9, corrupt=corrupt)
    exclusion = {} if late else {"exclude_seed_edges": True, "include_reverse_edges": True}
    pipe = pipe.temporal_sample_neighbor(GRAPH, [-1], share_sources=True, disjoint=disjoint, **TIMED, **exclusion)
    batch = only(pipe.exclude_seed_edges(include_reverse_edges=True) if late else pipe)
    rows, (layer,) = batch.compacted_seeds.long(), batch.sampled_subgraphs
    assert torch.equal(batch.input_nodes[rows].long(), batch.seeds) and len(rows[:6].unique()) == 12
    kept = batch.seeds == batch.seeds[batch.indexes]
    assert torch.equal(rows[kept], rows[batch.indexes][kept]) and not torch.isin(rows[~kept], rows[:6]).any()
    neighbours = batch.input_nodes[layer.sampled_csc.indices].split(layer.sampled_csc.indptr.diff().tolist())
    for (u, v), own in zip(links, rows.tolist()):
        assert set(neighbours[own[0]].tolist()) == {a for a, b, _ in EVENTS if b == u} - {v}
        assert set(neighbours[own[1]].tolist()) == {a for a, b, _ in EVENTS if b == v} - {u}


def test_a_datasets_own_negatives_share_a_source_at_one_time_only():
    pipe = source([[0, 1], [0, 2], [0, 3], [0, 4]], indexes=[70, 70, 70, 50], timestamp=[9, 9, 5, 9])
    rows = only(pipe.temporal_sample_neighbor(GRAPH, [1], share_sources=True, **TIMED)).compacted_seeds[:, 0].tolist()
    assert rows[0] == rows[1] and len(set(rows)) == 3
