"""Approximate personalised PageRank by forward pushes (Andersen, Chung and Lang, 2006). Nodes are fused IDs.

A walk from the start stops at each node with probability ``alpha``, and otherwise moves to one of the sources in that
node's column. A node's *residual* is the probability of arriving there that has not been followed further yet.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from gbpipes.core.csc import Csc
from gbpipes.core.errors import check_fits_memory
from gbpipes.kernels.cpu.filtered import weight_arrays
from gbpipes.kernels.cpu.intrinsics import multiply_high
from gbpipes.kernels.cpu.jit import Array, helper, i64, kernel, u64
from gbpipes.kernels.cpu.pairs import ANY_SOURCE, has_pair, pair_set
from gbpipes.kernels.rules import Filters, bad_offsets, bad_source, bad_weight

_NODE, _DEGREE, _SLOT, _QUEUED = range(4)  # the integers kept for each node that a start has reached
_RESIDUAL, _SCORE = range(2)
_DONE, _BAD_OFFSETS, _BAD_EDGE = range(3)


@helper
def _weight(graph: Any, node: Any, position: Any) -> Any:
    """An edge's weight, or 0 if it is banned."""
    _, indices, types, stored, decoded, banned, num_types = graph
    if len(banned) and has_pair(banned, ANY_SOURCE, node):
        code = i64(indices[u64(position)]) * num_types + (i64(types[u64(position)]) if len(types) else 0)
        if has_pair(banned, code, node):
            return 0.0
    if not len(stored):
        return 1.0
    return decoded[u64(stored[u64(position)])] if len(decoded) else np.float64(stored[u64(position)])


@helper
def _is_better(reached: Array, values: Array, left: Any, right: Any) -> Any:
    """The higher score comes first, and of two equals the lower ID."""
    first, second = values[left, _SCORE], values[right, _SCORE]
    return first > second or (first == second and reached[left, _NODE] < reached[right, _NODE])


@helper
def _sift_down(heap: Array, size: Any, at: Any, reached: Array, values: Array) -> None:
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += child + 1 < size and _is_better(reached, values, heap[child + 1], heap[child])
        if not _is_better(reached, values, heap[child], heap[at]):
            return
        heap[at], heap[child] = heap[child], heap[at]
        at = child


@kernel
def _push(
    graph: Any, start: int, alpha: float, eps: float, table: Array, reached: Array, values: Array, queue: Array
) -> tuple[int, int]:
    """Score the nodes around ``start``. Returns `_DONE` and their number, or an error and its node or position."""
    indptr, indices = graph[0], graph[1]
    reached[0, _NODE], reached[0, _QUEUED], values[0, _RESIDUAL], values[0, _SCORE], queue[0] = start, 1, 1.0, alpha, 0
    reached[0, _DEGREE] = max(indptr[start + 1] - indptr[start], 1)
    reached[0, _SLOT] = multiply_high(u64(start) * u64(0x9E3779B97F4A7C15), u64(len(table)))
    table[reached[0, _SLOT]], count, head, waiting = 0, 1, 0, 1
    while waiting:
        entry, head, waiting = queue[head], (head + 1) % len(queue), waiting - 1
        node, residual, total = reached[entry, _NODE], values[entry, _RESIDUAL], 0.0
        reached[entry, _QUEUED], values[entry, _RESIDUAL] = 0, 0.0
        first, last = i64(indptr[node]), i64(indptr[node + 1])
        if first < 0 or last < first or last > len(indices):
            return _BAD_OFFSETS, node
        for position in range(first, last):
            weight = _weight(graph, node, position)
            if not 0 <= weight < math.inf:
                return _BAD_EDGE, position
            total += weight
        for position in range(first, last):
            source, weight = i64(indices[u64(position)]), _weight(graph, node, position)
            if u64(source) >= u64(len(indptr) - 1):
                return _BAD_EDGE, position
            if not weight:
                continue
            slot = i64(multiply_high(u64(source) * u64(0x9E3779B97F4A7C15), u64(len(table))))
            while table[slot] >= 0 and reached[table[slot], _NODE] != source:
                slot = (slot + 1) & (len(table) - 1)
            if table[slot] < 0:
                if count == len(reached):  # more edges than the offsets showed a moment ago
                    return _BAD_OFFSETS, node
                table[slot], reached[count, _NODE], reached[count, _SLOT] = count, source, slot
                reached[count, _DEGREE], reached[count, _QUEUED] = max(indptr[source + 1] - indptr[source], 1), 0
                values[count, _RESIDUAL] = values[count, _SCORE] = 0.0
                count += 1
            other, share = table[slot], (1 - alpha) * residual * (weight / total)
            values[other, _RESIDUAL] += share
            values[other, _SCORE] += alpha * share  # what arrives stops here at least this often
            if not reached[other, _QUEUED] and values[other, _RESIDUAL] > eps * reached[other, _DEGREE]:
                queue[(head + waiting) % len(queue)], reached[other, _QUEUED] = other, 1
                waiting += 1
    for entry in range(count):
        table[reached[entry, _SLOT]] = -1
    return _DONE, count


@kernel
def _sort_best(count: int, most: int, reached: Array, values: Array, heap: Array, nodes: Array, scores: Array) -> int:
    """Write up to ``most`` of the reached nodes but the start, best first, and return their number."""
    size = 0
    for entry in range(1, count):
        heap[size] = entry
        size += values[entry, _SCORE] > 0
    for at in range(size // 2 - 1, -1, -1):
        _sift_down(heap, size, at, reached, values)
    taken = min(size, most)
    for i in range(taken):
        nodes[i], scores[i] = reached[heap[0], _NODE], values[heap[0], _SCORE]
        heap[0] = heap[size - 1 - i]
        _sift_down(heap, size - 1 - i, 0, reached, values)
    return taken


def top_pagerank(
    csc: Csc, starts: Array, fanout: int, alpha: float, eps: float, filters: Filters | None
) -> tuple[Array, Array, Array]:
    """For each start, the ``fanout`` other nodes with the highest scores, or all that are reached for -1.

    Returns int64 offsets, the int64 nodes and their float32 scores, the best of each start first. ``csc`` and the
    weights and banned edges of ``filters`` are on the CPU.
    """
    indptr, indices, filters = csc.indptr.numpy(), csc.indices.numpy(), filters or Filters()
    types, num_types, banned = csc.parts.type_per_edge, len(csc.schema.edges), np.empty((0, 2), np.int64)
    if filters.banned is not None:
        edge_types, sources, destinations = filters.banned.numpy().T
        banned = pair_set(sources * num_types + edge_types, destinations.copy())
    type_ids = np.empty(0, np.uint8) if types is None else types.numpy()
    graph = indptr, indices, type_ids, *weight_arrays(filters.weights), banned, num_types
    # After the first, each push settles alpha * eps of the probability for each edge that it reads.
    widest = int((indptr[starts + 1] - indptr[starts]).max(initial=0))
    room = int(min(csc.schema.num_nodes, widest + 2 + 1 / alpha / eps)) + 1
    check_fits_memory(100 * room, f"PageRank with eps={eps}", "Raise eps.")
    table, queue = np.full(2 << room.bit_length(), -1, np.int64), np.empty(room, np.int64)
    reached, values = np.empty((room, 4), np.int64), np.empty((room, 2))
    most = room if fanout < 0 else min(fanout, room)
    nodes, scores = np.empty(most, np.int64), np.empty(most, np.float32)
    found = [(nodes[:0], scores[:0])]
    for start in starts.tolist():
        status, number = _push(graph, start, alpha, eps, table, reached, values, queue)
        if status != _DONE:
            raise _error(status, number, csc, filters.weights)
        taken = _sort_best(number, most, reached, values, queue, nodes, scores)
        found.append((nodes[:taken].copy(), scores[:taken].copy()))
    offsets = np.cumsum([len(own) for own, _ in found], dtype=np.int64)
    return offsets, np.concatenate([own for own, _ in found]), np.concatenate([own for _, own in found])


def _error(status: int, at: int, csc: Csc, weights: torch.Tensor | None) -> Exception:
    if status == _BAD_OFFSETS:
        return bad_offsets(at)
    if weights is not None and not 0 <= weights[at] < math.inf:
        return bad_weight(at, float(weights[at]))
    return bad_source(at, int(csc.indices[at]), 0, csc.schema.num_nodes)
