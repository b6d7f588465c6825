"""Simple operations on integer vectors, on any device.

On the CPU they go through NumPy and recycled buffers, because on long vectors torch starts a team of spinning
threads beside each of the loader's.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from gbpipes.kernels.cpu.buffers import empty_array
from gbpipes.kernels.rules import OWNER_SHIFT


def join(vectors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A new vector that holds these, which have one dtype, end to end."""
    if not vectors[0].is_cpu:
        return torch.cat(list(vectors))
    arrays = [vector.numpy() for vector in vectors]
    return torch.from_numpy(np.concatenate(arrays, out=empty_array(sum(map(len, arrays)), arrays[0].dtype)))


def split(vector: torch.Tensor, lengths: Sequence[int]) -> Sequence[torch.Tensor]:
    """The inverse of `join`, as views."""
    if not vector.is_cpu:
        return vector.split_with_sizes(lengths)
    array, ends = vector.numpy(), itertools.accumulate(lengths)
    return [torch.from_numpy(array[end - length : end]) for length, end in zip(lengths, ends)]


def count_up(start: int, stop: int, like: torch.Tensor) -> torch.Tensor:
    """``range(start, stop)`` on the device of ``like``, and in its dtype if that is wide enough."""
    narrow = like.dtype == torch.int32 and stop < 2**31
    if like.is_cpu:
        return torch.from_numpy(np.arange(start, stop, dtype=np.int32 if narrow else np.int64))
    return torch.arange(start, stop, dtype=torch.int32 if narrow else torch.int64, device=like.device)


def converted(vector: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """``vector`` as int32 or int64."""
    if vector.dtype == dtype:
        return vector
    if not vector.is_cpu:
        return vector.to(dtype)
    return torch.from_numpy(vector.numpy().astype(np.int32 if dtype == torch.int32 else np.int64))


def with_owners(ids: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
    """Each node ID packed into one int64 with its int64 *owner*, the number of the seed whose subgraph it is in."""
    if not ids.is_cpu:
        return torch.add(ids, owners, alpha=1 << OWNER_SHIFT)
    both = np.left_shift(owners.numpy(), OWNER_SHIFT, out=empty_array(len(ids), np.int64))
    return torch.from_numpy(np.add(both, ids.numpy(), out=both))


def ids_and_owners(both: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverse of `with_owners`, for IDs of ``dtype``."""
    values = both.numpy() if both.is_cpu else both
    ids, owners = values & ((1 << OWNER_SHIFT) - 1), values >> OWNER_SHIFT
    return converted(torch.as_tensor(ids), dtype), torch.as_tensor(owners)
