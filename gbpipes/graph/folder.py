"""Saving a graph as a folder of plain arrays, and opening it again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gbpipes.core.csc import Parts, format_version
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of, from_parts
from gbpipes.storage.folder import BadFileError, FolderWriter, PathLike, Stored, read_folder, write_folder

VERSIONS = {"graph": 1, "dataset": 1}
"""The kinds of folder that hold a graph, each with the version that is written unless the contents need a later."""
NEWEST_VERSIONS = {"graph": 2, "dataset": 2}

_ARRAYS = ("csc_indptr", "indices", "node_type_offset", "type_per_edge")
_TYPE_MAPS = ("node_type_to_id", "edge_type_to_id")
_ATTRIBUTES = ("node_attributes", "edge_attributes")


def save_graph(graph: FusedCSCSamplingGraph, folder: PathLike) -> None:
    """What ``graph.save`` does."""
    with write_folder(folder, "graph", VERSIONS["graph"]) as writer:
        add_graph(writer, graph)


def load_graph(folder: PathLike, *, mmap: bool = True, verify: bool = False) -> FusedCSCSamplingGraph:
    """Open the graph in a folder written by ``graph.save`` or ``gbpipes convert``. The folder may be read-only.

    A missing, cut or newer file gets an error that names it. Changing the graph never changes the files.

    Args:
        folder: Where the graph was saved.
        mmap: Map the arrays, which takes no time and no private memory, instead of reading them.
        verify: Also read every file, to compare it with its checksum.

    >>> import gbpipes as gb, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     gb.from_edges(([0, 1], [1, 2])).save(folder)
    ...     load_graph(folder, mmap=False).num_edges
    2
    """
    return graph_of(read_folder(folder, NEWEST_VERSIONS, mmap=mmap, verify=verify), folder)


def add_graph(writer: FolderWriter, graph: FusedCSCSamplingGraph) -> None:
    """Put a graph in a folder that is being written."""
    parts = csc_of(graph).current_parts()._asdict()
    for part in _ARRAYS:
        if parts[part] is not None:
            writer.add(part, parts[part])
    for part in _ATTRIBUTES:
        for name, values in (parts[part] or {}).items():
            writer.add(f"{part}/{name}", values)
    describe_graph(writer, parts)


def describe_graph(writer: FolderWriter, parts: Mapping[str, Any]) -> None:
    """Record the parts of a graph that are not arrays. Of the attributes, only the names are needed."""
    writer.meta["graph"] = {
        "edge_order_lost": parts["edge_order_lost"],
        **{part: parts[part] for part in _TYPE_MAPS},
        **{part: None if parts[part] is None else list(parts[part]) for part in _ATTRIBUTES},
    }
    if info := parts.get("attribute_info"):
        writer.meta["graph"]["attribute_info"] = info
        writer.version = max(writer.version, format_version(info))


def graph_of(stored: Stored, folder: PathLike) -> FusedCSCSamplingGraph:
    """The graph among a folder's contents."""
    try:
        meta = stored.meta["graph"]
        parts: dict[str, Any] = {part: stored.arrays.get(part) for part in _ARRAYS}
        parts.update({part: meta[part] for part in _TYPE_MAPS})
        parts["edge_order_lost"] = bool(meta["edge_order_lost"])
        parts["attribute_info"] = meta.get("attribute_info")
        for part in _ATTRIBUTES:
            if meta[part] is not None:
                parts[part] = {name: stored.arrays[f"{part}/{name}"] for name in meta[part]}
        return from_parts(Parts(**parts))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadFileError(f"The graph in {folder} is damaged: {error} Copy or save the folder again.") from error
