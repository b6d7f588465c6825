import pickle

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.gpu.support import assert_same_as_cpu


def table(rows=100, start=0):
    return torch.arange(start, start + rows * 2.0).view(rows, 2)


def feature(rows=100, start=0):
    return gb.TorchBasedFeature(table(rows, start)).pin_memory_()


@pytest.mark.parametrize("rows", [0, 1, 21, 100])
def test_reads_and_updates_match_the_table(cuda, rows):
    rng, truth, cached = np.random.default_rng(rows), table(), gb.GPUCachedFeature(feature(), rows)
    assert cached.miss_rate == 0 and cached.cache_size_in_bytes == 8 * rows
    for turn in range(6):
        ids = torch.from_numpy(rng.zipf(1.2, size=50) % 100)
        assert_same_as_cpu(cached.read(ids.cuda()), truth[ids])
        changed = ids.unique()[:5]
        truth[changed] = -1.0 - turn
        cached.update(truth[changed].cuda(), changed.cuda())
        assert (cached._feature._keys >= 0).sum().item() <= rows
    assert cached.read(ids).equal(truth[ids]) and cached.read().equal(truth)
    assert (cached.miss_rate < 1) == (rows > 0) or rows == 1


def test_a_table_that_fits_misses_once(cuda):
    cached = gb.gpu_cached_feature(feature(37), 37 * 8 - 3)
    for _ in range(4):
        cached.read(torch.arange(37).cuda())
    assert cached.miss_rate == 0.25


@pytest.mark.parametrize("place", ["pinned", "cuda"])
def test_hot_nodes_fill_a_cache(cuda, place):
    graph = gb.from_edges((np.arange(300) % 10 * 7, np.arange(300) // 3), 100)
    hot = gb.hot_nodes(gb.ItemSampler(gb.ItemSet(100, "seeds"), 4, shuffle=True, seed=0).sample_in_subgraph(graph), 0.3)
    cached = gb.GPUCachedFeature(gb.TorchBasedFeature(table()).to(place), 10)
    cached.preload(hot)
    assert_same_as_cpu(cached.read(torch.arange(0, 70, 7).cuda()), table()[0:70:7])
    assert len(hot) == 30 and cached.miss_rate == 0


def test_the_least_recently_used_row_leaves(cuda):
    cache = gb.GPUCache((3, 2), torch.float32)
    for key in (5, 6, 7):
        cache.replace(torch.tensor([key, key]).cuda(), table(2, key).cuda())
    cache.query(torch.tensor([5]).cuda())
    cache.replace(torch.tensor([2**40]).cuda(), table(1).cuda())
    values, index, keys = cache.query(torch.tensor([5, 6, 7, 2**40]).cuda())
    assert (index.tolist(), keys.tolist()) == ([1], [6])
    assert values.cpu()[[0, 2, 3]].tolist() == [[7, 8], [9, 10], [0, 1]]
    assert pickle.loads(pickle.dumps(cache)).query(keys + 1)[1].tolist() == [0]


def test_features_that_share_a_cache_stay_apart(cuda):
    cached, ids = gb.gpu_cached_feature({"a": feature(4), "b": feature(4, 50)}, 1000), torch.tensor([1]).cuda()
    assert [cached[name].read(ids).tolist() for name in "ab"] == [[[2, 3]], [[52, 53]]]
    cached["b"].update(torch.zeros(1, 2), ids)
    assert [cached[name].read(ids).tolist() for name in "ab"] == [[[2, 3]], [[0, 0]]]
    cached["a"].update(table(4, 9))
    assert cached["a"].read(ids).tolist() == [[11, 12]]
    with pytest.raises(IndexError):
        cached["a"].read(ids + 3)


def test_streams_share_a_cache(cuda):
    cached, ids = gb.GPUCachedFeature(feature(), cache_size=8), torch.tensor([1, 2])
    cached.read(ids.cuda())
    with cuda.stream(cuda.Stream()):
        assert_same_as_cpu(cached.read(ids.cuda()), table()[ids])


def test_sizes_and_bad_arguments(cuda):
    assert gb.GPUCachedFeature(feature(), max_cache_size_in_bytes=20).cache_size_in_bytes == 24
    with pytest.raises(TypeError, match="exactly one"):
        gb.GPUCachedFeature(feature(), 3, max_cache_size_in_bytes=20)
    with pytest.raises(ValueError, match="shape"):
        gb.GPUFeatureCache((3, 2), torch.float32).replace(torch.tensor([1]), torch.ones(1, 3))
    with pytest.raises(TypeError, match="reader_fn"):
        gb.GPUFeatureCache((3, 2), torch.float32).query_and_replace(torch.tensor([1]), table())


@pytest.mark.parametrize("place", ["pinned", "cuda"])
def test_a_read_that_misses_waits_for_the_gpu_once(simulator, place):
    cached, ids = gb.GPUCachedFeature(gb.TorchBasedFeature(table()).to(place), 20), torch.arange(60) * 7 % 45
    cached.read(ids[:9].cuda())
    given = ids.cuda()
    simulator.clear_counts()
    rows = cached.read(given)
    assert (simulator.counts["read_backs"], simulator.counts["event_waits"]) == (1, 0)
    assert_same_as_cpu(rows, table()[ids])
    assert 0.5 < cached.miss_rate < 1


@pytest.mark.parametrize("bad", [-1, 100, 2**63 - 1])
def test_a_bad_id_is_named_and_not_counted(cuda, bad):
    cached = gb.GPUCachedFeature(feature(), gb.GPUFeatureCache((8, 2), torch.float32), offset=1)
    with pytest.raises(IndexError, match=f"Feature row {bad} is out of range: valid IDs are 0 to 99"):
        cached.read(torch.tensor([3, bad]).cuda())
    with pytest.raises(IndexError, match="Cache key -1"):
        cached._feature.query(torch.tensor([-1], dtype=torch.int32).cuda())
    assert cached._feature.total_queries == 0


def test_a_fallback_that_shrank_behind_the_cache_still_checks_its_ids(cuda):
    fallback = feature()
    cached = gb.GPUCachedFeature(fallback, 8)
    fallback.update(table(5).cuda())
    with pytest.raises(IndexError, match="valid IDs are 0 to 4"):
        cached.read(torch.tensor([9]).cuda())
