"""Primary keys, and finding the row that each foreign key names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.core.errors import BadValueError
from gbpipes.datasets.notes import counted
from gbpipes.datasets.readers.cells import Cells, integers, offsets_of
from gbpipes.datasets.relational.column import Column, as_strings, is_missing, read_filled, select
from gbpipes.kernels.cpu.jit import Array

NO_ROW, EMPTY = -1, -2
"""What `find_rows` gives for a key that matches no row, and for one that is empty."""

_DENSE = 4  # integers that span at most this many times their number are looked up in a table, 10 times as fast
_BUCKETS = 16


class NotIntegers(Exception):
    """A column holds something other than whole numbers."""


def whole_numbers(cells: Cells) -> Array:
    """The cells as int64, or `NotIntegers`. In text, ``7.0`` is a whole number and ``007`` is not."""
    values, exact = integers(cells)
    if not exact.all():
        raise NotIntegers
    return values


def key_values(column: Column) -> Any:
    """A column without empty cells as one Arrow array, of int64 if it holds only whole numbers and else of strings."""
    column = column.decoded()
    if column.numbers is not None or _is_number(column.type):
        try:
            return pa.array(column.to_numpy(whole_numbers, np.int64))
        except NotIntegers:
            pass
    return pa.concat_arrays([as_strings(cells.values) for cells in column.chunks])


def primary_key(table: str, columns: Sequence[Column]) -> list[Any]:
    """Each column as `key_values` gives it. An empty or repeated key is an error."""
    for column in columns:
        for cells in column.decoded().chunks:
            cells.refuse(cells.empty(), "is no key. Fill it in, or remove the row.")
    parts = [key_values(column) for column in columns]
    codes = parts[0] if len(parts) == 1 else pa.array(_combined(parts, [])[0])
    if pa.types.is_integer(codes.type):
        ordered = np.sort(codes.to_numpy())
        repeats = int((ordered[1:] == ordered[:-1]).sum())
    else:
        repeats = len(codes) - _count_distinct(codes)
    if repeats:
        firsts = pc.index_in(codes, codes).to_numpy()
        row = int((firsts != np.arange(len(firsts))).argmax())
        raise BadValueError(
            f"The key of {table!r} must differ in every row, but {key_at(parts, row)!r} is repeated: "
            f"{columns[0].place(int(firsts[row]))} and {columns[0].place(row).rpartition(' ')[2]} have it in "
            f"{' and '.join(cells.chunks[0].column for cells in columns)} ({counted(repeats, 'repeat')} in all). "
            "Remove the repeats, or add a column to the key."
        )
    return parts


def _count_distinct(strings: Any) -> int:
    """Count non-empty strings in buckets by two of their bytes, as one hash table would be several times their size."""
    offsets, utf8 = offsets_of(strings), np.frombuffer(strings.buffers()[2] or b"", np.uint8)
    buckets = (utf8[offsets[1:] - 1] + 5 * utf8[np.maximum(offsets[1:] - 2, offsets[:-1])]) % _BUCKETS
    return sum(pc.count_distinct(strings.filter(pa.array(buckets == i))).as_py() for i in range(_BUCKETS))


def key_at(parts: Sequence[Any], row: int) -> Any:
    """One row's key, as a tuple if it has several columns."""
    values = tuple(part[row].as_py() for part in parts)
    return values if len(values) > 1 else values[0]


def find_rows(parts: Sequence[Any], columns: Sequence[Column]) -> Array:
    """For each row of the foreign key ``columns``, the row of the primary key ``parts``, or `NO_ROW` or `EMPTY`.

    A key of several columns is empty if any of them is, as in SQL.
    """
    found = [_first_rows(part, column.decoded()) for part, column in zip(parts, columns)]
    if len(found) == 1:
        return found[0]
    known, asked = _combined(parts, found)
    rows = _index_in(asked, known)
    lowest = np.minimum.reduce(found)
    return np.where(lowest < 0, lowest, rows).astype(rows.dtype)


def _combined(parts: Sequence[Any], found: Sequence[Array]) -> tuple[Array, Array]:
    """One integer for each key of several columns, and for each foreign key, given its `_first_rows` in each."""
    count, known, asked = len(parts[0]), np.zeros(0, np.int64), np.zeros(0, np.int64)
    for i, part in enumerate(parts):
        own = pc.index_in(part, part).to_numpy().astype(np.int64)
        theirs = found[i].astype(np.int64) if found else asked
        if i > 1:  # back to numbers below count, so that the product cannot overflow
            known, asked = _index_in(known, known).astype(np.int64), _index_in(asked, known).astype(np.int64)
        known, asked = (known * count + own, asked * count + theirs) if i else (own, theirs)
    return known, asked


def _first_rows(part: Any, column: Column) -> Array:
    """The first row of ``part`` that equals each cell. A number matches its text."""
    if not pa.types.is_integer(part.type) and _is_number(column.type):
        numbers, exact = integers(Cells(part, column.name, "The key for", range(len(part))), zero_padded=True)
        if exact.all() and len(np.unique(numbers)) == pc.count_distinct(part).as_py():  # such as 007 for 7
            part = pa.array(numbers)
    if pa.types.is_integer(part.type):
        return _first_integer_rows(part.to_numpy(), column)
    text = column if column.is_text and part.nbytes < 2**31 else column.map(as_strings)
    rows = np.array(pc.index_in(text.to_arrow(), part.cast(text.type)).fill_null(NO_ROW).to_numpy())
    done = 0
    for cells in text.chunks:  # only what matches nothing can be empty: NA may well be a key
        own, done = rows[done : done + len(cells)], done + len(cells)
        lost = own < 0
        if lost.any():
            unknown = select(cells, lost)
            own[lost] = np.where(unknown.empty() if column.numbers is None else unknown.missing(), EMPTY, NO_ROW)
    return rows


def _first_integer_rows(known: Array, column: Column) -> Array:
    states = []

    def read(cells: Cells) -> Array:
        state = np.where(is_missing(cells), EMPTY, 0).astype(np.int8)

        def numbers(filled: Cells) -> Array:
            values, exact = integers(filled, zero_padded=True)
            state[state == 0] = np.where(exact, 0, NO_ROW)
            return values

        states.append(state)
        return read_filled(cells, numbers, 0, np.int64)

    rows = _index_in(column.to_numpy(read, np.int64), known)
    state = np.concatenate([np.zeros(0, np.int8), *states])
    np.copyto(rows, state, where=state < 0)
    return rows


def _index_in(asked: Array, known: Array) -> Array:
    """The first place of each of ``asked`` in ``known``, or `NO_ROW`, as int32."""
    low, high = (int(known.min()), int(known.max())) if len(known) else (0, 0)
    if high - low >= _DENSE * len(known):
        return np.array(pc.index_in(pa.array(asked), pa.array(known)).fill_null(NO_ROW).to_numpy())
    table = np.full(high - low + 2, NO_ROW, np.int32)
    places, firsts = known - low, np.arange(len(known), dtype=np.int32)
    table[places[::-1]] = firsts[::-1]
    places = asked - low
    places[(asked < low) | (asked > high)] = -1
    return table[places]


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))
