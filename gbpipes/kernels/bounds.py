"""Fixed bounds, under which the GPU kernels never report back to the host.

Ordinarily a launcher reads its result's size and any error from the GPU. While `current_bounds` is set it does
neither. Each result then has a size that follows from its arguments' sizes, with the real entries first and
`PAD_ID` in the rest. `PAD_ID` has no edges and no row. A *fault*, which is a bad ID or too little room, lowers one
number on the GPU, the *fault word*. The results are then meaningless but safe to compute with.
"""

from __future__ import annotations

import contextvars
from typing import NamedTuple

import torch

from gbpipes.core.errors import BadValueError

PAD_ID = -1
NO_FAULT = 2**63 - 1
MOST_FANOUT = 4096
"""A GPU thread block holds all of one column's uniform draws."""


class Bounds(NamedTuple):
    """The sizes of one batch's outputs."""

    edges: int
    """The most edges of one hop into one node type."""
    rows: int
    """The most rows of one node type."""
    fault: torch.Tensor
    """(1,) int64: `NO_FAULT` until something goes wrong."""


current_bounds: contextvars.ContextVar[Bounds | None] = contextvars.ContextVar("bounds", default=None)


def fault_word(device: torch.device) -> torch.Tensor:
    """A (1,) int64 tensor, which a kernel lowers to the first index at which it met bad input."""
    bounds = current_bounds.get()
    return torch.full((1,), NO_FAULT, dtype=torch.int64, device=device) if bounds is None else bounds.fault


def first_fault(word: torch.Tensor) -> int | None:
    """The index in a `fault_word`, or ``None``. Under fixed bounds it is not read until the batch is done."""
    if current_bounds.get() is not None:
        return None
    place = int(word)
    return None if place == NO_FAULT else place


def check_fanout(fanout: int) -> None:
    """Refuse a fanout for which there is no GPU kernel."""
    if fanout > MOST_FANOUT:
        raise BadValueError(
            f"On a GPU this sampler draws at most {MOST_FANOUT:,} edges a node, but a fanout is {fanout:,}. "
            "Use -1 to take all edges, or sample on the CPU by putting copy_to last."
        )
