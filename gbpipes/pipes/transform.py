"""Stages that run a user's function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.core.errors import BadTypeError, check_flag, describe
from gbpipes.core.keys import BatchContext
from gbpipes.engine.run import DROP, Runs
from gbpipes.packing.graph_batch import GraphBatch
from gbpipes.pipes.base import Stage, is_built_in


class Mapper(Stage):
    """Yields ``fn(batch)``, whatever that is."""

    def __init__(self, datapipe: Iterable[Any], fn: Callable[[Any], Any], *, thread_safe: bool = False) -> None:
        if not callable(fn):
            raise BadTypeError(f"{type(self).__name__} needs a function of a batch, but got {describe(fn)}.")
        super().__init__(datapipe)
        self.fn = fn
        self._thread_safe = check_flag("thread_safe", thread_safe)
        while isinstance(fn, functools.partial):
            fn = fn.func
        self._fn_is_ours = str(getattr(fn, "__module__", "")).startswith("gbpipes.") and not hasattr(fn, "__self__")

    @property
    def _is_users(self) -> bool:
        return not (self._fn_is_ours and is_built_in(self))

    @property
    def _runs(self) -> Runs:
        return Runs.ANYWHERE if self._thread_safe else super()._runs

    def _apply(self, batch: Any, context: BatchContext) -> Any:
        return self.fn(batch)


class Filter(Mapper):
    """Yields the batches for which ``fn(batch)`` is true."""

    _drops_batches = True

    def _apply(self, batch: Any, context: BatchContext) -> Any:
        return batch if self.fn(batch) else DROP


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

    def _apply(self, batch: Any, context: BatchContext) -> Any:
        result = self.transformer(batch._with() if isinstance(batch, (MiniBatch, GraphBatch)) else batch)
        if not isinstance(result, (MiniBatch, GraphBatch)):
            raise BadTypeError(
                f"The function given to transform must return a MiniBatch or a GraphBatch, but returned "
                f"{describe(result)}. Return the batch, or use map for other results."
            )
        return result


def _unchanged(batch: Any) -> Any:
    return batch
