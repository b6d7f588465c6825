"""Merging the edges of several layers, column by column, in time linear in their number."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from gbpipes.core.errors import BadValueError
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.intrinsics import multiply_high
from gbpipes.kernels.cpu.jit import Array, kernel, u64

_SPREAD = u64(0x9E3779B97F4A7C15)


@kernel
def _merge(
    bounds: Array,
    sources: Array,
    nodes: Array,
    ids: Array,
    latest: Array,
    earlier: Array,
    taken: Array,
    kept: Array,
    edges: Array,
) -> int:
    """``latest`` and ``earlier`` chain a column's kept edges by hash, and ``taken`` has the last layer to match one."""
    count = 0
    for column in range(bounds.shape[1] - 1):
        first, total, longest = count, 0, 0
        for layer in range(bounds.shape[0]):
            start, end = bounds[layer, column], bounds[layer, column + 1]
            if start < 0 or end < start or end > len(sources):
                return -1
            total, longest = total + end - start, max(longest, end - start)
        if count + total > len(kept):
            return -1
        buckets = u64(min(4 * total, len(latest)))
        for layer in range(bounds.shape[0]):
            alone = count == first
            for position in range(bounds[layer, column], bounds[layer, column + 1]):
                source, slot = sources[u64(position)], u64(count)
                if u64(source) >= u64(len(nodes)):
                    return -1
                if longest < total:  # several layers have edges here
                    node, tag = nodes[u64(source)], ids[u64(position)] if len(ids) else 0
                    bucket = multiply_high((u64(node) * _SPREAD + u64(tag)) * _SPREAD, buckets)
                    twin, other = -1, -1 if alone else latest[bucket]
                    while other >= first:  # to the end, so that the k-th copies in two layers pair up
                        same = nodes[edges[0, other]] == node and (not len(ids) or ids[kept[other]] == tag)
                        if same and taken[other] != layer:
                            twin = other
                        other = earlier[other]
                    if twin >= 0:
                        taken[twin], edges[0, twin] = layer, source
                        continue
                    taken[slot], earlier[slot], latest[bucket] = layer, latest[bucket], count
                kept[slot], edges[0, slot], edges[1, slot] = position, source, column
                count += 1
    return count


def merge_layers(
    indptrs: Sequence[torch.Tensor],
    sources: torch.Tensor,
    starts: Sequence[int],
    ids: torch.Tensor | None,
    nodes: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The union of CSC layers, by column, then layer, then position.

    ``sources`` and ``ids`` are int64, with those of layer ``i`` from ``starts[i]`` on, and ``nodes`` has each row's
    int64 graph ID. Returns each kept edge's position in them, the (2, E) edges, and how many of both are filled. Both
    have room for every source.
    """
    bounds = np.empty((len(indptrs), max(map(len, indptrs))), np.int64)
    for row, indptr, start in zip(bounds, indptrs, starts):
        row[: len(indptr)], row[len(indptr) :] = indptr.numpy(), int(indptr[-1])
        row += start
    size = len(sources)
    kept, edges = buffers.empty((size,), torch.int64), buffers.empty((2, size), torch.int64)
    latest, earlier, taken = (buffers.empty_array(length, np.int64) for length in (size // 4 + 1, size, size))
    latest[:] = -1
    tags = (sources[:0] if ids is None else ids).numpy()
    count = _merge(bounds, sources.numpy(), nodes.numpy(), tags, latest, earlier, taken, kept.numpy(), edges.numpy())
    if count < 0:
        raise BadValueError(f"A layer's indptr or indices are out of range for the batch's {len(nodes)} rows.")
    return kept, edges, count
