"""`to_minibatch` undoes `to_sample`, whether or not it has the first batch to copy from."""

import pytest
import torch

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
