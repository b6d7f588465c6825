"""Reading ``.npy``, ``.npz`` and Matrix Market files."""

from __future__ import annotations

import dataclasses
import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gbpipes.datasets.notes import Notes, listed
from gbpipes.datasets.readers import headings
from gbpipes.datasets.readers.options import TextOptions
from gbpipes.datasets.readers.sniffing import first_lines
from gbpipes.datasets.readers.splitting import WHITESPACE
from gbpipes.datasets.readers.streams import unpacked
from gbpipes.datasets.readers.tables import ArrayTable, Table, TextTable
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.folder import BadFileError


def load_numpy(path: Path) -> Array | dict[str, Array]:
    """A ``.npy`` file's array, mapped unless it is compressed, or the arrays of an ``.npz``. Nothing is unpickled."""
    try:
        with open(path, "rb") as file:
            magic = file.read(2)
            if magic == b"PK":
                file.seek(0)
                with np.load(file, allow_pickle=False) as archive:
                    return dict(archive)
        if magic == b"\x93N":
            return np.load(path, mmap_mode="r", allow_pickle=False)
        with unpacked(path) as (stream, _):
            return np.load(io.BytesIO(stream.read()), allow_pickle=False)
    except BadFileError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "object" in str(error).lower():
            raise BadFileError(
                f"{path} holds Python objects, and loading those could run any code. Save numbers or strings."
            ) from None
        raise BadFileError(f"{path} is cut short or damaged ({error}). Copy it again.") from None


class Entries(NamedTuple):
    """A sparse matrix in COO form."""

    rows: Array
    columns: Array
    values: Array
    shape: tuple[int, int]


def sparse_prefixes(arrays: Mapping[str, Array]) -> list[str]:
    """The prefixes of the sparse matrices in an ``.npz``: none for SciPy's own, or such as ``adj_``."""
    prefixes = [key.removesuffix("shape") for key in arrays if key.endswith("shape")]
    return [
        p for p in prefixes if any({p + a, p + b} <= set(arrays) for a, b in (("indptr", "indices"), ("row", "col")))
    ]


def sparse_entries(path: Path, arrays: Mapping[str, Array], prefix: str) -> Entries:
    """A matrix that is stored as ``scipy.sparse.save_npz`` stores CSR, CSC and COO."""
    parts = {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}
    layout = str(parts["format"].astype(str)) if "format" in parts else "csr" if "indptr" in parts else "coo"
    if layout not in ("csr", "csc", "coo") or parts["shape"].shape != (2,):
        raise BadFileError(f"{path} holds a {layout} matrix of shape {parts['shape']}. Save it as a 2-D CSR matrix.")
    if layout == "coo":
        rows, columns = parts["row"], parts["col"]
    else:
        columns, lengths = parts["indices"], np.diff(parts["indptr"].astype(np.int64))
        if (lengths < 0).any() or lengths.sum() != len(columns):
            raise BadFileError(f"{path} is damaged: {prefix}indptr does not rise to the length of {prefix}indices.")
        rows = np.repeat(np.arange(len(lengths), dtype=np.int64), lengths.astype(np.int64))
        if layout == "csc":
            rows, columns = columns, rows
    values = parts["data"] if "data" in parts else np.ones(len(rows), np.float32)
    return Entries(rows, columns, values, (int(parts["shape"][0]), int(parts["shape"][1])))


class MatrixMarket(NamedTuple):
    """A file in Matrix Market's coordinate format. Its rows and columns count from 1."""

    table: Table
    shape: tuple[int, int]
    num_entries: int


def open_matrix_market(path: Path, options: TextOptions, notes: Notes) -> MatrixMarket:
    """Read the banner and the line of sizes."""
    lines = [(i + 1, text.strip()) for i, text in enumerate(first_lines(path, options, notes)) if text.strip()]
    kind = lines[0][1].lower().partition("matrixmarket")[2].split()
    if kind[:2] != ["matrix", "coordinate"] or "complex" in kind or kind[3:] not in (["general"], ["symmetric"]):
        raise BadFileError(
            f"{path}, line {lines[0][0]}: only real, integer and pattern matrices in coordinate form, general or "
            f"symmetric, can be read, but this is {' '.join(kind)!r}. Use scipy.io.mmread and from_scipy."
        )
    line, text = next((pair for pair in lines if not pair[1].startswith("%")), lines[-1])
    if len(text.split()) != 3 or not all(word.isascii() and word.isdigit() for word in text.split()):
        raise BadFileError(f"{path}, line {line}: {text[:60]!r} should give the numbers of rows, columns and entries.")
    rows, columns, count = map(int, text.split())
    names = ["row", "column", "weight"][: 2 if kind[2] == "pattern" else 3]
    table: Table
    if line == lines[-1][0]:
        table = ArrayTable(path, names, [np.zeros(0, np.int64)] * len(names), options)
    else:
        options = dataclasses.replace(options, delimiter=WHITESPACE, header=False, skip_rows=line, comment="%")
        table = TextTable(path, options, (), notes)
        if table.width != len(names):
            raise BadFileError(
                f"{path} is a {kind[2]} matrix, so its entries need {len(names)} fields, not {table.width}."
            )
        table.names = names
    table.symmetric = kind[3] == "symmetric"
    return MatrixMarket(table, (rows, columns), count)


def edge_table(
    path: Path, options: TextOptions, notes: Notes, as_matrix: bool
) -> tuple[Table, tuple[int, int] | None, int | None]:
    """The edges in a NumPy file, the shape of the matrix if they are the entries of one, and its ``num_nodes``."""
    loaded = load_numpy(path)
    if not isinstance(loaded, dict):
        return _table_of_array(path, loaded, options, notes, as_matrix), None, None
    stated = loaded.pop("num_nodes", None)
    if stated is not None and (stated.size != 1 or stated.dtype.kind not in "iuf" or not _is_count(stated.item())):
        raise BadFileError(
            f"{path} has num_nodes, which must be one whole number, but holds {listed(stated.ravel()[:6].tolist())}."
        )
    return *_table_of_archive(path, loaded, options, notes), None if stated is None else int(stated.item())


def _is_count(value: float) -> bool:
    return 0 <= value < 2**63 and value == int(value)


def _table_of_archive(
    path: Path, loaded: dict[str, Array], options: TextOptions, notes: Notes
) -> tuple[Table, tuple[int, int] | None]:
    lists: list[str] = [key for key in ("edge_index", "edges", "edge_list", "edgelist") if key in loaded]
    lists = lists or (list(loaded) if len(loaded) == 1 else [])
    prefixes = [prefix for prefix in sparse_prefixes(loaded) if prefix in ("", "adj_", "adj_matrix.")]
    if prefixes and not lists:
        *arrays, shape = sparse_entries(path, loaded, prefixes[0])
        return ArrayTable(path, ["row", "column", "weight"], arrays, options), shape
    columns: dict[str, Any] = {key: a.reshape(-1) for key, a in loaded.items() if a.ndim and a.shape[1:] in ((), (1,))}
    if lists:
        table = _table_of_array(path, loaded[lists[0]], options, notes)
        if table.width > 2 or table.names:
            return table, None
        ends = dict(zip(("source", "target"), table.arrays))
        count = len(ends["source"])
        others = {key: array for key, array in columns.items() if len(array) == count and key not in (*ends, lists[0])}
        for key in loaded:
            if key not in others and headings.is_one_of(key, headings.WEIGHT | headings.TIME):
                shape = loaded[key].shape
                notes.doubt(f"{key!r} in {path} was not read: it has the shape {shape}, but there are {count:,} edges.")
        columns = {**ends, **others}
    elif len(columns) < 2:
        raise BadFileError(
            f"{path} holds the arrays {list(loaded)}, but edges must be one array named edge_index, "
            "a vector for each end, or a SciPy sparse matrix."
        )
    return ArrayTable(path, list(columns), list(columns.values()), options), None


def _table_of_array(
    path: Path, array: Array, options: TextOptions, notes: Notes, as_matrix: bool = False
) -> ArrayTable:
    if array.dtype.names and array.ndim == 1:
        return ArrayTable(path, list(array.dtype.names), [array[name] for name in array.dtype.names], options)
    if array.ndim == 2 and as_matrix:
        return ArrayTable(path, None, list(array.T), options)
    if array.ndim != 2 or not (2 in array.shape or 2 < min(array.shape) < min(9, max(array.shape))):
        raise BadFileError(
            f"{path} holds an array of shape {array.shape}, but edges have the shape (2, E) or (E, 2), with a few "
            "more rows or columns for weights and times. For an adjacency matrix, pass layout='matrix' "
            "or use from_scipy."
        )
    if array.shape == (2, 2):
        notes.doubt(f"{path} has the shape (2, 2), so its first row was taken for the sources.")
    across = len(array) == 2 or (array.shape[1] != 2 and len(array) < array.shape[1])
    return ArrayTable(path, None, list(array if across else array.T), options)
