"""Building a graph from lists of edges."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from gbpipes.core.csc import AttributeInfo, Csc, Parts, with_info
from gbpipes.core.errors import (
    BadTypeError,
    BadValueError,
    UnknownNameError,
    check_fits_memory,
    check_flag,
    check_int,
    describe,
)
from gbpipes.core.links import Ends
from gbpipes.core.types import (
    ORIGINAL_EDGE_ID,
    TypeName,
    as_id_vector,
    as_tensor,
    ends_of,
    of_type,
    reverse_type,
    type_name,
)
from gbpipes.graph.attributes import Joined, join_attributes
from gbpipes.graph.fused import FusedCSCSamplingGraph, from_parts
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu.build import EdgeRun, build_csc
from gbpipes.kernels.cpu.sort import sort_ranges
from gbpipes.sampling.reverse import edge_ranges


def from_edges(
    edges: Any,
    num_nodes: int | Mapping[str, int] | None = None,
    *,
    undirected: bool = False,
    node_attributes: Mapping[str, Any] | None = None,
    edge_attributes: Mapping[str, Any] | None = None,
    sort_by: str | None = None,
) -> FusedCSCSamplingGraph:
    """Build a graph on the CPU from its edges, in time linear in their number.

    A column keeps its edges in (type, input) order, attributes are permuted to match, and each edge's input
    row becomes its ``ORIGINAL_EDGE_ID``. Types get their IDs in alphabetical order. IDs are int32 when they fit.

    Args:
        edges: A (2, E) array or ``(sources, destinations)``, or a dict of those by edge type.
        num_nodes: An int, or a dict by node type. By default, one more than the largest ID.
        undirected: Add the reverse of every edge but a loop, with the same ID, attributes and place in the
            input order, and without removing duplicates. ``a:r:b`` between two types gains ``b:rev_r:a``.
        node_attributes: Arrays by name, with a row for each node. On a typed graph each is a dict over the
            types that have it. Dates become int64 counts since 1970 in UTC, of the unit that ``time_unit`` gives.
        edge_attributes: Likewise, with a row for each input edge.
        sort_by: Order each column's edges of one type by this edge attribute or, for a type that lacks it, by this
            node attribute of their sources. Temporal samplers search such columns instead of reading them.

    >>> graph = from_edges(([2, 0, 1], [0, 1, 0]))
    >>> graph.csc_indptr.tolist(), graph.indices.tolist()
    ([0, 2, 3, 3], [2, 1, 0])
    """
    if sort_by is not None and not isinstance(sort_by, str):
        raise BadTypeError(f"sort_by must be the name of an attribute, but is {describe(sort_by)}.")
    undirected = check_flag("undirected", undirected)
    return build_graph(edges, num_nodes, undirected, node_attributes, edge_attributes, sort_by=sort_by)


def build_graph(
    edges: Any,
    num_nodes: Any,
    undirected: bool,
    node_attributes: Any,
    edge_attributes: Any,
    wide: bool = False,
    sort_types: bool = True,
    sort_by: str | None = None,
) -> FusedCSCSamplingGraph:
    """`from_edges`, with int64 arrays throughout if ``wide``, and types in the order given unless ``sort_types``."""
    typed = isinstance(edges, Mapping)
    given = {type_name(name): _ends(name, pair) for name, pair in (edges if typed else {None: edges}).items()}
    if typed and len(given) < len(edges):
        raise BadValueError(f"An edge type is given twice, as a string and as a tuple: {list(edges)}. Join its edges.")
    counts, origins = _node_counts(given, num_nodes, typed), origins_of(given, undirected)
    if sort_types:
        counts, origins = sorted_by_name(counts), sorted_by_name(origins)
    offsets = [0, *itertools.accumulate(counts.values())]
    check_fits_memory(
        12 * offsets[-1], f"A graph of {offsets[-1]:,} nodes", "If the IDs are sparse, relabel them from 0."
    )
    first = dict(zip(counts, offsets))

    runs = []
    for type_id, (name, origin) in enumerate(origins.items()):
        source, destination = ends_of(name)
        ends = given[origin] if origin == name else given[origin][::-1]
        runs.append(EdgeRun(*ends, first[source], first[destination], type_id, undirected and source == destination))
    indptr, indices, edge_ids, types = build_csc(runs, offsets[-1], len(origins) if typed else 0, wide)

    sizes = {name: len(ends[0]) for name, ends in given.items()}
    of_edges = join_attributes("edge", edge_attributes, sizes)
    of_nodes = join_attributes("node", node_attributes, counts)
    parts = Parts(indptr, indices, edge_attributes={ORIGINAL_EDGE_ID: edge_ids})
    if typed:
        parts = parts._replace(
            node_type_offset=torch.tensor(offsets, dtype=indices.dtype),
            type_per_edge=types,
            node_type_to_id={str(name): i for i, name in enumerate(counts)},
            edge_type_to_id={str(name): i for i, name in enumerate(origins)},
        )
    if sort_by is not None:
        _sort_columns(parts, sort_by, origins, sizes, of_edges.get(sort_by), of_nodes.get(sort_by))

    rows = edge_ids
    if typed and of_edges:
        starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0)))
        rows = torch.tensor([starts[origin] for origin in origins.values()], dtype=torch.int64)[types.int()] + rows
    permuted = {name: cpu.take_rows(own.values.cpu(), rows) for name, own in of_edges.items()}
    parts = parts._replace(
        node_attributes={name: own.values.cpu() for name, own in of_nodes.items()},
        edge_attributes={ORIGINAL_EDGE_ID: edge_ids, **permuted},
    )
    for kind, attributes, given_as in (("node", of_nodes, counts), ("edge", of_edges, origins.values())):
        for key, own in attributes.items():
            absent = [i for i, given_type in enumerate(given_as) if given_type not in own.types]
            parts = with_info(parts, kind, key, AttributeInfo(absent, own.unit))
    return from_parts(parts)


def _ends(name: Any, pair: Any) -> Ends:
    what = f"The edges{of_type(name)}"
    if not isinstance(pair, (tuple, list)):
        pair = as_tensor(what, pair)
        if pair.ndim != 2 or len(pair) != 2:
            raise BadValueError(
                f"{what} must have shape (2, E), but have shape {tuple(pair.shape)}. Transpose an (E, 2) array."
            )
    elif len(pair) != 2:
        raise BadValueError(f"{what} must be (sources, destinations), but have {len(pair)} parts.")
    sources = as_id_vector(f"The sources{of_type(name)}", pair[0]).cpu()
    destinations = as_id_vector(f"The destinations{of_type(name)}", pair[1]).cpu()
    if len(sources) != len(destinations):
        raise BadValueError(f"{what} have {len(sources)} sources but {len(destinations)} destinations.")
    return sources, destinations


def _node_counts(edges: dict[TypeName, Ends], num_nodes: Any, typed: bool) -> dict[TypeName, int]:
    if num_nodes is not None and isinstance(num_nodes, Mapping) != typed:
        wanted = "a dict by node type, as the edges are typed" if typed else "an int, as the edges have no types"
        raise BadTypeError(f"num_nodes must be {wanted}, but is {describe(num_nodes)}.")
    stated = {} if num_nodes is None else num_nodes if typed else {None: num_nodes}
    counts = {name: check_int(f"num_nodes{of_type(name)}", count, 0) for name, count in stated.items()}
    for edge_type, ends in edges.items():
        for role, node_type, ids in zip(("Source", "Destination"), ends_of(edge_type), ends):
            if node_type not in stated:
                counts[node_type] = max(counts.get(node_type, 0), int(ids.max()) + 1 if len(ids) else 0)
            cpu.check_ids(ids, min(counts[node_type], 2**63 - 1), f"{role} node{of_type(node_type)}")
    if not counts or (typed and not all(isinstance(name, str) for name in counts)):
        raise BadValueError(f"A typed graph needs at least one node type, named by strings, but has {list(counts)}.")
    return counts


def origins_of(edges: Mapping[TypeName, Any], undirected: bool) -> dict[TypeName, TypeName]:
    """For each edge type of the graph, the given type whose edges it holds."""
    origins = {name: name for name in edges}
    for name in edges:
        if undirected and name is not None and len(set(ends_of(name))) == 2:
            if reverse_type(name) in edges:
                raise BadValueError(
                    f"undirected=True would add the type {reverse_type(name)!r}, which is already there. "
                    "Leave out that type, or undirected."
                )
            origins[reverse_type(name)] = name
    return origins


def sorted_by_name(values: dict[TypeName, Any]) -> dict[TypeName, Any]:
    """The types in the order of their IDs."""
    return {name: values[name] for name in sorted(values, key=str)}


def _sort_columns(
    parts: Parts, name: Any, origins: dict[TypeName, TypeName], sizes: dict[TypeName, int], *attributes: Joined | None
) -> None:
    """Sort each column's edges of one type by the edge attribute ``name``, or else by that of their sources."""
    (of_edges, of_nodes), csc = attributes, Csc(parts)
    if of_edges is None and of_nodes is None:
        raise UnknownNameError(f"sort_by is {name!r}, which is in neither edge_attributes nor node_attributes.")
    edge_keys, node_keys = (None if own is None else _sort_keys(name, own.values) for own in attributes)
    by_origin = {} if edge_keys is None else dict(zip(sizes, edge_keys.split(list(sizes.values()))))
    arrays = parts.indices, csc.attribute("edge", ORIGINAL_EDGE_ID)
    for edge_type, origin in origins.items():
        if of_edges is not None and origin in of_edges.types:
            sort_ranges(edge_ranges(csc, edge_type), by_origin[origin], False, *arrays)
        elif node_keys is not None and of_nodes is not None and ends_of(edge_type)[0] in of_nodes.types:
            sort_ranges(edge_ranges(csc, edge_type), node_keys, True, *arrays)


def _sort_keys(name: str, values: torch.Tensor) -> torch.Tensor:
    if values.numel() != len(values) or values.is_complex() or values.layout is not torch.strided:
        raise BadTypeError(f"sort_by needs one real number a row, but {name!r} is {describe(values)}.")
    keys = values.detach().reshape(-1).cpu()
    if keys.is_floating_point() and keys.isnan().any():
        raise BadValueError(f"The attribute {name!r} holds NaN, so sort_by cannot order it. Fill those rows in.")
    return (keys.double() if keys.is_floating_point() else keys.long()).contiguous()
