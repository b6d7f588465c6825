"""Letting glibc reuse the memory of large activations.

Its ``malloc`` learns to keep freed blocks of the sizes that a program uses, but only up to 32 MiB. A larger tensor,
such as a wide layer's ReLU, is mapped afresh in every step, and its page faults take several times the ReLU's time.
"""

from __future__ import annotations

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST = 1 << 29

_limit = 1 << 25
_raised = False


def reuse_blocks_of(num_bytes: int) -> None:
    """Raise that limit for this process, to at most 512 MiB, unless the user has tuned ``malloc``."""
    global _limit, _raised
    if min(num_bytes, _MOST) <= _limit:
        return
    _limit = min(2 * num_bytes, _MOST)
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if not tuned and platform.libc_ver()[0] == "glibc" and ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _limit):
        _raised = bool(ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 3 * _limit))


def release_free_blocks() -> None:
    """Give the system what `reuse_blocks_of` made ``malloc`` keep."""
    if _raised:
        ctypes.CDLL(None).malloc_trim(0)
