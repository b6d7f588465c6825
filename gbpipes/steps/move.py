"""The step that moves batches to a device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch, movable_fields
from gbpipes.core.keys import BatchContext
from gbpipes.core.record import Record, map_record, mover
from gbpipes.core.types import map_leaves
from gbpipes.engine.step import Step
from gbpipes.kernels import streams


@dataclasses.dataclass(frozen=True)
class MoveToDevice(Step):
    """Moves whatever has a ``to`` method. Copies to a GPU go through pinned memory, on a stream of their own."""

    device: torch.device
    non_blocking: bool = False
    extra_attrs: tuple[str, ...] = ()

    def __call__(self, value: Any, context: BatchContext) -> Any:
        move = mover(self.device, self.non_blocking)
        if not streams.is_gpu(self.device):
            return self._moved(value, move)
        device = streams.resolve(self.device)
        stream, copies = streams.side(device, "copy"), []

        def upload(leaf: Any) -> Any:
            if type(leaf) is not torch.Tensor or not leaf.is_cpu or leaf.requires_grad or leaf.layout != torch.strided:
                return move(leaf)
            with streams.on(stream):
                copies.append(streams.uploaded(leaf, device))
            return copies[-1]

        batch = self._moved(value, upload)
        if copies:
            stream.record_event().synchronize()  # a wait queued on the consumer's stream would hold up its work
            for copy in copies:
                streams.keep_for(copy, streams.current(device))
        return batch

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
