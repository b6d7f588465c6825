"""Writing to a place that other processes may be writing to.

Writers take turns by a lock. Not every network file system honours one, so each also works in a draft of its own: a
hidden folder whose name says which process owns it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import platform
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

_IDLE_SECONDS = 24 * 3600  # after which a draft counts as abandoned, whoever owns it
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP)
_open_drafts: set[str] = set()  # this process's, by name


def lock_file(place: Path) -> Path:
    """The file that `locked` locks. It is there only while a writer works, or after one was killed."""
    return place.with_name(f".{place.name}.lock")


@contextlib.contextmanager
def locked(place: Path) -> Iterator[None]:
    """Wait for other writers of ``place``. The system drops the lock of a process that dies."""
    from filelock import FileLock

    lock = FileLock(lock_file(place))
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        yield
    finally:
        try:
            # GraphBolt rebuilds a dataset that gains a file. A writer that is waiting locks a new one.
            with contextlib.suppress(OSError):
                lock_file(place).unlink()
        finally:
            lock.release()


@contextlib.contextmanager
def new_draft(place: Path) -> Iterator[Path]:
    """An empty folder beside ``place``, which is removed at the end unless it has been renamed."""
    remove_abandoned_drafts(place)
    draft = place.with_name(f".{place.name}.draft-{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}")
    _open_drafts.add(draft.name)
    try:
        draft.mkdir()
        yield draft
    finally:
        _open_drafts.discard(draft.name)
        shutil.rmtree(draft, ignore_errors=True)


def drafts_of(place: Path) -> list[Path]:
    """The draft folders of all writers of ``place``."""
    return [place.with_name(name) for name in os.listdir(place.parent) if name.startswith(f".{place.name}.draft")]


def remove_abandoned_drafts(place: Path) -> None:
    """Remove what killed writers left beside ``place``."""
    for draft in drafts_of(place):
        with contextlib.suppress(FileNotFoundError):  # its owner is at work
            if _owner_is_gone(draft) or _is_idle(draft):
                shutil.rmtree(draft, ignore_errors=True)


def _owner_is_gone(draft: Path) -> bool:
    from psutil import pid_exists

    owner = re.search(r"\.draft-(\w+)-(\d+)-\w+$", draft.name)
    if owner is None:  # gbpipes 0.1.0 named none
        return draft.suffix == ".draft"
    host, pid = owner[1], int(owner[2])
    return host == _host() and (draft.name not in _open_drafts if pid == os.getpid() else not pid_exists(pid))


def _is_idle(draft: Path) -> bool:
    return all(path.lstat().st_mtime < time.time() - _IDLE_SECONDS for path in (draft, *draft.rglob("*")))


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"
