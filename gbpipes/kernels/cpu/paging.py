"""Asking the system for the pages of a mapped file before they are touched. POSIX only."""

from __future__ import annotations

import mmap

import torch
from numba import types

from gbpipes.kernels.cpu.jit import Array, kernel, u64

_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


@kernel
def _advise(table: int, count: int, width: int, ids: Array, page_size: int, advice: int) -> None:
    for i in range(len(ids)):
        if u64(ids[i]) < u64(count):
            row = table + ids[i] * width
            page = row & -page_size
            _madvise(page, row + width - page, advice)


def request_rows(table: torch.Tensor, ids: torch.Tensor) -> None:
    """Start reading these rows of a contiguous mapped table, all at once. IDs out of range are passed over."""
    if table.numel():
        count = len(table)
        _advise(table.data_ptr(), count, table.nbytes // count, ids.numpy(), mmap.PAGESIZE, mmap.MADV_WILLNEED)
