"""Which links go into each part of an edge split, and which edges a graph must then lose."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadTypeError, BadValueError, UnknownNameError, describe
from gbpipes.core.schema import EdgeType
from gbpipes.core.types import ORIGINAL_EDGE_ID, TypeName, of_type, reverse_type, type_name
from gbpipes.datasets.time_splits import as_times
from gbpipes.graph.fused import FusedCSCSamplingGraph, from_parts
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.random import permutation


class Links:
    """The edges of the type that is split. An edge is named by its position in the graph's ``indices``."""

    def __init__(self, csc: Csc, relation: EdgeType, reverse_types: Any, directed: bool) -> None:
        self._csc, self._relation, self._directed = csc, relation, directed
        self._sources = csc.indices.numpy()
        self._targets = np.repeat(np.arange(csc.schema.num_nodes), np.diff(csc.indptr.numpy()))
        self._reverses = [kind for kind in _reverses(relation, csc, reverse_types) if kind != relation]
        self._attributes = csc.parts.edge_attributes or {}
        ids = self._attributes.get(ORIGINAL_EDGE_ID)
        self.ids = torch.arange(len(self._sources), dtype=csc.indptr.dtype, device="cpu") if ids is None else ids
        """Each edge's original ID, or else its position."""
        if directed and relation.source == relation.destination:
            self._refuse_mirrored()

    def _refuse_mirrored(self) -> None:
        edges = self._edges_of(self._relation)
        edges = edges[np.argsort(self.ids.numpy()[edges], kind="stable")]
        ids, sources, targets = self.ids.numpy()[edges], self._sources[edges], self._targets[edges]
        turned = (sources[1:] == targets[:-1]) & (targets[1:] == sources[:-1]) & (sources[1:] != targets[1:])
        if (turned & (ids[1:] == ids[:-1])).any():
            raise BadValueError(
                f"directed is True, but the graph holds each edge{of_type(self._relation.name)} both ways under one "
                "ID. Build it without undirected=True, or leave out directed."
            )

    def _edges_of(self, kind: EdgeType) -> Array:
        types = self._csc.parts.type_per_edge
        return np.arange(len(self._sources)) if types is None else np.flatnonzero(types.numpy() == kind.id)

    def shuffled(self, key: int) -> Array:
        """The edges in random order, so that a pair is as likely to be given in either direction."""
        edges = self._edges_of(self._relation)
        return edges[permutation(key, len(edges)).numpy()]

    def pairs_at(self, edges: Array, are_reverses: bool = False) -> Array:
        """One integer for each pair of nodes, which are numbered over all types. It is ordered only if directed."""
        ends = self._sources[edges].astype(np.uint64), self._targets[edges].astype(np.uint64)
        if not self._directed:
            ends = np.minimum(*ends), np.maximum(*ends)
        elif are_reverses:
            ends = ends[1], ends[0]
        return ends[0] * np.uint64(self._csc.schema.num_nodes) + ends[1]

    def others_than(self, pairs: Array) -> Array:
        """Which edges of the graph neither join one of ``pairs`` nor are the reverse of one."""
        kept = np.ones(len(self._sources), bool)
        for kind in (self._relation, *self._reverses):
            candidates = self._edges_of(kind)
            kept[candidates[np.isin(self.pairs_at(candidates, kind != self._relation), pairs)]] = False
        return kept

    def times(self, name: str) -> tuple[Array, Array, str | None]:
        """Every edge's time, which edges have one, and the unit of dates.

        An edge has its own attribute ``name``, or else the later of its ends', or else that of the link it reverses.
        """
        csc, found = self._csc, {}
        for kind, attributes in (("edge", self._attributes), ("node", csc.parts.node_attributes or {})):
            if name in attributes:
                found[kind] = as_times(f"The {kind} attribute {name!r}", csc.attribute(kind, name))
        if not found:
            raise UnknownNameError(
                f"time is {name!r}, but the graph's edge attributes are {list(self._attributes)}, and its node "
                f"attributes {list(csc.parts.node_attributes or ())}."
            )
        units = {kind: csc.info(kind, name).unit for kind in found}
        if len(set(units.values())) > 1:
            raise BadValueError(f"The times {name!r} of nodes and edges must have one unit, but have {units}.")
        times, timed = np.zeros(len(self._sources), np.result_type(*found.values())), np.zeros(len(self._sources), bool)
        absent = [list(csc.schema.nodes)[i] for i in csc.info("node", name).absent]
        untimed = []
        for own in csc.schema.edges.values():
            edges = self._edges_of(own)
            ends = [(own.source, self._sources), (own.destination, self._targets)] if "node" in found else []
            if "edge" in found and own.id not in csc.info("edge", name).absent:
                times[edges], timed[edges] = found["edge"][edges], True
            elif of_ends := [found["node"][nodes[edges]] for node_type, nodes in ends if node_type not in absent]:
                times[edges], timed[edges] = np.maximum(of_ends[0], of_ends[-1]), True
            else:
                untimed.append(own)
        if self._relation in untimed:
            raise BadValueError(
                f"Neither the edges{of_type(self._relation.name)} nor their ends have the attribute {name!r}. "
                "Choose another edge_type or time."
            )
        for own in self._reverses:
            if own in untimed:
                self._lend_times(self._edges_of(own), times, timed)
        return times, timed, next(iter(units.values()))

    def _lend_times(self, reverses: Array, times: Array, timed: Array) -> None:
        """Give reverses the times of their links: one for one if they match, and else each pair's latest."""
        edges, ids = self._edges_of(self._relation), self.ids.numpy()
        edges = edges[np.lexsort((ids[edges], self.pairs_at(edges)))]
        reverses = reverses[np.lexsort((ids[reverses], self.pairs_at(reverses, True)))]
        pairs, theirs = self.pairs_at(edges), self.pairs_at(reverses, True)
        if np.array_equal(pairs, theirs) and np.array_equal(ids[edges], ids[reverses]):
            times[reverses], timed[reverses] = times[edges], True
        elif len(edges):
            distinct, starts = np.unique(pairs, return_index=True)
            found = np.isin(theirs, distinct)
            latest = np.maximum.reduceat(times[edges], starts)[np.searchsorted(distinct, theirs[found])]
            times[reverses[found]], timed[reverses[found]] = latest, True

    def events(self, times: Array, key: int) -> Array:
        """The edges in time order. Unless directed, an edge and its reverse at the same time count once."""
        edges, ids = self._edges_of(self._relation), self.ids.numpy()
        if not self._directed and self._relation.source == self._relation.destination and len(edges):
            edges = self.shuffled(key)
            by_id = [ids[edges]] if self._csc.has_edge_ids else []
            edges = edges[np.lexsort((*by_id, times[edges], self.pairs_at(edges)))]
            pairs, own = self.pairs_at(edges), times[edges]
            is_first = np.append(True, (pairs[1:] != pairs[:-1]) | (own[1:] != own[:-1]))
            groups, starts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
            signs = np.sign(self._targets[edges] - self._sources[edges])
            majority = np.sign(np.add.reduceat(signs, starts))  # in a tie, the edge with the lowest ID decides
            edges = edges[signs == np.where(majority != 0, majority, signs[starts])[groups]]
        return edges[np.lexsort((ids[edges], times[edges]))]

    def seeds(self, edges: Array) -> torch.Tensor:
        """The (n, 2) sources and destinations of ``edges``, counted within their types."""
        nodes = self._csc.schema.nodes
        offsets = [nodes[self._relation.source].first, nodes[self._relation.destination].first]
        ends = np.stack([self._sources[edges], self._targets[edges]], 1) - offsets
        return torch.from_numpy(ends.astype(self._sources.dtype))

    def new_ends(self, edges: Array, seen: Sequence[Array]) -> torch.Tensor:
        """An (n, 2) mask of the ends of ``edges`` that are an end of no edge in ``seen``."""
        is_new = np.ones(self._csc.schema.num_nodes, bool)
        for own in seen:
            is_new[self._sources[own]] = is_new[self._targets[own]] = False
        return torch.from_numpy(np.stack([is_new[self._sources[edges]], is_new[self._targets[edges]]], 1))

    def graph_with(self, kept: Array) -> FusedCSCSamplingGraph:
        """The graph with all its nodes and the ``kept`` edges, which keep their attributes and original IDs."""
        parts, rows = self._csc.current_parts(), torch.from_numpy(np.flatnonzero(kept))
        attributes = {ORIGINAL_EDGE_ID: self.ids, **self._attributes}
        if self._csc.ids_are_positions:
            del attributes[ORIGINAL_EDGE_ID]  # positions, which would fetch the features of other edges
        indptr = parts.csc_indptr.numpy()
        remaining = parts._replace(
            csc_indptr=torch.from_numpy(np.concatenate([[0], np.cumsum(kept)])[indptr].astype(indptr.dtype)),
            indices=cpu.take_rows(parts.indices, rows),
            type_per_edge=None if parts.type_per_edge is None else cpu.take_rows(parts.type_per_edge, rows),
            edge_attributes={name: cpu.take_rows(values, rows) for name, values in attributes.items()},
        )
        return from_parts(remaining)


def _reverses(relation: EdgeType, csc: Csc, stated: Any) -> list[EdgeType]:
    schema = csc.schema
    opposite = [kind for kind in schema.edges_from[relation.destination] if kind.destination == relation.source]
    if stated is not None:
        one = isinstance(stated, str) or (isinstance(stated, tuple) and ":" not in str(stated[:1]))
        if not one and not (isinstance(stated, (list, tuple)) and all(isinstance(s, (str, tuple)) for s in stated)):
            raise BadTypeError(f"reverse_types must be a list of edge types, but is {describe(stated)}.")
        kinds = [schema.edge_type(type_name(name)) for name in ([stated] if one else stated)]
        for kind in kinds:
            if kind not in opposite:
                raise BadValueError(f"{kind.name!r} cannot hold reverses of {relation.name!r}: check its node types.")
        return kinds
    return [kind for kind in opposite if _are_twins(relation.name, kind.name)] or opposite


def _are_twins(name: TypeName, other: TypeName) -> bool:
    return name is not None and other is not None and (reverse_type(name) == other or reverse_type(other) == name)
