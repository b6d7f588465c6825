"""Drawing negative links."""

from __future__ import annotations

import torch

from gbpipes._types import TypeName, ends_of
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.kernels import backend
from gbpipes.sampling.hop import node_ids


def uniform_destinations(
    graph: FusedCSCSamplingGraph,
    edge_type: TypeName,
    pairs: tuple[torch.Tensor, torch.Tensor],
    ratio: int,
    key: int,
    stream: int,
) -> torch.Tensor:
    """(N, ratio) nodes of the destination type, in the pairs' dtype if every such node fits it."""
    for node_type, ids in zip(ends_of(edge_type), pairs):
        node_ids(graph, node_type, ids)
    count, like = graph._schema.node_range(ends_of(edge_type)[1]).size, pairs[1]
    drawn = backend(like).random_integers(key, stream, count, len(like) * ratio, like.device).view(len(like), ratio)
    return drawn.to(like.dtype) if count - 1 <= torch.iinfo(like.dtype).max else drawn


def stack_negatives(pairs: torch.Tensor, destinations: torch.Tensor) -> torch.Tensor:
    """(N + N * R, 2): the pairs, and then each one's source with each of its R ``destinations``."""
    sources = pairs[:, 0].repeat_interleave(destinations.shape[1])
    return torch.cat([pairs, torch.stack([sources, destinations.flatten()], 1)])


def labels_and_indexes(count: int, ratio: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For stacked links: float32 ones and zeros, and the positive that each belongs to."""
    positives = torch.arange(count, device=device)
    labels = torch.zeros(count * (1 + ratio), dtype=torch.float32, device=device)
    labels[:count] = 1
    return labels, torch.cat([positives, positives.repeat_interleave(ratio)])
