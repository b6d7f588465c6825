"""Asking the system for the pages of a mapped file before they are touched. POSIX only.

Left to page faults, the disk works on one page at a time, and reads far ahead of each.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import mmap
import os
from collections.abc import Iterator

import torch
from numba import types

from gbpipes.kernels.cpu.jit import Array, kernel, u64

if os.name == "posix":
    import resource

_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))
_SEARCHED_BYTES = 1 << 16  # in a longer range, a binary search touches too few of the pages
_WATCH_EVERY = 8  # batches, while the files are in memory

reads_cold_files = contextvars.ContextVar("cold", default=False)
"""While it is set, sampling asks for the pages of each pass over a graph together, before it reads them."""


@kernel
def _advise_rows(table: int, count: int, stride: int, width: int, ids: Array, page_size: int, advice: int) -> None:
    first = end = 0
    for i in range(len(ids)):
        row = table + ids[i] * stride
        if u64(ids[i]) < u64(count) and not first <= row <= end - width:
            first, end = row & -page_size, (row + width + page_size - 1) & -page_size
            _madvise(first, end - first, advice)


@kernel
def _advise_ranges(table: int, stride: int, ranges: Array, most: int, page_size: int, advice: int) -> None:
    for i in range(ranges.shape[1]):
        start, size = table + ranges[0, i] * stride, (ranges[1, i] - ranges[0, i]) * stride
        if 0 < size <= most:
            _madvise(start & -page_size, (start & (page_size - 1)) + size, advice)


def request_rows(table: torch.Tensor, ids: torch.Tensor) -> None:
    """Start reading these rows of a mapped table, all at once. IDs out of range are passed over."""
    if table.numel():
        rows = len(table), table.stride(0) * table.element_size(), table.nbytes // len(table)
        _advise_rows(table.data_ptr(), *rows, ids.numpy(), mmap.PAGESIZE, mmap.MADV_WILLNEED)


def request_ranges(table: torch.Tensor, ranges: torch.Tensor, searched: bool = False) -> None:
    """`request_rows` for the (..., 2, columns) ``ranges`` of a vector. If it is ``searched``, only for short ones."""
    stride, most = table.stride(0) * table.element_size(), _SEARCHED_BYTES if searched else 2**62
    for piece in ranges.numpy() if ranges.ndim == 3 else [ranges.numpy()]:
        _advise_ranges(table.data_ptr(), stride, piece, most, mmap.PAGESIZE, mmap.MADV_WILLNEED)


def disk_reads() -> tuple[int, int]:
    """Counts that rise whenever this thread reads from a disk."""
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_inblock, usage.ru_majflt


class Pager:
    """Sets `reads_cold_files` while the batches of a mapped graph reach the disk, as a request costs a system call."""

    def __init__(self) -> None:
        self.cold, self._batches = True, itertools.count()

    def is_due(self) -> bool:
        """Whether the next batch should be sampled under `watching`."""
        return self.cold or next(self._batches) % _WATCH_EVERY == 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The context in which to sample one batch."""
        before, token = disk_reads(), reads_cold_files.set(self.cold)
        try:
            yield
        finally:
            reads_cold_files.reset(token)
        self.cold = disk_reads() != before
