"""Choosing the graphs of each batch by their sizes."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
from torch.utils.data import RandomSampler, Sampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from gbpipes.core.errors import BadTypeError, BadValueError, SizeOverflowError, check_flag, check_int, describe
from gbpipes.core.types import as_id_vector
from gbpipes.kernels.cpu.gather import check_ids
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.packing import fill_in_order
from gbpipes.packing.graph_columns import EDGE, NODE, Axis, counted
from gbpipes.packing.graph_levels import check_indexable
from gbpipes.packing.sizing import measure
from gbpipes.padding.stats import PaddingStats, add_counts

_READ_AHEAD = 4096  # indices


class NoLengthError(NotImplementedError, TypeError):
    """The number of batches is not known. ``list`` and progress bars expect a ``TypeError``."""


class StreamPackingSampler(Sampler[list[int]]):
    """Yields lists of indices: graphs in order, until the next one does not fit.

    The limits count real content only, summed over types. A graph fits if no limit is passed, and a node and an
    edge are left for every graph slot that is still free.

    Args:
        data_source: A PyG dataset or a `GraphSet`.
        max_num_graphs: The most graphs in a batch.
        max_num_nodes, max_num_edges: By default, the largest graph's times ``max_num_graphs``.
        base_sampler: The order of the graphs; sequential by default. ``len`` counts the batches of one pass. There
            is none over an iterator, or if the order changes between passes, as a shuffling sampler's does.
        allow_skip_data: Leave out a graph that does not fit an empty batch, instead of raising.

    Attributes:
        stats: A `PaddingStats`, of which ``skipped_graphs`` is kept.
    """

    _counted_order: Any = None

    def __init__(
        self,
        data_source: Any,
        max_num_graphs: int,
        max_num_nodes: int | None = None,
        max_num_edges: int | None = None,
        base_sampler: Iterable[int] | None = None,
        allow_skip_data: bool = False,
    ) -> None:
        if max_num_graphs is None:
            raise BadValueError("max_num_graphs must be at least 1, but is None.")
        self.data_source = check_indexable("data_source", data_source)
        self.max_num_graphs = graphs = check_int("max_num_graphs", max_num_graphs, 1)
        self.allow_skip_data = check_flag("allow_skip_data", allow_skip_data)
        if not isinstance(base_sampler, (Iterable, type(None))):
            raise BadTypeError(f"base_sampler must be an iterable of indices, but is {describe(base_sampler)}.")
        self.base_sampler = SequentialSampler(data_source) if base_sampler is None else base_sampler
        if isinstance(self.base_sampler, Sized) and not len(self.base_sampler):
            raise BadValueError("There is nothing to pack: the dataset or base_sampler is empty.")
        self.stats = PaddingStats()
        self._axes, self._sizes = self._measure()
        nodes, edges = (self._sizes[:, [axis[0] == level for axis in self._axes]].sum(1) for level in (NODE, EDGE))
        self.max_num_nodes = _limit("max_num_nodes", max_num_nodes, nodes, graphs)
        self.max_num_edges = _limit("max_num_edges", max_num_edges, edges, graphs)
        # Keeping a row for each free slot is the same as charging each graph one row less, in a smaller room.
        self._costs = np.stack([nodes - 1, edges - 1, np.ones_like(nodes)], 1)
        self._room = np.array([self.max_num_nodes - graphs, self.max_num_edges - graphs, graphs], np.int64)
        self._lets_through = False
        self._length: int | None = None

    def _measure(self) -> tuple[Sequence[Axis], Array]:
        return measure(self.data_source)

    def __iter__(self) -> Iterator[list[int]]:
        yield from self._batches(self.base_sampler, self.stats)

    def __len__(self) -> int:
        order = self.base_sampler
        if isinstance(order, Iterator):  # ``list`` asks for a length, and would then find nothing left
            raise NoLengthError("Counting the batches would use up base_sampler, which is an iterator. Give a list.")
        if isinstance(order, (list, np.ndarray)):  # which its owner may shuffle in place
            last = self._counted_order
            if not (order == last if isinstance(order, list) else np.array_equal(order, last)):
                self._length, self._counted_order = None, copy.copy(order)
        if self._length is None:
            self._length = sum(1 for _ in self._batches(_constant_order(order), PaddingStats()))
        return self._length

    def _batches(self, indices: Iterable[int], stats: PaddingStats) -> Iterator[list[int]]:
        order = iter(indices)
        batch: list[int] = []
        room = self._room.copy()
        while run := list(itertools.islice(order, _READ_AHEAD)):
            ids = as_id_vector("The indices of base_sampler", run)
            check_ids(ids, len(self._costs), "Graph")
            run, costs, done = ids.tolist(), self._costs[ids.numpy()], 0
            while done < len(run):
                first, done = done, fill_in_order(costs, done, room)
                batch += run[first:done]
                if done == len(run):
                    break
                if batch:
                    yield batch
                    batch, room = [], self._room.copy()
                    continue
                if self._lets_through:
                    yield [run[done]]
                elif self.allow_skip_data:
                    add_counts(stats, {"overflows": 1, "skipped_graphs": 1})
                else:
                    raise self._too_large(run[done])
                done += 1
        if batch:
            yield batch

    def _too_large(self, graph: int) -> SizeOverflowError:
        has = ", ".join(counted(count, axis) for axis, count in zip(self._axes[:-1], self._sizes[graph]))
        return SizeOverflowError(
            f"Graph {graph} has {has}, and does not fit an empty batch of {self._limits_in_words()}, less a node and "
            f"an edge for each of the {self.max_num_graphs - 1} other graphs. Raise the limits, or choose to skip it."
        )

    def _limits_in_words(self) -> str:
        return f"{self.max_num_nodes} nodes and {self.max_num_edges} edges"


class TypedStreamPackingSampler(StreamPackingSampler):
    """The sampler of `FixedSizeDataLoader`, which also keeps each type within its own limit.

    If it ``lets_through``, a graph that does not fit an empty batch gets one to itself, for the collater to trim.
    """

    def __init__(
        self, sizes: Array, limits: dict[Axis, int], order: Iterable[int], skips: bool, lets_through: bool
    ) -> None:
        self._limits = limits
        *types, graphs = limits.values()
        nodes, edges = (sum(limit for axis, limit in limits.items() if axis[0] == level) for level in (NODE, EDGE))
        super().__init__(sizes, graphs - 1, nodes - 1, edges - 1 if edges else None, order, skips)
        self._costs = np.concatenate([self._costs, sizes[:, :-1]], 1)
        self._room = np.concatenate([self._room, np.array(types, np.int64) - 1])
        self._lets_through = lets_through

    def _measure(self) -> tuple[Sequence[Axis], Array]:
        return [*self._limits], self.data_source

    def _limits_in_words(self) -> str:
        return ", ".join(counted(limit - 1, axis) for axis, limit in [*self._limits.items()][:-1])


def _constant_order(sampler: Iterable[int]) -> Iterable[int]:
    """The indices of a sampler, if it gives the same in every epoch. One of an unknown class is read twice."""
    if type(sampler) is SequentialSampler or isinstance(sampler, (Sequence, np.ndarray)):
        return sampler
    is_random = isinstance(sampler, (RandomSampler, SubsetRandomSampler, WeightedRandomSampler))
    follows_epoch = hasattr(sampler, "set_epoch") and getattr(sampler, "shuffle", True)
    if is_random or follows_epoch or (indices := [*iter(sampler)]) != [*iter(sampler)]:
        raise NoLengthError(
            f"The number of batches depends on the order of the graphs, which {describe(sampler)} changes in each "
            "epoch. A gbpipes.PackedSampler shuffles and has a length."
        )
    return indices


def _limit(name: str, given: int | None, counts: Array, graphs: int) -> int:
    if given is None:
        return int(counts.max(initial=1)) * graphs
    if check_int(name, given, 0) < graphs:
        raise BadValueError(f"{name} must be at least max_num_graphs, which is {graphs}, but is {given}.")
    return int(given)
