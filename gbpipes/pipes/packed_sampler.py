"""The source that plans full packs of small graphs."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from gbpipes.core.errors import check_flag, check_int
from gbpipes.core.keys import BatchContext, derive_key, seed_or_fresh
from gbpipes.engine.step import BatchStream, RunOptions
from gbpipes.kernels.cpu.buffers import release_with
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.packing import Plan, Trader, best_fit, split_packs
from gbpipes.kernels.cpu.random import permutation
from gbpipes.packing.collate import Selection, join
from gbpipes.packing.graph_batch import GraphBatch, stack
from gbpipes.packing.graph_padding import padding_for
from gbpipes.packing.graph_set import (
    GraphSet,
    check_graph_set,
    graph_contents,
    graph_sizes,
    select_graphs,
    stored_columns,
)
from gbpipes.packing.options import FixedSizeOptions, OverSizeStrategy, check_options
from gbpipes.packing.overflow import StatsDelta, count_batch, fit, policy_of, too_large
from gbpipes.padding.stats import PaddingStats, add_counts
from gbpipes.pipes.source import CALIBRATION_BATCHES, Source
from gbpipes.pipes.state import fingerprint


class _Epoch(NamedTuple):
    plan: Plan
    order: Array
    """The order in which the plan's packs are yielded."""


class PackedSampler(Source):
    """Fills padded packs of one shape with the graphs of a set, each exactly once an epoch.

    A pack takes graphs as they come, and is closed with those that fit its remaining room best, so few slots are
    wasted. With ``shuffle`` every epoch is planned afresh, in time linear in the size of the set. Every epoch
    has the first one's number of packs, so ``len`` never changes.
    Without ``shuffle`` the packs are always the same, and nearly in order: ``graph_ids`` tell where a result belongs.

    Args:
        graph_set: The graphs.
        options: The sizes of a pack, which hold for every type. `FixedSizeOptions.suggest` finds good ones.
        shuffle: Make new packs in each epoch.
        seed: Seeds the packs and every later stage, as in `ItemSampler`.
        packs_per_step: Yield this many packs at once, on a new leading axis. All-padding packs fill the last step.
        on_overflow: For a graph too large for an empty pack: ``"error"``, ``"trim"`` or ``"skip"``.

    Attributes:
        stats: A `PaddingStats`.

    >>> graphs = GraphSet.from_arrays(num_nodes=[4, 5, 2, 1])
    >>> [pack.graph_ids.tolist() for pack in PackedSampler(graphs, FixedSizeOptions(7, num_graphs=3))]
    [[0, 2, -1], [1, 3, -1]]
    """

    _options = ("packs_per_step", "world_size")
    _first: tuple[int, Plan] | None = None
    """A seed, and the plan of its first epoch."""
    _trader: tuple[Plan, Trader] | None = None
    _current: tuple[Any, _Epoch] | None = None
    _unevened_epoch: int | None = None
    """The epoch of a loaded state without ``even_epochs``, whose cursor counts in a best-fit plan of any length."""

    def __init__(
        self,
        graph_set: GraphSet,
        options: FixedSizeOptions,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        packs_per_step: int | None = None,
        on_overflow: str | OverSizeStrategy = "error",
    ) -> None:
        self.graph_set = graph_set = check_graph_set(graph_set)
        self._shuffle = check_flag("shuffle", shuffle)
        self.packs_per_step = None if packs_per_step is None else check_int("packs_per_step", packs_per_step, 1)
        self._policy = policy_of(on_overflow)
        self._counts = graph_sizes(graph_set)
        self._padding = padding_for(check_options("options", options), stored_columns(graph_set), self._counts)
        self._padding.check_memory(self.packs_per_step or 1)
        self.stats = PaddingStats()

        self._is_too_large: Any = (self._counts > self._padding.room).any(1)
        too_many = np.flatnonzero(self._is_too_large)
        if len(too_many) and self._policy.name == "error":
            what = f"Graph {too_many[0]}" + (f", one of {len(too_many)} too large," if len(too_many) > 1 else "")
            raise too_large(what, self._counts[too_many[0]], self._padding, self._policy)
        self._skipped = len(too_many) if self._policy.name == "skip" else 0
        if not self._skipped:
            for graph in too_many.tolist():
                self._counts[graph] = self._fitted(graph, StatsDelta()).totals
        super().__init__(seed_or_fresh(seed))
        release_with(self)

    @property
    def sizes(self) -> FixedSizeOptions:
        """``options``, with every limit filled in."""
        return self._padding.options

    def __len__(self) -> int:
        return self._num_steps(self._first_plan())

    def _num_steps(self, plan: Plan) -> int:
        return -(-plan.num_packs // ((self.packs_per_step or 1) * self.world_size))

    def _packs_of(self, epoch: int) -> _Epoch:
        key, current = (self.seed, epoch, self._unevened_epoch) if self._shuffle else (), self._current
        if current is None or current[0] != key:
            plan = self._plan_of(epoch)
            # The last packs of a plan hold what was hard to place, which should not always end the epoch.
            current = self._current = key, _Epoch(plan, self._order(plan.num_packs, epoch, "packs"))
        return current[1]

    def _plan_of(self, epoch: int) -> Plan:
        """A new plan with the first epoch's number of packs, or failing that the first's with graphs exchanged."""
        if epoch == 0 or not self._shuffle:
            return self._first_plan()
        plan = self._best_fit(epoch)
        if epoch in (-1, self._unevened_epoch):  # calibration has no length
            return plan
        first, trader = self._first_plan(), self._trader
        if plan.num_packs <= first.num_packs:
            return split_packs(plan, first.num_packs)
        if trader is None or trader[0] is not first:
            trader = self._trader = first, Trader(self._counts, self._padding.room, first)
        return trader[1].plan(derive_key(self.seed, epoch, "trades"))

    def _first_plan(self) -> Plan:
        first = self._first
        if first is None or first[0] != self.seed:
            first = self._first = self.seed, self._best_fit(0)
        return first[1]

    def _best_fit(self, epoch: int) -> Plan:
        order = self._order(len(self._counts), epoch, "graphs")
        order = order[~self._is_too_large[order]] if self._skipped else order
        return best_fit(self._counts, self._padding.room, order)

    def _order(self, count: int, epoch: int, kind: str) -> Array:
        if not self._shuffle:
            return np.arange(count, dtype=np.int64)
        return permutation(derive_key(self.seed, epoch, kind), count).numpy()

    def _emit(self, options: RunOptions) -> BatchStream:
        if options.calibrating:
            packs = self._packs_of(-1)
            steps = range(min(CALIBRATION_BATCHES, self._num_steps(packs.plan)))
            return (
                (BatchContext(self.seed, -1, i, calibrating=True), self._stack(packs, i, StatsDelta())) for i in steps
            )
        return self._epoch(self._take_epoch(), options.cursor or 0, *options.shard or (0, 1))

    def _epoch(self, epoch: int, start: int, worker: int, workers: int) -> BatchStream:
        packs = self._packs_of(epoch)
        length = self._num_steps(packs.plan)
        if start == worker == self.rank == 0:
            add_counts(self.stats, {"overflows": self._skipped, "skipped_graphs": self._skipped})
        for position in range(start + (worker - start) % workers, length, workers):
            context = BatchContext(self.seed, epoch, position, length, self.rank, self.world_size, cursor=position + 1)
            delta = StatsDelta()
            step = self._stack(packs, position * self.world_size + self.rank, delta)
            context.on_delivery.append(functools.partial(add_counts, self.stats, delta))
            yield context, step

    def _stack(self, packs: _Epoch, number: int, delta: StatsDelta) -> GraphBatch:
        if self.packs_per_step is None:
            return self._pack(packs, number, delta)
        return stack([self._pack(packs, number * self.packs_per_step + k, delta) for k in range(self.packs_per_step)])

    def _pack(self, packs: _Epoch, number: int, delta: StatsDelta) -> GraphBatch:
        plan, order = packs
        graphs = plan.graphs[:0]
        if number < len(order):
            graphs = plan.graphs[plan.bounds[order[number]] : plan.bounds[order[number] + 1]]
        chosen = select_graphs(self.graph_set, graphs)
        if self._policy.trims and self._is_too_large[graphs].any():
            chosen = join([self._fitted(graph, delta) for graph in graphs])
        count_batch(chosen.totals, self._padding, delta)
        return chosen.collate(self._padding)

    def _fitted(self, graph: int, delta: StatsDelta) -> Selection:
        """One graph, trimmed if it is too large."""
        whole = select_graphs(self.graph_set, np.array([graph], np.int64))
        return fit(whole, self._padding, self._policy, f"Graph {graph}", delta)[0] or whole[:0]

    def _save(self) -> dict[str, Any]:
        saved = super()._save()
        return saved if saved["epoch"] == self._unevened_epoch else {**saved, "even_epochs": True}

    def _restore(self, saved: dict[str, Any]) -> None:
        super()._restore(saved)
        self._unevened_epoch = None if saved.get("even_epochs") else saved["epoch"]

    def _describe(self) -> dict[str, Any]:
        return {
            **super()._describe(),
            "graph_set": fingerprint(len(self.graph_set), functools.partial(graph_contents, self.graph_set)),
            "shuffle": self._shuffle,
            "limits": [*self._padding.limits.values()],
            "rows": self._counts.sum(0).tolist(),
            "on_overflow": str(self._policy),
        }


class DistributedPackedSampler(PackedSampler):
    """A `PackedSampler` that deals its steps out to the ranks in turn. Give every rank the whole set.

    All ranks take the same number of steps, and every graph goes to exactly one. A rank that would miss the last
    step gets all-padding packs. All use rank 0's seed, so building one is a collective call.

    Args:
        rank, world_size: Use these and no process group. They need a ``seed``.
        options: As for `PackedSampler`, like the other arguments.
    """

    def __init__(
        self,
        graph_set: GraphSet,
        options: FixedSizeOptions,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        packs_per_step: int | None = None,
        on_overflow: str | OverSizeStrategy = "error",
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__(
            graph_set, options, shuffle=shuffle, seed=seed, packs_per_step=packs_per_step, on_overflow=on_overflow
        )
        self._join_ranks(seed, len(graph_set), rank, world_size)
