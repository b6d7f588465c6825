"""The union of one edge type's edges over the layers of a batch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gbpipes._types import is_compiling
from gbpipes.batch.subgraph import edge_index_of
from gbpipes.kernels.cpu.union import merge_layers
from gbpipes.shapes.rows import count_real, prefix_mask


class LayerEdges(NamedTuple):
    """One layer's edges of one type. The masks are ``None`` if it is not padded."""

    indptr: torch.Tensor
    indices: torch.Tensor
    ids: torch.Tensor | None
    edges_mask: torch.Tensor | None
    columns_mask: torch.Tensor | None


class Union(NamedTuple):
    """As long as all the layers' edges together, with the merged edges first."""

    positions: torch.Tensor
    """Among the layers' edges, laid end to end."""
    edge_index: torch.Tensor
    mask: torch.Tensor
    """``True`` for the merged edges. The other entries of both are unspecified."""


def union_of(layers: Sequence[LayerEdges], rows: int, by_pair: bool = False) -> Union:
    """Merge real edges, by destination, then layer, then position. The sources are below ``rows``.

    An edge, known by its ends and its ID, appears as often as in the layer that has it most often. With ``by_pair``
    each pair of ends appears once, and the order is by source and then destination.
    """
    known = [layer.ids for layer in layers if layer.ids is not None]
    ids = torch.cat(known).long() if len(known) == len(layers) else None
    if by_pair or is_compiling() or not layers[0].indices.is_cpu:
        return _by_sorting(layers, ids, by_pair)
    indptrs = [
        layer.indptr if layer.columns_mask is None else layer.indptr[: count_real(layer.columns_mask) + 1]
        for layer in layers
    ]
    starts = [*itertools.accumulate((len(layer.indices) for layer in layers), initial=0)]
    sources = torch.cat([layer.indices for layer in layers]).long()
    positions, edge_index, count = merge_layers(indptrs, sources, starts, ids, rows)
    return Union(positions, edge_index, prefix_mask(count, len(sources), sources.device))


def _by_sorting(layers: Sequence[LayerEdges], ids: torch.Tensor | None, by_pair: bool) -> Union:
    """No shape here depends on a value, so a GPU is not stalled and the compiler can follow."""
    edges = torch.cat([edge_index_of(layer) for layer in layers], 1)  # type: ignore[arg-type]
    layer_of = torch.cat([torch.full_like(layer.indices, i, dtype=torch.int64) for i, layer in enumerate(layers)])
    pairs = edges[0] * 2**32 + edges[1]
    masks = [layer.edges_mask for layer in layers if layer.edges_mask is not None]
    pairs = torch.where(torch.cat(masks), pairs, -1) if masks else pairs
    places = torch.arange(pairs.shape[0], device=pairs.device)
    tags = torch.zeros_like(pairs) if ids is None or by_pair else ids
    order = places if ids is None or by_pair else tags.argsort(stable=True)
    order = order[pairs[order].argsort(stable=True)]

    def starts_of_runs(*keys: torch.Tensor) -> torch.Tensor:
        ordered = torch.stack(keys)[:, order]
        return torch.where((ordered != ordered.roll(1, 1)).any(0), places, 0).cummax(0).values

    # The k-th copies of an edge in the different layers contend for one slot, which the earliest wins.
    slots = starts_of_runs(pairs, tags)
    slots = slots if by_pair else slots + places - starts_of_runs(pairs, tags, layer_of)
    winners = places.scatter_reduce(0, slots, places, "amin", include_self=False)
    keep = torch.empty_like(pairs, dtype=torch.bool).scatter(0, order, winners[slots] == places) & (pairs >= 0)
    positions = torch.where(keep, pairs if by_pair else edges[1], 2**63 - 1).argsort(stable=True)
    return Union(positions, edges[:, positions], keep[positions])
