"""`pad` for a batch that was sampled under fixed bounds, whose counts only the card knows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from gbpipes._types import TypeName, by_type, column_types, ends_of, restore
from gbpipes.batch.links import links_of
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.subgraph import CSCFormatBase
from gbpipes.kernels import gpu_kernels
from gbpipes.shapes.fields import SEED_FIELDS, Field, Path, fields_of, length_of, measure, replaced
from gbpipes.shapes.pad import ABSENT, _Padder, overflows, slots_of
from gbpipes.shapes.sizes import FixedSizes, split_axis

Place = tuple[str, TypeName]
"""An axis and a type."""


class Padded(NamedTuple):
    """A padded batch, which is right only if no count passes its limit."""

    batch: MiniBatch
    counts: dict[Place, torch.Tensor]
    """(1,) int64 each, along the axes of nodes and edges."""
    limits: list[int]


def pad_bounded(batch: MiniBatch, sizes: FixedSizes, pad_values: Mapping[Any, float]) -> Padded | None:
    """Pad a built-in sampler's batch without asking the card anything.

    Returns ``None`` if it has too many seeds, or other types than the sizes, or attributes that follow its nodes.
    """
    room, slots = measure(batch), slots_of(batch, sizes)
    if any(axis == "seeds" for axis, *_ in overflows(batch, room, sizes)):
        return None
    if any(room[axis].keys() != slots[axis].keys() for axis in slots if axis != "seeds"):
        return None
    padder = _BoundedPadder(batch, slots, sizes, pad_values)
    padder.pad_nodes()
    padder.pad_edges()
    for field in fields_of(batch, room, sizes.extras):
        if field.path not in padder.changes and not padder.pad_seed_field(field, room["seeds"]):
            return None
    padder.mask_first_seeds(room["seeds"])
    paths = sorted(padder.real, key=str)
    lengths = [padder.real[path] for path in paths]
    padder.changes["_padded_fields",] = tuple(paths)
    padder.changes["_real_rows",] = torch.cat([padder.number(n) if isinstance(n, int) else n for n in lengths])
    if pad_values:
        padder.changes["_pad_values",] = tuple(pad_values.items())
    limits = [slots[axis][key] - axis.startswith("nodes") for axis, key in padder.counts]
    return Padded(replaced(batch, padder.changes), padder.counts, limits)


class _BoundedPadder(_Padder):
    """Takes its pad values and blanks from the base class, and wherever that has a count, has a tensor."""

    real: dict[Any, Any]
    first_node: dict[TypeName, Any]

    def __init__(self, batch: MiniBatch, slots: Any, sizes: FixedSizes, pad_values: Mapping[Any, float]) -> None:
        self.batch, self.slots, self.sizes, self.pad_values = batch, slots, sizes, pad_values
        self.layers, self.kernels = batch.sampled_subgraphs, gpu_kernels().padding
        self.changes, self.real = {}, {}
        self.counts: dict[Place, torch.Tensor] = {}
        self._numbers: dict[int, torch.Tensor] = {}
        nodes = by_type(batch.input_nodes)
        self.device = next(iter(nodes.values())).device
        self.first_node = {key: ids[:1].clamp(min=0) if len(ids) else self.number(0) for key, ids in nodes.items()}

    def number(self, value: int) -> torch.Tensor:
        if value not in self._numbers:
            self._numbers[value] = torch.full((1,), value, dtype=torch.int64, device=self.device)
        return self._numbers[value]

    def _set(self, path: Path, values: dict[TypeName, Any], axis: str) -> None:
        self.changes[path] = restore(values)
        self.real |= {(path, key): self.counts[axis, key] for key in values}

    def pad_nodes(self) -> None:
        frontiers = [self.batch.input_nodes, *(layer.original_column_node_ids for layer in self.layers)]
        for i, frontier in enumerate(frontiers):
            axis, padded, masks = f"nodes:{i}", {}, {}
            for key, slots in self.slots[axis].items():
                ids = by_type(frontier)[key]
                count = self.counts[axis, key] = self.kernels.count_real(ids)
                masks[key] = torch.empty(slots, dtype=torch.bool, device=self.device)
                padded[key] = self.kernels.pad_ids(ids, count, slots, self.first_node[key], masks[key])
            inner, outer = ("sampled_subgraphs", i), ("sampled_subgraphs", i - 1)
            uses: list[tuple[Path, str, str]] = [
                (outer, "original_column_node_ids", "columns_mask") if i else ((), "input_nodes", "input_nodes_mask")
            ]
            uses += [(inner, "original_row_node_ids", "rows_mask")] if i < len(self.layers) else []
            for path, name, mask_name in uses:
                self._set((*path, name), padded, axis)
                self.changes[(*path, mask_name)] = restore(masks)

    def pad_edges(self) -> None:
        for i, layer in enumerate(self.layers):
            axis, rows, columns, padded, masks = f"edges:{i}", f"nodes:{i}", f"nodes:{i + 1}", {}, {}
            for key in self.slots[axis]:
                csc, (source, destination) = by_type(layer.sampled_csc)[key], ends_of(key)
                self.counts[axis, key] = csc.indptr[-1:].long()
                places = (axis, key), (columns, destination), (rows, source)
                counts, slots = torch.cat([self.counts[p] for p in places]), [self.slots[a][k] for a, k in places]
                indptr, indices, masks[key] = self.kernels.pad_csc(csc.indptr, csc.indices, counts, slots)
                padded[key] = CSCFormatBase._of(indptr=indptr, indices=indices)
            self._set(("sampled_subgraphs", i, "sampled_csc"), padded, axis)
            self.changes["sampled_subgraphs", i, "edges_mask"] = restore(masks)
        if self.layers[0].original_edge_ids is not None:
            self._pad_edge_ids([by_type(layer.original_edge_ids) for layer in self.layers])

    def _pad_edge_ids(self, ids: list[dict[TypeName, torch.Tensor]]) -> None:
        first = dict.fromkeys(ids[0], self.number(0))  # that of the outermost layer that has one
        for i in reversed(range(len(ids))):
            for key, values in ids[i].items():
                first[key] = self.kernels.pad_ids(values, self.counts[f"edges:{i}", key], 1, first[key])
        for i, values_by_type in enumerate(ids):
            axis = f"edges:{i}"
            padded = {
                key: self.kernels.pad_ids(values_by_type[key], self.counts[axis, key], slots, first[key])
                for key, slots in self.slots[axis].items()
            }
            self._set(("sampled_subgraphs", i, "original_edge_ids"), padded, axis)

    def pad_seed_field(self, field: Field, seeds: Mapping[TypeName, int]) -> bool:
        """Pad a field that has a row for each seed, and say whether it is one. The host knows those lengths."""
        (axis, multiple), padded = split_axis(field.axis), {}
        if axis != "seeds" or field.is_feature or not field.values.keys() <= self.slots[axis].keys():
            return False
        for key in self._types_of(field, axis):
            present, slots = key in field.values, self.slots[axis][key]
            value = field.values[key] if present else self._blank(field, key)
            self.real[field.path, key] = ABSENT if not present else 0 if value is None else length_of(value)
            if present and value is not None and length_of(value) != seeds.get(key, 0) * multiple:
                return False
            padded[key] = None if value is None else self._pad(field, key, value, math.ceil(slots * multiple))
        self.changes[field.path] = field.spelled(padded)
        return True

    def _pad(self, field: Field, key: TypeName, value: Any, rows: int) -> Any:
        name = field.name
        if name == "indexes":
            return _extended(value, rows, len(value))
        if name not in SEED_FIELDS or name == "labels":
            return _extended(value, rows, self.fill_of(field, key, value.dtype))
        fills = self.first_node
        if name.startswith("compacted"):
            fills = {end: self.counts[f"nodes:{len(self.layers)}", end] for end in fills}
        if isinstance(value, (tuple, list)):
            return tuple(_extended(ids, rows, fills[end]) for end, ids in zip(ends_of(key), value))
        if "negative" in name:
            return _extended(value, rows, fills[ends_of(key)[name.endswith("dsts")]])
        ends = [key] if value.ndim == 1 else column_types(key, value.shape[1])
        return _extended(value, rows, torch.cat([fills[end].long() for end in ends]))

    def mask_first_seeds(self, seeds: Mapping[TypeName, int]) -> None:
        links = links_of(replaced(self.batch, self.changes))
        masks = {}
        for key, slots in self.slots["seeds"].items():
            mask = torch.arange(slots, device=self.device) < seeds.get(key, 0)
            ratio = links[key].ratio if key in links else 0
            masks[key] = torch.cat([mask, mask[:, None].expand(slots, ratio).flatten()]) if ratio else mask
            self.real[("seeds_mask",), key] = ABSENT
        self.changes["seeds_mask",] = restore(masks)


def _extended(tensor: torch.Tensor, rows: int, fill: float | torch.Tensor) -> torch.Tensor:
    """``tensor`` followed by rows of ``fill``. Nothing is copied from the host, not even a number."""
    shape = rows - len(tensor), *tensor.shape[1:]
    padding = fill.to(tensor.dtype).expand(shape) if isinstance(fill, torch.Tensor) else tensor.new_full(shape, fill)
    return torch.cat([tensor, padding])
