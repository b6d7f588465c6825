"""Building a graph from lists of edges."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from gbpipes.core.csc import Parts
from gbpipes.core.errors import (
    BadGraphError,
    BadTypeError,
    BadValueError,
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
from gbpipes.graph.fused import FusedCSCSamplingGraph, from_parts
from gbpipes.graph.parts import as_attribute
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu.build import EdgeRun, build_csc


def from_edges(
    edges: Any,
    num_nodes: int | Mapping[str, int] | None = None,
    *,
    undirected: bool = False,
    node_attributes: Mapping[str, Any] | None = None,
    edge_attributes: Mapping[str, Any] | None = None,
) -> FusedCSCSamplingGraph:
    """Build a graph on the CPU from its edges, in time linear in their number.

    A column keeps its edges in (type, input) order, attributes are permuted to match, and each edge's input
    row becomes its ``ORIGINAL_EDGE_ID``. Types get their IDs in alphabetical order. IDs are int32 when they fit.

    Args:
        edges: A (2, E) array or ``(sources, destinations)``, or a dict of those by edge type.
        num_nodes: An int, or a dict by node type. By default, one more than the largest ID.
        undirected: Add the reverse of every edge but a loop, with the same ID, attributes and place in the
            input order, and without removing duplicates. ``a:r:b`` between two types gains ``b:rev_r:a``.
        node_attributes: Arrays by name, with a row for each node. On a typed graph each is a dict over all types.
        edge_attributes: Likewise, with a row for each input edge.

    >>> graph = from_edges(([2, 0, 1], [0, 1, 0]))
    >>> graph.csc_indptr.tolist(), graph.indices.tolist()
    ([0, 2, 3, 3], [2, 1, 0])
    """
    return build_graph(edges, num_nodes, check_flag("undirected", undirected), node_attributes, edge_attributes)


def build_graph(
    edges: Any,
    num_nodes: Any,
    undirected: bool,
    node_attributes: Any,
    edge_attributes: Any,
    wide: bool = False,
    sort_types: bool = True,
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
    in_input_order = _joined("edge", edge_attributes, sizes)
    rows = edge_ids
    if typed and in_input_order:
        starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0)))
        rows = torch.tensor([starts[origin] for origin in origins.values()], dtype=torch.int64)[types.int()] + rows
    permuted = {name: cpu.take_rows(value, rows) for name, value in in_input_order.items()}
    parts = Parts(
        indptr,
        indices,
        node_attributes=_joined("node", node_attributes, counts),
        edge_attributes={ORIGINAL_EDGE_ID: edge_ids, **permuted},
    )
    if typed:
        parts = parts._replace(
            node_type_offset=torch.tensor(offsets, dtype=indices.dtype),
            type_per_edge=types,
            node_type_to_id={str(name): i for i, name in enumerate(counts)},
            edge_type_to_id={str(name): i for i, name in enumerate(origins)},
        )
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


def _joined(kind: str, attributes: Any, counts: dict[TypeName, int]) -> dict[str, torch.Tensor]:
    """Each attribute as one tensor, with its types in the order of ``counts``."""
    if attributes is not None and not isinstance(attributes, Mapping):
        raise BadTypeError(f"{kind}_attributes must be a dict by name, but is {describe(attributes)}.")
    joined = {}
    for name, value in (attributes or {}).items():
        if isinstance(value, Mapping):
            pieces = {type_name(key): piece for key, piece in value.items()}
        else:
            pieces = {next(iter(counts)) if len(counts) == 1 else None: value}
        if pieces.keys() != counts.keys():
            wanted = "an array" if None in counts else f"a dict with an array for each of {list(counts)}"
            raise BadValueError(f"The {kind} attribute {name!r} must be {wanted}, but has the types {list(pieces)}.")
        tensors = [as_attribute(kind, name, pieces[key], count).cpu() for key, count in counts.items()]
        tensors = [tensor for tensor in tensors if len(tensor)] or tensors[:1]
        if len({(tensor.dtype, tensor.shape[1:]) for tensor in tensors}) > 1:
            raise BadGraphError(
                f"The {kind} attribute {name!r} must have one dtype and row shape for all types, but is "
                f"{' and '.join(map(describe, tensors))}. Convert them, or keep them in a feature store."
            )
        joined[name] = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
    return joined
