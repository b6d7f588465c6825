"""The step that samples on a GPU with few read-backs, for pipes that are not replayed."""

from __future__ import annotations

import dataclasses

import torch

from gbpipes.core.keys import BatchContext
from gbpipes.core.sample import Sample
from gbpipes.engine.step import Step
from gbpipes.kernels.bounds import checked_late
from gbpipes.steps.base import SampleStep


@dataclasses.dataclass(frozen=True)
class CheckedLate(SampleStep):
    """Runs steps within `checked_late`, if the seeds are on a GPU and have no layers yet. The errors are the same."""

    steps: tuple[Step, ...]
    """Plain negatives, a sampler of in-edges, and exclusions."""

    def __call__(self, value: Sample, context: BatchContext) -> Sample:
        draws, seeds = context.draws, next(iter(value.seeds.ids.values()), None)

        def work() -> Sample:
            sample, context.draws = value, dict(draws)  # a second run gets the same keys
            for step in self.steps:
                sample = step(sample, context)
            return sample

        if isinstance(seeds, torch.Tensor) and seeds.is_cuda and value.layers is None:
            return checked_late(work, seeds.device)
        return work()

    def __str__(self) -> str:
        return f"CheckedLate({', '.join(map(str, self.steps))})"

    def tensors_read(self) -> list[torch.Tensor]:
        return [tensor for step in self.steps for tensor in step.tensors_read()]
