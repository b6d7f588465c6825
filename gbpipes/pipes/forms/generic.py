"""Functional forms of the stages that map, filter, move and buffer batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from gbpipes.pipes.forms import Forms

if TYPE_CHECKING:
    from gbpipes.pipes.base import Pipe


class GenericForms(Forms):
    def transform(self, transformer: Callable[[Any], Any] | None = None, *, thread_safe: bool = False) -> Pipe:
        """Add a `MiniBatchTransformer`."""
        from gbpipes.pipes.transform import MiniBatchTransformer

        return MiniBatchTransformer(self, transformer, thread_safe=thread_safe)

    def map(self, fn: Callable[..., Any], input_col: Any = None, output_col: Any = None) -> Pipe:
        """Yield ``fn(batch)``, as torch's ``map`` does."""
        from gbpipes.pipes.transform import Mapper

        if input_col is None and output_col is None:
            return Mapper(self, fn)
        return self.__getattr__("map")(fn, input_col, output_col)  # type: ignore[attr-defined]

    def filter(self, filter_fn: Callable[..., Any], input_col: Any = None) -> Pipe:
        """Yield the batches for which ``filter_fn(batch)`` is true, as torch's ``filter`` does."""
        from gbpipes.pipes.transform import Filter

        if input_col is None:
            return Filter(self, filter_fn)
        return self.__getattr__("filter")(filter_fn, input_col)  # type: ignore[attr-defined]

    def enumerate(self, starting_index: int = 0) -> Pipe:
        """Yield ``(index, batch)``, counting from ``starting_index`` in each pass."""
        from gbpipes.pipes.transform import Enumerator

        return Enumerator(self, starting_index)

    def copy_to(
        self,
        device: torch.device | str | int,
        non_blocking: bool | Sequence[str] | None = False,
        *,
        extra_attrs: Sequence[str] | None = None,
    ) -> Pipe:
        """Add a `CopyTo`."""
        from gbpipes.pipes.copy_to import CopyTo

        return CopyTo(self, device, non_blocking, extra_attrs=extra_attrs)

    def buffer(self, buffer_size: int = 1) -> Pipe:
        """Add a `Bufferer`."""
        from gbpipes.pipes.buffering import Bufferer

        return Bufferer(self, buffer_size)

    def prefetch(self, buffer_size: int = 10) -> Pipe:
        """Run the pipe so far on one background thread, up to ``buffer_size`` batches ahead."""
        from gbpipes.pipes.buffering import Prefetcher

        return Prefetcher(self, buffer_size)

    def wait(self) -> Pipe:
        """Add a `Waiter`."""
        from gbpipes.pipes.buffering import Waiter

        return Waiter(self)

    def wait_future(self) -> Pipe:
        """Add a `FutureWaiter`."""
        from gbpipes.pipes.buffering import FutureWaiter

        return FutureWaiter(self)

    def mark_end(self) -> Pipe:
        """Add an `EndMarker`."""
        from gbpipes.pipes.buffering import EndMarker

        return EndMarker(self)

    def mark_feature_fetcher_start(self) -> Pipe:
        """Add a `FeatureFetcherStartMarker`."""
        from gbpipes.pipes.buffering import FeatureFetcherStartMarker

        return FeatureFetcherStartMarker(self)
