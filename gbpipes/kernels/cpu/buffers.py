"""Recycled memory for kernels' outputs.

The system zeroes fresh pages one fault at a time, which for a batch's features costs more than filling them.
So large outputs are cut from blocks that return here, but only once nothing refers to them any more: every
tensor, view and NumPy array made from a block keeps its lease alive.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gbpipes._errors import check_fits_memory
from gbpipes.kernels.cpu.jit import Array

NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("int64", "int32", "uint8", "float32", "float64")}

_SMALLEST = 1 << 17  # malloc recycles smaller blocks by itself
_HEADROOM = 1.15  # lets a block serve the next batch, and lets padding extend it in place
_MOST_IDLE_BYTES = 2 << 30
_MOST_IDLE_BLOCKS = 96

# Leases end on any thread, also in the middle of another call here, so there is no lock: dict.pop decides
# who gets a block. Both dicts are keyed by the block's address.
_idle: dict[int, memoryview] = {}
_leased: dict[int, weakref.ref[Array]] = {}
_bytes_in_use: dict[int, int] = {}
_room = contextvars.ContextVar("room", default=(0, 0))

idle_tables: list[Any] = []
"""Scratch that kernels keep between calls because of its contents. A thread pops one and appends it again."""


def empty_array(length: int, dtype: Any) -> Array:
    """An uninitialised one-dimensional array."""
    if length < _SMALLEST // 8:  # small in any dtype
        return np.empty(length, dtype)
    size = length * np.dtype(dtype).itemsize
    return np.empty(length, dtype) if size < _SMALLEST else _lease(size).view(dtype)


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised CPU tensor."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST:
        return torch.empty(shape, dtype=dtype, device="cpu")
    rows, slots = _room.get()
    return _as_tensor(_lease(size, size // rows * slots if shape[0] == rows else 0), shape, dtype)


@contextlib.contextmanager
def room_to_extend(rows: int, slots: int) -> Iterator[None]:
    """Meanwhile, this thread's new tensors of ``rows`` rows can be extended to ``slots``."""
    token = _room.set((rows, slots))
    try:
        yield
    finally:
        _room.reset(token)


def extend(tensor: torch.Tensor, rows: int) -> torch.Tensor | None:
    """``tensor`` with uninitialised rows added in place, if its block has room that nobody has seen."""
    address = tensor.data_ptr()
    reference = _leased.get(address)
    lease = None if reference is None else reference()
    shape = (rows, *tensor.shape[1:])
    size = math.prod(shape) * tensor.element_size()
    if lease is None or size > len(lease) or not tensor.is_contiguous() or tensor.requires_grad:
        return None
    if _bytes_in_use.pop(address, None) != tensor.nbytes:
        return None
    return _as_tensor(lease[:size], shape, tensor.dtype)


def release_idle() -> None:
    """Give the blocks that nobody uses back to the system."""
    _idle.clear()
    idle_tables.clear()


def _as_tensor(memory: Array, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if dtype in NUMPY_DTYPES:  # NumPy shapes an array in a fraction of torch's time
        return torch.from_numpy(memory.view(NUMPY_DTYPES[dtype]).reshape(shape))
    return torch.from_numpy(memory).view(dtype).view(shape).detach()


def _lease(size: int, room: int = 0) -> Array:
    address, block = _take_block(max(size, room))
    lease = np.frombuffer(block, np.uint8)  # its base is no array, so NumPy makes it the base of all views

    def give_back(_: object, leased: Any = _leased, in_use: Any = _bytes_in_use, keep: Any = _keep) -> None:
        del leased[address]  # globals are bound above because this also runs while the interpreter exits
        in_use.pop(address, None)
        keep(address, block)

    _leased[address] = weakref.ref(lease, give_back)
    _bytes_in_use[address] = size
    return lease[:size]


def _take_block(size: int) -> tuple[int, memoryview]:
    for address, block in reversed(_idle.copy().items()):  # the last one back is the likeliest to be cached
        if size <= len(block) <= size * 1.5 and _idle.pop(address, None) is not None:
            return address, block
    check_fits_memory(size, "One array of this batch", "Lower the batch size, fanouts or fixed sizes.")
    memory = np.empty(int(size * _HEADROOM) + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :]
    return aligned.ctypes.data, aligned.data


def _keep(
    address: int,
    block: memoryview,
    idle: dict[int, memoryview] = _idle,
    most_blocks: int = _MOST_IDLE_BLOCKS,
    most_bytes: int = _MOST_IDLE_BYTES,
) -> None:
    """Like `give_back`, this reads no global."""
    idle[address] = block
    if len(idle) <= most_blocks and len(block) < 1 << 21:  # too small to matter for the total
        return
    blocks = idle.copy()
    count, total = len(blocks), sum(map(len, blocks.values()))
    for oldest, old in blocks.items():
        if oldest == address or (count <= most_blocks and total <= most_bytes):
            break
        idle.pop(oldest, None)
        count, total = count - 1, total - len(old)
