"""Padding tensors that were sampled under fixed bounds. A *count* is a real length, as a (1,) int64 tensor on the GPU.

A count is at most its tensor's length. If it exceeds the slots, the results are meaningless but nothing is written out
of bounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl

from gbpipes.kernels.cuda.jit import Pointer, Tile, entries, helper, kernel, launch


class IdsToPad(NamedTuple):
    """``out`` is to get the first ``real`` of ``ids`` and then ``fill``, and any ``mask`` which of them are real."""

    ids: torch.Tensor
    real: torch.Tensor
    fill: torch.Tensor
    out: torch.Tensor
    mask: torch.Tensor | None


class EdgesToPad(NamedTuple):
    """A layer's edges of one type, and the tensors that are to get them padded."""

    indptr: torch.Tensor
    indices: torch.Tensor
    counts: Sequence[torch.Tensor]
    slots: Sequence[int]
    """Both this and ``counts`` are of the edges, the columns and the rows."""
    out: tuple[torch.Tensor, torch.Tensor, torch.Tensor]
    """Offsets, indices and the mask, as uint8."""


@helper
def _store_ids(i: Tile, ids: Pointer, count: Tile, fill: Pointer, slots: Tile, out: Pointer, mask: Pointer) -> None:
    tl.store(out + i, tl.where(i < count, tl.load(ids + i, i < count, 0), tl.load(fill)), i < slots)
    if mask is not None:
        tl.store(mask + i, i < count, i < slots)


@kernel
def _pad_ids(
    size: tl.int64, ids: Pointer, count: Pointer, fill: Pointer, out: Pointer, mask: Pointer, BLOCK: tl.constexpr
) -> None:
    _store_ids(entries(BLOCK), ids, tl.load(count), fill, size, out, mask)


def pad_ids(job: IdsToPad) -> None:
    """Pad IDs that no layer has taken along."""
    launch(_pad_ids, job.out.device, len(job.out), *job)


@kernel
def _pad_layer(
    size: tl.int64,
    indptr: Pointer,
    indices: Pointer,
    edge_count: Pointer,
    column_count: Pointer,
    row_count: Pointer,
    edge_slots: tl.int64,
    column_slots: tl.int64,
    row_slots: tl.int64,
    new_indptr: Pointer,
    new_indices: Pointer,
    edges_mask: Pointer,
    edge_ids: Pointer,
    edge_fill: Pointer,
    new_edge_ids: Pointer,
    row_ids: Pointer,
    row_fill: Pointer,
    new_row_ids: Pointer,
    rows_mask: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    i, first = entries(BLOCK), tl.program_id(0).to(tl.int64) * BLOCK
    edges, columns, rows = tl.load(edge_count), tl.load(column_count), tl.load(row_count)
    if first <= column_slots:  # 64-bit division is slow
        dealt = edges + (i - columns) * (edge_slots - edges) // tl.maximum(column_slots - columns, 1)
        tl.store(new_indptr + i, tl.where(i <= columns, tl.load(indptr + i, i <= columns, 0), dealt), i <= column_slots)
    source = tl.load(indices + i, i < edges, 0).to(tl.int64)
    if (first + BLOCK > edges) & (first < edge_slots):
        source = tl.where(i < edges, source, rows + (i - edges) % tl.maximum(row_slots - rows, 1))
    tl.store(new_indices + i, source, i < edge_slots)
    tl.store(edges_mask + i, i < edges, i < edge_slots)
    if edge_ids is not None:
        _store_ids(i, edge_ids, edges, edge_fill, edge_slots, new_edge_ids, None)
    if row_ids is not None:
        _store_ids(i, row_ids, rows, row_fill, row_slots, new_row_ids, rows_mask)


def pad_layer(job: EdgesToPad, edge_ids: IdsToPad | None, rows: IdsToPad | None) -> None:
    """Pad edges in one launch with their IDs and their rows, which have the same counts and slots.

    Padding edges go through the padding rows in turn, and are dealt evenly to the padding columns.
    """
    of_edges = [None] * 3 if edge_ids is None else [edge_ids.ids, edge_ids.fill, edge_ids.out]
    of_rows = [None] * 4 if rows is None else [rows.ids, rows.fill, rows.out, rows.mask]
    size, given = max(job.slots) + 1, (job.indptr, job.indices, *job.counts, *job.slots, *job.out)
    launch(_pad_layer, job.indptr.device, size, *given, *of_edges, *of_rows)


@helper
def _first_or(ids: Pointer, count: Pointer, otherwise: Tile) -> Tile:
    if ids is not None:
        found = tl.load(count) > 0
        otherwise = tl.where(found, tl.load(ids, found, 0), otherwise)
    return otherwise


@kernel
def _first_id(
    size: tl.int64,
    out: Pointer,
    ids: Pointer,
    count: Pointer,
    second_ids: Pointer,
    second_count: Pointer,
    third_ids: Pointer,
    third_count: Pointer,
    otherwise: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    last = tl.full((), 0, out.dtype.element_ty) if otherwise is None else tl.load(otherwise)
    tl.store(out, _first_or(ids, count, _first_or(second_ids, second_count, _first_or(third_ids, third_count, last))))


def first_id(vectors: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    """(1,) the first real ID of the first vector that has one, or 0. Each comes with its count."""
    out, otherwise = vectors[0][0].new_empty(1), first_id(vectors[3:]) if vectors[3:] else None
    given = [part for vector in [*vectors, (None, None), (None, None)][:3] for part in vector]
    launch(_first_id, out.device, 1, out, *given, otherwise, num_warps=1)
    return out


@kernel
def _extend(
    size: tl.int64,
    words: Pointer,
    real: tl.int64,
    fill: Pointer,
    number: tl.int64,
    out: Pointer,
    PERIOD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = entries(BLOCK)
    given = 1 if words is None else tl.load(words + i, i < real, 0)
    padding = number if fill is None else tl.load(fill + i % PERIOD)
    tl.store(out + i, tl.where(i < real, given, padding.to(out.dtype.element_ty)), i < size)


def extend(words: torch.Tensor, length: int, fill: torch.Tensor | int) -> torch.Tensor:
    """A vector of integers, and after it a number or a repeated vector, up to ``length`` entries."""
    out = words.new_empty(length)
    pattern, number, period = (None, fill, 1) if isinstance(fill, int) else (fill, 0, len(fill))
    launch(_extend, out.device, length, words, len(words), pattern, number, out, PERIOD=period)
    return out


def prefix_mask(real: int, slots: int, device: torch.device) -> torch.Tensor:
    """``True`` in the first ``real`` of ``slots``."""
    mask = torch.empty(slots, dtype=torch.uint8, device=device)
    launch(_extend, device, slots, None, real, None, 0, mask, PERIOD=1)
    return mask.view(torch.bool)
