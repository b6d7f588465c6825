"""Progress bars for long work."""

from __future__ import annotations

from typing import Any

DELAY = 1.0
"""Seconds before a bar appears, so that quick work prints nothing."""


def progress_bar(label: str, total: int | None, unit: str, initial: int = 0) -> Any:
    """A tqdm bar on standard error."""
    from tqdm import tqdm

    return tqdm(desc=label, total=total, initial=initial, unit=unit, unit_scale=True, delay=DELAY)
