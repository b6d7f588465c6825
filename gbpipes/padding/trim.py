"""Cutting a batch down to its fixed sizes."""

from __future__ import annotations

from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.subgraph import CSCFormatBase
from gbpipes.core.types import TypeName, ends_of, from_typed, map_tensors, to_typed
from gbpipes.padding.fields import Path, fields_of, replaced
from gbpipes.padding.sizes import Axes, FixedSizes, split_axis

Kept = dict[str, dict[TypeName, Any]]
"""By axis and type, a slice or a tensor of the positions that stay."""


def trim(batch: MiniBatch, used: Axes, sizes: FixedSizes) -> MiniBatch:
    """Drop edges and nodes until the batch fits. Its seeds and their nodes must fit already, and all stay.

    Layers are cut from the seeds outward, so a layer loses nothing to the ones beyond it. Each keeps its first
    rows, which are the nearest to the seeds, and then its first edges among those.
    """
    slots, depth = sizes.axes(), batch.num_layers()
    kept: Kept = {"seeds": {key: slice(None) for key in used["seeds"]}}
    for i in range(depth + 1):
        counts = used[f"nodes:{i}"].items()
        kept[f"nodes:{i}"] = {key: slice(min(count, slots[f"nodes:{i}"][key] - 1)) for key, count in counts}
    for i, layer in enumerate(batch.sampled_subgraphs):
        kept[f"edges:{i}"] = {}
        for key, csc in to_typed(layer.sampled_csc).items():
            rows, columns = (kept[f"nodes:{i + j}"].get(end, slice(0)).stop for j, end in enumerate(ends_of(key)))
            inside = csc.indices[: int(csc.indptr[columns])] < rows
            kept[f"edges:{i}"][key] = inside.nonzero()[: slots[f"edges:{i}"][key], 0]
    return _select(batch, used, sizes, kept)


def emptied(batch: MiniBatch, used: Axes, sizes: FixedSizes) -> MiniBatch:
    """A batch with the same fields and types, and no seed, node or edge."""
    nothing = _select(batch, used, sizes, {axis: dict.fromkeys(counts, slice(0)) for axis, counts in used.items()})
    return nothing._with(seeds_mask=map_tensors(lambda mask: mask[:0], batch.seeds_mask))


def _select(batch: MiniBatch, used: Axes, sizes: FixedSizes, kept: Kept) -> MiniBatch:
    changes: dict[Path, Any] = {}
    for field in fields_of(batch, used, sizes.extras):
        parts = kept[split_axis(field.axis)[0]]
        changes[field.path] = field.spelled({key: _part(value, parts[key]) for key, value in field.values.items()})
    for i, layer in enumerate(batch.sampled_subgraphs or ()):
        edges = {}
        for key, csc in to_typed(layer.sampled_csc).items():
            columns = kept[f"nodes:{i + 1}"].get(ends_of(key)[1], slice(0)).stop
            positions = torch.arange(len(csc.indices), device=csc.indices.device)[kept[f"edges:{i}"][key]]
            indptr = torch.searchsorted(positions, csc.indptr[: columns + 1].long()).to(csc.indptr.dtype)
            edges[key] = CSCFormatBase._of(indptr=indptr, indices=csc.indices[positions])
        changes["sampled_subgraphs", i, "sampled_csc"] = from_typed(edges)
    return replaced(batch, changes)


def _part(value: Any, index: Any) -> Any:
    return map_tensors(lambda tensor: tensor[index], value)
