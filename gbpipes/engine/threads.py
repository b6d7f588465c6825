"""Threads that belong to one iterator, and end with it.

``concurrent.futures`` guards its futures with locks that Python code takes, so Ctrl-C at the wrong moment leaves one
held and a worker stuck for ever. Here the consumer touches only a queue and bare locks, whose calls are atomic.
"""

from __future__ import annotations

import _thread
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

_Queue = queue.SimpleQueue[Any]
"""Jobs. Anything else tells the threads to end."""

_this_thread = threading.local()


class Job:
    """A call on another thread."""

    __slots__ = ("call", "done", "error", "value")

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call: Any = call
        self.value: Any = None
        self.error: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()

    def result(self) -> Any:
        """Wait for the call's value or exception. Only once."""
        self.done.acquire()
        try:
            if self.error is not None:
                raise self.error
            return self.value
        finally:
            self.value = self.error = None  # or the traceback would keep itself alive


class Threads:
    """Up to ``count`` threads, started as needed, which take jobs in order. Leaving the ``with`` block ends them."""

    def __init__(self, count: int) -> None:
        self._count, self._process = count, os.getpid()
        self._jobs: _Queue = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle: list[None] = []
        # This also runs at exit, before a daemon thread could be cut off in the middle of native code.
        self._stop = weakref.finalize(self, _stop, self._jobs, self._threads, self._process)

    @property
    def stopped(self) -> bool:
        """Whether the results of further work would go unread."""
        return not self._stop.alive

    def submit(self, call: Callable[[], Any]) -> Job:
        """Queue ``call``. It will run even if the threads are stopped first."""
        job = Job(call)
        self._jobs.put(job)
        if self.stopped:
            raise RuntimeError("This iterator's threads have ended, because the interpreter is exiting.")
        if self._idle:
            self._idle.pop()
        elif len(self._threads) < self._count:
            awaited_by = (*getattr(_this_thread, "awaited_by", ()), self._jobs)
            owner = weakref.ref(self, self._jobs.put)  # in case Ctrl-C cuts _stop short
            arguments = self._jobs, self._idle, awaited_by, owner
            thread = threading.Thread(target=_serve, args=arguments, name=f"gbpipes_{len(self._threads)}", daemon=True)
            starting = Job(thread.start)  # which takes such locks too, so it runs where no signal is handled
            _thread.start_new_thread(_run, ([starting], []))
            starting.result()
            self._threads.append(thread)
        return job

    def check_process(self) -> None:
        """Refuse to go on in a forked child, which would wait for ever."""
        if os.getpid() != self._process:
            raise RuntimeError("This iterator's threads stayed in the parent process. Call iter() again.")

    def __enter__(self) -> Threads:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop()


def _serve(jobs: _Queue, idle: list[None], awaited_by: tuple[object, ...], owner: object) -> None:
    _this_thread.awaited_by = awaited_by
    while isinstance((taken := [jobs.get()])[0], Job):
        _run(taken, idle)
    jobs.put(None)  # for the next thread


def _run(taken: list[Job], idle: list[None]) -> None:
    """Run the one job in ``taken``, and let go of it before the consumer can, so that its batch is freed at once."""
    job = taken.pop()
    try:
        job.value = job.call()
    except BaseException as error:
        job.error = error
    done, job.call = job.done, None
    del job
    idle.append(None)
    done.release()


def _stop(jobs: _Queue, threads: list[threading.Thread], process: int) -> None:
    if os.getpid() != process:
        return
    jobs.put(None)
    # The garbage collector can close an abandoned iterator from a thread that these are, or are waiting for.
    if jobs not in getattr(_this_thread, "awaited_by", ()):
        for thread in threads:
            thread.join()
