"""Replacing sampled edges with all the edges among the sampled nodes."""

from __future__ import annotations

import torch

from gbpipes.batch.subgraph import CSCFormatBase, SampledSubgraphImpl
from gbpipes.core.types import Tensors, TypeName, ends_of, from_typed, to_typed


def induced_layers(hop: SampledSubgraphImpl, seeds: Tensors, num_layers: int) -> list[SampledSubgraphImpl]:
    """Layers of the subgraph on the columns of ``hop``, which holds all their in-edges and starts with ``seeds``.

    All have every node as a row. The last has only the seeds as columns, since only their outputs are read.
    """
    nodes, ids = to_typed(hop.original_column_node_ids), to_typed(hop.original_edge_ids)
    whole, whole_ids, last, last_ids = {}, {}, {}, {}
    for name, csc in to_typed(hop.sampled_csc).items():
        source, destination = ends_of(name)
        inside = (csc.indices < nodes[source].shape[0]).nonzero()[:, 0]
        indptr, indices = torch.searchsorted(inside, csc.indptr.long()).to(csc.indptr.dtype), csc.indices[inside]
        count = seeds[destination].shape[0]
        into_seeds = int(indptr[count])
        whole[name] = CSCFormatBase._of(indptr=indptr, indices=indices)
        last[name] = CSCFormatBase._of(indptr=indptr[: count + 1], indices=indices[:into_seeds])
        if ids:
            whole_ids[name] = ids[name][inside]
            last_ids[name] = whole_ids[name][:into_seeds]

    def layer(edges: dict[TypeName, CSCFormatBase], edge_ids: Tensors, columns: Tensors) -> SampledSubgraphImpl:
        return hop._with(
            sampled_csc=from_typed({name: csc._with() for name, csc in edges.items()}),
            original_row_node_ids=from_typed(dict(nodes)),
            original_column_node_ids=from_typed(dict(columns)),
            original_edge_ids=from_typed(dict(edge_ids)) if ids else None,
        )

    return [*(layer(whole, whole_ids, nodes) for _ in range(num_layers - 1)), layer(last, last_ids, seeds)]
