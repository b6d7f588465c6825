"""Telling whether a dataset's source files have changed, without reading the large ones every time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from gbpipes.core.progress import Progress
from gbpipes.storage.folder import BadFileError

STAMP = "gbpipes_sources.json"
"""The stamp file of a folder that gbpipes preprocessed: the options, and each source file's size, time and MD5."""
_VERSION = 1
_ALWAYS_READ = 1 << 20  # bytes. A small file can be rewritten within one tick of the file system's clock.

Facts = dict[str, list[Any]]


def survey(dataset: Path, names: Iterable[str], known: Facts) -> Facts:
    """Each file's ``[size, time, MD5]``, by name. A large file whose size and time are as ``known`` is not read."""
    stats = {name: (dataset / name).stat() for name in names}
    facts: Facts = {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}
    trusted = {name for name, now in facts.items() if now[0] > _ALWAYS_READ and known.get(name, [])[:2] == now}
    unread = sum(facts[name][0] for name in facts.keys() - trusted)
    with Progress(f"Checking {dataset.name}", unread, "B", True) as bar:
        for name in facts:
            md5 = hashlib.md5(usedforsecurity=False)  # the checksum that GraphBolt records
            facts[name].append(known[name][2] if name in trusted else file_digest(dataset / name, md5, bar))
    return facts


def file_digest(path: Path, digest: Any, bar: Progress) -> str:
    """Feed a file to a new hashlib object, and return the result in hexadecimal."""
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            bar.add(len(block))
    return str(digest.hexdigest())


def read_stamp(path: Path) -> dict[str, Any]:
    """The stamp's ``options`` and ``files``, which are empty if it is missing or damaged."""
    stamp = _read_json(path)
    if stamp.get("version", _VERSION) != _VERSION:
        raise BadFileError(
            f"{path} has version {stamp['version']}, but this gbpipes reads version {_VERSION}. Upgrade gbpipes."
        )
    return {"options": {}, "files": {}, **stamp}


def write_stamp(path: Path, options: dict[str, Any], files: Facts) -> None:
    """Write a stamp, atomically."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(json.dumps({"version": _VERSION, "options": options, "files": files}, indent=1))
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def ours_is_current(dataset: Path, folder: Path, names: list[str], options: dict[str, Any]) -> bool:
    """Whether we preprocessed these very files into ``folder``, with these options."""
    stamp = read_stamp(folder / STAMP)
    digests = {name: facts[2] for name, facts in stamp["files"].items()}
    return stamp["options"] == options and _match(dataset, names, digests, stamp["files"])


def graphbolts_is_current(dataset: Path, folder: Path, names: list[str]) -> bool:
    """Whether GraphBolt preprocessed these very files into ``folder``, wherever the dataset was then."""
    recorded = {key.replace("\\", "/"): value for key, value in _read_json(folder / "dataset_hash_value.txt").items()}
    roots = [key.removesuffix("metadata.yaml") for key in recorded if PurePosixPath(key).name == "metadata.yaml"]
    root = min(roots, key=len, default="")
    digests = {name: recorded.get(root + Path(os.path.normpath(name)).as_posix()) for name in names}
    return _match(dataset, names, digests, {})


def _match(dataset: Path, names: list[str], digests: dict[str, Any], stamped: Facts) -> bool:
    if not all(digests.get(name) for name in names):
        return False
    memo = _memo_path(dataset)
    known = {**stamped, **_read_json(memo).get("files", {})}
    facts = survey(dataset, names, known)
    if any(now[0] > _ALWAYS_READ and now != known.get(name) for name, now in facts.items()):
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            write_stamp(memo, {}, {**known, **facts})
    return all(facts[name][2] == digests[name] for name in names)


def _memo_path(dataset: Path) -> Path:
    """Where checksums are remembered. A dataset may be read-only, and GraphBolt rebuilds one that gains a file."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    name = hashlib.sha256(os.fsencode(dataset.resolve())).hexdigest()[:32]
    return cache / "gbpipes" / f"checksums-{_VERSION}" / f"{name}.json"


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
