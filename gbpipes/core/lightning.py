"""Showing a record's attributes to PyTorch Lightning, which looks only into collections and dataclasses.

It walks a dataclass's fields to change a batch's precision, and again to guess the batch size for ``self.log``. A
record's attributes vary, and few have a row for each item, so no fixed list of fields serves. To all other code a
record stays what it is, since code that finds a dataclass may call its constructor.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from typing import Any, TypeVar

import torch

_C = TypeVar("_C", bound=type)
_ITEM_ROWS = "_item_rows"


def visible_to_lightning(cls: _C) -> _C:
    """A class decorator, to go above any ``dataclass``. A batch's ``batch_size`` becomes that of ``self.log``."""
    cls.__dataclass_fields__ = _Fields(vars(cls).get("__dataclass_fields__"))  # type: ignore[attr-defined]
    setattr(cls, _ITEM_ROWS, property(lambda batch: torch.empty(getattr(batch, "batch_size", 1), 0, device="cpu")))
    return cls


class _Fields:
    """The ``__dataclass_fields__`` of a record, which depend on who has called into `dataclasses`."""

    def __init__(self, declared: dict[str, Any] | None) -> None:
        self._declared = declared

    def __get__(self, record: Any, cls: type) -> dict[str, Any]:
        here: Any = inspect.currentframe()
        caller, here = here.f_back.f_back, None  # a frame that holds itself would keep the record alive
        module = (caller and caller.f_globals.get("__name__")) or ""
        if module in ("lightning.pytorch.utilities.data", "pytorch_lightning.utilities.data"):
            return _fields((_ITEM_ROWS,))
        if module == "lightning_utilities.core.apply_func":
            return _fields(tuple(name for name in getattr(record, "__dict__", ()) if not name.startswith("_")))
        if self._declared is None:
            raise AttributeError(f"{cls.__name__} is no dataclass.")
        return self._declared


@functools.lru_cache(maxsize=256)
def _fields(names: tuple[str, ...]) -> dict[str, Any]:
    # An attribute's name need not be an identifier, which `make_dataclass` demands.
    fields = dataclasses.fields(dataclasses.make_dataclass("Fields", [f"field{i}" for i in range(len(names))]))
    for field, name in zip(fields, names):
        field.name = name
    return dict(zip(names, fields))
