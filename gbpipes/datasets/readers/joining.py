"""Matching the rows of a file about nodes with the nodes of a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from gbpipes.core.types import TypeName, as_tensor, of_type
from gbpipes.datasets.notes import Notes, counted, listed
from gbpipes.datasets.readers.cells import Cells, as_text, integers
from gbpipes.datasets.readers.labels import NO_LABEL, encode_labels
from gbpipes.datasets.readers.node_files import NodeRows
from gbpipes.features.sparse import SparseFeature, sparse_rows
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.folder import BadFileError

_BLOCK_BYTES = 16 << 20


def positions(keys: Cells, names: Any, count: int) -> Array:
    """Each key's node ID, or -1. ``names`` is the Arrow array of ``count`` node names, or ``None`` if keys are IDs."""
    if names is not None and not pa.types.is_integer(names.type):
        return pc.index_in(as_text(keys).cast(names.type), names).fill_null(-1).to_numpy().astype(np.int64)
    values, exact = integers(keys, zero_padded=True)
    if names is not None:
        values = pc.index_in(pa.array(values), names).fill_null(-1).to_numpy()
    return np.where(exact & (values >= 0) & (values < count), values, -1).astype(np.int64)


class Join:
    """A join of a file's rows with one type's nodes, which gives features and labels indexed by node ID."""

    def __init__(
        self,
        path: Path,
        rows: NodeRows,
        node_type: TypeName,
        names: Any,
        count: int,
        policies: tuple[str, str],
        notes: Notes,
    ) -> None:
        self.rows, self._path, self._notes = rows, path, notes
        keys = rows.keys
        if keys is None:
            if names is not None and not pa.types.is_integer(names.type):
                raise BadFileError(
                    f"The nodes{of_type(node_type)} have names, but {path} has no column of them to join by. "
                    "Use a table with one, and name it with id=."
                )
            keys = Cells(pa.array(np.arange(rows.count, dtype=np.int64)), "0", f"{path}, row", range(rows.count))
        keys.refuse(keys.empty(), "names no node. Fill it in, or remove the row.")
        ids = positions(keys, names, count)
        known = np.flatnonzero(ids >= 0)
        self.row_of = np.full(count, -1, np.int64)
        """Each node's row in the file, or -1."""
        self.row_of[ids[known[::-1]]] = known[::-1]
        repeated = np.zeros(len(ids), bool)
        repeated[known] = self.row_of[ids[known]] != known
        keys.refuse(repeated, "has an earlier row too. Remove one, or pass id= the right column (False for none).")

        self.missing = np.flatnonzero(self.row_of < 0)
        self.unknown = keys.values.filter(pa.array(ids < 0))
        if keys.is_text and (names is None or pa.types.is_integer(names.type)):
            values, exact = integers(dataclasses.replace(keys, values=self.unknown))
            self.unknown = pa.array(values) if exact.all() else self.unknown
        few = self.missing[:6]
        absent = few.tolist() if names is None else names.take(few).to_pylist()
        if count and not len(known):
            raise BadFileError(
                f"No row of {path} is about a node{of_type(node_type)} of the graph: column {keys.column} has "
                f"{listed(self.unknown[:6].to_pylist())}, but the nodes are {listed(absent)}. Name the column with id=."
            )
        if len(self.missing):
            self._report(
                policies[0],
                f"{path} has no row for {len(self.missing):,} of the {counted(count, 'node')}{of_type(node_type)} "
                f"({listed(absent)}).",
                "Their features are 0, and they have no label.",
            )
        if len(self.unknown):
            self._report(
                policies[1],
                f"{path} has {counted(len(self.unknown), 'row')} about nodes that the graph lacks "
                f"({listed(self.unknown[:6].to_pylist())}).",
                "Such rows are left out. To keep them as nodes without edges, read the edges with nodes= this file.",
            )

    def _report(self, policy: str, finding: str, outcome: str) -> None:
        if policy == "error":
            raise BadFileError(finding)
        (self._notes.doubt if policy == "warn" else self._notes.fact)(f"{finding} {outcome}")

    def sparse_features(self) -> SparseFeature | None:
        """The features, if they are sparse."""
        features = self.rows.features
        return sparse_rows(features, self.row_of) if isinstance(features, SparseFeature) else None

    def dense_blocks(self) -> Iterator[torch.Tensor]:
        """The dense features, in blocks of consecutive node IDs. There is always a block, to show the dtype."""
        table = self.rows.features
        assert isinstance(table, np.ndarray)
        step = max(1, _BLOCK_BYTES // max(1, table[:1].nbytes))
        for start in range(0, max(1, len(self.row_of)), step):
            rows = self.row_of[start : start + step]
            block = np.asarray(table)[np.maximum(rows, 0)]
            block[rows < 0] = 0
            yield as_tensor("The features", block)

    def labels(self) -> tuple[torch.Tensor | None, list[Any] | None]:
        """Each node's label, and the name of each class unless the labels are real numbers."""
        cells = self.rows.labels
        if cells is None:
            return None, None
        values, classes = encode_labels(cells, self.rows.label_reader, self.rows.no_label, self._path, self._notes)
        labels = np.where(self.row_of >= 0, values[self.row_of], np.nan if classes is None else NO_LABEL)
        lacking = int((np.isnan(labels) if classes is None else labels < 0).sum()) - len(self.missing)
        if lacking:
            tell = self._notes.doubt if lacking == len(labels) - len(self.missing) else self._notes.fact
            tell(f"{self._path} gives no label in {counted(lacking, 'row')}.")
        return torch.from_numpy(labels.astype(values.dtype)), classes
