"""Recycled memory is never memory that a caller can still reach."""

import gc
import sys

import pytest
import torch

import gbpipes as gb
from gbpipes.kernels.cpu import buffers
from tests.pipes.loading import run_python
from tests.storage.test_mapping import capped
from tests.support import random_graph

SHAPE = (50_000, 4)


@pytest.fixture(autouse=True)
def no_idle_blocks():
    gc.collect()  # or an earlier test's graph could take the blocks along at any time
    buffers.release_idle()


def test_a_dropped_block_is_used_again():
    address = buffers.empty(SHAPE, torch.float32).data_ptr()
    assert buffers.empty(SHAPE, torch.float32).data_ptr() == address


@pytest.mark.parametrize(
    "keep",
    [
        lambda tensor: tensor[5:6],
        lambda tensor: tensor.numpy()[::2].T,
        lambda tensor: tensor.untyped_storage(),
        lambda tensor: tensor.detach().view(torch.int32),
        lambda tensor: memoryview(tensor.numpy()),
        lambda tensor: torch.from_dlpack(tensor),
        lambda tensor: (tensor * torch.ones(1, requires_grad=True)).sum(),
    ],
)
def test_a_block_is_held_by_anything_made_from_it(keep):
    tensor = buffers.empty(SHAPE, torch.float32)
    address, held = tensor.data_ptr(), keep(tensor)
    del tensor
    assert buffers.empty(SHAPE, torch.float32).data_ptr() != address
    assert held is not None


def test_a_tensor_is_extended_in_place_only_once_and_only_if_whole():
    tensor = buffers.empty(SHAPE, torch.float32).fill_(1)
    longer = buffers.extend(tensor, 51_000)
    assert longer.data_ptr() == tensor.data_ptr() and longer.shape == (51_000, 4)
    assert buffers.extend(tensor, 51_000) is None
    assert buffers.extend(buffers.empty(SHAPE, torch.float32)[:100], 200) is None
    assert buffers.extend(buffers.empty(SHAPE, torch.float32), 100_000) is None


def test_idle_blocks_are_bounded():
    held = [buffers.empty(SHAPE, torch.float32) for _ in range(150)]
    del held
    assert 0 < len(buffers._idle) <= 96


def idle_bytes():
    return sum(map(len, buffers._idle.values()))


@pytest.mark.parametrize("mebibytes", [[2100], [1000, 1000], [1770] + [1] * 90])
def test_idle_bytes_stay_within_the_limit(mebibytes, monkeypatch):
    monkeypatch.setattr(buffers, "check_fits_memory", lambda *_: None)  # the pages are never touched
    held = [buffers.empty((size << 20,), torch.uint8) for size in mebibytes]
    while held:
        del held[0]
        assert idle_bytes() <= 2 << 30


IDS = torch.arange(40_000) % 4
USERS = {
    "memory": (lambda: gb.TorchBasedFeature(torch.eye(4)), lambda user: user.read(IDS)),
    "sparse": (lambda: gb.SparseFeature(torch.eye(4)), lambda user: user.read(IDS)),
    "cached": (lambda: gb.cpu_cached_feature(gb.TorchBasedFeature(torch.eye(4)), 16), lambda user: user.read(IDS)),
    "graph": (lambda: random_graph(4, 80_000), lambda user: user.sample_neighbors(torch.arange(4), torch.tensor([-1]))),
    "sampler": (lambda: gb.ItemSampler(gb.ItemSet(IDS, "seeds"), len(IDS), shuffle=True), list),
}


@pytest.mark.parametrize("kind", USERS)
def test_blocks_go_with_what_used_them_even_if_a_result_outlives_it(kind):
    make, use = USERS[kind]
    user = make()
    result = use(user)
    use(user)
    assert idle_bytes()
    del user
    gc.collect()
    del result
    assert not idle_bytes()


def test_a_feature_takes_only_its_own_blocks_along():
    kept = gb.TorchBasedFeature(torch.eye(4))
    address = kept.read(IDS).data_ptr()
    gb.TorchBasedFeature(torch.eye(40)).read(IDS)
    assert list(buffers._idle) == [address]


def test_calls_that_run_once_leave_no_blocks():
    graph, x = random_graph(100, 80_000), torch.zeros(100, 1000)
    for call in (
        lambda: gb.split_nodes(80_000),
        lambda: gb.split_edges(graph),
        lambda: gb.layerwise_inference(graph, x, [lambda _, x: x]),
    ):
        call()
        assert not idle_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps private memory")
def test_idle_blocks_and_headroom_give_way_under_a_cap():
    with capped(450 << 20):
        for mebibytes in (60, 100, 160, 256, 420, 300):
            buffers.empty((mebibytes << 20,), torch.uint8)
        gb.CPUFeatureCache((300, 1 << 20), torch.uint8)


def test_a_block_returns_quietly_after_the_exit_has_cleared_the_module():
    result = run_python(
        """
        import sys, torch
        from gbpipes.kernels.cpu import buffers

        sys.module = buffers  # a module that outlives the collector has its private names cleared first
        buffers.held = buffers.empty((50_000, 4), torch.float32), buffers.empty((2**20, 4), torch.float32)
        """
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_an_impossible_allocation_is_refused_with_its_size():
    with pytest.raises(MemoryError, match="GiB"):
        buffers.empty((2**40, 8), torch.float32)
