"""`only`, by which a fast path lists the options that it supports."""

from __future__ import annotations

import dataclasses
from typing import Any


def only(options: Any, *allowed: str) -> bool:
    """Whether every field of a dataclass has its default, but for the ``allowed`` ones.

    A fast path lists what it supports, so setting an option that is added later turns it off.
    """
    return all(
        field.name in allowed or getattr(options, field.name) == field.default for field in dataclasses.fields(options)
    )
