"""Running one kernel on torch's own threads.

Between operations torch's threads spin for some milliseconds, so a second pool would compete with them for the cores.
"""

from __future__ import annotations

import contextvars
import ctypes
import functools
import os
from typing import Any

import numpy as np
import torch

from gbpipes.kernels.cpu.intrinsics import add_atomically
from gbpipes.kernels.cpu.jit import Array, helper

_Callback = ctypes.CFUNCTYPE(None)  # torch passes it a range, which kernels that `claim` their rows do not need
_LEAST_WORK = 1 << 16  # elements, below which waking a thread costs more than it saves

may_borrow_threads = contextvars.ContextVar("borrow", default=False)
"""Whether the loader's kernels may use `run_in_parallel`: only on a thread whose torch operations use those threads."""


@helper
def claim(cursor: Array, count: int, size: int) -> range:
    """The next ``size`` rows of ``range(count)`` that no thread has taken, if any. ``cursor[0]`` moves past them."""
    first = add_atomically(cursor, size)
    return range(first, min(first + size, count))


def run_in_parallel(kernel: Any, work: int, *arguments: Any) -> None:
    """Call ``kernel(cursor, *arguments)`` on as many threads as torch may use, if ``work`` elements are worth it.

    The kernel calls `claim` while ``cursor[0]`` is short of its number of rows. One thread computes each row whole, so
    no result depends on their number, and a thread that shares its core with the loader takes fewer rows.
    """
    cursor, threads = np.zeros(1, np.int64), min(torch.get_num_threads(), work // _LEAST_WORK)
    if threads < 2 or _parallel_for() is None:
        kernel(cursor, *arguments)
        return
    kernel(np.full(1, 1 << 62), *arguments)  # no rows: this compiles it where an error or Ctrl-C can be raised
    call = _Callback(functools.partial(kernel, cursor, *arguments))
    if _parallel_for()(0, threads, 1, call, None):
        raise RuntimeError("torch could not run a kernel on its threads.")


@functools.cache
def _parallel_for() -> Any:
    """``torch_parallel_for`` of torch's stable C interface, or ``None`` before torch 2.10."""
    function = getattr(ctypes.CDLL("torch_cpu" if os.name == "nt" else torch._C.__file__), "torch_parallel_for", None)
    if function is not None:
        function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Callback, ctypes.c_void_p]
    return function
