"""Moving batches to a device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gbpipes.core.errors import BadTypeError, check_device, check_flag, describe
from gbpipes.engine.step import RunOptions, Step
from gbpipes.kernels import streams
from gbpipes.kernels.bounds import check_fanout
from gbpipes.kernels.streams import Throttle
from gbpipes.pipes.base import Pipe, Stage
from gbpipes.pipes.chain import (
    upstream_pipes,
)
from gbpipes.steps.move import MoveToDevice


class CopyTo(Stage):
    """Moves every batch, or whatever has a ``to`` method in dicts, lists and tuples. Functional form: ``copy_to``.

    Directly after the item sampler, it moves sampling to that device.

    Copies to a GPU go through pinned memory on a stream of their own, and are complete when the batch is handed
    on. So in a `DataLoader` they overlap with training, and nothing needs to wait for them. A loop that gets more than
    three steps ahead of the GPU waits as it takes a batch, since each step that is queued holds its batch's memory.

    Args:
        datapipe: The upstream pipe.
        device: Where to.
        non_blocking: As in ``Tensor.to``, for copies other than those. A list of names here is taken as
            ``extra_attrs``.
        extra_attrs: Attributes to move besides those that `MiniBatch.to` moves in the old dialect.
    """

    _changes_batches = False

    def __init__(
        self,
        datapipe: Iterable[Any],
        device: torch.device | str | int,
        non_blocking: bool | Sequence[str] | None = False,
        *,
        extra_attrs: Sequence[str] | None = None,
    ) -> None:
        self.extra_attrs = _names(extra_attrs)
        if isinstance(non_blocking, Sequence) and not isinstance(non_blocking, str):
            non_blocking, self.extra_attrs = False, _names(non_blocking) + self.extra_attrs
        self.device = check_device(device)
        super().__init__(datapipe)
        self.non_blocking = non_blocking is not None and check_flag("non_blocking", non_blocking)

    def _step(self, options: RunOptions) -> Step:
        runs_ahead, throttle = bool(options.workers) or options.buffered, vars(self).setdefault("_throttle", Throttle())
        return MoveToDevice(check_device(self.device), self.non_blocking, self.extra_attrs, runs_ahead, throttle)


def _names(names: Any) -> tuple[str, ...]:
    if names is None:
        return ()
    if not isinstance(names, (list, tuple, set, frozenset)) or not all(isinstance(name, str) for name in names):
        raise BadTypeError(f"extra_attrs must be a list of names, such as ['input_nodes'], but is {describe(names)}.")
    return tuple(names)


def is_on_gpu(datapipe: Pipe) -> bool:
    """Whether the batches of ``datapipe`` have been copied to a GPU."""
    copy = next((part for part in upstream_pipes(datapipe) if isinstance(part, CopyTo)), None)
    return copy is not None and streams.is_gpu(copy.device)


def check_gpu_fanouts(datapipe: Pipe, fanouts: Iterable[Iterable[int]]) -> None:
    """Refuse fanouts that have no GPU kernel, if the batches of ``datapipe`` are on a GPU."""
    if is_on_gpu(datapipe):
        check_fanout(max((fanout for layer in fanouts for fanout in layer), default=0))
