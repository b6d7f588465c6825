"""Reads that run while their caller does something else."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch


class PendingRows(Future[torch.Tensor]):
    """Rows that are being read."""

    def wait(self) -> torch.Tensor:
        """Return the rows once they are there, or raise what the read raised."""
        return self.result()


def read_in_background(read: Callable[[torch.Tensor], torch.Tensor], ids: torch.Tensor, now: bool) -> PendingRows:
    """Call ``read(ids)`` on a thread that ends with it, or on this thread if ``now``."""
    pending = PendingRows()

    def run() -> None:
        try:
            pending.set_result(read(ids))
        except Exception as error:
            pending.set_exception(error)

    # Work on a GPU is asynchronous already, and must stay on the caller's stream.
    if now or not getattr(ids, "is_cpu", False):
        run()
    else:
        ids = ids.clone()  # the caller may go on to change its own
        threading.Thread(target=run, name="gbpipes-read").start()
    return pending
