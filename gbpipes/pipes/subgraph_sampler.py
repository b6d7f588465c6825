"""The base of subgraph samplers, and the stages from which users assemble their own.

These hand users' code the batch as GraphBolt does, with the frontier in ``_seed_nodes`` and ``_seeds_timestamp``.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from gbpipes.batch.compaction import compact_layer
from gbpipes.batch.convert import dialect_of, to_csc_formats, to_layer, to_minibatch, to_sample
from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.core.errors import BadTypeError, BadValueError, check_flag, describe
from gbpipes.core.keys import BatchContext
from gbpipes.core.record import replace, unchecked
from gbpipes.core.sample import Layer
from gbpipes.core.types import from_typed, to_typed
from gbpipes.engine.step import RunOptions, Step
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of
from gbpipes.pipes.base import Pipe, Stage, as_pipe
from gbpipes.pipes.state import as_json
from gbpipes.pipes.transform import MiniBatchTransformer
from gbpipes.sampling.layers import with_layers
from gbpipes.sampling.seeds import ignored_negatives, seed_nodes
from gbpipes.steps.base import Call
from gbpipes.steps.sampling import ignored_times

_NODES, _TIMES = "_seed_nodes", "_seeds_timestamp"


class SubgraphSampler(MiniBatchTransformer):
    """The base of stages that fill ``sampled_subgraphs`` and ``input_nodes``. Functional form: ``sample_subgraph``.

    It lists the seed nodes and fills the ``compacted_`` fields of links. A subclass overrides either
    `sample_subgraphs`, or `sampling_stages`, which receives the constructor's other arguments.
    """

    def __init__(self, datapipe: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        self._staged = overrides(self, "sampling_stages")
        if self._staged:
            datapipe = self.sampling_stages(MiniBatchTransformer(datapipe, _start), *args, **kwargs)
        elif args or kwargs:
            raise BadTypeError(f"{type(self).__name__} got arguments for sampling_stages, but does not override it.")
        super().__init__(datapipe)

    def sample_subgraphs(self, seeds: Any, seeds_timestamp: Any = None, seeds_pre_time_window: Any = None) -> Any:
        """Return ``(input_nodes, subgraphs)`` for the seed nodes, a tensor or a dict by type.

        An override need not take the last two arguments.
        """
        raise NotImplementedError(f"{type(self).__name__} must override sample_subgraphs or sampling_stages.")

    def sampling_stages(self, datapipe: Pipe, *args: Any, **kwargs: Any) -> Pipe:
        """Return ``datapipe`` with the stages that sample, such as ``sample_per_layer`` and ``compact_per_layer``.

        They find the nodes to sample from in the batch's ``_seed_nodes`` and ``_seeds_timestamp``.
        """
        return as_pipe(datapipe).transform(self._sample_started)

    @property
    def _runs_user_code(self) -> bool:
        return self._staged or overrides(self, "sample_subgraphs")

    def _step(self, options: RunOptions) -> Step:
        return Call(type(self).__name__, self._apply)

    def _apply(self, batch: Any, context: BatchContext) -> MiniBatch:
        if not self._staged:
            batch = self._sample_started(_start(batch))
        fields = {name: value for name, value in vars(batch).items() if name not in (_NODES, _TIMES)}
        if batch.negative_srcs is not None or batch.negative_dsts is not None:  # noqa: SIM102
            if said := ignored_negatives(to_sample(batch)):
                self._warnings.once(context, said)
        if fields.get("timestamp") is not None and all(
            _is_forest(to_layer(own)) for own in batch.sampled_subgraphs or ()
        ):
            fields["_per_seed"] = True
        return unchecked(type(batch), **fields)

    def _sample_started(self, batch: Any) -> MiniBatch:
        result = call_with_accepted(self.sample_subgraphs, (getattr(batch, _NODES), getattr(batch, _TIMES)), least=1)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise BadTypeError(
                f"sample_subgraphs must return (input_nodes, subgraphs), but returned {describe(result)}."
            )
        return replace(batch, input_nodes=result[0], sampled_subgraphs=result[1])


class SamplePerLayer(Stage):
    """Adds one outer layer, in graph IDs, for ``compact_per_layer`` to finish. Functional form: ``sample_per_layer``.

    Args:
        datapipe: The upstream pipe.
        sampler: Called as ``sampler(nodes, fanout, replace, prob_name)``, like ``graph.sample_neighbors``.
        fanout, replace, prob_name: Passed on.
        overlap_fetch, asynchronous: These tuned GraphBolt's internals, and have no effect.
    """

    _options: ClassVar[tuple[str, ...]] = ("fanout", "replace", "prob_name")
    _runs_user_code = True  # the sampler finds its key through the current context, and may be anyone's

    def __init__(
        self,
        datapipe: Iterable[Any],
        sampler: Callable[..., Any],
        fanout: Any,
        replace: bool = False,
        prob_name: str | None = None,
        overlap_fetch: bool = False,
        asynchronous: bool = False,
    ) -> None:
        if not callable(sampler):
            raise BadTypeError(f"sampler must be callable, like graph.sample_neighbors, but is {describe(sampler)}.")
        super().__init__(datapipe)
        self.sampler, self.fanout, self.prob_name = sampler, fanout, prob_name
        self.replace = check_flag("replace", replace)

    @property
    def _graph(self) -> FusedCSCSamplingGraph | None:
        """The graph whose method ``sampler`` is, if it is one."""
        graph = getattr(self.sampler, "__self__", None)
        return graph if isinstance(graph, FusedCSCSamplingGraph) else None

    def _describe(self) -> dict[str, Any]:
        method = {} if self._graph is None else {"method": self.sampler.__name__, "graph": as_json(self._graph)}
        return {**super()._describe(), **method}

    def _step(self, options: RunOptions) -> Step:
        return Call(type(self).__name__, self._apply)

    def _apply(self, batch: Any, context: BatchContext) -> MiniBatch:
        if _NODES not in vars(check_minibatch(batch, "sample_per_layer")):
            batch = _start(batch)
        layer, graph = self.sampler(getattr(batch, _NODES), self.fanout, self.replace, self.prob_name), self._graph
        if graph is not None and vars(batch).get("timestamp") is not None:
            self._warnings.once(context, ignored_times(type(self).__name__))
        if graph is not None and not (dialect_of(batch).positions_as_ids or csc_of(graph).has_edge_ids):
            layer = replace(layer, original_edge_ids=None)
        if batch.node_features or batch.edge_features:  # of nodes and layers that are about to change
            batch = replace(batch, node_features=None, edge_features=None)
        return replace(batch, sampled_subgraphs=[layer, *(batch.sampled_subgraphs or ())])


class CompactPerLayer(Stage):
    """Gives the layer that `SamplePerLayer` added its rows and columns. Functional form: ``compact_per_layer``."""

    _options = ("deduplicate",)

    def __init__(self, datapipe: Iterable[Any], deduplicate: bool) -> None:
        super().__init__(datapipe)
        self.deduplicate = check_flag("deduplicate", deduplicate)

    def _step(self, options: RunOptions) -> Step:
        return Call(type(self).__name__, self._apply, runs_user_code=False)

    def _apply(self, batch: Any, context: BatchContext) -> MiniBatch:
        layers = check_minibatch(batch, "compact_per_layer").sampled_subgraphs
        if not layers or layers[0].original_row_node_ids is not None:
            raise BadValueError("compact_per_layer needs a layer in node IDs. Put it after sample_per_layer.")
        frontier = getattr(batch, _NODES)
        rows, edges = compact_layer(layers[0].sampled_csc, frontier, self.deduplicate, dialect_of(batch).last_copy)
        columns, nodes = {key: to_typed(frontier).get(key, ids[:0]) for key, ids in rows.items()}, from_typed(rows)
        layer = replace(
            layers[0],
            sampled_csc=to_csc_formats(edges),
            original_column_node_ids=from_typed(columns),
            original_row_node_ids=nodes,
        )
        return replace(batch, sampled_subgraphs=[layer, *layers[1:]], input_nodes=nodes, **{_NODES: nodes})


def _start(batch: Any) -> MiniBatch:
    """``batch`` with no layers yet, and its seed nodes as the frontier."""
    sample = to_sample(check_minibatch(batch, "A subgraph sampler"))
    seeds, times = seed_nodes(sample), None
    if seeds.times is not None and seeds.owners is not None:
        values, unit = seeds.times
        by_node = {key: values[owners.to(values.device)] for key, owners in seeds.owners.items()}
        dates = None if unit is None else {key: own.numpy().view(f"datetime64[{unit}]") for key, own in by_node.items()}
        times = from_typed(dates or by_node)
    batch = to_minibatch(with_layers(sample, seeds, (), seeds.nodes, False, {}))
    return replace(batch, sampled_subgraphs=[], **{_NODES: batch.input_nodes, _TIMES: times})


def _is_forest(layer: Layer) -> bool:
    """Whether every edge of a layer brought a row of its own."""
    rows, columns = (sum(map(len, (ids or {}).values())) for ids in (layer.rows, layer.columns))
    return rows > 0 and rows == columns + sum(len(edges.indices) for edges in layer.edges.values())


def overrides(stage: object, method: str) -> bool:
    """Whether a user's subclass has replaced one of the library's methods."""
    return not getattr(type(stage), method).__module__.startswith("gbpipes.")


def call_with_accepted(method: Callable[..., Any], arguments: tuple[Any, ...], least: int) -> Any:
    """Call an override with as many of ``arguments`` as it takes, since GraphBolt's versions differ."""
    signature = inspect.signature(method)
    for count in range(len(arguments), least, -1):
        try:
            signature.bind(*arguments[:count])
        except TypeError:
            continue
        return method(*arguments[:count])
    return method(*arguments[:least])
