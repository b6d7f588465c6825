"""Merging the edges of several layers, column by column, in time linear in their number."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from gbpipes._errors import BadValueError
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.jit import Array, kernel, u64


@kernel
def _merge(
    bounds: Array, sources: Array, ids: Array, latest: Array, earlier: Array, taken: Array, kept: Array, edges: Array
) -> int:
    """``latest`` and ``earlier`` chain the kept edges of each source, and ``taken`` has the last layer to match one."""
    count = 0
    for column in range(bounds.shape[1] - 1):
        first = count
        for layer in range(bounds.shape[0]):
            start, end, alone = bounds[layer, column], bounds[layer, column + 1], count == first
            if start < 0 or end < start or end > len(sources) or count + end - start > len(kept):
                return -1
            for position in range(start, end):
                source = u64(sources[u64(position)])
                if source >= u64(len(latest)):
                    return -1
                twin = -1 if alone else latest[source]
                while twin >= first and (taken[twin] == layer or (len(ids) and ids[kept[twin]] != ids[position])):
                    twin = earlier[twin]
                if twin >= first:
                    taken[twin] = layer
                    continue
                slot = u64(count)
                kept[slot], taken[slot], edges[0, slot], edges[1, slot] = position, layer, source, column
                earlier[slot], latest[source] = latest[source], count
                count += 1
    return count


def merge_layers(
    indptrs: Sequence[torch.Tensor], sources: torch.Tensor, starts: Sequence[int], ids: torch.Tensor | None, rows: int
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The union of CSC layers, by column, then layer, then position.

    ``sources`` and ``ids`` are int64, with those of layer ``i`` from ``starts[i]`` on. Returns each kept edge's
    position in them, the (2, E) edges, and how many of both are filled. Both have room for every source.
    """
    bounds = np.empty((len(indptrs), max(map(len, indptrs))), np.int64)
    for row, indptr, start in zip(bounds, indptrs, starts):
        row[: len(indptr)], row[len(indptr) :] = indptr.numpy(), int(indptr[-1])
        row += start
    size = len(sources)
    kept, edges = buffers.empty((size,), torch.int64), buffers.empty((2, size), torch.int64)
    latest, earlier, taken = (buffers.empty_array(length, np.int64) for length in (rows, size, size))
    latest[:] = -1
    tags = (sources[:0] if ids is None else ids).numpy()
    count = _merge(bounds, sources.numpy(), tags, latest, earlier, taken, kept.numpy(), edges.numpy())
    if count < 0:
        raise BadValueError(f"A layer's indptr or indices are out of range for the batch's {rows} rows.")
    return kept, edges, count
