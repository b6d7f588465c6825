"""Finding the nodes whose features a pipe reads most often."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, check_int, check_probability, describe
from gbpipes.core.types import from_typed, to_typed
from gbpipes.engine.ranks import usable_cores
from gbpipes.engine.step import RunOptions
from gbpipes.graph.sharded import arrays_of
from gbpipes.kernels.cpu.jit import Array
from gbpipes.pipes.base import Pipe, as_pipe
from gbpipes.pipes.chain import open_stream, upstream_pipes
from gbpipes.pipes.neighbor import NeighborSampler


def hot_nodes(pipe: Pipe, fraction: float, *, num_batches: int = 32) -> Any:
    """The nodes that are most often among a pipe's ``input_nodes``, the most frequent first.

    Their rows are the ones to keep close: pass them as ``replicate`` to `ShardedFeature.split`, or to the ``preload``
    of a cached feature. They are counted over extra batches that depend only on the data and the source's seed, so
    every rank of a job finds the same, and no epoch is used up. Only the stages up to the sampler run. With a
    `ShardedGraph`, every rank must make this call.

    Args:
        pipe: A pipe or loader with a built-in neighbour sampler.
        fraction: The share of the graph's nodes to return, from 0 to 1. Nodes that no batch had are left out.
        num_batches: About how many batches to count. Take more if these see few nodes more than once.

    Returns:
        An int64 tensor of node IDs. On a typed graph, a dict with that share of each node type.

    >>> import gbpipes as gb
    >>> star = gb.from_edges(([7] * 10, range(10)))
    >>> hot_nodes(gb.ItemSampler(gb.ItemSet(10, "seeds"), 2).sample_neighbor(star, [5]), 0.1).tolist()
    [7]
    """
    if not isinstance(pipe, Pipe):
        raise BadTypeError(f"pipe must be a pipe or a DataLoader of gbpipes, but is {describe(pipe)}.")
    fraction = check_probability("fraction", fraction)
    options = RunOptions(usable_cores(), calibrating=True, sample_size=check_int("num_batches", num_batches, 1))
    sampler = next((part for part in upstream_pipes(as_pipe(pipe)) if isinstance(part, NeighborSampler)), None)
    if sampler is None:
        raise BadValueError("hot_nodes needs a pipe with a built-in neighbour sampler. Add sample_neighbor to it.")
    types = arrays_of(sampler.graph).schema.nodes
    tallies = {name: _Tally() for name in types}
    for _, batch in open_stream(as_pipe(sampler), options):
        for name, nodes in to_typed(batch.input_nodes).items():
            tallies[name].add(nodes.cpu().numpy())
    wanted = {name: math.floor(fraction * size + 0.5) for name, (_, size) in types.items()}
    return from_typed({name: torch.from_numpy(own.most_frequent(wanted[name])) for name, own in tallies.items()})


class _Tally:
    """Counts IDs, in memory that grows with the distinct ones and not with the graph."""

    def __init__(self) -> None:
        self._ids, self._counts = np.empty(0, np.int64), np.empty(0, np.int64)
        self._uncounted: list[Array] = []

    def add(self, ids: Array) -> None:
        self._uncounted.append(ids)
        if sum(map(len, self._uncounted)) > len(self._ids):
            self._count()

    def _count(self) -> None:
        ids, counts = np.unique(np.concatenate([self._ids, *self._uncounted]), return_counts=True)
        counts[ids.searchsorted(self._ids)] += self._counts - 1
        self._ids, self._counts, self._uncounted = ids, counts, []

    def most_frequent(self, count: int) -> Array:
        """Of equally frequent IDs, a scattered choice: the lowest would all be in the first rank's share."""
        self._count()
        scattered = self._ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return self._ids[np.lexsort((scattered, -self._counts))[:count]]
