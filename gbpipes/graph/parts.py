"""The checks that the arrays of a graph must pass together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gbpipes.core.csc import AttributeInfo, Parts, checked_attribute, with_info
from gbpipes.core.dates import TICKS
from gbpipes.core.errors import BadGraphError, BadTypeError, BadValueError, describe
from gbpipes.core.types import as_ids, as_tensor, etype_str_to_tuple, type_name
from gbpipes.kernels.cpu.build import first_descent
from gbpipes.storage.mapping import keep_mapped


def check_layout(parts: Parts) -> Parts:
    """Check names, dtypes and lengths, which reads no long array. Returns the parts as kernels need them."""
    node_ids = _type_map("node_type_to_id", parts.node_type_to_id)
    edge_ids = _type_map("edge_type_to_id", parts.edge_type_to_id)
    for edge_type in edge_ids or ():
        for end in etype_str_to_tuple(edge_type)[::2]:
            if end not in (node_ids or ()):
                raise _Inconsistent(f"The edge type {edge_type!r} names {end!r}, which node_type_to_id lacks.")

    indptr, indices = _vector("csc_indptr", parts.csc_indptr), _vector("indices", parts.indices)
    if len(indptr) == 0:
        raise BadGraphError("csc_indptr is empty. It has one entry more than there are nodes, so at least [0].")
    num_nodes, num_edges = len(indptr) - 1, len(indices)
    if indices.dtype == torch.int32 and num_nodes > 2**31:
        raise BadGraphError(f"int32 indices cannot name {num_nodes} nodes. Pass int64 indices.")
    if indices.device != indptr.device:
        raise BadGraphError(f"csc_indptr is on {indptr.device} but indices on {indices.device}. Use graph.to().")

    type_offset = None if parts.node_type_offset is None else _vector("node_type_offset", parts.node_type_offset)
    _check_node_offsets(type_offset, node_ids, num_nodes)
    checked = Parts(
        indptr,
        indices,
        type_offset,
        _edge_types(parts.type_per_edge, node_ids, edge_ids, num_edges),
        node_ids,
        edge_ids,
        _attributes("node", parts.node_attributes, num_nodes),
        _attributes("edge", parts.edge_attributes, num_edges),
        parts.edge_order_lost,
    )
    _check_ends(indptr, num_edges)
    return _with_checked_info(checked, parts.attribute_info)


def check_contents(parts: Parts) -> None:
    """Check every offset, source and edge type of parts that passed `check_layout`."""
    indptr = parts.csc_indptr
    descents = (indptr[1:] < indptr[:-1]).nonzero()
    if len(descents):
        at = int(descents[0])
        raise BadGraphError(
            f"csc_indptr must never decrease, but goes from {int(indptr[at])} to {int(indptr[at + 1])} at node "
            f"{at}. To build a graph from an edge list, use from_edges."
        )
    _check_range("indices", parts.indices, len(indptr) - 1, "nodes")
    if parts.type_per_edge is not None:
        _check_range("type_per_edge", parts.type_per_edge, len(parts.edge_type_to_id or ()), "edge types")
        at = first_descent(indptr.cpu(), parts.type_per_edge.cpu())
        if at >= 0:
            raise BadGraphError(
                f"Edges must be sorted by type within each column, but type_per_edge falls at position {at}. "
                "Sort them, or let from_edges build the graph."
            )


def as_attribute(kind: str, name: Any, value: Any, count: int) -> torch.Tensor:
    """A user's ``value`` as an attribute of ``count`` nodes or edges. A mapped array stays mapped."""
    return checked_attribute(kind, name, keep_mapped(value), count)


class _Inconsistent(BadGraphError, AssertionError):
    """GraphBolt raises either type for these, depending on which other parts are present."""


def _vector(name: str, value: Any) -> torch.Tensor:
    ids = as_ids(name, keep_mapped(value))
    if ids.ndim != 1:
        raise BadGraphError(f"{name} must have one dimension, but has shape {tuple(ids.shape)}.")
    return ids


def _type_map(name: str, ids: Any) -> dict[str, int] | None:
    if ids is None:
        return None
    if not isinstance(ids, Mapping):
        raise BadTypeError(f"{name} must be a dict from names to IDs, but is {describe(ids)}.")
    named = {type_name(key): value for key, value in ids.items()}
    for key, value in named.items():
        if not isinstance(key, str) or not isinstance(value, int):
            raise BadTypeError(f"{name} must map strings to ints, but maps {key!r} to {describe(value)}.")
    if sorted(named.values()) != list(range(len(named))):
        raise BadValueError(f"{name} must use each ID from 0 to {len(named) - 1} once, but is {named}.")
    return named or None


def _check_node_offsets(offset: torch.Tensor | None, node_ids: dict[str, int] | None, num_nodes: int) -> None:
    if offset is None:
        if node_ids is not None and len(node_ids) > 1:
            raise _Inconsistent(f"A graph with {len(node_ids)} node types needs node_type_offset.")
        return
    if node_ids is None:
        raise BadGraphError("node_type_offset needs node_type_to_id, to name the types.")
    offsets: list[int] = offset.tolist()
    if len(offsets) != len(node_ids) + 1:
        raise _Inconsistent(
            f"node_type_offset needs {len(node_ids) + 1} entries for {len(node_ids)} types, but has {len(offsets)}."
        )
    if offsets[0] != 0 or offsets[-1] != num_nodes or offsets != sorted(offsets):
        raise BadGraphError(f"node_type_offset must rise from 0 to the {num_nodes} nodes, but is {offsets}.")


def _edge_types(value: Any, node_ids: Any, edge_ids: Any, num_edges: int) -> torch.Tensor | None:
    if value is None:
        if node_ids is not None and num_edges and len(edge_ids or ()) != 1:
            raise _Inconsistent("A typed graph needs edge_type_to_id and, with several types, type_per_edge.")
        return None
    if edge_ids is None and (num_edges or node_ids is None):
        raise BadGraphError("type_per_edge needs edge_type_to_id, to name the types.")
    types = as_tensor("type_per_edge", keep_mapped(value))
    narrow = types.dtype in (torch.uint8, torch.int8, torch.int16)
    types = types.contiguous() if narrow else as_ids("type_per_edge", types)
    if types.shape != (num_edges,):
        raise BadGraphError(f"type_per_edge has shape {tuple(types.shape)}, but there are {num_edges} edges.")
    return types


def _attributes(kind: str, attributes: Any, count: int) -> dict[str, torch.Tensor] | None:
    if attributes is None:
        return None
    if not isinstance(attributes, Mapping):
        raise BadTypeError(f"{kind}_attributes must be a dict of tensors, but is {describe(attributes)}.")
    return {name: as_attribute(kind, name, value, count) for name, value in attributes.items()}


def _with_checked_info(parts: Parts, entries: Any) -> Parts:
    """``parts`` with the ``entries`` that are about its attributes."""
    kinds = (
        ("node", parts.node_attributes, parts.node_type_to_id),
        ("edge", parts.edge_attributes, parts.edge_type_to_id),
    )
    for kind, attributes, types in kinds if entries else ():
        for name in attributes or ():
            info = AttributeInfo(**entries.get(f"{kind}/{name}", {}))
            if info.unit not in (None, *TICKS) or not set(info.absent) <= set((types or {}).values()):
                raise BadGraphError(
                    f"The {kind} attribute {name!r} has the unit {info.unit!r} and is absent from the type IDs "
                    f"{list(info.absent)}, but the units are {list(TICKS)} and the types {types}. Replace it first."
                )
            parts = with_info(parts, kind, name, info)
    return parts


def _check_ends(indptr: torch.Tensor, num_edges: int) -> None:
    first, last = int(indptr[0]), int(indptr[-1])
    if first != 0 or last != num_edges:
        raise BadGraphError(
            f"csc_indptr must run from 0 to len(indices), which is {num_edges}, but runs from {first} to {last}."
        )


def _check_range(name: str, values: torch.Tensor, count: int, things: str) -> None:
    if len(values):
        low, high = map(int, values.aminmax())
        if low < 0 or high >= count:
            raise BadGraphError(
                f"{name} holds {low if low < 0 else high}, but the graph has {count} {things}, "
                f"so values must be from 0 to {count - 1}."
            )
