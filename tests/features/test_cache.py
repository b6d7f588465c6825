import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.features import cpu_cache
from gbpipes.features.base import requires_grad
from tests.features.reference_policies import POLICIES


class Recording(gb.Feature):
    """A user's feature in the old dialect, which has no count()."""

    def __init__(self, table):
        self.table, self.asked, self.after_read = table, [], lambda: None

    def read(self, ids=None):
        self.asked += ids.tolist()
        rows = self.table[ids]
        self.after_read()
        return rows

    def update(self, value, ids=None):
        self.table[slice(None) if ids is None else ids] = value


def numbered(count, width=3, first=0):
    return torch.arange(first, first + count).view(-1, 1).repeat(1, width)


def cached(table, rows, policy=None):
    return gb.cpu_cached_feature(gb.TorchBasedFeature(table), rows * table[0].nbytes, policy)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("capacity", [0, 1, 2, 7, 40])
def test_misses_are_those_of_the_reference_policy(policy, capacity):
    rng, table = np.random.default_rng(capacity), numbered(150)
    slow, reference = Recording(table), POLICIES[policy](capacity)
    feature = gb.cpu_cached_feature(slow, capacity * table[0].nbytes, policy)
    misses = queries = 0
    for _ in range(400):
        ids = (rng.zipf(1.3, rng.choice([0, 1, 1, 3, 8, 60])) % 150).tolist()
        slow.asked = []
        assert torch.equal(feature.read(torch.tensor(ids, dtype=torch.int32)), table[ids])
        assert slow.asked == reference.read(ids)
        misses, queries = misses + len(slow.asked), queries + len(ids)
    assert feature.miss_rate == misses / queries


@pytest.mark.parametrize(("policy", "victim"), [("lru", "b"), ("clock", "c"), ("sieve", "c"), (None, "c")])
def test_worked_example(policy, victim):
    feature = cached(numbered(4), 3, policy)
    for name in "abbcad":  # LRU goes by the last use; the others spare whatever was hit
        feature.read(torch.tensor(["abcd".index(name)]))
    assert feature._feature.query(torch.arange(4))[2].tolist() == ["abcd".index(victim)]
    assert feature._feature._policy == (policy or "sieve")


def test_s3_fifo_keeps_its_working_set_through_a_scan():
    feature = cached(numbered(1000), 50, "s3-fifo")
    for ids in (torch.arange(40), torch.arange(40), torch.arange(40, 1000)):
        feature.read(ids)
    assert len(feature._feature.query(torch.arange(40))[2]) == 0


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("row", [(), (1,), (2, 3), (700,)])
def test_values_never_change(dtype, row):
    generator = torch.Generator().manual_seed(0)
    table = torch.randint(0, 2 if dtype == torch.bool else 99, (50, *row), generator=generator).to(dtype)
    feature = cached(table, 20)
    for _ in range(5):
        ids = torch.randint(50, (30,), generator=generator)
        assert torch.equal(feature.read(ids), table[ids])
    assert 0 < feature.miss_rate < 1
    assert (feature.size(), feature.count()) == (row, 50)


def test_miss_rate_is_zero_before_the_first_read_and_a_whole_read_passes_the_cache():  # T18
    table = numbered(5)
    feature = gb.cpu_cached_feature(gb.TorchBasedFeature(table, {"a": 1}), 100)
    assert feature.read() is table
    assert (feature.miss_rate, feature.metadata(), feature.is_pinned()) == (0, {"a": 1}, False)


def test_capacity_is_rounded_up_to_a_row():
    assert [gb.bytes_to_number_of_items(size, torch.zeros(1, 6)) for size in (0, 1, 24, 25)] == [0, 1, 1, 2]
    assert gb.cpu_cached_feature(gb.TorchBasedFeature(torch.zeros(9, 6)), 25).cache_size_in_bytes == 48


def test_a_result_is_the_callers_own():
    feature = cached(numbered(4), 4)
    for _ in range(2):
        feature.read(torch.arange(4)).fill_(-1)
    assert torch.equal(feature.read(torch.arange(4)), numbered(4))


@pytest.mark.parametrize("policy", POLICIES)
def test_features_that_share_a_cache_keep_their_own_rows_through_updates(policy):  # T18
    rng = np.random.default_rng(0)
    tables = {"a": numbered(10), "none": numbered(0), "b": numbered(20, first=100)}
    fallbacks = {name: gb.TorchBasedFeature(table.clone()) for name, table in tables.items()}
    features = gb.wrap_with_cached_feature(gb.CPUCachedFeature, fallbacks, 15 * 24, policy)
    assert features["a"]._feature is features["b"]._feature
    for step in range(300):
        name = "ab"[rng.integers(2)]
        ids = torch.from_numpy(rng.permutation(len(tables[name]))[:4])
        if step % 5 == 0:
            tables[name][ids] = value = numbered(4, first=1000 * step)
            features[name].update(value, ids)
        elif step % 37 == 0:
            tables[name] = -tables[name]
            features[name].update(tables[name].clone())
        assert torch.equal(features[name].read(ids), tables[name][ids])
        assert torch.equal(fallbacks[name].read(), tables[name])
    assert features["a"]._feature is features["b"]._feature
    assert features["a"].miss_rate == features["b"].miss_rate < 0.9


@pytest.mark.parametrize("table", [numbered(30, first=7), torch.rand(4, 2, 2)])
def test_replacing_the_table_by_another_shape_disturbs_no_neighbour(table):
    features = gb.cpu_cached_feature({n: gb.TorchBasedFeature(numbered(4, first=100 * n)) for n in (0, 1)}, 999)
    for feature in features.values():
        feature.read(torch.arange(4))
    features[0].update(table)
    for _ in range(2):
        assert torch.equal(features[0].read(torch.arange(len(table))), table)
        assert torch.equal(features[1].read(torch.arange(4)), numbered(4, first=100))


def test_an_id_out_of_range_never_finds_a_neighbours_row():
    features = gb.cpu_cached_feature({name: gb.TorchBasedFeature(numbered(4)) for name in "ab"}, 999)
    for feature in features.values():
        feature.read(torch.arange(4))
    for name, bad in (("a", 4), ("b", -1)):
        with pytest.raises(IndexError, match=f"{bad} is out of range"):
            features[name].read(torch.tensor([bad]))
    with pytest.raises(IndexError, match="-1"):
        gb.cpu_cached_feature(Recording(numbered(4)), 99).read(torch.tensor([-1]))


def test_an_update_during_a_read_is_not_undone_by_it():
    slow = Recording(numbered(4))
    feature, ids = gb.cpu_cached_feature(slow, 999), torch.tensor([2])
    slow.after_read = lambda: feature.update(numbered(1, first=50), ids)
    feature.read(ids)
    slow.after_read = lambda: None
    assert feature.read(ids).tolist() == [[50] * 3]


def test_a_row_evicted_while_it_is_being_copied_is_read_again(monkeypatch):
    feature, exchange = cached(numbered(9), 2), cpu_cache.exchange_rows
    feature.read(torch.tensor([0, 1]))

    def interrupted(*args, **kwargs):
        monkeypatch.undo()
        feature.read(torch.tensor([5, 6, 7]))
        exchange(*args, **kwargs)

    monkeypatch.setattr(cpu_cache, "exchange_rows", interrupted)
    assert torch.equal(feature.read(torch.tensor([0, 1])), numbered(2))


@pytest.mark.parametrize("policy", POLICIES)
def test_threads_get_right_rows_and_every_query_is_counted(policy):
    table = numbered(3000, width=64)
    feature, start = cached(table, 1000, policy), threading.Barrier(6)

    def work(seed):
        generator = torch.Generator().manual_seed(seed)
        start.wait()
        batches = (torch.randint(3000, (1000,), generator=generator) for _ in range(40))
        return all(torch.equal(feature.read(ids), table[ids]) for ids in batches)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))
    assert feature._feature.total_queries == 6 * 40 * 1000


def test_query_then_replace_equals_query_and_replace():
    table = numbered(30)
    by_hand, at_once = (gb.CPUFeatureCache((8, 3), torch.int64, "lru", num_parts=2) for _ in range(2))
    for keys in torch.randint(30, (20, 5), generator=torch.Generator().manual_seed(0)):
        values, index, missing, offsets = by_hand.query(keys, 2**40)
        by_hand.replace(missing, table[missing], offsets, 2**40)
        values[index] = table[missing]
        assert torch.equal(values, table[keys])
        assert torch.equal(at_once.query_and_replace(keys, table.__getitem__, 2**40), table[keys])
    assert 0 < by_hand.miss_rate == at_once.miss_rate < 1


def test_a_pickled_cache_starts_empty_and_is_still_shared():
    features = gb.cpu_cached_feature({name: gb.TorchBasedFeature(numbered(4)) for name in "ab"}, 999, "clock")
    features["a"].read(torch.arange(4))
    copies = pickle.loads(pickle.dumps(features))
    assert copies["a"]._feature is copies["b"]._feature
    assert torch.equal(copies["a"].read(torch.arange(4)), numbered(4))
    assert (copies["a"].miss_rate, copies["a"]._feature._policy) == (1, "clock")


def test_bad_arguments_are_refused():
    feature, cache = gb.TorchBasedFeature(numbered(4)), gb.CPUFeatureCache((2, 3), torch.int64)
    with pytest.raises(AssertionError, match="one shape and dtype"):
        gb.cpu_cached_feature({"a": feature, "b": gb.TorchBasedFeature(numbered(4, width=2))}, 99)
    with pytest.raises(ValueError, match="'sieve'.*'fifo'"):
        gb.cpu_cached_feature(feature, 99, "fifo")
    with pytest.raises(ValueError, match="at least 0"):
        gb.cpu_cached_feature(feature, -1)
    with pytest.raises(MemoryError, match="smaller"):
        gb.CPUFeatureCache((2**29, 2**20), torch.float32)
    with pytest.raises(TypeError, match="TorchBasedFeature"):
        gb.cpu_cached_feature(numbered(4), 99)
    with pytest.raises(TypeError, match="CPUFeatureCache"):
        gb.CPUCachedFeature(feature, 99)
    with pytest.raises(ValueError, match=r"shape \(1, 3\) and dtype torch.int64"):
        cache.replace(torch.tensor([0]), torch.zeros(1, 3))
    with pytest.raises(ValueError, match="gradient"), pytest.warns(gb.GBWarning, match="optimiser step"):
        cached(torch.zeros(4, 2, requires_grad=True), 2).read(torch.tensor([0]))


@pytest.mark.cuda
def test_a_pinned_cache_answers_ids_on_a_gpu():
    feature = gb.cpu_cached_feature(gb.TorchBasedFeature(numbered(9)), 99, pin_memory=True)
    assert feature.is_pinned() and feature.read(torch.arange(3)).is_pinned()
    assert torch.equal(feature.read(torch.arange(9).cuda()), numbered(9).cuda())


def test_a_cache_far_larger_than_its_table_takes_little_memory():
    labels = torch.arange(100, dtype=torch.int8)
    cached = gb.cpu_cached_feature(gb.TorchBasedFeature(labels), 4 * 2**30)
    assert cached.cache_size_in_bytes <= 2**20
    assert [cached.read(torch.arange(100)).tolist() for _ in range(2)] == [labels.tolist()] * 2
    assert cached.miss_rate == 0.5


def test_a_table_that_requires_gradients_is_known_through_a_cache():
    trained = torch.zeros(4, 2, requires_grad=True)
    feature = cached(trained.detach(), 2)
    assert not requires_grad(feature) and not requires_grad(gb.Feature())
    with pytest.warns(gb.GBWarning, match="optimiser step"):
        feature.update(trained)
    assert requires_grad(feature) and requires_grad(gb.TorchBasedFeature(trained))
