"""Reading one file of edges: choosing its source, target and attribute columns, and parsing them in chunks."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gbpipes.core.errors import BadValueError
from gbpipes.datasets.notes import Notes, listed
from gbpipes.datasets.readers import arrays, headings
from gbpipes.datasets.readers.cells import Cells, as_float32, integers, looks_like_number, plain_integers
from gbpipes.datasets.readers.options import as_list, take_text_options
from gbpipes.datasets.readers.sniffing import Row, counts_rows
from gbpipes.datasets.readers.streams import Advance
from gbpipes.datasets.readers.tables import ParquetTable, Table, TextTable, format_of
from gbpipes.datasets.readers.times import TimeReader
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.folder import BadFileError

COLUMN_OPTIONS = ("source", "target", "weight", "time", "attributes")
WEIGHT, TIMESTAMP = "weight", "timestamp"
_ROWS_THAT_SHOW_AN_INDEX = 16
_ARROW = r"-+>|=>|→"


class End(NamedTuple):
    """The sources or the targets of a chunk."""

    cells: Cells
    plain: Array | None
    """Their values, if all are plain integers."""


class EdgeChunk(NamedTuple):
    """Consecutive rows of a file: their sources and targets, and a vector for each edge attribute."""

    ends: tuple[End, End]
    attributes: dict[str, Array]


class EdgeFile:
    """An open file of edges. Its first rows decide which columns are sources, targets and attributes."""

    def __init__(self, path: Path, options: Mapping[str, Any], notes: Notes, may_state_sizes: bool = True) -> None:
        self.path, self._notes = path, notes
        self.shape: tuple[int, int] | None = None
        """The numbers of nodes at each end, if the file is a matrix."""
        self.num_nodes: int | None = None
        """The number of nodes, if the file states one beside its edges."""
        self._market: arrays.MatrixMarket | None = None
        self._konect = ""
        self._table = table = self._open(options)
        self._sizes_row = _like_sizes(table) if may_state_sizes and not (self._konect or self._market) else None
        self.bipartite = self._konect == "bip" or (self.shape is not None and self.shape[0] != self.shape[1])

        given = {role: options.get(role) for role in ("source", "target", "weight", "time")}
        found = {role: table.find(role, c) for role, c in given.items() if c is not None and c is not False}
        others = [table.find("attributes", column) for column in as_list(options.get("attributes"))]
        self._attributes = {table.name(column) or f"column_{column}": column for column in others}
        if len(self._attributes) < len(set(others)):
            raise BadFileError(f"{path} has one name for two of the columns in attributes. Rename one.")
        for role, name, phrases, place in ("weight", WEIGHT, headings.WEIGHT, 2), ("time", TIMESTAMP, headings.TIME, 3):
            free = [column for column in table.columns if column not in (*found.values(), *others)]
            named = [c for c in free if headings.is_one_of(table.name(c), phrases) or (self._konect and c == place)]
            if given[role] is None and named:
                found[role] = named[0]
            if role in found and self._attributes.setdefault(name, found[role]) != found[role]:
                raise BadValueError(
                    f"Columns {table.label(found[role])} and {table.label(self._attributes[name])} of {path} would "
                    f"both be the edge attribute {name!r}. Leave the second out of attributes, or pass {role}=False."
                )
        self._time_unit = options.get("time_unit")
        self.time_reader: Any = None
        self._ends = self._find_ends(found, {*found.values(), *others})
        self._refuse_brackets()

    def _open(self, options: Mapping[str, Any]) -> Table:
        text, kind = take_text_options(options, (*COLUMN_OPTIONS, "time_unit")), format_of(self.path)
        text.doubt_unused(self.path, kind, self._notes)
        if kind == "json":
            raise BadFileError(f"{self.path} is JSON, but edges must be a table. Save them as CSV or Parquet.")
        if kind == "parquet":
            return ParquetTable(self.path, text)
        if kind == "numpy":
            table, self.shape, self.num_nodes = arrays.edge_table(self.path, text, self._notes)
            return table
        if kind == "matrix market":
            self._market = arrays.open_matrix_market(self.path, text, self._notes)
            self.shape = self._market.shape
            return self._market.table
        wanted = [c for role in COLUMN_OPTIONS for c in as_list(options.get(role)) if isinstance(c, str)]
        table = TextTable(self.path, text, wanted, self._notes)
        konect = re.match(r"%\s*(sym|asym|bip)\b", table.lines[0])
        self._konect = konect[1] if konect else ""
        if table.names and not any(map(headings.is_familiar, table.names)) and not wanted and text.header is None:
            self._notes.fact(f"The header of {self.path} is taken to be {listed(table.names)}.")
        if table.maybe_header and len(table.columns) > 1:
            row = table.rows[0]
            self._notes.doubt(
                f"{self.path}, line {row.line} ({row.text[:60]!r}) was read as an edge. If it is the header, pass "
                "header=True; header=False confirms that it is not."
            )
        return table

    def _find_ends(self, found: dict[str, int], taken: set[int]) -> tuple[int, int]:
        table = self._table
        free = [column for column in table.columns if column not in taken and not self._all_match(column, _ARROW)]
        needed = [role for role in ("source", "target") if role not in found]
        if len(free) < len(needed):
            raise BadFileError(
                f"{self.path} has no column left for the edges' {needed[-1]}s: it has only "
                f"{', '.join(map(table.label, table.columns))}. Check the file, or pass delimiter=."
            )
        names = {column: table.name(column) for column in free}
        if len(needed) == 2 and headings.named_ends(names) is None and len(free) > 2 and self._is_index(free):
            del names[free.pop(0)]
        if len(needed) == 2:
            found["source"], found["target"] = headings.likely_ends(names)
        elif needed:
            given = found["target" if needed == ["source"] else "source"]
            pair = headings.named_ends({**names, given: table.name(given)}) or ()
            named = [column for column in pair if column != given and given in pair]
            found[needed[0]] = (
                named or [c for c in free if not table.names or not headings.is_row_number(names[c])] or free
            )[0]
        if found["source"] == found["target"]:
            raise BadValueError(f"source and target must be two columns, but both are {table.label(found['source'])}.")
        unread = [
            c for c in free if c not in found.values() and not (table.names and headings.is_row_number(table.name(c)))
        ]
        if unread:
            guessed = len(needed) == 2 and headings.named_ends(names) is None
            (self._notes.doubt if guessed else self._notes.fact)(
                f"Edges run from column {table.label(found['source'])} to column {table.label(found['target'])} of "
                f"{self.path}. Not read: column {', '.join(map(table.label, unread))}. To choose, pass source=, "
                "target=, weight=, time= or attributes=."
            )
        return found["source"], found["target"]

    def _all_match(self, column: int, pattern: str) -> bool:
        """Whether this is text, and a column's first cells all have one form."""
        rows = self._table.rows if isinstance(self._table, TextTable) else []
        return bool(rows) and all(re.fullmatch(pattern, row.cells[column]) for row in rows)

    def _refuse_brackets(self) -> None:
        """Refuse printed tuples such as ``(1, 2)``, which would give the nodes ``(1`` and ``2)``."""
        table = self._table
        opened, closed = table.columns[0], table.columns[-1]
        if self._all_match(opened, r"[(\[][^)\]]+") and self._all_match(closed, r"[^(\[]+[)\]]"):
            row = table.rows[0]  # type: ignore[attr-defined]
            raise BadFileError(
                f"{self.path}, line {row.line}: {row.text[:60]!r} is in brackets, which would become part of the "
                "nodes' names. Remove them."
            )

    def kinds_sharing_numbers(self) -> list[str]:
        """The names of the ends' columns, if both hold numbers but they are called such as user and movie."""
        names = [self._table.name(column) for column in self._ends]
        first = self._table.first_cells() if headings.name_two_kinds(*names) else None
        return names if first and all(integers(first[column])[1].all() for column in self._ends) else []

    def _is_index(self, free: list[int]) -> bool:
        """Whether the first of three or more columns only numbers the rows."""
        table = self._table
        if table.names and headings.is_row_number(table.name(free[0])):
            return True
        if not isinstance(table, TextTable) or self._konect or len(table.rows) < 2:
            return bool(table.names) and table.name(free[0]).casefold() == "id"
        first, second, third = ([row.cells[column] for row in table.rows] for column in free[:3])
        if table.names:
            return headings.is_node_id(table.name(free[0])) and counts_rows(first)
        if not counts_rows(first) or table.layout.delimiter == "::":
            return False
        if not all(map(looks_like_number, second)):
            return not all(map(looks_like_number, third))
        is_path = second[: len(first) - 1] == first[1:]
        if is_path or not integers(table.first_cells()[free[2]])[1].all():
            return False
        remedy = f"source={free[0]}, target={free[1]}"
        if len(first) < _ROWS_THAT_SHOW_AN_INDEX:
            raise BadFileError(
                f"{self.path}, line {table.rows[0].line}: the first column counts the rows, so it could be an index "
                f"or the sources. Pass source={free[1]}, target={free[2]}, or else {remedy}."
            )
        self._notes.doubt(f"The first column of {self.path} was taken for an index. If it is not, pass {remedy}.")
        return True

    @property
    def attribute_names(self) -> list[str]:
        """The edge attributes that the chunks have."""
        return list(self._attributes)

    def chunks(self, undirected: bool, advance: Advance) -> Iterator[EdgeChunk]:
        """The edges. A symmetric matrix gives both directions, unless ``undirected`` will add the reverses."""
        table, count = self._table, 0
        readers: dict[str, Callable[[Cells], Array]] = {
            name: TimeReader(table.number_reader(), table.options.day_first, self._time_unit)
            if name == TIMESTAMP
            else _attribute_reader(table, name)
            for name in self._attributes
        }
        self.time_reader = readers.get(TIMESTAMP)

        def prepare(cells: list[Cells]) -> tuple[tuple[End, End], list[Cells]]:
            return (End(cells[0], plain_integers(cells[0])), End(cells[1], plain_integers(cells[1]))), cells[2:]

        sizes = [] if self._sizes_row is None else [int(self._sizes_row.cells[column]) for column in table.columns]
        for ends, others in table.chunks([*self._ends, *self._attributes.values()], prepare, advance):
            if sizes and not all(_within(end, 0 if count else 1, max(sizes[:-1])) for end in ends):
                sizes = []
            count += len(ends[0].cells)
            chunk = EdgeChunk(ends, {name: read(cells) for (name, read), cells in zip(readers.items(), others)})
            if len(ends[0].cells):
                yield chunk if self.shape is None else self._as_entries(chunk, undirected)
        if self._market is not None and count != self._market.num_entries:
            raise BadFileError(
                f"{self.path} declares {self._market.num_entries:,} entries but has {count:,}, so it is cut short or "
                "was edited. Copy it again, or mend its line of sizes."
            )
        if sizes and count > 1 and sizes[-1] == count - 1:
            self._question_sizes(max(sizes[:-1]), sizes[-1])
        if count == 0:
            self._notes.doubt(f"{self.path} has no edges.")
        if self._konect == "sym" and not undirected:
            self._notes.doubt(
                f"{self.path} lists each edge of an undirected graph once. Pass undirected=True for both."
            )

    def _question_sizes(self, num_nodes: int, num_edges: int) -> None:
        """Warn or raise, because the first row matches the file's numbers of nodes and edges."""
        row = self._sizes_row
        assert row is not None
        question = (
            f"{self.path}, line {row.line}: {row.text[:60]!r} seems to give the numbers of nodes and edges. If so, "
            f"pass skip_rows={row.line}; header=False confirms that it is an edge."
        )
        if num_edges > num_nodes:  # a real edge would hardly have such a number by chance
            raise BadFileError(question)
        self._notes.doubt(f"{question} It was read as one.")

    def _as_entries(self, chunk: EdgeChunk, undirected: bool) -> EdgeChunk:
        """A matrix's entries, within its shape and counting from 0."""
        base, ids = int(self._market is not None), []
        for end, size in zip(chunk.ends, self.sizes):
            values, exact = integers(end.cells, zero_padded=True)
            bad = ~exact | (values < base) | (values >= size + base)
            end.cells.refuse(bad, f"is outside the matrix, in which they run from {base} to {size + base - 1}.")
            ids.append(values - base)
        attributes, rows = chunk.attributes, np.arange(len(ids[0]), dtype=np.int64)
        if self._market is not None and self._market.symmetric and not undirected:
            both = np.stack([np.ones(len(rows), bool), ids[0] != ids[1]], axis=1)
            ids, rows = [np.stack(pair, axis=1)[both] for pair in (ids, ids[::-1])], np.nonzero(both)[0]
            attributes = {name: values[rows] for name, values in attributes.items()}
        source, target = (
            End(Cells(pa.array(values), end.cells.column, end.cells.place, rows), values)  # type: ignore[arg-type]
            for end, values in zip(chunk.ends, ids)
        )
        return EdgeChunk((source, target), attributes)

    @property
    def sizes(self) -> tuple[int, int]:
        """How many nodes the file declares for the sources and the targets."""
        shape = self.shape or (self.num_nodes or 0, self.num_nodes or 0)
        return shape[::-1] if self._ends == (1, 0) else shape


def _like_sizes(table: Table) -> Row | None:
    """The first row, if it could be ``nodes edges`` or ``rows columns edges``, as contests and matrices begin."""
    if not isinstance(table, TextTable) or table.options.header is not None or table.layout.header_line is not None:
        return None
    cells = [row.cells[column] for row in table.rows[:1] for column in table.columns]
    return table.rows[0] if len(cells) in (2, 3) and all(re.fullmatch("[0-9]{1,18}", cell) for cell in cells) else None


def _within(end: End, start: int, largest: int) -> bool:
    """Whether the IDs from row ``start`` are integers up to ``largest``."""
    return not len(end.cells) or (end.plain is not None and end.plain[start:].max(initial=0) <= largest)


def _attribute_reader(table: Table, name: str) -> Callable[[Cells], Array]:
    numbers = table.number_reader()

    def read(cells: Cells) -> Array:
        plain = None if name == WEIGHT else plain_integers(cells)
        if plain is not None:
            return plain
        values = numbers(cells)
        remedy = "pass weight=False" if name == WEIGHT else "leave the column out"
        cells.refuse(np.isnan(values), f"is not a number. Fill it in, or {remedy}.")
        if name == WEIGHT:
            return as_float32(cells, values)
        whole, exact = integers(cells, zero_padded=True)
        return whole if exact.all() else values

    return read
