"""One column of a table, in chunks, so that converting it takes little memory beyond the result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.datasets.readers.cells import Cells, NumberReader
from gbpipes.kernels.cpu.jit import Array

_CHUNK_ROWS = 1 << 18


@dataclasses.dataclass
class Column:
    """A column's values, with what messages need to point at a row."""

    name: str
    """As ``table.column``."""
    chunks: list[Cells]
    """At least one, all of one Arrow type."""
    numbers: NumberReader | None = None
    """Only for a column of a text file, whose cells are all strings, whatever they mean."""
    day_first: bool | None = None

    @classmethod
    def of(cls, table: str, name: str, values: Any) -> Column:
        """Wrap an Arrow array, which may be chunked."""
        arrays = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
        chunks, done = [], 0
        for array in [array for array in arrays if len(array)] or [pa.array([], values.type)]:
            array = _plain(array)
            for start in range(0, max(len(array), 1), _CHUNK_ROWS):
                part = array[start : start + _CHUNK_ROWS]
                chunks.append(Cells(part, repr(name), f"Table {table!r}, row", range(done, done + len(part))))
                done += len(part)
        return cls(f"{table}.{name}", chunks)

    def __len__(self) -> int:
        return sum(map(len, self.chunks))

    @property
    def type(self) -> Any:
        """The Arrow type."""
        return self.chunks[0].values.type

    @property
    def is_text(self) -> bool:
        """Whether the values are strings."""
        return self.chunks[0].is_text

    @property
    def is_list(self) -> bool:
        """Whether each value is a list."""
        return bool(
            pa.types.is_list(self.type) or pa.types.is_large_list(self.type) or pa.types.is_fixed_size_list(self.type)
        )

    def map(self, convert: Callable[[Any], Any]) -> Column:
        """The column with ``convert`` applied to each chunk's Arrow array."""
        chunks = [dataclasses.replace(cells, values=convert(cells.values)) for cells in self.chunks]
        return dataclasses.replace(self, chunks=chunks)

    def decoded(self) -> Column:
        """The column with values in place of dictionary codes."""
        return self.map(lambda values: _plain(values.dictionary_decode())) if self.is_dictionary else self

    @property
    def is_dictionary(self) -> bool:
        """Whether the table itself declares the column categorical."""
        return bool(pa.types.is_dictionary(self.type))

    def to_numpy(self, convert: Callable[[Cells], Array], dtype: Any, row_shape: tuple[int, ...] = ()) -> Array:
        """A new array, filled with ``convert`` of each chunk."""
        result, done = np.empty((len(self), *row_shape), dtype), 0
        for cells in self.chunks:
            if len(cells):
                result[done : done + len(cells)] = convert(cells)
            done += len(cells)
        return result

    def to_arrow(self) -> Any:
        """All values as a chunked Arrow array."""
        return pa.chunked_array([cells.values for cells in self.chunks], self.type)

    def place(self, row: int) -> str:
        """Where a row is, for a message: its line in a file, or its number in a table."""
        for cells in self.chunks:
            if row < len(cells):
                break
            row -= len(cells)
        return f"{cells.place} {cells.numbers[row]}"

    def flattened(self) -> tuple[Column, Array]:
        """For a column of lists, the column of their entries, and each row's number of them."""
        lengths = self.to_numpy(lambda cells: _lengths(cells.values), np.int64)
        chunks = []
        for cells in self.chunks:
            numbers: Any = np.repeat(_as_array(cells.numbers), _lengths(cells.values))
            chunks.append(dataclasses.replace(cells, values=_plain(cells.values.flatten()), numbers=numbers))
        return dataclasses.replace(self, chunks=chunks).decoded(), lengths

    def split(self, separator: str) -> Column:
        """A column of text such as ``a|b`` as lists of strings."""

        def lists(values: Any) -> Any:
            parts = pc.split_pattern(as_strings(values), separator)
            return type(parts).from_arrays(parts.offsets, pc.utf8_trim_whitespace(parts.values))

        return self.decoded().map(lists)


def select(cells: Cells, wanted: Array) -> Cells:
    """The cells for which ``wanted`` is true."""
    if wanted.all():
        return cells
    numbers = _as_array(cells.numbers)[wanted]
    return dataclasses.replace(cells, values=cells.values.filter(pa.array(wanted)), numbers=numbers)


def read_filled(cells: Cells, read: Callable[[Cells], Array], gap: Any, dtype: Any) -> Array:
    """``read`` of the cells that hold a value, and ``gap`` for those that are empty or say such as ``NULL``."""
    result, filled = np.full(len(cells), gap, dtype), ~is_missing(cells)
    if filled.any():
        result[filled] = read(select(cells, filled))
    return result


def is_missing(cells: Cells) -> Array:
    """`Cells.missing`, which is slow on text, asked only about the cells that are short enough to be a word for it."""
    missing = np.array(cells.empty())
    if cells.is_text:
        short = pc.less_equal(pc.binary_length(cells.values), 4)
        words = pc.and_(short, pc.invert(pc.ascii_is_decimal(cells.values))).fill_null(False)
        asked = words.to_numpy(zero_copy_only=False)
        missing[asked] = select(cells, asked).missing()
    return missing


def as_strings(values: Any) -> Any:
    """Any values as large strings, with nulls empty. Dates and times are spelt one way, whatever their type."""
    if pa.types.is_date(values.type) or pa.types.is_timestamp(values.type):
        in_utc = values.cast(pa.timestamp(getattr(values.type, "unit", "ms")))
        text = pc.replace_substring_regex(in_utc.cast(pa.large_string()), r"(\.\d*?)0*$", r"\1")
        return pc.replace_substring_regex(text, r"( 00:00:00)?\.?$", "").fill_null("")
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    if "binary" not in str(values.type):
        try:
            return values.cast(pa.large_string()).fill_null("")
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass
    spelt = ("" if v is None else v.hex() if isinstance(v, bytes) else str(v) for v in values.to_pylist())
    return pa.array(spelt, pa.large_string())


def _plain(values: Any) -> Any:
    """The values in a type that Arrow's functions take."""
    kind = values.type
    if str(kind) == "extension<arrow.uuid>":
        return pa.array((None if v is None else str(v) for v in values.to_pylist()), pa.large_string())
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(values.storage)
    if pa.types.is_dictionary(kind) and str(kind.value_type) == "string_view":
        return pa.DictionaryArray.from_arrays(values.indices, _plain(values.dictionary))
    if pa.types.is_float16(kind):
        return pa.array(values.to_numpy(zero_copy_only=False).astype(np.float32))
    wider = {"string_view": pa.large_string(), "binary_view": pa.large_binary(), "null": pa.float64()}
    return values.cast(wider[str(kind)]) if str(kind) in wider else values


def _lengths(lists: Any) -> Array:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _as_array(numbers: Any) -> Any:
    return np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else np.asarray(numbers)
