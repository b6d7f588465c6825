"""Turning the files that ``metadata.yaml`` lists into a graph and ``.npy`` arrays."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadValueError
from gbpipes.core.progress import Progress
from gbpipes.core.types import ORIGINAL_EDGE_ID, ends_of
from gbpipes.datasets.notes import Notes
from gbpipes.datasets.ondisk_graph import write_graph_file
from gbpipes.datasets.ondisk_metadata import Source
from gbpipes.graph.edges import build_graph
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of, from_parts
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.npy import map_npy, read_tensor, write_header, write_rows

GRAPH_FILE = "fused_csc_sampling_graph.pt"
_NODE_ID_COLUMNS = ("seeds", "seed_nodes", "node_pairs", "negative_srcs", "negative_dsts")
_CHUNK_BYTES = 16 << 20

Advance = Callable[[float], None]


def convert(source: Source, draft: Path, prefix: PurePath, edge_ids: bool, auto_cast: bool) -> dict[str, Any]:
    """Preprocess into the temporary folder ``draft``, later renamed to the subfolder ``prefix``. Returns its YAML."""
    dataset = source.folder
    with Progress(f"Preprocessing {dataset.name}", source.num_bytes(source.paths), "B", True) as bar:
        graph = graph_of_source(source, edge_ids, auto_cast, bar)
        write_graph_file(graph, draft / GRAPH_FILE, (dataset / prefix / GRAPH_FILE).absolute())
        id_dtype = graph.indices.numpy().dtype if auto_cast else None
        del graph

        data = copy.deepcopy({key: value for key, value in source.data.items() if key != "graph"})
        copier = _Copier(dataset, draft, bar)
        for entry, is_feature in _array_entries(data):
            holds_ids = not is_feature and entry.get("name") in _NODE_ID_COLUMNS
            name = copier.copy(entry["path"], entry["format"], is_feature, id_dtype if holds_ids else None)
            entry.update(path=(prefix / name).as_posix(), format="numpy" if name.suffix == ".npy" else "torch")
    data["graph_topology"] = {"type": "FusedCSCSamplingGraph", "path": (prefix / GRAPH_FILE).as_posix()}
    data["include_original_edge_id"] = edge_ids
    return data


def _array_entries(data: dict[str, Any]) -> list[tuple[dict[str, Any], bool]]:
    """Each dict that describes an array, and whether that is a feature and not a set's column."""
    entries = [(entry, True) for entry in data.get("feature_data") or ()]
    for task in data.get("tasks") or ():
        for split in ("train_set", "validation_set", "test_set"):
            entries += [(entry, False) for part in task.get(split) or () for entry in part["data"]]
    return list({id(entry): (entry, is_feature) for entry, is_feature in entries}.values())  # YAML has aliases


def graph_of_source(source: Source, edge_ids: bool, auto_cast: bool, bar: Progress) -> FusedCSCSamplingGraph:
    """Build the graph in memory. It has original edge IDs if they are asked for, or edge features need them."""
    dataset, raw, edge_ids = source.folder, source.graph, edge_ids or source.has_edge_features
    counts: Any = {entry.type: entry.num for entry in raw.nodes}
    edges: Any = {}
    for file in raw.edges:
        read = _csv_edges if file.format == "csv" else _numpy_edges
        sizes = [counts[end] for end in ends_of(file.type)]
        edges[file.type] = read(dataset / file.path, sizes, bar.part(source.num_bytes([file.path])))
    attributes: dict[str, dict[str, Any]] = {"node": {}, "edge": {}}
    for entry in raw.feature_data:
        values = read_tensor(dataset / entry.path, entry.format)
        attributes[entry.domain.value].setdefault(entry.name, {})[entry.type] = values
        bar.part(source.num_bytes([entry.path]))(1)
    if not source.typed:
        edges, counts = edges[None], counts[None]
    graph = build_graph(edges, counts, False, attributes["node"], attributes["edge"], wide=not auto_cast)

    kept, lost = dict(graph.edge_attributes or {}), False
    if not edge_ids and ORIGINAL_EDGE_ID not in attributes["edge"]:
        rows = kept.pop(ORIGINAL_EDGE_ID)
        lost = bool((rows[1:] <= rows[:-1]).any())
    parts = csc_of(graph).parts._replace(
        node_attributes=graph.node_attributes or None, edge_attributes=kept or None, edge_order_lost=lost
    )
    if parts.type_per_edge is not None:
        fitting = [d for d in (torch.uint8, torch.int16, torch.int32) if len(raw.edges) - 1 <= torch.iinfo(d).max]
        parts = parts._replace(type_per_edge=parts.type_per_edge.to(fitting[0] if auto_cast else torch.int64))
    return from_parts(parts)


def _csv_edges(path: Path, counts: list[int], advance: Advance) -> tuple[Array, Array]:
    from gbpipes.datasets.readers.cells import integers
    from gbpipes.datasets.readers.edge_files import EdgeFile

    dtype = np.int32 if max(counts) < 2**31 else np.int64
    notes, columns = Notes(), [[np.empty(0, dtype)], [np.empty(0, dtype)]]
    if path.stat().st_size:
        file = EdgeFile(path, {"weight": False, "time": False, "layout": "edges"}, notes, may_state_sizes=False)
        for chunk in file.chunks(False, advance):
            for end, count, column in zip(chunk.ends, counts, columns):
                ids, exact = integers(end.cells, zero_padded=True) if end.plain is None else (end.plain, np.True_)
                end.cells.refuse(~exact | (ids < 0) | (ids >= count), f"is not {_node_id(count)}")
                column.append(ids.astype(dtype))
    notes.finish()
    return np.concatenate(columns.pop(0)), np.concatenate(columns.pop(0))


def _numpy_edges(path: Path, counts: list[int], advance: Advance) -> tuple[Array, Array]:
    ends = map_npy(path, "c")
    if ends.ndim != 2 or len(ends) != 2 or (ends.size and ends.dtype.kind not in "iu"):
        raise BadValueError(
            f"{path} must hold integers of shape (2, E), but has shape {ends.shape} and dtype {ends.dtype}. "
            "Transpose an (E, 2) array."
        )
    for role, ids, count in zip(("source", "destination"), ends, counts):
        if len(ids) and not 0 <= ids.min() <= ids.max() < count:
            row = int(np.argmax((ids < 0) | (ids >= count)))
            raise BadValueError(f"Edge {row} of {path} has the {role} {ids[row]}, which is not {_node_id(count)}")
    advance(1)
    return ends[0], ends[1]


def _node_id(count: int) -> str:
    return f"the ID of one of the {count:,} nodes that metadata.yaml declares. IDs count from 0 within each type."


class _Copier:
    """Copies each array once, under its old relative path if that is free and stays inside the folder."""

    def __init__(self, dataset: Path, draft: Path, bar: Progress) -> None:
        self._dataset, self._draft, self._bar = dataset, draft, bar
        self._done: dict[Any, PurePath] = {}

    def copy(self, path: str, file_format: str, is_feature: bool, id_dtype: Any) -> PurePath:
        """Returns the copy's path within the folder. Each feature has a copy of its own, as it can be updated."""
        source = self._dataset / path
        job = (source, str(id_dtype), len(self._done) if is_feature else None)
        advance = self._bar.part(source.stat().st_size)
        if job not in self._done:
            self._done[job] = self._write(path, file_format, is_feature, id_dtype, advance)
        advance(1)
        return self._done[job]

    def _write(self, path: str, file_format: str, is_feature: bool, id_dtype: Any, advance: Advance) -> PurePath:
        source = self._dataset / path
        values: Any = map_npy(source) if file_format == "numpy" else read_tensor(source, file_format)
        if is_feature and values.ndim < 2:
            values = values.reshape(-1, 1)
        if values.dtype is torch.bfloat16:  # which NumPy lacks
            name = self._free_name(path, ".pt")
            torch.save(values, self._draft / name)
            return name
        array = np.asarray(values)
        dtype = id_dtype if id_dtype is not None and _fits(array, id_dtype) else array.dtype.newbyteorder("=")
        name, rows = self._free_name(path, ".npy"), np.atleast_1d(array)
        step = max(1, _CHUNK_BYTES // max(1, rows[:1].nbytes))
        with open(self._draft / name, "wb") as file:
            write_header(file, array.shape, dtype)
            for start in range(0, len(rows), step):
                write_rows(file, rows[start : start + step].astype(dtype, copy=False))
                advance(start / len(rows))
        return name

    def _free_name(self, path: str, suffix: str) -> PurePath:
        name = PurePath(os.path.normpath(path))
        if name.anchor or name.parts[0] == "..":
            name = PurePath("external", name.name)
        stem, number = name.stem, 1
        name = name.with_name(stem + suffix)
        while (self._draft / name).exists():
            number += 1
            name = name.with_name(f"{stem}-{number}{suffix}")
        (self._draft / name).parent.mkdir(parents=True, exist_ok=True)
        return name


def _fits(array: Array, dtype: Any) -> bool:
    if array.dtype.kind not in "iu" or array.ndim == 0:
        return False
    return not array.size or np.iinfo(dtype).min <= int(array.min()) <= int(array.max()) <= np.iinfo(dtype).max
