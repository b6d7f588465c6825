"""Collating a batch's items into a `MiniBatch`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import default_collate

from gbpipes.batch.convert import COLUMN_FILLS, sample_of_columns
from gbpipes.batch.itemset import ItemSet, _Counted, indexes_for_itself, item_columns, sets_by_type
from gbpipes.batch.minibatch import FIELDS, MiniBatch
from gbpipes.core.errors import BadTypeError, gb_warning, import_extra
from gbpipes.core.links import pair_ends
from gbpipes.core.record import unchecked
from gbpipes.core.sample import Sample
from gbpipes.core.types import TypeName, from_typed

_UNDERSTOOD = FIELDS | {"timestamp"}
_NUMPY_IDS: dict[torch.dtype, Any] = {torch.int32: np.int32, torch.int64: np.int64}
_WIDEST_ROW = 64  # bytes; wider rows gain from the kernel's prefetching


def minibatcher_default(batch: Any, names: Sequence[str | None] | None) -> Any:
    """Make a `MiniBatch` with an attribute for each of ``names``.

    ``batch`` is a column, a tuple of columns, or a dict of those by type. A name that no stage knows is set
    with a warning, and an unnamed column is left out with one. Without names, ``batch`` comes back as it is.
    """
    if names is None:
        gb_warning("The ItemSet has no names, so its batches stay raw. Pass names, such as names='seeds'.")
        return batch
    groups = batch if isinstance(batch, dict) else {None: batch}
    widths = {len(columns) if isinstance(columns, (tuple, list)) else 1 for columns in groups.values()}
    if not isinstance(names, (tuple, list)) or (len(names) > 1 and not widths <= {len(names)}):
        raise BadTypeError(f"names must be a tuple with a name for each of the batch's columns, but is {names!r}.")
    fields = {}
    for i, name in enumerate(names):
        if name is None:
            gb_warning(f"Column {i} of the ItemSet has no name, so it is left out of the MiniBatch.")
            continue
        if name not in _UNDERSTOOD:
            gb_warning(f"Unknown item name {name!r}: no stage reads it, but it is set on the MiniBatch.")
        values = {key: columns[i] if len(names) > 1 else columns for key, columns in groups.items()}
        if name == "node_pairs":
            values = {key: tuple(end.contiguous() for end in pair_ends(name, v)) for key, v in values.items()}
        fields[name] = from_typed(values)
    return unchecked(MiniBatch, **fields)


def collate(items: Any) -> Any:
    """One column's batch: numbers and tensors become a tensor, DGL graphs one graph, and the rest stays a list."""
    if not isinstance(items, list) or not items:
        return items
    first = items[0]
    if isinstance(first, (list, tuple)) and first and isinstance(first[0], (int, float, np.number, torch.Tensor)):
        return torch.stack([collate(list(item)) for item in items])
    if isinstance(first, (int, float)):
        return torch.tensor(items)
    if isinstance(first, (torch.Tensor, np.ndarray, np.number, np.bool_)):
        return default_collate(items)
    if any(base.__module__.startswith("dgl.") and "Graph" in base.__name__ for base in type(first).__mro__):
        return import_extra("dgl", "dgl").batch(items)
    return items


class PlainColumns:
    """A fast reader for item sets of narrow CPU tensors. It uses NumPy, whose calls cost far less than torch's.

    It reads straight into a `Sample`, which becomes the batch that `minibatcher_default` would make.
    """

    def __init__(self, sets: dict[TypeName, ItemSet]) -> None:
        self._parts = []
        first = 0
        for key, items in sets.items():
            columns = [c.numpy() if isinstance(c, torch.Tensor) else _NUMPY_IDS[c.dtype] for c in item_columns(items)]
            self._parts.append((key, first, first + len(items), list(zip(items.names, columns))))
            first += len(items)

    @classmethod
    def of(cls, item_set: Any) -> PlainColumns | None:
        """A reader of ``item_set``, if it is that simple."""
        sets = sets_by_type(item_set)
        if not all(type(items) is ItemSet and all(map(_is_plain, item_columns(items))) for items in sets.values()):
            return None
        if indexes_for_itself(item_set) or not item_set.names:
            return None
        others = set(item_set.names) - COLUMN_FILLS.keys()
        return cls(sets) if others in ({"seeds"}, {"seed_nodes"}) else None

    def read(self, index: npt.NDArray[Any]) -> tuple[Sample, dict[TypeName, int]]:
        """The batch of the items at ``index``, and their number by type."""
        fields: dict[str, Any] = {}
        counts = {}
        for key, first, end, columns in self._parts:
            own = index if len(self._parts) == 1 else index[(index >= first) & (index < end)] - first
            if not len(own):
                continue
            counts[key] = len(own)
            for name, column in columns:
                rows = torch.from_numpy(column.take(own, 0) if isinstance(column, np.ndarray) else own.astype(column))
                fields.setdefault(name, {})[key] = rows
        return sample_of_columns(fields), counts


def _is_plain(column: Any) -> bool:
    if isinstance(column, _Counted):
        return column.dtype in _NUMPY_IDS
    if type(column) is not torch.Tensor:
        return False
    try:
        array = column.numpy()
    except (TypeError, RuntimeError):  # another device, a gradient, or a dtype that NumPy lacks
        return False
    return array.flags.c_contiguous and array[:1].nbytes <= _WIDEST_ROW
