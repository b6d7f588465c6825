"""Reading a dataset's ``metadata.yaml``, and checking that its parts agree."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Any

from gbpipes.core.errors import BadValueError, describe
from gbpipes.core.types import ends_of
from gbpipes.storage.folder import BadFileError

METADATA = "metadata.yaml"


class BadDatasetError(ValueError, RuntimeError):
    """A folder is not a dataset."""


class MissingDatasetError(FileNotFoundError, RuntimeError):
    """A dataset, or a file of one, is not there."""


def read_yaml(path: Path) -> dict[str, Any]:
    """The dict in a YAML file."""
    import yaml

    try:
        with open(path, "rb") as file:
            data = yaml.safe_load(file)
    except (yaml.YAMLError, RecursionError) as error:
        raise BadFileError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(data, dict | None):
        raise BadFileError(f"{path} must hold keys such as 'graph' and 'tasks', but holds {describe(data)}.")
    return data or {}


class Source:
    """A dataset before preprocessing: its checked ``metadata.yaml``, and the files that it lists.

    Attributes:
        data: The YAML as it is.
        graph: Its ``graph``.
        graph_paths: The files that the graph is built from.
        paths: All the data files that it lists, each as often as it is listed.
        names: Every file that preprocessing reads, once.
    """

    def __init__(self, folder: Path) -> None:
        from gbpipes.datasets.ondisk_schema import OnDiskMetaData, RawGraph, read_record, set_columns

        path = folder / METADATA
        self.folder, self.data = folder, read_yaml(path)
        if self.data.get("graph") is None:
            raise BadDatasetError(f"{path} needs the key 'graph', with the lists 'nodes' and 'edges'.")
        self.graph = read_record(RawGraph, f"{path}: graph", self.data["graph"])
        rest = read_record(OnDiskMetaData, f"{path}: ", self.data)
        self.typed = any(e.type is not None for entries in (self.graph.nodes, self.graph.edges) for e in entries)
        self._check_types(path)
        self.has_edge_features = any(entry.domain == "edge" for entry in rest.feature_data)
        self.graph_paths: list[str] = [
            e.path for entries in (self.graph.edges, self.graph.feature_data) for e in entries
        ]
        self.paths = self.graph_paths + [e.path for entries in (rest.feature_data, set_columns(rest)) for e in entries]
        self.names = list(dict.fromkeys([METADATA, *self.paths]))
        for name in self.paths:
            if not (folder / name).is_file():
                raise MissingDatasetError(
                    f"{path} lists {name}, but there is no file {folder / name}. If the dataset has been "
                    "preprocessed, force_preprocess=False opens it without its sources."
                )

    def num_bytes(self, paths: list[str]) -> int:
        """The size of these files together."""
        return sum((self.folder / name).stat().st_size for name in paths)

    def _check_types(self, path: Path) -> None:
        graph = self.graph
        nodes, edges = [entry.type for entry in graph.nodes], [entry.type for entry in graph.edges]
        if (None in nodes + edges) if self.typed else (len(nodes), len(edges)) != (1, 1):
            raise BadValueError(
                f"{path} must list one entry of nodes and one of edges, or give every entry a type, "
                f"but its node types are {nodes} and its edge types {edges}."
            )
        attributes = [(entry.domain.value, entry.type, entry.name) for entry in graph.feature_data]
        for listed, times in collections.Counter([*filter(None, nodes + edges), *attributes]).items():
            if times > 1:
                raise BadValueError(f"{path} lists {listed!r} {times} times under 'graph'. Keep one.")
        for edge_type in edges:
            if not set(ends_of(edge_type)) <= set(nodes):
                raise BadValueError(f"{path} has the edge type {edge_type!r}, but its node types are {nodes}.")
        for domain, _, name in attributes:
            given = [entry[1] for entry in attributes if entry[::2] == (domain, name)]
            wanted = {"node": nodes, "edge": edges}.get(domain)
            if wanted is None:
                raise BadValueError(f"{path}: the graph attribute {name!r} must have the domain 'node' or 'edge'.")
            if set(given) != set(wanted):
                raise BadValueError(
                    f"{path} must give the {domain} attribute {name!r} for each of the types {wanted}, "
                    f"but gives it for {given}."
                )
