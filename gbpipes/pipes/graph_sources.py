"""What a stage can learn about the small graphs that will reach it."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.core.errors import BadTypeError, describe
from gbpipes.engine.run import RunOptions
from gbpipes.packing.collate import Selection, select_all
from gbpipes.packing.graph_batch import GraphBatch, columns_of
from gbpipes.packing.graph_columns import EDGE
from gbpipes.packing.graph_padding import Padding, padding_for
from gbpipes.packing.graph_set import GraphSet
from gbpipes.packing.options import FixedSizeOptions
from gbpipes.pipes.base import Pipe
from gbpipes.pipes.item_sampler import ItemSampler
from gbpipes.pipes.source import CALIBRATION_BATCHES


def sampler_of_graphs(pipe: Pipe) -> ItemSampler | None:
    """The `ItemSampler` over a `GraphSet` whose batches reach the end of ``pipe`` with their sizes, if any."""
    source, stages = pipe._plan()
    if not isinstance(source, ItemSampler) or not isinstance(source._item_set, GraphSet):
        return None
    may_resize = any(part._is_users or hasattr(part, "on_overflow") for part in (source, *stages))
    return None if may_resize else source


class _Uncopied(GraphSet):
    def _take(self, index: Any) -> Any:
        return self._select(index)


def without_copying(pipe: Pipe) -> Pipe:
    """``pipe``, or if it is a sampler over a `GraphSet`, a twin for one pass that yields `Selection`s."""
    if not isinstance(pipe, ItemSampler) or sampler_of_graphs(pipe) is None:
        return pipe
    twin, graphs = object.__new__(type(pipe)), copy.copy(pipe._item_set)
    graphs.__class__ = _Uncopied
    vars(twin).update(vars(pipe), _item_set=graphs)  # the count of epochs is shared
    return twin


def graphs_in(batch: Any) -> tuple[Selection, torch.device]:
    """The real graphs of whatever ``pack`` takes, and their device."""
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


def sample_of_graphs(pipe: Pipe) -> Iterator[tuple[Selection, torch.device]]:
    """`graphs_in` some batches like an epoch's. This uses up no epoch."""
    with contextlib.closing(pipe._flow(RunOptions(calibrating=True))) as flow:
        for _, batch in itertools.islice(flow, 2 * CALIBRATION_BATCHES):
            yield graphs_in(batch)


def padding_for_stream(pipe: Pipe, options: FixedSizeOptions) -> Padding | None:
    """``options`` with an edge limit that suits the graphs of ``pipe``, or ``None`` if it has none."""
    sampler = sampler_of_graphs(pipe)
    if sampler is not None:
        return padding_for(options, sampler._item_set._columns, sampler._item_set._sizes())
    first, sizes = None, []
    for graphs, _ in sample_of_graphs(pipe):
        first = graphs.columns if first is None else first
        headroom = [2 if level == EDGE else 1 for level, _ in first.offsets]  # for graphs not seen
        sizes.append(graphs.sizes() * headroom)
    return None if first is None else padding_for(options, first, np.concatenate(sizes))
