"""The one place that says how CPU kernels are compiled."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
import numpy as np
import numpy.typing as npt
from numba.core.compiler_lock import global_compiler_lock

from gbpipes.kernels.cpu.code_cache import KernelCache

Array: TypeAlias = npt.NDArray[Any]

u64: Any = np.uint64
"""Wrap an index in this to spare Numba's test for a negative one."""
u32: Any = np.uint32
i64: Any = np.int64

# Without Numba's runtime a kernel cannot allocate, and passing an array costs no atomic reference count.
# Kernels are serial because parallel=True kills forked children and changes torch's thread count.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

# A child would inherit the lock held by a thread that it lacks, so a fork waits for a compilation to end.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first call, and cache on disk if some folder is writable.

    A kernel takes arrays and numbers, allocates nothing and raises nothing: its launcher does both.
    """
    # Numba names cache files after the function and watches only the function's own source file.
    function.__qualname__ += "_" + _fingerprint(function.__module__)
    compiled = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError, OSError):  # nowhere to write
        compiled._cache = KernelCache(function)  # as enable_caching does with Numba's own class
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(**_OPTIONS, no_cpython_wrapper=True, forceinline=True)(function)


@functools.cache
def _fingerprint(module: str) -> str:
    """A digest of the kernel modules that ``module`` draws on, and of whether bounds are checked."""
    found, pending = set(), [module]
    while pending:
        name = pending.pop()
        if name.startswith(__package__ + ".") and name not in found:
            found.add(name)
            pending += [str(getattr(value, "__module__", "")) for value in vars(sys.modules[name]).values()]
    digest = hashlib.sha256(str(numba.config.BOUNDSCHECK).encode())
    for name in sorted(found):
        digest.update(Path(str(sys.modules[name].__file__)).read_bytes())
    return digest.hexdigest()[:8]
