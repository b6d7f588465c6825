"""Reading the features and labels of nodes from a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from gbpipes.core.errors import BadTypeError, BadValueError, as_path, check_choice, check_flag, describe
from gbpipes.core.types import to_typed
from gbpipes.datasets.names import names_array
from gbpipes.datasets.notes import Notes
from gbpipes.datasets.splits import has_label
from gbpipes.features.sparse import SparseFeature
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of
from gbpipes.storage.folder import PathLike

POLICIES = ("warn", "error", "ignore")


@dataclasses.dataclass(repr=False)
class NodeTable:
    """The result of `read_nodes`: features and labels, in which row i belongs to node i."""

    features: torch.Tensor | SparseFeature | None
    """Of shape (N, F), and zero for missing nodes. Columns of a table are float32, and arrays keep their dtype."""
    feature_names: list[str] | None
    labels: torch.Tensor | None
    """Of shape (N,): int64 classes, with -1 for none; or float32 values, with NaN for none."""
    classes: list[Any] | None
    """The value in the file for each class index."""
    missing: torch.Tensor
    """The IDs of the nodes that the file has no row for."""
    unknown: list[Any]
    """The names in the file that no node has."""
    notes: list[str]
    """What was guessed or left out."""

    @property
    def labelled(self) -> torch.Tensor:
        """The IDs of the nodes that have a label."""
        if self.labels is None:
            raise BadValueError("No labels were read. Name their column with label=.")
        return has_label(self.labels).nonzero()[:, 0]

    def __repr__(self) -> str:
        features = self.features if isinstance(self.features, SparseFeature) else describe(self.features)
        return (
            f"NodeTable(features={features}, labels={describe(self.labels)}, missing={len(self.missing)}, "
            f"unknown={len(self.unknown)}, notes={self.notes})"
        )


def read_nodes(
    path: PathLike,
    edges: Any = None,
    *,
    node_type: str | None = None,
    id: str | int | bool | None = None,
    features: Sequence[str | int] | str | bool | None = None,
    label: str | int | bool | None = None,
    no_label: Sequence[str | float] | str | float | None = None,
    fill: float | None = None,
    on_missing: str = "warn",
    on_unknown: str = "warn",
    progress: bool = False,
    **text_options: Any,
) -> NodeTable:
    """Read features and labels, and put them in the order of a graph's nodes, joining by name.

    The file is a table (text, Parquet or a folder of parts), a file such as GraphML, a JSON object by node,
    or a matrix with a row for each ID (``.npy``,
    ``.npz`` or Matrix Market). Sparse matrices, and JSON lists of the features that each node has, give a
    `SparseFeature`. A node with two rows is an error.

    Args:
        path: The file.
        edges: The result of `read_edges` or `load_dataset`, or a graph. Without it, rows stay in the file's order.
        node_type: The type that the file is about, in a graph with several.
        id: The column of names, by name or position. By default one called such as ``id``, or else the first.
            False means that row i is about node i.
        features: The columns of features. By default, all with numbers but IDs and the label; False for none.
        label: The column of labels. By default one called such as ``label``; False for none. Text becomes classes
            in sorted order, and integers from 0 stay as they are.
        no_label: The values that mean that a node has no label, such as ``["unknown", -100]``. By default such
            values get a warning.
        fill: What an empty cell among a table's features becomes. By default 0, with a warning.
        on_missing: ``"warn"``, ``"error"`` or ``"ignore"``, if the file lacks some nodes.
        on_unknown: Likewise, if it has rows about nodes that the graph lacks. These are left out.
        progress: Show a progress bar.
        **text_options: As in `read_edges`.
    """
    from gbpipes.datasets.readers.joining import Join
    from gbpipes.datasets.readers.node_files import read_rows

    policies = check_choice("on_missing", on_missing, POLICIES), check_choice("on_unknown", on_unknown, POLICIES)
    graph = getattr(edges, "graph", edges)
    if edges is not None and not isinstance(graph, FusedCSCSamplingGraph):
        raise BadTypeError(f"edges must be the result of read_edges or a graph, but is {describe(edges)}.")
    if graph is None and node_type is not None:
        raise BadValueError(f"node_type is {node_type!r}, but there are no edges to find it in. Pass them too.")
    if graph is not None and node_type is None and len(csc_of(graph).schema.nodes) == 1:
        (node_type,) = csc_of(graph).schema.nodes
    if graph is not None and node_type not in csc_of(graph).schema.nodes:
        raise BadValueError(
            f"node_type must be one of the graph's, {list(csc_of(graph).schema.nodes)}, but is {node_type!r}."
        )

    notes, file = Notes(), as_path("The file of nodes", path)
    given = {"id": False if graph is None and id is None else id, "features": features, "label": label, "fill": fill}
    options = {name: value for name, value in {**given, "no_label": no_label}.items() if value is not None}
    rows = read_rows(file, {**options, **text_options}, notes, check_flag("progress", progress), None)
    if graph is None:
        rows.keys = None
    names = to_typed(getattr(edges, "node_names", None)).get(node_type)
    count = rows.count if graph is None else csc_of(graph).schema.nodes[node_type].size
    join = Join(file, rows, node_type, names_array(names), count, policies, notes)
    table: Any = join.sparse_features()
    if table is None and rows.features is not None:
        table = torch.cat(list(join.dense_blocks()))
    labels, classes = join.labels()
    missing = torch.from_numpy(join.missing)
    return NodeTable(table, rows.feature_names, labels, classes, missing, join.unknown.to_pylist(), notes.finish())
