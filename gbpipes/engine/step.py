"""What the engine runs: a list of steps, which starts with a `Read` and may be cut by `Boundary` steps."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gbpipes.collective.group import Group
from gbpipes.core.keys import BatchContext
from gbpipes.kernels.rules import UVA_THREADS

BatchStream = Iterator[tuple[BatchContext, Any]]
"""Batches, each with its context."""

DROP: Any = object()
"""What a step returns to take a batch out of the stream."""


class Placement(enum.Enum):
    """On which threads a step may run."""

    ANYWHERE = enum.auto()
    """On several batches at once."""
    IN_ORDER = enum.auto()
    """On any thread, but in batch order and never beside another such step."""
    ON_CALLER = enum.auto()
    """On the consumer's thread, and only for a batch that it has asked for. So do the steps after it."""


@dataclasses.dataclass
class BatchTimes:
    """How long a loader's recent batches took, kept from pass to pass."""

    cheap: bool = False
    """Whether the calling thread is faster alone."""
    seconds: list[float] = dataclasses.field(default_factory=list)
    """The time of each batch since ``cheap`` was last decided."""
    alone: float = 0.0
    """The seconds from batch to batch when the calling thread last made them."""
    stalled: float = 0.0
    """The same for threads, if they gained little. It fades, so that they get another try."""


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """What the consumer asks of one pass, which is one loop over a pipe."""

    workers: int = 0
    times: BatchTimes | None = None
    """If given, leave the threads idle while batches are cheap."""
    cursor: Any = None
    """Resume after the batch whose context had this cursor."""
    calibrating: bool = False
    """Yield a sample of full batches that depends only on data and seed, and use up no epoch."""
    sample_size: int | None = None
    """About how many batches that is, if not the source's usual number."""
    shard: tuple[int, int] | None = None
    """``(k, n)`` in the k-th of n processes of torch's loader, which yields the batches at k, k + n, and so on."""
    buffered: bool = False
    """Batches wait in a later step, so leave their ``on_delivery`` to whoever hands them over."""
    needs_edge_ids: bool = False
    """A later step, on the other side of a user's ``__iter__`` or a torch datapipe, reads edge IDs."""
    max_uva_threads: int | None = UVA_THREADS
    """The most GPU threads that read features from pinned memory, or ``None`` for any number."""


class Step:
    """One operation on a batch, for one pass. It knows nothing of the steps around it.

    A subclass is a frozen dataclass of its options, and overrides ``__call__`` and whichever defaults do not hold.
    """

    def __call__(self, value: Any, context: BatchContext) -> Any:
        """The result for one batch, or `DROP`. It leaves ``value`` as it was."""
        raise NotImplementedError

    def __str__(self) -> str:
        """A line of the printed plan."""
        return type(self).__name__

    @property
    def takes(self) -> type:
        """The form of batch that it works on: `Sample`, or ``object`` for whatever users see."""
        return object

    @property
    def gives(self) -> type:
        """The form of its results."""
        return self.takes

    @property
    def runs_user_code(self) -> bool:
        """Whether it calls code that is not the library's, which may keep batches, have side effects and be random."""
        return False

    @property
    def placement(self) -> Placement:
        """Where it may run."""
        return Placement.IN_ORDER if self.runs_user_code else Placement.ANYWHERE

    @property
    def groups(self) -> Sequence[Group]:
        """The groups on which it makes collective calls, in order of first use (`gbpipes.engine.lockstep`)."""
        return ()

    @property
    def is_conversion(self) -> bool:
        """Whether it only changes the form of a batch, which is not worth a thread."""
        return False

    @property
    def reads_edge_ids(self) -> bool:
        """Whether it needs layers to have edge IDs."""
        return False

    def with_edge_ids(self) -> Step:
        """This step, for a pass in which a later one `reads_edge_ids`."""
        return self

    def runs_under_bounds(self, device: torch.device) -> bool:
        """Whether it can run on this GPU without reporting to the host (`gbpipes.kernels.bounds`)."""
        return False

    def tensors_read(self) -> list[torch.Tensor]:
        """The tensors that it reads besides the batch, such as the graph's. A side stream waits for writes to them."""
        return []


@dataclasses.dataclass(frozen=True)
class Read(Step):
    """The first step of every list: a source of batches, which the consumer's thread reads."""

    name: str
    open: Callable[[RunOptions], BatchStream]
    """Starts a pass. It takes the epoch at once, and reads nothing until a batch is asked for."""
    gives: type = object
    runs_user_code: bool = False
    placement: Placement = Placement.ANYWHERE
    """`Placement.ON_CALLER` if it must not be read ahead."""
    needs_edge_ids: bool = False
    batch_size: int | None = None
    """The most seeds of a batch, if they are tensors that it reads without any of the user's code."""

    def __str__(self) -> str:
        return self.name

    def with_edge_ids(self) -> Step:
        return dataclasses.replace(self, needs_edge_ids=True)


Upstream = Callable[[RunOptions], BatchStream]
"""Starts a pass over the steps before a boundary."""


@dataclasses.dataclass(frozen=True)
class Boundary(Step):
    """A step that works on the whole stream: it buffers or regroups batches, or gives the steps before it threads."""

    name: str
    open: Callable[[Upstream, RunOptions], BatchStream]
    placement: Placement = Placement.ANYWHERE
    """`Placement.ON_CALLER` if it must not be read ahead."""
    regroups: bool = False
    """Whether it makes new batches out of those that it reads. It then reads all, and the engine shards its output."""
    chooses_threads: bool = False
    """Whether it is a loader that may use threads, and whose user left their number to the library."""

    def __str__(self) -> str:
        return self.name
