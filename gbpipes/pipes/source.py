"""What every source has: a seed and a count of epochs."""

from __future__ import annotations

from gbpipes.pipes.base import Pipe
from gbpipes.pipes.execution import Pass

CALIBRATION_BATCHES = 32


class Source(Pipe):
    """A pipe that issues tickets.

    Attributes:
        seed: Seeds every stage of the pipe.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._next_epoch = 0

    def _take_epoch(self, run: Pass) -> int:
        """The epoch of a pass that starts now."""
        epoch = self._next_epoch if run.epoch is None else run.epoch
        self._next_epoch = epoch + 1
        return epoch
