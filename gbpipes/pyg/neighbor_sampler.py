"""PyG's neighbour sampler, on the hop loop of the pipes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, NumNeighbors, SamplerOutput
from torch_geometric.sampler.base import SubgraphType

from gbpipes.core.errors import UnknownNameError, check_choice, check_flag, check_int, describe
from gbpipes.core.keys import fresh_key
from gbpipes.core.sample import NO_SEEDS, Dialect, Layer, Sample
from gbpipes.core.types import Tensors, as_id_vector, of_type
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu.buffers import release_with
from gbpipes.kernels.cpu.edge_list import list_edges
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.rules import DrawOptions
from gbpipes.kernels.vectors import converted
from gbpipes.pyg.graph_input import BadArgumentError, Key, SamplingGraph, Topology, cpu_times, node_types_of, read_graph
from gbpipes.pyg.link_seeds import LinkRules, Negatives, banned_links, checked_negatives, link_seeds
from gbpipes.sampling.layers import SamplingOptions, sample_in_one_call, sample_layers
from gbpipes.sampling.relations import ByRelation
from gbpipes.sampling.seeds import SeedNodes
from gbpipes.sampling.times import Times

_NO_ITEMS = Sample(NO_SEEDS, {}, Dialect())
_OWNERS = ("owners",)
_NO_RULES = LinkRules()
_SUBGRAPH_TYPES = "directional", "bidirectional", "induced"


class NeighborSampler(BaseSampler):
    """PyG's ``NeighborSampler``: a ``BaseSampler`` for ``NodeLoader``, ``LinkLoader`` and the Lightning data modules.

    Each call draws one key from `gbpipes.seed`, or else from torch's global generator. The ``edge`` of a result holds
    the edges' own IDs, so ``edge_permutation`` is ``None``.

    Args:
        data, num_neighbors, subgraph_type, replace, disjoint, directed: As for `NeighborLoader`.
        temporal_strategy, time_attr, weight_attr, is_sorted: Likewise.
        share_memory: Has no effect. Workers that are forked share the graph as it is.
        sample_direction: ``"backward"`` follows the edges that leave a node, and not those that reach it.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        subgraph_type: Any = "directional",
        replace: bool = False,
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        share_memory: bool = False,
        directed: bool = True,
        sample_direction: str = "forward",
    ) -> None:
        kind = check_choice("subgraph_type", getattr(subgraph_type, "value", subgraph_type), _SUBGRAPH_TYPES)
        self.subgraph_type = SubgraphType(kind if check_flag("directed", directed) else "induced")
        self.replace, self.disjoint = check_flag("replace", replace), disjoint
        self.temporal_strategy, self.time_attr, self.weight_attr = temporal_strategy, time_attr, weight_attr
        self.sample_direction = check_choice("sample_direction", sample_direction, ("forward", "backward"))
        self.num_neighbors = num_neighbors
        topology, backward = Topology(data), sample_direction == "backward"
        self.is_hetero = topology.typed
        self.edge_types = topology.edge_types if topology.typed else None
        self._fanouts()  # before the long work
        self.graph = read_graph(topology, time_attr, weight_attr, check_flag("is_sorted", is_sorted), backward)
        self.node_types = list(self.graph.num_nodes) if topology.typed else None
        self.num_nodes = self.graph.num_nodes if topology.typed else self.graph.num_nodes[None]
        self._negatives = Negatives(self.graph)
        release_with(self)

    @property
    def num_neighbors(self) -> Any:
        """A ``NumNeighbors``. Assign a list or a dict to change it."""
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, values: Any) -> None:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, (NumNeighbors, list, tuple, Mapping)):
            raise BadArgumentError(
                f"num_neighbors must be a list with a number for each hop, or a dict of such lists by edge type, but "
                f"is {describe(values)}."
            )
        if isinstance(values, Mapping) and not all(isinstance(own, (list, tuple)) for own in values.values()):
            raise BadArgumentError(f"num_neighbors needs a list for each edge type, but is {dict(values)}.")
        if not isinstance(values, NumNeighbors):
            values = NumNeighbors(dict(values) if isinstance(values, Mapping) else list(values))
        self._num_neighbors = values

    @property
    def is_temporal(self) -> bool:
        """Whether there is a ``time_attr``."""
        return self.time_attr is not None

    @property
    def disjoint(self) -> bool:
        """Whether each seed gets a subgraph of its own, as it always does with times."""
        return self._disjoint or self.is_temporal

    @disjoint.setter
    def disjoint(self, disjoint: bool) -> None:
        self._disjoint = check_flag("disjoint", disjoint)

    def sample_from_nodes(self, inputs: Any, **kwargs: Any) -> Any:
        """The ``SamplerOutput`` or ``HeteroSamplerOutput`` for a ``NodeSamplerInput``."""
        sampling = self.plan(**kwargs)
        return sampling.from_nodes(sampling.checked_nodes(inputs), fresh_key()).output()

    def sample_from_edges(self, inputs: Any, neg_sampling: Any = None) -> Any:
        """The ``SamplerOutput`` or ``HeteroSamplerOutput`` for an ``EdgeSamplerInput``."""
        sampling, options = self.plan(), checked_negatives(neg_sampling)
        return sampling.from_links(sampling.checked_links(inputs, options), options, _NO_RULES, fresh_key()).output()

    def plan(self) -> Sampling:
        """The options as they are now, checked and frozen, with functions that take their random key."""
        fanouts, graph = self._fanouts(), self.graph
        options = SamplingOptions(fanouts[::-1], disjoint=self.disjoint, new_nodes_only=True)
        method = ByRelation(graph.relations, self.replace, self.temporal_strategy == "last")
        is_plain = not (self.is_hetero or self.replace or self.is_temporal or self.weight_attr is not None)
        kind, backward = SubgraphType(self.subgraph_type).value, self.sample_direction == "backward"
        return Sampling(graph, options, method, is_plain, kind, backward, self._negatives)

    def _fanouts(self) -> tuple[tuple[int, ...], ...]:
        """For each hop from the seeds outward, the fanout of each edge type."""
        if not isinstance(self.temporal_strategy, str) or self.temporal_strategy not in ("uniform", "last"):
            raise BadArgumentError(
                f"temporal_strategy must be 'uniform' or 'last', but is {describe(self.temporal_strategy)}."
            )
        wanted = self.num_neighbors
        if not self.is_hetero and isinstance(wanted.values, Mapping):
            raise BadArgumentError("num_neighbors is a dict by edge type, but the graph has no types. Pass a list.")
        if not self.is_hetero:
            rows = [wanted.values]
        elif self.edge_types:
            values = wanted.get_values(self.edge_types)
            rows = [values[key] for key in self.edge_types]
        else:
            return ((),) * wanted.num_hops
        return tuple(tuple(check_int("num_neighbors", fanout, -1) for fanout in hop) for hop in zip(*rows))


class Inputs(NamedTuple):
    """Checked seed nodes or links of one type."""

    key: Key
    ends: tuple[Array, ...]
    """The int64 nodes, or sources and destinations."""
    input_id: torch.Tensor | None
    time: torch.Tensor | None
    """As they were given, but for dates, which are numbers in the graph's unit."""
    before: Array | None
    """For each, the time that a neighbour must be earlier than."""
    label: torch.Tensor | None = None

    def at(self, index: torch.Tensor) -> Inputs:
        """The rows at the int64 ``index``."""
        rows = index.numpy()
        input_id = index if self.input_id is None else cpu.take_rows(self.input_id, index)
        time = None if self.time is None else cpu.take_rows(self.time, index)
        label = None if self.label is None else cpu.take_rows(self.label, index)
        before = None if self.before is None else self.before.take(rows)
        return Inputs(self.key, tuple([ids.take(rows) for ids in self.ends]), input_id, time, before, label)


class Subgraph(NamedTuple):
    """A sampler's result. Each dict is by PyG's node or edge type, which is ``None`` in a graph without types."""

    node: dict[Key, torch.Tensor]
    edge_index: dict[Key, torch.Tensor]
    edge: dict[Key, torch.Tensor | None]
    batch: dict[Key, torch.Tensor] | None
    num_sampled_nodes: dict[Key, list[int]] | None
    num_sampled_edges: dict[Key, list[int]] | None
    metadata: Any
    orig_edge_index: dict[Key, torch.Tensor] | None = None

    def output(self) -> Any:
        """As a ``SamplerOutput`` or ``HeteroSamplerOutput``."""
        row, col = ({key: ends[end] for key, ends in self.edge_index.items()} for end in (0, 1))
        fields = self.node, row, col, self.edge, self.batch, self.num_sampled_nodes, self.num_sampled_edges
        if None in self.node:
            return SamplerOutput(*(None if own is None else own[None] for own in fields), metadata=self.metadata)
        return HeteroSamplerOutput(*fields, metadata=self.metadata)

    @classmethod
    def of(cls, output: Any) -> Subgraph:
        """The inverse of `output`."""
        if not isinstance(output, (SamplerOutput, HeteroSamplerOutput)):
            raise BadArgumentError(f"Expected a SamplerOutput or a HeteroSamplerOutput, but got {describe(output)}.")

        def field(name: str) -> Any:
            value = getattr(output, name, None)
            return value if value is None or isinstance(output, HeteroSamplerOutput) else {None: value}

        def stacked(rows: Any, columns: Any) -> Any:
            return rows and {key: torch.stack([rows[key], columns[key]]) for key in rows}

        ends = stacked(field("row"), field("col"))
        edge = {key: (field("edge") or {}).get(key) for key in ends}
        counts = field("num_sampled_nodes"), field("num_sampled_edges")
        return cls(
            field("node"), ends, edge, field("batch"), *counts, output.metadata, stacked(*map(field, _ORIGINAL_ENDS))
        )


_ORIGINAL_ENDS = "orig_row", "orig_col"


@dataclasses.dataclass(frozen=True)
class Sampling:
    """A `NeighborSampler`'s options, frozen. Its results are functions of their arguments."""

    graph: SamplingGraph
    options: SamplingOptions
    method: ByRelation
    is_plain: bool
    """Whether the graph's `Csc` and the default `Method` will do, which lets a small batch take one kernel call."""
    subgraph_type: str
    backward: bool
    negatives: Negatives

    def checked_nodes(self, inputs: Any) -> Inputs:
        """A ``NodeSamplerInput`` as `Inputs`."""
        _check_inputs(inputs, "NodeSamplerInput", "node")
        key, times = inputs.input_type, self.graph.node_times
        nodes = self._ids("input_nodes", key, inputs.node)
        if inputs.time is None and self.graph.clock is not None:
            if key not in times:
                raise BadArgumentError(
                    f"The seed time needs to be specified, since the nodes{of_type(key)} have none. Pass input_time."
                )
            own = times[key]._replace(values=cpu.take_rows(times[key].values, torch.from_numpy(nodes)))
            return Inputs(key, (nodes,), inputs.input_id, None, self._limits(own))
        return Inputs(key, (nodes,), inputs.input_id, *self._times("input_time", inputs.time, len(nodes)))

    def checked_links(self, inputs: Any, negatives: Any) -> Inputs:
        """An ``EdgeSamplerInput`` as `Inputs`, for a ``NegativeSampling`` or ``None``."""
        _check_inputs(inputs, "EdgeSamplerInput", "row")
        key, label = inputs.input_type, inputs.label
        ends = tuple(self._ids("edge_label_index", *end) for end in zip(node_types_of(key), (inputs.row, inputs.col)))
        if label is not None and (label.ndim == 0 or len(label) != len(ends[0])):
            raise BadArgumentError(
                f"edge_label needs a row for each of {len(ends[0])} links, but is {describe(label)}."
            )
        if label is not None and negatives is not None and negatives.is_triplet():
            raise BadArgumentError(
                "'edge_label' needs to be undefined for 'triplet'-based negative sampling. Leave it out, and use the "
                "batch's src_index, dst_pos_index and dst_neg_index."
            )
        if inputs.time is None and self.graph.clock is not None:
            raise BadArgumentError("'edge_label_time' is not set while 'time_attr' is set. Pass both, or neither.")
        if negatives is not None:
            self.negatives.pools(key, negatives)
        return Inputs(key, ends, inputs.input_id, *self._times("edge_label_time", inputs.time, len(ends[0])), label)

    def from_nodes(self, inputs: Inputs, key: int) -> Subgraph:
        """Sample around nodes."""
        method = None if self.is_plain else self._method(inputs.before)
        return self._sample({inputs.key: inputs.ends[0]}, method, key, (inputs.input_id, inputs.time))

    def from_nodes_together(self, batches: Sequence[Inputs], keys: Sequence[int]) -> Iterable[Subgraph]:
        """`from_nodes` for several batches of a plain graph, in one kernel call, or else each as it is taken."""
        seeds, draws = [{own.key: own.ends[0]} for own in batches], [DrawOptions(0, False, key, 0) for key in keys]
        starts = [*map(self._seed_nodes, seeds)]
        samples = sample_in_one_call([_NO_ITEMS] * len(keys), starts, self.graph.csc, self.options, draws)
        if not samples:
            return map(self.from_nodes, batches, keys)
        return (
            self._subgraph(nodes, sample, self.options, draw, (own.input_id, own.time))
            for nodes, sample, draw, own in zip(seeds, samples, draws, batches)
        )

    def from_links(self, inputs: Inputs, negatives: Any, rules: LinkRules, key: int) -> Subgraph:
        """Draw negatives for links, and sample around all their ends."""
        edge_type, pairs, input_id, time, before, label = inputs
        drawn = {} if negatives is None else self.negatives.draw(edge_type, negatives, pairs, before, rules, key)
        seeds = link_seeds(edge_type, pairs, drawn, label, self.options.disjoint)
        fields = seeds.fields
        if not len(pairs[0]) and len(fields) == 3 and negatives.amount != 1:
            fields = *fields[:2], fields[2].view(0, int(negatives.amount))
        method = self._method(None if before is None else before[seeds.groups])
        if rules.excluded_types:
            banned = banned_links(seeds, rules.excluded_types, self.options.disjoint)
            banned = {self.graph.edge_names[name]: rows for name, rows in banned.items()}
            method = dataclasses.replace(method, banned=banned, groups=torch.from_numpy(seeds.groups))
        time = None if time is None else cpu.take_rows(time, torch.from_numpy(seeds.links))
        own = None if self.is_plain and not rules.excluded_types else method
        subgraph = self._sample(seeds.nodes, own, key, (input_id, *fields, time))
        for owners in (subgraph.batch or {}).values():
            np.remainder(owners.numpy(), max(len(pairs[0]), 1), out=owners.numpy())
        return subgraph

    def _ids(self, name: str, key: Key, ids: Any) -> Array:
        if key not in self.graph.num_nodes:
            types = list(self.graph.num_nodes)
            raise BadTypeNameError(
                f"{name} names the node type {key!r}, but the graph has no types. Pass a tensor alone."
                if None in types
                else f"{name} must name a type, with nodes among {types}, but has {key!r}. Pass (type, tensor)."
            )
        checked = converted(as_id_vector(name, ids).cpu(), torch.int64)
        cpu.check_ids(checked, self.graph.num_nodes[key], f"In {name}, node{of_type(key)}")
        return checked.numpy()

    def _times(self, name: str, given: Any, count: int) -> tuple[torch.Tensor | None, Array | None]:
        if given is None:
            return None, None
        if self.graph.clock is None:
            raise BadArgumentError(f"'{name}' is set while 'time_attr' is not set. Pass both, or neither.")
        times = cpu_times(name, given)
        if len(times.values) != count:
            raise BadArgumentError(f"{name} needs a time for each of {count} inputs, but has {len(times.values)}.")
        kept = given.cpu().reshape(-1) if isinstance(given, torch.Tensor) else self.graph.clock.numbers(times, True)
        return kept, self._limits(times)

    def _limits(self, times: Times) -> Array:
        assert self.graph.clock is not None
        return self.graph.clock.limits(times, inclusive=True).before.numpy()

    def _method(self, before: Array | None) -> ByRelation:
        return self.method if before is None else dataclasses.replace(self.method, before=torch.from_numpy(before))

    def _sample(self, seeds: Mapping[Key, Array], method: ByRelation | None, key: int, metadata: Any) -> Subgraph:
        """Run the hop loop from int64 ``seeds``."""
        options = self.options if method is None else dataclasses.replace(self.options, method=method)
        draw = DrawOptions(0, False, key, 0)
        sample = sample_layers(_NO_ITEMS, self._seed_nodes(seeds), self.graph.csc, options, draw)
        return self._subgraph(seeds, sample, options, draw, metadata)

    def _seed_nodes(self, seeds: Mapping[Key, Array]) -> SeedNodes:
        """``seeds`` for the hop loop. If disjoint, they are numbered in the order given."""
        graph = self.graph
        dtype = np.int32 if graph.csc.indices.dtype == torch.int32 else np.int64
        nodes: Tensors = {}
        owners: Tensors = {}
        for node_type, ids in seeds.items():
            if self.options.disjoint:
                first = sum(map(len, owners.values()))
                owners[graph.node_names[node_type]] = torch.from_numpy(np.arange(first, first + len(ids)))
            nodes[graph.node_names[node_type]] = torch.from_numpy(ids.astype(dtype))
        return SeedNodes(nodes, NO_SEEDS, owners or None)

    def _subgraph(
        self, seeds: Mapping[Key, Array], sample: Sample, options: SamplingOptions, draw: DrawOptions, metadata: Any
    ) -> Subgraph:
        """What the hop loop sampled with these ``options``, in PyG's layout."""
        graph = self.graph
        layers, rows = (sample.layers or ())[::-1], sample.input_nodes or {}
        batch = sample.attributes[_OWNERS].values if options.disjoint else None

        names = graph.node_names
        node_counts: Any = {}
        for node_type, name in names.items():
            seen = [len(seeds.get(node_type, ())), *[(layer.rows or {})[name].shape[0] for layer in layers]]
            node_counts[node_type] = [seen[0], *[now - then for then, now in itertools.pairwise(seen)]]
        if self.subgraph_type == "induced":
            everything = dataclasses.replace(options, fanouts=((-1,) * len(graph.relations),))
            layers = (
                sample_layers(_NO_ITEMS, SeedNodes(rows, NO_SEEDS, batch), graph.csc, everything, draw).layers or ()
            )
        subgraph = Subgraph(
            {node_type: converted(rows[name], torch.int64) for node_type, name in names.items()},
            *self._edges(layers, rows),
            batch and {node_type: batch[name] for node_type, name in names.items()},
            node_counts,
            {k: [layer.edges[name].indices.shape[0] for layer in layers] for k, name in graph.edge_names.items()},
            metadata,
        )
        if self.subgraph_type == "bidirectional":
            return Subgraph.of(subgraph.output().to_bidirectional())
        if self.subgraph_type == "induced":
            return subgraph._replace(num_sampled_nodes=None, num_sampled_edges=None)
        return subgraph

    def _edges(self, layers: tuple[Layer, ...], rows: Tensors) -> tuple[dict[Key, Any], dict[Key, Any]]:
        """The edge index and edge IDs of each type, from the layers in hop order."""
        graph, edge_index, edge_ids = self.graph, {}, {}
        for key, name in graph.edge_names.items():
            hops = [(*layer.edges[name], (layer.edge_ids or {})[name]) for layer in layers]
            ends, ids = list_edges(hops, graph.relations[name].edge_ids)
            if self.subgraph_type == "induced":
                inside = np.flatnonzero(ends[0] < rows[graph.csc.schema.edges[name].source].shape[0])
                ends, ids = ends.take(inside, 1), ids[inside]
            edge_index[key] = torch.from_numpy(ends[::-1].copy() if self.backward else ends)
            edge_ids[key] = torch.from_numpy(ids)
        return edge_index, edge_ids


def _check_inputs(inputs: Any, kind: str, field: str) -> None:
    if not (hasattr(inputs, "input_type") and hasattr(inputs, field)):
        raise BadArgumentError(f"inputs must be a torch_geometric.sampler.{kind}, but is {describe(inputs)}.")


class BadTypeNameError(UnknownNameError, TypeError):
    """Seeds name no node type of the graph. PyG raises ``AssertionError`` or ``TypeError``."""
