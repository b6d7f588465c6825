"""Functional forms of the stages that pad and pack."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gbpipes.pipes.forms import Forms

if TYPE_CHECKING:
    from gbpipes.packing.options import FixedSizeOptions, OverSizeStrategy
    from gbpipes.pipes.noise import FeatureCorrupter
    from gbpipes.pipes.packer import GraphPacker
    from gbpipes.pipes.padder import FixedSizePadder


class ShapeForms(Forms):
    def pad_to_fixed_size(
        self,
        sizes: Any = "auto",
        *,
        on_overflow: str | OverSizeStrategy = "grow",
        pad_values: Mapping[Any, float] | None = None,
    ) -> FixedSizePadder:
        """Add a `FixedSizePadder`."""
        from gbpipes.pipes.padder import FixedSizePadder

        return FixedSizePadder(self, sizes, on_overflow=on_overflow, pad_values=pad_values)

    def pack(
        self,
        options: FixedSizeOptions,
        *,
        packs_per_step: int | None = None,
        on_overflow: str | OverSizeStrategy = "error",
        even_steps: bool = False,
    ) -> GraphPacker:
        """Add a `GraphPacker`."""
        from gbpipes.pipes.packer import GraphPacker

        return GraphPacker(self, options, packs_per_step=packs_per_step, on_overflow=on_overflow, even_steps=even_steps)

    def corrupt_features(
        self, vocabularies: Mapping[Any, int | Sequence[int]], probability: float = 0.05
    ) -> FeatureCorrupter:
        """Add a `FeatureCorrupter`."""
        from gbpipes.pipes.noise import FeatureCorrupter

        return FeatureCorrupter(self, vocabularies, probability)
