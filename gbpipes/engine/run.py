"""Running a pass over a pipe: one source, then its stages on each batch, several batches side by side."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Protocol

import torch

from gbpipes.core.keys import BatchContext, current_context
from gbpipes.core.record import tensors_in
from gbpipes.engine.threads import Job, Threads

BatchStream = Iterator[tuple[BatchContext, Any]]
"""Batches, each with its ticket."""

DROP: Any = object()
"""What a stage returns to take a batch out of the flow."""

_Gates = dict[int, threading.Event]

_BYTES_IN_FLIGHT = 1 << 30
_CHEAP_SECONDS = 0.001  # below this, handing a batch to a thread and sharing the GIL cost more than they save
_REVIEW_EVERY = 8  # batches
_AHEAD_ON_GPU = 2  # batches


class Runs(enum.Enum):
    """Where a stage may run."""

    ANYWHERE = enum.auto()
    """On several batches at once."""
    IN_ORDER = enum.auto()
    """On any thread, but in batch order and never beside another such stage."""
    ON_CALLER = enum.auto()
    """On the consumer's thread, and only for a batch that it has asked for. So do the stages after it."""


class Step(Protocol):
    """What running a stage needs of it."""

    @property
    def _runs(self) -> Runs: ...

    @property
    def _is_users(self) -> bool: ...

    def _apply(self, batch: Any, context: BatchContext) -> Any: ...


@dataclasses.dataclass
class BatchTimes:
    """What a loader has seen of its batches' cost, kept from pass to pass."""

    cheap: bool = False
    seconds: list[float] = dataclasses.field(default_factory=list)
    """Of the batches since the last review."""


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """What the consumer asks of one pass over a pipe."""

    workers: int = 0
    pace: BatchTimes | None = None
    """If given, leave the threads idle while batches are cheap."""
    cursor: Any = None
    """Resume after the batch whose ticket had this cursor."""
    calibrating: bool = False
    """Yield a sample of full batches that depends only on data and seed, and use up no epoch."""
    shard: tuple[int, int] | None = None
    """``(k, n)`` in the k-th of n processes of torch's loader, which yields the batches at k, k + n, and so on."""
    buffered: bool = False
    """Batches wait in a later stage, so leave their ``on_delivery`` to whoever hands them over."""
    edge_ids: bool = False
    """A later stage reads edge IDs, which the old dialect's layers otherwise have only if the graph does."""


def run_stages(
    flow: BatchStream, stages: Sequence[Step], run: RunOptions
) -> Generator[tuple[BatchContext, Any], None, None]:
    """Apply ``stages`` to each batch of ``flow`` and yield the results in order. Closing this closes ``flow``.

    A stage with a ``_fuse`` method may take over some of those after it. They then run on the consumer's thread,
    since they only set a GPU going, and so does the rest.
    """
    for i, stage in enumerate(stages):
        fused = stage._fuse(stages[i + 1 :]) if hasattr(stage, "_fuse") and not run.calibrating else None
        if fused is not None:
            before, after = stages[:i], stages[i + len(fused.stages) :]
            ahead = _AHEAD_ON_GPU if run.workers and all(s._runs is not Runs.ON_CALLER for s in before) else 0
            workers = run.workers if all(s._runs is Runs.ANYWHERE for s in after) else 0
            flow = _run_each(flow, before, dataclasses.replace(run, workers=workers, buffered=True))
            return _run_each(fused.map(flow, ahead), after, dataclasses.replace(run, workers=0))
    return _run_each(flow, stages, run)


def _joined(stages: Sequence[Step]) -> list[Step]:
    """``stages``, where one whose ``_joined_with`` method has a quicker way makes a single step with the next."""
    steps: list[Any] = []
    for stage in stages:
        both = steps[-1]._joined_with(stage) if steps and hasattr(steps[-1], "_joined_with") else None
        if both is not None:
            steps.pop()
        steps.append(stage if both is None else both)
    return steps


def _run_each(
    flow: BatchStream, stages: Sequence[Step], run: RunOptions
) -> Generator[tuple[BatchContext, Any], None, None]:
    stages = _joined(stages)
    pooled = next((i for i, stage in enumerate(stages) if stage._runs is Runs.ON_CALLER), len(stages))
    apply_rest = apply_all if pooled == len(stages) else _apply_on_caller
    if not run.workers:
        pooled = 0
    results = _Pool(stages[:pooled], run).map(flow) if pooled else flow
    rest = stages[pooled:]
    try:
        for context, batch in results:
            if rest:
                batch = apply_rest(rest, batch, context)
            while context.on_delivery and (batch is DROP or not run.buffered):
                context.on_delivery.pop(0)()
            if batch is not DROP:
                yield context, batch
    finally:
        close(results)
        close(flow)


def close(iterator: Any) -> None:
    """End a generator now, and with it any threads that it owns."""
    if hasattr(iterator, "close"):
        iterator.close()


def apply_all(stages: Sequence[Step], batch: Any, context: BatchContext) -> Any:
    """Run the stages on one batch, on this thread."""
    for stage in stages:
        if batch is DROP:
            break
        batch = _apply(stage, batch, context)
    return batch


def _apply_on_caller(stages: Sequence[Step], batch: Any, context: BatchContext) -> Any:
    """`apply_all`, with the ticket on show, by which collectives check that the ranks are at the same batch."""
    outer = current_context.get()
    try:
        current_context.set(context)
        return apply_all(stages, batch, context)
    finally:
        current_context.set(outer)


def _apply(stage: Step, batch: Any, context: BatchContext) -> Any:
    if not stage._is_users:
        return stage._apply(batch, context)
    context.generator = None
    outer = current_context.get()
    try:
        current_context.set(context)
        return stage._apply(batch, context)
    finally:
        current_context.set(outer)


class _Pool:
    """The threads of one pass. The source is read on the consumer's thread, and the stages run on these."""

    def __init__(self, stages: Sequence[Step], run: RunOptions) -> None:
        self._stages, self._run = stages, run
        self._ordered = [i for i, stage in enumerate(stages) if stage._runs is Runs.IN_ORDER]
        self._pending: collections.deque[tuple[BatchContext, Job]] = collections.deque()
        self._last_gates: _Gates = {}
        self._one_at_a_time = threading.Lock()
        self._failed = [math.inf]  # no stage starts on a batch after the first of these
        self._window = min(run.workers, 2) + 1  # until a batch's size is known
        self._pace = run.pace or BatchTimes()
        self._modes = torch_modes()

    def map(self, flow: BatchStream) -> BatchStream:
        with Threads(self._run.workers) as threads:
            try:
                counts = itertools.count()  # enumerate would hold on to the last result
                for result in self._results(flow, threads):
                    if next(counts) % _REVIEW_EVERY == 0:
                        self._review(result[1])
                    yield result
                    del result  # or its memory could not serve the next batch
                    threads.check_process()
            finally:
                self._failed.append(-1)

    def _results(self, flow: BatchStream, threads: Threads) -> BatchStream:
        for number in itertools.count():
            while self._pending and (self._pace.cheap or len(self._pending) >= self._window):
                yield self._collect()
            try:
                context, batch = next(flow)
            except StopIteration:
                break
            except Exception:  # the source's error takes its turn like any other
                while self._pending:
                    yield self._collect()
                raise
            if self._pace.cheap and not self._pending:
                start = time.perf_counter()
                batch = apply_all(self._stages, batch, context)
                self._pace.seconds.append(time.perf_counter() - start)
                yield context, batch
            else:
                earlier, self._last_gates = self._last_gates, {i: threading.Event() for i in self._ordered}
                work = functools.partial(self._work, number, batch, context, earlier, self._last_gates)
                self._pending.append((context, threads.submit(functools.partial(contextvars.copy_context().run, work))))
        while self._pending:
            yield self._collect()

    def _collect(self) -> tuple[BatchContext, Any]:
        context, job = self._pending.popleft()
        return context, job.result()

    def _work(self, number: int, batch: Any, context: BatchContext, earlier: _Gates, gates: _Gates) -> Any:
        """Run the stages. An ordered stage waits for the batch before to open its gate, and then opens its own."""
        start = time.perf_counter()
        try:
            with self._modes():
                for i, stage in enumerate(self._stages):
                    if i in earlier:
                        earlier[i].wait()
                    if batch is not DROP and number < min(self._failed):
                        with self._one_at_a_time if i in gates else contextlib.nullcontext():
                            batch = _apply(stage, batch, context)
                    if i in gates:
                        gates[i].set()
        except BaseException:
            self._failed.append(number)
            raise
        finally:
            for gate in gates.values():
                gate.set()
        self._pace.seconds.append(time.perf_counter() - start)
        return batch

    def _review(self, batch: Any) -> None:
        """Fit the work in flight to the size and cost of recent batches. Neither changes any result."""
        pace = self._pace
        if len(pace.seconds) >= _REVIEW_EVERY // 2:
            seconds, pace.seconds = sorted(pace.seconds), []
            # Threads that contend for the GIL inflate each other's times, so go by a fast one of theirs.
            typical = sum(seconds) / len(seconds) if pace.cheap else seconds[1]
            pace.cheap = pace is self._run.pace and typical < _CHEAP_SECONDS
        if batch is not DROP and not pace.cheap:
            size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))
            self._window = max(2, min(self._run.workers + 2, _BYTES_IN_FLIGHT // (size + 1)))


def torch_modes() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A context that gives another thread this thread's grad mode and CUDA stream."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    if grad and not inference and stream is None:
        return contextlib.nullcontext

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), contextlib.ExitStack() as stack:
            if stream is not None:
                stack.enter_context(torch.cuda.stream(stream))
            yield

    return modes
