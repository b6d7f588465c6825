"""Graphs at the edges of what arrays can hold."""

import mmap
import random

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.core.csc import Parts
from gbpipes.graph.fused import from_parts
from tests.sampling import plain_reference as reference
from tests.sampling.frequencies import only, source
from tests.support import assert_same

HUB = 10_000_000


@pytest.fixture(scope="module")
def hub():
    """Edge i runs from node 1 + i % 1000 to node 0 at time i. Node 1001 has no edge."""
    indptr = torch.tensor([0] + [HUB] * 1002, dtype=torch.int32)
    times = torch.arange(HUB)
    attributes = {"t": times, "w": (times % 2).float()}
    return gb.fused_csc_sampling_graph(indptr, (times % 1000 + 1).int(), edge_attributes=attributes)


@pytest.mark.parametrize("form", ["sample_neighbor", "sample_layer_neighbor"])
@pytest.mark.parametrize("options", [{}, {"replace": True}, {"prob_name": "w"}])
def test_a_node_with_ten_million_in_edges(hub, form, options):
    batch = only(getattr(source([0]), form)(hub, [50_000], **options))
    ids = batch.edge_ids(0)
    assert len(ids) == 50_000 and (ids.diff() >= (0 if "replace" in options else 1)).all()
    assert ids.double().mean() == pytest.approx(HUB / 2, rel=0.02)
    assert torch.equal(batch.input_nodes[batch.sampled_subgraphs[0].sampled_csc.indices], ids % 1000 + 1)
    assert "prob_name" not in options or (ids % 2 == 1).all()


def test_the_latest_of_ten_million_in_edges(hub):
    times = torch.arange(1, 5000) * 2000
    pipe = source(torch.zeros_like(times), timestamp=times)
    batch = only(pipe.temporal_sample_neighbor(hub, [2], edge_timestamp_attr_name="t", strategy="last"))
    assert batch.edge_ids(0).view(-1, 2).tolist() == [[time - 2, time - 1] for time in times.tolist()]


def test_strict_negatives_of_a_node_with_ten_million_in_edges(hub):
    pipe = source([[5, 0]] * 500).sample_uniform_negative(hub, 2, corrupt="source", strict=True)
    assert set(only(pipe).seeds[500:, 0].tolist()) == {0, 1001}


SAMPLERS = {
    "plain": lambda pipe, graph: pipe.sample_neighbor(graph, [2, -1], replace=True),
    "labor": lambda pipe, graph: pipe.sample_layer_neighbor(graph, [2, 2], prob_name="weight"),
    "out": lambda pipe, graph: pipe.sample_neighbor(graph, [2], direction="out", exclude_seed_edges=True),
    "induced": lambda pipe, graph: pipe.sample_neighbor(graph, [2, 2], induced=True, disjoint=True),
    "last": lambda pipe, graph: pipe.temporal_sample_neighbor(
        graph, [2], edge_timestamp_attr_name="time", strategy="last"
    ),
    "walks": lambda pipe, graph: pipe.sample_random_walk_neighbor(graph, [2]),
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("key", [None, "a:r:a"])
def test_a_graph_with_no_edges(name, key):
    node_type = reference.ends(key)[0]
    graph = reference.PlainGraph({node_type: 4}, {key: []}, {node_type: [0] * 4}).build()
    pairs, times = [[0, 1], [2, 3], [1, 1]], [5, 5, 5]
    pipe = source({key: pairs} if key else pairs, batch_size=2, timestamp={key: times} if key else times)
    pipe = SAMPLERS[name](pipe.sample_uniform_negative(graph, 1, strict=True), graph)
    batches = list(pipe.pad_to_fixed_size())
    assert len(batches) == 2
    for layer in (layer for batch in batches for layer in batch.unpad().sampled_subgraphs):
        ((_, csc),) = reference.typed(layer.sampled_csc).items()
        assert len(csc.indices) == 0 and len(csc.indptr) > 1 and not csc.indptr.any()


@pytest.mark.parametrize("name", SAMPLERS)
def test_no_items_give_no_batches(name):
    graph = reference.random_plain_graph(random.Random(0), False).build()
    assert list(SAMPLERS[name](source(torch.empty((0, 2), dtype=torch.int64)), graph).pad_to_fixed_size()) == []


@pytest.mark.parametrize(("count", "options"), [(200, {}), (300, {"direction": "out", "exclude_seed_edges": True})])
def test_hundreds_of_edge_types(count, options):
    rng, counts = random.Random(0), dict.fromkeys("abcde", 4)
    names = sorted(f"{rng.choice('abcde')}:r{i}:{rng.choice('abcde')}" for i in range(count))
    edges = {name: [reference.Edge(i, rng.randrange(4), rng.randrange(4), 1, 0) for i in range(5)] for name in names}
    plain = reference.PlainGraph(counts, edges, {name: [0] * 4 for name in counts})
    seeds, layer_types = dict.fromkeys(names[-60::7], 1), map(reference.turned, names) if options else names
    given = source({name: [edges[name][0][1:3]] for name in seeds})
    fanouts = [30, {name: rng.randint(-1, 2) for name in names}]
    pipe = given.sample_neighbor(plain.build(), fanouts, **options)
    sizes = gb.FixedSizes([dict.fromkeys(counts, n) for n in (12, 11, 10)], [dict.fromkeys(layer_types, 8)] * 2, seeds)
    padded = only(pipe.pad_to_fixed_size(sizes, on_overflow="error"))
    reference.check_neighbors(plain, only(given), padded.unpad(), fanouts, **options)
    assert len(padded.sampled_subgraphs[0].sampled_csc) == count


def untouched_zeros(count, dtype):
    """Pages that are never written take no memory."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        pytest.skip("needs anonymous private memory maps")
    try:
        memory = mmap.mmap(-1, count * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        pytest.skip("the system will not lend that much address space")
    return torch.from_numpy(np.frombuffer(memory, dtype))


def wide_graph(build):
    """Node 0 has 2**31 + 10 loops, and after those node 1 has edges from 2, 3, 4 and 5."""
    first = 2**31 + 10
    indices, weights = untouched_zeros(first + 4, np.int32), untouched_zeros(first + 4, np.bool_)
    indices[first:], weights[first + 1 :] = torch.arange(2, 6), True
    indptr = torch.tensor([0, first, *[first + 4] * 5])
    return build(indptr, indices, edge_attributes={"w": weights}), first


def unread(*arrays, **attributes):
    """Skips the pass over every edge, as opening a saved graph does."""
    return from_parts(Parts(*arrays, **attributes))


@pytest.mark.parametrize("build", [unread, pytest.param(gb.fused_csc_sampling_graph, marks=pytest.mark.slow)])
def test_edge_offsets_past_two_to_the_31(build):
    graph, first = wide_graph(build)
    for form in ("sample_neighbor", "sample_layer_neighbor"):
        batch = only(getattr(source([1]), form)(graph, [-1]))
        assert_same(batch.edge_ids(0), torch.arange(first, first + 4))
        assert_same(batch.input_nodes, torch.arange(1, 6, dtype=torch.int32))
        pipe = getattr(source([[3, 1]]), form)(graph, [2], prob_name="w", exclude_seed_edges=True)
        padded = only(pipe.pad_to_fixed_size())
        assert padded.unpad().edge_ids(0).tolist() == [first + 2, first + 3] and padded.edge_ids(0).min() >= first

    ids = only(source([0]).sample_neighbor(graph, [1000])).edge_ids(0)
    assert len(ids.unique()) == 1000 and ids.min() >= 0 and first * 0.9 < ids.max() < first
    negatives = only(source([[2, 1]]).sample_uniform_negative(graph, 50, corrupt="source", strict=True)).seeds[1:, 0]
    assert set(negatives.tolist()) == {0, 1}
    walks = only(source([1]).sample_random_walk(graph, 1, 100, direction="in")).walks
    assert set(walks[0, :, 1].tolist()) == {2, 3, 4, 5}
