"""The negatives of a batch's links under the options of `UniformNegativeSampler`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadValueError
from gbpipes.core.keys import derive_key
from gbpipes.core.links import Ends
from gbpipes.core.options import only
from gbpipes.core.types import Tensors, TypeName, ends_of, of_type
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.negatives import link_counters
from gbpipes.sampling import negatives
from gbpipes.sampling.excluded_pairs import ExcludedPairs, GraphEdges, LinkExclusion, PairList, SelfLoops
from gbpipes.sampling.negatives import DESTINATION, SOURCE
from gbpipes.sampling.past import During, OwnLink, TimedEdges, TimedList, TimeNames, earlier_partners, historical_slots
from gbpipes.sampling.pools import Pools, host_ids, seed_rows
from gbpipes.sampling.reverse import on_host
from gbpipes.sampling.times import Clock, Times, checked_times, clock_of

REPLACED_ENDS = {"destination": (DESTINATION,), "source": (SOURCE,), "either": (0, 1), "both": (0, 1)}
"""For each value of ``corrupt``, the ends of a link that it may replace."""


class Negatives(NamedTuple):
    """The (N, R) negatives of one edge type. An end that is ``None`` is the positive's."""

    sources: torch.Tensor | None
    destinations: torch.Tensor | None


@dataclasses.dataclass(frozen=True)
class NegativeOptions:
    """Which negatives may be drawn. `UniformNegativeSampler` explains the options."""

    ratio: int = 1
    corrupt: str = "destination"
    strict: bool = False
    exclude_self_loops: bool = False
    known_positives: Csc | None = None
    weighted: bool = False
    node_times: str | None = None
    edge_times: str | None = None
    past_only: bool = False
    inclusive: bool = False
    historical: float = 0.0
    fixed_seed: int | None = None
    on_no_candidate: str = "error"


class _Links(NamedTuple):
    """A batch's links of one type, on the host."""

    name: TypeName
    ends: list[Array]
    times: Times | None = None
    before: Array | None = None
    through: Array | None = None
    """The limits on the graph's times that leave out each link's own time, and that take it in."""


@dataclasses.dataclass(frozen=True)
class NegativeDrawer:
    """Draws negatives on one graph. ``pools`` holds the nodes' weights and times."""

    csc: Csc
    options: NegativeOptions
    pools: Pools

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether a negative is the positive's source with a uniform destination, which is never rejected."""
        return only(self.options, "ratio")

    def stack_untyped(self, links: Tensors, key: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
        """Links with their negatives, labels and indexes from one kernel, if they are plain and untyped."""
        if not self.is_plain:
            return None
        return negatives.with_uniform_negatives(self.csc, links.get(None), self.options.ratio, key, _stream(None))

    def draw(self, name: TypeName, pairs: Ends, key: int, timestamp: Any) -> tuple[Negatives, Array | None]:
        """The negatives of the links of one type, out of all the graph's nodes.

        If they may be masked, also which of the N * R had a candidate. The others repeat their positive.
        """
        options, ratio = self.options, self.options.ratio
        if self.is_plain:
            plain = negatives.uniform_destinations(self.csc, name, pairs, ratio, key, _stream(name))
            return Negatives(None, plain), None
        negatives.check_pairs(self.csc, name, pairs, ratio)
        links = self._links(name, [host_ids(ids) for ids in pairs], timestamp)
        pools = {end: self.pools.whole(name, end) for end in REPLACED_ENDS[options.corrupt]}
        rules = negatives.Rules(key, _stream(name), pools, *self._excluded(links, False), ratio)
        if options.fixed_seed is not None:
            times = np.zeros_like(links.ends[0]) if links.times is None else links.times.values.numpy().view(np.int64)
            counters = link_counters(links.ends[0], links.ends[1], times, ratio)
            rules = rules._replace(key=derive_key(options.fixed_seed, "fixed"), counters=counters)
        places = negatives.corrupt(
            rules, options.corrupt, links.ends, ratio, links.through if options.inclusive else links.before
        )
        nodes = {end: pools[end].nodes_or_none(own) for end, own in places.items()}
        if options.historical:
            nodes = {end: self._with_historical(rules, links, end, own) for end, own in nodes.items()}
        found = _found(nodes)
        if options.on_no_candidate != "mask" and not found.all():
            pair = tuple(int(ids[found.argmin() // ratio]) for ids in links.ends)
            lack = "it has no other earlier partner, or " if options.historical else ""
            raise BadValueError(
                f"The pair {pair}{of_type(name)} can have no negative: {lack}every candidate is a positive or a loop, "
                "has weight 0, or is not older than the pair. Pass on_no_candidate='mask', or relax the options."
            )
        chosen = {end: (own, self.csc.schema.nodes[ends_of(name)[end]].size) for end, own in nodes.items()}
        return _as_negatives(
            chosen, nodes, links.ends, pairs, ratio
        ), found if options.on_no_candidate == "mask" else None

    def _with_historical(self, rules: negatives.Rules, links: _Links, end: int, others: Array) -> Array:
        """``others``, with earlier partners in the historical slots."""
        present: list[LinkExclusion] = [OwnLink(links.ends)]
        if self.options.fixed_seed is None:
            present.append(_batch_until(links, same_time=True))
        rules = rules._replace(excluded=self._never(links.name, False), by_link=present)
        partners = earlier_partners(
            rules, self._edges(links.name), end, links.ends[1 - end], links.before, links.through
        )
        wanted = historical_slots(rules, len(links.ends[0]), self.options.historical)
        return np.where(
            wanted & (partners >= 0) if self.options.on_no_candidate == "random" else wanted, partners, others
        )

    def borrow(
        self, pairs: dict[TypeName, Ends], compacted: dict[TypeName, Ends], key: int
    ) -> tuple[dict[TypeName, Negatives], dict[TypeName, Negatives], Tensors, int]:
        """In-batch negatives: drawn from the ends of the batch's own links, which have output rows already.

        Returns them in graph IDs and in compacted IDs; a mask over the N positives and N * R negatives, which is
        false for those of a link with no candidate; and the number of those.
        """
        ratio, corrupt = self.options.ratio, self.options.corrupt
        for name in pairs:
            negatives.check_pairs(self.csc, name, pairs[name], ratio)
        ids, rows = ({name: [*map(host_ids, given[name])] for name in pairs} for given in (pairs, compacted))
        members: dict[TypeName, list[tuple[TypeName, int]]] = {}
        for name in pairs:
            for end, node_type in enumerate(ends_of(name)):
                members.setdefault(node_type, []).append((name, end))
        seeds = {
            node_type: seed_rows([ids[name][end] for name, end in own], [rows[name][end] for name, end in own])
            for node_type, own in members.items()
        }

        drawn, drawn_rows, masks, masked = {}, {}, {}, 0
        for name, ends in ids.items():
            lenders = {end: seeds[ends_of(name)[end]] for end in REPLACED_ENDS[corrupt]}
            pools = {end: self.pools.among(name, end, nodes) for end, (nodes, _) in lenders.items()}
            rules = negatives.Rules(key, _stream(name), pools, *self._excluded(_Links(name, ends), True))
            places = negatives.corrupt(rules, corrupt, ends, ratio, None)
            nodes = {end: (n[places[end]], n[-1] + 1 if len(n) else 0) for end, (n, _) in lenders.items()}
            drawn[name] = _as_negatives(nodes, places, ends, pairs[name], ratio)
            nodes = {end: (r[places[end]], len(r)) for end, (_, r) in lenders.items()}
            drawn_rows[name] = _as_negatives(nodes, places, rows[name], compacted[name], ratio)
            found = _found(places)
            masks[name], masked = seeds_mask(pairs[name], found), masked + int((~found).sum())
        return drawn, drawn_rows, masks, masked

    def _never(self, name: TypeName, borrowed: bool) -> list[ExcludedPairs]:
        """The pairs that no kind of negative may be, at any time."""
        options, known = self.options, self.options.known_positives
        loops = (borrowed or options.exclude_self_loops) and len(set(ends_of(name))) == 1
        excluded: list[ExcludedPairs] = [SelfLoops()] if loops else []
        return [*excluded, GraphEdges(known, name)] if known is not None and name in known.schema.edges else excluded

    def _excluded(self, links: _Links, borrowed: bool) -> tuple[list[ExcludedPairs], list[LinkExclusion]]:
        """The pairs that no link may get, and those that depend on the link."""
        options, excluded = self.options, self._never(links.name, borrowed)
        by_link: list[LinkExclusion] = []
        if options.strict and options.fixed_seed is not None:  # the rest of the batch must make no difference
            by_link.append(OwnLink(links.ends))
        elif options.strict and options.past_only:
            by_link.append(_batch_until(links, same_time=False))
        elif options.strict or borrowed:
            excluded.append(PairList(*links.ends))
        if options.strict and options.past_only:
            by_link.append(During(self._edges(links.name), links.through))
        elif options.strict:
            excluded.append(GraphEdges(on_host(self.csc), links.name))
        return excluded, by_link

    def _edges(self, name: TypeName) -> TimedEdges:
        return TimedEdges(on_host(self.csc), name, TimeNames(self.options.node_times, self.options.edge_times))

    def _links(self, name: TypeName, ends: list[Array], timestamp: Any) -> _Links:
        options = self.options
        timed = options.node_times is not None or options.edge_times is not None
        if timestamp is None and timed:
            raise BadValueError("Negatives that heed time need each pair's time. Add an ItemSet column 'timestamp'.")
        if timestamp is None or not (timed or options.historical or options.fixed_seed is not None):
            return _Links(name, ends)
        values, unit = checked_times(f"timestamp{of_type(name)}", timestamp)
        if len(values) != len(ends[0]):
            raise BadValueError(
                f"There are {len(ends[0])} pairs{of_type(name)} but {len(values)} times. Give one for each."
            )
        times = Times(values.cpu(), unit)
        if not timed:
            return _Links(name, ends, times)
        clock = clock_of(self.csc, options.node_times, options.edge_times)
        return _Links(name, ends, times, *(clock.limits(times, None, own).before.numpy() for own in (False, True)))


def _batch_until(links: _Links, same_time: bool) -> During:
    """For each link, those of the batch that are no later, or with ``same_time`` those at its very time."""
    if links.times is None:
        return During(TimedList(links.ends[0], links.ends[1], None), None)
    values = links.times.values
    through = Clock(floats=values.is_floating_point()).limits(Times(values), None, True).before.numpy()
    return During(
        TimedList(links.ends[0], links.ends[1], values.numpy()), through, values.numpy() if same_time else None
    )


def seeds_mask(pairs: Ends, found: Array) -> torch.Tensor:
    """The mask of N links and their N * R negatives, given which of those had a candidate."""
    return torch.from_numpy(np.concatenate([np.ones(len(pairs[0]), np.bool_), found])).to(pairs[0].device)


@functools.lru_cache(1024)
def _stream(edge_type: TypeName) -> int:
    """The first of a type's random streams. It goes by name, since plain draws allow a type that the graph lacks."""
    return derive_key(str(edge_type)) // (2 * negatives.STREAMS_PER_TYPE) * negatives.STREAMS_PER_TYPE


def _found(places: dict[int, Array]) -> Array:
    return functools.reduce(np.maximum, places.values()) >= 0


def _as_negatives(
    chosen: dict[int, tuple[Array, int]], places: dict[int, Array], kept: list[Array], like: Ends, ratio: int
) -> Negatives:
    """(N, R) negatives on the device of ``like``, and in its dtype if they fit.

    ``chosen`` has, by end, the drawn IDs and a bound on them. Where the place is -1, the positive's end is ``kept``.
    """
    sides: list[torch.Tensor | None] = [None, None]
    for end, (ids, bound) in chosen.items():
        shape = len(kept[end]), ratio
        values = np.where(places[end].reshape(shape) < 0, kept[end][:, None], ids.reshape(shape))
        sides[end] = torch.from_numpy(values).to(like[end].device, negatives.dtype_for(like[end], bound))
    return Negatives(*sides)
