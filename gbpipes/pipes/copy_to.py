"""Moving batches to a device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.core.errors import BadTypeError, check_device, check_flag, describe
from gbpipes.core.keys import BatchContext
from gbpipes.core.record import Record, mover
from gbpipes.core.types import map_leaves
from gbpipes.kernels import streams
from gbpipes.kernels.bounds import check_fanout
from gbpipes.pipes.base import Pipe, Stage


class CopyTo(Stage):
    """Moves every batch, or whatever has a ``to`` method in dicts, lists and tuples. Functional form: ``copy_to``.

    Directly after the item sampler, it moves sampling to that device.

    Copies to a GPU go through pinned memory on a stream of their own, and are complete when the batch is handed
    on. So in a `DataLoader` they overlap with training, and nothing needs to wait for them.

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

    def _apply(self, batch: Any, context: BatchContext) -> Any:
        move = mover(self.device, self.non_blocking)
        if not streams.is_gpu(self.device):
            return self._moved(batch, move)
        device = streams.resolve(self.device)
        stream, copies = streams.side(device, "copy"), []

        def upload(leaf: Any) -> Any:
            if type(leaf) is not torch.Tensor or not leaf.is_cpu or leaf.requires_grad or leaf.layout != torch.strided:
                return move(leaf)
            with streams.on(stream):
                copies.append(streams.uploaded(leaf, device))
            return copies[-1]

        batch = self._moved(batch, upload)
        if copies:
            stream.record_event().synchronize()  # a wait queued on the consumer's stream would hold up its work
            for copy in copies:
                streams.keep_for(copy, streams.current(device))
        return batch

    def _fuse(self, following: Sequence[Any]) -> Any:
        """A `Replayer` of this stage and some that follow, if they sample and pad on a GPU."""
        if not streams.is_gpu(self.device) or self.extra_attrs or self._is_users or not following:
            return None
        from gbpipes.steps.bounded import BoundedStages
        from gbpipes.steps.replay import Replayer

        bounded = BoundedStages.find(streams.resolve(self.device), following)
        return None if bounded is None else Replayer(self, bounded)

    def _moved(self, batch: Any, move: Callable[[Any], Any]) -> Any:
        def move_record(leaf: Any) -> Any:
            if not isinstance(leaf, Record):
                return move(leaf)
            for name in self.extra_attrs:
                getattr(leaf, name)  # a misspelt name must not pass unnoticed
            return leaf._mapped(move, leaf._movable(self.extra_attrs) if isinstance(leaf, MiniBatch) else None)

        return map_leaves(move_record, batch)


def _names(names: Any) -> tuple[str, ...]:
    if names is None:
        return ()
    if not isinstance(names, (list, tuple, set, frozenset)) or not all(isinstance(name, str) for name in names):
        raise BadTypeError(f"extra_attrs must be a list of names, such as ['input_nodes'], but is {describe(names)}.")
    return tuple(names)


def check_gpu_fanouts(datapipe: Pipe, fanouts: Iterable[Iterable[int]]) -> None:
    """Refuse fanouts that have no GPU kernel, if the batches of ``datapipe`` are on a GPU."""
    copy = next((part for part in datapipe._upstream() if isinstance(part, CopyTo)), None)
    if copy is not None and streams.is_gpu(copy.device):
        check_fanout(max((fanout for layer in fanouts for fanout in layer), default=0))
