import itertools

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.sampling.frequencies import assert_follows, only, source
from tests.sampling.plain_reference import links_of
from tests.support import (
    assert_same,
    plain,
    random_graph,
    random_typed_graph,
    small_graph,
    small_typed_graph,
    without_warnings,
)

DIALECTS = pytest.mark.parametrize("name", ["seeds", "node_pairs"])


def negatives(batch, key=None):
    rows, count = links_of(batch)[key]
    return rows[count:]


def drawn(graph, pair, count=6000, **options):
    return negatives(only(source([pair]).sample_uniform_negative(graph, count, **options)))


def all_but(size, missing, **options):
    """Every edge, loops included, except the ``missing`` ones."""
    taken = np.ones((size, size), bool)
    for pair in missing:
        taken[pair] = False
    return gb.from_edges(taken.nonzero(), size, **options)


def test_negatives_are_stacked_under_the_seeds_and_replace_the_labels():
    pairs = torch.tensor([[3, 0], [4, 2]], dtype=torch.int32)
    batch = only(source(pairs, labels=[7, 7]).sample_uniform_negative(small_graph(), 2))
    assert batch.seeds[:, 0].tolist() == [3, 4, 3, 3, 4, 4] and batch.seeds.dtype == torch.int32
    assert_same(batch.labels, torch.tensor([1.0, 1, 0, 0, 0, 0]))
    assert_same(batch.indexes, torch.tensor([0, 1, 0, 0, 1, 1]))


def test_the_old_dialect_gets_the_same_draws_as_negative_dsts():
    pairs, graph = {"u:b:i": [[0, 1], [1, 2]]}, small_typed_graph()
    old, final = (only(source(pairs, name).sample_uniform_negative(graph, 3)) for name in ("node_pairs", "seeds"))
    assert old.negative_srcs == {"u:b:i": None} and old.negative_dsts["u:b:i"].shape == (2, 3) and old.labels is None
    assert_same(old.seeds, final.seeds)


@DIALECTS
def test_destinations_are_uniform_over_their_own_type(name):
    graph = gb.from_edges({"user:buys:item": ([4], [0])}, {"user": 5, "item": 3})
    batch = only(source({"user:buys:item": [[4, 0], [3, 2]]}, name).sample_uniform_negative(graph, 3000))
    found = negatives(batch, "user:buys:item")
    assert len(found) == 6000
    assert_follows(found, dict.fromkeys(itertools.product([3, 4], range(3)), 1))


def test_narrow_seeds_are_widened_and_never_wrap():
    batch = only(source(torch.tensor([[0, 1]], dtype=torch.int8)).sample_uniform_negative(random_graph(1000), 500))
    assert batch.seeds.min() >= 0 and batch.seeds.max() > 900


@pytest.mark.parametrize("borrowed", [False, True])
@pytest.mark.parametrize("options", [{}, {"strict": True, "corrupt": "either"}])
def test_draws_ignore_the_order_of_the_types(borrowed, options):
    graph, pairs = random_typed_graph(), torch.randint(80, (3, 20, 2), generator=torch.Generator().manual_seed(0))
    seeds, results = dict(zip(["u:f:u", "u:b:i", "i:r:u"], pairs)), []
    for order in [*itertools.permutations(seeds), *([] if borrowed else [["u:b:i"]])]:
        pipe = source({key: seeds[key] for key in order})
        pipe = pipe.sample_neighbor(graph, [2]) if borrowed else pipe
        results.append(only(pipe.sample_uniform_negative(graph, 2, **options)).seeds["u:b:i"].tolist())
    assert all(result == results[0] for result in results)


def test_types_with_the_same_ends_draw_independently():
    pairs = {"u:f:u": [[0, 1]], "i:r:u": [[0, 1]]}
    seeds = only(source(pairs).sample_uniform_negative(small_typed_graph(), 4000)).seeds
    outcomes = zip(*(ids[1:, 1].tolist() for ids in seeds.values()))
    assert_follows(outcomes, dict.fromkeys(itertools.product(range(2), repeat=2), 1))


@DIALECTS
@pytest.mark.parametrize("borrowed", [False, True])
@pytest.mark.parametrize("corrupt", ["destination", "source", "either", "both"])
def test_a_batch_without_pairs_gets_no_negatives(name, borrowed, corrupt):
    empty = torch.empty((0, 2), dtype=torch.int64)
    pipe = gb.pipe([gb.MiniBatch(**{name: {"u:b:i": empty if name == "seeds" else tuple(empty.t())}})])
    pipe = pipe.sample_neighbor(small_typed_graph(), [1]) if borrowed else pipe
    batch = only(pipe.sample_uniform_negative(small_typed_graph(), 2, corrupt=corrupt, strict=corrupt != "destination"))
    assert batch.seeds["u:b:i"].shape == (0, 2) and batch.indexes["u:b:i"].shape == (0,)


def test_strict_negatives_are_uniform_over_the_free_nodes():
    found = drawn(gb.from_edges(([0, 0], [1, 2]), 4), (0, 1), strict=True)
    assert_follows(found, {(0, 0): 1, (0, 3): 1})


@pytest.mark.parametrize("corrupt", ["destination", "source", "either", "both"])
def test_strict_negatives_find_the_last_free_pairs(corrupt):
    free = {(0, 5), (0, 599), (0, 77), (9, 1), (300, 1), (400, 400)}
    found = drawn(all_but(600, free), (0, 1), strict=True, corrupt=corrupt)
    expected = {
        "destination": {pair: 1 for pair in free if pair[0] == 0},
        "source": {pair: 1 for pair in free if pair[1] == 1},
        "either": {pair: 1 / 3 if pair[0] == 0 else 1 / 2 for pair in free - {(400, 400)}},
        "both": {pair: 1 / 3 if pair[0] == 0 else 1 for pair in free},
    }
    assert_follows(found, expected[corrupt])


def test_each_of_many_crowded_sources_gets_its_own_free_node():
    size = 1500  # their table of free nodes takes two passes
    graph = all_but(size, [(node, (7 * node + 1) % size) for node in range(size)])
    pairs = torch.arange(size).flip(0)[:, None].expand(-1, 2)
    batch = only(source(pairs).sample_uniform_negative(graph, 2, strict=True))
    assert batch.seeds[size:, 1].tolist() == ((7 * batch.seeds[size:, 0] + 1) % size).tolist()


@pytest.mark.parametrize("corrupt", ["destination", "source", "either", "both"])
def test_a_complete_graph_has_no_strict_negative(corrupt):
    with pytest.raises(ValueError, match=r"pair \(0, 1\) can have no negative"):
        drawn(all_but(50, []), (0, 1), 1, strict=True, corrupt=corrupt)


def test_strict_draws_are_the_same_whether_or_not_the_reversed_graph_exists():
    graph = random_graph(50, 900)
    scanned = drawn(graph, (0, 1), 300, strict=True)
    source([0]).sample_neighbor(graph, [1], direction="out")
    assert drawn(graph, (0, 1), 300, strict=True) == scanned


def test_strict_negatives_follow_an_edit_of_the_graph():
    graph = all_but(200, [(0, 5)])
    assert set(drawn(graph, (0, 1), 50, strict=True)) == {(0, 5)}
    graph.indices[graph.csc_indptr[5]] = 0
    graph.indices[graph.csc_indptr[9]] = 1
    assert set(drawn(graph, (0, 1), 50, strict=True)) == {(0, 9)}


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"weights": "degree"}, [2, 1, 2, 0, 1]),
        ({"weights": "degree", "power": 0.75}, [2**0.75, 1, 2**0.75, 0, 1]),
        ({"weights": "degree", "corrupt": "source"}, [1, 1, 1, 1, 2]),
        ({"weights": np.array([0, 1, 2, 3, 4])}, [0, 1, 2, 3, 4]),
        ({"weights": np.array([1e308] * 2 + [0] * 3)}, [1, 1, 0, 0, 0]),
        ({"weights": [0, 1, 2, 0, 4], "power": -1}, [0, 1, 1 / 2, 0, 1 / 4]),
        ({"weights": [1, 1e12, 1e12, 2, 3], "strict": True}, [1, 0, 0, 2, 3]),
        ({"exclude_self_loops": True}, [1, 1, 1, 1, 0]),
        ({"known_positives": torch.tensor([[4, 0], [3, 1], [4, 3]])}, [0, 1, 1, 0, 1]),
    ],
)
def test_frequencies_follow_the_options(options, weights):
    end = 0 if options.get("corrupt") == "source" else 1
    assert_follows((pair[end] for pair in drawn(small_graph(), (4, 2), **options)), dict(enumerate(weights)))


@pytest.mark.parametrize("weights", [None, [1, 2, 3, 4, 5]])
def test_only_nodes_from_before_the_pair_are_drawn(weights):
    born = [7, 1, 5, 3, 5]
    graph = small_graph(node_attributes={"born": torch.tensor(born)})
    pipe = source([[3, 1], [1, 3]], timestamp=[5, 6])
    found = negatives(only(pipe.sample_uniform_negative(graph, 3000, node_timestamp_attr_name="born", weights=weights)))
    for now, own in ((5, found[:3000]), (6, found[3000:])):
        expected = {node: (weights or [1] * 5)[node] for node in range(5) if born[node] < now}
        assert_follows((node for _, node in own), expected)


@DIALECTS
def test_borrowed_negatives_are_uniform_over_the_free_seed_nodes(name):
    graph = random_graph()
    pipe = source([[10, 20], [10, 30], [40, 50], [60, 50]], name).sample_neighbor(graph, [3])
    batch = only(pipe.sample_uniform_negative(graph, 2000))
    assert_follows(negatives(batch)[:4000], {(10, 40): 1, (10, 50): 1, (10, 60): 1})
    assert batch.seeds_mask.all() and batch.seeds_mask.shape == (8004,)
    assert_same(batch.input_nodes[batch.compacted_seeds].long(), batch.seeds)


@DIALECTS
def test_pairs_with_no_candidate_are_masked_and_counted_on_delivery(name):
    graph = random_graph()
    stage = source([[0, 1], [0, 2], [1, 2]] * 40, name, batch_size=3).sample_neighbor(graph, [3])
    stage = stage.sample_uniform_negative(graph, 2)
    for done, batch in enumerate(gb.DataLoader(stage.pad_to_fixed_size(), num_workers=2), 1):
        assert batch.unpad().seeds_mask.tolist() == [True] * 3 + [False] * 4 + [True] * 2
        assert stage.num_masked == 4 * done


@DIALECTS
def test_a_later_exclusion_keeps_the_edges_of_borrowed_negatives(name):
    graph = gb.from_edges(([0, 0, 2], [1, 2, 0]))
    pipe = source([[0, 1], [2, 0]], name).sample_neighbor(graph, [-1]).sample_uniform_negative(graph, 1)
    batch = only(pipe.exclude_seed_edges())
    assert negatives(batch) == [(0, 2), (2, 1)] and batch.edge_ids(0).tolist() == [1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: source([[3, 0]], timestamp=[1]).sample_neighbor(g, [1]), "future"),
        (lambda g: source([[3, 0]]).sample_neighbor(g, [1], disjoint=True), "disjoint"),
        (lambda g: source([[3, 0]]).sample_neighbor(g, [1]).pad_to_fixed_size(), "padded"),
        (lambda g: source([[3, 0]]).sample_uniform_negative(g, 1).sample_neighbor(g, [1]), "already"),
        (lambda g: source([3, 0]), r"\(N, 2\)"),
        (lambda g: source([[3, 5]]), "5 is out of range"),
        (lambda g: source([3], "labels"), "no seeds"),
    ],
)
def test_unsuitable_batches_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        only(build(small_graph()).sample_uniform_negative(small_graph(), 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"negative_ratio": 0}, "at least 1"),
        ({"negative_ratio": 10**13}, "GiB"),
        ({"corrupt": "head"}, "'destination'"),
        ({"weights": "pagerank"}, "'degree'"),
        ({"weights": [1, 2]}, "each of 5 nodes"),
        ({"weights": [1, 1, float("nan"), 1, 1]}, "node 2 has nan"),
        ({"weights": [0] * 5}, "no negative"),
        ({"power": 0.75}, "without weights"),
        ({"known_positives": torch.tensor([[0, 9]])}, "9 is out of range"),
        ({"node_timestamp_attr_name": "born"}, "timestamp"),
    ],
)
def test_bad_options_are_refused(options, message):
    graph = small_graph(node_attributes={"born": torch.arange(5)})
    with pytest.raises(ValueError, match=message):
        only(source([[3, 0]]).sample_uniform_negative(graph, **{"negative_ratio": 1, **options}))


@pytest.mark.parametrize("options", [{"strict": True}, {"known_positives": {"u:typo:i": torch.tensor([[0, 1]])}}])
def test_a_filter_on_a_type_that_the_graph_lacks_is_refused(options):
    pipe = source({"u:typo:i": [[0, 1]]})
    assert len(only(pipe.sample_uniform_negative(small_typed_graph(), 1)).seeds["u:typo:i"]) == 2
    with pytest.raises(KeyError, match="no edge type 'u:typo:i'"):
        only(pipe.sample_uniform_negative(small_typed_graph(), 1, **options))


class OldStyle(gb.NegativeSampler):
    def _sample_with_etype(self, node_pairs, etype=None):
        return None, torch.tensor([1, 1, 0, 0])


class BothDialects(gb.NegativeSampler):
    def _sample_with_etype(self, node_pairs, etype=None, use_seeds=False):
        if not use_seeds:
            return node_pairs[0].repeat_interleave(2), torch.tensor([1, 1, 0, 0])
        return torch.cat([node_pairs, torch.tensor([[0, 1], [0, 1], [1, 0], [1, 0]])])


class FinalStyle(gb.NegativeSampler):
    def _sample_with_etype(self, seeds):
        stacked = torch.cat([seeds, torch.tensor([[0, 1], [0, 1], [1, 0], [1, 0]])])
        return stacked, torch.tensor([1.0, 1, 0, 0, 0, 0]), torch.tensor([0, 1, 0, 0, 1, 1])


@DIALECTS
@pytest.mark.parametrize("key", [None, "u:b:i"])
@pytest.mark.parametrize("stage", [OldStyle, BothDialects, FinalStyle])
def test_overrides_of_every_version_work_in_both_dialects(name, key, stage):
    pairs = [[0, 2], [1, 2]]
    batch = only(stage(source({key: pairs} if key else pairs, name), 2))
    assert negatives(batch, key) == [(0, 1), (0, 1), (1, 0), (1, 0)]
    assert plain(batch.indexes) == ({key: [0, 1, 0, 0, 1, 1]} if key else [0, 1, 0, 0, 1, 1])


@DIALECTS
def test_an_override_can_call_the_uniform_draw_and_stays_repeatable(name):
    class Recording(gb.UniformNegativeSampler):
        def _sample_with_etype(self, pairs, etype=None):
            seen.add(etype)
            return super()._sample_with_etype(pairs, etype)

    seen, graph = set(), random_typed_graph()
    pipes = [Recording(source({"u:b:i": [[0, 1]] * 40}, name, batch_size=4), graph, 3) for _ in range(2)]
    batches = list(gb.DataLoader(pipes[0], num_workers=2))
    assert_same(batches, list(pipes[1]))
    assert seen == {"u:b:i"} and len({tuple(negatives(batch, "u:b:i")) for batch in batches}) == 10


def test_mistakes_in_a_subclass_are_named():
    pipe = source([[0, 1]]).sample_negative(1)
    with pytest.raises(NotImplementedError, match="_sample_with_etype"):
        only(pipe)
    with pytest.raises(ValueError, match=r"sizes \[4\]"):
        only(OldStyle(source([[0, 1]]), 1))
    with pytest.raises(ValueError, match="before the subgraph sampler"):
        only(OldStyle(source([[0, 1]]).sample_neighbor(small_graph(), [1]), 4))


class Fixed(gb.NegativeSampler):
    def _sample_with_etype(self, seeds, etype=None):
        return None, seeds[:, 1:] + 1


def with_negatives(custom, pipe, **options):
    return Fixed(pipe, 1, **options) if custom else pipe.sample_uniform_negative(random_graph(), 1, **options)


@pytest.mark.parametrize("custom", [False, True])
def test_given_labels_are_kept_on_request_and_never_replaced_silently(custom):
    rated = source([[0, 1], [3, 0]], labels=[5, 0])
    with pytest.warns(gb.GBWarning, match="keep_labels=True"):
        assert next(iter(with_negatives(custom, rated))).labels.tolist() == [1, 1, 0, 0]
    for keep, expected in ((True, [5, 0, 0, 0]), (False, [1, 1, 0, 0])):
        assert without_warnings(with_negatives(custom, rated, keep_labels=keep))[0].labels.tolist() == expected
    assert without_warnings(with_negatives(custom, source([[0, 1]], labels=[1])))[0].labels.tolist() == [1, 0]


def test_kept_labels_do_not_hide_a_link_from_the_exclusion():
    graph = gb.from_edges(([0, 2], [1, 3]))
    pipe = source([[0, 1], [2, 3]], labels=[5.0, 3.0]).sample_neighbor(graph, [-1])
    (batch,) = pipe.sample_uniform_negative(graph, 1, keep_labels=True).exclude_seed_edges()
    assert batch.edge_ids(0).tolist() == []


@pytest.mark.parametrize("custom", [False, True])
@pytest.mark.parametrize("name", ["seeds", "node_pairs"])
def test_a_second_negative_stage_is_refused(custom, name):
    with pytest.raises(ValueError, match="already has negatives"):
        list(with_negatives(custom, with_negatives(False, source([[0, 1], [2, 3]], name=name))))


def test_given_negatives_are_neither_replaced_nor_passed_over_silently():
    with pytest.raises(ValueError, match="already has negatives"):
        list(with_negatives(False, source([[0, 1]], name="node_pairs", negative_dsts=[[77, 88]])))
    with pytest.warns(gb.GBWarning, match="go with node_pairs"):
        list(source([[0, 1]], negative_dsts=[[77, 88]]).sample_neighbor(random_graph(), [0]))


def test_negatives_that_only_some_types_have_are_warned_of():
    pair = torch.tensor([0]), torch.tensor([1])
    batch = gb.MiniBatch(node_pairs={"u:b:i": pair, "u:f:u": pair}, negative_dsts={"u:b:i": torch.tensor([[7, 8]])})
    with pytest.warns(gb.GBWarning, match="Only some types have negative_dsts"):
        list(gb.pipe([batch]).sample_neighbor(random_typed_graph(), [0]))
