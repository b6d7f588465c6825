"""Deciding whether a dataset needs preprocessing, and putting the result in place atomically."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import shutil
import uuid
from pathlib import Path

import torch

from gbpipes.core.errors import BadValueError, as_path, check_flag, gb_warning
from gbpipes.core.progress import Progress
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
from gbpipes.datasets.ondisk_updates import updated_features
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.storage.drafts import drafts_of, lock_file, locked, new_draft, remove_abandoned_drafts
from gbpipes.storage.folder import BadFileError, PathLike, sync_folder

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
    and of several processes only the first does the work. A rebuild starts from the source files again: it warns of
    features that were updated on disk, and moves their files to ``preprocessed.updated/``.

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
    options = {"include_original_edge_id": edge_ids, "auto_cast_to_optimal_dtype": auto_cast}
    return str(_prepared(dataset, options, force) / METADATA)


def _prepared(dataset: Path, options: dict[str, bool], force: bool | None) -> Path:
    """The preprocessed folder, built if need be. An up-to-date one takes no lock, since it may be read-only."""
    top = dataset / PREPROCESSED
    with contextlib.suppress(OSError):
        if any(map(_has_leftovers, (top, top / _BESIDE_GRAPHBOLTS))):
            with locked(top.resolve()):
                _recover(top)
    ready = _ready(dataset, options, force)
    if ready is not None:
        return ready
    source = Source(dataset)
    try:
        with locked(top.resolve()):
            _recover(top)
            return _ready(dataset, options, force) or _rebuild(source, options, bool(force))
    except OSError as error:
        if error.errno is None:
            raise
        remedy = " To open what is there already, pass force_preprocess=False." if _existing(top) else ""
        message = f"{dataset} needs preprocessing, which failed: {error.strerror}. Nothing was changed.{remedy}"
        raise type(error)(error.errno, message, error.filename) from error


def _ours(top: Path) -> Path:
    """The folder for gbpipes' preprocessed files: ``top``, or a subfolder if GraphBolt's are in ``top``."""
    names = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        names = os.listdir(top)
    return top / _BESIDE_GRAPHBOLTS if names and STAMP not in names else top


def _existing(top: Path) -> list[Path]:
    """The preprocessed folders that exist, gbpipes' own first."""
    return [folder for folder in (_ours(top), top) if (folder / METADATA).is_file()]


def _ready(dataset: Path, options: dict[str, bool], force: bool | None) -> Path | None:
    """The preprocessed folder to open, or ``None`` if it must be rebuilt."""
    top = dataset / PREPROCESSED
    ours, existing, has_sources = _ours(top), _existing(top), (dataset / METADATA).is_file()
    if existing and not force and (force is False or not has_sources):
        read_stamp(existing[0] / STAMP)  # which refuses a newer format
        return existing[0]
    if not has_sources:
        raise MissingDatasetError(f"There is no {dataset / METADATA} to say what the dataset holds.")
    if force or not existing:
        return None
    source = Source(dataset)
    # Ours, once it exists, is what force_preprocess=False opens, so it must not be left out of date.
    if ours in existing:
        return ours if ours_is_current(dataset, ours, source.names, options) else None
    return top if _graphbolts_will_do(source, top, *options.values()) else None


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


def _rebuild(source: Source, options: dict[str, bool], force: bool) -> Path:
    import yaml

    dataset = source.folder
    top = dataset / PREPROCESSED
    folder = _ours(top)
    target = folder.resolve()
    for name in source.paths:
        if (dataset / name).resolve().is_relative_to(target):
            raise BadValueError(f"The source file {name} is inside {folder}, which preprocessing replaces. Move it.")
    with new_draft(target) as draft:
        facts = survey(dataset, source.names, {})  # first, so that a change in mid-run is noticed next time
        prefix = folder.relative_to(dataset)
        data = convert(source, draft, prefix, *options.values())
        (draft / METADATA).write_text(yaml.safe_dump(data, sort_keys=False), encoding="utf-8")
        write_stamp(draft / STAMP, options, facts)
        for path in [*draft.rglob("*"), draft]:
            sync_folder(path)
        stamp = {} if force else read_stamp(target / STAMP)
        if (stamp.get("options"), stamp.get("files")) == (options, facts) and (target / METADATA).is_file():
            return folder  # from a writer that the lock did not hold back
        copies = [draft / Path(entry["path"]).relative_to(prefix) for entry in data.get("feature_data") or ()]
        updated = [path for used in _existing(top)[:1] for path in updated_features(source, facts, used, copies)]
        kept = [path.relative_to(folder) for path in updated if path.is_relative_to(folder)]
        shelf = target.with_name(f"{target.name}.updated")
        if updated:
            fate = f"are moved to {shelf}, in place of any of the same names" if kept else "stay where they are"
            gb_warning(
                f"{dataset} is rebuilt from its source files, which lack the updates made to "
                f"{', '.join(str(path.relative_to(dataset)) for path in updated)}. The updated files {fate}. To go on "
                "with their values, copy them over the source files. force_preprocess=False prevents a rebuild."
            )
        old = target.with_name(f".{target.name}.old-{uuid.uuid4().hex}")
        try:
            _swap(draft, target, old)
            for name in map(str, kept):
                (shelf / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(old / name, shelf / name)
        finally:
            _finish_swap(target, old)
    return folder


def _swap(draft: Path, target: Path, old: Path) -> None:
    try:
        with contextlib.suppress(FileNotFoundError):
            os.rename(target, old)
    except PermissionError as error:
        reason = (
            f"{target} cannot be replaced ({error.strerror}). On Windows that is so while its files are open, so "
            "delete every dataset, graph and feature loaded from it, in all processes, and try again"
        )
        raise PermissionError(errno.EACCES, reason, error.filename) from error
    try:
        os.rename(draft, target)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):  # or else another writer has just put its own there
            raise
    sync_folder(target.parent)


def _finish_swap(target: Path, old: Path) -> None:
    if old.is_dir() and not target.exists():
        os.rename(old, target)
    shutil.rmtree(old, ignore_errors=True)


def _displaced(target: Path) -> list[Path]:
    """Old preprocessed folders, which were renamed aside while a new one was being moved to ``target``."""
    return list(target.parent.glob(f".{glob.escape(target.name)}.old*"))


def _has_leftovers(folder: Path) -> bool:
    """Whether a rebuild is under way, or was interrupted."""
    target = folder.resolve()
    return target.parent.is_dir() and bool(_displaced(target) or drafts_of(target) or lock_file(target).exists())


def _recover(top: Path) -> None:
    """Undo or finish what an interrupted run began."""
    for folder in filter(_has_leftovers, (top, top / _BESIDE_GRAPHBOLTS)):
        target = folder.resolve()
        for old in _displaced(target):
            _finish_swap(target, old)
        remove_abandoned_drafts(target)
