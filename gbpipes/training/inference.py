"""Exact inference over a whole graph, one layer at a time."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gbpipes.batch.subgraph import SampledSubgraph
from gbpipes.core.errors import (
    BadTypeError,
    BadValueError,
    as_path,
    check_choice,
    check_device,
    check_fits_memory,
    check_flag,
    check_int,
    describe,
)
from gbpipes.core.schema import Schema
from gbpipes.core.types import Tensors, TypeName, ends_of, from_typed, of_type, to_typed
from gbpipes.features.base import Feature
from gbpipes.features.memory import TorchBasedFeature
from gbpipes.features.sharded import ShardedFeature
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.graph.sharded import ShardedGraph, arrays_of
from gbpipes.kernels.cpu import buffers
from gbpipes.sampling.carried import checked_carried
from gbpipes.sampling.layers import SamplingOptions
from gbpipes.sampling.methods import Uniform
from gbpipes.training.adjacency import whole_out_degrees
from gbpipes.training.inference_hop import InferenceHop
from gbpipes.training.inference_work import work_on

Layer = Callable[[SampledSubgraph, Any], Any]
_ROWS_AT_ONCE = 1 << 16


@torch.no_grad()
def layerwise_inference(
    graph: FusedCSCSamplingGraph | ShardedGraph,
    x: Any,
    layers: Iterable[Layer],
    *,
    batch_size: int = 16384,
    max_edges: int = 1 << 18,
    device: torch.device | str | None = None,
    spill_to: str | os.PathLike[str] | None = None,
    progress: bool = True,
    fanouts: Any = None,
    timestamp: Any = None,
    seed: int = 0,
    node_timestamp_attr_name: str | None = None,
    edge_timestamp_attr_name: str | None = None,
    window: Any = None,
    strategy: str = "uniform",
    inclusive: bool = False,
    ages: bool = False,
    edge_attributes: Iterable[str] | None = None,
    replace: bool = False,
    prob_name: str | None = None,
) -> Any:
    """A model's output for every node, equal to that of a forward pass over the whole graph.

    Each layer is applied to all nodes, in batches and with all their in-edges, before the next one starts. So an
    edge is read once a layer, and memory holds one batch and the rows of two layers. Layers that are modules run in
    evaluation mode; for functions, call ``model.eval()`` first. A batch does not have all the edges of its *source*
    nodes, so a layer that needs their degrees must look them up by ID. `gbpipes.nn.GraphConv` does that itself.

    Args:
        graph: The graph. With a `ShardedGraph` every rank makes this call, and computes the rows of its own share.
        x: A row for each node, as a tensor, an array or a `Feature`. On a typed graph, a dict for the types that
            have any.
        layers: Each is called as ``layer(subgraph, x)``, where ``x`` is at the subgraph's rows, and returns a row for
            each of its columns. On a typed graph it returns a dict, and a type that it leaves out has no rows in the
            next layer. Edge features can be read at ``subgraph.original_edge_ids``.
        batch_size, max_edges: The most nodes and edges in a batch. A node with more edges is a batch of its own.
        device: Where the layers run. By default, where the graph is.
        spill_to: A folder. Each layer's rows then go to a mapped, nameless file in it, so they can exceed memory.
        progress: Show a bar for each layer that takes more than a moment.
        fanouts: As for `NeighborSampler`: an entry for each layer, in their order. By default all edges are taken.
        timestamp: The cut-off time, a number or a date. Every node is treated as a seed with this time.
        seed: Fixes the draws, together with ``batch_size`` and ``max_edges``.
        node_timestamp_attr_name, edge_timestamp_attr_name, window, strategy, inclusive: As for
            `TemporalNeighborSampler`. They need ``timestamp``.
        ages, edge_attributes: Set ``subgraph.edge_ages`` and ``subgraph.edge_attributes``, as the samplers do.
        replace, prob_name: As for `NeighborSampler`.

    Returns:
        A CPU tensor with a row for each node, or a dict of them by type. If the graph is sharded and ``x`` has a
        `ShardedFeature`, the rows stay with their ranks, and each tensor is a `ShardedFeature` too.

    >>> import gbpipes as gb
    >>> def add_neighbours(subgraph, x):
    ...     return gb.dense_adjacency(subgraph) @ x
    >>> layerwise_inference(gb.from_edges(([0, 1, 0], [1, 2, 2])), torch.ones(3, 1), [add_neighbours] * 2).tolist()
    [[0.0], [0.0], [1.0]]
    """
    from gbpipes.core.progress import Progress

    csc = arrays_of(graph)
    inputs = _checked_inputs(csc.schema, x)
    listed = list(layers) if isinstance(layers, Iterable) else []
    if not listed or not all(map(callable, listed)):
        raise BadTypeError(f"layers must be a list of one or more callables, but is {describe(layers)}.")
    options = SamplingOptions(
        method=Uniform(
            check_flag("replace", replace), check_choice("strategy", strategy, ("uniform", "last")) == "last"
        ),
        weights=prob_name,
        node_times=node_timestamp_attr_name,
        edge_times=edge_timestamp_attr_name,
        window=window,
        inclusive=check_flag("inclusive", inclusive),
        carried=checked_carried(csc, None, edge_attributes, ages),
    )
    hop = InferenceHop(csc, options, len(listed), fanouts, timestamp, check_int("seed", seed))
    limits = check_int("batch_size", batch_size, 1), check_int("max_edges", max_edges, 1)
    progress = check_flag("progress", progress)
    if spill_to is not None and not isinstance(spill_to, (str, os.PathLike)):
        raise BadTypeError(f"spill_to must be the name of a folder, but is {describe(spill_to)}.")
    spill_to = None if spill_to is None else as_path("spill_to", spill_to)
    if spill_to is not None and not spill_to.is_dir():
        raise NotADirectoryError(f"spill_to must be a folder that exists, but is {os.fspath(spill_to)!r}.")
    device = csc.indices.device if device is None else check_device(device)
    stays_sharded = not csc.is_whole and any(isinstance(feature, ShardedFeature) for feature in inputs.values())
    with work_on(csc, *limits) as work:
        for number, layer in enumerate(listed):
            outputs = _Outputs(csc.schema, work.rows(), f"layers[{number}]", spill_to)
            title, count = f"Layer {number + 1} of {len(listed)}", sum(map(len, outputs.rows.values()))
            degrees = work.degrees(functools.partial(hop.out_degrees, number))
            with Progress(title, count, " nodes", progress) as bar, _evaluating(layer):
                for node_type, span in work.spans:
                    subgraph = hop.subgraph(number, node_type, span)
                    outputs.put(node_type, span, _apply(layer, subgraph, inputs, device, degrees))
                    work.end_batch()
                    bar.add(len(span))
                for node_type, span in work.idle:
                    _apply(lambda *_: None, hop.subgraph(number, node_type, span), inputs, "cpu", degrees)
                    work.end_batch()
            inputs = work.features(outputs.tables, outputs.name)
    if not (csc.is_whole or stays_sharded):
        outputs = _gathered(csc.schema, inputs, outputs.name, spill_to)
    buffers.release_idle()
    return from_typed(inputs if stays_sharded else outputs.tables)


def _gathered(schema: Schema, features: dict[TypeName, Feature], name: str, folder: Any) -> _Outputs:
    """All rows of sharded features, which are read a part at a time."""
    outputs = _Outputs(schema, {key: range(feature.count()) for key, feature in features.items()}, name, folder)
    for key, rows in outputs.rows.items():
        for start in range(0, max(len(rows), 1), _ROWS_AT_ONCE):
            span = rows[start : start + _ROWS_AT_ONCE]
            outputs.put(key, span, from_typed({key: features[key].read(torch.arange(span.start, span.stop))}))
    return outputs


def _checked_inputs(schema: Schema, x: Any) -> dict[TypeName, Feature]:
    nodes, inputs = schema.nodes, {}
    for name, table in (x if isinstance(x, Mapping) else {None: x}).items():
        if name not in nodes:
            wanted = f"a dict by node type, from {list(nodes)}" if schema.typed else "one table"
            raise BadValueError(f"x must be {wanted}, but has rows{of_type(name) or ' without a type'}.")
        inputs[name] = table if isinstance(table, Feature) else TorchBasedFeature(table)
        with contextlib.suppress(NotImplementedError):  # a user's feature needs only read()
            if inputs[name].count() != nodes[name].size:
                raise BadValueError(
                    f"x has {inputs[name].count()} rows{of_type(name)}, but there are {nodes[name].size} such nodes."
                )
    return inputs


def _apply(
    layer: Layer,
    subgraph: SampledSubgraph,
    inputs: dict[TypeName, Feature],
    device: Any,
    degrees: Callable[[], Tensors],
) -> Any:
    rows = to_typed(subgraph.original_row_node_ids)
    x = {name: feature.read(rows[name]).to(device) for name, feature in inputs.items()}
    subgraph = subgraph.to(device)

    def degrees_at(indices: torch.Tensor) -> torch.Tensor | None:
        name = [name for name, csc in to_typed(subgraph.sampled_csc).items() if csc.indices is indices]
        return degrees()[name[0]][rows[ends_of(name[0])[0]]].to(device)[indices] if name and len(indices) else None

    token = whole_out_degrees.set(degrees_at)
    try:
        return layer(subgraph, from_typed(x))
    finally:
        whole_out_degrees.reset(token)


@contextlib.contextmanager
def _evaluating(layer: Any) -> Iterator[None]:
    module = layer if isinstance(layer, torch.nn.Module) else getattr(layer, "__self__", None)
    modes = {part: part.training for part in module.modules()} if isinstance(module, torch.nn.Module) else {}
    try:
        if modes:
            module.eval()  # type: ignore[union-attr]
        yield
    finally:
        for part, training in modes.items():
            part.training = training


class _Outputs:
    """What one layer gives for these ``rows`` of each type."""

    def __init__(self, schema: Schema, rows: dict[TypeName, range], name: str, folder: Any) -> None:
        self._schema, self.rows, self.name, self._folder = schema, rows, name, folder
        self.tables: Tensors = {}

    def put(self, node_type: TypeName, span: range, result: Any) -> None:
        if not isinstance(result, dict if self._schema.typed else torch.Tensor):
            wanted = "a dict by node type" if self._schema.typed else "a tensor"
            raise BadTypeError(f"{self.name} must return {wanted}, but returned {describe(result)}.")
        rows, table = to_typed(result).get(node_type), self.tables.get(node_type)
        if rows is None and table is None:
            return
        if not isinstance(rows, torch.Tensor) or rows.shape[:1] != (len(span),):
            raise BadValueError(
                f"{self.name} must return a row for each of its {len(span)} columns{of_type(node_type)}, but returned "
                f"{describe(rows)}. The columns are the first rows of x."
            )
        first = self.rows[node_type].start
        if span.start == first:
            shape = (len(self.rows[node_type]), *rows.shape[1:])
            table = self.tables[node_type] = self._allocate(shape, rows.dtype)
        if table is None or (table.shape[1:], table.dtype) != (rows.shape[1:], rows.dtype):
            raise BadValueError(
                f"{self.name} must return rows of one shape and dtype{of_type(node_type)} in every batch, but "
                f"returned {describe(rows)} for {describe(table)}."
            )
        table[span.start - first : span.stop - first] = rows

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self._folder is None or not size:
            check_fits_memory(size, f"The output of {self.name}", "Pass a folder as spill_to.")
            return buffers.allocate(lambda: torch.empty(shape, dtype=dtype, device="cpu"))
        with tempfile.TemporaryFile(dir=self._folder) as file:
            if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process at some later write
                os.posix_fallocate(file.fileno(), 0, size)
            return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=size)).view(dtype).view(shape)
