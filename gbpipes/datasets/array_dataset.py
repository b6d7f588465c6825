"""A dataset of one graph with its features, tasks and node names, in memory or memory-mapped from a folder."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gbpipes.batch.itemset import HeteroItemSet, ItemSet, sets_by_type
from gbpipes.core.errors import BadTypeError, BadValueError, as_path, describe
from gbpipes.core.types import TypeName, from_typed, of_type, to_typed
from gbpipes.datasets.base import Dataset, OnDiskTask, all_nodes_of
from gbpipes.datasets.names import CategoryNames, NodeNames, names_array, parts_of, stored_names
from gbpipes.features.base import Feature, FeatureStore
from gbpipes.features.disk import DiskBasedFeature
from gbpipes.features.memory import BasicFeatureStore, TorchBasedFeature
from gbpipes.features.sparse import SparseFeature, csr_of, unchecked_sparse
from gbpipes.graph.folder import NEWEST_VERSIONS, VERSIONS, add_graph, graph_of
from gbpipes.graph.fused import FusedCSCSamplingGraph, check_graph, csc_of
from gbpipes.kernels import cpu
from gbpipes.storage.folder import BadFileError, FolderWriter, PathLike, Stored, read_folder, write_folder

FEATURES, LABELS = "feat", "label"
"""The names under which a dataset's node features and labels are found in its store."""

SPLITS = ("train_set", "validation_set", "test_set")
_ON_DISK_FROM = 1 << 28  # bytes; a feature this large is unlikely to be in the page cache
_SPARSE_PARTS = ("indptr", "indices", "values")
_BLOCK_ROWS = 1 << 14
_LOOKUPS = {"categories": CategoryNames, "text": NodeNames}
_TABLES_VERSION = 2  # of a folder with any of those, or with names of several columns


class ArrayDataset(Dataset):
    """A `Dataset` that holds a graph, features and tasks. `save` writes it to a folder that `load_dataset` opens.

    Args:
        graph: The graph.
        feature: A `FeatureStore`, or a dict for a `BasicFeatureStore`.
        tasks: `Task` objects, whose item sets hold tensors.
        name: The ``dataset_name``.
        node_names: The `NodeNames` from `read_edges`, or a dict of them by node type.
        categories: As `from_tables` gives them: by node type and feature, the name of each code.
        text: As `from_tables` gives it: by node type and column, each node's text.
    """

    def __init__(
        self,
        graph: FusedCSCSamplingGraph,
        feature: FeatureStore | Mapping[Any, Any] | None = None,
        tasks: Sequence[Any] = (),
        *,
        name: str | None = None,
        node_names: Any = None,
        categories: Mapping[Any, Mapping[str, NodeNames]] | None = None,
        text: Mapping[Any, Mapping[str, NodeNames]] | None = None,
    ) -> None:
        if not isinstance(tasks, (list, tuple)) or not all(hasattr(task, "train_set") for task in tasks):
            raise BadTypeError(f"tasks must be a list of Task objects, but is {describe(tasks)}.")
        self._graph, self._tasks, self._name = check_graph(graph), list(tasks), checked_name(name)
        self._feature = (
            feature if isinstance(feature, FeatureStore) else BasicFeatureStore({} if feature is None else feature)
        )
        self.node_names = _checked_names(node_names, graph)
        self.notes: list[str] = []
        """What was guessed or left out when the dataset's files were read."""
        self.categories = _checked_lookups("categories", categories, graph)
        """``categories[node_type][feature][codes]`` gives names, and ``.ids(names)`` gives codes."""
        self.text = _checked_lookups("text", text, graph)
        """``text[node_type][column][ids]`` gives strings."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"categories": {}, "text": {}} | state)

    @property
    def graph(self) -> FusedCSCSamplingGraph:
        """The graph to sample from."""
        return self._graph

    @property
    def feature(self) -> FeatureStore:
        """The features."""
        return self._feature

    @property
    def tasks(self) -> list[Any]:
        """The `Task` objects."""
        return self._tasks

    @property
    def dataset_name(self) -> str | None:
        """The dataset's name."""
        return self._name

    @property
    def all_nodes_set(self) -> ItemSet | HeteroItemSet:
        """Every node, as items for inference."""
        return all_nodes_of(self._graph)

    def save(self, folder: PathLike) -> None:
        """Write everything to ``folder`` as plain arrays, atomically."""
        with write_folder(folder, "dataset", VERSIONS["dataset"]) as writer:
            add_graph(writer, self._graph)
            parts = DatasetWriter(writer, self._name)
            for node_type, names in to_typed(_checked_names(self.node_names, self._graph)).items():
                parts.add_names(node_type, names_array(names))
            for group in _LOOKUPS:
                for node_type, columns in _checked_lookups(group, getattr(self, group), self._graph).items():
                    for column, names in columns.items():
                        parts.add_lookup(group, node_type, column, names_array(names))
            for key in self._feature.keys():  # noqa: SIM118
                parts.add_feature(key, self._feature[key])
            for task in self._tasks:
                parts.add_task(task)
            writer.meta["notes"] = self.notes

    def __repr__(self) -> str:
        features = [tuple(key) for key in self._feature.keys()]  # noqa: SIM118
        return f"{type(self).__name__}({self._name!r}, graph={self._graph}, features={features}, tasks={self._tasks})"


def _checked_names(node_names: Any, graph: FusedCSCSamplingGraph) -> Any:
    for node_type, names in to_typed(node_names).items():
        if names is None:
            continue
        if not isinstance(names, NodeNames):
            raise BadTypeError(f"node_names must be those that read_edges gives, but holds {describe(names)}.")
        count = csc_of(graph).schema.node_range(node_type).size
        if len(names) != count:
            raise BadValueError(f"node_names has {len(names):,} names for the {count:,} nodes{of_type(node_type)}.")
    return node_names


def _checked_lookups(group: str, given: Any, graph: FusedCSCSamplingGraph) -> dict[Any, dict[str, NodeNames]]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(columns, Mapping) and all(isinstance(names, NodeNames) for names in columns.values())
        for columns in given.values()
    ):
        raise BadTypeError(f"{group} must be the {group} of a dataset from from_tables, but is {describe(given)}.")
    for node_type, columns in given.items():
        count = csc_of(graph).schema.node_range(node_type).size
        for column, names in columns.items():
            if group == "text" and len(names) != count:
                raise BadValueError(f"text has {len(names):,} {column!r} for the {count:,} nodes{of_type(node_type)}.")
    return {node_type: dict(columns) for node_type, columns in given.items()}


def checked_name(name: Any) -> str | None:
    """Return ``name`` after checking that it is a string or ``None``."""
    if name is not None and not isinstance(name, str):
        raise BadTypeError(f"name must be a string, but is {describe(name)}.")
    return name


def node_task(
    labels: Mapping[TypeName, torch.Tensor], splits: Mapping[TypeName, Sequence[Any]], **metadata: Any
) -> OnDiskTask:
    """A node prediction task, whose item sets hold ``seeds`` and ``labels``.

    ``labels`` has a tensor of shape (N, ...) for each node type, indexed by node ID. ``splits`` has the type's
    training, validation and test node IDs.
    """
    sets = []
    for part in range(len(SPLITS)):
        items = {
            name: ItemSet((ids[part], cpu.take_rows(labels[name], ids[part], "Node")), names=("seeds", "labels"))
            for name, ids in splits.items()
        }
        sets.append(items[None] if None in items else HeteroItemSet(items))
    return OnDiskTask(metadata, *sets)


class DatasetWriter:
    """Writes a dataset's node names, features and tasks into a folder. The graph is written separately."""

    def __init__(self, writer: FolderWriter, name: str | None) -> None:
        self._writer = writer
        writer.meta.update(name=name, node_names=[], features=[], tasks=[], notes=[])

    def add_names(self, node_type: TypeName, names: Any) -> None:
        """Store a type's node names: the Arrow array of a `NodeNames`, indexed by node ID, or ``None``."""
        if names is None:
            return
        entries, parts = self._writer.meta["node_names"], parts_of(names)
        prefix = f"node_names/{len(entries)}"
        if len(parts) == 1:
            entries.append({"type": node_type, "text": self._add_column(prefix, names)})
        else:
            self._writer.version = max(self._writer.version, _TABLES_VERSION)
            are_text = [self._add_column(f"{prefix}/{i}", part) for i, part in enumerate(parts)]
            entries.append({"type": node_type, "text": are_text})

    def add_lookup(self, group: str, node_type: TypeName, column: str, names: Any) -> None:
        """Store a column's ``"categories"`` or ``"text"``: an Arrow array of int64 or large strings."""
        self._writer.version = max(self._writer.version, _TABLES_VERSION)
        entries = self._writer.meta.setdefault(group, [])
        entries.append({"type": node_type, "name": column, "text": self._add_column(f"{group}/{len(entries)}", names)})

    def _add_column(self, prefix: str, names: Any) -> bool:
        """Store int64 or large strings, and return whether they are strings."""
        from gbpipes.datasets.readers.cells import offsets_of

        is_text = str(names.type) != "int64"
        if is_text:
            offsets = offsets_of(names).astype(np.int64)
            self._writer.add(f"{prefix}/offsets", offsets - offsets[0])
            utf8 = np.frombuffer(names.buffers()[2] or b"", np.uint8)
            self._writer.add(f"{prefix}/utf8", utf8[offsets[0] : offsets[-1]])
        else:
            self._writer.add(prefix, names.to_numpy())
        return is_text

    def add_feature(self, key: Any, feature: Feature) -> None:
        """Store a feature, which must implement ``count()``. Dense rows are copied a block at a time."""
        if isinstance(feature, SparseFeature):
            prefix = self._list_feature(key, feature.metadata(), sparse_width=feature.size()[0])
            for part, array in zip(_SPARSE_PARTS, csr_of(feature)):
                self._writer.add(f"{prefix}/{part}", array)
        else:
            count = feature.count()
            ranges = (torch.arange(i, min(i + _BLOCK_ROWS, count)) for i in range(0, max(count, 1), _BLOCK_ROWS))
            self.add_blocks(key, map(feature.read, ranges), feature.metadata())

    def add_blocks(self, key: Any, blocks: Iterable[torch.Tensor], metadata: dict[str, Any]) -> None:
        """Store a dense feature from one or more blocks of its rows."""
        rest = iter(blocks)
        first = next(rest)
        with self._writer.stream(self._list_feature(key, metadata), first.dtype, tuple(first.shape[1:])) as array:
            array.append(first)
            for block in rest:
                array.append(block)

    def _list_feature(self, key: Any, metadata: dict[str, Any], **more: Any) -> str:
        entries = self._writer.meta["features"]
        entries.append({"key": list(key), "metadata": metadata, **more})
        return f"features/{len(entries) - 1}"

    def add_task(self, task: Any) -> None:
        """Store a task's metadata and item sets."""
        entries = self._writer.meta["tasks"]
        entry: dict[str, Any] = {"metadata": task.metadata}
        for split in SPLITS:
            items = getattr(task, split)
            entry[split] = []
            for i, (name, own) in enumerate(({} if items is None else sets_by_type(items)).items()):
                columns = rows if isinstance(rows := own[:], tuple) else (rows,)
                entry[split].append({"type": name, "names": own.names, "columns": len(columns)})
                for j, column in enumerate(columns):
                    if not isinstance(column, torch.Tensor):
                        raise BadTypeError(f"Only tensors can be saved, but a {split} holds {describe(column)}.")
                    self._writer.add(f"tasks/{len(entries)}/{split}/{i}/{j}", column)
        entries.append(entry)


def load_dataset(folder: PathLike, *, mmap: bool = True, verify: bool = False) -> ArrayDataset:
    """Open a folder written by ``gbpipes convert``, `convert_files`, `ArrayDataset.save` or ``graph.save``.

    Arguments and errors are those of `load_graph`. A mapped feature of 256 MiB or more is a `DiskBasedFeature`.
    """
    stored = read_folder(folder, NEWEST_VERSIONS, mmap=mmap, verify=verify)
    graph = graph_of(stored, folder)
    names: dict[TypeName, NodeNames | None] = dict.fromkeys(csc_of(graph).schema.nodes)
    if stored.kind == "graph":
        return ArrayDataset(graph, name=as_path("The folder", folder).resolve().name, node_names=from_typed(names))
    try:
        for i, entry in enumerate(stored.meta["node_names"]):
            names[entry["type"]] = _names(NodeNames, stored, f"node_names/{i}", entry["text"])
        lookups: dict[str, Any] = {group: {} for group in _LOOKUPS}
        for group, kind in _LOOKUPS.items():
            for i, entry in enumerate(stored.meta.get(group, ())):
                columns = lookups[group].setdefault(entry["type"], {})
                columns[entry["name"]] = _names(kind, stored, f"{group}/{i}", entry["text"])
        features = {
            tuple(e["key"]): _feature(stored, f"features/{i}", e, mmap) for i, e in enumerate(stored.meta["features"])
        }
        tasks = [_task(stored, f"tasks/{i}", entry) for i, entry in enumerate(stored.meta["tasks"])]
        dataset = ArrayDataset(
            graph, features, tasks, name=stored.meta["name"], node_names=from_typed(names), **lookups
        )
        dataset.notes = stored.meta["notes"]
    except (KeyError, TypeError, ValueError) as error:
        raise BadFileError(f"The dataset in {folder} is damaged ({error!r}). Copy or convert it again.") from error
    return dataset


def _names(kind: type[NodeNames], stored: Stored, prefix: str, text: bool | list[bool]) -> NodeNames:
    columns = {f"{prefix}/{i}": own for i, own in enumerate(text)} if isinstance(text, list) else {prefix: text}
    arrays = [[f"{own}/offsets", f"{own}/utf8"] if is_text else [own] for own, is_text in columns.items()]
    return stored_names(kind, [[stored.arrays[name] for name in names] for names in arrays])


def _feature(stored: Stored, prefix: str, entry: dict[str, Any], mmap: bool) -> Feature:
    if "sparse_width" in entry:
        indptr, indices, values = (stored.arrays[f"{prefix}/{part}"] for part in _SPARSE_PARTS)
        if len(indices) != len(values) or not len(indptr):
            raise ValueError(f"the arrays of {prefix} do not agree")
        return unchecked_sparse(indptr, indices, values, entry["sparse_width"], entry["metadata"])
    table = stored.arrays[prefix]
    if mmap and table.nbytes >= _ON_DISK_FROM and hasattr(np, str(table.dtype).removeprefix("torch.")):
        return DiskBasedFeature(stored.files[prefix], entry["metadata"])
    return TorchBasedFeature(table, entry["metadata"])


def _task(stored: Stored, prefix: str, entry: dict[str, Any]) -> OnDiskTask:
    splits = []
    for split in SPLITS:
        sets = {
            part["type"]: ItemSet(
                tuple(stored.arrays[f"{prefix}/{split}/{i}/{j}"] for j in range(part["columns"])), part["names"]
            )
            for i, part in enumerate(entry[split])
        }
        splits.append(sets.get(None) if None in sets or not sets else HeteroItemSet(sets))
    return OnDiskTask(entry["metadata"], *splits)
