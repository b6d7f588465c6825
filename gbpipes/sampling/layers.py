"""Sampling hop after hop, from the seeds outward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gbpipes.batch.subgraph import CSCFormatBase, SampledSubgraphImpl
from gbpipes.core.types import Tensors, TypeName, from_typed
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.kernels import backend
from gbpipes.kernels.cpu.hops import Hop, sample_hops
from gbpipes.kernels.rules import DrawOptions, Filters
from gbpipes.sampling.compaction import relabel, relabel_per_seed
from gbpipes.sampling.hop import (
    Eligibility,
    Fanouts,
    Picked,
    edge_ids_at,
    ids_are_positions,
    sample_hop,
    with_every_type,
)
from gbpipes.sampling.seeds import Seeds


class Layout(NamedTuple):
    """How the sampled edges become layers."""

    deduplicate: bool = True
    owned: bool = False
    """Keep the nodes of different owners apart, and track each row's owner."""
    last_copy: bool = False
    """An edge from a repeated seed points at its last copy, not its first."""
    positions_as_ids: bool = True
    """On a graph without edge IDs, give the edges' positions instead of nothing."""


class Layers(NamedTuple):
    """What `sample_layers` returns."""

    subgraphs: list[SampledSubgraphImpl]
    """Outermost first."""
    rows: Tensors
    """Of the outermost layer."""
    owners: Tensors | None


def sample_layers(
    graph: FusedCSCSamplingGraph,
    seeds: Seeds,
    fanouts: Sequence[Fanouts],
    draw: DrawOptions,
    layout: Layout,
    filters: Filters | None = None,
    window: int | None = None,
    same_stream: bool = False,
) -> Layers:
    """Sample a layer for each of ``fanouts``, the last of which applies to the seeds.

    If ``filters`` has times, each row takes its owner's time, so the layout must be ``owned``. With
    ``same_stream`` every hop draws the same variates.
    """
    columns = with_every_type(graph, seeds.nodes, graph._parts.indices.dtype)
    plain = filters is None and layout.deduplicate and not (layout.owned or draw.labor or draw.replace or same_stream)
    if plain and None in columns and columns[None].is_cpu:
        parts = graph._parts
        hops = sample_hops(parts.csc_indptr, parts.indices, columns[None], fanouts, draw.key, layout.last_copy)
        if hops is not None:
            return _from_hops(graph, columns[None], hops, layout)
    owners = with_every_type(graph, seeds.owners or {}, torch.int64) if layout.owned else None
    timed = filters is not None and (filters.edge_times is not None or filters.node_times is not None)
    subgraphs: list[SampledSubgraphImpl] = []
    for hop, hop_fanouts in enumerate(reversed(fanouts)):
        before = after = None
        if timed:
            assert filters is not None and owners is not None
            before = {name: backend(owned).take_rows(seeds.times, owned) for name, owned in owners.items()}
            after = None if window is None else {name: window_start(times, window) for name, times in before.items()}
        eligible = None if filters is None else Eligibility(filters, before, after, owners)
        hop_draw = draw if same_stream or not hop else DrawOptions(0, draw.replace, draw.key, hop, *draw[4:])
        picked = sample_hop(graph, columns, hop_fanouts, hop_draw, eligible)
        layer, columns, owners = _compact(graph, picked, columns, owners, layout)
        subgraphs.insert(0, layer)
    return Layers(subgraphs, columns, owners)


def window_start(times: torch.Tensor, window: torch.Tensor | int) -> torch.Tensor:
    """``times - window`` for a window that is not negative, stopping at the least int64."""
    start = times - window
    return start.masked_fill_(start > times, torch.iinfo(torch.int64).min)


def _compact(
    graph: FusedCSCSamplingGraph,
    picked: dict[TypeName, Picked],
    columns: Tensors,
    owners: Tensors | None,
    layout: Layout,
) -> tuple[SampledSubgraphImpl, Tensors, Tensors | None]:
    schema = graph._schema
    rows, row_owners, indices = {}, {}, {}
    for node_type, nodes in columns.items():
        edge_types = schema.edges_from[node_type]
        sources = [picked[edge_type.name].sources for edge_type in edge_types]
        if owners is None:
            bound = schema.nodes[node_type].size
            rows[node_type], places = relabel(nodes, sources, layout.deduplicate, bound, layout.last_copy)
        else:
            inherited = [
                backend(ids).repeat_by_column(
                    picked[edge_type.name].indptr, owners[edge_type.destination], ids.shape[0]
                )
                for edge_type, ids in zip(edge_types, sources)
            ]
            rows[node_type], row_owners[node_type], places = relabel_per_seed(
                nodes, owners[node_type], sources, inherited, layout.deduplicate
            )
        for edge_type, found in zip(edge_types, places):
            indices[edge_type.name] = found
    edges = {name: CSCFormatBase._of(indptr=chosen.indptr, indices=indices[name]) for name, chosen in picked.items()}
    positions = {name: chosen.positions for name, chosen in picked.items()}
    layer = _layer(graph, from_typed(edges), from_typed(columns), from_typed(rows), positions, layout)
    return layer, rows, None if owners is None else row_owners


def _from_hops(graph: FusedCSCSamplingGraph, columns: torch.Tensor, hops: list[Hop], layout: Layout) -> Layers:
    subgraphs: list[SampledSubgraphImpl] = []
    for indptr, positions, rows, indices in hops:
        edges = CSCFormatBase._of(indptr=indptr, indices=indices)
        subgraphs.insert(0, _layer(graph, edges, columns, rows, {None: positions}, layout))
        columns = rows
    return Layers(subgraphs, {None: columns}, None)


def _layer(
    graph: FusedCSCSamplingGraph, edges: Any, columns: Any, rows: Any, positions: Tensors, layout: Layout
) -> SampledSubgraphImpl:
    layer = SampledSubgraphImpl._of(sampled_csc=edges, original_column_node_ids=columns, original_row_node_ids=rows)
    if layout.positions_as_ids or graph._has_edge_ids:
        layer.original_edge_ids = from_typed(edge_ids_at(graph, positions))
        if ids_are_positions(graph):
            layer._ids_are_positions = True
    return layer
