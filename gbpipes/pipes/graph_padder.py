"""What `FixedSizePadder` does with batches of small graphs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gbpipes.core.errors import BadTypeError, describe, gb_warning
from gbpipes.core.keys import BatchContext
from gbpipes.engine.run import DROP
from gbpipes.kernels.cpu.jit import Array
from gbpipes.packing.collate import Selection
from gbpipes.packing.graph_batch import GraphBatch, on_device
from gbpipes.packing.graph_columns import GRAPHS, Axis
from gbpipes.packing.graph_padding import Padding, padding_for
from gbpipes.packing.options import FixedSizeOptions, options_for
from gbpipes.packing.overflow import Policy, StatsDelta, count_batch, make_fit
from gbpipes.packing.sizing import likely_case, worst_case
from gbpipes.padding.calibrate import safe_size
from gbpipes.padding.stats import ShapeCounter
from gbpipes.pipes.base import Pipe
from gbpipes.pipes.graph_sources import graphs_in, padding_for_stream, sampler_of_graphs
from gbpipes.pipes.item_sampler import ItemSampler


class GraphPadder:
    """Pads `GraphBatch`es to ``options``, whose limits are all filled in once it has seen graphs."""

    def __init__(self, options: FixedSizeOptions, policy: Policy, pad_values: Mapping[Any, float]) -> None:
        self.options, self._policy = copy.deepcopy(options), policy
        self.options.pad_values.update(FixedSizeOptions(1, pad_values=pad_values).pad_values)
        self._padding: Padding | None = None

    @functools.cached_property
    def _shapes(self) -> ShapeCounter:
        return ShapeCounter("Raise the FixedSizeOptions, pass sizes='worst_case', or use pack or a PackedSampler.")

    def prepare(self, upstream: Pipe) -> None:
        """Settle a missing edge limit."""
        if self._padding is None and self.options.num_edges is None:
            self._padding = padding_for_stream(upstream, self.options)
            self.options = self.options if self._padding is None else self._padding.options

    def check_slots(self, upstream: Pipe) -> None:
        """Warn if every full batch would be grown or skipped for want of a slot."""
        sampler, slots = sampler_of_graphs(upstream), self.options.num_graphs
        count = 0 if sampler is None else min(sampler._batch_size, len(sampler._item_set))
        if count >= slots and self._policy.name in ("grow", "skip"):
            gb_warning(
                f"Every batch of {count} graphs will overflow, because num_graphs is {slots} and counts a padding "
                f"graph. Set it to {count + 1}."
            )

    def pad(self, batch: Any, context: BatchContext, delta: StatsDelta) -> Any:
        """The padded batch, or ``DROP``."""
        if not isinstance(batch, (GraphBatch, Selection)):
            raise BadTypeError(
                f"FixedSizeOptions are for GraphBatches, but pad_to_fixed_size got {describe(batch)}. For sampled "
                "batches pass sizes='auto' or a FixedSizes."
            )
        graphs, device = graphs_in(batch)
        padding = self._padding = self._padding or padding_for(self.options, graphs.columns)
        padding.check_axes(graphs.columns)
        if not padding.holds(graphs.totals):
            if self._policy.name == "grow":
                delta["overflows"] += 1
                padding = padding.grown_to_fit(graphs.totals)
                if not context.calibrating:
                    sizes = tuple(padding.limits.values())
                    context.on_delivery.append(lambda: self._shapes.add_grown(sizes))
            else:
                what = f"Batch {context.position} of epoch {context.epoch}"
                fitted = make_fit(graphs, padding, self._policy, what, delta)
                delta["skipped_batches"] += fitted is None
                if fitted is None and context.world_size == 1:
                    return DROP
                graphs = graphs[:0] if fitted is None else fitted
        count_batch(graphs.totals, padding, delta)
        return on_device(graphs.collate(padding), device)


def options_for_set(sampler: ItemSampler, cannot_overflow: bool) -> FixedSizeOptions:
    """Sizes for the batches of a sampler over a `GraphSet`, from the sizes of all its graphs."""
    sizes, count = sampler._item_set._sizes(), sampler._batch_size
    most = worst_case(sizes, count)
    if len(sizes) > count and not cannot_overflow:
        totals = np.concatenate([0 * sizes[:1], sizes.cumsum(0)])
        in_order = (totals[count:] - totals[:-count]).max(0)
        shuffled = np.maximum(likely_case(sizes, count), 0 if sampler._window is None else in_order)
        most = np.minimum(most, shuffled if sampler._shuffle else in_order)
    return _with_padding(sampler._item_set._axes, most, count)


def options_for_sample(batches: Sequence[tuple[Sequence[Axis], Array, int]]) -> FixedSizeOptions:
    """Sizes from some batches: each one's axes, its graphs' sizes, and the graphs that it would have if full."""
    count = max(full for *_, full in batches)
    graphs = np.concatenate([sizes for _, sizes, _ in batches])
    fullest = max(len(sizes) for _, sizes, _ in batches)
    totals = np.array([sizes.sum(0) for _, sizes, _ in batches if len(sizes) == fullest], np.int64)
    most = np.array([safe_size(column) for column in totals.T.tolist()], np.int64)
    if len(graphs):
        most = np.maximum(most, likely_case(graphs, count))
    return _with_padding(batches[0][0], most, count)


def _with_padding(axes: Sequence[Axis], most: Array, graphs: int) -> FixedSizeOptions:
    """Add a padding row, and round up to a multiple of 8, which GPUs' matrix units prefer."""
    return options_for({**dict(zip(axes, most // 8 * 8 + 8)), GRAPHS: graphs + 1})
