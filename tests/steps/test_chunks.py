"""Small batches that are sampled in chunks are those that are sampled one by one."""

import itertools
import random

import pytest
import torch

import gbpipes as gb
from gbpipes.kernels.cpu import hops
from gbpipes.sampling import layers
from tests.pipes.loading import our_threads
from tests.steps.test_plan import STORE, printed
from tests.support import assert_same, random_graph, random_typed_graph

GRAPH = random_graph(200, 4000)


def source(seeds, size=4, names="seeds", **options):
    return gb.ItemSampler(gb.ItemSet(seeds, names=names), size, seed=0, **options)


def is_chunked(loader):
    return any("in chunks" in line for line in printed(loader))


@pytest.mark.parametrize("number", range(40))
def test_chunks_change_no_bit(number):
    one_of = random.Random(number).choice
    name, shape = one_of([("seeds", ()), ("seeds", ()), ("seed_nodes", ()), ("seeds", (2,))])
    seeds = torch.randint(200, (one_of([0, 3, 64, 131, 260]), *shape), dtype=one_of([torch.int32, torch.int64]))
    form, fanouts = one_of(["sample_neighbor", "sample_layer_neighbor"]), one_of([[1], [3, 10], [4, 2, 3]])
    graph, ending = one_of([GRAPH, gb.fused_csc_sampling_graph(GRAPH.csc_indptr, GRAPH.indices)]), one_of(range(3))

    def pipe():
        sampled = getattr(source((seeds, seeds), names=(name, "labels"), shuffle=True), form)(graph, fanouts)
        sampled = sampled.exclude_seed_edges(True) if shape else sampled
        sampled = sampled.fetch_feature(STORE, ["x"]) if ending else sampled
        return sampled.pad_to_fixed_size("worst_case") if ending == 2 and len(seeds) else sampled

    loader, plain = gb.DataLoader(pipe()), pipe()
    assert is_chunked(loader)
    assert_same([list(loader), list(loader)], [list(plain), list(plain)])


def test_a_chunk_is_one_kernel_call(monkeypatch):
    calls = []
    monkeypatch.setattr(layers, "sample_hops", lambda *given: calls.append(len(given[2])) or hops.sample_hops(*given))
    assert len(list(gb.DataLoader(source(160).sample_neighbor(GRAPH, [3, 3])))) == 40
    assert calls == [16, 16, 8]


def test_only_small_plain_batches_in_a_loader_that_chooses_its_threads_are_chunked():
    typed = gb.ItemSampler(gb.HeteroItemSet({"u": gb.ItemSet(9, names="seeds")}), 4)
    small = source(9).sample_neighbor(GRAPH, [3])
    assert not any(map(is_chunked, [small, gb.DataLoader(small, 0), gb.DataLoader(small, 2)]))
    for pipe in [
        source(9, 1024).sample_neighbor(GRAPH, [10]),
        source(9).sample_neighbor(GRAPH, [-1]),
        source(9).sample_neighbor(GRAPH, [3], replace=True),
        source(9).map(lambda batch: batch).sample_neighbor(GRAPH, [3]),
        typed.sample_neighbor(random_typed_graph(), [3]),
    ]:
        assert not is_chunked(gb.DataLoader(pipe))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["found by the kernel", "found before it"])
def test_a_bad_seed_is_reported_after_the_batches_before_it(dtype):
    seeds, delivered = torch.arange(200, dtype=dtype), []
    seeds[85] = 777
    with pytest.raises(IndexError, match="777"):
        delivered.extend(gb.DataLoader(source(seeds).sample_neighbor(GRAPH, [3])))
    assert_same(delivered, list(itertools.islice(source(seeds).sample_neighbor(GRAPH, [3]), 21)))
    assert not our_threads()


def test_it_resumes_within_a_chunk_and_ends_its_thread_with_the_loop():
    first, second, whole = (gb.DataLoader(source(200, shuffle=True).sample_neighbor(GRAPH, [3])) for _ in range(3))
    for i, _ in enumerate(first):
        if i == 20:
            second.load_state_dict(first.state_dict())
            break
    assert not our_threads()
    assert_same(list(second), list(whole)[21:])


def test_a_warning_comes_once():
    timed = source((torch.arange(200), torch.arange(200)), names=("seeds", "timestamp"))
    with pytest.warns(gb.GBWarning, match="timestamp") as said:
        assert len(list(gb.DataLoader(timed.sample_neighbor(GRAPH, [3])))) == 50
    assert len(said) == 1
