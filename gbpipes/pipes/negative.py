"""Stages that add negative links."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from gbpipes.batch.links import pair_ends, typed_pairs
from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.core.errors import BadTypeError, BadValueError, check_choice, check_flag, check_int, describe
from gbpipes.core.keys import BatchContext, derive_key, fresh_key
from gbpipes.core.types import TypeName, as_tensor, ends_of, from_typed, of_type, to_typed, type_name
from gbpipes.graph.edges import from_edges
from gbpipes.graph.fused import FusedCSCSamplingGraph, check_graph
from gbpipes.kernels.cpu.jit import Array
from gbpipes.pipes.subgraph_sampler import call_with_accepted, overrides
from gbpipes.pipes.transform import MiniBatchTransformer
from gbpipes.sampling import negatives
from gbpipes.sampling.excluded_pairs import Edges, ExcludedPairs, PairList, SelfLoops
from gbpipes.sampling.negatives import DESTINATION, SOURCE, labels_and_indexes, stack_negatives
from gbpipes.sampling.pools import Pools, host_ids, seed_rows
from gbpipes.sampling.reverse import on_host
from gbpipes.sampling.seeds import checked_times

Ends = tuple[torch.Tensor, torch.Tensor]
_REPLACED = {"destination": (DESTINATION,), "source": (SOURCE,), "either": (0, 1), "both": (0, 1)}


class _Drawn(NamedTuple):
    """The (N, R) negatives of one type. An end that is ``None`` is the positive's."""

    sources: torch.Tensor | None
    destinations: torch.Tensor | None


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

    def _apply(self, batch: Any, context: BatchContext) -> MiniBatch:
        fields = vars(check_minibatch(batch, type(self).__name__))
        if fields.keys().isdisjoint(("labels", "negative_srcs", "negative_dsts")) or "input_nodes_mask" in fields:
            return self._add_negatives(batch, context)
        old, labels = batch.node_pairs is not None, to_typed(batch.labels)
        if old:
            repeated = batch.negative_srcs is not None or batch.negative_dsts is not None
        else:
            informative = not all(map(_all_ones, labels.values()))
            repeated = informative and fields.get("indexes") is not None
        if repeated:
            raise BadValueError(
                "The batch already has negatives, which this stage would relabel or replace. Draw them once: to "
                "replace sources and destinations, pass corrupt='either'."
            )
        result = self._add_negatives(batch, context)
        if not old and self.keep_labels and labels:
            rows = {key: len(own) for key, own in to_typed(result.labels).items()}
            kept = {key: as_tensor("labels", own) for key, own in labels.items()}
            kept = {
                key: torch.cat([own, own.new_zeros(rows[key] - len(own), *own.shape[1:])]) for key, own in kept.items()
            }
            result.labels = from_typed(kept)
        elif not old and informative and self.keep_labels is None:
            self._warn_once(
                context,
                "The links' own labels are replaced by 1, and so a given negative becomes a positive. Pass "
                "keep_labels=True to keep them, or keep_labels=False if that is what you want.",
            )
        return result

    def _add_negatives(self, batch: MiniBatch, context: BatchContext) -> MiniBatch:
        pairs = self._pairs(batch)
        if batch.sampled_subgraphs is not None:
            raise BadValueError(
                f"The negatives of {type(self).__name__} need neighbourhoods. Put it before the subgraph sampler."
            )
        old = batch.node_pairs is not None
        results = {name: self._call_override(name, ends, old) for name, ends in pairs.items()}
        if old:
            return _with_negatives(batch, {name: self._sides(results[name], len(pairs[name][0])) for name in pairs})
        stacked = {name: self._stacked(results[name], torch.stack(pairs[name], 1)) for name in pairs}
        fields = enumerate(("seeds", "labels", "indexes"))
        return batch._with(**{field: from_typed({name: stacked[name][i] for name in pairs}) for i, field in fields})

    def _pairs(self, batch: Any) -> dict[TypeName, Ends]:
        if check_minibatch(batch, type(self).__name__).input_nodes_mask is not None:
            raise BadValueError("A padded batch cannot get negatives. Put pad_to_fixed_size after this stage.")
        if batch.node_pairs is not None:
            return typed_pairs("node_pairs", batch.node_pairs)
        if batch.seeds is None:
            raise BadValueError("Negatives need links, but the batch has no seeds. Name an (N, 2) column 'seeds'.")
        return typed_pairs("seeds", batch.seeds)

    def _call_override(self, name: TypeName, ends: Ends, old: bool) -> Any:
        taken = inspect.signature(self._sample_with_etype).parameters
        as_seeds = not old or next(iter(taken), None) == "seeds"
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

    def _sides(self, result: Any, count: int) -> _Drawn:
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
        return _Drawn(*(None if ids is None else ids.reshape(count, self.negative_ratio) for ids in sides))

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

    Before the subgraph sampler, negatives come from all nodes, and a pair with no candidate is an error. After it
    they are *borrowed* from the batch's seed nodes, which costs no more sampling. They are then never a loop or a
    positive of the batch, and ``seeds_mask`` is false for those of a pair with no candidate. Borrowed negatives
    lean to popular nodes, so evaluate with this stage first.

    Args:
        datapipe: Yields batches with links as seeds.
        graph: The graph.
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
    )

    def __init__(
        self,
        datapipe: Iterable[Any],
        graph: FusedCSCSamplingGraph,
        negative_ratio: int,
        *,
        corrupt: str = "destination",
        strict: bool = False,
        known_positives: Any = None,
        exclude_self_loops: bool = False,
        weights: Any = None,
        power: float = 1.0,
        node_timestamp_attr_name: str | None = None,
        keep_labels: bool | None = None,
    ) -> None:
        super().__init__(datapipe, negative_ratio, keep_labels=keep_labels)
        self.graph = check_graph(graph)
        self.corrupt = check_choice("corrupt", corrupt, tuple(_REPLACED))
        self.strict = check_flag("strict", strict)
        self.exclude_self_loops = check_flag("exclude_self_loops", exclude_self_loops)
        self.weights, self.power, self.node_timestamp_attr_name = weights, power, node_timestamp_attr_name
        self._pools = Pools(graph, weights, power, node_timestamp_attr_name)
        self.known_positives = None if known_positives is None else _as_graph(known_positives, graph)
        options = weights, known_positives, node_timestamp_attr_name
        self._plain = (
            corrupt == "destination" and not (strict or exclude_self_loops) and all(o is None for o in options)
        )
        self._customised = overrides(self, "_sample_with_etype")
        self._masked = 0

    @property
    def num_masked(self) -> int:
        """How many borrowed negatives were masked, for want of a candidate, in all batches delivered so far."""
        return self._masked

    def _sample_with_etype(self, node_pairs: Any, etype: str | None = None, use_seeds: bool = False) -> Any:
        ends = pair_ends("The pairs", node_pairs)
        drawn = self._draw(type_name(etype), ends, fresh_key(), None)
        if isinstance(node_pairs, (tuple, list)):
            return tuple(None if ids is None else ids.flatten() for ids in drawn)
        stacked = self._stacked(drawn, torch.stack(ends, 1))
        return stacked[0] if use_seeds else stacked

    def _add_negatives(self, batch: MiniBatch, context: BatchContext) -> MiniBatch:
        if self._customised:
            return super()._add_negatives(batch, context)
        key, fields = context.next_key("negative"), vars(batch)
        if self._plain and fields.keys().isdisjoint(("node_pairs", "sampled_subgraphs", "input_nodes_mask")):
            ratio = self.negative_ratio
            stacked = negatives.with_uniform_negatives(self.graph, fields.get("seeds"), ratio, key, _stream(None))
            if stacked is not None:
                return batch._with(seeds=stacked[0], labels=stacked[1], indexes=stacked[2])
        pairs = self._pairs(batch)
        if batch.sampled_subgraphs is not None:
            return self._borrow(batch, pairs, key, context)
        times = to_typed(vars(batch).get("timestamp"))
        return _with_negatives(batch, {name: self._draw(name, pairs[name], key, times.get(name)) for name in pairs})

    def _draw(self, name: TypeName, pairs: Ends, key: int, timestamp: Any) -> _Drawn:
        ratio = self.negative_ratio
        if self._plain:
            return _Drawn(None, negatives.uniform_destinations(self.graph, name, pairs, ratio, key, _stream(name)))
        negatives.check_pairs(self.graph, name, pairs, ratio)
        ends = [host_ids(ids) for ids in pairs]
        pools = {end: self._pools.whole(name, end) for end in _REPLACED[self.corrupt]}
        rules = negatives.Rules(key, _stream(name), pools, self._taboos(name, ends, False))
        places = negatives.corrupt(rules, self.corrupt, ends, ratio, self._times(name, timestamp, len(ends[0])))
        found = _found(places)
        if not found.all():
            pair = tuple(int(ids[found.argmin() // ratio]) for ids in ends)
            raise BadValueError(
                f"The pair {pair}{of_type(name)} can have no negative: every candidate is a positive or a loop, has "
                "weight 0, or is not older than the pair. Leave out such pairs, or relax the options."
            )
        chosen = {end: (pools[end].nodes_at(places[end]), pools[end].size) for end in pools}
        return _as_drawn(chosen, places, ends, pairs, ratio)

    def _borrow(self, batch: MiniBatch, pairs: dict[TypeName, Ends], key: int, context: BatchContext) -> MiniBatch:
        self._check_borrowable(batch)
        old, ratio = batch.node_pairs is not None, self.negative_ratio
        compacted = typed_pairs("The compacted seeds", batch.compacted_node_pairs if old else batch.compacted_seeds)
        for name in pairs:
            negatives.check_pairs(self.graph, name, pairs[name], ratio)
        ids, rows = ({name: [*map(host_ids, given[name])] for name in pairs} for given in (pairs, compacted))
        members: dict[TypeName, list[tuple[TypeName, int]]] = {}
        for name in pairs:
            for end, node_type in enumerate(ends_of(name)):
                members.setdefault(node_type, []).append((name, end))
        seeds = {
            node_type: seed_rows([ids[name][end] for name, end in own], [rows[name][end] for name, end in own])
            for node_type, own in members.items()
        }

        drawn, drawn_rows, masks, masked = {}, {}, {}, 0
        for name, ends in ids.items():
            lenders = {end: seeds[ends_of(name)[end]] for end in _REPLACED[self.corrupt]}
            pools = {end: self._pools.among(name, end, nodes) for end, (nodes, _) in lenders.items()}
            rules = negatives.Rules(key, _stream(name), pools, self._taboos(name, ends, True))
            places = negatives.corrupt(rules, self.corrupt, ends, ratio, None)
            nodes = {end: (n[places[end]], n[-1] + 1 if len(n) else 0) for end, (n, _) in lenders.items()}
            drawn[name] = _as_drawn(nodes, places, ends, pairs[name], ratio)
            nodes = {end: (r[places[end]], len(r)) for end, (_, r) in lenders.items()}
            drawn_rows[name] = _as_drawn(nodes, places, rows[name], compacted[name], ratio)
            mask = np.concatenate([np.ones(len(ends[0]), np.bool_), _found(places)])
            masks[name], masked = torch.from_numpy(mask).to(pairs[name][0].device), masked + len(mask) - mask.sum()
        if masked and not context.calibrating:
            context.on_delivery.append(functools.partial(self._count_masked, int(masked)))
        fields = _negative_fields(batch, drawn_rows, "compacted_")
        return _with_negatives(batch, drawn)._with(**fields, seeds_mask=from_typed(masks))

    def _check_borrowable(self, batch: MiniBatch) -> None:
        remedy = "Put sample_uniform_negative before the subgraph sampler."
        fields = vars(batch)
        if fields.get("timestamp") is not None or self.node_timestamp_attr_name is not None:
            raise BadValueError(f"Temporal negatives cannot borrow rows, which could leak the future. {remedy}")
        if batch._per_seed:
            raise BadValueError(f"Negatives cannot borrow rows from the disjoint subgraphs of other links. {remedy}")
        if any(fields.get(name) is not None for name in ("indexes", "seeds_mask", "negative_srcs", "negative_dsts")):
            raise BadValueError("The batch already has negatives. Draw them once: before the sampler, or after it.")

    def _count_masked(self, count: int) -> None:
        self._masked += count

    def _taboos(self, name: TypeName, ends: list[Array], borrowed: bool) -> list[ExcludedPairs]:
        taboos: list[ExcludedPairs] = []
        if (borrowed or self.exclude_self_loops) and len(set(ends_of(name))) == 1:
            taboos.append(SelfLoops())
        if borrowed or self.strict:
            taboos.append(PairList(*ends))
        if self.strict:
            taboos.append(Edges(on_host(self.graph), name))
        if self.known_positives is not None and name in self.known_positives._schema.edges:
            taboos.append(Edges(self.known_positives, name))
        return taboos

    def _times(self, name: TypeName, timestamp: Any, count: int) -> Array | None:
        if self.node_timestamp_attr_name is None:
            return None
        if timestamp is None:
            raise BadValueError("node_timestamp_attr_name needs each pair's time. Add an ItemSet column 'timestamp'.")
        times = checked_times(f"timestamp{of_type(name)}", timestamp)
        if len(times) != count:
            raise BadValueError(f"There are {count} pairs{of_type(name)} but {len(times)} times. Give one for each.")
        return host_ids(times)


@functools.lru_cache(1024)
def _stream(edge_type: TypeName) -> int:
    """The first of a type's streams. It goes by name, since plain draws allow a type that the graph lacks."""
    return derive_key(str(edge_type)) // (2 * negatives.STREAMS_PER_TYPE) * negatives.STREAMS_PER_TYPE


def _as_graph(pairs: Any, graph: FusedCSCSamplingGraph) -> FusedCSCSamplingGraph:
    edges: Mapping[Any, Any] = typed_pairs("known_positives", pairs)
    for name in edges:
        graph._schema.edge_type(name)  # a misspelt type would filter nothing
    if not edges:
        raise BadValueError("known_positives is an empty dict. Leave it out.")
    return from_edges(from_typed(edges), graph.num_nodes)


def _all_ones(labels: Any) -> bool:
    """Whether replacing these labels loses nothing. Those on a GPU are not read, which would stall it."""
    return isinstance(labels, torch.Tensor) and labels.is_cpu and bool((labels == 1).all())


def _found(places: dict[int, Array]) -> Array:
    return functools.reduce(np.maximum, places.values()) >= 0


def _as_drawn(
    chosen: dict[int, tuple[Array, int]], places: dict[int, Array], kept: list[Array], like: Ends, ratio: int
) -> _Drawn:
    """Tensors like ``like``: the ``chosen`` IDs, which have a bound, or the ``kept`` end where there is no place."""
    sides: list[torch.Tensor | None] = [None, None]
    for end, (ids, bound) in chosen.items():
        shape = len(kept[end]), ratio
        values = np.where(places[end].reshape(shape) < 0, kept[end][:, None], ids.reshape(shape))
        sides[end] = torch.from_numpy(values).to(like[end].device, negatives.dtype_for(like[end], bound))
    return _Drawn(*sides)


def _negative_fields(batch: MiniBatch, drawn: dict[TypeName, _Drawn], prefix: str) -> dict[str, Any]:
    """The fields that hold the negatives, in the batch's dialect."""
    if batch.node_pairs is None:
        given = to_typed(getattr(batch, f"{prefix}seeds")).values()
        pairs = (torch.stack(p, 1) if isinstance(p, (tuple, list)) else as_tensor("seeds", p) for p in given)
        stacked = {name: stack_negatives(p, d.destinations, d.sources) for p, (name, d) in zip(pairs, drawn.items())}
        return {f"{prefix}seeds": from_typed(stacked)}
    fields = {}
    for end, field in enumerate(("negative_srcs", "negative_dsts")):
        sides = {name: ends[end] for name, ends in drawn.items()}
        unused = prefix and all(ids is None for ids in sides.values())  # as the subgraph samplers leave it
        fields[prefix + field] = None if unused else from_typed(sides)
    return fields


def _with_negatives(batch: MiniBatch, drawn: dict[TypeName, _Drawn]) -> MiniBatch:
    fields = _negative_fields(batch, drawn, "")
    if batch.node_pairs is None:
        labels, indexes = {}, {}
        for name, sides in drawn.items():
            ids = next(ids for ids in sides if ids is not None)
            labels[name], indexes[name] = labels_and_indexes(ids.shape[0], ids.shape[1], ids.device)
        fields.update(labels=from_typed(labels), indexes=from_typed(indexes))
    return batch._with(**fields)
