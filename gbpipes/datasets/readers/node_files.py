"""Reading one file of node features and labels. Rows stay in the file's order."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.core.errors import BadTypeError, BadValueError, UnknownNameError, as_path, describe
from gbpipes.core.progress import Progress
from gbpipes.datasets.notes import Notes, counted, listed
from gbpipes.datasets.readers import arrays, headings
from gbpipes.datasets.readers.cells import Cells, NumberReader, are_numbers, as_float32, as_text, integers, matches
from gbpipes.datasets.readers.edge_files import WEIGHT, EdgeFile
from gbpipes.datasets.readers.options import TextOptions, as_list, take_text_options
from gbpipes.datasets.readers.streams import text_blocks
from gbpipes.datasets.readers.tables import ParquetTable, Table, TextTable, arrow_of, format_of
from gbpipes.datasets.spool import Spool
from gbpipes.features.sparse import SparseFeature, sparse_from_entries
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.folder import BadFileError

COLUMN_OPTIONS = ("id", "features", "label", "fill")


@dataclasses.dataclass
class NodeRows:
    """The node names, features and labels in a file, with ``count`` rows each."""

    count: int
    keys: Cells | None = None
    """Each row's node name. If ``None``, row i is about the node that is written as i in the files of edges."""
    features: Array | SparseFeature | None = None
    feature_names: list[str] | None = None
    labels: Cells | None = None
    label_reader: Any = None


def read_rows(path: Path, options: Mapping[str, Any], notes: Notes, show: bool, scratch: Path | None) -> NodeRows:
    """Read a file. Features from a table are kept in the file ``scratch``, if there is one, and not in memory."""
    text, kind = take_text_options(options, COLUMN_OPTIONS), format_of(path)
    text.doubt_unused(path, kind, notes)
    key, label = options.get("id"), options.get("label")
    if not isinstance(options.get("fill", 0), Real):
        raise BadTypeError(f"fill must be a number, but is {describe(options['fill'])}.")
    if kind in ("text", "parquet"):
        return _from_table(_open_table(path, kind, text, options, notes), options, notes, show, scratch)
    if "fill" in options:
        raise BadValueError(f"fill is for the empty cells of a table, but {path} is not one. Leave fill out.")
    if key is not None and key is not False:  # 0 is a position
        raise BadValueError(f"id is {key!r}, but {path} has no column of IDs to choose. Leave id out.")
    if kind == "numpy":
        return _from_numpy(path, options, notes)
    if options.get("features") is not None or (label is not None and label is not False):
        raise BadValueError(f"{path} has no columns to choose from. Leave out features and label.")
    rows = _from_json(path, text, notes) if kind == "json" else _from_matrix_market(path, text, notes)
    return dataclasses.replace(
        rows, keys=None if key is False else rows.keys, labels=None if label is False else rows.labels
    )


def node_keys(source: Any, notes: Notes) -> Iterator[Cells]:
    """The nodes in a list of names, in a file, or in each file of a list."""
    entries = as_list(source)
    if not isinstance(source, (str, os.PathLike, Mapping)) and not any(
        isinstance(entry, (os.PathLike, Mapping)) for entry in entries
    ):
        if entries and all(isinstance(entry, str) and os.path.isfile(entry) for entry in entries):
            notes.doubt(f"nodes has {listed(entries)}, which were taken for names. To read those files, pass Paths.")
        names = arrow_of(list(source) if isinstance(source, (list, tuple, range, set)) else np.asarray(source), "nodes")
        yield Cells(names, "0", "nodes, entry", range(len(names)))
        return
    for entry in entries:
        options = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
        path = as_path("nodes", options.pop("path", None))
        kind = format_of(path)
        if kind in ("text", "parquet"):
            table = _open_table(path, kind, take_text_options(options, COLUMN_OPTIONS), options, notes)
            key = _key_column(table, options, lists_nodes=not options.keys() & {"label", "features"})
            done = 0
            for (cells,) in table.chunks([table.columns[0] if key is None else key], list, lambda _: None):
                counting = pa.array(np.arange(done, done + len(cells), dtype=np.int64))
                yield cells if key is not None else dataclasses.replace(cells, values=counting)
                done += len(cells)
        else:
            rows = read_rows(path, options, notes, False, None)
            yield rows.keys or _cells(path, "0", np.arange(rows.count, dtype=np.int64))


def _cells(path: Path, column: str, values: Any) -> Cells:
    return Cells(arrow_of(values, path), column, f"{path}, row", range(len(values)))


def _open_table(path: Path, kind: str, text: TextOptions, options: Mapping[str, Any], notes: Notes) -> Table:
    if kind == "parquet":
        return ParquetTable(path, text)
    wanted = [c for role in ("id", "features", "label") for c in as_list(options.get(role)) if isinstance(c, str)]
    return TextTable(path, text, wanted, notes)


def _key_column(table: Table, options: Mapping[str, Any], lists_nodes: bool = False) -> int | None:
    given = options.get("id")
    if given is not None:
        return None if given is False else table.find("id", given)
    chosen = [c for role in ("features", "label") for c in as_list(options.get(role)) if c is not False]
    taken = {table.find("features or label", column) for column in chosen}
    free = [column for column in table.columns if column not in taken]
    named = [column for column in free if headings.is_node_id(table.name(column))]
    leading = [c for c in free[:2] if table.names and not headings.is_row_number(table.name(c))][:1]
    if named or (leading and headings.is_some_id(table.name(leading[0]))):
        first_is_id = leading and headings.is_some_id(table.name(leading[0]))
        return leading[0] if first_is_id else min(named, key=lambda c: "name" in headings.words(table.name(c)))
    if not free or free[0] != table.columns[0] or (len(table.columns) == 1 and not lists_nodes):
        return None
    first = table.first_cells()
    if not first:
        return free[0]
    after_index = [c for c in leading if c != free[0] and not headings.is_one_of(table.name(c), headings.LABEL)]
    for column in after_index:
        if not _is_numeric(first[column]) and len(pc.unique(first[column].values)) == len(first[column]):
            return column
    cells = first[free[0]]
    is_feature = _is_list(cells) or pa.types.is_floating(cells.values.type)
    return None if is_feature or (are_numbers(cells).all() and matches(as_text(cells), "[.,]").any()) else free[0]


def _is_list(cells: Cells) -> bool:
    return hasattr(cells.values.type, "value_type")


def _is_numeric(cells: Cells) -> bool:
    """Whether most values are numbers, so that the others are faults rather than text."""
    if _is_list(cells) or not cells.is_text:
        kind = cells.values.type.value_type if _is_list(cells) else cells.values.type
        return any(
            is_a(kind) for is_a in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
        )
    numbers = matches(cells.values, r"(?i)^([-+]?[\d.,' ]*\d[.,]?(e[-+]?\d+)?|true|false)$")
    return 2 * numbers.sum() >= (~cells.missing()).sum()


def _choose_columns(table: Table, options: Mapping[str, Any], notes: Notes) -> tuple[int | None, int | None, list[int]]:
    key, label, features = _key_column(table, options), options.get("label"), options.get("features")
    chosen = [table.find("features", column) for column in as_list(None if features is False else features)]
    free = [column for column in table.columns if column != key and column not in chosen]
    if label is None:
        label = next((c for c in free if headings.is_one_of(table.name(c), headings.LABEL)), None)
    else:
        label = None if label is False else table.find("label", label)
    free = [c for c in free if c != label and not (table.names and headings.is_row_number(table.name(c)))]
    if features is None:
        first = table.first_cells()
        ids = [
            c
            for c in free
            if headings.is_some_id(table.name(c)) or (key is None and headings.is_node_id(table.name(c)))
        ]
        chosen = [c for c in free if c not in ids and (not first or _is_numeric(first[c]))]
        unread = [table.name(column) or column for column in free if column not in chosen]
        if unread:
            tell = notes.doubt if not chosen and label is None and "label" not in options else notes.fact
            tell(f"Not read from {table.path}, being text or IDs: column {listed(unread, 20)}.")
    if key is not None and options.get("id") is None and (rival := _rival_key(table, key, free)) is not None:
        notes.doubt(
            f"The rows of {table.path} were joined to the nodes by column {table.label(key)}, not by "
            f"{table.label(rival)}. Choose with id=."
        )
    if key is None and options.get("id") is None:
        notes.fact(f"{table.path} has no column of IDs, so its rows are taken to be in the order of the nodes' IDs.")
    return key, label, chosen


def _rival_key(table: Table, key: int, free: list[int]) -> int | None:
    """A column such as ``user_id`` with distinct values, where the key is numbers chosen only for coming first."""
    name, first = table.name(key), table.first_cells()
    if not first or headings.is_node_id(name) or headings.is_some_id(name) or not _is_numeric(first[key]):
        return None
    named = [column for column in free if headings.is_some_id(table.name(column)) and not _is_list(first[column])]
    if table.names and headings.is_row_number(name):  # an index may be left over from shuffling or filtering
        named += [
            c for c in free[:1] if not _is_list(first[c]) and _is_numeric(first[c]) and integers(first[c])[1].all()
        ]
    return next((column for column in named if len(pc.unique(first[column].values)) == len(first[column])), None)


def _from_table(table: Table, options: Mapping[str, Any], notes: Notes, show: bool, scratch: Path | None) -> NodeRows:
    key, label, features = _choose_columns(table, options, notes)
    whole = [column for column in (key, label) if column is not None]
    columns = [*whole, *features] or table.columns[:1]
    kept: list[list[Cells]] = [[] for _ in whole]
    readers, spool = [table.number_reader() for _ in features], Spool(scratch)
    fill, count, gaps = float(options.get("fill", 0.0)), 0, 0
    widths: list[int] = []
    first_gap = ""
    with Progress("Reading nodes", table.path.stat().st_size, "B", show) as progress:
        for chunk in table.chunks(columns, list, progress.part(table.path.stat().st_size)):
            if not len(chunk[0]):
                continue
            count += len(chunk[0])
            for pieces, cells in zip(kept, chunk):
                pieces.append(cells)
            if features:
                blocks = [_numbers(cells, read) for cells, read in zip(chunk[len(whole) :], readers)]
                widths = widths or [block.shape[1] for block in blocks]
                for cells, block, width in zip(chunk[len(whole) :], blocks, widths):
                    cells.refuse(np.array([block.shape[1] != width]), f"does not have {width} values, as others do.")
                rows = np.concatenate(blocks, axis=1)
                empty = np.isnan(rows)
                if empty.any() and not gaps:
                    first_gap = f"{chunk[0].place} {chunk[0].numbers[int(empty.any(axis=1).argmax())]}"
                gaps += int(empty.sum())
                rows[empty] = fill
                spool.append(rows)
    if count == 0:
        raise BadFileError(f"{table.path} has no rows.")
    if gaps:
        (notes.fact if "fill" in options else notes.doubt)(
            f"{counted(gaps, 'missing feature value')} became {fill:g}, the first in {first_gap}. fill= sets another."
        )
    names = [table.name(column) or str(column) for column in features]
    names = [name if width == 1 else f"{name}[{i}]" for name, width in zip(names, widths) for i in range(width)]
    joined = {column: _concatenated(pieces) for column, pieces in zip(whole, kept)}
    rows_of_features = spool.whole() if features else None
    return NodeRows(count, joined.get(key), rows_of_features, names or None, joined.get(label), table.number_reader())  # type: ignore[arg-type]


def _numbers(cells: Cells, read: Any) -> Array:
    """A column, or a column of lists, as a float32 matrix."""
    if not _is_list(cells):
        return as_float32(cells, read(cells))[:, None]
    lengths = pc.list_value_length(cells.values).fill_null(-1).to_numpy()
    cells.refuse(lengths != max(lengths[0], 1), f"does not have {max(lengths[0], 1)} values, as the first list does.")
    flat = dataclasses.replace(cells, values=cells.values.flatten(), numbers=np.repeat(cells.numbers, lengths))  # type: ignore[arg-type]
    return as_float32(flat, read(flat)).reshape(len(cells), -1)


def _concatenated(pieces: list[Cells]) -> Cells:
    values = [cells.values.cast(pa.large_string()) if cells.is_text else cells.values for cells in pieces]
    numbers = [np.arange(n.start, n.stop) if isinstance(n, range) else n for n in (cells.numbers for cells in pieces)]
    return dataclasses.replace(pieces[0], values=pa.concat_arrays(values), numbers=np.concatenate(numbers))  # type: ignore[arg-type]


def _from_numpy(path: Path, options: Mapping[str, Any], notes: Notes) -> NodeRows:
    loaded, features, label = arrays.load_numpy(path), options.get("features"), options.get("label")
    if not isinstance(loaded, dict):
        if features is not None or (label is not None and label is not False and label != 0):
            raise BadValueError(f"{path} is one array: all features, or with label=0 all labels. Leave out the rest.")
        loaded = {"labels" if label is not None and label is not False else "features": loaded}
        label = None
    matrices = {prefix.rstrip("_.") or "features": prefix for prefix in arrays.sparse_prefixes(loaded)}
    keys = [*matrices, *loaded]

    def pick(option: str, given: Any, usual: set[str]) -> str | None:
        if given is None:
            return next((key for key in keys if headings.words(key)[-1:] and headings.words(key)[-1] in usual), None)
        if given is not False and given not in keys:
            raise UnknownNameError(f"{option} is {given!r}, but {path} holds {listed(keys, 20)}.")
        return given or None

    label = pick("label", label, {"label", "labels", "y"})
    features = pick("features", features, {"feat", "feats", "features", "x", "attr"})
    if features is None and label is None:
        if len(keys) != 1:
            raise BadFileError(f"{path} holds {listed(keys, 20)}. Name the arrays to read with features= and label=.")
        features = keys[0]
    rows = NodeRows(0)
    if features in matrices:
        rows.features = sparse_from_entries(*arrays.sparse_entries(path, loaded, matrices[features]))
        rows.count = rows.features.count()
    elif features is not None:
        table = rows.features = loaded[features]
        if table.ndim == 0 or table.dtype.kind not in "biuf":
            raise BadFileError(f"{path} must hold a row of numbers for each node, but has {table.dtype} {table.shape}.")
        rows.count = len(table)
    if label is not None:
        values = loaded[label]
        if values.ndim == 0 or values.size != len(values) or (features is not None and len(values) != rows.count):
            raise BadFileError(f"{path} must hold one label for each node, but they have the shape {values.shape}.")
        rows.labels, rows.count = _cells(path, repr(label), values.reshape(-1)), len(values)
    if len(loaded) > 1:
        notes.fact(f"Read from {path}: {listed([key for key in (features, label) if key is not None])}.")
    for key in loaded:
        if (
            key not in (features, label)
            and headings.is_node_id(key)
            and loaded[key].shape == (rows.count,)
            and not np.array_equal(loaded[key], np.arange(rows.count))
        ):
            notes.doubt(f"{key!r} in {path} was not read: row i is about node i. To join by it, save a table.")
    if splits := [key for key in loaded if {"train", "test"} & set(headings.words(key))]:
        notes.fact(f"The split in {path} ({listed(splits)}) is not read.")
    return rows


def _from_matrix_market(path: Path, options: TextOptions, notes: Notes) -> NodeRows:
    file = EdgeFile(path, dataclasses.asdict(options), notes)
    chunks = list(file.chunks(False, lambda _: None))
    rows, columns = (np.concatenate([np.zeros(0, np.int64), *(c.ends[i].plain for c in chunks)]) for i in (0, 1))  # type: ignore[list-item]
    weighted = chunks and WEIGHT in file.attribute_names
    values = np.concatenate([c.attributes[WEIGHT] for c in chunks]) if weighted else np.ones(len(rows), np.float32)
    return NodeRows(file.sizes[0], features=sparse_from_entries(rows, columns, values, file.sizes))


def _from_json(path: Path, options: TextOptions, notes: Notes) -> NodeRows:
    """Read a JSON object that maps each node to its label, its feature vector, or its non-zero features' indices."""
    try:
        text = b"".join(block.data for block in text_blocks(path, options.encoding, notes))
        pairs = json.loads(text, object_pairs_hook=tuple)  # a dict would hide a repeated key
    except json.JSONDecodeError as error:
        raise BadFileError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}.") from None
    if not isinstance(pairs, tuple) or not pairs or isinstance(pairs[0][1], tuple):
        raise BadFileError(f'{path} must map each node to a label or a list of numbers, as in {{"7": [0, 12]}}.')
    keys, values = ([*column] for column in zip(*pairs))
    place, numbers = f"{path}, entry", range(1, len(keys) + 1)
    rows = NodeRows(len(keys), Cells(pa.array(keys), "key", place, numbers))
    cells = Cells(arrow_of(values, path), "value", place, numbers)
    if not _is_list(cells):
        return dataclasses.replace(rows, labels=cells)
    if not _is_numeric(cells):
        raise BadFileError(f"{path} must hold lists of numbers, but has {cells.values.type}.")
    lengths = pc.list_value_length(cells.values).fill_null(0).to_numpy()
    flat = Cells(cells.values.flatten(), "value", place, np.repeat(numbers, lengths))  # type: ignore[arg-type]
    flat.refuse(flat.empty(), "is not a number.")
    columns, exact = integers(flat)
    if not exact.all() or (lengths == lengths[0]).all():
        if pa.types.is_integer(flat.values.type):
            notes.fact(f"All lists in {path} have {lengths[0]} integers, so they are read as the features' values.")
        return dataclasses.replace(rows, features=_numbers(cells, NumberReader(None, False)))
    flat.refuse(columns < 0, "is not the number of a feature, as lists of different lengths must hold.")
    width = int(columns.max()) + 1
    owners, columns = np.unique(np.stack([np.repeat(np.arange(len(keys)), lengths), columns]), axis=1)
    features = sparse_from_entries(owners, columns, np.ones(len(columns), np.float32), (len(keys), width))
    return dataclasses.replace(rows, features=features)
