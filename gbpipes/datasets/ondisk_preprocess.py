"""Deciding whether a dataset needs preprocessing, and putting the result in place atomically."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import torch

from gbpipes._errors import BadValueError, as_path, check_flag
from gbpipes.datasets.folder import BadFileError, PathLike, locked, sync_folder
from gbpipes.datasets.ondisk_convert import GRAPH_FILE, convert, graph_of_source
from gbpipes.datasets.ondisk_graph import read_parts
from gbpipes.datasets.ondisk_metadata import METADATA, BadDatasetError, MissingDatasetError, Source, read_yaml
from gbpipes.datasets.ondisk_sources import (
    STAMP,
    graphbolts_is_current,
    ours_is_current,
    read_stamp,
    survey,
    write_stamp,
)
from gbpipes.datasets.progress import Progress
from gbpipes.graph.fused import FusedCSCSamplingGraph

PREPROCESSED = "preprocessed"
_BESIDE_GRAPHBOLTS = "gbpipes"


def preprocess_ondisk_dataset(
    dataset_dir: PathLike,
    include_original_edge_id: bool = False,
    force_preprocess: bool | None = None,
    auto_cast_to_optimal_dtype: bool = True,
) -> str:
    """Make a dataset ready to open, if it is not, and return the path of its preprocessed ``metadata.yaml``.

    The result goes to ``preprocessed/``. If GraphBolt's is there, that is used when it will do, and is never
    changed: ours then goes to ``preprocessed/gbpipes/``. A run that fails or is killed leaves the old result whole,
    and of several processes only the first does the work.

    Args:
        dataset_dir: A folder with a ``metadata.yaml``.
        include_original_edge_id: Keep each edge's row in its file as the edge attribute ``ORIGINAL_EDGE_ID``.
            It is kept anyway if there are edge features, which are read by it.
        force_preprocess: ``None`` rebuilds when a source file or an option has changed, ``True`` always, and
            ``False`` only when nothing is there.
        auto_cast_to_optimal_dtype: Store IDs and offsets as int32 where they fit.
    """
    dataset = as_path("The dataset's folder", dataset_dir)
    edge_ids = check_flag("include_original_edge_id", include_original_edge_id)
    auto_cast = check_flag("auto_cast_to_optimal_dtype", auto_cast_to_optimal_dtype)
    force = None if force_preprocess is None else check_flag("force_preprocess", force_preprocess)
    if not dataset.exists():
        raise MissingDatasetError(f"There is no dataset at {dataset}.")
    if not dataset.is_dir():
        raise BadDatasetError(f"A dataset is a folder that holds a {METADATA}, but {dataset} is a file.")
    with locked(dataset):
        return str(_prepared(dataset, edge_ids, auto_cast, force) / METADATA)


def _prepared(dataset: Path, edge_ids: bool, auto_cast: bool, force: bool | None) -> Path:
    top = dataset / PREPROCESSED
    _recover(top)
    is_foreign = top.is_dir() and any(top.iterdir()) and not (top / STAMP).exists()
    ours = top / _BESIDE_GRAPHBOLTS if is_foreign else top
    _recover(ours)
    existing = [folder for folder in (ours, top) if (folder / METADATA).is_file()]
    has_sources = (dataset / METADATA).is_file()
    if existing and not force and (force is False or not has_sources):
        read_stamp(existing[0] / STAMP)  # which refuses a newer format
        return existing[0]
    if not has_sources:
        raise MissingDatasetError(f"There is no {dataset / METADATA} to say what the dataset holds.")

    source = Source(dataset)
    options = {"include_original_edge_id": edge_ids, "auto_cast_to_optimal_dtype": auto_cast}
    if not force and ours in existing and ours_is_current(dataset, ours, source.names, options):
        return ours
    # Ours, once it exists, is what force_preprocess=False opens, so it must not be left out of date.
    if not force and is_foreign and existing == [top] and _graphbolts_will_do(source, top, edge_ids, auto_cast):
        return top
    try:
        _rebuild(source, ours, options)
    except OSError as error:
        if error.errno is None:
            raise
        remedy = " To open what is there already, pass force_preprocess=False." if existing else ""
        message = f"{dataset} needs preprocessing, which failed: {error.strerror}. Nothing was changed.{remedy}"
        raise type(error)(error.errno, message, error.filename) from error
    return ours


def _graphbolts_will_do(source: Source, folder: Path, edge_ids: bool, auto_cast: bool) -> bool:
    try:
        parts, _ = read_parts(folder / GRAPH_FILE, "meta")
        if parts is None or read_yaml(folder / METADATA).get("include_original_edge_id") != edge_ids:
            return False
    except (FileNotFoundError, BadFileError):
        return False
    if (parts.indices.dtype == torch.int32) != (auto_cast and len(parts.csc_indptr) <= 2**31):
        return False
    return graphbolts_is_current(source.folder, folder, source.names)


def rebuilt_graph(dataset: Path, path: Path, edge_ids: bool, auto_cast: bool) -> FusedCSCSamplingGraph | None:
    """The graph that GraphBolt stored at ``path``, built again in memory, if the files it came from are still there."""
    try:
        source = Source(dataset)
    except (FileNotFoundError, ValueError):
        return None
    names = [METADATA, os.path.relpath(path, dataset), *source.graph_paths]
    if not graphbolts_is_current(dataset, dataset / PREPROCESSED, names):
        return None
    with Progress(f"Building the graph of {dataset.name}", source.num_bytes(source.graph_paths), "B", True) as bar:
        return graph_of_source(source, edge_ids, auto_cast, bar)


def _rebuild(source: Source, folder: Path, options: dict[str, bool]) -> None:
    import yaml

    target, draft, old = _places(folder)
    for name in source.paths:
        if (source.folder / name).resolve().is_relative_to(target):
            raise BadValueError(f"The source file {name} is inside {folder}, which preprocessing replaces. Move it.")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        facts = survey(source.folder, source.names, {})  # first, so that a change in mid-run is noticed next time
        data = convert(source, draft, folder.relative_to(source.folder), *options.values())
        (draft / METADATA).write_text(yaml.safe_dump(data, sort_keys=False), encoding="utf-8")
        write_stamp(draft / STAMP, options, facts)
        for path in [*draft.rglob("*"), draft]:
            sync_folder(path)
        if target.exists():
            shutil.rmtree(old, ignore_errors=True)
            os.rename(target, old)
        os.rename(draft, target)
        sync_folder(target.parent)
    finally:
        _recover(folder)


def _places(folder: Path) -> tuple[Path, Path, Path]:
    """Where ``folder`` really is, where its successor is written, and where it waits while they change places."""
    target = folder.resolve()
    return target, target.with_name(f".{target.name}.draft"), target.with_name(f".{target.name}.old")


def _recover(folder: Path) -> None:
    """Undo or finish what an interrupted run began."""
    target, draft, old = _places(folder)
    if old.is_dir() and not target.exists():
        os.rename(old, target)
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)
