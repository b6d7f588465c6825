"""Converting files of edges and nodes, of any size, to a dataset folder."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from gbpipes.core.errors import BadValueError, as_path, check_choice, check_flag, check_int
from gbpipes.core.types import TypeName, from_typed, of_type
from gbpipes.datasets.array_dataset import (
    FEATURES,
    LABELS,
    ArrayDataset,
    DatasetWriter,
    checked_name,
    load_dataset,
    node_task,
)
from gbpipes.datasets.external_sort import write_graph
from gbpipes.datasets.node_table import POLICIES
from gbpipes.datasets.notes import Notes, counted
from gbpipes.datasets.splits import DEFAULT_FRACTIONS, checked_fractions, split_nodes
from gbpipes.graph.folder import VERSIONS
from gbpipes.storage.folder import BadFileError, PathLike, write_folder

if TYPE_CHECKING:
    from gbpipes.datasets.readers.joining import Join
    from gbpipes.datasets.readers.scan import Scan


def convert_files(
    edges: Any,
    folder: PathLike,
    *,
    nodes: Any = None,
    split: Sequence[float] = DEFAULT_FRACTIONS,
    seed: int = 0,
    on_missing: str = "warn",
    on_unknown: str = "add",
    name: str | None = None,
    undirected: bool = False,
    relabel: bool | Mapping[str, bool] | None = None,
    num_nodes: int | Mapping[str, int] | None = None,
    progress: bool = True,
    **edge_options: Any,
) -> ArrayDataset:
    """Write a dataset folder from files of edges and nodes, and open it. ``gbpipes convert`` does the same.

    The graph is the one that `read_edges` gives. Memory grows with the nodes and their names, but not with the
    edges or dense features, which pass through temporary files in the folder. If this fails or is killed,
    whatever the folder held is still there.

    Args:
        edges: As the ``path`` of `read_edges`.
        folder: Where to write.
        nodes: A file that `read_nodes` can read, or a list of them; for a typed graph, a dict of those by type. A
            file may be a dict with its ``"path"``, its column and text options, and the ``"name"`` of its features.
            A type's first features are named ``"feat"`` by default, and its labels are ``"label"``.
        split: The fractions of the labelled nodes for training, validation and testing.
        seed: The random seed of the split.
        on_missing: As in `read_nodes`.
        on_unknown: As in `read_nodes`, or ``"add"`` to keep nodes that no edge has.
        name: The dataset's name. By default the folder's.
        undirected, relabel, num_nodes, **edge_options: As in `read_edges`.
        progress: Show progress bars for steps that take a while.
    """
    from gbpipes.datasets.readers.scan import Scan

    shares, seed, show = checked_fractions(split), check_int("seed", seed), check_flag("progress", progress)
    adding = check_choice("on_unknown", on_unknown, ("add", *POLICIES)) == "add"
    policies = check_choice("on_missing", on_missing, POLICIES), "warn" if adding else on_unknown
    files, notes, name = _node_files(nodes), Notes(), checked_name(name)
    if files and None not in files and not isinstance(edges, Mapping) and edge_options.get("relation") is None:
        raise BadValueError(f"The files of nodes have the types {list(files)}, but the edges have no types.")
    listed = {key: [{k: v for k, v in file.items() if k != "name"} for file in own] for key, own in files.items()}
    with write_folder(folder, "dataset", VERSIONS["dataset"]) as writer:
        scan = Scan(
            edges,
            edge_options,
            notes,
            undirected=undirected,
            relabel=relabel,
            num_nodes=num_nodes,
            nodes=from_typed(listed) if adding and listed else None,
            progress=show,
            scratch=writer.scratch,
        )
        files = scan.by_node_type("nodes", from_typed(files) or None, list(scan.counts))
        parts = DatasetWriter(writer, as_path("The folder", folder).resolve().name if name is None else name)
        for node_type, names in scan.names.items():
            parts.add_names(node_type, names)
        labelled = False
        # A name for each, since an earlier file's rows may still be mapped, and Windows cannot delete those.
        scratches = (writer.scratch / f"rows-{number}" for number in itertools.count())
        for node_type, own in files.items():  # before the long sort, so that a mistake shows early
            joins = (_join(file, node_type, scan, policies, notes, show, next(scratches)) for file in own)
            labelled |= _add_nodes(parts, node_type, zip(own, joins), shares, seed)
        if not labelled and (tuple(shares), seed) != (DEFAULT_FRACTIONS, 0):
            notes.doubt("Nothing was split, as no labels were read. Give a file of nodes, and its column as label=.")
        write_graph(writer, scan, show)
        writer.meta["notes"] = notes.finish()
    return load_dataset(folder)


def _node_files(nodes: Any) -> dict[TypeName, list[dict[str, Any]]]:
    """The ``nodes`` argument as a list of files for each node type. A file is a dict of its path and options."""
    from gbpipes.datasets.readers.node_files import COLUMN_OPTIONS, kind_of
    from gbpipes.datasets.readers.options import as_list, take_text_options

    given = nodes if isinstance(nodes, Mapping) and "path" not in nodes else {None: nodes}
    files = {
        key: [dict(file) if isinstance(file, Mapping) else {"path": file} for file in as_list(own)]
        for key, own in given.items()
    }
    for file in itertools.chain(*files.values()):
        file["path"] = as_path("A file of nodes", file.get("path"))
        kind_of(file["path"])
        checked_name(file.get("name"))
        take_text_options(file, ("path", "name", *COLUMN_OPTIONS))
    return {key: own for key, own in files.items() if own}


def _join(
    file: dict[str, Any],
    node_type: TypeName,
    scan: Scan,
    policies: tuple[str, str],
    notes: Notes,
    show: bool,
    scratch: Path,
) -> Join:
    from gbpipes.datasets.readers.joining import Join
    from gbpipes.datasets.readers.node_files import read_rows

    path, options = file["path"], {key: value for key, value in file.items() if key not in ("path", "name")}
    rows = read_rows(path, options, notes, show, scratch)
    count, added = scan.counts[node_type], scan.num_added.get(node_type, 0)
    join = Join(path, rows, node_type, scan.names[node_type], count, policies, notes)
    if added:
        notes.fact(f"Kept {counted(added, 'node')}{of_type(node_type)} that no edge has.")
    if 0 < count - added == len(join.missing) and rows.count == added:
        raise BadFileError(f"No row of {path} is about a node that the edges have. Name its column of IDs with id=.")
    return join


def _add_nodes(parts: DatasetWriter, node_type: TypeName, joins: Any, shares: list[float], seed: int) -> bool:
    """Add a type's features and labels, and say whether it has labels."""
    used: set[str] = set()

    def key(name: str, path: Path) -> tuple[str, TypeName, str]:
        if name in used:
            remedy = "Pass label=False for one file." if name == LABELS else "Give the file another name."
            raise BadValueError(f"{path} gives a second {name!r}{of_type(node_type)}. {remedy}")
        used.add(name)
        return "node", node_type, name

    for file, join in joins:
        if join.rows.features is not None:
            name = file.get("name") or (FEATURES if FEATURES not in used else file["path"].name.split(".")[0])
            sparse, columns = join.sparse_features(), join.rows.feature_names
            if sparse is not None:
                parts.add_feature(key(name, file["path"]), sparse)
            else:
                parts.add_blocks(key(name, file["path"]), join.dense_blocks(), {"columns": columns} if columns else {})
        elif file.get("name") is not None:
            raise BadValueError(
                f"name is {file['name']!r}, but {file['path']} gives no features to name. Leave it out."
            )
        labels, classes = join.labels()
        if labels is not None:
            parts.add_blocks(key(LABELS, file["path"]), [labels], {})
            parts.add_task(_task(node_type, labels, classes, shares, seed))
    return LABELS in used


def _task(node_type: TypeName, labels: torch.Tensor, classes: Any, shares: list[float], seed: int) -> Any:
    split = split_nodes(len(labels), shares, labels=labels, stratify=classes is not None, seed=seed)
    about = {"name": "node_regression"}
    if classes is not None:
        about = {"name": "node_classification", "num_classes": len(classes), "classes": classes}  # type: ignore[dict-item]
    return node_task({node_type: labels}, {node_type: split}, **about)
