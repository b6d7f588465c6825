"""Stages that change when batches are made, and not what they hold. `DataLoader` needs none of them."""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from gbpipes.core.errors import BadTypeError, check_int, describe
from gbpipes.core.keys import BatchContext
from gbpipes.engine.pool import torch_modes
from gbpipes.engine.run import close
from gbpipes.engine.step import BatchStream, Boundary, Placement, RunOptions, Step, Upstream
from gbpipes.engine.threads import Job, Threads
from gbpipes.kernels.streams import is_gpu
from gbpipes.pipes.base import Pipe, Stage, as_pipe
from gbpipes.pipes.chain import (
    all_pipes,
    epochs_of,
    placement_of,
    steps_of,
)
from gbpipes.pipes.copy_to import CopyTo
from gbpipes.steps.base import Call
from gbpipes.steps.plan import plan
from gbpipes.steps.replay import Replayed

_MOST_AT_ONCE = 256  # a larger buffer fills over several steps, so that a huge one costs a short pipe nothing


class Bufferer(Pipe):
    """Keeps the order, and runs the pipe so far ``buffer_size`` batches ahead. Functional form: ``buffer``.

    It uses no thread: the point is to start asynchronous work some batches before a `Waiter` needs the result.
    """

    _changes_batches = False

    def __init__(self, datapipe: Iterable[Any], buffer_size: int = 1) -> None:
        self.buffer_size = check_int("buffer_size", buffer_size, 1)
        self.datapipe = as_pipe(datapipe)

    def __len__(self) -> int:
        return len(self.datapipe)  # type: ignore[arg-type]

    def _steps(self, options: RunOptions) -> list[Step]:
        before = steps_of(self.datapipe, dataclasses.replace(options, buffered=True))
        return [*before, Boundary(f"{type(self).__name__}({self.buffer_size})", self._open, placement_of(self))]

    def _open(self, upstream: Upstream, options: RunOptions) -> BatchStream:
        stream = upstream(dataclasses.replace(options, buffered=True))
        return stream if options.calibrating else self._ahead(stream, options)

    def _ahead(self, stream: BatchStream, options: RunOptions) -> BatchStream:
        held: collections.deque[tuple[BatchContext, Any]] = collections.deque()
        try:
            for pair in stream:
                held.append(pair)
                if len(held) > self.buffer_size:
                    yield held.popleft()
        except Exception:  # an error takes its turn
            yield from held
            raise
        finally:
            close(stream)
        while held:
            yield held.popleft()


class Prefetcher(Bufferer):
    """A `Bufferer` with a thread of its own, unless a stage must stay on the consumer's. Form: ``prefetch``.

    A pipe that replays as a CUDA graph stays there, and its GPU works ahead without a thread.
    """

    def __init__(self, datapipe: Iterable[Any], buffer_size: int = 10) -> None:
        super().__init__(datapipe, buffer_size)

    def _ahead(self, stream: BatchStream, options: RunOptions) -> BatchStream:
        if placement_of(self) is Placement.ON_CALLER or _records_graphs(self.datapipe, options):
            return super()._ahead(stream, options)
        return self._in_background(stream)

    def _in_background(self, stream: BatchStream) -> BatchStream:
        modes, variables = torch_modes(), contextvars.copy_context()
        pending: collections.deque[Job] = collections.deque()
        thread, ended = Threads(1), False

        def advance() -> tuple[BatchContext, Any] | None:
            nonlocal ended
            with modes():
                pair = None if thread.stopped else next(stream, None)
            ended = pair is None
            return pair

        try:
            with thread:
                while True:
                    thread.check_process()
                    missing = 0 if ended else self.buffer_size + 1 - len(pending)
                    for _ in range(min(missing, _MOST_AT_ONCE)):
                        pending.append(thread.submit(functools.partial(variables.run, advance)))
                    pair = pending.popleft().result()
                    if pair is None:
                        return
                    yield pair
        finally:
            if not getattr(stream, "gi_running", False):  # as it is after a fork, or if the thread could not be awaited
                close(stream)


def _records_graphs(pipe: Pipe, options: RunOptions) -> bool:
    """Whether a pass records CUDA graphs. Meanwhile no other thread may synchronise or use the GPU's generator."""
    parts = all_pipes(pipe)
    if not any(isinstance(part, CopyTo) and is_gpu(part.device) for part in parts):
        return False
    ends = [pipe, *(inner for part in parts if epochs_of(part) is not None for inner in part._parents())]
    return any(isinstance(step, Replayed) for end in ends for step in plan(steps_of(end, options), options))


class _Awaiting(Stage):
    _runs_user_code = True

    def _step(self, options: RunOptions) -> Step:
        return Call(type(self).__name__, self._apply)

    def _apply(self, batch: Any, context: BatchContext) -> Any:
        raise NotImplementedError

    def _call(self, item: Any, method: str) -> Any:
        if not hasattr(item, method):
            raise BadTypeError(f"{type(self).__name__} needs items with a {method}() method, but got {describe(item)}.")
        return getattr(item, method)()


class Waiter(_Awaiting):
    """Calls each item's ``wait()``, and yields the item. Functional form: ``wait``."""

    def _apply(self, batch: Any, context: BatchContext) -> Any:
        self._call(batch, "wait")
        return batch


class FutureWaiter(_Awaiting):
    """Yields each item's ``result()``. Functional form: ``wait_future``."""

    def _apply(self, batch: Any, context: BatchContext) -> Any:
        return self._call(batch, "result")


class _Marker(Stage):
    _changes_batches = False

    def _steps(self, options: RunOptions) -> list[Step]:
        return steps_of(self.datapipe, options)


class EndMarker(_Marker):
    """Marks the end of a pipe, and does nothing. Functional form: ``mark_end``."""


class FeatureFetcherStartMarker(_Marker):
    """Marks where fetching begins, and does nothing. Functional form: ``mark_feature_fetcher_start``."""
