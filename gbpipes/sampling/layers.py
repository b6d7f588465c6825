"""The hop loop: sampling layer after layer, from the seeds outward."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from gbpipes.core.axes import unplaced
from gbpipes.core.csc import Csc
from gbpipes.core.errors import gb_warning
from gbpipes.core.options import only
from gbpipes.core.sample import INPUT_NODES, LAYERS, SEEDS, TIMESTAMP, Attribute, Edges, Fill, Layer, Path, Sample
from gbpipes.core.types import ORIGINAL_EDGE_ID, Tensors, TypeName, ends_of
from gbpipes.kernels import backend
from gbpipes.kernels.bounds import NO_LIMIT, Bounds, current_check, fault_word, shortened
from gbpipes.kernels.cpu.gather import take_rows
from gbpipes.kernels.cpu.hops import sample_hops
from gbpipes.kernels.cpu.paging import reads_cold_files
from gbpipes.kernels.rules import ALL_EDGES, DrawOptions, Filters
from gbpipes.sampling.carried import NOTHING_CARRIED, Carried, Carrier
from gbpipes.sampling.hop import (
    Eligibility,
    Fanouts,
    Hop,
    attribute_filters,
    edge_ids_at,
    with_every_type,
)
from gbpipes.sampling.induced import induced_layers
from gbpipes.sampling.methods import InEdges, Labor, Method, Uniform
from gbpipes.sampling.relabel import relabel, relabel_per_seed
from gbpipes.sampling.reverse import reversed_pairs
from gbpipes.sampling.seed_edges import ExclusionOptions, banned_edges, seed_edges
from gbpipes.sampling.seeds import SeedNodes
from gbpipes.sampling.times import Limits, Times, checked_times, clock_of

_UNIFORM, _LABOR = Uniform(), Labor()
_MOST_ROOM = 1 << 23  # edges that a hop on a GPU allocates before it knows how many it picks


@dataclasses.dataclass(frozen=True)
class SamplingOptions:
    """The options of the hop loop. `NeighborSampler` and `TemporalNeighborSampler` explain the options."""

    fanouts: tuple[Fanouts, ...] = ()
    """Outermost first."""
    method: Method = _UNIFORM
    weights: str | None = None
    node_times: str | None = None
    edge_times: str | None = None
    """These three name attributes of the graph."""
    window: float | None = None
    """In the unit of the graph's times."""
    inclusive: bool = False
    carried: Carried = NOTHING_CARRIED
    deduplicate: bool = True
    disjoint: bool = False
    share_sources: bool = False
    one_time: bool = False
    """All seeds have the same time, which is given once, and so they can share nodes."""
    induced: bool = False
    outward: bool = False
    """The graph is the reversed copy of the user's."""
    exclusion: ExclusionOptions | None = None
    edge_types: Collection[TypeName] = ()
    """The edge types of the user's graph, before any reversal. Only ``exclusion`` needs them."""
    keep_edge_ids: bool = False
    """Give layers edge IDs whatever the dialect."""
    ids_are_positions: bool = False
    """The edge IDs of the reversed graph are positions in the user's."""
    seed_types_only: bool = False
    """Leave the node types that have no seed out of the last layer's columns."""
    new_nodes_only: bool = False
    """Expand each node once, as PyG does: a layer's columns are only the rows that the layer after it added."""

    @functools.cached_property
    def per_seed(self) -> bool:
        """Whether each seed or link gets a subgraph of its own."""
        return self.disjoint or (not self.one_time and (self.node_times is not None or self.edge_times is not None))

    @property
    def read_at_edges(self) -> tuple[str, ...]:
        """The edge attributes whose rows a batch needs at its edges."""
        times = (self.edge_times,) if self.carried.ages and self.edge_times is not None else ()
        return *self.carried.edge_attributes, *times

    @functools.cached_property
    def fits_one_call(self) -> bool:
        """Whether `sample_hops`, which runs all hops in one kernel, gives these layers."""
        suits = bool(self.fanouts) and self.method in (_UNIFORM, _LABOR)
        return suits and only(self, "fanouts", "method", "keep_edge_ids", "new_nodes_only")

    @functools.cached_property
    def runs_under_bounds(self) -> bool:
        """Whether a GPU can sample without reporting sizes to the host."""
        known = only(self, "fanouts", "method", "weights", "keep_edge_ids")
        return known and bool(self.fanouts) and self.method.runs_under_bounds


def sample_layers(sample: Sample, seeds: SeedNodes, csc: Csc, options: SamplingOptions, draw: DrawOptions) -> Sample:
    """``sample`` with new layers around ``seeds``, and without whatever followed its old ones."""
    if options.fits_one_call and (done := sample_in_one_call([sample], [seeds], csc, options, [draw])):
        return done[0]
    hops = (_GpuHopLoop if current_check.get() else _HopLoop)(sample, seeds, csc, options)
    for hop, fanouts in enumerate(reversed(options.fanouts)):
        hops.expand(options.method, fanouts, draw, hop)
    layers, positions = hops.layers[::-1], hops.positions[::-1]
    if options.induced:
        nodes, owners = hops.frontier, hops.owners
        hops.expand(InEdges(), (-1,), ALL_EDGES, 0)
        layers = induced_layers(hops.layers[-1], layers[-1].columns or {}, len(layers))
        if positions:
            by_position = hops.layers[-1]._replace(edge_ids=hops.positions[-1])
            positions = [
                own.edge_ids or {} for own in induced_layers(by_position, layers[-1].columns or {}, len(layers))
            ]
        hops.frontier, hops.owners = nodes, owners
    if any(options.carried):
        carrier = Carrier(csc, options.carried, options.node_times, options.edge_times, hops.time_owners(), hops.times)
        hops.attributes |= carrier.attributes(hops.frontier, layers, positions)
    if options.seed_types_only:
        columns = {key: ids for key, ids in (layers[-1].columns or {}).items() if key is None or len(ids)}
        layers[-1] = layers[-1]._replace(columns=columns)
    sample = with_layers(sample, seeds, tuple(layers), hops.frontier, options.per_seed, hops.attributes)
    if options.disjoint and hops.owners is not None:
        return with_attribute(sample, "owners", Attribute(hops.owners, INPUT_NODES, Fill.NO_OWNER))
    return sample


def with_layers(
    sample: Sample,
    seeds: SeedNodes,
    layers: tuple[Layer, ...],
    input_nodes: Tensors,
    per_seed: bool,
    attributes: dict[Path, Attribute],
) -> Sample:
    """``sample`` with new layers and their ``attributes``, and without whatever followed its old nodes and edges.

    Its other attributes of unknown axis are older than the new layers, and so are placed with the seeds.
    """
    stale, feature_fields, kept = set(), sample.feature_fields, {}
    if sample.layers is not None or sample.input_nodes is not None:
        stale = {path[0] for path, attribute in sample.attributes.items() if attribute.axis not in (None, SEEDS)}
        stale |= {LAYERS, *(path[0] for path, _, axes in unplaced(sample) if axes[0] != SEEDS)}
        feature_fields = ()
    for path, attribute in sample.attributes.items():
        if path[0] not in stale:
            kept[path] = attribute._replace(axis=SEEDS) if attribute.axis is None else attribute
    new = seeds.compacted, layers, input_nodes, per_seed, feature_fields
    return Sample(sample.seeds, kept | attributes, sample.dialect, *new, sample.masks, None, sample.origin)


def with_attribute(sample: Sample, name: str, attribute: Attribute) -> Sample:
    """``sample`` with an attribute that a sampler has made. Replacing a user's of that name is warned of."""
    if any(path[0] == name and held.fill != attribute.fill for path, held in sample.attributes.items()):
        gb_warning(f"The batch's own attribute {name!r} is replaced by the sampler's. Give it another name.")
    others = {path: held for path, held in sample.attributes.items() if path[0] != name}
    return sample._replace(attributes=others | {(name,): attribute})


def sample_in_one_call(
    samples: list[Sample], seeds: list[SeedNodes], csc: Csc, options: SamplingOptions, draws: list[DrawOptions]
) -> list[Sample]:
    """`sample_layers` for batches of one dialect, with one kernel call for all.

    The result is empty unless they are untyped, on the CPU, in memory, valid, not huge, and of one size.
    """
    first, dialect, new_only = seeds[0].nodes.get(None), samples[0].dialect, options.new_nodes_only
    if first is None or not first.is_cpu or not csc.is_whole or reads_cold_files.get():
        return []
    starts, count = [own.nodes[None] for own in seeds], first.shape[0]
    if len(starts) > 1 and any(nodes.shape[0] != count for nodes in starts):
        return []
    table = csc.attribute("edge", ORIGINAL_EDGE_ID) if csc.has_edge_ids else None
    has_ids = table is not None or dialect.positions_as_ids or options.keep_edge_ids
    are_positions = has_ids and table is None and csc.parts.edge_order_lost
    sampled = sample_hops(csc.indptr, csc.indices, starts, options.fanouts, draws, dialect.last_copy, new_only)
    done = []
    for sample, own, hops in zip(samples, seeds, sampled or ()):
        layers: tuple[Layer, ...] = ()
        columns, known = own.nodes, count
        for indptr, positions, nodes, indices in hops:
            rows: Tensors = {None: nodes}
            ids: Any = {None: positions if table is None else take_rows(table, positions)} if has_ids else None
            layers, columns = (Layer({None: Edges(indptr, indices)}, ids, rows, columns, are_positions), *layers), rows
            if new_only:
                columns, known = {None: nodes[known:]}, nodes.shape[0]
        done.append(with_layers(sample, own, layers, rows, False, {}))
    return done


class _HopLoop:
    """The state between the hops of one batch.

    Attributes:
        frontier: The nodes so far, as graph IDs for every node type. The next hop expands all, or the new ones.
        owners: For each of those, the number of the seed or link in whose subgraph it is, if each has its own.
        layers: Innermost first.
        positions: For each of those layers, where its edges are in the graph, if attributes are carried.
        times, limits: By owner, in the graph's unit.
    """

    def __init__(self, sample: Sample, seeds: SeedNodes, csc: Csc, options: SamplingOptions) -> None:
        self.csc, self.options, self.last_copy = csc, options, sample.dialect.last_copy
        self.frontier = seeds.nodes if None in seeds.nodes else with_every_type(csc, seeds.nodes, csc.indices.dtype)
        self.owners = with_every_type(csc, seeds.owners or {}, torch.int64) if options.per_seed else None
        self.expanded: dict[TypeName, int] = {}  # how many of the frontier's nodes the next hop passes over
        self.layers: list[Layer] = []
        self.attributes: dict[Path, Attribute] = {}
        self.has_ids = sample.dialect.positions_as_ids or options.keep_edge_ids or csc.has_edge_ids
        self.ids_are_positions = self.has_ids and (options.ids_are_positions or csc.ids_are_positions)
        self.filters = attribute_filters(csc, options.weights, options.node_times, options.edge_times)
        self.positions: list[Tensors] = []
        self.limits: Limits | None = None
        self.times: torch.Tensor | None = None
        if seeds.times is not None and (options.node_times is not None or options.edge_times is not None):
            self._set_times(sample, seeds.times)
        if options.exclusion is not None:
            links = seed_edges(sample, options.exclusion, options.edge_types, options.per_seed)
            banned = banned_edges(csc, reversed_pairs(links) if options.outward else links)
            self.filters = (self.filters or Filters())._replace(banned=banned)

    def _set_times(self, sample: Sample, times: Times) -> None:
        """Dates, which no tensor can hold, leave the sampler as numbers in the graph's unit."""
        options, device = self.options, next(iter(self.frontier.values())).device
        clock, times = (
            clock_of(self.csc, options.node_times, options.edge_times),
            times._replace(values=times.values.to(device)),
        )
        self.limits, self.times = (
            clock.limits(times, options.window, options.inclusive),
            clock.numbers(times, options.inclusive),
        )
        if times.unit is not None and TIMESTAMP in sample.attributes:
            given = sample.attributes[TIMESTAMP]
            dates = {key: checked_times("timestamp", own) for key, own in given.values.items()}
            numbers = {key: clock.numbers(own, options.inclusive).to(device) for key, own in dates.items()}
            self.attributes[TIMESTAMP] = given._replace(values=numbers)

    def expand(self, method: Method, fanouts: Fanouts, draw: DrawOptions, hop: int) -> None:
        """Add a layer whose columns are the frontier, and make its rows the next frontier."""
        columns, owners = self._unexpanded(self.frontier), self.owners and self._unexpanded(self.owners)
        picked = method.pick(self.csc, columns, fanouts, draw, hop, self._eligibility(method, owners))
        if self.options.new_nodes_only:
            self.expanded = {name: nodes.shape[0] for name, nodes in self.frontier.items()}
        edges = self._relabel(picked, owners or {})
        ids = None
        if self.has_ids and not method.by_walks:
            ids = picked.edge_ids or edge_ids_at(self.csc, {name: own.positions for name, own in picked.edges.items()})
        if any(self.options.carried):
            self.positions.append({name: own.positions for name, own in picked.edges.items()})
        flags = ids is not None and self.ids_are_positions, self.options.outward and not method.by_walks
        self.layers.append(Layer(edges, ids, self.frontier, columns, *flags, method.by_walks))
        layer = len(self.options.fanouts) - 1 - hop
        for name, values in picked.attributes.items():
            self.attributes[LAYERS, layer, name] = Attribute(values, f"edges:{layer}")

    def time_owners(self) -> Tensors | None:
        """For each node of the frontier, the row of ``times`` that it goes by."""
        if not self.options.one_time:
            return self.owners
        return {name: torch.zeros_like(nodes, dtype=torch.int64) for name, nodes in self.frontier.items()}

    def _unexpanded(self, values: Tensors) -> Tensors:
        return {name: values[name][first:] for name, first in self.expanded.items()} if self.expanded else values

    def _eligibility(self, method: Method, owners: Tensors | None) -> Eligibility | None:
        """The conditions on the frontier's in-edges. In temporal sampling a node has the time of its seed."""
        if self.filters is None:
            return Eligibility(Filters(), owners=owners) if method.reads_owners else None
        by_type = self._unexpanded(self.time_owners() or {}) if self.limits else {}
        before, after = (
            None if limit is None else {name: backend(own).take_rows(limit, own) for name, own in by_type.items()}
            for limit in self.limits or (None, None)
        )
        return Eligibility(self.filters, before, after, owners)

    def _relabel(self, picked: Hop, column_owners: Tensors) -> dict[TypeName, Edges]:
        """Add the picked sources to the frontier, and return the edges with their sources as positions in it."""
        by_source: dict[TypeName, list[tuple[TypeName, TypeName]]] = {name: [] for name in self.frontier}
        for name in picked.edges:
            source, destination = ends_of(name)
            by_source[source].append((name, destination))
        rows, row_owners, indices, deduplicate = {}, {}, {}, self.options.deduplicate
        for node_type, nodes in self.frontier.items():
            sources = [picked.edges[name].sources for name, _ in by_source[node_type]]
            places: Sequence[torch.Tensor]
            if self.options.new_nodes_only and not any(ids.shape[0] for ids in sources):
                rows[node_type], places = nodes, sources
                row_owners[node_type] = (self.owners or self.frontier)[node_type]
            elif self.owners is None:
                bound = self.csc.schema.nodes[node_type].size
                rows[node_type], places = relabel(nodes, sources, deduplicate, bound, self.last_copy)
            else:
                inherited = [
                    backend(ids).repeat_by_column(picked.edges[name].indptr, column_owners[destination], ids.shape[0])
                    for (name, destination), ids in zip(by_source[node_type], sources)
                ]
                rows[node_type], row_owners[node_type], places = relabel_per_seed(
                    nodes, self.owners[node_type], sources, inherited, deduplicate
                )
            for (name, _), found in zip(by_source[node_type], places):
                indices[name] = found
        self.frontier, self.owners = rows, None if self.owners is None else row_owners
        return {name: Edges(own.indptr, indices[name]) for name, own in picked.edges.items()}


class _GpuHopLoop(_HopLoop):
    """Within `checked_late`, gives a hop room for all that it could pick, and then reads its sizes in one transfer."""

    def expand(self, method: Method, fanouts: Fanouts, draw: DrawOptions, hop: int) -> None:
        room = max(fanouts) * sum(len(self.frontier[own.destination]) for own in self.csc.schema.edges.values())
        if not self.options.runs_under_bounds or min(fanouts) < 0 or room > _MOST_ROOM:
            super().expand(method, fanouts, draw, hop)
            return
        bounds = Bounds(NO_LIMIT, NO_LIMIT, fault_word(next(iter(self.frontier.values())).device))
        with bounds.in_force():
            super().expand(method, fanouts, draw, hop)
        layer = self.layers.pop()
        rows, edges = bounds.read(self.frontier, {name: own.indptr for name, own in layer.edges.items()})
        self.frontier = {name: shortened(nodes, rows[name]) for name, nodes in self.frontier.items()}
        real = {name: Edges(own.indptr, shortened(own.indices, edges[name])) for name, own in layer.edges.items()}
        ids = layer.edge_ids and {name: shortened(own, edges[name]) for name, own in layer.edge_ids.items()}
        self.layers.append(layer._replace(edges=real, edge_ids=ids, rows=self.frontier))
