"""Stages that run a user's function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gbpipes.batch.exclusion import exclude_seed_edges
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.core.errors import BadTypeError, check_flag, check_int, describe
from gbpipes.core.keys import BatchContext
from gbpipes.core.record import replace
from gbpipes.engine.step import DROP, RunOptions, Step
from gbpipes.packing.graph_batch import GraphBatch
from gbpipes.pipes.base import Pipe, Stage, as_pipe
from gbpipes.pipes.exclusion import exclusion_step
from gbpipes.steps.base import Call


class Mapper(Stage):
    """Yields ``fn(batch)``, whatever that is. Functional form: ``map``."""

    def __init__(self, datapipe: Iterable[Any], fn: Callable[[Any], Any], *, thread_safe: bool = False) -> None:
        if not callable(fn):
            raise BadTypeError(f"{type(self).__name__} needs a function of a batch, but got {describe(fn)}.")
        super().__init__(datapipe)
        self.fn = fn
        self._thread_safe = check_flag("thread_safe", thread_safe)

    @property
    def _function(self) -> Callable[[Any], Any]:
        return self.fn

    @property
    def _runs_user_code(self) -> bool:
        function = self._function
        while isinstance(function, functools.partial):
            function = function.func
        return not str(getattr(function, "__module__", "")).startswith("gbpipes.") or hasattr(function, "__self__")

    def _step(self, options: RunOptions) -> Step:
        call = self._function if isinstance(self._function, functools.partial) else functools.partial(self._function)
        known = call.keywords.keys() <= {"include_reverse_edges", "reverse_etypes_mapping"} and not call.args
        if call.func is exclude_seed_edges and known and not self._drops_batches:  # as GraphBolt's programs spell it
            return exclusion_step(self.datapipe, **call.keywords)
        return Call(type(self).__name__, self._apply, self._runs_user_code, self._thread_safe)

    def _apply(self, batch: Any, context: BatchContext) -> Any:
        return self.fn(batch)


class Filter(Mapper):
    """Yields the batches for which ``fn(batch)`` is true. Functional form: ``filter``."""

    _drops_batches = True

    def _apply(self, batch: Any, context: BatchContext) -> Any:
        return batch if self.fn(batch) else DROP


class Enumerator(Pipe):
    """Yields ``(index, batch)``. Functional form: ``enumerate``."""

    def __init__(self, datapipe: Iterable[Any], starting_index: int = 0) -> None:
        self.datapipe = as_pipe(datapipe)
        self.starting_index = check_int("starting_index", starting_index)

    def __iter__(self) -> Iterator[Any]:
        yield from enumerate(self.datapipe, self.starting_index)

    def __len__(self) -> int:
        return len(self.datapipe)  # type: ignore[arg-type]


class MiniBatchTransformer(Mapper):
    """Applies a function that returns a `MiniBatch` or a `GraphBatch`. Functional form: ``transform``.

    Args:
        datapipe: The upstream pipe.
        transformer: Takes a batch, which it may change. For repeatable results it keeps no state and draws
            random numbers from `batch_generator`. By default batches pass through.
        thread_safe: Let the loader call it on several batches at once. Otherwise calls come one at a time
            and in batch order.
    """

    def __init__(
        self,
        datapipe: Iterable[Any],
        transformer: Callable[[Any], Any] | None = None,
        *,
        thread_safe: bool = False,
    ) -> None:
        super().__init__(datapipe, _unchanged if transformer is None else transformer, thread_safe=thread_safe)
        self.transformer = self.fn

    @property
    def _function(self) -> Callable[[Any], Any]:
        return self.transformer

    def _apply(self, batch: Any, context: BatchContext) -> Any:
        result = self.transformer(replace(batch) if isinstance(batch, (MiniBatch, GraphBatch)) else batch)
        if not isinstance(result, (MiniBatch, GraphBatch)):
            raise BadTypeError(
                f"The function given to transform must return a MiniBatch or a GraphBatch, but returned "
                f"{describe(result)}. Return the batch, or use map for other results."
            )
        return result


def _unchanged(batch: Any) -> Any:
    return batch
