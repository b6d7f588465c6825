"""Padding one tensor.

On the CPU these go through NumPy and recycled buffers: torch's own operations would start a team of spinning
threads beside each of the loader's.
"""

from __future__ import annotations

import bisect
import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, describe, gb_warning
from gbpipes.core.types import attribute_key, unwrapped
from gbpipes.kernels.cpu import buffers

IGNORED_LABEL = -100


def pad_rows(tensor: torch.Tensor, rows: int, fill: Any, in_place: bool = False) -> torch.Tensor:
    """``tensor`` followed by rows of ``fill``, a number or one for each column, up to ``rows`` in all.

    With ``in_place`` the result may share the memory of ``tensor``, which nobody else may hold.
    """
    real, tensor = tensor.shape[0], tensor if type(tensor) is torch.Tensor else unwrapped("A tensor to pad", tensor)
    if not tensor.is_cpu or tensor.requires_grad:
        padding = torch.tensor(fill, dtype=tensor.dtype, device=tensor.device)
        return torch.cat([tensor, padding.expand(rows - real, *tensor.shape[1:])])
    if tensor.dtype in buffers.NUMPY_DTYPES and not tensor.is_neg():
        given = tensor.numpy()  # most tensors are small, and calls into torch would cost more than the copy
        if rows * given.itemsize * math.prod(given.shape[1:]) < buffers.SMALLEST:
            array = np.empty((rows, *given.shape[1:]), given.dtype)
            array[:real], array[real:] = given, fill
            return torch.from_numpy(array)
    out = buffers.extend(tensor, rows) if in_place else None
    copied = out is None
    out = buffers.empty((rows, *tensor.shape[1:]), tensor.dtype) if out is None else out
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        bits = torch.int16 if tensor.element_size() == 2 else torch.int8  # NumPy lacks these floats
        source, target, fill = tensor.view(bits), out.view(bits), torch.tensor(fill).to(out.dtype).view(bits).numpy()
    else:
        source, target = tensor.resolve_conj().resolve_neg(), out
    array = target.numpy()
    if copied:
        array[:real] = source.numpy()
    array[real:] = fill
    return out


def prefix_mask(real: int, slots: int, device: torch.device) -> torch.Tensor:
    """``True`` in the first ``real`` of ``slots``."""
    if device.type != "cpu":
        return torch.arange(slots, device=device) < real
    mask = np.empty(slots, np.bool_) if slots < buffers.SMALLEST else buffers.empty_array(slots, np.bool_)
    mask[:real], mask[real:] = True, False
    return torch.from_numpy(mask)


def count_real(mask: torch.Tensor) -> int:
    """The length of a mask's prefix of real entries, which on the CPU a search finds at once."""
    if not mask.is_cpu:
        return int(mask.sum())
    return bisect.bisect_left(mask.numpy(), True, key=operator.not_)


def pad_csc(
    indptr: torch.Tensor,
    indices: torch.Tensor,
    edge_slots: int,
    column_slots: int,
    real_rows: int,
    row_slots: int,
    in_place: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Add edges that go through the padding rows in turn, and are dealt evenly to the padding columns."""
    edges, columns = indices.shape[0], indptr.shape[0] - 1
    spare_edges, spare_columns = edge_slots - edges, column_slots - columns
    ends = edges + np.arange(1, spare_columns + 1, dtype=np.int64) * spare_edges // spare_columns
    sources = real_rows + np.arange(spare_edges, dtype=np.int64) % (row_slots - real_rows)
    if max(edge_slots, row_slots) >= 2**31:
        indptr, indices = indptr.long(), indices.long()
    return pad_rows(indptr, column_slots + 1, ends, in_place), pad_rows(indices, edge_slots, sources, in_place)


def label_padding(dtype: torch.dtype) -> float:
    """What cross-entropy ignores for classes, and NaN for floats, so that a forgotten mask is loud."""
    if dtype.is_floating_point:
        return float("nan")
    return IGNORED_LABEL if dtype.is_signed and not dtype.is_complex else 0


class PadValues(dict[Any, float]):
    """A user's ``pad_values``, which notices names that match nothing."""

    def __init__(self, given: Any = None) -> None:
        given = {} if given is None else given
        if not (isinstance(given, Mapping) and all(isinstance(value, numbers.Real) for value in given.values())):
            raise BadTypeError(f"pad_values must be a dict of numbers by feature name, but is {describe(given)}.")
        for key, value in given.items():
            self[attribute_key(key)] = int(value) if isinstance(value, numbers.Integral) else float(value)
        self.unused = set(self)

    def warn_of_unused(self, fetched_later: Iterable[Any]) -> None:
        """Warn of names that nothing has used, once a batch has been through all stages."""
        later = {name for key in fetched_later for name in (key, key[1] if isinstance(key, tuple) else key)}
        unused, self.unused = self.unused - later, set()
        if unused:
            gb_warning(
                f"pad_values names {sorted(unused, key=str)}, which no padding used. Its keys are the names of "
                "features or of your own attributes, (type, name), or 'labels'."
            )


def pad_value(pad_values: Mapping[Any, float], key: Any, dtype: torch.dtype, default: float = 0) -> float:
    """The user's value for a field or feature, given by its key or, for all types at once, by its name."""
    name = key[1] if isinstance(key, tuple) and key not in pad_values else key
    if name not in pad_values:
        return default
    value = pad_values[name]
    if isinstance(pad_values, PadValues):
        pad_values.unused.discard(name)
    if not dtype.is_floating_point and not dtype.is_complex:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not low <= value <= high or value != int(value):
            raise BadValueError(f"The pad value {value} does not fit {key!r}, which has dtype {dtype}.")
    return value
