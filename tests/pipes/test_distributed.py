"""Dealing items out. What needs real processes is in tests/features/test_sharded.py."""

import itertools
import os

import pytest
import torch

import gbpipes as gb
from gbpipes.engine import ranks
from tests.pipes.loading import draw, items, seeds_of
from tests.support import assert_same


def dealt(item_set, batch_size, world_size, **options):
    item_set = gb.ItemSet(item_set, "seeds") if isinstance(item_set, int) else item_set
    return [
        gb.DistributedItemSampler(item_set, batch_size, seed=0, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def slowly_dealt(count, size, world_size, drop_last, drop_uneven_inputs):
    assigned = [0] * world_size
    for item in range(count):
        assigned[item // size % world_size] += 1
    kept = [share // size * size if drop_last else share for share in assigned]
    if drop_uneven_inputs:
        kept = [min(share, -(-kept[-1] // size) * size) for share in kept]
    return [list(range(sum(assigned[:rank]), sum(assigned[:rank]) + kept[rank])) for rank in range(world_size)]


@pytest.mark.parametrize(
    ("drop_last", "drop_uneven_inputs", "of_11", "of_14"),
    [
        (False, False, [7, 4], [8, 6]),
        (True, False, [4, 4], [8, 4]),
        (False, True, [4, 4], [8, 6]),
        (True, True, [4, 4], [4, 4]),
    ],
)
def test_the_split_follows_graphbolts_rules(drop_last, drop_uneven_inputs, of_11, of_14):
    options = {"drop_last": drop_last, "drop_uneven_inputs": drop_uneven_inputs}
    for count, expected in ((11, of_11), (14, of_14)):
        assert [sum(map(len, seeds_of(pipe))) for pipe in dealt(count, 4, 2, **options)] == expected
    for count, size, world_size in itertools.product(range(20), [1, 3, 4], [1, 2, 3]):
        pipes = dealt(count, size, world_size, **options)
        for pipe, share in zip(pipes, slowly_dealt(count, size, world_size, **options)):
            assert seeds_of(pipe) == [share[at : at + size] for at in range(0, len(share), size)]
            assert len(pipe) == -(-len(share) // size)


def test_the_shuffle_is_global():
    pipes, whole = dealt(30, 4, 3, shuffle=True), items(30, 30)
    for _ in range(2):
        assert [item for pipe in pipes for batch in seeds_of(pipe) for item in batch] == seeds_of(whole)[0]


def test_ranks_draw_differently():
    values = [batch.drawn[0].item() for pipe in dealt(12, 2, 3) for batch in pipe.transform(draw)]
    assert len(set(values)) == 6


@pytest.mark.parametrize(("count", "world_size"), [(9, 2), (1, 2), (0, 2), (16, 2), (13, 3), (5, 1)])
def test_even_steps_deal_out_the_batches_of_one_process(count, world_size):
    pipes = [pipe.transform(draw) for pipe in dealt(count, 4, world_size, shuffle=True, even_steps=True)]
    single = items(count, 4).transform(draw)
    for _ in range(2):
        expected = list(single)
        found = [batch for step in zip(*pipes, strict=True) for batch in step]
        assert len(found) == world_size * len(pipes[0]) < len(expected) + world_size
        assert_same(found[: len(expected)], expected)
        assert all(batch.seeds.shape == (0,) for batch in found[len(expected) :])


def test_an_empty_batch_has_every_type_dtype_and_trailing_shape():
    def pairs(count):
        return gb.ItemSet((torch.zeros(count, 2, dtype=torch.int32), [0.5] * count), ("seeds", "labels"))

    (batch,) = dealt(gb.HeteroItemSet({"u:b:i": pairs(1), "u:f:u": pairs(2)}), 4, 2, even_steps=True)[1]
    assert_same(batch.seeds, dict.fromkeys(["u:b:i", "u:f:u"], torch.zeros(0, 2, dtype=torch.int32)))
    assert_same(batch.labels, dict.fromkeys(["u:b:i", "u:f:u"], torch.zeros(0)))


def test_one_ranks_state_serves_all_but_no_other_world_size():
    first, _ = dealt(20, 2, 2, shuffle=True, even_steps=True)
    next(iter(first))
    expected, resumed = (dealt(20, 2, 2, shuffle=True, even_steps=True)[1] for _ in range(2))
    resumed.load_state_dict(first.state_dict())
    assert seeds_of(resumed) == seeds_of(expected)[1:]
    with pytest.raises(ValueError, match="world_size = 2"):
        dealt(20, 2, 3, shuffle=True, even_steps=True)[0].load_state_dict(first.state_dict())


def test_bad_arguments_are_refused():
    item_set = gb.ItemSet(8, "seeds")
    for options, error, words in [
        ({}, RuntimeError, "init_process_group"),
        ({"rank": 0, "world_size": 2}, ValueError, "seed"),
        ({"rank": 2, "world_size": 2, "seed": 0}, ValueError, "below world_size"),
        ({"rank": 0}, TypeError, "world_size"),
        ({"even_steps": True, "drop_last": True}, ValueError, "leaves nothing out"),
    ]:
        with pytest.raises(error, match=words):
            gb.DistributedItemSampler(item_set, 2, **options)
    with pytest.raises(TypeError, match="length"):
        dealt(gb.ItemSet(iter([1]), "seeds"), 2, 2)


@pytest.mark.parametrize(
    ("own", "launcher", "quota", "local_ranks", "expected"),
    [(16, 16, None, 4, 4), (4, 16, None, 4, 4), (2, 2, None, 3, 1), (64, 64, 8, 2, 4), (6, 64, None, 1, 6)],
)
def test_ranks_on_a_host_divide_its_cores(monkeypatch, own, launcher, quota, local_ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(launcher if process else own), raising=False)
    monkeypatch.setattr(ranks, "_quota", lambda: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    assert ranks.usable_cores() == expected
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    assert ranks.usable_cores(local_ranks) == expected
