"""What every source has: a seed, a count of epochs and a rank."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gbpipes.core.errors import BadValueError
from gbpipes.engine import ranks
from gbpipes.engine.step import BatchStream, Read, RunOptions, Step
from gbpipes.pipes.base import Pipe
from gbpipes.pipes.torch_loader import Epochs

CALIBRATION_BATCHES = 32


class Source(Pipe):
    """A pipe that makes batches, and gives each its `BatchContext`.

    Attributes:
        seed: Seeds every stage of the pipe.
        rank, world_size: Which share of the items this process gets, of how many.
    """

    rank = 0
    world_size = 1
    _ranks_on_host: int | None = None

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._epochs = Epochs()

    def _join_ranks(self, seed: int | None, num_items: int, rank: int | None, world_size: int | None) -> None:
        """Become one of several ranks' sources. ``seed`` is the constructor's argument, as it was given."""
        place = ranks.join(self.seed, seed is not None, num_items, rank, world_size)
        self.rank, self.world_size, self.seed, self._ranks_on_host = place

    def _steps(self, options: RunOptions) -> list[Step]:
        return [Read(type(self).__name__, self._emit)]

    def _emit(self, options: RunOptions) -> BatchStream:
        """Start a pass. It takes the epoch at once, and reads nothing until a batch is asked for."""
        raise NotImplementedError

    def _take_epoch(self) -> int:
        """The epoch of a pass that starts now."""
        self._epochs.upcoming += 1
        return self._epochs.upcoming - 1

    def _save(self) -> dict[str, Any]:
        return {"seed": self.seed, "epoch": self._epochs.upcoming}

    def _restore(self, saved: dict[str, Any]) -> None:
        self.seed, self._epochs.upcoming = saved["seed"], saved["epoch"]


class Stream:
    """Opens an iterable once for each pass. Calibration sees the next pass's first items without using them up."""

    def __init__(self, iterable: Any, once_only: bool) -> None:
        self._iterable, self._once_only = iterable, once_only
        self._used = False
        self._read_ahead: tuple[list[Any], Iterator[Any]] | None = None

    def open(self, resuming: bool = False) -> Iterator[Any]:
        """The items of a new pass."""
        if self._read_ahead is not None:
            (held, rest), self._read_ahead = self._read_ahead, None
            return itertools.chain(held, rest)
        used, self._used = self._used, True
        items = iter(self._iterable)
        if not (used and self._once_only):
            return items
        first = [] if resuming else list(itertools.islice(items, 1))
        if not first:
            raise RuntimeError(
                "This pipe's source is an iterator that an earlier pass has read. For several passes, give it "
                "a list, or an object whose __iter__ starts again."
            )
        return itertools.chain(first, items)

    def peek(self, count: int) -> list[Any]:
        """The first ``count`` items of the next pass."""
        if self._read_ahead is None:
            self._read_ahead = [], self.open()
        held, rest = self._read_ahead
        held += itertools.islice(rest, min(max(count - len(held), 0), sys.maxsize))
        return held[:count]

    def __reduce__(self) -> tuple[Callable[..., Stream], tuple[Any, bool]]:
        return Stream, (self._iterable, self._once_only)


def check_replayed(found: int, cursor: Any) -> None:
    """Refuse a resumed pass whose source has ended before the place where it was saved."""
    if found < (cursor or 0):
        raise BadValueError(
            f"The state was saved after {cursor} batches, but the source now has only {found}. "
            "Resume with the same data."
        )
