"""Batches that fit exactly, and batches that are one too large, under every policy."""

import collections
import dataclasses
import itertools
import math
import warnings

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.padding.pipelines import KINDS, World, check_layout, ends, pipeline, signature, typed
from tests.support import assert_same, random_graph

POLICIES = ("grow", "error", "trim", "skip")


def lengths(ids, plus=0):
    return {key: len(part) + plus for key, part in ids.items()} if isinstance(ids, dict) else len(ids) + plus


def seed_counts(batch):
    pairs = batch.node_pairs
    if pairs is None:
        return lengths(batch.seeds)
    return {key: len(pair[0]) for key, pair in pairs.items()} if isinstance(pairs, dict) else len(pairs[0])


def exact_sizes(batch):
    layers = batch.sampled_subgraphs
    nodes = [lengths(batch.input_nodes, 1), *(lengths(layer.original_column_node_ids, 1) for layer in layers)]
    edges = [{key: len(csc.indices) for key, csc in typed(layer.sampled_csc).items()} for layer in layers]
    return gb.FixedSizes(nodes, [counts.get(None, counts) for counts in edges], seed_counts(batch))


def one_less(sizes):
    """Each valid way to take one slot away, and whether the seeds or their nodes need that slot."""
    places = [("seeds", None), *((name, i) for name in ("nodes", "edges") for i in range(len(getattr(sizes, name))))]
    for name, i in places:
        counts = typed(sizes.seeds if i is None else getattr(sizes, name)[i])
        for key in counts:
            size = {**counts, key: counts[key] - 1} if key else counts[key] - 1
            entry = size if i is None else [size if j == i else old for j, old in enumerate(getattr(sizes, name))]
            try:
                smaller = dataclasses.replace(sizes, **{name: entry})
            except ValueError:
                continue
            yield smaller, name == "seeds" or (name, i) == ("nodes", len(sizes.edges))


def totals(batch):
    edges = sum(len(csc.indices) for layer in batch.sampled_subgraphs for csc in typed(layer.sampled_csc).values())
    return sum(typed(lengths(batch.input_nodes)).values()), edges


def padded(batch, sizes, policy):
    stage = gb.pipe([batch]).pad_to_fixed_size(sizes, on_overflow=policy)
    return list(stage), stage.stats


def edges_of(batch, i):
    """Each edge of a layer, with its ends' IDs and its features."""
    layer, found = batch.sampled_subgraphs[i], collections.Counter()
    for key, csc in typed(layer.sampled_csc).items():
        sources = typed(layer.original_row_node_ids)[ends(key)[0]][csc.indices]
        destinations = typed(layer.original_column_node_ids)[ends(key)[1]][gb.expand_indptr(csc.indptr)]
        features = batch.edge_features[i]["w" if key is None else (key, "w")][:, 0]
        columns = sources, destinations, typed(layer.original_edge_ids)[key], features
        found.update((key, *edge) for edge in zip(*(column.tolist() for column in columns), strict=True))
    return found


def check_trimmed(world, result, batch, stats):
    kept = result.unpad()
    check_layout(result, kept)
    for name in "seeds", "labels", "compacted_seeds", "seeds_mask":
        assert_same(getattr(kept, name), getattr(batch, name))
    assert all(edges_of(kept, i) <= edges_of(batch, i) for i in range(batch.num_layers()))
    for key, ids in typed(kept.input_nodes).items():
        assert torch.equal(kept.node_features["x" if key is None else (key, "x")], world.x[key][ids])
    lost = tuple(before - after for before, after in zip(totals(batch), totals(kept)))
    assert (stats.trimmed_nodes, stats.trimmed_edges) == lost and (stats.real_nodes, stats.real_edges) == totals(kept)


def mixed_batch(typing, task, dialect):
    world, build = pipeline(typing, task, dialect, count=7, shuffle=True)
    return world, next(iter(world.fetched(build())))


@pytest.mark.parametrize(("typing", "task", "dialect"), KINDS)
@pytest.mark.parametrize("policy", POLICIES)
def test_an_exact_fit_is_no_overflow(typing, task, dialect, policy):
    _, batch = mixed_batch(typing, task, dialect)
    (result,), stats = padded(batch, exact_sizes(batch), policy)
    check_layout(result, batch)
    nodes, edges = totals(batch)
    slots = nodes + len(typed(batch.input_nodes))
    assert stats == gb.PaddingStats(batches=1, real_nodes=nodes, node_slots=slots, real_edges=edges, edge_slots=edges)
    assert stats.waste == pytest.approx(1 - (nodes + edges) / (slots + edges))


@pytest.mark.parametrize(("typing", "task", "dialect"), KINDS)
def test_one_over_on_each_axis(typing, task, dialect):
    world, batch = mixed_batch(typing, task, dialect)
    cases = list(one_less(exact_sizes(batch)))
    assert len(cases) >= 6
    for sizes, of_seeds in cases:
        with pytest.raises(ValueError, match=r"has \d+ along .* the fixed sizes hold \d+"):
            padded(batch, sizes, "error")

        (grown,), stats = padded(batch, sizes, "grow")
        check_layout(grown, batch)
        assert (stats.overflows, stats.batches, stats.real_nodes, stats.real_edges) == (1, 1, *totals(batch))

        results, stats = padded(batch, sizes, "skip")
        seeds = sum(typed(seed_counts(batch)).values())
        assert not results and stats == gb.PaddingStats(overflows=1, skipped_batches=1, skipped_seeds=seeds)

        if of_seeds:
            with pytest.raises(ValueError, match="seeds are never trimmed"):
                padded(batch, sizes, "trim")
        else:
            (result,), stats = padded(batch, sizes, "trim")
            check_trimmed(world, result, batch, stats)
            assert stats.overflows == 1 and stats.trimmed_nodes + stats.trimmed_edges > 0
            assert lengths(result.input_nodes) == sizes.nodes[0]


@pytest.mark.parametrize("typing", ["untyped", "typed"])
def test_trimming_to_any_size(typing):
    world, batch = mixed_batch(typing, "nodes", "final")
    exact = exact_sizes(batch)

    def between(low, high):
        if isinstance(high, dict):
            return {key: between(low[key] if low else 0, most) for key, most in high.items()}
        return int(world.rng.integers(low, high + 1))

    for _ in range(20):
        middle = between(exact.nodes[2], exact.nodes[1])
        nodes = [between(middle, exact.nodes[0]), middle, exact.nodes[2]]
        (result,), stats = padded(batch, gb.FixedSizes(nodes, [between(0, n) for n in exact.edges]), "trim")
        check_trimmed(world, result, batch, stats)


def test_trimming_the_outer_layer_leaves_the_inner_one_whole():
    _, batch = mixed_batch("untyped", "nodes", "final")
    exact = exact_sizes(batch)
    (result,), _ = padded(batch, gb.FixedSizes([exact.nodes[1], *exact.nodes[1:]], [3, exact.edges[1]]), "trim")
    assert_same(result.unpad().sampled_subgraphs[1], batch.sampled_subgraphs[1])


def test_growth_is_the_least_power_and_does_not_carry_over():
    graph = gb.from_edges((torch.arange(1, 31), torch.zeros(30, dtype=torch.int64)))
    pipe = gb.ItemSampler(gb.ItemSet(torch.tensor([1, 0, 2]), names="seeds"), 1).sample_neighbor(graph, [-1])
    first, large, last = pipe.pad_to_fixed_size(gb.FixedSizes([20, 4], [16]))
    assert signature(first) == signature(last) and len(first.input_nodes) == 20
    layer = large.sampled_subgraphs[0]
    expected = [math.ceil(size * 1.25**3) for size in (20, 4, 16)]  # 16 × 1.25² is below 30
    assert [len(mask) for mask in (layer.rows_mask, layer.columns_mask, layer.edges_mask)] == expected
    assert list(pipe.pad_to_fixed_size(gb.FixedSizes([1, 1], [0])))[1].sampled_subgraphs[0].edges_mask.sum() == 30


@pytest.mark.parametrize("policy", POLICIES)
def test_an_empty_batch_fits_the_least_sizes(policy):
    source = gb.pipe([gb.MiniBatch(seeds=torch.arange(0), labels=torch.arange(0))])
    (batch,) = source.sample_neighbor(random_graph(), [2, 2])
    for sizes in gb.FixedSizes([1, 1, 1], [0, 0]), gb.FixedSizes([3, 2, 1], [5, 5]):
        (result,), stats = padded(batch, sizes, policy)
        check_layout(result, batch)
        assert (stats.overflows, stats.batches, stats.waste) == (0, 1, 1)


@pytest.mark.parametrize(("typing", "task", "dialect"), KINDS)
def test_across_ranks_a_skipped_batch_is_all_padding(typing, task, dialect):
    world = World(typing == "typed")
    items = world.items(task, dialect == "old", count=10)

    def build():
        source = gb.DistributedItemSampler(items, 5, shuffle=True, seed=0, rank=0, world_size=2)
        return world.fetched(world.sampling(source, task))

    sizes = build().pad_to_fixed_size().sizes
    sizes = dataclasses.replace(sizes, edges=[sizes.edges[0], world.spelled(dict.fromkeys(world.edges, 0))])
    stage = build().pad_to_fixed_size(sizes, on_overflow="skip")
    results, trimmed = list(stage), list(build().pad_to_fixed_size(sizes, on_overflow="trim"))
    assert len(results) == len(stage) == stage.stats.skipped_batches
    assert stage.stats.skipped_seeds == sum(sum(typed(seed_counts(batch)).values()) for batch in build())
    for result, other in zip(results, trimmed):
        check_layout(result, result.unpad())
        assert signature(result) == signature(other) and not any(map(torch.any, typed(result.seeds_mask).values()))


def test_stats_count_delivered_batches_only():
    stage = pipeline(count=100)[1]().pad_to_fixed_size()
    for _ in gb.DataLoader(stage, num_workers=2):
        break
    assert stage.stats.batches == 1


def test_auto_sizes_hold_when_batches_differ_in_their_seed_types():
    rng = np.random.default_rng(0)
    edges = {f"e:r{i}:e": rng.integers(3000, size=(2, 8000 // (i + 1))) for i in range(20)}
    items = gb.HeteroItemSet({name: gb.ItemSet(torch.tensor(own.T.copy()), "seeds") for name, own in edges.items()})
    sampler = gb.ItemSampler(items, 32, shuffle=True, seed=0)
    padder = sampler.sample_neighbor(gb.from_edges(edges, {"e": 3000}), [5, 5]).pad_to_fixed_size()
    assert len(list(itertools.islice(padder, 40))) == 40 and padder.stats.overflows == 0


def test_growing_warns_before_torch_runs_out_of_compilations():
    degrees = [int(8 * 1.3**i) for i in range(10)]
    graph = gb.from_edges((np.zeros(sum(degrees), int), np.repeat(np.arange(10), degrees)))
    pipe = gb.ItemSampler(gb.ItemSet(10, "seeds"), 1).sample_neighbor(graph, [-1])
    batches = iter(pipe.pad_to_fixed_size(gb.FixedSizes([8, 8], [8])))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len({len(batch.edge_ids(0)) for batch in itertools.islice(batches, 7)}) == 7
    with pytest.warns(gb.GBWarning, match="8 shapes.*larger sizes"):
        next(batches)
