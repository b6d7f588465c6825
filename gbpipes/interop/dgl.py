"""Converting DGL's graphs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gbpipes.core.csc import Parts
from gbpipes.core.errors import BadTypeError, check_flag, describe, gb_warning, import_extra
from gbpipes.core.types import (
    ORIGINAL_EDGE_ID,
    etype_tuple_to_str,
)
from gbpipes.graph.edges import build_graph
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of, from_parts


def from_dglgraph(
    g: Any = None,
    is_homogeneous: bool = False,
    include_original_edge_id: bool = False,
    *,
    DGLGraphInstance: Any = None,
) -> FusedCSCSamplingGraph:
    """Convert a ``DGLGraph``, keeping its device, ID dtype and order of types.

    A column keeps its edges in (type, edge ID) order. Node and edge data become attributes, and edge data is
    permuted to follow the edges. Data that differs between types in dtype or shape is left out, with a warning.
    So is data that only some types have, if it is more than one number a row or the result is untyped.

    Args:
        g: The graph.
        is_homogeneous: Make an untyped graph. Otherwise even a plain graph has types, ``"_N"`` and ``"_N:_E:_N"``.
        include_original_edge_id: Keep DGL's edge IDs as ``ORIGINAL_EDGE_ID``, which fetching edge features needs.
        DGLGraphInstance: The final dialect's name for ``g``.
    """
    dgl = import_extra("dgl", "dgl")
    if g is not None and DGLGraphInstance is not None:
        raise BadTypeError("The graph was given twice, as g and as DGLGraphInstance.")
    g = DGLGraphInstance if g is None else g
    if not isinstance(g, dgl.DGLGraph) or g.is_block:
        raise BadTypeError(f"from_dglgraph needs a DGLGraph that is not a block, but got {describe(g)}.")
    untyped = check_flag("is_homogeneous", is_homogeneous)
    keep_ids = check_flag("include_original_edge_id", include_original_edge_id)

    edge_types = {etype_tuple_to_str(triple): triple for triple in g.canonical_etypes}
    node_data = _joinable("node", {name: g.nodes[name].data for name in g.ntypes}, {dgl.NID, dgl.NTYPE}, untyped)
    edge_data = _joinable(
        "edge",
        {name: g.edges[triple].data for name, triple in edge_types.items()},
        {dgl.EID, dgl.ETYPE, *([ORIGINAL_EDGE_ID] if keep_ids else [])},
        untyped,
    )
    built = build_graph(
        {name: g.edges(order="eid", etype=triple) for name, triple in edge_types.items()},
        {name: g.num_nodes(name) for name in g.ntypes},
        False,
        node_data,
        edge_data,
        wide=g.idtype == torch.int64,
        sort_types=False,
    )
    parts = csc_of(built).parts
    assert parts.edge_attributes is not None
    if not keep_ids and ORIGINAL_EDGE_ID not in edge_data:
        ids = parts.edge_attributes.pop(ORIGINAL_EDGE_ID)
        parts = parts._replace(edge_order_lost=bool((ids[1:] <= ids[:-1]).any()))
    if untyped:
        parts = Parts(parts.csc_indptr, parts.indices, None, None, None, None, *parts[6:])
    elif parts.type_per_edge is not None:
        parts = parts._replace(type_per_edge=parts.type_per_edge.to(g.idtype))
    return from_parts(parts).to(g.device)


def _joinable(
    kind: str, frames: dict[str, Mapping[str, Any]], skipped: set[str], untyped: bool
) -> dict[str, dict[str, Any]]:
    """The data that can be joined over the types, by name and then by type."""
    joinable, others = {}, []
    for name in dict.fromkeys(name for frame in frames.values() for name in frame if name not in skipped):
        pieces = {key: frame[name] for key, frame in frames.items() if name in frame}
        # Wide features would take memory on every type that lacks them.
        narrow = all(piece.numel() == len(piece) for piece in pieces.values())
        covers = len(pieces) == len(frames) or (narrow and not untyped and name != ORIGINAL_EDGE_ID)
        if covers and len({(piece.dtype, piece.shape[1:]) for piece in pieces.values()}) == 1:
            joinable[name] = pieces
        else:
            others.append(name)
    if others:
        gb_warning(
            f"The {kind} data {others} is left out of the graph, whose attributes need one dtype and row shape on "
            f"every {kind} type. Put it in a feature store."
        )
    return joinable
