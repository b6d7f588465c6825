"""Counting the nodes that random walks visit."""

from __future__ import annotations

import numpy as np
import torch

from gbpipes.kernels.cpu.buffers import empty_array
from gbpipes.kernels.cpu.intrinsics import multiply_high
from gbpipes.kernels.cpu.jit import Array, kernel, u64


@kernel
def _most_visited(
    visits: Array, starts: Array, most: int, table: Array, scratch: Array, indptr: Array, nodes: Array, counts: Array
) -> None:
    seen, times, ahead = scratch[0], scratch[1], scratch[2]
    indptr[0] = 0
    for i in range(len(visits)):
        for slot in range(len(table)):
            table[slot] = -1
        distinct = highest = 0
        for node in visits[i]:
            if node < 0 or node == starts[i]:
                continue
            slot = multiply_high(u64(node) * u64(0x9E3779B97F4A7C15), u64(len(table)))
            while table[slot] >= 0 and seen[table[slot]] != node:
                slot = (slot + 1) & (len(table) - 1)
            if table[slot] < 0:
                table[slot], seen[distinct], times[distinct] = distinct, node, 0
                distinct += 1
            times[table[slot]] += 1
            highest = max(highest, times[table[slot]])
        for count in range(highest + 1):  # a counting sort: ahead[c] ends as the number visited more than c times
            ahead[count] = 0
        for j in range(distinct):
            ahead[times[j] - 1] += 1
        for count in range(highest - 1, -1, -1):
            ahead[count] += ahead[count + 1]
        for j in range(distinct):
            rank = ahead[times[j]]
            ahead[times[j]] += 1
            if rank < most:
                nodes[indptr[i] + rank], counts[indptr[i] + rank] = seen[j], times[j]
        indptr[i + 1] = indptr[i] + min(distinct, most)


def most_visited(visits: torch.Tensor, starts: torch.Tensor, fanout: int) -> tuple[torch.Tensor, ...]:
    """For each row of ``visits``, its ``fanout`` commonest nodes, or all for -1, apart from its start and -1.

    Returns int64 offsets, the nodes and their int64 counts: the commonest first, and of equals the first seen.
    """
    rows = visits.numpy()
    count, width = rows.shape
    most = width if fanout < 0 else min(fanout, width)
    table, scratch = np.empty(2 << width.bit_length(), np.int64), np.empty((3, width + 1), np.int64)
    indptr = empty_array(count + 1, np.int64)
    nodes, counts = empty_array(count * most, rows.dtype), empty_array(count * most, np.int64)
    _most_visited(rows, starts.numpy(), most, table, scratch, indptr, nodes, counts)
    return torch.from_numpy(indptr), torch.from_numpy(nodes[: indptr[-1]]), torch.from_numpy(counts[: indptr[-1]])
