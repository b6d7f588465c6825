"""Checking arrays that already hold many graphs end to end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, UnknownNameError, check_flag, describe
from gbpipes.core.types import TypeName, as_id_vector, as_ids, as_tensor, of_type, to_typed, type_name
from gbpipes.kernels.cpu.jit import Array
from gbpipes.packing.graph_columns import (
    EDGE,
    GRAPH,
    GRAPHS,
    LEVELS,
    NODE,
    Axis,
    Columns,
    Field,
    Key,
    as_column,
    counted,
    end_axes,
    local_edges,
    offsets_of,
)
from gbpipes.packing.graph_levels import check_name, check_not_rounded, settle_level
from gbpipes.storage.mapping import keep_mapped


def columns_from_arrays(
    num_nodes: Any, num_edges: Any, edge_index: Any, local_ids: bool, attributes: Mapping[Any, Mapping[str, Any] | None]
) -> Columns:
    """See `GraphSet.from_arrays`. ``attributes`` are grouped by declared level, and ``None`` declares none."""
    offsets = _offsets(_typed(num_nodes), _typed(num_edges))
    rows = {axis: int(bounds[-1]) for axis, bounds in offsets.items()}
    given = _typed(edge_index)
    if given.keys() != _typed(num_edges).keys():
        raise BadValueError(
            "num_edges and edge_index go together, with the same edge types if typed, but they are "
            f"{describe(num_edges)} and {describe(edge_index)}."
        )
    edges = {}
    for name in _typed(num_edges):
        pair = given[name]
        if isinstance(pair, (tuple, list)) and len(pair) == 2 and np.shape(pair[0]) == np.shape(pair[1]):
            pair = torch.stack([as_ids("edge_index", end) for end in pair])
        ends = as_ids(f"edge_index{of_type(name)}", keep_mapped(pair)).cpu().numpy()
        if ends.shape != (2, rows[EDGE, name]):
            raise BadValueError(
                f"edge_index{of_type(name)} must have shape (2, {rows[EDGE, name]}), to match num_edges, but has "
                f"shape {ends.shape}."
            )
        edges[name] = local_edges(name, ends, offsets, check_flag("local_ids", local_ids))

    values: dict[Field, torch.Tensor] = {}
    objects: dict[Key, list[Any]] = {}
    seen: set[Key] = set()
    for level, named in attributes.items():
        if not isinstance(named, (Mapping, type(None))):
            raise BadTypeError(f"{level}_attributes must be a dict by name, but is {describe(named)}.")
        for name, value in (named or {}).items():
            for owner, array in _typed(value).items():
                key = owner, check_name(name)
                if key in seen:
                    raise BadValueError(f"There are two attributes {name!r}{of_type(owner)}. Rename one of them.")
                seen.add(key)
                tensor = _as_rows(name, array, level)
                if tensor is None:
                    objects[key] = array.tolist() if isinstance(array, np.ndarray) else list(array)
                    _field(key, GRAPH, len(array), rows)
                else:
                    values[_field(key, level, len(tensor), rows)] = as_column(tensor)
    return Columns(offsets, edges, values, objects, np.arange(rows[GRAPHS], dtype=np.int64))


def _typed(value: Any) -> dict[TypeName, Any]:
    return {type_name(key): item for key, item in to_typed(value).items()}


def _offsets(num_nodes: dict[TypeName, Any], num_edges: dict[TypeName, Any]) -> dict[Axis, Array]:
    if not num_nodes:
        raise BadValueError("num_nodes must have a count for each graph, but is empty or None.")
    offsets: dict[Axis, Array] = {}
    for level, typed in ((NODE, num_nodes), (EDGE, num_edges)):
        for name, value in typed.items():
            what = f"num_{level}s{of_type(name)}"
            counts = as_id_vector(what, value).cpu().numpy()
            if len(counts) and not 0 <= counts.min() <= counts.max() < 2**31:
                raise BadValueError(f"{what} must be from 0 to 2**31 - 1, but spans {counts.min()} to {counts.max()}.")
            offsets[level, name] = offsets_of(counts)
            if level == EDGE and not all(axis in offsets for axis in end_axes(name)):
                raise UnknownNameError(f"num_nodes lacks an end of the edges{of_type(name)}: it has {[*num_nodes]}.")
    lengths = {len(bounds) - 1 for bounds in offsets.values()}
    if len(lengths) > 1:
        raise BadValueError(f"All counts must be for the same graphs, but their lengths are {sorted(lengths)}.")
    return {**offsets, GRAPHS: np.arange(lengths.pop() + 1, dtype=np.int64)}


def _as_rows(name: str, value: Any, level: str | None) -> torch.Tensor | None:
    """An attribute as a tensor, or ``None`` if it is an object for each graph, such as a string or a list of them."""
    may_be_objects, is_list = level in (None, GRAPH), isinstance(value, (list, tuple))
    if may_be_objects and isinstance(value, np.ndarray) and value.dtype.kind in "USO":
        return None
    try:
        tensor = as_tensor(f"The attribute {name!r}", keep_mapped(value))
    except BadTypeError:
        if is_list and may_be_objects and not _is_numeric(value):
            return None
        raise
    if tensor.ndim == 0:
        raise BadTypeError(f"{name!r} must be a dense array of rows, but is {describe(tensor)}.")
    if is_list and tensor.is_floating_point():
        integers = [item for item in value if isinstance(item, int)]
        check_not_rounded(repr(name), torch.tensor(integers, dtype=torch.int64, device="cpu"), tensor.dtype)
    return tensor


def _is_numeric(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_numeric, value))
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    return isinstance(value, (int, float, torch.Tensor))


def _field(key: Key, declared: str | None, length: int, rows: dict[Axis, int]) -> Field:
    owner, name = key
    axes = [(level, owner) for level in LEVELS if declared in (None, level) and (level, owner) in rows]
    if not axes:
        raise UnknownNameError(
            f"There are no {declared or 'node or edge'}s{of_type(owner) or ' without a type'} for the attribute "
            f"{name!r}. The set has {', '.join(counted(count, axis) for axis, count in rows.items())}."
        )
    fitting = [axis[0] for axis in axes if rows[axis] == length]
    if not fitting:
        raise BadValueError(
            f"The attribute {name!r} has {length} rows, but needs one for each of the "
            f"{' or the '.join(counted(rows[axis], axis) for axis in axes)}."
        )
    remedy = f"Give it in {' or '.join(level + '_attributes' for level in fitting)}."
    return Field(name, owner, settle_level(key, fitting, remedy))
