"""The padder's two back ends: one for lengths that the host knows, and one for lengths that are on a GPU.

A *count* is the number of real entries of a tensor. Usually it is the tensor's length, an int. A tensor that was
sampled under fixed bounds (`gbpipes.kernels.bounds`) is longer, and its count is a (1,) int64 tensor on the GPU.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import torch

from gbpipes.core.sample import SEEDS, Axes, Edges, Sample
from gbpipes.kernels import gpu_kernels
from gbpipes.kernels.bounds import Bounds
from gbpipes.padding.rows import pad_csc, pad_rows, prefix_mask

Count = Any

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class HostCounts:
    """Pads tensors whose entries are all real, on any device."""

    pad_rows = staticmethod(pad_rows)
    """For a tensor of known length: ``(tensor, slots, fill, in_place)``."""
    prefix_mask = staticmethod(prefix_mask)
    """For a known length: ``(real, slots, device)``."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def first_id(self, ids: torch.Tensor, count: Count, default: Any) -> Any:
        """The first real ID, or ``default`` if there is none."""
        if not count:
            return default
        return int(ids.numpy()[0] if type(ids) is torch.Tensor and ids.is_cpu else ids[0])

    def pad_ids(
        self, ids: torch.Tensor, count: Count, slots: int, fill: Any, in_place: bool, masked: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The real IDs and then ``fill``, and if ``masked`` their mask."""
        return pad_rows(ids, slots, fill, in_place), prefix_mask(count, slots, self.device) if masked else None

    def pad_csc(
        self, edges: Edges, counts: list[Count], slots: list[int], in_place: bool
    ) -> tuple[Edges, torch.Tensor]:
        """Padded edges and their mask. ``counts`` and ``slots`` are of the edges, the columns and the rows."""
        padded = pad_csc(*edges, slots[0], slots[1], counts[2], slots[2], in_place)
        return Edges(*padded), prefix_mask(counts[0], slots[0], self.device)

    def vector(self, counts: list[Count]) -> torch.Tensor:
        """These counts as one int64 tensor."""
        return torch.tensor(counts, device=self.device)


@dataclasses.dataclass
class _FirstId:
    """The first real ID in some vectors, each with its count. It is looked up when it is first used."""

    vectors: list[tuple[torch.Tensor, torch.Tensor]]

    @functools.cached_property
    def tensor(self) -> torch.Tensor:
        found: torch.Tensor = gpu_kernels().padding.first_id(self.vectors)
        return found


class GpuCounts(HostCounts):
    """Pads what was sampled under fixed bounds. It reads nothing back, and copies not even a number from the host.

    `pad_ids` and `pad_csc` return tensors that only `finish` fills, so that a layer takes one launch.
    If a count exceeds its slots, the results are meaningless but nothing is written out of bounds.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._kernels = gpu_kernels().padding
        self.prefix_mask = self._kernels.prefix_mask
        self._numbers: dict[int, torch.Tensor] = {}
        self._ids: list[Any] = []
        self._edges: list[Any] = []

    def counts(self, sample: Sample, lengths: Axes, bounds: Bounds) -> dict[str, dict[Any, Count]]:
        """The counts along the axes of a sample made under ``bounds``, whose tensors have these ``lengths``."""
        layers = sample.layers or ()
        counts: dict[str, dict[Any, Count]] = {SEEDS: lengths[SEEDS]}
        for i, nodes in enumerate([sample.input_nodes, *(layer.columns for layer in layers)]):
            counts[f"nodes:{i}"] = {key: self._tensor(bounds.real_rows(ids)) for key, ids in (nodes or {}).items()}
        for i, layer in enumerate(layers):
            counts[f"edges:{i}"] = {key: bounds.real_edges(edges.indptr) for key, edges in layer.edges.items()}
        return counts

    def pad_rows(self, tensor: torch.Tensor, slots: int, fill: Any, in_place: bool = False) -> torch.Tensor:  # type: ignore[override]
        word, shape = _WORDS.get(tensor.element_size(), torch.int64), (slots, *tensor.shape[1:])
        if not tensor.numel():
            tensor = tensor.new_empty(0)  # whose strides allow any view
        if isinstance(fill, (int, float)):
            fill = torch.tensor([fill], dtype=tensor.dtype, device="cpu").view(word).tolist()
        fills = fill if isinstance(fill, list) else [fill]
        fill = fills[0] if all(own is fills[0] for own in fills) else self.vector(fills)
        words, length = tensor.contiguous().view(-1).view(word), math.prod(shape) * tensor.itemsize // word.itemsize
        padded: torch.Tensor = self._kernels.extend(
            words, length, fill if isinstance(fill, int) else self._tensor(fill)
        )
        return padded.view(tensor.dtype).view(shape)

    def first_id(self, ids: torch.Tensor, count: Count, default: Any) -> Any:
        return _FirstId([(ids, count), *(default.vectors if default else ())])

    def pad_ids(
        self, ids: torch.Tensor, count: Count, slots: int, fill: Any, in_place: bool, masked: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        out, mask = ids.new_empty(slots), ids.new_empty(slots, dtype=torch.uint8) if masked else None
        self._ids.append(self._kernels.IdsToPad(ids, count, self._tensor(fill), out, mask))
        return out, None if mask is None else mask.view(torch.bool)

    def pad_csc(
        self, edges: Edges, counts: list[Count], slots: list[int], in_place: bool
    ) -> tuple[Edges, torch.Tensor]:
        wide = torch.int64 if max(slots[0], slots[2]) >= 2**31 else None
        padded = Edges(edges.indptr.new_empty(slots[1] + 1, dtype=wide), edges.indices.new_empty(slots[0], dtype=wide))
        mask = edges.indices.new_empty(slots[0], dtype=torch.uint8)
        self._edges.append(self._kernels.EdgesToPad(*edges, counts, slots, (*padded, mask)))
        return padded, mask.view(torch.bool)

    def vector(self, counts: list[Count]) -> torch.Tensor:
        return torch.cat([self._tensor(count).long() for count in counts])

    def finish(self) -> None:
        """Fill the tensors that `pad_ids` and `pad_csc` have returned."""
        for job in self._edges:
            edge_ids, _, rows = zip(job.counts, job.slots)
            self._kernels.pad_layer(job, self._take_ids(*edge_ids), self._take_ids(*rows))
        for job in self._ids:
            self._kernels.pad_ids(job)

    def _take_ids(self, count: Count, slots: int) -> Any:
        """Remove and return the job of a vector that has this very count and these slots, if there is one."""
        found = next((i for i, job in enumerate(self._ids) if job.real is count and len(job.out) == slots), None)
        return None if found is None else self._ids.pop(found)

    def _tensor(self, value: Any) -> torch.Tensor:
        if isinstance(value, int) and value not in self._numbers:
            self._numbers[value] = torch.full((1,), value, dtype=torch.int64, device=self.device)
        return self._numbers[value] if isinstance(value, int) else value.tensor if type(value) is _FirstId else value
