"""Datasets in GraphBolt's on-disk layout."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from gbpipes.batch.itemset import HeteroItemSet, ItemSet
from gbpipes.core.errors import BadTypeError, BadValueError, as_path, describe, gb_warning
from gbpipes.core.types import ORIGINAL_EDGE_ID, of_type, to_typed
from gbpipes.datasets.base import Dataset, OnDiskTask, all_nodes_of, item_set_of
from gbpipes.datasets.ondisk_graph import read_graph_file
from gbpipes.datasets.ondisk_metadata import read_yaml
from gbpipes.datasets.ondisk_preprocess import preprocess_ondisk_dataset, rebuilt_graph
from gbpipes.features.disk import TorchBasedFeatureStore
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of, from_parts
from gbpipes.storage.folder import PathLike
from gbpipes.storage.npy import read_tensor

if TYPE_CHECKING:
    from gbpipes.datasets.ondisk_schema import OnDiskMetaData, OnDiskTaskData, OnDiskTVTSet

_Dataset = TypeVar("_Dataset", bound="OnDiskDataset")


class OnDiskDataset(Dataset):
    """A folder whose ``metadata.yaml`` lists a graph's edges, its features, and tasks with their item sets.

    Construction preprocesses it if need be, with the arguments of `preprocess_ondisk_dataset`. Then call `load`.
    A folder that GraphBolt preprocessed opens too, without DGL.
    """

    def __init__(
        self,
        path: PathLike,
        include_original_edge_id: bool = False,
        force_preprocess: bool | None = None,
        auto_cast_to_optimal_dtype: bool = True,
    ) -> None:
        self._dataset_dir = as_path("The dataset's folder", path).absolute()
        options = include_original_edge_id, force_preprocess, auto_cast_to_optimal_dtype
        self._yaml_path = Path(preprocess_ondisk_dataset(self._dataset_dir, *options))
        self._yaml_data = read_yaml(self._yaml_path)
        self._contents: dict[str, Any] | None = None
        features = self._yaml_data.get("feature_data")
        domains = [entry.get("domain") for entry in features if isinstance(entry, dict)] if features else []
        if "edge" in domains and not (include_original_edge_id or self._yaml_data.get("include_original_edge_id")):
            gb_warning(
                "This dataset has edge features, which are read by original edge ID, but include_original_edge_id is "
                "False. The IDs are kept anyway where possible. Pass include_original_edge_id=True."
            )

    @property
    def yaml_data(self) -> dict[str, Any]:
        """The preprocessed ``metadata.yaml``. Edits take effect at the next `load`, and are not saved."""
        return self._yaml_data

    def load(self: _Dataset, tasks: str | list[str] | None = None) -> _Dataset:
        """Open the graph, features and tasks, and return this dataset.

        Args:
            tasks: The name or names of the tasks to load, which keep the file's order. By default, all.
        """
        from gbpipes.datasets.ondisk_schema import OnDiskMetaData, read_record, set_columns

        meta = read_record(OnDiskMetaData, f"{self._yaml_path}: ", self._yaml_data)
        chosen = _chosen(meta.tasks, tasks)
        arrays: list[Any] = [*meta.feature_data, *set_columns(meta)]
        for entry in arrays:
            entry.path = str(self._dataset_dir / entry.path)
        graph, store = self._load_graph(meta), TorchBasedFeatureStore(meta.feature_data)
        if graph is not None:
            _check_row_counts(store, graph)
        is_old = bool({"seed_nodes", "node_pairs"} & {column.name for column in set_columns(meta)})
        self._contents = {
            "dataset_name": meta.dataset_name,
            "graph": graph,
            "feature": store,
            "tasks": [
                OnDiskTask(task.extra_fields, *map(_item_set, (task.train_set, task.validation_set, task.test_set)))
                for task in chosen
            ],
            "all_nodes_set": None if graph is None else all_nodes_of(graph, "seed_nodes" if is_old else "seeds"),
        }
        return self

    def _load_graph(self, meta: OnDiskMetaData) -> Any:
        if meta.graph_topology is None:
            return None
        path = self._dataset_dir / meta.graph_topology.path
        graph, from_graphbolt = read_graph_file(path)
        # That key shows that GraphBolt's preprocessing wrote the graph, and not its user.
        if from_graphbolt and "include_original_edge_id" in meta.extra_fields:
            return _mended(graph, self._dataset_dir, path, any(entry.domain == "edge" for entry in meta.feature_data))
        return graph

    def _loaded(self, part: str) -> Any:
        if self._contents is None:
            raise BadValueError(f"Call load() before reading {part}: dataset = {type(self).__name__}(...).load()")
        return self._contents[part]

    @property
    def tasks(self) -> list[OnDiskTask]:
        """The tasks that were loaded."""
        return self._loaded("tasks")

    @property
    def graph(self) -> Any:
        """The `FusedCSCSamplingGraph`, or ``None`` if the preprocessed YAML lists none."""
        return self._loaded("graph")

    @property
    def feature(self) -> TorchBasedFeatureStore:
        """The features."""
        return self._loaded("feature")

    @property
    def dataset_name(self) -> str | None:
        """The name in the YAML."""
        return self._loaded("dataset_name")

    @property
    def all_nodes_set(self) -> ItemSet | HeteroItemSet | None:
        """Every node, named ``seed_nodes`` if the sets use GraphBolt's older names, or else ``seeds``."""
        return self._loaded("all_nodes_set")


def _check_row_counts(store: TorchBasedFeatureStore, graph: FusedCSCSamplingGraph) -> None:
    """Warn of a feature with the wrong row count. GraphBolt accepts one, but it likely belongs to another graph."""
    domains = {key.domain for key in store} - {"graph"}
    counts = {domain: to_typed(getattr(graph, f"num_{domain}s")) for domain in domains}
    for key in store:
        rows, needed = store[key].count(), counts.get(key.domain, {}).get(key.type)
        if needed not in (None, rows):
            gb_warning(
                f"The feature {key.name!r} has {rows:,} rows, but the graph has {needed:,} {key.domain}s"
                f"{of_type(key.type)}. Row i is read for ID i, so check that the file belongs to this graph."
            )


def _mended(graph: FusedCSCSamplingGraph, dataset: Path, path: Path, has_edge_features: bool) -> FusedCSCSamplingGraph:
    """A graph that GraphBolt preprocessed, rebuilt from its source files if edge data would be misaligned.

    GraphBolt sorts the edges but not their attributes, and by default drops the original edge IDs.
    """
    attributes = set(graph.edge_attributes or ())
    has_ids, misplaced = ORIGINAL_EDGE_ID in attributes, sorted(attributes - {ORIGINAL_EDGE_ID})
    needs_ids = has_edge_features and not has_ids
    if misplaced or needs_ids:
        rebuilt = rebuilt_graph(dataset, path, has_ids, graph.indices.dtype == torch.int32)
        if rebuilt is not None:
            return rebuilt
    remedy = "Put back the dataset's source files, and the graph is built from them."
    if misplaced:
        gb_warning(
            f"GraphBolt preprocessed {path}, and leaves edge attributes in the order of the edge files. So "
            f"{misplaced} are on the wrong edges, unless those files were sorted by destination. {remedy}"
        )
    if needs_ids:
        gb_warning(f"{path} has no original edge IDs, so edge features cannot be matched to sampled edges. {remedy}")
    return from_parts(csc_of(graph).parts._replace(edge_order_lost=not has_ids))


def _chosen(tasks: list[OnDiskTaskData], names: Any) -> list[OnDiskTaskData]:
    if names is None:
        return tasks
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise BadTypeError(f"tasks must be a name or a list of names, but is {describe(names)}.")
    known = [task.extra_fields.get("name") for task in tasks]
    unknown = [name for name in names if name not in known]
    if unknown:
        gb_warning(f"The dataset has no tasks named {unknown}. Its tasks are {known}.")
    return [task for task, name in zip(tasks, known) if name in names]


def _item_set(parts: list[OnDiskTVTSet]) -> ItemSet | HeteroItemSet | None:
    types = [part.type for part in parts]
    if len(set(types)) < len(types) or (None in types and len(types) > 1):
        raise BadValueError(f"A split must have one untyped entry, or one entry for each type, but has {types}.")
    sets = {}
    for part in parts:
        columns = tuple(read_tensor(column.path, column.format, column.in_memory) for column in part.data)
        if len({column.shape[:1] for column in columns}) > 1:
            shapes = {column.path: tuple(values.shape) for column, values in zip(part.data, columns)}
            raise BadValueError(f"The columns of a set must be equally long, but have the shapes {shapes}.")
        names: Any = tuple(column.name for column in part.data)
        sets[part.type] = ItemSet(columns, names=names if any(names) else None)
    return item_set_of(sets) if sets else None
