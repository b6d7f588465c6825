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
from gbpipes.core.record import Record, map_record
from gbpipes.engine.run import close
from gbpipes.engine.step import BatchStream, Read, RunOptions, Step
from gbpipes.pipes.base import ForeignContext, Pipe, as_pipe, current_foreign, is_native
from gbpipes.pipes.chain import (
    epochs_of,
    placement_of,
    sources_of,
)
from gbpipes.pipes.source import CALIBRATION_BATCHES, Source, Stream, check_replayed
from gbpipes.pipes.torch_loader import Epochs, datapipes_in, is_sharder

_END: Any = object()


def pipe(iterable: Iterable[Any], *, seed: int | None = None) -> Pipe:
    """Give any iterable of batches the functional forms of a pipe.

    Args:
        iterable: It is iterated once for each pass, always on the consumer's thread.
        seed: Seeds the stages that follow. If the iterable reads from a pipe, that pipe's seed does.

    >>> list(pipe([1, 2, 3]).map(lambda number: 2 * number))
    [2, 4, 6]
    """
    return as_pipe(iterable) if seed is None else ForeignPipe(iterable, seed)


class ForeignPipe(Source):
    """A pipe over any iterable, which gives each item a `BatchContext`.

    If the iterable reads from a `Pipe`, an item takes over the context of the last batch read, and that
    pipe still runs on the loader's threads. Otherwise the iterable is a source, and items are counted.
    """

    def __init__(self, iterable: Iterable[Any], seed: int | None = None) -> None:
        if isinstance(iterable, (ItemSet, HeteroItemSet)) or not (
            isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")
        ):
            raise BadTypeError(
                f"A stage's first argument must be a pipe or an iterable of batches, but is {describe(iterable)}. "
                "Start with ItemSampler(item_set, batch_size)."
            )
        self.iterable = iterable
        self._native, self._torch_pipes, self._has_other_source = _explore(iterable)
        if self._native and seed is not None:
            raise BadValueError("seed cannot be set here, because the pipe's source has one. Pass seed= there.")
        sources = [*sources_of(self)]
        super().__init__(sources[0].seed if sources else seed_or_fresh(seed))
        self._stream = Stream(iterable, isinstance(iterable, Iterator) and not isinstance(iterable, IterDataPipe))
        self._draws_unseen = False

    def _parents(self) -> list[Pipe]:
        return self._native

    @property
    def _runs_user_code(self) -> bool:
        return bool(self._native)

    def _describe(self) -> dict[str, Any]:
        if self._draws_unseen:
            raise BadTypeError(
                f"The {type(self.iterable).__name__} in this pipeline iterates a pipe that is not one of its "
                "attributes, so that pipe's epoch cannot be saved. Keep the pipe in an attribute."
            )
        names = [type(datapipe).__name__ for datapipe in self._torch_pipes]
        length = {"length": len(self.iterable)} if isinstance(self.iterable, (list, tuple, range)) else {}
        return {"stage": "+".join(names) or "iterable", **length}

    def __len__(self) -> int:
        return len(self.iterable)  # type: ignore[arg-type]

    def _steps(self, options: RunOptions) -> list[Step]:
        name = type(self.iterable).__name__
        return [Read(name, self._emit, runs_user_code=self._runs_user_code, placement=placement_of(self))]

    def _emit(self, options: RunOptions) -> BatchStream:
        if options.calibrating:
            options = dataclasses.replace(options, sample_size=options.sample_size or CALIBRATION_BATCHES)
            return self._with_contexts(options, -1, {}) if self._native else self._look_ahead(options.sample_size)
        if options.cursor and _shuffles_for_itself(self.iterable):
            raise BadValueError(
                f"The {type(self.iterable).__name__} in this pipeline shuffles for itself, so resuming it in mid-epoch "
                "would repeat some items and lose others. Save states between epochs, or let an ItemSampler or a "
                "PackedSampler shuffle."
            )
        reserved = {epochs: epochs.upcoming for epochs in [*sources_of(self).values()][1:]}
        for epochs in reserved:
            epochs.upcoming += 1
        return self._with_contexts(options, self._take_epoch(), reserved)

    def _look_ahead(self, num_batches: Any) -> BatchStream:
        """Calibrate on the next pass's first items and keep them for it, so that the source is read only once."""
        self._seed_shufflers(self._epochs.upcoming)
        for position, item in enumerate(self._stream.peek(num_batches)):
            copy = map_record(item, lambda leaf: leaf) if isinstance(item, Record) else item  # stages may assign to it
            yield BatchContext(self.seed, -1, position, calibrating=True), copy

    def _seed_shufflers(self, epoch: int) -> None:
        """Torch's ``shuffle`` would draw from the global generator, and so differ after resuming."""
        for i, datapipe in enumerate(self._torch_pipes):
            if hasattr(type(datapipe), "set_shuffle") and hasattr(type(datapipe), "set_seed"):
                datapipe.set_seed(derive_key(self.seed, epoch, "foreign shuffle", i))

    def _with_contexts(self, options: RunOptions, epoch: int, reserved: dict[Epochs, int]) -> BatchStream:
        worker, workers = options.shard or (0, 1)
        # By torch's rules, a sharding filter and a dataset that is no datapipe pick a worker's share themselves.
        is_dataset = isinstance(self.iterable, IterableDataset) and not isinstance(self.iterable, IterDataPipe)
        filtered = any(map(is_sharder, self._torch_pipes))
        upstream = None if filtered or (self._native and self._has_other_source) else options.shard
        # Foreign code may hold batches back, so resuming replays the pass up to the cursor.
        foreign = ForeignContext(
            dataclasses.replace(options, cursor=None, shard=upstream, buffered=False), reserved=reserved
        )
        self._seed_shufflers(epoch)
        drawn: BatchContext | None = None
        repeat = 0
        variables = contextvars.copy_context()
        variables.run(current_foreign.set, foreign)
        items: Iterator[Any] = iter(())
        try:
            items = variables.run(self._stream.open, bool(options.cursor))
            for position in itertools.count():
                item = variables.run(next, items, _END)
                self._draws_unseen |= bool(foreign.streams) and not self._native
                if item is _END or (options.calibrating and not foreign.streams and position == options.sample_size):
                    return check_replayed(position, options.cursor)
                drawn, repeat = (foreign.contexts[-1], 0) if foreign.contexts else (drawn, repeat + 1)
                foreign.contexts.clear()
                is_share = filtered or is_dataset or (upstream is not None and bool(foreign.streams))
                if position >= (options.cursor or 0) and (is_share or position % workers == worker):
                    number = position * workers + worker if is_share else position
                    fresh = BatchContext(self.seed, epoch, number, calibrating=options.calibrating)
                    context = fresh if drawn is None else _child_context(drawn, repeat)
                    context.cursor = position + 1
                    yield context, item
        finally:
            if items is not self.iterable:
                variables.run(close, items)
            for stream in foreign.streams:
                close(stream)


def _shuffles_for_itself(iterable: Any) -> bool:
    """Whether ``iterable`` is known to have an order of its own in each pass, which no state can bring back."""
    samplers = [getattr(part, "sampler", None) for part in (iterable, getattr(iterable, "batch_sampler", None))]
    kinds = RandomSampler, SubsetRandomSampler, WeightedRandomSampler
    return getattr(iterable, "randomize", None) is True or any(isinstance(sampler, kinds) for sampler in samplers)


def _child_context(drawn: BatchContext, repeat: int) -> BatchContext:
    """The context of an item that foreign code yields after drawing a batch, and ``repeat`` other items."""
    # Cantor's pairing keeps the repeats of two such stages in a row apart.
    paired = (drawn.repeat + repeat) * (drawn.repeat + repeat + 1) // 2 + repeat
    return dataclasses.replace(drawn, repeat=paired, draws=dict(drawn.draws), on_delivery=[])


def _explore(iterable: Any) -> tuple[list[Pipe], list[IterDataPipe], bool]:
    """The `Pipe`s found upstream of ``iterable``, the torch datapipes between, and whether it has another source."""
    native, torch_pipes, has_other_source = [], [], False
    pending, seen = [iterable], set()
    while pending:
        candidate = pending.pop(0)
        if id(candidate) in seen:
            continue
        seen.add(id(candidate))
        if isinstance(candidate, Pipe) and (is_native(candidate) or epochs_of(candidate) is not None):
            native.append(candidate)
            continue
        parents = list(datapipes_in(getattr(candidate, "__dict__", {}).values()))
        pending += parents
        has_other_source |= not parents
        if isinstance(candidate, IterDataPipe):
            torch_pipes.append(candidate)
    return native, torch_pipes, has_other_source
