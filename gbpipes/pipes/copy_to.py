"""Moving batches to a device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gbpipes._errors import BadTypeError, BadValueError, check_flag
from gbpipes._types import map_leaves
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.record import Record, mover
from gbpipes.kernels.keys import Ticket
from gbpipes.pipes.base import Stage


class CopyTo(Stage):
    """Moves every batch, or whatever has a ``to`` method in dicts, lists and tuples. Functional form: ``copy_to``.

    Directly after the item sampler, it moves sampling to that device.

    Args:
        datapipe: The upstream pipe.
        device: Where to.
        non_blocking: As in ``Tensor.to``. A list of names here is taken as ``extra_attrs``.
        extra_attrs: Attributes to move besides those that `MiniBatch.to` moves in the old dialect.
    """

    def __init__(
        self,
        datapipe: Iterable[Any],
        device: torch.device | str | int,
        non_blocking: bool | Sequence[str] | None = False,
        *,
        extra_attrs: Sequence[str] | None = None,
    ) -> None:
        if isinstance(non_blocking, Sequence) and not isinstance(non_blocking, str):
            non_blocking, extra_attrs = False, [*non_blocking, *(extra_attrs or ())]
        if isinstance(extra_attrs, str):
            raise BadTypeError(f"extra_attrs must be a list of names, such as [{extra_attrs!r}].")
        try:
            self.device = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise BadValueError(
                f"device must be a torch device, such as 'cpu' or 'cuda', but is {device!r}."
            ) from error
        super().__init__(datapipe)
        self.non_blocking = non_blocking is not None and check_flag("non_blocking", non_blocking)
        self.extra_attrs = tuple(extra_attrs or ())

    def _apply(self, batch: Any, ticket: Ticket) -> Any:
        move = mover(self.device, self.non_blocking)

        def move_record(leaf: Any) -> Any:
            if not isinstance(leaf, Record):
                return move(leaf)
            for name in self.extra_attrs:
                getattr(leaf, name)  # a misspelt name must not pass unnoticed
            return leaf._mapped(move, leaf._movable(self.extra_attrs) if isinstance(leaf, MiniBatch) else None)

        return map_leaves(move_record, batch)
