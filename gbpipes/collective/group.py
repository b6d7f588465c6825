"""A gloo process group that one sharded graph or feature has to itself.

Collective calls pair up by their order alone, which two rules keep the same on all ranks:

- A thread makes calls only in a `Turn`, and turns are reserved by the thread that runs the user's loop.
- Each call starts with a header of fixed size from every rank, which says what the rank is doing. So a rank that is
  out of step is noticed before any data is sent, and one that has failed says so in place of its next header.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import enum
import math
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.keys import BatchContext, current_context
from gbpipes.kernels.cpu import buffers

_built: collections.Counter[tuple[int, ...]] = collections.Counter()  # how many groups each set of ranks has had
_inherited: list[Any] = []  # a forked child lacks the threads that freeing these would wait for


class Call(enum.IntEnum):
    """What a rank is doing."""

    FAILING = enum.auto()
    BUILDING = enum.auto()
    READING = enum.auto()
    UPDATING = enum.auto()
    SAMPLING = enum.auto()
    INFERRING = enum.auto()


class LostRankError(RuntimeError):
    """Another rank is gone, late or at another call, and so cannot be told of this error."""


class _Header(NamedTuple):
    call: int
    epoch: int = -1
    position: int = -1
    length: int = -1
    """The number of batches in the pass, where all ranks need the same."""
    digest: int = 0
    """Of the options that all ranks must have in common."""

    def __str__(self) -> str:
        where = "outside a pipe" if self.position < 0 else f"for batch {self.position} of epoch {self.epoch}"
        calibrating = self.epoch < 0 <= self.position
        return f"{Call(self.call).name.lower()} {'to choose fixed sizes or hot nodes' if calibrating else where}"


class Group:
    """The connections among some ranks. `close` frees them, as does collecting this object.

    Args:
        owner: The name of the public class that it serves, for messages.
        members: The user's process group, whose ranks take part, or ``None`` for all ranks.
    """

    def __init__(self, owner: str, timeout: float, members: Any = None) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not 0.001 <= timeout <= 1e9:
            raise BadValueError(f"timeout must be a number of seconds from 0.001 to 1e9, but is {describe(timeout)}.")
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(f"{owner} needs a process group. Call torch.distributed.init_process_group() first.")
        if not isinstance(members, dist.ProcessGroup | None):
            raise BadTypeError(f"group must be a process group that this rank is in, but is {describe(members)}.")
        self.owner, self.timeout, self.members = owner, timeout, members
        self._ranks = tuple(dist.get_process_group_ranks(members or dist.group.WORLD))  # type: ignore[arg-type]
        self.rank, self.world_size = self._ranks.index(dist.get_rank()), len(self._ranks)
        # dist.new_group needs the ranks outside the group too, or else gives it a name that a freed group has had.
        _built[self._ranks] += 1
        name = f"gbpipes/{hash(self._ranks)}/{_built[self._ranks]}"
        store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
        self._is_lost = True  # until the others have come
        with self.building():
            waiting = datetime.timedelta(seconds=timeout)
            self._backend = [dist.ProcessGroupGloo(store, self.rank, self.world_size, waiting)]
        self._process, self._is_lost, self._calls = os.getpid(), False, 0
        self._free = weakref.finalize(self, _free, self._backend, self._process)
        self._turn: Turn | None = None
        self._reserved_by, self._last_turn_over, self._lock = 0, threading.Event(), threading.Lock()
        self._last_turn_over.set()

    def close(self) -> None:
        """Free the connections and threads, once the turns that are under way have ended."""
        if os.getpid() == self._process:
            self._last_turn_over.wait(self.timeout)
        self._free()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """A context for waiting on the other ranks while the owner is being built."""
        try:
            yield
        except RuntimeError as error:
            if not self._is_lost:
                raise
            raise LostRankError(
                f"Rank {self._ranks[self.rank]} could not build a {self.owner}: another rank has died, or has not made "
                f"this call within {self.timeout:g} s. If a rank may come later than that, raise the timeout."
            ) from error

    def reserve(self, context: BatchContext | None, ahead: bool = False) -> Turn:
        """The next turn, for the batch with this context. It is ``ahead`` if the loop has yet to ask for that."""
        if os.getpid() != self._process:
            raise RuntimeError(self.one_process)
        with self._lock:
            turn = Turn(self, self._last_turn_over, context, ahead)
            self._reserved_by, self._last_turn_over = threading.get_ident(), turn.over
        return turn

    @contextlib.contextmanager
    def turn(self) -> Iterator[Turn]:
        """The turn that this thread is in, or else a new one. The other ranks hear of an exception in it."""
        turn, thread = self._turn, threading.get_ident()
        is_new = turn is None or turn.thread != thread
        if turn is None or is_new:
            if self._reserved_by != thread and not self._last_turn_over.is_set():
                raise RuntimeError(f"Two threads are using one {self.owner}, whose calls need one order on all ranks.")
            turn = self.reserve(current_context.get())
        try:
            turn.begin()
            turn.is_awaited = True
            yield turn
            turn.is_awaited = False
        except BaseException as error:
            if is_new:
                turn.end(error)
            raise
        if is_new:
            turn.end()

    def end_turn(self) -> None:
        """End this thread's turn before its context does, when it has no more calls to make."""
        assert self._turn is not None
        self._turn.end()

    @contextlib.contextmanager
    def call(self, call: Call, counts: list[int], digest: int = 0) -> Iterator[list[int]]:
        """Tell each rank a count, and yield those that they told. The body makes the `exchange`s that go with them."""
        assert self._turn is not None
        context, own = self._turn.context, _Header(call, digest=digest)
        if context is not None:
            length = context.length if call is Call.SAMPLING and context.length is not None else -1
            own = _Header(call, context.epoch, context.position, length, digest)
        heard = self._headers(own, counts)
        self._compare(own, [_Header(*row[1:]) for row in heard], self._turn)
        try:
            yield [row[0] for row in heard]
        except BaseException:
            self._lose()  # the others are waiting for data, and would take anything for it
            raise

    def _headers(self, own: _Header, counts: list[int]) -> list[list[int]]:
        ones = [1] * self.world_size
        return self.exchange(torch.tensor([[count, *own] for count in counts], device="cpu"), ones, ones).tolist()

    def _compare(self, own: _Header, heard: list[_Header], turn: Turn) -> None:
        """All ranks have heard the same, so all raise or none does."""
        others = [(rank, theirs) for rank, theirs in zip(self._ranks, heard) if theirs != own]
        if not others:
            return
        turn.is_awaited = False
        if failed := [rank for rank, theirs in others if theirs.call == Call.FAILING]:
            raise RuntimeError(
                f"Rank {failed[0]} gave this {self.owner} bad arguments, or failed before it got to use it. Its own "
                "error says more."
            )
        self._is_lost = turn.ahead  # the ranks may have reserved different numbers of turns after this one
        us, (them, theirs) = self._ranks[self.rank], others[0]
        if theirs[:3] != own[:3]:
            raise LostRankError(
                f"The ranks are out of step: rank {us} is {own}, but rank {them} is {theirs}. All must leave a loop at "
                "the same batch, and need even_steps=True."
            )
        if theirs.length != own.length:
            raise LostRankError(
                f"Rank {us} has {own.length} batches but rank {them} has {theirs.length}, and a {self.owner} needs "
                "every rank for every batch. Use a DistributedItemSampler with even_steps=True."
            )
        raise LostRankError(
            f"Ranks {us} and {them} are both {own}, but with different options. Build the same pipe on every rank."
        )

    def exchange(self, rows: torch.Tensor, sent: list[int], expected: list[int]) -> torch.Tensor:
        """Send ``sent[r]`` rows to each rank r, and return the ``expected[r]`` from each."""
        arrived = buffers.empty((sum(expected), *rows.shape[1:]), rows.dtype)
        width = math.prod(rows.shape[1:]) * rows.element_size()
        sizes = [count * width for count in expected], [count * width for count in sent]
        with self._connected() as backend:
            backend.alltoall_base(as_bytes(arrived), as_bytes(rows), *sizes).wait()
        return arrived

    def add_up(self, call: Call, values: torch.Tensor) -> torch.Tensor:
        """Replace ``values`` with their sum over the ranks, and return them."""
        with self.call(call, [0] * self.world_size, values.numel()), self._connected() as backend:
            backend.allreduce([values]).wait()
        return values

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        if not self._free.alive:
            raise LostRankError(f"This {self.owner} has been closed. Build another.")
        if self._is_lost:
            raise LostRankError(f"This {self.owner} has lost touch with the other ranks. Restart the job.")
        self._calls += 1
        try:
            yield self._backend[0]
        except BaseException as error:
            self._lose()
            if not isinstance(error, RuntimeError):
                raise
            raise LostRankError(
                f"Rank {self._ranks[self.rank]} could not exchange data: another rank has died, or has not made this "
                f"call within {self.timeout:g} s. All must take equally many steps (even_steps=True). If a rank may be "
                f"away for longer, raise {self.owner}'s timeout."
            ) from error
        finally:
            self._calls += 1

    def _lose(self) -> None:
        """Close the connections, from which the other ranks learn at once that this one has stopped."""
        self._is_lost = True
        self._backend.clear()

    @property
    def one_process(self) -> str:
        """The message for a use in another process."""
        return f"A {self.owner} works only in the process that made it. Use gbpipes' DataLoader, which has threads."

    def __reduce__(self) -> Any:
        raise TypeError(self.one_process)


class Turn:
    """The right to make calls on a group, which passes from turn to turn in the order of their reservation.

    Attributes:
        is_awaited: Whether the other ranks expect another call in this turn.
    """

    def __init__(self, group: Group, previous: threading.Event, context: BatchContext | None, ahead: bool) -> None:
        self._group, self._previous, self.context, self.ahead = group, previous, context, ahead
        self.over, self.is_awaited = threading.Event(), True
        self.thread: int | None = None

    def begin(self) -> None:
        """Wait for the turns before this one, for as long as they make calls."""
        group, calls = self._group, -1
        while not self._previous.is_set():
            if group._is_lost or (calls == group._calls and calls % 2 == 0):  # the count is odd during a call
                group._is_lost = True
                raise LostRankError(f"This {group.owner} has lost touch with the other ranks. Restart the job.")
            calls = group._calls
            self._previous.wait(group.timeout)
        self.thread, group._turn = threading.get_ident(), self

    def end(self, error: BaseException | None = None) -> None:
        """Pass the right on. If the other ranks await a call that ``error`` has prevented, they are told."""
        if self.over.is_set():
            return
        group = self._group
        try:
            with contextlib.suppress(LostRankError):
                self.begin()
                if self.is_awaited and isinstance(error, Exception) and not isinstance(error, LostRankError):
                    group._headers(_Header(Call.FAILING), [0] * group.world_size)
        finally:
            if group._turn is self:
                group._turn = None
            self.over.set()


def _free(backend: list[Any], creator: int) -> None:
    if os.getpid() != creator:
        _inherited.extend(backend)
    backend.clear()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a contiguous tensor, since gloo knows only some dtypes."""
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
