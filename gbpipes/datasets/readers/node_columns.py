"""Choosing which columns of a table of nodes hold the IDs, the label and the features."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.datasets.notes import Notes, listed
from gbpipes.datasets.readers import headings, tools, vectors
from gbpipes.datasets.readers.cells import (
    Cells,
    are_numbers,
    as_text,
    integers,
    matches,
    stacked,
)
from gbpipes.datasets.readers.options import as_list
from gbpipes.datasets.readers.tables import Table
from gbpipes.datasets.readers.vectors import is_list
from gbpipes.kernels.cpu.jit import Array


def key_column(table: Table, options: Mapping[str, Any], notes: Notes, lists_nodes: bool = False) -> int | None:
    """The column that says which node a row is of, if any. A lone column is that only if the file ``lists_nodes``."""
    given = options.get("id")
    if given is not None:
        return None if given is False else table.find("id", given, notes)
    if "id" in (usual := tools.hints_for(table, tools.NODE_TOOLS).columns):
        return usual["id"]
    chosen = [c for role in ("features", "label") for c in as_list(options.get(role)) if c is not False]
    taken = set(table.find_all("features or label", chosen))
    free = [column for column in table.columns if column not in taken]
    named = [column for column in free if headings.is_node_id(table.name(column))]
    leading = [c for c in free[:2] if table.names and not headings.is_row_number(table.name(c))][:1]
    if named or (leading and headings.is_some_id(table.name(leading[0]))):
        first_is_id = leading and headings.is_some_id(table.name(leading[0]))
        return leading[0] if first_is_id else min(named, key=lambda c: "name" in headings.words(table.name(c)))
    if not free or free[0] != table.columns[0] or (len(table.columns) == 1 and not lists_nodes):
        return None
    first = table.first_cells(free[:2])
    if not first:
        return free[0]
    after_index = [c for c in leading if c != free[0] and not headings.is_one_of(table.name(c), headings.LABEL)]
    for column in after_index:
        if not is_numeric(first[column]) and len(pc.unique(first[column].values)) == len(first[column]):
            return column
    cells = first[free[0]]
    is_feature = is_list(cells) or vectors.holds_vectors(cells) or pa.types.is_floating(cells.values.type)
    return None if is_feature or (are_numbers(cells).all() and matches(as_text(cells), "[.,]").any()) else free[0]


def is_numeric(cells: Cells) -> bool:
    """Whether most values are numbers, so that the others are faults rather than text."""
    if is_list(cells) or not cells.is_text:
        kind = cells.values.type.value_type if is_list(cells) else cells.values.type
        return any(
            is_a(kind) for is_a in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
        )
    return bool(_shares([cells])[0][0])


def _shares(columns: list[Cells]) -> tuple[Array, Array]:
    """For each column of text, whether most values are numbers, and whether any may be a vector."""
    cells, shape = stacked(columns), (len(columns), -1)
    with contextlib.suppress(pa.ArrowInvalid):  # the usual case, and far quicker
        if pc.all(pc.is_finite(cells.values.cast(pa.float64())), min_count=0).as_py():
            return np.ones(len(columns), bool), np.zeros(len(columns), bool)
    numbers = matches(cells.values, r"(?i)^([-+]?[\d.,'\pZ]*\d[.,]?(e[-+]?\d+)?|true|false)$").reshape(shape)
    several = matches(cells.values, r"[\[({]|[\s,;|].*[\s,;|]|\d[\s;|]|\..*,.*\.|,[-+]|\.\d*,|,\d{1,2}\.").reshape(
        shape
    )
    return 2 * numbers.sum(1) >= (~cells.missing()).reshape(shape).sum(1), several.sum(1) > 0


class Columns(NamedTuple):
    """The columns of a table that are read."""

    key: int | None
    label: int | None
    features: list[int]
    widths: dict[int, int]
    """For each feature column of vectors, their length, or 0 if they have different lengths."""


def choose_columns(table: Table, options: Mapping[str, Any], notes: Notes) -> Columns:
    """The columns that ``options`` name, and a guess at the others, whose doubts go to ``notes``."""
    key, label, features = key_column(table, options, notes), options.get("label"), options.get("features")
    chosen = table.find_all("features", as_list(None if features is False else features), notes)
    hints = tools.hints_for(table, tools.NODE_TOOLS)
    taken = {key, *chosen, *hints.ignored}
    free = [column for column in table.columns if column not in taken]
    if label is None:
        named = [
            c for c in free if headings.is_one_of(table.name(c), headings.LABEL) or c == hints.columns.get("label")
        ]
        captions = [column for column in named[:1] if _is_caption(table, column, column in hints.captions, notes)]
        label, free = next(iter(named[len(captions) :]), None), [c for c in free if c not in captions]
    else:
        label = None if label is False else table.find("label", label, notes)
    free = [c for c in free if c != label and not (table.names and headings.is_row_number(table.name(c)))]
    if features is None:
        names = {column: table.name(column) for column in free}
        chosen = [
            c for c in free if not (headings.is_some_id(names[c]) or (key is None and headings.is_node_id(names[c])))
        ]
        chosen = [column for column in chosen if column not in hints.captions]
    first = table.first_cells(chosen) if chosen else {}
    numeric, widths = _kinds(first)
    if features is None:
        ragged = [column for column, width in widths.items() if not width and len(numeric) > 1]
        chosen = [column for column in chosen if not first or (column in numeric and column not in ragged)]
        unread = sorted({*free} - {*chosen})
        if lost := [c for c in unread if c in ragged or (c in first and vectors.may_hold_vectors(first[c]))]:
            notes.doubt(
                f"Not read from {table.path}: column {table.labels(lost)}, whose cells seem to be "
                "vectors, but not of numbers and of one length. Choose the columns to read with features=."
            )
        if others := [table.name(column) or column for column in unread if column not in lost]:
            tell = notes.doubt if not chosen and label is None and "label" not in options else notes.fact
            tell(f"Not read from {table.path}, being text or IDs: column {listed(others, 20)}.")
    if key is not None and options.get("id") is None and (rival := _rival_key(table, key, free)) is not None:
        notes.doubt(
            f"The rows of {table.path} were joined to the nodes by column {table.label(key)}, not by "
            f"{table.label(rival)}. Choose with id=."
        )
    if key is None and options.get("id") is None:
        notes.fact(f"{table.path} has no column of IDs, so its rows are taken to be in the order of the nodes' IDs.")
    return Columns(key, label, chosen, widths)


def _kinds(first: dict[int, Cells]) -> tuple[set[int], dict[int, int]]:
    """The columns that hold numbers or vectors of them, and the `Columns.widths` of the latter."""
    text = [column for column, cells in first.items() if cells.is_text]
    numbers, several = _shares([first[column] for column in text]) if text else ((), ())
    lists = [c for c, maybe in zip(text, several) if maybe and vectors.holds_vectors(first[c])]
    numeric = {*lists, *(column for column, mostly in zip(text, numbers) if mostly)}
    others = sorted(first.keys() - set(text))
    numeric |= {column for column in others if is_numeric(first[column])}
    widths = {}
    for column in [*lists, *(column for column in others if column in numeric and is_list(first[column]))]:
        cells = vectors.as_lists(first[column])
        lengths = np.unique(vectors.lengths_of(cells)[~cells.empty()])
        are_indices = len(lengths) > 1 and integers(vectors.flattened(cells))[1].all()
        widths[column] = 0 if are_indices else max(1, int(vectors.lengths_of(cells)[(~cells.empty()).argmax()]))
        if len(lengths) > 1 and not are_indices and cells is not first[column]:
            numeric.discard(column)
    return numeric, widths


def _is_caption(table: Table, column: int, likely: bool, notes: Notes) -> bool:
    """Warn if nearly every row has a label of its own. If captions are ``likely``, say that it is one."""
    cells = table.first_cells([column]).get(column)
    if cells is None or not (cells.is_text or (likely and pa.types.is_integer(cells.values.type))):
        return False
    values = cells.values.filter(pa.array(~cells.missing()))
    if 10 * len(pc.unique(values)) < 8 * len(values) or len(values) < (2 if likely else 20):
        return False
    if is_numeric(cells) and not (likely and integers(cells)[1].all()):
        return False
    is_caption = likely and len(values) >= 8
    notes.doubt(
        f"Column {table.label(column)} of {table.path} differs in nearly every row, as captions do, "
        f"{'so it was not' if is_caption else 'but it was'} read as classes. Name the column of classes with label=, "
        "or pass label=False."
    )
    return is_caption


def _rival_key(table: Table, key: int, free: list[int]) -> int | None:
    """A column such as ``user_id`` with distinct values, where the key is numbers chosen only for coming first."""
    name, ids = table.name(key), [column for column in free if headings.is_some_id(table.name(column))]
    if headings.is_node_id(name) or headings.is_some_id(name):
        return None
    first = table.first_cells([key, *ids, *free[:1]])
    if not first or not is_numeric(first[key]):
        return None
    named = [column for column in ids if not is_list(first[column])]
    if table.names and headings.is_row_number(name):  # an index may be left over from shuffling or filtering
        named += [c for c in free[:1] if not is_list(first[c]) and is_numeric(first[c]) and integers(first[c])[1].all()]
    return next((column for column in named if len(pc.unique(first[column].values)) == len(first[column])), None)
