"""The functional forms: a method on every pipe for each stage. The stages' classes document the arguments.

Each method imports its stage when called, because every stage's module imports the base pipe, and so these.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any


class Forms:
    """A group of functional forms, for `Pipe` to inherit."""

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Any]: ...
