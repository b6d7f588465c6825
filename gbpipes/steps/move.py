"""The steps that move batches to a device, and that work on a GPU beside training."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch, movable_fields
from gbpipes.core.keys import BatchContext
from gbpipes.core.record import Record, map_record, mover, tensors_in
from gbpipes.core.types import map_leaves
from gbpipes.engine.pool import apply_all, calls_of
from gbpipes.engine.step import Step
from gbpipes.kernels import streams


@dataclasses.dataclass(frozen=True)
class MoveToDevice(Step):
    """Moves whatever has a ``to`` method. Copies to a GPU go through pinned memory, on a stream of their own."""

    device: torch.device
    non_blocking: bool = False
    extra_attrs: tuple[str, ...] = ()
    runs_ahead: bool = False
    """Whether a loader or a buffer asks for batches before the consumer does."""
    throttle: streams.Throttle = dataclasses.field(default_factory=streams.Throttle, compare=False)
    feeds_load_stream: bool = False
    """Whether an `OnLoadStream` follows, which must wait for tensors that the caller's stream may still be writing."""

    def __call__(self, value: Any, context: BatchContext) -> Any:
        if streams.is_gpu(self.device):
            context.on_delivery.append(functools.partial(self.throttle.wait, streams.resolve(self.device)))
        return self.move(value)

    def move(self, value: Any) -> Any:
        """``value`` on the device. Copies to a GPU are complete."""
        move = mover(self.device, self.non_blocking)
        if not streams.is_gpu(self.device):
            return self._moved(value, move)
        device = streams.resolve(self.device)
        stream, copies, others = streams.side(device, "copy"), [], []

        def upload(leaf: Any) -> Any:
            if type(leaf) is not torch.Tensor or not leaf.is_cpu or leaf.requires_grad or leaf.layout != torch.strided:
                others.append(leaf)
                return move(leaf)
            with streams.on(stream):
                copies.append(streams.uploaded(leaf, device, stays_unchanged=True))
            return copies[-1]

        try:
            return self._moved(value, upload)
        finally:
            if copies:
                _hand_over(copies, stream)
            if self.feeds_load_stream and any(map(torch.is_tensor, others)):
                streams.side(device, "load").wait_stream(streams.current(device))

    def __str__(self) -> str:
        return f"MoveToDevice({self.device})"

    def _moved(self, batch: Any, move: Callable[[Any], Any]) -> Any:
        def move_record(leaf: Any) -> Any:
            if not isinstance(leaf, Record):
                return move(leaf)
            for name in self.extra_attrs:
                getattr(leaf, name)  # a misspelt name must not pass unnoticed
            return map_record(
                leaf, move, movable_fields(leaf, self.extra_attrs) if isinstance(leaf, MiniBatch) else None
            )

        return map_leaves(move_record, batch)


@dataclasses.dataclass(frozen=True)
class OnLoadStream(Step):
    """Runs built-in steps on a GPU's load stream, so that reading a size back waits for them and not for training.

    The batch that comes in must be ready for that stream. The one that goes out is complete.
    """

    device: torch.device
    steps: Sequence[Step]
    watch: streams.WriteWatch = dataclasses.field(default_factory=streams.WriteWatch, compare=False)

    def __call__(self, value: Any, context: BatchContext) -> Any:
        device = streams.resolve(self.device)
        stream, read = streams.side(device, "load"), [tensor for step in self.steps for tensor in step.tensors_read()]
        self.watch.wait_if_changed(stream, read)
        result = None
        try:
            with streams.on(stream):
                result = apply_all(calls_of(self.steps), value, context)
            return result
        finally:
            _hand_over([t for t in tensors_in(result) if t.device == device and t.layout == torch.strided], stream)

    def __str__(self) -> str:
        return f"OnLoadStream({', '.join(str(step) for step in self.steps if not step.is_conversion)})"


def _hand_over(tensors: Sequence[torch.Tensor], stream: Any) -> None:
    """Wait for a side stream, and make what it has allocated safe to use on this thread's stream."""
    stream.record_event().synchronize()  # a wait queued on the consumer's stream would hold up its work
    consumer = streams.current(stream.device)
    for tensor in tensors:
        streams.keep_for(tensor, consumer)
