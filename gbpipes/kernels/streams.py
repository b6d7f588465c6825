"""Every use of CUDA streams, events, graphs and pinned memory, in one module that tests replace by a simulated GPU."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gbpipes.core.errors import BadValueError

_T = TypeVar("_T")

ROLES = ("copy", "load", "record", "step")
_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags
_streams: dict[torch.device, dict[str, Any]] = {}
_recording = threading.RLock()  # recording starts by synchronising the device, which would break another recording
_SERIAL_COPY = 1 << 15  # entries above which torch would copy on a team of threads
_NUMPY_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64)
_READS_VALUE = "_local_scalar_dense", "item", "is_nonzero", "equal"
_READS_SIZE = "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"


class ReadBackError(RuntimeError):
    """Work that is being recorded would make the host wait for the GPU."""


def is_available() -> bool:
    """Whether torch finds a CUDA GPU."""
    return torch.cuda.is_available()


def is_in_use() -> bool:
    """Whether this process has touched a GPU."""
    return torch.cuda.is_initialized()


def is_on_gpu(value: Any) -> bool:
    """Whether ``value`` is a tensor on a CUDA GPU."""
    return isinstance(value, torch.Tensor) and value.is_cuda


def is_gpu(device: torch.device) -> bool:
    """Whether ``device`` is a CUDA GPU."""
    return device.type == "cuda"


def resolve(device: torch.device) -> torch.device:
    """``device`` with its index, which for plain ``"cuda"`` depends on the calling thread."""
    if not is_available():
        raise BadValueError("This needs a CUDA GPU, and torch finds none. Check the driver and the build of torch.")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def is_readable(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether kernels on ``device`` can read ``tensor`` where it is."""
    return tensor.device == device or not tensor.numel() or (tensor.is_cpu and tensor.is_pinned())


def using(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A context in which ``device`` is the current one."""
    return torch.cuda.device(device)


def current(device: torch.device) -> Any:
    """The calling thread's stream."""
    return torch.cuda.current_stream(device)


def side(device: torch.device, role: str) -> Any:
    """The stream for one of `ROLES`. Torch deals streams from a ring, so those taken together are distinct."""
    if device not in _streams:
        with _recording:
            _streams.setdefault(device, {name: torch.cuda.Stream(device) for name in ROLES})
    return _streams[device][role]


@contextlib.contextmanager
def on(stream: Any) -> Iterator[None]:
    """A context in which work goes to ``stream``, and its device is the current one."""
    # Alone, the inner context would end by selecting the thread's earlier device. For a new thread that is GPU 0, on
    # which selecting opens a CUDA context.
    with using(stream.device), torch.cuda.stream(stream):
        yield


def inherited() -> Callable[[], contextlib.AbstractContextManager[Any]] | None:
    """A context manager that gives another thread this thread's device and stream, or ``None`` if CUDA is unused."""
    return functools.partial(on, torch.cuda.current_stream()) if is_in_use() else None


def free_memory(device: torch.device) -> int:
    """The bytes of ``device`` that no process has taken."""
    return torch.cuda.mem_get_info(device)[0]


class Throttle:
    """Keeps the host at most three training steps ahead of the GPU.

    A batch's memory is free again only when the step that used it has run (`keep_for`). A loop that reads nothing back
    would queue steps, and take new memory for their batches, until the GPU is full.
    """

    def __init__(self) -> None:
        self._events: collections.deque[Any] = collections.deque()

    def wait(self, device: torch.device) -> None:
        """Wait for what this thread's stream had queued two calls ago. Call it for each batch that is delivered."""
        self._events.append(current(device).record_event())
        if len(self._events) > 2:
            self._events.popleft().synchronize()

    def __reduce__(self) -> tuple[Any, ...]:
        return Throttle, ()


class WriteWatch:
    """Makes a side stream wait for the caller's only if that may have written what the side stream is to read."""

    def __init__(self) -> None:
        self._held: Sequence[torch.Tensor] = ()  # so that their IDs stay theirs
        self._versions: Any = None

    def wait_if_changed(self, stream: Any, tensors: Sequence[torch.Tensor], always: bool = False) -> None:
        """Queue the wait on the first call, and when ``tensors`` are others or torch has written to one."""
        versions = [(id(tensor), tensor.is_inference() or tensor._version) for tensor in tensors]
        if always or versions != self._versions:
            stream.wait_stream(current(stream.device))
            self._held, self._versions = tensors, versions


def keep_for(tensor: torch.Tensor, stream: Any) -> None:
    """Once ``tensor`` is freed, keep its memory until ``stream`` has finished what was queued by then."""
    tensor.record_stream(stream)


def pinned(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Uninitialised page-locked memory. Torch reuses it only after the copies that it takes part in."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def register(address: int, size: int) -> Callable[[], None] | None:
    """Page-lock memory where it is, for every GPU. Returns what undoes that, or ``None`` if CUDA refuses."""
    cuda, process = torch.cuda, os.getpid()
    if not cuda.is_available():
        return None
    device = resolve(torch.device("cuda"))
    if int(cuda.cudart().cudaHostRegister(address, size, _PORTABLE_AND_MAPPED)):
        with contextlib.suppress(RuntimeError):  # CUDA keeps the error for the next kernel, whoever launches it
            torch.ones(1, device=device)
        return None

    def unregister() -> None:
        if os.getpid() == process:
            with _recording, cuda.device(device):
                for reader in {device, *_streams}:
                    cuda.synchronize(reader)
                cuda.cudart().cudaHostUnregister(address)

    return unregister


@contextlib.contextmanager
def writing(table: torch.Tensor) -> Iterator[None]:
    """A context in which to change a table. Batches that are under way read it before, and later ones after."""
    if table.device in _streams:
        ours, load = current(table.device), side(table.device, "load")
        ours.wait_stream(load)
        yield
        load.wait_stream(ours)
        return
    if _streams and table.is_cpu and table.is_pinned():
        for device in list(_streams):
            side(device, "load").record_event().synchronize()
    yield


def staged(source: torch.Tensor) -> torch.Tensor:
    """A copy of a host tensor in pinned memory."""
    copy = pinned(tuple(source.shape), source.dtype)
    if source.numel() < _SERIAL_COPY or source.dtype not in _NUMPY_DTYPES or source.is_neg():
        return copy.copy_(source)
    np.copyto(copy.numpy(), source.numpy())
    return copy


def uploaded(source: torch.Tensor, device: torch.device, stays_unchanged: bool = False) -> torch.Tensor:
    """Queue a copy to new memory on a GPU.

    A host tensor is first `staged`, so it is free to change. One that is pinned and ``stays_unchanged`` until the copy
    is done goes as it is.
    """
    if source.is_cpu and not (stays_unchanged and source.is_contiguous() and source.is_pinned()):
        source = staged(source)
    return torch.empty(source.shape, dtype=source.dtype, device=device).copy_(source, non_blocking=True)


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy each source to its target, with one launch for each dtype."""
    groups: dict[Any, list[Any]] = {}
    for pair in zip(targets, sources):
        groups.setdefault((pair[0].device, pair[0].dtype), []).append(pair)
    for pairs in groups.values():
        if len(pairs) == 1:
            pairs[0][0].copy_(pairs[0][1])
        else:
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def version(value: Any) -> int:
    """A number that changes when torch writes to ``value``, as far as torch counts."""
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def is_capturing() -> bool:
    """Whether the calling thread's stream is recording a graph."""
    return torch.cuda.is_current_stream_capturing()


def record(work: Callable[[], _T], stream: Any) -> tuple[Callable[[], None], _T]:
    """Record ``work`` as a CUDA graph without running it. Returns the replay, and the results that it fills.

    Raises:
        ReadBackError: If ``work`` reads a value back from the GPU.
    """
    with _recording, on(stream):  # torch's own context does not restore the stream if the recording fails
        collecting = gc.isenabled()
        gc.disable()  # freeing an older graph is not allowed meanwhile
        try:
            return _record(work, stream)
        except BaseException:
            # After CUDA rejects a recording, torch before 2.13 refuses all random draws until another has ended well.
            with contextlib.suppress(RuntimeError):
                _record(lambda: torch.zeros(1, device=stream.device), stream)
            raise
        finally:
            if collecting:
                gc.enable()


def _record(work: Callable[[], _T], stream: Any) -> tuple[Callable[[], None], _T]:
    graph = torch.cuda.CUDAGraph()
    with contextlib.ExitStack() as recording:
        # The first graph allocates the random generator's tensors, and graphs of any mode write to them.
        with torch.inference_mode(False):
            recording.enter_context(torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"))
        if hasattr(TorchDispatchMode, "ignore_compile_internals"):  # without it, a mode switches torch.compile off
            recording.enter_context(_NoReadBacks())
        results = work()
    return graph.replay, results


class _NoReadBacks(TorchDispatchMode):
    """Refuses the usual ways of reading back, before CUDA sees them and rejects the recording."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        if _reads_back(name, args, kwargs):
            raise ReadBackError(f"torch's operation {name!r} reads values back from the GPU")
        return func(*args, **kwargs)


def _reads_back(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """In inference mode, operations such as ``item``, ``to`` and ``where`` arrive whole, and not as their parts."""
    if name == "copy_":
        return is_on_gpu(args[1]) and not is_on_gpu(args[0]) and not (any(args[2:]) or kwargs.get("non_blocking"))
    if not (args and is_on_gpu(args[0])):
        return False
    if name in ("_to_copy", "to"):
        return kwargs.get("device") == torch.device("cpu") and not kwargs.get("non_blocking")
    if name == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None and (len(args) == 1 or torch.is_tensor(args[1]))
    return name in _READS_VALUE or name in _READS_SIZE or (name == "where" and len(args) == 1)
