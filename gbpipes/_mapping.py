"""Tensors that are views of files.

Files are mapped copy-on-write: pages are shared with the system's file cache until they are written to, and a
write never reaches the file. Linux charges the whole of such a map to ``RLIMIT_DATA``, though, so a process
with that cap gets read-only maps, which cost nothing. Torch has no read-only tensors, and a write to one of
those pages would kill the interpreter; `ReadOnlyTensor` turns it into an exception.
"""

from __future__ import annotations

import contextlib
import copy
import math
import mmap
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gbpipes._errors import BadValueError
from gbpipes._types import map_leaves, map_tensors

# Without this flag Linux refuses a copy-on-write map that is larger than memory. Python names it from 3.13.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_WRITING_NO_ELEMENT = {"share_memory_", "requires_grad_", "detach_", "squeeze_", "unsqueeze_"}


class ReadOnlyTensor(torch.Tensor):
    """A tensor on read-only pages. Its views are read-only too, and any other result is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        map_tensors(_refuse_write, _targets(func, args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if not isinstance(result, (torch.Tensor, np.ndarray, tuple, list)) or isinstance(result, torch.Size):
                return result
            guarded: list[Any] = []
            map_tensors(guarded.append, (args, kwargs))
            guarded = [tensor for tensor in guarded if isinstance(tensor, cls)]
            return map_leaves(lambda leaf: _guard_if_view(leaf, guarded), result)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __copy__(self) -> torch.Tensor:
        return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


def _targets(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The arguments that a torch function writes to."""
    name = getattr(func, "__name__", "").split(".")[0]
    in_place = name.endswith("_") and not name.endswith("__") and name not in _WRITING_NO_ELEMENT
    if in_place or name in _WRITING_OPERATORS or kwargs.get("inplace"):
        return args[0] if args else kwargs.get("input", kwargs.get("tensor"))
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return args[1]
    return kwargs.get("out")


def _refuse_write(tensor: torch.Tensor) -> None:
    if isinstance(tensor, ReadOnlyTensor):
        raise BadValueError(
            "This tensor is a read-only map of a file, because the process's private memory is capped. "
            "Write to a .clone() of it, or load it with mmap=False."
        )


def _guard_if_view(value: Any, guarded: list[torch.Tensor]) -> Any:
    if isinstance(value, np.ndarray):
        address = value.ctypes.data
    elif type(value) is torch.Tensor and value.layout == torch.strided:
        address = value.data_ptr()
    else:
        return value
    storages = [tensor.untyped_storage() for tensor in guarded]
    if not any(0 <= address - storage.data_ptr() < storage.nbytes() for storage in storages):
        return value
    if isinstance(value, torch.Tensor):
        return value.as_subclass(ReadOnlyTensor)
    value.flags.writeable = False
    return value


def map_tensor(path: str | os.PathLike[str], offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The C-ordered elements from byte ``offset`` of a file, which need only be readable, without reading them."""
    count = math.prod(shape)
    if count == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    with open(path, "rb") as file:
        if not private_memory_is_capped():
            with contextlib.suppress(OSError):  # the system may account strictly for what could be written
                pages = _copy_on_write(file.fileno())
                return torch.frombuffer(pages, dtype=dtype, count=count, offset=offset).view(shape)
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        tensor = torch.frombuffer(pages, dtype=dtype, count=count, offset=offset)
    return tensor.view(shape).as_subclass(ReadOnlyTensor)


def _copy_on_write(descriptor: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    return mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE, prot=mmap.PROT_READ | mmap.PROT_WRITE)


def private_memory_is_capped() -> bool:
    """Whether the process has a limit that counts private writable maps."""
    if sys.platform != "linux":
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
