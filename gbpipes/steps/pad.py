"""The step that pads samples, and decides what becomes of one that is too large."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from gbpipes.core.errors import SizeOverflowError
from gbpipes.core.keys import BatchContext
from gbpipes.core.sample import LABELS, SEEDS, Sample
from gbpipes.core.types import of_type
from gbpipes.engine.step import DROP
from gbpipes.kernels.bounds import Bounds
from gbpipes.padding.backends import GpuCounts, HostCounts
from gbpipes.padding.capacity import Capacity, Overflow, totals
from gbpipes.padding.measure import measure, placed_attributes
from gbpipes.padding.pad import pad, some_ids
from gbpipes.padding.rows import PadValues
from gbpipes.padding.sizes import FixedSizes, split_axis
from gbpipes.padding.stats import PaddingStats, ShapeCounter, add_counts
from gbpipes.padding.trim import emptied, trim
from gbpipes.steps.base import SampleStep, Warnings


@dataclasses.dataclass(frozen=True)
class PadSample(SampleStep):
    """Pads a sample to ``sizes``. `FixedSizePadder` explains the options."""

    sizes: FixedSizes
    on_overflow: str
    pad_values: PadValues
    stats: PaddingStats
    shapes: ShapeCounter
    warnings: Warnings
    in_place: frozenset[str] = frozenset()
    """``"features"`` or ``"layers"``, if their memory may be extended. Only `pad_in_place` knows when that is safe."""

    def __call__(self, value: Sample, context: BatchContext) -> Any:
        lengths = measure(value)
        capacity, counts = self.capacity(value.has_node_seeds), {}
        if excess := capacity.overflows(lengths):
            counts["overflows"] = 1
            if self.on_overflow == "grow":
                capacity = capacity.grown_to_fit(lengths)
                if not context.calibrating:
                    context.on_delivery.append(functools.partial(self.shapes.add_grown, repr(capacity.slots)))
            elif self.on_overflow == "skip":
                counts |= {"skipped_batches": 1, "skipped_seeds": sum(lengths[SEEDS].values())}
                if context.world_size == 1:
                    if not context.calibrating:
                        context.on_delivery.append(functools.partial(add_counts, self.stats, counts))
                    return DROP
                value = emptied(value, lengths, capacity)  # so that all ranks take the same number of steps
                lengths = measure(value)
            else:
                self._check_trimmable(value, excess, context)
                value, before = trim(value, lengths, capacity), totals(lengths)
                lengths = measure(value)
                nodes, edges = totals(lengths)
                counts |= {"trimmed_nodes": before[0] - nodes, "trimmed_edges": before[1] - edges}
        attributes, backend = placed_attributes(value, lengths, self.sizes.extras), HostCounts(some_ids(value).device)
        padded = pad(value, attributes, lengths, capacity, self.pad_values, backend, self.in_place)
        self.count(padded, counts | capacity.usage(lengths), context)
        return padded

    def __str__(self) -> str:
        return f"PadSample({' and '.join(sorted(self.in_place))} in place)" if self.in_place else "PadSample"

    def capacity(self, node_seeds: bool) -> Capacity:
        """The `Capacity` for a sample whose seeds are nodes, or links."""
        if node_seeds not in self._capacities:
            self._capacities[node_seeds] = Capacity(self.sizes, node_seeds)
        return self._capacities[node_seeds]

    def count(self, padded: Sample, counts: dict[str, int], context: BatchContext) -> None:
        """Have a padded sample counted, and any warnings about it issued, when it is delivered."""
        if context.calibrating:
            return
        context.on_delivery.append(functools.partial(add_counts, self.stats, counts))
        if self.pad_values.unused:
            context.on_delivery.append(lambda: self.pad_values.warn_of_unused(context.padded_features))
        for key, labels in padded.attributes[LABELS].values.items() if LABELS in padded.attributes else ():
            if not labels.dtype.is_signed and self.pad_values.keys().isdisjoint(("labels", (key, "labels"))):
                self.warnings.once(
                    context,
                    f"Labels of dtype {labels.dtype} have no spare value, so they are padded with 0, which a loss "
                    "without seeds_mask counts as real. Convert them with .long() or .float(), or pass "
                    "pad_values={'labels': 0} and always use the mask.",
                )

    def runs_under_bounds(self, device: torch.device) -> bool:
        return True

    def under_bounds(self, sample: Sample, bounds: Bounds) -> tuple[Sample, dict[str, dict[Any, torch.Tensor]]] | None:
        """Pad what was sampled under fixed bounds, and return it with the counts of its nodes and edges.

        The result is right only if no count passes the capacity. Returns ``None`` if the sample has too many seeds,
        or other types than the sizes, or attributes that follow its nodes or edges.
        """
        lengths, capacity = measure(sample), self.capacity(sample.has_node_seeds)
        if any(over.axis == SEEDS for over in capacity.overflows(lengths)):
            return None
        if any(lengths[axis].keys() != slots.keys() for axis, slots in capacity.slots.items() if axis != SEEDS):
            return None
        attributes = placed_attributes(sample, lengths, self.sizes.extras)
        if any(split_axis(attribute.axis or "")[0] != SEEDS for attribute in attributes.values()):
            return None
        backend = GpuCounts(some_ids(sample).device)
        counts = backend.counts(sample, lengths, bounds)
        padded = pad(sample, attributes, counts, capacity, self.pad_values, backend)
        backend.finish()
        return padded, {axis: own for axis, own in counts.items() if axis != SEEDS}

    @functools.cached_property
    def _capacities(self) -> dict[bool, Capacity]:
        return {}

    def _check_trimmable(self, sample: Sample, excess: list[Overflow], context: BatchContext) -> None:
        seed_axes = SEEDS, f"nodes:{len(sample.layers or ())}"
        for axis, key, count, most in excess:
            if self.on_overflow == "error" or axis in seed_axes:
                raise SizeOverflowError(
                    f"Batch {context.position} of epoch {context.epoch} has {count} along {axis}{of_type(key)}, but "
                    f"the fixed sizes hold {most}{', and seeds are never trimmed' * (self.on_overflow == 'trim')}. "
                    "Raise the sizes, or pass on_overflow='grow'."
                )
