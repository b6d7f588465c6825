"""Recycled memory for kernels' outputs.

The system zeroes fresh pages one fault at a time, which for a batch's features costs more than filling them.
So large outputs are cut from blocks that return here, but only once nothing refers to them any more: every
tensor, view and NumPy array made from a block keeps its lease alive.

Idle blocks go back to the system when they pass a limit, when an allocation would fail, and when what used them is
collected: a feature takes its own blocks along (`keep_for`), and a graph or a sampler all of them (`release_with`).
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from gbpipes.core.errors import check_fits_memory
from gbpipes.kernels import streams
from gbpipes.kernels.cpu.heap import release_free_blocks
from gbpipes.kernels.cpu.jit import Array

_T = TypeVar("_T")

NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("int64", "int32", "uint8", "float32", "float64")}

_CPU = torch.device("cpu")
SMALLEST = 1 << 17  # malloc recycles smaller blocks by itself
_HEADROOM = 1.15  # lets a block serve the next batch, and lets padding extend it in place
_MOST_IDLE_BYTES = 2 << 30
_MOST_IDLE_BLOCKS = 96
_TOO_LARGE = "One array of this batch", "Lower the batch size, fanouts or fixed sizes."

# Leases end on any thread, also in the middle of another call here, so there is no lock: dict.pop decides
# who gets a block. These dicts are keyed by the block's address.
_idle: dict[int, memoryview] = {}
_leased: dict[int, weakref.ref[Array]] = {}
_bytes_in_use: dict[int, int] = {}
_wanted: dict[int, weakref.ref[Any] | None] = {}  # the blocks worth keeping, and for whom if that is known

room_to_extend = contextvars.ContextVar("room", default=(0, 0))
"""While it is ``(rows, slots)``, this thread's new tensors of ``rows`` rows can be extended to ``slots``."""

_destination: contextvars.ContextVar[torch.device | None] = contextvars.ContextVar("destination", default=None)

idle_tables: list[Any] = []
"""Relabelling tables that are reused between calls, uncleared. A thread pops one and appends it again."""


def empty_array(length: int, dtype: Any) -> Array:
    """An uninitialised one-dimensional array."""
    if length < SMALLEST // 8:  # small in any dtype
        return np.empty(length, dtype)
    size = length * np.dtype(dtype).itemsize
    return np.empty(length, dtype) if size < SMALLEST else _lease(size, 0, dtype)[:length]


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised CPU tensor."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST:
        return torch.empty(shape, dtype=dtype, device=_CPU)
    rows, slots = room_to_extend.get()
    slots = slots if shape[0] == rows else 0
    if (device := _destination.get()) is not None:
        return _pinned(shape, dtype, slots, device)
    return _as_tensor(_lease(size, slots and size // rows * slots)[:size], shape, dtype)


@contextlib.contextmanager
def pinned_for(device: torch.device) -> Iterator[None]:
    """A context in which `empty` gives its large tensors in pinned memory, from which this GPU copies directly."""
    token = _destination.set(streams.resolve(device))
    try:
        yield
    finally:
        _destination.reset(token)


def extend(tensor: torch.Tensor, rows: int) -> torch.Tensor | None:
    """``tensor`` with uninitialised rows added in place, if its block has room that nobody has seen."""
    if (block := vars(tensor).pop("_pinned_block", None)) is not None:
        return block[:rows] if rows <= len(block) else None
    address = tensor.data_ptr()
    reference = _leased.get(address)
    lease = None if reference is None else reference()
    shape = (rows, *tensor.shape[1:])
    size = math.prod(shape) * tensor.element_size()
    if lease is None or size > lease.nbytes or not tensor.is_contiguous() or tensor.requires_grad:
        return None
    if _bytes_in_use.pop(address, None) != tensor.nbytes:
        return None
    return _as_tensor(lease.view(np.uint8)[:size], shape, tensor.dtype)


def release_idle() -> None:
    """Give the blocks that nobody uses back to the system, and the others once their use ends."""
    _wanted.clear()
    _idle.clear()
    idle_tables.clear()
    release_free_blocks()


def release_with(user: object) -> None:
    """Call `release_idle` when ``user`` is collected."""
    weakref.finalize(user, release_idle)


def keep_for(user: object, tensor: torch.Tensor) -> torch.Tensor:
    """Return ``tensor``, whose block, if it has one, is kept no longer than ``user`` unless another takes it."""
    if tensor.nbytes >= SMALLEST and (address := tensor.data_ptr()) in _wanted:

        def drop(_: object, wanted: Any = _wanted, idle: Any = _idle) -> None:
            wanted.pop(address, None)
            idle.pop(address, None)

        _wanted[address] = weakref.ref(user, drop)
    return tensor


def allocate(make: Callable[[], _T]) -> _T:
    """``make()``, tried once more without the idle blocks if memory runs out."""
    with contextlib.suppress(MemoryError, RuntimeError):  # torch's allocator raises the second
        return make()
    release_idle()
    return make()


def _pinned(shape: tuple[int, ...], dtype: torch.dtype, slots: int, device: torch.device) -> torch.Tensor:
    """Torch recycles these blocks, since it knows when the GPU has read them."""
    whole = max(shape[0], slots), *shape[1:]
    check_fits_memory(math.prod(whole) * dtype.itemsize, *_TOO_LARGE)
    with streams.using(device):
        block = streams.pinned(whole, dtype)
    if whole == shape:
        return block
    rows = block[: shape[0]]
    vars(rows)["_pinned_block"] = block
    return rows


def _as_tensor(memory: Array, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if dtype in NUMPY_DTYPES:  # NumPy shapes an array in a fraction of torch's time
        return torch.from_numpy(memory.view(NUMPY_DTYPES[dtype]).reshape(shape))
    return torch.from_numpy(memory).view(dtype).view(shape).detach()


def _lease(size: int, room: int = 0, dtype: Any = np.uint8) -> Array:
    """A whole block, of which the first ``size`` bytes count as used."""
    address, block = _idle_block(max(size, room)) or _new_block(max(size, room))
    lease = np.frombuffer(block, dtype)  # its base is no array, so NumPy makes it the base of all views

    def give_back(_: object, leased: Any = _leased, in_use: Any = _bytes_in_use, keep: Any = _keep) -> None:
        del leased[address]  # globals are bound above because this also runs while the interpreter exits
        in_use.pop(address, None)
        keep(address, block)

    _leased[address] = weakref.ref(lease, give_back)
    _bytes_in_use[address], _wanted[address] = size, None
    return lease


def _idle_block(size: int) -> tuple[int, memoryview] | None:
    for address, block in reversed(_idle.copy().items()):  # the last one back is the likeliest to be cached
        if size <= len(block) <= size * 1.5 and _idle.pop(address, None) is not None:
            return address, block
    return None


def _new_block(size: int) -> tuple[int, memoryview]:
    check_fits_memory(size, *_TOO_LARGE)
    try:
        memory = allocate(lambda: np.empty(int(size * _HEADROOM) + 128, np.uint8))
    except MemoryError:
        memory = np.empty(size + 128, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :]
    return aligned.ctypes.data, aligned[: len(aligned) & -64].data


def _keep(
    address: int,
    block: memoryview,
    idle: dict[int, memoryview] = _idle,
    wanted: dict[int, Any] = _wanted,
    most_blocks: int = _MOST_IDLE_BLOCKS,
    most_bytes: int = _MOST_IDLE_BYTES,
) -> None:
    """Like `give_back`, this reads no global."""
    if address not in wanted or len(block) > most_bytes:
        wanted.pop(address, None)
        return
    idle[address] = block
    blocks = idle.copy()
    count, total = len(blocks), sum(map(len, blocks.values()))
    for oldest, old in blocks.items():
        if count <= most_blocks and total <= most_bytes:
            break
        if idle.pop(oldest, None) is not None:
            wanted.pop(oldest, None)
        count, total = count - 1, total - len(old)
