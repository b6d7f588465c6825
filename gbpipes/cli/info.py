"""``gbpipes info``: report a dataset's types, counts, degrees and memory."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gbpipes.cli.arguments import advice_in_flags
from gbpipes.cli.sources import open_source
from gbpipes.cli.tables import in_bytes, table
from gbpipes.core.record import tensors_in
from gbpipes.core.types import to_typed
from gbpipes.datasets.array_dataset import SPLITS
from gbpipes.features.sparse import SparseFeature, csr_of
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of
from gbpipes.kernels import cpu

SUMMARY = "show a dataset's types, counts, degrees and memory"
EXAMPLES = """examples:
  gbpipes info data
  gbpipes info edges.csv --json"""

_CHUNK = 1 << 22


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("data", help="a dataset folder, a saved graph, or a file of edges")
    parser.add_argument("--verify", action="store_true", help="compare every file of a folder with its checksum")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Open the data and report on it."""
    return summarise(open_source(args.data, verify=args.verify))


def summarise(dataset: Any) -> dict[str, Any]:
    """The report, as JSON data. It reads the graph a chunk at a time."""
    graph, store = dataset.graph, dataset.feature
    in_degrees = np.diff(graph.csc_indptr.numpy())
    has_edge = in_degrees > 0
    for sources in _chunks(graph.indices):
        cpu.check_ids(sources, len(has_edge), "Source node")
        has_edge[sources.numpy()] = True
    names = to_typed(getattr(dataset, "node_names", None))
    node_types = []
    for name, (first, size) in csc_of(graph).schema.nodes.items():
        own, sample = slice(first, first + size), names.get(name)
        node_types.append(
            {
                "type": name,
                "count": size,
                "isolated": size - int(np.count_nonzero(has_edge[own])),
                "in_degree": _spread(in_degrees[own]),
                "first_names": None if sample is None else sample[:3],
            }
        )
    features = [_feature(key, store[key]) for key in store.keys()]  # noqa: SIM118
    return {
        "name": dataset.dataset_name,
        "num_nodes": graph.total_num_nodes,
        "num_edges": graph.total_num_edges,
        "node_types": node_types,
        "edge_types": [{"type": name, "count": count} for name, count in _edge_counts(graph).items()],
        "node_attributes": {name: _dtype(values) for name, values in (graph.node_attributes or {}).items()},
        "edge_attributes": {name: _dtype(values) for name, values in (graph.edge_attributes or {}).items()},
        "features": features,
        "tasks": [_task(task) for task in dataset.tasks],
        "bytes": {
            "graph": sum(tensor.nbytes for tensor in tensors_in(list(csc_of(graph).parts))),
            "features": sum(feature["bytes"] for feature in features),
        },
        "notes": [advice_in_flags(note) for note in getattr(dataset, "notes", ())],
    }


def _chunks(values: torch.Tensor) -> Iterator[torch.Tensor]:
    return (values[start : start + _CHUNK] for start in range(0, len(values), _CHUNK))


def _edge_counts(graph: FusedCSCSamplingGraph) -> dict[Any, int]:
    kinds = csc_of(graph).schema.edges
    if graph.type_per_edge is None:
        return dict.fromkeys(kinds, graph.total_num_edges)
    counts = np.zeros(len(kinds), np.int64)
    for types in _chunks(graph.type_per_edge):
        counts += np.bincount(types.numpy(), minlength=len(kinds))
    return dict(zip(kinds, counts.tolist()))


def _spread(degrees: Any) -> dict[str, Any]:
    degrees = degrees if len(degrees) else np.zeros(1, np.int64)
    least, median, high, most = np.percentile(degrees, [0, 50, 99, 100], method="nearest").tolist()
    return {"min": least, "median": median, "mean": float(degrees.mean()), "p99": high, "max": most}


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _feature(key: Any, feature: Any) -> dict[str, Any]:
    none = feature.read(torch.zeros(0, dtype=torch.int64))
    shape, sparse = [feature.count(), *feature.size()], isinstance(feature, SparseFeature)
    size = math.prod(shape) * none.element_size()
    if sparse:
        size = sum(array.nbytes for array in csr_of(feature))
    about = {"shape": shape, "dtype": _dtype(none), "sparse": sparse, "bytes": size}
    return {**dict(zip(("domain", "type", "name"), key)), **about}


def _task(task: Any) -> dict[str, Any]:
    sets = {split.removesuffix("_set"): getattr(task, split) for split in SPLITS}
    about = {key: task.metadata.get(key) for key in ("name", "num_classes")}
    return {**about, **{split: 0 if items is None else len(items) for split, items in sets.items()}}


def describe(report: dict[str, Any]) -> str:
    """The report as text."""
    sizes = report["bytes"]
    parts = [
        f"{report['name']}: {report['num_nodes']:,} nodes, {report['num_edges']:,} edges. "
        f"Memory: {in_bytes(sizes['graph'])} for the graph, {in_bytes(sizes['features'])} for features.",
        table(
            ("node type", "count", "isolated", "in-degree: min", "median", "mean", "99%", "max"),
            [(n["type"], n["count"], n["isolated"], *n["in_degree"].values()) for n in report["node_types"]],
        ),
    ]
    if any(edges["type"] for edges in report["edge_types"]):
        parts.append(table(("edge type", "count"), [tuple(edges.values()) for edges in report["edge_types"]]))
    if report["features"]:
        rows = [
            (
                " ".join(filter(None, (f["domain"], f["type"], repr(f["name"])))),
                " x ".join(f"{size:,}" for size in f["shape"]),
                ("sparse " if f["sparse"] else "") + f["dtype"],
                in_bytes(f["bytes"]),
            )
            for f in report["features"]
        ]
        parts.append(table(("feature", "shape", "dtype", "memory"), rows))
    if report["tasks"]:
        rows = [tuple("-" if value is None else value for value in task.values()) for task in report["tasks"]]  # type: ignore[misc]
        parts.append(table(("task", "classes", "train", "validation", "test"), rows))
    lines = [
        f"{kind.capitalize()} attributes: " + ", ".join(f"{name} ({dtype})" for name, dtype in attributes.items())
        for kind in ("node", "edge")
        if (attributes := report[f"{kind}_attributes"])
    ]
    lines += [
        f"Names of {nodes['type'] or 'the'} nodes: {', '.join(map(repr, nodes['first_names']))}, ..."
        for nodes in report["node_types"]
        if nodes["first_names"]
    ]
    lines += [f"Note: {note}" for note in report["notes"]]
    return "\n\n".join(filter(None, [*parts, "\n".join(lines)]))
