import copy
import dataclasses
import pickle

import pytest
import torch
from torch import tensor

import gbpipes as gb
from gbpipes.core.record import tensors_in
from tests.support import assert_same, plain, small_graph

PAIRS = tensor([0, 1]), tensor([2, 3])
NEGATIVES = tensor([[4, 5], [6, 7]])


def sampled(**fields):
    (batch,) = gb.pipe([gb.MiniBatch(**fields)]).sample_neighbor(small_graph(), [-1, -1])
    batch.set_node_features({"x": torch.ones(len(batch.input_nodes), 2)})
    batch.extra = torch.ones(1)
    return batch


def left_behind(batch):
    return {name for name, value in vars(batch).items() if any(leaf.is_cpu for leaf in tensors_in(value))}


def test_an_empty_batch():
    batch = gb.MiniBatch()
    assert all(getattr(batch, field.name) is None for field in dataclasses.fields(batch))
    assert (batch.num_layers(), batch.node_ids(), batch.blocks) == (0, None, None)
    assert (batch.positive_node_pairs, batch.negative_node_pairs, batch.node_pairs_with_labels) == (None,) * 3
    assert not hasattr(batch, "timestamp")


def test_fields_are_keywords_and_any_attribute_can_be_set_later():
    with pytest.raises(TypeError, match="no field 'seed'"):
        gb.MiniBatch(seed=tensor([0]))
    with pytest.raises(TypeError):
        gb.MiniBatch(tensor([0]))
    batch = sampled(seeds=tensor([2, 0]))
    batch.set_edge_features([{}, {}])
    assert (batch.num_layers(), batch.edge_features, batch.extra) == (2, [{}, {}], 1)
    assert batch.node_ids() is batch.input_nodes and batch.edge_ids(1).tolist() == [3, 4, 0, 1]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_copies(duplicate):
    batch = sampled(node_pairs=PAIRS)
    assert_same(duplicate(batch), batch)


def test_final_names_are_views_of_old_ones():
    assert gb.MiniBatch(seed_nodes=tensor([3, 1])).seeds.tolist() == [3, 1]
    batch = gb.MiniBatch(node_pairs=PAIRS, negative_dsts=NEGATIVES)
    assert batch.seeds.tolist() == [[0, 2], [1, 3], [0, 4], [0, 5], [1, 6], [1, 7]]
    assert (batch.indexes.tolist(), batch.labels, batch.compacted_seeds) == ([0, 1, 0, 0, 1, 1], None, None)
    batch = sampled(node_pairs=PAIRS, negative_srcs=NEGATIVES % 5)
    assert torch.equal(batch.input_nodes[batch.compacted_seeds], batch.seeds)


@pytest.mark.parametrize(
    ("sides", "sources", "destinations"),
    [
        (["dsts"], [[0, 0], [1, 1]], [[4, 5], [6, 7]]),
        (["srcs"], [[4, 5], [6, 7]], [[2, 2], [3, 3]]),
        (["srcs", "dsts"], [[4, 5], [6, 7]], [[4, 5], [6, 7]]),
    ],
)
def test_old_views_of_links(sides, sources, destinations):
    fields = {"compacted_node_pairs": PAIRS, **{f"compacted_negative_{side}": NEGATIVES for side in sides}}
    expected = [[0, 1, *sources[0], *sources[1]], [2, 3, *destinations[0], *destinations[1]]]
    batch = gb.MiniBatch(**fields)
    assert batch.positive_node_pairs is PAIRS
    assert plain(batch.negative_node_pairs) == [sources, destinations]
    assert plain(batch.node_pairs_with_labels) == [expected, [1, 1, 0, 0, 0, 0]]
    assert batch.node_pairs_with_labels[1].dtype == torch.float32

    typed = gb.MiniBatch(**{name: {"a:r:b": value} for name, value in fields.items()})
    assert plain(typed.negative_node_pairs) == {"a:r:b": [sources, destinations]}
    assert plain(typed.node_pairs_with_labels) == [{"a:r:b": expected}, {"a:r:b": [1, 1, 0, 0, 0, 0]}]
    assert typed.node_pairs_with_labels[1]["a:r:b"].dtype == torch.int64

    batch.labels = tensor([5, 6])
    assert plain(batch.node_pairs_with_labels) == [[[0, 1], [2, 3]], [5, 6]]


def test_pairs_without_negatives_or_labels_have_no_labelled_view():
    batch = gb.MiniBatch(compacted_node_pairs=PAIRS)
    assert batch.negative_node_pairs is None and batch.node_pairs_with_labels is None


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"seeds": tensor([2]), "labels": tensor([1])}, set()),
        ({"seed_nodes": tensor([2]), "labels": tensor([1])}, {"seed_nodes", "input_nodes", "extra"}),
        ({"seed_nodes": tensor([2])}, {"input_nodes", "extra"}),
        (
            {"node_pairs": PAIRS, "negative_dsts": NEGATIVES % 5},
            {"node_pairs", "negative_dsts", "input_nodes", "extra"},
        ),
    ],
)
def test_the_old_dialect_moves_only_what_a_model_reads(fields, expected):
    (moved,) = gb.pipe([sampled(**fields)]).copy_to("meta")
    assert left_behind(moved) == expected
    for stage in (
        lambda p: p.copy_to("meta", ["input_nodes"]),
        lambda p: p.copy_to("meta", extra_attrs=["input_nodes"]),
    ):
        (moved,) = stage(gb.pipe([sampled(**fields)]))
        assert left_behind(moved) == expected - {"input_nodes"}
    batch = sampled(**fields)
    assert batch.to("meta") is batch and left_behind(batch) == expected


def test_seeds_move_before_sampling():
    for batch in (gb.MiniBatch(seed_nodes=tensor([2]), labels=tensor([1])), gb.MiniBatch(node_pairs=PAIRS)):
        assert left_behind(batch.to("meta")) == set()


def test_copy_to_walks_containers():
    (moved,) = gb.pipe([{"a": [tensor(1), (tensor(2), "text")]}]).copy_to("meta", True)
    assert moved["a"][0].is_meta and moved["a"][1][0].is_meta and moved["a"][1][1] == "text"


def test_printing_lists_the_dialects_fields_and_changes_nothing():
    old, final = sampled(seed_nodes=tensor([2])), sampled(seeds=tensor([2]))
    before = copy.deepcopy(final)
    assert "node_pairs=None" in repr(old) and "compacted_seeds" not in repr(old)
    assert "compacted_seeds=None" in repr(final) and "node_pairs" not in repr(final) and "extra=" in repr(final)
    assert_same(final, before)
