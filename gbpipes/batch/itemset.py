"""The items that an epoch goes through."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadIdError, BadTypeError, BadValueError, check_int, describe, gb_warning
from gbpipes.core.types import as_id_vector, as_tensor, type_name
from gbpipes.kernels import cpu
from gbpipes.storage.mapping import keep_mapped


class ItemSet:
    """Items along dimension 0 of one column, or of a tuple of parallel columns.

    Args:
        items: A count ``n`` for the IDs 0 to n - 1, a tensor, an array, any other sequence or iterable,
            or a tuple of those. A list is one column. A set of iterables without a length can only be iterated.
        names: A name for each column: the `MiniBatch` attribute that it becomes. ``None`` leaves one unnamed.

    >>> ItemSet((torch.tensor([5, 7]), torch.tensor([0, 1])), names=("seeds", "labels"))[1]
    (tensor(7), tensor(1))
    """

    def __init__(self, items: Any, names: str | Iterable[str | None] | None = None) -> None:
        self._assign(items, names)

    def _assign(self, items: Any, names: Any) -> None:
        columns = tuple(map(_column, items if isinstance(items, tuple) else (items,)))
        if not columns:
            raise BadValueError("An ItemSet needs at least one column, but got an empty tuple.")
        lengths = [length for length in map(_length_of, columns) if length is not None]
        if len(set(lengths)) > 1:
            remedy = " If one is an edge_index, pass edge_index.T." * (2 in lengths)
            raise BadValueError(f"The columns of an ItemSet must be equally long, but have lengths {lengths}.{remedy}")
        own = None if names is None else tuple(names) if isinstance(names, (tuple, list)) else (names,)
        if own is not None:
            named = [name for name in own if name is not None]
            if not all(isinstance(name, str) for name in named):
                raise BadTypeError(f"names must be a string or a tuple of strings, but is {names!r}.")
            if len(columns) != len(own) or len(set(named)) != len(named):
                raise BadValueError(
                    f"There are {len(columns)} columns, so as many different names are needed, "
                    f"but names is {own}. Pass several columns as a tuple."
                )
            columns = tuple(_times(column) if name == "timestamp" else column for name, column in zip(own, columns))
        self._columns, self._names = columns, own
        self._length = lengths[0] if len(lengths) == len(columns) else None

    @property
    def names(self) -> Any:
        """The columns' names as a tuple, or ``None``."""
        return self._names

    @property
    def num_items(self) -> int:
        """The number of items."""
        return len(self)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This ItemSet has no length, because one of its columns is an iterable without one.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        if self._seekable and indexes_for_itself(self):
            return map(self.__getitem__, range(len(self)))
        return iter(self._columns[0]) if len(self._columns) == 1 else zip(*self._columns, strict=True)

    def __getitem__(self, index: Any) -> Any:
        return _read(self._columns, _checked_index(index, len(self)))

    @property
    def _items(self) -> Any:
        """The columns, or the count. Private in GraphBolt too, but its example programs read and set it."""
        first = self._columns[0]
        return first.count if isinstance(first, _Counted) and len(self._columns) == 1 else self._columns

    @_items.setter
    def _items(self, items: Any) -> None:
        self._assign(items, self._names)

    @property
    def _seekable(self) -> bool:
        return self._length is not None and all(hasattr(column, "__getitem__") for column in self._columns)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(items={self._columns!r}, names={self._names!r})"


class HeteroItemSet:
    """An `ItemSet` for each node or edge type, read one after another in the dict's order.

    Indexing gives a dict with the types that have items there.

    >>> items = HeteroItemSet({"a": ItemSet(torch.tensor([10, 11])), "b": ItemSet(torch.tensor([20]))})
    >>> items[1:3]
    {'a': tensor([11]), 'b': tensor([20])}
    """

    def __init__(self, itemsets: Mapping[Any, ItemSet]) -> None:
        if not isinstance(itemsets, Mapping) or not all(isinstance(s, ItemSet) for s in itemsets.values()):
            raise BadTypeError(f"itemsets must be a dict of ItemSets by type, but is {describe(itemsets)}.")
        self._itemsets = {type_name(key): items for key, items in itemsets.items()}
        if len(self._itemsets) < len(itemsets) or (None in itemsets and len(itemsets) > 1):
            raise BadValueError(f"Each ItemSet needs a type of its own, but the keys are {list(itemsets)}.")
        names = {items.names for items in itemsets.values()}
        if len(names) != 1:
            raise BadValueError(
                f"There must be at least one ItemSet, and all need the same names, but they have {names}."
            )
        self._names = names.pop()

    @property
    def names(self) -> Any:
        """The columns' names as a tuple, or ``None``."""
        return self._names

    @property
    def num_items(self) -> int:
        """The number of items of all types."""
        return len(self)

    def __len__(self) -> int:
        return sum(map(len, self._itemsets.values()))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._seekable and indexes_for_itself(self):
            return map(self.__getitem__, range(len(self)))
        return ({key: item} for key, items in self._itemsets.items() for item in items)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        checked = _checked_index(index, len(self))
        if not isinstance(checked, slice):
            return {key: take_items(self._itemsets[key], part) for key, part in _split(self, checked).items()}
        if checked.start >= checked.stop:
            raise BadValueError(f"{index} selects none of the {len(self)} items, so the result would have no type.")
        parts = _split(self, checked)
        keys, ends = list(self._itemsets), type_offsets(self)[1:]
        if checked.start and checked.start in ends:  # GraphBolt keeps the type that ends here, empty
            parts = {keys[ends.index(checked.start)]: slice(0, 0), **parts}
        return {key: take_items(self._itemsets[key], part) for key, part in parts.items()}

    @property
    def _seekable(self) -> bool:
        return all(items._seekable for items in self._itemsets.values())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(itemsets={self._itemsets!r}, names={self._names!r})"


class ItemSetDict(HeteroItemSet):
    """The old dialect's name for `HeteroItemSet`."""

    def __init__(self, itemsets: Mapping[Any, ItemSet]) -> None:
        super().__init__(itemsets)
        if "seeds" in (self._names or ()):
            gb_warning("In the final dialect, ItemSetDict is called HeteroItemSet.", DeprecationWarning)


def sets_by_type(items: Any) -> dict[Any, Any]:
    """The sets of a `HeteroItemSet`, or any other set under the type ``None``."""
    return items._itemsets if isinstance(items, HeteroItemSet) else {None: items}


def type_offsets(items: Any) -> list[int]:
    """(types + 1,) the index at which each type's items start, and then the number of items."""
    return [0, *itertools.accumulate(map(len, sets_by_type(items).values()))]


def item_columns(items: ItemSet) -> tuple[Any, ...]:
    """The set's columns, in the order of its ``names``."""
    return items._columns


def take_items(items: ItemSet, index: int | slice | torch.Tensor) -> Any:
    """``items[index]``, for an index that is known to be in range."""
    return items[index] if indexes_for_itself(items) else _read(items._columns, index)


def take_by_type(items: HeteroItemSet, index: torch.Tensor) -> tuple[dict[Any, Any], dict[Any, int]]:
    """``items[index]`` for an index that is known to be in range, and the number of its items of each type."""
    sets, parts = sets_by_type(items), _split(items, index)
    counts = {key: part.shape[0] for key, part in parts.items()}
    if indexes_for_itself(items):
        return items[index], counts
    return {key: take_items(sets[key], part) for key, part in parts.items()}, counts


def _split(items: HeteroItemSet, index: int | slice | torch.Tensor) -> dict[str, Any]:
    """For each type with items at ``index``, their places in its own set."""
    sets, offsets = sets_by_type(items), type_offsets(items)
    if isinstance(index, int):
        which = bisect.bisect_right(offsets, index) - 1
        return {list(sets)[which]: index - offsets[which]}
    parts: dict[str, Any] = {}
    for key, first, end in zip(sets, offsets, offsets[1:]):
        if isinstance(index, slice):
            if max(index.start, first) < min(index.stop, end):
                parts[key] = slice(max(index.start, first) - first, min(index.stop, end) - first)
        else:
            places = index.numpy()
            inside = places[(places >= first) & (places < end)]
            if len(inside):
                parts[key] = torch.from_numpy(inside - first)
    return parts


def _read(columns: tuple[Any, ...], index: int | slice | torch.Tensor) -> Any:
    values = tuple([_take(column, index) for column in columns])
    return values[0] if len(values) == 1 else values


def indexes_for_itself(items: ItemSet | HeteroItemSet) -> bool:
    """Whether ``items`` is of a user's subclass with a ``__getitem__`` of its own, which every read must go through."""
    return type(items).__getitem__ not in (ItemSet.__getitem__, HeteroItemSet.__getitem__)


class _Counted:
    """The column 0, 1, ..., count - 1, which takes no memory."""

    def __init__(self, count: int, dtype: torch.dtype) -> None:
        self.count, self.dtype = count, dtype

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self.__getitem__, range(self.count))

    def __getitem__(self, index: int | slice | torch.Tensor) -> torch.Tensor:
        if isinstance(index, slice):
            return torch.arange(index.start, index.stop, dtype=self.dtype, device="cpu")
        if isinstance(index, int):
            return torch.tensor(index, dtype=self.dtype, device="cpu")
        return index.to(self.dtype, copy=True)

    def __repr__(self) -> str:
        return str(self.count)


def _column(items: Any) -> Any:
    if isinstance(items, (int, np.integer)) or getattr(items, "ndim", None) == 0:
        dtype = items.dtype if isinstance(items, torch.Tensor) else torch.int64
        return _Counted(check_int("The number of items", items, 0), dtype)
    if isinstance(items, torch.Tensor) or (isinstance(items, np.ndarray) and items.dtype.kind in "biufc"):
        return as_tensor("A column", keep_mapped(items))
    if isinstance(items, (str, Mapping)) or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
        raise BadTypeError(
            f"A column must be a count, a tensor or an iterable, but is {describe(items)}. "
            "For a dict by type, use HeteroItemSet."
        )
    if hasattr(items, "iloc"):  # pandas would look items up by label
        return _column(items.to_numpy())
    if isinstance(items, list) and set(map(type, items)) == {int, float}:  # or a batch's dtype would be left to luck
        return [*map(float, items)]
    return items


def _times(column: Any) -> Any:
    """Python's floats as float64. Collating makes float32, which rounds today's Unix times to 128 seconds."""
    floats = isinstance(column, (list, tuple)) and set(map(type, column)) == {float}
    return torch.tensor(column, dtype=torch.float64, device="cpu") if floats else column


def _length_of(column: Any) -> int | None:
    try:
        return len(column)
    except TypeError:  # an ItemSet or a datapipe has a __len__ even if it has no length
        return None


def _checked_index(index: Any, length: int) -> int | slice | torch.Tensor:
    """``index`` as an int, a plain slice or a tensor, all within ``range(length)``."""
    if isinstance(index, slice):
        start, stop, step = index.indices(length)
        return slice(start, max(start, stop)) if step == 1 else torch.as_tensor(np.arange(start, stop, step))
    if isinstance(index, list) or getattr(index, "ndim", 0) > 0:
        places = as_tensor("The index", index).cpu()
        if places.dtype == torch.bool and places.shape == (length,):
            return places.nonzero()[:, 0]
        places = as_id_vector("The index", places).long()
        places = torch.where((places < 0) & (places >= -length), places + length, places)
        cpu.check_ids(places, length, "Item")
        return places
    try:
        place = operator.index(index)
    except TypeError:
        raise TypeError(f"Items are indexed by int, slice, list or tensor, not by {describe(index)}.") from None
    if not -length <= place < length:
        raise BadIdError(f"Item {place} is out of range: there are {length}.")
    return place % length


def _take(column: Any, index: int | slice | torch.Tensor) -> Any:
    if isinstance(index, int) or isinstance(column, _Counted):
        return column[index]
    if isinstance(column, torch.Tensor):
        return cpu.take_rows(column, index) if isinstance(index, torch.Tensor) else column[index]
    return [column[i] for i in (range(index.start, index.stop) if isinstance(index, slice) else index.tolist())]
