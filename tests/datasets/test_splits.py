import pytest
import torch

import gbpipes as gb
from tests.support import assert_same, random_graph, random_typed_graph


def test_a_node_split_is_a_partition_that_only_the_seed_decides():
    ids = torch.arange(0, 300, 3).flip(0)
    state, split = torch.get_rng_state(), gb.split_nodes(ids, (0.7, 0.2, 0.1), seed=1)
    assert [len(part) for part in split] == [70, 20, 10] and torch.equal(torch.cat(split).sort()[0], ids.flip(0))
    assert_same(split, gb.split_nodes(ids.flip(0), (0.7, 0.2, 0.1), seed=1))
    assert not torch.equal(split.test, gb.split_nodes(ids, (0.7, 0.2, 0.1), seed=2).test)
    assert torch.equal(state, torch.get_rng_state())
    assert {name: len(part) for name, part in gb.split_nodes({"a": 10, "b": ids}).test.items()} == {"a": 1, "b": 10}


def test_a_stratified_split_leaves_out_the_unlabelled():
    labels = torch.tensor([0] * 80 + [1] * 20 + [-1] * 9)
    for seed in range(5):
        split = gb.split_nodes(109, labels=labels, stratify=True, seed=seed)
        assert [labels[part].bincount().tolist() for part in split] == [[64, 16], [8, 2], [8, 2]]


@pytest.mark.parametrize("fractions", [(0.8, 0.1, 0.1), (0.3, 0.7, 0), (0, 0.25, 0.75), (1, 0, 0)])
@pytest.mark.parametrize("sizes", [[1, 2, 3, 4, 5, 7, 15, 163], [5] * 8, [1] * 20, [2000] + [4] * 25])
def test_every_class_gets_its_shares_on_average(sizes, fractions):
    sizes = torch.tensor(sizes)
    labels, wanted = torch.repeat_interleave(sizes), torch.tensor(fractions)[:, None] * sizes
    splits = [gb.split_nodes(len(labels), fractions, labels=labels, stratify=True, seed=seed) for seed in range(300)]
    counts = torch.stack([torch.stack([labels[part].bincount(minlength=len(sizes)) for part in s]) for s in splits])
    assert (counts.sum(2) == wanted.float().sum(1).round()).all() and (counts.sum(1) == sizes).all()
    assert (counts - wanted).abs().max() < 2 and (counts.float().mean(0) - wanted).abs().max() < 0.12


def test_the_held_out_parts_do_not_follow_the_class_number():
    labels = torch.arange(100).repeat_interleave(5)
    split = gb.split_nodes({"a": 500}, labels={"a": labels}, stratify=True)
    assert all(15 <= (labels[part["a"]] < 50).sum() <= 35 for part in split[1:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fractions": (0.8, 0.3, 0.1)}, "add up to 1"),
        ({"stratify": True}, "needs labels"),
        ({"nodes": [1, 1]}, "once"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        gb.split_nodes(**{"nodes": 10, **arguments})


def edges_of(graph):
    """(type, source, destination, ID) of each edge, in per-type node IDs."""
    ends = torch.stack([graph.indices, gb.expand_indptr(graph.csc_indptr)], 1).tolist()
    ids = graph.edge_attributes[gb.ORIGINAL_EDGE_ID].tolist()
    if graph.type_per_edge is None:
        return [(None, s, d, i) for (s, d), i in zip(ends, ids)]
    first = {name: int(graph.node_type_offset[i]) for name, i in graph.node_type_to_id.items()}
    names = [list(graph.edge_type_to_id)[i] for i in graph.type_per_edge.tolist()]
    return [(t, s - first[t[0]], d - first[t[-1]], i) for t, (s, d), i in zip(names, ends, ids)]


@pytest.mark.parametrize(
    ("graph", "options", "reverses"),
    [
        (random_graph(15, 200), {}, [None]),
        (random_graph(15, 60, undirected=True), {}, [None]),
        (random_typed_graph(8, 6, 40), {"edge_type": "u:b:i"}, ["i:r:u"]),
        (random_typed_graph(8, 6, 40), {"edge_type": "u:b:i", "reverse_types": []}, []),
        (random_typed_graph(8, 6, 40, undirected=True), {"edge_type": ("u", "b", "i")}, ["i:rev_b:u"]),
        (random_typed_graph(8, 6, 40), {"edge_type": "u:f:u"}, ["u:f:u"]),
    ],
)
def test_exactly_the_held_out_pairs_and_their_reverses_leave_the_graph(graph, options, reverses):
    split = gb.split_edges(graph, (0.5, 0.2, 0.3), seed=3, **options)
    kind = next((name for name in ("u:b:i", "u:f:u") if name[2] in options.get("edge_type", "")), None)
    held = {tuple(pair) for pair in torch.cat([split.validation, split.test]).tolist()}
    before = edges_of(graph)
    kept = [e for e in before if not (e[0] == kind and e[1:3] in held) and not (e[0] in reverses and e[2:0:-1] in held)]
    assert edges_of(split.graph) == kept and held

    pair = frozenset if kind in reverses else tuple
    parts = [pair(ends) for part in (split.train, split.validation, split.test) for ends in part.tolist()]
    assert len(parts) == len(set(parts)) and set(parts) == {pair(e[1:3]) for e in before if e[0] == kind}
    assert all((kind, *ends, i) in before for ends, i in zip(split.test.tolist(), split.edge_ids.test.tolist()))
    assert_same(split.test, gb.split_edges(graph, (0.5, 0.2, 0.3), seed=3, **options).test)


def test_edge_attributes_and_positions_follow_the_edges():
    graph = gb.fused_csc_sampling_graph(
        torch.arange(11), torch.zeros(10).long(), edge_attributes={"w": torch.arange(10)}
    )
    attributes = gb.split_edges(graph).graph.edge_attributes
    assert len(attributes["w"]) == 8 and torch.equal(attributes["w"], attributes[gb.ORIGINAL_EDGE_ID])


def test_negative_ids_and_a_word_for_a_flag_are_refused():
    with pytest.raises(ValueError, match="has -1"):
        gb.split_nodes(torch.tensor([2, -1]))
    with pytest.raises(TypeError, match="stratify"):
        gb.split_nodes({"a": 6}, labels={"a": torch.arange(6) % 2}, stratify="no")


def test_a_split_does_not_pass_positions_off_as_edge_ids():
    graph = gb.from_edges({"a:r:a": ([2, 0, 1], [1, 2, 0]), "a:s:a": ([1], [0])})
    graph.edge_attributes = None
    store = gb.BasicFeatureStore({("edge", "a:r:a", "w"): torch.arange(4)})
    split = gb.split_edges(graph, (1, 0, 0), edge_type="a:r:a")
    assert sorted(split.edge_ids.train.tolist()) == [0, 2, 3]
    for each in (graph, split.graph):
        source = gb.ItemSampler(gb.HeteroItemSet({"a": gb.ItemSet(3, "seeds")}), 3)
        with pytest.raises(ValueError, match="which edge is which"):
            list(source.sample_neighbor(each, [-1]).fetch_feature(store, edge_feature_keys={"a:r:a": ["w"]}))
