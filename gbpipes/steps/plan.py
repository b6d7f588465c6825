"""`plan`, which turns the steps that a pipe's stages ask for into those that the engine runs."""

from __future__ import annotations

from collections.abc import Sequence

from gbpipes.engine.step import RunOptions, Step
from gbpipes.steps import rewrites
from gbpipes.steps.base import insert_conversions


def plan(steps: Sequence[Step], options: RunOptions) -> list[Step]:
    """The steps to run for a pass with these options. This changes no stage and no step."""
    planned = keep_edge_ids(steps, options.needs_edge_ids)
    for rewrite in rewrites.REWRITES:
        if not (options.calibrating and rewrite is rewrites.replay_on_gpu):  # a few batches do not repay a recording
            planned = rewrite(planned)
    return insert_conversions(planned)


def keep_edge_ids(steps: Sequence[Step], needed: bool) -> list[Step]:
    """Ask the steps before one that reads edge IDs to give them. This changes results, so it is never switched off."""
    kept = []
    for step in reversed(steps):
        kept.append(step.with_edge_ids() if needed else step)
        needed = needed or step.reads_edge_ids
    return kept[::-1]
