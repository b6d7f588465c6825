"""Files of any format as columns, which are read a chunk of rows at a time."""

from __future__ import annotations

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.core.errors import BadTypeError, BadValueError, UnknownNameError, describe
from gbpipes.datasets.columns import NameOrPosition
from gbpipes.datasets.notes import Notes, listed
from gbpipes.datasets.readers import splitting
from gbpipes.datasets.readers.cells import Cells, NumberReader
from gbpipes.datasets.readers.options import TextOptions
from gbpipes.datasets.readers.sniffing import first_lines, sniff
from gbpipes.datasets.readers.streams import Advance, Block, text_blocks, unpacked
from gbpipes.engine.ranks import usable_cores
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.folder import BadFileError

_T = TypeVar("_T")
_R = TypeVar("_R")

CHUNK_CELLS = 1 << 20
_MOST_THREADS = 8
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "is a spreadsheet. Save the table as CSV.",
    b"\x80\x02": "is a pickle, which could run any code. Load it yourself, and pass the arrays to from_edges.",
    b"\x89HDF": "is an HDF5 file. Load it yourself, and pass the arrays to from_edges.",
    b"<?xml": "is XML, but neither GraphML nor GEXF. Export the edges as one of those, or as CSV.",
    b"<!doctype html": "is a web page, not a table. Download the file itself.",
    b"<html": "is a web page, not a table. Download the file itself.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
}
_UNREADABLE |= dict.fromkeys((b"\x80\x03", b"\x80\x04", b"\x80\x05"), _UNREADABLE[b"\x80\x02"])
_SIGNATURES = {
    "matrix market": rb"%+ ?matrixmarket\s",
    "GraphML": rb"(?=<[?!g])(?s:.*)<graphml[\s>]",
    "GEXF": rb"(?=<[?!g])(?s:.*)<gexf[\s>]",
    "GML": rb"((#|creator |version ).*\n\s*)*graph\s*\[\s*[a-z#\]]",
    "Pajek": rb"((%|\*network).*\n\s*)*\*vertices\s+\d",
}
"""How the text of each format starts, in lower case."""


def format_of(path: Path) -> str:
    """``"parquet"``, ``"numpy"``, ``"json"``, ``"text"`` or a key of `_SIGNATURES`, by the file's first bytes."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    if not path.is_file():
        raise BadFileError(f"{path} is a folder or a pipe, not a plain file. Name a file that can be read twice.")
    with open(path, "rb") as file:
        head = file.read(1024)
    if head.startswith(b"PK\x03\x04") and head[30 : 30 + int.from_bytes(head[26:28], "little")].endswith(b".npy"):
        return "numpy"
    with unpacked(path) as (stream, _):
        head = stream.read(1 << 13)
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, text.lower()):
            return kind
    for magic, problem in _UNREADABLE.items():
        if head.startswith(magic) or head.lower().lstrip().startswith(magic):
            raise BadFileError(f"{path} {problem}")
    if head[257:262] == b"ustar":
        raise BadFileError(f"{path} is a tar archive. Unpack it, and name the file to read.")
    if head.startswith(b"PAR1") and b"\0" in head:
        return "parquet"
    if head.startswith(b"\x93NUMPY"):
        return "numpy"
    is_json = b"".join(text.split())[:2] in (b'{"', b"[{", b"[[", b"{}") or ".json" in path.name.lower()[-9:]
    return "json" if is_json else "text"


class Table:
    """The base class of a file seen as columns, whatever its format."""

    unit = "row"
    comma_is_likely = False
    symmetric = False
    """Whether each row stands for an edge in both directions."""

    def __init__(self, path: Path, names: list[str] | None, width: int, options: TextOptions) -> None:
        self.path, self.names, self.options = path, names, options
        self.width = width
        self.columns = list(range(width))
        """The positions that hold anything."""
        self.nodes: list[Cells] = []
        """The nodes that the file lists apart from its edges, once its chunks have been read."""
        self.num_bytes = path.stat().st_size

    def chunks(self, columns: Sequence[int], prepare: Callable[[list[Cells]], _R], advance: Advance) -> Iterator[_R]:
        """``prepare`` of each chunk of these columns, in order. It may run on other threads."""
        raise NotImplementedError

    def first_cells(self, columns: Sequence[int] | None = None) -> dict[int, Cells]:
        """The first rows of these columns, or of all."""
        columns = self.columns if columns is None else columns
        with contextlib.closing(self.chunks(columns, list, lambda _: None)) as chunks:  # type: ignore[type-var]
            return dict(zip(columns, next(chunks, ())))

    def label(self, column: int) -> str:
        """A column as messages name it."""
        return repr(self.names[column]) if self.names and self.names[column] else str(column)

    def labels(self, columns: Sequence[int]) -> str:
        """The first of several columns, as messages name them."""
        return ", ".join(map(self.label, columns[:20])) + ", ..." * (len(columns) > 20)

    def name(self, column: int) -> str:
        """A column's name, which is empty if it has none."""
        return self.names[column] if self.names else ""

    @functools.cached_property
    def _positions(self) -> list[tuple[Callable[[str], str], dict[str, list[int]]]]:
        """The columns by name: exact, in any letter case, and without a type as in Neo4j's ``year:int``."""
        indexes = []
        for fold in (str, str.casefold, lambda name: name.casefold().split(":")[0] or name):
            index: dict[str, list[int]] = {}
            for column, name in enumerate(self.names or ()):
                index.setdefault(fold(name), []).append(column)
            indexes.append((fold, index))
        return indexes

    @functools.cached_property
    def _filled(self) -> set[int]:
        return set(self.columns)

    def find(self, option: str, column: Any, notes: Notes | None = None) -> int:
        """The position of a column given by name, in any letter case, or by position."""
        if isinstance(column, NameOrPosition) and column.text in (self.names or ()):
            named = self.find(option, column.text)
            if not -self.width <= column < self.width or column % self.width not in self._filled:
                return named
            if named != column % self.width and notes is not None:
                notes.doubt(
                    f"{option} is {column.text}, which was taken for a position in {self.path}, although a column has "
                    f"that name. Write name:{column.text} for that column, or position:{column.text} to confirm."
                )
        if isinstance(column, str):
            for fold, index in self._positions[: 2 if ":" in column else 3]:
                found = index.get(fold(column.strip()), [])
                if len(found) > 1:
                    raise BadFileError(f"{self.path} has {len(found)} columns named {column!r}. Give its position.")
                if found:
                    return found[0]
            has = f"Its columns are {listed(self.names, 20)}" if self.names else "It has no header, so give a position"
            raise UnknownNameError(f"{option} is {column!r}, but {self.path} has no such column. {has}.")
        if isinstance(column, bool) or not isinstance(column, (int, np.integer)):
            raise BadTypeError(f"{option} must be a column's name or position, but is {describe(column)}.")
        position = int(column)
        if not -self.width <= position < self.width or position % self.width not in self._filled:
            raise BadValueError(
                f"{option} is {position}, but {self.path} has values in the columns {listed(self.columns, 20)}, "
                "counting from 0."
            )
        return position % self.width

    def find_all(self, option: str, columns: Iterable[Any], notes: Notes | None = None) -> list[int]:
        """The positions of several columns. A name at the end of a short header stands for all that it covers."""
        spread = re.fullmatch(r"(.+)\[\d+\]", self.name(self.width - 1))
        covered = [c for c in self.columns if self.name(c).startswith(f"{spread[1]}[")] if spread else []
        found = (covered if spread and c == spread[1] else [self.find(option, c, notes)] for c in columns)
        return [column for some in found for column in some]

    def number_reader(self) -> NumberReader:
        """A new parser for one column of numbers."""
        return NumberReader(self.options.decimal, self.comma_is_likely)

    def _cells(self, columns: Sequence[int], arrays: Iterable[Any], numbers: Sequence[int] | Array) -> list[Cells]:
        place = f"{self.path}, {self.unit}"
        return [Cells(values, self.label(column), place, numbers) for column, values in zip(columns, arrays)]


class TextTable(Table):
    """Delimited text."""

    unit = "line"

    def __init__(self, path: Path, options: TextOptions, wanted: Collection[Any], notes: Notes) -> None:
        """``wanted`` has the columns that were asked for, whose names help to find the header."""
        self.lines = first_lines(path, options, notes)
        names_wanted = [name for name in wanted if isinstance(name, str)]
        found = sniff(path, self.lines, options, names_wanted, notes)
        numbers = [n.text for n in wanted if isinstance(n, NameOrPosition) and n >= found.layout.width]
        if numbers and not found.names:
            found = sniff(path, self.lines, options, names_wanted + numbers, notes)
        self.layout, names, self.rows, self.maybe_header, self.is_even = found
        super().__init__(path, names, self.layout.width, options)
        self.columns = sorted({*self.columns} - {*self.layout.empty_columns})
        self.comma_is_likely = self.layout.delimiter == ";"
        self._notes = notes

    def chunks(self, columns: Sequence[int], prepare: Callable[[list[Cells]], _R], advance: Advance) -> Iterator[_R]:
        def work(block: Block) -> _R:
            return prepare(self._cells(columns, *splitting.parse(block, self.layout, columns)))

        scale = min(1 + len(columns) // 1000, _MOST_THREADS)  # each block has a cost for every column
        blocks = text_blocks(self.path, self.options.encoding, self._notes, advance, scale)
        return _side_by_side(work, splitting.whole_records(blocks, self.layout), _MOST_THREADS // scale)

    def first_cells(self, columns: Sequence[int] | None = None) -> dict[int, Cells]:
        columns, count = self.columns if columns is None else columns, len(self.rows)
        cells = pa.array([row.cells[column] for column in columns for row in self.rows], pa.string())
        arrays = (cells.slice(i * count, count) for i in range(len(columns)))
        return dict(zip(columns, self._cells(columns, arrays, [row.line for row in self.rows])))


class DerivedTable(Table):
    """The first ``width`` columns of a table, and then columns that are each a function of one of its columns."""

    def __init__(self, table: Table, width: int, derived: Mapping[str, tuple[int, Callable[[Any], Any]]]) -> None:
        names = [*(table.names or [f"_c{column}" for column in range(width)])[:width], *derived]  # as Spark names them
        super().__init__(table.path, names, len(names), table.options)
        self._table, self.unit, self.comma_is_likely = table, table.unit, table.comma_is_likely
        self._recipes = [*((column, lambda values: values) for column in range(width)), *derived.values()]
        self.columns = [*(column for column in table.columns if column < width), *range(width, len(names))]

    def chunks(self, columns: Sequence[int], prepare: Callable[[list[Cells]], _R], advance: Advance) -> Iterator[_R]:
        recipes = [self._recipes[column] for column in columns]

        def derive(cells: list[Cells]) -> _R:
            arrays = [function(own.values) for (_, function), own in zip(recipes, cells)]
            return prepare(self._cells(columns, arrays, cells[0].numbers))

        return self._table.chunks([column for column, _ in recipes], derive, advance)


class ParquetTable(Table):
    """A Parquet file. A data frame's index counts as its first columns, as it would in a CSV file."""

    def __init__(self, path: Path, options: TextOptions) -> None:
        with self._open(path) as file:
            names, index = file.schema_arrow.names, (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        self._ranges: dict[str, tuple[int, int]] = {}
        """The start and step of an index that pandas described instead of storing it."""
        for level in (level for level in index if isinstance(level, dict) and level.get("kind") == "range"):
            name = "__index_level_0__" if level["name"] is None else str(level["name"])
            if name not in names and (level["name"], level["start"], level["step"]) != (None, 0, 1):
                self._ranges[name] = level["start"], level["step"]
        names = [*names, *self._ranges]
        super().__init__(path, names, len(names), options)
        self.columns.sort(key=lambda column: names[column] not in (*index, *self._ranges))

    @staticmethod
    @contextlib.contextmanager
    def _open(path: Path) -> Iterator[Any]:
        import pyarrow.parquet

        with unpacked(path) as (stream, _):
            source = path if hasattr(stream, "raw") else pa.BufferReader(stream.read())
            try:
                with pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
                    yield file
            except pa.ArrowInvalid as error:
                raise BadFileError(f"{path} is cut short or damaged ({error}). Copy it again.") from None

    def chunks(self, columns: Sequence[int], prepare: Callable[[list[Cells]], _R], advance: Advance) -> Iterator[_R]:
        names, done = [self.name(column) for column in columns], 0
        with self._open(self.path) as file:
            rows = max(1024, CHUNK_CELLS // 8 // max(1, len(names)))  # a cell can be a list
            stored = [name for name in dict.fromkeys(names) if name not in self._ranges] or [self.name(0)]
            for batch in file.iter_batches(rows, columns=stored, use_threads=False):
                places = np.arange(done, done + len(batch), dtype=np.int64)
                counted = {name: pa.array(start + step * places) for name, (start, step) in self._ranges.items()}
                stored_arrays = dict(zip(batch.schema.names, batch.columns))
                arrays = [counted[name] if name in counted else _decoded(stored_arrays[name]) for name in names]
                yield prepare(self._cells(columns, arrays, range(done, done + len(batch))))
                done += len(batch)
                advance(done / max(1, file.metadata.num_rows))


class ArrayTable(Table):
    """Columns that are NumPy arrays, which may be mapped."""

    def __init__(self, path: Path, names: list[str] | None, arrays: Sequence[Any], options: TextOptions) -> None:
        super().__init__(path, names, len(arrays), options)
        self.arrays = arrays

    def chunks(self, columns: Sequence[int], prepare: Callable[[list[Cells]], _R], advance: Advance) -> Iterator[_R]:
        lengths = {self.label(column): len(self.arrays[column]) for column in columns}
        if len(set(lengths.values())) > 1:
            raise BadFileError(f"{self.path}: the columns must be equally long, but have the lengths {lengths}.")
        count, step = max(lengths.values()), max(1, CHUNK_CELLS // len(columns))
        for start in range(0, count, step):
            arrays = [arrow_of(self.arrays[column][start : start + step], self.path) for column in columns]
            yield prepare(self._cells(columns, arrays, range(start, count)))
            advance(min(1.0, (start + step) / count))


def arrow_of(values: Any, origin: object) -> Any:
    """A NumPy array or a list as an Arrow array."""
    if isinstance(values, np.ndarray):
        values = np.ascontiguousarray(
            values, np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("=")
        )
    try:
        return _decoded(pa.array(values))
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise BadFileError(f"{origin} must hold numbers or names, all of one kind ({error}).") from None


def _decoded(values: Any) -> Any:
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    return pc.cast(values, pa.string()) if str(values.type) in ("large_string", "string_view") else values


def _side_by_side(function: Callable[[_T], _R], items: Iterator[_T], most_threads: int) -> Iterator[_R]:
    """``map`` on a few threads, which Arrow lets run at once. Results and errors come in the items' order."""
    workers = min(usable_cores(), most_threads)
    pending: collections.deque[Future[_R]] = collections.deque()
    with ThreadPoolExecutor(workers, thread_name_prefix="gbpipes-parse") as threads:
        try:
            for item in items:
                pending.append(threads.submit(function, item))
                if len(pending) > workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
