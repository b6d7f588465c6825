"""What a stage can learn about the small graphs that will reach it, and the sizes that suit them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from gbpipes.core.errors import gb_warning
from gbpipes.engine.step import RunOptions
from gbpipes.kernels.cpu.jit import Array
from gbpipes.packing.collate import Selection
from gbpipes.packing.graph_columns import EDGE, GRAPHS, Axis
from gbpipes.packing.graph_padding import Padding, padding_for
from gbpipes.packing.graph_set import GraphSet, graph_axes, graph_sizes, stored_columns
from gbpipes.packing.options import FixedSizeOptions, options_for
from gbpipes.packing.sizing import likely_case, worst_case
from gbpipes.padding.calibrate import safe_size
from gbpipes.pipes.base import Pipe, Stage
from gbpipes.pipes.chain import (
    items_of,
    open_stream,
    runs_user_code,
    upstream_pipes,
)
from gbpipes.pipes.item_sampler import ItemSampler
from gbpipes.pipes.source import CALIBRATION_BATCHES
from gbpipes.steps.small_graphs import graphs_in


def sampler_of_graphs(pipe: Pipe) -> ItemSampler | None:
    """The source of ``pipe``, if it is an `ItemSampler` over a `GraphSet` and no stage can change a batch's size."""
    for part in upstream_pipes(pipe):
        if runs_user_code(part) or hasattr(part, "on_overflow") or not isinstance(part, (Stage, ItemSampler)):
            return None
    return part if isinstance(part, ItemSampler) and isinstance(items_of(part), GraphSet) else None


def sample_of_graphs(pipe: Pipe) -> Iterator[tuple[Selection, torch.device]]:
    """The graphs and the device of some calibration batches of ``pipe``. This uses up no epoch."""
    with contextlib.closing(open_stream(pipe, RunOptions(calibrating=True))) as stream:
        for _, batch in itertools.islice(stream, 2 * CALIBRATION_BATCHES):
            yield graphs_in(batch)


def padding_for_stream(pipe: Pipe, options: FixedSizeOptions) -> Padding | None:
    """``options`` with an edge limit that suits the graphs of ``pipe``, or ``None`` if it has none."""
    sampler = sampler_of_graphs(pipe)
    if sampler is not None:
        return padding_for(options, stored_columns(items_of(sampler)), graph_sizes(items_of(sampler)))
    first, sizes = None, []
    for graphs, _ in sample_of_graphs(pipe):
        first = graphs.columns if first is None else first
        headroom = [2 if level == EDGE else 1 for level, _ in first.offsets]  # for graphs not seen
        sizes.append(graphs.sizes() * headroom)
    return None if first is None else padding_for(options, first, np.concatenate(sizes))


def warn_of_too_few_slots(pipe: Pipe, options: FixedSizeOptions) -> None:
    """Warn if every full batch of ``pipe`` would overflow for want of a slot for the padding graph."""
    sampler = sampler_of_graphs(pipe)
    count = 0 if sampler is None else min(sampler._batch_size, len(items_of(sampler)))
    if count >= options.num_graphs:
        gb_warning(
            f"Every batch of {count} graphs will overflow, because num_graphs is {options.num_graphs} and counts a "
            f"padding graph. Set it to {count + 1}."
        )


def options_for_set(sampler: ItemSampler, cannot_overflow: bool) -> FixedSizeOptions:
    """Sizes for the batches of a sampler over a `GraphSet`, from the sizes of all its graphs."""
    sizes, count = graph_sizes(items_of(sampler)), sampler._batch_size
    most = worst_case(sizes, count)
    if len(sizes) > count and not cannot_overflow:
        totals = np.concatenate([0 * sizes[:1], sizes.cumsum(0)])
        in_order = (totals[count:] - totals[:-count]).max(0)
        shuffled = np.maximum(likely_case(sizes, count), 0 if sampler._window is None else in_order)
        most = np.minimum(most, shuffled if sampler._shuffle else in_order)
    return _with_padding(graph_axes(items_of(sampler)), most, count)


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
