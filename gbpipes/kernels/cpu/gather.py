"""Copying rows by ID. Rows are bytes here, so one compilation serves every dtype."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from gbpipes.core.types import unwrapped
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.intrinsics import copy_bytes, fence, prefetch_address, prefetch_once, stream_16_bytes
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u64
from gbpipes.kernels.cpu.parallel import claim, may_borrow_threads, run_in_parallel
from gbpipes.kernels.rules import bad_id

_AHEAD = 128  # edges between asking for a source and reading it
_SHARED_FROM = 1 << 20  # bytes of output
_STREAM_FROM = 16 << 20  # bytes of output that would not stay in the cache anyway
_REGIONS = 64  # more make the sort slower, and the reads no faster
_NO_PLACES = np.empty(0, np.int64)


@helper
def _stream_row(target: Any, source: Any, coming: Any, width: Any) -> None:
    """Copy a row past the caches. Asking for the coming row a line at a time, not at once, is a quarter faster."""
    whole = width & -64
    for line in range(0, whole, 64):
        prefetch_address(coming + line)
        for offset in range(line, line + 64, 16):
            stream_16_bytes(target + offset, source + offset)
    prefetch_address(coming + min(whole, width - 1))
    prefetch_address(coming + width - 1)
    for offset in range(whole, width, 16):
        stream_16_bytes(target + offset, source + offset)


@kernel
def _take(table: int, count: int, stride: int, width: int, ids: Array, out: int, places: Array) -> int:
    """Copy the rows in order, or stream them to their ``places``. Returns the position of a bad ID, or -1."""
    last = len(ids) - 1
    reach = min(width, 1024)  # on longer rows the processor's own prefetcher takes over
    ahead = max(2, min(32, 4096 // (reach + 64)))
    for i in range(len(ids)):
        if u64(ids[i]) >= u64(count):
            return i
        coming = table + ids[u64(min(i + ahead, last))] * stride
        source, target = table + ids[i] * stride, out + i * width
        if len(places):
            _stream_row(out + places[i] * width, source, coming, width)
            continue
        prefetch_address(coming)
        if width == 4:
            copy_bytes(target, source, 4)
        elif width == 8:
            copy_bytes(target, source, 8)
        else:
            for line in range((coming | 63) + 1, coming + reach, 64):
                prefetch_address(line)
            copy_bytes(target, source, width)
    fence()
    return -1


@kernel
def _take_shared(
    cursor: Array, table: int, count: int, stride: int, width: int, ids: Array, out: int, places: Array
) -> None:
    while cursor[0] < len(ids):
        rows = claim(cursor, len(ids), 2048)
        first = out if len(places) else out + rows.start * width
        _take(table, count, stride, width, ids[rows.start : rows.stop], first, places[rows.start : rows.stop])


@kernel
def _sort_by_region(ids: Array, shift: int, starts: Array, ordered: Array, places: Array) -> None:
    """A stable counting sort by ``id >> shift``. ``starts`` is zero, and ``places`` receives where each ID was."""
    for i in range(len(ids)):
        starts[u64(ids[i] >> shift) % u64(_REGIONS) + u64(1)] += 1
    for region in range(_REGIONS):
        starts[region + 1] += starts[region]
    for i in range(len(ids)):
        region = u64(ids[i] >> shift) % u64(_REGIONS)
        at = u64(starts[region])
        ordered[at], places[at], starts[region] = ids[i], i, at + u64(1)


def _in_table_order(ids: Array, count: int, width: int) -> tuple[Array, Array]:
    """``ids`` sorted by region of the table, and the place of each. Neighbouring reads share address translations.

    Short rows that end within a cache line stay in order, since scattering them would write many lines in part.
    """
    ordered, places = buffers.empty_array(len(ids), ids.dtype), buffers.empty_array(len(ids), np.int64)
    rows_in_region = max(count // _REGIONS, (2 << 20) // width) if width % 64 == 0 or width >= 256 else count
    _sort_by_region(ids, rows_in_region.bit_length(), np.zeros(_REGIONS + 1, np.int64), ordered, places)
    return ordered, places


def take_rows(table: torch.Tensor, ids: torch.Tensor, what: str = "Row") -> torch.Tensor:
    """``table[ids]`` for contiguous int32 or int64 ``ids``, each of which must be in ``range(len(table))``."""
    table = table if type(table) is torch.Tensor else unwrapped("A table", table)
    count, row_shape = table.shape[0], table.shape[1:]
    if not _rows_are_plain_bytes(table):
        check_ids(ids, count, what)
        return table[ids]
    out = buffers.empty((ids.shape[0], *row_shape), table.dtype)
    size = table.element_size()
    width = math.prod(row_shape) * size
    order, places = ids.numpy(), _NO_PLACES
    if width % 16 == 0 and len(order) * width >= _STREAM_FROM:
        order, places = _in_table_order(order, count, width)
    arguments = table.data_ptr(), count, table.stride(0) * size, width, order, out.data_ptr(), places
    if may_borrow_threads.get() and len(order) * width >= _SHARED_FROM:
        check_ids(ids, count, what)
        run_in_parallel(_take_shared, out.numel(), *arguments)
    elif (bad := _take(*arguments)) >= 0:
        raise bad_id(what, int(order[bad]), count)
    return out


def _rows_are_plain_bytes(table: torch.Tensor) -> bool:
    if table.requires_grad or not table.is_cpu or table.is_conj() or table.is_neg() or table.is_quantized:
        return False
    return table.layout == torch.strided and (table.is_contiguous() or table[0].is_contiguous())


@kernel
def read_sources(positions: Array, indices: Array, first: int, count: int, sources: Array) -> int:
    """Fill ``sources``, counted from ``first``. Returns the place of one that is not in ``range(count)``, or -1."""
    coming = positions[_AHEAD:]
    for e in range(min(_AHEAD, len(positions))):
        prefetch_once(indices, positions[e])
    for e in range(len(positions)):
        if e < len(coming):
            prefetch_once(indices, coming[e])
        source = indices[u64(positions[e])] - first
        if u64(source) >= u64(count):
            return e
        sources[e] = source
    return -1


@kernel
def _first_outside(ids: Array, count: int) -> int:
    for i in range(len(ids)):
        if u64(ids[i]) >= u64(count):
            return i
    return -1


def check_ids(ids: torch.Tensor, count: int, what: str) -> None:
    """Raise unless all of the contiguous ``ids`` are in ``range(count)``. ``what`` names them in the error."""
    flat = ids.numpy().ravel()
    bad = _first_outside(flat, count)
    if bad >= 0:
        raise bad_id(what, int(flat[bad]), count)
