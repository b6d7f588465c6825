"""The graph's attributes, and ages, at a batch's rows and edges."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadTypeError, check_flag, describe
from gbpipes.core.sample import INPUT_NODES, LAYERS, Attribute, Layer, Path
from gbpipes.core.types import Tensors, ends_of
from gbpipes.sampling.hop import rows_at


class Carried(NamedTuple):
    """What a sampler adds to its batches. `NeighborSampler` and `TemporalNeighborSampler` explain the options."""

    node_attributes: tuple[str, ...] = ()
    edge_attributes: tuple[str, ...] = ()
    ages: bool = False


NOTHING_CARRIED = Carried()


def checked_carried(csc: Csc, node_attributes: Any, edge_attributes: Any, ages: Any) -> Carried:
    """The arguments of these names."""
    return Carried(_names(csc, "node", node_attributes), _names(csc, "edge", edge_attributes), check_flag("ages", ages))


def _names(csc: Csc, kind: str, given: Any) -> tuple[str, ...]:
    if isinstance(given, (str, dict)) or not isinstance(given, Iterable | None):
        raise BadTypeError(f"{kind}_attributes must be a list of names, but is {describe(given)}.")
    names = () if given is None else tuple(given)
    for name in names:
        csc.attribute(kind, name)
    return names


class Carrier(NamedTuple):
    """Reads what one batch carries. A type that lacks an attribute has no entry for it."""

    csc: Csc
    carried: Carried
    node_times: str | None
    edge_times: str | None
    owners: Tensors | None
    """Of the input nodes, with which every layer's rows and columns start."""
    times: torch.Tensor | None
    """By owner, in the graph's unit."""

    def attributes(
        self, nodes: Tensors, layers: Sequence[Layer], positions: Sequence[Tensors]
    ) -> dict[Path, Attribute]:
        """For the input ``nodes``, and for each layer's edges, which are at ``positions`` in the graph."""
        found: dict[Path, Attribute] = {}
        for name in self.carried.node_attributes:
            found["node_attributes", name] = Attribute(self._at_nodes(name, nodes), INPUT_NODES)
        for i, own in enumerate(positions):
            for name in self.carried.edge_attributes:
                found[LAYERS, i, "edge_attributes", name] = Attribute(self._at_edges(name, own), f"edges:{i}")
        if self.carried.ages:
            now = {key: _take(self.times, owners) for key, owners in (self.owners or {}).items()}
            ages = {key: _ages(now[key], own) for key, own in self._at_nodes(self.node_times, nodes).items()}
            found["node_ages",] = Attribute(ages, INPUT_NODES)
            for i, (layer, own) in enumerate(zip(layers, positions)):
                found[LAYERS, i, "edge_ages"] = Attribute(self._edge_ages(layer, own, now, ages), f"edges:{i}")
        return {path: attribute for path, attribute in found.items() if attribute.values}

    def _edge_ages(self, layer: Layer, positions: Tensors, now: Tensors, node_ages: Tensors) -> Tensors:
        """An edge is in the subgraph of its source. Without a time of its own, it is as old as that."""
        ages, times = {}, self._at_edges(self.edge_times, positions)
        for key, edges in layer.edges.items():
            source = ends_of(key)[0]
            if key in times:
                ages[key] = _ages(_take(now[source], edges.indices), times[key])
            elif source in node_ages:
                ages[key] = _take(node_ages[source], edges.indices)
        return ages

    def _at_nodes(self, name: str | None, nodes: Tensors) -> Tensors:
        if name is None:
            return {}
        table, absent = self.csc.attribute("node", name), self.csc.info("node", name).absent
        return {
            key: _take(table[first : first + size], nodes[key])
            for i, (key, (first, size)) in enumerate(self.csc.schema.nodes.items())
            if i not in absent
        }

    def _at_edges(self, name: str | None, positions: Tensors) -> Tensors:
        if name is None:
            return {}
        table, absent = self.csc.sampled_attribute(name), self.csc.info("edge", name).absent
        return {key: _take(table, own) for key, own in positions.items() if self.csc.schema.edges[key].id not in absent}


def _take(table: Any, rows: torch.Tensor) -> torch.Tensor:
    return rows_at(table.detach(), rows)


def _ages(now: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
    floats = now.is_floating_point() or times.is_floating_point()
    return now.double() - times.view(-1).double() if floats else now - times.view(-1)
