"""Data frames, Arrow tables and files as named columns, which are converted or read when they are asked for."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from gbpipes.core.errors import BadTypeError, BadValueError, as_path, describe
from gbpipes.datasets.notes import Notes, listed
from gbpipes.datasets.readers.cells import Cells
from gbpipes.datasets.readers.options import take_text_options
from gbpipes.datasets.readers.tables import TextTable, format_of
from gbpipes.datasets.relational.column import Column
from gbpipes.storage.folder import BadFileError


class Source(NamedTuple):
    """An open table."""

    names: list[str]
    read: Callable[[list[str]], tuple[int, Iterator[Column]]]
    """Takes the names of columns, and returns the number of rows and those columns in order."""


def is_file(table: Any) -> bool:
    """Whether a table is given as a path, alone or in a dict with options."""
    return isinstance(table.get("path") if isinstance(table, Mapping) else table, (str, os.PathLike))


def open_table(name: str, table: Any, text_options: Mapping[str, Any], wanted: Collection[str], notes: Notes) -> Source:
    """Find a table's columns. The names in ``wanted`` help to find the header of a text file."""
    library = {kind.__module__.partition(".")[0] for kind in type(table).__mro__}
    is_column = isinstance(table, pa.ChunkedArray) or hasattr(table, "dtype")
    if is_file(table):
        source = _file(name, table, text_options, wanted, notes)
    elif "pandas" in library and hasattr(table, "columns"):
        source = _pandas(name, table)
    elif "polars" in library and hasattr(table, "collect_schema"):
        frame = table.collect() if hasattr(table, "collect") else table
        source = _in_memory(name, len(frame), frame.columns, lambda column: frame[column].to_arrow())
    elif isinstance(table, Mapping):
        source = _arrays(name, table)
    elif isinstance(table, pa.RecordBatch) or (hasattr(table, "__arrow_c_stream__") and not is_column):
        arrow = table if isinstance(table, (pa.Table, pa.RecordBatch)) else pa.table(table)
        source = _arrow(name, arrow.num_rows, arrow.schema, arrow.column)
    else:
        raise BadTypeError(
            f"The table {name!r} must be a pandas, Polars or Arrow table, a dict of columns, or the path of a CSV or "
            f"Parquet file, but is {describe(table)}."
        )
    if repeated := [column for column, count in collections.Counter(source.names).items() if count > 1]:
        raise BadValueError(f"The table {name!r} has several columns named {listed(repeated)}. Rename all but one.")
    return source


def _in_memory(table: str, count: int, names: list[str], values_of: Callable[[str], Any]) -> Source:
    def column(name: str) -> Column:
        try:
            values = values_of(name)
            if not isinstance(values, (pa.Array, pa.ChunkedArray)):
                values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise BadTypeError(
                f"The column '{table}.{name}' must hold values of one kind ({error}). Convert it, as with "
                f".astype(str), or leave it out with kinds={{'{table}.{name}': 'skip'}}."
            ) from None
        return Column.of(table, name, values)

    return Source(list(names), lambda chosen: (count, map(column, chosen)))


def _pandas(table: str, frame: Any) -> Source:
    """A named index counts as a column."""
    levels = {str(name): name for name in frame.index.names if name is not None and name not in frame.columns}
    names = [str(name) for name in frame.columns]

    def values_of(name: str) -> Any:
        return frame.index.get_level_values(levels[name]) if name in levels else frame.iloc[:, names.index(name)]

    return _in_memory(table, len(frame), [*levels, *names], values_of)


def _arrays(table: str, columns: Mapping[Any, Any]) -> Source:
    arrays = {}
    for name, values in columns.items():
        if (
            isinstance(values, (str, bytes, Mapping))
            or not hasattr(values, "__len__")
            or not getattr(values, "ndim", 1)
        ):
            raise BadTypeError(f"The column '{table}.{name}' must be a list or an array, but is {describe(values)}.")
        arrays[str(name)] = values.detach().cpu().numpy() if hasattr(values, "detach") else values
    lengths = {name: len(values) for name, values in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise BadValueError(f"The columns of {table!r} must be equally long, but have the lengths {lengths}.")

    def values_of(name: str) -> Any:
        values = arrays[name]
        if isinstance(values, np.ndarray) and values.ndim == 2:
            return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), values.shape[1])
        if isinstance(values, np.ndarray) and values.dtype.kind == "M":  # Arrow has no months, hours or minutes
            return values.astype(np.promote_types(values.dtype, "datetime64[s]"), copy=False)
        return values

    return _in_memory(table, max(lengths.values(), default=0), list(arrays), values_of)


def _arrow(table: str, count: int, schema: Any, values_of: Callable[[str], Any]) -> Source:
    """A table that came from pandas has its named index as a column, also where that is only described as a range."""
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    ranges = {
        str(level["name"]): (level["start"], level["stop"], level["step"])
        for level in index
        if isinstance(level, dict) and level["name"] is not None and str(level["name"]) not in schema.names
    }
    ranges = {name: bounds for name, bounds in ranges.items() if len(range(*bounds)) == count}  # or rows were dropped
    names = [*ranges, *(name for name in schema.names if not name.startswith("__index_level_"))]
    return _in_memory(table, count, names, lambda name: np.arange(*ranges[name]) if name in ranges else values_of(name))


def _file(table: str, entry: Any, shared: Mapping[str, Any], wanted: Collection[str], notes: Notes) -> Source:
    own = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
    path, names = as_path(f"The table {table!r}", own["path"]), own.get("names")
    options, kind = take_text_options({**shared, **own}, ("path", "names")), format_of(path)
    if kind == "parquet":
        options.doubt_unused(path, kind, notes)
        if names is not None:
            raise BadValueError(f"names is for text files, but {path} is a Parquet file. Leave names out.")
        return _parquet(table, path)
    if kind != "text":
        raise BadFileError(f"The table {table!r} must be delimited text or Parquet, but {path} is {kind}. Convert it.")
    if names is not None and not (isinstance(names, (list, tuple)) and all(isinstance(n, str) for n in names)):
        raise BadTypeError(f"names must be a list with a string for each column of {path}, but is {describe(names)}.")
    if options.header is None:
        options.header = names is None
    text = TextTable(path, options, wanted if names is None else (), notes)
    if names is not None:
        if len(names) != text.width:
            raise BadValueError(f"names has {len(names)} entries, but {path} has {text.width} columns.")
        text.names = list(names)
    named = [column for column in text.columns if text.name(column)]
    if not named:
        raise BadFileError(f"{path} has no header. Give the table as {{'path': ..., 'names': [...]}}.")
    if unnamed := [column for column in text.columns if column not in named]:
        tell = notes.fact if unnamed == [0] else notes.doubt  # the first is the index that pandas or R wrote
        tell(f"Not read from {path}, having no name: column {listed(unnamed)}, counting from 0.")
    positions = {text.name(column): column for column in named}

    def read(chosen: list[str]) -> tuple[int, Iterator[Column]]:
        places = [positions[name] for name in chosen] or named[:1]
        parts: list[list[Cells]] = [[] for _ in places]
        for chunk in text.chunks(places, list, lambda _: None):
            for own_parts, cells in zip(parts, chunk):
                own_parts += [cells] if len(cells) else []

        def column(name: str) -> Column:  # lets go of the text, so that it is freed once it has been converted
            chunks = parts.pop(0) or [Cells(pa.array([], pa.string()), repr(name), f"{path}, line", ())]
            return Column(f"{table}.{name}", chunks, text.number_reader(), options.day_first)

        return sum(map(len, parts[0])), map(column, chosen)

    return Source([text.name(column) for column in named], read)


def _parquet(table: str, path: Path) -> Source:
    @contextlib.contextmanager
    def opened() -> Iterator[Any]:
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                yield file
        except pa.ArrowInvalid as error:
            raise BadFileError(f"{path} is packed, cut short or damaged ({error}). Unpack or copy it again.") from None

    def values_of(name: str) -> Any:
        with opened() as file:
            return file.read([name]).column(name)

    with opened() as file:
        return _arrow(table, file.metadata.num_rows, file.schema_arrow, values_of)
