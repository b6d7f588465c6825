"""Recycled memory is never memory that a caller can still reach."""

import pytest
import torch

from gbpipes.kernels.cpu import buffers
from tests.pipes.loading import run_python

SHAPE = (50_000, 4)


@pytest.fixture(autouse=True)
def no_idle_blocks():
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
