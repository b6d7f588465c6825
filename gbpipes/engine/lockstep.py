"""Running steps that make collective calls, so that every rank makes them in the same order.

The consumer's thread reserves a batch's turns as it reads the batch from the source, always the same number of batches
ahead. So the order follows from the user's program alone, whatever the threads do, also with several loops at once.
A batch that has reserved turns takes them even after the loop has been left, since the other ranks count on it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from gbpipes.collective.group import Turn
from gbpipes.core.keys import BatchContext
from gbpipes.engine.pool import Call, Pool, apply_all, calls_of
from gbpipes.engine.step import BatchStream, RunOptions, Step

_AHEAD = 2  # batches under way while the loop works on one


class _Turns:
    """The turns that batches hold for some steps.

    Attributes:
        calls: The steps as functions, which wait for their turns.
    """

    def __init__(self, steps: Sequence[Step], ahead: bool) -> None:
        self._groups, self._ahead = {i: step.groups for i, step in enumerate(steps) if step.groups}, ahead
        self._held: dict[int, dict[int, list[Turn]]] = {}
        self.calls = calls_of(steps)
        for i in self._groups:
            self.calls[i] = functools.partial(_in_turns, self.calls[i], self._held, i)

    def reserve(self, context: BatchContext) -> None:
        """Reserve all of one batch's turns."""
        self._held[id(context)] = {
            i: [group.reserve(context, self._ahead) for group in groups] for i, groups in self._groups.items()
        }

    @contextlib.contextmanager
    def ending(self, context: BatchContext) -> Iterator[None]:
        """A context for one batch's steps. It ends the turns that an error, or dropping the batch, has left over."""
        turns = [turn for own in self._held[id(context)].values() for turn in own]
        try:
            yield
        except BaseException as error:
            _end(turns, error)
            raise
        finally:
            _end(turns)
            del self._held[id(context)]


def _in_turns(call: Call, held: dict[int, dict[int, list[Turn]]], step: int, batch: Any, context: BatchContext) -> Any:
    turns = held[id(context)][step]
    for turn in turns:
        turn.begin()
    batch = call(batch, context)
    _end(turns)
    return batch


def _end(turns: list[Turn], error: BaseException | None = None) -> None:
    for turn in turns:
        turn.end(error)


def calls_on_caller(steps: Sequence[Step]) -> list[Call]:
    """`calls_of` steps that the consumer's thread runs."""
    if not any(step.groups for step in steps):
        return calls_of(steps)
    turns = _Turns(steps, ahead=False)

    def apply(batch: Any, context: BatchContext) -> Any:
        turns.reserve(context)
        with turns.ending(context):
            return apply_all(turns.calls, batch, context)

    return [apply]


class LockstepPool(Pool):
    """A `Pool` whose reading ahead depends on no time, size or number of threads."""

    def __init__(self, steps: Sequence[Step], options: RunOptions) -> None:
        super().__init__(steps, dataclasses.replace(options, times=None))
        self._turns = _Turns(steps, ahead=True)
        self._calls, self._window = self._turns.calls, _AHEAD + 1
        self._never_skipped = 1 + max(i for i, step in enumerate(steps) if step.groups)

    def map(self, stream: BatchStream) -> BatchStream:
        return super().map(self._reserving(stream))

    def _reserving(self, stream: BatchStream) -> BatchStream:
        for context, batch in stream:
            self._turns.reserve(context)
            yield context, batch

    def _work(self, number: int, batch: Any, context: BatchContext, *gates: Any) -> Any:  # type: ignore[override]
        with self._turns.ending(context):
            return super()._work(number, batch, context, *gates)

    def _review(self, batch: Any) -> None:
        self._pace.review()
