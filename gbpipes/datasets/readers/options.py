"""The options for parsing text, such as its delimiter and encoding."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gbpipes.core.errors import BadTypeError, BadValueError, check_choice, check_flag, check_int, describe
from gbpipes.datasets.notes import Notes

_ABOUT_LINES = ("delimiter", "header", "skip_rows", "comment")


@dataclasses.dataclass
class TextOptions:
    """How to read text. What is ``None`` is worked out from the file."""

    delimiter: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    comment: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        self.skip_rows = check_int("skip_rows", self.skip_rows, 0)
        for name in ("header", "day_first"):
            if getattr(self, name) is not None and not isinstance(getattr(self, name), bool):
                check_flag(name, str(getattr(self, name)))  # pandas' header=0 would mean the opposite here
        for name in ("delimiter", "comment", "encoding"):
            if not isinstance(getattr(self, name), str | None):
                raise BadTypeError(f"{name} must be a string, but is {describe(getattr(self, name))}.")
        if self.delimiter is not None and (not self.delimiter or set(self.delimiter) & set('"\r\n\0')):
            raise BadValueError(f"delimiter must be such as ',', '\\t', '::' or ' ', but is {self.delimiter!r}.")
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))

    def doubt_unused(self, path: Path, kind: str, notes: Notes) -> None:
        """Warn of options that mean nothing to a file of this `format_of`. They may be meant for other files."""
        is_text = kind in ("json", "matrix market", "GML", "Pajek")
        unused = () if kind == "text" else _ABOUT_LINES if is_text else (*_ABOUT_LINES, "encoding")
        if given := [name for name in unused if getattr(self, name) != getattr(TextOptions, name)]:
            notes.doubt(f"{path} is not delimited text, so it was read without {' and '.join(given)}.")


def take_text_options(options: Mapping[str, Any], others: tuple[str, ...]) -> TextOptions:
    """The text options among ``options``, whose other keys must be in ``others``."""
    known = [field.name for field in dataclasses.fields(TextOptions)]
    for name in options:
        if name not in (*known, *others):
            raise BadTypeError(f"There is no option {name!r}. A file takes {', '.join([*others, *known])}.")
    return TextOptions(**{name: options[name] for name in known if name in options})


def as_list(value: Any) -> list[Any]:
    """An option that takes none, one or several, as a list."""
    return [] if value is None else list(value) if isinstance(value, (list, tuple, range)) else [value]
