"""Sorting the edges within each column of a graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gbpipes.kernels.cpu.intrinsics import choose, prefetch
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u64

_RUN = 16  # insertion sorts runs of this length, which are then merged


@helper
def _merge_runs(keys: Array, places: Array, length: Any, width: Any, new_keys: Array, new_places: Array) -> None:
    for start in range(0, length, 2 * width):
        left, middle, end = start, min(start + width, length), min(start + 2 * width, length)
        right = middle
        for at in range(start, end):
            from_right = right < end and (left == middle or keys[u64(right)] < keys[u64(left)])
            taken = u64(choose(from_right, right, left))
            new_keys[u64(at)], new_places[u64(at)] = keys[taken], places[taken]
            left, right = left + 1 - from_right, right + from_right


@kernel
def _sort_ranges(
    ranges: Array, table: Array, rows: Array, indices: Array, edge_ids: Array, keys: Array, places: Array
) -> None:
    for column in range(ranges.shape[1]):
        first, length = ranges[0, column], ranges[1, column] - ranges[0, column]
        in_order = True
        for j in range(length):
            prefetch(table, rows[u64(min(first + j + 32, len(rows) - 1))])
            keys[0, j], places[0, j] = table[u64(rows[u64(first + j)])], first + j
            in_order &= j == 0 or keys[0, j - 1] <= keys[0, j]
        if in_order:
            continue
        for j in range(length):
            key, at = keys[0, j], j
            while at % _RUN and key < keys[0, at - 1]:
                keys[0, at], places[0, at] = keys[0, at - 1], places[0, at - 1]
                at -= 1
            keys[0, at], places[0, at] = key, first + j
        side, width = 0, _RUN
        while width < length:
            _merge_runs(keys[side], places[side], length, width, keys[1 - side], places[1 - side])
            side, width = 1 - side, 2 * width
        for j in range(length):
            places[1 - side, j], places[side, j] = indices[u64(places[side, j])], edge_ids[u64(places[side, j])]
        for j in range(length):
            indices[first + j], edge_ids[first + j] = places[1 - side, j], places[side, j]


def sort_ranges(
    ranges: Array, table: torch.Tensor, by_source: bool, indices: torch.Tensor, edge_ids: torch.Tensor
) -> None:
    """Sort ``indices`` and ``edge_ids`` within each range, in place and stably.

    The key is the entry of ``table`` for an edge's source, or else for its ID. Both must be in range.
    """
    longest, keys = int((ranges[1] - ranges[0]).max(initial=0)), table.numpy()
    scratch = np.empty((2, longest), keys.dtype), np.empty((2, longest), np.int64)
    _sort_ranges(
        ranges, keys, (indices if by_source else edge_ids).numpy(), indices.numpy(), edge_ids.numpy(), *scratch
    )
