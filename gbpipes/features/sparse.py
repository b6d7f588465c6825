"""Features that are mostly zeros."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import (
    BadTypeError,
    BadValueError,
    check_device,
    check_fits_memory,
    check_int,
    describe,
    gb_warning,
)
from gbpipes.core.types import as_id_vector, as_tensor
from gbpipes.features.base import Feature, is_built_in
from gbpipes.features.memory import ROW_ID
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.sparse import dense_rows
from gbpipes.storage.mapping import keep_mapped, mapped_copy


class SparseFeature(Feature):
    """A matrix held in compressed sparse rows on the CPU, and made dense a batch at a time.

    Args:
        matrix: A SciPy sparse matrix, a sparse or dense tensor, an array, or ``(indptr, indices, values)``, where
            ``values`` may be ``None`` for ones in float32. Repeated entries are added up.
        num_columns: The width, for ``(indptr, indices, values)``. By default, one more than the largest index.
        metadata: Anything to note about the feature.

    >>> words = SparseFeature(([0, 2, 2, 3], [0, 3, 1], None))
    >>> words.read(torch.tensor([2, 0])).tolist()
    [[0.0, 1.0, 0.0, 0.0], [1.0, 0.0, 0.0, 1.0]]
    """

    def __init__(self, matrix: Any, num_columns: int | None = None, metadata: dict[str, Any] | None = None) -> None:
        if num_columns is not None and not isinstance(matrix, tuple):
            raise BadValueError("num_columns is only for (indptr, indices, values): a matrix has its own shape.")
        entries = _csr_entries(matrix, num_columns) if isinstance(matrix, tuple) else _entries(matrix)
        self._hold(*_compressed(*entries), metadata)

    def _hold(self, indptr: Any, indices: Any, values: Any, width: int, metadata: dict[str, Any] | None) -> None:
        self._indptr, self._indices, self._values, self._width = indptr, indices, values, width
        self._metadata = metadata

    def read(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        """The dense rows at ``ids``, on their device, or the whole dense table."""
        ids = torch.arange(self.count(), device="cpu") if ids is None else as_id_vector("ids", ids)
        rows = dense_rows(self._indptr, self._indices, self._values, self._width, ids.cpu(), ROW_ID)
        return buffers.keep_for(self, rows).to(ids.device)

    def size(self) -> torch.Size:
        """The shape of one dense row."""
        return torch.Size([self._width])

    def count(self) -> int:
        """The number of rows."""
        return len(self._indptr) - 1

    def update(self, value: torch.Tensor, ids: torch.Tensor | None = None) -> None:
        """Raise ``NotImplementedError``: compressed rows have no room for new entries."""
        raise NotImplementedError("A SparseFeature is read-only. Make a new one, or update TorchBasedFeature(read()).")

    def metadata(self) -> dict[str, Any]:
        """The metadata given at construction."""
        return {} if self._metadata is None else self._metadata

    def to(self, device: torch.device | str) -> SparseFeature:
        """Return this feature, with a warning unless ``device`` is the CPU. It answers IDs on any device."""
        if device == "pinned" or check_device(device).type != "cpu":
            gb_warning(f"A SparseFeature stays in ordinary memory. To move it to {device}, store its read() instead.")
        return self

    def pin_memory_(self) -> SparseFeature:
        """Warn and return this feature, whose rows are made dense on the CPU."""
        return self.to("pinned")

    def _csr(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self._indptr, self._indices, self._values

    @property
    def _thread_safe(self) -> bool:
        return is_built_in(self)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(shape={(self.count(), self._width)}, entries={len(self._values)}, "
            f"dtype={self._values.dtype})"
        )


def unchecked_sparse(indptr: Any, indices: Any, values: Any, width: int, metadata: Any = None) -> SparseFeature:
    """Wrap CSR arrays that were checked before, without reading them."""
    feature = SparseFeature.__new__(SparseFeature)
    feature._hold(indptr, indices, values, width, metadata)
    return feature


def csr_of(feature: SparseFeature) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The feature's ``indptr``, ``indices`` and ``values``."""
    return feature._csr()


def sparse_rows(feature: SparseFeature, rows: Array) -> SparseFeature:
    """The matrix of these rows, where -1 gives an empty one."""
    offsets, indices, values = csr_of(feature)
    old = offsets.numpy()
    lengths = np.where(rows >= 0, old[rows + 1] - old[rows], 0)
    indptr = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    entries = torch.from_numpy(np.repeat(old[rows] - indptr[:-1], lengths) + np.arange(indptr[-1]))
    indices, values = cpu.take_rows(indices, entries), cpu.take_rows(values, entries)
    return unchecked_sparse(torch.from_numpy(indptr), indices, values, feature.size()[0], feature.metadata())


def sparse_from_entries(rows: Any, columns: Any, values: Any, shape: tuple[int, int]) -> SparseFeature:
    """A feature from the place and value of each entry."""
    return unchecked_sparse(*_compressed(rows, columns, values, shape))


def _csr_entries(parts: tuple[Any, ...], width: int | None) -> tuple[Any, Any, Any, tuple[int, int]]:
    if len(parts) != 3:
        raise BadValueError(f"A sparse matrix must be (indptr, indices, values), but has {len(parts)} parts.")
    indptr, columns = as_id_vector("indptr", parts[0]).cpu(), as_id_vector("indices", keep_mapped(parts[1]))
    if not len(indptr) or indptr[0] != 0 or indptr[-1] != len(columns) or (indptr.diff() < 0).any():
        raise BadValueError(f"indptr must rise from 0 to the number of indices, which is {len(columns)}.")
    if width is None:
        width = int(columns.max()) + 1 if len(columns) else 0
    values = torch.ones(len(columns), dtype=torch.float32) if parts[2] is None else keep_mapped(parts[2])
    rows = torch.repeat_interleave(indptr.diff().long())
    return rows, columns, values, (len(indptr) - 1, check_int("num_columns", width, 0))


def _entries(matrix: Any) -> tuple[Any, Any, Any, tuple[int, int]]:
    if not hasattr(matrix, "tocoo"):
        matrix = as_tensor("A sparse feature", matrix, sparse=True).detach()
    if len(matrix.shape) != 2:
        raise BadValueError(f"A sparse feature must have two dimensions, but is {describe(matrix)}.")
    if hasattr(matrix, "tocoo"):
        matrix = matrix.tocoo()
        return matrix.row, matrix.col, matrix.data, matrix.shape
    matrix = matrix.cpu().to_sparse_coo().coalesce()
    if matrix.dense_dim():  # whole rows, as in an embedding's gradient
        raise BadValueError("A sparse feature must be sparse in both dimensions. Pass matrix.to_dense().")
    return matrix.indices()[0], matrix.indices()[1], matrix.values(), matrix.shape


def _compressed(rows: Any, columns: Any, values: Any, shape: tuple[int, int]) -> tuple[Any, Any, Any, int]:
    """Checked CSR arrays of our own, with int64 offsets and no repeated entry."""
    rows, columns = as_id_vector("The rows", rows).cpu(), as_id_vector("The columns", columns).cpu()
    values, (count, width) = as_tensor("The values", values).detach().cpu(), map(int, shape)
    if not values.shape == rows.shape == columns.shape or values.is_complex():
        raise BadTypeError(f"There must be a real value for each of {len(columns)} entries, not {describe(values)}.")
    if width >= 2**31:
        raise BadValueError(f"Rows of {width:,} columns are too wide to make dense. Number the features from 0.")
    check_fits_memory(16 * count, f"A sparse matrix of {count:,} rows", "Number the rows from 0.")
    cpu.check_ids(rows, count, "Row")
    cpu.check_ids(columns, width, "Column")
    places = rows.long() * width + columns
    if bool((places[1:] > places[:-1]).all()):
        columns, values = _own_copy(columns, torch.int32), _own_copy(values, values.dtype)
    else:
        places, slots = places.unique(return_inverse=True)
        columns, values = (places % width).int(), values.new_zeros(len(places)).index_add_(0, slots, values)
    indptr = torch.searchsorted(places, torch.arange(count + 1, device="cpu") * width)
    return indptr, columns, values, width


def _own_copy(vector: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous copy, which is a map if ``vector`` is one and needs no converting."""
    mapped = mapped_copy(vector) if vector.dtype == dtype and vector.is_contiguous() else None
    return vector.to(dtype, copy=True, memory_format=torch.contiguous_format) if mapped is None else mapped
