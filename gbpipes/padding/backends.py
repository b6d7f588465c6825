"""The padder's two back ends: one for lengths that the host knows, and one for lengths that are on a GPU.

A *count* is the number of real entries of a tensor. Usually it is the tensor's length, an int. A tensor that was
sampled under fixed bounds (`gbpipes.kernels.bounds`) is longer, and its count is a (1,) int64 tensor on the GPU.
"""

from __future__ import annotations

from typing import Any

import torch

from gbpipes.core.sample import SEEDS, Axes, Edges, Sample
from gbpipes.kernels import gpu_kernels
from gbpipes.padding.rows import pad_csc, pad_rows, prefix_mask

Count = Any


class HostCounts:
    """Pads tensors whose entries are all real, on any device."""

    pad_rows = staticmethod(pad_rows)
    """For a tensor of known length: ``(tensor, slots, fill, in_place)``."""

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


class GpuCounts(HostCounts):
    """Pads what was sampled under fixed bounds. It reads nothing back, and copies not even a number from the host.

    If a count exceeds its slots, the results are meaningless but nothing is written out of bounds.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._kernels = gpu_kernels().padding
        self._numbers: dict[int, torch.Tensor] = {}

    def counts(self, sample: Sample, lengths: Axes) -> dict[str, dict[Any, Count]]:
        """The counts along the axes of a sample whose tensors have these ``lengths``."""
        layers = sample.layers or ()
        counts: dict[str, dict[Any, Count]] = {SEEDS: lengths[SEEDS]}
        for i, nodes in enumerate([sample.input_nodes, *(layer.columns for layer in layers)]):
            counts[f"nodes:{i}"] = {key: self._kernels.count_real(ids) for key, ids in (nodes or {}).items()}
        for i, layer in enumerate(layers):
            counts[f"edges:{i}"] = {key: edges.indptr[-1:].long() for key, edges in layer.edges.items()}
        return counts

    def pad_rows(self, tensor: torch.Tensor, slots: int, fill: Any, in_place: bool = False) -> torch.Tensor:  # type: ignore[override]
        shape = slots - len(tensor), *tensor.shape[1:]
        fill = self.vector(fill) if isinstance(fill, list) else fill
        padding = fill.to(tensor.dtype).expand(shape) if torch.is_tensor(fill) else tensor.new_full(shape, fill)
        return torch.cat([tensor, padding])

    def first_id(self, ids: torch.Tensor, count: Count, default: Any) -> Any:
        return self._kernels.pad_ids(ids, count, 1, self._tensor(0 if default is None else default))

    def pad_ids(
        self, ids: torch.Tensor, count: Count, slots: int, fill: Any, in_place: bool, masked: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        mask = torch.empty(slots, dtype=torch.bool, device=self.device) if masked else None
        return self._kernels.pad_ids(ids, count, slots, fill, mask), mask

    def pad_csc(
        self, edges: Edges, counts: list[Count], slots: list[int], in_place: bool
    ) -> tuple[Edges, torch.Tensor]:
        indptr, indices, mask = self._kernels.pad_csc(*edges, torch.cat(counts), slots)
        return Edges(indptr, indices), mask

    def vector(self, counts: list[Count]) -> torch.Tensor:
        return torch.cat([self._tensor(count).long() for count in counts])

    def _tensor(self, count: Count) -> torch.Tensor:
        if isinstance(count, int) and count not in self._numbers:
            self._numbers[count] = torch.full((1,), count, dtype=torch.int64, device=self.device)
        return self._numbers[count] if isinstance(count, int) else count
