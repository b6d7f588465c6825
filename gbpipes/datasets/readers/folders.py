"""Folders that hold one table in parts, as Spark, Hive, Dask and Arrow write them."""

from __future__ import annotations

import functools
import re
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from gbpipes.datasets.notes import listed
from gbpipes.datasets.readers.cells import Cells
from gbpipes.datasets.readers.streams import Advance, unpacked
from gbpipes.datasets.readers.tables import DerivedTable, Table
from gbpipes.storage.folder import BadFileError

_R = TypeVar("_R")


def parts_of(folder: Path) -> list[tuple[Path, dict[str, str]]]:
    """The files that are not empty, each with the values of the columns in its folders' names, as in ``day=3``."""
    parts = _walk(folder, {})
    if not parts:
        raise BadFileError(f"{folder} is a folder without any part that holds data.")
    return parts


def _walk(folder: Path, constants: dict[str, str]) -> list[tuple[Path, dict[str, str]]]:
    parts = []
    for path in sorted(path for path in folder.iterdir() if not re.match(r"\.|_[^=]*$", path.name)):
        if path.is_dir() and "=" in path.name and not path.is_symlink():
            name, value = map(urllib.parse.unquote, path.name.split("=", 1))
            parts += _walk(path, {**constants, name: "" if value == "__HIVE_DEFAULT_PARTITION__" else value})
        elif path.is_dir() or not (constants or re.search(r"^part|\.parquet$|\.part$|^\d{6}_\d", path.name)):
            raise IsADirectoryError(
                f"{folder} is a folder, and not one of Parquet or part-* files. Name the files in it."
            )
        else:
            with unpacked(path) as (stream, _):
                head = stream.read(64)
            parts += [(path, constants)] if len(head) == 64 or head.strip(b"\xef\xbb\xbf \r\n") else []
    return parts


def with_constants(table: Table, constants: dict[str, str]) -> Table:
    """A part, with the columns that its folders' names give added at the end."""
    fill = {
        name: (table.columns[0], functools.partial(lambda value, rows: pa.repeat(value, len(rows)), value))
        for name, value in constants.items()
        if name not in (table.names or ())
    }
    return DerivedTable(table, table.width, fill) if fill else table


class PartsTable(Table):
    """Tables with the same columns, one after another."""

    def __init__(self, folder: Path, parts: list[Table]) -> None:
        super().__init__(folder, parts[0].names, parts[0].width, parts[0].options)
        self._parts, self.columns, self.comma_is_likely = parts, parts[0].columns, parts[0].comma_is_likely
        self.num_bytes = sum(part.num_bytes for part in parts)
        for part in parts:
            if part.width != self.width or part.names not in (None, self.names):
                raise BadFileError(
                    f"{part.path} has other columns ({listed(part.names or part.columns)}) than {parts[0].path} "
                    f"({listed(self.names or self.columns)}), so they are not parts of one table."
                )

    def chunks(self, columns: Sequence[int], prepare: Callable[[list[Cells]], _R], advance: Advance) -> Iterator[_R]:
        for done, part in enumerate(self._parts, 1):
            yield from part.chunks(columns, prepare, lambda _: None)
            advance(done / len(self._parts))

    def first_cells(self, columns: Sequence[int] | None = None) -> dict[int, Cells]:
        firsts = (part.first_cells(self.columns if columns is None else columns) for part in self._parts)
        return next((first for first in firsts if any(map(len, first.values()))), {})
