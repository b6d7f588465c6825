"""Columns whose cells hold vectors, as Arrow lists or as text such as ``0,1,0`` and ``[0.5 1.5]``."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.datasets.readers.cells import Cells, are_numbers, as_float32, integers, matches
from gbpipes.features.sparse import SparseFeature, sparse_from_entries
from gbpipes.kernels.cpu.jit import Array

_NUMBER = r"(?:np\.\w+\()?(?:[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|true|false)\)?"
_BARE = rf"{_NUMBER}(?:[\s,;|]+{_NUMBER})*"
_OPENING, _CLOSING = r"^(?:\w+\()?[\[({]+\s*", r"[\s,]*[\])}]+(?:,\s*dtype=[\w.]+\))?$"


def is_list(cells: Cells) -> bool:
    """Whether the cells are Arrow lists."""
    return hasattr(cells.values.type, "value_type")


def holds_vectors(cells: Cells) -> bool:
    """Whether most cells are vectors written as text. ``1,5`` and ``1,234,567`` are numbers."""
    if not cells.is_text:
        return False
    bracketed = matches(cells.values, rf"(?i){_OPENING}(?:{_BARE})?{_CLOSING}")
    bracketed &= ~matches(cells.values, r"^\([^\s,;|]*\)$")  # a remark, or an accountant's minus
    bare = matches(cells.values, rf"(?i)^{_NUMBER}[\s,;|]+{_BARE}$") & ~are_numbers(cells)
    return 2 * (bracketed | bare).sum() >= max(1, (~cells.missing()).sum())


def may_hold_vectors(cells: Cells) -> bool:
    """Whether some cells are meant as vectors, even if they cannot be read, as when NumPy has printed ``...``."""
    if not cells.is_text:
        return pa.types.is_struct(cells.values.type) and cells.values.type.get_field_index("values") >= 0  # Spark's
    return bool(matches(cells.values, rf"(?i){_OPENING}{_NUMBER}[\s,;:]|^{_BARE}[,;|]{_BARE}[,;|]{_BARE}$").any())


def as_lists(cells: Cells) -> Cells:
    """Vectors written as text, as lists of strings. A missing cell is null."""
    if is_list(cells):
        return cells
    text = cells.values
    for bracket in _OPENING, _CLOSING, r"np\.\w+\(|\)":
        text = pc.replace_substring_regex(text, bracket, "")
    for separator in ",;|":
        text = pc.replace_substring(text, separator, " ")
    text = pc.utf8_trim_whitespace(text)
    absent = cells.missing() | pc.equal(text, "").fill_null(True).to_numpy(zero_copy_only=False)
    return dataclasses.replace(cells, values=pc.ascii_split_whitespace(pc.if_else(absent, None, text)))


def lengths_of(lists: Cells) -> Array:
    """The length of each list, which is 0 for a null."""
    return pc.list_value_length(lists.values).fill_null(0).to_numpy()  # type: ignore[no-any-return]


def flattened(lists: Cells) -> Cells:
    """The values of all lists, each with its row's number."""
    numbers = np.repeat(lists.numbers[: len(lists)], lengths_of(lists))  # type: ignore[arg-type]
    return dataclasses.replace(lists, values=lists.values.flatten(), numbers=numbers)


def dense_rows(lists: Cells, read: Any, width: int) -> Array:
    """Lists of ``width`` numbers as a float32 matrix, with NaN in the rows of nulls."""
    present = lists.values.is_valid().to_numpy(zero_copy_only=False)
    lists.refuse(present & (lengths_of(lists) != width), f"does not have {width} values, as the first list does.")
    flat, rows = flattened(lists), np.full((len(lists), width), np.nan, np.float32)
    rows[present] = as_float32(flat, read(flat)).reshape(-1, width)
    return rows


def multi_hot(lists: Cells) -> SparseFeature:
    """Lists of the indices of the features that each row has, as a sparse matrix of ones."""
    flat = flattened(lists)
    columns, exact = integers(flat)
    flat.refuse(~exact | (columns < 0), "is not the number of a feature, as lists of different lengths must hold.")
    owners, columns = np.unique(np.stack([np.repeat(np.arange(len(lists)), lengths_of(lists)), columns]), axis=1)
    shape = len(lists), int(columns.max(initial=0)) + 1
    return sparse_from_entries(owners, columns, np.ones(len(columns), np.float32), shape)
