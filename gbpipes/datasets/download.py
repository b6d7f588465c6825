"""Fetching a zip archive over HTTP, and unpacking it safely."""

from __future__ import annotations

import hashlib
import http.client
import re
import shutil
import stat
import urllib.error
import urllib.request
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from gbpipes.datasets.folder import BadFileError
from gbpipes.datasets.ondisk_sources import file_digest
from gbpipes.datasets.progress import Progress

_BLOCK = 1 << 20
_TIMEOUT = 60  # seconds of silence
_MOST_FRUITLESS_TRIES = 3


class DownloadError(ConnectionError, RuntimeError):
    """A file could not be fetched."""


def download(url: str, path: Path) -> None:
    """Fetch ``url`` to ``path``, going on from where this or an earlier call was cut off."""
    partial, tag = path.with_name(path.name + ".part"), path.with_name(path.name + ".tag")
    furthest, fruitless = _size(partial), 0
    while True:
        try:
            _fetch_rest(url, partial, tag)
            break
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            status = getattr(error, "code", 500)
            if status == 416:  # what we have is no proper beginning of the file
                partial.unlink(missing_ok=True)
            fruitless = 0 if _size(partial) > furthest else fruitless + 1
            furthest = max(furthest, _size(partial))
            if fruitless == _MOST_FRUITLESS_TRIES or (status < 500 and status != 416):
                raise DownloadError(
                    f"{url} could not be fetched ({error}). Try again, which goes on from where this stopped, "
                    f"or fetch it by other means and save it as {path}."
                ) from error
    partial.replace(path)
    tag.unlink(missing_ok=True)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch_rest(url: str, partial: Path, tag: Path) -> None:
    """``tag`` holds the server's name for the version in ``partial``. For any other, it sends the whole file."""
    have = _size(partial) if _size(tag) else 0
    headers = {"Range": f"bytes={have}-", "If-Range": tag.read_text()} if have else {}
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT) as reply:
        if reply.status == 206:
            if not re.match(rf"bytes {have}-", reply.headers.get("Content-Range", "")):
                partial.unlink(missing_ok=True)
                raise ConnectionError("the server sent another part than the one asked for")
        else:
            have, version = 0, reply.headers.get("ETag", "W/")
            partial.write_bytes(b"")
            tag.write_text(reply.headers.get("Last-Modified", "") if version.startswith("W/") else version)
        length = reply.headers.get("Content-Length")
        total = None if length is None else have + int(length)
        label = f"Downloading {url.rpartition('/')[2]}"
        with open(partial, "ab") as file, Progress(label, total or 0, "B", True) as bar:
            bar.add(have)
            while block := reply.read(_BLOCK):
                file.write(block)
                bar.add(len(block))
    if total is not None and _size(partial) != total:
        raise ConnectionError(f"the connection closed after {_size(partial):,} of {total:,} bytes")


def check_sha256(path: Path, expected: str) -> None:
    """Raise unless the file has this SHA-256."""
    with Progress(f"Checking {path.name}", _size(path), "B", True) as bar:
        found = file_digest(path, hashlib.sha256(), bar)
    if found != expected.lower():
        raise BadFileError(f"{path} has the SHA-256 {found}, not {expected}.")


def unpack(path: Path, folder: Path) -> None:
    """Unpack a zip archive of plain files into the empty ``folder``, checking each against its CRC."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            for member in members:
                name = PureWindowsPath(member.filename)  # which knows both kinds of slash, and drives
                if name.anchor or ".." in name.parts or stat.S_ISLNK(member.external_attr >> 16):
                    raise BadFileError(f"{path} holds {member.filename!r}, which is a link or leaves its folder.")
            total, free = sum(member.file_size for member in members), shutil.disk_usage(folder).free
            if total > free:
                raise OSError(f"{path} unpacks to {total:,} bytes, but its disk has room for {free:,}.")
            with Progress(f"Unpacking {path.name}", total, "B", True) as bar:
                for member in members:
                    target = folder.joinpath(*PureWindowsPath(member.filename).parts)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(member) as packed, open(target, "wb") as file:
                        while block := packed.read(_BLOCK):
                            file.write(block)
                            bar.add(len(block))
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise BadFileError(f"{path} is not a whole zip archive ({error}).") from error
