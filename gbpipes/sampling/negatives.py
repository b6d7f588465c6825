"""Drawing negative links by rejection sampling: draw a node, and draw again if the pair is excluded.

After 24 tries, draw from a list of the allowed nodes. Either way a negative follows the nodes' weights, restricted to
the allowed nodes, and the work is bounded.

An *anchor* is the end of a link that stays, in graph IDs. A *slot* is a negative's number among the N * R.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadValueError, check_fits_memory
from gbpipes.core.types import ID_DTYPES, TypeName, ends_of, of_type
from gbpipes.kernels import backend
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.negatives import choose_free, propose, stack_uniform
from gbpipes.sampling.excluded_pairs import ExcludedPairs, LinkExclusion, find_sorted
from gbpipes.sampling.hop import node_ids

SOURCE, DESTINATION = 0, 1
STREAMS_PER_TYPE = 1 << 12
_TRIES = 24
_CELLS_AT_ONCE = 1 << 21  # of the table that says which nodes are free for which anchor
_MOST_AT_ONCE = 1 << 22  # rows, above which `with_uniform_negatives` leaves the work to functions that check memory
EQUAL = np.empty(0)
"""In place of weights, or of their running sums, if all are equal."""


class Pool:
    """The candidate nodes for one end of a link. A *place* is a position among them.

    Args:
        size: Their number.
        nodes: Their int64 graph IDs, if those are not the places themselves.
        weights: By place, float64, if they are not all equal.
        times: By place, ascending. Without them, ``nodes`` ascend.
        num_nodes: The number of nodes of the type, if a node can have several places or none.
    """

    def __init__(
        self,
        size: int,
        nodes: Array | None = None,
        weights: Array | None = None,
        times: Array | None = None,
        num_nodes: int | None = None,
    ) -> None:
        self.size, self.nodes, self.times, self.num_nodes = size, nodes, times, num_nodes
        self.weights = EQUAL if weights is None else weights
        self.totals = EQUAL if weights is None else np.cumsum(weights)

    def limits(self, times: Array | None, count: int) -> Array:
        """For each of ``count`` negatives, how many places hold a node from before its time."""
        if times is None or self.times is None:
            return np.full(count, self.size)
        return np.searchsorted(self.times, times)

    def nodes_at(self, places: Array) -> Array:
        """The IDs at ``places``."""
        return places if self.nodes is None else self.nodes[places]

    def nodes_or_none(self, places: Array) -> Array:
        """`nodes_at`, where -1 stays."""
        return places if self.nodes is None or not self.size else np.where(places < 0, -1, self.nodes[places])

    def places_of(self, nodes: Array) -> tuple[Array, Array]:
        """The places of ``nodes``, and whether each has one."""
        if self.nodes is None or self.times is not None:
            return nodes if self.nodes is None else self._inverse[nodes], np.ones(len(nodes), np.bool_)
        return find_sorted(self.nodes, nodes)

    @functools.cached_property
    def _inverse(self) -> Array:
        return np.argsort(self.nodes_at(np.arange(self.size)))


class Rules(NamedTuple):
    """How to draw the negatives of one edge type in one batch."""

    key: int
    stream: int
    pools: dict[int, Pool]
    """The candidates for `SOURCE`, `DESTINATION` or both."""
    excluded: Sequence[ExcludedPairs]
    by_link: Sequence[LinkExclusion] = ()
    ratio: int = 1
    """Negatives for each link. It is needed with ``by_link``."""
    counters: Array | None = None
    """By slot, the counter of its draws, if that is not the slot itself."""

    def counters_of(self, slots: Array) -> Array:
        """The counters of these slots' draws."""
        return slots if self.counters is None else self.counters[slots]

    def excludes(self, end: int, anchors: Array, nodes: Array, links: Array) -> Array:
        """Whether each of ``nodes``, at ``end``, forms a pair with its anchor that its link must not get."""
        ends = (anchors, nodes) if end == DESTINATION else (nodes, anchors)
        held = [pairs.holds(*ends) for pairs in self.excluded] + [pairs.holds(*ends, links) for pairs in self.by_link]
        return functools.reduce(np.logical_or, held) if held else np.zeros(len(nodes), np.bool_)


def corrupt(rules: Rules, mode: str, pairs: Sequence[Array], ratio: int, times: Array | None) -> dict[int, Array]:
    """For each end that ``mode`` may replace, the N * R negatives' places in its pool.

    A place of -1 keeps the positive's end. A negative that keeps both had no candidate.
    """
    slots, rules = np.arange(len(pairs[0]) * ratio), rules._replace(ratio=ratio)
    times = None if times is None else times.repeat(ratio)
    limits = {end: pool.limits(times, len(slots)) for end, pool in rules.pools.items()}
    if mode == "both":
        return _replace_both(rules, slots, limits)
    if mode != "either":
        (end,) = rules.pools
        return {end: _replace(rules, end, pairs[1 - end].repeat(ratio), slots, limits[end])}
    places = {end: np.full(len(slots), -1) for end in rules.pools}
    side = propose(
        rules.key, rules.stream + STREAMS_PER_TYPE - 1, rules.counters_of(slots), np.full(len(slots), 2), EQUAL
    )
    for _ in range(2):  # an end with no candidate leaves it to the other
        for end in rules.pools:
            mine = np.flatnonzero(side == end)
            places[end][mine] = _replace(rules, end, pairs[1 - end][mine // ratio], mine, limits[end][mine])
        side = np.where(np.maximum(places[SOURCE], places[DESTINATION]) < 0, 1 - side, -1)
    return places


def _replace(rules: Rules, end: int, anchors: Array, slots: Array, limits: Array) -> Array:
    """For each slot, a place below its limit whose node at ``end`` forms no excluded pair with its anchor, or -1."""
    return _rejecting(rules, end, anchors, rules.counters_of(slots), slots // rules.ratio, limits)


def _rejecting(rules: Rules, end: int, anchors: Array, counters: Array, links: Array, limits: Array) -> Array:
    pool, stream = rules.pools[end], rules.stream + (_TRIES + 1) * (end == SOURCE)
    places = propose(rules.key, stream, counters, limits, pool.totals)
    pending = np.flatnonzero(places >= 0)
    for attempt in range(1, _TRIES + 1):
        if not (rules.excluded or rules.by_link) or not len(pending):
            return places
        pending = pending[rules.excludes(end, anchors[pending], pool.nodes_at(places[pending]), links[pending])]
        if len(pending) and attempt < _TRIES:
            places[pending] = propose(rules.key, stream + attempt, counters[pending], limits[pending], pool.totals)
    if not len(pending):
        return places

    groups = anchors * (links.max() + 1) + links if rules.by_link else anchors  # those in a group have the same choice
    pending = pending[np.argsort(groups[pending], kind="stable")]
    _, firsts, rows = np.unique(groups[pending], return_index=True, return_inverse=True)
    step = max(_CELLS_AT_ONCE // max(pool.size, pool.num_nodes or 0), 1)
    for first in range(0, len(firsts), step):
        span, stuck = slice(*np.searchsorted(rows, [first, first + step])), pending[firsts[first : first + step]]
        free, mine = _free_places(rules, end, anchors[stuck], links[stuck]), pending[span]
        places[mine] = choose_free(
            rules.key, stream + _TRIES, free, rows[span] - first, counters[mine], limits[mine], pool.weights
        )
    return places


def _free_places(rules: Rules, end: int, anchors: Array, links: Array) -> Array:
    """By anchor and place, whether that node may be drawn."""
    pool, (distinct, copies) = rules.pools[end], np.unique(anchors, return_inverse=True)
    columns = pool if pool.num_nodes is None else Pool(pool.num_nodes)

    def forbid(free: Array, rows: Array, nodes: Array) -> None:
        places, present = columns.places_of(nodes)
        free.reshape(-1)[(rows * columns.size + places)[present]] = False

    free = np.ones((len(distinct), columns.size), np.bool_)
    for pairs in rules.excluded:
        forbid(free, *pairs.partners(distinct, end))
    free = free[copies]
    for by_link in rules.by_link:
        forbid(free, *by_link.partners(anchors, end, links))
    return free if columns is pool else free.take(pool.nodes_at(np.arange(pool.size)), 1)


def _replace_both(rules: Rules, slots: Array, limits: dict[int, Array]) -> dict[int, Array]:
    """Draw a source among those that have an allowed destination, and then one such destination."""
    pool, places = rules.pools[SOURCE], {end: np.full(len(slots), -1) for end in rules.pools}

    def complete(mine: Array, sources: Array, own: Rules) -> Array:
        mine, sources = mine[sources >= 0], sources[sources >= 0]
        found = _replace(own, DESTINATION, pool.nodes_at(sources), mine, limits[DESTINATION][mine])
        places[SOURCE][mine], places[DESTINATION][mine] = np.where(found < 0, -1, sources), found
        return mine[found < 0]

    pending = np.flatnonzero(limits[DESTINATION])
    for _ in range(4):
        rules = rules._replace(stream=rules.stream + 2 * (_TRIES + 1))
        sources = propose(rules.key, rules.stream - 1, rules.counters_of(pending), limits[SOURCE][pending], pool.totals)
        pending = complete(pending, sources, rules)
        if not len(pending):
            return places

    rules, everyone = rules._replace(stream=rules.stream + 2 * (_TRIES + 1)), np.arange(pool.size)
    groups = pending // rules.ratio if rules.by_link else limits[DESTINATION][pending]
    for group in np.unique(groups):
        mine = pending[groups == group]
        link, limit = np.full(pool.size, mine[0] // rules.ratio), np.full(pool.size, limits[DESTINATION][mine[0]])
        viable = _rejecting(rules, DESTINATION, pool.nodes_at(everyone), everyone, link, limit) >= 0
        draws = np.zeros_like(mine), rules.counters_of(mine), limits[SOURCE][mine]
        sources = choose_free(rules.key, rules.stream - 1, viable[None], *draws, pool.weights)
        complete(mine, sources, rules)
    return places


def check_pairs(csc: Csc, edge_type: TypeName, pairs: Sequence[torch.Tensor], ratio: int) -> None:
    """Refuse pairs that are not nodes of the graph, and more negatives than memory holds."""
    for node_type, ids in zip(ends_of(edge_type), pairs):
        node_ids(csc, node_type, ids)
    count = pairs[0].shape[0] * ratio
    check_fits_memory(48 * count, f"{count:,} negatives{of_type(edge_type)}", "Lower negative_ratio.")
    if ratio >= 2**40:
        raise BadValueError(f"negative_ratio must be below 2**40, but is {ratio}.")


def dtype_for(like: torch.Tensor, count: int) -> torch.dtype:
    """The dtype of ``like`` if it holds every ID below ``count``, or else int64."""
    return like.dtype if not like.is_floating_point() and count - 1 <= torch.iinfo(like.dtype).max else torch.int64


def uniform_destinations(
    csc: Csc,
    edge_type: TypeName,
    pairs: tuple[torch.Tensor, torch.Tensor],
    ratio: int,
    key: int,
    stream: int,
) -> torch.Tensor:
    """(N, ratio) nodes of the destination type, on the pairs' device, in their dtype if every such node fits it."""
    check_pairs(csc, edge_type, pairs, ratio)
    count, like = csc.schema.node_range(ends_of(edge_type)[1]).size, pairs[1]
    drawn = backend(like).random_integers(key, stream, count, like.shape[0] * ratio, like.device)
    return drawn.view(like.shape[0], ratio).to(dtype_for(like, count))


def with_uniform_negatives(
    csc: Csc, pairs: Any, ratio: int, key: int, stream: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
    """`uniform_destinations`, `stack_negatives` and `labels_and_indexes` in one call, for usual, untyped links.

    Returns ``None`` for anything else, and for bad pairs.
    """
    if type(pairs) is not torch.Tensor or pairs.shape[1:] != (2,) or csc.schema.typed:
        return None
    count, indices = csc.schema.num_nodes, csc.indices
    usual = pairs.is_cpu and indices.is_cpu and pairs.dtype in ID_DTYPES and pairs.is_contiguous() and count < 2**31
    if not usual or not 0 < pairs.shape[0] * (1 + ratio) <= _MOST_AT_ONCE:
        return None
    return stack_uniform(pairs, count, ratio, key, stream)


def stack_negatives(
    pairs: torch.Tensor, destinations: torch.Tensor | None, sources: torch.Tensor | None = None
) -> torch.Tensor:
    """(N + N * R, 2): the pairs, and then the R negatives of each. An end that is not given is the positive's."""
    given = [ids for ids in (sources, destinations) if ids is not None]
    count, ratio = given[0].shape
    dtype = functools.reduce(torch.promote_types, (ids.dtype for ids in given), pairs.dtype)
    stacked = pairs.new_empty((count * (1 + ratio), 2), dtype=dtype)
    out, positives = _sliceable(stacked), _sliceable(pairs)
    out[:count] = positives
    negatives = out[count:].reshape(count, ratio, 2)
    for end, ids in enumerate((sources, destinations)):
        negatives[:, :, end] = positives[:, end, None] if ids is None else _sliceable(ids)
    return stacked


def labels_and_indexes(count: int, ratio: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For stacked links: float32 ones and zeros, and the positive that each belongs to."""
    labels = torch.zeros(count * (1 + ratio), dtype=torch.float32, device=device)
    indexes = torch.arange(count * (1 + ratio), device=device)
    _sliceable(labels)[:count] = 1
    rows = _sliceable(indexes)
    rows[count:].reshape(count, ratio)[:] = rows[:count, None]
    return labels, indexes


def _sliceable(tensor: torch.Tensor) -> Any:
    """A NumPy view of a CPU tensor. At the size of a batch, call overhead dominates, and NumPy's is far lower."""
    return tensor.numpy() if tensor.is_cpu else tensor
