"""The Open Graph Benchmark's datasets for node and link tasks, from its objects or its raw files."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, as_path, check_flag, describe, gb_warning, import_pyarrow
from gbpipes.core.types import (
    TypeName,
    as_id_vector,
    as_tensor,
    ends_of,
    from_typed,
    of_type,
    reverse_type,
    to_typed,
    type_name,
)
from gbpipes.graph.edges import from_edges
from gbpipes.interop.ogb_links import is_link_split, link_task, read_split

if TYPE_CHECKING:
    from gbpipes.datasets.array_dataset import ArrayDataset

# Each of OGB's datasets has a split of its own name, which survives renaming its folder.
_STORED_ONE_WAY = {"sales_ranking": "products", "species": "proteins"}  # OGB's loader adds their reverse edges
_STORED_WHOLE = "time"  # arxiv, mag and papers100M
_LINKS_STORED_ONE_WAY = {"throughput", "time", "target"}  # ppa, collab and ddi, whose splits hold "edge"
_LINKS_STORED_WHOLE = "spatial"  # vessel
_ENTITY = "entity"


@dataclasses.dataclass
class _Contents:
    """A dataset's arrays, by type."""

    name: str | None
    counts: dict[TypeName, int] = dataclasses.field(default_factory=dict)
    edges: dict[TypeName, Any] = dataclasses.field(default_factory=dict)
    features: dict[tuple[str, TypeName, str], Any] = dataclasses.field(default_factory=dict)
    labels: dict[TypeName, Any] = dataclasses.field(default_factory=dict)
    splits: dict[TypeName, list[Any]] = dataclasses.field(default_factory=dict)
    links: Any = None
    """For a link dataset, what ``get_edge_split()`` returns."""

    def add(self, key: str, value: Any, of: TypeName = None) -> None:
        """Keep an array, or a dict of them by type, that OGB calls such as ``node_year`` or ``edge_feat_dict``."""
        domain, _, name = key.replace("-", "_").removesuffix("_dict").partition("_")
        if domain in ("node", "edge") and name not in ("", "index"):
            for kind, values in (value if isinstance(value, dict) else {of: value}).items():
                if values is not None:
                    self.features[domain, type_name(kind), name] = values


def from_ogb(dataset: Any, *, undirected: bool | None = None, split: str | None = None) -> ArrayDataset:
    """Convert one of OGB's node or link datasets, with its official split. The result is held in memory.

    Features are named ``"feat"``, labels ``"label"``, and other arrays as in OGB, such as ``"year"``. One class a
    node becomes an int64 vector, with -1 for none.

    A link task's sets hold (N, 2) ``seeds``. Where OGB has negatives, they follow the positives, and ``labels`` is 1
    or 0. Where each positive has negatives of its own, ``indexes`` is equal among the pairs that are ranked together.
    A knowledge graph has an edge type for each relation.

    Args:
        dataset: A ``NodePropPredDataset`` or ``LinkPropPredDataset``, its PyG or DGL form, or the folder that holds
            ``raw`` and ``split``. A folder needs no ``ogb`` package.
        undirected: Add each edge's reverse. By default only where OGB's loader would, and has not yet: for a
            folder of ogbn-products, ogbn-proteins, ogbl-ppa, ogbl-collab or ogbl-ddi, known by its split.
        split: The split's name, if there are several.
    """
    from gbpipes.datasets.array_dataset import FEATURES, LABELS, ArrayDataset, node_task

    if not isinstance(split, str | None):
        raise BadTypeError(f"split must be a name such as 'time', but is {describe(split)}.")
    if undirected is not None:
        check_flag("undirected", undirected)
    is_folder = isinstance(dataset, (str, os.PathLike))
    found = _read_folder(as_path("dataset", dataset), split) if is_folder else _read_object(dataset, split)
    if undirected is None and is_folder:
        folder = as_path("dataset", dataset)
        undirected = _is_stored_one_way(folder) if found.links is None else _has_links_one_way(folder, found.links)
    undirected = bool(undirected)
    relations = _type_by_relation(found)
    graph = from_edges(from_typed(found.edges), from_typed(found.counts), undirected=undirected)
    features = dict(found.features)
    for (domain, kind, name), values in found.features.items():
        if domain == "edge" and undirected and kind is not None and len(set(ends_of(kind))) == 2:
            features[domain, reverse_type(kind), name] = values
    labels = {kind: _labels(values) for kind, values in found.labels.items()}
    features.update({("node", kind, LABELS): values for kind, values in labels.items()})
    checked = (FEATURES, LABELS, "species")
    _check_row_counts(found, {key: values for key, values in features.items() if key[2] in checked})
    if found.links is not None:
        return ArrayDataset(graph, features, [link_task(found.links, found.counts, relations)], name=found.name)
    splits = {kind: [as_id_vector("A split", ids) for ids in parts] for kind, parts in found.splits.items()}
    about: dict[str, Any] = {"name": "node_prediction"}
    if all(values.ndim == 1 and not values.is_floating_point() for values in labels.values()):
        about = {"name": "node_classification", "num_classes": 1 + max(int(values.max()) for values in labels.values())}
    return ArrayDataset(graph, features, [node_task(labels, splits, **about)], name=found.name)


def is_ogb_folder(path: Path) -> bool:
    """Whether ``path`` looks like one of OGB's datasets."""
    return (path / "raw").is_dir() and (path / "split").is_dir()


def _is_stored_one_way(folder: Path) -> bool:
    """Whether OGB's loader would add reverse edges. It looks that up by the dataset's name, which no file states."""
    splits = _split_names(folder)
    if _STORED_ONE_WAY.keys() & splits:
        return True
    names = {path.name.lower().replace("-", "_") for path in (folder, folder.resolve())}
    official = {f"ogbn_{name}" for name in _STORED_ONE_WAY.values()}
    one_way = bool(names & official)
    if _STORED_WHOLE not in splits or any(name.startswith(tuple(official)) for name in names):
        gb_warning(
            f"The splits {splits} of {folder} do not show which of OGB's datasets it is, so its edges were "
            f"{'given their reverses' if one_way else 'taken as they are'}. ogbn-products and ogbn-proteins store each "
            "edge one way only. Pass undirected=True to add the reverses, or undirected=False."
        )
    return one_way


def _has_links_one_way(folder: Path, links: Any) -> bool:
    """`_is_stored_one_way` for a link dataset. Citations and triples, whose splits name their ends, are directed."""
    splits = _split_names(folder)
    if not isinstance(links, dict) or "edge" not in links.get("train", ()) or _LINKS_STORED_WHOLE in splits:
        return False
    if _LINKS_STORED_ONE_WAY.isdisjoint(splits):
        gb_warning(
            f"The splits {splits} of {folder} do not show which of OGB's datasets it is, so its edges were taken as "
            "they are. ogbl-ppa, ogbl-collab and ogbl-ddi store each edge one way only. Pass undirected=True to add "
            "the reverses, or undirected=False."
        )
    return not _LINKS_STORED_ONE_WAY.isdisjoint(splits)


def _type_by_relation(found: _Contents) -> dict[int, TypeName]:
    """The edge type for each relation number of a knowledge graph. An untyped one is given those types here."""
    if not isinstance(found.links, dict) or "relation" not in found.links.get("train", ()):
        return {}
    numbers = {kind: np.asarray(found.features.get(("edge", kind, "reltype"), ())).ravel() for kind in found.edges}
    if any(len(numbers[kind]) != len(ends[0]) for kind, ends in found.edges.items()):
        raise BadValueError("The split has relations, but the edges have no edge_reltype each. Unpack it again.")
    if None not in numbers:
        return {int(own[0]): kind for kind, own in numbers.items() if len(own)}
    _check_row_counts(found, found.features)
    order = np.argsort(numbers[None], kind="stable")
    present, starts = np.unique(numbers[None][order], return_index=True)
    groups = dict(zip(present.tolist(), np.split(order, starts[1:])))
    held_out = (np.unique(np.asarray(part.get("relation", ()))).tolist() for part in found.links.values())
    groups |= {number: order[:0] for part in held_out for number in part if number not in groups}
    types: dict[int, TypeName] = {number: f"{_ENTITY}:{number}:{_ENTITY}" for number in groups}
    ends, features = [np.asarray(end) for end in found.edges[None]], found.features
    found.counts = {_ENTITY: found.counts[None]}
    found.edges = {types[number]: (ends[0][rows], ends[1][rows]) for number, rows in groups.items()}
    found.features = {("node", _ENTITY, key[2]): values for key, values in features.items() if key[0] == "node"}
    for (domain, _, name), values in features.items():
        if domain == "edge":
            found.features |= {(domain, types[number], name): values[rows] for number, rows in groups.items()}
    return types


def _split_names(folder: Path) -> list[str]:
    return sorted(path.name for path in (folder / "split").iterdir() if path.is_dir())


def _check_row_counts(found: _Contents, arrays: dict[tuple[str, TypeName, str], Any]) -> None:
    """Refuse arrays with the wrong number of rows: a file cut short at the end of a line reads like a whole one."""
    counts = {("node", kind): count for kind, count in found.counts.items()}
    counts |= {("edge", kind): len(ends[0]) for kind, ends in found.edges.items()}
    for (domain, kind, name), values in arrays.items():
        if (domain, kind) in counts and tuple(np.shape(values)[:1]) != (counts[domain, kind],):
            raise BadValueError(
                f"The dataset has {counts[domain, kind]:,} {domain}s{of_type(kind)}, but their {name!r} is "
                f"{describe(values)}. Download or unpack it again."
            )


def _labels(values: Any) -> torch.Tensor:
    labels = as_tensor("The labels", values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.is_floating_point() and bool(((labels == labels.floor()) | labels.isnan()).all()):
        labels = labels.nan_to_num(-1).long()
    return labels.contiguous()


def _read_object(dataset: Any, split: str | None) -> _Contents:
    from gbpipes.datasets.base import official_split

    has_links = hasattr(dataset, "get_edge_split")
    needed = "get_edge_split" if has_links else "get_idx_split", "__len__", "__getitem__"
    is_one = all(hasattr(dataset, name) for name in needed) and len(dataset) == 1
    found = _Contents(getattr(dataset, "name", None))
    item: Any = dataset[0] if is_one else None
    graph, labels = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
    if not (isinstance(graph, dict) or hasattr(graph, "canonical_etypes") or hasattr(graph, "to_dict")):
        raise BadTypeError(
            f"from_ogb takes one of OGB's datasets for link or node tasks or its folder, not {describe(dataset)}."
        )
    if hasattr(graph, "canonical_etypes"):
        graph = _dict_of_dgl(graph, typed=isinstance(labels, dict) or (has_links and len(graph.canonical_etypes) > 1))
    elif not isinstance(graph, dict):  # PyG's Data
        renamed = {
            "x": "node_feat",
            "x_dict": "node_feat_dict",
            "edge_attr": "edge_feat",
            "edge_attr_dict": "edge_feat_dict",
        }
        graph = {"num_nodes": None if "num_nodes_dict" in graph else graph.num_nodes, **graph.to_dict()}
        graph = {renamed.get(key, key): value for key, value in graph.items()}
        labels = graph.get("y_dict", graph.get("y"))
    counts = to_typed(graph.get("num_nodes_dict", graph.get("num_nodes")))
    found.counts = {kind: int(count) for kind, count in counts.items()}
    found.edges = {type_name(k): v for k, v in to_typed(graph.get("edge_index_dict", graph.get("edge_index"))).items()}
    for key, value in graph.items():
        found.add(key, value)
    found.labels = to_typed(labels)
    for part, held in ("num_nodes", found.counts), ("edge_index", found.edges), ("labels", found.labels or has_links):
        if not held:
            raise BadValueError(f"The dataset's graph has no {part}. from_ogb takes OGB's node and link datasets.")
    if has_links:
        found.links = dataset.get_edge_split(*([] if split is None else [split]))
        return found
    parts = [to_typed(part) for part in official_split(dataset.get_idx_split(*([] if split is None else [split])))]
    if any(part.keys() != parts[0].keys() or part.keys() - found.labels.keys() for part in parts):
        types = [list(part) for part in parts]
        raise BadValueError(f"The split's parts have the types {types}, but the labels have {list(found.labels)}.")
    found.splits = {kind: [part[kind] for part in parts] for kind in parts[0]}
    return found


def _dict_of_dgl(graph: Any, typed: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"num_nodes_dict": {}, "edge_index_dict": {}}
    for domain, kinds, views in (("node", graph.ntypes, graph.nodes), ("edge", graph.canonical_etypes, graph.edges)):
        for kind in kinds:
            key = kind if typed else None
            if domain == "node":
                found["num_nodes_dict"][key] = graph.num_nodes(kind)
            else:
                found["edge_index_dict"][key] = graph.edges(etype=kind)
            for name, values in views[kind].data.items():
                found.setdefault(f"{domain}_{name}", {})[key] = values
    return found


def _read_folder(folder: Path, split: str | None) -> _Contents:
    from gbpipes.datasets.base import OGB_SPLITS
    from gbpipes.datasets.readers.arrays import load_numpy

    if not is_ogb_folder(folder):
        raise FileNotFoundError(f"{folder} is not one of OGB's datasets, which have the folders raw and split.")
    raw, found = folder / "raw", _Contents(folder.resolve().name)
    choices = _split_names(folder)
    if split not in choices and not (split is None and len(choices) == 1):
        raise BadValueError(f"split must be one of {choices} in {folder}, but is {split!r}.")
    chosen = folder / "split" / (split or choices[0])
    has_links = is_link_split(chosen) and not any(raw.glob("node-label*"))
    if (raw / "data.npz").exists():
        arrays: Any = load_numpy(raw / "data.npz")
        found.counts, found.edges = {None: int(arrays["num_nodes_list"][0])}, {None: arrays["edge_index"]}
        for key, value in arrays.items():
            found.add(key, value)
        found.labels = {} if has_links else {None: load_numpy(raw / "node-label.npz")["node_label"]}
    elif (raw / "relations").is_dir():
        names, counts = _read_csv(raw / "num-node-dict", header=True)
        found.counts = dict(zip(names, counts[0].tolist()))
        for relation in sorted((raw / "relations").glob("*___*___*")):
            _read_csv_files(found, relation, relation.name.replace("___", ":"))
        for node_type in (*raw.glob("node-feat/*"), *raw.glob("node-label/*")):
            _read_csv_files(found, node_type, node_type.name)
    else:
        found.counts = {None: int(_read_csv(raw / "num-node-list")[1][0, 0])}
        _read_csv_files(found, raw, None)
    if not found.edges or not (found.labels or has_links):
        raise FileNotFoundError(f"{raw} lacks edge.csv.gz or node-label.csv.gz. Only link and node tasks can be read.")
    found.links = read_split(chosen) if has_links else None
    for kind in found.labels:
        place = chosen / (kind or "")
        found.splits[kind] = [_read_csv(place / part)[1][:, 0] for part in OGB_SPLITS]
    return found


def _read_csv_files(found: _Contents, folder: Path, kind: TypeName) -> None:
    for stem in sorted({path.name.split(".")[0] for path in folder.glob("*.csv*")}):
        if stem == "edge":
            ends = found.edges[kind] = _read_csv(folder / stem)[1].T
            if any(folder.glob("num-edge-list.csv*")):
                stated = int(_read_csv(folder / "num-edge-list")[1].sum())
                if ends.shape[1] != stated:
                    raise BadValueError(
                        f"{folder} should have {stated:,} edges, but has {ends.shape[1]:,}. Unpack the dataset again."
                    )
        elif stem == "node-label":
            found.labels[kind] = _read_csv(folder / stem)[1]
        elif stem == "species":  # in ogbn-proteins, which OGB's loader calls node_species
            found.add("node_species", _read_csv(folder / stem)[1], kind)
        elif stem.startswith(("node", "edge")):
            found.add(stem, _read_csv(folder / stem)[1], kind)


def _read_csv(stem: Path, header: bool = False) -> tuple[list[str], Any]:
    """The names and the numbers in one of OGB's tables, as int64 or else float32."""
    pa = import_pyarrow()
    import pyarrow.csv

    from gbpipes.storage.folder import BadFileError

    path = stem.with_suffix(".csv") if stem.with_suffix(".csv").exists() else stem.with_suffix(".csv.gz")
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}. Unpack the dataset again.")
    try:
        table = pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(autogenerate_column_names=not header))
        whole = all(pa.types.is_integer(column.type) and not column.null_count for column in table.columns)
        values = np.empty(table.shape, np.int64 if whole else np.float32)
        for i, column in enumerate(table.columns):
            values[:, i] = column.to_numpy()
    except (ValueError, OSError) as error:
        raise BadFileError(f"{path} is not a whole table of numbers ({error}). Unpack the dataset again.") from None
    return table.column_names, values
