"""Choosing fixed sizes: from a sample of batches, or from the fanouts."""

from __future__ import annotations

import collections
import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.core.errors import BadValueError
from gbpipes.core.types import TypeName, column_types, ends_of, from_typed, to_typed
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.padding.fields import (
    extras_of,
    follows_positives,
    is_node_batch,
    measure,
    multiple_of_seeds,
    own_fields_of,
    possible_axes,
    role_of,
)
from gbpipes.padding.sizes import Axes, Counts, FixedSizes

SIGMAS = 6
_ENOUGH_BATCHES = 8  # for a standard deviation to mean something


def safe_size(counts: Sequence[int]) -> int:
    """A size that a count like these passes very rarely."""
    spread = statistics.stdev(counts) if len(counts) > 1 else 0
    return max(math.ceil(statistics.fmean(counts) + SIGMAS * spread), *counts)


class SizeEstimator:
    """What calibration learns from batches, without keeping them."""

    def __init__(self) -> None:
        self.samples: list[tuple[int, Axes]] = []
        """Each batch's number of items, and its counts."""
        self._seeds: Counts = {}
        self._ends: dict[TypeName, Counts] = {}  # by seed type: how many IDs of each node type a row brings
        self._of_nodes = True
        self._axes: dict[str, list[str]] = {}
        self._shapes: dict[str, set[Any]] = {}
        self._of_positives: dict[str, bool] = {"timestamp": True}
        self._blanks: dict[str, dict[str, list[Any]]] = {}

    def add(self, batch: MiniBatch, items: Counts | None, batch_size: int | None) -> None:
        """Note a batch that the source made of ``items``, out of at most ``batch_size``, if it can tell."""
        used = measure(batch)
        total = sum(used["seeds"].values())
        self.samples.append((total if items is None else sum(items.values()), used))
        self._of_nodes = is_node_batch(batch)
        for key, rows in used["seeds"].items():
            known = items is not None and batch_size is not None and items.get(key)
            slots = math.ceil(rows / items[key]) * batch_size if known else total  # type: ignore[index, operator]
            self._seeds[key] = max(self._seeds.get(key, 0), slots)
            if rows:
                self._ends[key] = _ends_in_a_row(batch, key, rows)
        extras = list(extras_of(batch, used))
        for extra in extras:
            axes = possible_axes(batch, extra, used) + multiple_of_seeds(extra, used)
            if total:
                self._axes[extra.name] = [axis for axis in self._axes.get(extra.name, axes) if axis in axes]
            so_far = self._of_positives.get(extra.name, role_of(batch, extra) == "given")
            self._of_positives[extra.name] = so_far and (extra.name == "timestamp" or follows_positives(batch, extra))
            self._shapes.setdefault(extra.name, set()).add(tuple((k, v.shape) for k, v in extra.values.items()))
        for field in own_fields_of(batch) + extras:
            for key, value in field.values.items() if field.axis == "seeds" or field.is_extra else ():
                if key is not None and value is not None:
                    tensor = value[0] if isinstance(value, (tuple, list)) else value
                    blank = [str(tensor.dtype).removeprefix("torch."), *tensor.shape[1:]]
                    self._blanks.setdefault(field.name, {})[key] = blank

    def likely_sizes(self) -> FixedSizes:
        """Sizes that a full batch of any mix of types seen overflows very rarely."""
        full = max(count for count, _ in self.samples)
        mixes = collections.Counter(frozenset(used["seeds"]) for count, used in self.samples if count == full)
        # Where batches seldom have the same seed types, no mix has a spread of its own, so all count as one too.
        pooled = 4 * sum(n for n in mixes.values() if n < _ENOUGH_BATCHES) > mixes.total()
        groups: dict[tuple[str, TypeName], dict[Any, list[int]]] = {}
        for count, used in self.samples:
            for axis, counts in used.items():
                for key, n in counts.items():
                    for mix in [frozenset(used["seeds"]), *[None] * pooled]:
                        groups.setdefault((axis, key), {}).setdefault((mix, count == full), []).append(n)
        needed: Axes = {}
        for (axis, key), by_mix in groups.items():
            most = max(safe_size(counts) if is_full else max(counts) for (_, is_full), counts in by_mix.items())
            needed.setdefault(axis, {})[key] = most
        return self._sizes(needed)

    def worst_case_sizes(
        self, graph: FusedCSCSamplingGraph, fanouts: Sequence[Sequence[int]], replace: bool, merges: bool
    ) -> FixedSizes:
        """Sizes that no batch of a neighbour sampler can overflow. ``merges`` says that it removes duplicates."""
        schema, degrees = graph._schema, graph.csc_indptr.diff()
        most_edges = graph.num_edges if schema.typed else {None: graph.num_edges}
        nodes = {
            name: sum(rows * self._ends.get(key, {}).get(name, 0) for key, rows in self._seeds.items())
            for name in schema.nodes
        }
        repeats = dict(nodes)  # seeds may repeat, and each copy is a column in every layer
        needed: Axes = {f"nodes:{len(fanouts)}": nodes}
        for i, layer in reversed(list(enumerate(fanouts))):
            edges, rows = {}, dict(nodes)
            for name, edge_type in schema.edges.items():
                first, size = schema.nodes[edge_type.destination]
                degree = min(int(degrees[first : first + size].max()), most_edges[name]) if size else 0
                fanout = layer[edge_type.id if len(layer) > 1 else 0]
                repeated = replace and fanout > 0 and degree > 0
                each = degree if fanout < 0 else fanout if repeated else min(fanout, degree)
                edges[name] = nodes[edge_type.destination] * each
                if merges and not repeated:
                    edges[name] = min(edges[name], most_edges[name] + repeats[edge_type.destination] * each)
                rows[edge_type.source] += edges[name]
            nodes = {name: min(n, schema.nodes[name].size + repeats[name]) if merges else n for name, n in rows.items()}
            needed[f"edges:{i}"], needed[f"nodes:{i}"] = edges, nodes
        return self._sizes(needed)

    def _sizes(self, needed: Axes) -> FixedSizes:
        """Add padding nodes and round up. Several padding nodes keep the padding edges off one hot row."""
        depth = max(sum(axis.startswith("nodes") for axis in needed) - 1, 0)
        nodes: list[Counts] = []
        inner = self._seeds if self._of_nodes else {}
        # A user's sampler may leave out the types that a layer lacks.
        types, edge_types = (
            [key for axis, counts in needed.items() if axis.startswith(kind) for key in counts]
            for kind in ("nodes", "edges")
        )
        types += [end for key in edge_types for end in ends_of(key)]
        for i in range(depth, -1, -1) if "nodes:0" in needed else ():
            real = {key: max(needed[f"nodes:{i}"].get(key, 0), inner.get(key, 0)) for key in types}
            nodes.insert(0, {key: _round_up(count + 1 + min(count // 32, 63)) for key, count in real.items()})
            inner = real
        edges = [{key: _round_up(needed.get(f"edges:{i}", {}).get(key, 0)) for key in edge_types} for i in range(depth)]
        sizes = FixedSizes([*map(from_typed, nodes)], [*map(from_typed, edges)], from_typed(self._seeds))
        extras = {name: self._axis_of(name) for name in sorted(self._axes)}
        blanks = {name: rows for name, rows in self._blanks.items() if extras.get(name) != "constant"}
        return dataclasses.replace(sizes, extras=extras, blanks=blanks)

    def _axis_of(self, name: str) -> str:
        axes = self._axes[name]
        if axes and ("*" not in axes[0] or self._of_positives[name]):
            return axes[0]
        if len(self._shapes[name]) == 1:
            return "constant"
        if not axes:
            raise BadValueError(
                f"The attribute {name} changes shape from batch to batch, but does not have a row for each seed, node "
                "or edge, so it cannot be padded. Remove it before pad_to_fixed_size, or add it afterwards."
            )
        return axes[0]


def _ends_in_a_row(batch: MiniBatch, key: TypeName, rows: int) -> Counts:
    seeds: torch.Tensor = to_typed(batch.seeds)[key]  # in the old dialect this has the negatives as further rows
    ends = [key] if seeds.ndim == 1 else column_types(key, seeds.shape[1])
    return {name: ends.count(name) * seeds.shape[0] // rows for name in ends}


def _round_up(size: int) -> int:
    """To a multiple of 8, which GPUs' matrix units prefer."""
    return max(-(-size // 8) * 8, 8)
