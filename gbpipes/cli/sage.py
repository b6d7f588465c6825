"""GraphSAGE (Hamilton, Ying and Leskovec, 2017), for typed and untyped batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from gbpipes.core.types import TypeName, ends_of, to_typed
from gbpipes.graph.fused import csc_of
from gbpipes.training.messages import aggregate

_MOST_EMBEDDINGS = 1 << 16  # beyond this, nodes without features share vectors, which keeps a step quick


class _Layer(nn.Module):
    """A SAGE convolution: each destination node's own vector, plus for each edge type the mean of its neighbours'."""

    def __init__(self, node_types: Sequence[TypeName], edge_types: Sequence[TypeName], width: int) -> None:
        super().__init__()
        self.node_types, self.edge_types = node_types, edge_types
        self.own = nn.ModuleList(nn.Linear(width, width) for _ in node_types)
        self.neighbours = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in edge_types)

    def forward(self, layer: Any, x: dict[TypeName, torch.Tensor]) -> dict[TypeName, torch.Tensor]:
        columns, edges = to_typed(layer.original_column_node_ids), to_typed(layer.sampled_csc)
        out = {name: linear(x[name][: len(columns[name])]) for name, linear in zip(self.node_types, self.own)}
        for name, linear in zip(self.edge_types, self.neighbours):
            source, destination = ends_of(name)
            out[destination] = out[destination] + linear(aggregate(edges[name], x[source]))
        return out


class GraphSAGE(nn.Module):
    """Scores for the seeds of a batch. A node type without features gets a learned vector for each node.

    Args:
        graph: Gives the types and their sizes.
        features: For each node type that has them, the name and width of its features.
        num_outputs: The scores for each seed.
        num_layers: As many as the batches have.
    """

    def __init__(
        self,
        graph: Any,
        features: Mapping[TypeName, tuple[str, int]],
        num_outputs: int,
        num_layers: int,
        width: int = 64,
    ) -> None:
        super().__init__()
        self.node_types, self.features = list(csc_of(graph).schema.nodes), features
        self.inputs = nn.ModuleList(
            nn.Linear(features[name][1], width) if name in features else _embedding(size, width)
            for name, (_, size) in csc_of(graph).schema.nodes.items()
        )
        self.layers = nn.ModuleList(
            _Layer(self.node_types, list(csc_of(graph).schema.edges), width) for _ in range(num_layers)
        )
        self.output = nn.Sequential(nn.Dropout(0.5), nn.Linear(width, num_outputs))

    def forward(self, batch: Any, seed_type: TypeName) -> torch.Tensor:
        x = {}
        for name, encode in zip(self.node_types, self.inputs):
            if name in self.features:
                rows = batch.node_features[self.features[name][0] if name is None else (name, self.features[name][0])]
                x[name] = encode(rows.reshape(len(rows), -1).float())
            else:
                x[name] = encode(to_typed(batch.input_nodes)[name] % _MOST_EMBEDDINGS)
        for layer, sampled in zip(self.layers, batch.sampled_subgraphs):
            x = {name: rows.relu() for name, rows in layer(sampled, x).items()}
        scores: torch.Tensor = self.output(x[seed_type])
        return scores


def _embedding(count: int, width: int) -> nn.Embedding:
    embedding = nn.Embedding(max(1, min(count, _MOST_EMBEDDINGS)), width)
    nn.init.normal_(embedding.weight, std=0.01)
    return embedding
