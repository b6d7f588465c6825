"""Comparing what a GPU gives with what the CPU gives."""

import os

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import assert_same

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


def moved(value, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def assert_same_as_cpu(actual, expected):
    """``actual`` is on the GPU, and has the bits of ``expected``."""
    assert all(leaf.is_cuda for leaf in tree_leaves(actual) if isinstance(leaf, torch.Tensor))
    assert_same(moved(actual, "cpu"), expected)
