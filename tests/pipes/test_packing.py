"""The laws that padding, packing in order and planned packing share, and what is particular to each."""

import collections
import itertools
import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.core.keys import derive_key
from gbpipes.core.types import to_typed
from gbpipes.kernels.cpu import packing
from gbpipes.kernels.cpu.random import permutation
from tests.packing.small_graphs import (
    TYPED,
    UNTYPED,
    as_set,
    check_holds,
    check_valid,
    random_graphs,
    real_ids,
    shapes_of,
    sized,
)
from tests.pipes.loading import ROOT
from tests.support import assert_same

Options = gb.FixedSizeOptions


def passing(batch):
    return batch


def planned(graphs, options, seed=0, **more):
    return gb.PackedSampler(graphs, options, shuffle=True, seed=seed, **more)


def streamed(graphs, options, seed=0, **more):
    return gb.ItemSampler(graphs, 4, shuffle=True, seed=seed).pack(options, **more)


def streamed_from_batches(graphs, options, seed=0, **more):
    return gb.ItemSampler(graphs, 4, shuffle=True, seed=seed).copy_to("cpu").pack(options, **more)


packers = pytest.mark.parametrize("make", [planned, streamed, streamed_from_batches])
both = pytest.mark.parametrize("types", [UNTYPED, TYPED], ids=["untyped", "typed"])


def check_epoch(steps, graphs):
    packs = [pack for step in steps for pack in step.unstack()]
    assert sorted(number for pack in packs for number in real_ids(pack)) == list(range(len(graphs)))
    assert all(shapes_of(step) == shapes_of(steps[0]) for step in steps)
    for pack in packs:
        check_holds(pack, graphs)


@packers
@both
@pytest.mark.parametrize("seed", range(6))
def test_every_graph_comes_once_in_valid_packs_of_one_shape(make, types, seed):
    rng = np.random.default_rng(seed)
    graphs = random_graphs(rng.integers(1, 40), seed, types)
    graph_set = as_set(graphs)

    def limits(counts):  # seeds 0 and 1 fit the largest graph exactly
        found = {key: int(c.max()) + 1 + int(rng.integers(20)) * (seed > 1) for key, c in to_typed(counts).items()}
        return found.get(None, found)

    options = Options(limits(graph_set.num_nodes), None if seed == 4 else limits(graph_set.num_edges), 2 + seed)
    pipe = make(graph_set, options, seed, packs_per_step=[None, 1, 3][seed % 3])
    first, second = list(pipe), list(pipe)
    check_epoch(first, graphs)
    check_epoch(second, graphs)
    assert shapes_of(first[0]) == shapes_of(second[0])
    assert first[0].num_nodes == options.total_num_nodes and first[0].num_edges == pipe.sizes.total_num_edges
    assert (pipe.stats.real_graphs, pipe.stats.overflows) == (2 * len(graphs), 0)
    assert pipe.stats.real_nodes == 2 * graph_set.batch().num_nodes


@both
@pytest.mark.parametrize("sizes", ["auto", "worst_case", Options(60, None, 7), Options(60, 90, 7)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_padded_batches_have_one_shape_and_unpad_exactly(types, sizes, shuffle):
    graphs = random_graphs(40, types=types)
    source = gb.ItemSampler(as_set(graphs), 6, shuffle=shuffle, seed=0)
    batches = list(gb.DataLoader(source.pad_to_fixed_size(sizes, on_overflow="error"), 2))
    check_epoch(batches, graphs)
    assert_same([b.unpad() for b in batches], list(gb.ItemSampler(as_set(graphs), 6, shuffle=shuffle, seed=0)))


@both
def test_padding_after_a_users_stage_gives_the_same_batches(types):
    graphs = as_set(random_graphs(40, types=types))
    direct = gb.ItemSampler(graphs, 6, shuffle=True, seed=0).pad_to_fixed_size()
    staged = gb.ItemSampler(graphs, 6, shuffle=True, seed=0).map(passing)
    assert_same(list(staged.pad_to_fixed_size(direct.sizes)), list(direct))
    with pytest.warns(gb.GBWarning, match="extra batches"):
        check_epoch(list(staged.pad_to_fixed_size(on_overflow="error")), random_graphs(40, types=types))


def test_pad_values():
    values = {"x": [1.0, 2.0], "edge_attr": [3], "graph_attributes": {"y": [1], "labels": [0.5], "weight": [4]}}
    graphs = gb.GraphSet.from_arrays([2], [1], [[0], [1]], train_mask=[True, True], **values)

    def padding(*values, **more):
        (batch,) = gb.ItemSampler(graphs, 1).pad_to_fixed_size(Options(3, 2, 2, *values), **more)
        return [
            str(getattr(batch, name)[-1].item()) for name in ("x", "edge_attr", "y", "labels", "weight", "train_mask")
        ]

    assert padding() == ["0.0", "0", "-100", "nan", "0", "False"]
    assert padding(7, 8, 0) == ["7.0", "8", "0", "0.0", "0", "False"]
    assert padding(7, pad_values={"x": -1, "y": 9}) == ["-1.0", "0", "9", "nan", "0", "False"]
    with pytest.raises(ValueError, match="'edge_attr' has dtype torch.int64, which cannot hold the pad value nan"):
        padding(0, float("nan"))
    with pytest.raises(KeyError, match="pad_values names 'X'"):
        padding(pad_values={"X": 1})


def test_padding_edges_are_spread_over_the_padding_nodes():
    (batch,) = gb.PackedSampler(sized([2], [1]), Options(6, 9, 4))
    assert batch.edge_index[:, 1:].tolist() == [[2, 3, 4, 5, 2, 3, 4, 5]] * 2


@pytest.mark.parametrize("over", [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_an_exact_fit_keeps_its_shape_and_one_more_meets_the_policy(over):
    graphs = sized([3, 4, 3 + over[0], 4], [5, 2, 5, 2 + over[1]])
    batches = gb.pipe([graphs.batch([0, 1]), graphs.batch([2, 3] + [0] * over[2]), graphs.batch([1])])
    options = Options(8 + 3 * over[2], 8 + 5 * over[2], 3)

    grown = batches.pad_to_fixed_size(options)
    first, second, third = grown
    assert shapes_of(first) == shapes_of(third) and grown.stats.overflows == 1
    assert (second.num_nodes, second.num_edges, second.num_graphs) == ((14, 17, 4) if over[2] else (10, 10, 4))
    for batch in (first, second, third):
        check_valid(batch)
    with pytest.raises(RuntimeError, match="Batch 1 of epoch 1 has .* nodes, .* edges, . graphs, but the fixed"):
        list(batches.pad_to_fixed_size(options, on_overflow="error"))
    skipping = batches.pad_to_fixed_size(options, on_overflow=gb.OverSizeStrategy.Skip)
    assert [real_ids(batch) for batch in skipping] == [[0, 1], [1]]
    assert (skipping.stats.skipped_batches, skipping.stats.skipped_graphs) == (1, 2 + over[2])
    trimming = batches.pad_to_fixed_size(options, on_overflow="trim")
    if over[2]:
        with pytest.raises(RuntimeError, match="3 graphs"):
            list(trimming)
    else:
        assert all(shapes_of(batch) == shapes_of(first) for batch in trimming)
        assert (trimming.stats.trimmed_nodes, trimming.stats.trimmed_edges) == over[:2]


def test_packs_of_a_stream_are_those_of_next_fit():
    rng = np.random.default_rng(0)
    nodes, edges = rng.integers(1, 10, 200), rng.integers(0, 20, 200)
    expected = [[]]
    for graph in range(200):
        more = [*expected[-1], graph]
        expected += [[]] if nodes[more].sum() > 20 or edges[more].sum() > 40 or len(more) > 4 else []
        expected[-1].append(graph)
    for batch_size in (1, 7, 500):
        pipe = gb.ItemSampler(sized(nodes, edges), batch_size).pack(Options(21, 41, 5))
        assert [real_ids(pack) for pack in pipe] == expected
        assert [real_ids(pack) for pack in pipe.pack(Options(21, 41, 5), packs_per_step=2).pack(pipe.sizes)] == expected


@packers
def test_a_graph_too_large_is_named_or_skipped_or_trimmed(make):
    graphs = random_graphs(20, most_nodes=5, most_edges=6)
    path = torch.tensor([[i, i + 1] for i in range(11)]).T
    graphs[13].update(x={None: torch.arange(36.0).view(12, 3)}, edge_index={None: path})
    graphs[13].update(edge_attr={None: torch.arange(11)})
    graph_set, options = as_set(graphs), Options(10, 7, 4)
    with pytest.raises(
        RuntimeError, match="Graph 13 has 12 nodes, 11 edges, but the fixed sizes are 10 nodes, 7 edges"
    ):
        list(make(graph_set, options))
    with pytest.raises(RuntimeError, match="Graph 13"):
        list(make(graph_set, options, on_overflow=gb.OverSizeStrategy.TrimNodes))

    pipe = make(graph_set, options, on_overflow="skip")
    assert sorted(number for pack in pipe for number in real_ids(pack)) == [*range(13), *range(14, 20)]
    assert (pipe.stats.skipped_graphs, pipe.stats.overflows) == (1, 1)

    graphs[13].update(x={None: graphs[13]["x"][None][:9]}, edge_index={None: path[:, :6]})
    graphs[13].update(edge_attr={None: torch.arange(6)})
    pipe = make(graph_set, options, on_overflow="trim")
    check_epoch(list(pipe), graphs)
    assert (pipe.stats.trimmed_nodes, pipe.stats.trimmed_edges, pipe.stats.overflows) == (3, 5, 1)


@packers
def test_trimming_typed_graphs_leaves_only_edges_that_they_had(make):
    graphs = random_graphs(25, types=TYPED)

    def edges_of(batch):
        rows = {name: list(map(tuple, x.tolist())) for name, x in batch.x.items()}
        return collections.Counter(
            (name, rows[name[0]][source], rows[name[-1]][target], value)
            for name, ends in batch.edge_index.items()
            for source, target, value in zip(*ends.tolist(), batch.edge_attr[name].tolist())
        )

    pipe = make(as_set(graphs), Options({"a": 5, "b": 7}, 6, 4), on_overflow="trim")
    kept, whole = (
        sum((edges_of(pack.unpad()) for pack in pipe), collections.Counter()),
        edges_of(as_set(graphs).batch()),
    )
    assert not kept - whole
    assert whole.total() - kept.total() == pipe.stats.trimmed_edges > 0
    assert pipe.stats.real_nodes + pipe.stats.trimmed_nodes == as_set(graphs).batch().num_nodes


@packers
@pytest.mark.parametrize("more", [{}, {"packs_per_step": 2, "on_overflow": "skip"}, {"on_overflow": "trim"}])
def test_resuming_at_any_step_gives_the_rest(make, more):
    graphs, options = as_set(random_graphs(18)), Options(8 if more else 16, 30, 4)
    unbroken = gb.DataLoader(make(graphs, options, **more), 2)
    list(unbroken)
    states, steps = [json.dumps(unbroken.state_dict())], []
    for step in unbroken:
        states.append(json.dumps(unbroken.state_dict()))
        steps.append(step)
    following = list(unbroken)
    for done, state in enumerate(states):
        resumed = gb.DataLoader(make(graphs, options, seed=9, **more), 0)
        resumed.load_state_dict(json.loads(state))
        assert_same(list(resumed), steps[done:])
        assert_same(list(resumed), following)
    with pytest.raises(ValueError, match="another pipeline"):
        gb.DataLoader(make(graphs, Options(options.num_nodes, 30, 5), **more)).load_state_dict(json.loads(state))


def test_resuming_a_stream_reads_one_batch_again_at_most():
    seen = []
    pipe = gb.ItemSampler(sized([2] * 40), 4).map(lambda batch: seen.append(real_ids(batch)[0]) or batch)
    pipe = pipe.pack(Options(7, 1, 9))
    list(itertools.islice(pipe, 9))
    pipe.load_state_dict(pipe.state_dict())
    seen.clear()
    assert real_ids(next(iter(pipe))) == [27, 28, 29] and seen == [24, 28]


def test_a_loaded_state_brings_its_sizes():
    saved, fresh = (gb.ItemSampler(sized([3, 4, 5]), 2).pad_to_fixed_size(Options(n, 2, 3)) for n in (20, 30))
    fresh.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    assert_same(list(fresh), list(saved))


@packers
def test_stats_count_delivered_packs_only(make):
    pipe = make(sized([2] * 50), Options(5, 1, 3))
    list(itertools.islice(gb.DataLoader(pipe.copy_to("cpu"), 4), 3))
    assert (pipe.stats.batches, pipe.stats.real_graphs, pipe.stats.node_slots) == (3, 6, 15)


@packers
def test_no_graphs_give_no_packs(make):
    assert list(make(sized([3, 4])[:0], Options(9))) == []


def test_each_epoch_has_new_packs_that_follow_from_the_seed():
    graphs, options = as_set(random_graphs(200)), Options(30, 50, 10)
    sampler = planned(graphs, options)
    lengths, epochs = zip(*[(len(sampler), [frozenset(real_ids(pack)) for pack in sampler]) for _ in range(3)])
    assert [*lengths] == [*map(len, epochs)]
    assert len({*itertools.chain(*epochs)}) > 0.95 * sum(lengths)
    assert [frozenset(real_ids(pack)) for pack in planned(graphs, options)] == epochs[0]
    in_order = gb.PackedSampler(graphs, options)
    assert_same(list(in_order), list(in_order))


def test_a_plan_in_several_chunks_is_whole_and_tight():
    nodes = np.random.default_rng(0).integers(5, 45, 150_000)
    packs = [pack.graph_ids[pack.graphs_mask] for pack in planned(sized(nodes), Options(5001, 1, 400))]
    assert torch.equal(torch.cat(packs).sort().values, torch.arange(150_000))
    assert len(packs) <= nodes.sum() // 5000 + 2


def test_hiv_fills_its_packs(data_dir):
    nodes, edges = np.loadtxt(data_dir / "hiv" / "sizes.csv.gz", int, delimiter=",", skiprows=1).T
    sampler = planned(sized(nodes, edges), Options(223, 503, 257))
    packs = sum(1 for _ in sampler)
    assert sampler.stats.real_graphs == 41_127 and sampler.stats.real_nodes >= 0.995 * 222 * packs


@packers
def test_without_an_edge_limit_edges_grow_with_nodes_and_not_their_square(make):
    pipe = make(sized([10] * 300, [20] * 300), Options(1001, None, 101))
    assert [len(real_ids(pack)) for pack in pipe] == [100] * 3
    assert 2000 < pipe.sizes.num_edges <= 4001


@pytest.mark.parametrize(("count", "world_size", "stacked"), [(40, 2, None), (40, 3, 2), (1, 3, None)])
def test_ranks_get_the_steps_of_one_process_in_turn(count, world_size, stacked):
    graphs, options = random_graphs(count), Options(20, 30, 5)
    arguments = {"shuffle": True, "seed": 3, "packs_per_step": stacked}
    ranks = [
        gb.DistributedPackedSampler(as_set(graphs), options, rank=rank, world_size=world_size, **arguments)
        for rank in range(world_size)
    ]
    alone = gb.PackedSampler(as_set(graphs), options, **arguments)
    for _ in range(2):
        dealt, expected = [step for steps in zip(*ranks, strict=True) for step in steps], list(alone)
        assert_same(dealt[: len(expected)], expected)
        assert len(dealt) < len(expected) + world_size
        check_epoch(dealt, graphs)


RANK = """
import json, os, sys
import torch.distributed as dist
import gbpipes as gb
from tests.packing.small_graphs import check_valid, real_ids, sized

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
options, found = gb.FixedSizeOptions(10, 1, 5), []
for nodes in ([9] * 6 + [1] * 5, [3]):
    pipe = gb.DistributedItemSampler(sized(nodes), 3).pack(options, even_steps=True).copy_to("cpu")
    found.append([check_valid(pack) or dist.barrier() or real_ids(pack) for pack in gb.DataLoader(pipe, 2)])
found.append([real_ids(pack) for pack in gb.DistributedPackedSampler(sized([4] * 9), options, shuffle=True)])
print(json.dumps(found))
dist.destroy_process_group()
"""


def test_two_processes_take_equal_steps_and_every_graph_once(tmp_path):
    command = [sys.executable, "-c", RANK, tmp_path / "store"]
    ranks = [subprocess.Popen([*command, rank], cwd=ROOT, stdout=subprocess.PIPE) for rank in "01"]
    try:
        first, second = (json.loads(rank.communicate(timeout=400)[0].splitlines()[-1]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert (first[0], second[0]) == ([[i] for i in range(6)], [[6, 7, 8, 9], [10], [], [], [], []])
    assert (first[1], second[1]) == ([[0]], [[]])
    assert len(first[2]) == len(second[2]) == 3 and sorted(itertools.chain(*first[2], *second[2])) == [*range(9)]


def test_packing_a_ranks_share_warns_of_uneven_steps():
    with pytest.warns(gb.GBWarning, match="even_steps=True"):
        gb.DistributedItemSampler(sized([1, 2]), 1, seed=0, rank=0, world_size=2).pack(Options(5))


def test_a_rank_pads_its_missing_and_skipped_batches():
    source = gb.DistributedItemSampler(sized([1, 9, 2]), 1, seed=0, even_steps=True, rank=1, world_size=2)
    batches = list(source.pad_to_fixed_size(Options(5, 1), on_overflow="skip"))
    assert [(real_ids(batch), batch.num_nodes) for batch in batches] == [([], 5)] * 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda graphs: gb.PackedSampler([graphs], Options(9)), "Expected a GraphSet"),
        (lambda graphs: gb.PackedSampler(graphs, (9, 9, 2)), "must be FixedSizeOptions"),
        (lambda graphs: gb.PackedSampler(graphs, Options({"a": 9})), "no limit for the nodes of untyped"),
        (lambda graphs: gb.PackedSampler(as_set(random_graphs(2, types=TYPED)), Options({"a": 99})), "type 'b'"),
        (lambda graphs: gb.PackedSampler(graphs, Options(9), on_overflow="grow"), "on_overflow must be"),
        (lambda graphs: gb.PackedSampler(graphs, Options(9), packs_per_step=0), "at least 1"),
        (lambda graphs: gb.pipe([1]).pack(Options(9, 9)), "Packing needs GraphBatches"),
        (lambda graphs: gb.pipe([graphs[0], as_set(random_graphs(1))[0]]).pack(Options(30, 30, 3)), "same types"),
        (lambda graphs: gb.ItemSampler(gb.ItemSet(4, "seeds"), 2).pad_to_fixed_size(Options(9, 9)), "for GraphBatches"),
        (lambda graphs: gb.ItemSampler(graphs, 2).pad_to_fixed_size(gb.FixedSizes([], [])), "for sampled batches"),
    ],
)
def test_mistakes_are_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(build(sized([1, 2])))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_length_is_the_same_before_and_inside_every_loop(workers):
    graphs = gb.GraphSet.from_arrays(np.random.default_rng(0).integers(1, 12, 300))
    loader, lengths = gb.DataLoader(planned(graphs, Options(20, None, 6)).copy_to("cpu").buffer(3), workers), set()
    for _ in range(8):
        before, inside = len(loader), [len(loader) for _ in loader]
        assert inside == [before] * before
        lengths.add(before)
    assert len(lengths) == 1


@both
@pytest.mark.parametrize("seed", range(4))
def test_every_epoch_has_the_first_ones_length_and_new_packs(types, seed):
    graphs = random_graphs(90, types=types)
    sampler, epochs = planned(as_set(graphs), Options(20, 30, 6), seed), []
    length = len(sampler)
    for _ in range(6):
        batches = iter(sampler)
        assert len(sampler) == length
        packs = list(batches)
        assert len(packs) == length and all(map(real_ids, packs))
        check_epoch(packs, graphs)
        epochs.append(frozenset(frozenset(real_ids(pack)) for pack in packs))
    assert len(set(epochs)) == 6


def test_every_epoch_has_the_first_ones_steps_on_each_rank():
    graphs, options = sized(np.random.default_rng(0).integers(1, 12, 300)), Options(20, None, 6)
    ranks = [
        gb.DistributedPackedSampler(graphs, options, shuffle=True, seed=1, packs_per_step=2, rank=rank, world_size=2)
        for rank in range(2)
    ]
    length = len(ranks[0])
    for _ in range(6):
        steps = [list(sampler) for sampler in ranks]
        assert [*map(len, steps)] == [length] * 2
        assert sorted(number for step in itertools.chain(*steps) for number in real_ids(step)) == [*range(300)]


def test_traded_plans_mix_equal_graphs_and_keep_the_limits():
    sizes = np.stack([np.random.default_rng(0).integers(5, 40, 2000), np.ones(2000, np.int64)], 1)
    room = np.array([99, 5], np.int64)
    first = packing.best_fit(sizes, room, np.arange(2000, dtype=np.int64))
    traded = packing.Trader(sizes, room, first).plan(7)
    assert sorted(traded.graphs) == [*range(2000)] and (traded.graphs == first.graphs).mean() < 0.05
    assert (np.add.reduceat(sizes[traded.graphs], traded.bounds[:-1]) <= room).all()
    assert packing.split_packs(first, 2000).bounds.tolist() == [*range(2001)]


@pytest.mark.parametrize("epoch", range(1, 5))
def test_a_state_without_even_epochs_goes_on_with_the_plain_best_fit(epoch):
    counts = np.random.default_rng(0).integers(1, 12, 300)
    sampler = planned(gb.GraphSet.from_arrays(counts), Options(20, None, 6))
    order = permutation(derive_key(0, epoch, "graphs"), 300).numpy()
    plan = packing.best_fit(np.stack([counts, np.ones_like(counts)], 1), np.array([19, 5], np.int64), order)
    packs = np.split(plan.graphs, plan.bounds[1:-1])
    expected = [packs[i].tolist() for i in permutation(derive_key(0, epoch, "packs"), len(packs))]
    sampler.load_state_dict({**sampler.state_dict(), "saved": [{"seed": 0, "epoch": epoch}], "cursor": 10})
    assert real_ids(next(iter(sampler))) == expected[10]
    sampler.load_state_dict(sampler.state_dict())
    assert [*map(real_ids, sampler)] == expected[11:]
    assert len(list(sampler)) == len(sampler)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool])
@pytest.mark.parametrize("level", ["node", "graph"])
@packers
def test_labels_with_no_spare_value_warn_unless_one_is_chosen(make, level, dtype):
    graphs = gb.GraphSet.from_arrays([1, 1], **{f"{level}_attributes": {"y": torch.ones(2, dtype=dtype)}})
    with pytest.warns(gb.GBWarning, match=f"'y' have dtype {dtype}.*{level}s_mask"):
        (pack,) = make(graphs, Options(3, num_graphs=3))
    with warnings.catch_warnings():
        warnings.simplefilter("error", gb.GBWarning)
        (chosen,) = make(graphs, Options(3, num_graphs=3, pad_values={"y": 0}))
    assert pack.y.tolist() == chosen.y.tolist() == [1, 1, 0]


@pytest.mark.parametrize("cell", [torch.eye(3), np.eye(3)[None], torch.eye(3).int().tolist()])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_padding_graphs_can_hold_an_array(cell, requires_grad):
    cells = torch.full((2, 3, 3), 5.0, requires_grad=requires_grad)
    graphs = gb.GraphSet.from_arrays([2, 4], graph_attributes={"cell": cells})
    (pack,) = gb.PackedSampler(graphs, Options(8, num_graphs=7, pad_graph_defaults={"cell": cell}))
    assert torch.equal(pack.cell, torch.cat([cells, torch.eye(3).expand(5, 3, 3)]))
    with pytest.raises(ValueError, match=r"pad_graph_defaults\['cell'\].*has shape \(3, 3\)"):
        gb.PackedSampler(graphs, Options(8, pad_graph_defaults={"cell": torch.eye(2)}))


def test_growing_warns_at_the_last_shape_that_torch_compiles():
    batches = iter(gb.ItemSampler(sized([5, 20, 20, 40, 80, 160, 320, 640, 1280]), 1).pad_to_fixed_size(Options(8)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", gb.GBWarning)
        assert len({batch.num_nodes for batch in itertools.islice(batches, 8)}) == 7
    with pytest.warns(gb.GBWarning, match="8 shapes.*PackedSampler"):
        next(batches)


def test_transform_takes_batches_of_graphs_and_leaves_its_input_alone():
    def doubled(batch):
        batch.y = 2 * batch.y
        return batch

    given = gb.GraphSet.from_arrays([2, 3], y=[1, 2], name=["a", "b"]).batch()
    (pack,) = gb.pipe([given]).transform(doubled).pack(Options(9, None, 3))
    assert (pack.y.tolist(), pack.name, given.y.tolist()) == ([2, 4, -100], ["a", "b", None], [1, 2])


@pytest.mark.parametrize("policy", ["grow", "skip"])
def test_too_few_graph_slots_for_any_full_batch_are_warned_of(policy):
    source = gb.ItemSampler(gb.GraphSet.from_arrays([2] * 8), 4)
    with pytest.warns(UserWarning, match="Set it to 5"):
        source.pad_to_fixed_size(Options(50, None, 4), on_overflow=policy)


@pytest.mark.parametrize(
    ("more", "message"),
    [({"pad_graph_defaults": {"nmae": ""}}, r"'nmae'.*\['name', 'y'\]"), ({"pad_values": {"y": 0.5}}, "cannot hold")],
)
def test_pad_values_that_would_not_be_used_are_refused(more, message):
    with pytest.raises(ValueError, match=message):
        gb.PackedSampler(gb.GraphSet.from_arrays([2, 3], y=[1, 2], name=["a", "b"]), Options(9, None, 3, **more))


def test_the_sizes_of_packs_cannot_be_assigned_to_no_effect():
    graphs, options = gb.GraphSet.from_arrays([2, 3]), gb.FixedSizeOptions(8, num_graphs=3)
    for pipe in (gb.PackedSampler(graphs, options), gb.ItemSampler(graphs, 2).pack(options)):
        with pytest.raises(AttributeError):
            pipe.sizes = gb.FixedSizeOptions(16, num_graphs=3)
        assert pipe.sizes == options
