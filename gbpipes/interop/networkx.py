"""Datasets from NetworkX's graphs."""

from __future__ import annotations

import itertools
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, describe, gb_warning, import_pyarrow
from gbpipes.datasets.array_dataset import ArrayDataset
from gbpipes.datasets.names import NodeNames
from gbpipes.features.memory import TorchBasedFeature
from gbpipes.graph.edges import from_edges


def from_networkx(graph: Any) -> ArrayDataset:
    """Convert a NetworkX graph of any class. The result has its ``graph``, ``node_names`` and ``feature`` store.

    Nodes 0 to N-1 keep their numbers. Others are numbered in sorted order, as text unless all are integers. An edge's
    ``ORIGINAL_EDGE_ID`` is its place in ``graph.edges``, and an undirected graph gives both directions.

    Attributes keep their names. Numbers, and arrays of one shape, become node features and edge attributes, in int64
    or float32. Text on nodes becomes class indices, with -1 for none and the words under ``"classes"`` in the feature's
    metadata. A missing ``"weight"`` is 1, and other missing numbers are NaN. The rest is left out with a warning.
    """
    if not all(hasattr(graph, name) for name in ("nodes", "edges", "adj", "is_multigraph")):
        raise BadTypeError(f"from_networkx takes a NetworkX graph, not {describe(graph)}. For a file, use read_edges.")
    are_integers = all(isinstance(node, Integral) and abs(int(node)) < 2**63 for node in graph)
    spell: Any = int if are_integers else str
    nodes = sorted(graph, key=spell)
    names = [spell(node) for node in nodes]
    for name in (name for name, following in itertools.pairwise(names) if name == following):
        raise BadValueError(f"Two nodes are both written {name!r}. Rename one with networkx.relabel_nodes.")
    ids, edges = {node: i for i, node in enumerate(nodes)}, list(graph.edges(data=True))
    ends = np.array([[ids[edge[end]] for edge in edges] for end in (0, 1)], np.int32).reshape(2, -1)

    features, attributes, left_out = {}, {}, []
    for key, values in _columns([graph.nodes[node] for node in nodes]).items():
        if all(isinstance(value, str | None) for value in values):
            classes = {word: i for i, word in enumerate(sorted(set(values) - {None}))}
            codes = torch.tensor([classes.get(value, -1) for value in values], device="cpu")
            features["node", None, key] = TorchBasedFeature(codes, {"classes": list(classes)})
        elif (array := _numbers(values, np.nan)) is not None:
            features["node", None, key] = TorchBasedFeature(torch.from_numpy(array))
        else:
            left_out.append(f"node attribute {key!r}")
    for key, values in _columns([data for *_, data in edges]).items():
        if (array := _numbers(values, 1 if key == "weight" else np.nan)) is not None:
            attributes[key] = array.astype(np.float32) if key == "weight" else array
        else:
            left_out.append(f"edge attribute {key!r}")
    if left_out:
        gb_warning(f"Left out, being neither numbers nor arrays of one shape: the {', '.join(left_out)}.")

    node_names = None
    if names != list(range(len(names))):
        pa = import_pyarrow()
        node_names = NodeNames(pa.array(names, pa.int64() if are_integers else pa.large_string()))
    built = from_edges(ends, len(nodes), undirected=not graph.is_directed(), edge_attributes=attributes)
    return ArrayDataset(built, features, name=str(graph.name) or None, node_names=node_names)


def _columns(records: list[dict[Any, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for record in records for key in record)
    return {str(key): [record.get(key) for record in records] for key in keys}


def _numbers(values: list[Any], fill: float) -> Any:
    """The values as one array, with ``fill`` for None; or None if they are not numbers, or differ in shape."""
    try:
        shape = np.shape(next((value for value in values if value is not None), 0))
        rows = [np.full(shape, fill) if v is None else v if isinstance(v, Real) else np.asarray(v) for v in values]
        array = np.array(rows)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64) if array.dtype.kind in "biuf" else None
