"""Following PyTorch Lightning's training loop, so that a resumed run sees the batches of an unbroken one.

``loader.sampler.set_epoch`` is not enough. Lightning calls it after making its first iterator, and after reading a
batch ahead if the loader has no length. Its default checkpoint loads no loader state, it saves only rank 0's, and
its epoch number runs ahead after a stop at ``max_steps``. So a loader finds the trainer on the call stack and reads
its counters. All that depends on that loop's internals is in this module, which never imports Lightning.

**To support Lightning in a loader:**

- A `Pipe` needs no code.
- A class that holds a pipe returns ``iter(pipe)`` from ``__iter__``, and forwards ``__len__``, ``state_dict``,
  ``load_state_dict``, ``sampler`` and ``batch_sampler`` to it. Lightning rebuilds a subclass of torch's
  ``DataLoader`` from its attributes, for several ranks and for ``predict``, and leaves any other class alone.
- Any other loader calls `start_of_pass` in its ``__iter__``.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from gbpipes.core.errors import gb_warning

_PACKAGES = ("lightning.", "lightning_fabric.", "pytorch_lightning.")
_TRAINING_LOOPS = (".loops.fit_loop", ".loops.training_epoch_loop")


class Saved(NamedTuple):
    """The state that was loaded into a loader."""

    epoch: int
    has_place: bool


class Start(NamedTuple):
    """Where a pass that the trainer has asked for begins."""

    epoch: int
    trained: int | None
    """The number of this epoch's batches that were trained on before the checkpoint. ``None`` stands for all."""
    reads_ahead: Callable[[], bool]
    """Whether the trainer holds one batch back. It knows from the first ``next`` on."""

    def rest(self, batches: Iterator[Any], loader: Any) -> Iterator[Any]:
        """The batches of a whole epoch of ``loader`` that are still to be trained on. The others are read again."""
        if self.trained is None:
            return iter(())
        if not self.trained:
            return batches
        try:  # beside a longer loader, this one may have started again
            return itertools.islice(batches, (self.trained - 1) % max(len(loader), 1) + 1, None)
        except TypeError:
            return itertools.islice(batches, self.trained, None)


@dataclasses.dataclass
class _Run:
    """A loader's latest pass for a trainer."""

    fetcher: weakref.ref[Any]
    """Lightning's reader of the loaders. There is a new one whenever it sets them up."""
    epoch: int
    trainer_epoch: int


_runs: weakref.WeakKeyDictionary[Any, dict[int, _Run]] = weakref.WeakKeyDictionary()


def start_of_pass(loader: Any, share: Callable[[], Any], remedy: str, saved: Saved | None = None) -> Start | None:
    """Where the pass over ``loader`` that is being opened must begin, or ``None`` if it is not for a training loop.

    Args:
        share: Describes the items that this rank gets. If two ranks' are equal, there is a warning with ``remedy``.
        saved: The state that the loader has loaded and not yet taken up.
    """
    trainer, fetcher = _callers()
    if trainer is None or fetcher is None:
        return None
    epochs, batches = trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_loop.batch_progress
    runs = _runs.setdefault(trainer, {})
    run, trained = runs.get(id(loader)), None
    if run is None or run.fetcher() is not fetcher:
        _warn_of_equal_shares(trainer, share, remedy)
        epoch, trained = _resumed_at(trainer.fit_loop, saved)
    else:  # a pass in mid-epoch is that of a short loader, which starts again beside a longer one
        epoch, trained = run.epoch + (batches.current.ready == 0 and epochs.processed != run.trainer_epoch), 0
    run = runs[id(loader)] = _Run(weakref.ref(fetcher), epoch, epochs.processed)

    def reads_ahead() -> bool:
        reader: Any = run.fetcher()
        return bool(getattr(reader, "prefetch_batches", 0)) and reader.length is None

    return Start(epoch, trained, reads_ahead)


def is_lightning() -> bool:
    """Whether the nearest caller outside gbpipes is Lightning."""
    frame = inspect.currentframe()
    while frame is not None and _module(frame).startswith("gbpipes."):
        frame = frame.f_back
    return frame is not None and _module(frame).startswith(_PACKAGES)


def is_followed(loader: Any) -> bool:
    """Whether the caller is a training loop for which `start_of_pass` chooses the epochs of ``loader``."""
    trainer = _callers()[0]
    return trainer is not None and id(loader) in _runs.get(trainer, ())


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _callers() -> tuple[Any, Any]:
    """The trainer and its fetcher, if only Lightning's code and ours lies between its training loop and this call."""
    frame = inspect.currentframe()
    fetcher = None
    while frame is not None and (module := _module(frame)).startswith(("gbpipes.", *_PACKAGES)):
        if module.endswith(".loops.fetchers") and fetcher is None:
            fetcher = frame.f_locals.get("self")
            fetcher = getattr(fetcher, "data_fetcher", fetcher)  # a training_step that takes the iterator
        elif module.endswith(_TRAINING_LOOPS):
            return frame.f_locals["self"].trainer, fetcher
        elif ".loops." in module and not module.endswith(".loops.fetchers"):
            break
        frame = frame.f_back
    return None, None


def _resumed_at(loop: Any, saved: Saved | None) -> tuple[int, int | None]:
    """The epoch and `Start.trained` of the first pass after the loaders are set up."""
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    if not (loop.restarting and batches.current.processed):
        return epochs.processed, 0
    at_step_end = batches.total.completed < batches.total.processed
    if saved is not None:
        epoch = saved.epoch
    else:  # ``processed`` is one more once the epoch is over, and ``started`` one less after some resumed runs
        epoch = epochs.processed if at_step_end and not loop.restarted_mid_epoch else epochs.started - 1
    if not batches.is_last_batch:
        return epoch, batches.current.processed
    if saved is not None and not saved.has_place:  # the state is that of the next epoch's start
        epoch -= 1
    # After a checkpoint at the end of the last step it begins the next epoch. After a later one it ends this epoch.
    return (epoch + 1, 0) if at_step_end else (epoch, None)


def _warn_of_equal_shares(trainer: Any, share: Callable[[], Any], remedy: str) -> None:
    if trainer.world_size == 1 or not dist.is_initialized():
        return
    shares: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shares, repr(share()))
    if len(set(shares)) < len(shares):
        gb_warning(
            f"The trainer has {len(shares)} ranks, but this loader does not deal its items out to them, so several "
            f"ranks train on the same items. {remedy}"
        )
