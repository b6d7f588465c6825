"""Stages that add negative links."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gbpipes._errors import check_int
from gbpipes._types import by_type, restore
from gbpipes.batch.links import typed_pairs
from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.graph.fused import FusedCSCSamplingGraph, check_graph
from gbpipes.kernels.keys import Ticket
from gbpipes.pipes.transform import MiniBatchTransformer
from gbpipes.sampling.negatives import labels_and_indexes, stack_negatives, uniform_destinations


class NegativeSampler(MiniBatchTransformer):
    """The base of stages that add ``negative_ratio`` negatives for each link. Functional form: ``sample_negative``."""

    def __init__(self, datapipe: Iterable[Any], negative_ratio: int) -> None:
        super().__init__(datapipe)
        self.negative_ratio = check_int("negative_ratio", negative_ratio, 1)


class UniformNegativeSampler(NegativeSampler):
    """Keeps each source and draws destinations uniformly. Functional form: ``sample_uniform_negative``."""

    def __init__(self, datapipe: Iterable[Any], graph: FusedCSCSamplingGraph, negative_ratio: int) -> None:
        super().__init__(datapipe, negative_ratio)
        self.graph = check_graph(graph)

    def _apply(self, batch: Any, ticket: Ticket) -> MiniBatch:
        old = check_minibatch(batch, type(self).__name__).node_pairs is not None
        pairs, key = typed_pairs("seeds", batch.node_pairs if old else batch.seeds), ticket.next_key("negative")
        drawn = {
            name: uniform_destinations(self.graph, name, ends, self.negative_ratio, key, stream)
            for stream, (name, ends) in enumerate(pairs.items())
        }
        if old:
            return batch._with(negative_dsts=restore(drawn), negative_srcs=restore(dict.fromkeys(drawn)))
        seeds, labels, indexes = {}, {}, {}
        for name, positives in by_type(batch.seeds).items():
            seeds[name] = stack_negatives(positives, drawn[name])
            labels[name], indexes[name] = labels_and_indexes(len(positives), self.negative_ratio, positives.device)
        return batch._with(seeds=restore(seeds), labels=restore(labels), indexes=restore(indexes))
