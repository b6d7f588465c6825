"""Choosing, from the times of recent batches, where a pass makes the next ones. No result depends on it."""

from __future__ import annotations

import time
from typing import NamedTuple

from gbpipes.engine.step import BatchTimes

_CHEAP_SECONDS = 0.001  # below this, handing a batch to a thread and sharing the GIL cost more than they save
_SHORT_SECONDS = 0.005  # below this they may, if a batch makes many short calls that release the GIL
_STALLED = 0.55  # the share of a batch's CPU time that the loop waits for it if threads gain little
_FADING, _MOST_STALLED = 0.98, 1.5  # so threads get another try after about 20 reviews at most
_UNTIMED = 7  # reviews for which cheap batches go untimed, since timing slows them noticeably
_BRIEF_SECONDS = 0.03  # below this, a thread that interrupts torch's stalls them for longer than it works
_FULL = 0.6  # the share of the cores that a loop uses if it trains on them
_LEAST_BATCHES = 4


class Times(NamedTuple):
    """Seconds on the clock, and of CPU time."""

    wall: float
    cpu: float


_ZERO = Times(0, 0)


class Pace:
    """Whether threads make the batches of one pass, and how many at once.

    Args:
        cores: The cores that the loader may use.
        kept: What earlier passes found, or ``None`` if the user chose the number of threads.

    Attributes:
        shares_cores: The loop keeps the cores busy for longer than a batch takes to load, as training on the CPU does.
            One batch at a time is then enough, and more would take the cores from torch.
        untimed: For how many more reviews no times are wanted.
    """

    def __init__(self, cores: int, kept: BatchTimes | None) -> None:
        self._cores, self._automatic, self._kept = cores, kept is not None, kept or BatchTimes()
        self._loading: list[Times] = []
        self._looping: list[Times] = []
        self._deliveries: list[float] = []
        self.shares_cores, self.untimed = False, 0

    @property
    def on_caller(self) -> bool:
        """Whether the calling thread is faster alone."""
        return self._kept.cheap

    def loaded(self, times: Times) -> None:
        """Note what a batch took, with the CPU time of the thread that made it."""
        self._loading.append(times)
        self._kept.seconds.append(times.wall)

    def looped(self, times: Times, start: float) -> None:
        """Note what the loop's body took, with the CPU time of the whole process, and when it began."""
        self._looping.append(times)
        self._deliveries.append(start)

    def review(self) -> None:
        """Decide again, if enough batches have passed."""
        kept, self.untimed = self._kept, max(self.untimed - 1, 0)
        if len(kept.seconds) < _LEAST_BATCHES:
            return
        seconds, loading, looping, deliveries = sorted(kept.seconds), self._loading, self._looping, self._deliveries
        kept.seconds, self._loading, self._looping, self._deliveries = [], [], [], []
        if not self._automatic:
            return
        # Threads that contend for the GIL inflate each other's times, so go by a fast one of theirs.
        typical = sum(seconds) / len(seconds) if kept.cheap else seconds[1]
        self.shares_cores = brief = stalled = False
        if loading and looping:
            load, loop = _median(loading), _median(looping)
            own = loop.cpu if kept.cheap else loop.cpu - load.cpu
            computes = load.cpu > 0.4 * load.wall  # and does not wait for a disk or a network, which threads hide
            self.shares_cores = computes and load.cpu < loop.wall and own > _FULL * self._cores * loop.wall
            brief, stalled = load.cpu < _BRIEF_SECONDS, self._threads_stall(load, loop, deliveries)
        self.untimed = _UNTIMED if kept.cheap and typical < _CHEAP_SECONDS else 0
        kept.cheap = typical < _CHEAP_SECONDS or (self.shares_cores and brief) or stalled

    def _threads_stall(self, load: Times, loop: Times, deliveries: list[float]) -> bool:
        """Whether threads gain so little that the calling thread should try, or has proved faster."""
        # Two threads deliver in pairs, and the median passes over a pause for a checkpoint or a log.
        gaps = sorted((later - earlier) / 2 for earlier, later in zip(deliveries, deliveries[2:]))
        kept, period = self._kept, gaps[(len(gaps) - 1) // 2] if gaps else 0.0
        if kept.cheap:
            kept.alone, kept.stalled = period, _FADING * min(kept.stalled, _MOST_STALLED * period)
        else:
            gain_little = load.cpu < _SHORT_SECONDS and _STALLED * load.cpu < period - loop.wall < _SHORT_SECONDS
            kept.stalled = period if gain_little else 0.0
        return kept.stalled > kept.alone


def thread_times(since: Times = _ZERO) -> Times:
    """The clock and this thread's CPU time, less an earlier reading."""
    return Times(time.perf_counter() - since.wall, time.thread_time() - since.cpu)


def process_times(since: Times = _ZERO) -> Times:
    """As `thread_times`, with the CPU time of all threads."""
    return Times(time.perf_counter() - since.wall, time.process_time() - since.cpu)


def _median(readings: list[Times]) -> Times:
    return Times(*(sorted(values)[len(values) // 2] for values in zip(*readings)))
