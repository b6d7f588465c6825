"""The one place that says how GPU kernels are compiled and launched.

Loops of unknown length are ``while`` loops, since Triton 3.6's interpreter cannot run ``range`` over a tensor
with NumPy 2.4.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

from gbpipes.core.errors import BadValueError, describe
from gbpipes.core.types import unwrapped
from gbpipes.kernels import streams

# The compiler evaluates annotations, and accepts only Triton's own objects in them.
Pointer: TypeAlias = tl.tensor
"""A tensor's address. Where a kernel tests for it, it may be ``None``."""
Tile: TypeAlias = tl.tensor
"""A number or a block of them, or several such as a result."""

BLOCK = 512
"""Entries for each program of a kernel that treats them one by one."""

helper = triton.jit

_launching = threading.Lock()  # Triton has none, so every thread that finds a kernel missing would compile it


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first launch. Numbers are 64-bit, and no value of theirs causes another compilation."""
    numbers = [name for name, annotation in function.__annotations__.items() if annotation == "tl.int64"]
    return triton.jit(function, do_not_specialize=numbers)


def launch(
    function: Any, device: torch.device, size: int, *args: Any, programs: int = 0, BLOCK: int = BLOCK, **constants: Any
) -> None:
    """Run a kernel over ``size`` entries, which it gets as its first argument.

    A program has ``BLOCK`` entries, unless the kernel loops and the number of ``programs`` is given.
    """
    for value in args:
        if isinstance(value, torch.Tensor) and not streams.is_readable(value, device):
            raise BadValueError(
                f"A kernel on {device} cannot read {describe(value)} on {value.device}. Move the graph with all its "
                "attributes, by graph.to(device) or graph.pin_memory_(), after adding the last of them."
            )
    if size:
        args = tuple(unwrapped("A tensor", value) if isinstance(value, torch.Tensor) else value for value in args)
        with streams.using(device):
            run(function, programs or -(-size // BLOCK), size, *args, BLOCK=BLOCK, **constants)


def run(function: Any, programs: int, *args: Any, **constants: Any) -> None:
    """The launch itself."""
    with _launching:
        function[(programs,)](*args, **constants)


def power_of_two(number: int) -> int:
    """The least power of two that is at least ``number``."""
    return 1 << max(number - 1, 0).bit_length()


@helper
def entries(BLOCK: tl.constexpr) -> Tile:
    """The numbers of this program's entries, as int64."""
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@helper
def note_fault(fault: Pointer, place: Tile, bad: Tile) -> None:
    """Lower ``fault`` to the least int64 ``place`` that is ``bad``."""
    tl.atomic_min(fault + tl.zeros_like(place), place, mask=bad, sem="relaxed")
