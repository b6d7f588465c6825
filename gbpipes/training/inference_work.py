"""Cutting a graph into the batches of layer-wise inference, and sharing those among the ranks that hold it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gbpipes.collective.group import Call
from gbpipes.collective.messages import gather
from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadValueError
from gbpipes.core.types import Tensors, TypeName, of_type
from gbpipes.features.base import Feature
from gbpipes.features.memory import TorchBasedFeature
from gbpipes.features.sharded import ShardedFeature
from gbpipes.sampling.share import Share

Span = tuple[TypeName, range]
"""A run of nodes of one type. A type without nodes has an empty one, which shows the shape of its rows."""


class Work:
    """The batches of one process that has the whole graph.

    Attributes:
        spans: The batches whose outputs it computes.
        idle: Further batches, without nodes, in which it only serves other ranks.
    """

    def __init__(self, csc: Csc, batch_size: int, max_edges: int) -> None:
        self.spans = _spans(csc, batch_size, max_edges, 0, 0)[0]
        self.idle: list[Span] = []

    def rows(self) -> dict[TypeName, range]:
        """By type, the nodes whose outputs it computes."""
        starts = {name: span.start for name, span in reversed(self.spans)}
        return {name: range(starts[name], span.stop) for name, span in self.spans}

    def degrees(self, count: Callable[[list[Span]], Tensors]) -> Callable[[], Tensors]:
        """A function for one layer that gives ``count`` of all batches. It counts when it is first called."""
        return functools.cache(lambda: count(self.spans))

    def end_batch(self) -> None:
        """Called after each batch, idle or not."""

    def features(self, tables: Tensors, layer: str) -> dict[TypeName, Feature]:
        """A layer's outputs for all nodes, given those for its `rows`."""
        return {name: TorchBasedFeature(table) for name, table in tables.items()}


class SharedWork(Work):
    """One rank's part of the same batches: those that end in its share. All its methods are collective."""

    def __init__(self, share: Share, batch_size: int, max_edges: int) -> None:
        self._share, self._group, place = share, share.group, (0, 0)
        for rank in range(self._group.world_size):  # a batch begins where the one before ends
            if rank == self._group.rank:
                self.spans, place = _spans(share, batch_size, max_edges, *place, share.first_edge)
            place = self._gather(place)[rank]
        self.idle = [(next(iter(share.schema.nodes)), range(0))] * (
            max(self._gather(len(self.spans))) - len(self.spans)
        )

    def _gather(self, value: Any) -> list[Any]:
        return gather(self._group, Call.INFERRING, value)

    def degrees(self, count: Callable[[list[Span]], Tensors]) -> Callable[[], Tensors]:
        """A rank whose layer wants them says so in place of ending its batch, and then all count together."""

        @functools.cache
        def total() -> Tensors:
            return {
                name: self._group.add_up(Call.INFERRING, own) for name, own in count(self.spans + self.idle).items()
            }

        def asked() -> Tensors:
            if not total.cache_info().currsize:
                self._gather(True)
            return total()

        self._total = total
        return asked

    def end_batch(self) -> None:
        while any(self._gather(False)):
            self._total()

    def features(self, tables: Tensors, layer: str) -> dict[TypeName, Feature]:
        heard = self._gather({name: (table.shape[1:], table.dtype) for name, table in tables.items()})
        features: dict[TypeName, Feature] = {}
        for name, (_, size) in self._share.schema.nodes.items():
            if kinds := [own[name] for own in heard if name in own]:
                share = tables.get(name, torch.empty((0, *kinds[0][0]), dtype=kinds[0][1], device="cpu"))
                features[name] = ShardedFeature(share, timeout=self._group.timeout, group=self._group.members)
                if features[name].count() != size:
                    raise BadValueError(f"{layer} must return rows{of_type(name)} in every batch or in none.")
        return features


@contextlib.contextmanager
def work_on(csc: Csc, batch_size: int, max_edges: int) -> Iterator[Work]:
    """This process's work. If that fails, the ranks that share the graph hear of it."""
    if isinstance(csc, Share):
        with csc.group.turn():
            yield SharedWork(csc, batch_size, max_edges)
    else:
        yield Work(csc, batch_size, max_edges)


def _spans(
    csc: Csc, batch_size: int, max_edges: int, start: int, offset: int, first_edge: int = 0
) -> tuple[list[Span], tuple[int, int]]:
    """The batches from the fused ID ``start``, whose edges begin at ``offset``, that end among the columns of ``csc``.

    Also returns ``start`` and ``offset`` for the next share. Offsets count the whole graph's edges, of which ``csc``
    has those from ``first_edge`` on.
    """
    spans: list[Span] = []
    low, high = csc.first_column, csc.first_column + len(csc.indptr) - 1
    for name, (first, size) in csc.schema.nodes.items():
        while first <= start < first + size:
            limit, known = min(start + batch_size, first + size), max(start, low)
            offsets = csc.indptr[known - low : min(limit, high) - low + 1]
            most = max(min(offset - first_edge + max_edges, len(csc.indices)), -1)
            end = max(known + int(torch.searchsorted(offsets, most, right=True)) - 1, start + 1)
            if high <= end and high < limit:  # the next share may add to it
                return spans, (start, offset)
            spans.append((name, range(start - first, end - first)))
            start, offset = end, first_edge + int(csc.indptr[end - low])
        if not size and low <= first <= high:
            spans.append((name, range(0)))
    return spans, (start, offset)
