"""A batch's layers as blocks: DGL's where it loads, and light ones elsewhere."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import torch

from gbpipes.batch.light_block import EID, NID, Block
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.subgraph import SampledSubgraph, SampledSubgraphImpl, node_counts
from gbpipes.core.errors import BadValueError
from gbpipes.core.record import replace, tensors_in
from gbpipes.core.types import etype_str_to_tuple, id_dtype, to_typed

_import_failed = False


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


def loaded_dgl() -> Any:
    """DGL, or ``None`` if it does not load. A failed import is slow, so it is not tried twice."""
    global _import_failed
    if _import_failed and "dgl" not in sys.modules:
        return None
    try:
        dgl = importlib.import_module("dgl")
    except Exception:  # its binaries fail to load with FileNotFoundError, OSError and more
        _import_failed = "dgl" not in sys.modules
        return None
    return dgl if hasattr(dgl, "create_block") else None  # `replace_graphbolt`'s stand-in has none


def _to_block(layer: SampledSubgraph, number: int) -> Any:
    if layer.original_row_node_ids is None or layer.original_column_node_ids is None:
        raise BadValueError(
            f"A block needs a layer's rows and columns, but layer {number} has no original_row_node_ids or no "
            "original_column_node_ids. Compact it first, as compact_per_layer does."
        )
    dgl = loaded_dgl()
    if dgl is not None:
        block = _dgl_block(dgl, layer)
    else:  # of a copy, since a layer that its own block referred to would outlive its batch
        block = Block(replace(layer) if isinstance(layer, SampledSubgraph) else _as_layer(layer))
    for key, ids in to_typed(layer.original_row_node_ids).items() if number == 0 else ():
        (block.srcdata if key is None else block.srcnodes[key].data)[NID] = ids
    for name, ids in to_typed(layer.original_edge_ids).items():
        if ids is not None:
            (block.edata if name is None else block.edges[etype_str_to_tuple(name)].data)[EID] = ids
    return block


def _as_layer(other: Any) -> SampledSubgraph:
    return SampledSubgraphImpl(
        other.sampled_csc, other.original_column_node_ids, other.original_row_node_ids, other.original_edge_ids
    )


def _dgl_block(dgl: Any, layer: SampledSubgraph) -> Any:
    edges = to_typed(layer.sampled_csc)
    num_rows, num_columns = node_counts(layer)
    dtype = id_dtype(max(0, *num_rows.values(), *num_columns.values(), *(len(csc.indices) for csc in edges.values())))

    def relation(csc: Any) -> Any:
        positions = torch.arange(len(csc.indices), dtype=dtype, device=csc.indices.device)
        return "csc", (csc.indptr.to(dtype).contiguous(), csc.indices.to(dtype).contiguous(), positions)

    if None in edges:
        block = dgl.create_block(relation(edges[None]), num_rows[None], num_columns[None])
        block.columns_mask = getattr(layer, "columns_mask", None)  # so that `gbpipes.nn` knows the padding
        return block
    relations = {etype_str_to_tuple(str(name)): relation(csc) for name, csc in edges.items()}
    return dgl.create_block(relations, num_rows, num_columns)
