"""From DGL's graphs, and to its blocks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.subgraph import SampledSubgraph
from gbpipes.core.errors import BadTypeError, BadValueError, check_flag, describe, gb_warning, import_extra
from gbpipes.core.record import tensors_in
from gbpipes.core.types import (
    ORIGINAL_EDGE_ID,
    TypeName,
    ends_of,
    etype_str_to_tuple,
    etype_tuple_to_str,
    id_dtype,
    to_typed,
)
from gbpipes.graph.edges import build_graph
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.graph.parts import Parts


def from_dglgraph(
    g: Any = None,
    is_homogeneous: bool = False,
    include_original_edge_id: bool = False,
    *,
    DGLGraphInstance: Any = None,
) -> FusedCSCSamplingGraph:
    """Convert a ``DGLGraph``, keeping its device, ID dtype and order of types.

    A column keeps its edges in (type, edge ID) order. Node and edge data become attributes, and edge data is
    permuted to follow the edges. Data that differs between types in presence, dtype or shape is left out, with
    a warning.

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
    node_data = _on_every_type("node", {name: g.nodes[name].data for name in g.ntypes}, {dgl.NID, dgl.NTYPE})
    edge_data = _on_every_type(
        "edge",
        {name: g.edges[triple].data for name, triple in edge_types.items()},
        {dgl.EID, dgl.ETYPE, *([ORIGINAL_EDGE_ID] if keep_ids else [])},
    )
    parts = build_graph(
        {name: g.edges(order="eid", etype=triple) for name, triple in edge_types.items()},
        {name: g.num_nodes(name) for name in g.ntypes},
        False,
        node_data,
        edge_data,
        wide=g.idtype == torch.int64,
        sort_types=False,
    )._parts
    assert parts.edge_attributes is not None
    if not keep_ids and ORIGINAL_EDGE_ID not in edge_data:
        ids = parts.edge_attributes.pop(ORIGINAL_EDGE_ID)
        parts = parts._replace(edge_order_lost=bool((ids[1:] <= ids[:-1]).any()))
    if untyped:
        parts = Parts(parts.csc_indptr, parts.indices, None, None, None, None, *parts[6:])
    elif parts.type_per_edge is not None:
        parts = parts._replace(type_per_edge=parts.type_per_edge.to(g.idtype))
    return FusedCSCSamplingGraph._trusting(parts).to(g.device)


def _on_every_type(kind: str, frames: dict[str, Mapping[str, Any]], skipped: set[str]) -> dict[str, dict[str, Any]]:
    """The data that can be joined over the types, by name and then by type."""
    joinable, others = {}, []
    for name in dict.fromkeys(name for frame in frames.values() for name in frame if name not in skipped):
        pieces = {key: frame[name] for key, frame in frames.items() if name in frame}
        if len(pieces) == len(frames) and len({(piece.dtype, piece.shape[1:]) for piece in pieces.values()}) == 1:
            joinable[name] = pieces
        else:
            others.append(name)
    if others:
        gb_warning(
            f"The {kind} data {others} is left out of the graph, whose attributes need one dtype and row shape on "
            f"every {kind} type. Put it in a feature store."
        )
    return joinable


def to_blocks(batch: MiniBatch, reuse: bool) -> list[Any]:
    """A block for each layer. With ``reuse``, a layer keeps its block for as long as it holds the same edges."""
    blocks = []
    for i, layer in enumerate(batch.sampled_subgraphs):
        if not reuse or not isinstance(layer, SampledSubgraph):
            blocks.append(_to_block(layer, i))
            continue
        parts = [
            layer.sampled_csc,
            layer.original_row_node_ids,
            layer.original_column_node_ids,
            layer.original_edge_ids,
        ]
        tensors = tensors_in(parts)
        stamp = i == 0, [(id(tensor), None if tensor.is_inference() else tensor._version) for tensor in tensors]
        kept = getattr(layer, "_block", None)
        if kept is None or kept[0] != stamp:
            kept = layer._block = stamp, _to_block(layer, i), tensors  # held, so that their IDs stay their own
        blocks.append(kept[1])
    return blocks


def _to_block(layer: SampledSubgraph, number: int) -> Any:
    dgl = import_extra("dgl", "dgl")
    if layer.original_row_node_ids is None or layer.original_column_node_ids is None:
        raise BadValueError(
            f"A block needs a layer's rows and columns, but layer {number} has no original_row_node_ids or no "
            "original_column_node_ids. Compact it first, as compact_per_layer does."
        )
    edges, rows = to_typed(layer.sampled_csc), to_typed(layer.original_row_node_ids)
    num_rows: dict[TypeName, int] = {key: len(ids) for key, ids in rows.items()}
    num_columns: dict[TypeName, int] = {key: len(ids) for key, ids in to_typed(layer.original_column_node_ids).items()}
    for name, csc in edges.items():
        source, destination = ends_of(name)
        num_rows.setdefault(source, 0)
        num_columns.setdefault(destination, len(csc.indptr) - 1)
    dtype = id_dtype(max(0, *num_rows.values(), *num_columns.values(), *(len(csc.indices) for csc in edges.values())))

    def relation(csc: Any) -> Any:
        positions = torch.arange(len(csc.indices), dtype=dtype, device=csc.indices.device)
        return "csc", (csc.indptr.to(dtype).contiguous(), csc.indices.to(dtype).contiguous(), positions)

    if None in edges:
        block = dgl.create_block(relation(edges[None]), num_rows[None], num_columns[None])
    else:
        relations = {etype_str_to_tuple(str(name)): relation(csc) for name, csc in edges.items()}
        block = dgl.create_block(relations, num_rows, num_columns)
    for key, ids in rows.items() if number == 0 else ():
        (block.srcdata if key is None else block.srcnodes[key].data)[dgl.NID] = ids
    for name, ids in to_typed(layer.original_edge_ids).items():
        if ids is not None:
            (block.edata if name is None else block.edges[etype_str_to_tuple(name)].data)[dgl.EID] = ids
    return block
