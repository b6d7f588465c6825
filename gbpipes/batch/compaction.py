"""The public functions that compact a user's own hop: from graph IDs to positions in a layer's rows."""

from __future__ import annotations

from typing import Any

import torch

from gbpipes.batch.convert import to_csc_formats
from gbpipes.batch.subgraph import as_requested
from gbpipes.core.errors import BadTypeError, BadValueError, check_int, describe
from gbpipes.core.positions import flag_in_place_of
from gbpipes.core.sample import Edges
from gbpipes.core.types import (
    Tensors,
    TypeName,
    as_id_vector,
    as_ids,
    as_tensor,
    ends_of,
    from_typed,
    of_type,
    to_typed,
)
from gbpipes.kernels.rules import bad_offsets
from gbpipes.sampling.relabel import relabel


def unique_and_compact(
    nodes: Any, rank: int | None = None, world_size: int | None = None, async_op: bool = False
) -> Any:
    """Number IDs in order of first appearance. Returns the distinct IDs, and each tensor as positions in them.

    Args:
        nodes: A list of tensors, or a dict of such lists by type.
        rank, world_size: Only 0 and 1. With either, a third result holds the offsets ``[0, number of IDs]``.
        async_op: Return an object whose ``wait()`` gives the result.

    >>> unique_and_compact([torch.tensor([5, 2, 5]), torch.tensor([9, 2])])
    (tensor([5, 2, 9]), [tensor([0, 1, 0]), tensor([2, 1])])
    """
    unique, compacted = {}, {}
    for key, tensors in (nodes if isinstance(nodes, dict) else {None: nodes}).items():
        if not isinstance(tensors, (list, tuple)) or not tensors:
            raise BadTypeError(
                f"nodes{of_type(key)} must be a list of at least one tensor, but is {describe(tensors)}."
            )
        ids = _of_one_dtype([as_ids("nodes", tensor) for tensor in tensors])
        unique[key], places = relabel(ids[0].new_empty(0), [tensor.view(-1) for tensor in ids], True)
        compacted[key] = [place.view(tensor.shape) for place, tensor in zip(places, ids)]
    return _results(unique, from_typed(compacted), rank, world_size, async_op)


@flag_in_place_of("rank", "async_op")  # DGL 2.4
def unique_and_compact_csc_formats(
    csc_formats: Any,
    unique_dst_nodes: Any,
    rank: int | None = None,
    world_size: int | None = None,
    async_op: bool = False,
) -> Any:
    """Compact one hop. Returns its rows (the columns, then each new source once) and its edges as positions in them.

    ``csc_formats`` is a `CSCFormatBase` with a column for each of ``unique_dst_nodes``, or both are dicts by
    type. The other arguments are those of `unique_and_compact`.
    """
    rows, edges = compact_layer(csc_formats, unique_dst_nodes, True)
    return _results(rows, to_csc_formats(edges), rank, world_size, async_op)


def compact_csc_format(csc_formats: Any, dst_nodes: Any, dst_timestamps: Any = None) -> tuple[Any, ...]:
    """Like `unique_and_compact_csc_formats`, but every edge's source becomes a row of its own.

    With ``dst_timestamps`` there is a third result: the rows' times, each inherited from its column.
    """
    rows, edges = compact_layer(csc_formats, dst_nodes, False)
    if dst_timestamps is None:
        return from_typed(rows), to_csc_formats(edges)
    given = {key: torch.atleast_1d(as_tensor("dst_timestamps", t)) for key, t in to_typed(dst_timestamps).items()}
    for key, nodes in to_typed(dst_nodes).items():
        if len(given.get(key, ())) != len(nodes):
            raise BadValueError(f"dst_timestamps needs a time for each of the {len(nodes)} nodes{of_type(key)}.")
    times = {key: [value] for key, value in given.items()}
    for name, csc in edges.items():
        source, destination = ends_of(name)
        if len(falls := (csc.indptr.diff() < 0).nonzero()):
            raise bad_offsets(int(falls[0]))
        inherited = given.get(destination, csc.indptr.new_empty(0, dtype=torch.int64))
        times.setdefault(source, []).append(inherited.repeat_interleave(csc.indptr.diff(), dim=0))
    return from_typed(rows), to_csc_formats(edges), from_typed({key: torch.cat(parts) for key, parts in times.items()})


def compact_layer(
    csc_formats: Any, dst_nodes: Any, deduplicate: bool, last_copy: bool = False
) -> tuple[Tensors, dict[TypeName, Edges]]:
    """Check and compact a hop that a user made."""
    edges = to_typed(csc_formats)
    columns = {key: as_id_vector("The destination nodes", ids) for key, ids in to_typed(dst_nodes).items()}
    if isinstance(csc_formats, dict) != isinstance(dst_nodes, dict) or not all(
        hasattr(c, "indptr") for c in edges.values()
    ):
        raise BadTypeError(
            "Expected a CSCFormatBase and a tensor of nodes, or a dict by type of each, "
            f"but got {describe(csc_formats)} and {describe(dst_nodes)}."
        )
    by_source: dict[TypeName, list[TypeName]] = {key: [] for key in columns}
    for name, csc in edges.items():
        source, destination = ends_of(name)
        count = len(columns.get(destination, ()))
        if len(csc.indptr) != count + 1:
            raise BadValueError(
                f"indptr{of_type(name)} has {len(csc.indptr)} entries, but {count} nodes need {count + 1}."
            )
        by_source.setdefault(source, []).append(name)
    rows: Tensors = {}
    places: Tensors = {}
    for key, names in by_source.items():
        sources = [as_id_vector("indices", edges[name].indices) for name in names]
        known = columns[key] if key in columns else sources[0].new_empty(0)
        known, *sources = _of_one_dtype([known, *sources])
        rows[key], found = relabel(known, sources, deduplicate, None, last_copy)
        places.update(zip(names, found))
    return rows, {name: Edges(csc.indptr, places[name]) for name, csc in edges.items()}


def _of_one_dtype(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    dtypes = {tensor.dtype for tensor in tensors if tensor.numel()} or {tensors[0].dtype}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.int64
    return [tensor.to(dtype) for tensor in tensors]


def _results(rows: Tensors, compacted: Any, rank: Any, world_size: Any, async_op: bool) -> Any:
    rank = None if rank is None else check_int("rank", rank)
    world_size = None if world_size is None else check_int("world_size", world_size)
    if rank not in (None, 0) or world_size not in (None, 1):
        raise NotImplementedError(
            f"Cooperative sampling across GPUs is not supported, so rank and world_size must be 0 and 1, "
            f"but are {rank} and {world_size}."
        )
    results: tuple[Any, ...] = from_typed(rows), compacted
    if rank is not None or world_size is not None:
        results += (from_typed({key: torch.tensor([0, len(ids)]) for key, ids in rows.items()}),)
    return as_requested(results, async_op)
