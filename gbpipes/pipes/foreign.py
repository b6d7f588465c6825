"""Pipes over iterables that are not ours: a user's source, torch's stages, or a stage with its own ``__iter__``."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe

from gbpipes._errors import BadTypeError, BadValueError, describe
from gbpipes.batch.itemset import HeteroItemSet, ItemSet
from gbpipes.batch.record import Record
from gbpipes.kernels.keys import Ticket, seed_or_fresh
from gbpipes.pipes.base import Bridge, Pipe, as_pipe, current_bridge
from gbpipes.pipes.execution import Flow, Pass, close
from gbpipes.pipes.source import CALIBRATION_BATCHES, Source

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

    def __init__(self, iterable: Iterable[Any], seed: int | None = None) -> None:
        if isinstance(iterable, (ItemSet, HeteroItemSet)) or not (
            isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")
        ):
            raise BadTypeError(
                f"A stage's first argument must be a pipe or an iterable of batches, but is {describe(iterable)}. "
                "Start with ItemSampler(item_set, batch_size)."
            )
        self.iterable = iterable
        inner = self._inner()
        if inner is not None and seed is not None:
            raise BadValueError("seed cannot be set here, because the pipe's source has one. Pass seed= there.")
        sources = [] if inner is None else [p for p in inner._upstream() if isinstance(p, Source)]
        super().__init__(sources[0].seed if sources else seed_or_fresh(seed))
        self._read_ahead: tuple[list[Any], Iterator[Any]] | None = None
        self._used = False

    def _inner(self) -> Pipe | None:
        """The pipe of ours that the iterable is seen to draw on."""
        pending, seen = [self.iterable], set()
        while pending:
            candidate = pending.pop(0)
            if isinstance(candidate, Pipe) and type(candidate).__iter__ is Pipe.__iter__:
                return candidate
            if isinstance(candidate, IterDataPipe) and id(candidate) not in seen:
                seen.add(id(candidate))
                for value in vars(candidate).values():
                    pending += value if isinstance(value, tuple) else [value]
        return None

    def _upstream(self) -> Iterator[Pipe]:
        yield self
        inner = self._inner()
        if inner is not None:
            yield from inner._upstream()

    @property
    def _is_users(self) -> bool:
        return self._inner() is not None

    def __len__(self) -> int:
        return len(self.iterable)  # type: ignore[arg-type]

    def _emit(self, run: Pass) -> Flow:
        if run.calibrating and self._inner() is None:
            return self._look_ahead()
        return self._tickets(run, -1 if run.calibrating else self._take_epoch(run))

    def _open(self) -> Iterator[Any]:
        if self._read_ahead is not None:
            (held, rest), self._read_ahead = self._read_ahead, None
            return itertools.chain(held, rest)
        if self._used and isinstance(self.iterable, Iterator) and not isinstance(self.iterable, IterDataPipe):
            first = next(self.iterable, _END)
            if first is _END:
                raise RuntimeError(
                    "This pipe's source is an iterator that an earlier pass used up. For several epochs, pass "
                    "a list, or an object whose __iter__ starts again."
                )
            return itertools.chain([first], self.iterable)
        self._used = True
        return iter(self.iterable)

    def _look_ahead(self) -> Flow:
        """Calibrate on the next pass's first items and keep them for it, so that the source is read only once."""
        if self._read_ahead is None:
            rest = self._open()
            self._read_ahead = list(itertools.islice(rest, CALIBRATION_BATCHES)), rest
        for position, item in enumerate(self._read_ahead[0]):
            copy = item._mapped(lambda leaf: leaf) if isinstance(item, Record) else item  # stages may assign to it
            yield Ticket(self.seed, -1, position, calibrating=True), copy

    def _tickets(self, run: Pass, epoch: int) -> Flow:
        # Foreign code may hold batches back, so resuming replays the pass up to the cursor.
        bridge = Bridge(dataclasses.replace(run, cursor=None))
        drawn: Ticket | None = None
        repeat = 0
        items = None
        try:
            for position in itertools.count():
                token = current_bridge.set(bridge)
                try:
                    items = self._open() if items is None else items
                    item = next(items, _END)
                finally:
                    current_bridge.reset(token)
                if item is _END:
                    return
                drawn, repeat = (bridge.tickets[-1], 0) if bridge.tickets else (drawn, repeat + 1)
                bridge.tickets.clear()
                if position >= (run.cursor or 0):
                    yield self._ticket(drawn, repeat, epoch, position), item
        finally:
            if items is not self.iterable:
                close(items)
            for flow in bridge.flows:
                close(flow)

    def _ticket(self, drawn: Ticket | None, repeat: int, epoch: int, position: int) -> Ticket:
        if drawn is None:
            return Ticket(self.seed, epoch, position, cursor=position + 1)
        # Cantor's pairing keeps the repeats of two such stages in a row apart.
        paired = (drawn.repeat + repeat) * (drawn.repeat + repeat + 1) // 2 + repeat
        return dataclasses.replace(drawn, repeat=paired, cursor=position + 1, draws=dict(drawn.draws), on_delivery=[])
