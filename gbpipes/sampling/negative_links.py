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
from gbpipes.sampling import negatives
from gbpipes.sampling.excluded_pairs import ExcludedPairs, GraphEdges, PairList, SelfLoops
from gbpipes.sampling.negatives import DESTINATION, SOURCE
from gbpipes.sampling.pools import Pools, host_ids, seed_rows
from gbpipes.sampling.reverse import on_host
from gbpipes.sampling.times import checked_times, clock_of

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

    def draw(self, name: TypeName, pairs: Ends, key: int, timestamp: Any) -> Negatives:
        """The negatives of the links of one type, out of all the graph's nodes."""
        ratio, corrupt = self.options.ratio, self.options.corrupt
        if self.is_plain:
            return Negatives(None, negatives.uniform_destinations(self.csc, name, pairs, ratio, key, _stream(name)))
        negatives.check_pairs(self.csc, name, pairs, ratio)
        ends = [host_ids(ids) for ids in pairs]
        pools = {end: self.pools.whole(name, end) for end in REPLACED_ENDS[corrupt]}
        rules = negatives.Rules(key, _stream(name), pools, self._excluded(name, ends, False))
        places = negatives.corrupt(rules, corrupt, ends, ratio, self._times(name, timestamp, len(ends[0])))
        found = _found(places)
        if not found.all():
            pair = tuple(int(ids[found.argmin() // ratio]) for ids in ends)
            raise BadValueError(
                f"The pair {pair}{of_type(name)} can have no negative: every candidate is a positive or a loop, has "
                "weight 0, or is not older than the pair. Leave out such pairs, or relax the options."
            )
        chosen = {end: (pools[end].nodes_at(places[end]), pools[end].size) for end in pools}
        return _as_negatives(chosen, places, ends, pairs, ratio)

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
            rules = negatives.Rules(key, _stream(name), pools, self._excluded(name, ends, True))
            places = negatives.corrupt(rules, corrupt, ends, ratio, None)
            nodes = {end: (n[places[end]], n[-1] + 1 if len(n) else 0) for end, (n, _) in lenders.items()}
            drawn[name] = _as_negatives(nodes, places, ends, pairs[name], ratio)
            nodes = {end: (r[places[end]], len(r)) for end, (_, r) in lenders.items()}
            drawn_rows[name] = _as_negatives(nodes, places, rows[name], compacted[name], ratio)
            mask = np.concatenate([np.ones(len(ends[0]), np.bool_), _found(places)])
            masks[name], masked = torch.from_numpy(mask).to(pairs[name][0].device), masked + int((~mask).sum())
        return drawn, drawn_rows, masks, masked

    def _excluded(self, name: TypeName, ends: list[Array], borrowed: bool) -> list[ExcludedPairs]:
        options = self.options
        excluded: list[ExcludedPairs] = []
        if (borrowed or options.exclude_self_loops) and len(set(ends_of(name))) == 1:
            excluded.append(SelfLoops())
        if borrowed or options.strict:
            excluded.append(PairList(*ends))
        if options.strict:
            excluded.append(GraphEdges(on_host(self.csc), name))
        if options.known_positives is not None and name in options.known_positives.schema.edges:
            excluded.append(GraphEdges(options.known_positives, name))
        return excluded

    def _times(self, name: TypeName, timestamp: Any, count: int) -> Array | None:
        if self.options.node_times is None:
            return None
        if timestamp is None:
            raise BadValueError("node_timestamp_attr_name needs each pair's time. Add an ItemSet column 'timestamp'.")
        given = checked_times(f"timestamp{of_type(name)}", timestamp)
        times = clock_of(self.csc, self.options.node_times, None).limits(given).before
        if len(times) != count:
            raise BadValueError(f"There are {count} pairs{of_type(name)} but {len(times)} times. Give one for each.")
        return times.cpu().numpy()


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
