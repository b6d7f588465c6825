"""The steps that batch, pad and pack small graphs."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.core.errors import BadTypeError, describe
from gbpipes.core.keys import BatchContext
from gbpipes.engine.step import DROP, Boundary, Step
from gbpipes.packing.collate import Selection, select_all
from gbpipes.packing.graph_batch import GraphBatch, columns_of, on_device
from gbpipes.packing.graph_padding import Padding, padding_for
from gbpipes.packing.options import FixedSizeOptions
from gbpipes.packing.overflow import Policy, StatsDelta, count_batch, fit
from gbpipes.padding.stats import PaddingStats, ShapeCounter, add_counts


def graphs_in(batch: Any) -> tuple[Selection, torch.device]:
    """The graphs of a `Selection`, a `GraphBatch` or a disjoint `MiniBatch`, without padding, and their device."""
    if isinstance(batch, Selection):
        return batch, torch.device("cpu")
    if isinstance(batch, MiniBatch):
        batch = batch.to_graph_batch()
    if not isinstance(batch, GraphBatch):
        raise BadTypeError(
            f"Packing needs GraphBatches, or MiniBatches sampled with disjoint=True, but got {describe(batch)}. "
            "Start with ItemSampler(graph_set, batch_size), and make the set with GraphSet.from_pyg or the like."
        )
    return select_all(columns_of(batch)), batch.graph_ids.device


@dataclasses.dataclass(frozen=True)
class Collate(Step):
    """Copies a `Selection` of a set's graphs into a `GraphBatch`."""

    takes = Selection
    gives = object
    is_conversion = True

    def __call__(self, value: Selection, context: BatchContext) -> GraphBatch:
        return value.collate()


class GraphLimits:
    """The `FixedSizeOptions` of one stage. Limits that they leave open are settled once, from the first graphs seen."""

    def __init__(self, options: FixedSizeOptions, pad_values: Mapping[Any, float]) -> None:
        self.options = copy.deepcopy(options)
        self.options.pad_values.update(FixedSizeOptions(1, pad_values=pad_values).pad_values)
        self.padding: Padding | None = None


@dataclasses.dataclass(frozen=True)
class PadGraphs(Step):
    """Pads a `GraphBatch`, or a `Selection` as it is copied into one."""

    limits: GraphLimits
    policy: Policy
    stats: PaddingStats
    shapes: ShapeCounter

    def __call__(self, value: Any, context: BatchContext) -> Any:
        if not isinstance(value, (GraphBatch, Selection)):
            raise BadTypeError(
                f"FixedSizeOptions are for GraphBatches, but pad_to_fixed_size got {describe(value)}. For sampled "
                "batches pass sizes='auto' or a FixedSizes."
            )
        (graphs, device), limits, delta = graphs_in(value), self.limits, StatsDelta()
        usual = limits.padding = limits.padding or padding_for(limits.options, graphs.columns)
        usual.check_axes(graphs.columns)
        fitted, padding = fit(graphs, usual, self.policy, f"Batch {context.position} of epoch {context.epoch}", delta)
        delta["skipped_batches"] += fitted is None
        if not context.calibrating:
            context.on_delivery.append(functools.partial(add_counts, self.stats, delta))
            if padding is not usual:
                context.on_delivery.append(functools.partial(self.shapes.add_grown, tuple(padding.limits.values())))
        if fitted is None and context.world_size == 1:
            return DROP
        graphs = graphs[:0] if fitted is None else fitted  # so that all ranks take the same number of steps
        count_batch(graphs.totals, padding, delta)
        return on_device(graphs.collate(padding), device)


@dataclasses.dataclass(frozen=True)
class PackGraphs(Boundary):
    """Regroups `GraphBatch`es, or `Selection`s, into padded packs."""

    regroups: bool = True
