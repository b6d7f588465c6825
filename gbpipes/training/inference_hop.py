"""The in-edges that layer-wise inference gives a run of nodes: all of them, or what a sampler would take."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gbpipes.batch.convert import to_minibatch
from gbpipes.batch.subgraph import SampledSubgraph
from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.keys import BatchContext, derive_key
from gbpipes.core.sample import NO_SEEDS, Dialect, Sample
from gbpipes.core.types import Tensors, TypeName, ends_of, to_typed
from gbpipes.sampling.hop import attribute_filters, parse_fanouts
from gbpipes.sampling.layers import SamplingOptions, sample_layers
from gbpipes.sampling.methods import Uniform
from gbpipes.sampling.seeds import SeedNodes
from gbpipes.sampling.share import AllShares, Share
from gbpipes.sampling.times import checked_times, clock_of, warn_of_empty_times


class InferenceHop:
    """Checks the sampling arguments of `layerwise_inference`, and samples for it.

    Args:
        options: Those that all layers share, with the window as the user gave it.
    """

    def __init__(
        self, csc: Csc, options: SamplingOptions, num_layers: int, fanouts: Any, timestamp: Any, seed: int
    ) -> None:
        names, method = (options.node_times, options.edge_times), options.method
        assert isinstance(method, Uniform)
        if (timestamp is None) != (names == (None, None)):
            raise BadValueError(
                "A cut-off time needs both timestamp, and edge_timestamp_attr_name or node_timestamp_attr_name."
            )
        if timestamp is None and (
            options.window is not None or options.inclusive or options.carried.ages or method.latest
        ):
            raise BadValueError("window, strategy, inclusive and ages need a cut-off time. Pass timestamp too.")
        if method.latest and method.replace:
            raise BadValueError("strategy='last' draws nothing at random, so it does not go with replace.")
        if fanouts is None and (method.latest or method.replace):
            raise BadValueError("strategy and replace have no effect when all edges are taken. Pass fanouts too.")
        fanouts = [-1] * num_layers if fanouts is None else fanouts
        if isinstance(fanouts, (str, Mapping)) or not isinstance(fanouts, Iterable) or getattr(fanouts, "ndim", 1) == 0:
            raise BadTypeError(f"fanouts must be a list with an entry for each layer, but is {describe(fanouts)}.")
        parsed = [parse_fanouts(csc, fanout) for fanout in fanouts]
        if len(parsed) != num_layers:
            raise BadValueError(f"There are {num_layers} layers but {len(parsed)} fanouts. Give one for each.")
        attribute_filters(csc, options.weights, *names)  # refuses a bad attribute now
        warn_of_empty_times(csc, *names)
        window = None if options.window is None else clock_of(csc, *names).width(options.window)
        self._csc, self._seed = csc, seed
        self._options = [
            dataclasses.replace(options, fanouts=(own,), window=window, one_time=timestamp is not None)
            for own in parsed
        ]
        self._times = None
        if timestamp is not None:
            one = timestamp.reshape(-1) if isinstance(timestamp, torch.Tensor) else [timestamp]
            self._times = checked_times("timestamp", one)
            if len(self._times.values) != 1:
                raise BadValueError(f"timestamp must be one time for all nodes, but is {describe(timestamp)}.")

    def subgraph(self, layer: int, node_type: TypeName, span: range) -> SampledSubgraph:
        """The layer whose columns are these nodes."""
        indices, options = self._csc.indices, self._options[layer]
        columns = torch.arange(span.start, span.stop, dtype=indices.dtype, device=indices.device)
        seeds = SeedNodes({node_type: columns}, times=self._times)
        draw = options.method.draw(BatchContext(derive_key(self._seed, str(node_type)), layer, span.start))
        csc = AllShares(self._csc, options) if isinstance(self._csc, Share) else self._csc
        sample = sample_layers(Sample(NO_SEEDS, {}, Dialect()), seeds, csc, options, draw)
        return to_minibatch(sample).sampled_subgraphs[0]

    def out_degrees(self, layer: int, spans: Iterable[tuple[TypeName, range]]) -> Tensors:
        """By edge type, the number of each source node's edges in all these batches of one layer."""
        schema, indices = self._csc.schema, self._csc.indices
        degrees = {name: indices.new_zeros(schema.nodes[ends_of(name)[0]].size).long() for name in schema.edges}
        for node_type, span in spans:
            subgraph = self.subgraph(layer, node_type, span)
            for name, csc in to_typed(subgraph.sampled_csc).items():
                sources = to_typed(subgraph.original_row_node_ids)[ends_of(name)[0]][csc.indices].long()
                degrees[name].index_add_(0, sources, torch.ones_like(sources))
        return degrees
