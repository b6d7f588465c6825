"""The union of one edge type's edges over the layers of a batch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gbpipes.batch.subgraph import SampledSubgraph, edge_index_of
from gbpipes.core.errors import BadValueError, describe
from gbpipes.core.types import TypeName, ends_of, is_compiling, of_type, to_typed
from gbpipes.kernels.cpu.union import merge_layers
from gbpipes.kernels.vectors import converted
from gbpipes.padding.rows import count_real, prefix_mask

_LAST = 2**63 - 1  # a sort key


class LayerEdges(NamedTuple):
    """One layer's edges of one type. The masks are ``None`` if it is not padded."""

    indptr: torch.Tensor
    indices: torch.Tensor
    ids: torch.Tensor | None
    edges_mask: torch.Tensor | None
    columns_mask: torch.Tensor | None


class Union(NamedTuple):
    """The merged edges of all layers. Each tensor has an entry for every edge of every layer, merged edges first."""

    positions: torch.Tensor
    """Each edge's position in the concatenation of the layers' edges."""
    edge_index: torch.Tensor
    mask: torch.Tensor
    """``True`` for the merged edges. Elsewhere ``positions`` and ``edge_index`` are unspecified."""


def edges_of(layer: SampledSubgraph, key: TypeName) -> LayerEdges:
    """The edges of type ``key`` in ``layer``."""
    csc, ids = to_typed(layer.sampled_csc)[key], to_typed(layer.original_edge_ids).get(key)
    if ids is not None and ids.shape != csc.indices.shape:
        raise BadValueError(
            f"A layer has {csc.indices.shape[0]} edges{of_type(key)}, but its original_edge_ids is {describe(ids)}. "
            "Give an ID for each edge, or None."
        )
    mask = to_typed(layer.edges_mask).get(key)
    return LayerEdges(csc.indptr, csc.indices, ids, mask, to_typed(layer.columns_mask).get(ends_of(key)[1]))


def union_of(layers: Sequence[LayerEdges], nodes: torch.Tensor) -> Union:
    """Merge real edges, by destination, then layer, then position. ``nodes`` has the graph ID of each source row.

    An edge, known by its column, its source's graph ID and its own ID, appears as often as in the layer that has it
    most often. Where nodes are not merged, as in temporal sampling, each layer has a row of its own for that source.
    The edge then starts at the row of the innermost layer, which is the one whose neighbourhood is deepest.
    """
    known = [layer.ids for layer in layers if layer.ids is not None]
    ids = torch.cat(known).long() if len(known) == len(layers) else None
    if is_compiling() or not layers[0].indices.is_cpu:
        return _by_sorting(layers, ids, nodes.to(layers[0].indices.device))
    indptrs = [
        layer.indptr if layer.columns_mask is None else layer.indptr[: count_real(layer.columns_mask) + 1]
        for layer in layers
    ]
    starts = [*itertools.accumulate((len(layer.indices) for layer in layers), initial=0)]
    sources = torch.cat([layer.indices for layer in layers]).long()
    positions, edge_index, count = merge_layers(indptrs, sources, starts, ids, converted(nodes, torch.int64))
    return Union(positions, edge_index, prefix_mask(count, len(sources), sources.device))


def _by_sorting(layers: Sequence[LayerEdges], ids: torch.Tensor | None, nodes: torch.Tensor) -> Union:
    """No shape here depends on a value, so a GPU is not stalled and the compiler can follow."""
    edges = torch.cat([edge_index_of(layer) for layer in layers], 1)  # type: ignore[arg-type]
    layer_of = torch.cat([torch.full_like(layer.indices, i, dtype=torch.int64) for i, layer in enumerate(layers)])
    pairs = edges[1] * 2**36 + nodes[edges[0]]
    masks = [layer.edges_mask for layer in layers if layer.edges_mask is not None]
    pairs = torch.where(torch.cat(masks), pairs, -1) if masks else pairs
    places = torch.arange(pairs.shape[0], device=pairs.device)
    tags = torch.zeros_like(pairs) if ids is None else ids
    order = places if ids is None else tags.argsort(stable=True)
    order = order[pairs[order].argsort(stable=True)]

    def starts_of_runs(*keys: torch.Tensor) -> torch.Tensor:
        ordered = torch.stack(keys)[:, order]
        return torch.where((ordered != ordered.roll(1, 1)).any(0), places, 0).cummax(0).values

    # The k-th copies of an edge in the different layers share a slot: the first's place, with the last's source.
    slots = starts_of_runs(pairs, tags) + places - starts_of_runs(pairs, tags, layer_of)
    slot_of = torch.empty_like(slots).scatter(0, order, slots)
    first = places.scatter_reduce(0, slot_of, places, "amin", include_self=False)[slot_of]
    last = places.scatter_reduce(0, slot_of, places, "amax", include_self=False)[slot_of]
    keep = (first == places) & (pairs >= 0)
    positions = torch.where(keep, edges[1], _LAST).argsort(stable=True)
    return Union(positions, torch.stack([edges[0][last], edges[1]])[:, positions], keep[positions])


def sorted_by_source(union: Union) -> Union:
    """The same edges by source and then destination. Parallel edges keep their order."""
    sources, destinations = union.edge_index
    order = torch.where(union.mask, sources * 2**32 + destinations, _LAST).argsort(stable=True)
    return Union(union.positions[order], union.edge_index[:, order], union.mask)


def without_parallel_edges(union: Union) -> Union:
    """The first edge between each pair of rows, of edges that are `sorted_by_source`."""
    edges = union.edge_index
    repeats = torch.cat([~union.mask[:1], (edges[:, 1:] == edges[:, :-1]).all(0)])
    dropped, order = (repeats | ~union.mask).to(torch.uint8).sort(stable=True)
    return Union(union.positions[order], edges[:, order], dropped == 0)
