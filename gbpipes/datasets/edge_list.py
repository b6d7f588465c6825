"""Reading a graph from files of edges."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gbpipes.core.errors import check_flag
from gbpipes.core.types import from_typed
from gbpipes.datasets.names import NodeNames
from gbpipes.datasets.notes import Notes
from gbpipes.graph.edges import from_edges
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of, from_parts
from gbpipes.kernels.cpu.jit import Array


@dataclasses.dataclass
class EdgeList:
    """The result of `read_edges`: a graph, and the names that its nodes have in the files."""

    graph: FusedCSCSamplingGraph
    node_names: Any
    """`NodeNames`, or ``None`` where the IDs are those in the file. For a typed graph, a dict of those by type."""
    notes: list[str]
    """What was guessed or left out."""


def read_edges(
    path: Any,
    *,
    source: str | int | None = None,
    target: str | int | None = None,
    relation: str | int | None = None,
    weight: str | int | bool | None = None,
    time: str | int | bool | None = None,
    time_unit: str | None = None,
    attributes: Sequence[str | int] | None = None,
    layout: str | None = None,
    undirected: bool = False,
    sort_by: str | None = None,
    relabel: bool | Mapping[str, bool] | None = None,
    num_nodes: int | Mapping[str, int] | None = None,
    nodes: Any = None,
    progress: bool = False,
    **text_options: Any,
) -> EdgeList:
    """Build a graph from delimited text, Parquet, ``.npy``, ``.npz`` or Matrix Market, plain or compressed.

    With the ``networkx`` extra, GraphML, GEXF, GML and Pajek files are read too.
    Format, encoding, delimiter and header are worked out from the contents. Every row becomes an edge, whose
    ``ORIGINAL_EDGE_ID`` is its place among its type's rows. A broken or ambiguous file gets an error that names the
    line; a guess that could be wrong gets a warning. For files larger than memory, use `convert_files`.

    Args:
        path: A file, a list or folder of files with parts of one table, or a dict of those by edge type. There, a
            file may be a dict with its ``"path"`` and its own column and text options.
        source: The column of sources, by name or by position from 0. By default the header decides, or else the
            first two columns are the ends.
        target: The column of destinations.
        relation: The column of a knowledge graph's relations. Each becomes an edge type ``entity:<relation>:entity``.
        weight: The column for the float32 edge attribute ``"weight"``. By default one of that name; False for none.
        time: Likewise for ``"timestamp"``. Numbers stay as they are, and dates become seconds since 1970 in UTC.
        time_unit: ``"s"``, ``"ms"`` or ``"us"``, to round times in seconds to whole numbers of that unit.
        attributes: Further columns of numbers, to keep as edge attributes under their own names.
        layout: ``"edges"`` for an edge in each row, ``"lists"`` for a node and then its neighbours, or ``"matrix"`` for
            a dense adjacency matrix. By default the first rows decide.
        undirected: Add each edge's reverse, as `from_edges` does.
        sort_by: An edge attribute, such as ``"timestamp"``, to order each column's edges by, as `from_edges` does.
        relabel: True numbers the nodes from 0 in the order of their names, and False insists on integers as they
            are. By default only what is not an integer is relabelled, ``007`` included. May be a dict by type.
        num_nodes: The number of nodes, or a dict by type. By default, one more than the largest ID.
        nodes: Nodes to include even if no edge has them: a list of names, or a file that `read_nodes` can read.
            For a typed graph, a dict of those.
        progress: Show a progress bar.
        **text_options: ``delimiter``, ``header``, ``skip_rows``, ``comment``, ``encoding``, ``decimal`` and
            ``day_first``, for what the file leaves open.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "follows.csv")
    ...     _ = file.write_text("to,from\\nann,bob\\nann,cy\\n")
    ...     edges = read_edges(file)
    >>> edges.node_names[edges.graph.indices]
    ['bob', 'cy']
    """
    from gbpipes.datasets.readers.scan import Scan

    notes = Notes()
    columns = {"source": source, "target": target, "weight": weight, "time": time, "attributes": attributes}
    scan = Scan(
        path,
        {**columns, "relation": relation, "layout": layout, "time_unit": time_unit, **text_options},
        notes,
        undirected=undirected,
        relabel=relabel,
        num_nodes=num_nodes,
        nodes=nodes,
        progress=check_flag("progress", progress),
    )
    id_dtype = np.int32 if max(scan.counts.values()) < 2**31 else np.int64
    edges = {}
    for name, own in scan.relations.items():
        ends, done = np.empty((2, len(own)), id_dtype), 0
        for sources, targets in scan.ends(name):
            ends[:, done : done + len(sources)] = sources, targets
            done += len(sources)
        edges[name] = ends
        for spool in own.ends:
            spool.discard()
    values = {
        key: from_typed({name: _joined(own.attributes[key], dtype) for name, own in scan.relations.items()})
        for key, dtype in scan.attribute_dtypes.items()
    }
    graph = from_edges(
        from_typed(edges), from_typed(scan.counts), undirected=undirected, edge_attributes=values, sort_by=sort_by
    )
    graph = from_parts(csc_of(graph).parts._replace(attribute_info=scan.attribute_info()))
    names = {name: None if arrow is None else NodeNames(arrow) for name, arrow in scan.names.items()}
    return EdgeList(graph, from_typed(names), notes.finish())


def _joined(chunks: Iterable[Array], dtype: Any) -> Array:
    return np.concatenate([np.zeros(0, dtype), *chunks], dtype=dtype, casting="same_kind")
