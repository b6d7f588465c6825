"""Progress bars for long work."""

from __future__ import annotations

from collections.abc import Callable


class Progress:
    """A bar on standard error, if ``show``, which appears only once the work has taken a moment."""

    def __init__(self, title: str, total: int, unit: str, show: bool) -> None:
        self._bar = None
        self._allotted = 0
        if show:
            from tqdm import tqdm

            self._bar = tqdm(desc=title, total=total, unit=unit, unit_scale=True, delay=0.5, mininterval=0.5)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def add(self, amount: int) -> None:
        """Count work as done."""
        if self._bar is not None:
            self._bar.update(amount)

    def part(self, size: int) -> Callable[[float], None]:
        """A function to call with the share done of the next ``size`` units."""
        start, self._allotted = self._allotted, self._allotted + size
        return lambda share: self.add(start + int(share * size) - (0 if self._bar is None else int(self._bar.n)))
