"""From a batch of links to the nodes that sampling starts from, with PyG's negatives, labels and index fields."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.sampler import NegativeSampling

from gbpipes.core.csc import version_of
from gbpipes.core.errors import BadValueError, check_fits_memory, describe
from gbpipes.core.keys import derive_key
from gbpipes.core.types import as_tensor, of_type
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.vectors import with_owners
from gbpipes.pyg.graph_input import BadArgumentError, Key, SamplingGraph, node_types_of
from gbpipes.sampling.excluded_pairs import ExcludedPairs
from gbpipes.sampling.negatives import DESTINATION, SOURCE, Pool, Rules, corrupt


class LinkRules(NamedTuple):
    """What a link loader asks for beyond PyG's options."""

    not_negative: Sequence[ExcludedPairs] = ()
    """The pairs that no negative may be."""
    excluded_types: Sequence[tuple[Key, bool]] = ()
    """The edge types that must lack the batch's links, each with whether it holds them reversed."""


class LinkSeeds(NamedTuple):
    """A batch's links and negatives as seed nodes."""

    nodes: dict[Key, Array]
    fields: tuple[Any, ...]
    """``(edge_label_index, edge_label)``, or ``(src_index, dst_pos_index, dst_neg_index)``."""
    links: Array
    """For each source, the positive link whose time it has."""
    groups: Array
    """The same for each of ``nodes``, one type after the other, if they are disjoint."""
    pairs: tuple[Array, Array, Array]
    """All links, the negatives too: sources and destinations in graph IDs, and their positive links."""


def checked_negatives(given: Any, ratio: Any = None) -> Any:
    """The ``NegativeSampling`` for the arguments ``neg_sampling`` and ``neg_sampling_ratio``, or ``None``."""
    if ratio is not None and not (isinstance(ratio, numbers.Real) and 0 <= float(ratio) < math.inf):
        raise BadArgumentError(f"neg_sampling_ratio must be a number that is not negative, but is {describe(ratio)}.")
    try:
        return NegativeSampling("binary", ratio) if ratio else NegativeSampling.cast(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadArgumentError(
            f"neg_sampling must be a NegativeSampling, 'binary', 'triplet' or a dict of its arguments: {error}"
        ) from None


class Negatives:
    """Draws the negatives of one graph, and keeps the candidates of each node type and vector of weights."""

    def __init__(self, graph: SamplingGraph) -> None:
        self._graph = graph
        self._pools: dict[tuple[Key, int], tuple[Any, int, Pool]] = {}

    def pools(self, edge_type: Key, options: Any) -> dict[int, Pool]:
        """The candidates for each end that a ``NegativeSampling`` draws."""
        weights = {SOURCE: options.src_weight, DESTINATION: options.dst_weight}
        ends = (SOURCE, DESTINATION) if options.is_binary() else (DESTINATION,)
        return {end: self._pool(node_types_of(edge_type)[end], end, weights[end]) for end in ends}

    def draw(
        self, edge_type: Key, options: Any, pairs: Sequence[Array], before: Array | None, rules: LinkRules, key: int
    ) -> dict[int, Array]:
        """The drawn ends. Negative ``j`` belongs to link ``j % len(pairs[0])``, and is from ``before`` its limit."""
        count = math.ceil(len(pairs[0]) * options.amount)
        check_fits_memory(48 * count, f"{count:,} negatives", "Lower the amount.")
        pools, anchors = self.pools(edge_type, options), [np.resize(ids, count) for ids in pairs]
        own = Rules(derive_key(key, "negative"), 0, pools, rules.not_negative)
        times = None if before is None else np.resize(before, count)
        places = corrupt(own, "both" if len(pools) == 2 else "destination", anchors, 1, times)
        if count and (missing := places[DESTINATION] < 0).any():
            if rules.not_negative:
                link = tuple(int(ids[missing.argmax()]) for ids in anchors)
                raise BadValueError(
                    f"The link {link}{of_type(edge_type)} has no strict negative: every candidate is an edge, a loop, "
                    "of weight 0 or later than the link. Leave out that link, or strict_negatives."
                )
            for end, pool in pools.items():  # as in PyG, the earliest node stands in if none is early enough
                alone = Rules(own.key, 1 + end, {end: pool}, ())
                found = corrupt(alone, "end", anchors, 1, times)[end] if len(pools) == 2 else places[end]
                places[end] = np.where(missing, np.maximum(found, 0), places[end])
        return {end: pools[end].nodes_at(found) for end, found in places.items()}

    def _pool(self, node_type: Key, end: int, given: Any) -> Pool:
        version = version_of(given) if isinstance(given, torch.Tensor) else 0
        held = self._pools.get((node_type, end))
        if held is not None and held[0] is given and held[1] == version:
            return held[2]
        size, weights = self._graph.num_nodes[node_type], None
        if given is not None:
            name = "dst_weight" if end == DESTINATION else "src_weight"
            weights = as_tensor(name, given).detach().cpu().double().numpy()
            if weights.shape != (size,) or not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
                raise WeightsError(
                    f"{name} needs a finite weight for each of the {size} nodes{of_type(node_type)}, none negative "
                    f"and not all 0, but is {describe(given)}."
                )
        pool = Pool(size, None, weights)
        if node_type in self._graph.node_times:
            times = self._graph.node_times[node_type].values.numpy()
            order = np.argsort(times, kind="stable")
            pool = Pool(size, order, None if weights is None else weights[order], times[order])
        self._pools[node_type, end] = given, version, pool
        return pool


class WeightsError(BadArgumentError, AttributeError):
    """For weights of the wrong length, PyG fails with ``AttributeError`` while it builds its ``ValueError``."""


def link_seeds(
    edge_type: Key, pairs: Sequence[Array], drawn: Mapping[int, Array], label: torch.Tensor | None, disjoint: bool
) -> LinkSeeds:
    """Lay out the int64 ``pairs`` and the ends that were ``drawn`` for their negatives, as PyG does.

    Seeds ascend and are distinct, unless ``disjoint``: then each end of each link has one, the sources first.
    """
    count = len(pairs[0])
    sources, destinations = (np.concatenate([pairs[end], drawn[end]]) if end in drawn else pairs[end] for end in (0, 1))
    source_type, destination_type = node_types_of(edge_type)
    if source_type == destination_type:
        both, places = _numbered(np.concatenate([sources, destinations]), disjoint)
        nodes, rows, columns = {source_type: both}, places[: len(sources)], places[len(sources) :]
    else:
        (first, rows), (second, columns) = _numbered(sources, disjoint), _numbered(destinations, disjoint)
        nodes = {source_type: first, destination_type: second}

    fields: tuple[Any, ...]
    if drawn.keys() == {DESTINATION}:
        negatives = columns[count:].reshape(-1, count).T if count else columns[:, None]
        negatives = negatives[:, 0] if negatives.shape[1] == 1 else negatives
        fields = tuple(torch.from_numpy(ids.copy()) for ids in (rows, columns[:count], negatives))
    else:
        if drawn and label is None:
            label = torch.from_numpy((np.arange(len(sources)) < count).astype(np.float32))
        elif drawn and label is not None:
            label = torch.cat([label, label.new_zeros((len(sources) - count, *label.shape[1:]))])
        fields = torch.from_numpy(np.stack([rows, columns])), label
    links = np.arange(len(destinations)) % max(count, 1)
    groups = np.concatenate([links[: len(sources)], links])
    anchors = sources if len(sources) == len(destinations) else sources[links]
    return LinkSeeds(nodes, fields, links[: len(sources)], groups, (anchors, destinations, links))


def _numbered(ids: Array, disjoint: bool) -> tuple[Array, Array]:
    return (ids, np.arange(len(ids))) if disjoint else np.unique(ids, return_inverse=True)


def banned_links(seeds: LinkSeeds, types: Sequence[tuple[Key, bool]], disjoint: bool) -> dict[Key, torch.Tensor]:
    """The batch's links as `ByRelation.banned`. If ``disjoint``, each is banned only around its own ends."""
    *ends, links = map(torch.from_numpy, seeds.pairs)
    banned: dict[Key, list[Array]] = {}
    for key, reverse in types:
        sources, destinations = ends[::-1] if reverse else ends
        columns = with_owners(destinations, links) if disjoint else destinations
        banned.setdefault(key, []).append(np.stack([np.zeros(len(links), np.int64), sources, columns], 1))
    return {key: torch.from_numpy(np.concatenate(rows)) for key, rows in banned.items()}
