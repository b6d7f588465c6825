"""Tensors that are views of files.

Files are mapped copy-on-write: pages are shared with the system's file cache until they are written to, and a
write never reaches the file. Linux charges the whole of such a map to ``RLIMIT_DATA``, though, so a process
with that cap gets read-only maps, which cost nothing. Torch has no read-only tensors, and a write to one of
those pages would kill the interpreter; `ReadOnlyTensor` turns it into an exception.

Torch sends a tensor to another process by moving it into shared memory. A view of a map that was made by
`map_tensor` or given to `keep_mapped` is sent as its place in the file instead, whatever object holds it, unless it
differs from the file. Only what multiprocessing sends is pickled that way, so stored pickles hold the data.
"""

from __future__ import annotations

import contextlib
import copy
import copyreg
import math
import mmap
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data.datapipes import datapipe

from gbpipes.core.errors import BadValueError
from gbpipes.core.types import map_leaves, map_tensors

# Without this flag Linux refuses a copy-on-write map that is larger than memory. Python names it from 3.13.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_BLOCK = 1 << 16  # bytes that are compared with a file at a time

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


class _Map(NamedTuple):
    """A stretch of memory that maps a file from byte ``offset``."""

    address: int
    size: int
    path: str
    offset: int
    mode: str
    """As in `numpy.memmap`: read-only (``"r"``), copy-on-write (``"c"``) or writing to the file."""
    status: os.stat_result


class _Place(NamedTuple):
    """Where a tensor's elements are in a file."""

    path: str
    stamp: tuple[int, ...]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    writes_through: bool


_maps: weakref.WeakKeyDictionary[mmap.mmap, _Map] = weakref.WeakKeyDictionary()


def map_tensor(path: str | os.PathLike[str], offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The C-ordered elements from byte ``offset`` of a file, which need only be readable, without reading them."""
    count = math.prod(shape)
    if count == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    with open(path, "rb") as file:
        status, pages, mode = os.fstat(file.fileno()), None, "c"
        if not private_memory_is_capped():
            with contextlib.suppress(OSError):  # the system may account strictly for what could be written
                pages = _copy_on_write(file.fileno())
        if pages is None:
            pages, mode = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), "r"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        tensor = torch.frombuffer(pages, dtype=dtype, count=count, offset=offset).view(shape)
    _remember(pages, _Map(tensor.data_ptr(), tensor.nbytes, os.path.abspath(path), offset, mode, status))
    return tensor if mode == "c" else tensor.as_subclass(ReadOnlyTensor)


def keep_mapped(value: Any) -> Any:
    """A view of a `numpy.memmap` as a tensor on the same file. Anything that torch cannot view comes back as it is.

    Call this on an array that is to be kept. A read-only map, which `as_tensor` would copy, is mapped again
    copy-on-write, unless it is too small to be worth a file descriptor.
    """
    if not isinstance(value, np.ndarray) or (value.nbytes < _BLOCK and not value.flags.writeable):
        return value
    tensor = view_of_map(value)
    if tensor is None:
        return value
    if value.flags.writeable:
        return tensor
    copied = mapped_copy(tensor)
    return value if copied is None else copied


def view_of_map(value: np.ndarray[Any, Any]) -> torch.Tensor | None:
    """A tensor on the very pages of a view of a `numpy.memmap`. Nothing may write to it if the array is read-only."""
    whole = value
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and torch_can_share(value.dtype)):
        return None
    if not value.size or any(stride < 0 or stride % value.itemsize for stride in value.strides):
        return None
    if whole.filename is not None and whole.base not in _maps:
        with contextlib.suppress(OSError):  # a map can outlive its file's name
            path = os.fspath(whole.filename)
            found = _Map(whole.ctypes.data, whole.nbytes, path, whole.offset, whole.mode, os.stat(path))
            # NumPy does not say which file it opened, and another may have taken the name since.
            blocks = range(0, found.size, _BLOCK)
            if _equals_file(whole.base, found, [*blocks[:: len(blocks) // 16 + 1], blocks[-1]]):
                _remember(whole.base, found)
    return view_of_array(value)


def view_of_array(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """`torch.from_numpy`, for a caller who never writes to a read-only array."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def torch_can_share(dtype: np.dtype[Any]) -> bool:
    """Whether every supported torch can work on an array of this dtype as it is."""
    return dtype.isnative and dtype.char in "?bBhilqefdFD"


def is_mapped(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is a view of a map that was made by `map_tensor` or given to `keep_mapped`."""
    return bool(_maps) and _map_of(tensor) is not None


def mapped_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    """A copy-on-write map of the same elements, if ``tensor`` is an unchanged view of a file."""
    place = _place_of(tensor)
    return None if place is None else _open(place._replace(writes_through=False))


def _remember(pages: mmap.mmap, found: _Map) -> None:
    if not _maps:  # a program that maps nothing keeps torch's reducers
        for kind in (torch.Tensor, ReadOnlyTensor):
            ForkingPickler.register(kind, _reduce_for_process)
        copyreg.pickle(ReadOnlyTensor, _reduce)
        for name in ("_IterDataPipeSerializationWrapper", "_MapDataPipeSerializationWrapper"):
            if hasattr(datapipe, name):
                ForkingPickler.register(getattr(datapipe, name), _reduce_wrapped_pipe)
    _maps[pages] = found


def _reduce_wrapped_pipe(wrapper: object) -> Any:
    """Torch's loader sends a pipe in a wrapper that uses plain pickle, so `_reduce` is registered meanwhile.

    It cannot stay registered: from torch 2.16, ``torch.export.save`` refuses to run if tensors have a reducer.
    """
    reducers: dict[type, Any] = copyreg.dispatch_table
    reducers.setdefault(torch.Tensor, _reduce)
    try:
        return wrapper.__reduce_ex__(2)
    finally:
        if reducers.get(torch.Tensor) is _reduce:
            reducers.pop(torch.Tensor, None)


def _reduce(tensor: torch.Tensor) -> Any:
    """Torch's own reduction, except while a process is being spawned."""
    place = None if get_spawning_popen() is None else _place_of(tensor)
    return tensor.__reduce_ex__(2) if place is None else (_receive, (place,))  # type: ignore[no-untyped-call]


def _reduce_for_process(tensor: torch.Tensor) -> Any:
    place = _place_of(tensor)
    if place is not None:
        return _receive, (place,)
    # Torch would move all that an empty view belongs to.
    copied = isinstance(tensor, ReadOnlyTensor) or (_map_of(tensor) is not None and not tensor.numel())
    return reduce_tensor(tensor.clone() if copied else tensor)  # type: ignore[no-untyped-call]


def _map_of(tensor: torch.Tensor) -> tuple[mmap.mmap, _Map] | None:
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return None
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        return None
    address = tensor.untyped_storage().data_ptr()
    for reference in _maps.keyrefs():  # a list, so other threads may map meanwhile
        pages = reference()
        if pages is not None and not pages.closed and 0 <= address - _maps[pages].address < _maps[pages].size:
            return pages, _maps[pages]
    return None


def _place_of(tensor: torch.Tensor) -> _Place | None:
    """Where a file holds exactly these elements, if one is known to."""
    mapped = _map_of(tensor)
    if mapped is None or not tensor.numel():
        return None
    pages, found = mapped
    shape, strides = tuple(tensor.shape), tensor.stride()
    start, size = tensor.data_ptr() - found.address, _extent(shape, strides) * tensor.element_size()
    try:
        status = os.stat(found.path)
        if not os.path.samestat(status, found.status):
            return None
        written = found.mode == "c" and _may_be_written(tensor.data_ptr(), size)
        if written and not _equals_file(pages, found, range(start, start + size, _BLOCK)):
            return None
    except OSError:  # the file has gone
        return None
    writes_through = found.mode not in ("r", "c")
    stamp = _stamp(status, writes_through)
    return _Place(found.path, stamp, found.offset + start, shape, strides, tensor.dtype, writes_through)


def _receive(place: _Place) -> torch.Tensor:
    if not os.path.exists(place.path) or _stamp(os.stat(place.path), place.writes_through) != place.stamp:
        raise OSError(
            f"{place.path} was changed or removed while a mapped tensor of it was on its way to this process. "
            "Leave the file as it is until every process has started, or load it with mmap=False."
        )
    return _open(place)


def _open(place: _Place) -> torch.Tensor:
    count = _extent(place.shape, place.strides)
    if place.writes_through:
        data = np.memmap(place.path, np.uint8, "r+", place.offset, count * place.dtype.itemsize)
        elements = keep_mapped(data).view(place.dtype)
    else:
        elements = map_tensor(place.path, place.offset, (count,), place.dtype)
    return elements.as_strided(place.shape, place.strides)  # type: ignore[no-any-return]


def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The number of elements from a view's first to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides))


def _stamp(status: os.stat_result, writes_through: bool) -> tuple[int, ...]:
    return status.st_ino, status.st_size, 0 if writes_through else status.st_mtime_ns


def _equals_file(pages: mmap.mmap, found: _Map, starts: Iterable[int]) -> bool:
    """Whether the blocks that start at these bytes of a map are as in its file."""
    memory = np.frombuffer(pages, np.uint8)
    memory = memory[found.address - memory.ctypes.data :][: found.size]
    with open(found.path, "rb") as file:
        if os.fstat(file.fileno()).st_size < found.offset + found.size:  # touching a lost page would kill the process
            return False
        for start in starts:
            block = memory[start : start + _BLOCK].tobytes()
            file.seek(found.offset + start)
            if file.read(len(block)) != block:
                return False
    return True


def _may_be_written(address: int, size: int) -> bool:
    """False if Linux says that no page of a copy-on-write map was copied, which spares reading the whole file."""
    first, end = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE + 1
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as table:
        table.seek(8 * first)
        for page in range(first, end, _BLOCK):
            count = min(_BLOCK, end - page)
            # An entry's top three bits: in memory, in swap, and belonging to a file.
            states = np.frombuffer(table.read(8 * count), np.uint64) >> np.uint64(61)
            if len(states) < count or ((states != 0) & (states != 0b101)).any():
                return True
        return False
    return True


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
