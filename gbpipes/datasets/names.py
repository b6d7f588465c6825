"""The mapping between node IDs and the names that nodes have in the files."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, UnknownNameError, describe
from gbpipes.core.types import as_id_vector
from gbpipes.datasets.notes import listed
from gbpipes.kernels import cpu
from gbpipes.storage.folder import BadFileError


class NodeNames(Sequence[Any]):
    """The names of one type's nodes, by ID: strings, or the integers that were relabelled. They are in sorted order.

    An int gives one name, and a slice, list or tensor gives a list of them. `ids` goes the other way.
    """

    def __init__(self, names: Any) -> None:
        if str(getattr(names, "type", None)) not in ("int64", "large_string"):
            raise BadTypeError(f"NodeNames come from read_edges and load_dataset, not from {describe(names)}.")
        self._names, self._checked = names, False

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
            return self._arrow[index].to_pylist()
        if not isinstance(index, (list, tuple, range)) and getattr(index, "ndim", 0) == 0:
            return self._arrow[operator.index(index)].as_py()
        ids = as_id_vector("The IDs", index).cpu()
        cpu.check_ids(ids, len(self), "Node")
        return self._arrow.take(ids.numpy()).to_pylist()

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), 1 << 16):
            yield from self[start : start + (1 << 16)]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, NodeNames):
            return bool(self._arrow.equals(names_array(other)))
        return self.tolist() == list(other) if isinstance(other, (list, tuple)) else NotImplemented

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._arrow.to_numpy(zero_copy_only=False), dtype)

    def tolist(self) -> list[Any]:
        """Every name."""
        names: list[Any] = self._arrow.to_pylist()
        return names

    def ids(self, names: Any) -> torch.Tensor:
        """The int64 ID of each of ``names``. A call takes O(number of nodes), so ask for many at once."""
        from gbpipes.datasets.readers.cells import Cells
        from gbpipes.datasets.readers.joining import positions
        from gbpipes.datasets.readers.tables import arrow_of

        if isinstance(names, str) or not hasattr(names, "__len__"):
            raise BadTypeError(f"names must be a list of names, but is {describe(names)}.")
        values = arrow_of(np.asarray(names) if hasattr(names, "shape") else list(names), "names")
        ids = positions(Cells(values, "0", "names, entry", range(len(values))), self._arrow, len(self))
        if (ids < 0).any():
            unknown = values.take(np.flatnonzero(ids < 0)[:6]).to_pylist()
            raise UnknownNameError(f"No node is named {listed(unknown)}. Names are such as {listed(self[:3])}.")
        return torch.from_numpy(ids)

    def __repr__(self) -> str:
        return f"NodeNames([{listed(self[:6])}], length={len(self)})"


def names_array(names: NodeNames | None) -> Any:
    """The validated Arrow array behind ``names``, indexed by node ID, or ``None`` for ``None``."""
    return None if names is None else names._arrow
