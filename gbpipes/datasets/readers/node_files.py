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
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.core.errors import BadTypeError, BadValueError, UnknownNameError, as_path, describe
from gbpipes.core.progress import Progress
from gbpipes.datasets.columns import NameOrPosition
from gbpipes.datasets.notes import Notes, counted, listed
from gbpipes.datasets.readers import arrays, headings, markup, tools, vectors
from gbpipes.datasets.readers.cells import (
    Cells,
    NumberReader,
    are_numbers,
    as_float32,
    as_text,
    integers,
    matches,
    stacked,
)
from gbpipes.datasets.readers.edge_files import WEIGHT, EdgeFile
from gbpipes.datasets.readers.folders import PartsTable, parts_of, with_constants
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
            key = _key_column(table, options, notes, lists_nodes=not options.keys() & {"label", "features"})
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


def _key_column(table: Table, options: Mapping[str, Any], notes: Notes, lists_nodes: bool = False) -> int | None:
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
        if not _is_numeric(first[column]) and len(pc.unique(first[column].values)) == len(first[column]):
            return column
    cells = first[free[0]]
    is_feature = is_list(cells) or vectors.holds_vectors(cells) or pa.types.is_floating(cells.values.type)
    return None if is_feature or (are_numbers(cells).all() and matches(as_text(cells), "[.,]").any()) else free[0]


def _is_numeric(cells: Cells) -> bool:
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


class _Columns(NamedTuple):
    """The columns of a table that are read."""

    key: int | None
    label: int | None
    features: list[int]
    widths: dict[int, int]
    """For each feature column of vectors, their length, or 0 if they have different lengths."""


def _choose_columns(table: Table, options: Mapping[str, Any], notes: Notes) -> _Columns:
    key, label, features = _key_column(table, options, notes), options.get("label"), options.get("features")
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
    return _Columns(key, label, chosen, widths)


def _kinds(first: dict[int, Cells]) -> tuple[set[int], dict[int, int]]:
    """The columns that hold numbers or vectors of them, and the `_Columns.widths` of the latter."""
    text = [column for column, cells in first.items() if cells.is_text]
    numbers, several = _shares([first[column] for column in text]) if text else ((), ())
    lists = [c for c, maybe in zip(text, several) if maybe and vectors.holds_vectors(first[c])]
    numeric = {*lists, *(column for column, mostly in zip(text, numbers) if mostly)}
    others = sorted(first.keys() - set(text))
    numeric |= {column for column in others if _is_numeric(first[column])}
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
    if _is_numeric(cells) and not (likely and integers(cells)[1].all()):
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
    if not first or not _is_numeric(first[key]):
        return None
    named = [column for column in ids if not is_list(first[column])]
    if table.names and headings.is_row_number(name):  # an index may be left over from shuffling or filtering
        named += [
            c for c in free[:1] if not is_list(first[c]) and _is_numeric(first[c]) and integers(first[c])[1].all()
        ]
    return next((column for column in named if len(pc.unique(first[column].values)) == len(first[column])), None)


def _from_table(table: Table, options: Mapping[str, Any], notes: Notes, show: bool, scratch: Path | None) -> NodeRows:
    key, label, features, widths = _choose_columns(table, options, notes)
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
    if not _is_numeric(cells):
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
