"""Notes and warnings about what a file reader guessed or left out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from gbpipes.core.errors import gb_warning


class Notes:
    """Collects the result's ``notes``. Those from `doubt` are warnings too, once each and only if reading succeeds."""

    def __init__(self) -> None:
        self._doubtful: dict[str, bool] = {}

    def fact(self, text: str) -> None:
        """Record something that is no cause for concern."""
        self._doubtful.setdefault(text, False)

    def doubt(self, text: str) -> None:
        """Record a guess that could be wrong, or a loss."""
        self._doubtful[text] = True

    def extend(self, other: Notes) -> None:
        """Record everything that ``other`` has."""
        for text, doubtful in other:
            (self.doubt if doubtful else self.fact)(text)

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        return iter(self._doubtful.items())

    def finish(self) -> list[str]:
        """Issue the warnings, and return every note."""
        for text, doubtful in self._doubtful.items():
            if doubtful:
                gb_warning(text)
        return list(self._doubtful)


def listed(values: Sequence[Any], most: int = 5) -> str:
    """The first few values, for a message."""
    return ", ".join(map(repr, values[:most])) + (", ..." if len(values) > most else "")


def counted(count: int, noun: str) -> str:
    """Such as ``1 row`` or ``2,000 rows``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
