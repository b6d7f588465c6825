"""Every use of CUDA streams, events, graphs and pinned memory, in one module that tests replace by a simulated GPU."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from gbpipes.core.errors import BadValueError

_T = TypeVar("_T")

ROLES = ("copy", "load", "record", "step")
_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags
_streams: dict[torch.device, dict[str, Any]] = {}
_recording = threading.RLock()  # recording starts by synchronising the device, which would break another recording


def is_gpu(device: torch.device) -> bool:
    """Whether ``device`` is a CUDA GPU."""
    return device.type == "cuda"


def resolve(device: torch.device) -> torch.device:
    """``device`` with its index, which for plain ``"cuda"`` depends on the calling thread."""
    if not torch.cuda.is_available():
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


def on(stream: Any) -> contextlib.AbstractContextManager[Any]:
    """A context in which work goes to ``stream``."""
    return torch.cuda.stream(stream)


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


def upload(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Queue a copy to the GPU. A host tensor goes through pinned memory of its own, so it is free to change."""
    if source.is_cpu:
        source = pinned(tuple(source.shape), source.dtype).copy_(source)
    return target.copy_(source, non_blocking=True)


def uploaded(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`upload`, to new memory."""
    return upload(source, torch.empty(source.shape, dtype=source.dtype, device=device))


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy each source to its target, with one launch for each dtype."""
    groups: dict[Any, list[Any]] = {}
    for pair in zip(targets, sources):
        groups.setdefault((pair[0].device, pair[0].dtype), []).append(pair)
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def version(value: Any) -> int:
    """A number that changes when torch writes to ``value``, as far as torch counts."""
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def is_capturing() -> bool:
    """Whether the calling thread's stream is recording a graph."""
    return torch.cuda.is_current_stream_capturing()


def record(work: Callable[[], _T], stream: Any) -> tuple[Callable[[], None], _T]:
    """Record ``work`` as a CUDA graph without running it. Returns the replay, and the results that it fills."""
    with _recording, using(stream.device):
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing an older graph is not allowed meanwhile
        try:
            # The outer context restores the stream, which the inner one does not if the recording fails.
            with on(stream), contextlib.ExitStack() as recording:
                # The first graph allocates the random generator's tensors, and graphs of any mode write to them.
                with torch.inference_mode(False):
                    recording.enter_context(torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"))
                results = work()
        finally:
            if collecting:
                gc.enable()
    return graph.replay, results
