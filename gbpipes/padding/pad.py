"""Padding a sample to fixed sizes, on the CPU and on a GPU."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from gbpipes.core.axes import OWN_FIELDS, follows_positives, name_of
from gbpipes.core.errors import BadValueError
from gbpipes.core.sample import (
    FEATURES,
    INPUT_NODES,
    LAYERS,
    NO_SEEDS,
    SEEDS,
    Attribute,
    Axis,
    Edges,
    Fill,
    Layer,
    Padding,
    Path,
    Sample,
    Seeds,
)
from gbpipes.core.types import Tensors, TypeName, column_types, ends_of, of_type, type_name
from gbpipes.padding.backends import Count, HostCounts
from gbpipes.padding.capacity import Capacity, check_sizes_fit_memory
from gbpipes.padding.measure import check_dense
from gbpipes.padding.rows import label_padding, pad_rows, pad_value
from gbpipes.padding.sizes import split_axis

ABSENT = -1
"""The real length recorded for a type that the batch did not have."""


def pad(
    sample: Sample,
    attributes: Mapping[Path, Attribute],
    counts: Mapping[Axis, Mapping[TypeName, Count]],
    capacity: Capacity,
    pad_values: Mapping[Any, float],
    backend: HostCounts,
    in_place: Collection[str] = (),
) -> Sample:
    """Pad a sample that fits ``capacity``.

    Args:
        sample: The sample.
        attributes: Those of its attributes that are to be padded, each with its axis (`placed_attributes`).
        counts: The number of real entries along each axis.
        capacity: The slots along each axis.
        pad_values: The user's ``pad_values``.
        backend: The operations that suit ``counts``.
        in_place: ``"features"`` or ``"layers"``, if nobody else holds those, so that their memory can be extended.
    """
    padder = _Padder(sample, counts, capacity, pad_values, backend, in_place)
    padder.check_memory(attributes)
    seeds = padder.seeds(sample.seeds, sample.dialect.fields, False)
    compacted = padder.seeds(sample.compacted, sample.dialect.compacted_fields, True)
    input_nodes = (
        None if sample.input_nodes is None else padder.nodes(("input_nodes",), sample.input_nodes, INPUT_NODES)
    )
    layers = None if sample.layers is None else tuple(map(padder.layer, range(len(sample.layers)), sample.layers))
    padded = dict(sample.attributes)
    for path, attribute in attributes.items():
        padded[path] = Attribute(padder.attribute(path, attribute), *padded[path][1:])
    padder.mask_seeds(seeds)
    fields = tuple(sorted(padder.real, key=str))
    padding = Padding(fields, backend.vector([*map(padder.real.get, fields)]), pad_values)
    return sample._replace(
        seeds=seeds,
        compacted=compacted,
        input_nodes=input_nodes,
        layers=layers,
        attributes=padded,
        masks=padder.masks,
        padding=padding,
    )


def some_ids(sample: Sample) -> torch.Tensor:
    """A tensor with the device and dtype of the sample's IDs."""
    for ids in (sample.input_nodes or sample.seeds.ids).values():
        return ids
    raise BadValueError("A batch needs seeds or input_nodes to be padded, but this one has neither.")


class _Padder:
    """Pads the parts of one sample, and collects their masks and real lengths."""

    def __init__(
        self,
        sample: Sample,
        counts: Mapping[Axis, Mapping[TypeName, Count]],
        capacity: Capacity,
        pad_values: Mapping[Any, float],
        backend: HostCounts,
        in_place: Collection[str],
    ) -> None:
        self.sample, self.counts, self.capacity, self.slots = sample, counts, capacity, capacity.slots
        self.pad_values, self.backend, self.in_place = pad_values, backend, in_place
        self.masks: dict[Axis, Tensors] = {axis: {} for axis in self.slots}
        self.real: dict[tuple[Path, TypeName], Count] = {}
        self._padded_nodes: dict[tuple[int, Axis, TypeName], torch.Tensor] = {}
        # Padded IDs repeat the first real one of their type, so that looking them up is safe.
        self._first_node: dict[TypeName, Any] = {}
        self._first_edge: dict[TypeName, Any] = {}
        for key, ids in (sample.input_nodes or {}).items():
            if (first := backend.first_id(ids, counts[INPUT_NODES][key], None)) is not None:
                self._first_node[key] = first
        for i, layer in reversed([*enumerate(sample.layers or ())]):
            for key, ids in (layer.edge_ids or {}).items():
                count = counts[f"edges:{i}"].get(key, 0)
                self._first_edge[key] = backend.first_id(ids, count, self._first_edge.get(key, 0))

    def check_memory(self, attributes: Mapping[Path, Attribute]) -> None:
        """Refuse sizes whose IDs and features cannot be allocated."""
        total = self.capacity.id_bytes
        for path, (values, axis, _) in attributes.items():
            if path[0] in FEATURES:
                value, rows = values[path[-2]], self.slots.get(axis or "", {}).get(path[-2], 0)
                total += rows * math.prod(value.shape[1:]) * value.element_size()
        check_sizes_fit_memory(total)

    def seeds(self, seeds: Seeds, names: tuple[str, ...], compacted: bool) -> Seeds:
        """Graph IDs repeat a real node, and compacted IDs point at the first padding column of the last layer."""
        if seeds is NO_SEEDS:
            return seeds
        parts: list[Any] = [*seeds]
        columns = self.counts.get(f"nodes:{len(self.sample.layers or ())}", {})
        for part, values in enumerate(seeds):
            if part and not values:
                continue
            if part:
                check_dense(names[part], values)
            parts[part] = self._completed((names[part],), values, SEEDS, self.slots[SEEDS])
            for key, ids in parts[part].items():
                if ids is None:
                    continue
                if part or ids.ndim == 1:
                    ends = [ends_of(key)[part - 1] if part else key]
                else:
                    ends = [None] * ids.shape[1] if key is None else column_types(type_name(key), ids.shape[1])
                fills = []
                for i, end in enumerate(ends):
                    if not compacted and end not in self._first_node and ids.numel():  # there are no layers
                        self._first_node[end] = int(ids.reshape(len(ids), -1)[0, i])
                    fills.append(columns.get(end, 0) if compacted else self._first_node.get(end, 0))
                parts[part][key] = self.backend.pad_rows(ids, self.slots[SEEDS][key], fills if fills[1:] else fills[0])
        return Seeds(*parts)

    def nodes(self, path: Path, nodes: Tensors, axis: Axis) -> Tensors:
        """Node IDs along ``axis``. One layer's rows are the next one's columns, and stay the same tensors."""
        padded, masks = {}, self.masks[axis]
        for key, slots in self.slots[axis].items():
            ids, count = nodes[key] if key in nodes else self._blank(path, nodes, key), self.counts[axis].get(key, 0)
            self.real[path, key] = count if key in nodes else ABSENT
            seen = id(ids), axis, key
            if seen not in self._padded_nodes or key not in nodes:
                options = "layers" in self.in_place, key not in masks
                self._padded_nodes[seen], mask = self.backend.pad_ids(
                    ids, count, slots, self._first_node.get(key, 0), *options
                )
                masks.setdefault(key, mask)  # type: ignore[arg-type]
            padded[key] = self._padded_nodes[seen]
        return padded

    def layer(self, i: int, layer: Layer) -> Layer:
        """Padding edges go from the padding rows to the padding columns, so they reach no real node."""
        axis, rows, columns, in_place = f"edges:{i}", f"nodes:{i}", f"nodes:{i + 1}", "layers" in self.in_place
        edges, ids, given = {}, {}, layer.edge_ids or {}
        for key, slots in self.slots[axis].items():
            (source, destination), count = ends_of(key), self.counts[axis].get(key, 0)
            counts = [count, self.counts[columns].get(destination, 0), self.counts[rows].get(source, 0)]
            room = [slots, self.slots[columns][destination], self.slots[rows][source]]
            own = layer.edges[key] if key in layer.edges else self._no_edges(layer, counts[1])
            edges[key], self.masks[axis][key] = self.backend.pad_csc(own, counts, room, in_place)
            self.real[(LAYERS, i, "sampled_csc"), key] = count if key in layer.edges else ABSENT
            if layer.edge_ids is not None:
                path = LAYERS, i, "original_edge_ids"
                if key in given and given[key].shape[0] != own.indices.shape[0]:
                    raise _wrong_length(path, key, given[key].shape[0], axis, own.indices.shape[0])
                real = given[key] if key in given else self._blank(path, given, key)
                ids[key] = self.backend.pad_ids(real, count, slots, self._first_edge.get(key, 0), in_place, False)[0]
                self.real[path, key] = count if key in given else ABSENT
        return Layer(
            edges,
            None if layer.edge_ids is None else ids,
            self.nodes((LAYERS, i, "original_row_node_ids"), layer.rows or {}, rows),
            self.nodes((LAYERS, i, "original_column_node_ids"), layer.columns or {}, columns),
            *layer[4:],
        )

    def attribute(self, path: Path, attribute: Attribute) -> Tensors:
        """Labels, a feature or an extra attribute."""
        axis: Any = attribute.axis
        axis, multiple = split_axis(axis) if "*" in axis else (axis, 1)
        is_feature, extra = path[0] in FEATURES, path[0] not in OWN_FIELDS
        types: Iterable[TypeName] = attribute.values if is_feature else self.slots.get(axis, {})
        if extra and ((seen := self.capacity.sizes.blanks.get(name_of(path), {})) or axis != SEEDS):
            types = [key for key in types if key in attribute.values or key in seen]  # a type that never has it
        # Whatever has a row for each link, or for each positive, gets the seeds' slots. So ``indexes`` can look it
        # up, and one set of sizes serves any number of negatives.
        per_link = extra and axis == SEEDS and multiple.numerator == 1 and self._negatives_are_rows()
        fits = per_link and (follows_positives(self.sample, attribute) or self._has_row_for_each_seed(attribute))
        padded = self._completed(path, attribute.values, axis, types, None if fits else multiple, not is_feature)
        for key, value in padded.items():
            rows, fill = (
                math.ceil(self.slots[axis][key] * (per_link or multiple)),
                self._fill(path, attribute, key, value),
            )
            padded[key] = self.backend.pad_rows(value, rows, fill, is_feature and "features" in self.in_place)
        return padded

    def mask_seeds(self, padded: Seeds) -> None:
        """The seeds' mask covers negatives too, and keeps what those that were drawn after sampling put there."""
        given, beside = self.sample.masks.get(SEEDS, {}), self.sample.dialect.negatives_beside
        for key, slots in self.slots[SEEDS].items():
            real, ratio, parts = self.counts[SEEDS].get(key, 0), padded.links(key).ratio if beside else 0, []
            for first, count, size in [(0, real, slots), (real, real * ratio, slots * ratio)][: 2 if ratio else 1]:
                if key in given:
                    parts.append(pad_rows(given[key][first : first + count], size, False))
                else:
                    parts.append(self.backend.prefix_mask(count, size, self.backend.device))
            self.masks[SEEDS][key] = torch.cat(parts) if ratio else parts[0]
            self.real[("seeds_mask",), key] = real if key in given else ABSENT

    def _completed(
        self,
        path: Path,
        values: Mapping[TypeName, Any],
        axis: Axis,
        types: Iterable[TypeName],
        multiple: Any = 1,
        noted: bool = True,
    ) -> dict[TypeName, Any]:
        """``values`` for all ``types``, checked to have any given ``multiple`` of the rows of ``axis``."""
        if not values.keys() <= self.slots.get(axis, {}).keys():
            raise BadValueError(f"{_shown(path)} has the types {list(values)}, which the batch's {axis} do not.")
        completed = {}
        for key in types:
            value = completed[key] = values[key] if key in values else self._blank(path, values, key)
            length = 0 if value is None else value.shape[0]
            if noted:
                self.real[path, key] = length if key in values else ABSENT
            if key in values and value is not None and multiple is not None:
                expected = self.counts[axis].get(key, 0) * multiple
                if length != expected:
                    raise _wrong_length(path, key, length, axis if multiple == 1 else f"{axis}*{multiple}", expected)
        return completed

    def _negatives_are_rows(self) -> bool:
        return not (self.capacity.node_seeds or self.sample.dialect.negatives_beside)

    def _has_row_for_each_seed(self, attribute: Attribute) -> bool:
        return all(len(own) == self.counts[SEEDS].get(key, 0) for key, own in attribute.values.items())

    def _fill(self, path: Path, attribute: Attribute, key: TypeName, value: torch.Tensor) -> float:
        fill, default = attribute.fill, 0.0 if value.is_floating_point() else 0
        if fill is Fill.PADDING_ROW:
            return value.shape[0]
        if fill is Fill.LABEL:
            default = label_padding(value.dtype)
        elif fill is Fill.MINUS_ONE:
            default = -1
        elif fill is Fill.NO_OWNER:
            default = sum(count * (1 + self.sample.ratio(key)) for key, count in self.counts[SEEDS].items())
        if not self.pad_values:
            return default
        name = path[-1] if path[0] in FEATURES else name_of(path)
        if path[0] == LAYERS and self.pad_values.keys().isdisjoint([name, (key, name)]):
            name = path[2]  # one value for all layers
        return pad_value(self.pad_values, name if key is None else (key, name), value.dtype, default)

    def _blank(self, path: Path, values: Mapping[TypeName, Any], key: TypeName) -> Any:
        """An empty tensor for a type that this batch lacks. Its dtype and row shape come from calibration."""
        other, like = next(iter(values.items())) if values else (None, some_ids(self.sample).flatten())
        if like is None:
            return None
        blanks, dialect = self.capacity.sizes.blanks.get(name_of(path), {}), self.sample.dialect
        recorded = blanks.get(key or "")
        if not recorded:
            return like.new_empty((0, *like.shape[1:]))
        shape = recorded[1:]
        if dialect.split_pairs and path[0] in (dialect.fields[0], dialect.compacted_fields[0]):
            shape = [2]  # the sizes describe one of the two ends
        elif path[0] in (*dialect.fields[1:], *dialect.compacted_fields[1:]):
            # The sizes may come from a pipe with another number of negatives.
            shape = like.shape[1:] if list(blanks.get(other or "", recorded)[1:]) == list(shape) else shape
        return like.new_empty((0, *shape), dtype=getattr(torch, recorded[0]))

    def _no_edges(self, layer: Layer, columns: int) -> Edges:
        like = next(iter(layer.edges.values()), None) or Edges(*[some_ids(self.sample)] * 2)
        return Edges(like.indptr.new_zeros(columns + 1), like.indices[:0])


def _shown(path: Path) -> str:
    return name_of(tuple(step for step in path if step is not None))


def _wrong_length(path: Path, key: TypeName, length: int, axis: Axis, expected: Any) -> BadValueError:
    return BadValueError(
        f"{_shown(path)}{of_type(key)} has {length} rows, but follows the axis {axis}, which has {expected} in this "
        "batch. Give it a row for each, or add it after padding."
    )
