"""The base of subgraph samplers, and the stages from which users assemble their own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from gbpipes.batch.links import is_old
from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.core.errors import BadTypeError, BadValueError, check_flag, describe
from gbpipes.core.keys import BatchContext
from gbpipes.core.types import from_typed, to_typed
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.padding.following import ready_for_layers
from gbpipes.pipes.base import Pipe, Stage, as_pipe
from gbpipes.pipes.state import as_json
from gbpipes.pipes.transform import MiniBatchTransformer
from gbpipes.sampling.compaction import compact_layer
from gbpipes.sampling.seeds import find_seeds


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

    def _apply(self, batch: Any, context: BatchContext) -> MiniBatch:
        if not self._staged:
            batch = self._sample_started(_start(batch))
        fields = {name: value for name, value in vars(batch).items() if name not in ("_seed_nodes", "_seeds_timestamp")}
        warn_of_ignored(self, batch, context, True)
        if fields.get("timestamp") is not None and all(map(_is_forest, batch.sampled_subgraphs or ())):
            fields["_per_seed"] = True
        return type(batch)._of(**fields)

    def _sample_started(self, batch: Any) -> MiniBatch:
        arguments = batch._seed_nodes, batch._seeds_timestamp
        result = call_with_accepted(self.sample_subgraphs, arguments, least=1)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise BadTypeError(
                f"sample_subgraphs must return (input_nodes, subgraphs), but returned {describe(result)}."
            )
        return batch._with(input_nodes=result[0], sampled_subgraphs=result[1])


class SamplePerLayer(Stage):
    """Adds one outer layer, in node IDs, for ``compact_per_layer`` to finish. Functional form: ``sample_per_layer``.

    Args:
        datapipe: The upstream pipe.
        sampler: Called as ``sampler(nodes, fanout, replace, prob_name)``, like ``graph.sample_neighbors``.
        fanout, replace, prob_name: Passed on.
        overlap_fetch, asynchronous: These tuned GraphBolt's internals, and have no effect.
    """

    _options = ("fanout", "replace", "prob_name")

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

    def _describe(self) -> dict[str, Any]:
        graph = getattr(self.sampler, "__self__", None)
        if not isinstance(graph, FusedCSCSamplingGraph):
            return super()._describe()
        return {**super()._describe(), "method": self.sampler.__name__, "graph": as_json(graph)}

    @property
    def _is_users(self) -> bool:
        return True  # the sampler finds its key through the current ticket, and may be anyone's

    def _apply(self, batch: Any, context: BatchContext) -> MiniBatch:
        if "_seed_nodes" not in vars(check_minibatch(batch, "sample_per_layer")):
            batch = _start(batch)
        layer = self.sampler(batch._seed_nodes, self.fanout, self.replace, self.prob_name)
        graph = getattr(self.sampler, "__self__", None)
        if isinstance(graph, FusedCSCSamplingGraph):
            warn_of_ignored(self, batch, context, False)
            if is_old(batch) and not graph._has_edge_ids:
                layer = layer._with(original_edge_ids=None)
        if batch.node_features or batch.edge_features:  # of nodes and layers that are about to change
            batch = batch._with(node_features=None, edge_features=None)
        return batch._with(sampled_subgraphs=[layer, *(batch.sampled_subgraphs or ())])


class CompactPerLayer(Stage):
    """Gives the layer that `SamplePerLayer` added its rows and columns. Functional form: ``compact_per_layer``."""

    _options = ("deduplicate",)

    def __init__(self, datapipe: Iterable[Any], deduplicate: bool) -> None:
        super().__init__(datapipe)
        self.deduplicate = check_flag("deduplicate", deduplicate)

    def _apply(self, batch: Any, context: BatchContext) -> MiniBatch:
        layers = check_minibatch(batch, "compact_per_layer").sampled_subgraphs
        if not layers or layers[0].original_row_node_ids is not None:
            raise BadValueError("compact_per_layer needs a layer in node IDs. Put it after sample_per_layer.")
        seeds = to_typed(batch._seed_nodes)
        rows, edges = compact_layer(layers[0].sampled_csc, batch._seed_nodes, self.deduplicate, is_old(batch))
        columns = {key: seeds.get(key, ids[:0]) for key, ids in rows.items()}
        layer = layers[0]._with(
            sampled_csc=from_typed(edges),
            original_column_node_ids=from_typed(columns),
            original_row_node_ids=from_typed(rows),
        )
        return batch._with(
            sampled_subgraphs=[layer, *layers[1:]], input_nodes=from_typed(rows), _seed_nodes=from_typed(rows)
        )


def _start(batch: Any) -> MiniBatch:
    seeds = find_seeds(check_minibatch(batch, "A subgraph sampler"))
    times = None
    if seeds.times is not None and seeds.owners is not None:
        times = from_typed({key: seeds.times[owners] for key, owners in seeds.owners.items()})
    nodes = from_typed(seeds.nodes)
    return ready_for_layers(batch)._with(
        **seeds.fields, _seed_nodes=nodes, _seeds_timestamp=times, input_nodes=nodes, sampled_subgraphs=[]
    )


def _is_forest(layer: Any) -> bool:
    """Whether every edge of a layer brought a row of its own."""
    rows, columns = (
        sum(map(len, to_typed(ids).values())) for ids in (layer.original_row_node_ids, layer.original_column_node_ids)
    )
    return rows > 0 and rows == columns + sum(len(csc.indices) for csc in to_typed(layer.sampled_csc).values())


def warn_of_ignored(stage: Stage, batch: MiniBatch, context: BatchContext, times_are_handled: bool) -> None:
    """Warn of columns that look as if a sampler would use them, where it does not."""
    fields = vars(batch)
    if not times_are_handled and fields.get("timestamp") is not None:
        stage._warn_once(
            context,
            f"The batch has a timestamp, but {type(stage).__name__} also samples edges from after it. Use a temporal "
            "sampler, such as temporal_sample_neighbor, or if the times are not meant for it, ignore_timestamp=True.",
        )
    if batch.node_pairs is None and (batch.negative_srcs is not None or batch.negative_dsts is not None):
        stage._warn_once(
            context,
            "negative_srcs and negative_dsts go with node_pairs, so beside seeds they get no neighbours. Name the "
            "pairs 'node_pairs', or list the negatives as rows of seeds, with labels.",
        )
    if isinstance(batch.node_pairs, dict):
        for name in ("negative_srcs", "negative_dsts"):
            having = [key for key, ids in to_typed(fields.get(name)).items() if ids is not None]
            if having and batch.node_pairs.keys() - having:
                stage._warn_once(context, f"Only some types have {name}, so none of them is used. Give all types some.")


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
