"""The graph's own sampling methods: single hops, whose results are in graph IDs and not compacted."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from gbpipes.batch.subgraph import SampledSubgraphImpl
from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadTypeError, check_flag, check_int, gb_warning
from gbpipes.core.finished import as_requested
from gbpipes.core.keys import fresh_key
from gbpipes.core.links import pair_ends
from gbpipes.core.types import type_name
from gbpipes.graph.one_hop import labor_draw, plain_draw, sample_once
from gbpipes.kernels.rules import ALL_EDGES, DrawOptions
from gbpipes.sampling.hop import attribute_filters
from gbpipes.sampling.negatives import stack_negatives, uniform_destinations
from gbpipes.sampling.times import clock_of

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _fifth_may_be_absent(is_absent: Callable[..., bool]) -> Callable[[_Method], _Method]:
    """Accept calls written for the older GraphBolt signature, which lacks the fifth parameter.

    ``is_absent(graph, *rest)`` tells such a call by its positional arguments from the fifth on.
    """

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if 4 < len(args) < 8 and is_absent(graph, *args[4:]):
                args = (*args[:4], None, *args[4:])
            return method(graph, *args, **kwargs)

        return cast(_Method, call)

    return decorate


def _lacks_flag(graph: Any, fifth: Any, *rest: Any) -> bool:
    return not isinstance(fifth, bool)


def _lacks_window(graph: Any, fifth: Any, *rest: Any) -> bool:
    if fifth is not None or not any(rest):
        return isinstance(fifth, str)

    def fits(weights: Any = None, node_times: Any = None, edge_times: Any = None) -> bool:
        nodes, edges = graph.node_attributes or {}, graph.edge_attributes or {}
        weighs = weights is None or (weights in edges and edges[weights].dtype not in (torch.int32, torch.int64))
        return weighs and node_times in (None, *nodes) and edge_times in (None, *edges)

    # None is as good a probs_name as a window, so the graph's attributes have to decide.
    old, final = fits(None, *rest), fits(*rest)
    if old and final:
        gb_warning(f"The arguments {rest} fit both dialects' order and are read in the final one. Use keywords.")
    return old and not final


class SamplingMethods:
    """The part of `FusedCSCSamplingGraph` that delegates to `gbpipes.sampling`.

    Draws are keyed by the batch when called from a stage, and otherwise by `seed` or torch's global generator.
    """

    _csc: Csc

    def sample_neighbors(
        self,
        seeds: Any = None,
        fanouts: Any = None,
        replace: bool = False,
        probs_name: str | None = None,
        returning_indices_and_original_edge_ids_are_optional: bool = False,
        async_op: bool = False,
        *,
        nodes: Any = None,
    ) -> Any:
        """Sample in-edges: a column for each seed, with its edges in stored order. Every edge type is present.

        Args:
            seeds: (N,) graph IDs, or a dict of them by type. On a typed graph a plain tensor holds fused IDs.
            fanouts: How many edges a seed gets, or -1 for all. One number is a budget over all edge types
                together; a vector by type ID or a dict by name gives each type its own.
            replace: Draw with replacement, so that a seed with any eligible edge gets exactly its fanout.
            probs_name: An edge attribute of weights, or a bool mask. Edges of weight 0 are never taken.
            returning_indices_and_original_edge_ids_are_optional: Has no effect: both are always returned.
            async_op: Return an object whose ``wait()`` gives the result.
            nodes: The old name of ``seeds``.
        """
        filters = attribute_filters(self._csc, probs_name)
        layer = sample_once(self._csc, _either("seeds", seeds, nodes), fanouts, plain_draw(replace), filters)
        return as_requested(layer, async_op)

    @_fifth_may_be_absent(_lacks_flag)
    def sample_layer_neighbors(
        self,
        seeds: Any = None,
        fanouts: Any = None,
        replace: bool = False,
        probs_name: str | None = None,
        returning_indices_and_original_edge_ids_are_optional: bool = False,
        random_seed: Any = None,
        seed2_contribution: float = 0.0,
        async_op: bool = False,
        *,
        nodes: Any = None,
    ) -> Any:
        """`sample_neighbors` by LABOR (Balin and Çatalyürek, 2023): seeds favour the same neighbours.

        Args:
            random_seed: One integer that keys the draw, or two to mix.
            seed2_contribution: How far the random numbers have moved from the first seed's (0) to the second's (1).
        """
        draw = labor_draw(replace, random_seed, seed2_contribution)
        layer = sample_once(
            self._csc, _either("seeds", seeds, nodes), fanouts, draw, attribute_filters(self._csc, probs_name)
        )
        return as_requested(layer, async_op)

    @_fifth_may_be_absent(_lacks_window)
    def temporal_sample_neighbors(
        self,
        seeds: Any = None,
        seeds_timestamp: Any = None,
        fanouts: Any = None,
        replace: bool = False,
        seeds_pre_time_window: Any = None,
        probs_name: str | None = None,
        node_timestamp_attr_name: str | None = None,
        edge_timestamp_attr_name: str | None = None,
        *,
        nodes: Any = None,
        input_nodes_timestamp: Any = None,
        input_nodes_pre_time_window: Any = None,
        inclusive: bool = False,
    ) -> SampledSubgraphImpl:
        """`sample_neighbors` among the edges from strictly before each seed's time.

        Args:
            seeds_timestamp: A number or a date for each seed.
            seeds_pre_time_window: A width for each seed: times must also be strictly after its time
                minus this. The old dialect's positional order, which has no window, is recognised.
            node_timestamp_attr_name: The node attribute with the time of each edge's source.
            edge_timestamp_attr_name: The edge attribute with the time of each edge.
            nodes, input_nodes_timestamp, input_nodes_pre_time_window: The old names of the arguments above.
            inclusive: Also take what happened at the seed's own time.
        """
        names = [probs_name, node_timestamp_attr_name, edge_timestamp_attr_name]
        times = _either("seeds_timestamp", seeds_timestamp, input_nodes_timestamp)
        windows = _either("seeds_pre_time_window", seeds_pre_time_window, input_nodes_pre_time_window)
        seeds = _either("seeds", seeds, nodes)
        return _temporal(self._csc, seeds, times, fanouts, plain_draw(replace), windows, names, inclusive)

    def temporal_sample_layer_neighbors(
        self,
        seeds: Any,
        seeds_timestamp: Any,
        fanouts: Any,
        replace: bool = False,
        seeds_pre_time_window: Any = None,
        probs_name: str | None = None,
        node_timestamp_attr_name: str | None = None,
        edge_timestamp_attr_name: str | None = None,
        random_seed: Any = None,
        seed2_contribution: float = 0.0,
        *,
        inclusive: bool = False,
    ) -> SampledSubgraphImpl:
        """`temporal_sample_neighbors`, choosing as `sample_layer_neighbors` does."""
        names = [probs_name, node_timestamp_attr_name, edge_timestamp_attr_name]
        draw = labor_draw(replace, random_seed, seed2_contribution)._replace(split_parallel=True)
        return _temporal(self._csc, seeds, seeds_timestamp, fanouts, draw, seeds_pre_time_window, names, inclusive)

    def in_subgraph(self, nodes: Any) -> SampledSubgraphImpl:
        """All edges into ``nodes``."""
        return sample_once(self._csc, nodes, -1, ALL_EDGES)

    def sample_negative_edges_uniform(self, edge_type: Any, node_pairs: Any, negative_ratio: int) -> Any:
        """Give each pair's source ``negative_ratio`` uniformly random destinations, true edges not excepted.

        For (N, 2) pairs the result stacks the negatives under them. For ``(sources, destinations)`` it is
        ``(None, the new destinations)``.
        """
        ends, ratio = pair_ends("node_pairs", node_pairs), check_int("negative_ratio", negative_ratio, 0)
        drawn = uniform_destinations(self._csc, type_name(edge_type), ends, ratio, fresh_key(), 0)
        if isinstance(node_pairs, (tuple, list)):
            return None, drawn.flatten()
        return stack_negatives(torch.stack(ends, 1), drawn)

    sample_negative_edges_uniform_2 = sample_negative_edges_uniform


def warn_if_untimed(node_attribute: str | None, edge_attribute: str | None) -> None:
    """Temporal sampling without an attribute is plain sampling, which is rarely what was meant."""
    if node_attribute is None and edge_attribute is None:
        gb_warning(
            "No timestamp attribute is named, so nothing is filtered by time and later edges can be sampled. "
            "Pass edge_timestamp_attr_name or node_timestamp_attr_name."
        )


def _temporal(
    csc: Csc, seeds: Any, times: Any, fanouts: Any, draw: DrawOptions, windows: Any, names: list[Any], inclusive: bool
) -> SampledSubgraphImpl:
    if times is None:
        raise BadTypeError("Temporal sampling needs seeds_timestamp, a time for each seed.")
    warn_if_untimed(*names[1:])
    filters, inclusive = attribute_filters(csc, *names), check_flag("inclusive", inclusive)
    return sample_once(csc, seeds, fanouts, draw, filters, times, windows, clock_of(csc, *names[1:]), inclusive)


def _either(name: str, value: Any, old_value: Any) -> Any:
    if value is not None and old_value is not None:
        raise BadTypeError(f"{name} was given twice, under its old name too.")
    return old_value if value is None else value
