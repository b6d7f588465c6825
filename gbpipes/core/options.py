"""How a shortcut says which options it can serve."""

from __future__ import annotations

import dataclasses
from typing import Any


def only(options: Any, *allowed: str) -> bool:
    """Whether every field of a dataclass has its default, but for the ``allowed`` ones.

    A shortcut lists what it can do, so an option that is added later turns it off until someone teaches it.
    """
    return all(
        field.name in allowed or getattr(options, field.name) == field.default for field in dataclasses.fields(options)
    )
