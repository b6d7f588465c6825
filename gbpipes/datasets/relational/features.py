"""Telling what kind of values a column holds, and turning it into a feature."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from gbpipes.core.errors import BadTypeError
from gbpipes.datasets.notes import Notes, counted
from gbpipes.datasets.readers.cells import Cells, NumberReader, are_numbers, matches
from gbpipes.datasets.relational.column import Column, as_strings, is_missing, read_filled, select
from gbpipes.datasets.relational.keys import NotIntegers, whole_numbers
from gbpipes.datasets.relational.times import NOT_A_TIME, Times
from gbpipes.features.base import Feature
from gbpipes.features.memory import TorchBasedFeature
from gbpipes.features.sparse import SparseFeature
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.folder import BadFileError

_MOSTLY = 0.8  # with this share of numbers or dates, other text is more likely a fault than a category
_DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?([-/.]\d\d?[-/.]|[- ][A-Za-z]{3,9}[- ])\d{4})($|[ T,])"
_FEW_CATEGORIES, _LONGEST_CATEGORY = 100, 64
_SAMPLE_RUNS, _RUN_ROWS, _PARSED_ROWS = 100, 1000, 2000


class Converted(NamedTuple):
    """What a column becomes. Names and text are Arrow arrays of int64 or large strings."""

    feature: Feature | None = None
    categories: Any = None
    text: Any = None


def convert(column: Column, kind: str | None, unit: str, notes: Notes) -> Converted:
    """Convert a column as ``kind``, or as what it seems to be."""
    if kind is not None:
        return _convert(column, kind, unit, notes)
    kind = _kind_of(column)
    if kind is None:
        notes.doubt(
            f"The column {column.name!r} was left out, since its type is {column.type}. Convert it, or say so with "
            f"kinds={{{column.name!r}: 'skip'}}."
        )
        return Converted()
    try:
        return _convert(column, kind, unit, notes)
    except BadFileError as error:
        if not column.is_text:
            raise
        other = _kind_of_words(_sample(column))
        notes.doubt(f"The column {column.name!r} was read as {other!r}, not {kind!r}; kinds= chooses. {error}")
        return _convert(column, other, unit, notes)


def _convert(column: Column, kind: str, unit: str, notes: Notes) -> Converted:
    if column.is_list != (kind == "list") and kind != "text":
        raise BadTypeError(f"The column {column.name!r} has the type {column.type}, so it cannot be a {kind}.")
    if kind == "text":
        return Converted(text=pa.concat_arrays([as_strings(cells.values) for cells in column.decoded().chunks]))
    if kind == "list":
        return _lists(column, notes)
    metadata: dict[str, Any] = {"kind": kind}
    names = None
    if kind == "category":
        values, names = _codes(column)
        metadata["num_categories"] = len(names)
        gaps, gap = int((values < 0).sum()), "the code -1"
    elif kind == "date":
        values, metadata["unit"] = Times(column, unit).values, unit
        gaps, gap = int((values == NOT_A_TIME).sum()), "the least int64"
    else:
        values = _flags(column.decoded()) if kind == "flag" else _numbers(column.decoded(), notes)
        gaps, gap = int(np.isnan(values).sum()) if values.dtype.kind == "f" else 0, "NaN"
    if gaps:
        notes.fact(f"The column {column.name!r} has {gap} for {counted(gaps, 'empty cell')}.")
    return Converted(TorchBasedFeature(values, metadata), names)


def _kind_of(column: Column) -> str | None:
    if column.is_dictionary:
        return "category"
    if column.is_list:
        entry = column.type.value_type
        return None if pa.types.is_nested(entry) else "list"
    if column.is_text:
        sample = _sample(column)
        return (None if column.numbers is None else _kind_of_values(sample)) or _kind_of_words(sample)
    if pa.types.is_boolean(column.type):
        return "flag"
    if pa.types.is_temporal(column.type):
        return None if pa.types.is_interval(column.type) else "date"
    return "number" if _is_number(column.type) else None


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _sample(column: Column) -> Cells:
    """The filled cells of a column of text, or of evenly spaced runs of its rows if it is long."""
    whole = column.to_arrow()
    step = max(_RUN_ROWS, len(whole) // _SAMPLE_RUNS)
    values = pa.concat_arrays(
        [pa.array([], column.type), *(c for i in range(0, len(whole), step) for c in whole[i : i + _RUN_ROWS].chunks)]
    )
    cells = Cells(values, column.name, "row", range(len(values)))
    cells = select(cells, ~cells.empty())
    if not len(cells):  # the few filled cells lie between the runs
        values = whole.filter(pc.greater(pc.binary_length(whole), 0))[: _SAMPLE_RUNS * _RUN_ROWS].chunks
        values = pa.concat_arrays([pa.array([], column.type), *values])
        cells = Cells(values, column.name, "row", range(len(values)))
    return cells


def _kind_of_values(sample: Cells) -> str | None:
    """What the cells of a text file spell, if not words."""
    sample = select(sample, ~is_missing(sample))
    sample = select(sample, np.arange(len(sample)) % (len(sample) // _PARSED_ROWS + 1) == 0)
    if not len(sample):
        return "number"
    if matches(sample.values, r"(?i)^(true|false)$").all():
        return "flag"
    if matches(sample.values, r"^(0\d+|\d{20,})$").any():  # postcodes and serial numbers
        return None
    numbers = are_numbers(sample) | matches(sample.values, r"(?i)^[-+]?inf(inity)?$")
    if numbers.mean() >= _MOSTLY:
        return "number"
    return "date" if matches(sample.values, _DATE).mean() >= _MOSTLY else None


def _kind_of_words(sample: Cells) -> str:
    """Categories are short and repeat."""
    count, distinct = len(sample), pc.count_distinct(sample.values).as_py()
    repeats = 2 * distinct <= count or distinct <= min(0.8 * count, _FEW_CATEGORIES)
    is_short = (pc.mean(pc.utf8_length(sample.values)).as_py() or 0) <= _LONGEST_CATEGORY
    return "category" if repeats and is_short else "text"


def _numbers(column: Column, notes: Notes) -> Array:
    """The column in its own dtype. Integers become float64 if some are missing."""
    kind, read = column.type, column.numbers or NumberReader(None, False)
    if pa.types.is_floating(kind):
        return column.to_numpy(lambda cells: cells.values.to_numpy(zero_copy_only=False), f"f{kind.bit_width // 8}")
    if not (_is_number(kind) or column.is_text or pa.types.is_boolean(kind)):
        raise BadTypeError(f"The column {column.name!r} has the type {kind}, so it cannot be a number.")
    has_gaps = any(is_missing(cells).any() for cells in column.chunks)
    if pa.types.is_integer(kind) and not has_gaps:
        dtype = np.dtype(f"{'i' if pa.types.is_signed_integer(kind) else 'u'}{kind.bit_width // 8}")
        values = column.to_numpy(lambda cells: cells.values.to_numpy(), dtype)
        return values if values.max(initial=0) <= 2**63 - 1 else _wrapped(column, values, notes)
    if column.is_text and not has_gaps and len(column):
        try:
            return column.to_numpy(_written_integers, np.int64)
        except NotIntegers:
            pass
    values = column.to_numpy(lambda cells: read_filled(cells, read, np.nan, np.float64), np.float64)
    large = np.abs(values) > 2.0**53
    if large.any() and (pa.types.is_integer(kind) or (column.is_text and _all_digits(column))):
        notes.doubt(
            f"The column {column.name!r} became float64, which rounds {counted(int(large.sum()), 'integer')} of it. "
            f"Fill in its empty cells, or pass kinds={{{column.name!r}: 'text'}}."
        )
    return values


def _wrapped(column: Column, values: Array, notes: Notes) -> Array:
    notes.doubt(f"The column {column.name!r} has values of 2**63 or more, which are negative as int64.")
    return values.view(np.int64)


def _all_digits(column: Column) -> bool:
    return all((matches(cells.values, r"^[-+]?\d+$") | is_missing(cells)).all() for cells in column.chunks)


def _written_integers(cells: Cells) -> Array:
    """Text without a point or an exponent as int64, so that a column of ``1.0`` and ``2.0`` stays floats."""
    if not pc.all(pc.ascii_is_decimal(pc.ascii_ltrim(cells.values, "-"))).as_py():
        raise NotIntegers
    try:
        return cells.values.cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return whole_numbers(cells)


def _flags(column: Column) -> Array:
    """Booleans, or float32 if some are missing."""

    def read(cells: Cells) -> Array:
        if pa.types.is_boolean(cells.values.type):
            return cells.values.to_numpy(zero_copy_only=False)
        words = pc.ascii_lower(as_strings(cells.values))
        spellings = pa.array(["false", "true", "0", "1", "no", "yes", "n", "y", "f", "t"], words.type)
        found = pc.index_in(words, spellings).fill_null(-1).to_numpy()
        cells.refuse(found < 0, "is neither true nor false.")
        return found % 2

    values = column.to_numpy(lambda cells: read_filled(cells, read, np.nan, np.float32), np.float32)
    return values if np.isnan(values).any() else values.astype(bool)


def _codes(column: Column) -> tuple[Array, Any]:
    """Each cell's int64 code, or -1 if it is empty, and the names: in their declared order, or else sorted."""
    if column.is_dictionary:
        chunks = column.to_arrow().unify_dictionaries().chunks
        codes = np.concatenate([chunk.indices.cast(pa.int64()).fill_null(-1).to_numpy() for chunk in chunks])
        return codes, _as_names(chunks[0].dictionary)
    found = pc.unique(column.to_arrow())
    found = found.filter(pa.array(~Cells(found, column.name, "row", ()).empty()))
    found = found.take(pc.sort_indices(found))
    codes = pc.index_in(column.to_arrow(), found).fill_null(-1)
    return codes.to_numpy().astype(np.int64), _as_names(found)


def _as_names(values: Any) -> Any:
    if _is_number(values.type):
        try:
            return pa.array(np.array(whole_numbers(Cells(values, "", "row", range(len(values))))))
        except NotIntegers:
            pass
    return as_strings(values)


def _lists(column: Column, notes: Notes) -> Converted:
    """Vectors of one length are dense. Other lists are sparse: floats by position, and the rest counted by name."""
    entries, lengths = column.flattened()
    is_float = pa.types.is_floating(entries.type) and len(entries) > 0
    if is_float or (pa.types.is_fixed_size_list(column.type) and _is_number(entries.type)):
        values, width = _numbers(entries, notes), int(lengths.max(initial=0))
        if (lengths == width).all():
            return Converted(TorchBasedFeature(values.reshape(len(lengths), width), {"kind": "vector"}))
        indptr = np.concatenate([[0], np.cumsum(lengths)])
        places = np.arange(len(values)) - np.repeat(indptr[:-1], lengths)
        return Converted(SparseFeature((indptr, places, torch.from_numpy(values)), width, {"kind": "vector"}))
    codes, names = _codes(entries)
    filled = codes >= 0
    indptr = np.concatenate([[0], np.cumsum(filled)])[np.concatenate([[0], np.cumsum(lengths)])]
    metadata = {"kind": "list", "num_categories": len(names)}
    return Converted(SparseFeature((indptr, codes[filled], None), len(names), metadata), names)
