"""Prefix sums with no launch of their own.

The entries are cut into at most `RUNS` runs of ``1 << shift``. The kernel that makes the counts has a program for each
run, which stores the sums within it and its total. The kernel that uses the sums adds the totals of the earlier runs.
"""

from __future__ import annotations

from typing import Any

import torch
import triton.language as tl

from gbpipes.kernels.cuda.jit import Pointer, Tile, helper, launch

RUNS = tl.constexpr(512)
SUM_BLOCK = 1024
"""Entries at a time in both kernels."""


def launch_counting(
    function: Any, device: torch.device, size: int, *args: Any, **constants: Any
) -> tuple[torch.Tensor, int]:
    """Run a kernel that takes ``sums`` and ``shift`` after its size and calls `store_sums`. Returns those two."""
    shift = max((size - 1) // RUNS.value, SUM_BLOCK - 1).bit_length()
    sums, runs = torch.empty(RUNS.value + size, dtype=torch.int64, device=device), ((size - 1) >> shift) + 1
    launch(function, device, size, sums, shift, *args, programs=runs, BLOCK=SUM_BLOCK, **constants)
    return sums, shift


@helper
def own_run(size: Tile, shift: Tile) -> Tile:
    """The first entry of this program's run, its end, and a total of 0."""
    run = tl.program_id(0).to(tl.int64)
    return run << shift, tl.minimum((run + 1) << shift, size), run * 0


@helper
def store_sums(size: Tile, sums: Pointer, i: Tile, counts: Tile, total: Tile) -> Tile:
    """Add the ``counts`` of the run's next entries, which are 0 from ``size`` on. Returns its new ``total``."""
    tl.store(sums + RUNS + i, total + tl.cumsum(counts, 0), i < size)
    total += tl.sum(counts)
    tl.store(sums + tl.program_id(0), total)
    return total


@helper
def _totals(size: Tile, sums: Pointer, shift: Tile) -> Tile:
    run = tl.arange(0, RUNS)
    return tl.load(sums + run, run <= (size - 1) >> shift, 0)


@helper
def sum_through(size: Tile, sums: Pointer, shift: Tile, i: Tile, wanted: Tile) -> Tile:
    """The sum of the counts up to and with each entry ``i`` that is ``wanted``, and 0 for the others."""
    totals, run = _totals(size, sums, shift), (tl.where(wanted, i, 0) >> shift).to(tl.int32)
    return tl.gather(tl.cumsum(totals, 0) - totals, run, 0) + tl.load(sums + RUNS + i, wanted, 0)


@helper
def store_length(size: Tile, sums: Pointer, shift: Tile, room: Tile, length: Pointer, fault: Pointer) -> Tile:
    """Store and return the sum of all counts, or ``room`` if that is less, which is a fault."""
    total, first = tl.sum(_totals(size, sums, shift)), tl.program_id(0) == 0
    tl.store(length, tl.minimum(total, room), first)
    tl.store(fault, 0, first & (total > room))
    return tl.minimum(total, room)
