"""The public functions that remove edges from sampled layers, or list the edges to remove."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gbpipes.batch.convert import to_minibatch, to_sample
from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.batch.subgraph import SampledSubgraph
from gbpipes.core.errors import BadTypeError
from gbpipes.core.finished import as_requested
from gbpipes.core.links import typed_pairs
from gbpipes.core.record import unchecked
from gbpipes.core.types import from_typed, to_typed
from gbpipes.sampling.exclusion import without_edges, without_seed_edges
from gbpipes.sampling.seed_edges import ExclusionOptions, checked_mapping, with_reverses


def add_reverse_edges(edges: Any, reverse_etypes_mapping: Mapping[str, str] | None = None) -> Any:
    """``edges`` followed by their reverses, spelled as they were: (N, 2) or ``(sources, destinations)``.

    For a dict by type, each ``type: reverse`` of the mapping adds that type's flipped pairs under ``reverse``.

    >>> add_reverse_edges(torch.tensor([[0, 1], [2, 3]])).tolist()
    [[0, 1], [2, 3], [1, 0], [3, 2]]
    """
    pairs = typed_pairs("edges", edges)
    if reverse_etypes_mapping is None and None not in pairs:
        raise BadTypeError(
            "Typed edges need reverse_etypes_mapping, a dict from each edge type to its reverse, such as "
            "{'a:to:b': 'b:rev_to:a'}, but it is None."
        )
    both = with_reverses(pairs, checked_mapping(reverse_etypes_mapping))
    as_tuples = any(isinstance(own, (tuple, list)) for own in to_typed(edges).values())
    return from_typed({key: ends if as_tuples else torch.stack(ends, 1) for key, ends in both.items()})


add_reverse_edges_2 = add_reverse_edges


def exclude_edges(layer: SampledSubgraph, edges: Any) -> SampledSubgraph:
    """`SampledSubgraph.exclude_edges`."""
    sample = to_sample(unchecked(MiniBatch, sampled_subgraphs=[layer]))
    return to_minibatch(without_edges(sample, [typed_pairs("edges", edges)])).sampled_subgraphs[0]


def exclude_seed_edges(
    minibatch: MiniBatch,
    include_reverse_edges: bool = False,
    reverse_etypes_mapping: Mapping[str, str] | None = None,
    async_op: bool = False,
) -> MiniBatch:
    """Remove the seed links from every layer of a batch, in place, so that a model cannot read its answer there.

    Parallel edges go too, and so do their features and their rows in attributes of your own. Nothing is sampled in
    their place: for that, use the sampler's ``exclude_seed_edges`` option. Negatives are removed as well if they are
    rows of ``seeds`` that were drawn before sampling. In a disjoint or temporal batch, each link leaves its own
    subgraph only.

    Args:
        minibatch: A sampled link batch.
        include_reverse_edges: Also remove each link's reverse.
        reverse_etypes_mapping: On a typed graph, the reverse of each edge type, or ``None`` if it has none. By
            default it is where ``from_edges(..., undirected=True)`` puts the reverses.
        async_op: Leave objects in ``sampled_subgraphs`` whose ``wait()`` gives the layer.
    """
    sample = to_sample(check_minibatch(minibatch, "exclude_seed_edges"))
    options = ExclusionOptions.checked(include_reverse_edges, reverse_etypes_mapping)
    result = to_minibatch(without_seed_edges(sample, options))
    result.sampled_subgraphs = [as_requested(layer, async_op) for layer in result.sampled_subgraphs]
    vars(minibatch).update(vars(result))
    return minibatch
