"""What a stage can learn about the small graphs that will reach it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from gbpipes._errors import BadTypeError, describe
from gbpipes.batch.graph_batch import GraphBatch, columns_of
from gbpipes.batch.graph_columns import Columns
from gbpipes.batch.graph_set import GraphSet
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.pipes.base import Pipe
from gbpipes.pipes.execution import Pass
from gbpipes.pipes.item_sampler import ItemSampler
from gbpipes.pipes.source import CALIBRATION_BATCHES


def sampler_of_graphs(pipe: Pipe) -> ItemSampler | None:
    """The `ItemSampler` over a `GraphSet` whose batches reach the end of ``pipe`` with their sizes, if any."""
    source, stages = pipe._plan()
    if not isinstance(source, ItemSampler) or not isinstance(source._item_set, GraphSet):
        return None
    return None if any(part._is_users or hasattr(part, "sizes") for part in (source, *stages)) else source


def graphs_in(batch: Any) -> tuple[Columns, torch.device]:
    """The real graphs of whatever ``pack`` takes, and their device."""
    if isinstance(batch, MiniBatch):
        batch = batch.to_graph_batch()
    if not isinstance(batch, GraphBatch):
        raise BadTypeError(
            f"Packing needs GraphBatches, or MiniBatches sampled with disjoint=True, but got {describe(batch)}. "
            "Start with ItemSampler(graph_set, batch_size)."
        )
    return columns_of(batch), batch.graph_ids.device


def sample_of_graphs(pipe: Pipe) -> Iterator[tuple[Columns, torch.device]]:
    """`graphs_in` some batches like an epoch's. This uses up no epoch."""
    with contextlib.closing(pipe._flow(Pass(calibrating=True))) as flow:
        for _, batch in itertools.islice(flow, 2 * CALIBRATION_BATCHES):
            yield graphs_in(batch)
