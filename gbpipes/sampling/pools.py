"""The candidate nodes for negatives, and their sampling weights."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.types import TypeName, as_tensor, ends_of, of_type
from gbpipes.kernels.cpu.jit import Array
from gbpipes.sampling.negatives import SOURCE, Pool
from gbpipes.sampling.past import TimedEdges, TimeNames, node_times
from gbpipes.sampling.reverse import degrees, on_host


class Pools:
    """The pools of one stage, each built when it is first needed. The arguments are `UniformNegativeSampler`'s."""

    def __init__(self, csc: Csc, weights: Any, power: float, times: TimeNames, past_only: bool) -> None:
        if isinstance(power, bool) or not isinstance(power, numbers.Real) or not math.isfinite(power):
            raise BadTypeError(f"power must be a finite number, but is {describe(power)}.")
        if weights is None and power != 1:
            raise BadValueError(f"power={power} has no effect without weights. Pass weights='degree' too.")
        if isinstance(weights, str) and weights != "degree":
            raise BadValueError(f"weights must be 'degree' or a weight for each node, but is {weights!r}.")
        if past_only and isinstance(weights, str) and power < 0:
            raise BadValueError(f"power must not be negative for degrees that grow over time, but is {power}.")
        self.csc: Csc = csc
        self.times: TimeNames = times
        self.past_only: bool = past_only
        self.power: float = float(power)
        self.by_degree: bool = isinstance(weights, str)
        given = (
            {} if weights is None or self.by_degree else weights if isinstance(weights, Mapping) else {None: weights}
        )
        self.given: dict[TypeName, Any] = {
            name: self._scaled(self._checked(name, values)) for name, values in given.items()
        }
        self.weighted: bool = weights is not None
        self._built: dict[Any, Any] = {}

    def whole(self, edge_type: TypeName, end: int) -> Pool:
        """The pool of all nodes of the type at one end of this edge type."""
        node_type = ends_of(edge_type)[end]
        key = "pool", (edge_type, end) if self.by_degree else node_type
        if key not in self._built:
            self._built[key] = self._past_edges(edge_type, end) or self._nodes(edge_type, end)
        return self._built[key]

    def _nodes(self, edge_type: TypeName, end: int) -> Pool:
        node_type = ends_of(edge_type)[end]
        size, weights = self.csc.schema.nodes[node_type].size, self._weights(edge_type, end)
        times = None if self.times.nodes is None else node_times(on_host(self.csc), self.times.nodes, node_type)
        if times is None:
            return Pool(size, None, weights)
        order = np.argsort(times, kind="stable")
        return Pool(size, order, None if weights is None else weights[order], _widened(times[order]))

    def _past_edges(self, edge_type: TypeName, end: int) -> Pool | None:
        """For degrees at a link's time: a place for each edge in time order, weighted by what it adds."""
        if not (self.by_degree and self.past_only):
            return None
        edges = TimedEdges(on_host(self.csc), edge_type, self.times)
        destinations, sources, times = edges.timed_partners(np.arange(edges.nodes[1].size), SOURCE)
        if times is None:
            return None
        order = np.argsort(times, kind="stable")
        nodes, weights = (sources if end == SOURCE else destinations)[order], None
        if self.power != 1 and len(nodes):
            by_node, counts = np.argsort(nodes, kind="stable"), np.bincount(nodes)
            earlier = np.arange(len(nodes)) - np.repeat(np.cumsum(counts) - counts, counts)
            weights = np.empty(len(nodes))
            weights[by_node] = np.diff(self._scaled(np.arange(counts.max() + 1)))[earlier]
        return Pool(len(nodes), nodes, weights, _widened(times[order]), edges.nodes[end].size)

    def among(self, edge_type: TypeName, end: int, nodes: Array) -> Pool:
        """`whole`, cut down to the ascending ``nodes``."""
        weights = self._weights(edge_type, end)
        return Pool(len(nodes), nodes, None if weights is None else weights[nodes])

    def _weights(self, edge_type: TypeName, end: int) -> Array | None:
        if self.by_degree:
            if (edge_type, end) not in self._built:
                self.csc.schema.edge_type(edge_type)
                self._built[edge_type, end] = self._scaled(degrees(on_host(self.csc), edge_type, end == SOURCE))
            return self._built[edge_type, end]
        node_type = ends_of(edge_type)[end]
        if self.weighted and node_type not in self.given:
            raise BadValueError(f"weights needs an entry for {node_type!r} nodes, but has only {list(self.given)}.")
        return self.given.get(node_type)

    def _checked(self, node_type: TypeName, values: Any) -> Array:
        size, what = self.csc.schema.node_range(node_type).size, f"weights{of_type(node_type)}"
        tensor = as_tensor(what, values)
        if tensor.shape not in ((size,), (size, 1)) or tensor.is_complex():
            raise BadValueError(f"{what} must have a real number for each of {size} nodes, but is {describe(tensor)}.")
        weights = tensor.detach().cpu().reshape(-1).double().numpy()
        bad = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
        if len(bad):
            raise BadValueError(
                f"{what} must be finite and not negative, but node {bad[0]} has {weights[bad[0]]}. "
                "Use 0 for a node that must not be drawn."
            )
        return weights

    def _scaled(self, weights: Array) -> Array:
        """``weights ** power``, where 0 stays 0, scaled to at most 1 so that no sum overflows."""
        scaled, positive = np.zeros(len(weights)), weights > 0
        if positive.any():
            kept = weights[positive]
            scaled[positive] = (kept / (kept.max() if self.power >= 0 else kept.min())) ** self.power
        return scaled


def _widened(times: Array) -> Array:
    """In the dtype of limits, or every search would convert them."""
    return times.astype(np.float64 if times.dtype.kind == "f" else np.int64, copy=False)


def seed_rows(ids: list[Array], rows: list[Array]) -> tuple[Array, Array]:
    """A batch's distinct seed nodes of one type, as ascending graph IDs, and their compacted IDs.

    Sorting makes the draws independent of the order in which the batch lists its types.
    """
    nodes = np.concatenate(ids)
    order = np.argsort(nodes)
    nodes = nodes[order]
    distinct = np.ones(len(nodes), np.bool_)
    distinct[1:] = nodes[1:] != nodes[:-1]
    return nodes[distinct], np.concatenate(rows)[order[distinct]]


def host_ids(ids: torch.Tensor) -> Array:
    """``ids`` as a contiguous int64 array."""
    return np.ascontiguousarray(ids.cpu().numpy(), np.int64)
