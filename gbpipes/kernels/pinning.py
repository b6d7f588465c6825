"""Page-locking tables and graphs, so that a GPU's kernels can read them from host memory.

Torch's ``pin_memory()`` copies into a block whose size is a power of two: 64 GiB more for a table of 33.
"""

from __future__ import annotations

import weakref

import torch

from gbpipes.kernels import streams

_locked: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def pin(tensor: torch.Tensor, in_place: bool = False) -> torch.Tensor:
    """``tensor`` in page-locked memory, and contiguous. One that is so already comes back as it is.

    With ``in_place`` its own memory is locked if possible, until that is freed.
    """
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor.cpu().pin_memory()
    if tensor.is_cpu and tensor.is_contiguous():
        if tensor.is_pinned():
            if not _is_pinned_through_another(tensor):
                return tensor
        elif in_place and _lock(tensor):
            return tensor
    copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return copy if _lock(copy) else copy.pin_memory()


def _lock(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    address, size = storage.data_ptr(), storage.nbytes()
    # A subclass may be on read-only pages, and CUDA cannot copy a storage of which only a part is locked.
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or size != tensor.nbytes:
        return False
    unregister = streams.register(address, size)
    if unregister is None:
        return False
    _locked.add(storage)
    weakref.finalize(storage, unregister).atexit = False
    return True


def _is_pinned_through_another(tensor: torch.Tensor) -> bool:
    """Views made through NumPy have storages of their own, which may outgrow or outlive the one that is locked."""
    storage = tensor.untyped_storage()
    return storage not in _locked and any(0 <= storage.data_ptr() - own.data_ptr() < own.nbytes() for own in _locked)
