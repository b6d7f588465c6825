"""Forms of the stages that pad and pack."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gbpipes.pipes.forms import Forms

if TYPE_CHECKING:
    from gbpipes.pipes.padder import FixedSizePadder


class ShapeForms(Forms):
    def pad_to_fixed_size(
        self, sizes: Any = "auto", *, on_overflow: str = "grow", pad_values: Mapping[Any, float] | None = None
    ) -> FixedSizePadder:
        """Add a `FixedSizePadder`."""
        from gbpipes.pipes.padder import FixedSizePadder

        return FixedSizePadder(self, sizes, on_overflow=on_overflow, pad_values=pad_values)
