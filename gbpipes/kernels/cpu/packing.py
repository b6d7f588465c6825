"""Deciding which graphs share a pack.

``sizes`` has a row for each graph and a column for each thing that is limited, such as the nodes of one type or
graph slots. ``room`` has an entry for each column.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gbpipes.kernels.cpu.jit import Array, helper, kernel
from gbpipes.kernels.cpu.random import random_below

_CHUNK = 1 << 16  # graphs planned together; they stay in the cache, so the time is linear in the size of the set
_PROBES = 96  # graphs that one search may look at
_PROBES_OF_A_SIZE = 6
_PARTNERS = 12  # graphs tried as the first of the two that close a pack
_NEIGHBOURS = 8  # the next larger graphs, with which one may trade places


@helper
def _fits(sizes: Array, graph: int, room: Array) -> bool:
    fits = True
    for column in range(len(room)):
        fits &= sizes[graph, column] <= room[column]
    return fits


@helper
def _charge(sizes: Array, graph: int, room: Array, sign: int) -> None:
    for column in range(len(room)):
        room[column] -= sign * sizes[graph, column]


@kernel
def fill_in_order(sizes: Array, start: int, room: Array) -> int:
    """Take graphs from ``start`` on out of ``room`` while they fit. Returns the first that does not."""
    while start < len(sizes) and _fits(sizes, start, room):
        _charge(sizes, start, room, 1)
        start += 1
    return start


def next_fit(sizes: Array, room: Array) -> Array:
    """The bounds of packs filled in order. A graph that fits no pack gets one to itself."""
    bounds = [0]
    while bounds[-1] < len(sizes):
        bounds.append(max(fill_in_order(sizes, bounds[-1], room.copy()), bounds[-1] + 1))
    return np.array(bounds, np.int64)


@kernel
def _best_fit(sizes: Array, room: Array, shelf: Array, other: int) -> int:
    """The largest free graph but ``other`` that fits, or -1.

    The rows of ``shelf`` are the graphs by rising size, their sizes, and for each place one at or below it that
    may be free. Place 0 is a stop.
    """
    graphs, ranked, below = shelf[0], shelf[1], shelf[2]
    limit, probes = room[0], 0
    while probes < _PROBES:
        place, high = 0, len(ranked)
        while high - place > 1:
            middle = (place + high) >> 1
            place, high = (middle, high) if ranked[middle] <= limit else (place, middle)
        for _ in range(_PROBES_OF_A_SIZE):
            while below[place] != place:
                below[place] = below[below[place]]
                place = below[place]
            if place == 0:
                return -1
            if graphs[place] != other and _fits(sizes, graphs[place], room):
                return graphs[place]
            limit = ranked[place] - 1
            place -= 1
        probes += _PROBES_OF_A_SIZE
    return -1


@kernel
def _closer(sizes: Array, room: Array, shelf: Array, free: Array, head: int) -> int:
    """The graph that fills ``room`` best, alone or with one more, or -1 if none fits."""
    best = _best_fit(sizes, room, shelf, -1)
    if best < 0:
        return head if _fits(sizes, head, room) else -1
    left, tried = room[0] - sizes[best, 0], 0
    for graph in range(head, min(head + _PROBES, len(sizes))):
        if left == 0 or tried == _PARTNERS:
            break
        if free[graph] and _fits(sizes, graph, room):
            tried += 1
            _charge(sizes, graph, room, 1)
            partner = _best_fit(sizes, room, shelf, graph)
            if partner >= 0 and room[0] - sizes[partner, 0] < left:
                best, left = graph, room[0] - sizes[partner, 0]
            _charge(sizes, graph, room, -1)
    return best


@kernel
def _plan(
    sizes: Array, full: Array, margin: Array, room: Array, shelf: Array, place: Array, free: Array, out: Array
) -> int:
    """Write the graphs pack by pack to ``out[0]`` and the packs' ends to ``out[1]``. Returns the number of packs."""
    count, done, head, packs = len(sizes), 0, 0, 0
    while done < count:
        for column in range(len(room)):
            room[column] = full[column]
        graph = head
        while graph >= 0:
            _charge(sizes, graph, room, 1)
            free[graph], shelf[2, place[graph]] = False, place[graph] - 1
            out[0, done] = graph
            done += 1
            if done == count:
                break
            while not free[head]:
                head += 1
            roomy = True
            for column in range(len(room)):
                roomy &= sizes[head, column] + margin[column] <= room[column]
            graph = head if roomy else _closer(sizes, room, shelf, free, head)
        out[1, packs] = done
        packs += 1
    return packs


def _plan_chunk(sizes: Array, room: Array) -> tuple[Array, Array]:
    count = len(sizes)
    columns = np.argsort(-sizes.sum(0) / np.maximum(room, 1), kind="stable")  # the scarcest comes first
    sizes, room = np.ascontiguousarray(sizes[:, columns]), room[columns]
    # Of equal graphs the earliest is on top, so one that is often passed over soon leaves with the head.
    scarce = sizes[::-1, 0]
    graphs = count - 1 - np.argsort(scarce.astype(np.uint16) if room[0] < 2**16 else scarce, kind="stable")
    shelf, place = np.zeros((3, count + 1), np.int64), np.empty(count, np.int64)
    shelf[0, 1:], shelf[1, 1:], shelf[2] = graphs, sizes[graphs, 0], np.arange(count + 1, dtype=np.int64)
    place[graphs] = shelf[2, 1:]
    margin = sizes.sum(0) * 3 // (4 * count)  # a gap much smaller than the usual graph is hard to fill
    out = np.empty((2, count), np.int64)
    packs = _plan(sizes, room, margin, room.copy(), shelf, place, np.ones(count, np.bool_), out)
    return out[0], out[1, :packs]


def best_fit(sizes: Array, room: Array, order: Array) -> Plan:
    """Fill each pack with the graphs of ``order`` as they come, and close it with those that fit the rest best.

    Every graph must fit an empty pack.
    """
    graphs, bounds = [order[:0]], [np.zeros(1, np.int64)]
    waiting, read, done = order[:0], 0, 0
    while read < len(order):
        step = max(_CHUNK, 4 * len(waiting))
        chunk = np.concatenate([waiting, order[read : read + step]])
        read += step
        planned, ends = _plan_chunk(sizes.take(chunk, 0), room)
        if read < len(order):  # the last pack is not full, so its graphs join the next chunk
            ends = ends[:-1]
        closed = int(ends[-1]) if len(ends) else 0
        graphs.append(chunk[planned[:closed]])
        bounds.append(ends + done)
        waiting, done = chunk[planned[closed:]], done + closed
    return Plan(np.concatenate(graphs), np.concatenate(bounds))


class Plan(NamedTuple):
    """Which graphs share a pack, as `best_fit` returns it."""

    graphs: Array
    """The graphs' indices, pack by pack."""
    bounds: Array
    """(packs + 1,) where each pack starts in ``graphs``, and then the number of graphs."""

    @property
    def num_packs(self) -> int:
        return len(self.bounds) - 1


def split_packs(plan: Plan, num_packs: int) -> Plan:
    """Halve the packs that have the most graphs until there are ``num_packs``, which is at most one for each graph."""
    while plan.num_packs < num_packs:
        counts = np.diff(plan.bounds)
        halved = np.argsort(-counts, kind="stable")[: num_packs - plan.num_packs]
        plan = Plan(plan.graphs, np.union1d(plan.bounds, plan.bounds[halved] + counts[halved] // 2))
    return plan


@kernel
def _trade(sizes: Array, places: Array, spare: Array, key: int, graphs: Array) -> None:
    """Permute ``graphs``, which are sorted by ``sizes``, and ``places``, which has each one's position and pack."""
    first = 0
    for i in range(len(sizes)):  # a shuffle of each run of equal graphs
        for column in range(sizes.shape[1]):
            first = first if sizes[i, column] == sizes[first, column] else i
        j = first + np.int64(random_below(key, i, i - first + 1))
        graphs[i], graphs[j] = graphs[j], graphs[i]
    for i in range(len(sizes) - 1):
        j = i + 1 + np.int64(random_below(key, len(sizes) + i, min(_NEIGHBOURS, len(sizes) - 1 - i)))
        fits, differs = True, False
        for column in range(sizes.shape[1]):
            differs |= sizes[j, column] != sizes[i, column]
        if not differs:
            continue
        own, other = places[i, 1], places[j, 1]
        for column in range(sizes.shape[1]):
            fits &= -spare[other, column] <= sizes[j, column] - sizes[i, column] <= spare[own, column]
        if fits:
            for column in range(sizes.shape[1]):
                spare[own, column] -= sizes[j, column] - sizes[i, column]
                spare[other, column] += sizes[j, column] - sizes[i, column]
            for column in range(2):
                places[i, column], places[j, column] = places[j, column], places[i, column]


class Trader:
    """Makes new plans with as many packs as ``plan``, by letting graphs trade places.

    Graphs of equal size are shuffled among their places, and those of nearly equal size trade if both packs have room.
    """

    def __init__(self, sizes: Array, room: Array, plan: Plan) -> None:
        planned = sizes.take(plan.graphs, 0)
        keys = planned.astype(np.uint16) if room.max() < 2**16 else planned  # which NumPy sorts in linear time
        places = np.lexsort(keys.T[::-1]).astype(np.int64, copy=False)
        self._bounds, self._graphs, self._sizes = plan.bounds, plan.graphs[places], planned.take(places, 0)
        packs = np.repeat(np.arange(plan.num_packs, dtype=np.int64), np.diff(plan.bounds))
        self._places = np.stack([places, packs[places]], 1)
        self._spare = room - np.add.reduceat(planned, plan.bounds[:-1])

    def plan(self, key: int) -> Plan:
        """The plan for this random key."""
        graphs, places = self._graphs.copy(), self._places.copy()
        _trade(self._sizes, places, self._spare.copy(), key, graphs)
        planned = np.empty_like(graphs)
        planned[places[:, 0]] = graphs
        return Plan(planned, self._bounds)
