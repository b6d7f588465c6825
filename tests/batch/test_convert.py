"""`to_minibatch` undoes `to_sample`, whether or not it has the first batch to copy from."""

import pytest
import torch
from torch.utils._pytree import tree_flatten

import gbpipes as gb
from gbpipes.batch.convert import to_minibatch, to_sample
from gbpipes.core.sample import Fill
from tests.compat.pinned_pipes import PIPES
from tests.sampling.frequencies import source
from tests.support import assert_same, random_graph


@pytest.mark.filterwarnings("ignore::gbpipes.GBWarning")
def test_the_round_trip_loses_nothing():
    firsts = {name: next(iter(build()[-1]), None) for name, build in PIPES.items() if "error" not in name}
    batches = {name: batch for name, batch in firsts.items() if isinstance(batch, gb.MiniBatch)}
    assert len(batches) > 250
    for name, batch in batches.items():
        sample = to_sample(batch)
        assert_same(to_minibatch(sample), batch, name)
        if type(batch) is gb.MiniBatch and all(
            len(path) == 1 or path[0].endswith("_features") for path in sample.attributes
        ):
            layers = sample.layers and tuple(layer._replace(origin=None) for layer in sample.layers)
            assert_same(to_minibatch(sample._replace(origin=None, layers=layers)), batch, name)


def test_subclasses_and_other_attributes_come_through_untouched():
    class Mine(gb.MiniBatch):
        pass

    graph, note = random_graph(), object()
    batch = Mine(seeds=[1, 2], sampled_subgraphs=[graph.in_subgraph(torch.tensor([1])), note])
    batch.nested = {"tensors": (torch.ones(2), note)}
    again = to_minibatch(to_sample(batch))
    assert type(again) is Mine and all(vars(again)[name] is value for name, value in vars(batch).items())


@pytest.mark.filterwarnings("ignore:Unknown item name")
def test_every_attribute_knows_its_axis_and_its_padding():
    graph, store = random_graph(), gb.BasicFeatureStore({("edge", None, "e"): torch.ones(1500)})
    pipe = source([0, 1], labels=[3, 4], mine=[5, 6]).sample_random_walk(graph, 2)
    (batch,) = pipe.sample_neighbor(graph, [2], disjoint=True).fetch_feature(store, None, ["e"])
    assert {path: attribute[1:] for path, attribute in to_sample(batch).attributes.items()} == {
        ("labels",): ("seeds", Fill.LABEL),
        ("mine",): ("seeds", Fill.ZERO),
        ("walks",): ("seeds", Fill.MINUS_ONE),
        ("owners",): ("nodes:0", Fill.NO_OWNER),
        ("edge_features", 0, None, "e"): ("edges:0", Fill.ZERO),
    }


FEATURE_FORMS = {
    "bare node tensor": lambda batch: {"node_features": batch.input_nodes},
    "type of None": lambda batch: {"node_features": {(None, "n"): batch.input_nodes}},
    "store key": lambda batch: {"node_features": {("node", None, "n"): batch.input_nodes}},
    "bare edge tensors": lambda batch: {"edge_features": [batch.edge_ids(0), batch.edge_ids(1)]},
    "layers without features": lambda batch: {"edge_features": [None, {"e": batch.edge_ids(1)}]},
    "fewer than layers": lambda batch: {"edge_features": [{"e": batch.edge_ids(0)}]},
}


@pytest.mark.parametrize("form", FEATURE_FORMS.values(), ids=FEATURE_FORMS)
@pytest.mark.filterwarnings("ignore:To choose fixed sizes")
def test_features_keep_the_form_that_a_user_gave_them(form):
    def set_features(batch):
        vars(batch).update(form(batch))
        return batch

    graph = gb.from_edges(([0, 1, 2, 3, 2], [1, 2, 3, 0, 1]))
    pipe = source([[0, 1], [2, 3]]).sample_neighbor(graph, [-1, -1]).transform(set_features)
    (negatives,), (excluded,) = pipe.sample_uniform_negative(graph, 1), pipe.exclude_seed_edges()
    (padded,) = pipe.pad_to_fixed_size()
    for batch in (negatives, excluded, padded, padded.unpad()):
        for name, expected in form(batch).items():
            found, expected = (tree_flatten(value) for value in (getattr(batch, name), expected))
            assert found[1] == expected[1]
            for left, right in zip(found[0], expected[0]):
                assert left is right or (left.shape == right.shape if batch is padded else torch.equal(left, right))
    (fetched,) = pipe.fetch_feature(gb.BasicFeatureStore({("node", None, "x"): torch.ones(4)}), ["x"])
    assert [*fetched.node_features] == ["x"] and fetched.edge_features == [{}, {}]


def test_edge_features_that_are_no_list_are_carried_along():
    batch = gb.MiniBatch(seeds=torch.tensor([[0, 1]]), edge_features={"e": torch.ones(2)})
    (result,) = gb.pipe([batch]).sample_uniform_negative(random_graph(), 1)
    assert result.edge_features is batch.edge_features


def test_a_list_of_two_scalar_tensors_is_two_nodes():
    (batch,) = gb.pipe([gb.MiniBatch(seeds=[*torch.tensor([4, 7])])]).sample_neighbor(random_graph(), [0])
    assert batch.input_nodes.tolist() == [4, 7]


@pytest.mark.filterwarnings("ignore:To choose fixed sizes")
def test_padding_gives_no_mask_for_input_nodes_that_were_removed():
    def remove(batch):
        batch.input_nodes = None
        return batch

    (batch,) = source([0, 1]).sample_neighbor(random_graph(), [2]).transform(remove).pad_to_fixed_size()
    assert batch.input_nodes is None and batch.input_nodes_mask is None
