"""What padding must know of a sample first: the length of each axis, and which axis each attribute follows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gbpipes.core.axes import OWN_FIELDS, extras_of, follows_positives, lengths_of, name_of, possible_axes
from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.sample import LAYERS, SEEDS, Attribute, Axes, Axis, Path, Sample
from gbpipes.core.types import ends_of, from_typed, of_type


def measure(sample: Sample) -> Axes:
    """The lengths of a sample's axes, checked to be those of layers that can be padded."""
    if sample.padding is not None:
        raise BadValueError("This batch is already padded. Pad once, or call unpad() first.")
    check_dense(SEEDS, sample.seeds.ids)
    lengths = lengths_of(sample)
    for i, layer in enumerate(sample.layers or ()):
        if layer.rows is None or layer.columns is None:
            raise BadValueError(f"Layer {i} has no row or column IDs, so it cannot be padded. Compact it first.")
        outer, columns = lengths[f"nodes:{i}"], lengths[f"nodes:{i + 1}"]
        for key in outer.keys() | layer.rows.keys():
            if outer.get(key, 0) != (layer.rows[key].shape[0] if key in layer.rows else 0):
                rows = from_typed({key: len(ids) for key, ids in layer.rows.items()})
                source = f"layer {i - 1} has columns" if i else "there are input_nodes"
                raise BadValueError(f"Layer {i} has {rows} rows, but {source}: {from_typed(outer)}. They must agree.")
        for ids in (layer.edge_ids or {}).values():
            if type(ids) is not torch.Tensor:
                check_dense("original_edge_ids", {None: ids})
        for key, edges in layer.edges.items():
            if edges.indptr.shape[0] != columns.get(ends_of(key)[1], 0) + 1:
                raise BadValueError(f"The indptr of layer {i}{of_type(key)} does not match the layer's columns.")
    return lengths


def check_dense(name: Any, values: Mapping[Any, Any]) -> None:
    """Refuse values that have no rows to pad. ``None`` stands for a side without negatives."""
    for value in values.values():
        if value is not None and not (isinstance(value, torch.Tensor) and value.ndim and value.layout == torch.strided):
            raise BadTypeError(
                f"Only dense tensors with rows can be padded, but {name} is {describe(value)}. Convert it, or set it "
                "after pad_to_fixed_size."
            )


def placed_attributes(sample: Sample, lengths: Axes, listed: Mapping[str, str]) -> dict[Path, Attribute]:
    """The attributes that are padded, each with its axis. ``listed`` is `FixedSizes.extras`, which decides."""
    placed, has_extras = {}, False
    for path, attribute in sample.attributes.items():
        if path[0] not in OWN_FIELDS:
            has_extras = True
        else:
            check_dense(path[-1] or path[0], attribute.values)
            placed[path] = attribute
    for path, attribute in extras_of(sample) if has_extras else ():
        check_dense(path[-1], attribute.values)
        axis = listed.get(name_of(path)) or _usual_axis(sample, path, attribute, lengths)
        if axis != "constant":
            placed[path] = attribute._replace(axis=axis)
    return placed


def _usual_axis(sample: Sample, path: Path, attribute: Attribute, lengths: Axes) -> Axis:
    """The axis of an attribute that the sizes do not list. One batch's lengths cannot tell, as they may coincide."""
    usual = attribute.axis or (f"edges:{path[1]}" if path[0] == LAYERS else SEEDS)
    axes, name = possible_axes(path, attribute, lengths), name_of(path)
    if usual not in axes and not (usual == SEEDS and follows_positives(sample, attribute)):
        raise BadValueError(
            f"The fixed sizes do not say how to pad the attribute {name}, which does not follow {usual}. Use "
            f"sizes='auto', or name its axis, as in FixedSizes(..., extras={ {name: (*axes, 'constant')[0]} })."
        )
    return usual
