"""The names of nodes and of categories, and free text: Arrow arrays that are looked up by ID."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, UnknownNameError, describe
from gbpipes.core.types import as_id_vector
from gbpipes.datasets.notes import listed
from gbpipes.kernels import cpu
from gbpipes.storage.folder import BadFileError
from gbpipes.storage.mapping import is_mapped


class NodeNames(Sequence[Any]):
    """The names of one type's nodes, by ID: strings, integers, or tuples of those for a key of several columns.

    An int gives one name, and a slice, list or tensor gives a list of them. `ids` goes the other way. The names
    from `read_edges` are in sorted order, and those from `from_tables` in the order of the rows.
    """

    _NOUN = "node"
    stored: list[list[torch.Tensor]] | None = None
    """The tensors behind names that are mapped from a folder, so that a worker process maps the same files."""

    def __init__(self, names: Any) -> None:
        if not hasattr(names, "validate") or not {str(part.type) for part in parts_of(names)} <= _ARROW_TYPES:
            raise BadTypeError(f"NodeNames come from read_edges and load_dataset, not from {describe(names)}.")
        self._names, self._checked = names, False

    def __getstate__(self) -> dict[str, Any]:
        return {"_names": self._names, "_checked": False}

    @property
    def _arrow(self) -> Any:
        if not self._checked:  # Arrow trusts the offsets, which may come from a file
            try:
                self._names.validate(full=True)
            except (ValueError, IndexError) as error:
                raise BadFileError(f"The stored names of nodes are damaged ({error}). Convert again.") from None
            self._checked = True
        return self._names

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _as_list(self._arrow[index])
        if not isinstance(index, (list, tuple, range)) and getattr(index, "ndim", 0) == 0:
            return self._name_at(operator.index(index))
        return self._names_at(as_id_vector("The IDs", index).cpu())

    def _name_at(self, index: int) -> Any:
        name = self._arrow[index].as_py()
        return tuple(name.values()) if isinstance(name, dict) else name

    def _names_at(self, ids: torch.Tensor) -> list[Any]:
        cpu.check_ids(ids, len(self), self._NOUN.capitalize())
        return _as_list(self._arrow.take(ids.numpy()))

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), 1 << 16):
            yield from self[start : start + (1 << 16)]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, NodeNames):
            return bool(self._arrow.equals(names_array(other)))
        return self.tolist() == list(other) if isinstance(other, (list, tuple)) else NotImplemented

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        if self._names.type.num_fields:
            return np.array(self.tolist(), dtype or object)
        return np.array(self._arrow.to_numpy(zero_copy_only=False), dtype)

    def tolist(self) -> list[Any]:
        """Every name."""
        return _as_list(self._arrow)

    def ids(self, names: Any) -> torch.Tensor:
        """The int64 ID of each of ``names``. A call takes O(number of nodes), so ask for many at once."""
        from gbpipes.datasets.readers.tables import arrow_of
        from gbpipes.datasets.relational.column import Column
        from gbpipes.datasets.relational.keys import find_rows, key_at

        if isinstance(names, str) or not hasattr(names, "__len__"):
            raise BadTypeError(f"names must be a list of names, but is {describe(names)}.")
        parts = parts_of(self._arrow)
        if len(parts) == 1:
            columns: Any = [np.asarray(names) if hasattr(names, "shape") else list(names)]
        else:
            rows = np.asarray(names, object) if len(names) else np.zeros((0, len(parts)))
            if rows.shape[1:] != (len(parts),):
                raise BadValueError(f"names must be a list of tuples such as {listed(self[:2])}, not {describe(rows)}.")
            columns = rows.T.tolist()
        asked = [arrow_of(column, "names") for column in columns]
        ids = find_rows(parts, [Column.of("names", str(i), values) for i, values in enumerate(asked)])
        if (ids < 0).any():
            unknown = [key_at(asked, row) for row in np.flatnonzero(ids < 0)[:6]]
            raise UnknownNameError(f"No {self._NOUN} is named {listed(unknown)}. Names are such as {listed(self[:3])}.")
        return torch.from_numpy(ids.astype(np.int64))

    def __repr__(self) -> str:
        return f"{type(self).__name__}([{listed(self[:6])}], length={len(self)})"


class CategoryNames(NodeNames):
    """The names of a column's categories, by code. The code -1, which an empty cell has, gives ``None``."""

    _NOUN = "category"

    def _name_at(self, index: int) -> Any:
        return None if index == -1 else super()._name_at(index)

    def _names_at(self, ids: torch.Tensor) -> list[Any]:
        names = iter(super()._names_at(ids[ids != -1]))
        return [None if code == -1 else next(names) for code in ids.tolist()]


_ARROW_TYPES = {"int64", "large_string"}


def names_array(names: NodeNames | None) -> Any:
    """The validated Arrow array behind ``names``, indexed by node ID, or ``None`` for ``None``."""
    return None if names is None else names._arrow


def parts_of(names: Any) -> list[Any]:
    """The columns of an Arrow array of names, which is a struct if there are several."""
    return [names.field(i) for i in range(names.type.num_fields)] if str(names.type).startswith("struct") else [names]


def names_from_parts(parts: Sequence[Any]) -> Any:
    """The inverse of `parts_of`."""
    import pyarrow as pa

    return parts[0] if len(parts) == 1 else pa.StructArray.from_arrays(parts, [str(i) for i in range(len(parts))])


def stored_names(kind: type[NodeNames], stored: list[list[torch.Tensor]]) -> NodeNames:
    """Names that share a folder's tensors. Each column is ``[integers]`` or ``[offsets, utf8]``."""
    from gbpipes.datasets.readers.cells import strings_of
    from gbpipes.datasets.readers.tables import arrow_of

    columns = [[tensor.numpy() for tensor in tensors] for tensors in stored]
    parts = [strings_of(*arrays) if len(arrays) == 2 else arrow_of(arrays[0], "Stored names") for arrays in columns]
    names = kind(names_from_parts(parts))
    if all(is_mapped(tensor) or not len(tensor) for tensors in stored for tensor in tensors):
        names.stored = stored  # sending other tensors would move them to shared memory, and free what Arrow reads
    return names


def _as_list(names: Any) -> list[Any]:
    columns = [part.to_pylist() for part in parts_of(names)]
    return columns[0] if len(columns) == 1 else list(zip(*columns))


def _for_another_process(names: NodeNames) -> tuple[Any, ...]:
    return (type(names), (names_array(names),)) if names.stored is None else (stored_names, (type(names), names.stored))


ForkingPickler.register(NodeNames, _for_another_process)
ForkingPickler.register(CategoryNames, _for_another_process)
