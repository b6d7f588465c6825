"""Applying steps to several batches side by side, on a pool of threads, with the results in order."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gbpipes.core.keys import BatchContext, current_context
from gbpipes.core.record import tensors_in
from gbpipes.engine.pace import Pace, process_times, thread_times
from gbpipes.engine.ranks import free_host_memory
from gbpipes.engine.step import DROP, BatchStream, Placement, RunOptions, Step
from gbpipes.engine.threads import Job, Threads
from gbpipes.kernels import streams
from gbpipes.kernels.cpu.parallel import may_borrow_threads

Call = Callable[[Any, BatchContext], Any]
_Gates = dict[int, threading.Event]

_BYTES_IN_FLIGHT = 1 << 30  # on each device, or more if this share of its free memory is more:
_SHARE_OF_FREE = 8
_REVIEW_EVERY = 8  # batches, and half as many at first


def calls_of(steps: Sequence[Step]) -> list[Call]:
    """The steps as functions. Those of users' code and of collectives run with `current_context` set."""
    return [
        functools.partial(_call_in_context, step)
        if step.runs_user_code or step.placement is Placement.ON_CALLER
        else step.__call__
        for step in steps
    ]


def apply_all(calls: Sequence[Call], batch: Any, context: BatchContext) -> Any:
    """Run `calls_of` some steps on one batch, on this thread."""
    for call in calls:
        if batch is DROP:
            break
        batch = call(batch, context)
    return batch


def _call_in_context(step: Step, batch: Any, context: BatchContext) -> Any:
    context.generator = None
    outer = current_context.get()
    try:
        current_context.set(context)
        return step(batch, context)
    finally:
        current_context.set(outer)


class Pool:
    """The threads of one pass. The source is read on the consumer's thread, and the steps run on these."""

    def __init__(self, steps: Sequence[Step], options: RunOptions) -> None:
        self._calls, self._options = calls_of(steps), options
        self._ordered = [i for i, step in enumerate(steps) if step.placement is Placement.IN_ORDER]
        self._pending: collections.deque[tuple[BatchContext, Job]] = collections.deque()
        self._last_gates: _Gates = {}
        self._one_at_a_time = threading.Lock()
        self._failed = [math.inf]  # no step starts on a batch after the first of these
        self._never_skipped = 0  # but for this many of the first steps
        self._window = min(options.workers, 2) + 1  # until a batch's size is known
        self._pace = Pace(options.workers, options.times)
        self._modes, self._budgets = torch_modes(), dict[torch.device, int]()

    def map(self, stream: BatchStream) -> BatchStream:
        """The steps' result for each batch of ``stream``. An error is raised in its batch's turn."""
        with Threads(self._options.workers) as threads:
            try:
                counts = itertools.count()  # enumerate would hold on to the last result
                for result in self._results(stream, threads):
                    if (count := next(counts)) % _REVIEW_EVERY == 0 or count == _REVIEW_EVERY // 2:
                        self._review(result[1])
                    if self._pace.untimed:
                        yield result
                    else:
                        start = process_times()
                        yield result
                        self._pace.looped(process_times(start), start.wall)
                    del result  # or its memory could not serve the next batch
                    threads.check_process()
            finally:
                self._failed.append(-1)

    def _results(self, stream: BatchStream, threads: Threads) -> BatchStream:
        for number in itertools.count():
            while self._pending and (self._pace.on_caller or len(self._pending) >= self._window):
                yield self._collect()
            try:
                context, batch = next(stream)
            except StopIteration:
                break
            except Exception:  # the source's error takes its turn like any other
                while self._pending:
                    yield self._collect()
                raise
            if self._pace.on_caller and not self._pending:
                yield context, self._work_here(batch, context)
            else:
                earlier, self._last_gates = self._last_gates, {i: threading.Event() for i in self._ordered}
                work = functools.partial(self._work, number, batch, context, earlier, self._last_gates)
                self._pending.append((context, threads.submit(functools.partial(contextvars.copy_context().run, work))))
        while self._pending:
            yield self._collect()

    def _collect(self) -> tuple[BatchContext, Any]:
        context, job = self._pending.popleft()
        return context, job.result()

    def _work_here(self, batch: Any, context: BatchContext) -> Any:
        """Run the steps on the consumer's thread. If the loop trains on torch's threads, kernels may use them too."""
        start = None if self._pace.untimed else thread_times()
        token = may_borrow_threads.set(self._pace.shares_cores)
        try:
            return apply_all(self._calls, batch, context)
        finally:
            may_borrow_threads.reset(token)
            if start is not None:
                self._pace.loaded(thread_times(start))

    def _work(self, number: int, batch: Any, context: BatchContext, earlier: _Gates, gates: _Gates) -> Any:
        """Run the steps. An ordered step waits for the batch before to open its gate, and then opens its own."""
        start = thread_times()
        try:
            with self._modes():
                for i, call in enumerate(self._calls):
                    if i in earlier:
                        earlier[i].wait()
                    if batch is not DROP and (number < min(self._failed) or i < self._never_skipped):
                        with self._one_at_a_time if i in gates else contextlib.nullcontext():
                            batch = call(batch, context)
                    if i in gates:
                        gates[i].set()
        except BaseException:
            self._failed.append(number)
            raise
        finally:
            for gate in gates.values():
                gate.set()
        self._pace.loaded(thread_times(start))
        return batch

    def _review(self, batch: Any) -> None:
        """Choose from recent batches how many to have in flight, and whether to use threads. No result changes."""
        self._pace.review()
        if batch is not DROP and not self._pace.on_caller:
            workers, sizes = self._options.workers, collections.Counter[torch.device]()
            for tensor in tensors_in(batch):
                sizes[tensor.device] += tensor.numel() * tensor.element_size()
            window = 2 if self._pace.shares_cores else workers + 2
            for device, size in sizes.items():
                if window * size > _BYTES_IN_FLIGHT:
                    window = min(window, self._budget(device) // size)
            # One batch is the consumer's. Where the user chose the number of threads, each gets one too.
            self._window = max(window, workers + 1 if self._options.times is None else 2)

    def _budget(self, device: torch.device) -> int:
        """How many bytes of batches may be under way on a device."""
        if device not in self._budgets:
            free = streams.free_memory(device) if streams.is_gpu(device) else free_host_memory()
            self._budgets[device] = max(_BYTES_IN_FLIGHT, free // _SHARE_OF_FREE)
        return self._budgets[device]


def torch_modes() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A context manager that gives another thread this thread's grad mode, and its CUDA device and stream."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    on_stream = streams.inherited() or contextlib.nullcontext
    if grad and not inference:
        return on_stream

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), on_stream():
            yield

    return modes
