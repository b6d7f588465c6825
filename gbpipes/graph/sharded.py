"""A graph whose edges are spread over the ranks of a job."""

from __future__ import annotations

import os
from typing import Any

from gbpipes.collective.group import Group
from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.graph.folder import load_graph
from gbpipes.graph.fused import FusedCSCSamplingGraph, GraphSizes, SamplingGraph, csc_of
from gbpipes.kernels.cpu.buffers import release_with
from gbpipes.sampling.share import Share


class ShardedGraph(GraphSizes, SamplingGraph):
    """A graph of which each rank holds the in-edges of one range of nodes, so that it can exceed any one machine.

    Make one with `split`. It takes a graph's place in the neighbour samplers, `UniformNegativeSampler` and
    `layerwise_inference`, and gives the same batches as the whole graph, bit for bit, on any number of ranks.

    Sampling is collective: each rank picks edges for the others. So all ranks run the same pipes in the same order,
    with equally many batches (``even_steps=True``), and leave a loop at the same batch. A `DataLoader` makes the
    exchanges two batches ahead of the loop, between CPUs, in a gloo process group of this graph's own.
    """

    _csc: Share

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise BadTypeError("Make a ShardedGraph with ShardedGraph.split(folder_or_graph).")

    @classmethod
    def split(
        cls,
        folder_or_graph: str | os.PathLike[str] | FusedCSCSamplingGraph,
        *,
        group: Any = None,
        timeout: float = 300.0,
    ) -> ShardedGraph:
        """Copy this rank's share out of a whole graph. Every rank makes this call, with the same graph.

        The shares have about equally many edges, and include the edges' attributes. Node attributes are not split:
        those of a folder stay mapped, and are read only where a sampler names them.

        Args:
            folder_or_graph: A graph on the CPU, or a folder that `load_graph` opens. No other rank's edges are read.
            group: A process group whose ranks share the graph. By default all ranks do.
            timeout: Seconds to wait for the other ranks, after which building or sampling raises ``RuntimeError``.
        """
        graph, connections = cls.__new__(cls), Group("ShardedGraph", timeout, group)
        with connections.building(), connections.turn():
            graph._csc = Share(_whole(folder_or_graph), connections)
        release_with(graph)
        return graph

    @property
    def local_nodes(self) -> range:
        """The nodes whose in-edges this rank holds. In a typed graph these count through all types in order."""
        return range(self._csc.first_column, self._csc.first_column + len(self._csc.indptr) - 1)

    @property
    def total_num_edges(self) -> int:
        """The number of edges of all types, on all ranks together."""
        return self._csc.num_edges

    def close(self) -> None:
        """Free this rank's connections and threads, as collecting the graph does. No rank can use it afterwards."""
        self._csc.group.close()

    def __repr__(self) -> str:
        sizes = f"num_nodes={self.num_nodes}, num_edges={self.num_edges}"
        return f"{type(self).__name__}({sizes}, holding {len(self._csc.indices)} edges into {self.local_nodes})"


def _whole(folder_or_graph: Any) -> Csc:
    if isinstance(folder_or_graph, (str, os.PathLike)):
        return csc_of(load_graph(folder_or_graph))
    if not isinstance(folder_or_graph, FusedCSCSamplingGraph):
        raise BadTypeError(
            f"folder_or_graph must be a FusedCSCSamplingGraph or the folder of a saved one, but is "
            f"{describe(folder_or_graph)}."
        )
    if not folder_or_graph.indices.is_cpu:
        raise BadValueError(f"The graph is on {folder_or_graph.indices.device}. Split graph.to('cpu').")
    return csc_of(folder_or_graph)


def arrays_of(graph: Any) -> Csc:
    """`csc_of`, for callers that can also work with this rank's `Share` of a `ShardedGraph`."""
    return graph._csc if isinstance(graph, ShardedGraph) else csc_of(graph)


def refuse_sharded(graph: Any, needs: dict[str, Any]) -> None:
    """If ``graph`` is sharded, refuse the first of these named options that is in use."""
    if isinstance(graph, ShardedGraph) and (used := [name for name, is_used in needs.items() if is_used]):
        raise BadValueError(
            f"{used[0]} needs the whole graph on this rank, but got a ShardedGraph. Leave it out, or use load_graph, "
            "which maps a graph of any size."
        )
