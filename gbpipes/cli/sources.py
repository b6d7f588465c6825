"""Opening the dataset that a command's argument names."""

from __future__ import annotations

from typing import Any

from gbpipes.core.errors import BadValueError, as_path
from gbpipes.datasets.array_dataset import LABELS, ArrayDataset, load_dataset
from gbpipes.datasets.edge_list import read_edges
from gbpipes.interop.ogb import from_ogb, is_ogb_folder
from gbpipes.storage.folder import MANIFEST


def open_source(name: str, verify: bool = False) -> Any:
    """The dataset in a folder that gbpipes wrote, in a folder of OGB's raw files, or in a file of edges."""
    path = as_path("The data", name)
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    has_parts = path.is_dir() and any(any(path.glob(pattern)) for pattern in ("part*", "*.parquet", "*=*/"))
    if path.is_dir() and ((path / MANIFEST).exists() or not (is_ogb_folder(path) or has_parts)):
        return load_dataset(path, verify=verify)
    if verify:
        raise BadValueError(f"{path} has no checksums to verify. Only folders that gbpipes wrote have them.")
    if is_ogb_folder(path):
        return from_ogb(path)
    try:
        edges = read_edges(path, progress=True)
    except ValueError as error:
        if "=" not in str(error):
            raise
        raise BadValueError(f"{error} (These are options of `gbpipes convert`.)") from error
    dataset = ArrayDataset(edges.graph, name=path.name, node_names=edges.node_names)
    dataset.notes = edges.notes
    return dataset


def input_features(dataset: Any) -> dict[Any, list[str]]:
    """The names of each node type's features, without the labels."""
    names: dict[Any, list[str]] = {}
    for domain, node_type, name in dataset.feature.keys():  # noqa: SIM118
        if domain == "node" and name != LABELS:
            names.setdefault(node_type, []).append(name)
    return names
