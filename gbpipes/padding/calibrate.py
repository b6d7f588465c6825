"""Choosing fixed sizes: from some batches of a pipe, or from bounds that no batch can pass."""

from __future__ import annotations

import collections
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from gbpipes.core.axes import extras_of, follows_positives, name_of, possible_axes
from gbpipes.core.errors import BadValueError
from gbpipes.core.sample import INDEXES, LABELS, SEEDS, TIMESTAMP, Attribute, Axes, Counts, Dialect, Path, Sample, Seeds
from gbpipes.core.schema import EdgeType, Schema
from gbpipes.core.types import TypeName, column_types, ends_of, from_typed, type_name
from gbpipes.padding.measure import check_dense, measure
from gbpipes.padding.sizes import FixedSizes

SIGMAS = 6
_ENOUGH_BATCHES = 8  # for a standard deviation to mean something

HopBounds = Mapping[EdgeType, tuple[int, int | None]]
"""For each edge type of a layer, the most edges into one column, and into all distinct ones if that is limited."""


def safe_size(counts: Sequence[int]) -> int:
    """The mean of ``counts`` plus `SIGMAS` standard deviations, and at least their maximum."""
    spread = statistics.stdev(counts) if len(counts) > 1 else 0
    return max(math.ceil(statistics.fmean(counts) + SIGMAS * spread), *counts)


@dataclasses.dataclass
class _Extra:
    """What has been seen of one extra attribute."""

    of_positives: bool
    """Whether it has always had a row for each positive link."""
    axes: list[str] | None = None
    """The axes whose length it has had in every batch, likeliest first."""
    shapes: set[Any] = dataclasses.field(default_factory=set)

    def axis(self, name: str) -> str:
        """Its entry in `FixedSizes.extras`."""
        if self.axes and ("*" not in self.axes[0] or self.of_positives):
            return self.axes[0]
        if len(self.shapes) == 1:
            return "constant"
        if not self.axes:
            raise BadValueError(
                f"The attribute {name} changes shape from batch to batch, but does not have a row for each seed, node "
                "or edge, so it cannot be padded. Remove it before pad_to_fixed_size, or add it afterwards."
            )
        return self.axes[0]


class SizeEstimator:
    """Collects the lengths of a pipe's batches, without keeping the batches, and proposes `FixedSizes`."""

    def __init__(self) -> None:
        self.lengths: list[tuple[int, Axes]] = []
        """Each batch's number of items, and the lengths of its axes."""
        self._seeds: Counts = {}
        self._ends: dict[TypeName, Counts] = {}  # by seed type: how many IDs of each node type a row brings
        self._node_seeds = True
        self._extras: dict[str, _Extra] = {}
        self._blanks: dict[str, dict[str, list[Any]]] = {}

    def add(self, sample: Sample, items: Counts | None, batch_size: int | None) -> None:
        """Note a batch that the source made of ``items``, out of at most ``batch_size``, if it can tell."""
        lengths = measure(sample)
        total = sum(lengths[SEEDS].values())
        self.lengths.append((total if items is None else sum(items.values()), lengths))
        self._node_seeds = sample.has_node_seeds
        for key, rows in lengths[SEEDS].items():
            known = items is not None and batch_size is not None and items.get(key)
            slots = math.ceil(rows / items[key]) * batch_size if known else total  # type: ignore[index, operator]
            self._seeds[key] = max(self._seeds.get(key, 0), slots)
            if rows:
                ids = sample.seeds.ids[key]
                ends = [key] if ids.ndim == 1 else column_types(type_name(key), ids.shape[1])
                self._ends[key] = {name: ends.count(name) * (1 + sample.ratio(key)) for name in ends}
        self._note_seeds(sample.dialect, sample.dialect.fields, sample.seeds)
        for path in (LABELS, INDEXES):
            self._note_rows(name_of(path), sample.attributes[path].values if path in sample.attributes else {})
        self._note_seeds(sample.dialect, sample.dialect.compacted_fields, sample.compacted)
        for path, attribute in extras_of(sample):
            self._note_rows(name_of(path), attribute.values)
            self._note_extra(sample, path, attribute, lengths)

    def likely_sizes(self) -> FixedSizes:
        """Sizes that a full batch of any mix of seed types seen overflows very rarely."""
        full = max(count for count, _ in self.lengths)
        mixes = collections.Counter(frozenset(own[SEEDS]) for count, own in self.lengths if count == full)
        # Where batches seldom have the same seed types, no mix has a spread of its own, so all count as one too.
        pooled = 4 * sum(n for n in mixes.values() if n < _ENOUGH_BATCHES) > mixes.total()
        groups: dict[tuple[str, TypeName], dict[Any, list[int]]] = {}
        for count, lengths in self.lengths:
            for axis, counts in lengths.items():
                for key, n in counts.items():
                    for mix in [frozenset(lengths[SEEDS]), *[None] * pooled]:
                        groups.setdefault((axis, key), {}).setdefault((mix, count == full), []).append(n)
        needed: Axes = {}
        for (axis, key), by_mix in groups.items():
            most = max(safe_size(counts) if is_full else max(counts) for (_, is_full), counts in by_mix.items())
            needed.setdefault(axis, {})[key] = most
        return self._sizes(needed)

    def worst_case_sizes(self, schema: Schema, layers: Sequence[HopBounds], merges: bool) -> FixedSizes:
        """Sizes that no batch can overflow, from each layer's bounds. ``merges`` says that a node has only one row."""
        nodes = {
            name: sum(rows * self._ends.get(key, {}).get(name, 0) for key, rows in self._seeds.items())
            for name in schema.nodes
        }
        repeats = dict(nodes)  # seeds may repeat, and each copy is a column in every layer
        needed: Axes = {f"nodes:{len(layers)}": nodes}
        for i, bounds in reversed(list(enumerate(layers))):
            edges, rows = {}, dict(nodes)
            for (_, name, source, destination), (each, total) in bounds.items():
                edges[name] = nodes[destination] * each
                if merges and total is not None:
                    edges[name] = min(edges[name], total + repeats[destination] * each)
                rows[source] += edges[name]
            nodes = {name: min(n, schema.nodes[name].size + repeats[name]) if merges else n for name, n in rows.items()}
            needed[f"edges:{i}"], needed[f"nodes:{i}"] = edges, nodes
        return self._sizes(needed)

    def _note_seeds(self, dialect: Dialect, names: tuple[str, ...], seeds: Seeds) -> None:
        for name, values in zip(names, seeds):
            self._note_rows(name, values, one_end=dialect.split_pairs and name == names[0])

    def _note_rows(self, name: str, values: Mapping[TypeName, Any], one_end: bool = False) -> None:
        """Keep each type's dtype and row shape, for batches that lack the type."""
        check_dense(name, values)
        for key, value in values.items():
            if key is not None and value is not None:
                shape = () if one_end else value.shape[1:]
                self._blanks.setdefault(name, {})[key] = [str(value.dtype).removeprefix("torch."), *shape]

    def _note_extra(self, sample: Sample, path: Path, attribute: Attribute, lengths: Axes) -> None:
        extra = self._extras.setdefault(name_of(path), _Extra(attribute.axis == SEEDS))
        extra.of_positives &= path == TIMESTAMP or follows_positives(sample, attribute)
        extra.shapes.add(tuple((key, value.shape) for key, value in attribute.values.items()))
        seeds, axes = lengths[SEEDS], possible_axes(path, attribute, lengths)
        ratios = {Fraction(value.shape[0], seeds[key]) for key, value in attribute.values.items() if seeds.get(key)}
        if len(ratios) == 1 and attribute.values.keys() <= seeds.keys():
            axes.append(f"seeds*{ratios.pop()}")
        if any(seeds.values()):
            extra.axes = [axis for axis in (axes if extra.axes is None else extra.axes) if axis in axes]

    def _sizes(self, needed: Axes) -> FixedSizes:
        """Add padding nodes and round up. Several padding nodes keep the padding edges off one hot row."""
        depth = max(sum(axis.startswith("nodes") for axis in needed) - 1, 0)
        nodes: list[Counts] = []
        inner = self._seeds if self._node_seeds else {}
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
        extras = {name: extra.axis(name) for name, extra in sorted(self._extras.items()) if extra.axes is not None}
        blanks = {name: rows for name, rows in self._blanks.items() if extras.get(name) != "constant"}
        return FixedSizes([*map(from_typed, nodes)], [*map(from_typed, edges)], from_typed(self._seeds), extras, blanks)


def _round_up(size: int) -> int:
    """To a multiple of 8, which GPUs' matrix units prefer."""
    return max(-(-size // 8) * 8, 8)
