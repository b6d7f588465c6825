"""Copying rows by ID, from the GPU or from pinned host memory. Rows are plain words here, whatever their dtype."""

from __future__ import annotations

import math

import torch
import triton.language as tl

from gbpipes.kernels.bounds import current_bounds, fault_word, first_fault, read_sizes
from gbpipes.kernels.cuda.jit import Pointer, entries, kernel, launch, note_fault, power_of_two
from gbpipes.kernels.rules import bad_id, uva_threads

_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_WORDS_A_PROGRAM = 1024
_WARPS = 4


@kernel
def _take(
    size: tl.int64,
    table: Pointer,
    count: tl.int64,
    ids: Pointer,
    mask: Pointer,
    filler: Pointer,
    out: Pointer,
    fault: Pointer,
    programs: tl.int64,
    WIDTH: tl.constexpr,
    VACANCIES: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    done = tl.program_id(0).to(tl.int64) * BLOCK
    while done < size:
        i = done + tl.arange(0, BLOCK)
        row, wanted = tl.load(ids + i, i < size, 0).to(tl.int64), i < size
        if mask is not None:
            wanted &= tl.load(mask + i, i < size, 0) != 0
        elif VACANCIES:
            wanted &= row >= 0
        found = wanted & (row >= 0) & (row < count)
        note_fault(fault, i, wanted & ~found)
        for first in range(0, WIDTH, LANES):
            word = first + tl.arange(0, LANES)[None, :]
            values = tl.load(table + row[:, None] * WIDTH + word, found[:, None] & (word < WIDTH), 0)
            if filler is not None:
                values = tl.where(found[:, None], values, tl.load(filler + word, word < WIDTH, 0))
            tl.store(out + i[:, None] * WIDTH + word, values, (i < size)[:, None] & (word < WIDTH))
        done += programs * BLOCK


def take_rows(
    table: torch.Tensor,
    ids: torch.Tensor,
    what: str = "Row",
    filler: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """``table[ids]`` on the device of ``ids``, each of which must be in ``range(len(table))``.

    Under fixed bounds, padding gets the row ``filler``, or zeros. It is where ``mask`` is false, or else `PAD_ID`.
    A table in pinned memory is read by at most `uva_threads` threads.
    """
    count, row_shape = table.shape[0], table.shape[1:]
    row_bytes = math.prod(row_shape) * table.element_size()
    if not is_plain(table) or not row_bytes or not count:
        return _take_with_torch(table, ids, what, filler, mask)
    word = next(w for w in _WORDS if row_bytes % w.itemsize == 0 and table.data_ptr() % w.itemsize == 0)
    width = row_bytes // word.itemsize
    out, fault = torch.empty((len(ids), width), dtype=word, device=ids.device), fault_word(ids.device)
    lanes = min(power_of_two(width), _WORDS_A_PROGRAM)
    rows = _WORDS_A_PROGRAM // lanes
    programs = -(-len(ids) // rows)
    if table.is_cpu and (threads := uva_threads.get()) is not None:
        programs = min(programs, max(threads // (32 * _WARPS), 1))
    launch(
        _take,
        ids.device,
        len(ids),
        table.view(-1).view(word),
        count,
        ids,
        None if mask is None else mask.view(torch.uint8),
        None if filler is None else filler.view(-1).view(word),
        out,
        fault,
        programs,
        programs=programs,
        WIDTH=width,
        VACANCIES=current_bounds.get() is not None,
        BLOCK=rows,
        LANES=lanes,
        num_warps=_WARPS,
    )
    if (bad := first_fault(fault)) is not None:
        raise bad_id(what, int(ids[bad]), count)
    return out.view(table.dtype).view(len(ids), *row_shape)


def is_plain(table: torch.Tensor) -> bool:
    """Whether copying the table's bytes is all there is to reading it."""
    if table.requires_grad or table.is_conj() or table.is_neg() or table.is_quantized:
        return False
    return table.layout == torch.strided and table.is_contiguous()


def _take_with_torch(
    table: torch.Tensor, ids: torch.Tensor, what: str, filler: torch.Tensor | None, mask: torch.Tensor | None
) -> torch.Tensor:
    bounds = current_bounds.get()
    if bounds is None:
        check_ids(ids, len(table), what)
        read_sizes()  # torch must not meet a bad ID, so the check cannot wait
        return table[ids.to(table.device)].to(ids.device)
    mask = ids >= 0 if mask is None else mask
    bounds.fault.masked_fill_((mask & ((ids < 0) | (ids >= len(table)))).any(), 0)
    rows = torch.zeros((len(ids), *table.shape[1:]), dtype=table.dtype, device=ids.device)
    if filler is not None:
        rows += filler
    if not table.numel():
        return rows
    taken = table[ids.clamp(0, len(table) - 1).to(table.device)].to(ids.device)
    return taken.where(mask.view(-1, *[1] * (table.ndim - 1)), rows)


@kernel
def _find_outside(size: tl.int64, ids: Pointer, count: tl.int64, fault: Pointer, BLOCK: tl.constexpr) -> None:
    i = entries(BLOCK)
    value = tl.load(ids + i, i < size, 0).to(tl.int64)
    note_fault(fault, i, (i < size) & ((value < 0) | (value >= count)))


def check_ids(ids: torch.Tensor, count: int, what: str) -> None:
    """Raise unless all of the contiguous ``ids`` are in ``range(count)``. ``what`` names them in the error."""
    flat, fault = ids.reshape(-1), fault_word(ids.device)
    launch(_find_outside, ids.device, len(flat), flat, count, fault)
    if (bad := first_fault(fault)) is not None:
        raise bad_id(what, int(flat[bad]), count)
