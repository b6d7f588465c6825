"""Pipes over iterables that are not ours: a user's source, torch's stages, or a stage with its own ``__iter__``."""

from __future__ import annotations

import contextvars
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, IterDataPipe, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from gbpipes.batch.itemset import HeteroItemSet, ItemSet
from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.keys import BatchContext, derive_key, seed_or_fresh
from gbpipes.core.record import Record
from gbpipes.engine.run import BatchStream, RunOptions, close
from gbpipes.pipes.base import Bridge, Pipe, as_pipe, current_bridge
from gbpipes.pipes.source import CALIBRATION_BATCHES, Source, Stream, check_replayed
from gbpipes.pipes.torch_loader import Epochs, datapipes_in, is_sharder

_END: Any = object()


def pipe(iterable: Iterable[Any], *, seed: int | None = None) -> Pipe:
    """Give any iterable of batches the functional forms of a pipe.

    Args:
        iterable: It is iterated once for each pass, always on the consumer's thread.
        seed: Seeds the stages that follow. If the iterable draws on a pipe, that pipe's seed does.

    >>> list(pipe([1, 2, 3]).map(lambda number: 2 * number))
    [2, 4, 6]
    """
    return as_pipe(iterable) if seed is None else ForeignPipe(iterable, seed)


class ForeignPipe(Source):
    """Gives tickets to the items of an iterable.

    If the iterable draws on a pipe of ours, an item takes over the ticket of the last batch drawn, and that
    pipe still runs on the loader's threads. Otherwise the iterable is a source, and items are counted.
    """

    _handles_shard = True

    def __init__(self, iterable: Iterable[Any], seed: int | None = None) -> None:
        if isinstance(iterable, (ItemSet, HeteroItemSet)) or not (
            isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")
        ):
            raise BadTypeError(
                f"A stage's first argument must be a pipe or an iterable of batches, but is {describe(iterable)}. "
                "Start with ItemSampler(item_set, batch_size)."
            )
        self.iterable = iterable
        self._ours, self._theirs, self._has_other_source = _explore(iterable)
        if self._ours and seed is not None:
            raise BadValueError("seed cannot be set here, because the pipe's source has one. Pass seed= there.")
        sources = [part for part in self._parts() if isinstance(part, Source) and part._is_source]
        super().__init__(sources[0].seed if sources else seed_or_fresh(seed))
        self._stream = Stream(iterable, isinstance(iterable, Iterator) and not isinstance(iterable, IterDataPipe))
        self._draws_unseen = False

    def _parents(self) -> list[Pipe]:
        return self._ours

    @property
    def _is_users(self) -> bool:
        return bool(self._ours)

    def _describe(self) -> dict[str, Any]:
        if self._draws_unseen:
            raise BadTypeError(
                f"The {type(self.iterable).__name__} in this pipeline iterates a pipe that is not one of its "
                "attributes, so that pipe's epoch cannot be saved. Keep the pipe in an attribute."
            )
        names = [type(datapipe).__name__ for datapipe in self._theirs]
        length = {"length": len(self.iterable)} if isinstance(self.iterable, (list, tuple, range)) else {}
        return {"stage": "+".join(names) or "iterable", **length}

    def __len__(self) -> int:
        return len(self.iterable)  # type: ignore[arg-type]

    def _emit(self, run: RunOptions) -> BatchStream:
        if run.calibrating:
            return self._tickets(run, -1, {}) if self._ours else self._look_ahead()
        if run.cursor and _shuffles_for_itself(self.iterable):
            raise BadValueError(
                f"The {type(self.iterable).__name__} in this pipeline shuffles for itself, so resuming it in mid-epoch "
                "would repeat some items and lose others. Save states between epochs, or let an ItemSampler or a "
                "PackedSampler shuffle."
            )
        reserved = {epochs: epochs.upcoming for epochs in self._epoch_counts()[1:]}
        for epochs in reserved:
            epochs.upcoming += 1
        return self._tickets(run, self._take_epoch(), reserved)

    def _look_ahead(self) -> BatchStream:
        """Calibrate on the next pass's first items and keep them for it, so that the source is read only once."""
        self._seed_shufflers(self._epochs.upcoming)
        for position, item in enumerate(self._stream.peek(CALIBRATION_BATCHES)):
            copy = item._mapped(lambda leaf: leaf) if isinstance(item, Record) else item  # stages may assign to it
            yield BatchContext(self.seed, -1, position, calibrating=True), copy

    def _seed_shufflers(self, epoch: int) -> None:
        """Torch's ``shuffle`` would draw from the global generator, and so differ after resuming."""
        for i, datapipe in enumerate(self._theirs):
            if hasattr(type(datapipe), "set_shuffle") and hasattr(type(datapipe), "set_seed"):
                datapipe.set_seed(derive_key(self.seed, epoch, "foreign shuffle", i))

    def _tickets(self, run: RunOptions, epoch: int, reserved: dict[Epochs, int]) -> BatchStream:
        worker, workers = run.shard or (0, 1)
        # By torch's rules, a sharding filter and a dataset that is no datapipe pick a worker's share themselves.
        is_dataset = isinstance(self.iterable, IterableDataset) and not isinstance(self.iterable, IterDataPipe)
        filtered = any(map(is_sharder, self._theirs))
        upstream = None if filtered or (self._ours and self._has_other_source) else run.shard
        # Foreign code may hold batches back, so resuming replays the pass up to the cursor.
        bridge = Bridge(dataclasses.replace(run, cursor=None, shard=upstream, buffered=False), reserved=reserved)
        self._seed_shufflers(epoch)
        drawn: BatchContext | None = None
        repeat = 0
        context = contextvars.copy_context()
        context.run(current_bridge.set, bridge)
        items: Iterator[Any] = iter(())
        try:
            items = context.run(self._stream.open, bool(run.cursor))
            for position in itertools.count():
                item = context.run(next, items, _END)
                self._draws_unseen |= bool(bridge.flows) and not self._ours
                if item is _END or (run.calibrating and not bridge.flows and position == CALIBRATION_BATCHES):
                    return check_replayed(position, run.cursor)
                drawn, repeat = (bridge.tickets[-1], 0) if bridge.tickets else (drawn, repeat + 1)
                bridge.tickets.clear()
                is_share = filtered or is_dataset or (upstream is not None and bool(bridge.flows))
                if position >= (run.cursor or 0) and (is_share or position % workers == worker):
                    number = position * workers + worker if is_share else position
                    fresh = BatchContext(self.seed, epoch, number, calibrating=run.calibrating)
                    ticket = fresh if drawn is None else _heir(drawn, repeat)
                    ticket.cursor = position + 1
                    yield ticket, item
        finally:
            if items is not self.iterable:
                context.run(close, items)
            for flow in bridge.flows:
                close(flow)


def _shuffles_for_itself(iterable: Any) -> bool:
    """Whether ``iterable`` is known to have an order of its own in each pass, which no state can bring back."""
    samplers = [getattr(part, "sampler", None) for part in (iterable, getattr(iterable, "batch_sampler", None))]
    kinds = RandomSampler, SubsetRandomSampler, WeightedRandomSampler
    return getattr(iterable, "randomize", None) is True or any(isinstance(sampler, kinds) for sampler in samplers)


def _heir(drawn: BatchContext, repeat: int) -> BatchContext:
    """The ticket of an item that foreign code yields after drawing a batch, and ``repeat`` other items."""
    # Cantor's pairing keeps the repeats of two such stages in a row apart.
    paired = (drawn.repeat + repeat) * (drawn.repeat + repeat + 1) // 2 + repeat
    return dataclasses.replace(drawn, repeat=paired, draws=dict(drawn.draws), on_delivery=[])


def _explore(iterable: Any) -> tuple[list[Pipe], list[IterDataPipe], bool]:
    """The pipes of ours that ``iterable`` is seen to draw on, the datapipes between, and whether one is a source."""
    ours, theirs, has_other_source = [], [], False
    pending, seen = [iterable], set()
    while pending:
        candidate = pending.pop(0)
        if id(candidate) in seen:
            continue
        seen.add(id(candidate))
        if isinstance(candidate, Pipe) and (candidate._iterates_as_ours or candidate._is_source):
            ours.append(candidate)
            continue
        parents = list(datapipes_in(getattr(candidate, "__dict__", {}).values()))
        pending += parents
        has_other_source |= not parents
        if isinstance(candidate, IterDataPipe):
            theirs.append(candidate)
    return ours, theirs, has_other_source
