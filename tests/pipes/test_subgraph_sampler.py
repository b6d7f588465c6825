"""Samplers and transformers that users write."""

import pytest
import torch
from torch import tensor

import gbpipes as gb
from tests.support import assert_same, plain, random_graph, random_typed_graph

GRAPH = random_graph()
PAIRS = torch.arange(24).view(-1, 2) % 17


def source(name="seeds", items=PAIRS):
    return gb.ItemSampler(gb.ItemSet(items, names=name), 4, seed=0)


def one_hop(seeds, fanout=-1):
    hop = GRAPH.sample_neighbors(seeds, tensor([fanout]))
    rows, edges = gb.unique_and_compact_csc_formats(hop.sampled_csc, seeds.to(hop.sampled_csc.indices.dtype))
    return rows, [gb.SampledSubgraphImpl(edges, seeds, rows, hop.original_edge_ids)]


class OneArgument(gb.SubgraphSampler):
    def sample_subgraphs(self, seeds):
        return one_hop(seeds)


class TwoArguments(gb.SubgraphSampler):
    def sample_subgraphs(self, seeds, seeds_timestamp):
        assert seeds_timestamp is None
        return one_hop(seeds)


class ThreeArguments(gb.SubgraphSampler):
    def sample_subgraphs(self, seeds, seeds_timestamp, seeds_pre_time_window=None):
        return one_hop(seeds)


class Staged(gb.SubgraphSampler):
    def sampling_stages(self, datapipe, graph, fanouts, deduplicate=True):
        for fanout in reversed(fanouts):
            datapipe = datapipe.sample_per_layer(graph.sample_neighbors, fanout, False, None)
            datapipe = datapipe.compact_per_layer(deduplicate)
        return datapipe


def test_the_base_raises_when_iterated():
    for pipe in (gb.SubgraphSampler(source()), source().sample_subgraph()):
        with pytest.raises(NotImplementedError, match="must override"):
            list(pipe)
    with pytest.raises(TypeError, match="sampling_stages"):
        gb.SubgraphSampler(source(), GRAPH)


@pytest.mark.parametrize("stage", [OneArgument, TwoArguments, ThreeArguments])
@pytest.mark.parametrize("name", ["seeds", "node_pairs"])
def test_an_override_gets_the_arguments_that_it_takes(stage, name):
    assert plain(list(stage(source(name)))) == plain(list(source(name).sample_neighbor(GRAPH, [-1])))


@pytest.mark.parametrize("deduplicate", [False, True])
@pytest.mark.parametrize("name", ["seeds", "node_pairs"])
@pytest.mark.parametrize("typed", [False, True])
def test_stages_by_layer_equal_the_built_in_sampler(typed, name, deduplicate):
    graph = random_typed_graph() if typed else GRAPH
    items = gb.ItemSet(PAIRS, names=name)
    pipe = gb.ItemSampler(gb.HeteroItemSet({"u:f:u": items}) if typed else items, 4)
    expected = list(pipe.sample_neighbor(graph, [-1, -1], deduplicate=deduplicate))
    assert plain(list(Staged(pipe, graph, [-1, -1], deduplicate=deduplicate))) == plain(expected)


def test_users_samplers_repeat_at_any_number_of_threads():
    class Random(gb.SubgraphSampler):
        def sample_subgraphs(self, seeds):
            return one_hop(seeds, 2)

    same_seeds = PAIRS[:4].repeat(3, 1)
    for build in (Random, lambda pipe: Staged(pipe, GRAPH, [2, 2])):
        alone, pooled = (list(gb.DataLoader(build(source(items=same_seeds)), num_workers=n)) for n in (0, 3))
        assert_same(pooled, alone)
        assert plain(alone[0]) != plain(alone[1])


def test_a_built_in_sampler_can_be_extended():
    class Marked(gb.NeighborSampler):
        def sample_subgraphs(self, seeds, seeds_timestamp):
            nodes, layers = super().sample_subgraphs(seeds, seeds_timestamp)
            return nodes, layers[::-1]

    class Restaged(gb.NeighborSampler):
        def sampling_stages(self, datapipe, graph, fanouts, replace, prob_name, deduplicate, sampler):
            for fanout in reversed(fanouts):
                datapipe = datapipe.sample_per_layer(sampler, fanout, replace, prob_name).compact_per_layer(deduplicate)
            return datapipe

    expected = list(source().sample_neighbor(GRAPH, [0, -1]))
    assert plain(list(Restaged(source(), GRAPH, [0, -1]))) == plain(expected)
    for batch, whole in zip(Marked(source(), GRAPH, [0, -1]), expected, strict=True):
        assert_same(batch.sampled_subgraphs[::-1], whole.sampled_subgraphs)


@pytest.mark.filterwarnings("ignore:To choose fixed sizes")
def test_users_layers_can_be_fetched_excluded_and_padded():
    store = gb.BasicFeatureStore({("node", None, "x"): torch.arange(200.0), ("edge", None, "e"): torch.arange(1500.0)})

    def finish(pipe):
        return [b.unpad() for b in pipe.exclude_seed_edges().fetch_feature(store, ["x"], ["e"]).pad_to_fixed_size()]

    expected = plain(finish(source().sample_neighbor(GRAPH, [-1])))
    assert plain(finish(OneArgument(source()))) == plain(finish(Staged(source(), GRAPH, [-1]))) == expected


def test_a_transformer_takes_anything_and_must_return_a_minibatch():
    class Wrap(gb.MiniBatchTransformer):
        def __init__(self, datapipe):
            super().__init__(datapipe, self.wrap)

        def wrap(self, ids):
            return gb.MiniBatch(seeds=ids)

    assert plain(list(Wrap([tensor([1])]).transform())) == [{"seeds": [1]}]
    with pytest.raises(AssertionError, match="must return a MiniBatch"):
        list(source().transform(lambda batch: batch.seeds))


def test_mistakes_are_named():
    class Forgetful(gb.SubgraphSampler):
        def sample_subgraphs(self, seeds):
            one_hop(seeds)

    with pytest.raises(TypeError, match="returned None"):
        list(Forgetful(source()))
    with pytest.raises(ValueError, match="after sample_per_layer"):
        list(source().compact_per_layer(True))
    with pytest.raises(TypeError, match="callable"):
        source().sample_per_layer(GRAPH, 2)
