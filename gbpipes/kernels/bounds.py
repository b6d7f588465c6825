"""How the GPU kernels report sizes and errors to the host, which waits for the GPU each time that it reads one.

A *fault*, which is a bad ID or too little room, lowers one number on the GPU, the *fault word*. The results are then
meaningless but safe to compute with. There are three ways to run:

- Ordinarily a launcher reads its own fault word, and raises. It also reads its result's size.
- Within `checked_late` all share one word, which is read together with the sizes.
- Under *fixed bounds*, while `current_bounds` is set, nothing is read. Each result has a size that follows from its
  arguments' sizes, with the real entries first and `PAD_ID` in the rest. `PAD_ID` has no edges and no row.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from gbpipes.core.errors import BadValueError
from gbpipes.core.sample import Counts
from gbpipes.core.types import Tensors

_T = TypeVar("_T")

PAD_ID = -1
NO_FAULT = NO_LIMIT = 2**63 - 1
MOST_FANOUT = 4096
"""A GPU thread block holds all of one column's uniform draws."""


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The sizes of one batch's outputs."""

    edges: int
    """The most edges of one hop into one node type."""
    rows: int
    """The most rows of one node type."""
    fault: torch.Tensor
    """(1,) int64: `NO_FAULT` until something goes wrong."""
    _lengths: dict[int, tuple[torch.Tensor, torch.Tensor]] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """A context in which kernels run under these bounds."""
        token = current_bounds.set(self)
        try:
            yield
        finally:
            current_bounds.reset(token)

    def note_length(self, made: torch.Tensor, length: torch.Tensor) -> None:
        """Keep the (1,) int64 number of real entries of compacted rows, or of the edges of an ``indptr``."""
        self._lengths[id(made)] = made, length

    def real_rows(self, ids: torch.Tensor) -> torch.Tensor | int:
        """How many of a layer's rows or columns are real. Those that were never compacted all are."""
        return self._lengths[id(ids)][1] if id(ids) in self._lengths else len(ids)

    def real_edges(self, indptr: torch.Tensor) -> torch.Tensor:
        """How many of a layer's edges are real, as a (1,) int64 tensor."""
        return self._lengths[id(indptr)][1] if id(indptr) in self._lengths else indptr[-1:].long()

    def read(self, rows: Tensors, indptrs: Tensors) -> tuple[Counts, Counts]:
        """`real_rows` and `real_edges` by type on the host, by one `read_sizes`."""
        counts = [*map(self.real_rows, rows.values()), *map(self.real_edges, indptrs.values())]
        read = iter(read_sizes(*(count for count in counts if not isinstance(count, int))))
        known = [count if isinstance(count, int) else next(read) for count in counts]
        return dict(zip(rows, known)), dict(zip(indptrs, known[len(rows) :]))


@dataclasses.dataclass
class LateCheck:
    """The fault word of one call of `checked_late`."""

    word: torch.Tensor
    unread: bool = False
    """Whether a kernel may have lowered it since it was last read."""


class _Fault(Exception):
    """The word of a `LateCheck` was found lowered."""


current_bounds: contextvars.ContextVar[Bounds | None] = contextvars.ContextVar("bounds", default=None)
current_check: contextvars.ContextVar[LateCheck | None] = contextvars.ContextVar("check", default=None)


def checked_late(work: Callable[[], _T], device: torch.device) -> _T:
    """``work()``, whose kernels share a fault word. After a fault it runs again without, so that a launcher raises.

    It must have no side effect, and must not index with torch by an ID that a kernel is still to check.
    """
    token = current_check.set(LateCheck(fault_word(device)))
    try:
        result = work()
        read_sizes()
        return result
    except _Fault:
        pass
    finally:
        current_check.reset(token)
    return work()


def fault_word(device: torch.device) -> torch.Tensor:
    """A (1,) int64 tensor, which a kernel lowers to the first index at which it met bad input."""
    if (bounds := current_bounds.get()) is not None:
        return bounds.fault
    if (check := current_check.get()) is not None:
        return check.word
    return torch.full((1,), NO_FAULT, dtype=torch.int64, device=device)


def first_fault(word: torch.Tensor) -> int | None:
    """The index in a `fault_word`, or ``None`` if there is none or it is not to be read yet."""
    if (check := current_check.get()) is not None:
        check.unread = True
    if check is not None or current_bounds.get() is not None:
        return None
    place = int(word)
    return None if place == NO_FAULT else place


def first_true(bad: torch.Tensor) -> int | None:
    """`first_fault` for a mask that torch has computed."""
    if first_fault(fault_word(bad.device).masked_fill_(bad.any(), 0)) is None:
        return None
    return int(bad.nonzero()[0])


def read_sizes(*sizes: torch.Tensor) -> list[int]:
    """The values of (1,) int64 tensors, in one transfer. Within `checked_late` it does not return after a fault."""
    check = current_check.get()
    if check is None or not check.unread:
        return (sizes[0] if len(sizes) == 1 else torch.cat(sizes)).tolist() if sizes else []
    fault, *values = torch.cat([check.word, *sizes]).tolist()
    if fault != NO_FAULT:
        raise _Fault
    check.unread = False
    return values


def shortened(tensor: torch.Tensor, length: int) -> torch.Tensor:
    """The first ``length`` rows, which are copied if they would hold on to more than twice their memory."""
    return tensor[:length] if 2 * length >= len(tensor) else tensor[:length].clone()


def check_fanout(fanout: int) -> None:
    """Refuse a fanout for which there is no GPU kernel."""
    if fanout > MOST_FANOUT:
        raise BadValueError(
            f"On a GPU this sampler draws at most {MOST_FANOUT:,} edges a node, but a fanout is {fanout:,}. "
            "Use -1 to take all edges, or sample on the CPU by putting copy_to last."
        )
