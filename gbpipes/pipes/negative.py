"""Stages that add negative links."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch

from gbpipes.core.errors import (
    BadTypeError,
    BadValueError,
    check_choice,
    check_flag,
    check_int,
    check_probability,
    describe,
)
from gbpipes.core.keys import fresh_key
from gbpipes.core.links import Ends, pair_ends, typed_pairs
from gbpipes.core.types import TypeName, as_tensor, from_typed, type_name
from gbpipes.engine.step import RunOptions, Step
from gbpipes.graph.edges import from_edges
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of
from gbpipes.graph.sharded import ShardedGraph, arrays_of, refuse_sharded
from gbpipes.pipes.subgraph_sampler import call_with_accepted, overrides
from gbpipes.pipes.transform import MiniBatchTransformer
from gbpipes.sampling.hop import attribute_filters
from gbpipes.sampling.negative_links import REPLACED_ENDS, NegativeDrawer, NegativeOptions, Negatives
from gbpipes.sampling.negatives import labels_and_indexes, stack_negatives
from gbpipes.sampling.past import TimeNames
from gbpipes.sampling.pools import Pools
from gbpipes.sampling.times import clock_of
from gbpipes.steps.negatives import CallNegatives, DrawNegatives, MaskedCount


class NegativeSampler(MiniBatchTransformer):
    """The base of stages that add ``negative_ratio`` negatives for each link. Functional form: ``sample_negative``.

    A subclass overrides `_sample_with_etype`, and goes before the subgraph sampler.

    Args:
        datapipe: Yields batches with links as seeds, and no negatives yet.
        negative_ratio: The number of negatives for each link.
        keep_labels: For links that come with ``labels``. ``True`` keeps those, and gives the negatives 0. ``False``
            replaces them with 1, as GraphBolt does. So does ``None``, with a warning if any was not 1.
    """

    _options: ClassVar[tuple[str, ...]] = ("negative_ratio", "keep_labels")

    def __init__(self, datapipe: Iterable[Any], negative_ratio: int, *, keep_labels: bool | None = None) -> None:
        super().__init__(datapipe)
        self.keep_labels = None if keep_labels is None else check_flag("keep_labels", keep_labels)
        self.negative_ratio = check_int("negative_ratio", negative_ratio, 1)

    def _sample_with_etype(self, node_pairs: Any, etype: str | None = None, use_seeds: bool = False) -> Any:
        """The negatives for the pairs of one edge type. An override need not take the last two arguments.

        The pairs are spelled as in the batch: (N, 2) ``seeds``, or ``(sources, destinations)``. Return either
        ``(sources, destinations)`` of the N * R negatives, with ``None`` for an end that stays, or
        ``(seeds, labels, indexes)`` with the negatives stacked under the pairs, or those ``seeds`` alone.
        """
        raise NotImplementedError(f"{type(self).__name__} must override _sample_with_etype.")

    @property
    def _runs_user_code(self) -> bool:
        return overrides(self, "_sample_with_etype")

    def _step(self, options: RunOptions) -> Step:
        return CallNegatives(type(self).__name__, self.keep_labels, self._warnings, self._negatives_of)

    def _negatives_of(self, name: TypeName, ends: Ends, beside: bool) -> Any:
        result = self._call_override(name, ends, beside)
        return self._sides(result, len(ends[0])) if beside else self._stacked(result, torch.stack(ends, 1))

    def _call_override(self, name: TypeName, ends: Ends, as_tuple: bool) -> Any:
        taken = inspect.signature(self._sample_with_etype).parameters
        as_seeds = not as_tuple or next(iter(taken), None) == "seeds"
        method: Any = self._sample_with_etype
        if "use_seeds" in taken:
            method = functools.partial(method, use_seeds=as_seeds)
        result = call_with_accepted(method, (torch.stack(ends, 1) if as_seeds else ends, name), least=1)
        if not isinstance(result, torch.Tensor) and not (isinstance(result, (tuple, list)) and len(result) in (2, 3)):
            raise BadTypeError(
                "_sample_with_etype must return (sources, destinations) or (seeds, labels, indexes), "
                f"but returned {describe(result)}."
            )
        return result

    def _sides(self, result: Any, count: int) -> Negatives:
        if isinstance(result, torch.Tensor) or len(result) == 3:
            stacked = result if isinstance(result, torch.Tensor) else result[0]
            result = [ids[count:] for ids in pair_ends("The seeds from _sample_with_etype", stacked)]
        sides = [None if ids is None else as_tensor("The negatives", ids) for ids in result]
        sizes = [ids.numel() for ids in sides if ids is not None]
        if set(sizes) != {count * self.negative_ratio}:
            raise BadValueError(
                f"_sample_with_etype must give {count} pairs {self.negative_ratio} negatives each, "
                f"but the ends that it returned have the sizes {sizes}."
            )
        return Negatives(*(None if ids is None else ids.reshape(count, self.negative_ratio) for ids in sides))

    def _stacked(self, result: Any, pairs: torch.Tensor) -> Any:
        if not isinstance(result, torch.Tensor) and len(result) == 3:
            return result
        sources, destinations = self._sides(result, len(pairs))
        seeds = stack_negatives(pairs, destinations, sources)
        return seeds, *labels_and_indexes(len(pairs), self.negative_ratio, pairs.device)


class UniformNegativeSampler(NegativeSampler):
    """Gives each link ``negative_ratio`` random negatives. Functional form: ``sample_uniform_negative``.

    By default it keeps the source and draws destinations uniformly and independently, true edges not excepted.
    ``seeds`` become the N positives and then the R negatives of each, with ``labels`` and ``indexes`` to match.
    A batch with ``node_pairs`` gets (N, R) ``negative_dsts`` or ``negative_srcs`` instead.

    Before the subgraph sampler, negatives come from all nodes, and ``on_no_candidate`` applies. After it
    they are in-batch negatives, *borrowed* from the batch's seed nodes, which costs no more sampling. They are then
    never a loop or a positive of the batch, and ``seeds_mask`` is false for those of a pair with no candidate.
    Borrowed negatives lean to popular nodes, so evaluate with this stage first.

    Args:
        datapipe: Yields batches with links as seeds.
        graph: The graph. A `ShardedGraph` serves all options but ``strict``, ``historical`` and weights by degree.
        negative_ratio: The number of negatives for each link.
        corrupt: The end to replace: ``"destination"``, ``"source"``, ``"either"`` (by a coin for each negative)
            or ``"both"``.
        strict: Never give an edge of the graph, nor a positive of the batch.
        known_positives: More pairs never to give, such as other splits': (M, 2) or ``(sources, destinations)``,
            or a dict of those by edge type.
        exclude_self_loops: Never pair a node with itself.
        weights: Draw nodes in proportion to ``"degree"`` (at that end of the link's edge type), or to a number
            for each node, in a dict by node type if typed. Nodes of weight 0 are never drawn.
        power: Raise the weights to this, as in word2vec's 0.75.
        node_timestamp_attr_name: Draw only nodes whose time is strictly before the pair's ``timestamp``.
        edge_timestamp_attr_name: The edges' times. Naming them implies ``past_only``.
        past_only: Know only the past. ``strict`` then rules out only the positives up to the pair's ``timestamp``,
            and ``"degree"`` counts only the edges before it. An edge is as late as its own time and its ends'.
        inclusive: Nodes and degrees at the pair's own time count too.
        historical: The share of each link's negatives, from 0 to 1, that are earlier partners of the end that
            stays. They come first, are uniform over those partners, and are never a partner at the link's own time.
            Without times, every edge of the graph is earlier. ``strict`` and ``weights`` apply to the rest.
        fixed_seed: Draw a link's negatives from this number, its ends and its time alone. They are then the same in
            every epoch, at every batch size and on every rank, and ignore the other positives of the batch.
        on_no_candidate: For a negative that has none: ``"error"``; ``"mask"``, which repeats the positive and is
            false in ``seeds_mask``; or for a historical one ``"random"``, which draws it like the rest.
        keep_labels: As for `NegativeSampler`.
    """

    _options: ClassVar[tuple[str, ...]] = (
        "graph",
        "corrupt",
        "strict",
        "exclude_self_loops",
        "known_positives",
        "weights",
        "power",
        "node_timestamp_attr_name",
        "edge_timestamp_attr_name",
        "past_only",
        "inclusive",
        "historical",
        "fixed_seed",
        "on_no_candidate",
    )

    def __init__(
        self,
        datapipe: Iterable[Any],
        graph: FusedCSCSamplingGraph | ShardedGraph,
        negative_ratio: int,
        *,
        corrupt: str = "destination",
        strict: bool = False,
        known_positives: Any = None,
        exclude_self_loops: bool = False,
        weights: Any = None,
        power: float = 1.0,
        node_timestamp_attr_name: str | None = None,
        edge_timestamp_attr_name: str | None = None,
        past_only: bool = False,
        inclusive: bool = False,
        historical: float = 0.0,
        fixed_seed: int | None = None,
        on_no_candidate: str = "error",
        keep_labels: bool | None = None,
    ) -> None:
        super().__init__(datapipe, negative_ratio, keep_labels=keep_labels)
        self.graph, csc = graph, arrays_of(graph)
        self.corrupt = check_choice("corrupt", corrupt, tuple(REPLACED_ENDS))
        self.strict = check_flag("strict", strict)
        self.exclude_self_loops = check_flag("exclude_self_loops", exclude_self_loops)
        self.weights, self.power, self.node_timestamp_attr_name = weights, power, node_timestamp_attr_name
        self.edge_timestamp_attr_name, self.inclusive = edge_timestamp_attr_name, check_flag("inclusive", inclusive)
        self.past_only = check_flag("past_only", past_only) or edge_timestamp_attr_name is not None
        self.historical = check_probability(
            "historical", float(historical) if isinstance(historical, bool) else historical
        )
        self.fixed_seed = None if fixed_seed is None else check_int("fixed_seed", fixed_seed)
        self.on_no_candidate = check_choice("on_no_candidate", on_no_candidate, ("error", "mask", "random"))
        reading_edges = {
            "strict": self.strict,
            "weights='degree'": isinstance(weights, str),
            "historical": self.historical,
        }
        refuse_sharded(graph, reading_edges)
        times = TimeNames(node_timestamp_attr_name, edge_timestamp_attr_name)
        attribute_filters(csc, None, *times)  # these refuse bad attributes now
        clock_of(csc, *times)
        self._pools = Pools(csc, weights, power, times, self.past_only)
        self._check_effects(times)
        self.known_positives = None if known_positives is None else _as_graph(known_positives, graph)
        self._masked = MaskedCount()

    def _check_effects(self, times: TimeNames) -> None:
        by_degree, only_historical = (
            isinstance(self.weights, str),
            self.historical == 1 and self.on_no_candidate != "random",
        )
        if (self.past_only or self.inclusive) and times == TimeNames():
            raise BadValueError("past_only and inclusive need edge_timestamp_attr_name or node_timestamp_attr_name.")
        if self.past_only and not (self.strict or by_degree or self.historical):
            raise BadValueError(
                "The edges' times and past_only have no effect without strict=True, weights='degree' or historical. "
                "Pass one of those, or leave them out."
            )
        if self.historical and self.corrupt not in ("source", "destination"):
            raise BadValueError(
                f"historical keeps one end, so corrupt must be 'source' or 'destination', not {self.corrupt!r}."
            )
        if only_historical and (self.strict or self.weights is not None):
            raise BadValueError(
                "strict and weights do not apply to historical negatives, and all are. Lower historical."
            )
        if self.on_no_candidate == "random" and not self.historical:
            raise BadValueError("on_no_candidate='random' is for historical negatives. Use 'mask' for the others.")
        if self.on_no_candidate == "mask" and self._runs_user_code:
            raise BadValueError("An override of _sample_with_etype returns no mask. Leave out on_no_candidate='mask'.")

    @property
    def num_masked(self) -> int:
        """How many negatives were masked, for want of a candidate, in all batches delivered so far."""
        return self._masked.total

    def _sample_with_etype(self, node_pairs: Any, etype: str | None = None, use_seeds: bool = False) -> Any:
        ends = pair_ends("The pairs", node_pairs)
        drawn, _ = self._drawer().draw(type_name(etype), ends, fresh_key(), None)
        if isinstance(node_pairs, (tuple, list)):
            return tuple(None if ids is None else ids.flatten() for ids in drawn)
        stacked = self._stacked(drawn, torch.stack(ends, 1))
        return stacked[0] if use_seeds else stacked

    def _step(self, options: RunOptions) -> Step:
        if self._runs_user_code:
            return super()._step(options)
        return DrawNegatives(type(self).__name__, self.keep_labels, self._warnings, self._drawer(), self._masked)

    def _drawer(self) -> NegativeDrawer:
        known = None if self.known_positives is None else csc_of(self.known_positives)
        rules = self.corrupt, self.strict, self.exclude_self_loops, known, self.weights is not None
        times = self.node_timestamp_attr_name, self.edge_timestamp_attr_name, self.past_only, self.inclusive
        kinds = self.historical, self.fixed_seed, self.on_no_candidate
        options = NegativeOptions(self.negative_ratio, *rules, *times, *kinds)
        return NegativeDrawer(arrays_of(self.graph), options, self._pools)


def _as_graph(pairs: Any, graph: FusedCSCSamplingGraph | ShardedGraph) -> FusedCSCSamplingGraph:
    edges: Mapping[Any, Any] = typed_pairs("known_positives", pairs)
    for name in edges:
        arrays_of(graph).schema.edge_type(name)  # a misspelt type would filter nothing
    if not edges:
        raise BadValueError("known_positives is an empty dict. Leave it out.")
    return from_edges(from_typed(edges), graph.num_nodes)
