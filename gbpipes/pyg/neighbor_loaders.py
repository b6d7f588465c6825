"""PyG's ``NeighborLoader`` and ``LinkNeighborLoader``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.loader as pyg
from torch_geometric.sampler import BaseSampler, EdgeSamplerInput, NodeSamplerInput

from gbpipes.core.errors import BadValueError, check_flag, describe, gb_warning
from gbpipes.core.types import as_id_vector, as_tensor, of_type
from gbpipes.kernels.vectors import converted
from gbpipes.pipes.state import as_json
from gbpipes.pyg.base_loader import Sample, SubgraphLoader
from gbpipes.pyg.graph_input import BadArgumentError, Key, Topology, checked_ends, node_types_of
from gbpipes.pyg.link_seeds import LinkRules, checked_negatives
from gbpipes.pyg.neighbor_pipe import AroundNodes
from gbpipes.pyg.neighbor_sampler import BadTypeNameError, NeighborSampler
from gbpipes.sampling.excluded_pairs import ExcludedPairs, PairList, SelfLoops

Transform = Callable[[Any], Any] | None


class NeighborLoader(SubgraphLoader, pyg.NeighborLoader):
    """PyG's ``NeighborLoader``, with no need for pyg-lib or torch-sparse. It yields ``Data`` or ``HeteroData``.

    The positional arguments, the batches and torch's loader arguments are PyG's. Threads take the place of worker
    processes, and no batch depends on their number. Both transforms run on the calling thread.

    Args:
        data: A ``Data``, a ``HeteroData`` or a pair ``(FeatureStore, GraphStore)``. Attributes on a GPU are gathered
            there. Sampling is always on the CPU.
        num_neighbors: How many in-edges to sample for each new node, hop by hop from the seeds, or -1 for all.
            A list holds for each edge type, or give a dict of lists by edge type.
        input_nodes: IDs or a mask, or ``None`` for all nodes. With types, a type or ``(type, IDs or mask)``.
        input_time: A time for each input node, in place of its own.
        replace: Sample with replacement.
        subgraph_type: ``"directional"`` keeps the sampled edges, ``"bidirectional"`` adds their reverses, and
            ``"induced"``, like ``directed=False``, has all edges among the sampled nodes.
        disjoint: Give each seed a subgraph of its own, and the batch a ``batch`` vector. Times imply it.
        temporal_strategy: ``"uniform"``, or ``"last"`` for the most recent neighbours.
        time_attr: The node or edge attribute with times. Neighbours are from the seed's time or before.
        weight_attr: The edge attribute with sampling weights.
        transform, transform_sampler_output: Applied to each batch, and to the ``SamplerOutput`` before it.
        is_sorted: The edges are sorted by destination, and then by time, so use them without a copy.
        filter_per_worker: Has no effect.
        neighbor_sampler: A sampler to use, in place of one built from the arguments above.
        seed: Fixes every batch of every epoch. By default it is drawn now, from ``generator``, or else from
            `gbpipes.seed` or torch's global generator.
        sizes: ``"auto"``, or another loader's ``sizes``, pads every batch to one shape and adds ``nodes_mask``,
            ``edges_mask`` and ``seeds_mask``.
        on_overflow: For a batch that is too large, ``"grow"`` pads that one to larger sizes, and ``"error"`` raises.
        device: Deliver batches on this device, before ``transform``. For a GPU the threads gather rows straight into
            pinned memory and copy them while the loop trains.
        distributed: Deal the inputs out over the ranks of the process group, as `DistributedItemSampler` does with
            ``even_steps``, or with ``drop_last`` leave out the last, uneven step.
        rank, world_size: Deal them out without a process group. They need a ``seed``.
        kwargs: Arguments of torch's ``DataLoader``. ``num_workers`` counts threads, and by default fits the cores.
    """

    _links = False

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: torch.Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Transform = None,
        transform_sampler_output: Transform = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
        seed: int | None = None,
        sizes: Any = None,
        on_overflow: str = "grow",
        device: torch.device | str | int | None = None,
        distributed: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        input_id: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        if input_time is not None and time_attr is None and not getattr(neighbor_sampler, "is_temporal", False):
            raise BadValueError(
                "Received conflicting 'input_time' and 'time_attr' arguments: 'input_time' is set while 'time_attr' "
                "is not set. Name the attribute that holds the graph's times."
            )
        self.input_data = _node_inputs(Topology(data), input_nodes, input_time, input_id)
        _check_sampler(neighbor_sampler)
        options = subgraph_type, replace, disjoint, temporal_strategy, time_attr, weight_attr, is_sorted
        self.neighbor_sampler = neighbor_sampler or NeighborSampler(data, num_neighbors, *options, directed=directed)
        self.data, self.num_neighbors, self.filter_per_worker = data, num_neighbors, filter_per_worker
        self.input_nodes, self.input_time, self.input_id = input_nodes, input_time, input_id
        self.transform, self.transform_sampler_output = transform, transform_sampler_output
        self._sample()
        own = {"seed": seed, "sizes": sizes, "on_overflow": on_overflow, "device": device}
        ranks: dict[str, Any] = {"distributed": distributed, "rank": rank, "world_size": world_size}
        SubgraphLoader.__init__(self, len(self.input_data.node), 0, **own, **ranks, **kwargs)

    @property
    def node_sampler(self) -> Any:
        """The sampler."""
        return self.neighbor_sampler

    @node_sampler.setter
    def node_sampler(self, sampler: Any) -> None:
        self.neighbor_sampler = sampler

    def _sample(self) -> Sample | None:
        if not self._own_sampler("sample_from_nodes"):
            return None
        sampling = self.neighbor_sampler.plan()
        return AroundNodes(sampling, self._checked(lambda: sampling.checked_nodes(self.input_data)))

    def _foreign_sample(self, index: torch.Tensor) -> Any:
        return self.neighbor_sampler.sample_from_nodes(self.input_data[index])


class LinkNeighborLoader(SubgraphLoader, pyg.LinkNeighborLoader):
    """PyG's ``LinkNeighborLoader``, which samples around both ends of links. `NeighborLoader` has the other arguments.

    Args:
        edge_label_index: The (2, N) links, or ``None`` for all edges. With types, an edge type or ``(type, links)``.
        edge_label: A label for each link. With binary negatives, which get 0, labels that start from 0 move up by 1.
        edge_label_time: A time for each link. It goes with ``time_attr``.
        neg_sampling: A ``NegativeSampling``, or its mode or a dict of its arguments. ``"binary"`` adds random links to
            ``edge_label_index``. ``"triplet"`` gives ``src_index``, ``dst_pos_index`` and ``dst_neg_index``.
        neg_sampling_ratio: The amount of binary negatives, under its older name.
        exclude_seed_edges: Sample no edge that joins the ends of one of the batch's links, in either direction. In
            disjoint subgraphs, each lacks its own link only.
        rev_edge_types: The edge types that hold the links' reverses. By default these are the links' own type, if both
            ends have one type, and the type named with or without ``rev_``.
        strict_negatives: No negative is an edge of the graph, a link of ``edge_label_index`` or a loop.
    """

    _links = True

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: torch.Tensor | None = None,
        edge_label_time: torch.Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Transform = None,
        transform_sampler_output: Transform = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
        exclude_seed_edges: bool = False,
        rev_edge_types: Any = None,
        strict_negatives: bool = False,
        seed: int | None = None,
        sizes: Any = None,
        on_overflow: str = "grow",
        device: torch.device | str | int | None = None,
        distributed: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        input_id: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        has_times = time_attr is not None or getattr(neighbor_sampler, "is_temporal", False)
        if (edge_label_time is not None) != has_times:
            states = ("not set", "set") if has_times else ("set", "not set")
            raise BadValueError(
                f"Received conflicting 'edge_label_time' and 'time_attr' arguments: 'edge_label_time' is {states[0]} "
                f"while 'time_attr' is {states[1]}. Both arguments must be provided for temporal sampling."
            )
        self.neg_sampling = negatives = checked_negatives(neg_sampling, neg_sampling_ratio)
        _check_sampler(neighbor_sampler)
        topology = Topology(data)
        edge_type, links = _link_inputs(topology, edge_label_index)
        rows, columns = topology.ends(edge_type) if links is None else checked_ends("edge_label_index", links)
        label = None if edge_label is None else as_tensor("edge_label", edge_label)
        if label is not None and negatives is not None and negatives.is_binary() and label.numel() and label.min() == 0:
            label = label + 1
        input_id = _checked_input_id(input_id, len(rows))
        self.input_data = _with_time(EdgeSamplerInput(input_id, rows, columns, label, None, edge_type), edge_label_time)
        options = subgraph_type, replace, disjoint, temporal_strategy, time_attr, weight_attr, is_sorted
        self.neighbor_sampler = neighbor_sampler or NeighborSampler(data, num_neighbors, *options, directed=directed)
        self.data, self.num_neighbors, self.filter_per_worker = data, num_neighbors, filter_per_worker
        self.edge_label_index, self.edge_label, self.edge_label_time = edge_label_index, edge_label, edge_label_time
        self.transform, self.transform_sampler_output, self.input_id = transform, transform_sampler_output, input_id
        self.exclude_seed_edges = check_flag("exclude_seed_edges", exclude_seed_edges)
        self.rev_edge_types, self.strict_negatives = rev_edge_types, check_flag("strict_negatives", strict_negatives)
        self._rules = LinkRules()
        self._sample()
        self._rules = self._checked_rules(topology, links is not None)
        own = {"seed": seed, "sizes": sizes, "on_overflow": on_overflow, "device": device}
        ranks: dict[str, Any] = {"distributed": distributed, "rank": rank, "world_size": world_size}
        SubgraphLoader.__init__(self, len(rows), 0 if negatives is None else negatives.amount, **own, **ranks, **kwargs)

    @property
    def link_sampler(self) -> Any:
        """The sampler."""
        return self.neighbor_sampler

    @link_sampler.setter
    def link_sampler(self, sampler: Any) -> None:
        self.neighbor_sampler = sampler

    def _checked_rules(self, topology: Topology, has_own_links: bool) -> LinkRules:
        sampler, inputs, edge_type = self.neighbor_sampler, self.input_data, self.input_data.input_type
        if self.rev_edge_types is not None and not (self.exclude_seed_edges and topology.typed):
            raise BadValueError("rev_edge_types has no effect without exclude_seed_edges=True and a graph with types.")
        if self.strict_negatives and self.neg_sampling is None:
            raise BadValueError("strict_negatives has no effect without negatives. Pass neg_sampling too.")
        if not (self.strict_negatives or self.exclude_seed_edges):
            return LinkRules()
        if not self._own_sampler("sample_from_edges") or sampler.sample_direction != "forward":
            raise BadValueError(
                "exclude_seed_edges and strict_negatives need a gbpipes.pyg.NeighborSampler that samples forward, but "
                f"neighbor_sampler is {describe(sampler)}. Leave it out."
            )
        pairs: list[ExcludedPairs] = []
        if self.strict_negatives:
            if edge_type in sampler.graph.edge_names:
                pairs.append(sampler.graph.relations[sampler.graph.edge_names[edge_type]])
            if has_own_links:
                pairs.append(PairList(*(converted(ids, torch.int64).numpy() for ids in (inputs.row, inputs.col))))
            if len(set(node_types_of(edge_type))) == 1:
                pairs.append(SelfLoops())
        if not self.exclude_seed_edges:
            return LinkRules(pairs)
        reverses = [(key, True) for key in _reverse_types(topology, edge_type, self.rev_edge_types)]
        return LinkRules(pairs, [(edge_type, False)] * (edge_type in topology.edge_types) + reverses)

    def _sample(self) -> Sample | None:
        if not self._own_sampler("sample_from_edges"):
            return None
        sampling, negatives, rules = self.neighbor_sampler.plan(), self.neg_sampling, self._rules
        inputs = self._checked(lambda: sampling.checked_links(self.input_data, negatives))
        return lambda index, key: sampling.from_links(inputs.at(index), negatives, rules, key)

    def _foreign_sample(self, index: torch.Tensor) -> Any:
        return self.neighbor_sampler.sample_from_edges(self.input_data[index], neg_sampling=self.neg_sampling)

    def _description(self) -> dict[str, Any]:
        negatives = self.neg_sampling and [self.neg_sampling.mode, self.neg_sampling.amount]
        rules = {"exclude_seed_edges": self.exclude_seed_edges, "strict_negatives": self.strict_negatives}
        return {**super()._description(), **rules, "neg_sampling": as_json(negatives)}


def _check_sampler(sampler: Any) -> None:
    if sampler is not None and not isinstance(sampler, BaseSampler):
        raise BadArgumentError(f"neighbor_sampler must be one of PyG's BaseSamplers, but is {describe(sampler)}.")


def _checked_input_id(given: Any, count: int) -> torch.Tensor | None:
    if given is not None and as_id_vector("input_id", given).shape != (count,):
        raise BadArgumentError(f"input_id needs an entry for each of the {count} inputs, but is {describe(given)}.")
    return None if given is None else as_id_vector("input_id", given)


def _with_time(inputs: Any, time: Any) -> Any:
    """PyG's record of inputs, with times that may be a list or dates, which its constructor refuses."""
    inputs.time = time.cpu() if isinstance(time, torch.Tensor) else time
    return inputs


def _node_inputs(topology: Topology, given: Any, time: Any, input_id: torch.Tensor | None) -> Any:
    node_type, nodes = None, given
    if isinstance(given, str):
        node_type, nodes = given, None
    elif isinstance(given, (tuple, list)) and len(given) == 2 and isinstance(given[0], (str, type(None))):
        node_type, nodes = given
    elif hasattr(given, "group_name"):  # a TensorAttr
        node_type, nodes = given.group_name, given.index if given.is_set("index") else None
    counts = topology.node_counts()
    if node_type not in counts:
        raise BadTypeNameError(
            f"input_nodes must be one of the node types {list(counts)}, or (type, nodes), but has type {node_type!r}."
            if topology.typed
            else f"input_nodes names the type {node_type!r}, but the graph has no types. Pass the nodes alone."
        )
    nodes = torch.arange(counts[node_type]) if nodes is None else as_tensor("input_nodes", nodes)
    if nodes.dtype == torch.bool:
        if nodes.shape != (counts[node_type],):
            raise BadArgumentError(
                f"A mask of input_nodes needs an entry for each of the {counts[node_type]} nodes{of_type(node_type)}, "
                f"but is {describe(nodes)}."
            )
        nodes = nodes.nonzero()[:, 0]
        input_id = nodes if input_id is None else input_id
    if nodes.ndim != 1:
        raise BadArgumentError(f"input_nodes must be a vector of IDs or a mask, but is {describe(nodes)}.")
    return _with_time(NodeSamplerInput(_checked_input_id(input_id, len(nodes)), nodes, None, node_type), time)


def _link_inputs(topology: Topology, given: Any) -> tuple[Key, Any]:
    """The links' edge type, and the links if they are given."""
    is_pair = isinstance(given, (tuple, list)) and len(given) == 2
    names_type = isinstance(given, str) or (isinstance(given, (tuple, list)) and all(type(p) is str for p in given))
    if names_type:
        edge_type, links = given, None
    elif is_pair and (given[0] is None or isinstance(given[0], str) or _is_edge_type(given[0])):
        edge_type, links = given
    else:
        edge_type, links = None, given
    if topology.typed != (edge_type is not None):
        raise BadTypeNameError(
            f"edge_label_index must be one of the edge types {topology.edge_types}, or (type, links), but has no type."
            if topology.typed
            else f"edge_label_index names the type {edge_type!r}, but the graph has no types. Pass the links alone."
        )
    return (topology.canonical(edge_type) if topology.typed else None), links


def _is_edge_type(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) > 0 and all(isinstance(part, str) for part in value)


def _reverse_types(topology: Topology, edge_type: Key, given: Any) -> list[Key]:
    """The edge types that hold the reverses of links of ``edge_type``."""
    if edge_type is None:
        return [None]
    fitting: list[Key] = [key for key in topology.edge_types if node_types_of(key) == node_types_of(edge_type)[::-1]]
    if given is not None:
        named = [topology.canonical(key) for key in ([given] if _is_edge_type(given) or type(given) is str else given)]
        if wrong := [key for key in named if key not in fitting]:
            raise BadValueError(f"rev_edge_types has {wrong[0]}, but only {fitting} run against {edge_type}.")
        return named
    names = edge_type[1], f"rev_{edge_type[1]}", edge_type[1].removeprefix("rev_")
    found = [key for key in fitting if key[1] in names]
    if fitting and not found:
        gb_warning(
            f"The reverses of {edge_type} links stay in the batch if one of {fitting} holds them, and a model can read "
            "its answer there. Name it in rev_edge_types, or pass rev_edge_types=[] if there is none."
        )
    return found
