"""Sending several tensors, or a Python value, to each rank of a group in one exchange."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gbpipes.collective.group import Call, Group, as_bytes
from gbpipes.core.keys import derive_key
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.jit import Array

_ALIGNMENT = 16  # the widest dtype


def swap(
    group: Group, call: Call, messages: Sequence[Sequence[torch.Tensor]], options: str = ""
) -> list[list[torch.Tensor]]:
    """Send ``messages[r]`` to each rank r, and return the message from each.

    A message is a list of contiguous tensors. Those of all ranks differ only in their values and numbers of rows,
    which is checked, as is that the ranks have the same ``options``.
    """
    kinds = [(part.dtype, tuple(part.shape[1:])) for part in messages[0]]
    framed = [
        [torch.tensor([len(part) for part in parts], dtype=torch.int64, device="cpu"), *parts] for parts in messages
    ]
    sizes = [sum(_padded(part.nbytes) for part in parts) for parts in framed]
    leaving, at = buffers.empty((sum(sizes),), torch.uint8), 0
    memory = leaving.numpy()
    for part in itertools.chain.from_iterable(framed):
        memory[at : at + part.nbytes] = as_bytes(part).numpy()
        at += _padded(part.nbytes)
    with group.call(call, sizes, derive_key(options, repr(kinds))) as expected:
        arrived = group.exchange(leaving, sizes, expected)
    return [_parts(message, kinds) for message in arrived.split(expected)]


def _parts(message: torch.Tensor, kinds: list[tuple[torch.dtype, tuple[int, ...]]]) -> list[torch.Tensor]:
    parts, at = [], _padded(8 * len(kinds))
    for count, (dtype, row) in zip(message.numpy()[: 8 * len(kinds)].view(np.int64).tolist(), kinds):
        size = torch.Size((count, *row)).numel() * dtype.itemsize
        parts.append(message[at : at + size].view(dtype).view(count, *row))
        at += _padded(size)
    return parts


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def gather(group: Group, call: Call, value: Any) -> list[Any]:
    """Every rank's ``value``, which is small and can be pickled."""
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    return [pickle.loads(theirs.numpy().data) for (theirs,) in swap(group, call, [[data]] * group.world_size)]


def by_rank(ranks: Array, count: int) -> tuple[Array, list[int]]:
    """The stable order that sorts things by their ``ranks``, which are below ``count``, and how many each rank has."""
    order = np.argsort(ranks.astype(np.min_scalar_type(count)), kind="stable")  # a radix sort
    return order, np.bincount(ranks, minlength=count).tolist()
