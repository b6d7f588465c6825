"""Sampling and padding on a GPU without synchronising with the host.

The steps run *under fixed bounds*: every tensor has a size known in advance (`gbpipes.kernels.bounds`).
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gbpipes.batch.convert import to_minibatch, to_sample
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.core.keys import BatchContext
from gbpipes.core.sample import INPUT_NODES, Attribute, Axes, Axis, Sample
from gbpipes.core.types import ORIGINAL_EDGE_ID, TypeName
from gbpipes.engine.step import Step
from gbpipes.features.base import FeatureKey
from gbpipes.kernels import gpu_kernels
from gbpipes.kernels.bounds import NO_FAULT, Bounds
from gbpipes.kernels.rules import uva_threads
from gbpipes.padding.capacity import Capacity
from gbpipes.padding.rows import pad_value
from gbpipes.steps.fetch import FetchFeatures, Wanted, with_features
from gbpipes.steps.pad import PadSample
from gbpipes.steps.sampling import ExcludeSeedEdges, SampleLayers


class GpuBatch(NamedTuple):
    """What the GPU computes for one batch, before features."""

    batch: MiniBatch
    sample: Sample
    """``batch`` in the internal form."""
    report: torch.Tensor
    """An int64 vector: `NO_FAULT` or an error's code, and then the real length of each of ``places``."""
    places: list[tuple[Axis, TypeName]]
    capacity: Capacity
    wanted: list[Wanted]
    """The features to read."""

    def lengths(self, report: list[int]) -> Axes | None:
        """The real length of each axis, given the report's values, or ``None`` after an overflow or a fault."""
        lengths: Axes = {}
        for (axis, key), count in zip(self.places, report[1:]):
            if count > self.capacity.most[axis][key]:
                return None
            lengths.setdefault(axis, {})[key] = count
        return lengths if report[0] == NO_FAULT else None


class _GpuContext(BatchContext):
    """A context whose keys are tensors on the GPU."""

    key_of: Callable[[str], torch.Tensor]

    def next_key(self, kind: str) -> Any:
        return self.key_of(kind)


@dataclasses.dataclass(frozen=True)
class BoundedSteps:
    """Steps that all run under fixed bounds. Fetching comes last, which changes no result."""

    device: torch.device
    sampling: tuple[Step, ...]
    """Negatives, ``sampler`` and exclusions."""
    sampler: SampleLayers
    padder: PadSample
    fetcher: FetchFeatures | None

    def graph_tensors(self) -> list[torch.Tensor]:
        """The graph's tensors that sampling reads."""
        parts, names = self.sampler.csc.parts, (ORIGINAL_EDGE_ID, self.sampler.options.weights)
        attributes = [(parts.edge_attributes or {}).get(name) for name in names if name is not None]
        return [t for t in (parts.csc_indptr, parts.indices, parts.type_per_edge, *attributes) if t is not None]

    def tables(self) -> dict[FeatureKey, torch.Tensor] | None:
        """The feature tables, or ``None`` if the store has changed so that a GPU kernel cannot read them."""
        return {} if self.fetcher is None else self.fetcher.tables(self.device)

    def sample(self, batch: MiniBatch, context: BatchContext, key_of: Callable[[str], torch.Tensor]) -> GpuBatch | None:
        """Sample and pad a batch that is on the GPU. Returns ``None`` if it needs the ordinary steps."""
        own = _GpuContext(context.seed, context.epoch, context.position, on_delivery=context.on_delivery)
        own.key_of = key_of
        slots, fault = self.padder.sizes.axes(), torch.full((1,), NO_FAULT, dtype=torch.int64, device=self.device)
        edges = max(sum(counts.values()) for axis, counts in slots.items() if axis.startswith("edges"))
        if any(isinstance(step, ExcludeSeedEdges) for step in self.sampling):
            edges *= 2  # the sizes count only the edges that stay
        bounds = Bounds(edges, max(slots[INPUT_NODES].values()), fault)
        sample = to_sample(batch)
        with bounds.in_force():
            for step in self.sampling:
                sample = step(sample, own)
        result = self.padder.under_bounds(sample, bounds)
        if result is None:
            return None
        padded, counts = result
        wanted = [own for own in self.fetcher.wanted(padded) if own.ids is not None] if self.fetcher else []
        places = [(axis, key) for axis in counts for key in counts[axis]]
        report = torch.cat([fault, *(counts[axis][key] for axis, key in places)])
        return GpuBatch(
            to_minibatch(padded), padded, report, places, self.padder.capacity(sample.has_node_seeds), wanted
        )

    def read_features(self, made: GpuBatch, tables: dict[FeatureKey, torch.Tensor]) -> list[torch.Tensor]:
        """The rows for each of ``made.wanted``, in new memory. An ID that a table lacks goes into the report."""
        features, threads = [], uva_threads.set(self.fetcher.max_uva_threads if self.fetcher else None)
        try:
            with Bounds(0, 0, made.report).in_force():
                for wanted in made.wanted:
                    table, filler = tables[wanted.key], None
                    value = pad_value(self.padder.pad_values, wanted.pad_key, table.dtype)
                    if value or isinstance(value, float):
                        filler = torch.full(table.shape[1:], value, dtype=table.dtype, device=self.device)
                    mask = made.sample.masks[wanted.axis][wanted.kind]
                    features.append(gpu_kernels().take_rows(table, wanted.ids, "", filler, mask))
        finally:
            uva_threads.reset(threads)
        return features

    def with_features(self, made: GpuBatch, features: list[torch.Tensor]) -> MiniBatch:
        """``made.batch`` with the result of `read_features`."""
        if self.fetcher is None:
            return made.batch
        attributes = {own.path: Attribute({own.kind: rows}, own.axis) for own, rows in zip(made.wanted, features)}
        return to_minibatch(with_features(to_sample(made.batch), attributes))
