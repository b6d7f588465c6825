"""`pad` for a batch that was sampled under fixed bounds, whose counts only the card knows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.subgraph import CSCFormatBase
from gbpipes.core.types import TypeName, ends_of, from_typed, to_typed
from gbpipes.kernels import gpu_kernels
from gbpipes.padding.fields import Path, fields_of, measure
from gbpipes.padding.pad import _Padder, overflows, slots_of
from gbpipes.padding.sizes import Axes, FixedSizes, split_axis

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
    padder = _BoundedPadder(batch, room, slots, sizes, pad_values)
    padder.pad_nodes()
    padder.pad_edges()
    for field in fields_of(batch, room, sizes.extras):
        if field.path not in padder.changes:
            if split_axis(field.axis)[0] != "seeds":
                return None
            padder.pad_field(field)  # the host knows these lengths
    padder.mask_seeds()
    limits = [slots[axis][key] - axis.startswith("nodes") for axis, key in padder.counts]
    return Padded(padder.finished(), padder.counts, limits)


def _extended(tensor: torch.Tensor, rows: int, fill: Any) -> torch.Tensor:
    """`pad_rows`, where a fill may be a tensor. Nothing is copied from the host, not even a number."""
    shape = rows - len(tensor), *tensor.shape[1:]
    fill = torch.cat([column.long() for column in fill]) if isinstance(fill, list) else fill
    padding = fill.to(tensor.dtype).expand(shape) if isinstance(fill, torch.Tensor) else tensor.new_full(shape, fill)
    return torch.cat([tensor, padding])


class _BoundedPadder(_Padder):
    """Pads the seeds' fields by the base class's rules. Wherever that has a count of nodes or edges, has a tensor."""

    _extended = staticmethod(_extended)

    def __init__(
        self, batch: MiniBatch, room: Axes, slots: Axes, sizes: FixedSizes, pad_values: Mapping[Any, float]
    ) -> None:
        self.batch, self.slots, self.sizes, self.pad_values = batch, slots, sizes, pad_values
        self.used = {"seeds": room["seeds"]}
        self.layers, self.kernels = batch.sampled_subgraphs, gpu_kernels().padding
        self.changes, self.real = {}, {}
        self.counts: dict[Place, torch.Tensor] = {}
        self._numbers: dict[int, torch.Tensor] = {}
        nodes = to_typed(batch.input_nodes)
        self.device = next(iter(nodes.values())).device
        self.first_node = {key: ids[:1].clamp(min=0) if len(ids) else self.number(0) for key, ids in nodes.items()}

    def number(self, value: int) -> torch.Tensor:
        if value not in self._numbers:
            self._numbers[value] = torch.full((1,), value, dtype=torch.int64, device=self.device)
        return self._numbers[value]

    def _as_tensor(self, lengths: list[Any]) -> torch.Tensor:
        return torch.cat([self.number(length) if isinstance(length, int) else length for length in lengths])

    def _real_columns(self, node_type: TypeName) -> torch.Tensor:
        return self.counts[f"nodes:{len(self.layers)}", node_type]

    def _set(self, path: Path, values: dict[TypeName, Any], axis: str) -> None:
        self.changes[path] = from_typed(values)
        self.real |= {(path, key): self.counts[axis, key] for key in values}

    def pad_nodes(self) -> None:
        frontiers = [self.batch.input_nodes, *(layer.original_column_node_ids for layer in self.layers)]
        for i, frontier in enumerate(frontiers):
            axis, padded, masks = f"nodes:{i}", {}, {}
            for key, slots in self.slots[axis].items():
                ids = to_typed(frontier)[key]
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
                self.changes[(*path, mask_name)] = from_typed(masks)

    def pad_edges(self) -> None:
        for i, layer in enumerate(self.layers):
            axis, rows, columns, padded, masks = f"edges:{i}", f"nodes:{i}", f"nodes:{i + 1}", {}, {}
            for key in self.slots[axis]:
                csc, (source, destination) = to_typed(layer.sampled_csc)[key], ends_of(key)
                self.counts[axis, key] = csc.indptr[-1:].long()
                places = (axis, key), (columns, destination), (rows, source)
                counts, slots = torch.cat([self.counts[p] for p in places]), [self.slots[a][k] for a, k in places]
                indptr, indices, masks[key] = self.kernels.pad_csc(csc.indptr, csc.indices, counts, slots)
                padded[key] = CSCFormatBase._of(indptr=indptr, indices=indices)
            self._set(("sampled_subgraphs", i, "sampled_csc"), padded, axis)
            self.changes["sampled_subgraphs", i, "edges_mask"] = from_typed(masks)
        if self.layers[0].original_edge_ids is not None:
            self._pad_edge_ids([to_typed(layer.original_edge_ids) for layer in self.layers])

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
