"""`FixedSizeOptions` as they apply to the types and attributes of particular graphs."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadValueError, UnknownNameError, check_fits_memory, describe, gb_warning
from gbpipes.core.types import as_tensor, of_type, type_name
from gbpipes.kernels.cpu.jit import Array
from gbpipes.packing.graph_columns import GRAPH, GRAPHS, Axis, Columns, Field, Key, counted, end_axes
from gbpipes.packing.graph_levels import SPLIT_MASKS, check_known
from gbpipes.packing.options import FixedSizeOptions, is_given, options_for
from gbpipes.padding.rows import IGNORED_LABEL, label_padding
from gbpipes.padding.sizes import GROWTH

LABEL_NAMES = ("y", "label", "labels")
_BYTES_OF_AN_EMPTY_PACK = 2048


class Padding:
    """The rows of a padded batch along each axis, and what fills them.

    Args:
        options: Sizes and pad values.
        axes: The graphs' axes.
        sizes: (graphs, axes) counts, from which a missing edge limit is derived.
        is_even: Pad as PopTorch Geometric does: spare rows are split evenly over the padding graphs, padding edges
            loop on their graph's first node, labels get no value of their own, and objects are copied.
    """

    def __init__(self, options: FixedSizeOptions, axes: Sequence[Axis], sizes: Array, *, is_even: bool = False) -> None:
        self._options, self.is_even = copy.deepcopy(options), is_even
        self.limits = {axis: _limit(options, axis, axes) for axis in axes}
        counts = dict(zip(axes, sizes.T))
        for axis, limit in self.limits.items():
            self.limits[axis] = limit or self._enough_edges(axis, counts)
        self.check_memory()
        self.rows = np.array([*self.limits.values()], np.int64)
        self._fills: dict[tuple[Field, torch.dtype], Array] = {}

    @property
    def room(self) -> Array:
        """The most real rows along each axis."""
        return self.rows - 1

    @property
    def options(self) -> FixedSizeOptions:
        """The options, with every limit filled in."""
        return options_for(self.limits, self._options)

    def check_memory(self, packs: int = 1) -> None:
        """Raise if so many packs could not be held even without their attributes."""
        each = 8 * sum(self.limits.values()) + _BYTES_OF_AN_EMPTY_PACK
        check_fits_memory(packs * each, f"A step of {packs} padded batches", "Lower the fixed sizes or that number.")

    def holds(self, totals: Iterable[int]) -> bool:
        """Whether so many real rows leave a padding row along each axis."""
        return all(map(operator.lt, totals, self.limits.values()))

    def check_axes(self, columns: Columns) -> None:
        """Raise unless these graphs have the types that this padding was made for."""
        if [*columns.offsets] != [*self.limits]:
            raise BadValueError(
                f"All batches must have the same types, but there are {[*self.limits]} and {[*columns.offsets]}."
            )

    def grown_to_fit(self, totals: Sequence[int]) -> Padding:
        """This padding with all sizes times the least power of 1.25 that leaves room for ``totals``."""
        grown, factor = copy.copy(self), Fraction(1)
        while not grown.holds(totals):
            factor *= GROWTH
            grown.limits = {axis: math.ceil(limit * factor) for axis, limit in self.limits.items()}
        grown.rows = np.array([*grown.limits.values()], np.int64)
        return grown

    def excess(self, what: str, totals: Iterable[int]) -> str:
        """The start of an error about graphs that do not fit."""
        rows = {axis: int(total) for axis, total in zip(self.limits, totals) if (axis, total) != (GRAPHS, 1)}
        has = ", ".join(counted(total, axis) for axis, total in rows.items())
        limits = ", ".join(counted(self.limits[axis], axis) for axis in rows)
        return f"{what} has {has}, but the fixed sizes are {limits}, and padding needs one of each."

    def fill(self, field: Field, column: torch.Tensor) -> Array:
        """The bytes of the attribute's pad value: one element, or one row of ``column``."""
        key = field, column.dtype
        fill = self._fills.get(key)
        if fill is None:
            value = self._value(field, column.dtype)
            if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0:
                return _row(field, column, value).view(torch.uint8).numpy()  # not kept, since it has the row's size
            fill = self._fills[key] = self._element(field, column.dtype, value).view(torch.uint8).numpy()
        return fill

    def _element(self, field: Field, dtype: torch.dtype, value: Any) -> torch.Tensor:
        try:
            if not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
                is_named = {field.name, (field.owner, field.name)} & self._options.pad_values.keys()
                if is_named and value % 1:  # a level's value serves all dtypes, and is rounded
                    raise ValueError
                value = int(value)
                if not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
                    raise OverflowError
            return torch.full((1,), value, dtype=dtype, device="cpu")
        except (ValueError, TypeError, OverflowError, RuntimeError):
            raise BadValueError(
                f"{field.name!r} has dtype {dtype}, which cannot hold the pad value {value}. Give it a value of "
                f"its own, as in pad_values={{{field.name!r}: 0}}."
            ) from None

    def object_for(self, key: Key, real: list[Any]) -> Any:
        """What padding graphs hold of an attribute that is no tensor."""
        return self._options.pad_graph_defaults.get(key[1], real[0] if real and self.is_even else None)

    def _value(self, field: Field, dtype: torch.dtype) -> Any:
        options = self._options
        own = options.pad_values.get((field.owner, field.name), options.pad_values.get(field.name))
        if own is None and field.level == GRAPH:
            own = options.pad_graph_defaults.get(field.name)  # a number in a PyG graph is a tensor in a batch
        if own is not None:
            return own
        if field.is_index or field.name in (*SPLIT_MASKS, "is_seed"):
            return 0
        if field.name.startswith("clean_") and dtype == torch.int64 and not self.is_even:  # targets of denoising
            return IGNORED_LABEL
        value = getattr(options, f"{field.level}_pad_value")
        if field.name in LABEL_NAMES and not (is_given(value) or self.is_even):
            if label_padding(dtype) == 0:
                gb_warning(
                    f"The labels {field.name!r}{of_type(field.owner)} have dtype {dtype}, which has no spare value, so "
                    f"they pad with 0 and a loss without the mask counts padding. Convert them with .long(), or "
                    f"choose the value, as in pad_values={{{field.name!r}: 0}}, and use {field.level}s_mask."
                )
            return label_padding(dtype)
        return value

    def _enough_edges(self, axis: Axis, counts: dict[Axis, Array]) -> int:
        """An edge limit that these graphs cannot reach within the limits on nodes and graphs."""
        edges, graphs = counts[axis], self.limits[GRAPHS] - 1
        largest = int(edges.max(initial=0))
        most = largest * graphs
        for end in end_axes(axis[1]):
            density = float((edges / np.maximum(counts[end], 1)).max(initial=0))
            most = min(most, max(math.ceil(density * (self.limits[end] - 1)), largest))
        return most + 1 + (graphs if self.is_even else 0)


def padding_for(options: FixedSizeOptions, columns: Columns, sizes: Array | None = None) -> Padding:
    """The padding of graphs like these, which have ``sizes`` if not their own. Pad values are checked now."""
    padding = Padding(options, [*columns.offsets], columns.sizes() if sizes is None else sizes)
    check_known("pad_values", options.pad_values, columns.layout)
    names = {*(field.name for field in columns.layout if field.level == GRAPH), *(name for _, name in columns.objects)}
    for name in options.pad_graph_defaults.keys() - names:
        raise UnknownNameError(f"pad_graph_defaults names {name!r}, but the graph attributes are {sorted(names)}.")
    for field, column in columns.values.items():
        padding.fill(field, column)
    return padding


def _row(field: Field, column: torch.Tensor, value: Any) -> torch.Tensor:
    """An array from ``pad_graph_defaults`` as the elements of one row of ``column``."""
    name = f"pad_graph_defaults[{field.name!r}]"
    given = as_tensor(name, np.asarray(value) if isinstance(value, (list, tuple)) else value).detach().cpu()
    row = given.to(column.dtype)
    is_exact = row.is_floating_point() or row.is_complex() or torch.equal(row.to(given.dtype), given)
    if not is_exact or given.shape not in (column.shape[1:], (1, *column.shape[1:])):
        raise BadValueError(
            f"{name} is {describe(given)}, but each graph's {field.name!r} has shape {tuple(column.shape[1:])} and "
            f"dtype {column.dtype}. Give such an array, or a number."
        )
    return row.flatten().clone(memory_format=torch.contiguous_format)


def _limit(options: FixedSizeOptions, axis: Axis, axes: Sequence[Axis]) -> int:
    """The limit that the options set along an axis, or 0."""
    level, name = axis
    given = getattr(options, f"num_{level}s")
    if not isinstance(given, dict):
        return given or 0
    limits = {type_name(key): limit for key, limit in given.items()}
    if name not in limits:
        types = [other for kind, other in axes if kind == level]
        raise UnknownNameError(
            f"num_{level}s has no limit for the {level}s{of_type(name) or ' of untyped graphs'}. It has {[*limits]}; "
            f"give one int{'' if name is None else f', or a dict with each of {types}'}."
        )
    return limits[name]
