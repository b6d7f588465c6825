"""Random keys. A *key* is the integer that fixes a random draw.

Kernels keep no random state: each draw is a hash of a key and a counter. In a pipe the key is derived from
the batch's `BatchContext`. Outside one it comes from `seed`, or else from torch's global generator.
"""

from __future__ import annotations

import contextvars
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gbpipes.core.errors import check_int


def derive_key(*parts: int | str) -> int:
    """Hash ``parts`` to a non-negative int64, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


@dataclasses.dataclass(slots=True)
class BatchContext:
    """The seed, epoch and position of one batch, which travel beside it through a pipe.

    Every random key is derived from these, so results do not depend on threads or restarts.
    """

    seed: int
    epoch: int
    position: int
    """The batch's number in this rank's pass."""
    length: int | None = None
    """The number of batches in this rank's pass, if the source knows."""
    rank: int = 0
    world_size: int = 1
    repeat: int = 0
    """Numbers the batches that a user's ``__iter__`` or a torch datapipe makes out of one."""
    cursor: Any = None
    """JSON data from which the source can resume after this batch."""
    batch_size: int | None = None
    """The most items that the source puts in a batch, if it knows."""
    items: dict[str | None, int] | None = None
    """How many items of each type the source put in this one."""
    calibrating: bool = False
    """Whether the batch is made only to choose fixed sizes, and so counts in no statistic."""
    draws: dict[str, int] = dataclasses.field(default_factory=dict)
    """How many keys of each kind have been handed out."""
    on_delivery: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    """Callbacks that run on the consumer's thread as it gets the batch, so that counts ignore prefetching."""
    padded_features: tuple[Any, ...] = ()
    """The features that were fetched after padding, so that the padder can tell which ``pad_values`` matched none."""
    generator: torch.Generator | None = None
    """What `batch_generator` returns to the stage that is running."""

    def next_ordinal(self, kind: str) -> int:
        """The calling step's number, from 0, among the steps of this kind that the batch has been through."""
        ordinal = self.draws.get(kind, 0)
        self.draws[kind] = ordinal + 1
        return ordinal

    def next_key(self, kind: str) -> int:
        """The key for the next step of this kind. Steps of other kinds do not affect it."""
        index = self.position * self.world_size + self.rank
        return derive_key(self.seed, self.epoch, index, self.repeat, kind, self.next_ordinal(kind))


current_context: contextvars.ContextVar[BatchContext | None] = contextvars.ContextVar("context", default=None)
"""Set while a user's callable works on a batch."""

_seeded: tuple[int, Iterator[int]] | None = None


def seed(val: int | None) -> None:
    """Seed the sources built from now on without a ``seed=``, and sampling calls made outside a pipe.

    Until this is called, and after ``seed(None)``, both draw from torch's global generator.
    """
    global _seeded
    _seeded = None if val is None else (check_int("The seed", val), itertools.count())


def fresh_key() -> int:
    """A new key, for a source without a seed or a sampling call that is not a built-in stage's."""
    context = current_context.get()
    if context is not None:
        return context.next_key("call")
    if _seeded is not None:
        return derive_key(_seeded[0], next(_seeded[1]))
    return int(torch.randint(2**62, (), device="cpu"))


def seed_or_fresh(value: int | None) -> int:
    """The seed of a source, given its ``seed=`` argument."""
    return fresh_key() if value is None else check_int("seed", value)


def batch_generator() -> torch.Generator:
    """A CPU generator keyed to the batch and stage at work, for random draws in your own callables.

    A callable that keeps no state and draws only from this gives the same results with any number of
    threads, and after resuming. Calls from one stage on one batch return the same generator.
    """
    context = current_context.get()
    if context is None:
        raise RuntimeError(
            "batch_generator() works only inside a callable that a pipe runs on a batch, such as the function "
            "given to transform or map. Elsewhere, make a torch.Generator of your own."
        )
    if context.generator is None:
        context.generator = torch.Generator().manual_seed(context.next_key("user"))
    return context.generator
