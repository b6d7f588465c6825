"""A batch's layers as DGL blocks."""

from __future__ import annotations

from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.subgraph import SampledSubgraph
from gbpipes.core.errors import BadValueError, import_extra
from gbpipes.core.record import tensors_in
from gbpipes.core.types import (
    TypeName,
    ends_of,
    etype_str_to_tuple,
    id_dtype,
    to_typed,
)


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
