"""Padding a sampled batch to fixed sizes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from gbpipes.batch.links import links_of
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.subgraph import CSCFormatBase
from gbpipes.core.errors import BadValueError, check_fits_memory
from gbpipes.core.types import TypeName, column_types, ends_of, from_typed, of_type, to_typed
from gbpipes.padding.fields import (
    SEED_FIELDS,
    Field,
    Path,
    fields_of,
    follows_positives,
    is_node_batch,
    is_per_link,
    length_of,
    replaced,
    role_of,
    seeds_of,
)
from gbpipes.padding.rows import label_padding, pad_csc, pad_rows, pad_value, prefix_mask
from gbpipes.padding.sizes import Axes, FixedSizes, split_axis

ABSENT = -1
"""The real length recorded for a type that the batch did not have."""


def slots_of(batch: MiniBatch, sizes: FixedSizes) -> Axes:
    """How long each axis of ``batch`` is once padded."""
    slots = sizes.axes()
    if sizes.nodes and is_node_batch(batch):
        columns = to_typed(sizes.nodes[-1])
        slots["seeds"] = {key: columns[key] for key in slots.get("seeds", columns) if key in columns}
    elif sizes.seeds is None:
        raise BadValueError("These batches have links as seeds, or no layers, so the FixedSizes need seeds.")
    return slots


def overflows(batch: MiniBatch, used: Axes, sizes: FixedSizes) -> list[tuple[str, TypeName, int, int]]:
    """The axis, type, count and most that fit, wherever the batch is too large."""
    slots, found = slots_of(batch, sizes), []
    if used.keys() != slots.keys():
        raise BadValueError(
            f"The fixed sizes have the axes {list(slots)}, but the batch has {list(used)}. They are another pipe's."
        )
    for axis, counts in used.items():
        for key, count in counts.items():
            if key not in slots[axis]:
                raise BadValueError(
                    f"The batch has {axis}{of_type(key)}, but there the fixed sizes have the types "
                    f"{list(slots[axis])}. Calibration sees only the first batches of a source that cannot be "
                    "indexed. Pass a FixedSizes with a size for every type."
                )
            most = slots[axis][key] - axis.startswith("nodes")
            if axis == "seeds" and sizes.seeds is not None:
                most = min(most, to_typed(sizes.seeds)[key])
            if count > most:
                found.append((axis, key, count, most))
    return found


def grow_to_fit(batch: MiniBatch, used: Axes, sizes: FixedSizes) -> FixedSizes:
    """``sizes`` times the least power of 1.25 that holds the batch. A size of 0 that is too small counts as 1."""
    if any(most == 0 and not axis.startswith("nodes") for axis, _, _, most in overflows(batch, used, sizes)):
        sizes = sizes._mapped(lambda size: max(size, 1))
    steps = 0
    while overflows(batch, used, sizes._grown(steps)):
        steps += 1
    return sizes._grown(steps)


def pad(
    batch: MiniBatch, used: Axes, sizes: FixedSizes, pad_values: Mapping[Any, float], unseen: Collection[str] = ()
) -> MiniBatch:
    """Pad a batch that fits ``sizes``, and whose counts are ``used``.

    The ``unseen`` parts, ``"features"`` or ``"layers"``, have reached no user's code and are extended in place.
    """
    slots = slots_of(batch, sizes)
    fields = fields_of(batch, used, sizes.extras)
    _check_memory(fields, slots)
    padder = _Padder(batch, used, slots, sizes, pad_values)
    padder.unseen = unseen
    for field in fields:
        padder.pad_field(field)
    padder.mask_seeds()
    if batch.input_nodes is not None:
        padder.changes["input_nodes_mask",] = padder.mask("nodes:0")
    for i, layer in enumerate(batch.sampled_subgraphs or ()):
        padder.pad_layer(i, to_typed(layer.sampled_csc))
    return padder.finished()


class _Padder:
    """Collects the changes that pad one batch."""

    _extended: Any = staticmethod(pad_rows)
    unseen: Collection[str] = ()

    def __init__(
        self, batch: MiniBatch, used: Axes, slots: Axes, sizes: FixedSizes, pad_values: Mapping[Any, float]
    ) -> None:
        self.batch, self.used, self.slots, self.sizes, self.pad_values = batch, used, slots, sizes, pad_values
        self.changes: dict[Path, Any] = {}
        self.real: dict[tuple[Path, TypeName], Any] = {}
        nodes, self.device = to_typed(batch.input_nodes), _some_ids(batch).device
        self.first_node: dict[TypeName, Any] = {key: _first(ids) for key, ids in nodes.items() if ids.shape[0]}
        self.first_edge: dict[TypeName, int] = {}
        for layer in reversed(batch.sampled_subgraphs or ()):
            self.first_edge |= {
                key: _first(ids) for key, ids in to_typed(layer.original_edge_ids).items() if ids.shape[0]
            }
        self._masks: dict[str, Any] = {}
        self._padded_ids: dict[tuple[int, str, TypeName], torch.Tensor] = {}

    def finished(self) -> MiniBatch:
        """The padded batch. Real lengths differ from batch to batch, so they are a tensor. Their fields do not."""
        paths = sorted(self.real, key=str)
        self.changes["_padded_fields",] = tuple(paths)
        self.changes["_real_rows",] = self._as_tensor([self.real[path] for path in paths])
        if self.pad_values:
            self.changes["_pad_values",] = tuple(self.pad_values.items())
        return replaced(self.batch, self.changes)

    def _as_tensor(self, lengths: list[Any]) -> torch.Tensor:
        return torch.tensor(lengths, device=self.device)

    def mask(self, axis: str) -> Any:
        if axis not in self._masks:
            counts = self.used[axis]
            masks = {key: prefix_mask(counts.get(key, 0), size, self.device) for key, size in self.slots[axis].items()}
            self._masks[axis] = from_typed(masks)
        return self._masks[axis]

    def pad_field(self, field: Field) -> None:
        axis, multiple = split_axis(field.axis)
        if not field.values.keys() <= self.slots.get(axis, {}).keys():
            raise BadValueError(f"{field.name} has the types {list(field.values)}, which the batch's {axis} do not.")
        padded: dict[TypeName, Any] = {}
        per_link = field.is_extra and is_per_link(self.batch, field.axis)
        for key in self._types_of(field, axis):
            value = field.values[key] if key in field.values else self._blank(field, key)
            if not field.is_feature:
                self.real[field.path, key] = (
                    ABSENT if key not in field.values else 0 if value is None else length_of(value)
                )
            if value is None:
                padded[key] = None
                continue
            expected = self.used[axis].get(key, 0) * multiple
            if per_link and length_of(value) != (expected := self.used[axis].get(key, 0)):
                fits = length_of(value) == expected * multiple or follows_positives(self.batch, field)
            else:
                fits = length_of(value) == expected
            if key in field.values and not fits:
                raise BadValueError(
                    f"{field.name}{of_type(key)} has {length_of(value)} rows, but follows the axis {field.axis}, which "
                    f"has {expected} in this batch. Give it a row for each, or add it after padding."
                )
            padded[key] = self._pad_value(field, key, value, math.ceil(self.slots[axis][key] * (per_link or multiple)))
        self.changes[field.path] = field.spelled(padded)

    def _types_of(self, field: Field, axis: str) -> Iterable[TypeName]:
        """The types that a field has once padded. An attribute that some type never has does not gain it."""
        if field.is_extra and ((seen := self.sizes.blanks.get(field.name, {})) or axis != "seeds"):
            return [key for key in self.slots[axis] if key in field.values or key in seen]
        return field.values if field.is_feature else self.slots[axis]

    def _pad_value(self, field: Field, key: TypeName, value: Any, rows: int) -> Any:
        if field.is_feature:
            return pad_rows(
                value, rows, pad_value(self.pad_values, field.path[-1], value.dtype), "features" in self.unseen
            )
        name = None if field.is_extra else field.path[-1]
        if name in ("input_nodes", "original_row_node_ids", "original_column_node_ids"):
            memo = id(value), field.axis, key  # one layer's rows are the next one's columns
            if memo not in self._padded_ids or not value.shape[0]:
                self._padded_ids[memo] = pad_rows(value, rows, self.first_node.get(key, 0), "layers" in self.unseen)
            return self._padded_ids[memo]
        if name == "original_edge_ids":
            return pad_rows(value, rows, self.first_edge.get(key, 0), "layers" in self.unseen)
        if field.path == ("indexes",):
            return self._extended(value, rows, value.shape[0])
        if name is not None and name in SEED_FIELDS and name != "labels":
            return self._pad_seed_ids(name, key, value, rows)
        return self._extended(value, rows, self._fill_of(field, key, value.dtype))

    def _fill_of(self, field: Field, key: TypeName, dtype: torch.dtype) -> float:
        """What pads the labels, or an attribute that is not one of the batch's fields."""
        name, role = field.name, role_of(self.batch, field)
        default = label_padding(dtype) if name == "labels" else -1 if role == "walks" else 0
        if role == "owners":  # one past the real seeds and links
            default = sum(ids.shape[0] for ids in to_typed(self.batch.seeds).values())
        if field.path[0] == "sampled_subgraphs" and not self.pad_values.keys() & {name, (key, name)}:
            name = field.path[2]  # one value for all layers
        return pad_value(self.pad_values, (key, name) if key else name, dtype, default)

    def _pad_seed_ids(self, name: str, key: TypeName, value: Any, rows: int) -> Any:
        """Node IDs repeat a real one, and compacted IDs point at the first padding column."""

        def fill(node_type: TypeName, real: torch.Tensor) -> Any:
            if name.startswith("compacted"):
                return self._real_columns(node_type)
            if node_type not in self.first_node and real.numel():  # there are no layers
                self.first_node[node_type] = int(real.flatten()[0])
            return self.first_node.get(node_type, 0)

        if isinstance(value, (tuple, list)):
            return tuple(self._extended(ids, rows, fill(end, ids)) for end, ids in zip(ends_of(key), value))
        if "negative" in name:
            return self._extended(value, rows, fill(ends_of(key)[name.endswith("dsts")], value))
        if value.ndim == 1:
            return self._extended(value, rows, fill(key, value))
        ends = column_types(key, value.shape[1])
        return self._extended(value, rows, [fill(end, value[:, i]) for i, end in enumerate(ends)])

    def _real_columns(self, node_type: TypeName) -> Any:
        """How many the last layer has."""
        return self.used.get(f"nodes:{len(self.sizes.edges)}", {}).get(node_type, 0)

    def _blank(self, field: Field, key: TypeName) -> Any:
        """No rows, for a type that the field lacks in this batch."""
        like = next(iter(field.values.values())) if field.values else _some_ids(self.batch).flatten()
        if like is None:
            return None
        blanks = self.sizes.blanks.get(field.name, {})
        recorded = blanks.get(key or "")
        if recorded and "negative" in field.name and not field.is_extra and field.values:
            others = blanks.get(next(iter(field.values)) or "", recorded)
            if list(others[1:]) == list(recorded[1:]):  # the sizes may come from a pipe with another ratio
                recorded = [recorded[0], *like.shape[1:]]

        def blank(tensor: torch.Tensor) -> torch.Tensor:
            dtype, shape = (getattr(torch, recorded[0]), recorded[1:]) if recorded else (tensor.dtype, tensor.shape[1:])
            return tensor.new_empty((0, *shape), dtype=dtype)

        return tuple(map(blank, like)) if isinstance(like, (tuple, list)) else blank(like)

    def mask_seeds(self) -> None:
        """``seeds_mask`` is laid out like ``seeds``, and keeps what negatives drawn after sampling put there."""
        batch, given = self.batch, to_typed(self.batch.seeds_mask)
        old = batch.node_pairs is not None
        ratios = {key: links.ratio for key, links in links_of(replaced(batch, self.changes)).items()} if old else {}
        masks = {}
        for key, slots in self.slots["seeds"].items():
            real, ratio = self.used["seeds"].get(key, 0), ratios.get(key, 0)
            parts = [(0, real, slots), (real, real * ratio, slots * ratio)][: 2 if ratio else 1]
            padded = [
                pad_rows(given[key][first : first + count], size, False)
                if key in given
                else prefix_mask(count, size, self.device)
                for first, count, size in parts
            ]
            masks[key] = torch.cat(padded) if ratio else padded[0]
            self.real[("seeds_mask",), key] = real if key in given else ABSENT
        self.changes["seeds_mask",] = from_typed(masks)

    def pad_layer(self, i: int, edges: dict[TypeName, CSCFormatBase]) -> None:
        rows, columns, path = f"nodes:{i}", f"nodes:{i + 1}", ("sampled_subgraphs", i)
        padded = {}
        for key, slots in self.slots[f"edges:{i}"].items():
            source, destination = ends_of(key)
            if key in edges:
                indptr, indices = edges[key].indptr, edges[key].indices
            else:
                ids = _some_ids(self.batch)
                like = next(iter(edges.values()), CSCFormatBase._of(indptr=ids, indices=ids))
                indptr, indices = like.indptr.new_zeros(self.used[columns].get(destination, 0) + 1), like.indices[:0]
            self.real[(*path, "sampled_csc"), key] = indices.shape[0] if key in edges else ABSENT
            real_rows = self.used[rows].get(source, 0)
            indptr, indices = pad_csc(
                indptr,
                indices,
                slots,
                self.slots[columns][destination],
                real_rows,
                self.slots[rows][source],
                "layers" in self.unseen,
            )
            padded[key] = CSCFormatBase._of(indptr=indptr, indices=indices)
        self.changes[(*path, "sampled_csc")] = from_typed(padded)
        for name, axis in (("edges_mask", f"edges:{i}"), ("rows_mask", rows), ("columns_mask", columns)):
            self.changes[(*path, name)] = self.mask(axis)


def _some_ids(batch: MiniBatch) -> torch.Tensor:
    """A tensor with the device and dtype of the batch's IDs."""
    first = next(iter((to_typed(batch.input_nodes) or seeds_of(batch)).values()), None)
    if first is None:
        raise BadValueError("A batch needs seeds or input_nodes to be padded, but this one has neither.")
    return first[0] if isinstance(first, (tuple, list)) else first


def _first(ids: torch.Tensor) -> int:
    return int(ids.numpy()[0] if type(ids) is torch.Tensor and ids.is_cpu else ids[0])


def _check_memory(fields: list[Field], slots: Axes) -> None:
    total = id_bytes(slots)
    for field in fields:
        for key, value in field.values.items() if field.is_feature else ():
            total += slots.get(field.axis, {}).get(key, 0) * math.prod(value.shape[1:]) * value.element_size()
    check_sizes_fit_memory(total)


def id_bytes(slots: Axes) -> int:
    """At least how much memory the IDs and masks of a padded batch take."""
    return sum(9 * sum(counts.values()) for counts in slots.values())


def check_sizes_fit_memory(num_bytes: int) -> None:
    """Refuse sizes that cannot be allocated."""
    check_fits_memory(num_bytes, "One batch of these fixed sizes", "Use sizes='auto', or smaller batches or fanouts.")
