"""One second-order step of node2vec's walks (Grover and Leskovec, 2016).

From ``current``, having come from ``previous``, an edge to ``x`` has its weight times 1 / p if ``x`` is ``previous``,
times 1 if ``previous`` has an edge to ``x``, and times 1 / q otherwise. All nodes here are fused IDs.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.kernels.cpu.filtered import weight_arrays
from gbpipes.kernels.cpu.jit import Array, helper, i64, kernel, u64
from gbpipes.kernels.cpu.random import random_below, random_unit, random_word
from gbpipes.kernels.cpu.ranges import first_above
from gbpipes.kernels.rules import bad_source, bad_weight

_ANY_TYPE = -1
_FEWEST_TRIES = 16


class SortedGraph(NamedTuple):
    """CSC arrays in which edges can be looked up, because each column's sources ascend within each edge type."""

    indptr: Array
    indices: Array
    types: Array
    """Empty if there is one type."""
    flipped: bool
    """Whether its edges run the other way than those of the graph that is walked."""


@helper
def _count_edges(lookup: Any, start_node: Any, end_node: Any, edge_type: Any) -> Any:
    """How many edges of this type, or of any, lead from one node to the other."""
    column, value = (end_node, start_node) if lookup.flipped else (start_node, end_node)
    start, stop, count = i64(lookup.indptr[u64(column)]), i64(lookup.indptr[u64(column + 1)]), 0
    while start < stop:
        own = i64(lookup.types[u64(start)]) if len(lookup.types) else edge_type
        end = first_above(lookup.types, start, stop, own) if len(lookup.types) else stop
        if edge_type in (_ANY_TYPE, own):
            count += first_above(lookup.indices, start, end, value) - first_above(lookup.indices, start, end, value - 1)
        start = end
    return count


@helper
def _bias(lookup: Any, previous: Any, node: Any, back: Any, away: Any) -> Any:
    return back if node == previous else 1.0 if _count_edges(lookup, previous, node, _ANY_TYPE) else away


@kernel
def _step(
    ranges: Array,
    indices: Array,
    weights: tuple[Array, Array],
    lookup: Any,
    previous: Array,
    current: Array,
    allowed: tuple[int, int, int],
    biases: tuple[float, float],
    key: int,
    out: Array,
) -> int:
    """Fill ``out`` with each walk's next node, or -1. Returns the position of a bad edge, or -1."""
    (stored, decoded), (edge_type, first, count), (back, away) = weights, allowed, biases
    most = max(1.0, away)
    for i in range(len(out)):
        start, degree, state, out[i] = ranges[0, i], ranges[1, i] - ranges[0, i], random_word(key, i), -1
        if degree and not len(stored):
            # Rejection sampling under the height ``most``. What the way back has above that is an area of its own,
            # so a small p costs nothing (Yang et al., 2019).
            above = (back - most) * _count_edges(lookup, current[i], previous[i], edge_type) if back > most else 0.0
            for attempt in range(max(degree, _FEWEST_TRIES)):
                height = random_unit(state, 2 * attempt + 1) * (most + above / degree)
                if height >= most:
                    out[i] = previous[i]
                    break
                position = start + random_below(state, 2 * attempt + 2, degree)
                node = i64(indices[u64(position)])
                if u64(node - first) >= u64(count):
                    return position
                if height < min(back, 1.0, away) or height < _bias(lookup, previous[i], node, back, away):
                    out[i] = node
                    break
        if out[i] >= 0:
            continue
        # One pass over all edges, which by now costs no more than the tries did. Each replaces the choice so far
        # with its share of the weight so far.
        total, state = 0.0, random_word(state, 0)
        for position in range(start, start + degree):
            node, weight = i64(indices[u64(position)]), 1.0
            if len(stored):
                weight = decoded[u64(stored[u64(position)])] if len(decoded) else np.float64(stored[u64(position)])
            if u64(node - first) >= u64(count) or not 0 <= weight < math.inf:
                return position
            weight *= _bias(lookup, previous[i], node, back, away) if weight else 0.0
            total += weight
            if random_unit(state, position - start) * total < weight:
                out[i] = node
    return -1


def second_order_step(
    ranges: Array,
    indices: torch.Tensor,
    weights: torch.Tensor | None,
    lookup: SortedGraph,
    previous: Array,
    current: Array,
    allowed: tuple[int, int, int],
    p: float,
    q: float,
    key: int,
) -> Array:
    """Each walk's next node, or -1 at a dead end. Without weights, the cost does not grow with the degrees.

    Args:
        ranges: (2, walks) where the edges that each walk can take start and end in ``indices``.
        indices, weights: The graph's.
        lookup: The same graph, sorted.
        previous, current: (walks,) int64 nodes.
        allowed: The ID of the edges' type, and the first and the number of the nodes that they may lead to.
        p, q: The return and in-out parameters.
        key: Fixes the draws.
    """
    arrays, sources, out = weight_arrays(weights), indices.numpy(), np.empty(len(current), np.int64)
    bad = _step(ranges, sources, arrays, lookup, previous, current, allowed, (1 / p, 1 / q), key, out)
    if bad >= 0 and weights is not None and 0 <= sources[bad] - allowed[1] < allowed[2]:
        raise bad_weight(bad, float(weights[bad]))
    if bad >= 0:
        raise bad_source(bad, int(sources[bad]), *allowed[1:])
    return out
