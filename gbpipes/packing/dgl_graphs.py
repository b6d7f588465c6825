"""Small graphs from DGL."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gbpipes.core.errors import BadTypeError, BadValueError, describe, import_extra
from gbpipes.core.types import as_tensor, type_name
from gbpipes.packing.graph_columns import EDGE, GRAPH, NODE, Columns, Key
from gbpipes.packing.graph_levels import RawGraph, check_iterable, gather, infer_layout


def columns_from_dgl(graphs: Iterable[Any], labels: Any) -> Columns:
    """See `GraphSet.from_dgl`."""
    dgl = import_extra("dgl", "dgl")
    items = dgl.unbatch(graphs) if isinstance(graphs, dgl.DGLGraph) else list(check_iterable("graphs", graphs))
    named = {} if labels is None else labels if isinstance(labels, Mapping) else {"y": labels}
    for name, column in named.items():
        if len(check_iterable("labels", column)) != len(items):
            raise BadValueError(f"There are {len(items)} graphs, but {len(column)} labels in {name!r}.")
    labelled = []
    for number, item in enumerate(items):
        graph, own = item if isinstance(item, (tuple, list)) and len(item) == 2 else (item, {})
        if not isinstance(graph, dgl.DGLGraph):
            raise BadTypeError(f"Item {number} must be a DGL graph or (graph, label), but is {describe(item)}.")
        own = own if isinstance(own, Mapping) else {"y": own}
        labelled.append((graph, {**own, **{name: column[number] for name, column in named.items()}}))
    # A name that two levels share stays with the lower, even if the first graphs lack it there.
    levels: dict[Key, str] = {(None, name): EDGE for graph, _ in labelled if _is_untyped(graph) for name in graph.edata}
    levels.update({(None, name): NODE for graph, _ in labelled if _is_untyped(graph) for name in graph.ndata})
    raw = [_raw(graph, own, levels) for graph, own in labelled]
    return gather(raw, infer_layout(raw, levels))


def _is_untyped(graph: Any) -> bool:
    return graph.canonical_etypes == [("_N", "_E", "_N")]


def _raw(graph: Any, labels: Mapping[str, Any], levels: dict[Key, str]) -> RawGraph:
    """One graph. The level of each of its attributes goes into ``levels``."""
    is_typed = not _is_untyped(graph)
    raw = RawGraph({}, {}, {})

    def add(owner: Any, level: str, attributes: Mapping[str, torch.Tensor]) -> None:
        for name, value in attributes.items():
            key = owner, name if levels.get((owner, name), level) == level else f"{level}_{name}"
            if key in raw.values:
                raise BadValueError(f"Two attributes would both be named {key[1]!r}. Rename one of them.")
            raw.values[key], levels[key] = value, level

    for name in graph.ntypes:
        owner = name if is_typed else None
        raw.nodes[owner] = graph.num_nodes(name)
        add(owner, NODE, graph.nodes[name].data)
    for triple in graph.canonical_etypes:
        owner = type_name(triple) if is_typed else None
        raw.edges[owner] = torch.stack(graph.edges(etype=triple, order="eid"))
        add(owner, EDGE, graph.edges[triple].data)
    add(None, GRAPH, {name: as_tensor(f"The label {name!r}", label)[None] for name, label in labels.items()})
    return raw
