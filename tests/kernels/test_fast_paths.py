"""Each shortcut gives the bits of the general path that it stands in for."""

import functools
import random

import numba
import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.graph.fused import csc_of
from gbpipes.kernels.cpu import buffers, gather, hops, parallel, pick, ranges, relabel, weighted
from gbpipes.sampling import negatives, seeds
from gbpipes.steps import rewrites
from tests.support import assert_same, random_graph


def epoch(graph, fanouts, name, form="sample_neighbor"):
    nodes = torch.cat([torch.arange(200), torch.tensor([3, 3, 199])])
    return list(getattr(gb.ItemSampler(gb.ItemSet(nodes, names=name), 150, seed=1), form)(graph, fanouts))


@pytest.mark.parametrize("name", ["seeds", "seed_nodes"])
@pytest.mark.parametrize("fanouts", [[1], [3, 10], [32, 2], [2, 2, 2]])
def test_fused_vectorised_and_direct_kernels_match_the_general_ones(monkeypatch, fanouts, name):
    graph = random_graph(200, 6000)
    expected = epoch(graph, fanouts, name)
    unfused, scalar, hashed = (hops, "_MOST_ROWS"), (pick, "FEW"), (relabel, "MOST_DIRECT")
    for limits in ([unfused], [unfused, scalar], [unfused, hashed], [hashed]):
        with monkeypatch.context() as patch:
            for module, limit in limits:
                patch.setattr(module, limit, 0)
            assert_same(epoch(graph, fanouts, name), expected)


@pytest.mark.parametrize("sources", [7, 200], ids=["with tied ranks", "with few ties"])
@pytest.mark.parametrize("fanouts", [[1], [3, 10], [32, 20]])
def test_labor_in_one_call_matches_the_separate_passes_and_the_general_kernel(monkeypatch, fanouts, sources):
    destinations = (torch.rand(9000) ** 3 * 200).long().clamp(max=199)
    graph = gb.from_edges((torch.randint(sources, (9000,)), 199 - destinations), 200)  # the last column is the longest
    quick = epoch(graph, fanouts, "seeds", "sample_layer_neighbor")
    for limit in ("_LONGEST_LABOR", "_MOST_ROWS"):
        with monkeypatch.context() as patch:
            patch.setattr(hops, limit, 0)
            assert_same(quick, epoch(graph, fanouts, "seeds", "sample_layer_neighbor"))
    by_weight, given = gb.fused_csc_sampling_graph(graph.csc_indptr, graph.indices), graph.edge_attributes
    by_weight.edge_attributes = {**given, "all": torch.ones(9000, dtype=torch.bool)}
    source = gb.ItemSampler(gb.ItemSet(torch.cat([torch.arange(200), torch.tensor([3, 3, 199])]), "seeds"), 150, seed=1)
    assert_same(quick, list(source.sample_layer_neighbor(by_weight, fanouts, prob_name="all")))


def test_a_batch_far_below_its_worst_case_does_not_keep_the_room_for_it(monkeypatch):
    graph, held = random_graph(200, 600), set(buffers._leased)
    quick = epoch(graph, [20, 20, 20], "seeds")
    assert set(buffers._leased) <= held
    monkeypatch.setattr(hops, "_MOST_ROWS", 0)
    assert_same(quick, epoch(graph, [20, 20, 20], "seeds"))


@pytest.mark.parametrize("borrow", [False, True])
@pytest.mark.parametrize("width", [4, 20, 32, 100])
def test_a_gather_in_table_order_matches_indexing(monkeypatch, width, borrow):
    monkeypatch.setattr(gather, "_STREAM_FROM", 0)
    table, token = torch.rand(70_000, width + 1)[:, 1:], parallel.may_borrow_threads.set(borrow)
    try:
        for count, dtype in [(0, torch.int32), (1, torch.int64), (70_000, torch.int32), (9000, torch.int64)]:
            ids = torch.randint(70_000, (count,), dtype=dtype)
            assert torch.equal(gather.take_rows(table, ids), table[ids])
        for bad in (-1, 70_000, 2**40):
            with pytest.raises(IndexError, match=str(bad)):
                gather.take_rows(table, torch.cat([ids, torch.tensor([bad]), ids]))
    finally:
        parallel.may_borrow_threads.reset(token)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int64])
def test_type_ranges_match_counting(dtype):
    wanted = [0, 3, 100, 127]
    lengths = torch.tensor([0, 1, 2, 63, 64, 65, 127, 128, 129, 1000] * 20 + [70, 5])
    columns = [torch.tensor(wanted)[torch.randint(random.randint(1, 4), (n,))].sort()[0] for n in lengths.tolist()]
    ends = lengths.cumsum(0)
    found = ranges.type_ranges(torch.stack([ends - lengths, ends]), torch.cat(columns).to(dtype), wanted)
    for own, (first, end) in zip(wanted, found):
        assert (first - ends + lengths).tolist() == [int((column < own).sum()) for column in columns]
        assert (end - first).tolist() == [int((column == own).sum()) for column in columns]


def test_a_weighted_key_from_the_series_has_the_upper_bits_of_the_logarithms():
    @numba.njit
    def both(ranks, weights):
        keys = np.empty((2, len(ranks)))
        for i, (rank, weight) in enumerate(zip(ranks, weights)):
            keys[0, i], keys[1, i] = weighted._key(rank, weight), weighted._exponential(rank) / weight
        return keys

    rng, ends_of_cells = np.random.default_rng(0), (np.arange(256)[:, None] << 24) + [0, 2**24 - 1]
    ranks = np.append(rng.integers(2**32, size=3_000_000), ends_of_cells).astype(np.uint32)
    quick, exact = both(ranks, 2.0 ** rng.uniform(-1070, 1020, len(ranks))).view(np.int64)
    assert np.array_equal(quick >> 31, exact >> 31)
    assert 0 < np.abs(quick - exact).max() < weighted._MARGIN / 4


@pytest.mark.parametrize("number", range(60))
def test_relabelling_by_bitmap_matches_a_dict(monkeypatch, number):
    pick_one = random.Random(number).choice
    monkeypatch.setattr(relabel, "_MARK_FROM", 0)
    monkeypatch.setattr(relabel, "compact_direct", None)  # must not be needed
    bound, dtype = pick_one([4095, 4096, 4097]), pick_one([torch.int32, torch.int64])
    pool = torch.cat([torch.tensor([0, bound - 1]), torch.randint(bound, (pick_one([0, 40, 9000]),))]).to(dtype)
    known, ids = (pool[torch.randint(len(pool), (size,))] for size in pick_one([(0, 500), (90, 0), (99, 400), (50, 1)]))
    for last_copy in (False, True):
        rows = known.tolist() + [node for node in dict.fromkeys(ids.tolist()) if node not in known]
        place = {node: row for row, node in sorted(enumerate(rows), reverse=not last_copy)}
        found = relabel.compact(known, ids, bound, last_copy)
        assert [part.tolist() for part in found] == [rows, [place[node] for node in ids.tolist()]]
    for bad in (torch.tensor([-1], dtype=dtype), torch.tensor([bound], dtype=dtype)):
        for parts in ((torch.cat([known, bad]), ids), (known, torch.cat([ids, bad]))):
            with pytest.raises(IndexError, match=str(int(bad))):
                relabel.compact(*parts, bound)


@pytest.mark.parametrize("name", ["seeds", "seed_nodes"])
@pytest.mark.parametrize("fanouts", [[10, 10], [3, 32], [3, 3, 4]])
def test_fused_hops_on_a_large_graph_match_the_hashed_passes(monkeypatch, fanouts, name):
    graph, sizes = gb.from_edges(torch.randint(3000, (2, 60_000)), 2**18), []
    monkeypatch.setattr(hops, "marking_work", lambda *given: sizes.append(relabel.marking_work(*given)) or sizes[-1])
    quick = epoch(graph, fanouts, name)
    assert len(sizes[0])
    monkeypatch.setattr(hops, "_MOST_ROWS", 0)
    monkeypatch.setattr(relabel, "MOST_DIRECT", 0)
    assert_same(quick, epoch(graph, fanouts, name))


def test_the_relabelling_table_starts_again_before_its_stamps_wrap():
    graph = random_graph(200, 6000)
    expected = epoch(graph, [3, 3], "seeds")
    table, _ = relabel.direct_table(200, 0)
    table[:] = 2**32 - 20
    relabel.idle_tables.append((table, 2**32 - 10))
    assert_same(epoch(graph, [3, 3], "seeds"), expected)


@pytest.mark.parametrize("number", range(60))
def test_the_shortcuts_for_links_match_the_separate_steps(monkeypatch, number):
    pick_one = random.Random(number).choice
    edges = torch.randint(30, (2, 400))  # dense, so with loops, parallel edges and negatives that are edges
    graph = gb.from_edges(edges, 30)
    if pick_one([False, True]):
        graph = gb.fused_csc_sampling_graph(graph.csc_indptr, graph.indices)
    links = edges.T[: pick_one([1, 25])].contiguous().to(pick_one([torch.int32, torch.int64]))
    items = gb.ItemSet(links, names=pick_one(["seeds", "seeds", "node_pairs"]))
    form, fanouts = pick_one(["sample_neighbor", "sample_layer_neighbor"]), pick_one([[], [-1], [4, 9], [0, 5, 2]])
    ratio, reverse, as_function = pick_one([0, 1, 3]), pick_one([False, True]), pick_one([False, True])

    def batches():
        pipe = gb.ItemSampler(items, 8, seed=number)
        pipe = getattr(pipe.sample_uniform_negative(graph, ratio) if ratio else pipe, form)(graph, fanouts)
        function = functools.partial(gb.exclude_seed_edges, include_reverse_edges=reverse)
        return list(pipe.transform(function) if as_function else pipe.exclude_seed_edges(reverse))

    with monkeypatch.context() as patch:
        if fanouts:
            patch.setattr("gbpipes.steps.sampling.without_seed_edges", None)  # must not be needed
        quick = batches()
    monkeypatch.setattr(rewrites, "REWRITES", ())
    monkeypatch.setattr(negatives, "_MOST_AT_ONCE", 0)
    monkeypatch.setattr(seeds, "_untyped_seeds", lambda *_: None)
    assert_same(quick, batches())


def test_exclusion_leaves_layers_alone_once_a_user_has_seen_them():
    graph, seen = gb.from_edges(torch.tensor([[0, 2], [1, 1]]), 3), []
    pipe = gb.ItemSampler(gb.ItemSet(torch.tensor([[0, 1]]), names="seeds"), 1).sample_neighbor(graph, [-1])
    (batch,) = pipe.transform(lambda batch: seen.append(batch.sampled_subgraphs[0]) or batch).exclude_seed_edges()
    assert batch.sampled_subgraphs[0].original_edge_ids.tolist() == [1]
    assert seen[0].original_edge_ids.tolist() == [0, 1] and seen[0].sampled_csc.indptr.tolist() == [0, 0, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"edge_timestamp_attr_name": "sorted"},
        {"edge_timestamp_attr_name": "unsorted", "prob_name": "weight", "node_timestamp_attr_name": "born"},
    ],
)
def test_attributes_that_are_columns_of_a_table_are_read_in_place(options):
    plain = random_graph(50, 900)
    times = torch.stack([torch.arange(900), torch.randperm(900)], 1)
    by_edge = {"sorted": times[:, 0], "unsorted": times[:, 1], "weight": torch.rand(900, 3)[:, 1:2]}
    by_node = {"born": torch.randint(700, (50, 2))[:, 1]}
    items = gb.ItemSet((torch.arange(50), torch.full((50,), 600)), names=("seeds", "timestamp"))

    def sample(convert):
        nodes, edges = ({name: convert(values) for name, values in given.items()} for given in (by_node, by_edge))
        graph = gb.fused_csc_sampling_graph(
            plain.csc_indptr, plain.indices, node_attributes=nodes, edge_attributes=edges
        )
        return graph, list(gb.ItemSampler(items, 5, seed=0).temporal_sample_neighbor(graph, [3], **options))

    graph, batches = sample(lambda values: values)
    assert_same(batches, sample(torch.Tensor.contiguous)[1])
    given = [by_edge[options["edge_timestamp_attr_name"]], by_node.get(options.get("node_timestamp_attr_name"))]
    held = [tensor.data_ptr() for _, tensor in csc_of(graph).cache.values()]
    assert held == [tensor.data_ptr() for tensor in given if tensor is not None]
