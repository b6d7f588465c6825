"""Dense adjacency matrices, for models that multiply by them."""

from __future__ import annotations

from typing import Any

import torch

from gbpipes.batch.flat import FlatBatch
from gbpipes.batch.subgraph import SampledSubgraph, edge_index_of
from gbpipes.core.errors import BadTypeError, BadValueError, check_fits_memory, describe
from gbpipes.core.types import ends_of, from_typed, is_compiling, of_type, to_typed, type_name


def dense_adjacency(graph: SampledSubgraph | FlatBatch, weights: Any = None, dtype: torch.dtype | None = None) -> Any:
    """The matrix whose entry (d, s) counts the real edges from s to d, so that ``matrix @ x`` sums over neighbours.

    Padding rows and columns are all 0. No shape depends on a tensor's values, so this compiles.

    Args:
        graph: One layer of a batch, for a (columns, rows) matrix, or a `FlatBatch`, for a (nodes, nodes) one. If it
            is typed, the result is a dict by edge type.
        weights: A number for each edge, to be summed in place of 1. If typed, a dict by edge type.
        dtype: By default that of ``weights``, or else torch's default.

    >>> import gbpipes as gb
    >>> pipe = gb.ItemSampler(gb.ItemSet(1, names="seeds"), 1).sample_neighbor(gb.from_edges(([2, 1], [0, 0])), [-1])
    >>> dense_adjacency(next(iter(pipe)).sampled_subgraphs[0])
    tensor([[0., 1., 1.]])
    """
    if isinstance(graph, FlatBatch):
        edges, rows = to_typed(graph.edge_index), to_typed(graph.node_ids)
        columns = rows
    elif isinstance(graph, SampledSubgraph) and graph.original_row_node_ids is not None:
        edges = {key: edge_index_of(csc) for key, csc in to_typed(graph.sampled_csc).items()}
        rows, columns = to_typed(graph.original_row_node_ids), to_typed(graph.original_column_node_ids)
    else:
        raise BadTypeError(f"graph must be one of batch.sampled_subgraphs or batch.to_flat(), not {describe(graph)}.")
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise BadTypeError(f"dtype must be a torch dtype, but is {describe(dtype)}.")
    given, masks = {type_name(key): value for key, value in to_typed(weights).items()}, to_typed(graph.edges_mask)
    matrices = {}
    for key, (sources, destinations) in edges.items():
        name = type_name(key)
        values = torch.ones(sources.shape, device=sources.device) if weights is None else given.get(name)
        if not isinstance(values, torch.Tensor) or values.shape != sources.shape:
            raise BadValueError(
                f"weights{of_type(name)} must be a vector over the {len(sources)} edges, but is {describe(values)}."
            )
        values = values.to(dtype or values.dtype)
        values = values.masked_fill(~masks[key], 0) if masks else values
        shape = [ids[end].shape[0] if end in ids else 0 for ids, end in zip((columns, rows), ends_of(name)[::-1])]
        if not is_compiling():
            what = f"A dense {shape[0]:,} by {shape[1]:,} matrix"
            check_fits_memory(shape[0] * shape[1] * values.element_size(), what, "Use smaller batches or fanouts.")
        matrices[key] = values.new_zeros(shape).index_put_((destinations, sources), values, accumulate=True)
    return from_typed(matrices)
