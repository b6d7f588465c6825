"""Induced subgraphs: replacing the sampled edges with all edges among the sampled nodes."""

from __future__ import annotations

import torch

from gbpipes.core.sample import Edges, Layer
from gbpipes.core.types import Tensors, ends_of


def induced_layers(hop: Layer, seeds: Tensors, num_layers: int) -> list[Layer]:
    """Layers of the subgraph on the columns of ``hop``, which holds all their in-edges and starts with ``seeds``.

    All have every node as a row. The last has only the seeds as columns, since only their outputs are read.
    """
    nodes, ids = hop.columns or {}, hop.edge_ids
    whole, whole_ids, last, last_ids = {}, {}, {}, {}
    for name, edges in hop.edges.items():
        source, destination = ends_of(name)
        inside = (edges.indices < nodes[source].shape[0]).nonzero()[:, 0]
        indptr, indices = torch.searchsorted(inside, edges.indptr.long()).to(edges.indptr.dtype), edges.indices[inside]
        count = seeds[destination].shape[0]
        into_seeds = int(indptr[count])
        whole[name], last[name] = Edges(indptr, indices), Edges(indptr[: count + 1], indices[:into_seeds])
        if ids is not None:
            whole_ids[name] = ids[name][inside]
            last_ids[name] = whole_ids[name][:into_seeds]

    def layer(edges: dict[str | None, Edges], edge_ids: Tensors, columns: Tensors) -> Layer:
        own_ids = None if ids is None else dict(edge_ids)
        return hop._replace(edges=edges, edge_ids=own_ids, rows=dict(nodes), columns=dict(columns))

    return [*(layer(whole, whole_ids, nodes) for _ in range(num_layers - 1)), layer(last, last_ids, seeds)]
