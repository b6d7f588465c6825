"""Reading one file of edges: choosing its source, target and attribute columns, and parsing them in chunks."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.core.errors import BadValueError, check_choice
from gbpipes.datasets.notes import Notes, counted, listed
from gbpipes.datasets.readers import arrays, headings, markup, tools
from gbpipes.datasets.readers.adjacency import ListsTable, MatrixTable, holds_lists
from gbpipes.datasets.readers.cells import Cells, as_float32, as_text, integers, looks_like_number, plain_integers
from gbpipes.datasets.readers.folders import with_constants
from gbpipes.datasets.readers.options import TextOptions, as_list, take_text_options
from gbpipes.datasets.readers.sniffing import Row, counts_rows, first_lines
from gbpipes.datasets.readers.streams import Advance
from gbpipes.datasets.readers.tables import ParquetTable, Table, TextTable, format_of
from gbpipes.datasets.readers.times import TimeReader
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.folder import BadFileError

COLUMN_OPTIONS = ("source", "target", "relation", "weight", "time", "attributes")
LAYOUTS = ("edges", "lists", "matrix")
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
    relations: Cells | None = None


class EdgeFile:
    """An open file of edges. Its first rows decide which columns are sources, targets and attributes."""

    def __init__(
        self,
        path: Path,
        options: Mapping[str, Any],
        notes: Notes,
        may_state_sizes: bool = True,
        constants: dict[str, str] | None = None,
    ) -> None:
        """``constants`` has further columns, each with one value, if the file is a part of a folder."""
        self.path, self._notes, self._options = path, notes, options
        self.shape: tuple[int, int] | None = None
        """The numbers of nodes at each end, if the file is a matrix."""
        self.num_nodes: int | None = None
        """The number of nodes, if the file states one beside its edges."""
        self.num_rows = self.num_flagged = 0
        """Once the chunks are read: the number of rows, and of those that ``hints.watch`` is about."""
        self._market: arrays.MatrixMarket | None = None
        table = self._open(options, is_whole=constants is None)
        self.hints = hints = tools.hints_for(table, tools.EDGE_TOOLS if self.shape is None else ())
        if isinstance(table, TextTable) and self._market is None:
            self._report_header(table)
        self._sizes_row = _like_sizes(table) if may_state_sizes and not (hints.columns or self._market) else None
        self._table = table = with_constants(hints.table or table, constants or {})
        self.bipartite = hints.bipartite or (self.shape is not None and self.shape[0] != self.shape[1])

        given = {role: options.get(role) for role in ("source", "target", "relation", "weight", "time")}
        found = {role: table.find(role, c, notes) for role, c in given.items() if c is not None and c is not False}
        others = table.find_all("attributes", as_list(options.get("attributes")), notes)
        self._attributes = {table.name(column) or f"column_{column}": column for column in others}
        if len(self._attributes) < len(set(others)):
            raise BadFileError(f"{path} has one name for two of the columns in attributes. Rename one.")
        taken = {*found.values(), *others}
        usual = {role: c for role, c in hints.columns.items() if given.get(role, False) is None and c not in taken}
        if hints.doubt and {"source", "target"} <= usual.keys() and not (others or "relation" in found):
            notes.doubt(hints.doubt)
        if {"source", "target"} <= usual.keys() or hints.doubt is None:
            found |= usual
        for role, name, phrases in ("weight", WEIGHT, headings.WEIGHT), ("time", TIMESTAMP, headings.TIME):
            taken = {*found.values(), *others}
            if given[role] is None and table.names:
                named = [c for c in table.columns if c not in taken and headings.is_one_of(table.name(c), phrases)]
                found = dict(zip([role], named)) | found
            if role in found and self._attributes.setdefault(name, found[role]) != found[role]:
                raise BadValueError(
                    f"Columns {table.label(found[role])} and {table.label(self._attributes[name])} of {path} would "
                    f"both be the edge attribute {name!r}. Leave the second out of attributes, or pass {role}=False."
                )
        self.time_reader: Any = None
        self._time_unit, self.relation = options.get("time_unit"), found.get("relation")
        self._ends = self._find_ends(found, {*found.values(), *others, *hints.ignored})
        if self.relation in self._ends or (self.relation is not None and (self.shape or table.symmetric)):
            raise BadValueError(
                f"relation must be a column of {path} other than the ends, in a list of directed edges."
            )
        self._refuse_brackets()

    def _open(self, options: Mapping[str, Any], is_whole: bool) -> Table:
        text, kind = take_text_options(options, (*COLUMN_OPTIONS, "time_unit", "layout")), format_of(self.path)
        layout = None if options.get("layout") is None else check_choice("layout", options["layout"], LAYOUTS)
        if kind == "matrix market" and text.skip_rows and first_lines(self.path, text, self._notes)[0][:2] != "%%":
            kind = "text"  # the caller has chosen to pass over an unusual banner
        text.doubt_unused(self.path, kind, self._notes)
        if layout not in (None, "edges") and kind != "text" and (layout == "lists" or kind not in ("parquet", "numpy")):
            raise BadValueError(f"layout is {layout!r}, but {self.path} is a {kind} file. Leave layout out.")
        if kind == "json":
            raise BadFileError(f"{self.path} is JSON, but edges must be a table. Save them as CSV or Parquet.")
        if kind in markup.PARSERS:
            return markup.edge_table(self.path, kind, text, self._notes)
        if kind == "matrix market":
            self._market = arrays.open_matrix_market(self.path, text, self._notes)
            self.shape = self._market.shape
            return self._market.table
        wanted = [c for role in COLUMN_OPTIONS for c in as_list(options.get(role)) if c is not False]
        guess = layout is None and not wanted
        if kind == "numpy":
            table, self.shape, self.num_nodes = arrays.edge_table(self.path, text, self._notes, layout == "matrix")
        elif kind == "parquet":
            table = ParquetTable(self.path, text)
        else:
            table = self._open_text(text, wanted, layout, guess)
        if layout == "matrix":
            return MatrixTable(table, self._notes)
        may_be_square = kind == "parquet" or (isinstance(table, TextTable) and len(table.rows) <= table.width + 1)
        return self._matrix_or(table) if guess and is_whole and may_be_square and table.width > 2 else table

    def _open_text(self, text: TextOptions, wanted: list[Any], layout: str | None, guess: bool) -> Table:
        """A table of edges; or adjacency lists, if they are asked for or the rows are uneven in their way."""
        if layout == "lists":
            return ListsTable(self.path, text, self._notes)
        trial, failure = Notes(), None
        try:
            table = TextTable(self.path, text, wanted, trial)
        except BadFileError as error:
            failure = error
        if guess and (failure or holds_lists(table)):
            with contextlib.suppress(BadFileError):
                if (lists := ListsTable(self.path, text, self._notes)).is_likely():
                    is_sure = failure or not table.is_even or table.width == 2 or lists.has_heads
                    (self._notes.fact if is_sure else self._notes.doubt)(
                        f"{self.path} was read as an adjacency list: a node, and then its neighbours. Pass "
                        "layout='lists' to confirm, or layout='edges' for an edge in each row."
                    )
                    return lists
        if failure:
            raise failure
        self._notes.extend(trial)
        return table

    def _matrix_or(self, table: Table) -> Table:
        matrix = MatrixTable(table, self._notes)
        if not matrix.is_likely():
            return table
        if matrix.could_be_edges:
            self._notes.doubt(
                f"{self.path} was read as three edges, but could be an adjacency matrix. Pass layout='matrix', or "
                "layout='edges' to confirm."
            )
            return table
        self._notes.doubt(
            f"{self.path} is square, so it was read as an adjacency matrix. Pass layout='matrix' to confirm, or "
            "layout='edges' for an edge in each row."
        )
        return matrix

    def _report_header(self, table: TextTable) -> None:
        wanted = [c for role in COLUMN_OPTIONS for c in as_list(self._options.get(role)) if isinstance(c, str)]
        text = table.options
        if table.names and not any(map(headings.is_familiar, table.names)) and not wanted and text.header is None:
            self._notes.fact(f"The header of {self.path} is taken to be {listed(table.names)}.")
        if table.maybe_header and len(table.columns) > 1 and not self.hints.doubt:
            row = table.rows[0]
            self._notes.doubt(
                f"{self.path}, line {row.line} ({row.text[:60]!r}) was read as an edge. If it is the header, pass "
                "header=True; header=False confirms that it is not."
            )

    def _find_ends(self, found: dict[str, int], taken: set[int]) -> tuple[int, int]:
        table = self._table
        arrows = {column for column in table.columns[:3] if self._all_match(column, _ARROW)}
        free = [column for column in table.columns if column not in taken and column not in arrows]
        needed = [role for role in ("source", "target") if role not in found]
        if len(free) < len(needed):
            raise BadFileError(
                f"{self.path} has no column left for the edges' {needed[-1]}s: it has only "
                f"{table.labels(table.columns)}. Check the file, or pass delimiter=."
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
                f"{self.path}. Not read: column {table.labels(unread)}. "
                "To choose, pass source=, target=, weight=, time= or attributes=."
                + " For an adjacency list or matrix, pass layout='lists' or layout='matrix'."
                * (guessed and not table.names)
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
        """The names of the ends' columns, if they are of two kinds of node and yet their IDs can be equal."""
        names = [self._table.name(column) for column in self._ends]
        stated = self.hints.two_kinds
        first = [*self._table.first_cells(self._ends).values()] if stated or headings.name_two_kinds(*names) else []
        if not first or not len(first[0]):
            return []
        sources, targets = (set(as_text(cells).to_pylist()) if stated else set() for cells in first)
        return names if sources & targets or all(integers(cells)[1].all() for cells in first) else []

    @property
    def has_sparse_ids(self) -> bool:
        """Whether the file declares all its nodes, as GraphML does, and they are not called 0 to N-1."""
        ids = [plain_integers(cells) for cells in self.nodes]
        return any(len(cells) and (own is None or own.max() >= len(own)) for cells, own in zip(self.nodes, ids))

    @property
    def nodes(self) -> list[Cells]:
        """The nodes that the file lists apart from its edges, once its chunks have been read."""
        return self._table.nodes

    def _is_index(self, free: list[int]) -> bool:
        """Whether the first of three or more columns only numbers the rows."""
        table = self._table
        if table.names and headings.is_row_number(table.name(free[0])):
            return True
        if not isinstance(table, TextTable) or len(table.rows) < 2:
            return bool(table.names) and table.name(free[0]).casefold() == "id"
        first, second, third = ([row.cells[column] for row in table.rows] for column in free[:3])
        if table.names:
            return headings.is_node_id(table.name(free[0])) and counts_rows(first)
        if not counts_rows(first) or table.layout.delimiter == "::":
            return False
        if not all(map(looks_like_number, second)):
            return not all(map(looks_like_number, third))
        is_path = second[: len(first) - 1] == first[1:]
        if is_path or not integers(table.first_cells(free[2:3])[free[2]])[1].all():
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
        """The edges. A symmetric matrix or an undirected graph gives both directions, unless ``undirected``."""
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
        watch, self.num_flagged = self.hints.watch, 0
        columns = [*self._ends, *self._attributes.values(), *as_list(watch and watch.column), *as_list(self.relation)]
        for ends, others in table.chunks(columns, prepare, advance):
            if sizes and not all(_within(end, 0 if count else 1, max(sizes[:-1])) for end in ends):
                sizes = []
            count += len(ends[0].cells)
            attributes = {name: read(cells) for (name, read), cells in zip(readers.items(), others)}
            chunk = EdgeChunk(ends, attributes, None if self.relation is None else others[-1])
            self.num_flagged += tools.flagged(watch, others[len(readers)]) if watch else 0
            if len(ends[0].cells):
                chunk = chunk if self.shape is None else self._as_entries(chunk)
                yield _with_reverses(chunk) if table.symmetric and not undirected else chunk
        self.num_rows = count
        if self._market is not None and count != self._market.num_entries:
            raise BadFileError(
                f"{self.path} declares {self._market.num_entries:,} entries but has {count:,}, so it is cut short or "
                "was edited. Copy it again, or mend its line of sizes."
            )
        if sizes and count > 1 and sizes[-1] == count - 1:
            self._question_sizes(max(sizes[:-1]), sizes[-1])
        if (
            watch
            and self.num_flagged
            and watch.settled_by != "undirected"
            and self._options.get(watch.settled_by) is None
        ):
            self.report_flagged()

    def report_flagged(self) -> None:
        """Warn of the rows that ``hints.watch`` is about."""
        assert self.hints.watch is not None
        self._notes.doubt(f"{self.path} has {counted(self.num_flagged, 'row')} {self.hints.watch.message}")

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

    def _as_entries(self, chunk: EdgeChunk) -> EdgeChunk:
        """A matrix's entries, within its shape and counting from 0."""
        base, ids = int(self._market is not None), []
        for end, size in zip(chunk.ends, self.sizes):
            values, exact = integers(end.cells, zero_padded=True)
            bad = ~exact | (values < base) | (values >= size + base)
            end.cells.refuse(bad, f"is outside the matrix, in which they run from {base} to {size + base - 1}.")
            ids.append(values - base)
        source, target = (
            End(dataclasses.replace(end.cells, values=pa.array(values)), values) for end, values in zip(chunk.ends, ids)
        )
        return EdgeChunk((source, target), chunk.attributes)

    @property
    def sizes(self) -> tuple[int, int]:
        """How many nodes the file declares for the sources and the targets."""
        shape = self.shape or (self.num_nodes or 0, self.num_nodes or 0)
        return shape[::-1] if self._ends == (1, 0) else shape


def _with_reverses(chunk: EdgeChunk) -> EdgeChunk:
    """Each edge but a loop, followed by its reverse."""
    sources, targets = (end.cells for end in chunk.ends)
    count, both = len(sources), pa.concat_arrays([sources.values, targets.values])
    is_link = pc.not_equal(sources.values, targets.values).to_numpy(zero_copy_only=False)
    rows, reverse = np.nonzero(np.stack([np.ones(count, bool), is_link], axis=1))
    numbers = np.asarray(sources.numbers[:count])[rows]
    source, target = (
        dataclasses.replace(cells, values=both.take(rows + count * side), numbers=numbers)
        for cells, side in ((sources, reverse), (targets, 1 - reverse))
    )
    ends = End(source, plain_integers(source)), End(target, plain_integers(target))
    return EdgeChunk(ends, {name: values[rows] for name, values in chunk.attributes.items()})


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
