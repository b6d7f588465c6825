"""Cutting a sample down to its fixed sizes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gbpipes.core.sample import INPUT_NODES, NO_SEEDS, SEEDS, Axes, Axis, Edges, Sample, Seeds
from gbpipes.core.types import TypeName, ends_of
from gbpipes.padding.capacity import Capacity
from gbpipes.padding.measure import placed_attributes
from gbpipes.padding.sizes import split_axis

Kept = dict[Axis, dict[TypeName, Any]]
"""By axis and type, a slice or a tensor of the positions that stay."""


def trim(sample: Sample, lengths: Axes, capacity: Capacity) -> Sample:
    """Drop edges and nodes until the sample fits. Its seeds and their nodes must fit already, and all stay.

    Layers are cut from the seeds outward, so a layer loses nothing to the ones beyond it. Each keeps its first
    rows, which are the nearest to the seeds, and then its first edges among those.
    """
    kept: Kept = {SEEDS: dict.fromkeys(lengths[SEEDS], slice(None))}
    for axis, counts in lengths.items():
        if axis.startswith("nodes"):
            kept[axis] = {key: slice(min(count, capacity.most[axis][key])) for key, count in counts.items()}
    for i, layer in enumerate(sample.layers or ()):
        kept[f"edges:{i}"] = {}
        for key, (indptr, indices) in layer.edges.items():
            rows, columns = (kept[f"nodes:{i + j}"].get(end, slice(0)).stop for j, end in enumerate(ends_of(key)))
            inside = indices[: int(indptr[columns])] < rows
            kept[f"edges:{i}"][key] = inside.nonzero()[: capacity.most[f"edges:{i}"][key], 0]
    return _select(sample, lengths, capacity, kept)


def emptied(sample: Sample, lengths: Axes, capacity: Capacity) -> Sample:
    """A sample with the same attributes and types, and no seed, node or edge."""
    nothing: Kept = {axis: dict.fromkeys(counts, slice(0)) for axis, counts in lengths.items()}
    masks = {axis: _rows(own, nothing[axis]) for axis, own in sample.masks.items()}
    return _select(sample, lengths, capacity, nothing)._replace(masks=masks)


def _select(sample: Sample, lengths: Axes, capacity: Capacity, kept: Kept) -> Sample:
    attributes, layers = dict(sample.attributes), []
    for path, (values, axis, _) in placed_attributes(sample, lengths, capacity.sizes.extras).items():
        attributes[path] = attributes[path]._replace(values=_rows(values, kept[split_axis(axis or "")[0]]))
    for i, layer in enumerate(sample.layers or ()):
        rows, columns, own, edges = kept[f"nodes:{i}"], kept[f"nodes:{i + 1}"], kept[f"edges:{i}"], {}
        for key, (indptr, indices) in layer.edges.items():
            positions = torch.arange(len(indices), device=indices.device)[own[key]]
            offsets = indptr[: columns.get(ends_of(key)[1], slice(0)).stop + 1].long()
            edges[key] = Edges(torch.searchsorted(positions, offsets).to(indptr.dtype), indices[positions])
        ids = _rows(layer.edge_ids, own), _rows(layer.rows, rows), _rows(layer.columns, columns)
        layers.append(layer._replace(edges=edges, edge_ids=ids[0], rows=ids[1], columns=ids[2]))
    seeds, compacted = (
        own if own is NO_SEEDS else Seeds(*(_rows(part, kept[SEEDS]) for part in own))
        for own in (sample.seeds, sample.compacted)
    )
    return sample._replace(
        seeds=seeds,
        compacted=compacted,
        attributes=attributes,
        layers=sample.layers and tuple(layers),
        input_nodes=_rows(sample.input_nodes, kept.get(INPUT_NODES, {})),
    )


def _rows(values: Mapping[TypeName, Any] | None, kept: Mapping[TypeName, Any]) -> Any:
    return values and {key: None if value is None else value[kept[key]] for key, value in values.items()}
