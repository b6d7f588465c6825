"""What the built-in steps share, and the steps that convert a batch or call a user's function on it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gbpipes.batch.convert import to_minibatch, to_sample
from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.core.errors import gb_warning
from gbpipes.core.keys import BatchContext
from gbpipes.core.sample import Sample
from gbpipes.engine.step import Placement, Step
from gbpipes.sampling.hop import Fanouts


class Warnings:
    """The warnings that one stage has issued, in all its passes."""

    def __init__(self) -> None:
        self._issued: set[str] = set()

    def once(self, context: BatchContext, message: str) -> None:
        """Issue a warning when this batch is delivered, unless the stage has done so before."""
        if message not in self._issued and not context.calibrating:
            context.on_delivery.append(functools.partial(self._issue, message))

    def _issue(self, message: str) -> None:
        if message not in self._issued:
            self._issued.add(message)
            gb_warning(message)


@dataclasses.dataclass(frozen=True)
class SampleStep(Step):
    """A step from `Sample` to `Sample`."""

    name: str
    """The public name of its stage, for messages."""

    @property
    def takes(self) -> type:
        return Sample

    @property
    def fanouts_together(self) -> tuple[Fanouts, ...]:
        """If it is a sampler whose `together` can be faster than a call for each batch, its fanouts."""
        return ()

    def together(self, values: list[Sample], contexts: list[BatchContext]) -> Iterable[Any]:
        """The results for several batches of one source, from one kernel call if that can be.

        Otherwise each is made as it is taken from the result, so that an error comes in its batch's turn.
        """
        return map(self, values, contexts)


@dataclasses.dataclass(frozen=True)
class ToSample(Step):
    """Converts a `MiniBatch` to a `Sample`, before the first of consecutive `SampleStep`s."""

    needed_by: str
    gives = Sample
    is_conversion = True

    def __call__(self, value: Any, context: BatchContext) -> Sample:
        return to_sample(value if type(value) is MiniBatch else check_minibatch(value, self.needed_by))


@dataclasses.dataclass(frozen=True)
class ToMiniBatch(Step):
    """Converts a `Sample` to a `MiniBatch`, after the last of consecutive `SampleStep`s."""

    takes = Sample
    gives = object
    is_conversion = True

    def __call__(self, value: Sample, context: BatchContext) -> MiniBatch:
        return to_minibatch(value)


@dataclasses.dataclass(frozen=True)
class Call(Step):
    """Applies ``function(batch, context)`` to the batch as users see it."""

    name: str
    function: Callable[[Any, BatchContext], Any]
    runs_user_code: bool = True
    thread_safe: bool = False

    def __call__(self, value: Any, context: BatchContext) -> Any:
        return self.function(value, context)

    def __str__(self) -> str:
        return f"Call({self.name})"

    @property
    def placement(self) -> Placement:
        return Placement.ANYWHERE if self.thread_safe else super().placement


def insert_conversions(steps: Sequence[Step]) -> list[Step]:
    """``steps``, with a conversion wherever one gives another form than the next takes, and at the end."""
    converted: list[Step] = []
    form: type = object
    for step in steps:
        if isinstance(step, SampleStep) and form is not Sample:
            converted.append(ToSample(step.name))
        elif step.takes is not Sample and form is Sample:
            converted.append(ToMiniBatch())
        converted.append(step)
        form = step.gives
    return [*converted, ToMiniBatch()] if form is Sample else converted
