"""The lengths of a sample's axes, and which axis a user's tensor follows."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from gbpipes.core.sample import FEATURES, INDEXES, INPUT_NODES, LABELS, SEEDS, Attribute, Axes, Axis, Path, Sample

OWN_FIELDS = frozenset({*FEATURES, *LABELS, *INDEXES})
"""The attributes that are fields of `MiniBatch`. Any other is an *extra*, whose axis `FixedSizes.extras` lists."""


def lengths_of(sample: Sample) -> Axes:
    """The length of each axis by type. A node type among a layer's rows also gets a count of columns, maybe 0."""
    seeds = {key: ids.shape[0] if isinstance(ids, torch.Tensor) else len(ids) for key, ids in sample.seeds.ids.items()}
    lengths: Axes = {SEEDS: seeds}
    if sample.input_nodes is not None:
        lengths[INPUT_NODES] = {key: ids.shape[0] for key, ids in sample.input_nodes.items()}
    for i, layer in enumerate(sample.layers or ()):
        rows = lengths.get(f"nodes:{i}")
        if rows is None:
            rows = lengths[f"nodes:{i}"] = {key: ids.shape[0] for key, ids in (layer.rows or {}).items()}
        columns = lengths[f"nodes:{i + 1}"] = dict.fromkeys(layer.rows or (), 0)
        for key, ids in (layer.columns or {}).items():
            columns[key] = ids.shape[0]
        edges = lengths[f"edges:{i}"] = {}
        for key, own in layer.edges.items():
            edges[key] = own.indices.shape[0]
    return lengths


def extras_of(sample: Sample) -> Iterator[tuple[Path, Attribute]]:
    """The extras: attributes outside `OWN_FIELDS` whose values are tensors of at least one dimension."""
    for path, attribute in sample.attributes.items():
        if path[0] not in OWN_FIELDS and all(
            isinstance(own, torch.Tensor) and own.ndim for own in attribute.values.values()
        ):
            yield path, attribute


def name_of(path: Path) -> str:
    """The name of an attribute in messages, `FixedSizes` and ``pad_values``: its path with dots."""
    return ".".join(map(str, path))


def possible_axes(path: Path, attribute: Attribute, lengths: Axes) -> list[Axis]:
    """The axes whose length equals dimension 0 of ``attribute``: its known one first, then its layer's, then seeds."""
    own = {key: value.shape[0] for key, value in attribute.values.items()}
    axes = [axis for axis, counts in lengths.items() if all(counts.get(key) == n for key, n in own.items())]
    layer = next((step for step in path if isinstance(step, int)), None)
    preferred = [attribute.axis, f"edges:{layer}", f"nodes:{layer}", SEEDS]
    return sorted(axes, key=lambda axis: preferred.index(axis) if axis in preferred else len(preferred))


def unplaced(sample: Sample) -> Iterator[tuple[Path, Attribute, list[Axis]]]:
    """Each dense attribute of unknown axis that is as long as some axis, with its `possible_axes`."""
    lengths = None
    for path, attribute in sample.attributes.items():
        if attribute.axis is None and all(own.layout == torch.strided for own in attribute.values.values()):
            lengths = lengths or lengths_of(sample)
            if axes := possible_axes(path, attribute, lengths):
                yield path, attribute, axes


def follows_positives(sample: Sample, attribute: Attribute) -> bool:
    """Whether ``attribute`` has a row for each positive link, in a sample whose seeds include negatives."""
    indexes = sample.attributes[INDEXES].values if INDEXES in sample.attributes else {}
    if not attribute.values.keys() <= indexes.keys():
        return False
    return all(len(value) == _num_positives(indexes[key], len(value)) for key, value in attribute.values.items())


def _num_positives(indexes: torch.Tensor, likely: int) -> int:
    if not indexes.is_cpu:  # reading it would stall the GPU
        return likely if likely and len(indexes) % likely == 0 else len(indexes)
    return int(indexes.numpy()[-1]) + 1 if len(indexes) else 0
