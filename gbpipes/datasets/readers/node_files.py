"""Reading one file of node features and labels. Rows stay in the file's order."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gbpipes.core.errors import BadTypeError, BadValueError, UnknownNameError, as_path, describe
from gbpipes.core.progress import Progress
from gbpipes.datasets.columns import NameOrPosition
from gbpipes.datasets.notes import Notes, counted, listed
from gbpipes.datasets.readers import arrays, headings, markup, vectors
from gbpipes.datasets.readers.cells import (
    Cells,
    NumberReader,
    as_float32,
    integers,
    stacked,
)
from gbpipes.datasets.readers.edge_files import WEIGHT, EdgeFile
from gbpipes.datasets.readers.folders import PartsTable, parts_of, with_constants
from gbpipes.datasets.readers.node_columns import choose_columns, is_numeric, key_column
from gbpipes.datasets.readers.options import TextOptions, as_list, take_text_options
from gbpipes.datasets.readers.streams import whole_text
from gbpipes.datasets.readers.tables import ParquetTable, Table, TextTable, arrow_of, format_of
from gbpipes.datasets.readers.vectors import is_list
from gbpipes.datasets.spool import Spool
from gbpipes.features.sparse import SparseFeature, sparse_from_entries
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.folder import BadFileError

COLUMN_OPTIONS = ("id", "features", "label", "fill", "no_label")
MOST_NESTING = 100
_WIDE = 64  # columns, from which a table's are parsed together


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
    no_label: list[Any] | None = None
    """The values that stand for no label, if the caller has said."""


def read_rows(path: Path, options: Mapping[str, Any], notes: Notes, show: bool, scratch: Path | None) -> NodeRows:
    """Read a file. Features from a table are kept in the file ``scratch``, if there is one, and not in memory."""
    rows = _read_rows(path, options, notes, show, scratch)
    if options.get("no_label") is not None:
        rows.no_label = as_list(options["no_label"])
        if not all(isinstance(value, (str, Real)) for value in rows.no_label):
            raise BadTypeError(f"no_label must be a list of words or numbers, but is {describe(options['no_label'])}.")
        if rows.labels is None:
            raise BadValueError(f"no_label has no effect, as {path} gives no labels. Name their column with label=.")
    return rows


def kind_of(path: Path) -> str:
    """The `format_of` a file, or of the parts in a folder."""
    return format_of(parts_of(path)[0][0] if path.is_dir() else path)


def _read_rows(path: Path, options: Mapping[str, Any], notes: Notes, show: bool, scratch: Path | None) -> NodeRows:
    text, kind = take_text_options(options, COLUMN_OPTIONS), kind_of(path)
    text.doubt_unused(path, kind, notes)
    key, label = options.get("id"), options.get("label")
    if not isinstance(options.get("fill", 0), Real):
        raise BadTypeError(f"fill must be a number, but is {describe(options['fill'])}.")
    if kind in ("text", "parquet", *markup.PARSERS):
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
        kind = kind_of(path)
        if kind in ("text", "parquet", *markup.PARSERS):
            table = _open_table(path, kind, take_text_options(options, COLUMN_OPTIONS), options, notes)
            key = key_column(table, options, notes, lists_nodes=not options.keys() & {"label", "features"})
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
    if path.is_dir():
        parts = [with_constants(_open_table(part, kind, text, options, notes), own) for part, own in parts_of(path)]
        return PartsTable(path, parts)
    if kind in markup.PARSERS:
        return markup.node_table(path, kind, text, notes)
    if kind == "parquet":
        return ParquetTable(path, text)
    wanted = [c for role in ("id", "features", "label") for c in as_list(options.get(role))]
    return TextTable(path, text, wanted, notes)


def _from_table(table: Table, options: Mapping[str, Any], notes: Notes, show: bool, scratch: Path | None) -> NodeRows:
    key, label, features, widths = choose_columns(table, options, notes)
    indices = features.pop() if len(features) == 1 and widths.get(features[0]) == 0 else None
    whole = [column for column in (key, label, indices) if column is not None]
    columns = [*whole, *features] or table.columns[:1]
    kept: list[list[Cells]] = [[] for _ in whole]
    readers, spool = [table.number_reader() for _ in features], Spool(scratch)
    fill, count, gaps = float(options.get("fill", 0.0)), 0, 0
    shared = table.number_reader()
    sizes = [widths.get(column) for column in features]
    first_gap = ""
    with Progress("Reading nodes", table.num_bytes, "B", show) as progress:
        for chunk in table.chunks(columns, list, progress.part(table.num_bytes)):
            if not len(chunk[0]):
                continue
            count += len(chunk[0])
            for pieces, cells in zip(kept, chunk):
                pieces.append(cells)
            if features:
                rows = _feature_rows(chunk[len(whole) :], sizes, readers, shared)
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
    names = [name if n in (None, 1) else f"{name}[{i}]" for name, n in zip(names, sizes) for i in range(n or 1)]
    joined: dict[Any, Cells] = {column: _concatenated(pieces) for column, pieces in zip(whole, kept)}
    matrix: Any = spool.whole() if features else None
    if indices is not None:
        matrix = vectors.multi_hot(vectors.as_lists(joined[indices]))
        (notes.doubt if options.get("features") is None else notes.fact)(
            f"The lists in column {table.label(indices)} of {table.path} differ in length, so they were read as the "
            "numbers of the features that each node has. Name the column with features= to confirm that."
        )
    return NodeRows(count, joined.get(key), matrix, names or None, joined.get(label), table.number_reader())


def _feature_rows(
    columns: list[Cells], sizes: list[int | None], readers: list[NumberReader], shared: NumberReader
) -> Array:
    """A chunk's features as a float32 matrix. ``sizes`` has the length of the vectors in each column that has some."""
    blocks: dict[int, Array] = {}
    scalars = [i for i, size in enumerate(sizes) if size is None and columns[i].is_text]
    if len(scalars) >= _WIDE:
        cells = stacked([columns[i] for i in scalars])
        text = cells.values.buffers()[2].to_pybytes()
        if b"," not in text or b"." not in text:  # so the columns cannot differ in their decimal signs
            with contextlib.suppress(BadFileError):  # a column of its own names the faulty cell
                together = as_float32(cells, shared(cells)).reshape(len(scalars), -1).T
                if len(scalars) == len(columns):
                    return together.copy()
                blocks = {i: together[:, at : at + 1] for at, i in enumerate(scalars)}
    for i, (cells, size, read) in enumerate(zip(columns, sizes, readers)):
        if size is not None:
            lists = vectors.as_lists(cells)
            blocks[i] = vectors.dense_rows(lists, read, size or max(1, int(vectors.lengths_of(lists)[0])))
        elif i not in blocks:
            blocks[i] = as_float32(cells, read(cells))[:, None]
    return np.concatenate([blocks[i] for i in range(len(columns))], axis=1)


def _concatenated(pieces: list[Cells]) -> Cells:
    values = [cells.values.cast(pa.large_string()) if cells.is_text else cells.values for cells in pieces]
    numbers = [cells.numbers[: len(cells)] for cells in pieces]
    numbers = [np.arange(n.start, n.stop) if isinstance(n, range) else n for n in numbers]  # type: ignore[misc]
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
        given = given.text if isinstance(given, NameOrPosition) else given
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
        text = whole_text(path, options.encoding, notes)
        if _nesting(text) > MOST_NESTING and _nesting(re.sub(r'"(?:[^"\\]|\\.)*"?', "", text)) > MOST_NESTING:
            raise BadFileError(f"{path} has brackets nested over {MOST_NESTING} deep, which is the limit for JSON.")
        pairs = json.loads(text, object_pairs_hook=tuple)  # a dict would hide a repeated key
    except json.JSONDecodeError as error:
        raise BadFileError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise BadFileError(
            f"{path} has brackets nested over {MOST_NESTING} deep, which is the limit for JSON."
        ) from None
    if not isinstance(pairs, tuple) or not pairs or isinstance(pairs[0][1], tuple):
        raise BadFileError(f'{path} must map each node to a label or a list of numbers, as in {{"7": [0, 12]}}.')
    keys, values = ([*column] for column in zip(*pairs))
    place, numbers = f"{path}, entry", range(1, len(keys) + 1)
    rows = NodeRows(len(keys), Cells(pa.array(keys), "key", place, numbers))
    cells = Cells(arrow_of(values, path), "value", place, numbers)
    if not is_list(cells):
        return dataclasses.replace(rows, labels=cells)
    if not is_numeric(cells):
        raise BadFileError(f"{path} must hold lists of numbers, but has {cells.values.type}.")
    lengths, flat = vectors.lengths_of(cells), vectors.flattened(cells)
    flat.refuse(flat.empty(), "is not a number.")
    if integers(flat)[1].all() and (lengths != lengths[0]).any():
        return dataclasses.replace(rows, features=vectors.multi_hot(cells))
    if pa.types.is_integer(flat.values.type):
        notes.fact(f"All lists in {path} have {lengths[0]} integers, so they are read as the features' values.")
    cells.refuse(cells.empty(), "is not a list of numbers.")
    return dataclasses.replace(rows, features=vectors.dense_rows(cells, NumberReader(None, False), max(1, lengths[0])))


def _nesting(text: str) -> int:
    """How deep the brackets go, counting those within strings too."""
    brackets = np.frombuffer(text.encode().translate(None, bytes(set(range(256)) - set(b"[]{}"))), np.uint8)
    return int(np.cumsum(np.where(np.isin(brackets, list(b"[{")), 1, -1)).max(initial=0))
