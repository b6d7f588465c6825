"""Choosing edges when not all are eligible, or not all equally likely. It reads every candidate of a column."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch

from gbpipes.kernels.cpu.buffers import empty_array
from gbpipes.kernels.cpu.gather import take_rows
from gbpipes.kernels.cpu.intrinsics import multiply_high, prefetch
from gbpipes.kernels.cpu.jit import Array, helper, i64, kernel, u64
from gbpipes.kernels.cpu.pairs import ANY_SOURCE, has_pair, pair_set
from gbpipes.kernels.cpu.random import random_rank, random_word
from gbpipes.kernels.cpu.ranges import to_positions
from gbpipes.kernels.cpu.subsets import BITMAP_WORDS, SLACK, candidates_wanted, smallest_uniform, uniform_choice
from gbpipes.kernels.cpu.weighted import drifting_rank, shared_draws, weighted_draws, weighted_subset
from gbpipes.kernels.rules import COPY_SHIFT, DrawOptions, Filters, bad_source, bad_weight

_CANDIDATES_AT_ONCE = 1 << 17  # so that the lists between the passes stay in the cache
_TYPE_BITS = 20  # a banned edge's source and type share one int64
_NO_TYPES = np.empty(0, np.uint8)

# Each pass below works on a run of columns, whose candidate edges are ``edges[ends[i]:ends[i + 1]]``.
# A filter moves the eligible ones forward and rewrites ``ends``. Separate kernels keep compiling additive:
# only the passes in use are compiled, each for the dtypes that it reads.


@kernel
def _list_edges(ranges: Array, first: int, ends: Array, edges: Array) -> int:
    """List the candidates of as many columns from ``first`` as fit, and return how many that is."""
    total = ends[0] = 0
    for i in range(min(ranges.shape[1] - first, len(ends) - 1)):
        start, degree = ranges[0, first + i], ranges[1, first + i] - ranges[0, first + i]
        if i and total + degree > _CANDIDATES_AT_ONCE:
            return i
        column = edges[total : total + degree]
        for j in range(degree):
            column[j] = start + j
        total += degree
        ends[i + 1] = total
    return i + 1


@helper
def _prefetch_column(values: Array, ends: Array, edges: Array, i: Any) -> None:
    if i < len(ends) - 1:
        for e in range(ends[i], min(ends[i + 1] + 7, ends[i] + 512), 8):
            prefetch(values, edges[u64(max(min(e, ends[i + 1] - 1), 0))])


@helper
def _is_untimed(edge: Any, types: Array, untimed: Array) -> Any:
    return len(untimed) > 0 and untimed[min(u64(types[u64(edge)]), u64(len(untimed) - 1))]


@kernel
def _filter_times(
    ends: Array, edges: Array, times: Array, before: Array, after: Array, types: Array, untimed: Array
) -> None:
    kept = start = 0
    for i in range(len(ends) - 1):
        _prefetch_column(times, ends, edges, i + 2)
        windowed, lower = len(after) > 0, after[i] if len(after) else 0
        for e in range(start, ends[i + 1]):
            edge = edges[u64(kept)] = edges[u64(e)]
            in_time = (times[u64(edge)] < before[i]) & ((times[u64(edge)] > lower) | (not windowed))
            kept += in_time | _is_untimed(edge, types, untimed)
        start, ends[i + 1] = ends[i + 1], kept


@kernel
def _filter_node_times(
    ends: Array, edges: Array, indices: Array, times: Array, before: Array, after: Array, types: Array, untimed: Array
) -> int:
    kept = start = 0
    last = ends[len(ends) - 1] - 1
    for i in range(len(ends) - 1):
        windowed, lower = len(after) > 0, after[i] if len(after) else 0
        for e in range(start, ends[i + 1]):
            prefetch(indices, edges[u64(min(e + 128, last))])
            prefetch(times, indices[u64(edges[u64(min(e + 32, last))])])
            edge = edges[u64(kept)] = edges[u64(e)]
            source = u64(indices[u64(edge)])
            if source >= u64(len(times)):
                return edge
            in_time = (times[source] < before[i]) & ((times[source] > lower) | (not windowed))
            kept += in_time | _is_untimed(edge, types, untimed)
        start, ends[i + 1] = ends[i + 1], kept
    return -1


@kernel
def _filter_banned(ends: Array, edges: Array, indices: Array, types: Array, columns: Array, banned: Array) -> None:
    kept = start = 0
    for i in range(len(ends) - 1):
        affected = has_pair(banned, ANY_SOURCE, columns[i])
        for e in range(start, ends[i + 1]):
            edge = edges[u64(kept)] = edges[u64(e)]
            kept += 1
            if affected:
                code = (i64(indices[u64(edge)]) << _TYPE_BITS) + (types[u64(edge)] if len(types) else 0)
                kept -= has_pair(banned, code, columns[i])
        start, ends[i + 1] = ends[i + 1], kept


@kernel
def _filter_weights(ends: Array, edges: Array, stored: Array, decoded: Array, weights: Array) -> int:
    """Keep positive weights, and list them. Numba has no 16-bit floats, so those index ``decoded``."""
    kept = start = 0
    for i in range(len(ends) - 1):
        _prefetch_column(stored, ends, edges, i + 2)
        n = ends[i + 1] - start
        if n and kept == start and not len(decoded) and edges[start + n - 1] - edges[start] == n - 1:
            column, listed, positive = stored[edges[start] : edges[start] + n], weights[start : start + n], True
            for j in range(n):  # this vectorises, and most columns have no edge to drop
                listed[j] = column[j]
                positive &= (listed[j] > 0) & (listed[j] < math.inf)
            if positive:
                kept = start = ends[i + 1]
                continue
        for e in range(start, ends[i + 1]):
            edge = edges[u64(kept)] = edges[u64(e)]
            weight = decoded[u64(stored[u64(edge)])] if len(decoded) else np.float64(stored[u64(edge)])
            if not 0 <= weight < math.inf:
                return edge
            weights[u64(kept)] = weight
            kept += int(weight > 0)
        start, ends[i + 1] = ends[i + 1], kept
    return -1


@kernel
def _number_copies(ends: Array, nodes: Array, latest: Array) -> None:
    """Tell parallel edges apart: each of the int64 ``nodes`` gets its count of earlier copies in its top bits."""
    for i in range(len(ends) - 1):
        column = nodes[ends[i] : ends[i + 1]]
        size = 2 * len(column)
        for slot in range(size):
            latest[slot] = -1
        for j in range(len(column)):
            slot = i64(multiply_high(u64(column[j]) * u64(0x9E3779B97F4A7C15), u64(size)))
            while latest[slot] >= 0 and latest[slot] & ((1 << COPY_SHIFT) - 1) != column[j]:
                slot = (slot + 1) % size
            column[j] = latest[slot] = column[j] if latest[slot] < 0 else latest[slot] + (1 << COPY_SHIFT)


@kernel
def _rank_sources(nodes: Array, key: int, second_key: int, stream: int, share: float, ranks: Array) -> None:
    state, second = random_word(key, stream), random_word(second_key, stream)
    if share == 0 or share == 1:
        for e in range(len(nodes)):
            ranks[e] = random_rank(second if share else state, nodes[e])
    else:
        cosine, sine = math.cos(share * math.pi / 2), math.sin(share * math.pi / 2)
        for e in range(len(nodes)):
            ranks[e] = drifting_rank(state, second, cosine, sine, nodes[e])


@kernel
def _rank_edges(ends: Array, numbers: Array, key: int, stream: int, ranks: Array) -> None:
    for i in range(len(ends) - 1):
        state, column = random_word(random_word(key, stream), numbers[i]), ranks[ends[i] : ends[i + 1]]
        for j in range(len(column)):
            column[j] = random_rank(state, np.int32(j))


# Each chooser fills ``chosen[offsets[i]:offsets[i + 1]]`` with places in column i's list, for the columns that
# need a choice. The others take their whole list.


@helper
def _needs_choice(ends: Array, offsets: Array, i: Any, replace: bool) -> bool:
    count = offsets[i + 1] - offsets[i]
    return count > 0 and (replace or count < ends[i + 1] - ends[i])


@kernel
def _count_eligible(ends: Array, fanout: int, replace: bool, offsets: Array) -> None:
    offsets[0] = 0
    for i in range(len(ends) - 1):
        n = ends[i + 1] - ends[i]
        offsets[i + 1] = offsets[i] + (n if fanout < 0 else fanout * (n > 0) if replace else min(n, fanout))


@kernel
def _choose_uniform(
    ends: Array, offsets: Array, chosen: Array, replace: bool, numbers: Array, key: int, stream: int, table: Array
) -> None:
    bitmap = table[:BITMAP_WORDS].view(np.uint64)
    for i in range(len(ends) - 1):
        if _needs_choice(ends, offsets, i, replace):
            state, n, k = (
                random_word(random_word(key, stream), numbers[i]),
                ends[i + 1] - ends[i],
                offsets[i + 1] - offsets[i],
            )
            uniform_choice(state, n, k, replace, bitmap, table[BITMAP_WORDS:], chosen[offsets[i] :])


@kernel
def _choose_weighted_draws(
    ends: Array, offsets: Array, chosen: Array, weights: Array, numbers: Array, key: int, stream: int, table: Array
) -> None:
    for i in range(len(ends) - 1):
        if _needs_choice(ends, offsets, i, True):
            state, n, k = (
                random_word(random_word(key, stream), numbers[i]),
                ends[i + 1] - ends[i],
                offsets[i + 1] - offsets[i],
            )
            weighted_draws(state, weights[ends[i] :], n, k, table, chosen[offsets[i] :])


@kernel
def _choose_by_rank(
    ends: Array, offsets: Array, chosen: Array, ranks: Array, weights: Array, keys: Array, places: Array
) -> None:
    for i in range(len(ends) - 1):
        if _needs_choice(ends, offsets, i, False):
            n, k = ends[i + 1] - ends[i], offsets[i + 1] - offsets[i]
            if len(weights):
                weighted_subset(ranks[ends[i] :], weights[ends[i] :], n, k, keys, places)
            else:
                smallest_uniform(ranks[ends[i] :], n, k, candidates_wanted(k), places)
            for j in range(k):
                chosen[offsets[i] + j] = places[j]


@kernel
def _choose_shared_draws(
    ends: Array,
    offsets: Array,
    chosen: Array,
    ranks: Array,
    weights: Array,
    nodes: Array,
    key: int,
    stream: int,
    arrivals: Array,
    heap: Array,
) -> None:
    state = random_word(key, stream)
    for i in range(len(ends) - 1):
        if _needs_choice(ends, offsets, i, True):
            at, n, k = ends[i], ends[i + 1] - ends[i], offsets[i + 1] - offsets[i]
            shared_draws(state, nodes[at:], ranks[at:], weights[at:], n, k, arrivals, heap, chosen[offsets[i] :])


@kernel
def _choose_latest(ends: Array, offsets: Array, chosen: Array, times: Array) -> None:
    for i in range(len(ends) - 1):
        if not _needs_choice(ends, offsets, i, False):
            continue
        column, k = times[ends[i] : ends[i + 1]], offsets[i + 1] - offsets[i]
        low = high = column[0]
        for time in column:
            low, high = min(low, time), max(high, time)
        later = 0  # bisect to the k-th latest time; this counts the times above ``high``
        while low < high:
            middle, count = (low & high) + ((low ^ high) >> 1), 0
            for j in range(len(column)):
                count += column[j] > middle
            if count < k:
                high, later = middle, count
            else:
                low = middle + 1
        ties = k - later
        for j in range(len(column) - 1, -1, -1):
            if column[j] > high or (column[j] == high and ties > 0):
                ties -= column[j] == high
                k -= 1
                chosen[offsets[i] + k] = j


@kernel
def _emit(ends: Array, edges: Array, offsets: Array, chosen: Array, replace: bool, indptr: Array, out: Array) -> None:
    at = indptr[0]
    for i in range(len(ends) - 1):
        drawn = _needs_choice(ends, offsets, i, replace)
        for j in range(offsets[i + 1] - offsets[i]):
            out[u64(at + offsets[i] + j)] = edges[u64(ends[i] + (chosen[u64(offsets[i] + j)] if drawn else j))]
        indptr[i + 1] = at + offsets[i + 1]


class _Picker:
    """The scratch and the passes of one call."""

    def __init__(self, indices: Array, draw: DrawOptions, filters: Filters, longest: int) -> None:
        self.indices, self.draw = indices, draw
        self.weighted = filters.weights is not None
        self.stored, self.decoded = weight_arrays(filters.weights)
        self.edge_times, self.node_times, self.before, self.after, self.columns = (
            None if tensor is None else tensor.numpy()
            for tensor in (filters.edge_times, filters.node_times, filters.before, filters.after, filters.columns)
        )
        self.banned = None
        if filters.banned is not None:
            types, sources, destinations = filters.banned.numpy().T
            self.banned = pair_set((sources << _TYPE_BITS) + types, destinations.copy())
        self.types = _NO_TYPES if filters.type_per_edge is None else filters.type_per_edge.numpy()
        self.without_edge_times, self.without_node_times = filters.without_edge_times, filters.without_node_times
        self.room = max(longest, _CANDIDATES_AT_ONCE) + SLACK
        self.edges = empty_array(self.room, np.int64)
        self.table = np.zeros(
            BITMAP_WORDS + 3 * (draw.fanout if draw.replace else min(max(draw.fanout, 0), longest)) + 1, np.int64
        )

    @functools.cached_property
    def weights(self) -> Array:
        return empty_array(self.room, np.float64) if self.weighted else np.ones(self.room)

    @functools.cached_property
    def ranks(self) -> list[Array]:
        return [empty_array(self.room, np.uint32) for _ in range(3)]

    def filter(self, ends: Array, first: int) -> None:
        """Drop the candidates that are not eligible from the columns from ``first``."""
        if self.before is not None:
            limits = self.before[first:], self.before[:0] if self.after is None else self.after[first:]
            if self.edge_times is not None:
                _filter_times(ends, self.edges, self.edge_times, *limits, *self._untimed(self.without_edge_times))
            if self.node_times is not None:
                untimed = self._untimed(self.without_node_times)
                bad = _filter_node_times(ends, self.edges, self.indices, self.node_times, *limits, *untimed)
                if bad >= 0:
                    raise bad_source(bad, int(self.indices[bad]), 0, len(self.node_times))
        if self.banned is not None and self.columns is not None:
            _filter_banned(ends, self.edges, self.indices, self.types, self.columns[first:], self.banned)
        if self.weighted:
            bad = _filter_weights(ends, self.edges, self.stored, self.decoded, self.weights)
            if bad >= 0:
                raise bad_weight(bad, float(self.decoded[self.stored[bad]] if len(self.decoded) else self.stored[bad]))

    def _untimed(self, type_ids: tuple[int, ...]) -> tuple[Array, Array]:
        """The edges' types, and by type whether it is one of these. The last entry stands for all higher types."""
        flags = np.zeros(max(type_ids) + 2 if type_ids else 0, np.bool_)
        flags[list(type_ids)] = True
        return self.types if type_ids else _NO_TYPES, flags

    def _recency(self, edges: Array) -> Array:
        """Int64 numbers in the order of the edges' times: their own, or else their sources', or else the oldest."""
        keys = np.broadcast_to(np.iinfo(np.int64).min, edges.shape)
        if self.node_times is not None and (self.edge_times is None or self.without_edge_times):
            keys = self._where_timed(self.node_times[self.indices[edges]], edges, self.without_node_times, keys)
        if self.edge_times is not None:
            keys = self._where_timed(self.edge_times[edges], edges, self.without_edge_times, keys)
        return keys

    def _where_timed(self, times: Array, edges: Array, untimed: tuple[int, ...], others: Array) -> Array:
        if times.dtype.kind == "f":
            bits = np.abs(times, dtype=np.float64).view(np.int64)
            times = np.where(times < 0, -bits, bits)
        keys = times.astype(np.int64, copy=False)
        return np.where(np.isin(self.types[edges], untimed), others, keys) if untimed else keys

    def choose(self, ends: Array, offsets: Array, first: int) -> Array:
        """For each column that cannot take its whole list, the places of its choices in it."""
        draw, edges = self.draw, self.edges[: ends[-1]]
        lists = ends, offsets, empty_array(int(offsets[-1]), np.int64)
        last = first + len(ends) - 1
        numbers = np.arange(first, last, dtype=np.int64) if draw.numbers is None else draw.numbers.numpy()[first:last]
        if draw.fanout <= 0:
            pass
        elif draw.latest:
            _choose_latest(*lists, self._recency(edges))
        elif draw.labor:
            nodes = take_rows(torch.from_numpy(self.indices), torch.from_numpy(edges)).numpy()
            if draw.split_parallel:
                nodes = nodes.astype(np.int64)
                _number_copies(ends, nodes, empty_array(2 * self.room, np.int64))
            ranks, keys, places = self.ranks
            _rank_sources(nodes, draw.key, draw.second_key, draw.stream, draw.second_share, ranks)
            if draw.replace:
                arrivals = empty_array(len(edges), np.float64)
                _choose_shared_draws(*lists, ranks, self.weights, nodes, draw.key, draw.stream, arrivals, places)
            else:
                _choose_by_rank(*lists, ranks, self.weights if self.weighted else np.empty(0), keys, places)
        elif not self.weighted:
            _choose_uniform(*lists, draw.replace, numbers, draw.key, draw.stream, self.table)
        elif draw.replace:
            _choose_weighted_draws(*lists, self.weights, numbers, draw.key, draw.stream, self.table)
        else:
            ranks, keys, places = self.ranks
            _rank_edges(ends, numbers, draw.key, draw.stream, ranks)
            _choose_by_rank(*lists, ranks, self.weights, keys, places)
        return lists[2]


def pick_filtered(
    ranges: Array,
    pieces: Array | None,
    indices: Array,
    draw: DrawOptions,
    filters: Filters,
    longest: int,
    indptr: Array,
    positions: Array,
) -> None:
    """Fill outputs that have room for the case that every edge is eligible. `pick_edges` explains ``pieces``."""
    picker = _Picker(indices, draw, filters, longest)
    all_ends, all_offsets = np.empty((2, min(ranges.shape[1], 4096) + 1), np.int64)
    first = 0
    while first < ranges.shape[1]:
        count = _list_edges(ranges, first, all_ends, picker.edges)
        ends, offsets = all_ends[: count + 1], all_offsets[: count + 1]
        if pieces is not None:
            to_positions(ends, picker.edges, pieces, first)
        picker.filter(ends, first)
        _count_eligible(ends, draw.fanout, draw.replace, offsets)
        _emit(ends, picker.edges, offsets, picker.choose(ends, offsets, first), draw.replace, indptr[first:], positions)
        first += count


def weight_arrays(weights: torch.Tensor | None) -> tuple[Array, Array]:
    """The weights as Numba can read them, and the table that decodes them if they are 16-bit floats."""
    if weights is None:
        return np.empty(0), np.empty(0)
    if weights.element_size() == 2:
        return weights.view(torch.int16).numpy().view(np.uint16), _all_values(weights.dtype)
    return weights.numpy(), np.empty(0)


@functools.cache
def _all_values(dtype: torch.dtype) -> Array:
    return torch.from_numpy(np.arange(2**16, dtype=np.uint16).view(np.int16)).view(dtype).double().numpy()
