"""Finding the preprocessed features that ``update`` has written to, which a rebuild would lose."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from gbpipes.datasets.ondisk_metadata import METADATA, Source, read_yaml
from gbpipes.datasets.ondisk_sources import STAMP, Facts, read_stamp
from gbpipes.storage.npy import map_npy

_CHUNK_BYTES = 16 << 20


def updated_features(source: Source, facts: Facts, folder: Path, copies: list[Path]) -> list[Path]:
    """The feature files in the preprocessed ``folder`` that were changed after it was made.

    ``facts`` describes the source files as they are now, and ``copies`` has a fresh copy of each of their features.
    """
    try:
        old = read_yaml(folder / METADATA).get("feature_data") or ()
        made, stamped = (folder / METADATA).stat().st_mtime_ns, read_stamp(folder / STAMP)["files"]
    except (FileNotFoundError, ValueError):  # it could not have been opened either
        return []
    new = {_key(entry): (entry["path"], copy) for entry, copy in zip(source.data.get("feature_data") or (), copies)}
    updated = []
    for entry in old:
        path = source.folder / entry["path"]
        if path.suffix != ".npy" or not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
            continue
        name, copy = new.get(_key(entry), ("", None))
        # A copied dataset has new times, so they decide only where the source is no guide.
        same_source = copy is not None and stamped.get(name, [None])[-1] == facts[name][-1] and copy.name == path.name
        if (same_source or path.stat().st_mtime_ns > made) and not (copy and _same_rows(path, copy)):
            updated.append(path)
    return updated


def _key(entry: dict[str, Any]) -> tuple[Any, ...]:
    return entry.get("domain"), entry.get("type"), entry.get("name")


def _same_rows(first: Path, second: Path) -> bool:
    try:
        a, b = map_npy(first), map_npy(second)
    except ValueError:
        return False
    if a.nbytes != b.nbytes or not a.ndim:
        return False
    step = max(1, _CHUNK_BYTES // max(1, a[:1].nbytes))
    return all(a[i : i + step].tobytes() == b[i : i + step].tobytes() for i in range(0, len(a), step))
