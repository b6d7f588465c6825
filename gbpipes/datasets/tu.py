"""The text format of the TU graph collection (Morris et al., 2020)."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from gbpipes.core.errors import BadTypeError, as_path, describe
from gbpipes.datasets.notes import Notes
from gbpipes.kernels.cpu.jit import Array
from gbpipes.packing.graph_set import GraphSet
from gbpipes.storage.folder import BadFileError, PathLike

_INDICATOR = "_graph_indicator.txt"


def read_tu(folder: PathLike, name: str | None = None) -> GraphSet:
    """Read a dataset in the TU format, whose files may be gzipped. Nodes and edges keep their order in each graph.

    | File, after ``<name>_`` | Attribute |
    |---|---|
    | ``node_labels.txt``, ``edge_labels.txt`` | ``node_label``, ``edge_label``: int64, as in the file |
    | ``node_attributes.txt``, ``edge_attributes.txt`` | ``x``, ``edge_attr``: float32 |
    | ``graph_labels.txt`` | ``y``: int64 classes, numbered from 0 in sorted order |
    | ``graph_attributes.txt`` | ``y``, or ``graph_attr`` if there are labels too: float32 |

    Args:
        folder: Holds the files, itself or in a subfolder ``raw`` or ``<name>``.
        name: What the files' names start with. It is needed only if the folder holds several datasets.
    """
    if not isinstance(name, (str, type(None))):
        raise BadTypeError(f"name must be a string such as 'NCI1', but is {describe(name)}.")
    prefix = _prefix(as_path("The folder", folder), name)
    owners = _required(prefix, "graph_indicator", 1)[:, 0] - 1
    ends = _required(prefix, "A", 2) - 1
    _check_range(prefix, "graph_indicator", owners, len(owners), "graph")
    _check_range(prefix, "A", ends, len(owners), "node")
    edge_owners = owners[ends[:, 0]]
    for row in np.flatnonzero(edge_owners != owners[ends[:, 1]])[:1]:
        graphs = " and ".join(map(str, owners[ends[row]] + 1))
        raise BadFileError(f"Row {row + 1} of {prefix}_A.txt joins graphs {graphs}. An edge must stay in one graph.")

    count = int(owners.max(initial=-1)) + 1
    node_order, edge_order = np.argsort(owners, kind="stable"), np.argsort(edge_owners, kind="stable")
    orders = {"node": node_order, "edge": edge_order, "graph": np.arange(count, dtype=np.int64)}
    found: dict[str, dict[str, Any]] = {}
    for level, floats in (("node", "x"), ("edge", "edge_attr"), ("graph", "graph_attr")):
        found[level] = {}
        for kind, dtype, key in (("labels", np.int64, f"{level}_label"), ("attributes", np.float32, floats)):
            table = _table(prefix, f"{level}_{kind}", dtype)
            if table is not None and len(table) != len(orders[level]):
                raise BadFileError(
                    f"{prefix}_{level}_{kind}.txt has {len(table)} rows, but there are {len(orders[level])} {level}s."
                )
            if table is not None:
                table = table[orders[level]]
                found[level][key] = table[:, 0] if kind == "labels" and table.shape[1] == 1 else table
    whole = found["graph"]
    if "graph_label" in whole:
        labels = whole.pop("graph_label")
        whole["y"] = np.unique(labels, return_inverse=True)[1] if labels.ndim == 1 else labels
    elif whole:
        whole["y"] = whole.pop("graph_attr")
    return GraphSet.from_arrays(
        np.bincount(owners, minlength=count),
        np.bincount(edge_owners, minlength=count),
        np.argsort(node_order)[ends[edge_order]].T,
        local_ids=False,
        node_attributes=found["node"],
        edge_attributes=found["edge"],
        graph_attributes=whole,
    )


def _prefix(folder: Path, name: str | None) -> Path:
    """The path of the files, up to the underscore."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}. Unpack the dataset, and pass the folder with its files.")
    for pattern in ("", "*/", "*/raw/"):
        paths = [path for ending in ("", ".gz") for path in folder.glob(f"{pattern}*{_INDICATOR}{ending}")]
        found = {path.with_name(path.name.rpartition(_INDICATOR)[0]) for path in paths}
        found = {path for path in found if name in (None, path.name) and not path.name.startswith("._")}
        if len(found) > 1:
            raise BadFileError(f"{folder} holds the datasets {sorted(path.name for path in found)}. Choose with name=.")
        if found:
            return found.pop()
    raise FileNotFoundError(f"{folder} has no file {name or '<name>'}{_INDICATOR}, so it is no TU dataset.")


def _required(prefix: Path, part: str, width: int) -> Array:
    table = _table(prefix, part, np.int64)
    if table is None:
        raise FileNotFoundError(f"A TU dataset needs the file {prefix}_{part}.txt, which is missing.")
    if len(table) and table.shape[1] != width:
        raise BadFileError(f"{prefix}_{part}.txt must have {width} numbers in a row, but has {table.shape[1]}.")
    return table.reshape(len(table), width)


def _table(prefix: Path, part: str, dtype: Any) -> Array | None:
    from gbpipes.datasets.readers.streams import whole_text

    path = next((p for p in (Path(f"{prefix}_{part}.txt{ending}") for ending in ("", ".gz")) if p.is_file()), None)
    if path is None:
        return None
    try:
        text = whole_text(path, None, Notes())
        if not text.strip():
            return np.empty((0, 1), dtype)
        if re.search(r",[ \t]*,", text):
            raise ValueError("a value is missing between two commas")
        table = np.loadtxt(io.StringIO(text.replace(",", " "), newline=None), np.float64, ndmin=2)
        if dtype == np.int64 and (not (np.abs(table) < 2**53).all() or (table % 1).any()):
            raise ValueError("it must hold whole numbers")
    except ValueError as error:
        raise BadFileError(f"{path} cannot be read as rows of numbers: {error}") from None
    return table.astype(dtype)


def _check_range(prefix: Path, part: str, ids: Array, count: int, what: str) -> None:
    for place in np.argwhere((ids < 0) | (ids >= count))[:1]:
        raise BadFileError(
            f"Row {place[0] + 1} of {prefix}_{part}.txt names {what} {ids[tuple(place)] + 1}, but {what}s count "
            f"from 1 and there are {'at most ' if what == 'graph' else ''}{count}."
        )
