"""Padding tensors that were sampled under fixed bounds, whose real lengths are (1,) tensors on the GPU.

If a length exceeds its slots, the results are meaningless but nothing is written out of bounds.
"""

from __future__ import annotations

import torch
import triton.language as tl

from gbpipes.kernels.cuda.jit import Pointer, entries, kernel, launch


@kernel
def _find_end(size: tl.int64, ids: Pointer, count: Pointer, BLOCK: tl.constexpr) -> None:
    i = entries(BLOCK)
    after_real = (i == 0) | (tl.load(ids + i - 1, (i > 0) & (i < size), -1) >= 0)
    tl.store(count + tl.zeros_like(i), i, after_real & (tl.load(ids + i, i < size - 1, -1) < 0))


def count_real(ids: torch.Tensor) -> torch.Tensor:
    """How many IDs come before the first `PAD_ID`."""
    count = torch.empty(1, dtype=torch.int64, device=ids.device)
    launch(_find_end, ids.device, len(ids) + 1, ids, count)
    return count


@kernel
def _pad_ids(
    size: tl.int64, ids: Pointer, count: Pointer, fill: Pointer, out: Pointer, mask: Pointer, BLOCK: tl.constexpr
) -> None:
    i = entries(BLOCK)
    real = i < tl.load(count)
    tl.store(out + i, tl.where(real, tl.load(ids + i, real, 0), tl.load(fill)), i < size)
    if mask is not None:
        tl.store(mask + i, real, i < size)


def pad_ids(
    ids: torch.Tensor, count: torch.Tensor, slots: int, fill: torch.Tensor, mask: torch.Tensor | None = None
) -> torch.Tensor:
    """The first ``count`` of ``ids``, and then ``fill``. Which are real is written to the bool ``mask``, if given."""
    out = ids.new_empty(slots)
    launch(_pad_ids, ids.device, slots, ids, count, fill, out, None if mask is None else mask.view(torch.uint8))
    return out


@kernel
def _pad_csc(
    size: tl.int64,
    indptr: Pointer,
    indices: Pointer,
    counts: Pointer,
    edge_slots: tl.int64,
    column_slots: tl.int64,
    row_slots: tl.int64,
    new_indptr: Pointer,
    new_indices: Pointer,
    mask: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    i = entries(BLOCK)
    edges, columns, rows = tl.load(counts), tl.load(counts + 1), tl.load(counts + 2)
    if tl.program_id(0).to(tl.int64) * BLOCK <= column_slots:  # 64-bit division is slow
        dealt = edges + (i - columns) * (edge_slots - edges) // tl.maximum(column_slots - columns, 1)
        tl.store(new_indptr + i, tl.where(i <= columns, tl.load(indptr + i, i <= columns, 0), dealt), i <= column_slots)
    source = tl.load(indices + i, i < edges, 0).to(tl.int64)
    if (tl.program_id(0).to(tl.int64) + 1) * BLOCK > edges:
        source = tl.where(i < edges, source, rows + (i - edges) % tl.maximum(row_slots - rows, 1))
    tl.store(new_indices + i, source, i < edge_slots)
    tl.store(mask + i, i < edges, i < edge_slots)


def pad_csc(
    indptr: torch.Tensor, indices: torch.Tensor, counts: torch.Tensor, slots: tuple[int, int, int]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Offsets, indices and mask of a padded layer. ``counts`` and ``slots`` are of its edges, columns and rows.

    Padding edges go through the padding rows in turn, and are dealt evenly to the padding columns.
    """
    edges, columns, rows = slots
    wide = torch.int64 if max(edges, rows) >= 2**31 else None
    padded = indptr.new_empty(columns + 1, dtype=wide), indices.new_empty(edges, dtype=wide)
    mask = indices.new_empty(edges, dtype=torch.uint8)
    launch(_pad_csc, indptr.device, max(edges, columns + 1), indptr, indices, counts, *slots, *padded, mask)
    return *padded, mask.view(torch.bool)
