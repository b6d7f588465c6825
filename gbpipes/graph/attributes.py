"""Joining a user's arrays by type into one attribute of a graph."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from gbpipes.core.dates import TICKS, as_dates, in_unit, unit_of
from gbpipes.core.errors import BadGraphError, BadTypeError, BadValueError, describe
from gbpipes.core.types import ORIGINAL_EDGE_ID, TypeName, type_name
from gbpipes.graph.parts import as_attribute


class Joined(NamedTuple):
    """An attribute with a row for every node or edge, of the types that lack it too."""

    values: torch.Tensor
    types: Collection[TypeName]
    """Those that have it."""
    unit: str | None
    """Of dates."""


def join_attributes(kind: str, attributes: Any, counts: dict[TypeName, int]) -> dict[str, Joined]:
    """`join_attribute` for each entry of the argument ``node_attributes`` or ``edge_attributes``."""
    if attributes is not None and not isinstance(attributes, Mapping):
        raise BadTypeError(f"{kind}_attributes must be a dict by name, but is {describe(attributes)}.")
    joined = {}
    for name, value in (attributes or {}).items():
        if isinstance(value, Mapping):
            pieces = {type_name(key): piece for key, piece in value.items()}
        else:
            pieces = {next(iter(counts)) if len(counts) == 1 else None: value}
        every = name == ORIGINAL_EDGE_ID or not counts
        if pieces.keys() != counts.keys() and (every or not pieces or pieces.keys() - counts.keys()):
            which = "each" if every else "one or more"
            wanted = "an array" if None in counts else f"a dict with an array for {which} of {list(counts)}"
            raise BadValueError(f"The {kind} attribute {name!r} must be {wanted}, but has the types {list(pieces)}.")
        joined[name] = join_attribute(kind, name, pieces, counts)
    return joined


def join_attribute(kind: str, name: str, pieces: dict[TypeName, Any], counts: dict[TypeName, int]) -> Joined:
    """One tensor with the types in the order of ``counts``. Dates become int64 counts of their finest unit.

    Rows of a type without a piece hold 0, or 1 if they could be edge weights, so that such edges are equally likely.
    """
    what = f"The {kind} attribute {name!r}"
    dates = {key: found for key, piece in pieces.items() if (found := as_dates(what, piece)) is not None}
    unit = max(map(unit_of, dates.values()), key=TICKS.__getitem__, default=None)
    if unit is not None:
        if numbers := [key for key in pieces if key not in dates and counts[key]]:
            raise BadGraphError(f"{what} has dates for {list(dates)} but numbers for {numbers}. Make them all dates.")
        pieces = pieces | {key: in_unit(what, own, unit) for key, own in dates.items()}
    tensors = {
        key: as_attribute(kind, name, _unrounded(pieces[key]), count) for key, count in counts.items() if key in pieces
    }
    filled = [tensor for tensor in tensors.values() if len(tensor)] or list(tensors.values())[:1]
    if len({(_family(tensor), tensor.shape[1:]) for tensor in filled}) > 1:
        raise BadGraphError(
            f"{what} must have one dtype and row shape for all types, but is "
            f"{' and '.join(map(describe, filled))}. Convert them, or keep them in a feature store."
        )
    if len(filled) == 1 and len(filled[0]) == sum(counts.values()):
        return Joined(filled[0], pieces.keys(), unit)
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in filled))
    filler = torch.full(
        (), kind == "edge" and (dtype.is_floating_point or dtype == torch.bool), dtype=dtype, device="cpu"
    )
    rows = [
        tensors[key].cpu().to(dtype) if key in tensors else filler.expand(count, *filled[0].shape[1:])
        for key, count in counts.items()
        if count
    ]
    return Joined(torch.cat(rows), pieces.keys(), unit)


def _unrounded(piece: Any) -> Any:
    """A list of floats as float64 if they are as large as Unix times, which torch's float32 would round by seconds."""
    if isinstance(piece, (list, tuple)) and any(type(value) is float and 2**24 < abs(value) < 2**63 for value in piece):
        return torch.tensor(piece, dtype=torch.float64, device="cpu")
    return piece


def _family(tensor: torch.Tensor) -> Any:
    """Dtypes of one family have a common dtype that holds all their values."""
    if tensor.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        return int
    return float if tensor.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64) else tensor.dtype
