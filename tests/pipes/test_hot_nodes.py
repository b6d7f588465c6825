import collections

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.support import assert_same, random_graph, random_typed_graph


def skewed_graph():
    """Node i is the source of an edge about 1 / i times as often as node 1."""
    rng = np.random.default_rng(0)
    return gb.from_edges(((1000 ** rng.random(8000)).astype(np.int64) - 1, rng.integers(1000, size=8000)), 1000)


def sampled(graph, items=None, **options):
    source = gb.DistributedItemSampler(
        items or gb.ItemSet(200, "seeds"), 8, shuffle=True, seed=0, **{"rank": 0, "world_size": 1} | options
    )
    return source.sample_neighbor(graph, [3, 3])


@pytest.mark.parametrize("num_batches", [3, 50])
def test_the_nodes_are_the_most_frequent_of_the_batches_that_were_counted(num_batches):
    graph, seen = skewed_graph(), []
    source = gb.ItemSampler(gb.ItemSet(1000, "seeds"), 8, shuffle=True).map(
        lambda batch: seen.append(batch.seeds) or batch
    )
    hot = gb.hot_nodes(source.sample_in_subgraph(graph), 0.05, num_batches=num_batches).tolist()
    counts = collections.Counter()
    for seeds in seen:
        counts.update({*seeds.tolist(), *graph.in_subgraph(seeds).sampled_csc.indices.tolist()})
    assert len(seen) == num_batches + 1 and len(set(hot)) == 50
    assert [counts[node] for node in hot] == sorted(counts.values(), reverse=True)[:50]


def test_all_ranks_and_later_stages_give_the_same_nodes_and_no_epoch_is_used():
    graph = skewed_graph()
    hot, pipe = gb.hot_nodes(sampled(graph), 0.1), sampled(graph, rank=2, world_size=3)
    unread = gb.BasicFeatureStore({})
    assert_same(gb.hot_nodes(gb.DataLoader(pipe.fetch_feature(unread, ["x"]).pad_to_fixed_size()), 0.1), hot)
    assert_same(list(pipe), list(sampled(graph, rank=2, world_size=3)))


def test_a_source_that_can_be_read_once_loses_no_batch():
    seeds = torch.arange(200).split(4)
    pipe = gb.pipe(gb.MiniBatch(seeds=own) for own in seeds).sample_neighbor(random_graph(), [0])
    assert [len(gb.hot_nodes(pipe, 1, num_batches=count)) for count in (2, 40, 1)] == [8, 160, 4]
    assert_same([batch.seeds for batch in pipe], list(seeds))


def test_each_type_has_its_share():
    pipe = sampled(random_typed_graph(), gb.HeteroItemSet({"u": gb.ItemSet(100, "seeds")}))
    assert {name: len(ids) for name, ids in gb.hot_nodes(pipe, 0.25).items()} == {"u": 30, "i": 20}
    assert {name: len(ids) for name, ids in gb.hot_nodes(pipe, 0).items()} == {"u": 0, "i": 0}
    with pytest.raises(ValueError, match="neighbour sampler"):
        gb.hot_nodes(pipe.datapipe, 0.5)


@pytest.mark.parametrize("policy", ["sieve", "s3-fifo", "lru", "clock"])
def test_the_first_of_the_list_fill_a_cache(policy):
    tables = {"a": torch.arange(1000.0), "b": -torch.arange(1000.0)}
    cached = gb.cpu_cached_feature({name: gb.TorchBasedFeature(own) for name, own in tables.items()}, 160, policy)
    hot = gb.hot_nodes(sampled(skewed_graph()), 0.1)
    cached["b"].preload(hot)
    assert_same(cached["b"].read(hot[:40]), tables["b"][hot[:40]])
    assert cached["b"].miss_rate == 0
    assert_same(cached["a"].read(hot[:40]), tables["a"][hot[:40]])
    assert cached["a"].miss_rate == 0.5
