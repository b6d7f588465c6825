"""Every use of CUDA streams, events, graphs and pinned memory.

Callers write ``streams.name``, so that tests can put a simulated card in place of these functions.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")

ROLES = ("copy", "load", "record", "step")
_streams: dict[torch.device, dict[str, Any]] = {}
_recording = threading.RLock()  # recording starts by synchronising the device, which would break another recording


def is_gpu(device: torch.device) -> bool:
    """Whether ``device`` is a CUDA GPU."""
    return device.type == "cuda"


def resolve(device: torch.device) -> torch.device:
    """``device`` with its index, which for plain ``"cuda"`` depends on the calling thread."""
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def is_readable(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether kernels on ``device`` can read ``tensor`` where it is."""
    return tensor.device == device or not tensor.numel() or (tensor.is_cpu and tensor.is_pinned())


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


def record(work: Callable[[], _T], stream: Any) -> tuple[Callable[[], None], _T]:
    """Record ``work`` as a CUDA graph without running it. Returns the replay, and the results that it fills."""
    with _recording, torch.cuda.device(stream.device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # loader threads go on
            results = work()
    return graph.replay, results
