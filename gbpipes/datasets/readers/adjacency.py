"""Dense adjacency matrices and adjacency lists, seen as tables with a row for each edge."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.datasets.notes import Notes
from gbpipes.datasets.readers import headings, splitting
from gbpipes.datasets.readers.cells import Cells, NumberReader, as_text, matches, stacked
from gbpipes.datasets.readers.options import TextOptions
from gbpipes.datasets.readers.sniffing import counts_rows, first_lines
from gbpipes.datasets.readers.streams import Advance, text_blocks
from gbpipes.datasets.readers.tables import Table, TextTable
from gbpipes.storage.folder import BadFileError

_R = TypeVar("_R")

_AFTER_HEAD = r"^\s*([^\s:]+|[^\t:,]+?)(?::(?:\s+|$)|\s+->(?:\s+|$))"
_TELLING = 1 << 12  # the characters by which a line is judged
_CORNER = 12  # the rows and columns by which a matrix is recognised


class ListsTable(Table):
    """Lines that each have a node and then its neighbours: ``0 1 2``, ``0: 1, 2`` or ``a -> [b, c]``."""

    unit = "line"

    def __init__(self, path: Path, options: TextOptions, notes: Notes) -> None:
        super().__init__(path, ["source", "target"], 2, options)
        self._notes, self.lines = notes, first_lines(path, options, notes)
        self._layout = splitting.Layout(
            path, options.delimiter or " ", 0, options.skip_rows + 1, comment=options.comment
        )
        texts = [
            text[:_TELLING]
            for text in self.lines[options.skip_rows :]
            if text.strip() and not re.match(r"\s*[#%]", text)
        ]
        self._header = bool(options.header) or (options.header is None and _is_header(texts))
        self._texts = texts[self._header :]
        self.has_heads = bool(self._texts) and all(re.match(_AFTER_HEAD, text) for text in self._texts)
        rest = [re.sub(_AFTER_HEAD, "", text) if self.has_heads else text for text in self._texts]
        found = next((d for d in ",;|\t" if any(d in text.strip() for text in rest)), " ")
        if found == "\t" and all(re.fullmatch(r"[\d\s\[\]]*", text) for text in rest):
            found = " "
        self._layout.delimiter = options.delimiter or found

    def is_likely(self) -> bool:
        """Whether the first lines are lists, rather than a table with some broken rows."""
        if any(re.search(r"\{|(?<![\w.])\d+\.\d+(?![\w.])", text) for text in self._texts):
            return False
        rows = [[cell for cell in row if cell] for row in self._split(pa.array(self._texts, pa.string())).to_pylist()]
        rows = [row for row in rows if row]
        if len({row[0] for row in rows}) < len(rows) or len({cell.isdigit() for row in rows for cell in row[1:]}) != 1:
            return False
        if self.has_heads or any(line.startswith("# GMT ") for line in self.lines[:3]):  # from NetworkX's write_adjlist
            return True
        if self._texts and all(re.search(r"""[\s,;]"?\[[^\]]*\]"?\s*$""", text) for text in self._texts):
            return any(len(row) > 2 for row in rows)
        widths, edges = collections.Counter(map(len, rows)), {(row[0], cell) for row in rows for cell in row[1:]}
        if len(widths) > 1 and len(rows) > 2 and all(edge[::-1] in edges for edge in edges):
            return True
        return len(widths) >= 3 and 10 * max(widths.values()) <= 8 * len(rows)

    def _split(self, lines: Any) -> Any:
        delimiter = self._layout.delimiter
        if self.has_heads:
            lines = pc.replace_substring_regex(lines, _AFTER_HEAD, r"\1" + delimiter.replace("\\", r"\\"))
        lines = pc.replace_substring_regex(lines, r"""(^|[\s,;])"?\[(.*)\]"?\s*$""", r"\1\2")
        lines = pc.replace_substring(lines, "\t", delimiter)
        return splitting.split(lines, delimiter, "'" if matches(lines, r"[\s,]'[^']*'\s*$").any() else '"')

    def chunks(self, columns: Sequence[int], prepare: Callable[[list[Cells]], _R], advance: Advance) -> Iterator[_R]:
        blocks, skip = text_blocks(self.path, self.options.encoding, self._notes, advance), self._header
        self.nodes = []
        for block in splitting.whole_records(blocks, self._layout):
            lines, numbers = splitting.data_lines(block, self._layout)
            kept = np.flatnonzero(~splitting.is_marked(lines) | (self.options.comment is not None))
            kept, skip = kept[int(skip) :], skip and not len(kept)
            rows, numbers = self._split(lines.take(kept)), numbers[kept]
            owners, heads = pc.list_parent_indices(rows).to_numpy(), rows.offsets.to_numpy()[:-1]
            is_target = pc.not_equal(rows.values, "").to_numpy(zero_copy_only=False).copy()
            is_target[heads] = False
            ends = rows.values.take(heads[owners[is_target]]), rows.values.filter(pa.array(is_target))
            self.nodes += self._cells([0], [rows.values.take(heads)], numbers)
            yield prepare(self._cells(columns, [ends[column] for column in columns], numbers[owners[is_target]]))


def _is_header(texts: list[str]) -> bool:
    first = re.split(r"[\s,;:]+", texts[0].strip()) if texts else []
    return len(first) == 2 and (
        headings.is_node_id(first[0]) or headings.named_ends(dict(enumerate(first))) is not None
    )


def holds_lists(table: TextTable) -> bool:
    """Whether a text file may be an adjacency list, since its first rows do not all look like edges."""
    if not table.rows or len({row.cells[0] for row in table.rows}) < len(table.rows) - 1:
        return False
    lists = sum(bool(re.fullmatch(r"\[.*\]|\d+([,; ]+\d+){2,}", row.cells[-1])) for row in table.rows)
    if table.width == 2 and 4 * lists >= len(table.rows):
        return True
    texts = [line[:_TELLING] for line in table.lines[table.options.skip_rows :] if line.strip() and line[0] not in "#%"]
    widths = {len(re.split(r"[\s,;]+", text.strip(" \t,;"))) for text in texts}
    is_uneven = (
        len(widths) > 1 and not table.names and not (table.is_even and all(all(row.cells) for row in table.rows))
    )
    return is_uneven or any(line.startswith("# GMT ") for line in table.lines[:3]) or table.rows[0].cells[0][-1:] == ":"


class MatrixTable(Table):
    """A table whose cell (i, j) is the weight of the edge from i to j, or 0. Rows and columns may be named."""

    def __init__(self, table: Table, notes: Notes) -> None:
        super().__init__(table.path, ["source", "target", "weight"], 3, table.options)
        first = _corner(table)
        if isinstance(table, TextTable) and not table.names and first and _is_heading(first):
            table = TextTable(table.path, dataclasses.replace(table.options, header=True), (), notes)
            first = _corner(table)
        self._table, self.unit, self._first = table, table.unit, first
        names = [table.name(column) for column in table.columns]
        self._has_index = bool(table.names and first) and (not names[0] or first[0][0] == names[1 % len(names)])
        self._columns = table.columns[self._has_index :]
        self._names = names[self._has_index :] if table.names else []
        if all(re.fullmatch(r"V\d+", name) for name in self._names):  # R's names for columns without any
            self._names = []

    def is_likely(self) -> bool:
        """Whether the table is square, and has numbers that a list of edges would not have."""
        try:
            rows = [[cell.replace(",", ".") or "0" for cell in row[self._has_index :]] for row in self._first]
            corner = np.array(rows, float)[: _CORNER - 1, : _CORNER - 1]
        except (ValueError, IndexError):
            return False
        if len(corner) < 2 or corner.shape[0] != corner.shape[1]:
            return False
        named = self._has_index and [row[0] for row in self._first][: len(corner)] == self._names[: len(corner)]
        telling = not corner.diagonal().any() or (corner == corner.T).all() or np.isin(corner, (0, 1)).all()
        if not named and (len(corner) < 3 or not (telling or (corner[:, :2] % 1).any()) or self._has_ends()):
            return False
        count = 0
        with contextlib.closing(self._table.chunks(self._columns[:1], list, lambda _: None)) as chunks:  # type: ignore[type-var]
            for (cells,) in chunks:
                if (count := count + len(cells)) > len(self._columns):
                    break
        return count == len(self._columns)

    @property
    def could_be_edges(self) -> bool:
        """Whether it is as likely to be three weighted edges."""
        return len(self._columns) == 3 and not self._has_index

    def _has_ends(self) -> bool:
        names = self._names[:100]
        return any(map(headings.is_some_id, names)) or headings.named_ends(dict(enumerate(names))) is not None

    def chunks(self, columns: Sequence[int], prepare: Callable[[list[Cells]], _R], advance: Advance) -> Iterator[_R]:
        width, done, read = len(self._columns), 0, NumberReader(self.options.decimal, self._table.comma_is_likely)
        targets = pa.array(self._names or np.arange(width))
        self.nodes = self._cells([1], [targets], [1] * width)
        for chunk in self._table.chunks(self._table.columns, list, advance):
            count, cells = len(chunk[0]), stacked(chunk[self._has_index :])
            values = read(cells).reshape(width, count).T
            cells.refuse((np.isnan(values.T).ravel()) & ~cells.missing(), "is not a number.")
            if done + count > width:
                break
            rows, at = np.nonzero(np.nan_to_num(values))
            sources = chunk[0].values if self._has_index and self._names else targets.slice(done, count)
            arrays = sources.take(rows), targets.take(at), pa.array(values[rows, at])
            self.nodes += self._cells([0], [sources], chunk[0].numbers)
            numbers = np.asarray(chunk[0].numbers[:count])[rows]
            yield prepare(self._cells(columns, [arrays[column] for column in columns], numbers))
            done += count
        else:
            if done == width:
                return
        raise BadFileError(
            f"{self.path} has {width:,} columns but not as many rows, so it is no adjacency matrix. If it joins two "
            "kinds of node, load it yourself and use from_scipy."
        )


def _corner(table: Table) -> list[list[str]]:
    first = table.first_cells(table.columns[:_CORNER])
    kinds = pa.types.is_string, pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if not all(any(is_a(cells.values.type) for is_a in kinds) for cells in first.values()):
        return []
    columns = [as_text(dataclasses.replace(c, values=c.values[:_CORNER])).to_pylist() for c in first.values()]
    return [[{"true": "1", "false": "0"}.get(cell.lower(), cell) for cell in row] for row in zip(*columns)]


def _is_heading(rows: list[list[str]]) -> bool:
    """Whether a first row of numbers names the columns: ``0,1,2,3``, or an empty corner and the rows' names."""
    names = [row[0] for row in rows[1:]]
    return (len(rows[0]) > 3 and counts_rows(rows[0])) or (not rows[0][0] and rows[0][1:] == names)
