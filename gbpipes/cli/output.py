"""Writing users' text to a terminal or as JSON without changing its meaning, and checking where files will go."""

from __future__ import annotations

import json
import math
import os
import re
from pathlib import Path
from typing import Any

from gbpipes.core.errors import as_path

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with escapes such as ``\\n`` for the characters that a terminal would obey."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


class _Printable(str):
    """A string made `printable`, whose ``repr`` is still that of the original."""

    original: str

    def __repr__(self) -> str:
        return repr(self.original)


def for_terminal(report: Any) -> Any:
    """A report with all its strings `printable`."""
    return _mapped(report, _printable_leaf)


def as_json(report: Any) -> str:
    """A report as strict JSON, with null for NaN and infinities."""
    return json.dumps(_mapped(report, lambda x: None if isinstance(x, float) and not math.isfinite(x) else x), indent=2)


def _printable_leaf(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = _Printable(printable(value))
    text.original = value
    return text


def _mapped(value: Any, function: Any) -> Any:
    if isinstance(value, dict):
        return {function(key): _mapped(item, function) for key, item in value.items()}
    return [_mapped(item, function) for item in value] if isinstance(value, (list, tuple)) else function(value)


def check_output(flag: str, name: str, *, is_folder: bool = False) -> Path:
    """The path for an option's result, once it is known that it can be written. A folder's parents need not exist."""
    path = as_path(flag, name)
    if not is_folder and (path.is_dir() or name.endswith(("/", os.sep))):
        raise IsADirectoryError(f"{flag} must name a file, but {name} is a folder.")
    home = next(place for place in (path, *path.absolute().parents) if place.exists()) if is_folder else path.parent
    if not home.is_dir():
        problem = f"{home} is a file, not a folder" if home.exists() else f"there is no folder {home}"
        raise NotADirectoryError(f"{flag} cannot be {path}: {problem}. Choose another place.")
    if not os.access(path if path.exists() else home, os.W_OK):
        raise PermissionError(f"{flag} cannot be {path}, as you may not write there. Choose another place.")
    return path
